package affected

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/test/expect"
)

var readable = map[string]string{
	"CVE-2025-31133": "ID CVE-2025-31133", " cve-2025-31133\n": "ID cve-2025-31133", "CVE‑2025‑31133": "ID CVE-2025-31133",
	"ghsa-9493-h29p-rfm2": "ID ghsa-9493-h29p-rfm2", "go-2025-4096": "ID go-2025-4096", "MADE-UP-runc": "ID MADE-UP-runc", "cve-2025": "ID cve-2025",
	"go-runc": "go-runc", "Runc < v1.3.3": "runc<1.3.3", "runc ≤ 1.3.x": "runc<=1.3", "libstdc++6<<14.2.0-19": "libstdc++6<14.2.0-19",
	"golang.org/x/net@v0.38.0": "golang.org/x/net=0.38.0", "go<go1.24.2": "go<1.24.2", "openssh==1:10.0p1-7": "openssh=1:10.0p1-7",
	"runc<1.2.8||>= 1.3.0 < 1.3.3": "runc<1.2.8 || >=1.3.0,<1.3.3", "runc>=1.4.0-rc.1, <1.4.0": "runc>=1.4.0-rc.1,<1.4.0",
	"runc>=1.3.2,<=1.3.2": "runc>=1.3.2,<=1.3.2", "runc>=1.3.2,<=1.3": "runc>=1.3.2,<=1.3", "kernel<6.8.0-90.91": "kernel<6.8.0-90.91",
}

var unreadable = []string{"", "<1.3", "runc<", "runc 1.3.3", "runc<1.3.3||", "runc<latest", "runc=>1", "runc<1.3.", "runc<1.3.*", "runc~>1.3", "-x",
	"runc<1.2.8,>=1.3.0,<1.3.3", "runc=1.3.1,=1.3.2", "runc>=1.3,<1.3", "CVE-2025-1 CVE-2025-2", "CVE-2025-1<2", "kernel<6.1.0-40", "linux=6.12.48+deb13-cloud-amd64", "kernel<=6.8.0-90-generic",
	"a\x00", "runc<1\xff", strings.Repeat("a", 501)}

func TestParse(t *testing.T) {
	for text, want := range readable {
		q, err := Parse(text)
		expect.OK(t, err)
		expect.Equal(t, text, map[bool]string{true: "ID "}[q.Advisory != ""]+q.String(), want)
	}
	for _, text := range unreadable {
		if q, err := Parse(text); err == nil {
			t.Errorf("%q is read as %s", text, q)
		}
	}
	for reason, want := range map[string]string{
		"see CVE-2025-31133, and (GHSA-9493-h29p-rfm2).": "[CVE-2025-31133 GHSA-9493-h29p-rfm2]", "runc<1.3.3": "[runc<1.3.3]",
		"MADE-UP-runc": "[MADE-UP-runc]", "kernel-panic": "[]", "OPS-1234: it hangs": "[]",
	} {
		expect.Equal(t, reason, fmt.Sprint(In(reason)), want)
	}
}

func FuzzParse(f *testing.F) {
	for text := range readable {
		f.Add(text, "1:1.3.2+ds1-1")
	}
	for _, text := range unreadable {
		f.Add(text, "v1.3.2")
	}
	f.Fuzz(func(t *testing.T, text, version string) {
		q, err := Parse(text)
		if err != nil || len(q.String()) > longest {
			return
		}
		again, err := Parse(q.String())
		expect.OK(t, err)
		expect.Equal(t, "read again", again.String(), q.String())
		for _, kind := range []inventory.Kind{inventory.Deb, inventory.Go} {
			if covered, err := q.covers(inventory.Package{Kind: kind, Version: version}); covered && err != nil {
				t.Errorf("%s covers %q, although: %v", q, version, err)
			}
		}
	})
}

func deb(name, source, version string) inventory.Package {
	return inventory.Package{Kind: inventory.Deb, Name: name, Version: version, OS: "debian-13", Source: source, SourceVersion: version}
}

func module(name, version string) inventory.Package {
	return inventory.Package{Kind: inventory.Go, Name: name, Version: version}
}

func billOf(gaps []inventory.Gap, packages ...inventory.Package) evidence.Bill {
	return evidence.Bill{Schema: evidence.SBOMSchema, Inventory: inventory.Inventory{Packages: packages, Gaps: gaps}}
}

// verdict is that on the first bill.
func verdict(t *testing.T, text string, bills ...evidence.Bill) Verdict {
	t.Helper()
	q, err := Parse(text)
	expect.OK(t, err)
	judge, err := q.ByPackage(bills)
	expect.OK(t, err)
	return judge(bills[0]).Verdict
}

func TestNamesAndVersionsAsPeopleTypeThem(t *testing.T) {
	headers, bsdutils, patched := deb("linux-libc-dev", "linux", "6.1.1-1"), deb("bsdutils", "util-linux", "1:2.41-5"), module("github.com/opencontainers/runc", "v1.1.15")
	headers.Image, bsdutils.SourceVersion, patched.PatchedBy = "example.org/tool:1", "2.41-5", "runc"
	node := billOf(nil, headers, bsdutils, patched, deb("runc", "runc", "1.1.15+ds1-2+deb13u1"), deb("openssh-server", "openssh", "1:10.0p1-7"),
		deb("libssl3t64", "openssl", "3.5.1-1~deb13u1"), deb("linux-image-6.12.48-cloud-amd64", "linux", "6.12.48-1"), deb("linux-image-virtual", "linux-meta", "5.0"),
		deb("zlib1g", "zlib", "1:1.3.dfsg+really1.3.1-1+b1"), deb("tool", "tool", "1.0.0~rc93~ds1-5"),
		module("github.com/containerd/containerd/v2", "v2.1.4"), module("github.com/containerd/containerd/api", "v1.8.0"), module("k8s.io/kubernetes", "v1.34.3"),
		module("k8s.io/kubectl", "v0.34.3"), module("stdlib", "v1.25.0-rc.2"), module("golang.org/x/net", "v0.0.0-20210101000000-abcdefabcdef"),
		module("go.etcd.io/etcd/server/v3", "v3.6.5"), module("github.com/ulikunitz/xz", "v0.5.15"), deb("liblzma5", "xz-utils", "5.6.1-1"),
		deb("libssl3", "openssl-old", "3.0.17-1"))
	for want, questions := range map[Verdict][]string{
		Affected: {"runc", "runc<1.3.3", "runc<=1.1.15", "runc=1.1", "runc<1.1.15+ds1-2+deb13u2", "openssh<10.1", "openssh<=10.0", "openssh<1:10.0p1-8", "openssh>0:11-1",
			"openssl<3.5.1-1", "libssl3t64<3.5.10", "openssl>=3.5.1", "kernel<6.12.100", "linux=6.12", "util-linux<2.41-6", "bsdutils>1:2.40", "zlib=1.3.1", "tool<1.0.0-rc.94", "tool<1.0.0",
			"containerd<1.7.29 || >=2.1,<2.1.5", "github.com/containerd/containerd<2.1.5", "kubernetes<=1.34", "kubelet!=1.34.4", "go<1.25", "go<1.25.0-rc.10", "golang.org/x/net<0.1.0", "etcd<3.6.6",
			"go=1.25", "go>=1.25,<1.25.1", "runc<1.1.15-3", "zlib1g<=1:1.3.dfsg+really1.3.1-1", "zlib<1:1.3.dfsg+really1.3.1-1+b2", "containerd<1:2.2-1 || <2.1.5"},
		NotAffected: {"runc<1.1.15", "runc>1.1", "runc<1.1.15+ds1-2+deb13u1", "openssh<9.8", "openssh<1:9.8p1-1", "openssh<1:10.0p1-7", "openssl<3.5.1", "openssl=3.5.10", "kernel<6.12.9", "linux=6.1",
			"zlib<1.3.1", "tool<1.0.0-rc.93", "containerd<2", "containerd<1.7.29 || >=2.1,<2.1.4", "kubectl<1.34.3", "kubernetes>1.34", "kubernetes=1.3", "go>=1.25.0",
			"go>1.25", "xz>5.6", "golang.org/x/net<0.0.0-20200101000000-abcdefabcdef"},
		Unknown: {"containerd<1:2.2-1", "xz>=5.6.0,<5.6.2", "libssl3>=3.5,<3.5.4", "golang.org/x/net>=0.10,<0.17"},
	} {
		for _, text := range questions {
			expect.Equal(t, text, verdict(t, text, node), want)
		}
	}
	for name, advice := range map[string]string{"opnessl": `did you mean "openssl"`, "libssl": `"libssl3t64"`, "log4j": "check the name"} {
		_, err := Query{Package: name}.ByPackage([]evidence.Bill{node})
		expect.Error(t, err, "lists a package called "+name, advice)
	}
}

func TestAGapIsNeverNotAffected(t *testing.T) {
	packages := []inventory.Package{deb("libssl3t64", "openssl", "3.5.1-1"), deb("linux-image-6.12", "linux", "6.12.48-1"), module("github.com/opencontainers/runc", "v1.3.3")}
	for _, c := range []struct {
		gap                   inventory.Gap
		openssl, kernel, runc Verdict
	}{
		{inventory.Gap{}, Unknown, Unknown, Unknown},
		{inventory.Gap{Place: inventory.Place{Image: "unread:1"}}, Unknown, NotAffected, Unknown},
		{inventory.Gap{Kind: inventory.Native, Name: "pause"}, NotFound, NotAffected, NotAffected},
		{inventory.Gap{Kind: inventory.Native, Name: "libssl.so.3"}, Unknown, NotAffected, NotAffected},
		{inventory.Gap{Kind: inventory.Native, Name: "runc"}, NotFound, NotAffected, Unknown},
		{inventory.Gap{Kind: inventory.RPM}, Unknown, Unknown, NotAffected},
		{inventory.Gap{Kind: inventory.Go}, NotAffected, NotAffected, Unknown},
		{inventory.Gap{Name: inventory.Kernel}, NotAffected, Unknown, NotAffected},
		{inventory.Gap{Kind: inventory.Java}, NotAffected, NotAffected, NotAffected},
	} {
		bill := billOf([]inventory.Gap{c.gap}, packages...)
		got := slice.Map([]string{"openssl<3", "kernel<6", "runc<1.3.3"}, func(text string) Verdict { return verdict(t, text, bill) })
		expect.Equal(t, fmt.Sprintf("%+v", c.gap), got, []Verdict{c.openssl, c.kernel, c.runc})
	}
	old := billOf([]inventory.Gap{{}}, packages[2])
	old.Schema = 1
	expect.Equal(t, "what an old SBOM shows", verdict(t, "runc<1.4", old), Affected)
	expect.Equal(t, "what it does not", verdict(t, "openssl<3", old), Unknown)
}

func TestWhatTheScannerCouldNotJudgeIsUnknown(t *testing.T) {
	const name = "github.com/opencontainers/runc"
	runc, patched, kernel := module(name, "v1.3.3"), module(name, "v1.1.15"), deb("linux-image-6.12", "linux", "6.12.48-1")
	patched.PatchedBy = "runc"
	upstreams, debians := billOf(nil, runc, kernel), billOf(nil, patched, deb("runc", "runc", "1.1.15+ds1-2"))
	asModule, asPackage, asCPE := vuln.Subject{Kind: inventory.Go, Name: name}, vuln.Subject{Kind: inventory.Deb, Name: "runc"}, vuln.Subject{Name: "runc"}
	distros := []string{"ubuntu"}
	judged := func(bill evidence.Bill, m vuln.Matches, subjects ...vuln.Subject) Verdict {
		judge, err := Query{Advisory: "MADE-UP-1"}.ByAdvisory(vuln.Entry{Subjects: subjects, Distros: distros}, m)
		expect.OK(t, err)
		return judge(bill).Verdict
	}
	other := vuln.Matches{ByRef: map[string][]vuln.Match{evidence.Ref(runc): {{Advisory: vuln.Advisory{ID: "MADE-UP-2"}}}}}
	expect.Equal(t, "another advisory", judged(upstreams, other, asModule, asCPE), NotAffected)
	expect.Equal(t, "only a CPE", judged(upstreams, other, asCPE), Unknown)
	expect.Equal(t, "Debian is silent", judged(debians, other, asModule), Unknown)
	expect.Equal(t, "only Ubuntu has spoken", judged(debians, other, asModule, asPackage), Unknown)
	expect.Equal(t, "only Red Hat has", judged(debians, other, vuln.Subject{Kind: inventory.RPM, Name: "runc"}), Unknown)
	expect.Equal(t, "a CPE beside a library", judged(debians, other, asCPE, vuln.Subject{Kind: inventory.Java, Name: "a"}), Unknown)
	expect.Equal(t, "no such OS package", judged(upstreams, other, asModule, asPackage), NotAffected)
	expect.Equal(t, "Red Hat's name for the kernel", judged(upstreams, other, vuln.Subject{Kind: inventory.RPM, Name: "kernel"}), Unknown)
	expect.Equal(t, "a CPE's name for a library", judged(billOf(nil, deb("libgnutls30t64", "gnutls28", "3.8.9-3")), other, vuln.Subject{Name: "gnutls"}), Unknown)
	clone := module(name, "v0.0.0-20251101000000-abcdefabcdef")
	clone.Path = "/usr/local/sbin/runc"
	expect.Equal(t, "built from a shallow clone", judged(billOf(nil, clone), other, asModule), Unknown)
	distros = append(distros, "debian")
	libc := deb("libc6", "glibc", "2.36-9")
	libc.OS, libc.Image = "debian-12", "example.org/proxy:1"
	for _, m := range []vuln.Matches{{Ended: []string{libc.OS}}, {Unknown: []string{libc.OS}}} {
		expect.Equal(t, "an old container has it", judged(billOf(nil, libc), m, vuln.Subject{Kind: inventory.Deb, Name: "glibc"}), Unknown)
		expect.Equal(t, "an old container lacks it", judged(billOf(nil, libc), m, asPackage), NotAffected)
	}
	expect.Equal(t, "Debian has mended it", judged(debians, other, asModule, asPackage), NotAffected)
	expect.Equal(t, "an OS that the database lacks", judged(debians, vuln.Matches{Unknown: []string{"debian-13"}}, asPackage), Unknown)
	for subject, want := range map[vuln.Subject]bool{asModule: false, {Name: "linux"}: true} {
		expect.Equal(t, "the kernel is scanned", slices.Contains(ToScan(vuln.Entry{Subjects: []vuln.Subject{subject}}, []evidence.Bill{upstreams}), kernel), want)
	}
}

// Debian often files an advisory days before any database has it for the Go module.
func TestADistributionsRecordClearsNoBuildOfUpstreams(t *testing.T) {
	at := func(path, name string) inventory.Package {
		p := module(name, "v1.0.0")
		p.Path = path
		return p
	}
	bill := billOf(nil, at("/usr/local/sbin/runc", "github.com/opencontainers/runc"), at("/usr/bin/kubelet", "k8s.io/kubernetes"),
		at("/usr/local/bin/etcd", "go.etcd.io/etcd/server/v3"), at("/usr/bin/kubelet", "stdlib"), at("/usr/bin/kubelet", "golang.org/x/net"),
		at("/usr/bin/kubelet", "github.com/golang-jwt/jwt/v5"), at("/usr/bin/kubelet", "github.com/godbus/dbus/v5"),
		inventory.Package{Kind: inventory.Python, Name: "urllib3", Version: "2.0.0"})
	judged := func(subjects ...vuln.Subject) Verdict {
		judge, err := Query{Advisory: "MADE-UP-1"}.ByAdvisory(vuln.Entry{Subjects: subjects, Distros: []string{"debian"}}, vuln.Matches{})
		expect.OK(t, err)
		return judge(bill).Verdict
	}
	for want, names := range map[Verdict][]string{
		Unknown:     {"runc", "runc-app", "kubernetes", "etcd", "golang-1.24", "golang-golang-x-net", "golang-github-golang-jwt-jwt-v5", "python-urllib3"},
		NotAffected: {"dbus", "openssh", "golang-golang-x-text"},
	} {
		for _, name := range names {
			expect.Equal(t, name, judged(vuln.Subject{Kind: inventory.Deb, Name: name}), want)
		}
	}
	expect.Equal(t, "it is in a library that runc has", judged(vuln.Subject{Kind: inventory.Deb, Name: "runc"}, vuln.Subject{Kind: inventory.Go, Name: "golang.org/x/net"}), NotAffected)
}
