package channel

import (
	"bytes"
	"cmp"
	"html/template"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/keyless"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/manifests"
)

// pageMark is in every page that nodekiln wrote.
const pageMark = `<meta name="generator" content="nodekiln">`

// page is an index, arranged for people. It depends on nothing else, not even the time.
type page struct {
	Index
	Series  []pageSeries
	Signers signers
	Count   int
	Scanned bool // some image is, so that one which is not must not look like a clean one
}

type pageSeries struct {
	Name, EOL string
	Images    []pageImage
}

type pageImage struct {
	Entry
	Signer  signers
	Folder  string
	Checks  int
	On      string    // the runners, unless there is only QEMU
	Earlier []Entry   // builds that it superseded
	Known   *pageScan // nil if it was never scanned
}

// Runners returns those on which the build has passed.
func (e Entry) Runners() []artifact.Runner {
	return artifact.RunnersOf(slice.Map(e.Passed, func(s Suite) string { return s.Name }))
}

func renderPage(index Index) ([]byte, error) {
	t, rows := template.New("page"), map[any]template.HTML{}
	// Most images have the same findings and changes, so each row is rendered once. Its template escapes it.
	row := func(name string, value any) (_ template.HTML, err error) {
		if _, done := rows[value]; !done {
			var text strings.Builder
			err = t.ExecuteTemplate(&text, name, value)
			rows[value] = template.HTML(text.String())
		}
		return rows[value], err
	}
	_, err := t.Funcs(template.FuncMap{
		"day":   func(t time.Time) string { return t.UTC().Format(time.DateOnly) },
		"bytes": progress.Bytes,
		"link":  escape,
		"row":   row,
	}).Parse(manifests.ChannelPage)
	if err != nil {
		return nil, err
	}
	var out bytes.Buffer
	err = t.Execute(&out, newPage(index))
	return out.Bytes(), err
}

func newPage(index Index) page {
	current, earlier := index.Current(), map[string][]Entry{}
	slices.SortFunc(current, func(a, b Entry) int {
		return cmp.Or(artifact.CompareVersions(b.Kubernetes, a.Kubernetes), cmp.Compare(a.OS, b.OS),
			cmp.Compare(len(a.Name), len(b.Name)), cmp.Compare(a.Name, b.Name))
	})
	for _, e := range slices.Backward(index.Images) {
		if e.Superseded && !index.revokes(e.SHA256) {
			earlier[e.Name] = append(earlier[e.Name], e)
		}
	}
	p := page{Index: index.clone(), Count: len(current)}
	slices.Reverse(p.Revocations)
	for _, e := range current {
		img := pageImage{Entry: e, Folder: escape(e.folder()), Earlier: earlier[e.Name]}
		img.On, img.Known = artifact.Elsewhere(e.Runners()), newPageScan(e.Scan, index.Created)
		p.Scanned = p.Scanned || e.Scan != nil
		img.Signer.add(e.Key)
		p.Signers.add(e.Key)
		for _, suite := range e.Passed {
			img.Checks += len(suite.Checks)
		}
		if len(p.Series) == 0 || p.Series[len(p.Series)-1].Name != e.Series() {
			p.Series = append(p.Series, pageSeries{Name: e.Series(), EOL: e.EOL})
		}
		series := &p.Series[len(p.Series)-1]
		series.Images = append(series.Images, img)
	}
	return p
}

// signers are those who signed a page's images, each once.
type signers struct {
	Keys       []string
	Identities []keyless.Identity
}

func (s *signers) add(signer string) {
	if id, ok := keyless.ParseIdentity(signer); ok {
		s.Identities = slice.AppendNew(s.Identities, id)
	} else {
		s.Keys = slice.AppendNew(s.Keys, signer)
	}
}

// Flags is what a command needs to trust them, as typed in a shell.
func (s signers) Flags() string {
	var words []string
	if len(s.Keys) > 0 || len(s.Identities) == 0 {
		words = append(words, "--key", "cosign.pub")
	}
	for _, id := range s.Identities {
		words = append(words, "--certificate-identity", host.Quote(id.Name))
		words = append(words, "--certificate-oidc-issuer", host.Quote(id.Issuer))
	}
	return strings.Join(words, " ")
}
