package affected

import (
	"regexp"
	"slices"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// Verdict is the word on one build.
type Verdict string

// The verdicts.
const (
	Affected Verdict = "affected"
	// Unknown is for an SBOM that is missing, old, or has a gap in which the package may well be.
	Unknown Verdict = "unknown"
	// NotFound is for a build whose only gaps are programs in no package, which might link anything.
	// Every image has one, in upstream's /pause.
	NotFound    Verdict = "not found"
	NotAffected Verdict = "not affected"
)

// Passes reports whether nothing speaks against the build.
func (v Verdict) Passes() bool { return v == NotFound || v == NotAffected }

// Answer is a verdict with its grounds.
type Answer struct {
	Verdict Verdict `json:"verdict"`
	Hits    []Hit   `json:"packages,omitempty"`
	// Doubts are the gaps that made it unknown, or not found.
	Doubts []inventory.Gap `json:"doubts,omitempty"`
}

// Narrows reports whether it has the fault in some of the files where the other has it, but not in all.
func (a Answer) Narrows(other Answer) bool {
	own, others := a.files(), other.files()
	return len(own) > 0 && len(own) < len(others) && slice.Without(own, others) == nil
}

// files leaves out the container images' tags, which differ from one release to the next.
func (a Answer) files() (files []inventory.Place) {
	for _, h := range a.Hits {
		for _, p := range h.Places {
			p.Image = p.Repository()
			files = slice.AppendNew(files, p)
		}
	}
	return files
}

// Hit is an affected package.
type Hit struct {
	Kind    inventory.Kind    `json:"kind"`
	Name    string            `json:"name"`
	Version string            `json:"version"`
	Fixed   string            `json:"fixed,omitempty"` // as an advisory says
	Places  []inventory.Place `json:"places"`
}

// Judge answers one question about any build.
type Judge func(evidence.Bill) Answer

// grounds are what is found on the way to an answer.
type grounds struct {
	hits          []Hit
	doubts, loose []inventory.Gap
}

func (g *grounds) hit(h Hit) {
	i := slices.IndexFunc(g.hits, func(o Hit) bool { return o.Name == h.Name && o.Version == h.Version })
	if i < 0 {
		g.hits = append(g.hits, h)
	} else {
		g.hits[i].Places = slice.AppendNew(slices.Clip(g.hits[i].Places), h.Places...)
	}
}

func (g *grounds) doubt(p inventory.Package, reason string) {
	g.doubts = slice.AppendNew(g.doubts, inventory.Gap{Place: p.Place, Reason: reason, Kind: p.Kind, Name: p.Name})
}

// library finds libssl in the package libssl3t64, and in the file libssl.so.3.
var library = regexp.MustCompile(`^lib[a-z]+`)

// weigh sorts the gaps that may hide a package. A program in no package is a real doubt only if its name suggests it.
func (g *grounds) weigh(inv inventory.Inventory, kind inventory.Kind, name string) {
	suggestive := map[string]bool{}
	for _, p := range inv.Packages {
		if kind.OfOS() && (p.Source == name || p.Name == name) {
			suggestive[library.FindString(p.Name)] = true
		}
	}
	delete(suggestive, "")
	gaps := inventory.Inventory{Gaps: inv.Gaps}
	named := gaps.Lookup(inventory.Go, name).Doubts
	for _, gap := range gaps.Lookup(kind, name).Doubts {
		switch {
		case name == inventory.Kernel && (gap.Image != "" || gap.Kind == inventory.Native): // none of those boots
		case gap.Kind != inventory.Native || slices.Contains(named, gap) || suggestive[library.FindString(gap.Name)]:
			g.doubts = slice.AppendNew(g.doubts, gap)
		default:
			g.loose = slice.AppendNew(g.loose, gap)
		}
	}
}

func (g *grounds) answer() Answer {
	switch {
	case len(g.hits) > 0:
		return Answer{Verdict: Affected, Hits: g.hits}
	case len(g.doubts) > 0:
		return Answer{Verdict: Unknown, Doubts: g.doubts}
	case len(g.loose) > 0:
		return Answer{Verdict: NotFound, Doubts: g.loose}
	}
	return Answer{Verdict: NotAffected}
}
