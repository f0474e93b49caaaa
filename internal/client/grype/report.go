package grype

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
)

// report is what counts of grype's JSON.
type report struct {
	Matches, IgnoredMatches []match
	AlertsByPackage         []struct {
		Package struct{ ID string }
		Alerts  []alert
	}
	Descriptor struct {
		Name, Version string
		Configuration struct{ Exclude []string }
		DB            struct{ Status struct{ Built time.Time } }
	}
}

type alert struct{ Type string }

type match struct {
	Vulnerability struct {
		about
		Fix struct{ Versions []string }
	}
	RelatedVulnerabilities []about
	MatchDetails           []struct {
		Fix struct{ SuggestedVersion string }
	}
	Artifact struct{ ID, Name string }
}

type about struct {
	ID, Severity, Description, DataSource string
	KnownExploited                        []struct{}
}

func (r report) scanner() (vuln.Scanner, error) {
	d := r.Descriptor
	switch {
	case d.DB.Status.Built.IsZero():
		return vuln.Scanner{}, errors.New("grype does not say when its database was built; it is tested with 0.110")
	case len(d.Configuration.Exclude) > 0:
		return vuln.Scanner{}, errors.New("grype's setting exclude could hide packages; take it out for nodekiln")
	}
	return vuln.Scanner{Name: program, Version: d.Version, Database: d.DB.Status.Built.UTC()}, nil
}

// matches takes in what grype's settings ignore as well: only an exception has a reason and an end, and is published.
// Kernel headers stay out, which grype ignores by itself, since they hold none of the kernel's code.
func (r report) matches(packages []inventory.Package, log log) (m vuln.Matches, err error) {
	if m.Scanner, err = r.scanner(); err != nil {
		return m, err
	}
	byRef, systems := map[string]inventory.Package{}, []string{}
	for _, p := range packages {
		if byRef[evidence.Ref(p)] = p; p.OS != "" {
			systems = slice.AppendNew(systems, p.OS)
		}
	}
	m.ByRef, m.Unknown, m.Uncompared = map[string][]vuln.Match{}, log.lacks(systems), log.uncompared()
	ignored := slice.Filter(r.IgnoredMatches, func(found match) bool {
		name := found.Artifact.Name
		return name != "linux-libc-dev" && (!strings.HasPrefix(name, "linux-") || !strings.Contains(name, "-headers-"))
	})
	for _, found := range slices.Concat(r.Matches, ignored) {
		ref, one := found.Artifact.ID, found.match()
		if _, asked := byRef[ref]; !asked {
			return m, fmt.Errorf("grype reports %.100q in %.200q, which it was not asked about", one.ID, ref)
		}
		if !slices.ContainsFunc(m.ByRef[ref], func(other vuln.Match) bool { return other.ID == one.ID }) {
			m.ByRef[ref] = append(m.ByRef[ref], one)
		}
	}
	for _, on := range r.AlertsByPackage {
		if system := byRef[on.Package.ID].OS; system != "" && slices.Contains(on.Alerts, alert{"distro-eol"}) {
			m.Ended = slice.AppendNew(m.Ended, system)
		}
	}
	return m, nil
}

// match fills in from the related records what a distribution's own leaves open.
func (m match) match() vuln.Match {
	const word, sentence = 100, 200
	own := m.Vulnerability
	a := vuln.Advisory{ID: vuln.OneLine(own.ID, word), Severity: vuln.Unrated}
	for _, record := range append([]about{own.about}, m.RelatedVulnerabilities...) {
		if record.ID != own.ID {
			a.Aliases = slice.SortedSet(a.Aliases, []string{vuln.OneLine(record.ID, word)})
		}
		if a.Severity == vuln.Unrated {
			a.Severity, _ = vuln.ParseSeverity(record.Severity)
		}
		if a.URL == "" && strings.HasPrefix(record.DataSource, "https://") {
			a.URL = vuln.OneLine(record.DataSource, sentence)
		}
		a.Summary = cmp.Or(a.Summary, vuln.OneLine(record.Description, sentence))
		a.Exploited = a.Exploited || len(record.KnownExploited) > 0
	}
	var nearest []string
	for _, detail := range m.MatchDetails {
		nearest = append(nearest, detail.Fix.SuggestedVersion)
	}
	return vuln.Match{Advisory: a, Fixed: vuln.OneLine(cmp.Or(append(nearest, own.Fix.Versions...)...), word)}
}
