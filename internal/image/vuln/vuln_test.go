package vuln

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/test/expect"
)

var (
	today = time.Date(2027, 3, 31, 23, 59, 0, 0, time.UTC)
	node  = artifact.Identity{Name: "debian-13-kube-v1.34.3", Kubernetes: "1.34.3"}
	libc  = inventory.Package{Kind: inventory.Deb, Name: "libc6", Version: "1:2.41-12+b1", OS: "debian-13", Arch: "amd64", Source: "glibc", SourceVersion: "2.41-12"}
	flaw  = Match{Advisory{ID: "MADE-UP-1", Aliases: []string{"CVE-0000-1"}, Severity: High}, "2.41-13"}
)

func scanOf(schema int, unknown ...string) Scan {
	m := Matches{Scanner: Scanner{Database: today}, ByRef: map[string][]Match{evidence.Ref(libc): {flaw}}, Unknown: unknown}
	return m.Judge(node, "", evidence.Bill{Schema: schema, Inventory: inventory.Inventory{Packages: []inventory.Package{libc}}}, today)
}

func TestAModuleIsAPartOnlyAsItsOwnProgram(t *testing.T) {
	for place, want := range map[[3]string]Part{
		{"github.com/opencontainers/runc", "/usr/local/sbin/runc"}:                         "runc",
		{"github.com/opencontainers/runc", "/usr/bin/kubelet"}:                             "",
		{"github.com/opencontainers/runc", "/bin/runc", "example.org/dind:1"}:              "",
		{"stdlib", "/usr/local/sbin/runc"}:                                                 "",
		{"github.com/containerd/containerd/v2", "/usr/local/bin/containerd-shim-runc-v2"}:  "containerd",
		{"github.com/containerd/containerd/api", "/usr/local/bin/containerd"}:              "",
		{"github.com/containernetworking/plugins", "/opt/cni/bin/bridge"}:                  "cni",
		{"github.com/containernetworking/plugins", "/usr/local/bin/containerd"}:            "",
		{"sigs.k8s.io/cri-tools", "/usr/local/bin/crictl"}:                                 "crictl",
		{"k8s.io/kubernetes", "/usr/local/bin/kube-proxy", "registry.k8s.io/kube-proxy:1"}: Kubernetes,
		{"k8s.io/kubernetes", "/usr/local/bin/crictl"}:                                     "",
	} {
		got := PartOf(inventory.Package{Kind: inventory.Go, Name: place[0], Place: inventory.Place{Path: place[1], Image: place[2]}})
		expect.Equal(t, strings.Join(place[:], " "), got, want)
	}
	inImage := libc
	inImage.Image = "registry.k8s.io/kube-proxy:1"
	expect.Equal(t, "an image's own glibc", PartOf(inImage), "")
}

func TestWhatARuleRefuses(t *testing.T) {
	for _, c := range []struct {
		by       Who
		fixed    string
		severity Severity
		want     string // the narrowest reach that does
	}{
		{Site, "2", High, "mendable"}, {Perhaps, "2", Critical, "mendable"}, {Site, "2", Medium, ""}, {Site, "2", Unrated, ""},
		{Later, "2", High, "fixed"}, {Successor, "2", High, "fixed"}, {Upstream, "2", High, "fixed"}, {Upstream, "", High, "all"},
	} {
		got, f := "", Finding{Match: Match{Advisory{Severity: c.severity}, c.fixed}, Mend: Mend{By: c.by}}
		for _, reach := range Reaches() {
			if got == "" && (Rule{Severity: High, Refuse: Reach(reach)}).Refuses(f, today) {
				got = reach
			}
		}
		expect.Equal(t, string(c.by)+" "+string(c.severity), got, c.want)
	}
}

func TestWhatIsNeverClean(t *testing.T) {
	lax := Rule{Severity: Critical, MaxAge: 7 * day}
	expect.OK(t, lax.Check(scanOf(2), today.Add(7*day)))
	expect.Error(t, lax.Check(scanOf(2), today.Add(7*day+time.Second)), "too old", "2027-03-31", "7d")
	expect.Error(t, lax.Check(scanOf(2), today.Add(-2*day)), "clock")
	expect.Error(t, lax.Check(scanOf(1), today), "an earlier nodekiln")
	expect.Error(t, lax.Check(scanOf(0), today), "did not write")
	expect.Error(t, lax.Check(scanOf(2, "debian-13"), today), "no advisories for debian-13")
}

func TestAGapThatHidesAWholePartIsNeverClean(t *testing.T) {
	const status, module = "/var/lib/dpkg/status", "github.com/containerd/containerd/v2"
	at := func(path string) inventory.Place { return inventory.Place{Path: path} }
	unnamed, kernel := libc, libc
	unnamed.OS, kernel.Name = "unknown", "linux-image-cloud-amd64"
	containerd := inventory.Package{Kind: inventory.Go, Name: module, Version: "v2.3.2", Place: at("/usr/bin/containerd")}
	for _, c := range []struct {
		gap        inventory.Gap
		beside     inventory.Package
		incomplete string
	}{
		{inventory.Gap{Place: at(status)}, containerd, "the OS's packages"},
		{inventory.Gap{Place: at(status), Kind: inventory.Deb}, unnamed, "the OS's packages"},
		{inventory.Gap{Place: at(status), Kind: inventory.Deb, Name: "one"}, libc, ""},
		{inventory.Gap{Place: inventory.Place{Image: "a:1", Path: status}}, containerd, ""},
		{inventory.Gap{Place: at("/boot/vmlinuz-6.18"), Name: inventory.Kernel}, libc, "the kernel"},
		{inventory.Gap{Place: at("/boot/vmlinuz-6.18"), Name: inventory.Kernel}, kernel, ""},
		{inventory.Gap{Place: at("/usr/bin/ctr"), Kind: inventory.Go, Name: module}, libc, "containerd (/usr/bin/ctr"},
		{inventory.Gap{Place: at("/usr/bin/ctr"), Kind: inventory.Go, Name: module}, containerd, ""},
		{inventory.Gap{Place: at("/usr/bin/agent"), Kind: inventory.Native, Name: "agent"}, libc, ""},
	} {
		found := inventory.Inventory{Packages: []inventory.Package{c.beside}, Gaps: []inventory.Gap{c.gap}}
		scan := Matches{Scanner: Scanner{Database: today}}.Judge(node, "", evidence.Bill{Schema: 2, Inventory: found}, today)
		if err := Default().Check(scan, today); c.incomplete == "" {
			expect.OK(t, err)
		} else {
			expect.Error(t, err, "its SBOM cannot show "+c.incomplete)
		}
	}
}

func TestAVersionThatWasNotComparedIsAGap(t *testing.T) {
	bill := evidence.Bill{Schema: 2, Inventory: inventory.Inventory{Packages: []inventory.Package{libc}}}
	for version, gaps := range map[string]int{libc.Version: 1, libc.SourceVersion: 1, "2.41": 0} {
		expect.Equal(t, version, len(Matches{Uncompared: []string{version}}.Judge(node, "", bill, today).Gaps), gaps)
	}
}

func TestWhatAUserSeesFirst(t *testing.T) {
	var scan Scan
	add := func(id string, severity Severity, part Part, fixed string, by Who) {
		f := Finding{Match: Match{Advisory{ID: id, Severity: severity, Exploited: id == "exploited"}, fixed}, Part: part, Mend: Mend{By: by}}
		scan.Findings = append(scan.Findings, f)
	}
	add("library", High, "", "2", Upstream)
	add("unfixed", High, Kubernetes, "", Upstream)
	add("kernel", High, OS, "2", Later)
	add("runc", High, "runc", "2", Later)
	add("kubelet", High, Kubernetes, "2", Successor)
	add("exploited", High, "", "", Upstream)
	add("critical", Critical, "", "", Upstream)
	add("mendable", Low, OS, "2", Site)
	expect.Equal(t, "the order", strings.Join(slice.Map(scan.Ranked(today), func(f Finding) string { return f.ID }), " "),
		"mendable critical exploited kubelet runc kernel unfixed library")
}

func TestWhetherAnotherBuildHasTheSame(t *testing.T) {
	refusal, _ := errors.AsType[*Refusal](Default().Check(scanOf(2), today))
	expect.Equal(t, "same", refusal.Shared(scanOf(2), nil), "has the same: MADE-UP-1")
	expect.Equal(t, "clean", refusal.Shared(Scan{}, nil), "has none of these")
	expect.Equal(t, "old", refusal.Shared(Scan{Incomplete: "why"}, nil), "may have the same: why")
	expect.Equal(t, "unread", refusal.Shared(Scan{}, errors.New("why")), "may have the same: why")

	worse := scanOf(2)
	worse.Findings = append(worse.Findings, worse.Findings[0])
	worse.Findings[0].ID, worse.Findings[1].ID, worse.Findings[1].Severity = "MADE-UP-2", "MADE-UP-3", Medium
	expect.Equal(t, "worse", refusal.Shared(worse, nil),
		"has none of these; it may be the worse one, since only its scan has MADE-UP-2 (high) in glibc 1:2.41-12+b1")
}

const vex = `{"@context": "https://openvex.dev/ns/v0.2.0", "@id": "urn:x", "author": "Security team",
"timestamp": "2027-01-15T00:00:00Z", "version": 1, "statements": [
{"vulnerability": {"name": "cve-0000-1"}, "products": [{"@id": "pkg:deb/debian/glibc"}],
"status": "not_affected", "impact_statement": "Never <b>called</b>\n\u001b[2J", "status_notes": "until 2027-03-31"}
]}`

func excused(t *testing.T, edits ...string) Scan {
	t.Helper()
	exceptions, err := parseExceptions("vex.json", []byte(strings.NewReplacer(edits...).Replace(vex)))
	expect.OK(t, err)
	scan := scanOf(2)
	scan.Excuse(exceptions)
	return scan
}

func TestWhatAnExceptionCovers(t *testing.T) {
	const product, image = `"pkg:deb/debian/glibc"`, `"pkg:generic/debian-13-kube-v1.34.3"`
	later := func(timestamp string) string {
		return `,{"vulnerability": {"name": "MADE-UP-1"}, "products": [{"@id": ` + image + `}], "status": "affected", "timestamp": "` + timestamp + `"}` + "\n]}"
	}
	for edit, want := range map[[2]string]bool{
		{product, product}: true, {product, `"` + evidence.URL(libc) + `"`}: true, {product, image}: true,
		{product, `"pkg:deb/debian/libc6@1:2.41-12+b1"`}:                         true,
		{product, image + `, "subcomponents": [{"@id": ` + product + `}]`}:       true,
		{product, image + `, "subcomponents": [{"@id": "pkg:deb/debian/zlib"}]`}: false,
		{product, `"pkg:generic/debian-13-kube-v1.34.4"`}:                        false,
		{product, `"pkg:deb/ubuntu/glibc"`}:                                      false,
		{product, `"pkg:deb/debian/libc6@2.40"`}:                                 false,
		{product, `"pkg:deb/debian/libc6?distro=debian-12"`}:                     false,
		{`not_affected", "impact_statement`, `Affected", "action_statement`}:     true,
		{"15T00", "15 00"}: true, {`"version": 1`, `"version": "1"`}: true,
		{"cve-0000-1", "CVE-0000-10"}:           false,
		{"2027-03-31", "2027-03-30"}:            false,
		{"\n]}", later("2027-02-01T00:00:00Z")}: false,
		{"\n]}", later("2027-01-01T00:00:00Z")}: true,
	} {
		expect.Equal(t, edit[1], Default().Check(excused(t, edit[:]...), today) == nil, want)
	}
}

func TestPublishedExceptionsReadBack(t *testing.T) {
	for _, edits := range [][]string{nil, {"not_affected", "affected"}, {"not_affected", "fixed"}} {
		scan := excused(t, edits...)
		expect.Equal(t, "reason", scan.Findings[0].Exception.Reason, "Never <b>called</b> [2J")
		published, err := parseExceptions("published", scan.OpenVEX())
		expect.OK(t, err)
		expect.Equal(t, "exception", published.Of(node, scan.Findings[0]), scan.Findings[0].Exception)
	}
	expect.Equal(t, "what has ended", len(excused(t, "2027-03-31", "2027-03-30").OpenVEX()), 0)
}

func TestFaultyExceptions(t *testing.T) {
	for edit, want := range map[[2]string]string{
		{"until 2027-03-31", ""}:                                                  `statement 1 ("cve-0000-1"): an exception needs one end date`,
		{"2027-03-31", "2027-03-31, or until 2030-01-01"}:                         "needs one end date",
		{"2027-03-31", "31/03/2027"}:                                              "year-month-day",
		{"2027-03-31", "2027-02-30"}:                                              "year-month-day",
		{`"impact_statement"`, `"supplier"`}:                                      "needs a reason",
		{"not_affected", "ignored"}:                                               "its status",
		{`"status":`, `"justification": "no", "status":`}:                         "its justification",
		{`[{"@id": "pkg:deb/debian/glibc"}]`, "[]"}:                               "no products",
		{"pkg:deb/debian/glibc", "glibc"}:                                         "no package URL",
		{`glibc"`, `glibc", "subcomponent": []`}:                                  `"subcomponent"`,
		{`glibc"`, `glibc", "hashes": {"sha-256": "00"}`}:                         "has hashes",
		{`{"name": "cve-0000-1"}`, `"cve-0000-1"`}:                                "vex.json:3: OpenVEX 0.2.0 takes no string",
		{"debian/glibc", "debian/glibc#nscd"}:                                     "a path in a package",
		{"deb/debian/glibc", "generic/debian-13-kube-v1.34.3?checksum=sha256:00"}: "says more than the name",
		{"deb/debian/glibc", "generic/another-site/debian-13-kube-v1.34.3"}:       "says more than the name",
		{"cve-0000-1", " "}:                                                       "names no advisory",
		{"\n]}", ",\n]}"}:                                                         "vex.json:5: not valid JSON",
		{"\n]}", ""}:                                                              "cut short",
		{"\n]}", "]}{}"}:                                                          "more follows",
		{"Security team", ""}:                                                     "author",
		{"2027-01-15T00:00:00Z", "soon"}:                                          "its timestamp",
		{"https://openvex.dev/ns/v0.2.0", "https://x.test/"}:                      "not OpenVEX",
	} {
		_, err := parseExceptions("vex.json", []byte(strings.Replace(vex, edit[0], edit[1], 1)))
		expect.Error(t, err, want)
	}
}

func FuzzExceptions(f *testing.F) {
	f.Add([]byte(vex))
	f.Fuzz(func(t *testing.T, text []byte) {
		exceptions, _ := parseExceptions("vex.json", text)
		scan := scanOf(2)
		if scan.Excuse(exceptions); scan.OpenVEX() != nil {
			_, err := parseExceptions("published", scan.OpenVEX())
			expect.OK(t, err)
		}
	})
}
