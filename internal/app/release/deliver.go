package release

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/internal/store/glance"
	"github.com/nodekiln/nodekiln/internal/trust/gate"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
)

// Target says where images go, and how.
type Target struct {
	Clouds     []*glance.Cloud
	Upload     glance.Options
	Visibility glance.Visibility
	Channel    *channel.Channel // may be nil
	Index      channel.Options
	DryRun     bool
	// Rollback lets a promotion list a build that was superseded, or is older than the listed one.
	Rollback bool
}

type store struct {
	Place
	lifecycle.Destination
}

// stores returns the clouds, and then the channel.
func (t Target) stores() (stores []store) {
	for _, cloud := range t.Clouds {
		s := &glance.Store{Cloud: cloud, Upload: t.Upload, Visibility: t.Visibility, DryRun: t.DryRun}
		stores = append(stores, store{Place{Cloud: cloud.Name()}, s})
	}
	if t.Channel != nil {
		stores = append(stores, store{Place{Channel: t.Channel.String()}, t.Channel.Store(t.Index)})
	}
	return stores
}

// Publish uploads each image as a hidden candidate, and as a file that no index names yet.
func (p *Pipeline) Publish(ctx context.Context, to Target) (Report, error) {
	d := p.deliverTo(to)
	return d.deliver(ctx, d.publishStages()...), nil
}

// Promote lists each image that passes the gate.
func (p *Pipeline) Promote(ctx context.Context, to Target, keys sign.Keys, waiver gate.Waiver) (Report, error) {
	d := p.deliverTo(to)
	return d.deliver(ctx, d.promoteStages(d.tellingOfListed(p.gate(keys, waiver)), false)...), nil
}

type approver func(context.Context, catalog.Image) (artifact.Approval, error)

// gate judges each image once, however many stores it goes to.
func (p *Pipeline) gate(keys sign.Keys, waiver gate.Waiver) approver {
	var verdicts sync.Map
	return func(ctx context.Context, img catalog.Image) (artifact.Approval, error) {
		return once(&verdicts, img.Name, func() (artifact.Approval, error) {
			if _, err := p.built(img); err != nil {
				return artifact.Approval{}, err
			}
			return gate.Approve(ctx, p.dir(img), keys, waiver, p.required(img).Rules()...)
		})
	}
}

// delivery is one command's publishing and promoting.
type delivery struct {
	*Pipeline
	to     Target
	stores []store
	// slow are the images that this run builds or tests. A channel lists each at once, so that a kill loses no hours.
	slow []catalog.Image

	// promoting is held to promote in the channel, and alone to finish: that takes all that is staged by then.
	promoting sync.RWMutex
	batch     *batch
}

// batch is the promotions that share one index, and what became of that.
type batch struct {
	plan lifecycle.Plan
	err  error
}

func (p *Pipeline) deliverTo(to Target) *delivery {
	to.Upload.Cache = p.config.Fetch.Cache
	return &delivery{Pipeline: p, to: to, stores: to.stores(), batch: &batch{}}
}

// stages makes one stage for each store.
func (d *delivery) stages(name string, run func(context.Context, store, catalog.Image) (Step, error)) (all []stage) {
	for _, s := range d.stores {
		inStore := func(ctx context.Context, img catalog.Image) (Step, error) { return run(ctx, s, img) }
		all = append(all, stage{name: name, Place: s.Place, run: inStore})
	}
	return all
}

// apply carries out a plan, unless this is a dry run or planning has failed.
func (d *delivery) apply(ctx context.Context, s store, plan lifecycle.Plan, err error) (lifecycle.Plan, error) {
	if err != nil {
		return lifecycle.Plan{}, err
	}
	for _, warning := range plan.Warnings {
		progress.Warnf(ctx, "%s: %s", s.Label(), warning)
	}
	if d.to.DryRun {
		return plan, nil
	}
	return plan.Apply(ctx)
}

// step reports a plan that has been applied.
func (d *delivery) step(s store, plan lifecycle.Plan) Step {
	changes := len(plan.Steps) > 0 || plan.Staged
	step := Step{Result: doneIf(changes), ImageID: plan.ImageID, Detail: plan.Detail, Plan: plan.Steps}
	if d.to.DryRun {
		step.Result = plannedIf(changes).Result
	}
	if s.Channel != "" {
		step.Plan, step.ChannelPlan = nil, plan.Steps
	}
	return step
}

// nameStages spare uploading, and perhaps building, an image that a store would not let us list.
func (d *delivery) nameStages() []stage {
	return d.stages("name", func(ctx context.Context, s store, img catalog.Image) (Step, error) {
		snapshot, err := s.observe(ctx, img.Name)
		return Step{Result: Unchanged, Detail: "the name may be used"}, cmp.Or(err, snapshot.CheckName(img.Name))
	})
}

func (d *delivery) publishStages() []stage { return d.stages("publish", d.publish) }

func (d *delivery) publish(ctx context.Context, s store, img catalog.Image) (Step, error) {
	record, err := d.built(img)
	if err == nil && s.Cloud != "" {
		err = d.askChannel(ctx, record, false)
	}
	if err != nil {
		return Step{}, err
	}
	plan, err := s.PlanPublish(ctx, d.dir(img), record)
	plan, err = d.apply(ctx, s, plan, err)
	return d.step(s, plan), err
}

// promoteStages can also plan for images that are yet to be published.
func (d *delivery) promoteStages(approve approver, unpublished bool) []stage {
	return d.stages("promote", func(ctx context.Context, s store, img catalog.Image) (Step, error) {
		approval, err := approve(ctx, img)
		if err == nil && s.Cloud != "" {
			err = d.askChannel(ctx, approval.Image, !d.to.Rollback)
		} else if err == nil {
			if _, err = glance.Describe(approval.Image); err != nil {
				err = fmt.Errorf("no follower's cloud could take it: %w", err)
			}
		}
		if err != nil {
			return Step{}, err
		}
		return d.list(ctx, s, s.PlanPromote, lifecycle.Promotion{
			Dir: d.dir(img), Approval: approval, EOL: d.endOfLife(img), Terms: d.required(img).TermsMetBy(approval),
			Rollback: d.to.Rollback, Unpublished: unpublished,
		})
	})
}

// list plans a promotion and applies it. In a channel, that joins the batch for the next index.
func (d *delivery) list(
	ctx context.Context, s store, decide func(context.Context, lifecycle.Promotion) (lifecycle.Plan, error),
	p lifecycle.Promotion,
) (Step, error) {
	var in *batch
	if s.Channel != "" {
		if hasName(d.slow, p.Approval.Image.Name) && !d.to.DryRun {
			defer d.finish(ctx, s)
		}
		d.promoting.RLock()
		defer d.promoting.RUnlock()
		in = d.batch
	}
	plan, err := decide(ctx, p)
	plan, err = d.apply(ctx, s, plan, err)
	step := d.step(s, plan)
	if err == nil {
		step.batch = in
	}
	return step, err
}

// askChannel keeps a cloud from taking what the channel beside it has revoked, or may have, or has left behind.
func (d *delivery) askChannel(ctx context.Context, img artifact.Image, forwardOnly bool) error {
	if d.to.Channel == nil {
		return nil
	}
	snapshot, err := d.stores[len(d.stores)-1].observe(ctx, img.Name)
	if err != nil {
		return fmt.Errorf("there is no telling what the channel has revoked: %w", err)
	}
	if err = snapshot.CheckRevoked(img.SHA256); err == nil && forwardOnly {
		err = snapshot.CheckRollback(img)
	}
	if err != nil {
		return fmt.Errorf("in the channel %s, %w", d.to.Channel, err)
	}
	return nil
}

// observe takes a channel that has no index yet for an empty one. A store reads each index only once.
func (s store) observe(ctx context.Context, name string) (lifecycle.Snapshot, error) {
	snapshot, err := s.Observe(ctx, name)
	if errors.Is(err, channel.ErrNoIndex) {
		err = nil
	}
	return snapshot, err
}

// endOfLife is the catalog's date, or else the compatibility table's, or else empty.
func (p *Pipeline) endOfLife(img catalog.Image) string {
	end := img.EOL
	if end.IsZero() {
		end, _ = p.table.EndOfLife(img.Series)
	}
	if end.IsZero() {
		return ""
	}
	return end.Format(time.DateOnly)
}

// finish has a store do what is left. Only by that do a channel's promotions take effect.
func (d *delivery) finish(ctx context.Context, s store) *batch {
	d.promoting.Lock()
	defer d.promoting.Unlock()
	b := &batch{}
	if s.Channel != "" {
		b, d.batch = d.batch, b
	}
	if b.err = context.Cause(ctx); b.err == nil {
		b.plan, b.err = s.PlanFinish(ctx)
	}
	b.plan, b.err = d.apply(ctx, s, b.plan, b.err)
	return b
}

// deliver runs the stages, and finishes in each store. An index's steps go to the first image that it changes.
func (d *delivery) deliver(ctx context.Context, stages ...stage) Report {
	report := d.run(ctx, stages...)
	for _, s := range d.stores {
		if b := d.finish(ctx, s); s.Cloud != "" && ctx.Err() == nil {
			report.unfinished = errors.Join(report.unfinished, b.err)
			if b.err == nil && len(b.plan.Steps) > 0 {
				d.noteRepairs(ctx, s.Cloud, b.plan.Steps)
			}
		}
	}
	for _, unchanged := range []bool{false, true} {
		for _, image := range report.Images {
			i := slices.IndexFunc(image.Steps, func(step Step) bool { return step.batch != nil })
			if i >= 0 && (image.Steps[i].Result == Unchanged) == unchanged {
				step, b := &image.Steps[i], image.Steps[i].batch
				if len(b.plan.Steps) > 0 {
					step.Result = d.step(store{}, b.plan).Result
				}
				step.Detail, step.ChannelPlan = b.plan.Detail, append(step.ChannelPlan, b.plan.Steps...)
				b.plan.Steps = nil
				step.fail(cmp.Or(b.plan.Refused[image.Name], b.err))
			}
		}
	}
	return report
}

// noteRepairs tells of the steps that a cloud takes on other builds than those in the report.
func (d *delivery) noteRepairs(ctx context.Context, cloud string, steps []lifecycle.Step) {
	if !d.to.DryRun {
		progress.Noticef(ctx, "%s: updated the records of other builds (%d)", cloud, len(steps))
		return
	}
	progress.Noticef(ctx, "%s: would update the records of other builds (%d)", cloud, len(steps))
	for _, step := range steps {
		progress.Infof(ctx, "%s: would %s", cloud, step)
	}
}
