// Package affected decides whether a build has an advisory's fault, or a package in some versions. It is pure.
package affected

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/arch"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// Query is what a user asks about: an advisory, or a package.
type Query struct {
	Advisory string // its ID
	Package  string // as it was typed, in lower case
	// ranges are alternatives, each of bounds that must all hold. With none, every version counts.
	ranges [][]bound
}

type bound struct{ operator, version string }

func (b bound) String() string { return b.operator + b.version }

func (q Query) String() string {
	ranges := slice.Map(q.ranges, func(all []bound) string { return strings.Join(slice.Map(all, bound.String), ",") })
	return q.Advisory + q.Package + strings.Join(ranges, " || ")
}

const (
	// wellKnown are the IDs that count in any letter case. Any other has to begin with capitals.
	wellKnown = `(?i:cve-\d{4}-\d+|ghsa(?:-\w{4}){3}|(?:go|pysec)-\d{4}-\d+|(?:dsa|dla|usn)-\d+(?:-\d+)?)`
	otherID   = `[A-Z]{2,}[A-Z0-9]*-\w[\w:-]*`
	longest   = 500
)

var (
	idForm    = regexp.MustCompile(`^(?:` + wellKnown + `|` + otherID + `|(?i:cve|ghsa)-[\w-]*)$`)
	idInText  = regexp.MustCompile(`\b(?:` + wellKnown + `|[A-Z]{2,}-[A-Z]{2,}-\w[\w-]*)\b`)
	nameForm  = regexp.MustCompile(`^\w([\w.+/~-]*[\w+])?`)
	boundForm = regexp.MustCompile(`^(<=|>=|==|!=|<<|>>|<|>|=|@) ?(?:[vV]|go)?(\d[0-9A-Za-z.+~:-]*)(?: ?, ?| |$)`)
	// unameForm is a kernel's release, which is not in the order of its packages' versions: 6.1.0-40 is 6.1.153-1.
	unameForm = regexp.MustCompile(`\.0-\d+$|\+deb\d+(\+\d+)?$|-(generic|kvm|` + arch.Node.Name + `)$`)
	// pasted undoes what a web page or a word processor makes of an advisory's text.
	pasted = strings.NewReplacer("‐", "-", "‑", "-", "–", "-", "≤", "<=", "≥", ">=", "\u200b", "", "\ufeff", "")
)

// Parse reads an advisory's ID, or a package's name with any ranges: runc<1.2.8 || >=1.3.0,<1.3.3.
func Parse(text string) (Query, error) {
	const forms = "give an advisory's ID, such as CVE-2025-31133, or a package, such as 'runc<1.3.3'"
	if len(text) > longest {
		return Query{}, fmt.Errorf("the question is longer than %d characters; %s", longest, forms)
	}
	text = strings.Join(strings.Fields(pasted.Replace(text)), " ")
	name := nameForm.FindString(text)
	switch {
	case idForm.MatchString(text):
		return Query{Advisory: text}, nil
	case name == "" || idForm.MatchString(name):
		return Query{}, fmt.Errorf("%q cannot be read; %s", text, forms)
	}
	q, rest := Query{Package: strings.ToLower(name)}, text[len(name):]
	if rest == "" {
		return q, nil
	}
	for alternative := range strings.SplitSeq(rest, "||") {
		bounds, err := parseRange(strings.TrimSpace(alternative))
		if err != nil {
			return Query{}, fmt.Errorf("%q: %w; write it as in '%s<1.2.8 || >=1.3.0,<1.3.3'", text, err, q.Package)
		}
		b, isRelease := slice.Find(bounds, func(b bound) bool { return unameForm.MatchString(b.version) })
		if isRelease && q.name() == inventory.Kernel {
			return Query{}, fmt.Errorf("%s is a kernel's release, as `uname -r` prints it; give its package's "+
				"version, such as Debian's 6.12.48-1 or Ubuntu's 6.8.0-90.91", b.version)
		}
		q.ranges = append(q.ranges, bounds)
	}
	return q, nil
}

func parseRange(text string) (bounds []bound, _ error) {
	spellings := map[string]string{"==": "=", "@": "=", "<<": "<", ">>": ">"}
	for text != "" || bounds == nil {
		parts := boundForm.FindStringSubmatch(text)
		if parts == nil {
			return nil, fmt.Errorf("%q is no comparison with a version", text)
		}
		b := bound{cmp.Or(spellings[parts[1]], parts[1]), wildcard.ReplaceAllString(parts[2], "")}
		if !isVersion(b.version) {
			return nil, fmt.Errorf("%q is no version", parts[2])
		}
		bounds, text = append(bounds, b), text[len(parts[0]):]
	}
	if excludeAll(bounds) {
		return nil, errors.New("no version lies within all of those bounds, and || goes between alternatives")
	}
	return bounds, nil
}

// wildcard says no more than its absence does: 1.3 stands for all of 1.3.x.
var wildcard = regexp.MustCompile(`(\.[xX])+$`)

// excludeAll catches a list of ranges that was pasted with commas, and would make every build look sound.
func excludeAll(bounds []bound) bool {
	for _, upper := range slice.Filter(bounds, func(b bound) bool { return !b.admits(+1) }) {
		for _, lower := range slice.Filter(bounds, func(b bound) bool { return !b.admits(-1) }) {
			order, err := compareTyped(lower.version, upper.version)
			if err == nil && (order > 0 || order == 0 && upper.operator == "<") {
				return true
			}
		}
	}
	return false
}

// In returns the questions that a revocation's reason raises: one for each advisory, or else a package's range.
func In(reason string) []Query {
	if q, err := Parse(reason); err == nil && q.ranges != nil {
		return []Query{q}
	}
	ids := slice.Distinct(idInText.FindAllString(pasted.Replace(reason), -1))
	return slice.Map(ids, func(id string) Query { return Query{Advisory: id} })
}

// name is the one under which SBOMs list what people call the package.
func (q Query) name() string { return cmp.Or(listedAs[q.Package], q.Package) }

const kubernetes, cni = "k8s.io/kubernetes", "github.com/containernetworking/plugins"

var listedAs = map[string]string{
	"kernel": inventory.Kernel, "go": inventory.Stdlib, "golang": inventory.Stdlib, "cni": cni, "cni-plugins": cni,
	"crictl": "cri-tools", "etcd": "go.etcd.io/etcd/server",
	"kubernetes": kubernetes, "k8s": kubernetes, "kubeadm": kubernetes, "kubelet": kubernetes, "kubectl": kubernetes,
	"kube-apiserver": kubernetes, "kube-controller-manager": kubernetes, "kube-scheduler": kubernetes,
	"kube-proxy": kubernetes,
}
