package builder

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/base/arch"
	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/sandbox"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/distro/installed"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/lock"
)

// tool is a program of the host whose version can change an image's bytes.
type tool struct {
	host.Program
	versionFlag string
}

var tools = []tool{
	{host.Program{Name: "apt-get", Package: "apt"}, "--version"},
	{host.Program{Name: "dpkg-deb", Package: "dpkg"}, "--version"},
	{host.Program{Name: "mcopy", Package: "mtools"}, "--version"},
	{host.Program{Name: "mke2fs", Package: "e2fsprogs"}, "-V"},
	{host.Program{Name: "mkfs.vfat", Package: "dosfstools"}, "--help"},
	{host.Program{Name: "mmdebstrap", Package: "mmdebstrap"}, "--version"},
	{host.Program{Name: "sfdisk", Package: "fdisk"}, "--version"},
	{host.Program{Name: "tar", Package: "tar"}, "--version"},
}

// Check makes sure that this machine can install an operating system and build on it.
func (b *Builder) Check(ctx context.Context) error {
	if _, err := b.toolVersions(ctx); err != nil {
		return err
	}
	return checkNamespaces(ctx)
}

func (b *Builder) toolVersions(ctx context.Context) ([]artifact.Tool, error) {
	b.toolsFound.Do(func() { b.tools, b.toolsErr = findTools(ctx) })
	return b.tools, b.toolsErr
}

func findTools(ctx context.Context) ([]artifact.Tool, error) {
	if !arch.Node.Native() {
		return nil, fmt.Errorf("building needs a %s machine, and this is %s", arch.Node.Platform(), arch.Host)
	}
	programs := append(slices.Clone(ext4.Programs),
		host.Program{Name: "unshare", Package: "util-linux"}, host.Program{Name: "mount", Package: "mount"})
	if os.Geteuid() != 0 {
		programs = append(programs, host.Program{Name: "newuidmap", Package: "uidmap"})
	}
	for _, t := range tools {
		programs = append(programs, t.Program)
	}
	if err := host.Require(programs...); err != nil {
		return nil, err
	}
	number := regexp.MustCompile(`\d+(\.\d+)+`)
	versions := make([]artifact.Tool, len(tools))
	var group errgroup.Group
	for i, t := range tools {
		group.Go(func() error {
			// Some of them exit with an error after printing their version.
			text, _ := host.Command(ctx, t.Name, t.versionFlag).CombinedOutput()
			versions[i] = artifact.Tool{Name: t.Package, Version: string(number.Find(text))}
			if versions[i].Version == "" {
				return fmt.Errorf("`%s %s` printed no version: %q", t.Name, t.versionFlag, text)
			}
			return nil
		})
	}
	return versions, group.Wait()
}

// checkModules refuses a module that modprobe would not find. At boot, systemd would only log that.
func checkModules(ctx context.Context, root ext4.FS, kernel string, wanted []string) error {
	if len(wanted) == 0 {
		return nil
	}
	known, err := modulePatterns(ctx, root, kernel)
	if err != nil {
		return err
	}
	lacking := slice.Filter(wanted, func(name string) bool {
		name = underscored(name)
		return !slices.ContainsFunc(known, func(pattern string) bool {
			matched, _ := path.Match(pattern, name)
			return matched
		})
	})
	if len(lacking) == 0 {
		return nil
	}
	return fmt.Errorf("modules: the image's kernel, %s, has no %s; check the spelling, or add under `packages` "+
		"a kernel or the modules that have it. A hook that adds a module must run depmod",
		kernel, strings.Join(lacking, ", "))
}

var (
	moduleFile     = regexp.MustCompile(`(?m)^(?:[^:\n]*/)?([^/:\n]+)\.ko\b`)
	moduleAlias    = regexp.MustCompile(`(?m)^[ \t]*(?:alias|install)[ \t]+(\S+)`)
	builtInAlias   = regexp.MustCompile(`\.alias=([^\x00]+)`)
	modprobeConfig = regexp.MustCompile(`^/(etc|lib|usr/lib|usr/local/lib)/modprobe\.d/[^/]+\.conf$`)
	dashOrRange    = regexp.MustCompile(`\[[^]]*]|-`)
)

// modulePatterns lists the names and aliases of a kernel's modules, those that are built in included.
func modulePatterns(ctx context.Context, root ext4.FS, kernel string) (patterns []string, err error) {
	dir := "/lib/modules/" + kernel + "/modules."
	files := map[string]*regexp.Regexp{
		dir + "dep": moduleFile, dir + "builtin": moduleFile,
		dir + "alias": moduleAlias, dir + "builtin.modinfo": builtInAlias,
	}
	err = root.Walk(ctx, func(h *tar.Header, _ io.Reader) error {
		if name := absolute(h.Name); h.Typeflag != tar.TypeDir && modprobeConfig.MatchString(name) {
			files[name] = moduleAlias
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	for name, entry := range files {
		text, err := root.ReadFile(ctx, name)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, match := range entry.FindAllSubmatch(text, -1) {
			patterns = append(patterns, underscored(string(match[1])))
		}
	}
	return patterns, nil
}

// underscored spells a name or a pattern as modprobe compares it.
func underscored(name string) string {
	return dashOrRange.ReplaceAllStringFunc(name, func(part string) string {
		if part == "-" {
			return "_"
		}
		return part
	})
}

// checkKubelet catches a mirror that serves one release under another's name, checksum and all.
func (j *job) checkKubelet(ctx context.Context) error {
	download, _ := j.download("kubelet")
	kubelet, err := j.stock.Path(ctx, download.SHA256)
	if err != nil {
		return err
	}
	text, err := sandbox.Ask(ctx, kubelet, j.work.File("kubelet"), "--version")
	if errors.Is(err, sandbox.ErrUnavailable) {
		return err
	} else if err != nil {
		return fmt.Errorf("%s does not run: %w", download.URL, err)
	}
	got := strings.TrimPrefix(strings.TrimSpace(string(text)), "Kubernetes ")
	if release, _, _ := strings.Cut(strings.ReplaceAll(got, "+", "-"), "-"); release != "v"+j.Kubernetes {
		return fmt.Errorf("the catalog says Kubernetes v%s, but the kubelet from %s is %s; "+
			"check the mirror, then run `nodekiln lock --refresh`", j.Kubernetes, download.URL, got)
	}
	return nil
}

// checkInstalled makes sure that no locked package was left out or replaced.
func checkInstalled(packages []artifact.Package, locked []lock.Package) error {
	for _, l := range locked {
		if !slices.ContainsFunc(packages, func(p artifact.Package) bool { return p.SHA256 == l.SHA256 }) {
			return fmt.Errorf("the lock names %s %s, but that is not what was installed; "+
				"run `nodekiln lock --refresh-os`", l.Name, l.Version)
		}
	}
	return nil
}

func checkOS(ctx context.Context, root ext4.FS, want string) error {
	text, err := root.ReadFile(ctx, osRelease)
	if err != nil {
		return err
	}
	if got := installed.OS(string(text)); got != want {
		return fmt.Errorf("the catalog says %s, but the image's os-release says %s; correct `os` or `base`", want, got)
	}
	return nil
}

// checkMounts refuses a base that keeps part of its tree where we would not find it.
func checkMounts(fstab string, foundBoot bool) error {
	for _, dir := range installed.OtherMounts(fstab) {
		if dir != "/boot" || !foundBoot {
			return fmt.Errorf("the base disk keeps %s on a partition of its own; use a disk with one root file system",
				dir)
		}
	}
	return nil
}
