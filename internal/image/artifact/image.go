package artifact

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/Masterminds/semver/v3"
)

// Schema is the version of image.json and smoke.json that this release writes.
const Schema = 1

// Image is image.json: what an image is, and what went into it.
type Image struct {
	Schema int `json:"schema"`
	Identity
	File
	// Built is when the build ran. It is not in the disk, which depends only on its inputs.
	Built time.Time `json:"built"`
	// BuildKey is the hash of all inputs: while it stays the same, there is nothing to build.
	BuildKey string   `json:"build_key"`
	Glance   Glance   `json:"glance"`
	Inputs   Inputs   `json:"inputs"`
	Builder  Builder  `json:"builder"`
	Drivers  []string `json:"drivers"`
	// Suites are the smoke suites that the catalog requires, each under the name that its runner records.
	Suites []string `json:"suites"`
	// Adopted is set if nodekiln did not build the disk. Built is then when it came in, and Inputs what it had.
	Adopted *Adoption `json:"adopted,omitempty"`
	// Settings is nil for a disk that no catalog has shaped, and in an earlier release's record.
	Settings *Settings `json:"settings,omitempty"`
	Catalog  *Commit   `json:"catalog,omitempty"`
	// Promises are what the builder has set up in the disk, whatever the catalog says.
	Promises []Promise `json:"promises,omitempty"`
	// SBOMSchema is that of the SBOM beside the record. An earlier release's record has none.
	SBOMSchema int `json:"sbom_schema,omitempty"`
}

// Adoption is what is known of a disk that was built elsewhere.
type Adoption struct {
	File string `json:"file"` // the name that it came under
	// BuiltBy is the adopter's word, which nothing proves.
	BuiltBy string `json:"built_by,omitempty"`
	// OnlyFirmware is bios or uefi for a disk that cannot boot by the other.
	OnlyFirmware string `json:"only_firmware,omitempty"`
	// Allow has the paths, or patterns of them, that are meant to be there although the inspection would refuse them,
	// and the systemd units that may fail.
	Allow []string `json:"allow,omitempty"`
}

// Irreplaceable reports whether the disk was adopted from outside any build that a catalog could run again.
func (img Image) Irreplaceable() bool { return img.Adopted != nil && img.BuildKey == "" }

// Identity is what the catalog says that an image is.
type Identity struct {
	Name       string `json:"name"`       // debian-13-kube-v1.34.3
	Kubernetes string `json:"kubernetes"` // 1.34.3
	Variant    string `json:"variant"`    // default
	OS         string `json:"os"`         // debian-13
	CPU        string `json:"cpu"`        // x86-64-v1
}

// Describe names the image for a message.
func (id Identity) Describe() string {
	return fmt.Sprintf("%s (Kubernetes %s on %s)", id.Name, id.Kubernetes, id.OS)
}

// File describes the disk file's bytes.
type File struct {
	Format      string `json:"format"`                // qcow2 or raw
	Compression string `json:"compression,omitempty"` // zlib or zstd, for qcow2
	Size        int64  `json:"size"`
	VirtualSize int64  `json:"virtual_size"`
	SHA256      string `json:"sha256"`
	SHA512      string `json:"sha512"`
}

// ManagedTag is on each image in a cloud that nodekiln looks after.
const ManagedTag = "managed_by_nodekiln"

// CopyTag is, with a SHA-256 after it, on an image that ORC has downloaded. A revocation finds the copy by it.
const CopyTag = "nodekiln_copy_of:"

// Glance is what the catalog adds to the image's record in a cloud.
type Glance struct {
	Properties map[string]string `json:"properties,omitempty"`
	Tags       []string          `json:"tags,omitempty"`
	// Omit names default properties that the record goes without.
	Omit []string `json:"omit_properties,omitempty"`
}

// Inputs is everything that was put into the disk.
type Inputs struct {
	Components []Component      `json:"components"`
	Images     []ContainerImage `json:"images"`
	// ImageRepository is kubeadm's imageRepository that the images are named for.
	ImageRepository string    `json:"image_repository"`
	Pause           string    `json:"pause"`
	Packages        []Package `json:"packages"`
	// Local are the catalog's own files, certificates and hooks.
	Local []LocalFile `json:"local,omitempty"`
}

// Component is a program, or the base disk, that was downloaded. One that came
// from the distribution has the package's version, and no URL or digest.
// One that was found in an adopted disk has no URL, and the digest of the program.
type Component struct {
	Name    string `json:"name"`    // kubeadm, kubelet, kubectl, containerd, runc, cni, crictl or base
	Version string `json:"version"` // no leading v
	URL     string `json:"url,omitempty"`
	SHA256  string `json:"sha256,omitempty"`
}

// ContainerImage is a pre-pulled image.
type ContainerImage struct {
	Ref    string `json:"ref"`    // registry.k8s.io/pause:3.10.1
	Digest string `json:"digest"` // sha256:HEX
}

// Package is an installed OS package. One that came with a base disk has no digest.
type Package struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	Arch    string `json:"arch"`
	SHA256  string `json:"sha256,omitempty"`
}

// LocalFile is an input that the catalog holds or points to.
type LocalFile struct {
	Name   string `json:"name"`
	SHA256 string `json:"sha256"`
}

// Builder is what did the building. With the inputs, it decides the bytes.
type Builder struct {
	Version  string `json:"version"`
	Revision string `json:"revision"`
	Tools    []Tool `json:"tools"`
}

// Tool is a program of the build host.
type Tool struct {
	Name    string `json:"name"`
	Version string `json:"version"`
}

var unitForm = regexp.MustCompile(
	`^[^/\s]+\.(service|socket|mount|automount|swap|timer|path|target|scope|slice|device)$`)

// CheckAllow refuses each entry of Adoption.Allow that is not a full path, a systemd unit, or a pattern of either.
func CheckAllow(entries ...string) error {
	var errs []error
	for _, entry := range entries {
		if _, err := path.Match(entry, ""); err != nil || !path.IsAbs(entry) && !unitForm.MatchString(entry) {
			errs = append(errs, fmt.Errorf("%.200q is not a full path in the disk, a unit's name or a pattern of one; "+
				"write it as in /opt/vendor/bin/* or ssh-keygen.service", entry))
		}
	}
	return errors.Join(errs...)
}

// AllowsUnit reports whether that unit may fail. An image that nodekiln built has no such leave.
func (a *Adoption) AllowsUnit(unit string) bool {
	return a != nil && slices.ContainsFunc(a.Allow, func(entry string) bool {
		matched, _ := path.Match(entry, unit)
		return matched || entry == unit // systemd's escapes are no pattern's
	})
}

// Storable returns text with a question mark for each character that Glance refuses:
// those of four bytes in UTF-8, such as emoji, and NUL.
func Storable(text string) string {
	return strings.Map(func(r rune) rune {
		if r == 0 || utf8.RuneLen(r) > 3 {
			return '?'
		}
		return r
	}, text)
}

// Hardware is the machine that Nova builds for an image, in the words of the image's properties.
type Hardware struct {
	Firmware   string `json:"firmware"`               // hw_firmware_type
	DiskBus    string `json:"disk_bus"`               // hw_disk_bus
	SCSIModel  string `json:"scsi_model,omitempty"`   // hw_scsi_model
	Machine    string `json:"machine_type,omitempty"` // hw_machine_type, without its version
	CDROMBus   string `json:"cdrom_bus,omitempty"`    // hw_cdrom_bus, for the config drive
	VIFModel   string `json:"vif_model,omitempty"`    // hw_vif_model
	SecureBoot bool   `json:"secure_boot,omitempty"`  // os_secure_boot
	// AlwaysDrive is img_config_drive=mandatory: no machine depends on the metadata service.
	AlwaysDrive bool `json:"config_drive_mandatory,omitempty"`
}

// DefaultHardware returns the properties that a record has unless the catalog gives others.
func DefaultHardware() map[string]string {
	return map[string]string{"hw_disk_bus": "scsi", "hw_scsi_model": "virtio-scsi", "hw_rng_model": "virtio"}
}

// Hardware returns what the image's record in Glance will ask of Nova. What that leaves open is empty.
func (g Glance) Hardware() Hardware {
	properties := DefaultHardware()
	maps.Copy(properties, g.Properties)
	for _, key := range g.Omit {
		delete(properties, key)
	}
	says := func(key string) string { return strings.ToLower(strings.TrimSpace(properties[key])) }
	h := Hardware{
		Firmware: says("hw_firmware_type"), Machine: says("hw_machine_type"),
		CDROMBus: says("hw_cdrom_bus"), VIFModel: says("hw_vif_model"),
		// These two are what Nova and libvirt take for a record that has none.
		DiskBus: cmp.Or(says("hw_disk_bus"), "virtio"), SCSIModel: cmp.Or(says("hw_scsi_model"), "lsilogic"),
	}
	h.AlwaysDrive = says("img_config_drive") == "mandatory"
	h.SecureBoot = h.Firmware == "uefi" && slices.Contains([]string{"required", "optional"}, says("os_secure_boot"))
	if strings.Contains(h.Machine, "q35") {
		h.Machine = "q35"
	} else if strings.HasPrefix(h.Machine, "pc-") {
		h.Machine = "pc"
	}
	return h
}

// Settled fills in what is left open, so that two that mean the same machine are equal.
func (h Hardware) Settled() Hardware {
	h.Firmware, h.DiskBus = cmp.Or(h.Firmware, "bios"), cmp.Or(h.DiskBus, "scsi")
	h.VIFModel = cmp.Or(h.VIFModel, "virtio")
	if h.Machine == "" && h.Firmware == "uefi" && h.DiskBus != "ide" && h.CDROMBus != "ide" {
		h.Machine = "q35"
	}
	if h.Machine = cmp.Or(h.Machine, "pc"); h.Machine == "q35" {
		h.CDROMBus = cmp.Or(h.CDROMBus, "sata")
	}
	h.CDROMBus, h.SCSIModel = cmp.Or(h.CDROMBus, "ide"), cmp.Or(h.SCSIModel, "virtio-scsi")
	if h.DiskBus != "scsi" && h.CDROMBus != "scsi" {
		h.SCSIModel = ""
	}
	h.SecureBoot = h.SecureBoot && h.Firmware == "uefi"
	return h
}

// Differs names the first property in which h is another machine than the record's. It is empty if there is none.
func (h Hardware) Differs(record Hardware) string {
	h, record = h.Settled(), record.Settled()
	secure := map[bool]string{true: "required", false: "disabled"}
	for _, p := range [][3]string{
		{"hw_firmware_type", h.Firmware, record.Firmware}, {"hw_disk_bus", h.DiskBus, record.DiskBus},
		{"hw_machine_type", h.Machine, record.Machine}, {"hw_cdrom_bus", h.CDROMBus, record.CDROMBus},
		{"hw_scsi_model", h.SCSIModel, record.SCSIModel}, {"hw_vif_model", h.VIFModel, record.VIFModel},
		{"os_secure_boot", secure[h.SecureBoot], secure[record.SecureBoot]},
	} {
		if p[1] != p[2] {
			return fmt.Sprintf("%s %s, where Nova will use %s", p[0], p[1], p[2])
		}
	}
	if h.AlwaysDrive && !record.AlwaysDrive { // a test of both ways holds for either
		return "img_config_drive mandatory, where Nova will use optional"
	}
	return ""
}

// Selector is a user's word for some images: a version (1.35.6), a series (1.35), a constraint (>=1.34)
// or a name, and where builds are stored also an image ID or a SHA-256. Case and outer spaces do not count.
type Selector string

func (s Selector) String() string {
	invisible := func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) }
	return strings.ToLower(strings.TrimFunc(string(s), invisible))
}

// IsVersion reports whether the word is a version, a series or a constraint.
func (s Selector) IsVersion() bool {
	_, err := semver.NewConstraint(s.String())
	return err == nil && s.String() != ""
}

// Matches reports whether the word is the image's name, or covers its Kubernetes version.
func (s Selector) Matches(id Identity) bool {
	constraint, notOne := semver.NewConstraint(s.String())
	version, err := semver.NewVersion(id.Kubernetes)
	return s.is(id.Name) || notOne == nil && err == nil && constraint.Check(version)
}

// MatchesBuild is Matches for a stored build. One in a channel has no image ID.
func (s Selector) MatchesBuild(id Identity, imageID, sha256 string) bool {
	return s.Matches(id) || s.is(imageID) || AbbreviatesDigest(s.String(), sha256)
}

func (s Selector) is(name string) bool { return name != "" && strings.EqualFold(s.String(), name) }

// AbbreviatesDigest reports whether a user's text is a SHA-256, or at least its first 12 digits.
func AbbreviatesDigest(text, sha256 string) bool {
	digits := strings.TrimPrefix(strings.ToLower(text), "sha256:")
	return len(digits) >= 12 && strings.HasPrefix(sha256, digits)
}

// Series is the Kubernetes version without its patch.
func (id Identity) Series() string { return SeriesOf(id.Kubernetes) }

// InLine reports whether the two differ at most by their patch.
func (id Identity) InLine(other Identity) bool {
	return id.OS == other.OS && id.Variant == other.Variant && id.Series() == other.Series()
}

// Instead returns the listed build that users take while a build of id is not listed:
// the one of that name, or else the newest patch in its line. With neither, it is the zero value.
func Instead[B any](id Identity, listed []B, identity func(B) Identity) (found B) {
	var newest Identity
	for _, b := range listed {
		if other := identity(b); other.Name == id.Name {
			return b
		} else if id.InLine(other) && (newest.Name == "" || other.Compare(newest) > 0) {
			found, newest = b, other
		}
	}
	return found
}

// SeriesOf turns 1.35.6 into 1.35.
func SeriesOf(version string) string {
	major, rest, _ := strings.Cut(version, ".")
	minor, _, _ := strings.Cut(rest, ".")
	return major + "." + minor
}

// Compare orders images as they are shown: by Kubernetes version, and then by name.
func (id Identity) Compare(other Identity) int {
	return cmp.Or(CompareVersions(id.Kubernetes, other.Kubernetes), cmp.Compare(id.Name, other.Name))
}

// CompareVersions orders Kubernetes versions. It takes any text, since records come from elsewhere.
func CompareVersions(a, b string) int {
	first, errA := semver.NewVersion(a)
	second, errB := semver.NewVersion(b)
	if errA != nil || errB != nil {
		return cmp.Compare(a, b)
	}
	return first.Compare(second)
}
