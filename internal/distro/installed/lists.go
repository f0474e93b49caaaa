package installed

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/arch"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// Distribution is OS for any system. One with no number, such as Debian's unstable, has its code name.
// It is empty if the text names none.
func Distribution(release string) string {
	value := func(key string) string { return strings.Trim(field(release, key+"="), `"'`) }
	id, version := value("ID"), cmp.Or(value("VERSION_ID"), value("VERSION_CODENAME"))
	if id == "" || version == "" {
		return ""
	}
	return id + "-" + version
}

// Listed is a package in its package manager's list.
type Listed struct {
	inventory.Package
	// Official is set if the distribution itself maintains it, and so publishes the advisories about it.
	Official bool
	Files    []string // where the list has them
}

var (
	withVersion        = regexp.MustCompile(`^([^\s(),]+)(?: \((?:= )?([^\s(),]+)\))?$`)
	officialMaintainer = regexp.MustCompile(`[@.](debian\.(org|net)|ubuntu\.com)>`)
	signedKernel       = regexp.MustCompile(`^linux-signed(.*?)(-` + arch.Node.Name + `)?$`)
)

// Debs reads dpkg's status file, or one of distroless's status.d. It counts each package whose files are there.
func Debs(status string) (packages []Listed) {
	for stanza := range strings.SplitSeq(status, "\n\n") {
		p := inventory.Package{Kind: inventory.Deb,
			Name: field(stanza, "Package:"), Version: field(stanza, "Version:"), Arch: field(stanza, "Architecture:")}
		state := field(stanza, "Status:")
		if p.Name == "" || strings.HasSuffix(state, " not-installed") || strings.HasSuffix(state, " config-files") {
			continue
		}
		p.Source, p.SourceVersion = debSource(p, field(stanza, "Source:"), field(stanza, "Built-Using:"))
		official := officialMaintainer.MatchString(field(stanza, "Maintainer:"))
		packages = append(packages, Listed{Package: p, Official: official})
	}
	return packages
}

// debSource returns the source that advisories name. What is signed for Secure Boot has a source of its own,
// which holds only signatures, and has versions that compare with no advisory's.
func debSource(p inventory.Package, source, builtUsing string) (name, version string) {
	if strings.Contains(cmp.Or(source, p.Name), "-signed") && withVersion.MatchString(builtUsing) {
		source = builtUsing
	}
	if stated := withVersion.FindStringSubmatch(source); stated != nil {
		name, version = stated[1], stated[2]
	}
	if flavour := signedKernel.FindStringSubmatch(name); flavour != nil {
		return inventory.Kernel + flavour[1], p.Version
	}
	return cmp.Or(name, p.Name), cmp.Or(version, p.Version)
}

// APKs reads apk's list of installed packages.
func APKs(list string) (packages []Listed) {
	for stanza := range strings.SplitSeq(list, "\n\n") {
		p := Listed{Package: inventory.Package{Kind: inventory.APK,
			Name: field(stanza, "P:"), Version: field(stanza, "V:"), Arch: field(stanza, "A:")}}
		p.Source, p.SourceVersion = cmp.Or(field(stanza, "o:"), p.Name), p.Version
		var folder string
		for line := range strings.SplitSeq(stanza, "\n") {
			if name, ok := strings.CutPrefix(line, "F:"); ok {
				folder = name
			} else if name, ok := strings.CutPrefix(line, "R:"); ok {
				p.Files = append(p.Files, path.Join("/", folder, name))
			}
		}
		if p.Name != "" {
			packages = append(packages, p)
		}
	}
	return packages
}

// Python reads the METADATA or PKG-INFO of an installed Python package.
func Python(metadata string) inventory.Package {
	header, _, _ := strings.Cut(metadata, "\n\n")
	name := strings.ToLower(strings.ReplaceAll(field(header, "Name:"), "_", "-"))
	return inventory.Package{Kind: inventory.Python, Name: name, Version: field(header, "Version:")}
}

// OtherMounts returns the folders that an fstab keeps on partitions other than the root's and the firmware's.
func OtherMounts(fstab string) (dirs []string) {
	for line := range strings.Lines(fstab) {
		fields := strings.Fields(line)
		if len(fields) < 3 || strings.HasPrefix(fields[0], "#") {
			continue
		}
		device, dir := fields[0], fields[1]
		onDisk := strings.Contains(device, "=") || strings.HasPrefix(device, "/dev/")
		if onDisk && strings.HasPrefix(dir, "/") && !strings.HasPrefix(dir, "/media/") &&
			!slices.Contains([]string{"/", "/boot/efi"}, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}
