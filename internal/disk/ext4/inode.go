package ext4

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"sort"
	"strings"
	"time"
)

const rootInode = 2

// File types, in the top bits of a mode.
const (
	typeMask    = 0xF000
	typeFifo    = 0x1000
	typeChar    = 0x2000
	typeDir     = 0x4000
	typeBlock   = 0x6000
	typeRegular = 0x8000
	typeSymlink = 0xA000
	typeSocket  = 0xC000
)

// Offsets in an inode. Those past atExtraSize exist only as far as that field says.
const (
	atMode, atLinks, atFlags, atGeneration = 0x0, 0x1A, 0x20, 0x64
	atUID, atUIDHigh                       = 0x2, 0x78
	atGID, atGIDHigh                       = 0x18, 0x7A
	atSize, atSizeHigh                     = 0x4, 0x6C
	atSectors, atSectorsHigh               = 0x1C, 0x74
	atMap, atMapEnd                        = 0x28, 0x64
	atXattrBlock, atXattrBlockHigh         = 0x68, 0x76
	atChecksum, atChecksumHigh             = 0x7C, 0x82
	atExtraSize                            = 0x80
	atAtime, atAtimeExtra                  = 0x8, 0x8C
	atCtime, atCtimeExtra                  = 0xC, 0x84
	atMtime, atMtimeExtra                  = 0x10, 0x88
	atCrtime, atCrtimeExtra                = 0x90, 0x94
)

const (
	flagExtents    = 0x80000
	flagInlineData = 0x10000000
)

// inode is one as stored.
type inode struct {
	*volume
	number int64
	offset int64 // in the file
	raw    []byte
}

func (v *volume) inode(number int64) (*inode, error) {
	if number < 1 || number > v.inodes {
		return nil, damaged("it has no inode %d", number)
	}
	table, err := v.inodeTable((number - 1) / v.inodesPerGroup)
	if err != nil {
		return nil, err
	}
	offset := (number - 1) % v.inodesPerGroup * v.inodeSize
	raw, err := v.read(table, offset, v.inodeSize)
	return &inode{volume: v, number: number, offset: table*v.blockSize + offset, raw: raw}, err
}

func (in *inode) has(flag int64) bool { return le32(in.raw, atFlags)&flag != 0 }
func (in *inode) blockMap() []byte    { return in.raw[atMap:atMapEnd] }

// length is the content's size. The mask keeps a damaged one positive.
func (in *inode) length() int64 { return le32(in.raw, atSize) | (le32(in.raw, atSizeHigh)&0xFFFF)<<32 }

func (in *inode) xattrBlock() int64 {
	return le32(in.raw, atXattrBlock) | le16(in.raw, atXattrBlockHigh)<<32
}

// fieldsEnd is where the fields stop and extended attributes may start.
func (in *inode) fieldsEnd() int {
	if len(in.raw) == atExtraSize {
		return atExtraSize
	}
	return min(atExtraSize+int(le16(in.raw, atExtraSize)), len(in.raw))
}

func (in *inode) attributes() (attributes, error) {
	a := attributes{
		mode: le16(in.raw, atMode),
		uid:  le16(in.raw, atUID) | le16(in.raw, atUIDHigh)<<16,
		gid:  le16(in.raw, atGID) | le16(in.raw, atGIDHigh)<<16,
	}
	var extra int64 // two more bits of seconds, then nanoseconds
	if in.fieldsEnd() >= atMtimeExtra+4 {
		extra = le32(in.raw, atMtimeExtra)
	}
	a.mtime = time.Unix(int64(int32(le32(in.raw, atMtime)))+(extra&3)<<32, extra>>2)

	var err error
	if a.xattrs, err = in.xattrs(); err != nil {
		return a, err
	}
	delete(a.xattrs, inlineDataXattr)
	switch a.mode & typeMask {
	case typeRegular:
		a.size = in.length()
	case typeSymlink:
		a.target, err = in.target()
	case typeChar, typeBlock:
		device := le32(in.raw, atMap)
		if device == 0 {
			device = le32(in.raw, atMap+4)
		}
		a.major, a.minor = device>>8&0xFFF, device&0xFF|device>>12&0xFFF00
	}
	return a, err
}

func (in *inode) target() (string, error) {
	switch size := in.length(); {
	case size < atMapEnd-atMap && !in.has(flagExtents):
		return string(in.blockMap()[:size]), nil
	case size > in.blockSize:
		return "", damaged("symbolic link %d is too long", in.number)
	}
	content, err := in.open()
	if err != nil {
		return "", err
	}
	target, err := io.ReadAll(content)
	return string(target), err
}

// setAttributes sets those that live in the inode's own fields, but for a device's numbers.
func (in *inode) setAttributes(a attributes, now time.Time) {
	put16(in.raw, atMode, a.mode)
	put16(in.raw, atUID, a.uid)
	put16(in.raw, atUIDHigh, a.uid>>16)
	put16(in.raw, atGID, a.gid)
	put16(in.raw, atGIDHigh, a.gid>>16)
	if a.mode&typeMask == typeRegular {
		put32(in.raw, atSize, a.size)
		put32(in.raw, atSizeHigh, a.size>>32)
	}
	setTime := func(at, atExtra int, t time.Time) {
		put32(in.raw, at, t.Unix())
		put32(in.raw, atExtra, int64(t.Nanosecond())<<2)
	}
	setTime(atMtime, atMtimeExtra, a.mtime)
	setTime(atAtime, atAtimeExtra, now)
	setTime(atCtime, atCtimeExtra, now)
	setTime(atCrtime, atCrtimeExtra, now)
}

// sum is the checksum of the inode or of a block that belongs to it.
func (in *inode) sum(b []byte) int64 {
	var identity [8]byte
	put32(identity[:], 0, in.number)
	put32(identity[:], 4, le32(in.raw, atGeneration))
	return int64(checksum(checksum(in.seed, identity[:]), b))
}

// save writes the inode back to an editable volume.
func (in *inode) save() error {
	put16(in.raw, atChecksum, 0)
	put16(in.raw, atChecksumHigh, 0)
	sum := in.sum(in.raw)
	put16(in.raw, atChecksum, sum)
	put16(in.raw, atChecksumHigh, sum>>16)
	_, err := in.file.WriteAt(in.raw, in.offset)
	return err
}

const (
	xattrMagic      = 0xEA020000
	inlineDataXattr = "system.data" // the rest of a small file, not an attribute that users see
	accessACL       = "system.posix_acl_access"
	defaultACL      = "system.posix_acl_default"
)

// xattrs returns the extended attributes as getxattr(2) would.
func (in *inode) xattrs() (map[string]string, error) {
	found := map[string]string{}
	ok := true
	if b := in.raw[in.fieldsEnd():]; len(b) >= 4 && le32(b, 0) == xattrMagic {
		ok = parseXattrs(b[4:], b[4:], found)
	}
	if block := in.xattrBlock(); block != 0 && ok {
		b, err := in.read(block, 0, in.blockSize)
		if err != nil {
			return nil, err
		}
		ok = le32(b, 0) == xattrMagic && parseXattrs(b[32:], b, found)
	}
	if !ok {
		return nil, damaged("inode %d has a bad extended attribute", in.number)
	}
	return found, nil
}

func parseXattrs(entries, values []byte, found map[string]string) bool {
	const header = 16
	prefixes := [...]string{1: "user.", 2: accessACL, 3: defaultACL, 4: "trusted.", 6: "security.", 7: "system."}
	for len(entries) >= header && le32(entries, 0) != 0 {
		nameEnd, prefix := header+int(entries[0]), int(entries[1])
		start, size := le16(entries, 2), le32(entries, 8)
		if nameEnd > len(entries) || start+size > int64(len(values)) {
			return false
		}
		// Linux, too, hides attributes outside the namespaces that it knows.
		if prefix < len(prefixes) && prefixes[prefix] != "" {
			name, value := prefixes[prefix]+string(entries[header:nameEnd]), values[start:start+size]
			if name == accessACL || name == defaultACL {
				if value = expandACL(value); value == nil {
					return false
				}
			}
			found[name] = string(value)
		}
		entries = entries[min((nameEnd+3)&^3, len(entries)):]
	}
	return true
}

// expandACL turns the stored form, where only entries for a named user or group
// have an ID, into that of getxattr(2), where all do. It returns nil for a bad one.
func expandACL(stored []byte) []byte {
	const storedVersion, version, namedUser, namedGroup = 1, 2, 0x2, 0x8
	if len(stored) < 4 || len(stored)%4 != 0 || le32(stored, 0) != storedVersion {
		return nil
	}
	acl := binary.LittleEndian.AppendUint32(nil, version)
	for rest := stored[4:]; len(rest) > 0; {
		switch tag := le16(rest, 0); {
		case tag != namedUser && tag != namedGroup:
			acl, rest = append(append(acl, rest[:4]...), 0xFF, 0xFF, 0xFF, 0xFF), rest[4:]
		case len(rest) < 8:
			return nil
		default:
			acl, rest = append(acl, rest[:8]...), rest[8:]
		}
	}
	return acl
}

const (
	extentMagic     = 0xF30A
	extentEntrySize = 12
	maxExtentDepth  = 5
	// unwritten is added to the length of an extent that is allocated but reads as zeros.
	unwritten = 1 << 15
)

// extent is a run of a file's bytes and its place in the volume's file.
type extent struct{ start, size, offset int64 }

// extents lists, in order, the parts of the content that are not holes.
func (in *inode) extents() ([]extent, error) {
	var list []extent
	add := func(logical, count, block int64) error {
		next := extent{logical * in.blockSize, count * in.blockSize, block * in.blockSize}
		last := &extent{}
		if len(list) > 0 {
			last = &list[len(list)-1]
		}
		switch end := last.start + last.size; {
		case block == 0 || block+count > in.blocks || next.start < end:
			return damaged("inode %d has a bad extent", in.number)
		case next.start == end && next.offset == last.offset+last.size:
			last.size += next.size
		default:
			list = append(list, next)
		}
		return nil
	}
	if !in.has(flagExtents) {
		err := in.walkBlockMap(add)
		return list, err
	}
	err := in.walkLeaves(func(_ int64, _ []byte, entries [][]byte) error {
		for _, e := range entries {
			if count := le16(e, 4); count <= unwritten {
				if err := add(le32(e, 0), count, le16(e, 6)<<32|le32(e, 8)); err != nil {
					return err
				}
			}
		}
		return nil
	})
	return list, err
}

// markWritten makes the blocks that debugfs allocated count as content. The inode is yet to be saved.
func (in *inode) markWritten() error {
	return in.walkLeaves(func(block int64, leaf []byte, entries [][]byte) error {
		for _, e := range entries {
			if count := le16(e, 4); count > unwritten {
				put16(e, 4, count-unwritten)
			}
		}
		if block == 0 {
			return nil
		}
		return in.saveLeaf(block, leaf)
	})
}

func (in *inode) saveLeaf(block int64, leaf []byte) error {
	const tail = blockSize / extentEntrySize * extentEntrySize
	put32(leaf, tail, in.sum(leaf[:tail]))
	_, err := in.file.WriteAt(leaf, block*blockSize)
	return err
}

// walkLeaves visits the leaves of the extent tree. One inside the inode has block 0.
func (in *inode) walkLeaves(visit func(block int64, leaf []byte, entries [][]byte) error) error {
	seen := map[int64]bool{}
	var walk func(block int64, b []byte, maxDepth int64) error
	walk = func(block int64, b []byte, maxDepth int64) error {
		end, depth := (le16(b, 2)+1)*extentEntrySize, le16(b, 6)
		if le16(b, 0) != extentMagic || end > int64(len(b)) || depth > maxDepth || seen[block] {
			return damaged("inode %d has a bad extent tree", in.number)
		}
		seen[block] = true
		entries := slices.Collect(slices.Chunk(b[extentEntrySize:end], extentEntrySize))
		if depth == 0 {
			return visit(block, b, entries)
		}
		for _, e := range entries {
			childBlock := le32(e, 4) | le16(e, 8)<<32
			child, err := in.read(childBlock, 0, in.blockSize)
			if err != nil {
				return err
			}
			if err := walk(childBlock, child, depth-1); err != nil {
				return err
			}
		}
		return nil
	}
	return walk(0, in.blockMap(), maxExtentDepth)
}

// walkBlockMap visits the blocks of a file in the format of ext2 and ext3:
// twelve direct pointers, then three through one, two and three levels of tables.
func (in *inode) walkBlockMap(visit func(logical, count, block int64) error) error {
	perTable := in.blockSize / 4
	seen := map[int64]bool{}
	var walk func(block, logical, span int64) error
	walk = func(block, logical, span int64) error {
		switch {
		case block == 0:
			return nil
		case span == 1:
			return visit(logical, 1, block)
		case seen[block]:
			return damaged("inode %d has a bad block map", in.number)
		}
		seen[block] = true
		table, err := in.read(block, 0, in.blockSize)
		for i := int64(0); i < perTable && err == nil; i++ {
			err = walk(le32(table, int(4*i)), logical+i*span/perTable, span/perTable)
		}
		return err
	}
	logical, span := int64(0), int64(1)
	for i := range 15 {
		if i >= 12 {
			span *= perTable
		}
		if err := walk(le32(in.blockMap(), 4*i), logical, span); err != nil {
			return err
		}
		logical += span
	}
	return nil
}

// open returns the content.
func (in *inode) open() (*io.SectionReader, error) {
	if in.has(flagInlineData) {
		xattrs, err := in.xattrs()
		data := slices.Concat(in.blockMap(), []byte(xattrs[inlineDataXattr]))
		content := sparseReader{bytes.NewReader(data), []extent{{size: int64(len(data))}}}
		return io.NewSectionReader(content, 0, in.length()), err
	}
	extents, err := in.extents()
	return io.NewSectionReader(sparseReader{in.data, extents}, 0, in.length()), err
}

// sparseReader reads extents, and zeros between and after them.
type sparseReader struct {
	source  io.ReaderAt
	extents []extent
}

func (r sparseReader) ReadAt(p []byte, at int64) (int, error) {
	clear(p)
	end := at + int64(len(p))
	first := sort.Search(len(r.extents), func(i int) bool { return r.extents[i].start+r.extents[i].size > at })
	for _, e := range r.extents[first:] {
		if e.start >= end {
			break
		}
		from, to := max(at, e.start), min(end, e.start+e.size)
		if _, err := r.source.ReadAt(p[from-at:to-at], e.offset+from-e.start); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// entries returns the inode number of each name in a directory. An indexed
// directory reads like a plain one: its index hides in unused entries.
func (in *inode) entries() (map[string]int64, error) {
	found := map[string]int64{}
	if in.length() > in.size() {
		return nil, damaged("directory %d is too large", in.number)
	}
	content, err := in.open()
	if err != nil {
		return nil, err
	}
	block := make([]byte, in.blockSize)
	for left := in.length(); left > 0; left -= in.blockSize {
		b := block[:min(left, in.blockSize)]
		if _, err := io.ReadFull(content, b); err != nil {
			return nil, err
		}
		if in.has(flagInlineData) {
			b = b[min(4, len(b)):] // the parent's number
		}
		if !parseEntries(b, found) {
			return nil, damaged("directory %d has a bad entry", in.number)
		}
	}
	return found, nil
}

func parseEntries(b []byte, found map[string]int64) bool {
	const header = 8
	for len(b) >= header {
		number, size, nameEnd := le32(b, 0), int(le16(b, 4)), header+int(b[6])
		if size == 0xFFFF { // stands for a whole block of 64 KiB
			size++
		}
		if size < nameEnd || size > len(b) {
			return false
		}
		if name := string(b[header:nameEnd]); number != 0 && name != "." && name != ".." {
			if name == "" || strings.ContainsAny(name, "/\x00") {
				return false
			}
			found[name] = number
		}
		b = b[size:]
	}
	return true
}
