package glance

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nodekiln/nodekiln/internal/client/capi"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/driver"
)

// planTidying makes a plan of the step that each record needs, if any. That is decided again just before it is taken.
func (inv *Inventory) planTidying(needs func(record) (Step, bool)) Plan {
	p := newPlan(inv.view, artifact.Image{})
	for _, r := range inv.records {
		if s, ok := needs(r); ok {
			s.ImageID, s.Name, s.SHA256 = r.ID, r.Name, r.sha256()
			p.Steps = append(p.Steps, s)
		}
	}
	p.tidies, p.check = true, func(s *Step, _ view, r record) error {
		now, ok := needs(r)
		if !ok || now.Action != s.Action {
			return errSkip
		}
		s.Why, s.Change = now.Why, now.Change
		return nil
	}
	return p
}

// PlanRepair finds the builds that carry their name though they are not usable, those that have lost our tag,
// and those with traits that fit hosts lack. It makes no request. Each command that changes a cloud ends with it.
func (inv *Inventory) PlanRepair() Plan {
	return inv.planTidying(func(r record) (Step, bool) { return r.repairStep(inv.project) })
}

func (r record) repairStep(project string) (Step, bool) {
	var change Change
	switch noted := artifact.State(r.Properties[propState]); {
	case r.ours(project):
		change.AddTags, change.Remove = []string{managedTag}, r.unmatchedTraits()
		if noted == artifact.Candidate || noted == artifact.Revoked {
			change.Hidden = new(true)
		}
	case r.Owner != project || !r.displaced():
		return Step{}, false
	}
	change = change.neededBy(r).renaming(r)
	why := "only the usable build may be found as " + r.Name
	if change.Name == "" && change.Hidden == nil {
		why = r.Name + " has lost the tag " + managedTag
		if len(change.Remove) > 0 {
			why = r.Name + " requires traits that Haswell and Broadwell hosts do not report"
		}
	}
	return Step{Action: Update, Why: why, Change: change}, !change.empty()
}

// PlanSweep finds which of our candidates are stale, and which pins have lapsed. It makes no request.
// Call it after PlanFollow: it leaves the images that were wanted to their own plans.
func (inv *Inventory) PlanSweep(options Options) Plan {
	inv.mu.Lock()
	wanted := slices.Clone(inv.wanted)
	inv.mu.Unlock()
	return inv.planTidying(func(r record) (Step, bool) {
		namesake, succeeded := false, false
		for _, w := range wanted {
			img := w.Approval.Image
			if img.Name == r.Name && img.SHA256 == r.sha256() || !r.ours(inv.project) {
				return Step{}, false
			}
			namesake, succeeded = namesake || img.Name == r.Name, succeeded || w.succeeds(r)
		}
		if why := r.abandoned(options.timeout(), namesake); why != "" {
			return Step{Action: Delete, Why: "a candidate for " + r.Name + ": " + why}, r.ours(inv.project)
		}
		// Superseding a build ends its pin, so only other names are left.
		why, unpin := r.Name+" is no longer pinned", Change{Remove: []string{propPinned}}
		return Step{Action: Update, Why: why, Change: unpin}, r.pinnedBySync() && !namesake && succeeded
	})
}

// abandoned says why a candidate has to go, if it does. One that publish has finished may await promote for ever.
func (r record) abandoned(timeout time.Duration, rebuilt bool) string {
	// This is how long a finished import waits for the sync that began it, which may run with other settings.
	const unclaimed = 7 * 24 * time.Hour
	candidate := r.Properties[propState] == string(artifact.Candidate) && r.state() == artifact.Candidate
	switch {
	case !candidate || !r.Hidden || r.Protected || r.revoked():
		return ""
	case r.Status != statusActive:
		return r.stale(timeout)
	case r.origin() == "":
		return ""
	case rebuilt && r.idle > timeout:
		return "another build is wanted under that name"
	case r.idle > unclaimed && r.failedHere() == nil: // only this record keeps those bytes from being listed
		return fmt.Sprintf("no run has wanted it for %d days", r.idle/(24*time.Hour))
	}
	return ""
}

// succeeds reports whether this is what the record's source now offers for its series, OS and variant.
func (w Wanted) succeeds(r record) bool {
	img, id := w.Approval.Image, r.identity()
	sameSource := (w.Origin.OSISM != nil) == (r.Properties[propOrigin] != "") &&
		w.Origin.Channel == r.Properties[propChannel]
	return sameSource && img.InLine(id)
}

// Survey reads every image that our project can see, and Magnum's and CAPO's templates. It changes nothing.
func (c *Cloud) Survey(ctx context.Context, m capi.Management) (driver.Survey, error) {
	s := driver.Survey{Cloud: c.name, Project: c.project, Admin: c.Admin()}
	// Templates come first, so that one made meanwhile does not seem to lack its image.
	s.Templates, s.Magnum, s.Unanswered = c.KubernetesTemplates(ctx)
	use := sync.OnceValue(func() usage { return c.usage(ctx, m) })
	if m != nil {
		s.References, s.Unread, s.Projects = use().references, use().unread, use().projects()
	}
	var all []record
	inSight := map[string]bool{}
	for _, filter := range []url.Values{
		{"os_hidden": {"true"}, "visibility": {"all"}, "member_status": {"all"}},
		{"os_hidden": {"false"}, "visibility": {"all"}, "member_status": {"all"}},
		{"os_hidden": {"true"}}, {"os_hidden": {"false"}}, // the listings that a lookup by name goes through
	} {
		records, err := c.query(ctx, filter)
		if err != nil {
			return s, c.blame(err)
		}
		for _, r := range records {
			inSight[r.ID] = inSight[r.ID] || !filter.Has("visibility")
		}
		all = merge(all, records)
	}
	for _, r := range all {
		img := r.forDoctor(inSight[r.ID])
		if img.Copy {
			img.Revoked = revocationOfOriginal(all, r)
		}
		if img.Revoked != "" {
			img.Users, img.Doubt = use().usersOf(r), use().doubt(view{}, r, true)
		}
		if img.Listed && r.ours(c.project) {
			img.Unfetchable = c.unfetchable(ctx, r)
		}
		s.Images = append(s.Images, img)
	}
	return s, nil
}

func (r record) forDoctor(inSight bool) driver.Image {
	img := driver.Image{
		Record: r.forDrivers(), Alias: r.alias, Owner: r.Owner, Status: r.Status, Visibility: string(r.Visibility),
		Hidden: r.Hidden, Listed: inSight && !r.Hidden, Fallback: inSight && r.Hidden && r.alias == "",
		Size: r.Size, VirtualSize: r.VirtualSize, Tags: r.Tags,
		Copy: slices.ContainsFunc(r.Tags, func(tag string) bool { return strings.HasPrefix(tag, artifact.CopyTag) }),
	}
	if r.Format == "raw" {
		img.VirtualSize = max(r.VirtualSize, r.Size)
	}
	if r.ours(r.Owner) {
		img.State, img.Untagged, img.Revoked = r.state(), r.untagged, r.Properties[propRevoked]
	}
	s, _ := r.repairStep(r.Owner)
	img.Misnamed = r.alias == "" && s.Change.Name != ""
	return img
}

// Repair describes the step as doctor does.
func (s Step) Repair(cloud string) driver.Repair {
	repair := driver.Repair{Cloud: cloud, ImageID: s.ImageID, Name: s.Name}
	if s.Change.Name != "" {
		repair.Edits = append(repair.Edits, driver.Edit{Property: "name", From: s.Name, To: s.Change.Name})
	}
	if s.Change.Hidden != nil {
		repair.Edits = append(repair.Edits, driver.Edit{Property: "os_hidden", From: "false", To: "true"})
	}
	for _, tag := range s.Change.AddTags {
		repair.Edits = append(repair.Edits, driver.Edit{Property: "tag", To: tag})
	}
	return repair
}

// Repair makes all of an image's edits in one request, unless one of those properties has changed since the audit.
func (c *Cloud) Repair(ctx context.Context, repair driver.Repair) error {
	r, err := c.get(ctx, repair.ImageID)
	if err != nil {
		return c.blame(err)
	}
	change, now := Change{Set: map[string]string{}}, r.forDrivers().Properties
	for _, e := range repair.Edits {
		switch {
		case r.Name != repair.Name || now[e.Property] != e.From && now[e.Property] != e.To:
			return c.blame(outdated(r.ID))
		case e.Property != "min_disk":
			change.Set[e.Property] = e.To
		default:
			if change.MinDisk, err = strconv.ParseInt(e.To, 10, 32); err != nil {
				return c.blame(err)
			}
		}
	}
	if err = c.patch(ctx, r, change); status(err) == http.StatusForbidden && r.Owner != c.project {
		err = fmt.Errorf("%w; it belongs to project %s, so only that project or an admin may repair it", err, r.Owner)
	}
	return c.blame(err)
}
