package affected

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/Masterminds/semver/v3"
	debian "pault.ag/go/debian/version"

	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// covers reports whether a package's version is within one of the ranges.
func (q Query) covers(p inventory.Package) (bool, error) {
	compare, version := compareSemantic, p.Version
	if p.Kind.OfOS() {
		// A binary package may have an epoch or a version that its source lacks.
		if compare = compareDebian; p.SourceVersion != "" && strings.EqualFold(p.Source, q.name()) {
			version = p.SourceVersion
		}
	}
	var doubt error
	for _, bounds := range q.ranges {
		within := true
		for _, b := range bounds {
			order, err := compare(version, b.version)
			// A series takes in its release candidates, which come before its first release.
			inSeries := strings.Count(b.version, ".") < 2 && begins(strings.TrimPrefix(version, "v"), b.version)
			admitted := err == nil && (b.admits(order) || inSeries && b.admits(0))
			if err != nil || !admitted && untagged(version) && !untagged("v"+b.version) {
				doubt = fmt.Errorf("%s %s cannot be compared with %s", p.Name, version, b.version)
			}
			within = within && admitted
		}
		if within {
			return true, nil
		}
	}
	return q.ranges == nil, doubt
}

// untagged reports whether a module's version names only a commit. Go gives one to any build of a shallow clone.
func untagged(version string) bool { return strings.HasPrefix(version, "v0.0.0-") }

func (b bound) admits(order int) bool {
	switch {
	case b.operator == "!=":
		return order != 0
	case order < 0:
		return b.operator[0] == '<'
	case order > 0:
		return b.operator[0] == '>'
	}
	return strings.HasSuffix(b.operator, "=")
}

func isVersion(typed string) bool {
	_, err := debian.Parse(typed) // which every semantic version passes too
	return err == nil && !strings.HasSuffix(typed, ".") && !strings.HasSuffix(typed, "-")
}

// compareTyped orders two bounds.
func compareTyped(a, b string) (int, error) {
	if order, err := compareSemantic(a, b); err == nil {
		return order, nil
	}
	return compareDebian(a, b)
}

// begins reports whether a version is one of those that a shorter one stands for, as 1.3.2 is one of 1.3.
func begins(version, typed string) bool {
	rest, ok := strings.CutPrefix(version, typed)
	return ok && strings.IndexAny(rest, "0123456789") != 0
}

func compareSemantic(version, typed string) (int, error) {
	has, err := semver.NewVersion(version)
	if err != nil {
		return 0, err
	}
	asked, err := semver.NewVersion(typed)
	if err != nil {
		return 0, err
	}
	if order := has.Compare(asked); order < 0 || !begins(has.String(), typed) {
		return order, nil
	}
	return 0, nil
}

var (
	// packaging is what a distribution adds to upstream's version, before the revision.
	packaging = regexp.MustCompile(`^.*really|[+~.](ds|dfsg|repack).*$`)
	// rebuild marks a package that was compiled again from the same source.
	rebuild   = regexp.MustCompile(`\+b\d+$`)
	candidate = regexp.MustCompile(`-(alpha|beta|rc)\.?`)
)

// compareDebian is dpkg's order, on those parts of a version that were typed. Upstream's advisories give
// neither epoch nor revision, and in dpkg's own order 1:9.2p1-2 would come after every one of their versions.
func compareDebian(version, typed string) (int, error) {
	has, err := debian.Parse(version)
	if err != nil {
		return 0, err
	}
	asked, err := debian.Parse(candidate.ReplaceAllString(typed, "~$1"))
	if err != nil {
		return 0, err
	}
	if !strings.Contains(typed, ":") {
		has.Epoch = 0
	}
	if !packaging.MatchString(asked.Version) {
		has.Version = packaging.ReplaceAllString(has.Version, "")
	}
	if !rebuild.MatchString(typed) {
		has.Revision = rebuild.ReplaceAllString(has.Revision, "")
	}
	if asked.Revision != "" {
		return debian.Compare(has, asked), nil
	}
	has.Revision = ""
	order := debian.Compare(has, asked)
	if order < 0 || has.Epoch != asked.Epoch || !begins(has.Version, asked.Version) {
		return order, nil
	}
	return 0, nil
}
