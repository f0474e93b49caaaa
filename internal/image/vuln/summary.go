package vuln

import (
	"cmp"
	"slices"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
)

// Summary is as much of a scan as a channel's index has room for. It counts each finding once for its source.
type Summary struct {
	Database   time.Time        `json:"database"`
	Incomplete string           `json:"incomplete,omitempty"`
	Open       map[Severity]int `json:"open,omitempty"`
	Mendable   int              `json:"mendable,omitempty"` // of the open ones, by the site
	Excused    int              `json:"excused,omitempty"`
	Findings   []Brief          `json:"findings,omitempty"` // the worst few
}

// Brief is a finding in short.
type Brief struct {
	Advisory
	Package   string     `json:"package"`
	Version   string     `json:"version"`
	Fixed     string     `json:"fixed,omitempty"`
	By        Who        `json:"by"`
	FirstSeen time.Time  `json:"first_seen"`
	Exception *Exception `json:"exception,omitempty"` // only one that held
}

// Ranked returns each finding once, in the order in which to look at them: those that are open and that
// the site may be able to mend, the other open ones, and the excused ones. Within each, the worst lead. Among
// equals, a flaw in Kubernetes or runc itself comes before the hundreds in what programs bring along.
func (s Scan) Ranked(now time.Time) []Finding {
	rank := func(f Finding) int {
		switch {
		case f.Exception.Holds(now):
			return 2
		case f.Mend.By == Site || f.Mend.By == Perhaps:
			return 0
		}
		return 1
	}
	remote := func(f Finding) int {
		isProgram := f.Part != "" && f.Part != OS
		return slices.Index([]bool{
			f.Exploited, f.Mend.By == Successor, isProgram && f.Fixed != "", f.Mend.By == Later, isProgram, true,
		}, true)
	}
	return Distinct(slices.SortedStableFunc(slices.Values(s.Findings), func(a, b Finding) int {
		return cmp.Or(rank(a)-rank(b), a.Severity.Compare(b.Severity), remote(a)-remote(b),
			a.FirstSeen.Compare(b.FirstSeen))
	}))
}

// Summary sums up the scan as it stands at that time.
func (s Scan) Summary(now time.Time) *Summary {
	const shown = 30
	sum := &Summary{Database: s.Scanner.Database, Incomplete: s.Incomplete, Open: map[Severity]int{}}
	ranked := s.Ranked(now)
	for _, f := range ranked {
		if f.Exception.Holds(now) {
			sum.Excused++
		} else if sum.Open[f.Severity]++; f.Mend.By == Site {
			sum.Mendable++
		}
	}
	// The severity comes first here, or many small fixes could push a critical finding off the page.
	slices.SortStableFunc(ranked, func(a, b Finding) int { return a.Severity.Compare(b.Severity) })
	sum.Findings = slice.Map(ranked[:min(len(ranked), shown)], func(f Finding) Brief {
		if !f.Exception.Holds(now) {
			f.Exception = nil
		}
		return Brief{f.Advisory, f.Package.Subject(), f.Package.Version, f.Fixed, f.Mend.By, f.FirstSeen, f.Exception}
	})
	return sum
}
