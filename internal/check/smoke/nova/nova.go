// Package nova runs the smoke test's machines as servers in the user's own cloud, with a plain member's rights.
package nova

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/client/openstack"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Config says where the servers run, and how they are reached. Only Cache must be set.
type Config struct {
	Cache           string
	Flavor, Network string // names or IDs; empty if only one fits
	Zone            string
	FloatingNetwork string   // from which each server gets an address
	JumpHost        string   // as ssh -J takes one
	SSHFrom         []string // addresses or subnets; by default the one that we, or the jump host, connect from
}

// cloud is the runner.
type cloud struct {
	config   Config
	session  *openstack.Session
	nova     openstack.Compute
	neutron  openstack.Neutron
	flavors  []openstack.Flavor
	network  openstack.Network
	floating openstack.Network // with no ID if there is none
	route    route
	sshFrom  []netip.Prefix
}

// New finds all that is wrong with the settings before anything is made. That is an *openstack.ConfigError.
func New(ctx context.Context, session *openstack.Session, config Config) (runner.Runner, error) {
	r := &cloud{config: config, session: session}
	networks, err := r.survey(ctx)
	if err != nil {
		return nil, fmt.Errorf("cloud %s: %w", session.Name(), err)
	}
	var errs [5]error
	_, errs[0] = chooseFlavor(r.flavors, config.Flavor, 0, artifact.Room{})
	r.network, errs[1] = chooseNetwork(networks, config.Network, session.Project())
	if config.FloatingNetwork != "" {
		r.floating, errs[2] = chooseFloating(networks, config.FloatingNetwork)
	}
	r.sshFrom, errs[3] = parseSources(config.SSHFrom)
	r.route, errs[4] = newRoute(config.JumpHost)
	if err := errors.Join(errs[:]...); err != nil {
		return nil, &openstack.ConfigError{Err: fmt.Errorf("cloud %s: %w", session.Name(), err)}
	}
	if !r.filtered() {
		progress.Warnf(ctx, "the network %s has no port security, so no security group guards the test's servers: "+
			"they are as open as that network", r.network.Name)
	}
	return r, r.route.check(ctx)
}

func (r *cloud) survey(ctx context.Context) (networks []openstack.Network, err error) {
	if r.nova, err = r.session.Compute(); err != nil {
		return nil, err
	}
	if r.neutron, err = r.session.Neutron(); err != nil {
		return nil, err
	}
	if r.flavors, err = r.nova.Flavors(ctx); err != nil {
		return nil, trouble("listing flavors", err)
	}
	networks, err = r.neutron.Networks(ctx)
	return networks, trouble("listing networks", err)
}

// filtered reports whether the network's ports can have a security group.
func (r *cloud) filtered() bool { return r.network.PortSecurity == nil || *r.network.PortSecurity }

// Nova builds the machine from the image's record, and finds a host by its traits.

func (*cloud) Preflight(string) error                        { return nil }
func (*cloud) CanBoot(artifact.Hardware) error               { return nil }
func (*cloud) CanRun(string) error                           { return nil }
func (*cloud) Fallback(context.Context, error) runner.Runner { return nil }

// remedies say what to do about the words of Nova and Neutron, in lower case.
var remedies = [][2]string{
	{"quota", "free some, or ask for more: the test takes one security group, and for each of up to two servers " +
		"a port and perhaps a floating IP"},
	{"no valid host", "no hypervisor has both room for the flavor and the CPU traits that the image requires; " +
		"try another --flavor or --availability-zone, or ask the cloud's operator"},
	{"not reachable from subnet", "give the network a router to that one, or choose another --network"},
	{"no more ip addresses", "free some, or choose another network"},
	{"availability zone", "`openstack availability zone list --compute` shows those that there are"},
	{"flavor's", "choose another --flavor"},
}

// trouble says what the cloud failed at, and what to do. It is nil if err is.
func trouble(doing string, err error) error {
	if err == nil || errors.Is(err, context.Canceled) {
		return err
	}
	meets := func(remedy [2]string) bool { return strings.Contains(strings.ToLower(err.Error()), remedy[0]) }
	remedy, _ := slice.Find(remedies, meets)
	return fmt.Errorf("%s: %w; %s", doing, err, cmp.Or(remedy[1], "try again, or ask the cloud's operator"))
}

// parseSources reads --ssh-from.
func parseSources(texts []string) (sources []netip.Prefix, err error) {
	for _, text := range texts {
		subnet := strings.TrimSpace(text)
		if !strings.Contains(subnet, "/") {
			subnet += "/32"
		}
		source, err := netip.ParsePrefix(subnet)
		if err != nil || !source.Addr().Is4() {
			return nil, fmt.Errorf("--ssh-from %.100q is no IPv4 address or subnet, such as 192.0.2.0/24", text)
		}
		if source = source.Masked(); !slices.Contains(sources, source) {
			sources = append(sources, source)
		}
	}
	return sources, nil
}
