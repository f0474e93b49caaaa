package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http/httptest"
	"os"
	"os/exec"

	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/lab"
)

const (
	mib = 1 << 20
	gib = 1 << 30

	release      = "1.34.3"
	otherRelease = "1.33.4"
	few, many    = 2, 20
	// afterUpdate images are built after an OS update, half of each release.
	afterUpdate = 12
)

// bench is one run of the build cases, with its work folder and its servers.
type bench struct {
	options
	workspace
	results         results
	mirror, archive *httptest.Server
	downloads       *downloadClock
}

func newBench(ctx context.Context, o options) (*bench, error) {
	programs := []host.Program{{Name: "qemu-img", Package: "qemu-utils"}}
	if o.peer {
		programs = append(programs, peerPrograms()...)
	}
	if err := host.Require(programs...); err != nil {
		return nil, err
	}
	cache, err := lab.DefaultCache()
	if err != nil {
		return nil, err
	}
	mirror, err := cache.Mirror()
	if err != nil {
		return nil, err
	}
	b := &bench{options: o}
	if b.workspace, err = newWorkspace(); err != nil {
		return nil, err
	}
	b.downloads = &downloadClock{dir: b.file("archive"), next: lab.Archive(ctx, b.file("archive"))}
	b.mirror, b.archive = httptest.NewServer(mirror), httptest.NewServer(b.downloads)
	return b, nil
}

func (b *bench) close(ctx context.Context) error {
	b.mirror.Close()
	b.archive.Close()
	// A build that was killed leaves files of its user namespace, which only this can remove.
	_ = scratch.Sweep(context.WithoutCancel(ctx), b.file("cache"))
	return os.RemoveAll(b.dir)
}

// prepare leaves a cache that holds all the downloads and nothing else.
func (b *bench) prepare(ctx context.Context) error {
	if err := b.compile(ctx); err != nil {
		return err
	}
	if _, err := writeRandom(b.file("random"), 0); err != nil {
		return err
	}
	return b.lockAndFetch(ctx)
}

// lockAndFetch writes the catalog, with these packages added to its OS.
func (b *bench) lockAndFetch(ctx context.Context, packages ...string) error {
	text, err := catalogText(packages...)
	if err != nil {
		return err
	}
	if err := os.WriteFile(b.file("versions.yaml"), text, 0o644); err != nil {
		return err
	}
	if err := host.Run(ctx, b.nodekiln(ctx, "lock")); err != nil {
		return err
	}
	return host.Run(ctx, b.nodekiln(ctx, "fetch", "--variant=default"))
}

func (b *bench) nodekiln(ctx context.Context, args ...string) *exec.Cmd {
	cmd := b.command(ctx, b.file("nodekiln"), args...)
	cmd.Env = append(cmd.Env, "NODEKILN_MIRROR="+b.mirror.URL, "NODEKILN_OS_ARCHIVE="+b.archive.URL)
	return cmd
}

// catalogText is the lab's catalog, on the newest Debian that the peer knows, with the cases' variants.
func catalogText(packages ...string) ([]byte, error) {
	type settings = map[string]any
	var c struct {
		Schema           int
		Defaults         settings
		Variants, Series map[string]settings
	}
	if err := yaml.Unmarshal([]byte(lab.Catalog), &c); err != nil {
		return nil, err
	}
	c.Defaults["os"] = "debian-12"
	c.Defaults["runc"] = "distro" // the lab's own needs Debian 13
	if len(packages) > 0 {
		c.Defaults["packages"] = packages
	}
	c.Variants = map[string]settings{
		"avx2":  {"cpu": "x86-64-v3"},
		"large": {"disk_size": "64GiB", "files": []settings{{"path": "/opt/random", "source": "random"}}},
	}
	for i, name := range sites() {
		c.Variants[name] = settings{"sysctls": settings{"vm.max_map_count": 262144 + i}}
	}
	for _, series := range c.Series {
		series["variants"] = append(sites(), "default", "avx2", "large")
	}
	return yaml.Marshal(c)
}

// sites names variants that differ in one setting.
func sites() (names []string) {
	for i := range few + many {
		names = append(names, fmt.Sprintf("site%02d", i))
	}
	return names
}

func writeRandom(path string, size int64) (artifact.File, error) {
	f, err := os.Create(path)
	if err != nil {
		return artifact.File{}, err
	}
	file, err := artifact.DigestsOf(io.LimitReader(rand.NewChaCha8([32]byte{}), size), f)
	return file, errors.Join(err, f.Close())
}
