package qcow2

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
)

// Compress cuts what produce writes into clusters, and gives w each as an image would store it. Zeros fill
// the last one. It returns their lengths as stored.
func Compress(
	ctx context.Context, w io.Writer, compression string, produce func(io.Writer) error,
) (lengths []uint32, err error) {
	method, err := parseCompression(compression)
	if err != nil {
		return nil, err
	}
	var produced error
	chunks := func(yield func([]byte) bool) {
		c := &cutter{yield: yield}
		if produced = produce(c); produced == nil && len(c.chunk) > 0 {
			c.pass()
		}
	}
	type tools struct {
		compress compressor
		stored   []byte
		lengths  []uint32
	}
	newTools := func() (*tools, error) {
		compress, err := method.compressor()
		return &tools{compress: compress}, err
	}
	compress := func(t *tools, chunk []byte) (err error) {
		defer spareChunks.Put((*[chunkSize]byte)(chunk[:chunkSize]))
		t.stored, t.lengths = t.stored[:0], t.lengths[:0]
		for content := range slices.Chunk(chunk, ClusterSize) {
			start := len(t.stored)
			if t.stored, err = t.compress.store(t.stored, content); err != nil {
				return err
			}
			t.lengths = append(t.lengths, uint32(len(t.stored)-start))
		}
		return nil
	}
	keep := func(t *tools, _ []byte) error {
		lengths = append(lengths, t.lengths...)
		_, err := w.Write(t.stored)
		return err
	}
	err = inOrder(ctx, chunks, newTools, compress, keep)
	return lengths, cmp.Or(err, produced)
}

// chunkSize is less than batchSize, because several streams are compressed at once.
const chunkSize = 4 * ClusterSize

var (
	spareChunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}
	errStopped  = errors.New("compressing has stopped")
)

// cutter yields what is written to it in chunks of whole clusters.
type cutter struct {
	yield   func([]byte) bool
	chunk   []byte
	stopped bool
}

func (c *cutter) Write(p []byte) (done int, err error) {
	for done < len(p) && !c.stopped {
		if c.chunk == nil {
			c.chunk = spareChunks.Get().(*[chunkSize]byte)[:0]
		}
		n := min(len(p)-done, chunkSize-len(c.chunk))
		if c.chunk, done = append(c.chunk, p[done:done+n]...), done+n; len(c.chunk) == chunkSize {
			c.pass()
		}
	}
	if c.stopped {
		return done, errStopped
	}
	return done, nil
}

func (c *cutter) pass() {
	whole := c.chunk[:roundUp(int64(len(c.chunk)), ClusterSize)]
	clear(whole[len(c.chunk):])
	c.chunk, c.stopped = nil, !c.yield(whole)
}

// Clusters is a file that starts with what Compress wrote. Any number of goroutines may read it.
type Clusters struct {
	file        *os.File
	compression compression
	offsets     []int64 // of each cluster, and of the end
	id          int64
}

var lastID atomic.Int64

// NewClusters takes the lengths that Compress returned. The file must stay open, and as it is.
func NewClusters(file *os.File, compression string, lengths []uint32) (*Clusters, error) {
	method, err := parseCompression(compression)
	if err != nil {
		return nil, err
	}
	offsets := make([]int64, len(lengths)+1)
	for i, length := range lengths {
		if length > ClusterSize {
			return nil, damaged("a cluster is too long")
		}
		offsets[i+1] = offsets[i] + int64(length)
	}
	return &Clusters{file, method, offsets, lastID.Add(1)}, nil
}

// Size is that of the bytes before compression.
func (c *Clusters) Size() int64 { return int64(len(c.offsets)-1) * ClusterSize }

func (c *Clusters) stored(at int64) piece {
	i := at / ClusterSize
	return piece{c.file, c.offsets[i], c.offsets[i+1] - c.offsets[i]}
}

// ReadAt reads the bytes as they were before compression.
func (c *Clusters) ReadAt(p []byte, at int64) (done int, err error) {
	for done < len(p) && err == nil {
		if at < 0 || at >= c.Size() {
			return done, io.EOF
		}
		var n int
		n, err = c.readCluster(p[done:], at)
		done, at = done+n, at+int64(n)
	}
	return done, err
}

// recent holds clusters that were read last, because one has many small files. All Clusters share it, so
// that memory does not grow with their number.
var recent [32]struct {
	sync.Mutex
	id, index int64
	content   []byte
}

var spareLoaders [zstdCompression + 1]sync.Pool

// readCluster reads no further than the end of the cluster.
func (c *Clusters) readCluster(p []byte, at int64) (n int, err error) {
	index := at / ClusterSize
	slot := &recent[(c.id*37+index)%int64(len(recent))]
	slot.Lock()
	defer slot.Unlock()
	if slot.id != c.id || slot.index != index {
		l, ok := spareLoaders[c.compression].Get().(*loader)
		if !ok {
			if l, err = c.compression.loader(); err != nil {
				return 0, err
			}
		}
		defer spareLoaders[c.compression].Put(l)
		slot.id, slot.content = 0, slices.Grow(slot.content[:0], ClusterSize)[:ClusterSize]
		if err := l.load(slot.content, c.stored(at)); err != nil {
			// As a PathError, it counts as this machine's trouble and not as something that the disk holds.
			return 0, &os.PathError{Op: "read", Path: c.file.Name(), Err: err}
		}
		slot.id, slot.index = c.id, index
	}
	return copy(p, slot.content[at%ClusterSize:]), nil
}
