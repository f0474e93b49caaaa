package pipeline

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/nodekiln/nodekiln/internal/artifact"
	"github.com/nodekiln/nodekiln/internal/catalog"
	"github.com/nodekiln/nodekiln/internal/glance"
	"github.com/nodekiln/nodekiln/internal/lock"
	"github.com/nodekiln/nodekiln/internal/progress"
	"github.com/nodekiln/nodekiln/internal/sign"
	"github.com/nodekiln/nodekiln/internal/smoke"
)

// Release is what all the stages together need.
type Release struct {
	Smoke  smoke.Options
	Signer *sign.Signer
	Target Target
}

// Release runs the stages in order, skipping what is done.
func (p *Pipeline) Release(ctx context.Context, r Release) (Report, error) {
	if err := p.catalog.CheckFiles(p.images); err != nil {
		return Report{}, err
	}
	l, err := lock.Load(p.lockPath())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return Report{}, err
	}
	todo := p.outstanding(ctx, l, r.Smoke)
	if err := p.preflight(ctx, r, todo); err != nil {
		return Report{}, err
	}
	if r.Target.DryRun {
		return p.run(ctx, p.previewStages(r, l, todo)...), nil
	}
	if l == nil {
		if l, err = p.firstLock(ctx); err != nil {
			return Report{}, err
		}
	}
	return p.run(ctx, slices.Concat(
		nameStages(r.Target),
		[]stage{withInputs("build", l, p.build), p.smokeStage(r.Smoke, true), p.signStage(r.Signer)},
		p.publishStages(r.Target),
		p.promoteStages(r.Target, r.Signer.Keys(), ""),
	)...), nil
}

// firstLock goes on with a partial lock: the images that it does not cover then fail by themselves.
func (p *Pipeline) firstLock(ctx context.Context) (*lock.Lock, error) {
	locked, err := p.Lock(ctx, lock.Options{})
	if !locked.Written && err != nil {
		return nil, err
	}
	if err != nil {
		progress.Warnf(ctx, "%v", err)
	}
	progress.Infof(ctx, "wrote %s; keep it with the catalog", locked.File)
	return p.loadLock()
}

// work is the images that have long stages ahead of them.
type work struct{ build, smoke []catalog.Image }

func (p *Pipeline) outstanding(ctx context.Context, l *lock.Lock, options smoke.Options) work {
	var todo work
	for _, img := range p.images {
		record, err := p.built(img)
		current := err == nil && l != nil && p.hasDisk(img, record)
		if current {
			in, err := l.For(img)
			current = err == nil && p.builder.Current(ctx, img, in, record)
		}
		if !current {
			todo.build = append(todo.build, img)
		}
		if !current || !p.passedOn(options, img, record) {
			todo.smoke = append(todo.smoke, img)
		}
	}
	return todo
}

// nameStages spare uploading, and perhaps building, an image that a cloud would not let us list.
func nameStages(to Target) []stage {
	var stages []stage
	for _, cloud := range to.Clouds {
		stages = append(stages, stage{"name", cloud.Name(), func(ctx context.Context, img catalog.Image) (Step, error) {
			return Step{Result: Unchanged, Detail: "free, or ours"}, cloud.CheckName(ctx, img.Name)
		}})
	}
	return stages
}

// previewStages say what Release would do. Only for an image that is built can they ask the cloud.
func (p *Pipeline) previewStages(r Release, l *lock.Lock, todo work) []stage {
	among := func(images []catalog.Image) func(catalog.Image) bool {
		return func(img catalog.Image) bool {
			return slices.ContainsFunc(images, func(other catalog.Image) bool { return other.Name == img.Name })
		}
	}
	unbuilt, untested := among(todo.build), among(todo.smoke)
	stages := []stage{
		{name: "build", run: func(_ context.Context, img catalog.Image) (Step, error) {
			if l == nil {
				return Step{Result: Planned, Detail: "after writing " + p.lockPath()}, nil
			}
			_, err := l.For(img)
			return plannedIf(unbuilt(img)), err
		}},
		{name: "smoke", run: func(_ context.Context, img catalog.Image) (Step, error) { return plannedIf(untested(img)), nil }},
		{name: "sign", run: func(ctx context.Context, img catalog.Image) (Step, error) {
			_, err := sign.Gate(ctx, p.dir(img), r.Signer.Keys(), "")
			signed := err == nil && sign.Current(p.dir(img))
			return plannedIf(untested(img) || !signed), nil
		}},
	}
	promotions := r.Target.each("promote", func(ctx context.Context, cloud *glance.Cloud, img catalog.Image) (glance.Plan, error) {
		return p.previewPromote(ctx, cloud, img, r)
	})
	for _, s := range slices.Concat(p.publishStages(r.Target), promotions) {
		stages = append(stages, stage{s.name, s.cloud, func(ctx context.Context, img catalog.Image) (Step, error) {
			if unbuilt(img) {
				return Step{Result: Planned, Detail: "once it is built"}, nil
			}
			return s.run(ctx, img)
		}})
	}
	return append(nameStages(r.Target), stages...)
}

func (p *Pipeline) previewPromote(ctx context.Context, cloud *glance.Cloud, img catalog.Image, r Release) (glance.Plan, error) {
	publish, err := p.planPublish(ctx, cloud, img, r.Target)
	if err != nil {
		return glance.Plan{}, err
	}
	cleared, err := sign.Gate(ctx, p.dir(img), r.Signer.Keys(), "")
	if err != nil {
		// The stages before would mend that.
		cleared = artifact.Clearance{}
		if cleared.Image, err = p.built(img); err != nil {
			return glance.Plan{}, err
		}
	}
	return cloud.PlanPromoteAfter(ctx, publish, cleared, r.Target.Visibility)
}

func plannedIf(needed bool) Step {
	if needed {
		return Step{Result: Planned}
	}
	return Step{Result: Unchanged}
}
