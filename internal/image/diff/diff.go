// Package diff says what changed between two builds. It is pure, and works on whatever is known of each.
package diff

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
)

// Build is what is known of one build.
type Build struct {
	// Image is its record. Where that is out of reach, it has only the identity and the file.
	artifact.Image
	// Versions stand in for a record that is out of reach.
	Versions artifact.Versions
	Bill     *evidence.Bill // nil if its SBOM is out of reach
	Scan     *vuln.Scan     // likewise
	// Planned is set for one that a lock describes, and that has yet to be built.
	Planned bool
}

// Side names one of the two builds.
type Side struct {
	artifact.Identity
	SHA256 string `json:"sha256,omitempty"`
}

func (s Side) String() string {
	if s.SHA256 == "" {
		return s.Name
	}
	return fmt.Sprintf("%s (%.12s)", s.Name, s.SHA256)
}

// Diff is what differs between two builds.
type Diff struct {
	// From is nil for a new image that follows no other, and To for one that is gone.
	From *Side `json:"from"`
	To   *Side `json:"to"`
	// Note says why the build was withdrawn, if it was.
	Note string `json:"note,omitempty"`
	// Changes are in the order of their kinds, and then of their names.
	Changes []Change `json:"changes"`
	// Unknown is what could not be compared, and so must not be taken for unchanged.
	Unknown []Unknown `json:"unknown"`
}

// Kind is a sort of thing that can change.
type Kind string

// The kinds, in the order in which they are shown.
const (
	Image     Kind = "image" // Kubernetes, the OS, the CPU and the like
	Component Kind = "component"
	Kernel    Kind = "kernel"
	Finding   Kind = "finding"
	Setting   Kind = "setting"
	File      Kind = "file"
	Container Kind = "container image"
	Package   Kind = "package"
	// Library is a module of a Go program, a Python package, or an OS package in a container image.
	Library Kind = "library"
)

// Action is what became of one thing.
type Action string

// The actions. The last three are for findings.
const (
	Added    Action = "added"
	Removed  Action = "removed"
	Changed  Action = "changed"
	Mended   Action = "mended"
	New      Action = "new"
	Unmended Action = "in both" // although only one scan knew of it
)

// Change is one difference. Its texts come from records, and may hold anything.
type Change struct {
	Kind   Kind   `json:"kind"`
	Action Action `json:"action"`
	Name   string `json:"name"`
	From   string `json:"from,omitempty"`
	To     string `json:"to,omitempty"`
}

var longDigest = regexp.MustCompile(`(sha256:[0-9a-f]{12})[0-9a-f]{52}`)

// Brief returns the change with as much of each digest as people read.
func (c Change) Brief() Change {
	c.From, c.To = longDigest.ReplaceAllString(c.From, "$1"), longDigest.ReplaceAllString(c.To, "$1")
	return c
}

// Unknown is something that the evidence cannot show.
type Unknown struct {
	What string `json:"what"`
	Why  string `json:"why"`
}

// Title says which builds are compared. Each name goes through quote.
func (d Diff) Title(quote func(string) string) string {
	switch {
	case d.From == nil:
		return quote(d.To.String()) + " is new"
	case d.To == nil:
		return quote(d.From.String()) + " is gone"
	}
	return quote(d.From.String()) + " → " + quote(d.To.String())
}

// Verdict is the sentence for two builds with no change to show. Otherwise it is empty.
func (d Diff) Verdict() string {
	switch {
	case d.From == nil || d.To == nil || len(d.Changes) > 0:
		return ""
	case d.From.SHA256 == d.To.SHA256 && d.To.SHA256 != "":
		return "These are the same bytes."
	}
	return "The disks differ, but in nothing that could be compared."
}

// Between compares two builds. One of them may be nil.
func Between(from, to *Build) Diff {
	c := comparison{Diff: Diff{From: from.side(), To: to.side(), Changes: []Change{}, Unknown: []Unknown{}}}
	if from == nil || to == nil {
		return c.Diff
	}
	c.from, c.to = *from, *to
	c.compare(Image, identity)
	if c.both("components, packages, container images, settings and files", "has no record within reach", recorded) {
		c.compare(Component, components)
	} else if c.both("containerd and runc", "does not state them", func(b Build) bool { return len(runtime(b)) > 0 }) {
		c.compare(Component, runtime)
	}
	if c.both("the kernel", "does not state it", func(b Build) bool { return len(kernel(b)) > 0 }) {
		c.compare(Kernel, kernel)
	}
	if !to.Planned {
		c.findings()
	}
	if recorded(*from) && recorded(*to) {
		c.records()
	}
	const inside = "libraries, and what container images hold"
	if !to.Planned && c.both(inside, "has no SBOM within reach", func(b Build) bool { return b.Bill != nil }) &&
		c.both(inside, "has an earlier release's SBOM", func(b Build) bool { return b.Bill.Schema > 1 }) {
		c.compare(Library, libraries)
	}
	return c.Diff
}

func (b *Build) side() *Side {
	if b == nil {
		return nil
	}
	return &Side{b.Identity, b.SHA256}
}

type comparison struct {
	Diff
	from, to Build
}

func (c *comparison) records() {
	c.settings()
	if !c.to.Planned {
		c.compare(File, files)
	}
	c.compare(Container, containers)
	if c.both("OS packages", "lists none", func(b Build) bool { return len(b.Inputs.Packages) > 0 }) {
		c.compare(Package, packages)
	}
}

// both reports whether each build can show something. If not, it notes which cannot, and why.
func (c *comparison) both(what, lack string, shows func(Build) bool) bool {
	who := "each build"
	switch first, second := shows(c.from), shows(c.to); {
	case first && second:
		return true
	case first:
		who = "the second build"
	case second:
		who = "the first build"
	}
	c.Unknown = append(c.Unknown, Unknown{what, who + " " + lack})
	return false
}

// item is one value of a name. Its digest is shown only where nothing else tells two apart.
type item struct{ value, digest string }

// items has a list for each name, since a disk may have two versions of one thing.
type items map[string][]item

func (all items) add(name, value, digest string) {
	all[name] = slice.AppendNew(all[name], item{value, digest})
}

// set adds a value, unless it is empty.
func (all items) set(name string, value ...string) {
	if text := strings.Join(value, " "); text != "" {
		all.add(name, text, "")
	}
}

func (c *comparison) compare(kind Kind, of func(Build) items) {
	before, after := of(c.from), of(c.to)
	for _, name := range slice.SortedSet(slices.Collect(maps.Keys(before)), slices.Collect(maps.Keys(after))) {
		gone, come := onlyIn(before[name], after[name]), onlyIn(after[name], before[name])
		change := Change{kind, Changed, name, strings.Join(gone, ", "), strings.Join(come, ", ")}
		switch {
		case gone == nil && come == nil:
			continue
		case kind == Library && before[name] != nil && after[name] != nil: // some program keeps a version of it
			change.From = strings.Join(onlyIn(before[name], nil), ", ")
			change.To = strings.Join(onlyIn(after[name], nil), ", ")
		case gone == nil:
			change.Action = Added
		case come == nil:
			change.Action = Removed
		}
		c.Changes = append(c.Changes, change)
	}
}

// onlyIn returns the values that the others lack, or have with other bytes.
func onlyIn(these, others []item) (values []string) {
	for _, i := range these {
		alike := slice.Filter(others, func(o item) bool { return o.value == i.value })
		sameBytes := func(o item) bool { return o.digest == i.digest || o.digest == "" || i.digest == "" }
		if alike == nil {
			values = append(values, cmp.Or(i.value, i.digest))
		} else if !slices.ContainsFunc(alike, sameBytes) {
			values = append(values, strings.TrimSpace(i.value+" "+i.digest))
		}
	}
	return slice.SortedSet(values)
}

// Pair is a build and the one that follows it. Either may be nil.
type Pair struct{ From, To *Build }

// Pairs matches two sets that each have one build to a name, and leaves out those with the same bytes in both.
// A new name follows the highest lower version of its series, OS and variant.
func Pairs(before, after []Build) (pairs []Pair) {
	byVersion := func(a, b Build) int { return a.Compare(b.Identity) }
	before = slices.SortedFunc(slices.Values(before), byVersion)
	after = slices.SortedFunc(slices.Values(after), byVersion)
	for i, to := range after {
		pair := Pair{To: &after[i]}
		for n, from := range before {
			inLine := from.OS == to.OS && from.Variant == to.Variant && from.Series() == to.Series()
			if from.Name == to.Name {
				pair.From = &before[n]
				break
			} else if inLine && byVersion(from, to) < 0 {
				pair.From = &before[n]
			}
		}
		if from := pair.From; from == nil || to.SHA256 == "" || from.SHA256 != to.SHA256 || from.Name != to.Name {
			pairs = append(pairs, pair)
		}
	}
	for n, from := range before {
		if !slices.ContainsFunc(after, func(to Build) bool { return to.Name == from.Name }) {
			pairs = append(pairs, Pair{From: &before[n]})
		}
	}
	return pairs
}
