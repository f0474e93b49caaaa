package release

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/internal/input/update"
	"github.com/nodekiln/nodekiln/test/advisory"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/github"
)

// everyRelease is a mirror that has the files of any release, but for one.
func everyRelease(t *testing.T, but string) string {
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: "amd64"})
	expect.OK(t, err)
	manifest, _ := image.RawManifest()
	config, _ := image.RawConfigFile()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.Contains(r.URL.Path, but):
			http.NotFound(w, r)
		case strings.Contains(r.URL.Path, "/manifests/"):
			w.Header().Set("Content-Type", "application/vnd.docker.distribution.manifest.v2+json")
			_, _ = w.Write(manifest)
		case strings.Contains(r.URL.Path, "/blobs/"):
			_, _ = w.Write(config)
		default:
			_, _ = w.Write([]byte(strings.Repeat("0", 64)))
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}

// The archive is a stand-in here; lock's own test holds Newest to a real refresh.
func TestWhoCanMend(t *testing.T) {
	glibc := func(name, fixed string) advisory.Advisory {
		return advisory.Advisory{Name: name, Kind: inventory.Deb, OS: "debian-13", Package: "glibc", Fixed: fixed}
	}
	module := func(name, path, fixed string) advisory.Advisory {
		return advisory.Advisory{Name: name, Kind: inventory.Go, Package: path, Fixed: fixed}
	}
	advisory.ForGrype(t, time.Now(), glibc("archived", "2.41-13"), glibc("announced", "2.41-14"), glibc("unfixed", ""),
		module("patch", advisory.Runc, "1.4.4"), module("no-files", advisory.Runc, "1.4.5"), module("new-line", advisory.Runc, "1.5.0"),
		module("kubelet", advisory.Kubernetes, "1.34.4")).Use(t)
	hub := github.Start(t)
	hub.Publish(github.Runc, github.Release{Tag: "v1.4.4"}, github.Release{Tag: "v1.4.5"}, github.Release{Tag: "v1.5.0"})
	hub.Publish(github.Kubernetes, github.Release{Tag: "v1.34.4"})

	t.Chdir(t.TempDir())
	config := Config{
		Catalog: "my site.yaml", Out: "out", GitHub: GitHub{API: hub.URL}, Selection: catalog.Selection{Versions: []string{"1.34.3"}},
		Fetch: fetch.Config{Cache: filepath.Join(t.TempDir(), "cache"), Mirror: everyRelease(t, "v1.4.5")},
	}
	var archiveDown error
	open := func() *Pipeline {
		p, err := Open(t.Context(), config)
		expect.OK(t, err)
		p.newest = func(lock.Resolver, context.Context, *lock.Lock, catalog.Image) ([]inventory.Package, error) {
			return advisory.Glibc("2.41-13"), archiveDown
		}
		return p
	}
	// scan compares who can mend each of the parts' findings. The library in the kubelet is always upstream's.
	scan := func(want string) error {
		t.Helper()
		all, err := open().Scan(t.Context(), false)
		expect.OK(t, err)
		var got []string
		for _, f := range vuln.Distinct(all.Images[0].Findings) {
			if f.Part != "" {
				got = append(got, strings.TrimPrefix(f.ID, advisory.Prefix)+":"+string(f.Mend.By))
			} else if f.Mend.By != vuln.Upstream || f.Places[0].Path != "/usr/bin/kubelet" {
				t.Errorf("%s in %s: %+v", f, f.Places, f.Mend)
			}
		}
		equal(t, strings.Join(got, " "), want)
		return all.Err()
	}
	write := func(hold string) {
		text := "schema: 1\ndefaults: {runc: 1.4.3, scan: true}\nseries: {'1.34': {versions: [1.34.3], hold: " + hold + "}}\n"
		expect.OK(t, os.WriteFile(config.Catalog, []byte(text), 0o600))
	}
	advisory.Node{}.Write(t, "out")

	write("true")
	archiveDown = errors.New("no route")
	expect.Error(t, scan("announced:perhaps archived:perhaps kubelet:later new-line:later no-files:later patch:later unfixed:upstream"),
		"the archives could not be asked: no route")

	// That update cannot edit a catalog does not put the patch out of the site's reach.
	archiveDown = nil
	expect.OK(t, os.WriteFile(config.Catalog, []byte(`{schema: 1, defaults: {runc: "1.4.\x33", scan: true}, series: {"1.34": {versions: [1.34.3]}}}`), 0o600))
	expect.Error(t, scan("announced:later archived:site kubelet:site new-line:later no-files:perhaps patch:perhaps unfixed:upstream"),
		"put runc 1.4.5 into the catalog by hand")

	write("false")
	expect.Error(t, scan("announced:later archived:site kubelet:site new-line:later no-files:later patch:site unfixed:upstream"),
		"MADE-UP-archived (high) in glibc 2.41-12: run `nodekiln lock --refresh-os --catalog 'my site.yaml'`",
		"runc v1.4.3: run `nodekiln update --components --catalog 'my site.yaml'`, and release again; that takes runc 1.4.4",
		"run `nodekiln update --catalog 'my site.yaml'`")
	plan, err := open().Plan(t.Context(), Target{})
	expect.OK(t, err)
	equal(t, plan.Images[0].Scan+" "+plan.Images[0].Stage, "refused built")

	// The commands do what was promised.
	_, err = open().Update(t.Context(), Update{Wanted: update.Wanted{Components: true}, GitHub: config.GitHub})
	expect.OK(t, err)
	expect.Error(t, scan("announced:later archived:site kubelet:successor new-line:later no-files:later patch:site unfixed:upstream"),
		"the catalog has 1.4.4 already")
	advisory.Node{Runc: open().images[0].Runc, Glibc: "2.41-13"}.Write(t, "out")
	expect.OK(t, scan("announced:later kubelet:successor new-line:later no-files:later unfixed:upstream"))

	hub.Intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		w.WriteHeader(http.StatusUnauthorized)
		return true
	})
	expect.Error(t, scan("announced:later kubelet:successor new-line:perhaps no-files:perhaps unfixed:upstream"), "releases could not be read")
}

func TestAReleaseScansBeforeItBootsAndOnlyIfAsked(t *testing.T) {
	p, r := project(t, "1.34.3"), Release{Signer: newSigner(t)}
	stages := func() string {
		return strings.Join(slice.Map(p.deliverTo(r.Target).releaseStages(r, work{}), func(s stage) string { return s.name }), " ")
	}
	t.Setenv("PATH", t.TempDir())
	equal(t, stages(), "build smoke sign")
	expect.OK(t, errors.Join(p.canScan(), p.prepareScan(t.Context(), false)))
	p.images[0].Testing.Scan.On = true
	equal(t, stages(), "build scan smoke sign")
	expect.Error(t, p.canScan(), "`scan: false`", "grype is not installed")
}
