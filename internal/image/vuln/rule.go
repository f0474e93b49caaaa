package vuln

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
)

// Reach is which findings of a severity a rule refuses.
type Reach string

// The reaches, from the narrowest.
const (
	Mendable Reach = "mendable" // the site could mend it today, or it cannot be told whether it could
	WithFix  Reach = "fixed"    // some version mends it, whoever must take that
	All      Reach = "all"
)

// Reaches returns them all.
func Reaches() []string { return []string{string(Mendable), string(WithFix), string(All)} }

// Rule says which scans keep an image from being listed.
type Rule struct {
	Severity Severity // and worse
	Refuse   Reach
	// MaxAge is how old the scan's database may be when the image is promoted. Zero leaves that to the scanner.
	MaxAge time.Duration
}

const day = 24 * time.Hour

// Default leaves two days between scan and promotion with the oldest database that grype takes.
func Default() Rule { return Rule{Severity: High, Refuse: Mendable, MaxAge: 7 * day} }

// Refuses reports whether the finding breaks the rule at that time.
func (r Rule) Refuses(f Finding, now time.Time) bool {
	mendable := f.Mend.By == Site || f.Mend.By == Perhaps
	reached := r.Refuse == All || r.Refuse == WithFix && f.Fixed != "" || mendable
	return reached && f.Severity.AtLeast(r.Severity) && !f.Exception.Holds(now)
}

// Refused returns the findings that break the rule, each once.
func (r Rule) Refused(s Scan, now time.Time) []Finding {
	return Distinct(slice.Filter(s.Findings, func(f Finding) bool { return r.Refuses(f, now) }))
}

// Check says why a scan does not pass. Where findings are the reason, the error is a *Refusal.
func (r Rule) Check(s Scan, now time.Time) (err error) {
	built := s.Scanner.Database.UTC().Format(time.DateOnly)
	switch age := now.Sub(s.Scanner.Database); {
	case r.MaxAge > 0 && age > r.MaxAge:
		err = fmt.Errorf("its scan is too old: the database was of %s, and max_age is %s; "+
			"run `nodekiln scan` with a newer one, then `nodekiln sign`", built, span(r.MaxAge))
	case age < -day:
		err = fmt.Errorf("its scan's database is dated %s; check this machine's clock", built)
	case s.Incomplete != "":
		err = errors.New("it cannot be found clean: " + s.Incomplete)
	}
	return errors.Join(err, r.CheckFindings(s, now))
}

// CheckFindings is Check for a scan of any age and wholeness.
func (r Rule) CheckFindings(s Scan, now time.Time) error {
	if refused := r.Refused(s, now); len(refused) > 0 {
		return &Refusal{refused, s.Findings, r.Severity}
	}
	return nil
}

func span(d time.Duration) string {
	if d%day == 0 {
		return fmt.Sprintf("%dd", d/day)
	}
	return d.String()
}

// Refusal is the findings that break a rule.
type Refusal struct {
	Findings []Finding
	among    []Finding // all of the build's
	severity Severity  // the rule's
}

// Error has a line for each remedy.
func (r *Refusal) Error() string {
	text := "it has known vulnerabilities that the scan's rule refuses:"
	for _, m := range slice.Distinct(slice.Map(r.Findings, func(f Finding) Mend { return f.Mend })) {
		text += "\n  " + name(slice.Filter(r.Findings, func(f Finding) bool { return f.Mend == m })) + ": " + m.String()
	}
	return text
}

// Shared says, to end a sentence about another build, whether that has the
// findings too, and which grave ones only it has. err is why it has no scan.
func (r *Refusal) Shared(other Scan, err error) (text string) {
	same := slice.Filter(r.Findings, in(other.Findings))
	switch {
	case len(same) > 0:
		ids := slice.SortedSet(slice.Map(same, func(f Finding) string { return f.ID }))
		text = "has the same: " + OneLine(strings.Join(ids, ", "), 300)
	case err != nil:
		text = "may have the same: " + err.Error()
	case other.Incomplete != "":
		text = "may have the same: " + other.Incomplete
	default:
		text = "has none of these"
	}
	grave := slice.Filter(other.Findings, func(f Finding) bool { return f.Severity.AtLeast(r.severity) })
	if worse := Distinct(slices.DeleteFunc(grave, in(r.among))); len(worse) > 0 {
		text += "; it may be the worse one, since only its scan has " + name(worse)
	}
	return text
}

// in returns a test for being the Same as one of the findings, of which a kernel has thousands.
func in(findings []Finding) func(Finding) bool {
	keys := map[[4]string]bool{}
	for _, f := range findings {
		keys[f.key()] = true
	}
	return func(f Finding) bool { return keys[f.key()] }
}

// name lists the first few findings for a message.
func name(findings []Finding) string {
	const most = 5
	names := slice.Map(findings[:min(len(findings), most)], func(f Finding) string {
		if f.Exception != nil && !f.Exception.Holds(time.Now()) {
			return fmt.Sprintf("%s, whose exception ended on %s", f, f.Exception.Until)
		}
		return f.String()
	})
	if more := len(findings) - most; more > 0 {
		names = append(names, fmt.Sprintf("and %d more", more))
	}
	return OneLine(strings.Join(names, "; "), 1000)
}

func (m Mend) String() string {
	if m.Command == "" {
		return m.Note
	}
	return strings.TrimSuffix("run `"+m.Command+"`, and release again; "+m.Note, "; ")
}
