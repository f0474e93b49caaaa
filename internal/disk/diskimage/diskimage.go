// Package diskimage finds the file systems in a qcow2 or raw disk, without mounting or booting it.
package diskimage

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/transport"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/disk/qcow2"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

var (
	qemuImg = host.Program{Name: "qemu-img", Package: "qemu-utils"}
	sfdisk  = host.Program{Name: "sfdisk", Package: "fdisk"}
)

// Disk is the file systems in a raw copy of a disk.
type Disk struct {
	Root ext4.FS
	Boot *ext4.FS // nil unless /boot has a partition of its own
	// OnlyFirmware is bios or uefi if the partitions leave no way to boot by the other.
	OnlyFirmware string
}

// Open expands the disk at path into a new folder under work, and finds its ext4 file systems.
func Open(ctx context.Context, path, work string) (disk Disk, err error) {
	if err := host.Require(qemuImg, sfdisk); err != nil {
		return Disk{}, err
	}
	if work, err = os.MkdirTemp(work, "disk-"); err != nil {
		return Disk{}, err
	}
	raw, err := Expand(ctx, path, work)
	if err != nil {
		return Disk{}, err
	}
	table := partitions(ctx, work)
	if disk.OnlyFirmware, err = readBootSector(raw, table); err != nil {
		return Disk{}, err
	}
	for _, p := range table {
		found := ext4.FS{Path: raw, Offset: p.Start * sector, Size: p.Size * sector, Work: work}
		switch _, err := found.ReadFile(ctx, "/etc/os-release"); {
		case err == nil && disk.Root.Path != "":
			return Disk{}, errors.New("it holds more than one operating system")
		case err == nil:
			disk.Root = found
		case errors.Is(err, fs.ErrNotExist):
			if _, err := found.ReadFile(ctx, "/grub/grub.cfg"); err == nil {
				disk.Boot = &found
			}
		case !errors.Is(err, ext4.ErrNotExt):
			return Disk{}, err
		}
	}
	if disk.Root.Path == "" {
		return Disk{}, errors.Join(ctx.Err(), errors.New("it has no ext4 root file system; "+
			"it must be a qcow2 or raw disk, not truncated or in an archive, and use neither LVM, XFS nor Btrfs"))
	}
	return disk, nil
}

func run(ctx context.Context, dir, name string, args ...string) error {
	cmd := host.Command(ctx, name, args...)
	cmd.Dir = dir
	return host.Run(ctx, cmd)
}

// checkPartitions refuses a disk that ends before its MBR or GPT says that it does.
func checkPartitions(disk *io.SectionReader) error {
	const atEntries, atSignature, protective = 446, 510, 0xee
	head := bytesAt(disk, 0, 2*sector)
	if string(head[atSignature:sector]) != mbrMagic {
		return nil
	}
	var sectors uint64
	for entry := range slices.Chunk(head[atEntries:atSignature], 16) {
		switch kind, gpt := entry[4], head[sector:]; {
		case kind == protective && bytes.HasPrefix(gpt, []byte("EFI PART")):
			backupHeader := min(binary.LittleEndian.Uint64(gpt[32:]), largestDisk)
			sectors = max(sectors, backupHeader+1)
		case kind != 0 && kind != protective:
			start, size := binary.LittleEndian.Uint32(entry[8:]), binary.LittleEndian.Uint32(entry[12:])
			sectors = max(sectors, uint64(start)+uint64(size))
		}
	}
	if needs := int64(sectors) * sector; needs > disk.Size() {
		return truncated(disk.Size(), needs)
	}
	return nil
}

// readBootSector checks a raw disk's partitions, and returns the firmware that could boot it, if only one could.
func readBootSector(path string, table []partition) (onlyFirmware string, err error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return "", err
	}
	const bootCodeSize = 440
	hasBootCode := slices.Max(bytesAt(f, 0, bootCodeSize)) != 0
	return firmwareFor(table, hasBootCode), checkPartitions(io.NewSectionReader(f, 0, size))
}

func firmwareFor(table []partition, hasBootCode bool) string {
	const mbrESP, gptESP, gptBIOS = "ef", "C12A7328-F81F-11D2-BA4B-00A0C93EC93B", "21686148-6449-6E6F-744E-656564454649"
	has := func(kind string) bool {
		return slices.ContainsFunc(table, func(p partition) bool { return strings.EqualFold(p.Type, kind) })
	}
	switch {
	case !has(mbrESP) && !has(gptESP):
		return "bios"
	case !hasBootCode || has(gptESP) && !has(gptBIOS):
		return "uefi"
	}
	return ""
}

// partition is counted in sectors. Size 0 stands for the whole disk.
type partition struct {
	Start, Size int64
	Type        string // a GUID, or MBR's byte in hex
}

const sector, mbrMagic = 512, "\x55\xaa"

// partitions takes a disk with no partition table for one file system.
func partitions(ctx context.Context, work string) []partition {
	cmd := host.Command(ctx, "sfdisk", "--json", rawName)
	cmd.Dir = work
	text, err := host.Output(ctx, cmd)
	var table struct {
		PartitionTable struct{ Partitions []partition }
	}
	if err != nil || json.Unmarshal(text, &table) != nil {
		return []partition{{}}
	}
	return table.PartitionTable.Partitions
}

// bytesAt has zeros for what cannot be read.
func bytesAt(r io.ReaderAt, at int64, n int) []byte {
	b := make([]byte, n)
	_, _ = r.ReadAt(b, at)
	return b
}

func truncated(has, needs int64) error {
	return fmt.Errorf("it is truncated: it has %d bytes, and its own tables need at least %d; get it again", has, needs)
}

// rawName is the expanded disk in its work folder. Programs run there, so that none has to parse a path.
const rawName = "raw"

// CanExpand says what this host lacks for Expand.
func CanExpand() error { return host.Require(qemuImg) }

// Expand writes a disk as a sparse raw file in the folder work, and returns its path.
func Expand(ctx context.Context, path, work string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	raw, format := filepath.Join(work, rawName), "qcow2"
	switch _, err := Qcow2Size(path); {
	case errors.Is(err, qcow2.ErrNotQcow2):
		format = "raw"
	case err != nil:
		return "", err
	default:
		// nodekiln's own images expand on all cores, which QEMU's do not. QEMU judges any other.
		if qcow2.Expand(ctx, path, raw) == nil {
			return raw, nil
		}
		if err := checkWhole(ctx, path); err != nil {
			return "", err
		}
	}
	if err := run(ctx, work, "qemu-img", "convert", "-f", format, "-O", "raw", path, rawName); err != nil {
		return "", fmt.Errorf("expanding it failed; is it truncated? %w", err)
	}
	return raw, nil
}

// checkWhole catches a qcow2 file that was cut short, whose missing clusters QEMU would read as zeros.
func checkWhole(ctx context.Context, path string) error {
	const onlyWastesSpace = 3
	err := run(ctx, "", "qemu-img", "check", "-q", "-f", "qcow2", path)
	var exit *exec.ExitError
	if errors.As(err, &exit) && exit.ExitCode() != onlyWastesSpace {
		return fmt.Errorf("it is truncated or damaged; get it again: %w", err)
	}
	return ctx.Err()
}

// Qcow2Size returns the virtual size of a qcow2 file. It refuses one that depends on another file.
func Qcow2Size(path string) (int64, error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	header, err := qcow2.ReadHeader(f)
	return int64(min(header.Size, math.MaxInt64)), err
}

// CanAmend says what this host lacks for Amend.
func CanAmend() error {
	return host.Require(qemuImg, sfdisk, host.Program{Name: "debugfs", Package: "e2fsprogs"})
}

// Amend lets change work on the root file system of a copy of a disk, and then gives use the copy's raw bytes.
func Amend(ctx context.Context, path, work string, change func(ext4.FS) error, use func(io.Reader, int64) error) error {
	work, err := os.MkdirTemp(work, "amend-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	disk, err := Open(ctx, path, work)
	if err != nil {
		return err
	}
	if err := change(disk.Root); err != nil {
		return err
	}
	raw, err := os.Open(disk.Root.Path)
	if err != nil {
		return err
	}
	defer raw.Close()
	info, err := raw.Stat()
	if err != nil {
		return err
	}
	return use(raw, info.Size())
}

// Convert writes a qcow2 disk as a sparse raw file, or a raw one as qcow2, in the folder work.
// It returns the new file's path and description.
func Convert(ctx context.Context, path string, disk artifact.File, work string) (string, artifact.File, error) {
	var file artifact.File
	var converted string
	format, write := "raw", func() (string, error) { return Expand(ctx, path, work) }
	if disk.Format == "raw" {
		format, write = "qcow2", func() (string, error) { return compress(ctx, path, disk.Size, work) }
	}
	err := progress.Step(ctx, "convert to "+format, func() (err error) {
		if converted, err = write(); err != nil {
			return err
		}
		f, err := os.Open(converted)
		if err != nil {
			return err
		}
		defer f.Close()
		file, err = artifact.DigestsOf(transport.Interruptible(ctx, f))
		return err
	})
	file.Format, file.VirtualSize = format, disk.VirtualSize
	return converted, file, err
}

func compress(ctx context.Context, path string, size int64, work string) (string, error) {
	f, err := os.Create(filepath.Join(work, "qcow2"))
	if err != nil {
		return "", err
	}
	err = qcow2.Write(ctx, f, qcow2.Disk{Size: size, Parts: []qcow2.Part{{Path: path}}}, qcow2.Options{Work: work})
	return f.Name(), errors.Join(err, f.Close())
}
