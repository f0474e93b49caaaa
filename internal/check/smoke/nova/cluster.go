package nova

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke/lease"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/client/openstack"
)

// cluster is one run's things in the cloud.
type cluster struct {
	*cloud
	life     context.Context
	end      context.CancelCauseFunc
	lease    *lease.Lease
	flavor   openstack.Flavor
	seats    []seat
	sources  []netip.Prefix // that may reach the SSH ports
	machines []*machine
	unsure   bool // whether an order may have gone through without an answer
}

// seat is a machine's place on the network. All are made first, since each machine's user data names the others'.
type seat struct {
	port    openstack.Port
	subnet  openstack.Subnet
	address netip.Addr
	door    netip.Addr // at which we reach it
}

func (r *cloud) Start(ctx context.Context, plan runner.Plan) (runner.Cluster, error) {
	c := &cluster{cloud: r}
	now, err := r.neutron.Now(ctx)
	if err != nil {
		return nil, trouble("asking Neutron", err)
	}
	c.flavor, err = chooseFlavor(r.flavors, r.config.Flavor, plan.From.VirtualSize, plan.From.Reserved())
	if err != nil {
		return nil, err
	}
	if c.lease, err = lease.Take(r.config.Cache, now); err != nil {
		return nil, err
	}
	c.life, c.end = context.WithCancelCause(ctx)
	if ends, ok := r.session.Ends(); ok {
		c.endBefore(ends.Sub(now))
	}
	c.sweep(ctx)
	if err := c.connect(plan.Machines); err != nil {
		c.Close()
		return nil, err
	}
	go func() {
		err := c.lease.Keep(c.life, func(ctx context.Context, mark string) error {
			return c.neutron.DescribePort(ctx, c.seats[0].port.ID, mark)
		})
		c.end(trouble("telling other runs that this one is alive", err))
	}()
	return c, nil
}

// endBefore ends the run while a token that has so long to live can still delete what it has made.
func (c *cluster) endBefore(expiry time.Duration) {
	expired := errors.New("the token is about to expire, and cannot be renewed; " +
		"log in with a password or an application credential")
	life, cancel := context.WithTimeoutCause(c.life, expiry-timeToDelete, expired)
	context.AfterFunc(c.life, cancel)
	c.life = life
}

func (c *cluster) prefix() string { return namePrefix + c.lease.Run + "-" }

// made follows each order. It returns its error with advice, and notes if the thing may exist all the same.
func (c *cluster) made(what string, err error) error {
	c.unsure = c.unsure || errors.Is(err, openstack.ErrUnanswered)
	if err != nil && c.life.Err() != nil {
		return context.Cause(c.life)
	}
	return trouble("making "+what, err)
}

// connect makes the seats, and the security group around them.
func (c *cluster) connect(machines int) (err error) {
	var group openstack.SecurityGroup
	port := openstack.NewPort{Network: c.network.ID}
	if c.filtered() {
		if group, err = c.neutron.CreateSecurityGroup(c.life, c.prefix()+"nodes", c.lease.Mark()); err != nil {
			return c.made("a security group", err)
		}
		port.Groups = []string{group.ID}
	}
	for i := range machines {
		port.Name, port.Description = fmt.Sprint(c.prefix(), i), c.lease.Mark()
		s, err := c.newSeat(port)
		if err != nil {
			return err
		}
		c.seats = append(c.seats, s)
	}
	if c.sources = c.sshFrom; !c.filtered() {
		return nil
	}
	if c.sources == nil {
		if c.sources, err = c.ownSources(); err != nil {
			return err
		}
	}
	return c.made("the security group's rules", c.neutron.ReplaceRules(c.life, group, rules(group.ID, c.sources)))
}

func (c *cluster) newSeat(spec openstack.NewPort) (s seat, err error) {
	if s.port, err = c.neutron.CreatePort(c.life, spec); err != nil {
		return s, c.made("a port on the network "+c.network.Name, err)
	}
	fixed, ok := slice.Find(s.port.Addresses, func(ip openstack.FixedIP) bool { return ip.Address.Is4() })
	if !ok {
		return s, fmt.Errorf("the network %s gives a port no IPv4 address before its server runs, "+
			"being for IPv6 alone or routed by segment; choose another --network", c.network.Name)
	}
	s.address, s.door = fixed.Address, fixed.Address
	if s.subnet, err = c.neutron.Subnet(c.life, fixed.Subnet); err != nil || c.floating.ID == "" {
		return s, trouble("reading the subnet", err)
	}
	floating, err := c.neutron.CreateFloatingIP(c.life, openstack.FloatingIP{
		Description: spec.Description, Network: c.floating.ID, Port: s.port.ID, Fixed: s.address,
	})
	s.door = floating.Address
	return s, c.made("a floating IP on the network "+c.floating.Name, err)
}

func (c *cluster) ownSources() (sources []netip.Prefix, err error) {
	for _, s := range c.seats {
		from, err := c.route.source(c.life, s.door)
		if err != nil {
			return nil, err
		}
		if from.IsPrivate() && !s.door.IsPrivate() {
			return nil, fmt.Errorf("%s has the private address %s, and so will reach %s from another, which only "+
				"you can know; give that as --ssh-from, or 0.0.0.0/0 to open SSH to all", c.route, from, s.door)
		}
		sources = slice.AppendNew(sources, netip.PrefixFrom(from, from.BitLen()))
	}
	return sources, nil
}

var metadataService = netip.MustParsePrefix("169.254.169.254/32")

// rules keep an image that nobody has tested as closed in as it is under QEMU. DHCP needs none.
func rules(group string, sshFrom []netip.Prefix) []openstack.Rule {
	const in, out = "ingress", "egress"
	all := []openstack.Rule{
		{Direction: in, RemoteGroup: group}, {Direction: out, RemoteGroup: group},
		{Direction: out, Protocol: "udp", Port: 53},
		{Direction: out, Protocol: "tcp", Port: 80, Remote: metadataService},
	}
	for _, source := range sshFrom {
		all = append(all, openstack.Rule{Direction: in, Protocol: "tcp", Port: 22, Remote: source})
	}
	return all
}

func (c *cluster) Info() runner.Info {
	first := c.seats[0]
	info := runner.Info{
		Foreign: true, Prefix: c.prefix(), DiskSize: c.flavor.Disk * gib, Endpoint: first.address.String(),
	}
	// "Anywhere" says nothing of where we will connect from.
	info.Taken = slice.Filter(c.sources, func(source netip.Prefix) bool { return source.Bits() >= 8 })
	for _, s := range c.seats {
		info.Addresses, info.Taken = append(info.Addresses, s.address.String()), append(info.Taken, s.subnet.CIDR)
		for _, server := range s.subnet.NameServers {
			info.Taken = append(info.Taken, netip.PrefixFrom(server, server.BitLen()))
		}
	}
	if !first.subnet.Gateway.IsValid() {
		info.Gateway = info.Endpoint
	}
	if !slices.ContainsFunc(first.subnet.NameServers, netip.Addr.Is4) {
		info.NameServer = cmp.Or(first.subnet.Gateway, first.address).String()
	}
	return info
}
