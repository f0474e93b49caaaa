package grype_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/client/grype"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/test/advisory"
	"github.com/nodekiln/nodekiln/test/expect"
)

var (
	libc    = inventory.Package{Kind: inventory.Deb, Name: "libc6", Version: "2.41-12", OS: "debian-13", Arch: "amd64", Source: "glibc", SourceVersion: "2.41-12"}
	headers = inventory.Package{Kind: inventory.Deb, Name: "linux-libc-dev", Version: "6.12.1-1", OS: "debian-13", Arch: "all", Source: "linux", SourceVersion: "6.12.1-1"}
	musl    = inventory.Package{Kind: inventory.APK, Name: "musl", Version: "1.2.5-r0", OS: "alpine-3.22.1", Source: "musl", SourceVersion: "1.2.5-r0", Place: inventory.Place{Image: "example.org/a:1"}}
	stray   = inventory.Package{Kind: inventory.Deb, Name: "zlib1g", Version: "1", OS: "unknown", Source: "zlib", SourceVersion: "1", Place: inventory.Place{Image: "example.org/b:1"}}
	stdlib  = inventory.Package{Kind: inventory.Go, Name: inventory.Stdlib, Version: "v1.24.1"}
	runc    = inventory.Package{Kind: inventory.Go, Name: advisory.Runc, Version: "v1.4.3"}
	all     = []inventory.Package{libc, headers, musl, stray, stdlib, runc, libc}
)

func match(t *testing.T) (vuln.Matches, error) {
	s, err := grype.Open(t.Context(), t.TempDir())
	if err != nil {
		return vuln.Matches{}, err
	}
	return s.Match(t.Context(), all)
}

func TestTheRealGrype(t *testing.T) {
	built := time.Now().Add(-48 * time.Hour).UTC().Truncate(time.Second)
	db := advisory.ForGrype(t, built,
		advisory.Advisory{Name: "glibc", Kind: inventory.Deb, OS: "debian-13", Package: "glibc", Fixed: "2.41-13", Aliases: []string{"CVE-0000-0001"}, Text: "\n\x1b[2J<b>"},
		advisory.Advisory{Name: "kernel", Kind: inventory.Deb, OS: "debian-13", Package: "linux"},
		advisory.Advisory{Name: "odd", Kind: inventory.Go, Package: advisory.Runc, Fixed: "the-next"},
		advisory.Advisory{Name: "go", Kind: inventory.Go, Package: inventory.Stdlib, Fixed: "1.24.2", Severity: "low"})
	db.Use(t)
	finds := func(t *testing.T) {
		m, err := match(t)
		expect.OK(t, err)
		expect.Equal(t, "scanner", m.Scanner.Database, built)
		expect.Equal(t, "packages with matches", len(m.ByRef), 2)
		expect.Equal(t, "glibc", m.ByRef[evidence.Ref(libc)], []vuln.Match{{Fixed: "2.41-13", Advisory: vuln.Advisory{
			ID: "MADE-UP-glibc", Aliases: []string{"CVE-0000-0001"}, Severity: vuln.High,
			Summary: "Made up for a test of nodekiln. No such vulnerability is known. [2J<b>",
		}}})
		expect.Equal(t, "systems with no advisories", m.Unknown, []string{"alpine-3.22.1"})
		expect.Equal(t, "versions that were not compared", m.Uncompared, []string{"1.4.3"})
	}
	fails := func(t *testing.T, parts ...string) {
		_, err := match(t)
		expect.Error(t, err, parts...)
	}
	settings := func(t *testing.T, text string) {
		t.Chdir(t.TempDir())
		expect.OK(t, os.WriteFile(".grype.yaml", []byte(text), 0o600))
	}

	t.Run("no setting hides a finding", func(t *testing.T) {
		settings(t, "{ignore: [{vulnerability: MADE-UP-glibc}], only-notfixed: true, distro: 'ubuntu:22.04', by-cve: true, output: table, file: x,"+
			" fail-on-severity: low, log: {quiet: true, level: error}, match: {golang: {always-use-cpe-for-stdlib: false}}}")
		finds(t)
	})
	t.Run("an update fails, and the database will do", func(t *testing.T) {
		server := httptest.NewServer(http.NotFoundHandler())
		defer server.Close()
		t.Setenv("GRYPE_DB_UPDATE_URL", server.URL)
		t.Setenv("GRYPE_DB_AUTO_UPDATE", "true")
		finds(t)
	})
	t.Run("excluded paths", func(t *testing.T) {
		settings(t, "exclude: ['**/status']")
		fails(t, "exclude could hide")
	})
	t.Run("missing", func(t *testing.T) {
		t.Setenv("PATH", t.TempDir())
		fails(t, "grype is not installed")
	})
	t.Run("no database", func(t *testing.T) {
		t.Setenv("GRYPE_DB_CACHE_DIR", t.TempDir())
		fails(t, "grype db update", "does not exist")
	})
	t.Run("stale", func(t *testing.T) {
		settings(t, "db: {validate-age: false, max-allowed-built-age: 24h}")
		fails(t, "grype db update", "was built 2 days ago")
	})
	stored := filepath.Join(os.Getenv("GRYPE_DB_CACHE_DIR"), "6", "vulnerability.db")
	edit := func(t *testing.T, file, sql string) {
		expect.OK(t, host.Run(t.Context(), host.Command(t.Context(), "sqlite3", file, sql)))
	}
	t.Run("changed since its import", func(t *testing.T) {
		settings(t, "db: {validate-by-hash-on-start: false}")
		edit(t, stored, "delete from affected_package_handles")
		fails(t, "checksum")
	})
	// Only the first of these is a warning of grype's.
	for _, c := range []struct{ name, blob, change, purl, complaint string }{
		{"an OS's", "2.41-13", "'{'", "pkg:deb/debian/glibc@2.41-12?distro=debian-13", "matcher returned error"},
		{"a module's", "the-next", "'{'", "pkg:golang/" + advisory.Runc + "@v1.4.3", "could not match by package ecosystem"},
		{"Go's own", "1.24.2", "'{'", "cpe:2.3:a:golang:go:1.24.1:-:*:*:*:*:*:*", "could not match by package CPE"},
		{"a range in an", "the-next", "replace(value, '003c ', '003c (')", "pkg:golang/" + advisory.Runc + "@v1.4.3", "unable to parse constraint"},
	} {
		t.Run(c.name+" advisory damaged before the import", func(t *testing.T) {
			whole, err := os.ReadFile(db.File)
			expect.OK(t, err)
			damaged := filepath.Join(t.TempDir(), "damaged.db")
			expect.OK(t, os.WriteFile(damaged, whole, 0o600))
			edit(t, damaged, "update blobs set value = "+c.change+" where value like '%ranges%"+c.blob+"%'")
			expect.OK(t, host.Run(t.Context(), host.Command(t.Context(), "grype", "db", "import", damaged)))
			if output, err := host.Output(t.Context(), host.Command(t.Context(), "grype", c.purl)); err != nil || !strings.Contains(string(output), "No vulnerabilities found") {
				t.Errorf("grype itself no longer takes this for clean: %s, %v", output, err)
			}
			fails(t, "may lack vulnerabilities", c.complaint)
		})
	}
}
