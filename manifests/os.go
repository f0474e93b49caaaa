package manifests

import (
	_ "embed"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/nodekiln/nodekiln/internal/base/slice"
)

//go:embed os/systems.yaml
var systemsYAML []byte

// OS is all that differs between the distributions.
type OS struct {
	Name     string    `yaml:"name"`    // debian-13
	Distro   string    `yaml:"distro"`  // as ID in os-release
	Release  string    `yaml:"release"` // as VERSION_ID in os-release
	Codename string    `yaml:"codename"`
	User     string    `yaml:"user"` // cloud-init's default account
	Keyring  Keyring   `yaml:"keyring"`
	Archives []Archive `yaml:"archives"`
	// Packages are installed in every image, beside those that the archive marks essential.
	Packages []string `yaml:"packages"`
	// FullKernel takes the place of a usual kernel that lacks the less common drivers.
	FullKernel string `yaml:"full_kernel"`
	// Components names the package for each component that may be "distro".
	Components map[string]string `yaml:"components"`
	EFI        EFI               `yaml:"efi"`

	roles [][]string // each has the patterns of packages that do the same job
}

// With returns the OS's packages, those for some kinds of storage, and further ones, each NAME or NAME=VERSION.
// A further kernel or time service takes the place of the usual one.
func (o OS) With(further []string, storage ...string) []string {
	asked := func(prefix string) bool {
		return slices.ContainsFunc(further, func(request string) bool { return strings.HasPrefix(request, prefix) })
	}
	packages, needs := slices.Clone(o.Packages), StorageFor(storage)
	if needs.FullKernel && o.FullKernel != "" && !asked("linux-image-") {
		further = append(slices.Clone(further), o.FullKernel)
	}
	packages = append(packages, slice.Filter(needs.Packages, func(name string) bool { return !asked(name + "=") })...)
	for _, role := range o.roles {
		plays := func(request string) bool {
			name, _, _ := strings.Cut(request, "=")
			return slices.ContainsFunc(role, func(pattern string) bool {
				matched, _ := path.Match(pattern, name)
				return matched
			})
		}
		if slices.ContainsFunc(further, plays) {
			packages = slices.DeleteFunc(packages, plays)
		}
	}
	return append(packages, further...)
}

// Keyring verifies an OS's archives.
type Keyring struct {
	Path    string `yaml:"path"`    // on the build host, and in the image
	Package string `yaml:"package"` // that provides it
}

// Archive is one of an OS's package archives.
type Archive struct {
	Name       string   `yaml:"name"`  // also its folder on a mirror
	Label      string   `yaml:"label"` // in its Release files
	URL        string   `yaml:"url"`
	Suites     []string `yaml:"suites"`
	Components []string `yaml:"components"`
}

// EFI says where an OS keeps its signed boot loaders.
type EFI struct {
	Shim []string `yaml:"shim"` // the first that is a regular file is taken
	GRUB string   `yaml:"grub"`
}

// Systems lists the supported operating systems.
var Systems = sync.OnceValue(func() []OS {
	file := parsed[struct {
		Packages []string   `yaml:"packages"`
		Roles    [][]string `yaml:"roles"`
		Systems  []OS       `yaml:"systems"`
	}](systemsYAML)()
	for i, system := range file.Systems {
		file.Systems[i].roles = file.Roles
		file.Systems[i].Packages = slices.Sorted(slices.Values(slices.Concat(file.Packages, system.Packages)))
	}
	return file.Systems
})

// System returns the operating system of that name.
func System(name string) (OS, error) {
	if i := slices.Index(SystemNames(), name); i >= 0 {
		return Systems()[i], nil
	}
	return OS{}, fmt.Errorf("unknown os %q", name)
}

// SystemNames lists the names that System takes.
func SystemNames() []string { return slice.Map(Systems(), func(o OS) string { return o.Name }) }
