// Package ext4 makes, changes and reads ext4 file systems in plain files, with
// no privileges and no mount. The same calls give the same bytes.
//
// e2fsprogs allocates inodes, directory entries and most blocks. This package
// reads the format itself, and copies content into the blocks that debugfs set
// aside, which is several times faster than having debugfs do it.
package ext4

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/disk/qcow2"
)

// Programs is what this package runs.
var Programs = []host.Program{
	{Name: "mke2fs", Package: "e2fsprogs"},
	{Name: "debugfs", Package: "e2fsprogs"},
	{Name: "resize2fs", Package: "e2fsprogs"},
	{Name: "e2fsck", Package: "e2fsprogs"},
}

// ErrFull says that the file system, not the host's disk, ran out of room.
var ErrFull = errors.New("the image's file system is full")

const (
	blockSize = 4096
	inodeSize = 256
)

// mke2fsConfig stands in for the host's. It leaves out orphan_file and
// metadata_csum_seed, which older GRUB and e2fsck refuse.
const mke2fsConfig = `[defaults]
	base_features = sparse_super,large_file,filetype,resize_inode,dir_index,ext_attr
	default_mntopts = acl,user_xattr
	enable_periodic_fsck = 0
	blocksize = 4096
	inode_size = 256
	inode_ratio = 16384
[fs_types]
	ext4 = {
		features = has_journal,extent,huge_file,flex_bg,metadata_csum,64bit,dir_nlink,extra_isize
	}
`

// FS is a file system in a file.
type FS struct {
	Path string
	Time time.Time // its "now"; reading needs none
	Work string    // a folder for temporary files
	// Offset and Size are set for a partition of a disk. That can only be read, checked, and take AddFiles.
	Offset, Size int64
	// Overlay, if set, spares writing content that is compressed already. It only ever has whole clusters of
	// regular files, which e2fsprogs does not look at. The file system's bytes are the same without one.
	Overlay *qcow2.Overlay
}

// Create makes an empty file system in a sparse file, replacing any at Path. An Overlay must be empty.
func (fs FS) Create(ctx context.Context, size int64, label, uuid string) (err error) {
	if len(label) > 16 {
		return fmt.Errorf("file system label %q is longer than 16 bytes", label)
	}
	if len(uuid) != 36 { // mke2fs also takes words such as "random"
		return fmt.Errorf("%q is not a UUID", uuid)
	}
	if err := fs.checkTime(); err != nil {
		return err
	}
	image, err := os.Create(fs.Path)
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, image.Close()); err != nil {
			os.Remove(fs.Path)
		}
	}()
	if err := image.Truncate(size); err != nil {
		return err
	}
	journal := "size=64" // MiB, sized for the disk that a node grows this to
	if size < 256<<20 {
		journal = "size=4"
	}
	// Discarding would tell mke2fs what the host's file system can do, and it would record that.
	return fs.run(ctx, image, invocation{
		program: "mke2fs",
		args: []string{"-q", "-F", "-t", "ext4", "-T", "default", "-L", label, "-U", uuid, "-J", journal,
			"-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0,hash_seed=" + uuid, imageName},
		files: map[string]string{"mke2fs.conf": mke2fsConfig},
	})
}

// Grow enlarges the file and the file system in it to size bytes.
func (fs FS) Grow(ctx context.Context, size int64) error {
	if err := fs.checkTime(); err != nil {
		return err
	}
	v, err := openVolume(fs, os.O_RDWR)
	if err != nil {
		return err
	}
	defer v.file.Close()
	if size < v.size() {
		return fmt.Errorf("cannot shrink a file system of %d MiB to %d MiB", v.size()>>20, size>>20)
	}
	if err := v.file.Truncate(size); err != nil || size/v.blockSize == v.blocks {
		return err
	}
	// Without room for the new groups' descriptors, resize2fs moves files out of their way.
	if v.descriptorBlocks(size/v.blockSize) > v.descriptorBlocks(v.blocks)+v.spareDescriptorBlocks {
		if err := fs.Overlay.Settle(v.file, 0, v.size()); err != nil {
			return explainHostFull(err)
		}
	}
	blocks := strconv.FormatInt(size/v.blockSize, 10)
	return fs.run(ctx, v.file, invocation{program: "resize2fs", args: []string{"-f", imageName, blocks}})
}

// Check has e2fsck look for damage. It changes nothing.
func (fs FS) Check(ctx context.Context) error {
	image, err := os.Open(fs.Path)
	if err != nil {
		return err
	}
	defer image.Close()
	return fs.run(ctx, image, invocation{program: "e2fsck", args: []string{"-f", "-n", fs.device()}})
}

// checkTime refuses what e2fsprogs would replace with the real time, or store
// differently from one version to the next.
func (fs FS) checkTime() error {
	if t := fs.Time.Unix(); t < 1 || t >= 1<<31 {
		return fmt.Errorf("file system time %s is not between 1970 and 2038", fs.Time.UTC().Format(time.RFC3339))
	}
	return nil
}

// imageName is how the programs see the file system. They would read a '?' in
// its real path as the start of options.
const imageName = "/dev/fd/3"

func (fs FS) device() string { return fmt.Sprint(imageName, "?offset=", fs.Offset) }

// invocation is one run of an e2fsprogs program, in a folder of its own.
type invocation struct {
	program        string
	args           []string
	files          map[string]string // name to content, put in that folder
	stdout, stderr io.Writer
}

func (fs FS) run(ctx context.Context, image *os.File, in invocation) error {
	dir, err := os.MkdirTemp(fs.Work, "ext4-")
	if err != nil {
		return explainHostFull(err)
	}
	defer os.RemoveAll(dir)
	for name, content := range in.files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			return explainHostFull(err)
		}
	}
	cmd := host.Command(ctx, in.program, in.args...)
	cmd.Dir, cmd.ExtraFiles = dir, []*os.File{image}
	cmd.Stdout, cmd.Stderr = in.stdout, in.stderr
	cmd.Env = []string{
		"LC_ALL=C", "TZ=UTC",
		"MKE2FS_CONFIG=mke2fs.conf", "E2FSCK_CONFIG=/dev/null", "BLKID_FILE=/dev/null", "EXT2FS_NO_MTAB_OK=1",
		fmt.Sprint("E2FSPROGS_FAKE_TIME=", max(fs.Time.Unix(), 0)),
		// Without these, the result depends on the host's kernel and file system.
		"RESIZE2FS_FORCE_LAZY_ITABLE_INIT=1", "UNIX_IO_NOZEROOUT=1",
	}
	return explainHostFull(host.Run(ctx, cmd))
}

// debug runs a script. debugfs carries on after a command fails and exits with
// 0, so anything on standard error but its banner is a failure.
func (fs FS) debug(ctx context.Context, image *os.File, s *script) error {
	var stderr bytes.Buffer
	s.files["script"] = s.text.String()
	err := fs.run(ctx, image, invocation{
		program: "debugfs", args: []string{"-w", "-f", "script", fs.device()},
		files: s.files, stdout: io.Discard, stderr: &stderr,
	})
	if err != nil {
		return err
	}
	text := stderr.String()
	if strings.HasPrefix(text, "debugfs 1.") {
		_, text, _ = strings.Cut(text, "\n")
	}
	first, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	switch {
	case first == "":
		return nil
	case strings.Contains(first, "Could not allocate block"):
		return fmt.Errorf("%w: no free blocks", ErrFull)
	case strings.Contains(first, "Could not allocate inode"):
		return fmt.Errorf("%w: no free inodes", ErrFull)
	}
	return explainHostFull(fmt.Errorf("debugfs: %s", strings.TrimSpace(first)))
}

var errHostFull = errors.New("this machine's disk is full; free some space and run again")

// explainHostFull tells a full disk on this machine from ErrFull.
func explainHostFull(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return fmt.Errorf("%w: %w", errHostFull, err)
	}
	for _, sign := range []string{"No space left on device", "Disk quota exceeded", "resulted in short write"} {
		if strings.Contains(err.Error(), sign) {
			return fmt.Errorf("%w: %w", errHostFull, errors.Join(syscall.ENOSPC, err))
		}
	}
	return err
}
