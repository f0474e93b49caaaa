package qcow2

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"

	"github.com/nodekiln/nodekiln/internal/base/scratch"
)

// Options are those of Write.
type Options struct {
	Compression string // zlib, the default, or zstd

	// Progress, if set, is told of each n more bytes done, one call at a time.
	Progress func(n int64)

	// Work is the folder for a temporary file as large as the newly compressed
	// data. The default is the system's, which may be held in memory.
	Work string
}

// Write writes a standalone qcow2 version 3 image from its first byte to its last.
//
// The tables at the start depend on the size of every compressed cluster, so
// w gets nothing until all are compressed. The disk must not change meanwhile.
func Write(ctx context.Context, w io.Writer, d Disk, o Options) error {
	method, err := parseCompression(o.Compression)
	if err != nil {
		return err
	}
	s, err := d.open()
	if err != nil {
		return err
	}
	defer s.close()
	spool, err := scratch.Unnamed(o.Work)
	if err != nil {
		return err
	}
	defer spool.Close()
	p := &packer{Options: o, method: method, spool: spool}
	newBatch := func() (*batch, error) {
		compress, err := method.compressor()
		return &batch{compress: compress, buffer: make([]byte, ClusterSize)}, err
	}
	if err := inOrder(ctx, s.batches, newBatch, p.pack, p.collect); err != nil {
		return err
	}
	return p.emit(ctx, w, newLayout(d.Size, method, p.clusters))
}

// packer compresses clusters, and remembers where each one's stored form waits.
type packer struct {
	Options
	method   compression
	spool    *os.File
	spooled  int64
	clusters []cluster

	plain, compressed []piece // the two regions of the image
}

// piece is bytes of a file that go into the image as they are.
type piece struct {
	file           *os.File
	offset, length int64
}

func (p piece) read(into []byte) error {
	_, err := p.file.ReadAt(into, p.offset)
	return p.explain(err)
}

func (p piece) explain(err error) error {
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%s was cut short while in use", p.file.Name())
	}
	return err
}

// batch is one core's tools, and its result for a span.
type batch struct {
	compress compressor
	buffer   []byte

	clusters []cluster
	pieces   []piece // of each cluster; those in the spool count from the start of fresh
	fresh    []byte
}

func (p *packer) pack(b *batch, s span) error {
	b.clusters, b.pieces, b.fresh = b.clusters[:0], b.pieces[:0], b.fresh[:0]
	for at := s.start; at < s.end; at += ClusterSize {
		stored, ok := s.overlay.stored(at-s.base, p.method)
		if !ok {
			content, err := s.within(at, ClusterSize).read(b.buffer)
			if err != nil {
				return err
			}
			start := len(b.fresh)
			if b.fresh, err = b.compress.store(b.fresh, content); err != nil {
				return err
			}
			stored = piece{p.spool, int64(start), int64(len(b.fresh) - start)}
		}
		if stored.length > 0 {
			b.clusters = append(b.clusters, cluster{uint32(at / ClusterSize), uint32(stored.length)})
			b.pieces = append(b.pieces, stored)
		}
	}
	return nil
}

func (p *packer) collect(b *batch, s span) error {
	if _, err := p.spool.Write(b.fresh); err != nil {
		return fmt.Errorf("keep compressed clusters: %w", err)
	}
	for i, stored := range b.pieces {
		if stored.file == p.spool {
			stored.offset += p.spooled
		}
		if b.clusters[i].plain() {
			p.plain = appendPiece(p.plain, stored)
		} else {
			p.compressed = appendPiece(p.compressed, stored)
		}
	}
	p.clusters = append(p.clusters, b.clusters...)
	p.spooled += int64(len(b.fresh))
	if p.Progress != nil {
		p.Progress(s.end - s.start)
	}
	return nil
}

func appendPiece(list []piece, next piece) []piece {
	if len(list) > 0 {
		if last := &list[len(list)-1]; last.file == next.file && last.offset+last.length == next.offset {
			last.length += next.length
			return list
		}
	}
	return append(list, next)
}

func (p *packer) emit(ctx context.Context, w io.Writer, l layout) error {
	crc := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	out := bufio.NewWriterSize(contextWriter{ctx, io.MultiWriter(w, crc)}, batchSize)
	if err := l.writeTables(out); err != nil {
		return err
	}
	for _, s := range slices.Concat(p.plain, p.compressed) {
		if _, err := io.CopyN(out, io.NewSectionReader(s.file, s.offset, s.length), s.length); err != nil {
			return s.explain(err)
		}
	}
	_, _ = out.Write(l.trailer()) // Flush has the error
	if err := out.Flush(); err != nil {
		return err
	}
	_, err := w.Write(crc.Sum(nil))
	return err
}

type contextWriter struct {
	ctx context.Context
	w   io.Writer
}

func (w contextWriter) Write(p []byte) (int, error) {
	if err := context.Cause(w.ctx); err != nil {
		return 0, err
	}
	return w.w.Write(p)
}
