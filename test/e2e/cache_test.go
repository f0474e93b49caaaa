//go:build e2e && full

package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/test/lab"
)

func TestFullDamagedCacheIsNoticed(t *testing.T) {
	s := copyOfReleased(t)
	want := s.record(image).SHA256
	systems, _ := filepath.Glob(filepath.Join(top, "cache/systems/*/root.qcow2"))
	packs, _ := filepath.Glob(filepath.Join(top, "cache/packs", strings.Repeat("?", 64)))
	for _, file := range append(systems, packs...) {
		s.damage(file)
	}
	s.damage(filepath.Join(top, "cache/sha256", s.record(image).Inputs.Components[0].SHA256))
	s.damage(s.disk(image))
	s.contains("the build", s.run("build", "1.34.3").all, "damaged and will be installed again",
		"damaged in the cache and will be made again")
	s.check(s.out(image).CheckDisk(t.Context(), s.record(image)))
	if got := s.record(image).SHA256; got != want {
		t.Errorf("the image is %s, not %s", got, want)
	}
	s.run("verify", s.disk(image))
}

func TestFullVariantsShareTheCachedSystem(t *testing.T) {
	s := newSite(t, lab.Catalog+"    variants: [default, raw]\nvariants: {raw: {format: raw}}\n")
	plain := built(t).record(image)
	s.run("lock")
	output := s.run("build", "--jobs", "3", "--verbose").all + s.run("build", "1.34.3", "--variant", "default", "--cpu", "x86-64-v2", "--verbose").all
	s.contains("the output", output, "add Kubernetes")
	if strings.Contains(output, "install debian-13") {
		t.Errorf("the system was installed again:\n%s", output)
	}
	if got := s.record(image).SHA256; got != plain.SHA256 {
		t.Errorf("built beside others it is %s, and alone %s", got, plain.SHA256)
	}
	s.look("debian-13-kube-v1.33.4").has("/etc/containerd/config.toml", `"registry.k8s.io/pause:3.10"`)
	s.look("debian-13-kube-x86-64-v2-v1.34.3").has("/etc/nodekiln-release", "CPU=x86-64-v2")
	const raw = "debian-13-kube-raw-v1.34.3"
	s.contains("qemu-img info", s.tool("qemu-img", "info", s.disk(raw)), "file format: raw")
	s.check(s.out(raw).CheckDisk(t.Context(), s.record(raw)))
	if got := s.results(s.run("build", "1.34", "--variant", "default", "--json")); got != "build=unchanged" {
		t.Errorf("with nothing changed: %s", got)
	}
	s.idle()
}
