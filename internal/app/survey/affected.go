package survey

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/grype"
	"github.com/nodekiln/nodekiln/internal/image/affected"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/store/glance"
)

// Exposure is the answer to a question about an advisory or a package.
type Exposure struct {
	Query string `json:"query"`
	// These three are set for an advisory. Subjects are the packages that the database names for it.
	Aliases  []string      `json:"aliases,omitempty"`
	Subjects []string      `json:"subjects,omitempty"`
	Scanner  *vuln.Scanner `json:"scanner,omitempty"`

	Looked []string `json:"looked_in"`
	Builds []Judged `json:"builds"`
	// These three are as in Survey.
	Untraced []glance.Server `json:"untraced_servers"`
	Others   int             `json:"other_servers"`
	Limits   []string        `json:"limits"`
}

// Judged is a build with the word on it.
type Judged struct {
	*Build
	affected.Answer
	Remedy
}

// Judge answers a question about builds whose bills have been read. Only one about an advisory opens the scanner.
func (s Survey) Judge(ctx context.Context, q affected.Query, open func() (*grype.Scanner, error)) (Exposure, error) {
	e := Exposure{Query: q.String(), Looked: append([]string{}, s.Looked...), Others: s.Others,
		Untraced: append([]glance.Server{}, s.Untraced...), Limits: append([]string{}, s.Limits...)}
	bills := slice.Map(s.Builds, (*Build).known)
	judge, err := e.judge(ctx, q, bills, open)
	if err != nil {
		return e, err
	}
	e.Builds = make([]Judged, len(bills))
	for i, b := range s.Builds {
		e.Builds[i] = Judged{Build: b, Answer: judge(bills[i])}
	}
	for i, b := range e.Builds {
		if !b.Verdict.Passes() {
			e.Builds[i].Remedy = b.remedy(e.Builds)
		}
	}
	return e, nil
}

func (e *Exposure) judge(
	ctx context.Context, q affected.Query, bills []evidence.Bill, open func() (*grype.Scanner, error),
) (affected.Judge, error) {
	if q.Advisory == "" {
		return q.ByPackage(bills)
	}
	scanner, err := open()
	if err != nil {
		return nil, fmt.Errorf("%w\na question by package, as in 'runc<1.3.3', needs no scanner", err)
	}
	libraries := map[string]bool{}
	for _, bill := range bills {
		for _, p := range bill.Packages {
			if !p.Kind.OfOS() {
				libraries[p.Name] = true
			}
		}
	}
	entry, err := scanner.Search(ctx, q.Advisory, slices.Sorted(maps.Keys(libraries)))
	if err != nil {
		return nil, err
	}
	matches, err := scanner.Match(ctx, affected.ToScan(entry, bills))
	if err != nil {
		return nil, err
	}
	e.Scanner, e.Aliases = &matches.Scanner, slice.SortedSet(entry.IDs)
	e.Subjects = slice.SortedSet(slice.Map(entry.Subjects, func(s vuln.Subject) string { return s.Name }))
	return q.ByAdvisory(entry, matches)
}

var upstreamForm = regexp.MustCompile(`^\d+\.\d+\.\d+(-[a-z][\w.]*)?$`)

// known is the build's SBOM or else, with a gap for all the rest, the few versions that its record states.
func (b *Build) known() evidence.Bill {
	if b.Bill != nil {
		return *b.Bill
	}
	var bill evidence.Bill
	bill.Gaps = []inventory.Gap{{Place: inventory.Place{Path: "/"}, Reason: b.Unread}}
	add := func(module, program, name, version string) {
		p := inventory.Package{Kind: inventory.Deb, Name: program, Version: version,
			OS: b.OS, Source: name, SourceVersion: version}
		if module != "" && upstreamForm.MatchString(version) {
			p = inventory.Package{Kind: inventory.Go, Name: module, Version: "v" + version}
		}
		if version != "" {
			bill.Packages = append(bill.Packages, p)
		}
	}
	containerd := evidence.ModuleOf(artifact.Component{Name: "containerd", Version: b.Versions.Containerd})
	add("k8s.io/kubernetes", "kubelet", "kubernetes", b.Kubernetes)
	add(containerd, "containerd", "containerd", b.Versions.Containerd)
	add("github.com/opencontainers/runc", "runc", "runc", b.Versions.Runc)
	add("", "linux-image-"+b.Versions.Kernel, inventory.Kernel, b.Versions.Kernel)
	return bill
}

// With returns the builds that have a verdict.
func (e Exposure) With(verdict affected.Verdict) []Judged {
	return slice.Filter(e.Builds, func(b Judged) bool { return b.Verdict == verdict })
}

// Err is nil only if no build and no server is affected, or may be.
func (e Exposure) Err() error {
	var faults []string
	note := func(verdict affected.Verdict, words string) {
		builds, servers := e.With(verdict), 0
		for _, b := range builds {
			servers += len(b.Servers())
		}
		if text := Count(len(builds), "build"); servers > 0 {
			faults = append(faults, fmt.Sprintf("%s %s and %s", words, text, Count(servers, "server")))
		} else if len(builds) > 0 {
			faults = append(faults, words+" "+text)
		}
	}
	note(affected.Affected, "affects")
	note(affected.Unknown, "may affect")
	if len(e.Untraced) > 0 {
		faults = append(faults, "may affect "+Count(len(e.Untraced), "server")+" whose build is not known")
	}
	if faults == nil {
		return nil
	}
	return errors.New(e.Query + " " + strings.Join(faults, "; it "))
}

// Count puts a number before a noun.
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Relapses says, by SHA-256, what speaks against the builds that a revocation brings back, where its reason names
// an advisory. It takes grype's database as it is, and whatever goes wrong only makes a warning.
func (s Sources) Relapses(ctx context.Context, reason string, digests []string) map[string][]string {
	questions, warnings := affected.In(reason), map[string][]string{}
	if len(questions) == 0 || len(digests) == 0 {
		return nil
	}
	found, _ := s.Find(ctx) // a build that is not found is said to be in doubt
	found.Builds = slice.Filter(found.Builds, func(b *Build) bool { return slices.Contains(digests, b.SHA256) })
	_ = ReadBills(ctx, found.Builds) // the command reports an interruption
	open := sync.OnceValues(func() (*grype.Scanner, error) { return grype.OpenAsItIs(ctx, s.Cache) })
	for _, q := range questions {
		e, err := found.Judge(ctx, q, open)
		for _, digest := range digests {
			text := fmt.Sprintf("there is no telling whether build %.12s, which comes back, has %s too: ", digest, q)
			switch b, judged := slice.Find(e.Builds, func(b Judged) bool { return b.SHA256 == digest }); {
			case err != nil:
				text += strings.SplitN(err.Error(), "\n", 2)[0]
			case !judged:
				text += "it could not be read"
			case b.Verdict.Passes():
				continue
			case b.Verdict == affected.Unknown:
				text += b.Doubts[0].Reason
			default:
				text = fmt.Sprintf("build %.12s, which comes back, has %s too, in %s %s; release one that mends it, "+
					"or give %.12[1]s to revoke this one as well", digest, q, b.Hits[0].Name, b.Hits[0].Version)
			}
			warnings[digest] = append(warnings[digest], vuln.OneLine(text, 1000))
		}
	}
	return warnings
}
