package release

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/build/packer"
	"github.com/nodekiln/nodekiln/internal/check/smoke"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/internal/store/glance"
	"github.com/nodekiln/nodekiln/internal/trust/gate"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
)

// Release is what all the stages together need.
type Release struct {
	Smoke  smoke.Options // for QEMU
	Signer *sign.Signer
	// Trusted may have signed the channel's index, and the image in it to upgrade from.
	Trusted sign.Keys
	Target  Target
	// KeepRevoked is for a run that nobody watches: an OS refresh need not mend what a name was revoked for.
	KeepRevoked bool

	// Admit, if set, may object to the runners that the catalog demands.
	Admit func([]artifact.Runner) error
	// Open returns another runner than QEMU. It is called only for one that has work to do.
	Open func(context.Context, artifact.Runner, *glance.Cloud) (smoke.Options, error)
	// SmokeCloud is where those test. Nil means the first of the target's clouds.
	SmokeCloud *glance.Cloud

	trials map[artifact.Runner]Trial // of the runners that preflight has opened
}

// admit goes by the whole catalog, so that one command line serves any selection from it.
func (r Release) admit(p *Pipeline) error {
	images := p.images
	if p.catalog != nil {
		images = slices.Concat(images, p.catalog.Images())
	}
	if r.Admit == nil {
		return nil
	}
	return r.Admit(p.runners(images))
}

// ground returns the cloud that tests and, unless that is only borrowed, its place among the target's.
func (r Release) ground() (g Ground, index int) {
	g = Ground{Cloud: r.SmokeCloud, Upload: r.Target.Upload}
	index = slices.IndexFunc(r.Target.Clouds, func(c *glance.Cloud) bool {
		return g.Cloud == nil || c.SamePlace(g.Cloud.Session)
	})
	if g.Borrowed = index < 0; !g.Borrowed {
		g.Cloud = cmp.Or(g.Cloud, r.Target.Clouds[index])
	}
	return g, index
}

// Release runs the stages in order, skipping what is done.
func (p *Pipeline) Release(ctx context.Context, r Release) (Report, error) {
	if err := r.admit(p); err != nil {
		return Report{}, err
	}
	if p.buildsAny() {
		if err := p.catalog.CheckFiles(p.images); err != nil {
			return Report{}, err
		}
	}
	l, err := p.lockIfAny()
	if err != nil {
		return Report{}, err
	}
	todo, held, err := p.lessWhatIsListed(ctx, r, l, p.outstanding(ctx, l, r.Smoke))
	if err != nil {
		return Report{}, err
	}
	r.trials, err = p.preflight(ctx, r, todo)
	if err = errors.Join(err, p.canScan()); err == nil {
		err = p.prepareScan(ctx, r.Target.DryRun)
	}
	if err != nil {
		return Report{}, err
	}
	if l == nil && p.buildsAny() && !r.Target.DryRun {
		// A partial lock will do: the images that it does not cover then fail by themselves.
		locked, err := p.Lock(ctx, lock.Options{})
		if !locked.Written && err != nil {
			return Report{}, err
		} else if err != nil {
			progress.Warnf(ctx, "%v", err)
		}
		progress.Noticef(ctx, "wrote %s; keep it with the catalog", locked.File)
	}
	d := p.deliverTo(r.Target)
	d.slow = todo.tests(artifact.Runners()...)
	return d.conclude(ctx, held, d.deliver(ctx, d.heeding(held, d.releaseStages(r, todo))...)), nil
}

// work is what the images have ahead of them.
type work struct {
	build   []catalog.Image
	restate []catalog.Image // their disks stay, and only image.json changes
	smoke   map[artifact.Runner][]catalog.Image
}

// tests returns the images that any of the runners has to test.
func (w work) tests(runners ...artifact.Runner) []catalog.Image {
	return slices.Concat(slice.Map(runners, func(on artifact.Runner) []catalog.Image { return w.smoke[on] })...)
}

func (p *Pipeline) outstanding(ctx context.Context, l *lock.Lock, onHost smoke.Options) work {
	todo := work{smoke: map[artifact.Runner][]catalog.Image{}}
	for _, img := range p.images {
		record, err := p.built(img)
		there, builds := err == nil && l != nil && p.hasDisk(img, record), false
		switch {
		case p.keeps(img) || there && p.upToDate(ctx, img, l)(record.BuildKey):
		case there && p.sameDisk(ctx, img, l, record):
			todo.restate = append(todo.restate, img)
			record.Suites, record.Glance = img.Owed(), img.Glance()
		default:
			todo.build, builds = append(todo.build, img), true
		}
		for _, on := range p.runnersOf(img) {
			asked := smoke.Options{On: on}
			if on == artifact.QEMU {
				asked = onHost
			}
			if builds || !p.passed(asked, img, record) {
				todo.smoke[on] = append(todo.smoke[on], img)
			}
		}
	}
	return todo
}

func (p *Pipeline) sameDisk(ctx context.Context, img catalog.Image, l *lock.Lock, record artifact.Image) bool {
	in, err := l.For(img)
	return err == nil && p.builderOf(img).SameDisk(ctx, img, in, record)
}

// OnlyRecord is the detail of a build that would leave the disk as it is.
const OnlyRecord = "only " + artifact.ImageFile + " changes"

// releaseStages is the order of a release. In a dry run, each stage says what it would do.
//
// A runner in a cloud needs the candidate there, so that cloud gets it early. No other store does until it has passed.
func (d *delivery) releaseStages(r Release, todo work) []stage {
	approve := d.gate(r.Signer.Keys(), gate.Waiver{})
	checked := func(ctx context.Context, l *lock.Lock, img catalog.Image, in lock.Inputs) (Step, error) {
		if d.to.DryRun && hasName(todo.restate, img.Name) {
			return Step{Result: Planned, Detail: OnlyRecord}, nil
		} else if d.to.DryRun {
			return plannedIf(hasName(todo.build, img.Name)), nil
		}
		// The smoke test would find this out only after the build.
		if err := l.CheckAddons(img); err != nil && gate.AddonSuites(img, img.Smoke) != nil {
			return Step{}, err
		}
		return d.build(ctx, l, img, in)
	}
	build, signing := d.withInputs("build", checked), d.signStage(r.Signer)
	listing := append(d.publishStages(), d.promoteStages(approve, false)...)
	runners := d.runners(d.images)
	inCloud := slice.Without(runners, []artifact.Runner{artifact.QEMU})
	awaited := todo.tests(inCloud...)
	ground, first := r.ground()
	var early []stage
	if len(awaited) > 0 && !ground.Borrowed {
		early = []stage{listing[first].onlyFor(awaited, "it has no test to pass there")}
		early[0].vital, early[0].ahead = true, d.uploadAhead(ground.Cloud, awaited)
	}
	for i, cloud := range r.Target.Clouds {
		listing[i].ahead = d.uploadAhead(cloud, slice.Filter(todo.smoke[artifact.QEMU], lacksName(awaited)))
	}
	again := signing
	if d.to.DryRun {
		if l, _ := d.lockIfAny(); l == nil {
			build = build.plannedFor(d.images, "after writing "+d.lockPath())
		}
		restated := slices.Concat(todo.restate, slice.Filter(d.images, d.hasOldSBOM))
		changed := slices.Concat(todo.build, restated)
		signing.run = func(ctx context.Context, img catalog.Image) (Step, error) {
			// Signing would end the refusal, unless that is for want of a test.
			_, refusal := approve(ctx, img)
			stale := refusal != nil && !hasName(awaited, img.Name) || !sign.Current(d.dir(img))
			return plannedIf(stale || hasName(slices.Concat(changed, todo.smoke[artifact.QEMU]), img.Name)), nil
		}
		again = again.plannedOnlyFor(awaited, "")
		// The stages before would clear what the gate has against an image.
		hoped := func(ctx context.Context, img catalog.Image) (artifact.Approval, error) {
			approval, err := approve(ctx, img)
			if err != nil {
				approval.Image, err = d.built(img)
			}
			return approval, err
		}
		listing = append(d.publishStages(), d.promoteStages(hoped, true)...)
		for i, s := range listing {
			if listing[i] = s.plannedFor(todo.build, "once it is built"); s.name == "promote" {
				listing[i] = listing[i].plannedFor(restated, "once its record is written")
			}
		}
		if early != nil {
			early[0].run = listing[first].onlyFor(awaited, "").run
			listing[first] = listing[first].onlyFor(slice.Filter(d.images, lacksName(awaited)), "")
		}
	}

	stages := append(d.nameStages(), d.renewingSBOM(d.sparingAdopted(build), d.to.DryRun))
	stages = append(stages, d.scanStages(todo)...) // a refusal then costs no boot
	if slices.Contains(runners, artifact.QEMU) {
		stages = append(stages, d.testStage(r, artifact.QEMU, todo))
	}
	stages = append(append(stages, signing), early...)
	for _, on := range inCloud {
		stages = append(stages, d.testStage(r, on, todo))
	}
	if len(awaited) > 0 {
		stages = append(stages, again.onlyFor(awaited, ""))
	}
	return append(stages, listing...)
}

// testStage is one runner's part in a release.
func (d *delivery) testStage(r Release, on artifact.Runner, todo work) stage {
	switch ground, _ := r.ground(); {
	case d.to.DryRun && on != artifact.QEMU && ground.Cloud != nil:
		where := "in " + ground.Cloud.Name()
		if ground.Borrowed {
			where += " (from a copy that is deleted afterwards)"
		}
		return smokeOn(on).plannedOnlyFor(todo.smoke[on], where)
	case d.to.DryRun:
		return smokeOn(on).plannedOnlyFor(todo.smoke[on], "")
	case on == artifact.QEMU: // an older image that is built meanwhile can make a further test due
		demands := func(img catalog.Image) bool { return slices.Contains(d.runnersOf(img), on) }
		trial := Trial{Options: r.Smoke, Channel: r.Target.Channel, Keys: r.Trusted}
		return d.smokeStage(trial, true).onlyFor(slice.Filter(d.images, demands), "it needs no test under QEMU")
	}
	trial := r.trials[on]
	trial.On = on
	return d.smokeStage(trial, true).onlyFor(todo.smoke[on], "no test is due there")
}

func lacksName(images []catalog.Image) func(catalog.Image) bool {
	return func(img catalog.Image) bool { return !hasName(images, img.Name) }
}

// onlyFor leaves all other images as they are.
func (s stage) onlyFor(images []catalog.Image, why string) stage {
	run := s.run
	s.run = func(ctx context.Context, img catalog.Image) (Step, error) {
		if !hasName(images, img.Name) {
			return Step{Result: Unchanged, Detail: why}, nil
		}
		return run(ctx, img)
	}
	return s
}

func (s stage) plannedOnlyFor(images []catalog.Image, detail string) stage {
	return s.plannedFor(images, detail).onlyFor(images, "")
}

// plannedFor is for a dry run, in which some images lack what the stage would look at.
func (s stage) plannedFor(images []catalog.Image, when string) stage {
	run := s.run
	s.run = func(ctx context.Context, img catalog.Image) (Step, error) {
		if hasName(images, img.Name) {
			return Step{Result: Planned, Detail: when}, nil
		}
		return run(ctx, img)
	}
	return s
}

func plannedIf(needed bool) Step {
	if needed {
		return Step{Result: Planned}
	}
	return Step{Result: Unchanged}
}

// Sign signs each image, and the evidence that it has so far.
func (p *Pipeline) Sign(ctx context.Context, signer *sign.Signer) (Report, error) {
	return p.run(ctx, p.signStage(signer)), nil
}

func (p *Pipeline) signStage(signer *sign.Signer) stage {
	return stage{name: "sign", run: func(ctx context.Context, img catalog.Image) (Step, error) {
		if _, err := p.built(img); err != nil {
			return Step{}, err
		}
		written, err := signer.Sign(ctx, p.dir(img))
		for i, path := range written {
			name := strings.TrimPrefix(filepath.Base(path), img.Name+".")
			written[i] = strings.TrimSuffix(name, artifact.SignatureSuffix)
		}
		return Step{Result: doneIf(len(written) > 0), Detail: strings.Join(written, ", ")}, err
	}}
}

// preflight finds, all at once, what would stop a release only after the long work. It opens the runners with work.
func (p *Pipeline) preflight(ctx context.Context, r Release, todo work) (map[artifact.Runner]Trial, error) {
	trials := map[artifact.Runner]Trial{}
	if len(todo.smoke) == 0 {
		return trials, nil
	}
	errs := []error{checkSpace(p.needs(todo.build), freeSpace), p.checkBuilders(ctx, todo.build)}
	ground, _ := r.ground()
	for _, on := range artifact.InOrder(slices.Collect(maps.Keys(todo.smoke))) {
		options, err := r.open(ctx, on, ground.Cloud)
		if err == nil {
			trials[on], err = Trial{Options: options, Ground: ground}, p.canTest(options, todo.smoke[on])
		}
		errs = append(errs, err)
	}
	if ground.Borrowed && ground.Cloud != nil && len(todo.tests(artifact.Nova, artifact.CAPO)) > 0 {
		errs = append(errs, ground.Cloud.Preflight(ctx, ground.Upload, ""))
	}
	if r.Target.Channel != nil {
		// Planning verifies the index that a promotion would build on.
		if _, err := r.Target.Channel.Store(r.Target.Index).PlanRenew(ctx); !errors.Is(err, channel.ErrNoIndex) {
			errs = append(errs, err)
		}
	}
	for _, cloud := range r.Target.Clouds {
		errs = append(errs, cloud.Preflight(ctx, r.Target.Upload, r.Target.Visibility))
	}
	return trials, errors.Join(errs...)
}

func (r Release) open(ctx context.Context, on artifact.Runner, cloud *glance.Cloud) (smoke.Options, error) {
	switch {
	case on == artifact.QEMU:
		return r.Smoke, nil
	case cloud == nil:
		return smoke.Options{}, Usage(fmt.Errorf("the catalog's smoke_runners has %s, which tests in a cloud; "+
			"name one with --smoke-cloud, or release to one with --cloud", on))
	}
	return r.Open(ctx, on, cloud)
}

// canTest names what a runner lacks for the images.
func (p *Pipeline) canTest(o smoke.Options, images []catalog.Image) error {
	lacking := smoke.Preflight(o, suitesOf(images, nil)...)
	for _, img := range images {
		record := img.Glance()
		if built, err := p.built(img); err == nil && p.keeps(img) {
			record = built.Glance
		}
		if err := cmp.Or(o.Contradicts(record), o.CanBoot(record)); err != nil {
			return errors.Join(lacking, fmt.Errorf("%s: %w", img.Name, err))
		}
	}
	return lacking
}

// need is room that a folder must have.
type need struct {
	dir, flag string
	bytes     int64
}

// needs estimates from the default image. Extra content needs more.
func (p *Pipeline) needs(images []catalog.Image) []need {
	const mib = 1 << 20
	const perImage, perRawImage, perRelease, perJob, perGuest = 700 * mib, 1600 * mib, 800 * mib, 4096 * mib, 1024 * mib
	tests := min(int64(max(1, p.config.Jobs)), roomOn(artifact.QEMU).size)
	out, cache := need{p.config.Out, "--out", 0}, need{p.config.Fetch.Cache, "--cache", tests * perGuest}
	releases := map[string]bool{}
	for _, img := range images {
		releases[img.Kubernetes] = true
		if img.Format == "raw" {
			out.bytes += perRawImage
		} else {
			out.bytes += perImage
		}
	}
	cache.bytes += int64(len(releases))*perRelease + int64(min(len(images), max(1, p.config.Jobs)))*perJob
	return []need{out, cache}
}

// space is the free room on one file system.
type space struct {
	device string
	free   int64
}

func checkSpace(needs []need, measure func(dir string) (space, error)) error {
	wanted := map[string]int64{}
	for _, n := range needs {
		s, err := measure(n.dir)
		if err != nil {
			return fmt.Errorf("%s %s: %w", n.flag, n.dir, err)
		}
		if wanted[s.device] += n.bytes; wanted[s.device] > s.free {
			return fmt.Errorf("the file system of %s has %s free, and this release needs about %s there; "+
				"make room (see `nodekiln cache`), or choose another %s",
				n.dir, progress.Bytes(s.free), progress.Bytes(wanted[s.device]), n.flag)
		}
	}
	return nil
}

// freeSpace looks at dir, or at the folder in which it would be made.
func freeSpace(dir string) (space, error) {
	var file unix.Stat_t
	err := unix.Stat(dir, &file)
	if parent := filepath.Dir(dir); errors.Is(err, fs.ErrNotExist) && parent != dir {
		return freeSpace(parent)
	}
	var system unix.Statfs_t
	if err == nil {
		err = unix.Statfs(dir, &system)
	}
	return space{fmt.Sprint(file.Dev), int64(system.Bavail * uint64(system.Bsize))}, err
}

// checkBuilders finds the programs and files that building the images would lack.
func (p *Pipeline) checkBuilders(ctx context.Context, images []catalog.Image) (err error) {
	byPacker := slices.DeleteFunc(slices.Clone(images), func(img catalog.Image) bool { return img.Packer == nil })
	if len(byPacker) < len(images) {
		err = p.builder.Check(ctx)
	}
	if len(byPacker) > 0 {
		_, lacking := packer.Version(ctx)
		err = errors.Join(err, lacking)
	}
	for _, img := range byPacker {
		if _, bad := packer.NewRecipe(ctx, img, lock.Inputs{}); bad != nil {
			return errors.Join(err, fmt.Errorf("%s: %w", img.Name, bad))
		}
	}
	return err
}
