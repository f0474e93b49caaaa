// Package inventory says what software a disk holds, where, and what in it could not be looked into.
package inventory

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/slice"
)

// Inventory is what was found in one disk. It depends on nothing but the disk's bytes.
type Inventory struct {
	Images   []Image   `json:"images,omitempty"`
	Packages []Package `json:"packages,omitempty"`
	Gaps     []Gap     `json:"gaps,omitempty"`
}

// Image is a pre-pulled container image.
type Image struct {
	Name   string `json:"name"`             // registry.k8s.io/pause:3.10.1
	Digest string `json:"digest,omitempty"` // sha256:HEX; a layer that belongs to no image has none
}

// Kind is a family of packages, by its type in a package URL.
type Kind string

// The kinds. The first four are listed, and the others are only noticed, as gaps.
const (
	Deb    Kind = "deb"
	APK    Kind = "apk"
	Go     Kind = "golang"
	Python Kind = "pypi"

	RPM  Kind = "rpm"
	Java Kind = "maven"
	NPM  Kind = "npm"
	Gem  Kind = "gem"
	// Native is a program or library in no package, and not in Go. It may be, or link, any package of an OS.
	Native Kind = "generic"

	// Any stands for all kinds.
	Any Kind = ""
)

// OfOS reports whether a distribution makes such packages, and files the advisories about them.
func (k Kind) OfOS() bool { return k == Deb || k == APK || k == RPM }

// Stdlib is the name under which advisories know Go's standard library.
const Stdlib = "stdlib"

// Kernel is the name of the kernel's source package.
const Kernel = "linux"

// Place is a file on the node itself, or in one of its container images.
type Place struct {
	Image string `json:"image,omitempty"`
	Path  string `json:"path,omitempty"`
}

func (p Place) String() string {
	if p.Image == "" {
		return p.Path
	}
	return p.Path + " in " + p.Image
}

// Repository is the name of its container image, without the tag or digest.
func (p Place) Repository() string {
	folder, last := path.Split(p.Image)
	if at := strings.IndexAny(last, ":@"); at >= 0 {
		return folder + last[:at]
	}
	return p.Image
}

// Package is one package in one place: its package manager's list, its program, or its metadata.
type Package struct {
	Kind    Kind   `json:"kind"`
	Name    string `json:"name"`
	Version string `json:"version"`
	Place

	// These are set for a package of an OS. Advisories go by the source, and differ from one OS to the next.
	OS            string `json:"os,omitempty"` // debian-13, alpine-3.22.1
	Arch          string `json:"arch,omitempty"`
	Source        string `json:"source,omitempty"`
	SourceVersion string `json:"source_version,omitempty"`

	// PatchedBy names the distribution's package that this is the upstream of. A distribution mends
	// without raising upstream's version, so only that package's version tells whether it is affected.
	PatchedBy string `json:"patched_by,omitempty"`
}

// HasSystem reports whether the distribution and the release of an OS's package are known.
func (p Package) HasSystem() bool { return strings.Contains(p.OS, "-") }

// IsKernel goes by the name, since Ubuntu has a source for each flavour.
func (p Package) IsKernel() bool { return p.Kind == Deb && strings.HasPrefix(p.Name, "linux-image-") }

// Gap is something that may hold packages which are not listed.
type Gap struct {
	Place
	Reason string `json:"reason"`
	// Kind and Name, where they are set, are all that it can hide. Of a Native one, Name is only its file's.
	Kind Kind   `json:"kind,omitempty"`
	Name string `json:"name,omitempty"`
}

// Answer is what an inventory knows about a package.
type Answer struct {
	Found []Package
	// Doubts are where it may be as well, in any version. While there is one, nobody may say "not affected".
	Doubts []Gap
}

// Lookup finds a package by its name, its source's name, or the last word of its module's path, as in runc.
// An empty name asks for all packages of the kind, as a scan does.
func (inv Inventory) Lookup(kind Kind, name string) Answer {
	ofKind := func(other Kind) bool { return kind == Any || other == Any || other == kind }
	return Answer{
		Found: slice.Filter(inv.Packages, func(p Package) bool {
			return ofKind(p.Kind) && (name == "" || p.isCalled(name))
		}),
		Doubts: slice.Filter(inv.Gaps, func(g Gap) bool {
			named := name == "" || g.Name == "" || strings.EqualFold(word(g.Name), word(name))
			if g.Kind == Native { // only its file's name suggests more, as with a Go program that is packed
				return named || kind == Any || kind.OfOS()
			}
			return named && ofKind(g.Kind)
		}),
	}
}

func (p Package) isCalled(name string) bool {
	names := []string{p.Name, p.Source, word(p.Name)}
	if p.IsKernel() {
		names = append(names, Kernel)
	}
	return slices.ContainsFunc(names, func(own string) bool { return strings.EqualFold(own, name) })
}

var majorSuffix = regexp.MustCompile(`/v\d+$`)

// word turns github.com/containerd/containerd/v2 into containerd.
func word(name string) string { return path.Base(majorSuffix.ReplaceAllString(name, "")) }
