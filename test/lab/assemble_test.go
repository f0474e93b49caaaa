package lab

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestPartIsBuiltOnceForEachRecipe(t *testing.T) {
	cache := Cache(t.TempDir())
	var builds atomic.Int32
	build := func(context.Context, workshop) error { builds.Add(1); return nil }
	p := part{name: "top", needs: []part{{name: "below", recipe: "1", build: build}}, build: build}
	var group errgroup.Group
	for range 4 {
		group.Go(func() error { return cache.ensure(t.Context(), p) })
	}
	expect.OK(t, group.Wait())
	if builds.Load() != 2 {
		t.Errorf("%d builds of two parts", builds.Load())
	}
	p.needs[0].recipe = "2"
	expect.OK(t, cache.ensure(t.Context(), p))
	if builds.Load() != 4 {
		t.Errorf("%d builds, want both parts rebuilt for the new recipe", builds.Load())
	}
}

func TestFailedPartLeavesNothing(t *testing.T) {
	cache, failure := Cache(t.TempDir()), errors.New("no luck")
	p := part{name: "half", build: func(_ context.Context, w workshop) error {
		put(t, filepath.Join(w.out, "file"), "half")
		return failure
	}}
	if err := cache.ensure(t.Context(), p); !errors.Is(err, failure) || exists(cache.dir(p)) {
		t.Errorf("got %v; part exists: %t", err, exists(cache.dir(p)))
	}
}

func TestDownloadFromMakerIsChecked(t *testing.T) {
	site, out := t.TempDir(), t.TempDir()
	put(t, filepath.Join(site, "good"), "program")
	put(t, filepath.Join(site, "bad"), "changed")
	put(t, filepath.Join(site, "sums"), armouredList(strings.TrimPrefix(digestOf([]byte("program")), "sha256:"), "good"))
	url := serve(t, mirror{site})
	for name, want := range map[string]bool{"good": true, "bad": false, "absent": false} {
		path := filepath.Join(out, name)
		if err := downloadChecked(t.Context(), url+"/"+name, url+"/sums", path); (err == nil) != want || exists(path) != want {
			t.Errorf("%s: got %v; file exists: %t", name, err, exists(path))
		}
	}
}

func TestOneVersionNeedsOnlyItsOwnParts(t *testing.T) {
	parts, catalog, err := contentsFor("1.34.3")
	expect.OK(t, err)
	expect.Equal(t, "the catalog's release", strings.Contains(catalog, `"1.34": {versions: [1.34.3], crictl: 1.34.0}`), true)
	ids, all := fmt.Sprint(slice.Map(parts, part.id)), slice.Map(contents(), part.id)
	for name, want := range map[string]bool{
		"containerd-": false, "crictl-1.34.0": true, "etcd-3.6.5": true, "coredns-1.12.1": true, "pause-3.9": true,
		"etcd-3.5": false, "coredns-1.12.0": false, "flannel": false, "1.33": false, oldKubernetes: false,
	} {
		expect.Equal(t, "having "+name, strings.Contains(ids, name), want)
	}
	expect.Equal(t, "what the mirror would not serve", len(slice.Without(slice.Map(parts, part.id), all)), 0)
	expect.Error(t, Cache(t.TempDir()).Assemble(t.Context(), "1.34"), `no Kubernetes "1.34"`, "1.34.3, 1.33.4")
}
