package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// benchCase is one row of the results. Each may use what those before it leave.
type benchCase struct {
	title   string
	wanted  bool
	result  **sample
	measure measurer
}

type measurer = func(context.Context) (sample, error)

func (b *bench) cases() []benchCase {
	r := &b.results
	build := func(version, variant string) measurer {
		return func(ctx context.Context) (sample, error) { return b.build(ctx, version, variant) }
	}
	batch := func(variants []string) measurer {
		return func(ctx context.Context) (sample, error) { return b.buildBatch(ctx, variants) }
	}
	return []benchCase{
		{"diskimage-builder", b.peer, &r.peer, b.buildWithPeer},
		{"nothing cached", b.builds, &r.cold, build(release, "default")},
		{"a new release", b.builds, &r.release, build(otherRelease, "default")},
		{"another variant", b.builds, &r.variant, medianOfThree(b.buildVariant)},
		{"nothing changed", b.builds, &r.unchanged, medianOfThree(build(release, "default"))},
		{"copy and hash", b.builds, &r.floor, medianOfThree(b.copyAndHash)},
		{"qemu-img", b.builds && b.convert, &r.convert, b.compress},
		{"few images", b.builds && b.many, &r.few, batch(sites()[:few])},
		{"many images", b.builds && b.many, &r.many, batch(sites()[few:])},
		{"large image", b.builds && b.large, &r.large, b.buildLarge},
		{"after an OS update", b.builds && b.update, &r.update, b.buildAfterUpdate},
	}
}

func (b *bench) runCases(ctx context.Context) error {
	for _, c := range b.cases() {
		if !c.wanted {
			continue
		}
		err := progress.Step(ctx, c.title, func() error {
			ctx, cancel := context.WithTimeoutCause(ctx, time.Hour, errors.New("not done in an hour"))
			defer cancel()
			s, err := c.measure(ctx)
			*c.result = &s
			return err
		})
		if err != nil {
			return fmt.Errorf("%s: %w", c.title, err)
		}
	}
	return nil
}

func (b *bench) image(version, variant string) artifact.Dir {
	return artifact.In(b.file("out"), imageName(version, variant))
}

func imageName(version, variant string) string {
	if variant == "default" {
		return "debian-12-kube-v" + version
	}
	return "debian-12-kube-" + variant + "-v" + version
}

// build measures one `nodekiln build`.
func (b *bench) build(ctx context.Context, version string, variants ...string) (sample, error) {
	args := []string{"build", version}
	for _, variant := range variants {
		args = append(args, "--variant="+variant)
	}
	before, err := folderSize(b.file("cache"))
	if err != nil {
		return sample{}, err
	}
	s, err := measure(ctx, b.nodekiln(ctx, args...))
	if err != nil {
		return s, err
	}
	for _, variant := range variants {
		dir := b.image(version, variant)
		record, err := dir.Image()
		if err != nil {
			return s, err
		}
		s.disk, s.size = dir.Disk(record), record.Size
	}
	after, err := folderSize(b.file("cache"))
	s.cacheGrowth = after - before
	return s, err
}

func (b *bench) buildVariant(ctx context.Context) (sample, error) {
	if err := os.RemoveAll(string(b.image(release, "avx2"))); err != nil {
		return sample{}, err
	}
	return b.build(ctx, release, "avx2")
}

// buildBatch builds the variants with one command, or with as few as the free space allows.
func (b *bench) buildBatch(ctx context.Context, variants []string) (total sample, err error) {
	const workSpace = 4 * gib
	var disk syscall.Statfs_t
	if err := syscall.Statfs(b.dir, &disk); err != nil {
		return total, err
	}
	fit := max(1, int((float64(disk.Bavail)*float64(disk.Bsize)-workSpace)/float64(b.results.cold.size)))
	if fit < len(variants) {
		progress.Warnf(ctx, "the disk has room for only %d images at a time", fit)
	}
	for some := range slices.Chunk(variants, fit) {
		s, err := b.build(ctx, release, some...)
		for _, variant := range some {
			err = errors.Join(err, os.RemoveAll(string(b.image(release, variant))))
		}
		if err != nil {
			return total, err
		}
		total.add(s)
	}
	total.time, total.cpu = total.time/time.Duration(len(variants)), total.cpu/time.Duration(len(variants))
	return total, nil
}

// buildAfterUpdate builds both releases, which the cache knows, on an OS that it does not. One more package
// stands for the update, since that too means a new install in which files move. Three images have a command
// each, for the time of a known release on an OS that it has never been on.
func (b *bench) buildAfterUpdate(ctx context.Context) (total sample, err error) {
	if err := errors.Join(os.RemoveAll(b.file("out")), b.lockAndFetch(ctx, "jq")); err != nil {
		return total, err
	}
	variants := sites()[:afterUpdate/2]
	others, err := b.build(ctx, otherRelease, variants...)
	if err != nil {
		return total, err
	}
	single, err := medianOfThree(func(ctx context.Context) (sample, error) {
		s, err := b.build(ctx, release, variants[0])
		total.add(s)
		variants = variants[1:]
		return s, err
	})(ctx)
	if err != nil {
		return total, err
	}
	b.results.refreshed = &single
	rest, err := b.build(ctx, release, variants...)
	total.add(others, rest)
	return total, err
}

func (b *bench) buildLarge(ctx context.Context) (sample, error) {
	if _, err := writeRandom(b.file("random"), 2*gib); err != nil {
		return sample{}, err
	}
	return b.build(ctx, release, "large")
}

// compress times qemu-img on the raw form of the new release's disk, and has it check both files.
func (b *bench) compress(ctx context.Context) (sample, error) {
	disk, raw, theirs := b.results.release.disk, b.file("disk.raw"), b.file("disk.qcow2")
	defer os.Remove(raw)
	defer os.Remove(theirs)
	qemu := func(args ...string) error { return host.Run(ctx, host.Command(ctx, "qemu-img", args...)) }
	if err := errors.Join(qemu("check", "-f", "qcow2", disk),
		qemu("convert", "-f", "qcow2", "-O", "raw", disk, raw)); err != nil {
		return sample{}, err
	}
	s, err := measure(ctx, host.Command(ctx, "qemu-img", "convert", "-c", "-f", "raw", "-O", "qcow2", raw, theirs))
	if err != nil {
		return s, err
	}
	info, err := os.Stat(theirs)
	if err != nil {
		return s, err
	}
	s.size = info.Size()
	return s, qemu("compare", "-f", "qcow2", "-F", "qcow2", disk, theirs)
}

// medianOfThree is for the floor and the cases near it, which one stall of the host can double. Memory is the highest.
func medianOfThree(measure measurer) measurer {
	return func(ctx context.Context) (s sample, err error) {
		samples := make([]sample, 3)
		for i := range samples {
			if samples[i], err = measure(ctx); err != nil {
				return s, err
			}
			s.memory = max(s.memory, samples[i].memory)
		}
		slices.SortFunc(samples, func(a, b sample) int { return cmp.Compare(a.time, b.time) })
		samples[1].memory = s.memory
		return samples[1], nil
	}
}

// copyAndHash does what no build can avoid: it writes the file, and takes its two digests.
func (b *bench) copyAndHash(context.Context) (s sample, err error) {
	from, err := os.Open(b.results.cold.disk)
	if err != nil {
		return s, err
	}
	defer from.Close()
	to, err := os.Create(b.file("copy"))
	if err != nil {
		return s, err
	}
	defer os.Remove(to.Name())
	syscall.Sync()
	start := time.Now()
	s.size, err = io.Copy(io.MultiWriter(to, sha256.New(), sha512.New()), from)
	err = errors.Join(err, to.Close())
	s.time = time.Since(start)
	return s, err
}
