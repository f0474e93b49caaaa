package pipeline

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/artifact"
	"github.com/nodekiln/nodekiln/internal/catalog"
	"github.com/nodekiln/nodekiln/internal/glance"
	"github.com/nodekiln/nodekiln/internal/progress"
)

// Result is how a stage ended for an image.
type Result string

// The results.
const (
	Done      Result = "done"
	Unchanged Result = "unchanged"
	Planned   Result = "planned" // a dry run found something to do
	Failed    Result = "failed"
	Skipped   Result = "skipped" // an earlier stage failed
)

// Report is what became of each image.
type Report struct {
	Images []ImageReport `json:"images"`
}

// ImageReport is what became of one image.
type ImageReport struct {
	artifact.Identity
	File   string `json:"file,omitempty"`
	SHA256 string `json:"sha256,omitempty"`
	Size   int64  `json:"size,omitempty"`
	Steps  []Step `json:"steps"`
}

// Step is one stage for one image and, where it has to do with one, one cloud.
type Step struct {
	Stage   string           `json:"stage"`
	Cloud   string           `json:"cloud,omitempty"`
	Result  Result           `json:"result"`
	Seconds float64          `json:"seconds"`
	Detail  string           `json:"detail,omitempty"`
	Error   string           `json:"error,omitempty"`
	ImageID string           `json:"image_id,omitempty"`
	Plan    []glance.Step    `json:"plan,omitempty"`
	Checks  []artifact.Check `json:"checks,omitempty"`
}

// Err names each image and stage that failed, and why.
func (r Report) Err() error {
	var errs []error
	for _, image := range r.Images {
		for _, step := range image.Steps {
			if step.Result == Failed {
				errs = append(errs, fmt.Errorf("%s: %s: %s", image.Name, step.Title(), step.Error))
			}
		}
	}
	return errors.Join(errs...)
}

// Title names the stage and its cloud.
func (s Step) Title() string {
	if s.Cloud == "" {
		return s.Stage
	}
	return s.Stage + " (" + s.Cloud + ")"
}

// stage does one thing to one image. Its Step needs only what the stage alone knows.
type stage struct {
	name, cloud string
	run         func(ctx context.Context, img catalog.Image) (Step, error)
}

// run takes every image through the stages. One image's failure does not stop another.
func (p *Pipeline) run(ctx context.Context, stages ...stage) Report {
	report := Report{Images: make([]ImageReport, len(p.images))}
	var group errgroup.Group
	group.SetLimit(max(1, p.config.Jobs))
	for i, img := range p.images {
		group.Go(func() error {
			report.Images[i] = p.runImage(progress.About(ctx, img.Name), img, stages)
			return nil
		})
	}
	_ = group.Wait() // failures are in the report
	return report
}

func (p *Pipeline) runImage(ctx context.Context, img catalog.Image, stages []stage) ImageReport {
	report := ImageReport{Identity: identity(img)}
	for _, s := range stages {
		step := Step{Result: Skipped}
		if !s.blockedBy(report.Steps) && ctx.Err() == nil {
			step = s.attempt(ctx, img)
		}
		step.Stage, step.Cloud = s.name, s.cloud
		report.Steps = append(report.Steps, step)
	}
	if record, err := p.built(img); err == nil {
		report.File, report.SHA256, report.Size = p.dir(img).Disk(record), record.SHA256, record.Size
	}
	return report
}

// blockedBy lets a failure in one cloud stop only that cloud's stages. The
// local ones stop when no cloud is left to work for.
func (s stage) blockedBy(before []Step) bool {
	failedIn := func(cloud string) bool {
		return slices.ContainsFunc(before, func(step Step) bool { return step.Result == Failed && step.Cloud == cloud })
	}
	if s.cloud != "" {
		return failedIn("") || failedIn(s.cloud)
	}
	return failedIn("") || len(before) > 0 && !slices.ContainsFunc(before, func(step Step) bool { return !failedIn(step.Cloud) })
}

func (s stage) attempt(ctx context.Context, img catalog.Image) Step {
	started := time.Now()
	step, err := s.run(ctx, img)
	if err != nil {
		step.Result, step.Error = Failed, err.Error()
	}
	step.Seconds = math.Round(time.Since(started).Seconds()*100) / 100
	return step
}

func doneIf(changed bool) Result {
	if changed {
		return Done
	}
	return Unchanged
}
