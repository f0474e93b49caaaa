// Package vuln says which known vulnerabilities an image has, who can mend each, and which of them keep it from
// being listed. It compares no versions: a scanner makes every match.
package vuln

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// Severity is an advisory's own rating.
type Severity string

// The severities.
const (
	Unrated    Severity = "unknown"
	Negligible Severity = "negligible"
	Low        Severity = "low"
	Medium     Severity = "medium"
	High       Severity = "high"
	Critical   Severity = "critical"
)

// Severities returns them all, the worst first.
func Severities() []Severity { return []Severity{Critical, High, Medium, Low, Negligible, Unrated} }

// ParseSeverity takes any letter case.
func ParseSeverity(text string) (Severity, bool) {
	if s := Severity(strings.ToLower(strings.TrimSpace(text))); slices.Contains(Severities(), s) {
		return s, true
	}
	return Unrated, false
}

func (s Severity) String() string { return string(s) }

// Compare puts the worse one first. A word that only a later release knows is worse than all.
func (s Severity) Compare(other Severity) int {
	return slices.Index(Severities(), s) - slices.Index(Severities(), other)
}

// AtLeast reports whether it is as bad as the other, or worse.
func (s Severity) AtLeast(other Severity) bool { return s.Compare(other) <= 0 }

// Advisory is what a database says of one vulnerability. All of its text is other people's.
type Advisory struct {
	ID       string   `json:"advisory"`
	Aliases  []string `json:"aliases,omitempty"`
	Severity Severity `json:"severity"`
	Summary  string   `json:"summary,omitempty"`
	URL      string   `json:"url,omitempty"`
	// Exploited is set if it is among CISA's known exploited vulnerabilities.
	Exploited bool `json:"exploited,omitempty"`
}

// IsCalled reports whether that is its ID or one of its aliases, in any letter case.
func (a Advisory) IsCalled(id string) bool {
	is := func(own string) bool { return strings.EqualFold(own, id) }
	return is(a.ID) || slices.ContainsFunc(a.Aliases, is)
}

// Match is a scanner's word that an advisory applies to a package.
type Match struct {
	Advisory
	Fixed string `json:"fixed,omitempty"` // the nearest version that mends it, if there is one
}

// Scanner is what made some matches.
type Scanner struct {
	Name     string    `json:"name"`
	Version  string    `json:"version"`
	Database time.Time `json:"database"` // when that was built
}

// Matches is a scanner's answer about the packages of any number of images.
type Matches struct {
	Scanner Scanner
	ByRef   map[string][]Match // by evidence.Ref
	// Unknown are the systems, such as debian-13, that the database has nothing on. Ended ones get no more advisories.
	Unknown, Ended []string
	// Uncompared are the versions, with no leading v, that could not be compared with some advisory's.
	Uncompared []string
}

// Finding is one advisory in one package, with those of the package's places that one remedy would mend.
type Finding struct {
	Match
	Package Package           `json:"package"`
	Places  []inventory.Place `json:"places"`
	// Part is what of the image it is a fault of. It is empty for what a program or a container image brings along.
	Part      Part       `json:"part,omitempty"`
	Mend      Mend       `json:"mend"`
	Exception *Exception `json:"exception,omitempty"` // which may have ended
	FirstSeen time.Time  `json:"first_seen"`
}

// Package is what a finding is in.
type Package struct {
	Kind    inventory.Kind `json:"kind"`
	Name    string         `json:"name"`
	Version string         `json:"version"`
	Source  string         `json:"source,omitempty"` // of an OS package
	URL     string         `json:"purl"`
}

// Subject is the name under which advisories know the package: its source's, if it has one.
func (p Package) Subject() string { return cmp.Or(p.Source, p.Name) }

// Same reports whether two builds have the same finding, whatever the package's version in each.
func (f Finding) Same(other Finding) bool { return f.key() == other.key() }

// key is also the same for all the packages of one source, which are mended together.
func (f Finding) key() [4]string {
	return [4]string{f.ID, string(f.Package.Kind), f.Package.Subject(), string(f.Part)}
}

// Distinct keeps the first of those that are the Same.
func Distinct(findings []Finding) []Finding {
	seen := map[[4]string]bool{}
	return slice.Filter(findings, func(f Finding) bool {
		known := seen[f.key()]
		seen[f.key()] = true
		return !known
	})
}

func (f Finding) String() string {
	return fmt.Sprintf("%s (%s) in %s %s", f.ID, f.Severity, f.Package.Subject(), f.Package.Version)
}

// Scan is scan.json: what was known against some bytes on the day of the database.
type Scan struct {
	Schema int `json:"schema"`
	artifact.Identity
	SHA256  string    `json:"sha256"`
	Scanned time.Time `json:"scanned"`
	Scanner Scanner   `json:"scanner"`
	// Incomplete says why much of the image could not be judged. Such a scan is never clean.
	Incomplete string `json:"incomplete,omitempty"`
	// Gaps are the single files and container images that could not.
	Gaps     []inventory.Gap `json:"gaps,omitempty"`
	Findings []Finding       `json:"findings"` // the worst first
}

// Read returns the scan of the bytes that img describes. With none, the error is fs.ErrNotExist.
func Read(dir artifact.Dir, img artifact.Image) (Scan, error) {
	scan, err := artifact.ReadJSON[Scan](dir.File(artifact.ScanFile))
	if err == nil && scan.SHA256 != img.SHA256 {
		return Scan{}, fmt.Errorf("%s is for other bytes; run `nodekiln scan` again", dir.File(artifact.ScanFile))
	}
	return scan, err
}

// Judge picks one image's findings from matches that cover its packages. It knows nothing of the site: see
// Scan.Consider and Scan.Excuse.
func (m Matches) Judge(id artifact.Identity, sha256 string, bill evidence.Bill, now time.Time) Scan {
	now = now.UTC().Truncate(time.Second)
	scan := Scan{Schema: artifact.Schema, Identity: id, SHA256: sha256, Scanned: now, Scanner: m.Scanner,
		Gaps: slices.Clone(bill.Gaps), Findings: []Finding{}}
	switch {
	case bill.Schema == 0:
		scan.Incomplete = "nodekiln did not write its SBOM; `nodekiln adopt` writes one that can be judged"
	case bill.Schema < evidence.SBOMSchema:
		scan.Incomplete = "an earlier nodekiln wrote its SBOM, which hides most vulnerabilities; " +
			"`nodekiln release` writes a new one"
	default:
		scan.Incomplete = unseenPart(bill)
	}
	places := map[[2]string][]inventory.Package{}
	for _, p := range bill.Packages {
		if p.PatchedBy != "" {
			continue
		}
		m.doubt(&scan, p)
		if ref := evidence.Ref(p); m.ByRef[ref] != nil {
			key := [2]string{ref, string(PartOf(p))}
			places[key] = append(places[key], p)
		}
	}
	byText := func(a, b [2]string) int { return slices.Compare(a[:], b[:]) }
	for _, key := range slices.SortedFunc(maps.Keys(places), byText) {
		p := places[key][0]
		for _, match := range m.ByRef[key[0]] {
			f := Finding{
				Match: match, Package: Package{p.Kind, p.Name, p.Version, p.Source, evidence.URL(p)}, Part: PartOf(p),
				Places:    slice.Map(places[key], func(p inventory.Package) inventory.Place { return p.Place }),
				FirstSeen: now,
			}
			f.Mend = f.presumed()
			scan.Findings = append(scan.Findings, f)
		}
	}
	slices.SortStableFunc(scan.Findings, func(a, b Finding) int {
		return cmp.Or(a.Severity.Compare(b.Severity), cmp.Compare(a.ID, b.ID))
	})
	return scan
}

// unseenPart says which gap hides the whole of the OS, the kernel, Kubernetes or a component, if one does.
// Those are what a rule is there to judge.
func unseenPart(bill evidence.Bill) string {
	for _, g := range bill.Gaps {
		part := PartOf(inventory.Package{Kind: g.Kind, Name: g.Name, Place: g.Place})
		what, shows := string(part), func(p inventory.Package) bool { return PartOf(p) == part }
		switch {
		case g.Image != "":
			continue
		case g.Path == "/var/lib/dpkg/status":
			what = "the OS's packages"
			shows = func(p inventory.Package) bool { return PartOf(p) == OS && p.HasSystem() }
		case g.Name == inventory.Kernel && g.Kind == inventory.Any:
			what, shows = "the kernel", func(p inventory.Package) bool { return PartOf(p) == OS && p.IsKernel() }
		}
		if what != "" && !slices.ContainsFunc(bill.Packages, shows) {
			return fmt.Sprintf("its SBOM cannot show %s (%s: %s)", what, g.Path, g.Reason)
		}
	}
	return ""
}

// doubt notes a package whose distribution the database is silent on, or that the scanner could not compare.
func (m Matches) doubt(scan *Scan, p inventory.Package) {
	gap := inventory.Gap{Place: inventory.Place{Image: p.Image, Path: "/"}, Kind: p.Kind}
	uncompared := func(version string) bool { return slices.Contains(m.Uncompared, strings.TrimPrefix(version, "v")) }
	switch {
	case uncompared(p.Version) || uncompared(p.SourceVersion):
		gap.Place, gap.Name = p.Place, p.Name
		gap.Reason = "the scanner could not compare " + p.Name + " " + p.Version + " with an advisory's versions"
	case slices.Contains(m.Unknown, p.OS):
		if gap.Reason = "the database has no advisories for " + p.OS; p.Image == "" {
			scan.Incomplete = cmp.Or(scan.Incomplete, gap.Reason+"; is it the whole of grype's database?")
		}
	case slices.Contains(m.Ended, p.OS):
		gap.Reason = p.OS + " is past its end of life, so its advisories may have stopped"
	default:
		return
	}
	scan.Gaps = slice.AppendNew(scan.Gaps, gap)
}

// Sightings has, by ID, when each advisory was first found.
type Sightings map[string]time.Time

// Add takes in a scan's, where they are new or earlier.
func (seen Sightings) Add(scan Scan) {
	for _, f := range scan.Findings {
		if first, known := seen[f.ID]; !known || f.FirstSeen.Before(first) {
			seen[f.ID] = f.FirstSeen
		}
	}
}

// Backdate gives the findings that were seen before their age.
func (s *Scan) Backdate(seen Sightings) {
	for i, f := range s.Findings {
		if first, known := seen[f.ID]; known && first.Before(f.FirstSeen) {
			s.Findings[i].FirstSeen = first
		}
	}
}
