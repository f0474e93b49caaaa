package smoke

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
)

// linkScript prints a link as JSON. A kernel without IPv6 has neither its routes nor its settings.
const linkScript = `six=/proc/sys/net/ipv6/conf/all
printf '{"cards": %s, "routes": %s, "routes6": %s, "ipv6Off": %s, "forwards": %s}' \
  "$(ip -j address)" "$(ip -j -4 route show default)" "$([ -d $six ] && ip -j -6 route show default || echo [])" \
  "$(cat $six/disable_ipv6 || echo 1)" "$(cat $six/forwarding || echo 0)"`

// link is how a machine has set up its network card, beside what the network has offered it.
type link struct {
	Cards             []card
	Routes, Routes6   []route // the default ones
	IPv6Off, Forwards int

	offered runner.Network
	card    card
	ipv4    cardAddress
}

// These are the fields of ip's output that the checks read.
type (
	card struct {
		MTU       int
		MAC       string        `json:"address"`
		Addresses []cardAddress `json:"addr_info"`
	}
	cardAddress struct {
		Local   string
		Dynamic bool
		Seconds int64 `json:"valid_life_time"`
	}
	route struct{ Gateway netip.Addr }
)

func (c card) find(address string) (cardAddress, bool) {
	return slice.Find(c.Addresses, func(a cardAddress) bool { return a.Local == address })
}

// readLink takes linkScript's output, and the machine's IPv4 address.
func readLink(out, address string, offered runner.Network) (link, error) {
	l := link{offered: offered}
	if err := json.Unmarshal([]byte(out), &l); err != nil {
		return l, fmt.Errorf("unreadable output of ip: %w", err)
	}
	for _, l.card = range l.Cards {
		if found, ok := l.card.find(address); ok {
			l.ipv4 = found
			return l, nil
		}
	}
	return l, fmt.Errorf("no network card has the address %s", address)
}

func (c *cluster) watchLink(ctx context.Context, m *machine, judge func(link) (string, error)) (string, error) {
	return m.watch(ctx, linkScript, func(out string) (string, error) {
		l, err := readLink(out, m.address, *c.provider.Info().Network)
		if err != nil {
			return "", err
		}
		return judge(l)
	})
}

func lacksRoute(routes []route, via netip.Addr) error {
	if !slices.Contains(routes, route{via}) {
		return fmt.Errorf("the machine has no default route through %s", via)
	}
	return nil
}

func (l link) judgeStatic() (string, error) {
	if l.ipv4.Dynamic {
		return "", poll.Permanent(
			evident(fmt.Errorf("the machine asked DHCP for %s, which network_data.json gives as static", l.ipv4.Local)))
	}
	return "the machine has its address and default route from network_data.json",
		lacksRoute(l.Routes, l.offered.Gateway)
}

func (l link) judgeMTU() (string, error) {
	if l.card.MTU != l.offered.MTU {
		return "", poll.Permanent(evident(fmt.Errorf("the network's MTU is %d, but the machine's is %d, "+
			"so its large packets would be lost", l.offered.MTU, l.card.MTU)))
	}
	return fmt.Sprintf("the machine has the network's MTU, %d", l.card.MTU), nil
}

func (l link) judgeLease() (string, error) {
	_, err := l.judgeMTU()
	return fmt.Sprintf("a second machine has its address, its default route and the MTU %d from DHCP", l.card.MTU),
		cmp.Or(err, lacksRoute(l.Routes, l.offered.Gateway))
}

func (l link) judgeIPv6() (string, error) {
	mac, err := net.ParseMAC(l.card.MAC)
	if err != nil {
		return "", err
	}
	want := l.offered.SLAAC(mac).String()
	found, ok := l.card.find(want)
	age := l.offered.Lifetime - time.Duration(found.Seconds)*time.Second
	switch {
	case !ok && l.IPv6Off != 0:
		return "", poll.Permanent(inapplicable("the image turns IPv6 off"))
	case !ok:
		has := slice.Map(l.card.Addresses, func(a cardAddress) string { return a.Local })
		return "", fmt.Errorf("the machine has not made the address %s, but has %s", want, strings.Join(has, ", "))
	case age > l.offered.Interval*3/2:
		return "", errors.New("the machine has stopped taking router advertisements, so " + want + " will expire")
	}
	forwarding := map[bool]string{true: "on", false: "off"}[l.Forwards != 0]
	return "with forwarding " + forwarding + ", router advertisements keep up the IPv6 address and default route",
		lacksRoute(l.Routes6, l.offered.Router)
}
