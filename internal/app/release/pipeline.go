// Package release is where the stages meet: it runs them in order, for each
// image that the catalog asks for, and reports what became of each.
package release

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/builder"
	"github.com/nodekiln/nodekiln/internal/base/finding"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/check/addons"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/compat"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
)

// Config says where a project's files are.
type Config struct {
	Catalog   string
	Out       string
	Selection catalog.Selection
	Fetch     fetch.Config
	Version   string        // of nodekiln
	Jobs      int           // images in work at once
	Table     *compat.Table // nil: the built-in one
	// KubernetesRoot is the trusted root for Kubernetes's own signatures. Empty means the public Sigstore's.
	KubernetesRoot string
	// GitHub is where a scan learns which patches an update would take.
	GitHub GitHub

	// WithAdopted also selects among the adopted images in Out that the catalog does not list.
	WithAdopted bool
	// CatalogOptional lets adopted images do without a catalog, if there is no such file.
	CatalogOptional bool
	// ReplaceAdopted lets a build take the place of an adopted image.
	ReplaceAdopted bool
}

// Pipeline works on the selected images of one catalog.
type Pipeline struct {
	config  Config
	catalog *catalog.Catalog // may be nil
	images  []catalog.Image
	client  *fetch.Client
	builder *builder.Builder
	table   *compat.Table
	// readLock gives every stage of a run the same lock, until Lock writes another.
	readLock func() (*lock.Lock, error)
	answers  *sync.Map // of once
	// newest is lock.Resolver.Newest, but in tests, which cannot sign an archive with a distribution's key.
	newest func(lock.Resolver, context.Context, *lock.Lock, catalog.Image) ([]inventory.Package, error)
}

// Open reads the catalog, unless its name is empty. It needs neither a lock nor the network.
func Open(ctx context.Context, config Config) (*Pipeline, error) {
	if config.Catalog == "" {
		return assemble(ctx, config, nil, nil)
	}
	c, images, err := config.choose()
	if err != nil {
		return nil, err
	}
	return assemble(ctx, config, c, images)
}

func assemble(ctx context.Context, config Config, c *catalog.Catalog, images []catalog.Image) (_ *Pipeline, err error) {
	table := config.Table
	if table == nil {
		if table, err = compat.Load(); err != nil {
			return nil, err
		}
	}
	vouched := func(containerd, kubernetes string) bool {
		runtime := compat.Component{Name: "containerd", Version: containerd}
		return table.Judge(runtime, compat.Cluster{Kubernetes: kubernetes}).Verdict == compat.Supported
	}
	if c != nil {
		for _, warning := range c.Warnings(time.Now(), vouched) {
			progress.Warnf(ctx, "%s", warning)
		}
	}
	client, err := fetch.New(config.Fetch)
	if err != nil {
		return nil, UsageError{err}
	}
	p := &Pipeline{config: config, catalog: c, images: images, client: client, table: table}
	p.answers, p.newest = new(sync.Map), lock.Resolver.Newest
	p.builder = p.newBuilder(config.Fetch.Cache)
	p.forgetLock()
	return p, nil
}

// UsageError means that nothing was tried, because the command was not given as it must be.
type UsageError struct{ error }

// Usage marks an error as a UsageError. It leaves nil as it is.
func Usage(err error) error {
	if err == nil {
		return nil
	}
	return UsageError{err}
}

func (e UsageError) Unwrap() error { return e.error }

func (p *Pipeline) newBuilder(cache string) *builder.Builder {
	return &builder.Builder{Cache: cache, Client: p.client, Version: p.config.Version, Catalog: p.checkout()}
}

func (p *Pipeline) checkout() catalog.Checkout {
	return catalog.Checkout{Catalog: p.config.Catalog, Lock: p.lockPath()}
}

// Images returns the selected images.
func (p *Pipeline) Images() []catalog.Image { return p.images }

// Addons returns what judges their add-ons.
func (p *Pipeline) Addons() (addons.Checker, error) {
	l, err := p.lockIfAny()
	return p.addonsBy(l), err
}

func (p *Pipeline) addonsBy(l *lock.Lock) addons.Checker {
	return addons.Checker{Client: p.client, Cache: p.config.Fetch.Cache, Table: p.table, Lock: l}
}

func (p *Pipeline) dir(img catalog.Image) artifact.Dir { return artifact.In(p.config.Out, img.Name) }

// built returns the record of an image, which must be the one that the catalog means.
func (p *Pipeline) built(img catalog.Image) (artifact.Image, error) {
	record, err := p.dir(img).Image()
	if errors.Is(err, fs.ErrNotExist) {
		return record, fmt.Errorf("there is no image in %s; run `nodekiln build` first", p.dir(img))
	}
	if want := img.Identity(); err == nil && record.Identity != want {
		remedy := "run `nodekiln build`"
		if record.Irreplaceable() {
			remedy = "adopt it again, or run `nodekiln build --replace-adopted`"
		}
		return record, fmt.Errorf("the catalog asks for %s, but %s holds %s; %s",
			describe(want), p.dir(img), describe(record.Identity), remedy)
	}
	return record, err
}

func hasName(images []catalog.Image, name string) bool {
	return slices.ContainsFunc(images, func(img catalog.Image) bool { return img.Name == name })
}

func describe(id artifact.Identity) string {
	return fmt.Sprintf("%s (Kubernetes %s, %s, %s)", id.Name, id.Kubernetes, id.OS, id.CPU)
}

// hasDisk is a quick look. The stages check the digest.
func (p *Pipeline) hasDisk(img catalog.Image, record artifact.Image) bool {
	disk, err := os.Stat(p.dir(img).Disk(record))
	return err == nil && disk.Size() == record.Size
}

// Result is how a stage ended for an image.
type Result string

// The results.
const (
	Done      Result = "done"
	Unchanged Result = "unchanged"
	Planned   Result = "planned" // a dry run found something to do
	Failed    Result = "failed"
	Skipped   Result = "skipped" // an earlier stage failed, or found the name retired
	Withheld  Result = "retired" // the name was pruned there, and stays so
)

// Report is what became of each image.
type Report struct {
	Images []ImageReport `json:"images"`
	// unfinished is the failure to repair a cloud's other records.
	unfinished error
}

// ImageReport is what became of one image.
type ImageReport struct {
	artifact.Identity
	File   string `json:"file,omitempty"`
	SHA256 string `json:"sha256,omitempty"`
	Size   int64  `json:"size,omitempty"`
	Steps  []Step `json:"steps"`
}

// Step is one stage for one image and, where it has to do with one, one cloud or channel.
type Step struct {
	Stage string `json:"stage"`
	// Runner is set for a smoke test in a cloud.
	Runner artifact.Runner `json:"runner,omitempty"`
	Place
	Result      Result           `json:"result"`
	Seconds     float64          `json:"seconds"`
	Detail      string           `json:"detail,omitempty"`
	Error       string           `json:"error,omitempty"`
	ImageID     string           `json:"image_id,omitempty"`
	Plan        []lifecycle.Step `json:"plan,omitempty"`
	ChannelPlan []lifecycle.Step `json:"channel_plan,omitempty"`
	Checks      []artifact.Check `json:"checks,omitempty"`

	batch *batch // of a promotion in a channel
	scope Place  // what its failure stops
}

// fail records an error, if there is one. A retired name is no failure.
func (s *Step) fail(err error) {
	if errors.Is(err, lifecycle.ErrRetired) {
		s.Result, s.Detail = Withheld, err.Error()
	} else if err != nil {
		s.Result, s.Error = Failed, err.Error()
	}
}

// Err names each image and stage that failed, and why. A failure that several stores share comes once.
func (r Report) Err() error {
	errs := []error{r.unfinished}
	for _, image := range r.Images {
		var failures finding.Shared[string]
		for _, step := range image.Steps {
			if step.Result == Failed {
				failures.Add(step.Title(), step.Error)
			}
		}
		for text, stages := range failures.All {
			errs = append(errs, fmt.Errorf("%s: %s: %s", image.Name, stages, text))
		}
	}
	return errors.Join(errs...)
}

// Title names the stage and its place.
func (s Step) Title() string {
	if where := cmp.Or(string(s.Runner), s.Label()); where != "" {
		return s.Stage + " (" + where + ")"
	}
	return s.Stage
}

// stage does one thing to one image. Its Step needs only what the stage alone knows.
type stage struct {
	name   string
	runner artifact.Runner
	Place
	// vital makes a stage in one place count as a local one, without which no place gets the image.
	vital bool
	// needsOlder makes an image that must pass the suite upgrade wait for those before it.
	needsOlder bool
	// long makes the later stages begin their work ahead, beside this one.
	long  bool
	ahead aheadFunc // may be nil
	run   func(ctx context.Context, img catalog.Image) (Step, error)
}

func (s stage) title() string { return Step{Stage: s.name, Runner: s.runner, Place: s.Place}.Title() }

// run takes every image through the stages. One image's failure does not stop another.
func (p *Pipeline) run(ctx context.Context, stages ...stage) Report {
	report := Report{Images: make([]ImageReport, len(p.images))}
	var group errgroup.Group
	group.SetLimit(max(1, p.config.Jobs))
	needsOlder := slices.ContainsFunc(stages, func(s stage) bool { return s.needsOlder })
	for i, img := range p.images {
		if needsOlder && i > 0 && p.images[i-1].Series != img.Series && slices.ContainsFunc(p.images[i:], upgrades) {
			_ = group.Wait()
		}
		group.Go(func() error {
			report.Images[i] = p.runImage(progress.About(ctx, img.Name), img, stages)
			return nil
		})
	}
	_ = group.Wait() // failures are in the report
	return report
}

func upgrades(img catalog.Image) bool { return slices.Contains(img.Smoke, artifact.UpgradeSuite) }

func (p *Pipeline) runImage(ctx context.Context, img catalog.Image, stages []stage) ImageReport {
	report := ImageReport{Identity: img.Identity()}
	due := func(s stage) bool { return !s.blockedBy(report.Steps) && ctx.Err() == nil }
	begun := make([]*headStart, len(stages))
	for i, s := range stages {
		step := Step{Result: Skipped}
		if due(s) {
			for j := i + 1; s.long && j < len(stages); j++ {
				if later := stages[j]; later.ahead != nil && begun[j] == nil && due(later) {
					begun[j] = later.startAhead(ctx, img)
				}
			}
			begun[i].await()
			step = s.attempt(ctx, img)
		}
		begun[i].end()
		step.Stage, step.Runner, step.Place, step.scope = s.name, s.runner, s.Place, s.scope()
		report.Steps = append(report.Steps, step)
	}
	if record, err := p.built(img); err == nil {
		report.File, report.SHA256, report.Size = p.dir(img).Disk(record), record.SHA256, record.Size
	}
	return report
}

func (s stage) scope() Place {
	if s.vital {
		return Place{}
	}
	return s.Place
}

// blockedBy lets a failure in one place stop only that place's stages. The
// local ones stop when no place is left to work for.
func (s stage) blockedBy(before []Step) bool {
	var here Place
	stopped := map[Place]bool{}
	for _, step := range before {
		stopped[step.scope] = stopped[step.scope] || step.Result == Failed || step.Result == Withheld
	}
	if stopped[here] || s.scope() != here {
		return stopped[here] || stopped[s.scope()]
	}
	delete(stopped, here)
	return len(stopped) > 0 && !slices.Contains(slices.Collect(maps.Values(stopped)), false)
}

func (s stage) attempt(ctx context.Context, img catalog.Image) Step {
	started := time.Now()
	step, err := s.run(progress.Stage(ctx, s.title()), img)
	if step.fail(err); s.vital && step.Result == Withheld { // for the other places' sake, which still want the image
		step.fail(fmt.Errorf("it cannot be tested here: %s; or name another cloud with --smoke-cloud", step.Detail))
		step.Detail = ""
	}
	step.Seconds = secondsSince(started)
	return step
}

func secondsSince(start time.Time) float64 { return math.Round(time.Since(start).Seconds()*100) / 100 }

func doneIf(changed bool) Result {
	if changed {
		return Done
	}
	return Unchanged
}
