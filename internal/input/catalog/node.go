package catalog

import (
	"cmp"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/manifests"
)

// hostName ends in a label that is no number, so that a mistyped address is not taken for one.
var hostName = regexp.MustCompile(`^([a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9])?\.)*[a-z]([a-z0-9-]{0,61}[a-z0-9])?\.?$`)

// usualHost spells an address or a host's name as programs report it.
func usualHost(text string) (string, bool) {
	if address, err := netip.ParseAddr(text); err == nil {
		return address.String(), address.Zone() == ""
	}
	return fold(text), hostName.MatchString(fold(text))
}

var ntpServer = refine(line, func(v value, text string) (string, bool) {
	server, ok := usualHost(text)
	return server, ok || v.fail(quote(text)+" is not a host's name or an address",
		"give one for each item, with no port or options, as in [ntp1.example.org, 192.0.2.1]")
})

// TimeService names the package that keeps the node's clock. It is empty for the usual one, systemd-timesyncd.
func (s Settings) TimeService() string {
	name, _ := slice.Find(slice.Map(s.Packages, beforeEquals), func(name string) bool {
		return slices.Contains([]string{"chrony", "ntpsec", "openntpd"}, name)
	})
	return name
}

// proxyURL has only what needs no escaping in a systemd unit.
var proxyURL = refine(line, func(v value, text string) (string, bool) {
	if strings.Contains(text, "@") {
		return "", v.fail("the proxy's URL holds credentials, which anyone with the image could read",
			"remove them, and have user data write the whole URL to /etc/default/containerd-proxy")
	}
	if u, err := url.Parse(text); err == nil && (u.Scheme == "http" || u.Scheme == "https") {
		_, isHost := usualHost(u.Hostname())
		port, err := strconv.ParseUint(cmp.Or(u.Port(), "80"), 10, 16)
		plain := fold(u.Scheme + "://" + u.Host)
		if isHost && err == nil && port > 0 && plain == fold(strings.TrimSuffix(text, "/")) {
			return plain, true
		}
	}
	return "", v.fail("not the URL of a proxy", "write it as in http://proxy.example.org:3128, with no path")
})

// exemptions are one item of no_proxy, which may be a whole variable pasted from a shell.
var exemptions = refine(line, func(v value, text string) (hosts []string, ok bool) {
	for _, entry := range strings.Fields(strings.ReplaceAll(fold(text), ",", " ")) {
		host := strings.TrimPrefix(strings.TrimPrefix(entry, "*."), ".")
		if _, isHost := usualHost(withPort.ReplaceAllString(host, "$1$2")); !isHost {
			if _, err := netip.ParsePrefix(entry); err != nil {
				return nil, v.fail(quote(entry)+" is not a host, a domain or a range",
					"write it as in registry.example.org, .example.org or 192.0.2.0/24")
			}
		}
		hosts = append(hosts, entry)
	}
	return hosts, true
})

var withPort = regexp.MustCompile(`^(?:([^:]+)|\[(.+)\]):[0-9]{1,5}$`)

// neverProxied covers any cluster's own ranges, which an image cannot know. Network plugins inherit
// containerd's environment, and would otherwise ask the proxy for the API server.
var neverProxied = []string{
	"localhost", ".svc", ".cluster.local", "127.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16",
	"172.16.0.0/12", "192.168.0.0/16", "::1", "fc00::/7", "fe80::/10",
}

var onlyProxy = kind[layer]{proxyURL.schema, func(v value) (layer, bool) {
	if fold(v.Value) == "none" {
		return layer{func(d *draft) { d.Proxy = artifact.Proxy{} }}, true
	}
	both, ok := proxyURL.read(v)
	return layer{func(d *draft) { d.Proxy.HTTP, d.Proxy.HTTPS = both, "" }}, ok
}}

var proxyKeys = either(onlyProxy, lenient(object(
	replaces("http", "The proxy's URL, with no credentials.",
		proxyURL, func(d *draft) *string { return &d.Proxy.HTTP }),
	replaces("https", "The proxy for HTTPS. Default: that for http.",
		proxyURL, func(d *draft) *string { return &d.Proxy.HTTPS }),
	setting("no_proxy", "Hosts, .domains and ranges to reach directly, beside the private ranges.",
		list(exemptions), func(d *draft, read [][]string) {
			d.Proxy.NoProxy = union(itself, d.Proxy.NoProxy, slices.Concat(read...))
		}),
)))

// completeProxy adds what goes without saying.
func completeProxy(p artifact.Proxy) artifact.Proxy {
	if p.HTTPS = cmp.Or(p.HTTPS, p.HTTP); p.HTTPS == "" {
		return artifact.Proxy{}
	}
	p.NoProxy = union(itself, neverProxied, p.NoProxy)
	return p
}

// SiteCheck is a command of the site's own that the smoke test runs on the node.
type SiteCheck struct {
	Name    string
	Run     string
	Timeout time.Duration
}

var siteCheck = refine(object(
	required("name", "agent", "The record calls the check site-NAME.",
		label("a check's name"), func(c *SiteCheck, name string) { c.Name = name }),
	required("run", "systemctl is-active agent", "The script, which passes by exiting with 0. "+
		"It runs as root, under sh -e unless it starts with #!.",
		verbatim, func(c *SiteCheck, text string) { c.Run = text }),
	optional("timeout", "How long it may take. Default: 2m.",
		duration, func(c *SiteCheck, d time.Duration) { c.Timeout = d }),
), func(v value, c SiteCheck) (SiteCheck, bool) {
	c.Timeout = cmp.Or(c.Timeout, 2*time.Minute)
	return c, command.MatchString(c.Run) ||
		v.fail(quote(c.Name)+" has no command, so it could never fail", "give one under run")
})

var command = regexp.MustCompile(`(?m)^\s*[^#\s]`)

// Recorded is the check as evidence shows it.
func (c SiteCheck) Recorded() artifact.SiteCheck {
	return artifact.SiteCheck{Name: c.Name, SHA256: artifact.Hash([]byte(c.Run))}
}

// checkNode refuses settings that would have no effect, once the levels are merged.
func (d draft) checkNode(r *report) {
	if service := d.TimeService(); len(d.NTPServers) > 0 && service != "" && service != "chrony" {
		r.add(d.lines["ntp_servers"], "ntp_servers: nodekiln sets up systemd-timesyncd and chrony, but not "+service,
			"use one of those, or put its configuration under files")
	}
	if p := d.Proxy; p.HTTP == "" && p.HTTPS == "" && len(p.NoProxy) > 0 {
		r.add(d.lines["no_proxy"], "proxy: there is no_proxy, but no proxy",
			"add `http: http://proxy.example.org:3128`")
	}
}

var storageKind = enum(manifests.StorageNames()...)
