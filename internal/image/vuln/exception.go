package vuln

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/package-url/packageurl-go"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Exception is a site's word that a finding may stay for a time. Its text is the site's.
type Exception struct {
	Status        string    `json:"status"` // OpenVEX's
	Justification string    `json:"justification,omitempty"`
	Reason        string    `json:"reason"`
	Until         string    `json:"until"` // its last day, in UTC: 2027-03-31
	Author        string    `json:"author"`
	Issued        time.Time `json:"issued"`
}

// Holds reports whether there is one, and it has not ended.
func (e *Exception) Holds(now time.Time) bool {
	if e == nil {
		return false
	}
	last, err := time.Parse(time.DateOnly, e.Until)
	return err == nil && now.Before(last.Add(day))
}

// Exceptions are the statements of an OpenVEX document, the oldest first.
type Exceptions []claim

// claim is a statement that has been checked. One with no end date excuses nothing, and only overrules earlier ones.
type claim struct {
	Exception
	advisories []string
	products   []product
}

// product is an image, or a package in any image. Within narrows an image to some packages.
type product struct {
	packageurl.PackageURL
	within []packageurl.PackageURL
}

// Excuse gives each finding the last word on it, in place of any that it had.
func (s *Scan) Excuse(by Exceptions) {
	for i, f := range s.Findings {
		s.Findings[i].Exception = by.Of(s.Identity, f)
	}
}

// Of returns the exception for a finding in an image, or nil. It may have ended.
func (all Exceptions) Of(id artifact.Identity, f Finding) *Exception {
	for _, c := range slices.Backward(all) {
		if !c.covers(id, f) {
			continue
		} else if c.Until == "" {
			return nil
		}
		return &c.Exception
	}
	return nil
}

// Miss reports whether an exception that holds names the finding's advisory, but no statement its package.
func (all Exceptions) Miss(id artifact.Identity, f Finding, now time.Time) bool {
	return slices.ContainsFunc(all, func(c claim) bool { return c.names(f) && c.Holds(now) }) &&
		!slices.ContainsFunc(all, func(c claim) bool { return c.covers(id, f) })
}

func (c claim) names(f Finding) bool { return slices.ContainsFunc(c.advisories, f.IsCalled) }

func (c claim) covers(id artifact.Identity, f Finding) bool {
	return c.names(f) && slices.ContainsFunc(c.products, func(p product) bool { return p.covers(id, f.Package) })
}

func (p product) covers(id artifact.Identity, pkg Package) bool {
	if p.Type != packageurl.TypeGeneric {
		return pkg.is(p.PackageURL)
	}
	return strings.EqualFold(p.Name, id.Name) && cmp.Or(p.Version, id.Kubernetes) == id.Kubernetes &&
		(len(p.within) == 0 || slices.ContainsFunc(p.within, pkg.is))
}

// is reports whether a URL names the package or its source. What the URL leaves out does not count.
func (p Package) is(url packageurl.PackageURL) bool {
	own, err := packageurl.FromString(p.URL)
	differs := func(q packageurl.Qualifier) bool { return own.Qualifiers.Map()[q.Key] != q.Value }
	return err == nil && url.Type == own.Type && strings.EqualFold(url.Namespace, own.Namespace) &&
		(strings.EqualFold(url.Name, own.Name) || url.Name == p.Source) &&
		cmp.Or(url.Version, own.Version) == own.Version && !slices.ContainsFunc(url.Qualifiers, differs)
}
