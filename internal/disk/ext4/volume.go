package ext4

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
)

// The layout is that of "ext4 Data Structures and Algorithms" in the kernel's documentation.

// Incompatible features.
const (
	featureFiletype   = 0x2
	featureRecover    = 0x4
	featureMetaGroups = 0x10
	featureExtents    = 0x40
	feature64Bit      = 0x80
	featureMMP        = 0x100
	featureFlexGroups = 0x200
	featureSeed       = 0x2000
	featureLargeDir   = 0x4000
	featureInlineData = 0x8000
	featureCasefold   = 0x20000

	editableFeatures = featureFiletype | featureExtents | feature64Bit | featureFlexGroups
	readableFeatures = editableFeatures | featureMetaGroups | featureMMP | featureSeed |
		featureLargeDir | featureInlineData | featureCasefold
)

// Read-only compatible features.
const (
	featureSparseSuper = 0x1
	featureQuota       = 0x100
	featureBigalloc    = 0x200
	featureChecksums   = 0x400
)

// ErrNotExt is for a file or a partition that holds something else.
var ErrNotExt = errors.New("not an ext2, ext3 or ext4 file system")

var errDamaged = errors.New("the file system is damaged")

func damaged(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errDamaged, fmt.Sprintf(format, args...))
}

func le16(b []byte, at int) int64 { return int64(binary.LittleEndian.Uint16(b[at:])) }
func le32(b []byte, at int) int64 { return int64(binary.LittleEndian.Uint32(b[at:])) }

func put16(b []byte, at int, n int64) { binary.LittleEndian.PutUint16(b[at:], uint16(n)) }
func put32(b []byte, at int, n int64) { binary.LittleEndian.PutUint32(b[at:], uint32(n)) }

// checksum continues a CRC-32C as ext4 does, without the usual inversions.
func checksum(seed uint32, b []byte) uint32 {
	return ^crc32.Update(^seed, crc32.MakeTable(crc32.Castagnoli), b)
}

// volume is an open file system and the facts in its superblock.
type volume struct {
	file *os.File
	data *io.SectionReader // its part of the file

	blockSize, blocks, firstBlock, blocksPerGroup int64
	inodeSize, inodes, inodesPerGroup             int64
	descriptorSize, firstMetaGroup                int64
	spareDescriptorBlocks                         int64
	incompatible, readOnlyCompatible              int64
	seed                                          uint32 // of checksums, if editable

	inodeTables map[int64]int64 // group to first block
}

func openVolume(fs FS, flag int) (*volume, error) {
	file, err := os.OpenFile(fs.Path, flag, 0)
	if err != nil {
		return nil, err
	}
	v := &volume{file: file, inodeTables: map[int64]int64{}}
	if err := v.readSuperblock(fs); err != nil {
		file.Close()
		return nil, fmt.Errorf("%s: %w", fs.Path, err)
	}
	return v, nil
}

func (v *volume) readSuperblock(fs FS) error {
	info, err := v.file.Stat()
	if err != nil {
		return err
	}
	size := min(cmp.Or(fs.Size, info.Size()), info.Size()-fs.Offset)
	v.data = io.NewSectionReader(fs.Overlay.Over(v.file), fs.Offset, size)
	sb := make([]byte, 1024)
	if _, err := v.data.ReadAt(sb, 1024); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if le16(sb, 0x38) != 0xEF53 {
		return ErrNotExt
	}
	v.inodes, v.blocks, v.firstBlock = le32(sb, 0x0), le32(sb, 0x4), le32(sb, 0x14)
	v.blockSize = 1024 << min(le32(sb, 0x18), 7)
	v.blocksPerGroup, v.inodesPerGroup = le32(sb, 0x20), le32(sb, 0x28)
	v.inodeSize, v.descriptorSize = max(le16(sb, 0x58), 128), 32
	v.incompatible, v.readOnlyCompatible = le32(sb, 0x60), le32(sb, 0x64)
	v.firstMetaGroup, v.spareDescriptorBlocks = le32(sb, 0x104), le16(sb, 0xCE)
	v.seed = checksum(^uint32(0), sb[0x68:0x78])
	unreadable := v.incompatible &^ readableFeatures
	if v.incompatible&feature64Bit != 0 {
		v.blocks |= le16(sb, 0x150) << 32
		v.descriptorSize = le16(sb, 0xFE)
	}
	switch {
	case v.incompatible&featureRecover != 0:
		return errors.New("the file system was not unmounted cleanly; run e2fsck on it")
	case unreadable != 0:
		return fmt.Errorf("the file system has features that nodekiln cannot read (%#x)", unreadable)
	case v.blockSize > 64<<10, v.inodesPerGroup == 0, v.blocksPerGroup == 0,
		v.inodeSize > v.blockSize, v.inodeSize%128 != 0,
		v.descriptorSize < 32, v.descriptorSize > v.blockSize, v.descriptorSize%32 != 0:
		return damaged("its superblock makes no sense")
	case v.blocks > v.data.Size()/v.blockSize:
		return damaged("it is larger than its file")
	}
	return nil
}

func (v *volume) size() int64 { return v.blocks * v.blockSize }

// descriptorBlocks is the room that the groups' descriptors take in a file system of so many blocks.
func (v *volume) descriptorBlocks(blocks int64) int64 {
	groups := (blocks - v.firstBlock + v.blocksPerGroup - 1) / v.blocksPerGroup
	return (groups*v.descriptorSize + v.blockSize - 1) / v.blockSize
}

// editable reports whether the file system is of the kind that Create makes.
func (v *volume) editable() bool {
	return v.blockSize == blockSize && v.inodeSize == inodeSize && v.incompatible == editableFeatures &&
		v.blocksPerGroup == 8*blockSize && v.descriptorSize == 2*upperHalf &&
		v.readOnlyCompatible&(featureChecksums|featureBigalloc|featureQuota) == featureChecksums
}

// read returns size bytes that start offset bytes into a block.
func (v *volume) read(block, offset, size int64) ([]byte, error) {
	if block <= 0 || block >= v.blocks || block*v.blockSize+offset+size > v.size() {
		return nil, damaged("block %d is outside it", block)
	}
	b := make([]byte, size)
	_, err := v.data.ReadAt(b, block*v.blockSize+offset)
	return b, err
}

// inodeTable returns the first block of a group's inodes.
func (v *volume) inodeTable(group int64) (int64, error) {
	if table, ok := v.inodeTables[group]; ok {
		return table, nil
	}
	perBlock := v.blockSize / v.descriptorSize
	index := group / perBlock
	block := 1024/v.blockSize + 1 + index
	if v.incompatible&featureMetaGroups != 0 && index >= v.firstMetaGroup && index > 0 {
		block = v.firstBlock + index*perBlock*v.blocksPerGroup
		if v.hasSuperblock(index * perBlock) {
			block++
		}
	}
	descriptor, err := v.read(block, group%perBlock*v.descriptorSize, v.descriptorSize)
	if err != nil {
		return 0, err
	}
	table := le32(descriptor, atInodeTable)
	if v.descriptorSize >= 64 {
		table |= le16(descriptor, atInodeTable+upperHalf) << 32
	}
	v.inodeTables[group] = table
	return table, nil
}

// hasSuperblock reports whether a group other than the first starts with a spare superblock.
func (v *volume) hasSuperblock(group int64) bool {
	for _, base := range []int64{3, 5, 7} {
		n := group
		for n%base == 0 {
			n /= base
		}
		if n == 1 {
			return true
		}
	}
	return v.readOnlyCompatible&featureSparseSuper == 0
}
