// Package lab is a stand-in for the world on loopback: a mirror of upstream's
// downloads and container images, a snapshot of the OS archive, and an OpenStack.
//
// Kubernetes, runc and the CNI plugins are conda-forge's builds; that runc needs libseccomp 2.6, and so Debian 13.
// The other programs are compiled from their Go modules. The container images are unsigned and for linux/amd64 only,
// and differ from upstream's:
//
//   - kube-* have this machine's dynamic loader, and no go-runner or CA certificates.
//   - kube-proxy has this machine's iptables, with the nft back end only. No other proxy mode works.
//   - etcd has no etcdctl or etcdutl, and CoreDNS only the plugins in programs/coredns.go.
//   - pause is a small Go program.
//   - flannel is its subnet manager and host-gw back end under programs/flannel.go, which configures the bridge
//     plugin in place of flannel's own. It does not masquerade.
//   - Cilium, which only AssembleCilium builds, has this machine's clang, iptables and shell, and no Envoy,
//     ipset or cilium-health. Its operator allocates no addresses, so ipam.mode must be kubernetes.
//
// Only Assemble, AssembleCilium, Snapshot and Archive download anything. See docs/development/testing.md.
package lab

import (
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/need"
)

const (
	containerdVersion = "2.3.2"
	runcVersion       = "1.4.1"
	cniVersion        = "1.3.0"
	crictlVersion     = "1.34.0"
	flannelVersion    = "0.28.4"

	// oldKubernetes is there as an API server only, for add-ons that later ones judge differently.
	oldKubernetes = "1.29.4"
)

// Catalog is a versions.yaml that asks for exactly what the mirror holds.
const Catalog = `# The releases that the lab's mirror holds.
schema: 1
defaults:
  os: debian-13
  containerd: ` + containerdVersion + `
  runc: ` + runcVersion + `
  cni: ` + cniVersion + `
series:
  "1.33":
    versions: [1.33.4]
    crictl: ` + crictlVersion + ` # the lab has no 1.33.0
  "1.34":
    versions: [1.34.3]
`

// release is a version of Kubernetes and the versions that go with it.
type release struct{ kubernetes, crictl, etcd, coredns, pause string }

var releases = []release{
	{kubernetes: "1.34.3", crictl: "1.34.0", etcd: "3.6.5", coredns: "1.12.1", pause: "3.10.1"},
	{kubernetes: "1.33.4", crictl: "1.33.0", etcd: "3.5.21", coredns: "1.12.0", pause: "3.10"},
}

// parts are all that the release's catalog takes from the mirror, the longest to build first.
func (r release) parts() []part {
	images := []part{corednsImage(r.coredns), etcdImage(r.etcd), pauseImage(r.pause), kubernetesImages(r.kubernetes)}
	return slices.Concat([]part{crictlRelease(crictlVersion)}, images,
		[]part{pauseImage("3.9"), kubernetesRelease(r.kubernetes, images), apiServerRelease(r.kubernetes)})
}

// catalog asks for the release alone, and with as little to compile as can be.
func (r release) catalog() string {
	return fmt.Sprintf(`# One release, with the container runtime that Debian has.
schema: 1
defaults: {os: debian-13, containerd: distro, runc: distro, cni: distro}
series:
  %q: {versions: [%s], crictl: %s}
`, artifact.SeriesOf(r.kubernetes), r.kubernetes, crictlVersion)
}

// contents lists the parts that the mirror serves, in the order to build them.
func contents() []part {
	parts := []part{containerdRelease()}
	for _, r := range releases {
		for _, p := range append(r.parts(), crictlRelease(r.crictl)) {
			if !slices.ContainsFunc(parts, func(other part) bool { return other.name == p.name }) {
				parts = append(parts, p)
			}
		}
	}
	return append(parts, flannelImage(), runcRelease(), cniRelease(), extraImages(), datapathImages(),
		apiServerRelease(oldKubernetes))
}

// contentsFor is what one version of Kubernetes needs, or with none, everything, and the catalog that asks for it.
func contentsFor(version string) (parts []part, catalog string, err error) {
	if version == "" {
		return contents(), Catalog, nil
	}
	if r, ok := slice.Find(releases, func(r release) bool { return r.kubernetes == version }); ok {
		return r.parts(), r.catalog(), nil
	}
	known := slice.Map(releases, func(r release) string { return r.kubernetes })
	return nil, "", fmt.Errorf("the lab has no Kubernetes %q; use one of: %s", version, strings.Join(known, ", "))
}

// Cache is the folder that keeps what the lab has assembled and recorded.
type Cache string

// DefaultCache returns $NODEKILN_LAB_CACHE, or nodekiln-lab in the user's cache folder.
func DefaultCache() (Cache, error) {
	dir := os.Getenv("NODEKILN_LAB_CACHE")
	if dir == "" {
		parent, err := os.UserCacheDir()
		if err != nil {
			return "", fmt.Errorf("%w; set NODEKILN_LAB_CACHE to a folder", err)
		}
		dir = filepath.Join(parent, "nodekiln-lab")
	}
	dir, err := filepath.Abs(dir)
	return Cache(dir), err
}

// StartMirror serves the assembled mirror and the OS snapshot until the test
// ends. Its URL is the value for both NODEKILN_MIRROR and NODEKILN_OS_ARCHIVE.
func StartMirror(t testing.TB) (url string) {
	t.Helper()
	cache, err := DefaultCache()
	need.Met(t, err)
	handler, err := cache.Mirror()
	need.Met(t, err)
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

// APIServer returns the path of the real kube-apiserver 1.29.4, 1.33.4 or 1.34.3, which the mirror also serves.
func APIServer(t testing.TB, version string) (path string) {
	t.Helper()
	cache, err := DefaultCache()
	need.Met(t, err)
	release := apiServerRelease(version)
	if !slices.ContainsFunc(contents(), func(p part) bool { return p.name == release.name }) {
		t.Fatalf("the lab has no kube-apiserver %s", version)
	}
	need.Met(t, cache.require(release))
	return filepath.Join(cache.dir(release), kubernetesPath(version, apiServer))
}
