package glance

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// trialTag is on a candidate that was uploaded only to be tested. A later publish takes it off.
const trialTag = "nodekiln_trial"

func (r record) trial() bool {
	return slices.Contains(r.Tags, trialTag) && r.state() == artifact.Candidate && r.Properties[propSmoke] == ""
}

// UploadTrial gives the cloud a candidate that is not to stay, unless it has the image for good already.
func (c *Cloud) UploadTrial(ctx context.Context, dir artifact.Dir, img artifact.Image, options Options) error {
	v, err := c.observe(ctx, img)
	if err != nil {
		return c.blame(err)
	}
	if !slices.ContainsFunc(v.copies(img), func(r record) bool { return !r.trial() }) {
		img.Glance.Tags = append(slices.Clone(img.Glance.Tags), trialTag)
	}
	p, err := c.PlanPublish(ctx, dir, img, options)
	if p.dir = ""; err == nil { // it leaves no receipt
		_, err = c.Apply(ctx, p)
	}
	return cannotTest(err)
}

// Now reads the cloud's clock.
func (c *Cloud) Now(ctx context.Context) (time.Time, error) {
	now, err := c.read(ctx, c.url()+"?limit=1", new(struct{}))
	return now, c.blame(err)
}

// propTrial and a run's name hold that run's mark. Runs that test the same bytes share one copy.
const propTrial = trialTag + "_"

func (r record) markKeys() []string {
	isMark := func(key string) bool { return strings.HasPrefix(key, propTrial) }
	return slice.Filter(slices.Sorted(maps.Keys(r.Properties)), isMark)
}

func (r record) marks() []string {
	return slice.Map(r.markKeys(), func(key string) string { return r.Properties[key] })
}

// MarkTrial tells other runs that this one needs what UploadTrial has made.
func (c *Cloud) MarkTrial(ctx context.Context, img artifact.Image, run, mark string) error {
	return c.changeCopies(ctx, img, record.trial, Change{Set: map[string]string{propTrial + run: mark}})
}

// UnmarkTrial takes that back, even after ctx has ended, and even if the copy has been published since.
func (c *Cloud) UnmarkTrial(ctx context.Context, img artifact.Image, run string) error {
	ctx, cancel := cleanup(ctx)
	defer cancel()
	marked := func(r record) bool { return r.Properties[propTrial+run] != "" }
	return c.changeCopies(ctx, img, marked, Change{Remove: []string{propTrial + run}})
}

func (c *Cloud) changeCopies(ctx context.Context, img artifact.Image, due func(record) bool, change Change) error {
	v, err := c.observe(ctx, img)
	for _, r := range v.copies(img) {
		if err != nil || !due(r) {
			continue
		}
		if r, err = c.get(ctx, r.ID); err == nil { // which waits out the end of an import
			err = c.patch(ctx, r, change)
		}
	}
	if errors.Is(err, errGone) {
		return nil
	}
	return c.blame(err)
}

// DeleteTrials deletes what UploadTrial has made of the image, even after ctx has ended, and what killed runs have
// left of others. It spares a copy whose marks are needed, as they are while any of their runs is alive.
func (c *Cloud) DeleteTrials(ctx context.Context, img artifact.Image, needed func(marks []string) bool) error {
	const longestUpload = 24 * time.Hour // a copy has no mark until that ends
	ctx, cancel := cleanup(ctx)
	defer cancel()
	records, err := c.all(ctx, "tag", trialTag)
	for _, r := range records {
		switch marks := r.marks(); {
		case !r.ours(c.project) || !r.trial() || needed(marks):
		case r.sha256() == img.SHA256:
			err = errors.Join(err, c.delete(ctx, r.ID))
		case marks != nil || r.idle > longestUpload:
			// Ceph keeps an image for as long as that run's servers are there, which is no fault of this test.
			if left := c.delete(ctx, r.ID); left != nil {
				progress.Warnf(ctx, "%s: an earlier smoke test's copy is still there: %v", c.name, left)
			}
		}
	}
	return c.blame(err)
}
