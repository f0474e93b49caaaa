package lock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/oci"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/manifests"
)

// What to do when a file is gone or has changed.
const (
	downloadAdvice = "if upstream has really replaced or withdrawn it, " +
		"run `nodekiln lock --refresh` and review the change"
	baseAdvice    = "check the base's url and digest in the catalog"
	archiveAdvice = "it has left the archive: run `nodekiln lock --refresh-os` for current packages, " +
		"or name an archive that still has it with --os-snapshot"
	repositoryAdvice = "it has left the repository: run `nodekiln lock --refresh-os` for current packages"
	folderAdvice     = "the mirror folder is incomplete or damaged: " +
		"run `nodekiln mirror` with this lock where there is a network"
)

func advise(client *fetch.Client, err error, advice string) error {
	if !errors.Is(err, fetch.ErrNotFound) && !errors.Is(err, fetch.ErrChanged) {
		return err
	}
	if client.Offline() {
		advice = folderAdvice
	}
	return fmt.Errorf("%w; %s", err, advice)
}

// item is one file of an image's inputs.
type item struct {
	what       string
	sha256     string
	size       int64 // 0 if not known
	mirrorPath string
	advice     string
	// sources is called only for a file that the cache lacks: finding an archive takes time.
	sources func() ([]fetch.Source, error)
}

// atURL gives the item with its place upstream.
func (it item) atURL(client *fetch.Client, url string) (_ item, err error) {
	it.sources = func() ([]fetch.Source, error) {
		source, err := client.Upstream(url)
		return []fetch.Source{source}, err
	}
	it.mirrorPath, err = fetch.MirrorPath(url)
	return it, err
}

// inRegistry gives the item with its place in a repository, which knows it by its SHA-256.
func (it item) inRegistry(repository fetch.Repository, kind fetch.Kind) item {
	id := "sha256:" + it.sha256
	it.mirrorPath = repository.MirrorPath(kind, id)
	it.sources = func() ([]fetch.Source, error) { return []fetch.Source{repository.Source(kind, id)}, nil }
	return it
}

// Fetch brings an image's inputs into the cache, and verifies those that are there.
func Fetch(ctx context.Context, client *fetch.Client, img catalog.Image, in Inputs) (Fetched, error) {
	fetched, _, err := fetchItems(ctx, client, img, in)
	return fetched, err
}

func fetchItems(ctx context.Context, client *fetch.Client, img catalog.Image, in Inputs) (Fetched, []item, error) {
	stock, err := listStock(ctx, client, img, in)
	if err != nil {
		return Fetched{}, nil, err
	}
	paths, err := ensureCached(ctx, client, stock.items)
	return Fetched{Paths: paths, Images: stock.Images}, stock.items, err
}

// ensureCached makes sure that the cache has the items, and returns the file for each SHA-256.
func ensureCached(ctx context.Context, client *fetch.Client, items []item) (map[string]string, error) {
	paths := map[string]string{}
	var distinct, missing []item
	for _, it := range items {
		if paths[it.sha256] == "" {
			paths[it.sha256] = client.Path(it.sha256)
			distinct = append(distinct, it)
		}
	}
	cached := make([]bool, len(distinct))
	err := inParallel(ctx, runtime.GOMAXPROCS(0), len(distinct), func(ctx context.Context, i int) error {
		cached[i] = client.Has(ctx, distinct[i].sha256)
		return nil
	})
	for i, it := range distinct {
		if !cached[i] {
			missing = append(missing, it)
		}
	}
	if err == nil && len(missing) > 0 {
		err = download(ctx, client, missing)
	}
	return paths, err
}

// inParallel calls work for each index below n, and stops at the first error.
func inParallel(parent context.Context, limit, n int, work func(ctx context.Context, i int) error) error {
	group, ctx := errgroup.WithContext(parent)
	group.SetLimit(limit)
	for i := 0; i < n && ctx.Err() == nil; i++ {
		group.Go(func() error { return work(ctx, i) })
	}
	err := group.Wait()
	return cmp.Or(context.Cause(parent), err)
}

func download(ctx context.Context, client *fetch.Client, items []item) error {
	files := make([]fetch.File, len(items))
	var total atomic.Int64
	err := inParallel(ctx, connections, len(items), func(ctx context.Context, i int) error {
		it := items[i]
		sources, err := it.sources()
		if err != nil {
			return fmt.Errorf("%s: %w", it.what, err)
		}
		files[i] = fetch.File{Digest: "sha256:" + it.sha256, Size: it.size, Sources: sources}
		if it.size == 0 {
			it.size = client.Size(ctx, sources[0])
		}
		total.Add(it.size)
		return nil
	})
	if err != nil {
		return err
	}
	title := fmt.Sprintf("download %d files", len(items))
	if len(items) == 1 {
		title = "download " + items[0].what
	}
	task := progress.Start(ctx, title, total.Load())
	err = inParallel(ctx, connections, len(items), func(ctx context.Context, i int) error {
		if _, err := client.Get(ctx, files[i], task); err != nil {
			return fmt.Errorf("%s: %w", items[i].what, advise(client, err, items[i].advice))
		}
		return nil
	})
	task.End(err)
	return err
}

func downloadItems(client *fetch.Client, img catalog.Image, downloads []Download) (items []item, err error) {
	for _, d := range downloads {
		it := item{what: d.Name + " " + d.Version, sha256: d.SHA256, advice: downloadAdvice}
		if d.Name == baseName {
			// Only the catalog has the URL's credentials.
			it.what, it.advice, d.URL = baseName, baseAdvice, cmp.Or(img.Base.URL, d.URL)
		}
		if it, err = it.atURL(client, d.URL); err != nil {
			return nil, fmt.Errorf("%s: %w", it.what, err)
		}
		items = append(items, it)
	}
	return items, nil
}

func packageItems(client *fetch.Client, img catalog.Image, system System) (items []item, err error) {
	os, err := manifests.System(system.OS)
	if err != nil {
		return nil, err
	}
	for _, p := range system.Packages {
		it := item{what: "package " + p.Name + " " + p.Version, sha256: p.SHA256, size: p.Size}
		isSource := func(r catalog.AptRepository) bool { return r.Name == p.Archive }
		if a, ok := slice.Find(os.Archives, func(a manifests.Archive) bool { return a.Name == p.Archive }); ok {
			it.mirrorPath, it.advice = path.Join(p.Archive, p.Path), archiveAdvice
			it.sources = func() (sources []fetch.Source, err error) {
				archive, err := client.Archive(a)
				for _, root := range append([]fetch.Source{archive}, client.Snapshots(a)...) {
					sources = append(sources, root.Join(p.Path))
				}
				return sources, err
			}
		} else if r, ok := slice.Find(img.AptRepositories, isSource); ok {
			folder, err := fetch.MirrorPath(r.URL)
			if err != nil {
				return nil, fmt.Errorf("repository %s: %w", p.Archive, err)
			}
			it.mirrorPath, it.advice = path.Join(folder, p.Path), repositoryAdvice
			it.sources = func() ([]fetch.Source, error) {
				root, err := client.Repository(r.URL)
				return []fetch.Source{root.Join(p.Path)}, err
			}
		} else {
			return nil, stale("%s comes from %q, which the catalog does not have", it.what, p.Archive)
		}
		items = append(items, it)
	}
	return items, nil
}

// imageItems reads the images' manifests, which say what else to fetch.
func imageItems(ctx context.Context, client *fetch.Client, images []Image) ([]oci.Image, []item, error) {
	fetched, items := make([]oci.Image, len(images)), make([][]item, len(images))
	err := inParallel(ctx, connections, len(images), func(ctx context.Context, i int) error {
		what := "image " + images[i].Ref
		repository, _, err := client.Registry(images[i].Ref)
		if err != nil {
			return err
		}
		image, err := repository.Image(ctx, images[i].Digest)
		if err != nil {
			return fmt.Errorf("%s: %w", what, advise(client, err, downloadAdvice))
		}
		image.Ref = images[i].Ref
		fetched[i] = image
		add := func(kind fetch.Kind, blobs ...v1.Descriptor) {
			for _, d := range blobs {
				it := item{what: what, sha256: d.Digest.Hex, size: d.Size, advice: downloadAdvice}
				items[i] = append(items[i], it.inRegistry(repository, kind))
			}
		}
		add(fetch.Manifests, image.Target, image.Manifest)
		add(fetch.Blobs, image.Config)
		add(fetch.Blobs, image.Layers...)
		return nil
	})
	return fetched, slices.Concat(items...), err
}

// Pull brings container images into the cache: by the lock's digest where it has one, and else by the one
// that the tag names now. The lock may be nil.
func (l *Lock) Pull(ctx context.Context, client *fetch.Client, refs []string) (FetchedAddons, error) {
	var images []Image
	for _, ref := range refs {
		_, id, err := client.Registry(ref)
		if err != nil {
			return FetchedAddons{}, err
		}
		locked, _ := find(l.clone().Images, ref)
		images = append(images, Image{ref, cmp.Or(locked.Digest, id)})
	}
	return fetchAddons(ctx, client, nil, images)
}

// SaveMirror writes an image's inputs into a folder that can then serve as the mirror.
// Files that are already right stay untouched, and each other one appears whole or not at all.
func SaveMirror(ctx context.Context, client *fetch.Client, dir string, img catalog.Image, in Inputs) error {
	_, items, err := fetchItems(ctx, client, img, in)
	if err != nil {
		return err
	}
	return saveItems(ctx, client, dir, items)
}

// SaveAddons does as SaveMirror for an image's add-ons. Those on this machine travel with the catalog.
func (l *Lock) SaveAddons(ctx context.Context, client *fetch.Client, dir string, img catalog.Image) error {
	if err := l.fitInMirror(img.Testing.Addons); err != nil {
		return err
	}
	fetched, err := l.Addons(ctx, client, img)
	if err != nil || len(fetched.items) == 0 {
		return err
	}
	return saveItems(ctx, client, dir, fetched.items)
}

// fitInMirror refuses an add-on whose path in a mirror, which has no query, another file of the lock needs too.
func (l *Lock) fitInMirror(addons []catalog.Addon) error {
	files := l.clone().AddonFiles
	for _, a := range addons {
		wanted, _ := fileOf(a)
		own, locked := find(files, wanted.key())
		clashes := func(f addonFile) bool { return f.describe() == own.describe() && f.SHA256 != own.SHA256 }
		if locked && slices.ContainsFunc(files, clashes) {
			return fmt.Errorf("add-on %s: the lock also has %s with another query, and a mirror keeps one file "+
				"for both; save this one beside the catalog and give its path", a.Name, own.From)
		}
	}
	return nil
}

func saveItems(ctx context.Context, client *fetch.Client, dir string, items []item) error {
	slices.SortFunc(items, func(a, b item) int { return strings.Compare(a.mirrorPath, b.mirrorPath) })
	items = slices.CompactFunc(items, func(a, b item) bool { return a.mirrorPath == b.mirrorPath })
	// With one writer at a time, temporary files can have fixed names, and a killed run leaves none for long.
	unlock, err := scratch.Lock(ctx, filepath.Join(dir, ".lock"), time.Hour)
	if err != nil {
		return err
	}
	defer unlock()
	return progress.Step(ctx, "save to "+dir, func() error {
		return inParallel(ctx, runtime.GOMAXPROCS(0), len(items), func(ctx context.Context, i int) error {
			it := items[i]
			if !filepath.IsLocal(it.mirrorPath) {
				return fmt.Errorf("%s: the path %q leads out of the mirror", it.what, it.mirrorPath)
			}
			target := filepath.Join(dir, it.mirrorPath)
			sum, err := artifact.HashFile(ctx, target)
			if sum == it.sha256 {
				return nil
			}
			if err == nil {
				progress.Warnf(ctx, "replacing %s: its SHA-256 is %s, and the lock says %s", target, sum, it.sha256)
			}
			return copyAtomically(ctx, client.Path(it.sha256), target)
		})
	})
}

func copyAtomically(ctx context.Context, from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	in, err := os.Open(from)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.Create(to + ".partial")
	if err != nil {
		return err
	}
	defer os.Remove(out.Name())
	defer out.Close()
	defer context.AfterFunc(ctx, func() { in.Close() })()
	if _, err := io.Copy(out, in); err != nil {
		return err
	}
	// The folder is often on a disk that is about to be unplugged.
	if err := out.Sync(); err != nil {
		return err
	}
	return os.Rename(out.Name(), to)
}
