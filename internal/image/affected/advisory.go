package affected

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
)

// ToScan returns each of the bills' packages once. A kernel has thousands
// of advisories, and so is left out where the entry is known to be about something else.
func ToScan(entry vuln.Entry, bills []evidence.Bill) (packages []inventory.Package) {
	isKernel := func(name string) bool { return strings.HasPrefix(name, inventory.Kernel) }
	withKernels := len(entry.Subjects) == 0 ||
		slices.ContainsFunc(entry.Subjects, func(s vuln.Subject) bool { return isKernel(s.Name) })
	seen := map[inventory.Package]bool{}
	for _, bill := range bills {
		for _, p := range bill.Packages {
			if p.Path = ""; !seen[p] && (withKernels || !isKernel(p.Source)) {
				seen[p], packages = true, append(packages, p)
			}
		}
	}
	return packages
}

// ByAdvisory judges by a scanner's matches for ToScan. That it has none for an ID that it does not know means nothing.
func (q Query) ByAdvisory(entry vuln.Entry, all vuln.Matches) (Judge, error) {
	ids, own := append([]string{q.Advisory}, entry.IDs...), all
	own.ByRef = map[string][]vuln.Match{}
	for ref, matches := range all.ByRef {
		for _, m := range matches {
			if slices.ContainsFunc(ids, m.IsCalled) {
				own.ByRef[ref] = append(own.ByRef[ref], m)
			}
		}
	}
	subjects := slice.Filter(entry.Subjects, func(s vuln.Subject) bool { return s.Kind != inventory.Any })
	switch {
	case subjects != nil:
	case len(entry.Subjects) > 0:
		subjects = entry.Subjects
	case len(own.ByRef) > 0:
		subjects = []vuln.Subject{{}} // it is only an alias, and any gap may hide its package
	default:
		return nil, fmt.Errorf("grype's database of %s names no package for %s, so there is no telling what it "+
			"affects; check the ID, try another that the advisory has, or ask by package, as in 'runc<1.3.3'",
			all.Scanner.Database.Format(time.DateOnly), q.Advisory)
	}
	names := looseNames(entry)
	return func(bill evidence.Bill) Answer {
		var g grounds
		scan := own.Judge(artifact.Identity{}, bill.SHA256, bill, time.Time{})
		for _, f := range scan.Findings {
			g.hit(Hit{f.Package.Kind, f.Package.Name, f.Package.Version, f.Fixed, f.Places})
		}
		if scan.Incomplete != "" && bill.Schema == evidence.SBOMSchema { // any other has a gap that says so
			g.doubts = append(g.doubts, inventory.Gap{Place: inventory.Place{Path: "/"}, Reason: scan.Incomplete})
		}
		for _, s := range subjects {
			gaps := bill.Gaps
			if s.Name == "" { // with a name, a system that is not covered matters only if it has that package
				gaps = scan.Gaps
			}
			g.weigh(inventory.Inventory{Packages: bill.Packages, Gaps: gaps}, s.Kind, s.Name)
		}
		g.unjudgedUpstream(bill, subjects, entry)
		g.unfiled(bill, entry, names)
		g.unjudgedInOS(bill, entry, names, all)
		return g.answer()
	}, nil
}

// unjudgedUpstream doubts the programs and libraries that the advisory is about, and the scanner could not compare.
func (g *grounds) unjudgedUpstream(bill evidence.Bill, subjects []vuln.Subject, entry vuln.Entry) {
	for _, s := range slice.Filter(subjects, func(s vuln.Subject) bool { return s.Name != "" && !s.Kind.OfOS() }) {
		for _, p := range bill.Lookup(s.Kind, s.Name).Found {
			patches := func(o inventory.Package) bool { return o.Name == p.PatchedBy && o.Image == p.Image }
			if s.Kind == inventory.Any {
				g.doubt(p, noRecord(s.Name))
			} else if untagged(p.Version) && vuln.PartOf(p) != "" {
				g.doubt(p, "its version, "+p.Version+", names no release")
			} else if owner, patched := slice.Find(bill.Packages, patches); patched && !hasSpoken(entry, owner.OS) {
				g.doubt(p, "it is from the package "+p.PatchedBy+", on which its distribution has said nothing yet")
			}
		}
	}
}

func noRecord(name string) string {
	return "the database has no record for upstream's own " + name + " so far; ask by package and version"
}

// line is what a distribution adds to a project's name for one line of it, as in golang-1.24 or runc-app.
var line = regexp.MustCompile(`-(v?\d[\d.]*|app|stable)$`)

// looseNames are what distributions and CPEs call the advisory's subjects. A record of that
// sort is matched with one distribution's package at most, and so clears nobody else's build.
func looseNames(entry vuln.Entry) map[string]bool {
	names := map[string]bool{}
	for _, s := range entry.Subjects {
		if s.Name != "" && (s.Kind == inventory.Any || s.Kind.OfOS()) {
			names[s.Name], names[Query{Package: line.ReplaceAllString(s.Name, "")}.name()] = true, true
		}
	}
	return names
}

// unfiled doubts upstream's own programs and libraries for as long as only distributions have filed the advisory.
func (g *grounds) unfiled(bill evidence.Bill, entry vuln.Entry, names map[string]bool) {
	filed := map[inventory.Kind]bool{}
	for _, s := range entry.Subjects {
		filed[s.Kind] = true
	}
	named := func(name string) bool { return names[Query{Package: name}.name()] }
	for _, p := range bill.Packages {
		if p.Kind.OfOS() || filed[p.Kind] || p.PatchedBy != "" {
			continue
		}
		if name, found := slice.Find(packagedAs(p), named); found {
			p.Name = name // one doubt for a program, and not one for each of its project's modules
			g.doubt(p, noRecord(name))
		}
	}
}

// packagedAs returns the names that a distribution would give a Go module or a Python package.
// A module's last word is not among them: Go's dbus and zstd have no code in common with those packages.
func packagedAs(p inventory.Package) []string {
	name := strings.ToLower(p.Name)
	if p.Kind == inventory.Python {
		return []string{name, "python-" + name}
	}
	host, rest, _ := strings.Cut(name, "/")
	site, _, _ := strings.Cut(host, ".")
	debians := line.ReplaceAllString("golang-"+site+"-"+strings.ReplaceAll(rest, "/", "-"), "")
	names := []string{name, debians, string(vuln.PartOf(p))}
	if program := path.Base(p.Path); strings.Contains(name+"/", "/"+program+"/") {
		names = append(names, program)
	}
	return names
}

// unjudgedInOS doubts the OS packages that anyone names for the advisory, where their own distribution is silent.
func (g *grounds) unjudgedInOS(bill evidence.Bill, entry vuln.Entry, names map[string]bool, m vuln.Matches) {
	named := func(p inventory.Package) bool {
		for name := range names {
			if p.Name == name || p.Source == name || akin(name, p) {
				return true
			}
		}
		return false
	}
	for _, p := range bill.Packages {
		switch silent := !hasSpoken(entry, p.OS) || slices.Contains(m.Unknown, p.OS); {
		case !p.Kind.OfOS() || !silent && !slices.Contains(m.Ended, p.OS) || !named(p):
		case p.Source == inventory.Kernel && p.Image != "": // only its headers
		case silent:
			g.doubt(p, "the database has no word from "+p.OS+" on "+p.Name+"; ask by package and version")
		default:
			g.doubt(p, p.OS+" is past its end of life, so its advisories on "+p.Name+" may have stopped")
		}
	}
}

// hasSpoken reports whether the distribution of a system, such as debian-13, has a record of the advisory.
func hasSpoken(entry vuln.Entry, system string) bool {
	distro, _, _ := strings.Cut(system, "-")
	return distro != "" && slices.Contains(entry.Distros, distro)
}
