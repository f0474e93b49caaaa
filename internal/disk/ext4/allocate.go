package ext4

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/nodekiln/nodekiln/internal/disk/qcow2"
)

// Offsets in a group's descriptor.
const (
	atBlockBitmap, atInodeBitmap, atInodeTable = 0x0, 0x4, 0x8
	atFreeBlocks, atGroupFlags                 = 0xC, 0x12
	atBitmapChecksum, atGroupChecksum          = 0x18, 0x1E
	// upperHalf is how much further the upper half of a field lies, for all but the flags and the last checksum.
	upperHalf = 0x20

	// flagNoBitmap marks a group whose bitmap of blocks has never been written.
	flagNoBitmap = 0x2
)

// allocator hands out an editable volume's wholly free clusters, from the first to the last.
type allocator struct {
	*volume
	next   int64 // block
	groups []*group
}

type group struct {
	descriptor, bitmap []byte
	taken              int64
}

const clusterBlocks = qcow2.ClusterSize / blockSize

// nextCluster returns the offset of one. Its blocks stay free unless they are taken.
func (a *allocator) nextCluster() (int64, error) {
	for ; a.next+clusterBlocks <= a.blocks; a.next += clusterBlocks {
		number := a.next / a.blocksPerGroup
		if number == int64(len(a.groups)) {
			g, err := a.readGroup(number)
			if err != nil {
				return 0, err
			}
			a.groups = append(a.groups, g)
		}
		if block := a.next; le16(a.groups[number].bitmap, int(block%a.blocksPerGroup/8)) == 0 {
			a.next += clusterBlocks
			return block * blockSize, nil
		}
	}
	return 0, fmt.Errorf("%w: no free blocks", ErrFull)
}

// take marks part of a cluster that nextCluster gave.
func (a *allocator) take(offset, size int64) {
	g := a.groups[offset/blockSize/a.blocksPerGroup]
	g.mark(offset/blockSize%a.blocksPerGroup, size/blockSize)
	g.taken += size / blockSize
}

// mark leaves out the blocks that lie in other groups.
func (g *group) mark(first, count int64) {
	for block := max(first, 0); block < min(first+count, 8*blockSize); block++ {
		g.bitmap[block/8] |= 1 << (block % 8)
	}
}

func (g *group) block(field int) int64 {
	return le32(g.descriptor, field) | le32(g.descriptor, field+upperHalf)<<32
}

func (g *group) free() int64 {
	return le16(g.descriptor, atFreeBlocks) | le16(g.descriptor, atFreeBlocks+upperHalf)<<16
}

func (a *allocator) readGroup(number int64) (g *group, err error) {
	g = &group{bitmap: make([]byte, blockSize)}
	if g.descriptor, err = a.read(1, number*a.descriptorSize, a.descriptorSize); err != nil {
		return nil, err
	}
	if first := number * a.blocksPerGroup; le16(g.descriptor, atGroupFlags)&flagNoBitmap != 0 {
		// Linux takes these, and no others, to be in use.
		if a.hasSuperblock(number) {
			g.mark(0, 1+a.descriptorBlocks(a.blocks)+a.spareDescriptorBlocks)
		}
		g.mark(g.block(atBlockBitmap)-first, 1)
		g.mark(g.block(atInodeBitmap)-first, 1)
		g.mark(g.block(atInodeTable)-first, a.inodesPerGroup*inodeSize/blockSize)
		g.mark(a.blocks-first, a.blocksPerGroup)
	} else if g.bitmap, err = a.read(g.block(atBlockBitmap), 0, blockSize); err != nil {
		return nil, err
	}
	var free int64
	for _, b := range g.bitmap {
		free += int64(bits.OnesCount8(^b))
	}
	if free != g.free() {
		return nil, damaged("group %d has %d free blocks, but says %d", number, free, g.free())
	}
	return g, nil
}

// save writes the bitmaps, and the counts and checksums that follow from them.
func (a *allocator) save() error {
	const superblock, atFree, atFreeHigh, atSum = 1024, 0xC, 0x158, 0x3FC
	sb := make([]byte, 1024)
	if _, err := a.data.ReadAt(sb, superblock); err != nil {
		return err
	}
	free := le32(sb, atFree) | le32(sb, atFreeHigh)<<32
	for number, g := range a.groups {
		if g.taken == 0 {
			continue
		}
		if err := a.saveGroup(int64(number), g); err != nil {
			return err
		}
		free -= g.taken
	}
	put32(sb, atFree, free)
	put32(sb, atFreeHigh, free>>32)
	put32(sb, atSum, int64(checksum(^uint32(0), sb[:atSum])))
	_, err := a.file.WriteAt(sb, superblock)
	return err
}

func (a *allocator) saveGroup(number int64, g *group) error {
	d := g.descriptor
	split := func(field int, n int64) {
		put16(d, field, n)
		put16(d, field+upperHalf, n>>16)
	}
	split(atFreeBlocks, g.free()-g.taken)
	split(atBitmapChecksum, int64(checksum(a.seed, g.bitmap)))
	put16(d, atGroupFlags, le16(d, atGroupFlags)&^flagNoBitmap)
	put16(d, atGroupChecksum, 0)
	var identity [4]byte
	put32(identity[:], 0, number)
	put16(d, atGroupChecksum, int64(checksum(checksum(a.seed, identity[:]), d)))
	_, errBitmap := a.file.WriteAt(g.bitmap, g.block(atBlockBitmap)*blockSize)
	_, errDescriptor := a.file.WriteAt(d, blockSize+number*a.descriptorSize)
	return errors.Join(errBitmap, errDescriptor)
}
