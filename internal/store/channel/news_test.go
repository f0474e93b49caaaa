package channel

import (
	"encoding/xml"
	"fmt"
	"html"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/diff"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
	"github.com/nodekiln/nodekiln/test/need"
)

const markup = `<img src=x onerror="alert(1)"></script>]]>&amp; {{.}}`

func finding(id string, severity vuln.Severity, in, version, fixed string, by vuln.Who) vuln.Finding {
	return vuln.Finding{
		Match:   vuln.Match{Fixed: fixed, Advisory: vuln.Advisory{ID: "MADE-UP-" + id, Severity: severity, Summary: "Made up for a test. " + markup}},
		Package: vuln.Package{Name: in, Version: version}, Mend: vuln.Mend{By: by},
	}
}

func (s *site) scanOf(b *build, findings ...vuln.Finding) vuln.Scan {
	for i := range findings {
		findings[i].FirstSeen = s.now
	}
	return vuln.Scan{Schema: 1, Identity: b.Identity, SHA256: b.SHA256, Scanned: s.now, Scanner: vuln.Scanner{Database: s.now}, Findings: findings}
}

// releaseNode releases a build with that software, and with a scan, a day after whatever came last.
func (s *site) releaseNode(what string, node madeup.Node, findings ...vuln.Finding) *build {
	s.Helper()
	s.now = s.now.Add(24 * time.Hour)
	b := s.build(what, fmt.Sprint(node))
	node.Install(&b.Image)
	expect.OK(s, artifact.WriteJSON(b.dir.File(artifact.ImageFile), b.Image))
	expect.OK(s, artifact.WriteJSON(b.dir.File(artifact.ScanFile), s.scanOf(b, findings...)))
	s.test(b, firstKey, "boots", "pod-runs")
	s.apply(s.publish(b))
	s.apply(s.promote(b))
	return b
}

func (s *site) changes(b *build) (list []string) {
	c := s.entry(b).Changes
	if c == nil {
		return nil
	}
	return append([]string{c.SHA256}, slice.Map(c.List, func(c diff.Change) string { return fmt.Sprint(c.Name, " ", c.Action, " ", c.To) })...)
}

func TestWhatChangedFromTheBuildBefore(t *testing.T) {
	s := newSite(t, t.TempDir(), nil)
	runc, stays := finding("runc", vuln.High, "runc", "1.3.2", "1.3.3", vuln.Site), finding("stays", vuln.Low, "glibc", "2", "", vuln.Upstream)
	first := s.releaseNode("1.34.3", madeup.Node{Runc: "1.3.2"}, runc, stays)
	s.releaseNode("1.34.9", madeup.Node{})
	other := s.releaseNode("1.34.3 debian-13 gpu", madeup.Node{})
	expect.Equal(t, "the first of their kinds", slices.Concat(s.changes(first), s.changes(other)), nil)

	second := s.releaseNode("1.34.3", madeup.Node{OpenSSH: "9"}, stays)
	want := []string{first.SHA256, "runc changed 1.3.3", "MADE-UP-runc mended ", "openssh-server changed 9"}
	expect.Equal(t, "a rebuild", s.changes(second), want)
	s.test(second, firstKey, "boots", "pod-runs", "more")
	s.apply(s.promote(second))
	expect.Equal(t, "with new evidence", s.changes(second), want)

	// Followers are back on the first build, whose record is damaged.
	s.apply(s.revoke(second.Name, "bad"))
	s.overwrite(s.entry(first).beside(artifact.ImageFile), "{}")
	next := s.releaseNode("1.34.4", madeup.Node{}, runc, stays)
	expect.Equal(t, "a new patch", s.changes(next), []string{first.SHA256, "kubernetes changed 1.34.4", "runc changed 1.3.3"})
	expect.Equal(t, "partial", []bool{s.entry(second).Changes.Partial, s.entry(next).Changes.Partial}, []bool{false, true})

	third := s.releaseNode("1.34.3", madeup.Node{OpenSSH: "10"})
	s.releaseNode("1.34.3", madeup.Node{OpenSSH: "11"})
	s.releaseNode("1.34.3", madeup.Node{OpenSSH: "12"})
	expect.Equal(t, "those of long superseded builds", slices.Concat(s.changes(second), s.changes(third)), nil)

	before, clean := s.entry(next).Scan, s.scanOf(next)
	expect.Equal(t, "mended", len(mended(before, &clean)), 2)
	partly, earlier := clean, clean
	partly.Incomplete, earlier.Scanner.Database = "why", before.Database.Add(-time.Hour)
	expect.Equal(t, "mended, by scans that cannot tell", slices.Concat(mended(before, nil), mended(before, &partly), mended(before, &earlier)), nil)
}

// eventfulSite has a rebuild, findings of each sort, and an image that was never scanned.
func eventfulSite(t *testing.T, root string) *site {
	s := newSite(t, root, nil)
	runc := finding("runc", vuln.High, "github.com/opencontainers/runc", "v1.3.2", "1.3.3", vuln.Site)
	ssh := finding("ssh", vuln.Medium, "openssh", "1:10.0p1-7", "", vuln.Upstream)
	kernel := finding("kernel", vuln.Critical, "linux", "6.12.48-1", "6.12.57-1", vuln.Site)
	kernel.URL, kernel.Aliases, kernel.Exploited = `https://example.org/?a="><b>`, []string{markup}, true
	zlib := finding("zlib", vuln.High, "zlib", "1:1.3.1-1", "", vuln.Upstream)
	zlib.URL, zlib.Exception = "javascript:alert(1)", &vuln.Exception{Until: "2026-04-30", Reason: markup}
	s.release("1.33.7", "")
	s.releaseNode("1.34.3", madeup.Node{Runc: "1.3.2", Kernel: "6.12.43-1", OpenSSH: "1:10.0p1-5"}, runc, ssh)
	s.now = s.now.Add(11 * 24 * time.Hour)
	rebuilt := s.releaseNode("1.34.3", madeup.Node{}, ssh)
	s.releaseNode("1.35.1", madeup.Node{Kernel: "6.12.57-1"})
	s.apply(s.command().PlanScans(t.Context(), []vuln.Scan{s.scanOf(rebuilt, kernel, zlib, ssh)}))
	return s
}

func TestThePageShowsVersionsChangesAndFindings(t *testing.T) {
	s := eventfulSite(t, t.TempDir())
	text := func() string {
		return html.UnescapeString(regexp.MustCompile(`(?s)<script>.*</script>|<[^>]*>`).ReplaceAllString(s.read(pageFile), ""))
	}
	rest := text()
	for _, want := range []string{
		"kernel 6.12.57-1 · containerd 2.1.4 · runc 1.3.3", "No open findings on 2026-03-15",
		"v1.34.3", "Open findings: 1 critical",
		"What changed", "1.3.2 → 1.3.3", "6.12.43-1 → 6.12.48-1", "MADE-UP-runc", "mended", "openssh-server",
		"2 open (1 critical, 1 medium) and 1 excused", "A rebuild can mend 1.",
		"MADE-UP-kernel", markup, "known to be exploited", "under a day", "linux 6.12.48-1, fixed in 6.12.57-1", markup,
		"MADE-UP-ssh", "13 days, since 2026-03-02", "It waits for upstream", "MADE-UP-zlib", "Excused until 2026-04-30: " + markup,
		"v1.33.7", "Not scanned", "has not been scanned",
	} {
		var found bool
		if _, rest, found = strings.Cut(rest, want); !found {
			t.Fatalf("the page lacks %q in its place:\n%s", want, text())
		}
	}
	expect.Equal(t, "an advisory's markup", regexp.MustCompile(`<img|<b>|javascript:`).FindString(s.read(pageFile)), "")

	s.now = s.now.AddDate(0, 2, 0)
	s.apply(s.renew())
	for want, there := range map[string]bool{"No open findings": false, "Not scanned since 2026-03-15": true, "Its exception ended on 2026-04-30": true, "74 days": true,
		"Open findings: 1 critical, 1 high": true, "excused": false} {
		expect.Equal(t, want, strings.Contains(text(), want), there)
	}
	partly := newPageScan(&vuln.Summary{Database: s.now, Incomplete: "why", Open: map[vuln.Severity]int{vuln.Low: 40}}, s.now)
	expect.Equal(t, "an incomplete scan", fmt.Sprint(partly.Headline, " ", partly.More), "Scan incomplete 40")
}

// atom has each element as a list, since RFC 4287 says how often each may stand.
type atom struct {
	XMLName xml.Name
	ID      []string `xml:"id"`
	Title   []string `xml:"title"`
	Updated []string `xml:"updated"`
	Author  []string `xml:"author>name"`
	Content []string `xml:"content"`
	Links   []struct {
		Rel  string `xml:"rel,attr"`
		Href string `xml:"href,attr"`
	} `xml:"link"`
	Entries []atom `xml:"entry"`
}

// feed holds the feed to the RFC's sections 3.3, 4.1.1, 4.1.2 and 4.2.6.
func (s *site) feed() (f atom) {
	s.Helper()
	expect.OK(s, xml.Unmarshal([]byte(s.read(feedFile)), &f))
	expect.Equal(s, "authors", len(f.Author), 1)
	seen := map[string]bool{}
	for n, e := range append([]atom{f}, f.Entries...) {
		expect.Equal(s, "namespace", e.XMLName.Space, "http://www.w3.org/2005/Atom")
		expect.Equal(s, "elements", []int{len(e.ID), len(e.Title), len(e.Updated), len(e.Content)}, []int{1, 1, 1, min(n, 1)})
		_, err := time.Parse(time.RFC3339, e.Updated[0])
		expect.OK(s, err)
		id, err := url.Parse(e.ID[0])
		expect.OK(s, err)
		expect.Equal(s, e.ID[0]+" is absolute and new", id.IsAbs() && !seen[e.ID[0]], true)
		seen[e.ID[0]] = true
		for _, link := range e.Links {
			file, _, _ := strings.Cut(link.Href, "#")
			expect.Equal(s, link.Href+" is there", s.read(file) != "", true)
		}
	}
	return f
}

func TestTheFeed(t *testing.T) {
	s := newSite(t, t.TempDir(), nil)
	first := s.releaseNode("1.34.3", madeup.Node{Runc: "1.3.2"}, finding(markup, vuln.High, "runc", "1.3.2", "1.3.3", vuln.Site))
	began, text := s.feed(), s.read(feedFile)
	s.now = s.now.Add(time.Hour)
	s.apply(s.renew())
	expect.Equal(t, "after a renewal", s.read(feedFile), text)

	second := s.releaseNode("1.34.3", madeup.Node{})
	var revocations []string
	for range 2 {
		s.now = s.now.Add(time.Hour)
		s.apply(s.revoke(second.SHA256, markup+"\uffff"))
		e := s.feed().Entries[0]
		expect.Equal(t, "the revocation", e.Title[0]+"\n"+e.Content[0], "Revoked: "+second.Name+"\nReason: "+markup+"\ufffd\nSHA-256: "+second.SHA256)
		revocations = slice.AppendNew(revocations, e.ID[0])
		s.apply(s.unrevoke(second.SHA256))
	}
	expect.Equal(t, "the IDs of two revocations", len(revocations), 2)
	f := s.feed()
	expect.Equal(t, "titles", slice.Map(f.Entries, func(e atom) string { return strings.TrimSuffix(e.Title[0], ": "+first.Name) }),
		[]string{"No longer revoked", "Released", "Released"})
	expect.Equal(t, "IDs and the first entry", []string{f.ID[0], fmt.Sprint(f.Entries[2])}, []string{began.ID[0], fmt.Sprint(began.Entries[0])})
	expect.Equal(t, "what the rebuild mends", strings.Contains(f.Entries[1].Content[0], "MADE-UP-"+markup+": mended"), true)
	expect.Equal(t, "markup", regexp.MustCompile(`<img|type="x?html"`).FindString(s.read(feedFile)), "")

	const script = `import feedparser, sys
feed = feedparser.parse(sys.stdin.buffer.read(), response_headers={"content-type": "application/atom+xml", "content-location": "http://127.0.0.1/k8s/feed.atom"})
undone = feed.entries[0]
print(feed.bozo, feed.version, len(feed.entries), undone.link, undone.content[0].type, ascii(undone.content[0].value.splitlines()[0]))`
	need.Met(t, host.Run(t.Context(), host.Command(t.Context(), "/usr/bin/python3", "-c", "import feedparser")))
	reader := host.Command(t.Context(), "/usr/bin/python3", "-c", script)
	reader.Stdin = strings.NewReader(s.read(feedFile))
	read, err := host.Output(t.Context(), reader)
	expect.OK(t, err)
	expect.Equal(t, "what feedparser reads", strings.TrimSpace(string(read)),
		"False atom10 3 http://127.0.0.1/k8s/index.html#revoked text/plain 'The reason had been: "+markup+`\ufffd'`)

	elsewhere := newSite(t, t.TempDir(), nil)
	elsewhere.release("1.34.3", fmt.Sprint(madeup.Node{Runc: "1.3.2"}))
	expect.Equal(t, "another channel's ID is the same", elsewhere.feed().Entries[0].ID[0] == began.Entries[0].ID[0], false)

	s.overwrite(feedFile, "<feed>the operator's own</feed>")
	s.releaseNode("1.34.4", madeup.Node{})
	expect.Equal(t, "not ours", s.read(feedFile), "<feed>the operator's own</feed>")
}

// BenchmarkDerive makes the page and the feed for 300 images, each with all the findings and changes that an index keeps.
func BenchmarkDerive(b *testing.B) {
	now := time.Now()
	index := Index{Created: now}
	for n := range 300 {
		img := madeup.Image("debian-13", fmt.Sprint("1.34.", n), madeup.Raw([]byte{byte(n)}))
		e, scan := Entry{Identity: img.Identity, File: img.File, Changes: &Changes{}}, vuln.Scan{}
		for i := range 30 {
			scan.Findings = append(scan.Findings, finding(fmt.Sprint(i), vuln.High, "linux", "1", "2", vuln.Site))
			e.Changes.List = append(e.Changes.List, diff.Change{Kind: diff.Package, Action: diff.Changed, Name: fmt.Sprint(i), From: "1", To: "2"})
		}
		e.Scan, e.Changes.List = scan.Summary(now), e.Changes.List[:20]
		index.Images = append(index.Images, e)
	}
	for b.Loop() {
		_, err := derive(index, nil)
		expect.OK(b, err)
	}
}
