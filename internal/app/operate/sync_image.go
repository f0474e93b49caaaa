package operate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/app/source"
	"github.com/nodekiln/nodekiln/internal/base/fanout"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/disk/diskimage"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/internal/store/glance"
)

// bring makes a share's image the one that is listed under its name.
func (r *cloudRun) bring(ctx context.Context, s share) (SyncResult, error) {
	result := SyncResult{Name: s.Name, SHA256: s.SHA256, Result: SyncSkipped, Detail: r.skip(ctx, s.Offer)}
	if result.Detail != "" {
		return result, nil
	}
	if plan, ok := r.inSync(s); ok {
		result.Result, result.ImageID, result.Detail = SyncUnchanged, plan.ImageID, r.assurance(s.Claims(), plan)
		r.warn(ctx, plan.Warnings...)
		return result, nil
	}
	approval, err := s.approveRecords()
	if reason, deleted := r.deleted(s.Name); err != nil && deleted {
		// That is a failure even where the cloud has the image: the pin no longer gives what it did.
		err = fmt.Errorf("%w; the channel has deleted it (%q), and a copy in the cloud stays as it is; "+
			"move the pin, or leave it out with --filter", err, reason)
	}
	if err != nil {
		return result, err
	}
	wanted := r.want(s, approval)
	plan, err := r.plan(ctx, s, wanted)
	if errors.Is(err, lifecycle.ErrRevoked) || errors.Is(err, lifecycle.ErrRetired) {
		result.Detail = WithoutCloud(err, r.Name)
		return result, nil
	} else if err != nil {
		return result, err
	}
	losses := r.losses(wanted, plan)
	r.warn(ctx, losses...)
	if !plan.Transfers() {
		s.member.Leave()
	}
	details := slices.Concat([]string{r.assurance(approval, plan)}, r.effects(plan), losses)
	applied, err := r.apply(ctx, plan)
	result.ImageID, result.Plan = applied.ImageID, plan.Steps
	result.Detail = strings.Join(details, "; ")
	switch {
	case applied.State == artifact.Candidate:
		result.Result = SyncPending
	case plan.Lists() || applied.Lists() || applied.ImageID != plan.ImageID: // a stored image may have other bytes
		result.Result = SyncImported
	case plan.Empty():
		result.Result = SyncUnchanged
	default:
		result.Result = SyncUpdated
	}
	return result, err
}

// skip says why an offer is not brought, if it is not.
func (r *cloudRun) skip(ctx context.Context, o source.Offer) string {
	if o.Declined && r.listed(o.SHA256) {
		o.Withdrawn = "it stays listed, but is not kept up: " + o.Withdrawn
	}
	if o.Declined {
		r.warn(ctx, o.Withdrawn)
	}
	order := func(digest string) int {
		is := func(e channel.Entry) bool { return e.Name == o.Name && e.SHA256 == digest }
		return slices.IndexFunc(r.index.Images, is)
	}
	// Listing an earlier build would withdraw a revoked one that has to stay. A later one takes over, as ever.
	for _, revoked := range r.stillListed {
		if r.listed(revoked) && order(o.SHA256) < order(revoked) {
			return cmp.Or(o.Withdrawn, "an earlier build, which waits for as long as the revoked one is listed")
		}
	}
	return o.Withdrawn
}

// deleted reports whether the publisher has deleted a name that a pinned index still has, and why.
func (r *cloudRun) deleted(name string) (reason string, deleted bool) {
	if r.index == nil {
		return "", false
	}
	retirement, _ := r.index.Retirement(name)
	return retirement.Reason, retirement.Deleted
}

// inSync goes by the signed index and the cloud's record alone. Any change to the cloud needs the evidence.
func (r *cloudRun) inSync(s share) (glance.Plan, bool) {
	if _, deleted := r.deleted(s.Name); deleted || s.Unsigned {
		return glance.Plan{}, false
	}
	return r.inventory.InSync(r.want(s, s.Claims()), r.options())
}

// verifyAhead fetches the evidence of several images at once, so that it is ready when the cloud asks.
func (r *cloudRun) verifyAhead() {
	var group errgroup.Group
	group.SetLimit(8)
	for _, s := range slice.Filter(r.shares, func(s share) bool { return s.Withdrawn == "" }) {
		if _, ok := r.inSync(s); !ok {
			group.Go(func() error {
				_, err := s.approveRecords()
				return err
			})
		}
	}
	_ = group.Wait() // bring reports the errors
}

func (r *cloudRun) want(s share, approval artifact.Approval) glance.Wanted {
	url := r.URL(s.Path)
	w := glance.Wanted{
		Approval: approval, From: glance.Source{Name: s.disk.Location, URL: url, Open: s.member.Open},
		SiteTag: r.Tag, Visibility: r.Visibility, Tags: r.Tags, Omit: r.Omit,
		TakeOver: r.TakeOver, Origin: glance.Origin{URL: url},
	}
	w.From.Convert = func(context.Context) (*glance.Converted, error) {
		s.member.Leave()
		return s.convert()
	}
	if r.Raw != nil {
		w.Raw, w.AsPublished = *r.Raw, !*r.Raw
	}
	if s.Unsigned {
		w.Origin.OSISM, w.Visibility = &glance.OSISM{Date: r.buildDate(s.Offer)}, cmp.Or(r.Visibility, glance.Public)
	} else {
		w.Origin.Channel, w.Origin.Index, w.Origin.Evidence = r.index.Channel, r.index.Number, r.evidenceOf(s.Offer)
		w.Confirm = func(ctx context.Context, seen int) error { return r.confirm(ctx, s.Offer, r.Pin > 0, seen) }
	}
	if r.Pin > 0 {
		w.Origin.Pinned, w.Origin.PinnedBy = true, fmt.Sprintf("--pin %d", r.Pin)
	} else if s.Exact {
		w.Origin.Pinned, w.Origin.PinnedBy = true, "--filter "+s.Kubernetes
	}
	return w
}

// evidenceOf changes whenever verifying an offer could end otherwise, as when its key is no longer trusted.
func (s *Sync) evidenceOf(o source.Offer) string {
	trusted := s.Keys.String()
	if slices.Contains(strings.Split(trusted, ", "), o.Key) {
		trusted = o.Key // another key beside it makes no difference
	}
	return fmt.Sprintf("%q %q %q %q", o.Evidence, o.Waiver, o.Failed, trusted)
}

// buildDate is the pointer's. A mirror has none for an older version, which keeps its record's, or gets today's.
func (r *cloudRun) buildDate(o source.Offer) time.Time {
	if !o.Built.IsZero() {
		return o.Built
	}
	for _, img := range slices.Concat(r.inventory.Images(), r.inventory.Imported()) {
		date, err := time.Parse(time.DateOnly, img.Properties["image_build_date"])
		if err == nil && img.Name == o.Name && (img.SHA256 == o.SHA256 || img.SHA256 == "") {
			return date
		}
	}
	return time.Now().UTC()
}

// plan first finds what would stop it only after a long transfer, and then boots the image if that is asked for.
func (r *cloudRun) plan(ctx context.Context, s share, w glance.Wanted) (glance.Plan, error) {
	plan, err := r.cloud.PlanFollow(ctx, r.inventory, w, r.options())
	if err == nil && (plan.Lists() || plan.Transfers()) {
		if _, err = s.approve(); err == nil {
			err = r.checkScan(ctx, s)
		}
	}
	if err == nil && plan.Converts() && w.Approval.Image.Format != "raw" {
		if err = diskimage.CanExpand(); err != nil {
			err = fmt.Errorf("it has to be converted to raw for this cloud: %w", err)
		}
	}
	if err == nil {
		err = r.cloud.CheckRights(ctx, plan, w.Visibility, !r.DryRun && r.Smoke == nil)
	}
	// A plan that only compares a stored image with the source becomes an import if they differ.
	mayList := plan.Lists() || plan.Transfers() && plan.State == artifact.Usable
	if err == nil && mayList && r.testsInCloud() {
		_, err = r.runner()
	}
	if err != nil || r.DryRun || r.Smoke == nil || !mayList {
		return plan, err
	}
	// Each step from here takes long, so it plans again after each.
	s.member.Leave()
	img, err := s.download()
	if err == nil && plan.Converts() {
		w.Converted, err = s.convert()
	}
	if err != nil {
		return plan, err
	}
	w.From.Open, w.Approval.Image.File = glance.FileSource(s.disk.Location, s.dir().Disk(img)).Open, img.File
	if plan, err = r.cloud.PlanFollow(ctx, r.inventory, w, r.options()); err != nil || !plan.Lists() {
		return plan, err
	}
	img.Glance.Omit = slices.Concat(img.Glance.Omit, r.Omit)
	var record artifact.Smoke
	var tested string
	if r.testsInCloud() {
		record, tested, err = r.bootCandidate(ctx, s.incomingImage, w, img)
	} else {
		record, err = r.bootOnce(ctx, s.incomingImage, img)
	}
	if err != nil {
		return plan, err
	}
	if s.Unsigned { // a channel's image keeps its publisher's signed record
		w.Approval.Smoke = &record
	}
	plan, err = r.cloud.PlanFollow(ctx, r.inventory, w, r.options())
	if err == nil && tested != "" && (plan.ImageID != tested || plan.Transfers()) {
		err = fmt.Errorf("image %s has changed since its test; run this again", tested)
	}
	return plan, err
}

// effects says what the words "imported" and "updated" leave open.
func (r *cloudRun) effects(plan glance.Plan) (effects []string) {
	const maxChanges = 3 // of an update, to keep the row short
	for _, earlier := range r.buildsOf(plan, glance.Hide) {
		if earlier != plan.SHA256 {
			effects = append(effects, fmt.Sprintf("it replaces build %.12s", earlier))
		}
	}
	for _, step := range plan.Steps {
		if step.ImageID != plan.ImageID || plan.Lists() {
			continue
		}
		switch step.Action {
		case glance.TakeOver:
			effects = append(effects, "nodekiln takes it over")
		case glance.Update:
			changes := step.Change.Lines()
			if len(changes) > maxChanges {
				changes = append(changes[:maxChanges], fmt.Sprintf("and %d more", len(changes)-maxChanges))
			}
			effects = append(effects, cmp.Or(strings.Join(changes, ", "), step.Why))
		}
	}
	return effects
}

// losses says what a cloud gives up by a plan.
func (r *cloudRun) losses(w glance.Wanted, plan glance.Plan) (losses []string) {
	if plan.Empty() || plan.State == artifact.Candidate {
		return nil
	}
	listed := r.image(func(img glance.Listed) bool { return img.Name == plan.Name && img.State == artifact.Usable })
	if w.Approval.Waiver != "" && listed.Smoke == artifact.Passed {
		losses = append(losses, fmt.Sprintf("it takes the place of a tested build (%.12s)", listed.SHA256))
	}
	if pin, ok := listed.SyncPin(); ok && pin != w.Origin.PinnedBy {
		losses = append(losses, unpinning(pin))
	}
	return losses
}

// assurance says in a few words what is known of an image.
func (r *cloudRun) assurance(approval artifact.Approval, plan glance.Plan) string {
	if plan.NotOurs {
		return "imported by OSISM's command, and not checked; see --take-over"
	}
	words := "signed, smoke test " + string(artifact.Verdict(approval.Waiver, approval.Failed))
	if approval.Unsigned {
		words = "unsigned"
	}
	if r.Smoke != nil && plan.Lists() {
		words += ", with a smoke test here"
		if r.testsInCloud() {
			words += " on " + string(r.Smoke.Name())
		}
	}
	return words
}

// incomingImage is one image on its way to several clouds.
type incomingImage struct {
	source.Offer
	disk   source.Disk
	stream *fanout.Stream

	// Each of these does its work once, when the first cloud needs it. Only --smoke and a conversion need a download.
	approveRecords, approve func() (artifact.Approval, error)
	scan                    func() (vuln.Scan, error)
	download                func() (artifact.Image, error)
	convert                 func() (*glance.Converted, error)
	boots                   map[artifact.Hardware]func() (artifact.Smoke, error)

	shares atomic.Int32
	work   *scratch.Dir // has the download, until the last share is released
}

func (s *Sync) expect(ctx context.Context, o source.Offer) *incomingImage {
	const patience = 30 * time.Second // with one cloud that holds up the download that it shares with others
	if o.Withdrawn == "" {
		warnOfWaiver(ctx, o)
	}
	disk := s.Disk(o).Paced(cmp.Or(s.Transfer.UploadTimeout, glance.DefaultUploadTimeout))
	in := &incomingImage{Offer: o, disk: disk, stream: fanout.New(ctx, disk.Open, patience)}
	in.boots = map[artifact.Hardware]func() (artifact.Smoke, error){}
	in.approveRecords = sync.OnceValues(func() (artifact.Approval, error) { return s.ApproveRecords(ctx, o) })
	in.approve = sync.OnceValues(func() (artifact.Approval, error) { return s.Approve(ctx, o) })
	in.scan = sync.OnceValues(func() (vuln.Scan, error) { return s.judge(ctx, o.Entry) })
	in.download = sync.OnceValues(func() (img artifact.Image, err error) {
		if in.work, err = scratch.New(ctx, s.Cache, "sync"); err != nil {
			return img, err
		}
		if err := os.Mkdir(string(in.dir()), 0o700); err != nil {
			return img, err
		}
		approval, _ := in.approveRecords() // no cloud comes here if that failed
		return disk.Download(ctx, approval.Image, in.dir())
	})
	in.convert = sync.OnceValues(func() (*glance.Converted, error) {
		img, err := in.download()
		if err != nil {
			return nil, err
		}
		path, file, err := diskimage.Convert(ctx, in.dir().Disk(img), img.File, in.work.Path)
		name := "the " + file.Format + " form of " + disk.Location
		return &glance.Converted{File: file, From: glance.FileSource(name, path)}, err
	})
	return in
}

// dir is not the work folder itself, whose lock is held throughout: the smoke test locks an image's folder too.
func (in *incomingImage) dir() artifact.Dir { return artifact.In(in.work.Path, "image") }

// warnOfVerdict tells of a build that has not passed its test. The excuse says who waived that, and why.
func warnOfVerdict(ctx context.Context, verdict artifact.Outcome, failed, excuse string) {
	switch verdict {
	case artifact.Failed:
		progress.Warnf(ctx, "it has failed its smoke test (%q); %s", failed, excuse)
	case artifact.Waived:
		progress.Warnf(ctx, "it has not passed a smoke test; %s", excuse)
	}
}

func warnOfWaiver(ctx context.Context, o source.Offer) {
	excuse := fmt.Sprintf("its publisher waived that: %q", o.Waiver)
	warnOfVerdict(ctx, artifact.Verdict(o.Waiver, o.Failed), strings.Join(o.Failed, ", "), excuse)
}

// share is one cloud's claim on an image. It must be released.
type share struct {
	*incomingImage
	member  *fanout.Member
	release func()
}

func (in *incomingImage) share() share {
	in.shares.Add(1)
	member := in.stream.Join()
	return share{in, member, sync.OnceFunc(func() {
		member.Leave()
		if in.shares.Add(-1) == 0 && in.work != nil {
			in.work.Remove()
		}
	})}
}
