package qcow2

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/zstd"
)

// compression is the header's compression type.
type compression byte

const (
	zlibCompression compression = iota
	zstdCompression
)

// deflateLevel is the fastest that stays clearly within 1.05 times the size of
// `qemu-img convert -c`. Keeping to QEMU's own 4 KiB window would not, and
// QEMU reads the standard 32 KiB one, as it inflates a cluster in one call.
const deflateLevel = 4

func parseCompression(name string) (compression, error) {
	switch name {
	case "", "zlib":
		return zlibCompression, nil
	case "zstd":
		return zstdCompression, nil
	}
	return 0, fmt.Errorf("unknown compression %q; use zlib or zstd", name)
}

// compressor appends a cluster's compressed form to out.
type compressor func(out, cluster []byte) ([]byte, error)

func (c compression) compressor() (compressor, error) {
	if c == zstdCompression {
		encoder, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderCRC(false),
			zstd.WithWindowSize(ClusterSize), zstd.WithLowerEncoderMem(true))
		return func(out, cluster []byte) ([]byte, error) { return encoder.EncodeAll(cluster, out), nil }, err
	}
	encoder, err := flate.NewWriter(nil, deflateLevel)
	return func(out, cluster []byte) ([]byte, error) {
		buffer := bytes.NewBuffer(out)
		encoder.Reset(buffer)
		_, err := encoder.Write(cluster)
		err = errors.Join(err, encoder.Close())
		return buffer.Bytes(), err
	}, err
}

// decompressor fills cluster from its compressed form.
type decompressor func(cluster, stored []byte) error

func (c compression) decompressor() (decompressor, error) {
	if c == zstdCompression {
		decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(ClusterSize))
		return func(cluster, stored []byte) error {
			out, err := decoder.DecodeAll(stored, cluster[:0])
			if err == nil && len(out) != len(cluster) {
				return io.ErrUnexpectedEOF
			}
			copy(cluster, out)
			return err
		}, err
	}
	decoder := flate.NewReader(bytes.NewReader(nil))
	return func(cluster, stored []byte) error {
		if err := decoder.(flate.Resetter).Reset(bytes.NewReader(stored), nil); err != nil {
			return err
		}
		_, err := io.ReadFull(decoder, cluster)
		return err
	}, nil
}

// store appends a cluster's stored form: nothing for zeros, and the cluster itself if it does not shrink.
func (compress compressor) store(out, cluster []byte) ([]byte, error) {
	if isZero(cluster) {
		return out, nil
	}
	start := len(out)
	out, err := compress(out, cluster)
	if len(out)-start >= ClusterSize {
		out = append(out[:start], cluster...)
	}
	return out, err
}

// loader is one core's tools for the reverse of store.
type loader struct {
	decompress decompressor
	buffer     []byte
}

func (c compression) loader() (*loader, error) {
	decompress, err := c.decompressor()
	return &loader{decompress, make([]byte, ClusterSize)}, err
}

// load fills cluster from its stored form.
func (l *loader) load(cluster []byte, stored piece) error {
	switch stored.length {
	case 0:
		clear(cluster)
		return nil
	case ClusterSize:
		return stored.read(cluster)
	}
	compressed := l.buffer[:stored.length]
	if err := stored.read(compressed); err != nil {
		return err
	}
	if err := l.decompress(cluster, compressed); err != nil {
		return fmt.Errorf("%w: the cluster at %d: %w", errDamaged, stored.offset, err)
	}
	return nil
}
