package release

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/internal/store/channel"
)

// wish is the build that a release would make of an image, as far as that can be told without making it.
type wish struct {
	name string
	// current and sameDisk judge a build key, and asked a build's terms.
	current, sameDisk, asked func(string) bool
	// built is the digest of the disk, if out/ has it. The stages then refuse those very bytes, and no others.
	built                 string
	rollback, keepRevoked bool
}

// reply is what one store says to a wish. Only one of its fields is set.
type reply struct {
	listed  lifecycle.Build
	lack    string
	refusal error
}

// in decides whether a store has the build, lacks it, or would not take it.
func (w wish) in(s snapshot) reply {
	if err := s.CheckName(w.name); err != nil {
		return reply{refusal: err}
	}
	sameDisk := func(b lifecycle.Build) bool { return w.sameDisk(b.BuildKey) }
	listed, usable := slice.Find(s.builds(w.name, Usable), sameDisk)
	switch {
	case w.keepRevoked && s.standing(w.name) == Revoked:
		return reply{refusal: fmt.Errorf("each of its builds was %w; take it out of the catalog or, once other inputs "+
			"mend its fault, release it without --keep-revoked", lifecycle.ErrRevoked)}
	case !usable && w.built == "":
		if err := w.barredBy(s.Snapshot, slice.Filter(s.Named(w.name), sameDisk)); err != nil {
			return reply{refusal: err}
		}
		fallthrough
	case !usable:
		return reply{lack: "no build of these inputs is listed"}
	case !w.current(listed.BuildKey):
		return reply{lack: "it is listed with other properties, drivers or suites"}
	case listed.Smoke != artifact.Passed:
		return reply{lack: "it is listed without having passed its test"}
	case !w.asked(listed.Terms):
		return reply{lack: "it is not known to have passed the test and the scan that the catalog asks for now"}
	case cmp.Or(w.built, listed.SHA256) != listed.SHA256:
		return reply{lack: "it is listed with other bytes than were built here"}
	}
	return reply{listed: listed}
}

// barredBy goes by the inputs, since another host's tools may make other bytes of them, which no store would know.
func (w wish) barredBy(s lifecycle.Snapshot, earlier []lifecycle.Build) error {
	if b, revoked := slice.Find(earlier, lifecycle.Build.IsRevoked); revoked {
		return fmt.Errorf("these inputs gave build %s, which was %w (%s); change the catalog or the lock, "+
			"or take that back with `nodekiln revoke --undo`",
			b.Ref(), lifecycle.ErrRevoked, cmp.Or(b.Revoked, "deactivated in Glance"))
	}
	for _, b := range earlier {
		again := artifact.Image{Identity: b.Identity, File: artifact.File{SHA256: b.SHA256}, Built: b.Built}
		if !w.rollback && !b.Deleted && s.CheckRollback(again) != nil {
			return fmt.Errorf("these inputs gave build %s, which was superseded; is this checkout stale? "+
				"To go back to it, give --rollback", b.Ref())
		}
	}
	return nil
}

// holding is what the destinations together have of an image that would otherwise be built or tested.
type holding struct {
	refusals map[Place]error
	// wanted is set if some place lacks the image. If not, keep has the listed build, unless every place refuses.
	wanted bool
	keep   lifecycle.Promotion
	// older is set if it is built all the same, for another image to upgrade from.
	older bool
}

func (h holding) kept() bool { return !h.wanted && h.keep.Approval.Image.SHA256 != "" }

// lessWhatIsListed takes out of the work each image that no destination lacks. It returns holdings by name.
func (p *Pipeline) lessWhatIsListed(
	ctx context.Context, r Release, l *lock.Lock, todo work,
) (work, map[string]holding, error) {
	// The stores are not the delivery's own, in whose channel a plan stages its promotion.
	held, stores := map[string]holding{}, r.Target.stores()
	if l == nil || len(stores) == 0 {
		return todo, held, nil
	}
	for _, img := range p.images {
		due := hasName(todo.tests(artifact.Runners()...), img.Name) && !hasName(todo.restate, img.Name)
		if !due || p.keeps(img) || r.Smoke.Contradicts(img.Glance()) != nil {
			continue
		}
		h, err := p.ask(progress.About(ctx, img.Name), r, stores, img, p.wishFor(ctx, r, l, img, todo))
		if err != nil {
			return todo, nil, err
		}
		held[img.Name] = h
	}
	unwanted := func(img catalog.Image) bool { h, asked := held[img.Name]; return asked && !h.wanted }
	for on, images := range todo.smoke {
		todo.smoke[on] = slices.DeleteFunc(images, unwanted)
	}
	maps.DeleteFunc(todo.smoke, func(_ artifact.Runner, images []catalog.Image) bool { return len(images) == 0 })
	alive := slice.Filter(p.images, func(img catalog.Image) bool { return !unwanted(img) || held[img.Name].kept() })
	needed, err := olderOf(ctx, todo.smoke[artifact.QEMU], alive, stores[len(stores)-1])
	for _, img := range slice.Filter(needed, unwanted) {
		h := held[img.Name]
		h.older = true
		held[img.Name] = h
	}
	todo.build = slices.DeleteFunc(todo.build, func(img catalog.Image) bool {
		return unwanted(img) && !held[img.Name].older
	})
	return todo, held, err
}

func (p *Pipeline) wishFor(ctx context.Context, r Release, l *lock.Lock, img catalog.Image, todo work) wish {
	w := wish{name: img.Name, current: p.upToDate(ctx, img, l), rollback: r.Target.Rollback}
	w.asked, w.keepRevoked = p.required(img).Asks, r.KeepRevoked
	w.sameDisk = func(key string) bool { return p.sameDisk(ctx, img, l, artifact.Image{BuildKey: key}) }
	if record, err := p.built(img); err == nil && !hasName(todo.build, img.Name) {
		w.built = record.SHA256
	}
	return w
}

// ask puts a wish to each store. The channel, which is the last, goes first: what it bars, no cloud beside it takes.
func (p *Pipeline) ask(ctx context.Context, r Release, stores []store, img catalog.Image, w wish) (holding, error) {
	h := holding{refusals: map[Place]error{}}
	for _, s := range slices.Backward(stores) {
		builds, err := s.observe(ctx, img.Name)
		if err != nil {
			return h, err
		}
		answer := w.in(snapshot{s.Place, builds})
		if answer.refusal != nil && s.Channel != "" && builds.CheckName(img.Name) == nil {
			for _, cloud := range stores {
				h.refusals[cloud.Place] = fmt.Errorf("in %s, %w", s.describe(), answer.refusal)
			}
			return h, nil
		} else if answer.refusal != nil {
			h.refusals[s.Place] = answer.refusal
			continue
		}
		if b := answer.listed; answer.lack == "" && cmp.Or(h.keep.Approval.Image.SHA256, b.SHA256) != b.SHA256 {
			answer.lack = "it is listed with other bytes than in the other places"
		} else if answer.lack == "" {
			h.keep = p.keeping(img, b, r.Signer.Keys().String())
			if _, err := s.PlanKeep(ctx, h.keep); errors.Is(err, lifecycle.ErrNeedsImage) {
				answer.lack = err.Error()
			} else if p.hasFailed(img, b.SHA256) { // any other error is for that place's own stage to report
				answer.lack = "it is listed, but " + p.config.Out + " has a failed test of it"
			}
		}
		if answer.lack != "" {
			h.wanted = true
			progress.Infof(ctx, "%s: %s", s.Label(), answer.lack)
		}
	}
	return h, nil
}

// keeping describes a listed build by the catalog, which its build key bears out.
func (p *Pipeline) keeping(img catalog.Image, b lifecycle.Build, signer string) lifecycle.Promotion {
	record := artifact.Image{
		Identity: img.Identity(), File: artifact.File{SHA256: b.SHA256, Size: b.Size}, Built: b.Built,
		Glance: img.Glance(), Drivers: img.Drivers, SBOMSchema: evidence.SBOMSchema,
	}
	if img.Packer != nil {
		record.Adopted = &artifact.Adoption{}
	} else {
		record.VirtualSize = img.DiskSize
	}
	return lifecycle.Promotion{Approval: artifact.Approval{Image: record, Key: signer}, EOL: p.endOfLife(img)}
}

// hasFailed reports whether the image's folder knows anything against some bytes.
func (p *Pipeline) hasFailed(img catalog.Image, sha256 string) bool {
	failures, err := p.dir(img).Failures(sha256)
	if result, _ := p.dir(img).Smoke(); result.SHA256 == sha256 {
		failures = failures.After(result)
	}
	return err != nil || len(failures) > 0
}

// olderOf returns the candidates from which the tested images must upgrade, since no channel offers one.
func olderOf(ctx context.Context, tested, candidates []catalog.Image, last store) (needed []catalog.Image, _ error) {
	var inChannel []artifact.Identity
	if tested = slice.Filter(tested, upgrades); len(tested) > 0 && last.Channel != "" {
		builds, err := last.Observe(ctx)
		if err != nil && !errors.Is(err, channel.ErrNoIndex) {
			return nil, err
		}
		inChannel = offered([]snapshot{{last.Place, builds}})
	}
	for _, img := range tested {
		_, offered := predecessor(img.Identity(), inChannel, func(id artifact.Identity) artifact.Identity { return id })
		if older, ok := predecessor(img.Identity(), candidates, catalog.Image.Identity); ok && !offered {
			needed = append(needed, older)
		}
	}
	return needed, nil
}
