package sbom

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/oci"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/test/advisory"
	"github.com/nodekiln/nodekiln/test/expect"
)

const (
	proxy, cni, etcd = "registry.k8s.io/kube-proxy:v1.34.3", "example.org/cni:1.0", "registry.k8s.io/etcd:3.6.5-0"
	status, official = "var/lib/dpkg/status", "Maintainer: A Team <team@tracker.debian.org>"
	debian13         = "ID=debian\nVERSION_ID=\"13\"\n"
)

// planted has an advisory for each of the lines "KIND OS PACKAGE MENDED-LATER MENDED-HERE", which the disk has,
// and one that its version has just mended. A dash stands for no OS. Only the first are wanted.
func planted(lines ...string) (all []advisory.Advisory, wanted []string) {
	for _, line := range lines {
		f := strings.Fields(line)
		a := advisory.Advisory{Kind: inventory.Kind(f[0]), OS: strings.TrimPrefix(f[1], "-"), Package: f[2]}
		open, mended := a, a
		open.Name, open.Fixed = f[1]+"/"+f[2], f[3]
		mended.Name, mended.Fixed = open.Name+"/mended", f[4]
		all, wanted = append(all, open, mended), append(wanted, open.Name)
	}
	return all, slice.SortedSet(wanted)
}

func names(found ...[]advisory.Finding) []string {
	return slice.SortedSet(slice.Map(slices.Concat(found...), func(f advisory.Finding) string { return f.Name }))
}

func TestScannersFindWhatIsPlantedAndNothingThatIsMended(t *testing.T) {
	t.Parallel()
	sbom := sbomIn(t, adopted(t, files{
		"etc/os-release": debian13,
		status: deb("libc6", "2.41-12+b1", "Source: glibc (2.41-12)") + deb("openssh-server", "1:10.0p1-7", "Source: openssh") + deb("sudo", "1.9.16-3", "") +
			deb("linux-image-cloud-amd64", "6.12.9-1", "Source: linux-signed-amd64 (6.12.9+1)") + deb("python3-jinja2", "3.1.2-1+deb13u1", official) + deb("skopeo", "1.18.0+ds1-1", official),
		"var/lib/dpkg/info/python3-jinja2.list":                         "/usr/lib/python3/dist-packages/Jinja2-3.1.2.egg-info/PKG-INFO\n",
		"usr/lib/python3/dist-packages/Jinja2-3.1.2.egg-info/PKG-INFO":  "Name: Jinja2\nVersion: 3.1.2\n",
		"opt/venv/lib/site-packages/requests-2.32.3.dist-info/METADATA": "Name: requests\nVersion: 2.32.3\n",
		"var/lib/dpkg/info/skopeo:amd64.list":                           "/bin/skopeo\n",
		"usr/bin/skopeo":                                                goProgram("go1.25.5", "1.18.0", "mod github.com/containers/skopeo (devel) "),
		"usr/local/sbin/runc":                                           goProgram("go1.25.5", "1.3.2\n", "mod github.com/opencontainers/runc (devel) ", "dep golang.org/x/net v0.35.0 h1:x"),
		"usr/local/bin/containerd":                                      goProgram("go1.25.5", "v2.1.4", "mod github.com/containerd/containerd/v2 (devel) "),
	}, images{
		proxy: {
			{"usr/lib/os-release": "ID=debian\nVERSION_ID=\"12\"\n", "var/lib/dpkg/status.d/libc6": "Package: libc6\nSource: glibc\nVersion: 2.36-9\n", "var/lib/dpkg/status.d/sudo": "Package: sudo\nVersion: 1.0-1\n"},
			{"var/lib/dpkg/status.d/.wh.sudo": "", "usr/local/bin/kube-proxy": kubernetes("kube-proxy")},
		},
		cni: {
			{"etc/os-release": "ID=alpine\nVERSION_ID=3.22.1\n", "lib/apk/db/installed": "P:libssl3\nV:3.0.0-r0\no:openssl\n", "old": goProgram("go1.19", "", "path a")},
			{"lib/apk/db/installed": "P:libssl3\nV:3.5.1-r0\nA:x86_64\no:openssl\n", ".wh.old": ""},
		},
		etcd: {{"usr/local/bin/etcd": goProgram("go1.25.5", "", "mod go.etcd.io/etcd/server/v3 (devel) ", "dep google.golang.org/grpc v1.71.1 h1:x"),
			"var/lib/dpkg/status": deb("libc6", "2.28-10", "Source: glibc")}}, // of no known distribution
	}))
	advisories, wanted := planted(
		"deb debian-13 glibc 2.41-13 2.41-12", "deb debian-13 openssh 1:10.0p1-8 1:10.0p1-7", "deb debian-13 sudo 1.9.17-1 1.9.16-3",
		"deb debian-13 linux 6.12.9-2 6.12.9-1", "deb debian-12 glibc 2.36-10 2.36-9", "apk alpine-3.22 openssl 3.5.1-r1 3.5.1-r0",
		"golang - github.com/opencontainers/runc 1.3.3 1.3.2", "golang - github.com/containerd/containerd/v2 2.1.5 2.1.4",
		"golang - k8s.io/kubernetes 1.34.4 1.34.3", "golang - k8s.io/apiserver 0.34.4 0.34.3", "golang - golang.org/x/net 0.36.0 0.35.0",
		"golang - stdlib 1.25.6 1.25.5", "golang - go.etcd.io/etcd/v3 3.6.6 3.6.5", "golang - google.golang.org/grpc 1.72.0 1.71.1",
		"pypi - requests 2.32.4 2.32.3")
	advisories = append(advisories,
		advisory.Advisory{Name: "another release's", Kind: inventory.Deb, OS: "debian-12", Package: "openssh"},
		advisory.Advisory{Name: "removed by a layer", Kind: inventory.Deb, OS: "debian-12", Package: "sudo"},
		advisory.Advisory{Name: "for Debian to mend, in Python", Kind: inventory.Python, Package: "jinja2", Fixed: "3.1.3"},
		advisory.Advisory{Name: "for Debian to mend, in Go", Kind: inventory.Go, Package: "github.com/containers/skopeo", Fixed: "1.18.1"})

	byGrype := advisory.ForGrype(t, time.Now(), advisories...).Scan(t, sbom)
	expect.Equal(t, "grype's findings", names(byGrype), wanted)
	trivy := advisory.ForTrivy(t, advisories...)
	expect.Equal(t, "trivy's findings", names(trivy.Scan(t, sbom), trivy.ScanImages(t, sbom)), wanted)

	bill, err := evidence.ReadSBOM(sbom)
	expect.OK(t, err)
	places := map[string][]string{}
	for _, f := range byGrype {
		named := slice.Filter(bill.Packages, func(p inventory.Package) bool { return evidence.Ref(p) == f.Ref })
		places[f.Name] = slice.SortedSet(places[f.Name], slice.Map(named, func(p inventory.Package) string { return p.String() }))
	}
	for name, want := range map[string][]string{
		"debian-13/glibc": {"/var/lib/dpkg/status"}, "debian-12/glibc": {"/var/lib/dpkg/status.d/libc6 in " + proxy},
		"-/k8s.io/kubernetes": {"/usr/bin/kubeadm", "/usr/bin/kubelet", "/usr/local/bin/kube-proxy in " + proxy},
	} {
		expect.Equal(t, "where "+name+" is", places[name], want)
	}
	expect.Equal(t, "who mends Jinja", bill.Lookup(inventory.Python, "jinja2").Found[0].PatchedBy, "python3-jinja2")

	manual, err := os.ReadFile("../../docs/concepts/sbom.md")
	expect.OK(t, err)
	expect.Equal(t, "the manual has the jq program", strings.Contains(string(manual), advisory.PerImage), true)
}

func TestScannersFindUbuntusKernel(t *testing.T) {
	t.Parallel()
	sbom := sbomIn(t, adopted(t, files{
		"etc/os-release": "ID=ubuntu\nVERSION_ID=\"24.04\"\n",
		status:           deb("linux-image-6.8.0-31-generic", "6.8.0-31.31", "Source: linux-signed") + deb("libc6", "2.39-0ubuntu8", "Source: glibc"),
	}, nil))
	advisories, wanted := planted("deb ubuntu-24.04 linux 6.8.0-35.35 6.8.0-31.31", "deb ubuntu-24.04 glibc 2.39-0ubuntu8.1 2.39-0ubuntu8")
	expect.Equal(t, "grype's findings", names(advisory.ForGrype(t, time.Now(), advisories...).Scan(t, sbom)), wanted)
	expect.Equal(t, "trivy's findings", names(advisory.ForTrivy(t, advisories...).Scan(t, sbom)), wanted)
}

func TestWhatIsNotReadIsSaid(t *testing.T) {
	t.Parallel()
	pulled := images{
		cni: {{"pause": otherProgram(), "var/lib/rpm/rpmdb.sqlite": "x", "bin/sh": otherProgram(), "lib/apk/db/installed": "P:busybox\nV:1\nF:bin\nR:sh\n"}},
		proxy: {{"etc/os-release": debian13, "usr/lib/libc.so.6": otherProgram(), "var/lib/dpkg/status.d/libc6": "Package: libc6\nVersion: 1\n",
			"var/lib/dpkg/status.d/libc6.md5sums": "0123  lib/libc.so.6\n"}},
		etcd: {{"etcd": "x"}},
	}
	lost, _ := slice.Find(pulled.fetched(t).Images, func(i oci.Image) bool { return i.Ref == etcd })
	bill, err := evidence.ReadSBOM(sbomIn(t, adopted(t, files{
		"etc/os-release": debian13, status: deb("bash", "5", "") + deb("runc", "1.1.15+ds1-2", official), "etc/fstab": "LABEL=a / ext4\nLABEL=b /boot ext4\nLABEL=c /opt xfs\n",
		"var/lib/dpkg/info/bash.list": "/bin/bash\n/usr/share/java/libintl.jar\n", "usr/bin/bash": otherProgram(), "usr/share/java/libintl.jar": "x",
		"var/lib/dpkg/info/runc.list": "/usr/sbin/runc\n", "usr/sbin/runc": goProgram("go1.24.4", "", "path github.com/opencontainers/runc"),
		"usr/local/bin/vague": goProgram("go1.24.4", "", "mod example.org/vague (devel) "), "srv/agent.jar": "x", "srv/images.tar": "x", "srv/\xff.zip": "x",
		"boot/vmlinuz-6.18": "x", "srv/chroot/var/lib/dpkg/status": deb("bash", "4", ""),
		"var/lib/containerd/io.containerd.content.v1.content/blobs/sha256/" + lost.Manifest.Digest.Hex: "damaged",
	}, pulled)))
	expect.OK(t, err)
	expect.Equal(t, "the gaps, with what each can hide", slice.SortedSet(slice.Map(bill.Gaps, func(g inventory.Gap) string { return fmt.Sprintf("%s [%s] [%s]", g.Place, g.Kind, g.Name) })), []string{
		"/ in " + etcd + " [] []", "/boot/vmlinuz-6.18 [] [linux]", "/lib/apk/db/installed in " + cni + " [apk] []", "/opt [] []", "/pause in " + cni + " [generic] [pause]",
		"/srv/agent.jar [maven] []", "/srv/chroot/var/lib/dpkg/status [] []", "/srv/images.tar [] []", "/srv/\ufffd.zip [] []",
		"/usr/local/bin/vague [golang] [example.org/vague]", "/usr/sbin/runc [golang] []", "/var/lib/rpm/rpmdb.sqlite in " + cni + " [rpm] []",
	})
}

func TestADiskWhosePackagesAreElsewhereIsNotFoundClean(t *testing.T) {
	t.Parallel()
	bill, err := evidence.ReadSBOM(sbomIn(t, adopted(t, files{"etc/os-release": debian13, "etc/fstab": "LABEL=a / ext4\nLABEL=b /var ext4\n"}, nil)))
	expect.OK(t, err)
	scan := vuln.Matches{}.Judge(artifact.Identity{}, "", bill, time.Now())
	expect.Error(t, vuln.Rule{}.Check(scan, time.Now()), "cannot show the OS's packages")
}

func TestAnImageThatIsNotUnpackedIsReadFromItsLayers(t *testing.T) {
	t.Parallel()
	bill, err := evidence.ReadSBOM(sbomIn(t, adopted(t, files{
		"etc/os-release": debian13, status: deb("bash", "5", ""), "var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/metadata.db": "",
	}, images{proxy: {{"etc/os-release": debian13, status: deb("iptables", "1", ""), "kube-proxy": kubernetes("kube-proxy")}}})))
	expect.OK(t, err)
	for _, name := range []string{"iptables", "kubernetes"} {
		inProxy := func(p inventory.Package) bool { return p.Image == proxy }
		expect.Equal(t, name+" is found there", slices.ContainsFunc(bill.Lookup(inventory.Any, name).Found, inProxy), true)
	}
}

func TestBuildGivesAnAdoptedDiskANewSBOM(t *testing.T) {
	t.Parallel()
	dir := adopted(t, files{"etc/os-release": debian13, status: deb("bash", "5", "")}, nil)
	want := sbomIn(t, dir)
	record, err := dir.Image()
	expect.OK(t, err)
	record.SBOMSchema = 0
	old, err := os.ReadFile("../../internal/image/evidence/testdata/schema1.cdx.json")
	expect.OK(t, err)
	expect.OK(t, artifact.WriteJSON(dir.File(artifact.ImageFile), record))
	expect.OK(t, artifact.WriteFile(dir.File(artifact.SBOMFile), old))
	expect.OK(t, artifact.WriteFile(dir.File(artifact.SmokeFile), []byte("passed")))

	catalog := filepath.Join(t.TempDir(), "versions.yaml")
	expect.OK(t, artifact.WriteFile(catalog, []byte(`{schema: 1, defaults: {os: debian-13}, series: {"1.34": {versions: [1.34.3]}}}`)))
	expect.OK(t, artifact.WriteFile(lock.PathFor(catalog), []byte("schema: 1\n")))
	p, err := release.Open(t.Context(), release.Config{Catalog: catalog, Out: filepath.Dir(string(dir)), Jobs: 1, WithAdopted: true, Fetch: fetch.Config{Cache: t.TempDir()}})
	expect.OK(t, err)
	for _, result := range []release.Result{release.Done, release.Unchanged} {
		report, err := p.Build(t.Context())
		expect.OK(t, err)
		expect.OK(t, report.Err())
		expect.Equal(t, "the result", report.Images[0].Steps[0].Result, result)
		expect.Equal(t, "the SBOM", string(sbomIn(t, dir)), string(want))
	}
	_, err = os.Stat(dir.File(artifact.SmokeFile))
	expect.OK(t, err)
}
