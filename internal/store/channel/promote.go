package channel

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/base/transport"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
)

// PlanPublish decides what it takes for the channel to hold the disk. No index names it until it is promoted.
func (s *Store) PlanPublish(ctx context.Context, dir artifact.Dir, img artifact.Image) (lifecycle.Plan, error) {
	return s.plan(ctx, func(ctx context.Context, d *draft) error {
		d.unsigned = true // promoting looks at the tombstones again, verified
		if err := d.base.Snapshot(img.Name).Admit(img); err != nil {
			return fmt.Errorf("%s: %w", s, err)
		}
		home, stored, err := d.locate(ctx, img)
		if err != nil {
			return err
		}
		if d.Detail = home; !stored {
			d.step("upload", home, progress.Bytes(img.Size), func(ctx context.Context) error {
				return d.blame(home, d.upload(ctx, dir.Disk(img), home, img.File))
			})
		}
		missing, fits, err := d.lacks(ctx, path.Dir(home), []file{checksumFile(img)})
		if err == nil && !fits {
			err = fmt.Errorf("%s is not the checksum of this image; remove it, and publish again",
				s.where(home+artifact.ChecksumSuffix))
		}
		d.planWrites(path.Dir(home), missing)
		return err
	})
}

// locate returns where the image's disk is, or belongs.
func (d *draft) locate(ctx context.Context, img artifact.Image) (home string, stored bool, err error) {
	if err := (Entry{Identity: img.Identity, File: img.File, Path: imagesFolder + "/" + img.Name}).check(); err != nil {
		return "", false, fmt.Errorf("%s is damaged: %w", artifact.ImageFile, err)
	}
	e, _ := d.base.entry(img)
	home = cmp.Or(e.Path, diskPath(img, 1))
	stored, err = d.holdsDisk(ctx, home, img.File)
	return home, stored, err
}

// size returns -1 for a file that is not there.
func (c *Channel) size(ctx context.Context, p string) (int64, error) {
	size, err := c.storage.size(ctx, p)
	if err != nil {
		size = -1
	}
	return size, c.blame(p, ignore(err, fs.ErrNotExist))
}

const neverReplaced = "files in a channel are never replaced, so remove it, and run `nodekiln publish` again"

// holdsDisk goes by the size alone.
func (c *Channel) holdsDisk(ctx context.Context, p string, disk artifact.File) (bool, error) {
	size, err := c.size(ctx, p)
	if size >= 0 && size != disk.Size {
		err = fmt.Errorf("%s is damaged: it has %d bytes, not %d; %s", c.where(p), size, disk.Size, neverReplaced)
	}
	return size >= 0, err
}

// file is a small file to put beside a disk.
type file struct {
	name    string
	content []byte
}

func checksumFile(img artifact.Image) file {
	return file{DiskName(img) + artifact.ChecksumSuffix, fmt.Appendf(nil, "%s  %s\n", img.SHA256, DiskName(img))}
}

// lacks returns the files that a folder is missing. They do not fit it if it has others under their names.
func (c *Channel) lacks(ctx context.Context, folder string, files []file) (missing []file, fits bool, err error) {
	for _, f := range files {
		stored, err := c.readFile(ctx, path.Join(folder, f.name), maxEvidence)
		if errors.Is(err, fs.ErrNotExist) {
			missing = append(missing, f)
		} else if err != nil || !bytes.Equal(stored, f.content) {
			return nil, false, err
		}
	}
	return missing, true, nil
}

func (d *draft) planWrites(folder string, files []file) {
	for _, f := range files {
		p, size := path.Join(folder, f.name), progress.Bytes(int64(len(f.content)))
		d.step("write", p, size, func(ctx context.Context) error { return d.create(ctx, p, f.content) })
	}
}

// promotion is a build that waits for the next index. It holds no SBOM, so that hundreds take little memory.
type promotion struct {
	Entry
	scan     *vuln.Scan // if it has one
	rollback bool
	repairs  bool // the index has an entry that says the same, but has lost its evidence
	stored   bool // all its files are in place, and the disk has been read back
}

// PlanPromote decides what it takes to store an approved image's evidence. PlanFinish then enters it in the index.
func (s *Store) PlanPromote(ctx context.Context, p lifecycle.Promotion) (lifecycle.Plan, error) {
	if _, err := time.Parse(time.DateOnly, p.EOL); err != nil && p.EOL != "" {
		return lifecycle.Plan{}, fmt.Errorf("the end of life must be a day such as 2027-02-28, not %q", p.EOL)
	}
	img, preview := p.Approval.Image, !p.Approval.Holds() || p.Approval.Key == ""
	return s.plan(ctx, func(ctx context.Context, d *draft) (err error) {
		s.stage(img.Name, nil)
		if d.Outcome, err = d.base.Snapshot(img.Name).Promote(p, ""); err != nil {
			return fmt.Errorf("%s: %w", s, err)
		}
		d.work = append(d.work, func(context.Context) error {
			s.stage(img.Name, nil) // it stays out unless every step succeeds
			if preview {
				return fmt.Errorf("%s has not passed the gate", img.Name)
			}
			return nil
		})
		next, err := d.planEvidence(ctx, p, preview)
		if err != nil {
			return err
		}
		if d.enter(next) {
			d.step("check", next.Path, "its SHA-256 must be "+img.SHA256, func(ctx context.Context) error {
				return d.check(ctx, next.Path, img.File)
			})
		}
		d.Staged, d.Detail = len(d.changes) > 0, fmt.Sprintf("in index %d", d.base.Number)
		next.stored = len(d.Steps) == 0 && !preview
		s.stage(img.Name, new(next))
		next.stored = true
		d.work = append(d.work, func(context.Context) error { s.stage(img.Name, &next); return nil })
		return nil
	})
}

func (s *Store) stage(name string, p *promotion) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.staged[name] = p; p == nil {
		delete(s.staged, name)
	}
}

// PlanFinish decides on one index for all the promotions that were planned, and have not failed.
func (s *Store) PlanFinish(ctx context.Context) (lifecycle.Plan, error) {
	s.mu.Lock()
	staged := s.staged
	s.staged = map[string]*promotion{}
	s.mu.Unlock()
	return s.plan(ctx, func(ctx context.Context, d *draft) error {
		if len(staged) == 0 {
			return nil
		}
		d.Refused = map[string]error{}
		for _, name := range slices.Sorted(maps.Keys(staged)) {
			p := staged[name]
			// The index may have changed since.
			_, err := d.next.Snapshot(name).Promote(lifecycle.Promotion{Approval: p.Claims(), Rollback: p.rollback}, "")
			if err == nil && p.stored {
				if size, sizeErr := d.size(ctx, p.Path); size < 0 || slices.Contains(d.base.Deleted, p.folder()) {
					err = cmp.Or(sizeErr, errors.New("a prune has deleted its folder meanwhile; publish it again"))
				}
			} else if err == nil {
				d.work = append(d.work, func(context.Context) error { return fmt.Errorf("%s is not stored yet", name) })
			}
			if err != nil {
				d.Refused[name] = fmt.Errorf("%s: %w", s, err)
			} else {
				d.enter(*p)
			}
		}
		if len(d.changes) == 0 && d.dueForRenewal() {
			d.renew()
		}
		return d.seal(ctx)
	})
}

// planEvidence returns the image's entry: the one that the index has, or else one in the first folder that has no
// other evidence, which it plans to complete.
func (d *draft) planEvidence(ctx context.Context, p lifecycle.Promotion, preview bool) (next promotion, err error) {
	img := p.Approval.Image
	home, stored, err := d.locate(ctx, img)
	if err == nil && !stored && !p.Unpublished {
		err = fmt.Errorf("there is no %s; run `nodekiln publish` first", d.where(home))
	}
	if err != nil {
		return next, err
	}
	old, known := d.base.entry(img)
	next = promotion{Entry: newEntry(p), rollback: p.Rollback}
	if err := next.takeScan(p, preview); err != nil {
		return next, err
	}
	if known {
		next.Built = old.Built // building the same bytes again does not make them newer
		next.Changes = old.Changes
	} else {
		next.Changes = d.changesTo(ctx, img, next.scan)
	}
	if next.Waiver != "" && len(next.Failed) == 0 {
		next.Failed = old.Failed // a waiver from a folder that knows nothing of the failure does not unsay it
	}
	if known && old.saysAs(next.Entry) {
		held, err := d.storage.list(ctx, old.folder())
		lost := func(f EvidenceFile) bool { return held[old.beside(f.Name)] == 0 }
		if next.repairs = slices.ContainsFunc(old.Evidence, lost); !next.repairs || err != nil {
			next.Path, next.Evidence, next.SBOMSchema = old.Path, old.Evidence, old.SBOMSchema
			next.Excused = old.Excused
			return next, d.blame(old.folder(), err)
		}
	}
	files, err := readEvidence(p, preview)
	for _, f := range files {
		next.Evidence = append(next.Evidence, EvidenceFile{f.name, artifact.Hash(f.content)})
	}
	var missing []file
	for edition, fits := 1, false; err == nil && !fits; edition++ {
		if next.Path = diskPath(img, edition); !slices.Contains(d.base.Deleted, next.folder()) {
			missing, fits, err = d.lacks(ctx, next.folder(), files)
		}
	}
	if err == nil && next.Path != home {
		if stored, err = d.holdsDisk(ctx, next.Path, img.File); !stored {
			d.step("copy", next.Path, "other evidence needs a new folder", func(ctx context.Context) error {
				return d.blame(next.Path, d.storage.duplicate(ctx, home, next.Path, img.Size))
			})
		}
	} else if p.Unpublished { // publishing writes the checksum
		missing = slices.DeleteFunc(missing, func(f file) bool { return f.name == files[0].name })
	}
	d.planWrites(next.folder(), missing)
	return next, err
}

func newEntry(p lifecycle.Promotion) Entry {
	approval, img := p.Approval, p.Approval.Image
	e := Entry{
		Identity: img.Identity, File: img.File, Built: img.Built.UTC().Truncate(time.Second), EOL: p.EOL,
		Key: approval.Key, Passed: []Suite{}, Waiver: approval.Waiver, Failed: approval.Failed,
		Glance: img.Glance, Drivers: img.Drivers, BuildKey: img.BuildKey, SBOMSchema: img.SBOMSchema,
		Versions: img.Inputs.Versions(), Terms: p.Terms,
	}
	if approval.Smoke == nil || approval.Waiver != "" {
		return e
	}
	for _, check := range approval.Smoke.Checks {
		if check.Result != artifact.Passed {
			continue
		}
		n := slices.IndexFunc(e.Passed, func(s Suite) bool { return s.Name == check.Suite })
		if n < 0 {
			n, e.Passed = len(e.Passed), append(e.Passed, Suite{Name: check.Suite})
		}
		e.Passed[n].Checks = append(e.Passed[n].Checks, check.Name)
	}
	return e
}

// saysAs reports whether a follower would learn the same from both. So the same test
// passed once more, or a second signature by one key, does not make a new index, and nor does an older kind of SBOM.
// A first scan does, and so do other exceptions, but no later scan.
func (e Entry) saysAs(other Entry) bool {
	return e.Identity == other.Identity && e.File == other.File && e.Key == other.Key && e.Waiver == other.Waiver &&
		e.SBOMSchema >= other.SBOMSchema && cmp.Or(other.Excused, e.Excused) == e.Excused &&
		slices.Equal(e.Failed, other.Failed) && reflect.DeepEqual(e.Passed, other.Passed) &&
		slices.Equal(e.Drivers, other.Drivers) && maps.Equal(e.Glance.Properties, other.Glance.Properties) &&
		slices.Equal(e.Glance.Tags, other.Glance.Tags) && slices.Equal(e.Glance.Omit, other.Glance.Omit)
}

// readEvidence returns what goes beside the disk. A waived smoke record vouches for nothing, and stays behind.
func readEvidence(p lifecycle.Promotion, preview bool) (files []file, err error) {
	img := p.Approval.Image
	files = []file{checksumFile(img)}
	add := func(from, name string, required bool) {
		content, failure := textfile.ReadRaw(p.Dir.File(from), maxEvidence)
		if failure == nil {
			files = append(files, file{name, content})
		} else if required && !preview || !errors.Is(failure, fs.ErrNotExist) {
			err = cmp.Or(err, failure)
		}
	}
	add(filepath.Base(p.Dir.Disk(img))+artifact.SignatureSuffix, DiskName(img)+artifact.SignatureSuffix, true)
	for _, kind := range artifact.Kinds() {
		if kind.Name != artifact.SmokeEvidence || p.Approval.Waiver == "" {
			add(kind.Attestation, kind.Attestation, kind.Record)
			add(kind.File, kind.File, kind.Record)
		}
	}
	return files, err
}

// enter makes a build the last of its name in the next index, and reports whether that took a new entry.
func (d *draft) enter(p promotion) (added bool) {
	i, e := &d.next, p.Entry
	n := slices.IndexFunc(i.Images, e.is)
	if added = n < 0 || i.Images[n].Superseded || p.repairs || !i.Images[n].saysAs(e); added {
		switch listed := i.Snapshot(e.Name).Listed(e.Name); {
		case len(listed) == 0:
			d.changed("adds %s", e.Name)
		case listed[0].SHA256 == e.SHA256:
			d.changed("has new evidence for %s", e.Name)
		default:
			d.changed("replaces build %s of %s with %s", short(listed[0].SHA256), e.Name, short(e.SHA256))
		}
		sibling, _ := slice.Find(i.Images, func(other Entry) bool { return other.Series() == e.Series() })
		if n >= 0 {
			e.Scan, i.Images[n].Scan = i.Images[n].Scan, nil
			i.Images[n].Changes = nil
			i.Replaced = append(i.Replaced, i.Images[n])
			i.Images = slices.Delete(i.Images, n, n+1)
		}
		e.Promoted, e.Index, e.EOL = d.now, i.Number+1, sibling.EOL
		if p.scan != nil {
			e.Scan = d.sumUp(*p.scan)
		}
		i.forgetChanges(e.Name)
		i.Images = append(i.Images, e)
		i.supersede(e.is)
	} else if i.Images[n].BuildKey != e.BuildKey { // or else these bytes would seem outdated for ever
		i.Images[n].BuildKey = e.BuildKey
		d.changed("has a new build key for %s", e.Name)
	}
	if !added && e.Terms != "" && i.Images[n].Terms != e.Terms {
		i.Images[n].Terms = e.Terms
		d.changed("notes what %s had to pass", e.Name)
	}
	// A whole series has one date, as its older patches may never be promoted again.
	moved := false
	for n := range i.Images {
		if other := &i.Images[n]; p.EOL != "" && other.EOL != p.EOL && other.Series() == e.Series() {
			other.EOL, moved = p.EOL, true
		}
	}
	if moved {
		d.changed("ends %s on %s", e.Series(), p.EOL)
	}
	return added
}

var errOtherBytes = errors.New("these are other bytes")

// verifying passes a disk on, but withholds its last bytes unless all were right.
type verifying struct {
	reader io.Reader
	want   artifact.File
	task   *progress.Task
	sum    hash.Hash
	read   int64
}

func (v *verifying) Read(p []byte) (int, error) {
	n, err := v.reader.Read(p)
	v.sum.Write(p[:n])
	v.task.Add(int64(n))
	v.read += int64(n)
	got := fmt.Sprintf("%x", v.sum.Sum(nil))
	switch {
	case v.read > v.want.Size, v.read < v.want.Size && err == io.EOF:
		return 0, poll.Permanent(fmt.Errorf("%w: there should be %d of them", errOtherBytes, v.want.Size))
	case v.read == v.want.Size && got != v.want.SHA256:
		return 0, poll.Permanent(fmt.Errorf("%w: their SHA-256 is %s, not %s", errOtherBytes, got, v.want.SHA256))
	}
	return n, err
}

func (c *Channel) upload(ctx context.Context, from, to string, disk artifact.File) (err error) {
	f, err := os.Open(from)
	if err != nil {
		return fmt.Errorf("%w; run `nodekiln build` first", err)
	}
	defer f.Close()
	task := progress.Start(ctx, "uploading to "+c.String(), disk.Size)
	defer func() { task.End(err) }()
	if info, statErr := f.Stat(); statErr == nil && info.Size() != disk.Size {
		err = fmt.Errorf("%w: it has %d bytes, not %d", errOtherBytes, info.Size(), disk.Size)
	} else {
		stream := &verifying{transport.Interruptible(ctx, f), disk, task, sha256.New(), 0}
		err = c.storage.upload(ctx, to, stream, disk.Size)
	}
	if errors.Is(err, errOtherBytes) {
		return fmt.Errorf("%s has changed since it was built: %w; build it again", from, err)
	}
	return err
}

// check reads a stored disk back. No storage's own checksum can be compared with a signed one.
func (c *Channel) check(ctx context.Context, p string, disk artifact.File) (err error) {
	task := progress.Start(ctx, "checking the disk in "+c.String(), disk.Size)
	defer func() { task.End(err) }()
	err = c.config.retry(ctx, func() error {
		body, err := c.storage.open(ctx, p)
		if err != nil {
			return err
		}
		defer body.Close()
		stream := &verifying{body, disk, task, sha256.New(), 0}
		if err = copyLarge(io.Discard, stream, disk.Size); err != nil {
			task.Add(-stream.read)
		}
		return err
	})
	if errors.Is(err, errOtherBytes) {
		return fmt.Errorf("%s is not the disk that passed the gate: %w; %s", c.where(p), err, neverReplaced)
	}
	return c.blame(p, err)
}

// copyLarge hides the writer's own ReadFrom, which would use a small buffer.
func copyLarge(to io.Writer, from io.Reader, size int64) error {
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, from, make([]byte, min(size+1, 1<<20)))
	return err
}
