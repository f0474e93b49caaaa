package ext4

import (
	"fmt"
	"io"

	"github.com/nodekiln/nodekiln/internal/disk/qcow2"
)

// Files whose content is compressed already get their blocks here, and not from debugfs. They keep their
// places within each cluster, so that a cluster which they fill is the same bytes on every disk, and can be lent.

// packed is a new file whose content is part of some Clusters.
type packed struct {
	from   *qcow2.Clusters
	offset int64

	extents []extent
	leaves  []int64 // blocks for the extents, if the inode cannot hold them
}

// packedIn recognises such content. It starts a block, and zeros fill its last.
func packedIn(content io.Reader, size int64) *packed {
	if section, ok := content.(*io.SectionReader); ok && size > 0 {
		outer, offset, length := section.Outer()
		if from, ok := outer.(*qcow2.Clusters); ok && offset%blockSize == 0 && length == size {
			return &packed{from: from, offset: offset}
		}
	}
	return nil
}

const (
	extentsInInode = (atMapEnd-atMap)/extentEntrySize - 1
	extentsInLeaf  = blockSize/extentEntrySize - 1
	maxExtentSize  = unwritten * blockSize
)

// placer fills one free cluster after another.
type placer struct {
	*Editor
	free *allocator

	// The cluster at hand: whose it is, where it goes, and the parts of it that files have.
	from     *qcow2.Clusters
	start    int64
	at       int64
	parts    []extent
	end, sum int64 // of those parts
}

// place gives blocks and content to the packed files, in the order in which they were added.
func (e *Editor) place() error {
	p := &placer{Editor: e, free: &allocator{volume: e.tree.volume}}
	for _, n := range e.packed {
		if n.links == 0 {
			continue // a later entry has replaced it
		}
		if err := p.placeFile(n.packed, n.size); err != nil {
			return err
		}
	}
	if err := p.finishCluster(); err != nil {
		return err
	}
	return p.free.save()
}

func (p *placer) placeFile(f *packed, size int64) error {
	size = (size + blockSize - 1) / blockSize * blockSize
	for done := int64(0); done < size; {
		offset := f.offset + done
		if f.from != p.from || offset < p.end || offset >= p.start+qcow2.ClusterSize {
			if err := p.startCluster(f.from, offset); err != nil {
				return err
			}
		}
		within := offset - p.start
		part := extent{offset, min(size-done, qcow2.ClusterSize-within), p.at + within}
		p.parts, p.end, p.sum = append(p.parts, part), offset+part.size, p.sum+part.size
		f.extend(extent{done, part.size, part.offset})
		done += part.size
	}
	if len(f.extents) > extentsInInode*extentsInLeaf {
		return fmt.Errorf("%w: its free blocks are too scattered", ErrFull)
	}
	for len(f.extents) > extentsInInode && len(f.leaves)*extentsInLeaf < len(f.extents) {
		at, err := p.free.nextCluster()
		if err != nil {
			return err
		}
		p.free.take(at, blockSize)
		f.leaves = append(f.leaves, at/blockSize)
	}
	return nil
}

func (f *packed) extend(next extent) {
	if len(f.extents) > 0 {
		last := &f.extents[len(f.extents)-1]
		if last.offset+last.size == next.offset && last.size+next.size <= maxExtentSize {
			last.size += next.size
			return
		}
	}
	f.extents = append(f.extents, next)
}

func (p *placer) startCluster(from *qcow2.Clusters, offset int64) (err error) {
	if err := p.finishCluster(); err != nil {
		return err
	}
	p.from, p.start, p.parts, p.sum = from, offset&^(qcow2.ClusterSize-1), p.parts[:0], 0
	p.at, err = p.free.nextCluster()
	return err
}

// finishCluster lends only a full one. The rest of another stays free, so debugfs may write there.
func (p *placer) finishCluster() error {
	for _, part := range p.parts {
		p.free.take(part.offset, part.size)
	}
	if p.sum == qcow2.ClusterSize && p.fs.Overlay != nil {
		p.fs.Overlay.Lend(p.from, qcow2.Loan{At: p.at, From: p.start, Size: qcow2.ClusterSize})
		return nil
	}
	return p.writeExtents(p.parts, p.from, p.end)
}

// mapTo makes the extents those of an empty file. The inode is yet to be saved.
func (f *packed) mapTo(in *inode) error {
	blocks, depth := int64(len(f.leaves)), int64(0)
	var entries []byte
	for _, x := range f.extents {
		entry := make([]byte, extentEntrySize)
		put32(entry, 0, x.start/blockSize)
		put16(entry, 4, x.size/blockSize)
		put16(entry, 6, x.offset/blockSize>>32)
		put32(entry, 8, x.offset/blockSize)
		entries, blocks = append(entries, entry...), blocks+x.size/blockSize
	}
	if len(f.leaves) > 0 {
		var index []byte
		for _, block := range f.leaves {
			some := entries[:min(len(entries), extentsInLeaf*extentEntrySize)]
			leaf, entry := make([]byte, blockSize), make([]byte, extentEntrySize)
			fillExtentNode(leaf, 0, some)
			if err := in.saveLeaf(block, leaf); err != nil {
				return err
			}
			put32(entry, 0, le32(some, 0))
			put32(entry, 4, block)
			put16(entry, 8, block>>32)
			index, entries = append(index, entry...), entries[len(some):]
		}
		entries, depth = index, 1
	}
	fillExtentNode(in.blockMap(), depth, entries)
	sectors := le32(in.raw, atSectors) + blocks*blockSize/512 // extended attributes may have a block
	put32(in.raw, atSectors, sectors)
	put16(in.raw, atSectorsHigh, sectors>>32)
	put32(in.raw, atFlags, le32(in.raw, atFlags)|flagExtents)
	return nil
}

func fillExtentNode(b []byte, depth int64, entries []byte) {
	clear(b)
	put16(b, 0, extentMagic)
	put16(b, 2, int64(len(entries)/extentEntrySize))
	put16(b, 4, int64(len(b)/extentEntrySize-1))
	put16(b, 6, depth)
	copy(b[extentEntrySize:], entries)
}
