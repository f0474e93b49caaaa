package qcow2

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// Magic is how a qcow2 file begins.
const Magic = "QFI\xfb"

// Header is the start of a file, as docs/interop/qcow2 in QEMU has it.
type Header struct {
	Magic            [4]byte
	Version          uint32
	BackingFile      uint64
	_, ClusterBits   uint32
	Size             uint64
	Encryption       uint32
	L1Entries        uint32
	L1, Refcounts    uint64
	RefcountClusters uint32
	_                [12]byte // snapshots
	// Version 3 has these too.
	Incompatible          uint64
	_                     [16]byte
	RefcountOrder, Length uint32
	Compression           compression
	_                     [7]byte
}

const headerLength = 112

// Incompatible features.
const (
	FeatureDirty = 1 << iota
	FeatureCorrupt
	featureDataFile
	featureCompression
	FeatureSubclusters
)

// ErrNotQcow2 is for a file that does not begin with Magic.
var ErrNotQcow2 = errors.New("it is not a qcow2 file")

// ReadHeader refuses an image that depends on another file: QEMU would open any of the host's that it names.
func ReadHeader(r io.ReaderAt) (h Header, err error) {
	if err := binary.Read(io.NewSectionReader(r, 0, headerLength), binary.BigEndian, &h); err != nil {
		return h, fmt.Errorf("too short to be a disk: %w", err)
	}
	if h.Version < 3 {
		h.Incompatible = 0
	}
	switch {
	case string(h.Magic[:]) != Magic:
		err = ErrNotQcow2
	case h.BackingFile != 0 || h.Incompatible&featureDataFile != 0:
		err = errors.New("it depends on a backing or external data file; make it whole with `qemu-img convert`")
	}
	return h, err
}

// CompressionName says how compressed clusters are stored: zlib or zstd.
func (h Header) CompressionName() string {
	if h.Incompatible&featureCompression != 0 && h.Compression == zstdCompression {
		return "zstd"
	}
	return "zlib"
}

// An image that Write makes has, in order:
//
//	header, L1 table, refcount table, refcount blocks, L2 tables
//	plain clusters
//	compressed clusters, with no gaps
//	trailer, ending on a sector boundary
//
// No table points to the trailer, so other programs ignore it. It lets Expand
// notice damage, which the format otherwise cannot.
const (
	tableEntries    = ClusterSize / 8
	refcountEntries = ClusterSize / 2
	refcountOrder   = 4 // 16 bits each

	// Bits of L1 and L2 entries.
	entryUnshared   = 1 << 63
	entryCompressed = 1 << 62
	sectorsShift    = 62 - (clusterBits - 8) // more sectors than the first that a compressed cluster touches
	offsetMask      = 1<<sectorsShift - 1

	// The trailer is its magic, where the clusters end, and the CRC-32C of all that precedes the CRC.
	trailerMagic  = "nodekiln1"
	trailerLength = int64(len(trailerMagic)) + 8 + 4
)

// cluster is one that is not all zeros.
type cluster struct {
	index  uint32 // in the disk
	length uint32 // as stored; ClusterSize if plain
}

func (c cluster) plain() bool { return c.length == ClusterSize }

// layout is where everything goes in the file, all of it in bytes.
type layout struct {
	size        int64
	compression compression
	clusters    []cluster // by index

	refcountTable, refcountBlocks, l2, plain, compressed, end int64
}

func newLayout(size int64, c compression, clusters []cluster) layout {
	var l2Bytes, plainBytes, compressedBytes int64
	for i, c := range clusters {
		if i == 0 || c.index/tableEntries != clusters[i-1].index/tableEntries {
			l2Bytes += ClusterSize
		}
		if c.plain() {
			plainBytes += ClusterSize
		} else {
			compressedBytes += int64(c.length)
		}
	}
	l := layout{size: size, compression: c, clusters: clusters}
	l.refcountTable = ClusterSize + roundUp(8*l1Entries(size), ClusterSize)
	for blocks := int64(1); ; blocks++ { // refcounts also count their own clusters
		l.refcountBlocks = l.refcountTable + roundUp(8*blocks, ClusterSize)
		l.l2 = l.refcountBlocks + blocks*ClusterSize
		l.plain = l.l2 + l2Bytes
		l.compressed = l.plain + plainBytes
		l.end = l.compressed + compressedBytes
		if l.end <= blocks*refcountEntries*ClusterSize {
			return l
		}
	}
}

func l1Entries(size int64) int64 { return divideUp(size, tableEntries*ClusterSize) }

// placed yields each cluster with its offset in the file.
func (l layout) placed(yield func(cluster, int64) bool) {
	plain, compressed := l.plain, l.compressed
	for _, c := range l.clusters {
		next := &compressed
		if c.plain() {
			next = &plain
		}
		if !yield(c, *next) {
			return
		}
		*next += int64(c.length)
	}
}

// writeTables writes all that comes before the clusters.
func (l layout) writeTables(w io.Writer) error {
	if _, err := w.Write(l.head()); err != nil {
		return err
	}
	table, current := make([]byte, ClusterSize), int64(-1)
	flush := func() error {
		if current < 0 {
			return nil
		}
		_, err := w.Write(table)
		clear(table)
		return err
	}
	for c, offset := range l.placed {
		if number := int64(c.index / tableEntries); number != current {
			if err := flush(); err != nil {
				return err
			}
			current = number
		}
		entry := entryUnshared | uint64(offset)
		if !c.plain() {
			more := (offset+int64(c.length)-1)/sectorSize - offset/sectorSize
			entry = uint64(entryCompressed | more<<sectorsShift | offset)
		}
		binary.BigEndian.PutUint64(table[c.index%tableEntries*8:], entry)
	}
	return flush()
}

// head returns all that comes before the L2 tables.
func (l layout) head() []byte {
	b := make([]byte, l.l2)
	h := Header{
		Magic: [4]byte([]byte(Magic)), Version: 3, Length: headerLength, ClusterBits: clusterBits,
		Size: uint64(l.size), L1: ClusterSize, L1Entries: uint32(l1Entries(l.size)), Compression: l.compression,
		Refcounts: uint64(l.refcountTable), RefcountOrder: refcountOrder,
		RefcountClusters: uint32((l.refcountBlocks - l.refcountTable) / ClusterSize),
	}
	if l.compression != zlibCompression {
		h.Incompatible = featureCompression
	}
	_, _ = binary.Encode(b, binary.BigEndian, h) // it fits
	for i := range (l.l2 - l.refcountBlocks) / ClusterSize {
		binary.BigEndian.PutUint64(b[l.refcountTable+8*i:], uint64(l.refcountBlocks+i*ClusterSize))
	}

	refer := func(offset, length int64) {
		for i := offset / ClusterSize; i*ClusterSize < offset+length; i++ {
			count := b[l.refcountBlocks+2*i:]
			binary.BigEndian.PutUint16(count, binary.BigEndian.Uint16(count)+1)
		}
	}
	refer(0, l.compressed)
	nextL2 := l.l2
	for c, offset := range l.placed {
		if entry := b[ClusterSize+c.index/tableEntries*8:]; entry[0] == 0 {
			binary.BigEndian.PutUint64(entry, entryUnshared|uint64(nextL2))
			nextL2 += ClusterSize
		}
		if !c.plain() {
			refer(offset, int64(c.length))
		}
	}
	return b
}

// trailer returns what follows the clusters, but for the CRC.
func (l layout) trailer() []byte {
	padding := make([]byte, roundUp(l.end+trailerLength, sectorSize)-trailerLength-l.end)
	return binary.BigEndian.AppendUint64(append(padding, trailerMagic...), uint64(l.end))
}
