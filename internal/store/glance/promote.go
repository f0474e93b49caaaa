package glance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
)

// PlanPromote finds what it takes for the approved image to be the one listed under its name,
// once publish, which may be empty, has been applied.
func (c *Cloud) PlanPromote(ctx context.Context, publish Plan, to lifecycle.Promotion, as Visibility) (Plan, error) {
	v, err := c.observe(ctx, to.Approval.Image)
	if err != nil {
		return Plan{}, c.blame(err)
	}
	if !publish.Empty() {
		v = v.after(publish)
	}
	p, err := planPromote(v, to, as)
	if p.dir = to.Dir; err == nil {
		err = c.checkCertificate(ctx, p.outcome)
	}
	return p, c.blame(err)
}

// after returns the view as a publish will leave it.
func (v view) after(publish Plan) view {
	untouched := func(r record) bool { return r.ID != publish.outcome.ID && !publish.touches(r.ID) }
	v.records = append([]record{publish.outcome}, slice.Filter(v.records, untouched)...)
	return v
}

func planPromote(v view, to lifecycle.Promotion, as Visibility) (Plan, error) {
	want, err := Describe(to.Approval.Image)
	if err != nil {
		return Plan{}, err
	}
	want.addApproval(to.Approval)
	// Not in Describe: a channel's evidence may have an earlier key for these bytes, which sync would bring back.
	if key := to.Approval.Image.BuildKey; key != "" {
		want.Set[propBuildKey] = key
	}
	if to.Terms != "" {
		want.Set[propTerms], want.Set[propSHA512] = to.Terms, to.Approval.Image.SHA512
	}
	return planListing(v, to, want, as)
}

// planListing takes the step most likely to be refused, the visibility, before anything is hidden.
func planListing(v view, to lifecycle.Promotion, want Change, as Visibility) (Plan, error) {
	img, snapshot := to.Approval.Image, v.snapshot()
	target := append(v.copies(img), record{})[0]
	as, invalid := ParseVisibility(string(as))
	decided, err := snapshot.Promote(to, target.ID)
	if err = cmp.Or(invalid, err); err != nil {
		return Plan{}, err
	} else if target.ID == "" {
		return Plan{}, fmt.Errorf("there is no image %s with SHA-256 %s; run `nodekiln publish` first",
			img.Name, img.SHA256)
	} else if err := target.holds(img.File); err != nil {
		return Plan{}, fmt.Errorf("%w; run `nodekiln publish` again", err)
	} else if err := target.failedHere(); err != nil {
		return Plan{}, err
	}

	// The new image reaches the projects that the name reaches now.
	current, approved := target, target.Properties[propSmoke] != ""
	builds := snapshot.Named(img.Name)
	revoked := slices.IndexFunc(builds, func(b lifecycle.Build) bool { return b.WasListed })
	switch rivals, candidate := v.rivals(target), target.state() == artifact.Candidate; {
	// One that is listed without approval got there by a request that arrived after its rollback.
	case (target.state() != artifact.Usable || !approved) && len(rivals) > 0:
		current = rivals[0]
	case candidate && revoked >= 0: // the rebuild must reach those who lost the bad one
		current = v.record(builds[revoked].ID)
	case candidate && !approved:
		current.Visibility = Private
	}
	want.Visibility = cmp.Or(as, current.Visibility)

	p := newPlan(v, img)
	p.ImageID, p.State, p.outcome, p.decided = target.ID, artifact.Usable, want.appliedTo(target), decided
	p.preview, p.apply, p.check = !to.Approval.Holds(), (*Cloud).promote, checkPromotion(v.project, img, target.ID, nil)
	why := "record its signature and smoke test; visibility " + string(want.Visibility)
	if target.state() == artifact.Usable && approved {
		why = "its record differs from what is wanted"
	}
	p.add(Update, target.ID, why, repair(target, want))
	if want.Visibility == Shared {
		p.Steps = append(p.Steps, v.shareLike(current, target)...)
	}
	for _, c := range decided.Changes {
		if r := v.record(c.Build.ID); c.Op == lifecycle.OpHide {
			p.add(Hide, r.ID, c.Why, supersede(r))
		} else {
			change := listing(c.Build)
			change.Set[propOrder], change.Remove = strconv.FormatInt(c.Build.Order, 10), change.neededBy(r).Remove
			p.add(List, r.ID, c.Why, change)
		}
	}
	for _, r := range v.records {
		if r.Name == img.Name && !r.Hidden && !v.finds(r) && r.Visibility != Community {
			p.warn("project %s has an image of its own called %s (%s); "+
				"whoever sees both, as an admin does, must choose by ID", r.Owner, r.Name, r.ID)
		}
	}
	return p, nil
}

// shareLike returns the steps that give an image the members of the one whose place it takes.
func (v view) shareLike(before, r record) (steps []Step) {
	now := v.members[r.ID]
	for _, m := range v.members[before.ID] {
		invited := slices.ContainsFunc(now, func(n member) bool { return n.Project == m.Project })
		if !invited || m.Status == accepted && !slices.Contains(now, m) {
			steps = append(steps, Step{
				Action: Share, ImageID: r.ID, Project: m.Project, Accept: m.Status == accepted,
				Why: "project " + m.Project + " is a member of " + before.ID,
			})
		}
	}
	return steps
}

// listing returns the change that lists a build.
func listing(b lifecycle.Build) Change {
	change := toState(artifact.Usable)
	if b.StandsIn != "" {
		change.Set[propStandsIn] = b.StandsIn
	} else {
		change.Remove = []string{propStandsIn}
	}
	return change
}

// supersede leaves the visibility alone, so that the image still boots by ID, and keeps a revocation.
func supersede(r record) Change {
	change := toState(artifact.Superseded)
	if r.state() == artifact.Revoked {
		change.Set = nil
	}
	if r.pinnedBySync() {
		change.Remove = []string{propPinned}
	}
	if r.Properties[propStandsIn] != "" {
		change.Remove = append(change.Remove, propStandsIn)
	}
	return change
}

// checkPromotion makes sure that an image is still what the plan took it for.
// foreign has the stored hash of each image that the plan takes over or hides though it is not ours, by ID.
func checkPromotion(project string, img artifact.Image, id string, foreign map[string]string) checker {
	return func(s *Step, _ view, r record) error {
		if s.Action == Hide {
			s.Change = supersede(r) // it may have been revoked since
		}
		hash, yielded := foreign[r.ID]
		switch {
		case r.ID == id && (r.state() == artifact.Revoked || r.retired()):
		case !r.ours(project):
			if yielded && r.Owner == project && r.Name == img.Name && r.HashValue == hash {
				return nil
			}
		case r.ID != id || r.holds(img.File) == nil:
			return nil
		}
		return outdated(r.ID)
	}
}

var errOvertaken = errors.New("another run promoted this name at the same time")

// promote takes its steps back if one fails, or if a driver would not find what it should.
func (c *Cloud) promote(ctx context.Context, p *Plan) error {
	if p.Empty() {
		return nil
	}
	err := c.checkCertificate(ctx, p.outcome)
	if err == nil {
		err = c.run(ctx, p)
	}
	if err == nil {
		err = c.settle(ctx, *p)
	}
	if err != nil && !errors.Is(err, errOvertaken) {
		err = errors.Join(err, c.rollBack(ctx, p.undo))
	}
	return err
}

// settle looks the name up as a driver would, until it yields exactly one image. Racing runs can leave two or none.
func (c *Cloud) settle(ctx context.Context, p Plan) error {
	const rounds = 8
	for round := range rounds {
		v, err := c.lookUp(ctx, p.Name)
		if err = cmp.Or(err, v.snapshot().CheckForeign(p.Name)); err != nil {
			return err
		}
		switch found, r := v.found(p.Name), v.record(p.ImageID); {
		case v.finds(r) && r.Properties[propRevokedFrom] != "" && p.Lists():
			// Our request crossed the revocation, and overwrote its state.
			return errors.Join(fmt.Errorf("image %s was %w while it was being listed", r.ID, lifecycle.ErrRevoked),
				c.patch(ctx, r, toState(artifact.Revoked)))
		case len(found) == 1 && found[0].ID == p.ImageID:
			return c.confirm(ctx, p, r)
		case len(found) == 1:
			return fmt.Errorf("%w, and its image %s is now listed; to replace it, run this again with --rollback",
				errOvertaken, found[0].ID)
		case len(found) > 1:
			err = c.keepNewest(ctx, found)
		case round%3 < 2: // another run may be between hiding and listing
			err = host.Sleep(ctx, 500*time.Millisecond)
		default:
			err = c.take(ctx, &p, &Step{Action: List, ImageID: p.ImageID, Change: toState(artifact.Usable)})
		}
		if err != nil {
			return err
		}
	}
	return fmt.Errorf("looking up %s does not yield image %s alone; is something else changing these images?",
		p.Name, p.ImageID)
}

// undoing takes one step back.
type undoing struct {
	ImageID   string
	Change    Change
	wasHidden bool
}

// rollBack stops at the first failure: going on could list a second image under the name.
func (c *Cloud) rollBack(ctx context.Context, undo []undoing) error {
	ctx, cancel := cleanup(ctx)
	defer cancel()
	for _, s := range slices.Backward(undo) {
		if err := c.takeBack(ctx, s); err != nil && !errors.Is(err, errGone) {
			return fmt.Errorf("the rollback failed too, so the name may have no image until this runs again: %w", err)
		}
	}
	return nil
}

func (c *Cloud) takeBack(ctx context.Context, undo undoing) error {
	r, err := c.get(ctx, undo.ImageID)
	if err != nil || r.markedRevoked() || r.retired() {
		return err
	}
	if undo.wasHidden && !r.Hidden && undo.Change.Hidden == nil {
		return nil // another run has listed it, and it needs its approval
	}
	if r.Hidden && undo.Change.Hidden != nil && !*undo.Change.Hidden {
		// Another run may have listed its own image meanwhile.
		if v, err := c.lookUp(ctx, r.Name); err != nil || len(v.found(r.Name)) > 0 {
			return err
		}
	}
	return c.patch(ctx, r, undo.Change)
}
