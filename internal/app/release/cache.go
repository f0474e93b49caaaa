package release

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/nodekiln/nodekiln/builder"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/disk/pack"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// Cached is one thing in the cache.
type Cached struct {
	Kind    string    `json:"kind"` // system, pack, download, inventory or logs
	Key     string    `json:"key"`
	OS      string    `json:"os,omitempty"`
	Size    int64     `json:"size"`
	LastUse time.Time `json:"last_use"`

	remove func() (bool, error)
}

// ListCache returns what a cache holds, the longest unused first.
func ListCache(cache string) ([]Cached, error) {
	all := []Cached{}
	systems, err := builder.CachedSystems(cache)
	if err != nil {
		return nil, err
	}
	for _, s := range systems {
		all = append(all, Cached{"system", s.Key, s.OS, s.Size, s.Used, s.Remove})
	}
	for _, p := range pack.List(cache) {
		all = append(all, Cached{"pack", p.Name(), "", p.Size(), p.ModTime(), p.Remove})
	}
	downloads, err := fetch.Entries(cache)
	if err != nil {
		return nil, err
	}
	for _, d := range downloads {
		all = append(all, Cached{"download", d.Digest, "", d.Size, d.LastUse, d.Remove})
	}
	for _, path := range inventory.Cache(cache).Files() {
		if info, err := os.Stat(path); err == nil {
			remove := func() (bool, error) { return true, os.Remove(path) }
			all = append(all, Cached{"inventory", info.Name(), "", info.Size(), info.ModTime(), remove})
		}
	}
	all = append(all, keptLogs(cache)...)
	slices.SortStableFunc(all, func(a, b Cached) int { return a.LastUse.Compare(b.LastUse) })
	return all, nil
}

// imageName matches the end of ours, and of OSISM's, which may go on after the version.
var imageName = regexp.MustCompile(`-v\d+\.\d+\.\d+(-[\w.-]+)?$`)

// keptLogs are those that sync keeps of a failed smoke test, in a folder with the image's name.
func keptLogs(cache string) (all []Cached) {
	root := filepath.Join(cache, artifact.KeptLogsDir)
	folders, _ := os.ReadDir(root) // there may be none
	for _, folder := range folders {
		if !folder.IsDir() || !imageName.MatchString(folder.Name()) {
			continue
		}
		path := filepath.Join(root, folder.Name())
		logs := Cached{Kind: "logs", Key: folder.Name()}
		logs.remove = func() (bool, error) { return true, os.RemoveAll(path) }
		err := filepath.Walk(path, func(_ string, info fs.FileInfo, err error) error {
			if err == nil && !info.IsDir() {
				logs.Size += info.Size()
				if info.ModTime().After(logs.LastUse) {
					logs.LastUse = info.ModTime()
				}
			}
			return err
		})
		if err == nil { // or else a sync is replacing them
			all = append(all, logs)
		}
	}
	return all
}

// Surplus chooses from ListCache's result what was last used before a time,
// and as much more as brings the rest down to maxSize.
func Surplus(all []Cached, before time.Time, maxSize int64) []Cached {
	left := TotalSize(all)
	for i, c := range all {
		if !c.LastUse.Before(before) && left <= maxSize {
			return all[:i]
		}
		left -= c.Size
	}
	return all
}

// Trim removes entries, except those in use, and returns the ones that it removed.
func Trim(ctx context.Context, cache string, surplus []Cached) ([]Cached, error) {
	removed, errs := []Cached{}, []error{scratch.Sweep(ctx, cache)}
	if scratch.Busy(cache) {
		progress.Warnf(ctx, "another nodekiln is using this cache, so the downloads stay")
		surplus = slices.DeleteFunc(slices.Clone(surplus), func(c Cached) bool { return c.Kind == "download" })
	}
	for _, c := range surplus {
		gone, err := c.remove()
		if errs = append(errs, err); gone && err == nil {
			removed = append(removed, c)
		}
	}
	return removed, errors.Join(errs...)
}

// TotalSize adds up entries.
func TotalSize(entries []Cached) (size int64) {
	for _, c := range entries {
		size += c.Size
	}
	return size
}
