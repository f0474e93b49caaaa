package builder

import (
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/base/arch"
	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/disk/qcow2"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// The disk has a GPT with GRUB's BIOS code, the EFI system partition, and then
// the root, which is last so that it can grow.
const (
	sector = 512
	mib    = 1 << 20
	gib    = 1 << 30

	biosOffset = 1 * mib
	espOffset  = 2 * mib
	rootOffset = 128 * mib
	tailSize   = 1 * mib // ends with the backup GPT

	// The files in manifests/node use these labels too.
	rootLabel = "cloudimg-rootfs"
	espLabel  = "UEFI"
)

func (r *recipe) rootSize() int64 { return r.DiskSize - rootOffset - tailSize }

// partition surrounds the root file system with what boots it by BIOS and by UEFI.
func (j *job) partition(ctx context.Context, root ext4.FS) (qcow2.Disk, error) {
	head, esp, tail := j.work.File("head"), j.work.File("esp"), j.work.File("tail")
	disk := qcow2.Disk{Size: j.DiskSize, Parts: []qcow2.Part{
		{Offset: 0, Path: head}, {Offset: espOffset, Path: esp},
		{Offset: rootOffset, Path: root.Path, Overlay: root.Overlay}, {Offset: j.DiskSize - tailSize, Path: tail},
	}}
	first, last, err := j.partitionTable(ctx)
	if err != nil {
		return disk, err
	}
	if err := installBIOSLoader(ctx, root, first); err != nil {
		return disk, err
	}
	if err := errors.Join(os.WriteFile(head, first, 0o600), os.WriteFile(tail, last, 0o600)); err != nil {
		return disk, err
	}
	return disk, j.makeESP(ctx, root)
}

// partitionTable returns the two ends of an empty, partitioned disk.
func (j *job) partitionTable(ctx context.Context) (first, last []byte, err error) {
	f, err := os.Create(j.work.File("gpt"))
	if err != nil {
		return nil, nil, err
	}
	defer f.Close()
	if err := f.Truncate(j.DiskSize); err != nil {
		return nil, nil, err
	}
	table := fmt.Sprintf("label: gpt\nlabel-id: %s\n", j.uuid("disk"))
	for _, p := range []struct {
		name, kind string
		start, end int64
	}{
		{"bios", "21686148-6449-6E6F-744E-656564454649", biosOffset, espOffset},
		{"esp", "C12A7328-F81F-11D2-BA4B-00A0C93EC93B", espOffset, rootOffset},
		{"root", "4F68BCE3-E8CD-4DB1-96E7-FBCAF984B709", rootOffset, rootOffset + j.rootSize()},
	} {
		table += fmt.Sprintf("start=%d, size=%d, type=%s, uuid=%s, name=%s\n",
			p.start/sector, (p.end-p.start)/sector, p.kind, j.uuid(p.name), p.name)
	}
	if err := j.tool(ctx, table, "sfdisk", "--quiet", "--no-reread", "--no-tell-kernel", "gpt"); err != nil {
		return nil, nil, err
	}
	first, last = make([]byte, espOffset), make([]byte, tailSize)
	if _, err := f.ReadAt(first, 0); err != nil {
		return nil, nil, err
	}
	_, err = f.ReadAt(last, j.DiskSize-tailSize)
	return first, last, err
}

// installBIOSLoader places GRUB's two stages, and tells each at which sector the code goes on.
func installBIOSLoader(ctx context.Context, root ext4.FS, disk []byte) error {
	const bootCodeSize, bootNextSector, coreNextSector = 440, 0x5c, 0x1f4
	boot, err := root.ReadFile(ctx, "/boot/grub/i386-pc/boot.img")
	if err != nil {
		return err
	}
	core, err := root.ReadFile(ctx, "/boot/grub/i386-pc/core.img")
	if err != nil {
		return err
	}
	if len(boot) != sector || len(core) < sector || len(core) > espOffset-biosOffset {
		return fmt.Errorf("GRUB's boot.img has %d bytes and its core.img %d, which cannot be right",
			len(boot), len(core))
	}
	binary.LittleEndian.PutUint64(boot[bootNextSector:], biosOffset/sector)
	binary.LittleEndian.PutUint64(core[coreNextSector:], biosOffset/sector+1)
	copy(disk, boot[:bootCodeSize])
	copy(disk[biosOffset:], core)
	return nil
}

// makeESP puts the signed loaders at the path that firmware tries when it has no boot entry.
func (j *job) makeESP(ctx context.Context, root ext4.FS) error {
	shim, err := readFirst(ctx, root, j.os.EFI.Shim)
	if err != nil {
		return err
	}
	grub, err := root.ReadFile(ctx, j.os.EFI.GRUB)
	if err != nil {
		return err
	}
	config := "search --no-floppy --label --set=root " + rootLabel + "\n" +
		"set prefix=($root)/boot/grub\nconfigfile $prefix/grub.cfg\n"
	id := j.uuid("esp file system")
	// The signed GRUB has the distribution's folder built in.
	vendor := "::EFI/" + j.os.Distro
	if err := j.tool(ctx, "", "mkfs.vfat", "--invariant", "-F", "32", "-n", espLabel, "-i", fmt.Sprintf("%x", id[:4]),
		"-C", "esp", strconv.Itoa((rootOffset-espOffset)/1024)); err != nil {
		return err
	}
	if err := j.tool(ctx, "", "mmd", "-i", "esp", "::EFI", "::EFI/BOOT", vendor); err != nil {
		return err
	}
	for _, e := range []entry{
		file("::EFI/BOOT/BOOT"+strings.ToUpper(arch.Node.EFI)+".EFI", shim),
		file("::EFI/BOOT/grub"+arch.Node.EFI+".efi", grub),
		file(vendor+"/grub.cfg", []byte(config)),
	} {
		if err := os.WriteFile(j.work.File("esp-file"), e.content, 0o600); err != nil {
			return err
		}
		if err := j.tool(ctx, "", "mcopy", "-i", "esp", "esp-file", e.Name); err != nil {
			return fmt.Errorf("writing %s: %w", filepath.Base(e.Name), err)
		}
	}
	return nil
}

func readFirst(ctx context.Context, root ext4.FS, paths []string) (content []byte, err error) {
	for _, path := range paths {
		if content, err = root.ReadFile(ctx, path); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return content, err
}

// tool runs a program in the work folder, where it sees neither the clock nor the user's settings.
func (j *job) tool(ctx context.Context, input, name string, args ...string) error {
	cmd := host.Command(ctx, name, args...)
	cmd.Dir, cmd.Stdin = j.work.Path, strings.NewReader(input)
	cmd.Env = []string{"HOME=" + j.work.Path, "LC_ALL=C", "TZ=UTC", fmt.Sprint("SOURCE_DATE_EPOCH=", j.date().Unix())}
	return host.Run(ctx, cmd)
}

// write writes the partitioned disk to a file.
func (j *job) write(ctx context.Context, path string, disk qcow2.Disk) (artifact.File, error) {
	total, err := disk.Allocated()
	if err != nil {
		return artifact.File{}, err
	}
	task := progress.Start(ctx, "write "+j.Format, total)
	options := qcow2.Options{Progress: task.Add, Work: j.work.Path}
	file, err := writeDisk(ctx, path, j.file(), disk, options)
	task.End(err)
	return file, err
}

// writeDisk writes a disk in the format that file asks for, and returns file with its size and digests.
func writeDisk(
	ctx context.Context, path string, file artifact.File, d qcow2.Disk, o qcow2.Options,
) (artifact.File, error) {
	f, err := os.Create(path)
	if err != nil {
		return file, err
	}
	defer f.Close()
	sum256, sum512 := sha256.New(), sha512.New()
	if file.Format == "raw" {
		err = qcow2.WriteRaw(ctx, f, fanOut{sum256, sum512}, d)
	} else {
		o.Compression = file.Compression
		err = qcow2.Write(ctx, fanOut{f, sum256, sum512}, d, o)
	}
	if err != nil {
		return file, err
	}
	info, err := f.Stat()
	if err != nil {
		return file, err
	}
	file.Size = info.Size()
	file.SHA256, file.SHA512 = hex.EncodeToString(sum256.Sum(nil)), hex.EncodeToString(sum512.Sum(nil))
	return file, f.Close()
}

// fanOut is an io.MultiWriter whose writers work side by side.
type fanOut []io.Writer

func (writers fanOut) Write(p []byte) (int, error) {
	var group errgroup.Group
	for _, w := range writers {
		group.Go(func() error {
			_, err := w.Write(p)
			return err
		})
	}
	return len(p), group.Wait()
}
