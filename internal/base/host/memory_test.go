package host

import (
	"testing"
	"testing/fstest"
)

func TestFreeMemoryKeepsToEveryLimit(t *testing.T) {
	const meminfo = "MemTotal:  16 kB\nMemFree:  1 kB\nMemAvailable:   8 kB\n"
	for name, c := range map[string]struct {
		files map[string]string
		want  int64
	}{
		"no /proc":    {nil, 0},
		"no limit":    {map[string]string{"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/memory.max": "max\n"}, 8192},
		"a container": {map[string]string{"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "4096\n"}, 4096},
		"a slice":     {map[string]string{"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "9999\n", "sys/fs/cgroup/a/memory.max": "100\n"}, 100},
		"version 1":   {map[string]string{"proc/self/cgroup": "5:cpu:/x\n4:memory:/a\n0::/\n", "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "200\n"}, 200},
	} {
		root := fstest.MapFS{}
		for file, text := range c.files {
			root[file], root["proc/meminfo"] = &fstest.MapFile{Data: []byte(text)}, &fstest.MapFile{Data: []byte(meminfo)}
		}
		if got := freeMemory(root); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}
