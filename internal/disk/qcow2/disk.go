// Package qcow2 writes compressed qcow2 images on all cores, and reads its own back, and the header of any.
// An image depends only on the disk's bytes and the compression.
package qcow2

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	// ClusterSize is the unit in which a disk is compressed.
	ClusterSize = 1 << clusterBits

	clusterBits = 16
	sectorSize  = 512
	maxDiskSize = 64 << 40

	// batchSize is the work that a core takes at a time.
	batchSize = 16 * ClusterSize
)

// Part is a file, usually sparse, at an offset that is a multiple of 64 KiB.
type Part struct {
	Offset  int64
	Path    string
	Overlay *Overlay // has the clusters that the file does not; may be nil
}

// Disk is zeros but for its parts.
type Disk struct {
	Size  int64
	Parts []Part
}

// Allocated is the number of bytes that Write has to read, which its Progress calls add up to.
func (d Disk) Allocated() (int64, error) {
	s, err := d.open()
	if err != nil {
		return 0, err
	}
	defer s.close()
	var total int64
	for _, span := range s.spans {
		total += span.end - span.start
	}
	return total, nil
}

// source is an open Disk.
type source struct {
	files []*os.File
	spans []span // in order; the rest of the disk is zeros
}

// span is whole clusters of the disk, from a file whose first byte is at base.
type span struct {
	file             *os.File
	overlay          *Overlay
	base, start, end int64
}

func (d Disk) open() (*source, error) {
	if d.Size <= 0 || d.Size > maxDiskSize || d.Size%sectorSize != 0 {
		return nil, fmt.Errorf("disk size %d is not a multiple of %d up to %d TiB", d.Size, sectorSize, maxDiskSize>>40)
	}
	s := &source{}
	var free int64 // where the last part ended
	byOffset := func(a, b Part) int { return cmp.Compare(a.Offset, b.Offset) }
	for _, p := range slices.SortedFunc(slices.Values(d.Parts), byOffset) {
		size, err := s.add(p)
		switch {
		case err != nil:
		case p.Offset < 0 || p.Offset%ClusterSize != 0:
			err = errors.New("that is not a multiple of 64 KiB")
		case p.Offset < free:
			err = errors.New("it overlaps the part before it")
		case size > d.Size-p.Offset:
			err = errors.New("it runs past the end of the disk")
		}
		if err != nil {
			s.close()
			return nil, fmt.Errorf("disk part %s at %d: %w", p.Path, p.Offset, err)
		}
		free = p.Offset + size
	}
	return s, nil
}

// add opens a part and finds its data.
func (s *source) add(p Part) (size int64, err error) {
	file, err := os.Open(p.Path)
	if err != nil {
		return 0, err
	}
	s.files = append(s.files, file)
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	if !info.Mode().IsRegular() {
		return 0, errors.New("it is not a regular file")
	}
	var spans []span
	include := func(start, end int64) {
		spans = append(spans, span{file, p.Overlay, p.Offset, p.Offset + start, p.Offset + end})
	}
	for _, loan := range p.Overlay.Loans() {
		include(loan.At, loan.At+loan.Size)
	}
	for at := int64(0); at < info.Size(); {
		start, err := file.Seek(at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			break
		}
		var end int64
		if err == nil {
			end, err = file.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil || end <= at { // this file system does not tell
			start, end = at, info.Size()
		}
		at = roundUp(end, ClusterSize)
		include(start&^(ClusterSize-1), at)
	}
	s.spans = append(s.spans, merged(spans)...)
	return info.Size(), nil
}

// merged sorts one file's spans, and joins those that overlap.
func merged(spans []span) (apart []span) {
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	for _, s := range spans {
		if last := len(apart) - 1; last >= 0 && s.start <= apart[last].end {
			apart[last].end = max(apart[last].end, s.end)
		} else {
			apart = append(apart, s)
		}
	}
	return apart
}

func (s *source) close() {
	for _, file := range s.files {
		file.Close()
	}
}

// batches yields the spans in pieces of at most batchSize.
func (s *source) batches(yield func(span) bool) {
	for _, whole := range s.spans {
		for at := whole.start; at < whole.end; at += batchSize {
			if !yield(whole.within(at, batchSize)) {
				return
			}
		}
	}
}

// within is at most size bytes of the span, from a place in the disk.
func (s span) within(start, size int64) span {
	s.start, s.end = start, min(start+size, s.end)
	return s
}

// read returns a batch's bytes in buffer, with zeros past the end of its file.
func (s span) read(buffer []byte) ([]byte, error) {
	data := buffer[:s.end-s.start]
	n, err := s.overlay.Over(s.file).ReadAt(data, s.start-s.base)
	if errors.Is(err, io.EOF) && len(data)-n < ClusterSize {
		err = nil
	}
	clear(data[n:])
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", s.file.Name(), err)
	}
	return data, nil
}

func isZero(b []byte) bool { return len(b) == 0 || b[0] == 0 && bytes.Equal(b[1:], b[:len(b)-1]) }

func divideUp(n, by int64) int64 { return (n + by - 1) / by }
func roundUp(n, to int64) int64  { return divideUp(n, to) * to }

// maxWorkers bounds memory. A disk cannot keep more of them busy.
const maxWorkers = 16

// inOrder runs work on all cores, and then finish on one job at a time, in the
// jobs' order. Each core has a state, which is the job's own from work through finish.
func inOrder[Job, State any](ctx context.Context, jobs iter.Seq[Job], newState func() (State, error),
	work, finish func(State, Job) error,
) error {
	// One to spare, so that no core waits while a job is being finished.
	idle := make(chan State, min(runtime.GOMAXPROCS(0)+1, maxWorkers))
	for range cap(idle) {
		state, err := newState()
		if err != nil {
			return err
		}
		idle <- state
	}
	group, running := errgroup.WithContext(ctx)
	previous := make(chan struct{})
	close(previous)
	for job := range jobs {
		var state State
		select {
		case state = <-idle:
		case <-running.Done():
		}
		if running.Err() != nil {
			break
		}
		turn, done := previous, make(chan struct{})
		previous = done
		group.Go(func() error {
			if err := work(state, job); err != nil {
				return err
			}
			select {
			case <-turn:
			case <-running.Done():
				return nil
			}
			if err := finish(state, job); err != nil {
				return err
			}
			close(done)
			idle <- state
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return context.Cause(ctx)
}

// WriteRaw makes f a sparse copy of the disk. It also writes every byte, holes
// included, to hash.
func WriteRaw(ctx context.Context, f *os.File, hash io.Writer, d Disk) error {
	s, err := d.open()
	if err != nil {
		return err
	}
	defer s.close()
	// ext4 flushes a file on close if it was ever truncated to nothing.
	if info, statErr := f.Stat(); statErr != nil || info.Size() > 0 {
		err = f.Truncate(0)
	}
	if err := errors.Join(err, f.Truncate(d.Size)); err != nil {
		return err
	}
	hash = contextWriter{ctx, hash}
	zeros := make([]byte, batchSize)
	var hashed int64
	skipTo := func(offset int64) error {
		for ; hashed < offset; hashed = min(hashed+batchSize, offset) {
			if _, err := hash.Write(zeros[:min(batchSize, offset-hashed)]); err != nil {
				return err
			}
		}
		return nil
	}
	newBuffer := func() ([]byte, error) { return make([]byte, batchSize), nil }
	copyBatch := func(buffer []byte, s span) error {
		data, err := s.read(buffer)
		for at := s.start; at < s.end && err == nil; at += ClusterSize {
			if content := data[at-s.start:][:min(ClusterSize, d.Size-at)]; !isZero(content) {
				_, err = f.WriteAt(content, at)
			}
		}
		return err
	}
	hashBatch := func(buffer []byte, s span) error {
		if err := skipTo(s.start); err != nil {
			return err
		}
		hashed = min(s.end, d.Size)
		_, err := hash.Write(buffer[:hashed-s.start])
		return err
	}
	if err := inOrder(ctx, s.batches, newBuffer, copyBatch, hashBatch); err != nil {
		return err
	}
	return skipTo(d.Size)
}
