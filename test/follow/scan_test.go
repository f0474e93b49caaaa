package follow

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/test/advisory"
	"github.com/nodekiln/nodekiln/test/expect"
)

// The disks are adopted ones, so that a release needs no build, and a scan asks no archive.
func TestScansFromThePublisherToTheFollower(t *testing.T) {
	s := newSite(t)
	t.Chdir(s.dir)
	s.env["COSIGN_PASSWORD"] = ""
	s.run(0, "keygen")
	s.flags = []string{"--cloud", "member"}
	name, day := nameOf("1.34.3"), func(n int) string { return time.Now().UTC().AddDate(0, 0, n).Format(time.DateOnly) }
	catalog := func(scan string) {
		s.write("versions.yaml", []byte("schema: 1\ndefaults: {smoke: [], scan: "+scan+"}\nseries: {'1.34': {versions: [1.34.3]}}\n"))
	}
	const reason = "<b>unused</b> $(id) `id`"
	excuse := func(until string) {
		s.write("ours.json", advisory.Exception("glibc", "pkg:deb/debian/glibc", until, reason))
	}
	c, err := channel.Open(s.path("source"), channel.Config{})
	expect.OK(t, err)
	index := func() channel.Index {
		index, err := c.Latest(t.Context(), nil)
		expect.OK(t, err)
		return index
	}
	nodekiln := func(code int, words string) outcome { t.Helper(); return s.run(code, strings.Fields(words)...) }
	const promote, releasing = "promote --channel source", "release --channel source"

	// Without scan, grype has no part in a release. With it, a lack shows before any work.
	t.Setenv("GRYPE_DB_AUTO_UPDATE", "false")
	t.Setenv("GRYPE_DB_CACHE_DIR", t.TempDir())
	catalog("false")
	_, first := advisory.Node{Adopted: true}.Write(t, "out")
	nodekiln(0, releasing)
	s.sync(0).gave("1.34.3 imported")
	nodekiln(0, "scan --if-asked").says("There is no image to scan")
	catalog("true")
	nodekiln(1, releasing).says("the catalog asks for a scan", "grype db update")
	nodekiln(1, promote).says("there is no scan.json; run `nodekiln scan`")
	nodekiln(0, releasing+" --dry-run").says("would scan, sign")
	nodekiln(0, "plan").says("due   built")

	// An advisory appears.
	db := advisory.ForGrype(t, time.Now().Add(-48*time.Hour),
		advisory.Advisory{Name: "glibc", Kind: inventory.Deb, OS: "debian-13", Package: "glibc", Fixed: "2.41-13"},
		advisory.Advisory{Name: "library", Kind: inventory.Go, Package: advisory.Runc, Fixed: "1.1.1", Severity: "critical"})
	db.Use(t)
	out := nodekiln(1, "scan --channel source --cloud member --record").says("in channel source and cloud member): 1 critical, 1 high", "in index 2").stdout
	if strings.Index(out, "REFUSED") > strings.Index(out, "wait for upstream") {
		t.Errorf("the table does not lead with what is refused:\n%s", out)
	}
	seen := index().FirstSeen["MADE-UP-glibc"]
	expect.Equal(t, "open findings", index().Images[0].Scan.Open, map[vuln.Severity]int{vuln.Critical: 1, vuln.High: 1})
	nodekiln(1, "scan --channel source --record").says("in index 2")
	nodekiln(1, "scan --cloud member --out nowhere").says("no SBOM is within reach")
	s.importAsOSISM(osismName("1.33.9"), "/theirs", markedDisk("theirs"))
	nodekiln(0, "scan --cloud admin").says("not nodekiln's have no SBOM", osismName("1.33.9"))

	// A rebuild with the same finding is refused before its test, and so is its promotion.
	dir, second := advisory.Node{Adopted: true, Mark: "again"}.Write(t, "out")
	same := first.SHA256[:12] + " stays listed in channel source, and has the same: MADE-UP-glibc"
	nodekiln(1, releasing).says("MADE-UP-glibc (high) in glibc 2.41-12", "smoke              skipped", same)
	nodekiln(1, releasing+" --dry-run").says("by its last scan")
	nodekiln(1, promote).says("not signed")
	nodekiln(0, "sign")
	nodekiln(1, promote+" 1.34.3 --waive-smoke urgent").says(same)

	// Only an exception that holds lets it through, and only once it is signed.
	catalog("{exceptions: ours.json}")
	nodekiln(2, "scan").says("ours.json")
	s.write("ours.json", advisory.Exception("glibc", "pkg:deb/ubuntu/glibc", day(1), reason))
	nodekiln(1, "scan").says("an exception names MADE-UP-glibc, but not for pkg:deb/debian/libc")
	excuse(day(-1))
	nodekiln(1, promote).says("whose exception ended on " + day(-1))
	excuse(day(1))
	nodekiln(1, promote).says("exceptions that its scan lacks")
	nodekiln(0, "scan out/"+name).says("excused until " + day(1) + ": " + reason)
	nodekiln(1, promote).says("has changed since it was signed")
	nodekiln(0, "sign")
	catalog("true")
	nodekiln(1, promote).says("MADE-UP-glibc")
	catalog("{exceptions: ours.json, max_age: 1d}")
	nodekiln(1, promote).says("its scan is too old")
	catalog("{exceptions: ours.json, refuse: fixed}")
	nodekiln(1, promote).says("MADE-UP-library")
	catalog("{exceptions: ours.json}")
	expect.OK(t, os.Rename(dir.File(artifact.ScanFile), "aside"))
	nodekiln(1, promote).says("there is no scan.json")
	expect.OK(t, os.Rename("aside", dir.File(artifact.ScanFile)))
	nodekiln(0, releasing+" --verbose").says("scan               unchanged")
	nodekiln(0, "verify out/"+name).says("https://openvex.dev/ns")
	entry := index().Current()[0]
	expect.Equal(t, "the listed build", entry.SHA256, second.SHA256)
	expect.Equal(t, "when the rebuild's finding was first seen", entry.Scan.Findings[1].FirstSeen, seen)
	expect.Equal(t, "its reason", entry.Scan.Findings[1].Exception.Reason, reason)

	// grype itself understands the published exceptions.
	published := filepath.Dir(s.path("source", entry.Path))
	report, err := host.Output(t.Context(), host.Command(t.Context(), "grype", "--vex", filepath.Join(published, artifact.ExceptionsFile), "sbom:"+dir.File(artifact.SBOMFile)))
	if err != nil || strings.Contains(string(report), "MADE-UP-glibc") || !strings.Contains(string(report), "MADE-UP-library") {
		t.Errorf("grype with the published exceptions: %s, %v", report, err)
	}

	// The follower has no catalog. It takes the publisher's exceptions, unless it has its own.
	expect.OK(t, os.Remove("versions.yaml"))
	var scans release.Scans
	expect.OK(t, json.Unmarshal([]byte(s.run(0, "scan", published, "--json").stdout), &scans))
	expect.Equal(t, "findings in JSON", len(scans.Images[0].Findings), 3)
	excuse(day(-1))
	s.sync(1, "--scan", "high", "--scan-exceptions", "ours.json").gave("1.34.3 failed").says(first.SHA256[:12] + " stays listed, and has the same")
	s.sync(1, "--scan", "critical", "--scan-refuse", "all").says("MADE-UP-library")
	s.sync(2, "--scan", "grave").says("use one of: critical")
	s.has(s.listed("member", name), map[string]string{"nodekiln_sha256": first.SHA256})
	s.sync(0, "--scan", "high").gave("1.34.3 imported")

	// A new patch has no namesake, so its refusal tells of the patch that users go on taking.
	advisory.Node{Adopted: true, Kubernetes: "1.34.4"}.Write(t, "out")
	nodekiln(0, releasing+" 1.34.4")
	before := name + "'s build " + second.SHA256[:12] + " stays listed"
	s.sync(1, "--scan", "high").says(before + ", and has the same")
	catalog("true")
	advisory.Node{Adopted: true, Kubernetes: "1.34.5", Glibc: "2.41-11"}.Write(t, "out")
	nodekiln(1, releasing+" 1.34.5 --cloud member").says(before+" in cloud member, and has the same", nameOf("1.34.4")+"'s build")
	expect.OK(t, os.Remove("versions.yaml"))

	// An earlier release's SBOM is never clean.
	sbom := strings.Replace(string(s.read(dir.File(artifact.SBOMFile))), "nodekiln:schema", "nodekiln:other", 1)
	expect.OK(t, artifact.WriteFile(dir.File(artifact.SBOMFile), []byte(sbom)))
	nodekiln(1, "scan").says("INCOMPLETE", "an earlier nodekiln wrote its SBOM")
}
