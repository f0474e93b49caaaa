package manifests

import (
	_ "embed"
	"slices"

	"github.com/nodekiln/nodekiln/internal/base/slice"
)

//go:embed os/storage.yaml
var storageYAML []byte

// Storage is what CSI drivers need of a node, for one kind of storage.
type Storage struct {
	Name     string   `yaml:"name"`
	Packages []string `yaml:"packages"`
	Modules  []string `yaml:"modules"`  // loaded at boot
	Units    []string `yaml:"units"`    // started at boot
	Programs []string `yaml:"programs"` // that drivers call on the host
	Identity []string `yaml:"identity"` // files that each node must write for itself
	// FullKernel says that an OS's kernel for virtual machines may lack the modules.
	FullKernel bool `yaml:"full_kernel"`
}

var storageKinds = parsed[[]Storage](storageYAML)

// StorageNames lists the kinds.
func StorageNames() []string {
	return slice.Map(storageKinds(), func(s Storage) string { return s.Name })
}

// StorageFor joins the needs of the kinds that are named. It passes over a later release's.
func StorageFor(names []string) (all Storage) {
	for _, s := range storageKinds() {
		if slices.Contains(names, s.Name) {
			all.Packages, all.Modules = append(all.Packages, s.Packages...), append(all.Modules, s.Modules...)
			all.Units, all.Programs = append(all.Units, s.Units...), append(all.Programs, s.Programs...)
			all.Identity, all.FullKernel = append(all.Identity, s.Identity...), all.FullKernel || s.FullKernel
		}
	}
	return all
}
