package smoke

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// withBoots adds to the suite base the ways in which OpenStack boots a node, if the runner makes the network.
// The control plane has a config drive and a static address. A second machine has the metadata service and DHCP,
// and joins no cluster. It boots beside the first, and is looked at while kubeadm runs there.
func (c *cluster) withBoots(base []step) []step {
	if c.provider.Info().Network == nil {
		return base
	}
	onFirst := func(judge func(link) (string, error)) checkFunc {
		return func(ctx context.Context) (string, error) { return c.watchLink(ctx, c.controlPlane(), judge) }
	}
	before := map[string][]check{
		"images": {
			{"static-address", time.Minute, onFirst(link.judgeStatic), noNetworkData},
			{"mtu", time.Minute, onFirst(link.judgeMTU), noNetworkData},
			{"metadata-service", 8 * time.Minute, c.checkMetadataService, noMetadataService},
			{"dhcp", 8 * time.Minute, c.checkDHCP, noLease},
		},
		// By then an address that is not renewed has aged, and Kubernetes has changed what it changes.
		"units": {{"ipv6", time.Minute, onFirst(link.judgeIPv6), noAdvertisements}},
	}
	if c.options.hardware(c.from.Glance).Settled().SecureBoot {
		before["os"] = []check{{"secure-boot", time.Minute, c.checkSecureBoot, advice{
			"the kernel does not show the firmware's variables, or this host's OVMF has no keys",
			"use a kernel with efivarfs, and the package ovmf of Debian or Ubuntu"}}}
	}
	return insertChecks(base, before)
}

var (
	noMetadataService = advice{"the image knows only the config drive, though Cluster API gives a machine none by " +
		"default: cloud-init's datasource_list lacks OpenStack, or the image has no DHCP client for cloud-init to run",
		"add OpenStack to the catalog's datasources, or to the disk's datasource_list, and build again; " +
			"or have Nova always attach a drive, with img_config_drive: mandatory among the properties"}
	noNetworkData = advice{"cloud-init does not apply network_data.json: its network configuration is disabled, " +
		"or a file in /etc/netplan, /etc/systemd/network or /etc/network goes before it", fixImage}
	noLease = advice{"the image's DHCP client does not apply all of its lease, as with UseMTU=no, " +
		"or a file in /etc/netplan or /etc/systemd/network goes before cloud-init's", fixImage}
	noAdvertisements = advice{"nothing takes IPv6 router advertisements as Neutron expects; the kernel ignores them " +
		"once forwarding is on, and so does systemd-networkd if its own settings turn that on",
		"set IPv6AcceptRA=yes for systemd-networkd, or else net.ipv6.conf.default.accept_ra=2, " +
			"have addresses made by EUI-64, and build again"}
)

// mayLackDrive reports whether Nova ever boots the image with the metadata service alone.
func (c *cluster) mayLackDrive() bool { return !c.from.Glance.Hardware().AlwaysDrive }

func (c *cluster) bootSecond() (err error) {
	if c.provider.Info().Network != nil {
		r := role{suite: artifact.BaseSuite, name: "second-boot", idle: true, metadata: c.mayLackDrive()}
		c.second, err = c.boot(r, c.from)
	}
	return err
}

// onSecond looks at the second machine. What befalls that machine fails no other check.
func (c *cluster) onSecond(ctx context.Context, look checkFunc) (string, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.second.health, func() { cancel(context.Cause(c.second.health)) })()
	return look(ctx)
}

func (c *cluster) checkMetadataService(ctx context.Context) (string, error) {
	if !c.second.metadata {
		return "", inapplicable("the image's record has Nova attach a config drive to every machine")
	}
	return c.onSecond(ctx, func(ctx context.Context) (string, error) {
		seen, err := c.second.checkCloudInit(ctx)
		if err != nil || !slices.Contains(c.from.Promises, artifact.VolumeTags) {
			return seen, err
		}
		linked, err := volumeTags.check(ctx, c.second)
		if errors.As(err, new(inapplicable)) {
			return seen, nil
		} else if err != nil {
			return "", withAdvice(err, advice{volumeTags.cause, fixImage})
		}
		return seen + ", and " + linked, nil
	})
}

func (c *cluster) checkDHCP(ctx context.Context) (string, error) {
	defer c.shutDown(c.life, c.second)
	return c.onSecond(ctx, func(ctx context.Context) (string, error) {
		if !c.second.metadata {
			if _, err := c.second.checkCloudInit(ctx); err != nil {
				return "", err
			}
		}
		return c.watchLink(ctx, c.second, link.judgeLease)
	})
}

// secureBootVariable has four bytes of attributes, and then its value.
const secureBootVariable = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"

func (c *cluster) checkSecureBoot(ctx context.Context) (string, error) {
	variable, err := c.controlPlane().Run(ctx, "cat "+secureBootVariable)
	if err != nil {
		return "", err
	}
	return judgeSecureBoot(variable)
}

func judgeSecureBoot(variable string) (string, error) {
	if len(variable) != 5 || !strings.HasSuffix(variable, "\x01") {
		return "", evident(errors.New("the firmware tells the kernel that Secure Boot is off"))
	}
	return "the firmware tells the kernel that Secure Boot is on", nil
}
