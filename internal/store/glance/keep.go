package glance

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
)

// PlanKeep implements lifecycle.Destination. It puts back what the record has lost, and gives it the visibility.
func (s *Store) PlanKeep(ctx context.Context, to lifecycle.Promotion) (lifecycle.Plan, error) {
	var p Plan
	v, err := s.Cloud.named(ctx, to.Approval.Image.Name)
	if err == nil {
		p, err = planKeep(v, to.Approval, s.Visibility, s.Upload.Stores)
	}
	if err == nil {
		err = s.Cloud.checkCertificate(ctx, p.outcome)
	}
	if err != nil {
		return lifecycle.Plan{}, s.Cloud.blame(err)
	}
	return s.plan(p), s.Cloud.CheckRights(ctx, p, "", !s.DryRun)
}

func planKeep(v view, wanted artifact.Approval, as Visibility, stores []string) (Plan, error) {
	img, found := wanted.Image, v.found(wanted.Image.Name)
	if len(found) != 1 || !found[0].ours(v.project) || found[0].sha256() != img.SHA256 ||
		found[0].state() != artifact.Usable || found[0].Status != statusActive {
		return Plan{}, fmt.Errorf("build %.12s is not the one listed, so %w", img.SHA256, lifecycle.ErrNeedsImage)
	}
	r := found[0]
	img.SHA512 = r.Properties[propSHA512]
	if key := r.Properties[propKey]; key != wanted.Key {
		return Plan{}, fmt.Errorf("it is signed by %.200q, so %w", key, lifecycle.ErrNeedsImage)
	} else if missing := r.lacks(stores); len(missing) > 0 {
		return Plan{}, fmt.Errorf("it is not in %s, so %w", strings.Join(missing, ", "), lifecycle.ErrNeedsImage)
	} else if err := r.holds(img.File); err != nil {
		return Plan{}, fmt.Errorf("%v, so %w", err, lifecycle.ErrNeedsImage) //nolint:errorlint // only a reason
	}
	img.Built, img.VirtualSize = cmp.Or(r.built(), r.Created), cmp.Or(img.VirtualSize, r.VirtualSize, r.MinDisk<<30)
	want, err := Describe(img)
	if err != nil {
		return Plan{}, err
	}
	want.Visibility = cmp.Or(as, r.Visibility)
	p := newPlan(v, img)
	p.ImageID, p.State, p.outcome = r.ID, artifact.Usable, want.appliedTo(r)
	p.check = func(_ *Step, _ view, now record) error {
		if now.state() != artifact.Usable || !now.ours(v.project) {
			return outdated(now.ID)
		}
		return nil
	}
	p.add(Update, r.ID, "its record differs from what is wanted", repair(r, want))
	return p, nil
}
