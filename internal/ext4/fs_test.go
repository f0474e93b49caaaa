package ext4

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestCreateAndGrow(t *testing.T) {
	t.Setenv("MKE2FS_CONFIG", "/nonexistent")
	fs := newFS(t, 1<<30)
	add(t, fs, file("kept", "content"))
	must(t, fs.Grow(t.Context(), 20<<30))
	must(t, fs.Check(t.Context()))
	stats := strings.Join(strings.Fields(debugfs(t, fs, "stats -h")), " ")
	for _, want := range []string{
		"features: has_journal ext_attr resize_inode dir_index filetype extent 64bit flex_bg sparse_super " +
			"large_file huge_file dir_nlink extra_isize metadata_csum Filesystem",
		"volume name: root", "UUID: " + testUUID, "Hash Seed: " + testUUID, "Block size: 4096", "Inode size: 256",
		fmt.Sprint("Block count: ", 20<<30/4096), fmt.Sprint("Inode count: ", 20<<30/16384),
	} {
		if !strings.Contains(stats, want) {
			t.Errorf("no %q in %s", want, stats)
		}
	}
	if journal := debugfs(t, fs, "stat <8>"); !strings.Contains(journal, fmt.Sprint("Size: ", 64<<20)) {
		t.Errorf("journal: %s", journal)
	}
	info, err := os.Stat(fs.Path)
	must(t, err)
	if used := info.Sys().(*syscall.Stat_t).Blocks * 512; info.Size() != 20<<30 || used > 32<<20 {
		t.Errorf("%d bytes, of which %d are allocated", info.Size(), used)
	}
	if got := read(t, fs, "kept"); got != "content" {
		t.Errorf("got %q", got)
	}
	wantError(t, fs.Grow(t.Context(), 1<<30), "cannot shrink")
}

func TestGrowToTheSameSizeChangesNothing(t *testing.T) {
	fs := newFS(t, 16<<20)
	before := digest(t, fs)
	fs.Time = fs.Time.Add(time.Hour)
	must(t, fs.Grow(t.Context(), 16<<20))
	if digest(t, fs) != before {
		t.Error("it changed")
	}
}

func TestCreateRefuses(t *testing.T) {
	fs := newFS(t, 16<<20)
	wantError(t, fs.Create(t.Context(), 16<<20, "root", "random"), "not a UUID")
	wantError(t, fs.Create(t.Context(), 16<<20, strings.Repeat("x", 17), testUUID), "16 bytes")
	wantError(t, FS{Path: fs.Path}.Create(t.Context(), 16<<20, "root", testUUID), "between 1970 and 2038")
	wantError(t, fs.Create(t.Context(), 8192, "root", testUUID), "mke2fs")
	if _, err := os.Stat(fs.Path); err == nil {
		t.Error("a failure left a file")
	}
}

func TestCheckCanFail(t *testing.T) {
	fs := newFS(t, 16<<20)
	v, err := openVolume(fs.Path, os.O_RDWR)
	must(t, err)
	defer v.file.Close()
	root, err := v.inode(rootInode)
	must(t, err)
	put16(root.raw, atLinks, 9)
	must(t, root.save())
	wantError(t, fs.Check(t.Context()), "ref count is 9")
}

func TestReproducible(t *testing.T) {
	build := func(variant int) string {
		defer syscall.Umask(syscall.Umask([]int{0o022, 0o077}[variant]))
		t.Setenv("TZ", []string{"UTC", "Asia/Tokyo"}[variant])
		t.Setenv("SOURCE_DATE_EPOCH", fmt.Sprint(variant+5))
		fs := newFS(t, 32<<20)
		add(t, fs, everyKind()...)
		must(t, fs.Grow(t.Context(), 160<<20))

		large := file("large", strings.Repeat("\x00", 2<<20)+"end")
		later := []entry{file("z", "1"), file("notes", "2"), file("new/a", "3")}
		edit(t, fs, func(e *Editor) {
			if variant == 0 {
				must(t, large.addTo(e))
			} else {
				slices.Reverse(later)
				sparse, err := os.Create(filepath.Join(t.TempDir(), "sparse"))
				must(t, err)
				_, err = sparse.WriteAt([]byte("end"), 2<<20)
				must(t, errors.Join(err, sparse.Close(), e.AddFile(&large.Header, sparse.Name()), os.Remove(sparse.Name())))
			}
			for _, entry := range later {
				must(t, entry.addTo(e))
			}
		})
		return digest(t, fs)
	}
	first := build(0)
	time.Sleep(time.Second) // so that a real time would show
	if second := build(1); first != second {
		t.Errorf("%s, then %s", first, second)
	}
}

func TestCancellation(t *testing.T) {
	fs := newFS(t, 16<<20)
	add(t, fs, file("a", "1"))
	ctx, cancel := context.WithCancel(t.Context())
	e, err := fs.Edit(ctx)
	must(t, err)
	must(t, file("b", "2").addTo(e))
	cancel()
	_, readErr := fs.ReadFile(ctx, "a")
	for i, err := range []error{
		file("c", "3").addTo(e), e.Close(), readErr, fs.Export(ctx, &strings.Builder{}), fs.Check(ctx),
		fs.Grow(ctx, 32<<20), fs.Create(ctx, 16<<20, "root", testUUID),
	} {
		if !errors.Is(err, context.Canceled) {
			t.Errorf("call %d: %v", i, err)
		}
	}
}

func TestFullHostIsNotErrFull(t *testing.T) {
	const message = "ext2fs_close: No space left on device"
	fs := newFS(t, 16<<20)
	bin := t.TempDir()
	must(t, os.WriteFile(filepath.Join(bin, "debugfs"), []byte("#!/bin/sh\necho '"+message+"' >&2\n"), 0o700))
	t.Setenv("PATH", bin)
	e, err := fs.Edit(t.Context())
	must(t, err)
	err = e.Close()
	wantError(t, err, "this machine's disk is full")
	if errors.Is(err, ErrFull) || !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("got %v", err)
	}
}
