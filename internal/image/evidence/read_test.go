package evidence

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/test/expect"
)

const coredns, toolImage = "registry.k8s.io/coredns/coredns:v1.12.1", "localhost:5000/tool"

// found is an inventory of sample's disk.
func found() inventory.Inventory {
	at := func(image, path string) inventory.Place { return inventory.Place{Image: image, Path: path} }
	return inventory.Inventory{
		Images: []inventory.Image{
			{Name: "containerd's snapshot 7"}, {Name: toolImage + "@sha256:" + sum("tool"), Digest: "sha256:" + sum("tool")}, {Name: coredns, Digest: "sha256:" + sum("coredns")},
		},
		Packages: []inventory.Package{
			{Kind: inventory.Deb, Name: "runc", Version: "1.1.15+ds1-2", Place: at("", "/status"), OS: "debian-13", Arch: "amd64", Source: "runc", SourceVersion: "1.1.15+ds1-2"},
			{Kind: inventory.Deb, Name: "libc6", Version: "1:2.41+b1", Place: at("", "/status"), OS: "debian-13", Arch: "amd64", Source: "glibc", SourceVersion: "1:2.41"},
			{Kind: inventory.Deb, Name: "libc6", Version: "1:2.41+b1", Place: at(coredns, "/status"), OS: "debian-13", Arch: "amd64", Source: "glibc", SourceVersion: "1:2.41"},
			{Kind: inventory.APK, Name: "libssl3", Version: "3.5.1-r0", Place: at("containerd's snapshot 7", "/installed"), OS: "alpine-3.22.1", Source: "openssl", SourceVersion: "3.5.1-r0"},
			{Kind: inventory.Go, Name: "github.com/opencontainers/runc", Version: "v1.1.15", Place: at("", "/usr/sbin/runc"), PatchedBy: "runc"},
			{Kind: inventory.Go, Name: "github.com/containerd/containerd/v2", Version: "v2.3.2", Place: at("", "/bin/ctr")},
			{Kind: inventory.Go, Name: "stdlib", Version: "v1.26.0-rc.1", Place: at("", "/bin/ctr")},
			{Kind: inventory.Go, Name: "stdlib", Version: "v1.26.0-rc.1", Place: at(coredns, "/coredns")},
		},
		Gaps: []inventory.Gap{
			{Place: at(coredns, "/pause"), Kind: inventory.Native, Name: "pause", Reason: "no Go"}, {Place: at("", "/a.jar"), Kind: inventory.Java, Reason: "Java"},
			{Place: at("", "/bin/a"), Kind: inventory.Go, Name: "example.org/vague/v2", Reason: "no version"},
		},
	}
}

func lines[T any](all []T) []string {
	return slices.Sorted(slices.Values(slice.Map(all, func(each T) string { return fmt.Sprintf("%#v", each) })))
}

func TestAnSBOMReadsBackAsItsInventory(t *testing.T) {
	bill := must(ReadSBOM(must(SBOM(sample(), found()))))
	expect.Equal(t, "what it is", fmt.Sprint(bill.Schema, bill.SHA256), fmt.Sprint(SBOMSchema, sum("disk")))
	expect.Equal(t, "images", lines(bill.Images), lines(found().Images))
	expect.Equal(t, "packages", lines(bill.Packages), lines(found().Packages))
	expect.Equal(t, "gaps", bill.Gaps, found().Gaps)

	for _, c := range []struct {
		kind          inventory.Kind
		name          string
		found, doubts int
	}{
		{inventory.Deb, "glibc", 2, 1}, {inventory.Go, "etcd", 0, 0}, {inventory.Go, "containerd", 1, 0}, {inventory.Any, "runc", 2, 2},
		{inventory.Go, "vague", 0, 1}, {inventory.Go, "example.org/pause", 0, 1}, {inventory.Java, "log4j", 0, 1}, {inventory.Go, "", 4, 2},
	} {
		answer := bill.Lookup(c.kind, c.name)
		expect.Equal(t, "found and doubts for "+c.name, [2]int{len(answer.Found), len(answer.Doubts)}, [2]int{c.found, c.doubts})
	}
}

func TestADownloadTellsTheVersionThatItsProgramLacks(t *testing.T) {
	const module = "github.com/containernetworking/plugins"
	inv := inventory.Inventory{Images: found().Images}
	for _, path := range []string{"/opt/cni/bin/bridge", "/opt/vendor/bridge"} {
		inv.Gaps = append(inv.Gaps, inventory.Gap{Place: inventory.Place{Path: path}, Kind: inventory.Go, Name: module})
	}
	answer := must(ReadSBOM(must(SBOM(sample(), inv)))).Lookup(inventory.Go, module)
	expect.Equal(t, "the answer", answer, inventory.Answer{Doubts: inv.Gaps[1:],
		Found: []inventory.Package{{Kind: inventory.Go, Name: module, Version: "v1.9.1", Place: inv.Gaps[0].Place}}})
}

// The file is some components of what an earlier release wrote for the lab's image.
func TestAnIncompleteSBOMRulesNothingOut(t *testing.T) {
	old := must(ReadSBOM(must(os.ReadFile("testdata/schema1.cdx.json"))))
	expect.Equal(t, "its schema", old.Schema, 1)
	expect.Equal(t, "runc", old.Lookup(inventory.Go, "runc").Found[0].Version, "v1.4.1")
	expect.Equal(t, "its images", old.Images[0].Name, "registry.k8s.io/etcd:3.6.5-0")
	foreign := must(ReadSBOM([]byte(`{"bomFormat": "CycloneDX", "specVersion": "1.6"}`)))
	for _, bill := range []Bill{old, foreign} {
		for _, kind := range []inventory.Kind{inventory.Any, inventory.Deb, inventory.APK, inventory.Go} {
			for _, name := range []string{"", "glibc", "libc6", "linux", "runc", "stdlib"} {
				expect.Equal(t, "doubts about "+name, len(bill.Lookup(kind, name).Doubts), 1)
			}
		}
	}
}

func TestUnreadableSBOMs(t *testing.T) {
	text := must(SBOM(sample(), found()))
	for want, spoilt := range map[string][]byte{
		"is damaged": text[:len(text)/2], "not in the format": []byte("{}"),
		"a later one":        bytes.Replace(text, []byte(`"value": "2"`), []byte(`"value": "3"`), 1),
		`the URL of "libc6"`: bytes.Replace(text, []byte(`"purl": "pkg:deb`), []byte(`"purl": "deb`), 1),
	} {
		_, err := ReadSBOM(spoilt)
		expect.Error(t, err, want)
	}
}

func FuzzReadSBOM(f *testing.F) {
	f.Add(must(SBOM(sample(), found())))
	f.Add(must(os.ReadFile("testdata/schema1.cdx.json")))
	f.Fuzz(func(t *testing.T, text []byte) {
		if bill, err := ReadSBOM(text); err == nil && bill.Schema != SBOMSchema && len(bill.Lookup(inventory.Deb, "a").Doubts) == 0 {
			t.Error("it rules a package out")
		}
	})
}
