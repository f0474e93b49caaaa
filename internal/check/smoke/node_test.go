package smoke

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/finding"
	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/manifests"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestADiskIsHeldOnlyToItsOwnRecord(t *testing.T) {
	names := func(c *cluster) []string { return slice.Map(baseSuite(c), func(s step) string { return s.name }) }
	img := testImage()
	plain := names(clusterOf(t, img))
	added := func(c *cluster) string { return strings.Join(slice.SortedSet(slice.Without(names(c), plain)), " ") }

	img.Settings = &artifact.Settings{Modules: []string{"rbd"}}
	expect.Equal(t, "an earlier release's", added(clusterOf(t, img)), "")
	img.Promises = append(artifact.Promises(), "of-a-later-release")
	expect.Equal(t, "a plain one", added(clusterOf(t, img)), "link-addresses locked-memory neighbour-table volume-tags")
	img.Settings = &artifact.Settings{NTPServers: []string{"a"}, Proxy: artifact.Proxy{HTTPS: "http://p"}, Storage: []string{"nfs"}, Kubelet: artifact.Kubelet{MaxPods: 20}}
	c := clusterOf(t, img)
	c.provider = &foreign{taken: "10.96.5.0/24"}
	expect.Equal(t, "a site's, in a cloud", added(c), "kubelet link-addresses locked-memory neighbour-table ntp-servers proxy storage")
}

func TestPromisesAreJudged(t *testing.T) {
	for name, c := range map[artifact.Promise]struct{ good, bad, says, override string }{
		artifact.LinkAddresses:  {"1\n1\n1\n", "1\n3\n3\n", "udev changes", "/etc/systemd/network/10-site.link"},
		artifact.NeighbourTable: {"16384\n65536\n", "16384\n1024\n", "[16384 1024]", "/usr/lib/sysctl.d/site.conf"},
		artifact.VolumeTags:     {"local 134217728\nvolume 268435456\n", "local 268435456\nvolume 134217728\n", "by-tag/volume", "/usr/local/sbin/nodekiln-volume-tags"},
		artifact.LockedMemory: {"Max locked memory   unlimited  unlimited  bytes\n", "Max locked memory   8388608  unlimited  bytes\n",
			"only 8388608 bytes", "/etc/systemd/system/containerd.service.d/limits.conf"},
	} {
		p := promises[slices.IndexFunc(promises, func(p promise) bool { return p.name == name })]
		settings := &artifact.Settings{Files: []artifact.PlacedFile{{Path: "/etc/motd"}}, Sysctls: map[string]string{"vm.swappiness": "1"}}
		assertHas(t, outcome(p.verdict(c.good, settings)), "yes: ")
		assertHas(t, outcome(p.verdict("", settings)), "no: ")
		_, err := p.verdict(c.bad, settings)
		_, excused := err.(inapplicable) //nolint:errorlint // it is not wrapped
		expect.Error(t, err, c.says)
		expect.Equal(t, string(name)+" is excused", excused, false)

		settings.Files = append(settings.Files, artifact.PlacedFile{Path: c.override})
		_, err = p.verdict(c.bad, settings)
		expect.Error(t, err, c.override+" has the last word")
	}
	_, err := promises[1].verdict("1024", &artifact.Settings{Sysctls: map[string]string{"net/ipv4/neigh/default/gc_thresh3": "1024"}})
	expect.Error(t, err, "has the last word")
}

func TestSettingsAreJudged(t *testing.T) {
	s := artifact.Settings{NTPServers: []string{"a", "b"}, Storage: []string{"nfs"}, Proxy: artifact.Proxy{HTTPS: "http://p", NoProxy: []string{"x", "y"}}}
	assertHas(t, outcome(judgeTimeServers(s, "a b c\n")), "yes: ")
	assertHas(t, outcome(judgeTimeServers(s, "a bb\n")), "no: the time service does not have b")
	assertHas(t, outcome(judgeProxy(s, "PATH=/\x00HTTPS_PROXY=http://p\x00NO_PROXY=x,y\x00")), "yes: ")
	assertHas(t, outcome(judgeProxy(s, "HTTPS_PROXY=http://p\x00NO_PROXY=x\x00")), "no: containerd does not run with NO_PROXY=x,y")

	storage := func(needs manifests.Storage) string {
		out, err := host.Output(t.Context(), host.Command(t.Context(), "sh", "-c", storageScript(needs)))
		expect.OK(t, err)
		return outcome(judgeStorage(s, string(out)))
	}
	assertHas(t, storage(manifests.Storage{Programs: []string{"sh"}}), "yes: ")
	assertHas(t, storage(manifests.Storage{Programs: []string{"none"}, Modules: []string{"none"}, Identity: []string{"/none"}}),
		"no: there is no none; the module none is not loaded; this node has not made its own /none")

	set := artifact.Kubelet{MaxPods: 200, SeccompDefault: new(false), SystemReserved: map[string]string{"cpu": "1"}}
	running := artifact.Kubelet{MaxPods: 110, PodPidsLimit: -1, SystemReserved: map[string]string{"cpu": "1"}}
	assertHas(t, outcome(judgeKubelet(set, running)), "no: the catalog sets maxPods to 200, but the kubelet runs with 110")
	running.MaxPods = 200
	assertHas(t, outcome(judgeKubelet(set, running)), "yes: ")
	set.AutoReserve = true
	assertHas(t, outcome(judgeKubelet(set, running)), "no: the catalog sets systemReserved.memory to a share")
	assertHas(t, outcome(judgeBootstrap("running\n"+`"command failed" err="failed to set feature gates from initial flags-based config: unrecognized feature gate: A"`)),
		"never: the kubelet does not start: ", "feature gate: A")
}

func TestASitesCheckIsRecordedLikeOurs(t *testing.T) {
	dir, o := built(t, testImage(), nil)
	own := catalog.SiteCheck{Name: "agent", Run: "true", Timeout: time.Minute}
	refuse := func(context.Context) (string, finding.List, error) {
		return "", finding.List{{Severity: finding.Error, Subject: "a", Problem: "b"}}, nil
	}
	record, err := Run(t.Context(), dir, Test{Prechecks: []Precheck{{"first", refuse}}, SiteChecks: []catalog.SiteCheck{own}}, o)
	expect.Error(t, err, `"first" failed`)
	expect.Equal(t, "the last check", record.Checks[len(record.Checks)-1],
		artifact.Check{Suite: artifact.BaseSuite, Name: "site-agent", Result: artifact.Skipped, Detail: "first failed"})
	expect.Equal(t, "the run's checks", record.Run(artifact.BaseSuite).SiteChecks, []artifact.SiteCheck{own.Recorded()})
}

func TestASitesCommand(t *testing.T) {
	for script, want := range map[string]string{
		`echo "it's $KUBECONFIG"; cat`:         "yes: the command succeeded: it's /etc/kubernetes/admin.conf",
		"echo no agent >&2; false; echo never": "no: the command exited with 1: no agent",
		"#!/bin/sh\nfalse\necho 0; exit 3":     "no: the command exited with 3: 0",
		"echo begun; exec sleep 60":            "no: the command did not end within ",
	} {
		limit := time.Minute
		if strings.Contains(script, "sleep") {
			limit = time.Second
		}
		cmd := host.Command(t.Context(), "sh", "-c", siteScript(limit))
		cmd.Stdin, cmd.Env = strings.NewReader(program(script)), append(os.Environ(), "TMPDIR="+t.TempDir())
		out, err := host.Output(t.Context(), cmd)
		expect.OK(t, err)
		assertHas(t, outcome(judgeSiteCheck(string(out), limit)), want)
	}
}

func TestWrongSettingsStandOnABusyHost(t *testing.T) {
	second := func(_ string, err error) error { return err }
	for _, err := range []error{
		second(judgeLinkAddresses("3 3 3")), second(judgeNeighbourTable("1024")), second(judgeLockedMemory("Max locked memory 8")),
		second(judgeKubelet(artifact.Kubelet{MaxPods: 20}, artifact.Kubelet{})), judgeKubeletStart("failed to merge kubelet configs"),
	} {
		expect.Equal(t, err.Error()+" is evident", isEvident(err, ""), true)
	}
}
