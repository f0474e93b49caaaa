package builder

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/nodekiln/nodekiln/internal/base/arch"
	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/sandbox"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/disk/archive"
	"github.com/nodekiln/nodekiln/internal/disk/diskimage"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/disk/pack"
	"github.com/nodekiln/nodekiln/internal/distro/installed"
	"github.com/nodekiln/nodekiln/internal/distro/leftover"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/lock"
)

//go:embed scripts
var scripts embed.FS

func script(name string) string {
	text, err := scripts.ReadFile("scripts/" + name)
	if err != nil {
		panic(err) // the names are constants
	}
	return string(text)
}

// rootfs is a folder on which commands run as the root of a sandbox.
// They find the image's tree at ./root, and their inputs at ./in.
type rootfs struct {
	dir  string
	date time.Time
	log  io.Writer
}

func (j *job) newRootfs(ctx context.Context) (*rootfs, error) {
	if err := checkNamespaces(ctx); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(j.work.Path, "sandbox-")
	if err != nil {
		return nil, err
	}
	// The image must not inherit a shared cache folder's default ACL or setgid bit.
	_ = unix.Removexattr(dir, "system.posix_acl_default")
	s, err := &rootfs{dir: dir, date: j.date(), log: j.log}, os.Chmod(dir, 0o700)
	for _, name := range []string{"root", "in", "in/debs"} {
		err = errors.Join(err, os.Mkdir(s.file(name), 0o755), os.Chmod(s.file(name), 0o755))
	}
	return s, err
}

func (s *rootfs) file(name string) string { return filepath.Join(s.dir, name) }

// checkNamespaces explains a host that will not let the sandbox work.
func checkNamespaces(ctx context.Context) error { return sandbox.Box{Root: true}.Run(ctx, "true") }

// box can write to the tree alone, which the host never reads but through tar in a box.
func (s *rootfs) box() sandbox.Box {
	return sandbox.Box{
		Root: true, Stderr: s.log,
		Mounts: []sandbox.Mount{
			{From: s.file("root"), To: "/tmp/root", Writable: true}, {From: s.file("in"), To: "/tmp/in"},
		},
		Env: []string{
			"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
			"HOME=/root", "LC_ALL=C.UTF-8", "TZ=UTC",
			"DEBIAN_FRONTEND=noninteractive", "SYSTEMD_OFFLINE=1",
			"SOURCE_DATE_EPOCH=" + strconv.FormatInt(s.date.Unix(), 10),
		},
	}
}

func (s *rootfs) run(ctx context.Context, args ...string) error { return s.box().Run(ctx, args...) }

// chroot runs a command inside the image's tree.
func (s *rootfs) chroot(ctx context.Context, args ...string) error {
	return s.run(ctx, append([]string{"sh", "-c", script("chroot.sh"), "chroot"}, args...)...)
}

// tarArguments move the tree through standard input or output. Extended attributes other than
// these two kinds are the host's labels.
func tarArguments(args ...string) []string {
	return append([]string{"tar", "--file=-", "--directory=root", "--numeric-owner",
		"--xattrs", "--xattrs-include=security.capability", "--xattrs-include=user.*"}, args...)
}

// unpack adds to the tree the tar that write produces.
func (s *rootfs) unpack(ctx context.Context, write func(io.Writer) error) error {
	f, err := scratch.Unnamed(s.dir)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := write(f); err != nil {
		return err
	}
	if _, err := f.Seek(0, io.SeekStart); err != nil {
		return err
	}
	box := s.box()
	box.Stdin = f
	// A user namespace cannot make devices, and the kernel supplies them at boot.
	return box.Run(ctx, tarArguments("--extract", "--preserve-permissions", "--keep-directory-symlink",
		"--anchored", "--exclude=dev/?*", "--exclude=./dev/?*")...)
}

// archive turns part of the tree into a tar file, which the caller must close.
func (s *rootfs) archive(ctx context.Context, part ...string) (*os.File, error) {
	f, err := scratch.Unnamed(s.dir)
	if err != nil {
		return nil, err
	}
	box := s.box()
	box.Stdout = f
	if err := box.Run(ctx, append(tarArguments("--create", "--sort=name", "--format=pax"), part...)...); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// empty frees the tree's room.
func (s *rootfs) empty(ctx context.Context) error {
	return s.run(ctx, "find", "root", "-mindepth", "1", "-delete")
}

// systemPack is the name, in the work folder, of the pack that makeSystem writes.
const systemPack = "system.pack"

// systemPlan says how a tree becomes a file system.
type systemPlan struct {
	// parts give the tree's tar files, each when it is ready.
	parts []func() (*os.File, error)
	// packed is called once the tree is no longer needed, beside the rest of the work.
	packed      func(context.Context) error
	keep        []string // paths that are never cleaned
	size        int64    // if 0, it follows from the content alone, so that one cached system serves every disk
	compression string
}

// makeSystem makes a file system that is cleaned for cloning.
func (j *job) makeSystem(ctx context.Context, plan systemPlan) (*system, error) {
	files, err := pack.Write(ctx, j.work.File(systemPack), "", plan.compression, plan.visit)
	if err != nil {
		return nil, err
	}
	sys := &system{root: j.fileSystem("root.ext4"), files: files}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return plan.packed(ctx) })
	group.Go(func() error {
		size := cmp.Or(plan.size, max(3*gib, (files.Size()*5/4+3*gib/2)/gib*gib))
		if err := sys.root.Create(ctx, size, rootLabel, j.uuid("root file system").String()); err != nil {
			return err
		}
		return edit(ctx, sys.root, func(editor *ext4.Editor) error { return j.addSystem(editor, sys, plan.keep) })
	})
	if err := group.Wait(); err != nil {
		return nil, errors.Join(err, files.Close())
	}
	return sys, nil
}

func (p systemPlan) visit(visit pack.Visit) (string, error) {
	for _, part := range p.parts {
		tree, err := part()
		if err != nil {
			return "", err
		}
		if err := errors.Join(cleaned(tree, p.keep, visit), tree.Close()); err != nil {
			return "", err
		}
	}
	return "", nil
}

// addSystem also finds the version of the newest kernel.
func (j *job) addSystem(editor *ext4.Editor, sys *system, keep []string) error {
	hasISCSI := false
	err := sys.files.Walk(func(h *tar.Header, content io.Reader) error {
		version, isKernel := strings.CutPrefix(absolute(h.Name), "/boot/vmlinuz-")
		if isKernel && sortable(version) > sortable(sys.kernel) {
			sys.kernel = version
		}
		if h.Typeflag == tar.TypeDir {
			// Its time tells only whether something passed through, as devices do when real root builds.
			h.ModTime = j.date()
		}
		hasISCSI = hasISCSI || absolute(h.Name) == "/etc/iscsi"
		return editor.Add(h, content)
	})
	if err != nil {
		return err
	} else if sys.kernel == "" {
		return errors.New("the image has no kernel in /boot")
	}
	return addEntries(editor, cloneIdentity(hasISCSI && !slices.Contains(keep, leftover.ISCSIName)))
}

// sortable pads the numbers in a version, so that 6.12 sorts after 6.9.
func sortable(version string) string {
	return regexp.MustCompile(`\d+`).ReplaceAllStringFunc(version, func(number string) string {
		return strings.Repeat("0", max(0, 10-len(number))) + number
	})
}

func edit(ctx context.Context, root ext4.FS, change func(*ext4.Editor) error) error {
	editor, err := root.Edit(ctx)
	if err != nil {
		return err
	}
	defer editor.Discard()
	if err := change(editor); err != nil {
		return err
	}
	return editor.Close()
}

// cleaned visits the entries of a tar file that are not leftovers, or are in keep.
func cleaned(tree *os.File, keep []string, visit func(*tar.Header, io.Reader) error) error {
	// A tar has a file's content only under its first name. If that goes, the next name takes over.
	type orphan struct {
		header  *tar.Header
		offset  int64
		renamed string
	}
	orphans := map[string]*orphan{}
	if _, err := tree.Seek(0, io.SeekStart); err != nil {
		return err
	}
	return archive.Walk(tree, func(h *tar.Header, content io.Reader) error {
		name := absolute(h.Name)
		if _, _, left := leftover.Match(name, h.Typeflag == tar.TypeDir); left && !slices.Contains(keep, name) {
			offset, err := tree.Seek(0, io.SeekCurrent)
			orphans[name] = &orphan{header: h, offset: offset}
			return err
		}
		switch o := orphans[absolute(h.Linkname)]; {
		case h.Typeflag != tar.TypeLink || o == nil:
		case o.renamed != "":
			h.Linkname = o.renamed
		default:
			o.renamed, o.header.Name = h.Name, h.Name
			h, content = o.header, io.NewSectionReader(tree, o.offset, o.header.Size)
		}
		return visit(h, content)
	})
}

func absolute(name string) string { return path.Clean("/" + name) }

// cloneIdentity makes each clone choose its own names. The machine ID is empty
// rather than absent, or systemd would run its interactive first-boot set-up.
func cloneIdentity(iscsi bool) []entry {
	id := file("etc/machine-id", nil)
	id.Mode = 0o444
	if iscsi {
		return []entry{id, file(leftover.ISCSIName, []byte("GenerateName=yes\n"))}
	}
	return []entry{id}
}

// install puts the locked packages into a new file system.
func (j *job) install(ctx context.Context) (*system, error) {
	tree, err := j.newRootfs(ctx)
	if err != nil {
		return nil, err
	}
	for _, p := range j.inputs.System.Packages {
		deb, err := j.stock.Path(ctx, p.SHA256)
		if err == nil {
			err = linkOrCopy(deb, tree.file("in/debs/"+debName(p)))
		}
		if err != nil {
			return nil, err
		}
	}
	if base, ok := j.download("base"); ok {
		err = j.installOnBase(ctx, tree, base)
	} else {
		err = j.bootstrap(ctx, tree)
	}
	if err != nil {
		return nil, err
	}
	finish := append([]string{"sh", "-c", script("finish.sh"), "finish"}, j.dependencies()...)
	if err := tree.chroot(ctx, finish...); err != nil {
		return nil, fmt.Errorf("making the system bootable: %w", err)
	}
	// The initramfs keeps only one core busy, so all that is not in /boot is compressed meanwhile.
	rest, err := tree.archive(ctx, "--anchored", "--exclude=./boot", ".")
	if err != nil {
		return nil, err
	}
	defer rest.Close()
	var initramfs errgroup.Group
	ctx, stop := context.WithCancel(ctx)
	defer func() {
		stop()
		_ = initramfs.Wait() // boot has reported its error, or another came first
	}()
	initramfs.Go(func() error { return tree.chroot(ctx, "sh", "-c", script("initramfs.sh")) })
	boot := func() (*os.File, error) {
		if err := initramfs.Wait(); err != nil {
			return nil, fmt.Errorf("making the initramfs: %w", err)
		}
		return tree.archive(ctx, "./boot")
	}
	parts := []func() (*os.File, error){func() (*os.File, error) { return rest, nil }, boot}
	return j.makeSystem(ctx, systemPlan{parts: parts, packed: tree.empty})
}

func debName(p lock.Package) string { return p.SHA256 + ".deb" }

// dependencies are the packages that apt may remove again once nothing needs them, such as an old kernel.
func (j *job) dependencies() []string {
	if _, onBase := j.download("base"); onBase {
		return nil // an upgraded package may be one that the base's maker asked for
	}
	var names []string
	for _, p := range j.inputs.System.Packages {
		asksForIt := func(request string) bool { return request == p.Name || strings.HasPrefix(request, p.Name+"=") }
		if !slices.ContainsFunc(j.inputs.System.Requested, asksForIt) {
			names = append(names, p.Name)
		}
	}
	return names
}

// seed adds the files that packages read while they are installed.
func (j *job) seed(ctx context.Context, tree *rootfs, first ...entry) error {
	entries := slices.Concat(first, render("system", nodeData{}), slice.Map(j.local.Certificates, localFile.entry))
	return tree.unpack(ctx, func(w io.Writer) error {
		archive := tar.NewWriter(w)
		for _, e := range entries {
			e.ModTime = j.date()
			if err := archive.WriteHeader(&e.Header); err != nil {
				return err
			}
			if _, err := archive.Write(e.content); err != nil {
				return err
			}
		}
		return archive.Close()
	})
}

// bootstrap installs from an archive that holds the locked packages and nothing else.
func (j *job) bootstrap(ctx context.Context, tree *rootfs) error {
	if err := j.writeIndex(ctx, tree.file("in/debs")); err != nil {
		return err
	}
	var mergedUsr []entry
	for _, dir := range []string{"bin", "lib", "lib64", "sbin"} {
		mergedUsr = append(mergedUsr, directory("usr/"+dir), symlink(dir, "usr/"+dir))
	}
	if err := j.seed(ctx, tree, append(mergedUsr, render("bootstrap", nodeData{})...)...); err != nil {
		return err
	}
	names := slice.Map(j.inputs.System.Packages, func(p lock.Package) string { return p.Name })
	// INITRD=No leaves the initramfs to initramfs.sh, which makes it once instead of at every trigger.
	err := tree.run(ctx, "sh", "-c", script("quick-dpkg.sh"), "bootstrap",
		"env", "INITRD=No", "mmdebstrap", "--verbose", "--mode=root", "--format=directory",
		"--variant=essential", "--architectures="+arch.Node.Name, "--include="+strings.Join(names, ","),
		"--skip=check/empty,check/signed-by,check/qemu,chroot/mount/sys",
		`--aptopt=APT::Sandbox::User "root"`, "--dpkgopt=force-confold",
		// It copies these two from the host, and installed packages would take note of them.
		`--setup-hook=echo localhost >"$1/etc/hostname"; : >"$1/etc/resolv.conf"`,
		"", "/tmp/root", "deb [trusted=yes] copy:///tmp/in/debs ./")
	if err != nil {
		return fmt.Errorf("installing packages: %w", err)
	}
	return tree.chroot(ctx, "sh", "-c", script("after-bootstrap.sh"))
}

func (j *job) writeIndex(ctx context.Context, debs string) error {
	stanzas := make([][]byte, len(j.inputs.System.Packages))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.NumCPU())
	for i, p := range j.inputs.System.Packages {
		group.Go(func() error {
			deb := filepath.Join(debs, debName(p))
			control, err := host.Output(ctx, host.Command(ctx, "dpkg-deb", "--field", "--", deb))
			if err != nil {
				return fmt.Errorf("reading the package %s: %w", p.Name, err)
			}
			stanzas[i] = fmt.Appendf(bytes.TrimSpace(control), "\nFilename: ./%s\nSize: %d\nSHA256: %s\n\n",
				debName(p), p.Size, p.SHA256)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(debs, "Packages"), bytes.Join(stanzas, nil), 0o644)
}

func linkOrCopy(from, to string) error {
	if os.Link(from, to) == nil {
		return nil
	}
	return host.Copy(from, to, 0o644)
}

// openBase refuses a disk that no image could be made of.
func openBase(ctx context.Context, disk, osName, work string) (diskimage.Disk, error) {
	base, err := diskimage.Open(ctx, disk, work)
	if err != nil {
		return base, fmt.Errorf("the base disk: %w", err)
	}
	if err := checkOS(ctx, base.Root, osName); err != nil {
		return base, err
	}
	fstab, err := base.Root.ReadFile(ctx, "/etc/fstab")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return base, err
	}
	return base, checkMounts(string(fstab), base.Boot != nil)
}

// installOnBase takes the base disk's files, not its partitions: every image has the same layout.
func (j *job) installOnBase(ctx context.Context, tree *rootfs, download lock.Download) error {
	disk, err := j.stock.Path(ctx, download.SHA256)
	if err != nil {
		return err
	}
	base, err := openBase(ctx, disk, j.OS, tree.dir)
	if err != nil {
		return err
	}
	if err := tree.unpack(ctx, func(w io.Writer) error { return base.Root.Export(ctx, ".", w) }); err != nil {
		return err
	}
	if base.Boot != nil {
		if err := tree.unpack(ctx, func(w io.Writer) error { return base.Boot.Export(ctx, "./boot", w) }); err != nil {
			return err
		}
	}
	if err := j.seed(ctx, tree); err != nil {
		return err
	}
	if err := tree.chroot(ctx, "env", "INITRD=No", "sh", "-c", script("upgrade-base.sh")); err != nil {
		return fmt.Errorf("installing packages on the base disk: %w", err)
	}
	return nil
}

const (
	dpkgStatus = "/var/lib/dpkg/status"
	osRelease  = "/etc/os-release"
)

// inventory reads from the file system what is really installed.
func (r *recipe) inventory(ctx context.Context, root ext4.FS) ([]artifact.Package, error) {
	if err := checkOS(ctx, root, r.OS); err != nil {
		return nil, err
	}
	status, err := root.ReadFile(ctx, dpkgStatus)
	if err != nil {
		return nil, err
	}
	return installedPackages(string(status), r.inputs.System.Packages), nil
}

// installedPackages reads dpkg's status file, and adds the digests that the lock knows.
func installedPackages(status string, locked []lock.Package) []artifact.Package {
	packages := installed.Packages(status)
	for n, p := range packages {
		same := func(l lock.Package) bool { return l.Name == p.Name && l.Version == p.Version && l.Arch == p.Arch }
		if l, ok := slice.Find(locked, same); ok {
			packages[n].SHA256 = l.SHA256
		}
	}
	return packages
}
