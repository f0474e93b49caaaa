package release

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/Masterminds/semver/v3"

	"github.com/nodekiln/nodekiln/internal/app/source"
	"github.com/nodekiln/nodekiln/internal/base/finding"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/internal/store/glance"
	"github.com/nodekiln/nodekiln/internal/trust/gate"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
)

// Trial says how images are tested.
type Trial struct {
	smoke.Options
	Suites []string // none: the required ones
	Ground          // for any runner but QEMU
	// Channel may have the image to upgrade from, signed by one of Keys.
	Channel *channel.Channel
	Keys    sign.Keys
}

// Ground is the cloud in which candidates are tested.
type Ground struct {
	Cloud *glance.Cloud
	// Borrowed is set if the images are not to stay there. Each is then uploaded for its test, and deleted after it.
	Borrowed bool
	Upload   glance.Options
}

// Smoke boots each image into a cluster, whether or not it has passed before.
func (p *Pipeline) Smoke(ctx context.Context, t Trial) (Report, error) {
	if err := smoke.Preflight(t.Options, suitesOf(p.images, t.Suites)...); err != nil {
		return Report{}, err
	}
	return p.run(ctx, p.smokeStage(t, false)), nil
}

// smokeStage can keep a record that has passed.
func (p *Pipeline) smokeStage(t Trial, keep bool) stage {
	s, room := smokeOn(t.Name()), roomOn(t.Name())
	s.needsOlder, s.long = keep && t.Cloud == nil, t.Cloud == nil
	s.run = func(ctx context.Context, img catalog.Image) (Step, error) {
		record, err := p.built(img)
		if err != nil {
			return Step{}, err
		}
		if keep && p.passed(t.Options, img, record) {
			return Step{Result: Unchanged, Detail: "these bytes have passed"}, nil
		}
		leave, err := room.enter(ctx, t.suitesFor(img, record))
		if err != nil {
			return Step{}, err
		}
		defer leave()
		var result artifact.Smoke
		err = t.withCandidate(ctx, p.dir(img), record, func() (err error) {
			result, err = p.boot(ctx, img, record, t)
			return err
		})
		if result = result.Under(t.Name()); err != nil {
			return Step{Checks: result.Checks}, err
		}
		passed := len(slice.Filter(result.Checks, func(c artifact.Check) bool { return c.Result == artifact.Passed }))
		detail := fmt.Sprintf("%d checks passed under %s", passed, result.Conditions.Accelerator)
		if t.Cloud != nil {
			detail = fmt.Sprintf("%d checks passed in %s", passed, t.Cloud.Name())
		}
		if n := len(result.SideLoaded); n > 0 {
			detail += fmt.Sprintf(", with %d side-loaded images", n)
		}
		return Step{Result: Done, Detail: detail, Checks: result.Checks}, nil
	}
	return s
}

// smokeOn is a runner's stage, short of its work.
func smokeOn(runner artifact.Runner) stage {
	if runner == artifact.QEMU {
		return stage{name: "smoke"}
	}
	return stage{name: "smoke", runner: runner}
}

func (t Trial) suitesFor(img catalog.Image, record artifact.Image) []string {
	if len(t.Suites) > 0 {
		return t.Suites
	}
	return t.Name().Owes(slices.Concat(slice.Map(record.Suites, artifact.Unqualified), img.Smoke))
}

// boot gathers what the suites need, and runs them.
func (p *Pipeline) boot(
	ctx context.Context, img catalog.Image, record artifact.Image, t Trial,
) (artifact.Smoke, error) {
	work, err := scratch.New(ctx, t.Cache, "older")
	if err != nil {
		return artifact.Smoke{}, err
	}
	defer work.Remove()
	test := smoke.Test{KubeletArgs: img.Testing.KubeletArgs, CPUAllow: img.Testing.CPUAllow}
	test.Suites, test.SiteChecks = t.suitesFor(img, record), img.Testing.Checks
	if t.Cloud != nil {
		test.Candidate = func(ctx context.Context) (string, error) { return t.Cloud.Candidate(ctx, record, "") }
	} else if len(img.Testing.Addons) > 0 {
		err = p.addAddons(ctx, &test, img)
	}
	if err == nil && slices.Contains(test.Suites, artifact.UpgradeSuite) {
		test.Older, err = p.older(ctx, record.Identity, t, work.Path)
	}
	if err != nil {
		return artifact.Smoke{}, err
	}
	dir := p.dir(img)
	test.Prechecks = append(test.Prechecks, smoke.Inspection(dir.Disk(record), t.Cache, record, test.CPUAllow)...)
	t.SideLoad = smoke.SideLoad{Fetch: p.config.Fetch, Repository: img.ImageRepository}
	if record.Adopted != nil {
		t.SideLoad.Lock = p.lockIfReadable(ctx)
	}
	return smoke.Run(ctx, dir, test, t.Options)
}

// addAddons puts `check addon` first. Add-ons that it refuses need no images, which may be what the lock lacks.
func (p *Pipeline) addAddons(ctx context.Context, test *smoke.Test, img catalog.Image) error {
	checker, err := p.Addons()
	if err == nil {
		test.Addons, err = checker.Sources(ctx, img)
	}
	if err != nil {
		return err
	}
	var unavailable error
	if together := gate.AddonSuites(img, test.Suites); together != nil {
		test.Suites = slices.Concat(test.Suites, together)
		var fetched lock.FetchedAddons
		if fetched, unavailable = checker.Lock.Addons(ctx, p.client, img); unavailable == nil {
			test.AddonsSHA256, unavailable = checker.Lock.AddonsSHA256(img)
		}
		if len(fetched.Images) > 0 {
			test.AddonImages = fetched.WriteArchive
		}
	}
	precheck := func(ctx context.Context) (string, finding.List, error) {
		detail, found, err := checker.Precheck(ctx, img, test.Addons)
		if err == nil && found.Verdict(false) == nil {
			err = unavailable
		}
		return detail, found, err
	}
	test.Prechecks = []smoke.Precheck{{Name: "check-addon", Run: precheck}}
	return nil
}

// suitesOf returns the chosen suites or, with none, those that any of the images requires.
func suitesOf(images []catalog.Image, chosen []string) []string {
	if len(chosen) > 0 {
		return chosen
	}
	return slices.Concat(slice.Map(images, func(img catalog.Image) []string { return img.Smoke })...)
}

// required is what the catalog asks of the image's smoke record.
func (p *Pipeline) required(img catalog.Image) gate.Catalog {
	return gate.Catalog{Image: img, Lock: p.lockIfAny, Older: p.couldUpgrade}
}

// runnersOf returns the runners that the image must pass. An adopted one keeps those that it came in with.
func (p *Pipeline) runnersOf(img catalog.Image) []artifact.Runner {
	if record, err := p.built(img); err == nil && p.keeps(img) {
		return artifact.InOrder(slices.Concat(img.Runners(), artifact.RunnersOf(record.Suites)))
	}
	return img.Runners()
}

// runners returns those that any of the images must pass.
func (p *Pipeline) runners(images []catalog.Image) []artifact.Runner {
	return artifact.InOrder(slices.Concat(slice.Map(images, p.runnersOf)...))
}

// passed reports whether the built bytes need no test on a runner, with any firmware and disk bus that were asked for.
func (p *Pipeline) passed(asked smoke.Options, img catalog.Image, record artifact.Image) bool {
	return p.required(img).Passed(asked.Name(), p.dir(img), record) && asked.Contradicts(record.Glance) == nil
}

// older finds the image to upgrade from in out/, or else in the channel. It is nil if the catalog has no older series.
func (p *Pipeline) older(ctx context.Context, next artifact.Identity, t Trial, work string) (*runner.Source, error) {
	here := imagesIn(p.config.Out)
	if img, ok := predecessor(next, slices.DeleteFunc(slices.Clone(here), p.isBroken), identityOf); ok {
		dir := artifact.In(p.config.Out, img.Name)
		return &runner.Source{Disk: dir.Disk(img), Image: img}, dir.CheckDisk(ctx, img)
	}
	if older, err := p.download(ctx, next, t, work); older != nil || err != nil {
		return older, err
	}
	if broken, ok := predecessor(next, here, identityOf); ok {
		// Otherwise one image's failure would spare the next its test.
		return nil, fmt.Errorf("%s, to upgrade from, has failed its own smoke test; fix that first, or give --channel",
			broken.Name)
	}
	return nil, p.missOlder(next)
}

// missOlder is the error for an older image that is merely absent. It is nil if the catalog has no older series.
func (p *Pipeline) missOlder(next artifact.Identity) error {
	to, err := semver.NewVersion(next.Kubernetes)
	if err != nil || p.catalog == nil {
		return err
	}
	const none = `the suite "upgrade" has no older image to start from`
	images := p.catalog.Images()
	if older, ok := predecessor(next, images, catalog.Image.Identity); ok {
		return fmt.Errorf("%s; run `nodekiln build %s`, or give a --channel that has it", none, older.Name)
	}
	earlier := func(img catalog.Image) bool { return artifact.CompareVersions(img.Series, next.Series()) < 0 }
	if !slices.ContainsFunc(images, earlier) {
		return nil
	}
	return fmt.Errorf("%s: the catalog has an older series, but no image of %d.%d for this variant and CPU; add one, "+
		"give a --channel that has one, or take the suite out of this image's smoke", none, to.Major(), to.Minor()-1)
}

// couldUpgrade objects to a smoke test that found nothing to upgrade from, where there is something, or should be.
func (p *Pipeline) couldUpgrade(next artifact.Identity) error {
	if _, ok := predecessor(next, imagesIn(p.config.Out), identityOf); ok {
		return fmt.Errorf(`the suite "upgrade" had no older image to start from, and %s has one now; %s`,
			p.config.Out, artifact.SmokeAgain)
	}
	if err := p.missOlder(next); err != nil {
		return fmt.Errorf("%w; then %s", err, artifact.SmokeAgain)
	}
	return nil
}

func identityOf(img artifact.Image) artifact.Identity { return img.Identity }

// download trusts the channel only as far as sync would.
func (p *Pipeline) download(ctx context.Context, next artifact.Identity, t Trial, work string) (*runner.Source, error) {
	if t.Channel == nil {
		return nil, nil
	}
	index, err := t.Channel.Latest(ctx, t.Keys)
	if err != nil && !errors.Is(err, channel.ErrNoIndex) {
		return nil, err
	}
	entry, ok := predecessor(next, index.Current(), func(e channel.Entry) artifact.Identity { return e.Identity })
	if !ok {
		return nil, nil
	}
	from := source.Source{Channel: t.Channel, Keys: t.Keys, Cache: p.config.Fetch.Cache}
	offer, dir := source.Offer{Entry: entry}, artifact.Dir(work)
	approval, err := from.Approve(ctx, offer)
	if err == nil {
		_, err = from.Disk(offer).Download(ctx, approval.Image, dir)
	}
	if err != nil {
		return nil, fmt.Errorf("getting %s, to upgrade from: %w", entry.Name, err)
	}
	return &runner.Source{Disk: dir.Disk(approval.Image), Image: approval.Image}, nil
}

// imagesIn returns the images in out/, whether or not the catalog still has them.
func imagesIn(out string) (images []artifact.Image) {
	folders, _ := os.ReadDir(out) // there may be none yet
	for _, folder := range folders {
		dir := artifact.In(out, folder.Name())
		img, err := dir.Image()
		if err != nil || img.Name != folder.Name() {
			continue
		}
		if _, err := os.Stat(dir.Disk(img)); err == nil {
			images = append(images, img)
		}
	}
	return images
}

func (p *Pipeline) isBroken(img artifact.Image) bool {
	result, _ := artifact.In(p.config.Out, img.Name).Smoke()
	return result.SHA256 == img.SHA256 && slices.ContainsFunc(result.Checks, func(c artifact.Check) bool {
		return artifact.Unqualified(c.Suite) == artifact.BaseSuite && c.Result == artifact.Failed
	})
}

// predecessor picks from the series before next's. It prefers the same variant to the default
// one, then the same OS, and then the newest patch.
func predecessor[T any](next artifact.Identity, offers []T, identify func(T) artifact.Identity) (best T, ok bool) {
	to, err := semver.NewVersion(next.Kubernetes)
	offers = slices.DeleteFunc(slices.Clone(offers), func(offer T) bool {
		id := identify(offer)
		from, bad := semver.NewVersion(id.Kubernetes)
		return err != nil || bad != nil || from.Minor()+1 != to.Minor() || id.CPU > next.CPU ||
			id.Variant != next.Variant && id.Variant != catalog.DefaultVariant
	})
	if len(offers) == 0 {
		return best, false
	}
	likeness := func(id artifact.Identity) int { return score(id.Variant == next.Variant, id.OS == next.OS) }
	return slices.MaxFunc(offers, func(first, second T) int {
		a, b := identify(first), identify(second)
		return cmp.Or(likeness(a)-likeness(b), artifact.CompareVersions(a.Kubernetes, b.Kubernetes))
	}), true
}
