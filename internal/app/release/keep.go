package release

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/app/survey"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
)

// heeding makes a release's stages go by what the destinations hold. An image that none of them
// lacks is not built or tested. It is still scanned, and its records are kept as they should be.
func (d *delivery) heeding(held map[string]holding, stages []stage) []stage {
	return slice.Map(stages, func(s stage) stage {
		run := s.run
		s.run = func(ctx context.Context, img catalog.Image) (Step, error) {
			h := held[img.Name]
			switch listed := h.keep.Approval.Image; {
			case s.name == "name" && h.refusals[s.Place] != nil:
				return Step{}, h.refusals[s.Place]
			case !h.kept() || s.name == "name":
				return run(ctx, img)
			case s.name == "build" && h.older:
				step, err := run(ctx, img)
				step.Detail = "only for the next series to upgrade from"
				return step, err
			case s.name == "scan" && asksForScan(img):
				return d.scanKept(ctx, listed.SHA256)
			case s.name == "promote":
				return d.keep(ctx, s.Place, h)
			default:
				return Step{Result: Unchanged, Detail: fmt.Sprintf("build %.12s is listed already", listed.SHA256)}, nil
			}
		}
		return s
	})
}

func (d *delivery) keep(ctx context.Context, in Place, h holding) (Step, error) {
	s, _ := slice.Find(d.stores, func(s store) bool { return s.Place == in })
	if s.Cloud != "" {
		if err := d.askChannel(ctx, h.keep.Approval.Image, false); err != nil {
			return Step{}, err
		}
	}
	return d.list(ctx, s, s.PlanKeep, h.keep)
}

// scanKept judges a listed build by its SBOM in the channel, or in out/.
func (d *delivery) scanKept(ctx context.Context, sha256 string) (Step, error) {
	listed, err := d.listedBefore(ctx)
	b, found := slice.Find(listed.Builds, func(b *survey.Build) bool { return b.SHA256 == sha256 })
	if !found {
		return Step{}, cmp.Or(err, fmt.Errorf("build %.12s is no longer listed; run this again", sha256))
	}
	if err := d.readBill(ctx, b); err != nil {
		return Step{}, err
	}
	s, err := d.subjectAt(ctx, b, nil)
	inChannel := slices.ContainsFunc(b.Places, func(in survey.Place) bool { return in.Kind == survey.InChannel })
	switch {
	case err != nil:
		return Step{}, err
	case s.unread != nil && !inChannel:
		why := "a cloud keeps no SBOM; to scan what it lists, keep " + d.config.Out + " or release to a --channel too"
		return Step{Result: Skipped, Detail: why}, nil
	case d.to.DryRun:
		return Step{Result: Planned}, nil
	}
	all, err := d.assess(ctx, []subject{s})
	if err != nil {
		return Step{}, err
	}
	scan := all.Images[0].Scan
	if err = s.rule.Check(scan, time.Now()); errors.As(err, new(*vuln.Refusal)) {
		err = fmt.Errorf("%w\n%s\n%s", err, howToExcuse, staysListed(strings.Join(s.places, " and ")))
	}
	return Step{Result: Unchanged, Detail: Tally(scan)}, err
}

// conclude has the report name the builds that were kept. It also renews an index that no
// promotion has reached: followers must not lose the channel because every image has failed.
func (d *delivery) conclude(ctx context.Context, held map[string]holding, report Report) Report {
	promoted := false
	for i := range report.Images {
		image := &report.Images[i]
		if h := held[image.Name]; h.kept() && image.SHA256 != h.keep.Approval.Image.SHA256 {
			// The next run would take these other bytes for a rebuild that someone wants.
			if dir := artifact.In(d.config.Out, image.Name); h.older && image.SHA256 != "" && !d.to.DryRun {
				report.unfinished = errors.Join(report.unfinished, os.RemoveAll(string(dir)))
			}
			image.File, image.SHA256, image.Size = "", h.keep.Approval.Image.SHA256, h.keep.Approval.Image.Size
		}
		promoted = promoted || slices.ContainsFunc(image.Steps, func(s Step) bool { return s.batch != nil })
	}
	if d.to.Channel == nil || promoted || ctx.Err() != nil {
		return report
	}
	plan, err := d.to.Channel.Store(d.to.Index).PlanRenewIfDue(ctx)
	switch plan, err = d.apply(ctx, d.stores[len(d.stores)-1], plan, err); {
	case err != nil:
		report.unfinished = errors.Join(report.unfinished, fmt.Errorf("the index is not renewed: %w", err))
	case len(plan.Steps) > 0 && d.to.DryRun:
		progress.Noticef(ctx, "would renew the index of %s", d.to.Channel)
	case len(plan.Steps) > 0:
		progress.Noticef(ctx, "renewed the index of %s", d.to.Channel)
	}
	return report
}
