package smoke

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// withNode adds to the suite base a check for each promise and setting in the image's record.
// Those that need no cluster come while kubeadm runs.
func (c *cluster) withNode(base []step) []step {
	before := map[string][]check{}
	for _, p := range promises {
		if slices.Contains(c.from.Promises, p.name) && (!p.ownHardware || !c.provider.Info().Foreign) {
			before[p.before] = append(before[p.before], check{string(p.name), 2 * time.Minute,
				func(ctx context.Context) (string, error) { return p.check(ctx, c.controlPlane()) },
				advice{p.cause, fixImage}})
		}
	}
	early, late := c.settingChecks()
	before["bootstrap"], before["pod"] = append(before["bootstrap"], early...), append(before["pod"], late...)
	return insertChecks(base, before)
}

// promise is how to look at one thing that the builder sets up in every node.
type promise struct {
	name        artifact.Promise
	before      string // the check of base that it precedes
	ownHardware bool   // it needs a machine that the runner has built
	script      string
	judge       func(out string) (string, error)
	cause       string
	// overrides are patterns of the catalog's files and sysctls by which a site says that it wants something else.
	overrides []string
}

var promises = []promise{
	{
		name: artifact.LinkAddresses, before: "bootstrap", judge: judgeLinkAddresses,
		script: `set -e; ip link add nodekiln0 type bridge; ip link add nodekiln1 type veth peer name nodekiln2
			udevadm settle; cat /sys/class/net/nodekiln[012]/addr_assign_type
			ip link delete nodekiln0; ip link delete nodekiln1`,
		cause:     "a .link file gives virtual network devices a MACAddressPolicy other than none",
		overrides: []string{"systemd/network/*.link", "systemd/network/*.link.d/*"},
	},
	{
		name: artifact.NeighbourTable, before: "bootstrap", judge: judgeNeighbourTable,
		script:    "cat /proc/sys/net/ipv[46]/neigh/default/gc_thresh3",
		cause:     "something sets net.ipv4.neigh.default.gc_thresh3, or IPv6's, after 05-node-defaults.conf",
		overrides: []string{"sysctl.d/*", "sysctl.conf", "net.*.neigh.*"},
	},
	volumeTags,
	{
		name: artifact.LockedMemory, before: "pod", judge: judgeLockedMemory,
		script: `grep '^Max locked memory' "/proc/$(pidof -s kube-apiserver)/limits"`,
		cause:  "containerd's unit sets LimitMEMLOCK, or its base_runtime_spec has a limit",
		overrides: []string{"systemd/system/containerd.service", "systemd/system/containerd.service.d/*",
			"containerd/config.toml", "containerd/conf.d/*"},
	},
}

var volumeTags = promise{
	name: artifact.VolumeTags, before: "bootstrap", ownHardware: true, judge: judgeVolumeTags,
	script: `for link in /dev/disk/openstack/by-tag/*; do
		[ ! -e "$link" ] || echo "${link##*/} $(blockdev --getsize64 "$link")"; done`,
	cause:     "nodekiln-volume-tags.service did not run, or cloud-init's first stage gave it no metadata",
	overrides: []string{"sbin/nodekiln-volume-tags", "systemd/system/nodekiln-volume-tags.service"},
}

func (p promise) check(ctx context.Context, m *machine) (string, error) {
	out, err := m.Run(ctx, p.script)
	if err != nil {
		return "", err
	}
	return p.verdict(out, m.img.Settings)
}

func (p promise) verdict(out string, settings *artifact.Settings) (string, error) {
	seen, err := p.judge(out)
	if err == nil || settings == nil {
		return seen, err
	}
	given := slice.Map(settings.Files, func(f artifact.PlacedFile) string { return f.Path })
	for name := range settings.Sysctls {
		given = append(given, strings.ReplaceAll(name, "/", "."))
	}
	if name, ok := slice.Find(slice.SortedSet(given), p.overriddenBy); ok {
		return "", inapplicable(fmt.Sprintf("%v, but the catalog's %s has the last word", err, name))
	}
	return "", err
}

// overriddenBy matches the end of a path, since /etc and /usr/lib have the same folders.
func (p promise) overriddenBy(name string) bool {
	parts := strings.Split(name, "/")
	return slices.ContainsFunc(p.overrides, func(pattern string) bool {
		end := parts[max(0, len(parts)-1-strings.Count(pattern, "/")):]
		matched, _ := path.Match(pattern, path.Join(end...))
		return matched
	})
}

func judgeLinkAddresses(out string) (string, error) {
	const byTheKernel = "1" // NET_ADDR_RANDOM
	if !slices.Equal(strings.Fields(out), slices.Repeat([]string{byTheKernel}, 3)) {
		return "", evident(errors.New("udev changes the address of a new bridge or veth"))
	}
	return "udev leaves the addresses of a new bridge and veth pair alone", nil
}

func judgeNeighbourTable(out string) (string, error) {
	const enough = 16384
	sizes := slice.Map(strings.Fields(out), func(text string) int {
		size, _ := strconv.Atoi(text)
		return size
	})
	if len(sizes) == 0 || slices.Min(sizes) < enough {
		return "", evident(fmt.Errorf("the neighbour tables take %v entries, and not %d", sizes, enough))
	}
	return fmt.Sprintf("each neighbour table takes %d entries or more", slices.Min(sizes)), nil
}

// judgeVolumeTags tells the disks apart by their sizes.
func judgeVolumeTags(out string) (string, error) {
	for _, disk := range []runner.TaggedDisk{runner.Volume, runner.LocalDisk} {
		if !slices.Contains(strings.Split(out, "\n"), fmt.Sprint(disk.Tag, " ", disk.Size)) {
			return "", fmt.Errorf("/dev/disk/openstack/by-tag/%s does not lead to the disk with that tag", disk.Tag)
		}
	}
	return "a tagged volume and a tagged local disk have their links in /dev/disk/openstack/by-tag", nil
}

func judgeLockedMemory(out string) (string, error) {
	soft, _, _ := strings.Cut(strings.TrimSpace(strings.TrimPrefix(out, "Max locked memory")), " ")
	if soft != "unlimited" {
		return "", evident(fmt.Errorf("a pod can lock only %s bytes", soft))
	}
	return "a pod can lock as much memory as its cgroup allows", nil
}
