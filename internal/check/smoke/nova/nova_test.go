package nova

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/nodekiln/nodekiln/internal/check/smoke/lease"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/client/openstack"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
)

func says(t *testing.T, what string, got any, want string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(got), want) {
		t.Errorf("%s: got %v, want %q", what, got, want)
	}
}

func TestChoosingAFlavor(t *testing.T) {
	all := []openstack.Flavor{
		{ID: "1", Name: "tiny", VCPUs: 1, RAM: 512, Disk: 20}, {ID: "2", Name: "SCS-2V-4", VCPUs: 2, RAM: 4096},
		{ID: "3", Name: "SCS-2V-4-20s", VCPUs: 2, RAM: 4096, Disk: 20}, {ID: "4", Name: "3", VCPUs: 4, RAM: 8192, Disk: 100},
	}
	for _, c := range []struct {
		flavors int
		named   string
		image   int64
		want    string
	}{
		{4, "SCS-2V-4-20s", 8, "3 <nil>"}, {4, "3", 8, "3 <nil>"}, {3, "", 8, "3 <nil>"},
		{4, "", 8, "needs --flavor; use one of: SCS-2V-4-20s, 3"},
		{4, "tiny", 8, "has 1 vCPUs and 512 MiB"}, {4, "SCS-2V-4", 8, "no root disk"},
		{4, "SCS-2V-4-20s", 20, "needs 24 to show that it grows; use one of: 3"},
		{4, "large", 8, `"large" is none`}, {2, "", 8, "none that will do"}, {0, "", 8, "none that will do"},
	} {
		f, err := chooseFlavor(all[:c.flavors], c.named, c.image*gib, artifact.Room{})
		says(t, fmt.Sprint(c), fmt.Sprint(f.ID, " ", err), c.want)
	}
	for _, reserved := range []artifact.Room{{CPUs: 2}, {MemoryMiB: 3072}, {DiskGiB: 19}} {
		_, err := chooseFlavor(all, "SCS-2V-4-20s", 8*gib, reserved)
		says(t, fmt.Sprint(reserved), fmt.Sprint(err), "leaves too little for pods")
	}
}

func TestChoosingANetwork(t *testing.T) {
	subnets := []string{"one"}
	all := []openstack.Network{
		{ID: "a", Name: "public", External: true, Subnets: subnets}, {ID: "b", Name: "bare", Project: "ours"},
		{ID: "c", Name: "nodes", Project: "ours", Subnets: subnets}, {ID: "d", Name: "nodes", Shared: true, Subnets: subnets},
	}
	for _, c := range []struct {
		networks    int
		named, want string
	}{
		{3, "", "c <nil>"}, {4, "d", "d <nil>"}, {4, "public", "a <nil>"}, {4, "", "use one of: c, d"},
		{4, "nodes", "give one of the IDs c, d"}, {3, "bare", "has no subnet"},
	} {
		n, err := chooseNetwork(all[:c.networks], c.named, "ours")
		says(t, fmt.Sprint(c), fmt.Sprint(n.ID, " ", err), c.want)
	}
}

func TestUsersWordsStayWords(t *testing.T) {
	sources, err := parseSources([]string{" 192.0.2.7", "10.1.2.3/8", "10.0.0.0/8", "0.0.0.0/0"})
	says(t, "sources", fmt.Sprint(sources, err), "[192.0.2.7/32 10.0.0.0/8 0.0.0.0/0] <nil>")
	for _, text := range []string{"", "::1", "10.0.0.0/33", "example.org"} {
		_, err := parseSources([]string{text})
		says(t, text, err, "no IPv4 address")
	}
	for _, text := range []string{"-oProxyCommand=x", "a b", "a;b", "a,b", "me@-x", "a:b"} {
		_, err := newRoute(text)
		says(t, text, err, "is not [USER@]HOST[:PORT]")
	}
}

func TestStandInsForWhatASubnetLacks(t *testing.T) {
	at := netip.MustParseAddr
	for want, subnet := range map[string]openstack.Subnet{
		"|":                 {Gateway: at("10.0.0.1"), NameServers: []netip.Addr{at("10.96.0.53")}},
		"|10.0.0.1":         {Gateway: at("10.0.0.1")},
		"10.0.0.7|10.0.0.7": {},
	} {
		c := cluster{lease: &lease.Lease{}, seats: []seat{{subnet: subnet, address: at("10.0.0.7")}}}
		info := c.Info()
		expect.Equal(t, "gateway and name server", info.Gateway+"|"+info.NameServer, want)
		expect.Equal(t, "the addresses to keep clear of", len(info.Taken), 1+len(subnet.NameServers))
	}
}

func TestWhatAGuestRunsOn(t *testing.T) {
	m := machine{baseline: "x86-64-v2"}
	source, err := m.learn("qemu\nQEMU CPU\ncx16 lahf_lm pni popcnt sse4_1 sse4_2 ssse3\nDataSourceConfigDrive: x\n")
	says(t, "emulated", fmt.Sprintln(m.conditions.Accelerator, m.conditions.CPUModel, source, err), "tcg QEMU CPU the config drive <nil>")
	source, err = m.learn("kvm\nOld\ncx16 lahf_lm pni popcnt sse4_1 ssse3\nDataSourceOpenStackLocal: x\n")
	says(t, "too old", fmt.Sprintln(m.conditions.Accelerator, source, err), "kvm the metadata service the cloud has given")
	says(t, "too old", err, "it lacks sse4_2")
}

func TestOnlyWhatTheCloudCannotHaveCausedIsTheImagesFault(t *testing.T) {
	const (
		began     = "systemd[1]: up\nCloud-init v. 25.1 running 'init-local'\n"
		noCard    = began + "ci-info: ++Net device info++\nci-info: | lo | True | 127.0.0.1 | . |\n"
		noAddress = noCard + "ci-info: | ens3 | True | . | fa:16:3e:00:00:01 |\n"
		online    = noCard + "ci-info: | ens3 | True | 10.0.0.7 | fa:16:3e:00:00:01 |\n"
		up        = online + runner.UserDataMarker + "\nnode login: "
		noSSHD    = up + "\n[FAILED] Failed to start ssh.service - OpenBSD Secure Shell server."
		image     = "<nil>"
	)
	silent := errors.New("i/o timeout")
	for name, c := range map[string]struct {
		sight
		static bool
		want   string
	}{
		"no root":                 {sight: sight{console: "Linux version 6", ssh: silent}, want: image},
		"an empty console":        {sight: sight{ssh: silent}, want: "its console is empty"},
		"no driver":               {sight: sight{console: noCard, ssh: silent}, want: image},
		"no static address":       {sight: sight{console: noAddress, ssh: silent}, static: true, want: image},
		"no cloud-init":           {sight: sight{console: "node login: ", ssh: silent}, want: image},
		"no datasource":           {sight: sight{console: online + "node login: "}, want: image},
		"no SSH server":           {sight: sight{console: noSSHD, ssh: syscall.ECONNREFUSED}, want: image},
		"a later check":           {sight: sight{letIn: true, unseen: silent}, want: image},
		"no second boot":          {sight: sight{console: up + rebooting, letIn: true, ssh: silent}, want: image},
		"no DHCP":                 {sight: sight{console: noAddress, ssh: silent}, want: "no address by DHCP"},
		"no DHCP after a reboot":  {sight: sight{console: up + rebooting + noAddress, letIn: true, ssh: silent}, want: "no address by DHCP"},
		"no metadata":             {sight: sight{console: online + "No active metadata service found\nnode login: "}, want: "asked the metadata service"},
		"slow metadata":           {sight: sight{console: began, ssh: silent}, want: "still waiting"},
		"no route":                {sight: sight{console: up, ssh: silent}, want: "cannot be reached"},
		"no route, sshd restarts": {sight: sight{console: noSSHD, ssh: silent}, want: "cannot be reached"},
		"a stranger":              {sight: sight{console: up}, want: "may be another host"},
		"a stranger, no boot":     {sight: sight{console: "Linux version 6"}, want: "may be another host"},
		"no console":              {sight: sight{unseen: silent, ssh: silent}, want: "does not show its console"},
		"an outage":               {sight: sight{console: up, letIn: true, ssh: silent}, want: "stopped answering"},
		"an outage that is over":  {sight: sight{console: up, letIn: true, cutOff: true}, want: "lost its connection"},
	} {
		c.address, c.port.MAC, c.subnet.DHCP = netip.MustParseAddr("10.0.0.7"), "fa:16:3e:00:00:01", !c.static
		says(t, name, c.excuse(), c.want)
	}
}

func TestTheConsoleIsPiecedTogether(t *testing.T) {
	var log string
	for i := range 400 { // the second half repeats the first, as after a reboot
		log += fmt.Sprintf("[[0;32m  OK  [0m] unit %d\n", i%200)
	}
	var s screen
	show := func(text string, err error) { _ = s.update(func() (string, error) { return text, err }) }
	lines := strings.SplitAfter(log, "\n")
	for end := 0; end <= 400; end += 50 {
		show(strings.Join(lines[max(0, end-300):end], ""), nil)
		show("", errors.New("HTTP 503"))
		show("", nil)
	}
	show("anew\n", nil)
	text, unseen := s.read()
	expect.OK(t, unseen)
	expect.Equal(t, "the console", text, strings.NewReplacer("[0;32m", "", "[0m", "").Replace(log)+"\nanew\n")
}

func FuzzContinuation(f *testing.F) {
	f.Add(strings.Repeat("ab", 200), "c", uint8(3))
	f.Fuzz(func(t *testing.T, earlier, more string, dropped uint8) {
		later := earlier[min(int(dropped), len(earlier)):] + more
		if got := continuation(earlier, later); !strings.HasSuffix("\n"+later, got) || dropped == 0 && got != more {
			t.Errorf("got %q", got)
		}
	})
}
