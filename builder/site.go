package builder

import (
	"io/fs"
	"path"
	"slices"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/manifests"
)

func (r *recipe) storage() manifests.Storage { return manifests.StorageFor(r.Storage) }

// modules are those that load at boot: the catalog's own, and those of its storage.
func (r *recipe) modules() []string {
	return slice.AppendNew(slices.Clone(r.Modules), r.storage().Modules...)
}

// siteSettings are the files for the catalog's kubelet and storage.
func (r *recipe) siteSettings(data nodeData) (entries []entry) {
	if !r.Kubelet.IsZero() {
		entries = render("kubelet", data)
	}
	for _, kind := range r.Storage {
		if _, err := fs.Stat(manifests.Node, "node/"+kind); err == nil {
			entries = append(entries, render(kind, data)...)
		}
	}
	for _, unit := range r.storage().Units {
		entries = append(entries, enabled("/usr/lib/systemd/system/"+unit))
	}
	return entries
}

// enabled starts a unit at boot.
func enabled(unit string) entry {
	return symlink("etc/systemd/system/multi-user.target.wants/"+path.Base(unit), unit)
}
