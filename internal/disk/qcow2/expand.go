package qcow2

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
)

// Expand turns an image that Write made into a sparse raw file. It leaves none if it fails.
func Expand(ctx context.Context, qcow2Path, rawPath string) error {
	file, err := os.Open(qcow2Path)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := expandFile(ctx, file, rawPath); err != nil {
		return fmt.Errorf("expand %s: %w", qcow2Path, err)
	}
	return nil
}

func expandFile(ctx context.Context, file *os.File, rawPath string) (err error) {
	l, err := readLayout(ctx, file)
	if err != nil {
		return err
	}
	type placedCluster struct {
		at     int64 // in the disk
		stored piece
	}
	all := make([]placedCluster, 0, len(l.clusters))
	for c, offset := range l.placed {
		all = append(all, placedCluster{int64(c.index) * ClusterSize, piece{file, offset, int64(c.length)}})
	}
	raw, err := os.Create(rawPath)
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, raw.Close()); err != nil {
			os.Remove(rawPath)
		}
	}()
	if err := raw.Truncate(l.size); err != nil {
		return err
	}

	type tools struct {
		*loader
		content []byte
	}
	newTools := func() (tools, error) {
		loader, err := l.compression.loader()
		return tools{loader, make([]byte, batchSize)}, err
	}
	unpack := func(t tools, clusters []placedCluster) error {
		for i, c := range clusters {
			if err := t.load(t.content[i*ClusterSize:][:ClusterSize], c.stored); err != nil {
				return err
			}
		}
		return nil
	}
	store := func(t tools, clusters []placedCluster) error {
		for i, c := range clusters {
			if _, err := raw.WriteAt(t.content[i*ClusterSize:][:min(ClusterSize, l.size-c.at)], c.at); err != nil {
				return err
			}
		}
		return nil
	}
	return inOrder(ctx, slices.Chunk(all, batchSize/ClusterSize), newTools, unpack, store)
}

// errDamaged says that a file is not as Write made it.
var errDamaged = errors.New("the image is damaged, or nodekiln did not write it")

func damaged(reason string) error { return fmt.Errorf("%w: %s", errDamaged, reason) }

// readLayout accepts only what Write would make of the clusters that it finds.
func readLayout(ctx context.Context, file *os.File) (layout, error) {
	end, err := checkTrailer(ctx, file)
	if err != nil {
		return layout{}, err
	}
	header, err := ReadHeader(file)
	size, method := int64(header.Size), header.Compression
	if err != nil || size <= 0 || size > maxDiskSize || method > zstdCompression {
		return layout{}, damaged("bad header")
	}
	clusters, err := readClusters(io.NewSectionReader(file, 0, end), size)
	if errors.Is(err, io.EOF) {
		err = damaged("a table is outside the file")
	}
	if err != nil {
		return layout{}, err
	}
	l := newLayout(size, method, clusters)
	if l.end != end {
		return layout{}, damaged("its clusters do not fill it")
	}
	return l, l.writeTables(comparer{io.NewSectionReader(file, 0, end)})
}

// checkTrailer checks the whole file's CRC, and returns where its clusters end.
func checkTrailer(ctx context.Context, file *os.File) (int64, error) {
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	if info.Size() < ClusterSize {
		return 0, damaged("too short")
	}
	trailer := make([]byte, trailerLength)
	if _, err := file.ReadAt(trailer, info.Size()-trailerLength); err != nil {
		return 0, err
	}
	fields, ok := bytes.CutPrefix(trailer, []byte(trailerMagic))
	end := binary.BigEndian.Uint64(fields)
	if !ok || end > uint64(info.Size()) {
		return 0, damaged("no trailer")
	}
	crc := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	covered := io.NewSectionReader(file, 0, info.Size()-crc32.Size)
	if _, err := io.CopyBuffer(contextWriter{ctx, crc}, covered, make([]byte, 4*ClusterSize)); err != nil {
		return 0, err
	}
	if !bytes.HasSuffix(trailer, crc.Sum(nil)) {
		return 0, damaged("wrong checksum")
	}
	return int64(end), nil
}

// readClusters reads the tables. An entry gives a compressed cluster's length
// only in sectors, but each ends where the next starts.
func readClusters(image *io.SectionReader, size int64) ([]cluster, error) {
	l1, l2 := make([]byte, 8*l1Entries(size)), make([]byte, ClusterSize)
	if _, err := image.ReadAt(l1, ClusterSize); err != nil {
		return nil, err
	}
	var clusters []cluster
	var open, openOffset, lastTable int64 = -1, 0, 0 // open is the cluster whose length is not yet known
	endOpenAt := func(offset int64) bool {
		if open >= 0 {
			clusters[open].length = uint32(offset - openOffset)
		}
		return open < 0 || offset > openOffset && offset-openOffset < ClusterSize
	}
	for i := range l1Entries(size) {
		table := int64(binary.BigEndian.Uint64(l1[8*i:]) & offsetMask)
		if table == 0 {
			continue
		}
		if table < lastTable+ClusterSize {
			return nil, damaged("its tables overlap")
		}
		lastTable = table
		if _, err := image.ReadAt(l2, table); err != nil {
			return nil, err
		}
		for j := range min(tableEntries, divideUp(size, ClusterSize)-i*tableEntries) {
			entry := binary.BigEndian.Uint64(l2[8*j:])
			if entry&entryCompressed != 0 {
				if !endOpenAt(int64(entry & offsetMask)) {
					return nil, damaged("its clusters are out of order")
				}
				open, openOffset = int64(len(clusters)), int64(entry&offsetMask)
			}
			if entry != 0 {
				clusters = append(clusters, cluster{uint32(i*tableEntries + j), ClusterSize})
			}
		}
	}
	if !endOpenAt(image.Size()) {
		return nil, damaged("its last cluster has a bad length")
	}
	return clusters, nil
}

// comparer fails unless what is written to it is what it reads.
type comparer struct{ actual io.Reader }

func (c comparer) Write(want []byte) (int, error) {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(c.actual, got); err != nil {
		return 0, err
	}
	if !bytes.Equal(got, want) {
		return 0, damaged("its tables disagree")
	}
	return len(want), nil
}
