package release

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/client/grype"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
)

// Scans is what is known against some builds.
type Scans struct {
	Scanner vuln.Scanner   `json:"scanner,omitzero"`
	Images  []ScannedImage `json:"images"`
	// Limits say what of a cloud or a channel was not judged, or not verified.
	Limits []string `json:"limits,omitempty"`
	// Index says what became of the channel's index, if the scans were to be recorded there.
	Index string `json:"index,omitempty"`
}

// ScannedImage is one build's scan, and the verdict on it.
type ScannedImage struct {
	vuln.Scan
	Places []string `json:"places"`
	// Refused counts the findings that break the rule. Error is set whenever the build does not pass.
	Refused int    `json:"refused"`
	Error   string `json:"error,omitempty"`

	Rule vuln.Rule `json:"-"`
}

// Err names each build that does not pass, and why.
func (s Scans) Err() (err error) {
	for _, img := range s.Images {
		if img.Error != "" {
			err = errors.Join(err, fmt.Errorf("%s: %s", img.Name, img.Error))
		}
	}
	return err
}

// subject is a build to scan.
type subject struct {
	record artifact.Image
	bill   evidence.Bill
	unread error // why it has no bill
	places []string

	rule       vuln.Rule
	exceptions vuln.Exceptions
	seen       vuln.Sightings
}

// once does some work at most once, for all who share the answers.
func once[T any](answers *sync.Map, key string, work func() (T, error)) (T, error) {
	first, _ := answers.LoadOrStore(key, sync.OnceValues(work))
	return first.(func() (T, error))()
}

func (p *Pipeline) scanner(ctx context.Context) (*grype.Scanner, error) {
	return once(p.answers, "grype", func() (*grype.Scanner, error) { return grype.Open(ctx, p.config.Fetch.Cache) })
}

func asksForScan(img catalog.Image) bool { return img.Testing.Scan.On }

// heed gives a subject the catalog's rule and exceptions. Without one, only grype limits the database's age.
func (s *subject) heed(asked catalog.Scan) (err error) {
	if s.rule = asked.Rule; !asked.On {
		s.rule = vuln.Rule{Severity: vuln.Default().Severity, Refuse: vuln.Default().Refuse}
	}
	s.exceptions, err = vuln.LoadExceptions(asked.Exceptions)
	return Usage(err)
}

// assess runs grype once for all the subjects, and once more for what the site's remedies would make of them.
func (p *Pipeline) assess(ctx context.Context, subjects []subject) (Scans, error) {
	all := Scans{Images: []ScannedImage{}}
	if len(subjects) == 0 {
		return all, nil
	}
	scanner, err := p.scanner(ctx)
	if err != nil {
		return all, err
	}
	found, err := scanner.Match(ctx, slices.Concat(slice.Map(subjects, subject.packages)...))
	if err != nil {
		return all, err
	}
	now, offers := time.Now(), make([][]vuln.Offer, len(subjects))
	var offered []inventory.Package
	for i, s := range subjects {
		scan := found.Judge(s.record.Identity, s.record.SHA256, s.bill, now)
		if s.unread != nil {
			scan.Incomplete = s.unread.Error()
		}
		scan.Excuse(s.exceptions)
		scan.Backdate(s.seen)
		all.Images = append(all.Images, ScannedImage{Scan: scan, Places: s.places, Rule: s.rule})
		offers[i] = p.offers(ctx, s, scan)
		for _, o := range offers[i] {
			offered = append(offered, o.Packages...)
		}
	}
	if all.Scanner = found.Scanner; len(offered) > 0 {
		if found, err = scanner.Match(ctx, offered); err != nil {
			return all, err
		}
	}
	for i := range all.Images {
		img := &all.Images[i]
		img.Consider(offers[i], found)
		refused := img.Rule.Refused(img.Scan, now)
		if err := img.Rule.Check(img.Scan, now); err != nil {
			img.Refused, img.Error = len(refused), err.Error()
		}
		for _, f := range refused {
			if subjects[i].exceptions.Miss(img.Identity, f, now) {
				progress.Warnf(ctx, "an exception names %s, but not for %s in %s", f.ID, f.Package.URL, img.Name)
			}
		}
	}
	return all, context.Cause(ctx)
}

func (s subject) packages() []inventory.Package { return s.bill.Packages }

const maxEvidence = 64 << 20

// subjectIn reads an image's folder. It needs no disk.
func subjectIn(dir artifact.Dir, record artifact.Image) (s subject, err error) {
	s = subject{record: record, places: []string{string(dir)}, seen: vuln.Sightings{}}
	path := dir.File(artifact.SBOMFile)
	text, err := textfile.ReadRaw(path, maxEvidence)
	if err != nil {
		return s, fmt.Errorf("%w; `nodekiln build` writes it anew, or for an adopted disk, `nodekiln adopt`", err)
	}
	if s.bill, err = evidence.ReadSBOM(text); err != nil {
		return s, fmt.Errorf("%s %w", path, err)
	} else if s.bill.Schema > 0 && s.bill.SHA256 != record.SHA256 {
		return s, fmt.Errorf("%s is for other bytes; run `nodekiln build`", path)
	}
	earlier, _ := vuln.Read(dir, record) // without one, all is new
	s.seen.Add(earlier)
	return s, nil
}

func (p *Pipeline) subjectOf(img catalog.Image) (subject, error) {
	record, err := p.built(img)
	if err != nil {
		return subject{}, err
	}
	s, err := subjectIn(p.dir(img), record)
	if err == nil {
		err = s.heed(img.Testing.Scan)
	}
	return s, err
}

// Scan judges each image, or only those whose catalog asks for it, and leaves the result in its folder.
func (p *Pipeline) Scan(ctx context.Context, ifAsked bool) (Scans, error) {
	var subjects []subject
	var unfit []ScannedImage
	for _, img := range slice.Filter(p.images, func(img catalog.Image) bool { return asksForScan(img) || !ifAsked }) {
		switch s, err := p.subjectOf(img); {
		case errors.As(err, new(UsageError)):
			return Scans{}, err
		case err != nil:
			none := vuln.Scan{Identity: img.Identity(), Incomplete: err.Error(), Findings: []vuln.Finding{}}
			unfit = append(unfit, ScannedImage{Scan: none, Places: []string{}, Error: err.Error()})
		default:
			subjects = append(subjects, s)
		}
	}
	all, err := p.assess(ctx, subjects)
	for i := 0; err == nil && i < len(all.Images); i++ {
		img := &all.Images[i]
		if _, err = keep(artifact.In(p.config.Out, img.Name), img.Scan); img.Refused > 0 {
			img.Error += "\n" + howToExcuse + "\nwhat is listed stays so; " +
				"`nodekiln scan --cloud` or `--channel` tells whether it has the same"
		}
	}
	all.Images = append(all.Images, unfit...)
	return all, err
}

const howToExcuse = "to accept one for a time, put it among the exceptions of the catalog's scan"

// ScanFolder judges an image that may be somebody else's, and so writes nothing there.
func (p *Pipeline) ScanFolder(ctx context.Context, dir artifact.Dir) (Scans, error) {
	record, err := dir.Image()
	if err != nil {
		return Scans{}, err
	}
	s, err := subjectIn(dir, record)
	if err == nil {
		err = p.heedPublished(&s, func(name string) ([]byte, error) {
			return textfile.ReadRaw(dir.File(name), maxEvidence)
		})
	}
	if err != nil {
		return Scans{}, err
	}
	return p.assess(ctx, []subject{s})
}

// keep writes a scan, unless only its time is new: that would cost the folder its signatures for nothing.
func keep(dir artifact.Dir, scan vuln.Scan) (changed bool, err error) {
	if old, err := vuln.Read(dir, artifact.Image{File: artifact.File{SHA256: scan.SHA256}}); err == nil {
		again := scan
		if again.Scanned = old.Scanned; bytes.Equal(indented(old), indented(again)) {
			scan = again
		}
	}
	for _, f := range []struct {
		name    string
		content []byte
	}{{artifact.ExceptionsFile, scan.OpenVEX()}, {artifact.ScanFile, indented(scan)}} {
		path := dir.File(f.name)
		switch old, unread := os.ReadFile(path); {
		case f.content == nil && errors.Is(unread, fs.ErrNotExist), unread == nil && bytes.Equal(old, f.content):
		case f.content == nil:
			changed, err = true, errors.Join(err, os.Remove(path))
		default:
			changed, err = true, errors.Join(err, artifact.WriteFile(path, f.content))
		}
	}
	return changed, err
}

func indented(scan vuln.Scan) []byte {
	text, _ := json.MarshalIndent(scan, "", "  ") // plain data
	return append(text, '\n')
}

// canScan finds what the catalog's scan lacks, short of a database.
func (p *Pipeline) canScan() error {
	asking := slice.Filter(p.images, asksForScan)
	var errs []error
	for _, path := range slice.Distinct(slice.Map(asking, exceptionsOf)) {
		_, err := vuln.LoadExceptions(path)
		errs = append(errs, err)
	}
	if len(asking) > 0 {
		errs = append(errs, becauseOfScan(grype.Installed()))
	}
	return errors.Join(errs...)
}

func exceptionsOf(img catalog.Image) string { return img.Testing.Scan.Exceptions }

func becauseOfScan(lack error) error {
	if lack == nil {
		return nil
	}
	return fmt.Errorf("the catalog asks for a scan (`scan: false` releases without one), but %w", lack)
}

// prepareScan gets the database before any long work. A dry run downloads nothing.
func (p *Pipeline) prepareScan(ctx context.Context, dryRun bool) error {
	if dryRun || !slices.ContainsFunc(p.images, asksForScan) {
		return nil
	}
	_, err := p.scanner(progress.Stage(ctx, "scan"))
	return becauseOfScan(err)
}

// scanStages is none for a catalog that asks for no scan. Every release scans again, since the database moves on.
func (d *delivery) scanStages(todo work) []stage {
	asking := slice.Filter(d.images, asksForScan)
	if len(asking) == 0 {
		return nil
	}
	s := stage{name: "scan", run: d.scanImage}
	if d.to.DryRun {
		s.run = d.foreseeScan
		s = s.plannedFor(todo.build, "once it is built")
	}
	return []stage{s.onlyFor(asking, "its catalog asks for none")}
}

func (d *delivery) scanImage(ctx context.Context, img catalog.Image) (Step, error) {
	s, err := d.subjectOf(img)
	if err != nil {
		return Step{}, err
	}
	all, err := d.assess(ctx, []subject{s})
	if err != nil {
		return Step{}, err
	}
	scan := all.Images[0].Scan
	changed, err := keep(d.dir(img), scan)
	if err == nil {
		err = d.withListed(ctx, img, s.rule.Check(scan, time.Now()))
	}
	return Step{Result: doneIf(changed), Detail: Tally(scan)}, err
}

// foreseeScan fails for the findings of an earlier scan, which a new one would hardly lose.
func (d *delivery) foreseeScan(ctx context.Context, img catalog.Image) (Step, error) {
	s, err := d.subjectOf(img)
	if scan, unread := vuln.Read(d.dir(img), s.record); err == nil && unread == nil {
		scan.Excuse(s.exceptions)
		if err := s.rule.CheckFindings(scan, time.Now()); err != nil {
			return Step{}, fmt.Errorf("by its last scan, %w", err)
		}
	}
	return Step{Result: Planned}, context.Cause(ctx)
}

// Tally counts a scan's findings in a line.
func Tally(scan vuln.Scan) string {
	sum := scan.Summary(time.Now())
	var counts []string
	for _, severity := range vuln.Severities() {
		if n := sum.Open[severity]; n > 0 {
			counts = append(counts, fmt.Sprintf("%d %s", n, severity))
		}
	}
	if sum.Excused > 0 {
		counts = append(counts, fmt.Sprintf("%d excused", sum.Excused))
	}
	if scan.Incomplete != "" {
		counts = append(counts, "INCOMPLETE")
	} else if len(counts) == 0 {
		counts = []string{"no findings"}
	}
	return strings.Join(counts, ", ") + ", by the database of " + sum.Database.Format(time.DateOnly)
}

// The standings of an image's scan.
const (
	ScanDue     = "due"
	ScanPassed  = "passed"
	ScanRefused = "refused"
)

// scanStanding is empty for an image whose catalog asks for no scan.
func (p *Pipeline) scanStanding(img catalog.Image) string {
	if !asksForScan(img) {
		return ""
	}
	record, _ := p.built(img)
	scan, err := vuln.Read(p.dir(img), record)
	if err == nil {
		err = p.required(img).CheckScan(scan, time.Now())
	}
	if errors.As(err, new(*vuln.Refusal)) {
		return ScanRefused
	} else if err != nil {
		return ScanDue
	}
	return ScanPassed
}
