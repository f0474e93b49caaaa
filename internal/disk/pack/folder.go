package pack

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
)

// limit is the room that the packs in a cache may take, which is enough for about 30 releases of Kubernetes.
const limit = 10 << 30

func folderIn(cache string) string { return filepath.Join(cache, "packs") }

// Kept is a pack in a cache folder. Its name is its key, and its time that of its last use.
type Kept struct {
	fs.FileInfo
	path string
}

var keyForm = regexp.MustCompile(`^[0-9a-f]{64}$`)

// List returns the packs in a cache folder, the longest unused first.
func List(cache string) (kept []Kept) {
	entries, _ := os.ReadDir(folderIn(cache)) // there may be none
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && info.Mode().IsRegular() && keyForm.MatchString(entry.Name()) {
			kept = append(kept, Kept{info, filepath.Join(folderIn(cache), entry.Name())})
		}
	}
	slices.SortStableFunc(kept, func(a, b Kept) int { return a.ModTime().Compare(b.ModTime()) })
	return kept
}

// Remove is safe at any time: a build holds its packs open, and makes again what it misses.
func (k Kept) Remove() (removed bool, err error) {
	if err = os.Remove(k.path); os.IsNotExist(err) {
		return false, nil
	}
	return err == nil, err
}

// shrink keeps as many as fit, those used last first.
func shrink(cache string, room int64) {
	for _, k := range slices.Backward(List(cache)) {
		if k.Size() <= room {
			room -= k.Size()
		} else {
			_, _ = k.Remove() // the next new pack tries again
		}
	}
}
