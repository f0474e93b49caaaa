package glance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// PlanPublish decides what it takes for the cloud to hold the image in dir, which img describes.
func (c *Cloud) PlanPublish(ctx context.Context, dir artifact.Dir, img artifact.Image, options Options) (Plan, error) {
	t, err := builtTransfer(dir, img, options)
	if err != nil {
		return Plan{}, c.blame(err)
	}
	v, err := c.observe(ctx, img)
	if err != nil {
		return Plan{}, c.blame(err)
	}
	p, err := planBuilt(v, t)
	if err == nil && p.needsCapabilities() {
		if t.caps, err = c.capabilities(ctx, t.Options); err == nil {
			p, err = planBuilt(v, t)
		}
	}
	p.dir = dir
	return p, c.blame(err)
}

func planBuilt(v view, t transfer) (Plan, error) {
	if _, err := t.route(t.img.Format, otherFormat(t.img.Format)); err != nil {
		return Plan{}, err
	}
	return planPublish(v, t)
}

func planPublish(v view, t transfer) (Plan, error) {
	if err := v.snapshot().Admit(t.img); err != nil {
		return Plan{}, err
	}
	p := newPlan(v, t.img)
	p.apply, p.check = (*Cloud).publish, t.checker(v.project)
	var target record
	for _, r := range v.copies(t.img) {
		why, err := t.useless(r)
		switch {
		case errors.Is(err, errOtherBytes) && !t.built: // a fresh copy will supersede it
		case err != nil && target.ID == "":
			return Plan{}, err
		case why != "" && r.failedHere() != nil: // a copy in another format would not know of that
			return Plan{}, r.failedHere()
		case why != "":
			p.add(Delete, r.ID, why, Change{})
			// Or else runs that do not wait would try the same import for ever.
			if (r.imported || r.importTask != "") && !t.wrongFormat(r) {
				t.Method = DirectUpload
			}
		case target.ID == "":
			target = r
		}
	}

	var err error
	if target.Status != statusActive {
		target, err = p.addTransfer(v, &t, target)
	} else {
		target, err = p.addToStored(t, target)
	}
	if err != nil {
		return Plan{}, err
	}
	// image.json is not signed, so it may shape only a candidate. Promote repairs the others.
	var drift Change
	if want := t.want; (t.built || t.boots) && target.state() == artifact.Candidate {
		want.Set = maps.Clone(want.Set)
		want.Set[propState], want.Hidden = string(artifact.Candidate), new(true)
		if target.Properties[propSmoke] == "" { // or else a promote has begun, and has set it
			want.Visibility = Private
		}
		if !slices.Contains(want.AddTags, trialTag) { // it is to stay, so a killed run's mark would stay too
			want.Remove = slices.Concat(want.Remove, target.markKeys())
		}
		drift = repair(target, want)
	}
	p.add(Update, target.ID, "its record differs from "+artifact.ImageFile, drift)
	p.transfer, p.outcome, p.ImageID, p.State = t, drift.appliedTo(target), target.ID, target.state()
	return p, nil
}

// addToStored adds the steps for a record that has its bytes. It returns the record as they will leave it.
func (p *Plan) addToStored(t transfer, target record) (record, error) {
	if t.Native != nil && !target.nativelySigned() {
		p.warn("image %s has no Glance signature: one is set only before the bytes are stored", target.ID)
	}
	if t.convertedByGlance(target) && target.holds(t.img.File) != nil {
		p.add(Compare, target.ID, "Glance has converted it; convert the source here to compare hashes", Change{})
		target = Change{Set: presumed(target).notes()}.appliedTo(target)
	}
	return target, p.addCopy(t, target)
}

// addTransfer adds the steps that fill a record, which may not exist yet. It returns the record as they will leave it.
func (p *Plan) addTransfer(v view, t *transfer, target record) (_ record, err error) {
	if t.fresh, err = t.candidate(); err != nil {
		return record{}, err
	}
	action, how := Import, "by "+string(t.Method)
	if t.Method == DirectUpload {
		action, how = Upload, "the image"
		if size := t.load().Size; size > 0 {
			how = progress.Bytes(size)
		}
	}
	if len(t.Stores) > 0 {
		how += " into " + strings.Join(t.Stores, ", ")
	}
	id := cmp.Or(target.ID, v.freeID(t.img))
	if t.awaitsConversion() && (target.ID == "" || target.vacant() || !t.NoWait) {
		p.add(Convert, id, "to "+t.converted.File.Format+", in the cache folder", Change{})
	}
	switch {
	case target.ID == "":
		target = record{ID: id, Name: t.img.Name, Owner: v.project, Hidden: true, Visibility: Private}
		target = t.fresh.appliedTo(target)
		p.add(Create, target.ID, "as a hidden, private candidate", t.fresh)
		p.add(action, target.ID, how+", then compare Glance's hash", Change{})
	case target.vacant():
		p.add(action, target.ID, "it is queued: no bytes have arrived", Change{})
	case target.staged():
		p.add(Import, target.ID, "its bytes are staged", Change{})
	case !t.NoWait:
		p.add(Wait, target.ID, "it is "+target.Status+": another run has begun the transfer", Change{})
	}
	file := target.expected(t.img.File)
	target.Format = t.load().Format
	target.Status, target.Size, target.HashAlgo, target.HashValue = statusActive, file.Size, "sha256", file.SHA256
	return target, nil
}

// useless says why one of our records of the image has to go, if it does.
// One that was ever usable may have nodes running on it, and so is never deleted.
func (t transfer) useless(r record) (why string, err error) {
	if r.vacant() || r.filling() {
		switch {
		case r.vacant() && (!t.fits(r) || r.state() != artifact.Candidate):
			why = "it is empty, and was made for another transfer"
		case r.vacant() && !r.Hidden && !t.built:
			why = "it is listed, but empty"
		}
		return cmp.Or(r.stale(t.timeout()), why), nil
	}
	switch err := r.holds(t.img.File); {
	case t.wrongFormat(r) && r.state() == artifact.Candidate:
		return "it is " + r.Format + ", and raw is wanted", nil
	case t.wrongFormat(r):
		return "", fmt.Errorf("image %s %w: it is %s, and raw is wanted", r.ID, errOtherBytes, r.Format)
	case err == nil || r.unchecked(t.img.File) || t.convertedByGlance(r):
		return "", nil
	case r.state() == artifact.Candidate && (errors.Is(err, errOtherBytes) || r.Status != statusActive):
		return err.Error(), nil
	default:
		return "", fmt.Errorf("%w; it is left as it is", err)
	}
}

// checker lets a record be deleted only if the reason still holds.
func (t transfer) checker(project string) checker {
	return func(s *Step, _ view, r record) error {
		why, _ := t.useless(r)
		switch {
		case s.Action == Delete && (why == "" || !r.ours(project) || r.retired() || r.state() == artifact.Revoked),
			// Putting a candidate right must not take back another run's promotion.
			(s.Change.Hidden != nil || s.Change.Visibility != "") && r.state() != artifact.Candidate:
			return outdated(r.ID)
		}
		return nil
	}
}

func (c *Cloud) publish(ctx context.Context, p *Plan) error {
	defer func() {
		if other := p.transfer.other; other != nil && other.remove != nil {
			other.remove()
		}
	}()
	return c.run(ctx, p)
}

// store sees the plan's record, or one in its place, through to holding the bytes.
func (c *Cloud) store(ctx context.Context, p *Plan) error {
	t := &p.transfer
	err := c.fill(ctx, t, p.ImageID)
	// The run that we waited for gave up, or an import did.
	for tries := 1; errors.Is(err, errGone) && tries < maxTries; tries++ {
		if t.Method = DirectUpload; t.awaitsConversion() {
			if err := t.convert(ctx); err != nil {
				return err
			}
		}
		if p.ImageID, err = c.claim(ctx, *t); err == nil {
			err = c.fill(ctx, t, p.ImageID)
		}
	}
	if err != nil {
		return err
	}
	return c.copyToStores(ctx, t.Options, p.ImageID) // an upload in place of an import has filled only one store
}

// imageID is the same for racing runs, so that Glance lets only one of them create the record.
// Glance never takes an ID twice, even after a delete: hence the attempt.
func imageID(project, name, sha256 string, attempt int) string {
	url := fmt.Appendf(nil, "https://github.com/nodekiln/nodekiln/image/%s/%s/%s/%d", project, name, sha256, attempt)
	return uuid.NewSHA1(uuid.NameSpaceURL, url).String()
}

const idsPerDay = 1000

// imageIDs yields the IDs to try on a day. A timer that meets a bad mirror for
// months must not use them up, so the later ones are each day's own.
func imageIDs(project, name, sha256 string, day time.Time) iter.Seq[string] {
	const early = 16
	return func(yield func(string) bool) {
		for attempt := range idsPerDay {
			if attempt >= early {
				attempt += int(day.Unix()/(24*60*60)) * idsPerDay
			}
			if !yield(imageID(project, name, sha256, attempt)) {
				return
			}
		}
	}
}

func (v view) freeID(img artifact.Image) string {
	for attempt := 0; ; attempt++ {
		if id := imageID(v.project, img.Name, img.SHA256, attempt); v.record(id).ID == "" {
			return id
		}
	}
}

// claim creates the candidate's record, or finds the one that a racing run has created.
func (c *Cloud) claim(ctx context.Context, t transfer) (string, error) {
	ids := imageIDs(c.project, t.img.Name, t.img.SHA256, time.Now())
	r, err := c.createOnce(ctx, ids, t.img.Name, t.load().Format, t.fresh, func(r record) bool {
		_, err := t.useless(r)
		return r.sha256() == t.img.SHA256 && r.ours(c.project) && !errors.Is(err, errOtherBytes)
	})
	if err != nil && r.ID != "" && ctx.Err() != nil {
		err = errors.Join(err, c.abandon(ctx, r.ID, false))
	}
	return r.ID, err
}

// createOnce takes the first ID that is free, or whose record fits. It returns only the ID of one that it has created.
func (c *Cloud) createOnce(
	ctx context.Context, ids iter.Seq[string], name, format string, content Change, fits func(record) bool,
) (record, error) {
	for id := range ids {
		if err := c.create(ctx, id, name, format, content); status(err) != http.StatusConflict {
			return record{ID: id}, err
		}
		if r, err := c.get(ctx, id); err != nil && !errors.Is(err, errGone) {
			return record{}, err
		} else if err == nil && r.Name == name && fits(r) {
			return r, nil
		}
	}
	return record{}, fmt.Errorf("%s was created and deleted %d times today, which used up its IDs", name, idsPerDay)
}

const probeName = "nodekiln-rights-probe"

// CheckStores refuses a store that the cloud does not have. With none named, it makes no request.
func (c *Cloud) CheckStores(ctx context.Context, options Options) error {
	return c.blame(c.checkStores(ctx, options.Stores))
}

// Preflight finds out whether the cloud would take an image that is yet to be built, and give it a visibility.
func (c *Cloud) Preflight(ctx context.Context, options Options, visibility Visibility) error {
	visibility, err := ParseVisibility(string(visibility))
	if err != nil {
		return err
	}
	t := transfer{Options: options}
	t.Method = DirectUpload
	if t.caps, err = c.capabilities(ctx, t.Options); err == nil {
		_, err = t.route(formatQcow2, formatRaw)
	}
	if err == nil {
		err = c.probe(ctx, t.load().Format, visibility)
	}
	return c.blame(err)
}

// CheckRights finds out whether we may store what a plan uploads, and list it with its visibility or this one.
// For a plan that is to be applied at once, it leaves out what its first request would show as well.
func (c *Cloud) CheckRights(ctx context.Context, p Plan, visibility Visibility, atOnce bool) error {
	var changed Visibility
	for _, s := range p.Steps {
		changed = cmp.Or(s.Change.Visibility, changed)
	}
	switch visibility = cmp.Or(changed, visibility, Private); {
	case !p.has(Upload, Import) && (atOnce || cmp.Or(changed, Private) == Private):
		return nil
	case !p.has(Upload, Import):
		return c.blame(c.probe(ctx, "", changed))
	case atOnce && !p.has(Check, Convert) && visibility == Private:
		return nil
	}
	if p.follow != nil {
		p = p.follow.publish
	}
	return c.blame(c.probe(ctx, p.transfer.load().Format, visibility))
}

// probe tries to create a hidden, empty record, since Glance cannot be asked for rights. The record's ID is always
// the same. Glance judges rights and quota first, and then refuses an ID that it has seen, even if that image
// was deleted: so only a project's first probe makes a record, and the next deletes what a killed one has left.
func (c *Cloud) probe(ctx context.Context, format string, visibility Visibility) error {
	id := imageID(c.project, probeName, "", 0)
	try := func(visibility Visibility) error {
		err := c.create(ctx, id, probeName, format, Change{Visibility: visibility})
		if status(err) != http.StatusConflict {
			return err
		}
		return nil
	}
	err := try(visibility)
	switch {
	case status(err) == http.StatusForbidden && cmp.Or(visibility, Private) != Private && try(Private) == nil:
		err = refusedVisibility(visibility, err)
	case status(err) == http.StatusForbidden:
		err = fmt.Errorf("%w; the user needs the role member in the project", err)
	}
	ctx, cancel := cleanup(ctx)
	defer cancel()
	r, failure := c.getAsItIs(ctx, id)
	if failure == nil && r.Owner == c.project && r.Name == probeName && r.vacant() {
		failure = c.delete(ctx, id)
	}
	if errors.Is(failure, errGone) {
		return err
	}
	return cmp.Or(err, failure)
}
