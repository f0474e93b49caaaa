package builder

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/disk/pack"
	"github.com/nodekiln/nodekiln/internal/disk/qcow2"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// system is this build's own copy of the installed operating system.
type system struct {
	root   ext4.FS
	kernel string
	files  *pack.Pack // lends root the content of its files
}

// systemEntry is a folder in the cache. It has the file system without the clusters that its files fill,
// a pack of those files, and a record, which is written last.
type systemEntry string

type systemRecord struct {
	Schema int          `json:"schema"`
	OS     string       `json:"os"`
	Kernel string       `json:"kernel"`
	Loans  []qcow2.Loan `json:"loans"`
	Seal   string       `json:"seal"`
}

// sealed returns the seal of an entry whose record is r.
func (r systemRecord) sealed(diskSHA256 string, files *pack.Pack) string {
	r.Seal = diskSHA256 + files.Seal
	return hashOf(r)
}

func systemsDir(cache string) string { return filepath.Join(cache, "systems") }

func (e systemEntry) disk() string   { return filepath.Join(string(e), "root.qcow2") }
func (e systemEntry) files() string  { return filepath.Join(string(e), "files.pack") }
func (e systemEntry) record() string { return filepath.Join(string(e), "system.json") }
func (e systemEntry) lock() string   { return string(e) + ".lock" }

// system takes the operating system from the cache, installing it first if need be.
func (j *job) system(ctx context.Context) (*system, error) {
	entry := systemEntry(filepath.Join(systemsDir(j.cache), hashOf(struct {
		Revision, System string
		Tools            []artifact.Tool
	}{j.revision, j.systemID(), j.tools})))
	unlock, err := scratch.Lock(ctx, entry.lock(), timeout)
	if err != nil {
		return nil, err
	}
	defer unlock()

	sys, err := j.loadSystem(ctx, entry)
	if err == nil || ctx.Err() != nil {
		return sys, err
	}
	if errors.As(err, new(damagedError)) {
		progress.Warnf(ctx, "the cached %s is damaged and will be installed again: %v", j.OS, err)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if err := progress.Step(ctx, "install "+j.OS, func() error { return j.storeSystem(ctx, entry) }); err != nil {
		return nil, errors.Join(err, os.RemoveAll(string(entry)))
	}
	return j.loadSystem(ctx, entry)
}

// damagedError is the entry's fault, as opposed to, say, a full disk's.
type damagedError struct{ error }

func (j *job) loadSystem(ctx context.Context, entry systemEntry) (*system, error) {
	record, err := artifact.ReadJSON[systemRecord](entry.record())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, err
	} else if err != nil {
		return nil, damagedError{err}
	}
	got, err := artifact.HashFile(ctx, entry.disk())
	if err != nil {
		return nil, damagedError{err}
	}
	files, err := pack.Open(ctx, entry.files(), "")
	if err != nil {
		return nil, damagedError{err}
	}
	sys := &system{root: j.fileSystem("root.ext4"), kernel: record.Kernel, files: files}
	if record.sealed(got, files) != record.Seal {
		err = damagedError{fmt.Errorf("the files in %s do not match its record", entry)}
	} else {
		err = j.restore(ctx, sys, entry.disk(), record.Loans)
	}
	if err != nil {
		return nil, errors.Join(err, files.Close())
	}
	// The time tells `cache` when the entry was last used.
	_ = os.Chtimes(entry.record(), time.Time{}, time.Now())
	return sys, nil
}

func (j *job) restore(ctx context.Context, sys *system, disk string, loans []qcow2.Loan) error {
	lender, err := j.packs.Convert(ctx, sys.files)
	if err != nil {
		return err
	}
	for _, loan := range loans {
		sys.root.Overlay.Lend(lender.Clusters, loan)
	}
	return qcow2.Expand(ctx, disk, sys.root.Path)
}

func (j *job) storeSystem(ctx context.Context, entry systemEntry) error {
	sys, err := j.install(ctx)
	if err != nil {
		return err
	}
	defer os.Remove(sys.root.Path)
	defer sys.files.Close()
	return j.keepSystem(ctx, entry, sys)
}

func (j *job) keepSystem(ctx context.Context, entry systemEntry, sys *system) error {
	info, err := os.Stat(sys.root.Path)
	if err != nil {
		return err
	}
	if err := errors.Join(os.RemoveAll(string(entry)), os.MkdirAll(string(entry), 0o755)); err != nil {
		return err
	}
	if err := linkOrCopy(j.work.File(systemPack), entry.files()); err != nil {
		return err
	}
	disk := qcow2.Disk{Size: info.Size(), Parts: []qcow2.Part{{Path: sys.root.Path}}}
	file, err := writeDisk(ctx, entry.disk(), artifact.File{Format: "qcow2"}, disk, qcow2.Options{Work: j.work.Path})
	if err != nil {
		return err
	}
	record := systemRecord{Schema: artifact.Schema, OS: j.OS, Kernel: sys.kernel, Loans: sys.root.Overlay.Loans()}
	record.Seal = record.sealed(file.SHA256, sys.files)
	return errors.Join(artifact.WriteJSON(entry.record(), record), os.Remove(j.work.File(systemPack)))
}

func (j *job) fileSystem(name string) ext4.FS {
	return ext4.FS{Path: j.work.File(name), Time: j.date(), Work: j.work.Path, Overlay: qcow2.NewOverlay()}
}

// CachedSystem is an installed operating system in the cache.
type CachedSystem struct {
	Key, OS string
	Size    int64
	Used    time.Time
	entry   systemEntry
}

// CachedSystems lists them, damaged and unfinished ones too.
func CachedSystems(cache string) ([]CachedSystem, error) {
	folders, err := os.ReadDir(systemsDir(cache))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var systems []CachedSystem
	for _, folder := range folders {
		// The cache may be a folder that holds other things too.
		if key, err := hex.DecodeString(folder.Name()); err != nil || len(key) != sha256.Size || !folder.IsDir() {
			continue
		}
		s := CachedSystem{Key: folder.Name(), entry: systemEntry(filepath.Join(systemsDir(cache), folder.Name()))}
		if record, err := artifact.ReadJSON[systemRecord](s.entry.record()); err == nil {
			s.OS = record.OS
		}
		for _, file := range []string{s.entry.disk(), s.entry.files(), s.entry.record()} {
			if info, err := os.Stat(file); err == nil {
				s.Size, s.Used = s.Size+info.Size(), info.ModTime()
			}
		}
		systems = append(systems, s)
	}
	return systems, nil
}

// Remove deletes the system, unless a build is reading or writing it at this moment.
func (s CachedSystem) Remove() (removed bool, err error) {
	lock := flock.New(s.entry.lock())
	defer lock.Close()
	if free, err := lock.TryLock(); !free {
		return false, err
	}
	return true, os.RemoveAll(string(s.entry))
}
