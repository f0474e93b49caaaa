package affected

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// ByPackage judges by versions alone. The bills show what kind of package the name means.
// A name that none of them has may be mistyped, and so is an error where a whole SBOM would otherwise pass.
func (q Query) ByPackage(bills []evidence.Bill) (Judge, error) {
	var kinds []inventory.Kind
	for _, bill := range bills {
		for _, p := range q.find(bill) {
			kinds = slice.AppendNew(kinds, p.Kind)
		}
	}
	whole := slices.ContainsFunc(bills, func(b evidence.Bill) bool { return b.Schema == evidence.SBOMSchema })
	switch {
	case kinds == nil && whole:
		return nil, fmt.Errorf("no image's SBOM lists a package called %s; %s", q.Package, q.advice(bills))
	case kinds == nil:
		kinds = []inventory.Kind{inventory.Any}
	case slices.ContainsFunc(kinds, inventory.Kind.OfOS):
		kinds = slice.AppendNew(kinds, inventory.Deb, inventory.APK, inventory.RPM)
	}
	return func(bill evidence.Bill) Answer {
		var g grounds
		for _, p := range q.find(bill) {
			if covered, err := q.covers(p); err != nil {
				g.doubt(p, err.Error())
			} else if covered {
				g.hit(Hit{Kind: p.Kind, Name: p.Name, Version: p.Version, Places: []inventory.Place{p.Place}})
			}
		}
		for _, p := range bill.Packages {
			if !akin(q.name(), p) {
				continue
			}
			if covered, err := q.covers(p); covered || err != nil {
				g.doubt(p, fmt.Sprintf("%s may also mean %s %s; ask by that name", q.Package, p.Name, p.Version))
			}
		}
		for _, kind := range kinds {
			g.weigh(bill.Inventory, kind, q.name())
		}
		return g.answer()
	}, nil
}

var packagersSuffix = regexp.MustCompile(`^([\d.]*(t64)?|-utils)$`)

// akin reports whether an OS package has another name, and yet may be what is meant:
// xz-utils for xz, gnutls28 for gnutls, libzstd for zstd, or libssl3t64 for libssl3.
func akin(name string, p inventory.Package) bool {
	return p.Kind.OfOS() && p.Name != name && p.Source != name &&
		slices.ContainsFunc([]string{p.Name, p.Source, strings.TrimPrefix(p.Source, "lib")}, func(own string) bool {
			rest, ok := strings.CutPrefix(own, name)
			return ok && packagersSuffix.MatchString(rest)
		})
}

var major = regexp.MustCompile(`^/v\d+$`)

// find takes a module in any major version. Where it finds a distribution's package, that speaks for its upstream.
func (q Query) find(bill evidence.Bill) []inventory.Package {
	name := q.name()
	found := bill.Lookup(inventory.Any, name).Found
	for _, p := range bill.Packages {
		if rest, ok := strings.CutPrefix(strings.ToLower(p.Name), name); ok && major.MatchString(rest) {
			found = append(found, p)
		}
	}
	return slice.Filter(found, func(p inventory.Package) bool {
		patches := func(other inventory.Package) bool { return other.Kind.OfOS() && other.Name == p.PatchedBy }
		// These have the kernel's source or its name, and none of its code.
		besideKernel := name == inventory.Kernel &&
			(p.Image != "" || strings.HasPrefix(p.Source, "linux-meta") || !strings.HasPrefix(p.Name, "linux-image-"))
		return !besideKernel && !slices.ContainsFunc(found, patches)
	})
}

// advice names what the user may have meant.
func (q Query) advice(bills []evidence.Bill) string {
	const most = 5
	seen, near := map[string]bool{"": true}, []string{}
	for _, bill := range bills {
		for _, p := range bill.Packages {
			for _, name := range []string{p.Source, p.Name} {
				if !seen[name] && q.resembles(strings.ToLower(name)) {
					near = append(near, fmt.Sprintf("%.100q", name))
				}
				seen[name] = true
			}
		}
	}
	if len(near) == 0 {
		return "check the name, or ask by an advisory's ID"
	}
	slices.SortStableFunc(near, func(a, b string) int { return len(a) - len(b) })
	return "did you mean " + strings.Join(near[:min(len(near), most)], " or ") + "?"
}

func (q Query) resembles(name string) bool {
	slips := 1 + len(q.Package)/4
	return strings.Contains(name, q.Package) || levenshtein.ComputeDistance(path.Base(name), q.Package) <= min(slips, 2)
}
