// Package builder turns a catalog entry and its locked inputs into a disk
// image, with no VM, loop device or root.
//
// The operating system is installed once and cached as a file system. Each
// image is that file system with its own files written into the free space, so
// the system's blocks stay in place and need not be compressed again.
package builder

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/manifests"
)

// timeout bounds one build, and so also the wait for another that holds what we need.
const timeout = 2 * time.Hour

// Builder builds images. Several builds may run at once, in one process or many.
type Builder struct {
	Cache   string
	Client  *fetch.Client
	Version string // of nodekiln, for the record
	Catalog catalog.Checkout

	toolsFound sync.Once
	tools      []artifact.Tool
	toolsErr   error
}

// Current reports whether record is of an image built from these very inputs. It does not read the disk.
func (b *Builder) Current(ctx context.Context, img catalog.Image, in lock.Inputs, record artifact.Image) bool {
	r, err := newRecipe(ctx, img, in)
	return err == nil && r.key() == record.BuildKey
}

// SameDisk is Current for the inputs that shape the disk. If only others have changed, Build writes a new record.
func (b *Builder) SameDisk(ctx context.Context, img catalog.Image, in lock.Inputs, record artifact.Image) bool {
	r, err := newRecipe(ctx, img, in)
	return err == nil && strings.HasPrefix(record.BuildKey, r.diskKey())
}

// Build makes the image in dir, unless it is there already, and reports whether it had to.
func (b *Builder) Build(
	ctx context.Context, img catalog.Image, in lock.Inputs, dir artifact.Dir,
) (record artifact.Image, built bool, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the build took more than %s", timeout))
	defer cancel()
	r, err := newRecipe(ctx, img, in)
	if err != nil {
		return record, false, err
	}
	unlock, err := scratch.LockDir(ctx, string(dir), timeout)
	if err != nil {
		return record, false, err
	}
	defer unlock()
	old, _ := dir.Image()
	if strings.HasPrefix(old.BuildKey, r.diskKey()) && dir.CheckDisk(ctx, old) == nil {
		return b.describe(ctx, r, dir, old)
	}

	log := &buildLog{path: dir.File(artifact.LogsDir, "build.log")}
	defer func() { log.file.Close() }() // which a nil file allows
	record, err = b.build(ctx, &job{recipe: r, cache: b.Cache, log: log}, dir, old)
	switch {
	case err == nil:
		return record, true, nil
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case errors.Is(err, ext4.ErrFull):
		err = fmt.Errorf("the content does not fit a disk of %s; raise disk_size in the catalog: %w",
			progress.Bytes(img.DiskSize), err)
	}
	if log.file != nil {
		err = fmt.Errorf("%w\nthe whole log is %s", err, log.path)
	}
	return record, false, err
}

// describe brings up to date the evidence of a disk that needs no building.
func (b *Builder) describe(
	ctx context.Context, r *recipe, dir artifact.Dir, old artifact.Image,
) (record artifact.Image, changed bool, err error) {
	found, err := b.inventoryOf(ctx, dir, old)
	if err != nil {
		return record, false, err
	}
	if old.BuildKey == r.key() {
		return evidence.Renew(dir, old, r.Recorded(), found)
	}
	record = r.recordFor(old)
	record.Catalog = b.Catalog.Commit(ctx, r.Image)
	return record, true, evidence.Commit(dir, record, found)
}

// build makes the disk, and puts it in dir in place of old, if there is one.
func (b *Builder) build(ctx context.Context, j *job, dir artifact.Dir, old artifact.Image) (artifact.Image, error) {
	var err error
	// While the work folder exists, trimming the cache spares the downloads.
	if j.work, err = scratch.New(ctx, b.Cache, "build"); err != nil {
		return artifact.Image{}, err
	}
	defer j.work.Remove()
	if err := b.prepare(ctx, j); err != nil {
		return artifact.Image{}, err
	}
	defer os.Remove(evidence.Partial(dir))
	var found inventory.Inventory
	packages, file, err := j.run(ctx, evidence.Partial(dir), func(ctx context.Context, root ext4.FS) (err error) {
		found, err = takeInventory(ctx, root, j.work.Path)
		return err
	})
	if err != nil {
		return artifact.Image{}, err
	}
	record := j.record(packages, file, artifact.Builder{Version: b.Version, Revision: Revision, Tools: j.tools})
	record.Catalog = b.Catalog.Commit(ctx, j.Image)
	inventory.Cache(b.Cache).Keep(record.SHA256, found)
	if old.SHA256 != record.SHA256 {
		return record, evidence.Replace(dir, record, found)
	}
	// What was known of these bytes still holds.
	record.Built = old.Built
	if err := os.Rename(evidence.Partial(dir), dir.Disk(record)); err != nil {
		return record, err
	}
	return record, evidence.Commit(dir, record, found)
}

// prepare gives the job its tools and its inputs, side by side since programs are slow to tell their versions.
// What this machine lacks is the first thing to report, and ends the downloads.
func (b *Builder) prepare(ctx context.Context, j *job) (err error) {
	gathering, stop := context.WithCancel(ctx)
	defer stop()
	var inputs errgroup.Group
	inputs.Go(func() (err error) {
		if j.stock, err = lock.Gather(gathering, b.Client, j.Image, j.inputs); err != nil {
			return err
		}
		return j.checkKubelet(gathering)
	})
	if j.tools, err = b.toolVersions(ctx); err != nil {
		stop()
	}
	return cmp.Or(err, inputs.Wait())
}

// Receive is Build for an image that another machine has made in from, and reports whether dir
// lacked it. That machine ran the hooks, so only the disk is taken, and the record if it says what
// these inputs give. No smoke record or signature comes along.
func (b *Builder) Receive(
	ctx context.Context, img catalog.Image, in lock.Inputs, from, dir artifact.Dir,
) (record artifact.Image, fresh bool, err error) {
	r, err := newRecipe(ctx, img, in)
	if err != nil {
		return record, false, err
	}
	if record, err = r.offeredIn(ctx, from); err != nil {
		return record, false, err
	}
	unlock, err := scratch.LockDir(ctx, string(dir), timeout)
	if err != nil {
		return record, false, err
	}
	defer unlock()
	if old, _ := dir.Image(); old.BuildKey == r.key() && old.SHA256 == record.SHA256 && dir.CheckDisk(ctx, old) == nil {
		return b.describe(ctx, r, dir, old)
	}
	if _, err := os.Lstat(dir.File(artifact.ImageFile)); err == nil {
		return record, false, fmt.Errorf("%s holds another build; remove it, or choose another --out", dir)
	}
	// Not from the cache, to which that machine may have written.
	found, err := b.readInventory(ctx, from, record)
	if err != nil {
		return record, false, err
	}
	inventory.Cache(b.Cache).Keep(record.SHA256, found)
	record.Catalog = b.Catalog.Commit(ctx, img)
	_ = os.Remove(evidence.Partial(dir))
	defer os.Remove(evidence.Partial(dir))
	if err := linkOrCopy(from.Disk(record), evidence.Partial(dir)); err != nil {
		return record, false, err
	}
	return record, true, evidence.Replace(dir, record, found)
}

// buildLog is made when something is first written to it: a build on a cached
// system has nothing to say, and keeps the log of the build that had.
type buildLog struct {
	path string
	file *os.File
}

func (l *buildLog) Write(p []byte) (n int, err error) {
	if l.file == nil {
		if err := artifact.WriteFile(l.path, nil); err != nil {
			return 0, err
		}
		if l.file, err = os.OpenFile(l.path, os.O_WRONLY, 0); err != nil {
			return 0, err
		}
	}
	return l.file.Write(p)
}

// BaseStatus returns dpkg's status file from a base disk, for resolving packages on top of it.
func (b *Builder) BaseStatus(ctx context.Context, disk, osName string) ([]byte, error) {
	work, err := scratch.New(ctx, b.Cache, "base")
	if err != nil {
		return nil, err
	}
	defer work.Remove()
	base, err := openBase(ctx, disk, osName, work.Path)
	if err != nil {
		return nil, err
	}
	return base.Root.ReadFile(ctx, dpkgStatus)
}

// key has two halves, as that of an image from Packer has. The second is of what only image.json says: a
// change there needs no new disk, but must still reach the clouds.
func (r *recipe) key() string {
	said := []any{
		r.Drivers, r.Owed(), r.Glance(), r.ImageRepository, r.inputs.Downloads, r.local.records(),
		r.Recorded().SmokeChecks,
	}
	return r.diskKey() + hashOf(said)[:halfKey]
}

const halfKey = 32

// diskKey changes with whatever shapes the disk, and with nothing else. Packages, components' versions and
// container images enter it as the lock resolves them, and local files by their content.
func (r *recipe) diskKey() string {
	shaping := []any{
		r.revision, r.os, manifests.CPU(r.CPU).Flags,
		r.Name, r.Kubernetes, r.Variant, r.CPU, r.Containerd, r.Images, r.RegistryMirrors,
		r.KernelArgs, r.Sysctls, r.Modules, r.Datasources, r.file(),
		r.NTPServers, r.Proxy, r.Kubelet, r.Storage, r.storage(),
		r.inputs.System, r.inputs.Images, r.inputs.Pause, r.local.Certificates, r.local.Files,
	}
	for _, d := range r.inputs.Downloads {
		shaping = append(shaping, d.Name, d.Version, d.SHA256)
	}
	for _, hook := range r.local.Hooks {
		shaping = append(shaping, hook.SHA256)
	}
	return hashOf(shaping)[:halfKey]
}

// record describes the image that has these packages.
func (r *recipe) record(packages []artifact.Package, file artifact.File, by artifact.Builder) artifact.Image {
	record := artifact.Image{
		Schema: artifact.Schema, Identity: r.Identity(), File: r.file(), Built: time.Now().UTC().Truncate(time.Second),
		BuildKey: r.key(), Glance: r.Glance(), Builder: by, Drivers: r.Drivers, Suites: r.Owed(),
		Settings: r.Recorded(), SBOMSchema: evidence.SBOMSchema, Promises: artifact.Promises(),
		Inputs: artifact.Inputs{
			Components: r.listComponents(packages), Packages: packages, Local: r.local.records(),
			ImageRepository: r.ImageRepository, Pause: r.inputs.Pause,
		},
	}
	record.Size, record.SHA256, record.SHA512 = file.Size, file.SHA256, file.SHA512
	for _, image := range r.inputs.Images {
		record.Inputs.Images = append(record.Inputs.Images, artifact.ContainerImage(image))
	}
	return record
}

// recordFor is the record that the recipe gives to a disk that is built already.
func (r *recipe) recordFor(built artifact.Image) artifact.Image {
	record := r.record(built.Inputs.Packages, built.File, built.Builder)
	record.Built = built.Built
	return record
}

// offeredIn returns the record in dir if it is true of the recipe and of the disk.
func (r *recipe) offeredIn(ctx context.Context, dir artifact.Dir) (artifact.Image, error) {
	for _, file := range []string{artifact.ImageFile, r.Name + "." + r.Format} {
		if info, err := os.Lstat(dir.File(file)); err != nil {
			return artifact.Image{}, fmt.Errorf("%w; the build failed, or its folder lies elsewhere", err)
		} else if !info.Mode().IsRegular() {
			return artifact.Image{}, fmt.Errorf("%s is not a regular file", dir.File(file))
		}
	}
	got, err := dir.Image()
	if err != nil {
		return got, err
	}
	// These are written anew, whatever the other machine says.
	got.Settings, got.Catalog, got.SBOMSchema = r.Recorded(), nil, evidence.SBOMSchema
	wrong := differingKeys(got, r.recordFor(got))
	if checkInstalled(got.Inputs.Packages, r.inputs.System.Packages) != nil {
		wrong = append(wrong, "packages")
	}
	if len(wrong) > 0 {
		return got, fmt.Errorf("%s differs from the catalog and the lock in: %s; "+
			"build it again, from the same commit and with the same nodekiln",
			dir.File(artifact.ImageFile), strings.Join(wrong, ", "))
	}
	return got, dir.CheckDisk(ctx, got)
}

// differingKeys compares the records as JSON, so that it misses no key that they gain later.
func differingKeys(a, b artifact.Image) []string {
	byKey := func(record artifact.Image) (values map[string]json.RawMessage) {
		text, _ := json.Marshal(record) // plain data
		_ = json.Unmarshal(text, &values)
		return values
	}
	first, second := byKey(a), byKey(b)
	keys := slice.SortedSet(slices.Collect(maps.Keys(first)), slices.Collect(maps.Keys(second)))
	return slice.Filter(keys, func(key string) bool { return !bytes.Equal(first[key], second[key]) })
}
