// Package catalog reads versions.yaml and works out which images it asks for.
//
// The grammar is a table (layout.go) of kinds, each of which both
// reads a YAML node and carries its JSON Schema.
package catalog

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"
	"unicode"

	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Catalog is a valid versions.yaml.
type Catalog struct {
	path         string
	series       []*Series
	recipes      []recipe
	retention    *Retention
	variantLines map[string]int
	pathLines    map[string]int

	// The file, for edits.
	raw     []byte
	decoded string
	source  source // decoded, or its plain form where only that could be read
	root    value
}

// Series is one Kubernetes minor release.
type Series struct {
	Name     string   // 1.35
	Versions []string // oldest first
	Variants []string
	Hold     bool
	EOL      time.Time // zero if the catalog gives none

	line, eolLine int
}

// Load reads a catalog. Its error is an *Invalid with every problem found.
func Load(path string) (*Catalog, error) {
	raw, err := readStart(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, invalid(path, "there is no such catalog", initHint+", and --catalog names another")
	case err != nil:
		return nil, invalid(path, "cannot read the catalog: "+cause(err), "give --catalog a readable YAML file")
	}
	return Parse(path, raw)
}

// readStart reads enough for decodeSaved to tell a file that is too large.
func readStart(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, maxSize+1))
}

// decodeSaved gives a file's text as UTF-8 with plain line ends.
func decodeSaved(path string, raw []byte, ifTooLarge string) ([]byte, error) {
	if len(raw) > maxSize {
		return nil, invalid(path, fmt.Sprintf("larger than the limit of %d MiB", maxSize>>20), ifTooLarge)
	}
	text, err := textfile.Decode(raw)
	if err != nil {
		return nil, invalid(path, err.Error(), "")
	}
	return text, nil
}

// Parse is Load for the bytes of a file. The path serves for messages and relative paths.
func Parse(path string, raw []byte) (*Catalog, error) {
	text, err := decodeSaved(path, raw,
		"keep long contents in files of their own, and name those with source or script")
	if err != nil {
		return nil, err
	}
	c, err := parse(path, text)
	// Text pasted from a web page may even be indented with no-break spaces. They are
	// replaced only if need be, because in a file's content they can be meant.
	if plain := bytes.Map(plainSpace, text); err != nil && !bytes.Equal(plain, text) {
		c, err = parse(path, plain)
	}
	if err != nil {
		return nil, err
	}
	c.raw, c.decoded = raw, string(text)
	return c, nil
}

func plainSpace(r rune) rune {
	switch {
	case unicode.Is(unicode.Zs, r):
		return ' '
	case r == '\u200b' || r == '\ufeff':
		return -1
	}
	return r
}

func parse(path string, text []byte) (*Catalog, error) {
	p := &parser{report{file: path}, map[string]int{}}
	c := &Catalog{path: path, source: source(text), variantLines: map[string]int{}, pathLines: p.pathLines}
	if node := decode(text, &p.report); node != nil {
		c.root = value{p: p}.child("", node)
		doc, _ := layout().read(c.root)
		c.resolve(doc, &p.report)
		c.retention = doc.retention
	}
	return c, p.err()
}

func invalid(path, message, suggestion string) error {
	return &Invalid{[]Problem{{File: path, Message: message, Suggestion: suggestion}}}
}

// Images returns every image, by version and then by variant, the default first.
func (c *Catalog) Images() []Image { return images(c.recipes) }

func images(recipes []recipe) []Image {
	result := make([]Image, len(recipes))
	for i, r := range recipes {
		result[i] = r.image()
	}
	return result
}

// Series returns the series, oldest first.
func (c *Catalog) Series() []Series {
	result := make([]Series, len(c.series))
	for i, s := range c.series {
		result[i] = *s
		result[i].Versions, result[i].Variants = slices.Clone(s.Versions), slices.Clone(s.Variants)
	}
	return result
}

// Distro in place of a component's version asks for the distribution's package.
const Distro = "distro"

// DefaultVariant is the variant that changes nothing and is left out of names.
const DefaultVariant = "default"

// Image is one image that the catalog asks for, with the three levels of settings merged.
type Image struct {
	Name       string // debian-13-kube-gardener-v1.35.6
	Kubernetes string // 1.35.6
	Series     string // 1.35
	Variant    string
	EOL        time.Time // zero if the catalog gives none
	Settings
	Testing Testing `json:"-"`
	Packer  *Packer `json:"-"` // nil unless a Packer template builds the image
}

// Settings is what can be set for all images, for a series, or for a variant.
// Paths on the build host are absolute, or relative to the working directory.
type Settings struct {
	OS  string // debian-13
	CPU string // x86-64-v1
	// Versions without a leading v, or Distro.
	Containerd, Runc, CNI, Crictl string

	Drivers []string
	Smoke   []string

	Base            Base // zero: bootstrap the OS from packages
	Packages        []string
	AptRepositories []AptRepository
	CACertificates  []string // PEM files on the build host
	Files           []File
	Hooks           []Hook

	Images          []PrePull
	ImageRepository string              // kubeadm's imageRepository
	RegistryMirrors map[string][]string // registry host, or _default, to mirror URLs

	NTPServers []string
	Proxy      artifact.Proxy
	Kubelet    artifact.Kubelet
	Storage    []string // sorted

	KernelArgs  []string
	Sysctls     map[string]string
	Modules     []string
	Datasources []string
	DiskSize    int64  // bytes, a whole number of MiB
	Format      string // qcow2 or raw
	Compression string // zlib or zstd

	Properties     map[string]string
	OmitProperties []string
	Tags           []string
}

// Testing is the settings that bear only on the smoke test and the checks: changing them needs no build.
type Testing struct {
	Addons      []Addon
	CPUAllow    []string // paths in the image, or in its container images, that may need a newer CPU
	KubeletArgs []string // that the site's cluster templates pass
	// Named are the suites that the catalog itself lists, where Settings.Smoke may be only the default.
	Named []string
	// Runners is nil unless the catalog names any.
	Runners []artifact.Runner
	Scan    Scan
	Checks  []SiteCheck
}

// Addon is something that the site installs in each cluster: a manifest, or else a Helm chart.
type Addon struct {
	Name string
	// Manifest is a URL, or a file or folder on the build host.
	Manifest string
	// Chart is a folder or archive on the build host, an archive's URL, an oci:// reference, or a name in Repository.
	Chart      string
	Repository string
	Version    string   // of a chart that comes from a repository or registry
	Values     []string // files on the build host
	Namespace  string   // for objects that name none
}

// Base is a cloud image to start from.
type Base struct {
	URL    string
	Digest string // sha256:HEX or sha512:HEX
}

// AptRepository is a further source of packages.
type AptRepository struct {
	Name       string
	URL        string
	Suite      string // ends in / for a flat repository
	Components []string
	Key        string // an armoured or binary OpenPGP key on the build host
}

// File is a file to put in the image, from Source on the build host or else from Content.
type File struct {
	Path     string // absolute and clean
	Source   string
	Content  string
	Mode     uint32 // permission bits as chmod takes them
	UID, GID int
}

// Hook is a script to run in the image, from Script on the build host or else from Run.
type Hook struct {
	Name   string
	Script string
	Run    string
}

// PrePull is a further container image, already chosen for the image's CPU baseline.
type PrePull struct {
	Ref string // in full: docker.io/library/busybox:1.37, perhaps with @sha256:HEX
}
