package builder

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"text/template"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/build/imagestore"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/disk/pack"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/manifests"
)

// job is one build in progress.
type job struct {
	*recipe
	stock lock.Stock
	cache string
	tools []artifact.Tool
	work  *scratch.Dir
	log   io.Writer
	packs *pack.Cache
}

// run writes the disk to path, and returns the packages that it has. It shows look the finished root file
// system while it writes.
func (j *job) run(
	ctx context.Context, path string, look func(context.Context, ext4.FS) error,
) (packages []artifact.Package, file artifact.File, err error) {
	j.packs = &pack.Cache{
		Dir: j.cache, Work: j.work.Path, Downloads: j.stock,
		Compression: j.file().Compression, Revision: j.revision,
	}
	defer j.packs.Close()
	// Most of what follows uses one core, and this gives the others work.
	var ahead sync.WaitGroup
	ctx, stop := context.WithCancel(ctx)
	defer ahead.Wait()
	defer stop()
	ahead.Go(func() {
		j.packs.Prepare(ctx, append(j.componentPacks(), j.storeOptions().Downloads(j.stock.Images)...))
	})

	sys, err := j.system(ctx)
	if err != nil {
		return nil, file, err
	}
	defer func() { sys.files.Close() }() // hooks replace it
	if packages, err = j.makeNode(ctx, sys); err != nil {
		return nil, file, err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return sys.root.Check(ctx) })
	group.Go(func() error { return look(ctx, sys.root) })
	group.Go(func() error {
		disk, err := j.partition(ctx, sys.root)
		if err == nil {
			file, err = j.write(ctx, path, disk)
		}
		return err
	})
	err = group.Wait()
	return packages, file, err
}

// makeNode turns the plain operating system into a Kubernetes node, and returns the packages that it has.
func (j *job) makeNode(ctx context.Context, sys *system) ([]artifact.Package, error) {
	packages, err := j.inventory(ctx, sys.root)
	if err != nil {
		return nil, err
	}
	if err := checkInstalled(packages, j.inputs.System.Packages); err != nil {
		return nil, err
	}
	data := j.nodeData(j.listComponents(packages))
	err = progress.Step(ctx, "add Kubernetes", func() error { return j.addKubernetes(ctx, sys.root, data) })
	if err != nil {
		return nil, err
	}
	if len(j.local.Hooks) > 0 {
		if err := j.runHooks(ctx, sys); err != nil {
			return nil, err
		}
		if packages, err = j.inventory(ctx, sys.root); err != nil {
			return nil, err
		}
	}
	if err := checkModules(ctx, sys.root, sys.kernel, j.modules()); err != nil {
		return nil, err
	}
	data.Kernel = sys.kernel
	err = progress.Step(ctx, "add container images", func() error { return j.addImagesAndBoot(ctx, sys.root, data) })
	return packages, err
}

func (j *job) addKubernetes(ctx context.Context, root ext4.FS, data nodeData) error {
	info, err := os.Stat(root.Path)
	if err != nil {
		return err
	}
	if info.Size() > j.rootSize() {
		return fmt.Errorf("the operating system alone needs %s: %w", progress.Bytes(info.Size()), ext4.ErrFull)
	}
	if err := root.Grow(ctx, j.rootSize()); err != nil {
		return err
	}
	return edit(ctx, root, func(editor *ext4.Editor) error {
		if err := j.addComponents(ctx, editor); err != nil {
			return err
		}
		// The catalog's files come last, so that they can replace ours.
		return addEntries(editor, append(j.configuration(data), slice.Map(j.local.Files, localFile.entry)...))
	})
}

// addImagesAndBoot comes after the hooks, which may bring another kernel.
func (j *job) addImagesAndBoot(ctx context.Context, root ext4.FS, data nodeData) error {
	return edit(ctx, root, func(editor *ext4.Editor) error {
		if err := addEntries(editor, render("boot", data)); err != nil {
			return err
		}
		options := j.storeOptions()
		options.Work, options.Packs = j.work.Path, j.packs
		return imagestore.Write(ctx, editor, j.stock.Images, options)
	})
}

// storeOptions pins the sandbox images: kubeadm's, and the one that a driver puts in its place at boot.
// kubeadm's other images only ever run on overlayfs, so a second, compressed copy of each would be dead weight.
func (r *recipe) storeOptions() imagestore.Options {
	o := imagestore.Options{Date: r.date()}
	for _, image := range r.inputs.Images {
		if strings.Contains(image.Ref, "/pause:") {
			o.Pinned = append(o.Pinned, image.Ref)
		} else if !slices.Contains(r.Images, catalog.PrePull{Ref: image.Ref}) {
			o.UnpackedOnly = append(o.UnpackedOnly, image.Ref)
		}
	}
	return o
}

// runHooks runs them in the unpacked tree, and makes a new file system of the
// result. What a hook writes and deletes again therefore takes no room.
func (j *job) runHooks(ctx context.Context, sys *system) error {
	tree, err := j.newRootfs(ctx)
	if err != nil {
		return err
	}
	err = progress.Step(ctx, "unpack for hooks", func() error {
		return tree.unpack(ctx, func(w io.Writer) error { return sys.root.Export(ctx, ".", w) })
	})
	if err != nil {
		return err
	}
	for i, hook := range j.local.Hooks {
		name := "hook-" + strconv.Itoa(i+1)
		if err := os.WriteFile(tree.file("in/"+name), hook.content, 0o755); err != nil {
			return err
		}
		err := progress.Step(ctx, "hook "+hook.Name, func() error {
			return tree.chroot(ctx, "env", "NODEKILN_IMAGE="+j.Name, "NODEKILN_KUBERNETES="+j.Kubernetes,
				"NODEKILN_VARIANT="+j.Variant, "NODEKILN_OS="+j.OS, "NODEKILN_CPU="+j.CPU, "/run/nodekiln/"+name)
		})
		if err != nil {
			return fmt.Errorf("hook %s failed (hooks have no network): %w", hook.Name, err)
		}
	}
	return progress.Step(ctx, "pack after hooks", func() error {
		if err := os.Remove(sys.root.Path); err != nil {
			return err
		}
		changed, err := j.makeSystem(ctx, systemPlan{
			parts:  []func() (*os.File, error){func() (*os.File, error) { return tree.archive(ctx, ".") }},
			packed: tree.empty, size: j.rootSize(), compression: j.packs.Compression,
			keep: slice.Map(j.local.Files, func(f localFile) string { return f.Name }),
		})
		if err != nil {
			return err
		}
		defer sys.files.Close()
		*sys = *changed
		return nil
	})
}

// component says where a download goes.
type component struct {
	name string
	dir  string
	// archived names a program that the download, a .tar.gz, must hold. Without it, the download is the program.
	archived string
}

var components = []component{
	{"kubeadm", "usr/bin", ""},
	{"kubelet", "usr/bin", ""},
	{"kubectl", "usr/bin", ""},
	{"containerd", "usr/local/bin", "containerd"},
	{"runc", "usr/local/sbin", ""},
	{"cni", "opt/cni/bin", "loopback"},
	{"crictl", "usr/local/bin", "crictl"},
}

func (r *recipe) componentPacks() (all []pack.Download) {
	for _, c := range components {
		if download, ok := r.download(c.name); ok {
			all = append(all, pack.Download{SHA256: download.SHA256, Archive: c.archived != ""})
		}
	}
	return all
}

func (j *job) addComponents(ctx context.Context, editor *ext4.Editor) error {
	for _, c := range components {
		download, ok := j.download(c.name)
		if !ok {
			continue // the distribution's package
		}
		var err error
		if c.archived == "" {
			program := tar.Header{Typeflag: tar.TypeReg, Name: c.dir + "/" + c.name, Mode: 0o755}
			err = j.packs.AddFile(ctx, editor, program, download.SHA256)
		} else {
			err = c.addArchive(ctx, editor, j.packs, download.SHA256)
		}
		if err != nil {
			return fmt.Errorf("installing %s: %w", download.URL, err)
		}
	}
	return nil
}

// addArchive installs an archive's files side by side and owned by root, whatever the archive says.
func (c component) addArchive(ctx context.Context, editor *ext4.Editor, packs *pack.Cache, sha256 string) error {
	files, err := packs.Get(ctx, pack.Download{SHA256: sha256, Archive: true})
	if err != nil {
		return err
	}
	found := false
	err = files.Walk(func(h *tar.Header, content io.Reader) error {
		name := path.Base(h.Name)
		switch {
		case !filepath.IsLocal(h.Name):
			return fmt.Errorf("the path %q escapes the archive; do not trust this download", h.Name)
		case h.Typeflag == tar.TypeSymlink || h.Typeflag == tar.TypeLink:
			return fmt.Errorf("%q is a link, which could escape the archive; upstream's has none", h.Name)
		case h.Typeflag != tar.TypeReg || name == "containerd-stress":
			return nil
		}
		found = found || name == c.archived
		mode := int64(0o644)
		if h.Mode&0o111 != 0 {
			mode = 0o755
		}
		name = c.dir + "/" + name
		return editor.Add(&tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode, Size: h.Size}, content)
	})
	if err == nil && !found {
		return fmt.Errorf("the archive has no program called %s", c.archived)
	}
	return err
}

// listComponents gives the version of each, from the lock or else from the installed package.
func (r *recipe) listComponents(packages []artifact.Package) []artifact.Component {
	list := slice.Map(r.inputs.Downloads, func(d lock.Download) artifact.Component {
		return artifact.Component{Name: d.Name, Version: d.Version, URL: d.URL, SHA256: d.SHA256}
	})
	for _, c := range components {
		i := slices.IndexFunc(packages, func(p artifact.Package) bool { return p.Name == r.os.Components[c.name] })
		if _, downloaded := r.download(c.name); !downloaded && i >= 0 {
			list = append(list, artifact.Component{Name: c.name, Version: upstreamVersion(packages[i].Version)})
		}
	}
	return list
}

// upstreamVersion finds 1.7.24 in a package's 1:1.7.24~ds1-6, or in 2.0.0+really1.7.24-1.
func upstreamVersion(version string) string {
	if match := regexp.MustCompile(`^(?:\d+:)?(?:.*really)?(\d+(?:\.\d+)*)`).FindStringSubmatch(version); match != nil {
		return match[1]
	}
	return version
}

// nodeData is what the templates in manifests/node can use.
type nodeData struct {
	catalog.Image
	System      manifests.OS
	Components  []artifact.Component
	Containerd1 bool // its configuration differs from that of 2.x
	Pause       string
	CPUFlags    []string
	Kernel      string
	KernelLine  string
	Date        time.Time
}

func (r *recipe) nodeData(components []artifact.Component) nodeData {
	// The last console named is the one that Nova's console log shows.
	kernelArgs := append([]string{"console=tty0", "console=ttyS0,115200"}, r.KernelArgs...)
	img := r.Image
	img.Modules = r.modules()
	return nodeData{
		Image: img, System: r.os, Components: components, Pause: r.inputs.Pause, Date: r.date(),
		CPUFlags: manifests.CPU(r.CPU).Flags, KernelLine: strings.Join(kernelArgs, " "),
		Containerd1: slices.ContainsFunc(components, func(c artifact.Component) bool {
			return c.Name == "containerd" && strings.HasPrefix(c.Version, "1.")
		}),
	}
}

// configuration is nodekiln's own files for a node.
func (r *recipe) configuration(data nodeData) []entry {
	entries := render("release", data)
	if len(data.CPUFlags) > 0 {
		entries = append(entries, render("cpu", data)...)
	}
	entries = append(entries, r.siteSettings(data)...)
	entries = append(entries,
		directory("etc/containerd/certs.d"), directory("etc/containerd/conf.d"),
		directory("etc/cni/net.d"), directory("etc/kubernetes/manifests"),
		enabled("/usr/local/lib/systemd/system/containerd.service"), enabled("/usr/lib/systemd/system/kubelet.service"),
		enabled("/usr/local/lib/systemd/system/nodekiln-volume-tags.service"))
	if _, onBase := r.download("base"); !onBase {
		entries = append(entries, r.aptSources())
	}
	for _, registry := range slices.Sorted(maps.Keys(r.RegistryMirrors)) {
		entries = append(entries, registryHosts(registry, r.RegistryMirrors[registry]))
	}
	return entries
}

// aptSources names the distribution's public archives, never the ones that the build used.
func (r *recipe) aptSources() entry {
	stanzas := slice.Map(r.os.Archives, func(a manifests.Archive) string {
		return aptSource(a.URL, a.Suites, a.Components, r.os.Keyring.Path)
	})
	return file("etc/apt/sources.list.d/"+r.os.Distro+".sources", []byte(strings.Join(stanzas, "\n")))
}

// registryHosts makes containerd try the mirrors in order, and then the registry itself.
func registryHosts(registry string, mirrors []string) entry {
	var text []byte
	for _, mirror := range mirrors {
		text = fmt.Appendf(text, "[host.%q]\n  capabilities = [\"pull\", \"resolve\"]\n", mirror)
		// A proxy project such as Harbor's lies beneath /v2/, where containerd would add another.
		if strings.Contains(strings.TrimSuffix(mirror, "/"), "/v2/") {
			text = append(text, "  override_path = true\n"...)
		}
	}
	return file("etc/containerd/certs.d/"+registry+"/hosts.toml", text)
}

// entry is something to put in the image.
type entry struct {
	tar.Header
	content []byte
	source  string // a file on the host, in place of content
}

func file(name string, content []byte) entry {
	h := tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(content))}
	return entry{Header: h, content: content}
}

func directory(name string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}}
}

func symlink(name, target string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777}}
}

func (f localFile) entry() entry {
	e := file(strings.TrimPrefix(f.Name, "/"), f.content)
	e.Mode, e.Uid, e.Gid, e.source = f.Mode, f.UID, f.GID, f.source
	return e
}

func addEntries(editor *ext4.Editor, entries []entry) (err error) {
	for _, e := range entries {
		if e.source == "" {
			err = editor.Add(&e.Header, bytes.NewReader(e.content))
		} else {
			err = editor.AddFile(&e.Header, e.source)
		}
		if err != nil {
			return fmt.Errorf("adding /%s: %w", e.Name, err)
		}
	}
	return nil
}

// render returns the files in one folder of manifests.Node.
func render(folder string, data nodeData) (entries []entry) {
	funcs := template.FuncMap{"join": strings.Join, "quote": strconv.Quote, "upper": strings.ToUpper}
	err := fs.WalkDir(manifests.Node, "node/"+folder, func(path string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		text, err := manifests.Node.ReadFile(path)
		name, isTemplate := strings.CutSuffix(strings.TrimPrefix(path, "node/"+folder+"/"), ".tmpl")
		if isTemplate {
			var out bytes.Buffer
			err = template.Must(template.New(name).Funcs(funcs).Parse(string(text))).Execute(&out, data)
			text = out.Bytes()
		}
		e := file(name, text)
		if bytes.HasPrefix(text, []byte("#!")) {
			e.Mode = 0o755
		}
		if len(bytes.TrimSpace(text)) > 0 {
			entries = append(entries, e)
		}
		return err
	})
	if err != nil {
		panic(err) // the files are compiled in, and a test renders each
	}
	return entries
}
