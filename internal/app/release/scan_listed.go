package release

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/app/survey"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/grype"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/store/channel"
)

// listed finds the builds that the stores list. out/ may have the SBOM of a cloud's.
func (p *Pipeline) listed(ctx context.Context, in Target) (survey.Survey, error) {
	sources := survey.Sources{Out: p.config.Out, Clouds: in.Clouds, Trusted: in.Index.Trusted}
	sources.Cache = p.config.Fetch.Cache
	if in.Channel != nil {
		sources.Channels = []*channel.Channel{in.Channel}
	}
	found, err := sources.Find(ctx)
	found.Builds = slice.Filter(found.Builds, func(b *survey.Build) bool { return b.Is(artifact.Usable) })
	return found, err
}

func whereListed(b *survey.Build) []string {
	usable := slice.Filter(b.Places, func(in survey.Place) bool { return in.State == artifact.Usable })
	return slice.Distinct(slice.Map(usable, survey.Place.String))
}

// ScanListed judges what the stores list by today's database, from the SBOMs alone. With record, the channel's
// next index sums that up, whatever was found. With an error, it may still have the scans of the other stores.
func (p *Pipeline) ScanListed(ctx context.Context, in Target, only catalog.Selection, record bool) (Scans, error) {
	found, unseen := p.listed(ctx, in)
	builds := slice.Filter(found.Builds, func(b *survey.Build) bool { return only.Matches(b.Identity) })
	if len(builds) == 0 && unseen == nil && len(only.Versions)+len(only.Variants) > 0 {
		return Scans{}, errors.New("no such image is listed there; `nodekiln list` shows what is")
	}
	if err := survey.ReadBills(ctx, builds); err != nil {
		return Scans{}, err
	}
	var index channel.Index
	if in.Channel != nil {
		index, _ = in.Channel.Latest(ctx, in.Index.Trusted) // the survey has reported a failure
	}
	var subjects []subject
	for _, b := range builds {
		s, err := p.subjectAt(ctx, b, index.FirstSeen)
		if err != nil {
			return Scans{}, err
		}
		subjects = append(subjects, s)
	}
	all, err := p.assess(ctx, subjects)
	if err != nil {
		return Scans{}, errors.Join(unseen, err)
	}
	all.Limits = found.Limits
	if record && index.Number > 0 {
		all.Index, err = in.record(ctx, slice.Map(all.Images, func(img ScannedImage) vuln.Scan { return img.Scan }))
	} else if record && unseen == nil {
		err = fmt.Errorf("the index of %s could not be read, so nothing is recorded; run this again", in.Channel)
	}
	return all, errors.Join(unseen, err)
}

func (t Target) record(ctx context.Context, scans []vuln.Scan) (string, error) {
	plan, err := t.Channel.Store(t.Index).PlanScans(ctx, scans)
	if err == nil {
		plan, err = plan.Apply(ctx)
	}
	if err != nil {
		return "", fmt.Errorf("the scans are not recorded: %w", err)
	}
	for _, warning := range plan.Warnings {
		progress.Warnf(ctx, "%s", warning)
	}
	return plan.Detail, nil
}

// subjectAt fails only for a mistake in the site's own files.
func (p *Pipeline) subjectAt(ctx context.Context, b *survey.Build, seen vuln.Sightings) (subject, error) {
	read := func(name string) ([]byte, error) { return b.Read(ctx, name) }
	s := subject{places: whereListed(b), seen: vuln.Sightings{}}
	maps.Copy(s.seen, seen)
	var earlier vuln.Scan
	if text, err := read(artifact.ScanFile); err == nil && json.Unmarshal(text, &earlier) == nil {
		s.seen.Add(earlier)
	}
	text, err := read(artifact.ImageFile)
	if err == nil {
		err = json.Unmarshal(text, &s.record)
	}
	switch s.record.Identity, s.record.SHA256 = b.Identity, b.SHA256; {
	case b.Bill == nil:
		s.unread = errors.New(b.Unread)
	case err != nil:
		s.unread = fmt.Errorf("its %s cannot be read: %w", artifact.ImageFile, err)
	default:
		s.bill = *b.Bill
	}
	err = p.heedPublished(&s, read)
	if err != nil && !errors.As(err, new(UsageError)) {
		progress.Warnf(ctx, "%s: going on without its publisher's exceptions: %v", b.Name, err)
		err = nil
	}
	return s, err
}

// heedPublished takes the exceptions that came with an image, unless the catalog has a rule of its own.
func (p *Pipeline) heedPublished(s *subject, read func(name string) ([]byte, error)) error {
	img, _ := imageFor(p.catalog, s.record.Identity)
	err := s.heed(img.Testing.Scan)
	if err == nil && !asksForScan(img) {
		s.exceptions, err = vuln.PublishedExceptions(read(artifact.ExceptionsFile))
	}
	return err
}

// tellingOfListed makes the gate's refusals say what they leave listed.
func (d *delivery) tellingOfListed(approve approver) approver {
	return func(ctx context.Context, img catalog.Image) (artifact.Approval, error) {
		approval, err := approve(ctx, img)
		return approval, d.withListed(ctx, img, err)
	}
}

// withListed adds to a refusal for findings whether the builds that stay listed have them too.
func (d *delivery) withListed(ctx context.Context, img catalog.Image, verdict error) error {
	refusal, ok := errors.AsType[*vuln.Refusal](verdict)
	if !ok {
		return verdict
	}
	lines := []string{howToExcuse}
	found, err := d.listedBefore(ctx)
	if err != nil && !errors.Is(err, channel.ErrNoIndex) {
		lines = append(lines, fmt.Sprintf("a build that stays listed may have the same: %v", err))
	}
	record, _ := d.built(img)
	places := map[*survey.Build][]string{}
	for _, place := range slice.SortedSet(slice.Map(found.Builds, whereListed)...) {
		here := slice.Filter(found.Builds, func(b *survey.Build) bool { return slices.Contains(whereListed(b), place) })
		b := artifact.Instead(img.Identity(), here, func(b *survey.Build) artifact.Identity { return b.Identity })
		places[b] = append(places[b], place)
	}
	for _, b := range found.Builds {
		switch where := strings.Join(places[b], " and "); {
		case where == "":
		case b.SHA256 == record.SHA256:
			lines = append(lines, staysListed(where))
		default:
			lines = append(lines, fmt.Sprintf("%s's build %.12s stays listed in %s, and %s",
				b.Name, b.SHA256, where, refusal.Shared(d.judge(ctx, b))))
		}
	}
	return fmt.Errorf("%w\n%s", verdict, strings.Join(lines, "\n"))
}

func staysListed(where string) string {
	return "this very build stays listed in " + where + " until it is replaced or revoked"
}

// listedBefore looks only once, so it may miss what this run promotes.
func (d *delivery) listedBefore(ctx context.Context) (survey.Survey, error) {
	return once(d.answers, "listed", func() (survey.Survey, error) { return d.listed(ctx, d.to) })
}

// readBill is for one of those builds, which the images in work share.
func (p *Pipeline) readBill(ctx context.Context, b *survey.Build) error {
	_, err := once(p.answers, "bill "+b.SHA256, func() (*survey.Build, error) {
		return b, survey.ReadBills(ctx, []*survey.Build{b})
	})
	return err
}

// judge serves only a message, so it waits for no download of a database.
func (p *Pipeline) judge(ctx context.Context, b *survey.Build) (vuln.Scan, error) {
	return once(p.answers, "scan "+b.SHA256, func() (vuln.Scan, error) {
		if err := p.readBill(ctx, b); err != nil {
			return vuln.Scan{}, err
		} else if b.Bill == nil {
			return vuln.Scan{}, errors.New(b.Unread)
		}
		scanner, err := once(p.answers, "grype as it is", func() (*grype.Scanner, error) {
			return grype.OpenAsItIs(ctx, p.config.Fetch.Cache)
		})
		if err != nil {
			return vuln.Scan{}, err
		}
		return scanner.Judge(ctx, b.Identity, b.SHA256, *b.Bill)
	})
}
