package host

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"
)

// FreeMemory returns the bytes that new programs may use, within the limits of our control groups.
// It is 0 where that is not known.
func FreeMemory() int64 { return freeMemory(os.DirFS("/")) }

func freeMemory(root fs.FS) (free int64) {
	read := func(name ...string) string {
		text, _ := fs.ReadFile(root, path.Join(name...))
		return string(text)
	}
	_, available, _ := strings.Cut(read("proc/meminfo"), "MemAvailable:")
	_, _ = fmt.Sscan(available, &free)
	free <<= 10
	for line := range strings.Lines(read("proc/self/cgroup")) {
		mount, file := "sys/fs/cgroup", "memory.max"
		group, found := strings.CutPrefix(line, "0::")
		if !found {
			mount, file = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
			_, group, found = strings.Cut(line, ":memory:")
		}
		// What a group uses is mostly cached files, which give way, so only its limit counts.
		for group = path.Clean("/" + strings.TrimSpace(group)); found; group = path.Dir(group) {
			var limit int64
			if _, err := fmt.Sscan(read(mount, group, file), &limit); err == nil {
				free = min(free, limit)
			}
			found = group != "/"
		}
	}
	return free
}
