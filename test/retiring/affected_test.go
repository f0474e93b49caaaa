package retiring_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	gopher "github.com/gophercloud/gophercloud/v2/openstack"
	"github.com/gophercloud/gophercloud/v2/openstack/image/v2/images"

	"github.com/nodekiln/nodekiln/internal/app/survey"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/store/glance"
	"github.com/nodekiln/nodekiln/test/advisory"
	"github.com/nodekiln/nodekiln/test/compute"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
)

// node is a build with some software and its SBOM, made on a day of December.
func (s *site) node(version string, day int, software madeup.Node) *build {
	b := s.build(version)
	inv := software.Install(&b.Image)
	b.Built, b.Settings = b.Built.AddDate(0, 0, day), &artifact.Settings{}
	expect.OK(s, evidence.Commit(b.dir, b.Image, inv))
	return b
}

// aged gives a build the SBOM of an earlier release.
func (s *site) aged(b *build) *build {
	text, err := os.ReadFile(b.dir.File(artifact.SBOMFile))
	expect.OK(s, err)
	expect.OK(s, os.WriteFile(b.dir.File(artifact.SBOMFile), []byte(strings.Replace(string(text), `"nodekiln:schema"`, `"other"`, 1)), 0o600))
	return b
}

func (b *build) out() string   { return filepath.Dir(string(b.dir)) }
func (b *build) short() string { return b.SHA256[:12] }

func (o output) exposure() (e survey.Exposure) {
	o.t.Helper()
	expect.OK(o.t, json.Unmarshal([]byte(o.stdout), &e))
	return e
}

// judges wants each build's verdict, and after a colon the number of the build that mends it.
func (o output) judges(want string, builds ...*build) output {
	o.t.Helper()
	all := o.exposure().Builds
	got := slice.Map(builds, func(b *build) string {
		judged, _ := slice.Find(all, func(j survey.Judged) bool { return j.SHA256 == b.SHA256 })
		for n, next := range builds {
			if judged.MendedBy != nil && judged.MendedBy.SHA256 == next.SHA256 {
				return fmt.Sprint(judged.Verdict, ":", n)
			}
		}
		return string(judged.Verdict)
	})
	expect.Equal(o.t, "verdicts", strings.Join(got, ", "), want)
	return o
}

func (o output) lacks(parts ...string) output {
	o.t.Helper()
	for _, part := range parts {
		if strings.Contains(o.stdout+o.stderr, part) {
			o.t.Errorf("the output has %q", part)
		}
	}
	return o
}

func TestAffectedByAnAdvisory(t *testing.T) {
	s := newSite(t)
	const runc, cve = "github.com/opencontainers/runc", "CVE-0000-0001"
	advisory.ForGrype(t, time.Now(),
		advisory.Advisory{Name: "runc", Kind: inventory.Go, Package: runc, Fixed: "1.3.3", Aliases: []string{cve, "GO-0000-0001"}},
		advisory.Advisory{Name: "ssh", Kind: inventory.Deb, OS: "debian-13", Package: "openssh", Fixed: "1:10.0p1-7", Aliases: []string{cve}},
		advisory.Advisory{Name: "kernel", Kind: inventory.Deb, OS: "debian-13", Package: "linux"},
		advisory.Advisory{Name: "past", Kind: inventory.Go, Package: runc, Fixed: "1.0.0", Aliases: []string{"CVE-0000-0002"}}).Use(t)
	b := s.offer(s.node("1.34.2", 0, madeup.Node{OpenSSH: "1:10.0p1-6"}), s.node("1.34.3", 1, madeup.Node{Runc: "1.3.1"}),
		s.node("1.34.3", 2, madeup.Node{Runc: "1.3.2"}), s.node("1.34.3", 3, madeup.Node{}))
	ask := func(code int, args ...string) output {
		t.Helper()
		return s.run(code, append([]string{"affected", "--channel", "www", "--key", "cosign.pub"}, args...)...)
	}

	// The database has this ID only as an alias. Its CVE leads on to the advisory for Debian's package.
	ask(1, "go-0000-0001", "--json").judges("affected:3, affected:3, affected:3, not affected", b...).says("affects 3 builds")
	ask(1, "MADE-UP-kernel").says("linux-image-6.12.48-cloud-amd64 6.12.48-1", "no build yet", "superseded", "no server was looked at")
	ask(0, "CVE-0000-0002").says("Not affected: 4 builds", "is about: "+runc)
	ask(1, "CVE-0000-0003").says("names no package for CVE-0000-0003").lacks("ot affected")

	revoke := func(b *build, reason string, args ...string) output {
		return s.run(0, append([]string{"revoke", b.short(), "--channel", "www", "--reason", reason}, args...)...)
	}
	revoke(b[3], "see MADE-UP-runc", "--dry-run").says("build " + b[2].short() + ", which comes back, has MADE-UP-runc too, in " + runc + " v1.3.2")
	revoke(b[3], "runc=1.3.3", "--dry-run").lacks("comes back")
	t.Setenv("PATH", t.TempDir())
	ask(1, cve).says("grype is not installed", "needs no scanner")
	revoke(b[3], cve, "--json").results("done").says("no telling whether build "+b[2].short(), "grype is not installed")
	ask(1, "runc<1.3.3", "--json").judges("not affected, affected, affected, not affected", b...) // a revoked build mends nothing
}

func TestABuildThatWasRevokedAndDeletedMendsNothing(t *testing.T) {
	s, flawed := newSite(t), madeup.Node{Runc: "1.3.2"}
	b := s.offer(s.node("1.34.2", 0, flawed), s.node("1.34.3", 1, flawed), s.node("1.34.3", 2, madeup.Node{}), s.node("1.34.4", 3, flawed))
	s.run(0, "revoke", b[2].short(), "--channel", "www", "--reason", "it hangs")
	s.run(0, "prune", "--channel", "www", "--keep", "1", "--except", "1.34.2", "--delete", "--yes")
	s.run(1, "affected", "runc<1.3.3", "--channel", "www", "--out", b[2].out(), "--json").judges("affected, , not affected, affected", b...)
}

func TestAffectedTakesNoOldOrMissingSBOMForSound(t *testing.T) {
	s := newSite(t)
	s.run(1, "affected", "runc<1.3.3").says("no build to judge")
	s.run(2, "affected", "runc<").says("no comparison")
	s.run(2, "affected", "runc", "--out", "mistyped").says("no such folder")
	b, other := s.node("1.34.3", 0, madeup.Node{}), s.node("1.34.3", 0, madeup.Node{})
	ask := func(code int, text string) output { t.Helper(); return s.run(code, "affected", text, "--out", b.out()) }
	ask(0, "runc<1.3.3").says("Not affected: 1 build")
	ask(0, "openssh<9.8").says("Not found in any package: 1 build", "/pause in registry.k8s.io/pause").lacks("ot affected")
	ask(1, "rnuc<1.3.3").says("lists a package called rnuc")
	s.run(1, "affected", "runc<1.3.3", "--out", b.out(), "--channel", "absent").says("Not affected: 1 build", "incomplete", "absent")

	sbom := s.aged(b).dir.File(artifact.SBOMFile)
	ask(1, "runc<1.3.3").says("unknown", "an earlier nodekiln wrote this SBOM", "may affect 1 build").lacks("ot affected")
	expect.OK(t, os.Rename(other.dir.File(artifact.SBOMFile), sbom))
	ask(1, "runc<1.3.3").says("unknown", "is for other bytes")
	expect.OK(t, os.Remove(sbom))
	ask(1, "runc<1.3.3").says("unknown", "no SBOM is within reach")
	ask(1, "kernel<6.12.49").says("affects 1 build") // the record still shows that much
	inventory.Cache("cache").Keep(b.SHA256, madeup.Node{}.Install(&b.Image))
	ask(0, "runc<1.3.3")
}

func TestAffectedNamesEveryServer(t *testing.T) {
	s := newCloudSite(t)
	m, nova := newManagement(t), compute.Start(t, lab.Get(t))
	b := s.offer(s.node("1.34.3", 0, madeup.Node{Runc: "1.3.1"}), s.node("1.34.3", 1, madeup.Node{Runc: "1.3.2"}), s.node("1.34.3", 2, madeup.Node{}))
	for _, each := range b {
		s.release("member", each, glance.Community)
	}
	s.run(0, "revoke", b[1].id, "--reason", "bad", "--cloud", "member", "--force")
	s.run(0, "list", "--long", "--cloud", "member").says("nodekiln_runc", "nodekiln_kernel", "nodekiln_containerd")
	if listed := strings.Join(strings.Fields(s.run(0, "list", "--long", "--channel", "www").stdout), " "); !strings.Contains(listed, "kernel 6.12.48-1 containerd 2.1.4 runc 1.3.2") {
		t.Error("list --long lacks the versions")
	}
	store := s.client("member", gopher.NewImageV2)
	image := func(options images.CreateOpts) string {
		made, err := images.Create(t.Context(), store, options).Extract()
		expect.OK(t, err)
		return made.ID
	}
	servers := []compute.Server{
		{Name: "on-revoked", Project: "member", Image: b[1].id, FromVolume: true}, {Name: "mended", Project: "member", Image: b[2].id},
		{Name: "theirs\x1b[2J", Project: "other", Image: b[0].id}, {Name: "unrelated", Project: "member", Image: image(images.CreateOpts{Name: "plain"})},
		{Name: "on-copy", Project: "member", Image: image(images.CreateOpts{Name: "copy", Tags: []string{artifact.CopyTag + b[0].SHA256}})},
		{Name: "on-snapshot", Project: "member", Image: image(images.CreateOpts{Name: "snapshot", Properties: map[string]string{"nodekiln_sha256": b[0].SHA256}})},
	}
	want := []string{"on-revoked", "on-copy", "on-snapshot", "superseded", "revoked", "member (", "Not judged: 1 server", b[2].short() + "), listed in channel www, cloud "}
	for n := range 5 {
		servers, want = append(servers, compute.Server{Name: fmt.Sprint("node-", n), Project: "member", Image: b[0].id}), append(want, fmt.Sprint("node-", n))
	}
	nova.Set(servers...)
	ask := func(cloud string, args ...string) output {
		t.Helper()
		return s.run(1, append([]string{"affected", "runc<1.3.3", "--cloud", cloud}, args...)...)
	}
	ask("member", "--channel", "www").says(want...).says("cannot see other projects' servers", "affects 2 builds and 8 servers").lacks("theirs", "\nmended ")
	ask("admin", "--channel", "www").says("theirs [2J", "and 9 servers").lacks("cannot see")

	// With no channel, Glance's record still tells of runc, but clears nothing.
	alone := ask("member", "--json").judges("affected, affected, unknown", b...).says("--channel")
	ask("member").says("perhaps " + b[2].Name + " (" + b[2].short()).lacks("no build yet")
	oldest, _ := slice.Find(alone.exposure().Builds, func(j survey.Judged) bool { return j.SHA256 == b[0].SHA256 })
	m.template("default/web", "id: %s", b[0].id)
	const machine = "labels: {cluster.x-k8s.io/cluster-name: %s}, spec: {instanceID: %s, imageUUID: %s}"
	m.add(infra+"v1beta1", "OpenStackMachine", "default/web-1", machine, "web", oldest.Servers()[0].ID, b[0].id)
	m.add(infra+"v1beta1", "OpenStackMachine", "default/abroad-1", machine, "abroad", "elsewhere", b[0].id)
	m.add(infra+"v1beta1", "OpenStackMachine", "default/abroad-2", machine, "abroad", "far", uuid.NewString())
	ask("member", "--channel", "www", "--kubeconfig", "mgmt.yaml").
		says("default/web", "default/abroad", "not visible", "and 9 servers", "in another cloud or project", "1 server whose build is not known")
	ask("member", "--cloud", "admin", "--channel", "www", "--kubeconfig", "mgmt.yaml").says("and 10 servers", "Not judged: 1 server", "1 server whose build is not known")

	nova.Set(servers[1])
	sound := []string{"affected", "runc<1.3", "--cloud", "member", "--channel", "www"}
	s.run(0, sound...)
	expect.OK(t, images.Delete(t.Context(), store, b[2].id).Err)
	s.run(1, sound...).says("deleted, or not visible", "1 server whose build is not known")
	nova.Fail(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadRequest) })
	s.run(1, sound...).says("the query for servers failed", "incomplete")
}
