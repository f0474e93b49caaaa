package survey

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/affected"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Remedy names the builds that could replace one that does not pass.
type Remedy struct {
	// MendedBy is the first that passes.
	MendedBy *Successor `json:"mended_by,omitempty"`
	// With none, PerhapsBy is the first whose verdict is unknown. PartlyBy is the first that has the fault
	// in fewer places, as when the OS is mended and a container image is not.
	PerhapsBy *Successor `json:"perhaps_mended_by,omitempty"`
	PartlyBy  *Successor `json:"partly_mended_by,omitempty"`
}

// Successor names a build that can take another's place.
type Successor struct {
	Name   string `json:"name"`
	SHA256 string `json:"sha256"`
	// Upgrade is its series, if that is a later one.
	Upgrade string `json:"upgrade,omitempty"`
	// ListedIn are the channels and clouds where its name finds it. With none, Next is the first that is listed.
	ListedIn []string   `json:"listed_in"`
	Next     *Successor `json:"next,omitempty"`
}

func (s Successor) String() string {
	text := fmt.Sprintf("%s (%.12s), ", s.Name, s.SHA256)
	if s.Upgrade != "" {
		text += "with an upgrade to " + s.Upgrade + ", "
	}
	switch {
	case len(s.ListedIn) > 0:
		return text + "listed in " + strings.Join(s.ListedIn, ", ")
	case s.Next != nil:
		return text + "which is not listed, and by " + s.Next.String()
	}
	return text + "which is not listed"
}

// remedy looks among builds in the order of Survey.
func (b Judged) remedy(all []Judged) (r Remedy) {
	all = slice.Filter(all, func(next Judged) bool { return next.follows(b.Build) })
	r.MendedBy = b.first(all, func(next Judged) bool { return next.Verdict.Passes() })
	if r.MendedBy == nil && b.Verdict == affected.Affected {
		r.PerhapsBy = b.first(all, func(next Judged) bool { return next.Verdict == affected.Unknown })
		r.PartlyBy = b.first(all, func(next Judged) bool { return next.Narrows(b.Answer) })
	}
	return r
}

// follows keeps to the OS and the variant, and never goes back to a lower Kubernetes.
// An older build counts if it is listed: it is what comes back when a new one brings a fault.
func (b *Build) follows(old *Build) bool {
	if b == old || b.revoked || b.OS != old.OS || b.Variant != old.Variant {
		return false
	}
	order := artifact.CompareVersions(b.Kubernetes, old.Kubernetes)
	return order > 0 || order == 0 && (!b.Built.Before(old.Built) || b.Is(artifact.Usable))
}

func (b *Build) first(all []Judged, fits func(Judged) bool) (first *Successor) {
	for _, next := range slice.Filter(all, fits) {
		found := &Successor{Name: next.Name, SHA256: next.SHA256, ListedIn: []string{}}
		if next.Series() != b.Series() {
			found.Upgrade = next.Series()
		}
		for _, p := range slice.Filter(next.Places, func(p Place) bool { return p.State == artifact.Usable }) {
			found.ListedIn = slice.AppendNew(found.ListedIn, strings.TrimSuffix(p.String()+" ("+p.Note+")", " ()"))
		}
		if first = cmp.Or(first, found); len(found.ListedIn) > 0 {
			if first != found {
				first.Next = found
			}
			break
		}
	}
	return first
}
