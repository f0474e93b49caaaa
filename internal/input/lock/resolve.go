package lock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/Masterminds/semver/v3"
	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/base/arch"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/sandbox"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/secreturl"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/image/driver"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/manifests"
)

const (
	defaultImageRepository = "registry.k8s.io"
	baseName               = "base"
)

// release says where a component's files are. {v} stands for the version.
type release struct {
	folder, file string
	checksum     string // {file} is the file's name
}

var kubernetesRelease = "https://dl.k8s.io/release/v{v}/bin/" + arch.Node.Platform() + "/"

func onGitHub(project string) string {
	return "https://github.com/" + project + "/releases/download/v{v}/"
}

var releases = map[string]release{
	"kubeadm":    {kubernetesRelease, "kubeadm", "{file}.sha256"},
	"kubelet":    {kubernetesRelease, "kubelet", "{file}.sha256"},
	"kubectl":    {kubernetesRelease, "kubectl", "{file}.sha256"},
	"containerd": {onGitHub("containerd/containerd"), "containerd-{v}-linux-{arch}.tar.gz", "{file}.sha256sum"},
	"runc":       {onGitHub("opencontainers/runc"), "runc.{arch}", "runc.sha256sum"},
	"cni":        {onGitHub("containernetworking/plugins"), "cni-plugins-linux-{arch}-v{v}.tgz", "{file}.sha256"},
	"crictl":     {onGitHub("kubernetes-sigs/cri-tools"), "crictl-v{v}-linux-{arch}.tar.gz", "{file}.sha256"},
}

// needs is what one image asks of a lock: entries with their keys filled in, and nothing resolved.
type needs struct {
	image       catalog.Image
	os          manifests.OS
	downloads   []wantedDownload // kubeadm first
	list        imageList
	extraImages []string // beside kubeadm's
	system      systemEntry
}

type wantedDownload struct {
	Download
	checksumURL string
}

func needsOf(img catalog.Image) (needs, error) {
	os, err := manifests.System(img.OS)
	if err != nil {
		return needs{}, err
	}
	n := needs{image: img, os: os, system: systemEntry{OS: os.Name, Base: img.Base.Digest}}
	n.list.Version = img.Kubernetes
	n.list.Repository = cmp.Or(strings.TrimRight(img.ImageRepository, "/"), defaultImageRepository)
	requested := os.With(img.Packages, img.Storage...)
	for _, c := range []struct{ name, version string }{
		{"kubeadm", img.Kubernetes}, {"kubelet", img.Kubernetes}, {"kubectl", img.Kubernetes},
		{"containerd", img.Containerd}, {"runc", img.Runc}, {"cni", img.CNI}, {"crictl", img.Crictl},
	} {
		switch _, err := semver.StrictNewVersion(c.version); {
		case err == nil:
			n.downloads = append(n.downloads, downloadOf(c.name, c.version))
		case c.version != catalog.Distro:
			return needs{}, fmt.Errorf("%s: %q is not a version such as 1.2.3", c.name, c.version)
		case os.Components[c.name] == "":
			return needs{}, fmt.Errorf("%s has no package of %s; give a version in place of %q",
				os.Name, c.name, c.version)
		default:
			requested = append(requested, os.Components[c.name])
		}
	}
	n.system.Requested = slice.SortedSet(requested)
	if len(img.Drivers) > 0 {
		for _, image := range driver.Choose(img.Drivers...).Pulls() {
			n.extraImages = append(n.extraImages, n.list.Repository+"/"+image)
		}
	}
	for _, image := range img.Images {
		n.extraImages = append(n.extraImages, image.Ref)
	}
	names := archiveNames(os)
	for _, r := range img.AptRepositories {
		if slices.Contains(names, r.Name) {
			return needs{}, fmt.Errorf("apt repository %q has the name of another repository or of an "+
				"archive of %s; rename it", r.Name, os.Name)
		}
		names = append(names, r.Name)
		url := strings.TrimRight(secreturl.Public(r.URL), "/")
		n.system.Repositories = put(n.system.Repositories, repository{r.Name, url, r.Suite, r.Components})
	}
	return n, nil
}

func archiveNames(os manifests.OS) []string {
	return slice.Map(os.Archives, func(archive manifests.Archive) string { return archive.Name })
}

func downloadOf(name, version string) wantedDownload {
	r, fill := releases[name], strings.NewReplacer("{v}", version, "{arch}", arch.Node.Name).Replace
	checksum := strings.ReplaceAll(r.checksum, "{file}", r.file)
	d := Download{Name: name, Version: version, URL: fill(r.folder + r.file)}
	return wantedDownload{d, fill(r.folder + checksum)}
}

// describe tells a system from its OS's plain one.
func (s systemEntry) describe() string {
	os, _ := manifests.System(s.OS)
	text := s.OS
	if extra := slice.Without(s.Requested, os.Packages); len(extra) > 0 {
		text += " with " + strings.Join(extra, " ")
	}
	for _, r := range s.Repositories {
		text += " +" + r.Name
	}
	if s.Base != "" {
		text += fmt.Sprintf(" on base %.19s", s.Base)
	}
	return text
}

// connections is how many requests run at once.
const connections = 8

// Resolver makes locks.
type Resolver struct {
	Client *fetch.Client
	Cache  string
	// BaseStatus returns /var/lib/dpkg/status from a base disk, which must be of that OS.
	BaseStatus func(ctx context.Context, diskPath, osName string) ([]byte, error)
	// TrustedRoot is the file to verify Kubernetes's signatures with. Empty means the public Sigstore's.
	TrustedRoot string

	keyring string // in place of the OS's, since tests cannot sign with a distribution's key
}

// Options say what to resolve beyond what is missing.
type Options struct {
	Refresh   bool // downloads, add-ons and container images
	RefreshOS bool // OS packages
	// VerifySignatures says whether to verify Kubernetes's binaries. Nil means yes if the old lock has any verified.
	VerifySignatures *bool
	// Only, if set, limits the work to these images. The others keep what entries they have.
	Only []catalog.Image
}

// Resolve returns a lock with what images need and nothing else. It keeps the entries of old,
// which may be nil, and needs no network if those suffice. If something fails, it
// returns all that succeeded together with the errors, and drops nothing.
func (r Resolver) Resolve(ctx context.Context, old *Lock, images []catalog.Image, o Options) (*Lock, error) {
	run := &resolution{Resolver: r, options: o, lock: old.clone(), old: old.clone(), sums: localSums{}}
	if len(o.Only) == 0 {
		o.Only = images
	}
	var all, selected []needs
	for _, img := range images {
		if n, err := needsOf(img); err == nil {
			all = append(all, n)
		}
	}
	for _, img := range o.Only {
		if n, err := needsOf(img); err != nil {
			run.fail(fmt.Errorf("%s: %w", img.Name, err))
		} else {
			selected = append(selected, n)
		}
	}
	var wg sync.WaitGroup
	wg.Go(func() {
		run.resolveDownloads(ctx, selected)
		run.resolveLists(ctx, run.resolveSignatures(ctx, selected))
		run.resolveAddonFiles(ctx, selected)
		run.resolveAddons(ctx, selected)
		run.resolveImages(ctx, selected)
	})
	wg.Go(func() {
		run.resolveBases(ctx, selected)
		run.resolveSystems(ctx, selected)
	})
	wg.Wait()
	if ctx.Err() != nil {
		run.errs = []error{context.Cause(ctx)}
	}
	if len(run.errs) > 0 {
		// A typing mistake in the catalog must not cost the entries of what it replaced.
		slices.SortFunc(run.errs, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
		distinct := slices.CompactFunc(run.errs, func(a, b error) bool { return a.Error() == b.Error() })
		return run.lock, errors.Join(distinct...)
	}
	if len(all) < len(images) { // what a faulty image needs is not known
		return run.lock, nil
	}
	return run.lock.neededBy(slices.Concat(all, selected), run.sums), nil
}

// resolution is one run of Resolve.
type resolution struct {
	Resolver
	options Options
	old     *Lock
	sums    localSums // for one goroutine at a time

	mu   sync.Mutex // guards what follows
	lock *Lock
	errs []error
}

func (r *resolution) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.errs = append(r.errs, err)
}

// jobs finds the entry for each key.
type jobs[E entry] map[string]func() (E, error)

// run runs the jobs whose entries are missing or to be refreshed. Only its caller may use entries meanwhile.
func (todo jobs[E]) run(ctx context.Context, r *resolution, title string, entries *[]E, refresh bool) {
	for _, e := range *entries {
		if !refresh {
			delete(todo, e.key())
		}
	}
	if len(todo) == 0 || ctx.Err() != nil {
		return
	}
	_ = progress.Step(ctx, title, func() error { // each error is kept by fail
		var group errgroup.Group
		group.SetLimit(connections)
		for _, job := range todo {
			group.Go(func() error {
				e, err := job()
				if err != nil {
					r.fail(err)
					return err
				}
				r.mu.Lock()
				defer r.mu.Unlock()
				*entries = put(*entries, e)
				return nil
			})
		}
		return group.Wait()
	})
}

func (r *resolution) resolveDownloads(ctx context.Context, selected []needs) {
	todo := jobs[Download]{}
	for _, n := range selected {
		for _, d := range n.downloads {
			todo[d.key()] = func() (_ Download, err error) {
				d.SHA256, err = r.Client.Checksum(ctx, d.checksumURL, path.Base(d.URL))
				return d.Download, r.explain(d.Name+" "+d.Version, err, "check that this version is released")
			}
		}
	}
	todo.run(ctx, r, "lock downloads", &r.lock.Downloads, r.options.Refresh)
}

func (r *resolution) resolveLists(ctx context.Context, selected []needs) {
	todo := jobs[imageList]{}
	for _, n := range selected {
		if kubeadm, ok := find(r.lock.Downloads, n.downloads[0].key()); ok { // or else the reason is on record
			todo[n.list.key()] = func() (_ imageList, err error) {
				if n.list.Images, err = r.askKubeadm(ctx, kubeadm, n.list.Repository); err != nil {
					err = fmt.Errorf("kubeadm %s: %w", n.list.Version, err)
				}
				return n.list, err
			}
		}
	}
	todo.run(ctx, r, "ask kubeadm for its images", &r.lock.Kubeadm, r.options.Refresh)
}

func (r *resolution) resolveImages(ctx context.Context, selected []needs) {
	todo := jobs[Image]{}
	for _, n := range selected {
		refs := r.lock.prePulled(n)
		for _, a := range n.image.Testing.Addons {
			locked, _ := r.lock.addon(a, n.image.Kubernetes, r.sums) // a failure is on record
			refs = append(refs, locked.entry.Images...)
		}
		for _, ref := range refs {
			todo[ref] = func() (Image, error) {
				image, err := r.Client.Image(ctx, ref)
				return Image{ref, image.Target.Digest.String()}, r.explain("image "+ref, err, "check its name and tag")
			}
		}
	}
	todo.run(ctx, r, "lock container images", &r.lock.Images, r.options.Refresh)
}

func (r *resolution) resolveBases(ctx context.Context, selected []needs) {
	todo := jobs[baseDisk]{}
	for _, n := range selected {
		if base := n.image.Base; base.Digest != "" {
			todo[base.Digest] = func() (baseDisk, error) {
				sum, err := r.getBase(ctx, base.URL, base.Digest)
				return baseDisk{Digest: base.Digest, URL: secreturl.Public(base.URL), SHA256: sum}, err
			}
		}
	}
	todo.run(ctx, r, "download base disks", &r.lock.Bases, false)
}

func (r Resolver) getBase(ctx context.Context, url, digest string) (sum string, err error) {
	if sum, err = r.get(ctx, url, digest, baseAdvice); err != nil {
		return "", fmt.Errorf("base: %w", err)
	}
	return sum, nil
}

// get brings an upstream file into the cache, and returns its SHA-256.
func (r Resolver) get(ctx context.Context, url, digest, advice string) (string, error) {
	source, err := r.Client.Upstream(url)
	if err != nil {
		return "", err
	}
	sum, err := r.Client.Get(ctx, fetch.File{Digest: digest, Sources: []fetch.Source{source}}, nil)
	return sum, advise(r.Client, err, advice)
}

const lockOnlineAdvice = "a mirror folder serves only what was locked before it was saved: " +
	"run `nodekiln lock` and `nodekiln mirror` where there is a network"

// explain says what has failed, if err is not nil, and what to do if that was not found.
func (r Resolver) explain(what string, err error, ifNotFound string) error {
	switch {
	case err == nil:
		return nil
	case !errors.Is(err, fetch.ErrNotFound):
		return fmt.Errorf("%s: %w", what, err)
	case r.Client.Offline():
		ifNotFound = lockOnlineAdvice
	}
	return fmt.Errorf("%s: %w; %s", what, err, ifNotFound)
}

// pause returns the list's sandbox image, or "".
func (l imageList) pause() string {
	ref, _ := slice.Find(l.Images, func(ref string) bool { return strings.HasPrefix(path.Base(ref), "pause:") })
	return ref
}

// askKubeadm runs the release's own kubeadm, since the tags of etcd, CoreDNS
// and pause change between patches and are published nowhere else.
func (r Resolver) askKubeadm(ctx context.Context, kubeadm Download, repository string) ([]string, error) {
	if _, err := r.get(ctx, kubeadm.URL, "sha256:"+kubeadm.SHA256, downloadAdvice); err != nil {
		return nil, err
	}
	work, err := scratch.New(ctx, r.Cache, "kubeadm")
	if err != nil {
		return nil, err
	}
	defer work.Remove()

	// With an exact version, kubeadm asks no server.
	args := []string{"config", "images", "list", "--kubernetes-version", "v" + kubeadm.Version}
	if repository != defaultImageRepository {
		args = append(args, "--image-repository", repository)
	}
	out, err := sandbox.Ask(ctx, r.Client.Path(kubeadm.SHA256), work.File("kubeadm"), args...)
	if err != nil {
		return nil, err
	}
	refs := slice.SortedSet(strings.Fields(string(out)))
	malformed := func(ref string) bool { return !strings.Contains(ref, "/") || !isReference(ref) }
	if (imageList{Images: refs}).pause() == "" || slices.ContainsFunc(refs, malformed) {
		return nil, fmt.Errorf("expected a list of images with pause among them, got %.300q", out)
	}
	return refs, nil
}

// Released checks that upstream serves what the images after need and those before do not: a release is
// often announced before its files are in place. The error is then fetch.ErrNotFound. A lock that
// verifies signatures needs those too. The lock may be nil.
func (l *Lock) Released(ctx context.Context, client *fetch.Client, before, after []catalog.Image) error {
	seen := map[string]bool{}
	for i, img := range slices.Concat(before, after) {
		n, err := needsOf(img)
		if err != nil {
			continue // which locking reports
		}
		isNew := func(key string) bool {
			known := seen[key]
			seen[key] = true
			return !known && i >= len(before)
		}
		for _, d := range n.downloads {
			if isNew(d.URL) {
				if err := downloadable(ctx, client, d, l.verifies()); err != nil {
					return err
				}
			}
		}
		// These container images come out with each release of Kubernetes.
		for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"} {
			if ref := n.list.Repository + "/" + name + ":v" + n.list.Version; isNew(ref) {
				if _, err := client.Image(ctx, ref); err != nil {
					return fmt.Errorf("image %s: %w", ref, err)
				}
			}
		}
	}
	return nil
}

func downloadable(ctx context.Context, client *fetch.Client, d wantedDownload, verified bool) error {
	if _, err := client.Checksum(ctx, d.checksumURL, path.Base(d.URL)); err != nil {
		return err
	}
	if verified && d.signedUpstream() {
		for _, url := range d.signatureURLs() {
			if err := client.Probe(ctx, url); err != nil {
				return err
			}
		}
	}
	return client.Probe(ctx, d.URL)
}
