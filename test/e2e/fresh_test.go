//go:build e2e

package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/image/v2/images"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
)

// cloning is a site whose every release starts with no out/. Packer copies a small disk, which cannot pass
// a smoke test, so the test is made up where one must pass. Its variant keeps its names apart in the cloud.
type cloning struct {
	*site
	name   string
	places []string
}

func newCloning(t *testing.T, variant, settings string) cloning {
	s := copyingSite(t)
	s.useCloud()
	s.env = append(s.env, "COSIGN_PASSWORD=")
	s.write("versions.yaml", "schema: 1\nvariants: {"+variant+": {tags: [one]}}\n"+
		"defaults: {containerd: 2.3.2, runc: 1.4.1, cni: 1.3.0, builder: packer, packer: {template: copy.pkr.hcl}, "+settings+"}\n"+
		"series:\n  '1.34': {versions: [1.34.3], variants: ["+variant+"]}\n")
	s.run("keygen")
	return cloning{s, "debian-13-kube-" + variant + "-v1.34.3", []string{"--cloud=member", "--channel=channel"}}
}

// list releases what the catalog asks for, with a made-up pass, and returns the digest of the last image.
func (s cloning) list(flags ...string) (sha256 string) {
	s.Helper()
	for _, img := range decode[release.Report](s.site, s.run("build", "--json").stdout).Images {
		record := s.record(img.Name)
		passed := madeup.Smoke(record, artifact.Passed)
		for _, suite := range slices.DeleteFunc(record.Suites, func(suite string) bool { return suite == artifact.BaseSuite }) {
			passed.Checks = append(passed.Checks, artifact.Check{Suite: suite, Name: "pod", Result: artifact.Passed})
			passed.Runs = append(passed.Runs, artifact.SuiteRun{Suite: suite})
		}
		s.check(artifact.WriteJSON(s.out(img.Name).File(artifact.SmokeFile), passed))
		sha256 = record.SHA256
	}
	s.run(slices.Concat([]string{"release"}, s.places, flags)...)
	return sha256
}

// release wants the steps that are not unchanged, as STAGE=RESULT.
func (s cloning) release(code int, want string, flags ...string) outcome {
	s.Helper()
	s.check(os.RemoveAll(s.path("out")))
	o := s.exits(code, slices.Concat([]string{"release", "--json", "--verbose"}, s.places, flags)...)
	got := slices.DeleteFunc(strings.Fields(s.results(o)), func(step string) bool { return strings.HasSuffix(step, "=unchanged") })
	if !strings.HasPrefix(strings.Join(got, " ")+".", want) {
		s.Errorf("with %q, the steps are %q, want %q\n%s", flags, got, want, o.all)
	}
	return o
}

func (s cloning) wouldBuild(why string, flags ...string) {
	s.Helper()
	s.contains("the progress", s.release(0, "build=planned", append(flags, "--dry-run")...).all, why)
}

func (s cloning) index() channel.Index {
	return decode[channel.Index](s.site, s.read("channel", "index.json"))
}

const nothing = "."

func TestAFreshCloneReleasesOnlyWhatIsLacking(t *testing.T) {
	s := newCloning(t, "fresh", "smoke: [external-cloud]")
	first := s.list()

	t.Log("With no QEMU or Packer, it has nothing to do.")
	env := s.env
	s.env = append(s.env, "PATH=")
	o := s.release(0, nothing)
	s.env = env
	expect.Equal(t, "the reported build", decode[release.Report](s.site, o.stdout).Images[0].SHA256, first)
	expect.Equal(t, "the index", s.index().Number, 1)

	t.Log("It keeps the records as they should be.")
	id := s.listed("member", s.name)[0].ID
	s.check(images.Update(s.Context(), s.glance("member"), id, images.UpdateOpts{images.UpdateImageProperty{Op: images.RemoveOp, Name: "hw_disk_bus"}}).Err)
	s.edit("versions.yaml", "versions: [1.34.3]", "versions: [1.34.3], eol: 2031-01-31")
	s.release(0, "promote=done promote=done.", "--visibility=community")
	repaired, err := images.Get(s.Context(), s.glance("member"), id).Extract()
	s.check(err)
	expect.Equal(t, "the record", []any{repaired.Visibility, repaired.Properties["hw_disk_bus"]}, []any{images.ImageVisibilityCommunity, "scsi"})
	expect.Equal(t, "the end of life", s.index().Images[0].EOL, "2031-01-31")

	t.Log("One place that lacks it is enough to build, and so is a stricter test.")
	s.wouldBuild("other: no build of these inputs", "--cloud=other")
	s.edit("versions.yaml", "smoke:", "smoke_kubelet_args: [--node-ip=0.0.0.0], smoke:")
	s.wouldBuild("member: it is not known to have passed")
	s.edit("versions.yaml", "smoke_kubelet_args: [--node-ip=0.0.0.0], ", "")

	t.Log("What is revoked is not built again.")
	s.run("revoke", s.name, "--reason=panics", "--channel=channel")
	s.contains("the error", s.release(1, "name=failed name=failed build=skipped").all, "these inputs gave build "+first[:12], "panics")
	expect.Equal(t, "Packer's runs", len(s.read("runs")), 1)
}
