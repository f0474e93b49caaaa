package operate

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke"
	"github.com/nodekiln/nodekiln/internal/disk/diskimage"
	"github.com/nodekiln/nodekiln/internal/distro/installed"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/store/glance"
)

func (s *Sync) testsInCloud() bool { return s.Smoke != nil && s.Smoke.Name() != artifact.QEMU }

// trial is one test of a downloaded image.
type trial struct {
	smoke.Options
	dir       artifact.Dir // has the disk
	label     string       // of its logs, if they are kept
	candidate func(context.Context) (string, error)
}

// bootCandidate uploads the downloaded image as a candidate, and tests that in the cloud itself.
// The result stays on the candidate, but the cloud's own trouble leaves no trace, so the next run tries again.
func (r *cloudRun) bootCandidate(
	ctx context.Context, in *incomingImage, w glance.Wanted, img artifact.Image,
) (record artifact.Smoke, id string, err error) {
	w.Unlisted = true
	plan, err := r.cloud.PlanFollow(ctx, r.inventory, w, r.options())
	if err == nil {
		plan.Warnings = nil // the plan that lists it has those that still hold
		plan, err = r.apply(ctx, plan)
	}
	if err != nil {
		return record, "", err
	}
	t, id := trial{label: img.Name + "@" + url.PathEscape(r.Name)}, plan.ImageID
	t.Options, _ = r.runner() // no image comes here if that failed
	t.candidate = func(ctx context.Context) (string, error) { return r.cloud.Candidate(ctx, img, id) }
	// Each cloud has a folder of its own, so that no result counts for another.
	own, err := os.MkdirTemp(in.work.Path, "cloud-")
	if t.dir = artifact.Dir(own); err == nil {
		err = os.Link(in.dir().Disk(img), t.dir.Disk(img))
	}
	if err != nil {
		return record, "", err
	}
	if record, err = r.boot(progress.Stage(ctx, "smoke ("+r.Name+")"), in, img, t); record.Result != "" {
		err = errors.Join(err, r.cloud.NoteTest(ctx, id, record))
	}
	return record, id, err
}

// bootOnce shares a test among the clouds whose records of the downloaded image ask for the same machine.
func (s *Sync) bootOnce(ctx context.Context, in *incomingImage, img artifact.Image) (artifact.Smoke, error) {
	s.booting.Lock()
	defer s.booting.Unlock()
	machine := img.Glance.Hardware().Settled()
	if in.boots[machine] == nil {
		in.boots[machine] = sync.OnceValues(func() (artifact.Smoke, error) {
			here := trial{Options: *s.Smoke, dir: in.dir(), label: img.Name}
			return s.boot(progress.Stage(ctx, "smoke"), in, img, here)
		})
	}
	return in.boots[machine]()
}

// boot runs the smoke test. If that fails, its logs stay in the cache folder.
func (s *Sync) boot(
	ctx context.Context, in *incomingImage, img artifact.Image, t trial,
) (record artifact.Smoke, err error) {
	dir, disk := t.dir, t.dir.Disk(img)
	if err = t.Contradicts(img.Glance); err == nil && in.Unsigned {
		// A mirror's disk was built elsewhere, and may lack images that its nodes would pull.
		img.Adopted = &artifact.Adoption{File: filepath.Base(disk)}
		img.Inputs.ImageRepository, err = imageRepository(ctx, disk)
	}
	if err != nil {
		return record, fmt.Errorf("the disk cannot be tested: %w", err)
	}
	if img.Adopted != nil {
		adopted := *img.Adopted
		adopted.Allow, img.Adopted = slices.Concat(adopted.Allow, s.Allow), &adopted
	}
	if img.Settings != nil { // only the publisher has the commands
		settings := *img.Settings
		settings.SmokeChecks, img.Settings = nil, &settings
	}
	// The other suites need the publisher's add-ons and older images.
	suites := t.Name().Owes([]string{artifact.ExternalCloudSuite})
	img.Schema, img.Suites = artifact.Schema, slice.Map(suites, t.Name().Qualify)
	if err := artifact.WriteJSON(dir.File(artifact.ImageFile), img); err != nil {
		return record, err
	}
	approval, _ := in.approveRecords()
	test := smoke.Test{Suites: suites, Candidate: t.candidate}
	test.CPUAllow = slices.Concat(publishersCPUAllow(approval.Smoke), s.Allow)
	test.Prechecks = smoke.Inspection(disk, t.Cache, img, test.CPUAllow)
	if record, err = smoke.Run(ctx, dir, test, t.Options); err == nil {
		return record, record.Vouches(img)
	}
	logs, kept := dir.File(artifact.LogsDir), filepath.Join(t.Cache, artifact.KeptLogsDir, t.label)
	if errors.Join(os.RemoveAll(kept), os.MkdirAll(filepath.Dir(kept), 0o755), os.Rename(logs, kept)) == nil {
		err = errors.New(strings.ReplaceAll(err.Error(), logs, kept))
	}
	return record, err
}

// publishersCPUAllow is what the signed smoke record gives. One that does not say, but has passed
// these bytes, has allowed whatever in them is above the baseline.
func publishersCPUAllow(record *artifact.Smoke) []string {
	if record == nil {
		return nil
	}
	looked := slices.ContainsFunc(record.Checks, func(c artifact.Check) bool { return c.Name == smoke.CPUCheck })
	if record.CPUAllow == nil && looked {
		return []string{"/"}
	}
	return record.CPUAllow
}

// imageRepository reads the one fact that the smoke test needs and a mirror does not give.
func imageRepository(ctx context.Context, path string) (string, error) {
	work, err := os.MkdirTemp(filepath.Dir(path), "look-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	disk, err := diskimage.Open(ctx, path, work)
	if err != nil {
		return "", err
	}
	config, err := disk.Root.ReadFile(ctx, "/etc/containerd/config.toml")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	sandbox := installed.SandboxImage(string(config))
	if i := strings.LastIndexByte(sandbox, '/'); i > 0 {
		return sandbox[:i], nil
	}
	return smoke.UpstreamRepository, nil
}
