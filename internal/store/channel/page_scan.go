package channel

import (
	"cmp"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/image/vuln"
)

// pageScan is a build's latest scan, in the page's words.
type pageScan struct {
	*vuln.Summary
	Headline, Tone, Tally string
	Rows                  []pageFinding
	More                  int // findings that the index has no room for
}

// pageFinding is one row. Equal ones look the same.
type pageFinding struct {
	ID, Aliases, Summary, URL string
	Severity                  vuln.Severity
	Exploited                 bool
	Package, Version, Fixed   string
	Tone, Age, Outlook        string
	Reason                    string // the exception's
}

// newPageScan shows as clean only a scan that is whole and recent.
func newPageScan(sum *vuln.Summary, now time.Time) *pageScan {
	if sum == nil {
		return nil
	}
	sum = reopened(*sum, now)
	s := &pageScan{Summary: sum, More: sum.Excused - len(sum.Findings)}
	var counts, grave []string
	open := 0
	for _, severity := range vuln.Severities() {
		if n := sum.Open[severity]; n > 0 {
			open, counts = open+n, append(counts, fmt.Sprintf("%d %s", n, severity))
			if severity.AtLeast(vuln.High) {
				grave = counts
			}
		}
	}
	s.More += open
	if s.Tally = "None open"; open > 0 {
		s.Tally = fmt.Sprintf("%d open (%s)", open, strings.Join(counts, ", "))
	}
	if sum.Excused > 0 {
		s.Tally += fmt.Sprintf(" and %d excused", sum.Excused)
	}
	switch day := sum.Database.UTC().Format(time.DateOnly); {
	case grave != nil:
		s.Headline, s.Tone = "Open findings: "+strings.Join(grave, ", "), "bad"
	case sum.Incomplete != "":
		s.Headline, s.Tone = "Scan incomplete", "warn"
	case now.Sub(sum.Database) > vuln.Default().MaxAge:
		s.Headline, s.Tone = "Not scanned since "+day, "warn"
	case open > 0:
		s.Headline = "Open findings: " + strings.Join(counts, ", ")
	default:
		s.Headline, s.Tone = "No open findings on "+day, "good" // the page may be read much later
	}
	var excused []pageFinding
	for _, f := range sum.Findings {
		if f.Exception.Holds(now) {
			excused = append(excused, newPageFinding(f, now))
		} else {
			s.Rows = append(s.Rows, newPageFinding(f, now))
		}
	}
	s.Rows = append(s.Rows, excused...)
	return s
}

// reopened counts as open the findings whose exceptions have ended since the scan.
func reopened(sum vuln.Summary, now time.Time) *vuln.Summary {
	open := map[vuln.Severity]int{}
	maps.Copy(open, sum.Open)
	for _, f := range sum.Findings {
		if f.Exception != nil && !f.Exception.Holds(now) {
			open[f.Severity]++
			sum.Excused--
		}
	}
	sum.Open = open
	return &sum
}

var outlooks = map[vuln.Who]string{
	vuln.Site:      "A rebuild can mend it.",
	vuln.Perhaps:   "A rebuild may mend it.",
	vuln.Successor: "A later Kubernetes mends it.",
	vuln.Later:     "No rebuild takes the fix yet.",
}

func newPageFinding(f vuln.Brief, now time.Time) pageFinding {
	row := pageFinding{
		ID: f.ID, Aliases: strings.Join(f.Aliases, ", "), Summary: f.Summary, URL: f.URL, Severity: f.Severity,
		Exploited: f.Exploited, Package: f.Package, Version: f.Version, Fixed: f.Fixed,
		Outlook: cmp.Or(outlooks[f.By], "It waits for upstream."),
	}
	age := "under a day"
	if days := int(now.Sub(f.FirstSeen).Hours() / 24); days == 1 {
		age = "1 day"
	} else if days > 1 {
		age = fmt.Sprintf("%d days", days)
	}
	row.Age = fmt.Sprintf("%s, since %s", age, f.FirstSeen.UTC().Format(time.DateOnly))
	switch {
	case f.Exception.Holds(now):
		row.Outlook, row.Reason = "Excused until "+f.Exception.Until+":", f.Exception.Reason
		return row
	case f.Exception != nil:
		row.Outlook += " Its exception ended on " + f.Exception.Until + "."
	}
	if f.Severity.AtLeast(vuln.High) {
		row.Tone = "bad"
	} else if f.Severity == vuln.Medium {
		row.Tone = "warn"
	}
	return row
}
