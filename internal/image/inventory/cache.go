package inventory

import (
	"bytes"
	"compress/flate"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"time"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Cache is nodekiln's cache folder. It keeps inventories by their disks' SHA-256, which spares expanding a disk.
type Cache string

// Of returns a disk's inventory. It calls take, and keeps the result, unless it has a whole one.
func (c Cache) Of(sha256 string, take func() (Inventory, error)) (inv Inventory, err error) {
	text, _ := os.ReadFile(c.file(sha256))
	seal, content, _ := bytes.Cut(text, []byte("\n"))
	inflated := json.NewDecoder(flate.NewReader(bytes.NewReader(content)))
	if string(seal) == sealOf(sha256, content) && inflated.Decode(&inv) == nil {
		_ = os.Chtimes(c.file(sha256), time.Time{}, time.Now()) // tells `cache` when it was last used
		return inv, nil
	}
	if inv, err = take(); err == nil {
		c.Keep(sha256, inv)
	}
	return inv, err
}

// Keep stores an inventory if it can. One that is lost is taken again.
func (c Cache) Keep(sha256 string, inv Inventory) {
	var deflated bytes.Buffer
	w, _ := flate.NewWriter(&deflated, flate.DefaultCompression) // a valid level
	_, _ = json.NewEncoder(w).Encode(inv), w.Close()             // plain data, into memory
	content := deflated.Bytes()
	_ = artifact.WriteFile(c.file(sha256), fmt.Appendf(nil, "%s\n%s", sealOf(sha256, content), content))
}

// Files lists the entries. Each is named after its disk's SHA-256.
func (c Cache) Files() []string {
	entries, _ := os.ReadDir(c.file("")) // there may be none
	var files []string
	for _, entry := range entries {
		if entry.Type().IsRegular() && sha256Name.MatchString(entry.Name()) {
			files = append(files, c.file(entry.Name()))
		}
	}
	return files
}

var sha256Name = regexp.MustCompile(`^[0-9a-f]{64}$`)

func (c Cache) file(sha256 string) string { return filepath.Join(string(c), "inventories", sha256) }

// revision must rise when the same disk gives another inventory. Releases also differ by their versions.
const revision = 3

// sealOf tells an entry from one that is damaged, is another disk's, or that another release took.
func sealOf(sha256 string, content []byte) string {
	var version string
	if info, ok := debug.ReadBuildInfo(); ok {
		version = info.Main.Version
	}
	return artifact.Hash(fmt.Appendf(nil, "%d %s %s %s", revision, version, sha256, content))
}
