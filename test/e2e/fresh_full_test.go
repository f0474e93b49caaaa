//go:build e2e && full

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/image/v2/images"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/test/advisory"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
	"github.com/nodekiln/nodekiln/test/vault"
)

func TestFullFreshCloneAfterChanges(t *testing.T) {
	s := newCloning(t, "changes", "smoke: []")
	s.list()

	t.Log("Other properties, suites or runners, another key, or a lost file, have it built.")
	for _, edit := range [][2]string{{"[one]", "[two]"}, {"smoke: []", "smoke: [join]"}} {
		s.edit("versions.yaml", edit[0], edit[1])
		s.wouldBuild("other properties, drivers or suites")
		s.edit("versions.yaml", edit[1], edit[0])
	}
	s.edit("versions.yaml", "smoke: []", "smoke_runners: [qemu, nova], smoke: []")
	s.contains("the error", s.exits(1, append([]string{"release", "--verbose"}, s.places...)...).all, "other properties, drivers or suites", "no compute service")
	s.edit("versions.yaml", "smoke_runners: [qemu, nova], ", "")
	s.run("keygen", "--key=new.key")
	s.wouldBuild("member: cloud member: it is signed by", "--key=new.key", "--trust=cosign.pub")
	sbom := s.path("channel", filepath.Dir(s.index().Images[0].Path), artifact.SBOMFile)
	s.check(os.Rename(sbom, s.path("aside")))
	s.wouldBuild("its folder has lost a file")
	s.check(os.Rename(s.path("aside"), sbom))

	t.Log("A record is not kept by its properties alone.")
	id := s.listed("member", s.name)[0].ID
	stored, err := images.Get(s.Context(), s.glance("member"), id).Extract()
	s.check(err)
	note := func(sha512 string) {
		change := images.UpdateImageProperty{Op: images.ReplaceOp, Name: "nodekiln_sha512", Value: sha512}
		s.check(images.Update(s.Context(), s.glance("member"), id, images.UpdateOpts{change}).Err)
	}
	note(strings.Repeat("0", 128))
	s.wouldBuild("holds other bytes")
	note(fmt.Sprint(stored.Properties["os_hash_value"]))

	t.Log("The same bytes need no test, unless one has failed here.")
	s.release(0, nothing, "--dry-run")
	s.run("build")
	again := append([]string{"release", "--verbose"}, s.places...)
	s.contains("the output", s.run(again...).stdout, "is listed already")
	s.refused("ssh_host_ed25519_key", "smoke")
	s.refused("has a failed test of it", again...)

	t.Log("The index is renewed, also by a run in which every image fails.")
	for code, steps := range []string{"promote=done.", "name=failed"} {
		if code == 1 {
			s.run("revoke", s.name, "--reason=panics", "--channel=channel")
		}
		s.run("renew", "--channel=channel", "--expires=3s")
		before := s.index().Number
		time.Sleep(2 * time.Second) // past half its time, in whole seconds
		s.release(code, steps)
		expect.Equal(t, "the index", s.index().Number, before+1)
	}
	s.run("revoke", s.name, "--undo", "--channel=channel", "--expires=30d")

	t.Log("Going back to earlier inputs takes --rollback.")
	s.check(os.RemoveAll(s.path("out")))
	s.edit("copy.pkr.hcl", "build {", "build { # changed")
	s.sketchDisk("disk.qcow2", "1.34.3", 9)
	second := s.list()
	s.edit("copy.pkr.hcl", "build { # changed", "build {")
	s.contains("the error", s.release(1, "name=failed name=failed").all, "was superseded", "--rollback")
	s.wouldBuild("no build of these inputs", "--rollback")

	t.Log("Where the rebuild is revoked, its stand-in will do for those inputs.")
	s.run(append([]string{"revoke", second, "--reason=panics"}, s.places...)...)
	s.release(0, nothing)

	t.Log("A waiver is no pass.")
	s.edit("copy.pkr.hcl", "build {", "build { # once more")
	s.sketchDisk("disk.qcow2", "1.34.3", 10)
	for _, command := range [][]string{{"build"}, {"sign"}, append([]string{"publish"}, s.places...), append([]string{"promote", s.name, "--waive-smoke=urgent"}, s.places...)} {
		s.run(command...)
	}
	s.wouldBuild("without having passed its test")
}

func TestFullFreshCloneScansWhatIsListed(t *testing.T) {
	need.Programs(t, "grype")
	s := newCloning(t, "scanned", "scan: false, smoke: []")
	knows := func(advisories ...advisory.Advisory) {
		s.env = append(s.env, advisory.ForGrype(t, time.Now(), advisories...).Env...)
	}
	knows()
	s.list()
	s.edit("versions.yaml", "scan: false", "scan: {refuse: all}")
	s.wouldBuild("not known to have passed the test and the scan")
	s.list()
	s.contains("the output", s.release(0, nothing).stdout, "no findings, by the database of")

	knows(advisory.Advisory{Name: "kubelet", Kind: inventory.Deb, OS: "debian-13", Package: "kubelet"})
	s.contains("the error", s.release(1, "scan=failed").all, "MADE-UP-kubelet", "this very build stays listed")
	s.places = s.places[:1]
	s.contains("the output", s.release(0, "scan=skipped.").stdout, "a cloud keeps no SBOM")
}

func TestFullFreshCloneHasAnImageToUpgradeFrom(t *testing.T) {
	s := newCloning(t, "older", "smoke: []")
	s.sketchDisk("disk.qcow2", "1.33.4", 8)
	s.edit("versions.yaml", "'1.34': {versions: [1.34.3]", "'1.33': {versions: [1.33.4]")
	s.run("lock")
	s.list()
	s.write("versions.yaml", s.read("versions.yaml")+"  '1.34': {versions: [1.34.3], variants: [older], smoke: [upgrade]}\n")
	s.run("lock")
	const newer = "build=planned smoke=planned sign=planned publish=planned"
	s.release(0, newer, "--dry-run")
	s.places = s.places[:1]
	s.release(0, "build=planned "+newer, "--dry-run")

	t.Log("It is built, and nothing else becomes of it. The template cannot make the newer one.")
	s.contains("the output", s.release(1, "build=done build=failed").stdout, "only for the next series to upgrade from")

	t.Log("If it comes out otherwise than what is listed, no later run can take it for a rebuild.")
	s.sketchDisk("disk.qcow2", "1.33.4", 9)
	s.release(1, "build=done build=failed")
	_, err := s.out("debian-13-kube-older-v1.33.4").Image()
	expect.Error(t, err, "")
}

func TestFullPackerGetsNoTokenThatSigns(t *testing.T) {
	s := copyingSite(t)
	s.env = append(s.env, vault.Start(t).Env()...)
	s.write("script", `echo "token: ${VAULT_TOKEN:-none}" >seen`)
	s.run("keygen", "--key=hashivault://site")
	s.refused("ssh_host_ed25519_key", "release", "--key=hashivault://site", "--channel=channel")
	expect.Equal(t, "what the template saw", s.read("seen"), "token: none\n")
}
