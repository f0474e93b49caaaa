package scratch

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestSweepTakesOnlyAbandonedWork(t *testing.T) {
	cache := t.TempDir()
	live, err := New(t.Context(), cache, "build")
	must(t, err)
	killed, err := New(t.Context(), cache, "build")
	must(t, err)
	must(t, os.WriteFile(killed.File("disk"), nil, 0o600))
	must(t, killed.lock.Close()) // as the kernel does when a process dies
	users := filepath.Join(cache, "work", "build-2026")
	must(t, os.Mkdir(users, 0o700))

	must(t, Sweep(t.Context(), cache))
	for path, want := range map[string]bool{live.Path: true, users: true, killed.Path: false} {
		if _, err := os.Stat(path); (err == nil) != want {
			t.Errorf("%s: want it there: %t; got %v", path, want, err)
		}
	}
	live.Remove()
	if left, _ := os.ReadDir(filepath.Dir(users)); len(left) != 1 {
		t.Errorf("left behind: %v", left)
	}
}

func TestLockAdmitsOneAtATime(t *testing.T) {
	for _, path := range []string{t.TempDir(), filepath.Join(t.TempDir(), "new", "file.lock")} {
		unlock, err := Lock(t.Context(), path, time.Minute)
		must(t, err)
		if _, err := Lock(t.Context(), path, time.Millisecond); err == nil || !strings.Contains(err.Error(), "another nodekiln has held "+path) {
			t.Errorf("a second lock: %v", err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := Lock(ctx, path, time.Hour); !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled wait: %v", err)
		}
		unlock()
		unlock, err = Lock(t.Context(), path, time.Minute)
		must(t, err)
		unlock()
	}
}
