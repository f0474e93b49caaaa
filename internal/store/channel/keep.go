package channel

import (
	"context"
	"fmt"
	"slices"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
)

// PlanKeep implements lifecycle.Destination. The entry is staged as it is, so PlanFinish
// still moves the series' end of life, takes in the options and renews the index.
func (s *Store) PlanKeep(ctx context.Context, p lifecycle.Promotion) (lifecycle.Plan, error) {
	img := p.Approval.Image
	return s.plan(ctx, func(ctx context.Context, d *draft) error {
		e, listed := slice.Find(d.base.Current(), Entry{Identity: img.Identity, File: img.File}.is)
		if !listed {
			return fmt.Errorf("build %s is no longer listed, so %w", short(img.SHA256), lifecycle.ErrNeedsImage)
		}
		held, err := d.storage.list(ctx, e.folder())
		lost := func(f EvidenceFile) bool { return held[e.beside(f.Name)] == 0 }
		switch {
		case err != nil:
			return d.blame(e.folder(), err)
		case held[e.Path] != e.Size || slices.ContainsFunc(e.Evidence, lost):
			return fmt.Errorf("its folder has lost a file, so %w", lifecycle.ErrNeedsImage)
		case e.Key != p.Approval.Key:
			return fmt.Errorf("it is signed by %s, so %w", e.Key, lifecycle.ErrNeedsImage)
		case e.SBOMSchema < img.SBOMSchema:
			return fmt.Errorf("its SBOM is of an earlier kind, so %w", lifecycle.ErrNeedsImage)
		}
		e.EOL = p.EOL
		kept := promotion{Entry: e, stored: true}
		d.enter(kept)
		d.Staged, d.Detail = len(d.changes) > 0, fmt.Sprintf("in index %d", d.base.Number)
		s.stage(img.Name, &kept)
		return nil
	})
}

// PlanRenewIfDue is PlanRenew for an index that is past half its time. With any other, or none, it has no steps.
func (s *Store) PlanRenewIfDue(ctx context.Context) (lifecycle.Plan, error) {
	return s.plan(ctx, func(ctx context.Context, d *draft) error {
		if !d.dueForRenewal() {
			return nil
		}
		d.renew()
		return d.seal(ctx)
	})
}

func (d *draft) dueForRenewal() bool {
	return d.base.Number > 0 && d.base.Expires.Sub(d.now) < d.validity()/2
}
