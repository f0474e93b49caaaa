package diff_test

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/diff"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
)

var day = time.Date(2026, 1, 2, 0, 0, 0, 0, time.UTC)

func build(version string, node madeup.Node) *diff.Build {
	img := madeup.Image("debian-13", version, madeup.Qcow2(fmt.Append(nil, version, node), 1<<30))
	bill := &evidence.Bill{Inventory: node.Install(&img), Schema: evidence.SBOMSchema}
	img.Settings = &artifact.Settings{}
	return &diff.Build{Image: img, Bill: bill, Scan: &vuln.Scan{Scanner: vuln.Scanner{Database: day}}}
}

func finding(id, name, version string) vuln.Finding {
	return vuln.Finding{Match: vuln.Match{Advisory: vuln.Advisory{ID: id, Severity: vuln.High}}, Package: vuln.Package{Name: name, Version: version}}
}

func lines(d diff.Diff) []string {
	return slices.Concat(slice.Map(d.Changes, func(c diff.Change) string {
		c = c.Brief()
		return strings.Join(strings.Fields(fmt.Sprintln(c.Kind, c.Name, c.Action, c.From, ">", c.To)), " ")
	}), slice.Map(d.Unknown, func(u diff.Unknown) string { return "? " + u.What + ": " + u.Why }))
}

func TestEverythingThatChanged(t *testing.T) {
	a, b := build("1.34.2", madeup.Node{Runc: "1.3.2", Kernel: "6.12.9-1"}), build("1.34.3", madeup.Node{})
	a.Scan.Findings, b.Scan.Findings = []vuln.Finding{finding("A", "runc", "1"), finding("B", "x", "1")}, []vuln.Finding{finding("B", "x", "2"), finding("C", "y", "2")}
	a.Inputs.Local, b.Inputs.Local = []artifact.LocalFile{{Name: "/etc/a", SHA256: "1"}, {Name: "/etc/b", SHA256: "2"}}, []artifact.LocalFile{{Name: "/etc/a", SHA256: "3"}}
	a.Inputs.Images[0].Digest, b.Inputs.Images[0].Digest = "sha256:"+strings.Repeat("a", 64), "sha256:"+strings.Repeat("b", 64)
	b.Inputs.Images = append(b.Inputs.Images, artifact.ContainerImage{Ref: "localhost:5000/tool:2"})
	a.Settings.Sysctls, b.Settings.Sysctls = map[string]string{"a": "1", "key": artifact.Withheld}, map[string]string{"a": "2", "key": artifact.Withheld}
	a.Settings.Modules, b.Settings.Modules = []string{"a", "b"}, []string{"c", "b", "a"}
	a.Settings.Kubelet.KubeReserved, b.Settings.Kubelet.KubeReserved = map[string]string{"cpu": "1", "pid": "9"}, map[string]string{"cpu": "2", "pid": "9"}
	a.Settings.SmokeChecks, b.Settings.SmokeChecks = []artifact.SiteCheck{{Name: "a", SHA256: "1"}}, []artifact.SiteCheck{{Name: "a", SHA256: "2"}}
	a.Catalog, b.Catalog = &artifact.Commit{ID: "abc"}, &artifact.Commit{ID: "abc", Modified: true}
	expect.Equal(t, "the diff", lines(diff.Between(a, b)), []string{
		"image kubernetes changed 1.34.2 > 1.34.3", "component kubelet changed 1.34.2 > 1.34.3", "component runc changed 1.3.2 > 1.3.3",
		"kernel linux changed 6.12.9-1 > 6.12.48-1", "finding A (high) in runc mended 1 >", "finding C (high) in y new > 2",
		"setting kubelet: kubeReserved.cpu changed 1 > 2", "setting modules added > c",
		"setting smoke_checks: a changed sha256:1 > sha256:2", "setting sysctls: a changed 1 > 2", "setting catalog's commit changed abc > abc with edits",
		"file /etc/a changed sha256:1 > sha256:3", "file /etc/b removed sha256:2 >", "container image localhost:5000/tool added > 2",
		"container image registry.k8s.io/pause changed 3.10.1 sha256:aaaaaaaaaaaa > 3.10.1 sha256:bbbbbbbbbbbb",
		"package linux-image-6.12.48-cloud-amd64 added > 6.12.48-1", "package linux-image-6.12.9-cloud-amd64 removed 6.12.9-1 >",
		"library github.com/opencontainers/runc changed v1.3.2 > v1.3.3", "library k8s.io/kubernetes changed v1.34.2 > v1.34.3",
		"? sysctls: key: a value there may be secret, and is in no record",
	})
}

func TestNoSettingIsPassedOver(t *testing.T) {
	for field := range reflect.TypeFor[artifact.Settings]().Fields() {
		a, b := build("1.34.3", madeup.Node{}), build("1.34.3", madeup.Node{})
		fill(reflect.ValueOf(b.Settings).Elem().FieldByIndex(field.Index))
		if len(diff.Between(a, b).Changes) == 0 {
			t.Errorf("a change of %s is not shown", field.Name)
		}
	}
}

func fill(v reflect.Value) {
	switch v.Kind() {
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0))
	case reflect.Map:
		value := reflect.New(v.Type().Elem()).Elem()
		fill(value)
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(reflect.ValueOf("key"), value)
	case reflect.Struct:
		for _, field := range v.Fields() {
			fill(field)
		}
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
	case reflect.Bool:
		v.SetBool(true)
	case reflect.Int:
		v.SetInt(1)
	default:
		v.SetString("value")
	}
}

func TestWhatCannotBeShownIsSaid(t *testing.T) {
	old, next := build("1.34.3", madeup.Node{}), build("1.34.3", madeup.Node{})
	old.Settings, old.Scan, old.Bill.Schema, next.Settings.Modules = nil, nil, 1, []string{"a"}
	expect.Equal(t, "an old record", lines(diff.Between(old, next)), []string{
		"? findings: the first build has no scan within reach",
		"? the catalog's mirrors, modules, sysctls, kernel arguments, file modes and commit: the first build was adopted, or has an earlier release's record",
		"? libraries, and what container images hold: the first build has an earlier release's SBOM",
	})
	inCloud := &diff.Build{Image: artifact.Image{Identity: next.Identity}, Versions: artifact.Versions{Containerd: "2.1.4", Runc: "1.4.0"}}
	expect.Equal(t, "no record", lines(diff.Between(next, inCloud))[:3], []string{
		"component runc changed 1.3.3 > 1.4.0",
		"? components, packages, container images, settings and files: the second build has no record within reach",
		"? the kernel: the second build does not state it",
	})
}

func TestAnotherDatabaseMendsNothing(t *testing.T) {
	a, b := build("1.34.3", madeup.Node{}), build("1.34.3", madeup.Node{})
	b.Scan.Scanner.Database, b.Scan.Findings = day.AddDate(0, 0, 1), []vuln.Finding{finding("A", "openssh-server", "1:10.0p1-7"), finding("B", "x", "2")}
	const both = "finding A (high) in openssh-server in both 1:10.0p1-7 > 1:10.0p1-7"
	expect.Equal(t, "forwards", lines(diff.Between(a, b)), []string{both, "finding B (high) in x new > 2",
		"? whether the first build has the new findings too: its scan's database is of 2026-01-02, and the second's of 2026-01-03"})
	expect.Equal(t, "backwards", lines(diff.Between(b, a)), []string{both, "? B (high) in x: the second build's scan is older, and may not know it"})
}

func TestALibraryThatSomeProgramKeepsIsNotRemoved(t *testing.T) {
	a, b := build("1.34.3", madeup.Node{}), build("1.34.3", madeup.Node{})
	a.Bill.Packages = append(a.Bill.Packages, inventory.Package{Kind: inventory.Go, Name: "github.com/opencontainers/runc", Version: "v1.1.0"})
	expect.Equal(t, "the diff", lines(diff.Between(a, b)), []string{"library github.com/opencontainers/runc changed v1.1.0, v1.3.3 > v1.3.3"})
}

func TestAGapMendsNothing(t *testing.T) {
	a, b := build("1.34.2", madeup.Node{}), build("1.34.2", madeup.Node{})
	a.Scan.Findings = []vuln.Finding{finding("A", "x", "1"), finding("B", "x", "1")}
	a.Scan.Findings[0].Places, a.Scan.Findings[1].Places = []inventory.Place{{Image: "proxy:1", Path: "/a"}}, []inventory.Place{{Path: "/a"}}
	b.Scan.Gaps = []inventory.Gap{{Place: inventory.Place{Image: "proxy:2", Path: "/"}, Reason: "it cannot be read"}}
	expect.Equal(t, "the diff", lines(diff.Between(a, b)), []string{"finding B (high) in x mended 1 >", "? A (high) in x: the second build's scan has a gap where it was"})
}

func TestPairs(t *testing.T) {
	set := func(runc string, versions ...string) []diff.Build {
		return slice.Map(versions, func(v string) diff.Build { return *build(v, madeup.Node{Runc: runc}) })
	}
	pairs := diff.Pairs(set("", "1.33.1", "1.34.10", "1.34.9", "1.34.1"), append(set("", "1.34.9", "1.34.10", "1.34.11", "1.35.0"), set("1.4.0", "1.34.1")...))
	version := func(b *diff.Build) string { return cmp.Or(b, &diff.Build{}).Kubernetes }
	expect.Equal(t, "pairs", slice.Map(pairs, func(p diff.Pair) string { return version(p.From) + ">" + version(p.To) }),
		[]string{"1.34.1>1.34.1", "1.34.10>1.34.11", ">1.35.0", "1.33.1>"})
}

func TestTextStaysTextInMarkdown(t *testing.T) {
	const text = "a|b`<script>[x](y)\n# @team\x1b[2J\u202e"
	a, b := build("1.34.3", madeup.Node{}), build("1.34.3", madeup.Node{OpenSSH: text})
	a.Settings.Sysctls = map[string]string{text: artifact.Withheld}
	b.Name, b.Settings.Modules, b.Settings.Sysctls, b.Scan.Findings = text, []string{text}, a.Settings.Sysctls, []vuln.Finding{finding(text, text, text)}
	d := diff.Between(a, b)
	d.Note = text
	whole := diff.Markdown([]diff.Diff{d}, 0)
	for _, markup := range []string{"a|b", "<script", "[x]", "\n# ", "@team", "\x1b", "\u202e"} {
		if strings.Contains(whole, markup) {
			t.Errorf("%q is in:\n%s", markup, whole)
		}
	}
	limit := len(whole) + 50
	if cut := diff.Markdown([]diff.Diff{d, d, d}, limit); len(cut) > limit || !strings.Contains(cut, "OS packages: 1, which do not fit") || !strings.Contains(cut, "2 more do not fit") {
		t.Errorf("within %d bytes:\n%s", limit, cut)
	}
}
