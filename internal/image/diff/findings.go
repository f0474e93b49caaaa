package diff

import (
	"fmt"
	"slices"
	"time"

	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
)

// findings compares the scans that were recorded. Their databases may differ, so a finding that only one
// has is in both builds if the other has the very same package, and is mended only by a database that is no older.
func (c *comparison) findings() {
	const what = "findings"
	if !c.both(what, "has no scan within reach", func(b Build) bool { return b.Scan != nil }) ||
		!c.both(what, "has a scan that is incomplete", func(b Build) bool { return b.Scan.Incomplete == "" }) {
		return
	}
	before, after := c.from.Scan.Scanner.Database, c.to.Scan.Scanner.Database
	for _, f := range missing(c.from, c.to) {
		change := Change{Kind: Finding, Action: Mended, Name: title(f), From: f.Package.Version}
		switch {
		case !before.Equal(after) && c.to.has(f.Package):
			change.Action, change.To = Unmended, change.From
		case after.Before(before):
			c.Unknown = append(c.Unknown, Unknown{change.Name, "the second build's scan is older, and may not know it"})
			continue
		case c.obscures(f):
			c.Unknown = append(c.Unknown, Unknown{change.Name, "the second build's scan has a gap where it was"})
			continue
		}
		c.Changes = append(c.Changes, change)
	}
	for _, f := range missing(c.to, c.from) {
		change := Change{Kind: Finding, Action: New, Name: title(f), To: f.Package.Version}
		if !before.Equal(after) && c.from.has(f.Package) {
			change.Action, change.From = Unmended, change.To
		}
		c.Changes = append(c.Changes, change)
	}
	if before.Before(after) && slices.ContainsFunc(c.Changes, func(c Change) bool { return c.Action == New }) {
		why := fmt.Sprintf("its scan's database is of %s, and the second's of %s",
			before.Format(time.DateOnly), after.Format(time.DateOnly))
		c.Unknown = append(c.Unknown, Unknown{"whether the first build has the new findings too", why})
	}
}

// obscures reports whether the second build has a new gap in a place where the first has a finding.
func (c *comparison) obscures(f vuln.Finding) bool {
	doubts := inventory.Inventory{Gaps: c.to.Scan.Gaps}.Lookup(f.Package.Kind, f.Package.Subject()).Doubts
	return slices.ContainsFunc(doubts, func(gap inventory.Gap) bool {
		within := func(p inventory.Place) bool {
			return p.Repository() == gap.Repository() && (p.Path == gap.Path || gap.Path == "/" || gap.Path == "")
		}
		known := func(old inventory.Gap) bool { return old.Reason == gap.Reason && within(old.Place) }
		return slices.ContainsFunc(f.Places, within) && !slices.ContainsFunc(c.from.Scan.Gaps, known)
	})
}

// missing returns the findings of one build that the other's scan lacks.
func missing(b, other Build) []vuln.Finding {
	byID := map[string][]vuln.Finding{}
	for _, f := range other.Scan.Findings {
		byID[f.ID] = append(byID[f.ID], f)
	}
	return slices.DeleteFunc(vuln.Distinct(b.Scan.Findings), func(f vuln.Finding) bool {
		return slices.ContainsFunc(byID[f.ID], f.Same)
	})
}

func title(f vuln.Finding) string {
	return fmt.Sprintf("%s (%s) in %s", f.ID, f.Severity, f.Package.Subject())
}

// has goes by the record, where the SBOM is not at hand.
func (b Build) has(p vuln.Package) bool {
	if b.Bill == nil {
		return slices.ContainsFunc(packages(b)[p.Name], func(i item) bool { return i.value == p.Version })
	}
	return slices.ContainsFunc(b.Bill.Packages, func(own inventory.Package) bool {
		return own.Name == p.Name && own.Version == p.Version
	})
}
