//go:build e2e && full

package smoke

import (
	"context"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/test/expect"
)

// One node, of an image with every setting, passes base. Then each thing is undone in it, and its check must fail.
func TestSabotageFailsEachCheckOfTheNode(t *testing.T) {
	dir := artifact.Dir(os.Getenv("NODEKILN_TEST_IMAGE"))
	if dir == "" {
		t.Skip("test/e2e runs this, with an image that it has built")
	}
	img, err := dir.Image()
	expect.OK(t, err)
	ctx, o := progress.WithLines(t.Context(), t.Output()), emulation(t)
	c, err := newCluster(ctx, runner.Plan{Dir: t.TempDir(), From: runner.Source{Disk: dir.Disk(img), Image: img}, Machines: 1}, o)
	expect.OK(t, err)
	defer c.stop()
	own := catalog.SiteCheck{Name: "hosts", Run: "ls /etc/hosts.allow", Timeout: time.Minute}
	r, steps := newCheckRecorder(o.Timeout), append(baseSuite(c), c.siteChecks([]catalog.SiteCheck{own})...)
	if r.run(ctx, c, "", steps) != "" {
		t.Fatalf("got %+v", r.results)
	}
	for _, s := range []struct{ check, sabotage, says string }{
		{"site-hosts", "rm /etc/hosts.allow", "exited with 2: ls: cannot access"},
		{"link-addresses", `rm -r /usr/lib/systemd/network/99-default.link.d; udevadm control --reload`, "udev changes"},
		{"neighbour-table", "sysctl net.ipv6.neigh.default.gc_thresh3=1024", "[16384 1024]"},
		{"volume-tags", "rm /run/udev/rules.d/70-volume-tags.rules; udevadm control --reload; udevadm trigger --settle -s block", "does not lead"},
		{"locked-memory", `prlimit --pid "$(pidof -s kube-apiserver)" --memlock=8388608`, "only 8388608 bytes"},
		{"storage", "touch -r /etc/nodekiln-release /etc/iscsi/initiatorname.iscsi; systemctl stop iscsid.socket iscsid; rmmod nvme_tcp",
			"nvme_tcp is not loaded; iscsid.service is not active; this node has not made its own /etc/iscsi/"},
		{"ntp-servers", "rm -f /etc/systemd/timesyncd.conf.d/*; : >/etc/chrony/chrony.conf; systemctl try-restart 'chrony*' 'systemd-timesync*'", "among its servers"},
		{"proxy", "echo HTTPS_PROXY= >/etc/default/containerd-proxy; systemctl restart containerd", "does not run with HTTPS_PROXY="},
		{"kubelet", "echo KUBELET_EXTRA_ARGS=--max-pods=99 >/etc/default/kubelet; systemctl restart kubelet", "the kubelet runs with 99"},
	} {
		_, err := c.controlPlane().Run(ctx, "exec 2>&1; set -e; mkdir -p /etc/chrony; "+s.sabotage)
		expect.OK(t, err)
		check := steps[slices.IndexFunc(steps, func(one step) bool { return one.name == s.check })]
		limit := time.Minute
		if slices.Contains([]string{"storage", "ntp-servers", "proxy"}, s.check) { // these wait for a service
			limit = 8 * time.Second
		}
		timed, cancel := context.WithTimeout(ctx, limit)
		seen, err := check.run(timed)
		cancel()
		t.Logf("%s: %s%v", s.check, seen, err)
		assertHas(t, err, s.says)
	}
}
