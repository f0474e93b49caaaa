package builder

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
)

func TestOnlyOurFoldersCountAsCachedSystems(t *testing.T) {
	cache, key := t.TempDir(), strings.Repeat("ab", 32)
	for _, name := range []string{"notes", key} {
		expect.OK(t, os.MkdirAll(filepath.Join(systemsDir(cache), name), 0o755))
	}
	if systems, err := CachedSystems(cache); err != nil || len(systems) != 1 || systems[0].Key != key {
		t.Errorf("got %+v, %v", systems, err)
	}
}

func TestACachedSystemIsWholeOrRefused(t *testing.T) {
	need.Programs(t, "mke2fs", "debugfs")
	j, entry, kernel := newJob(t), systemEntry(t.TempDir()), strings.Repeat("kernel", 100_000)
	made, err := j.makeSystem(t.Context(), planOf(t, tarOf(t, file("./boot/vmlinuz-6.1", []byte(kernel)))))
	expect.OK(t, err)
	expect.OK(t, errors.Join(j.keepSystem(t.Context(), entry, made), made.files.Close()))

	sys, err := newJob(t).loadSystem(t.Context(), entry)
	expect.OK(t, err)
	text, err := sys.root.ReadFile(t.Context(), "/boot/vmlinuz-"+sys.kernel)
	expect.OK(t, errors.Join(err, sys.files.Close()))
	expect.Equal(t, "the kernel is whole", string(text) == kernel, true)

	for _, c := range []struct{ path, old, changed string }{
		{entry.record(), `"From": 0`, `"From": 65536`}, {entry.record(), `"6.1"`, `"6.2"`},
		{entry.files(), "vmlinuz", "vmlinux"}, {entry.disk(), "QFI", "QFJ"},
	} {
		good, err := os.ReadFile(c.path)
		expect.OK(t, err)
		expect.OK(t, os.WriteFile(c.path, bytes.Replace(good, []byte(c.old), []byte(c.changed), 1), 0o600))
		if _, err := newJob(t).loadSystem(t.Context(), entry); !errors.As(err, new(damagedError)) {
			t.Errorf("with %s: %v", c.changed, err)
		}
		expect.OK(t, os.WriteFile(c.path, good, 0o600))
	}
}
