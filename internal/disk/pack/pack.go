// Package pack keeps files as the compressed clusters that a disk image will have, so that they are
// compressed once for any number of images.
//
// A pack's content is its files end to end, each padded to whole blocks of a file system. On disk it has:
//
//	the clusters of that content, as a qcow2 file stores them
//	the files' headers
//	a summary, and where that starts
//	a seal: the 128-bit XXH3 of its key and of all the above, which shows damage and is quick to check
package pack

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/gob"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/zeebo/xxh3"

	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/transport"
	"github.com/nodekiln/nodekiln/internal/disk/qcow2"
)

const (
	blockSize = 4096
	maxSize   = 64 << 30
)

// Visit is told of one file. Only a regular one has content.
type Visit = func(h *tar.Header, content io.Reader) error

// Source visits the files for a pack. It may return a digest, for the pack to remember.
type Source func(Visit) (digest string, err error)

type entry struct {
	Header tar.Header
	Size   int64 // of its content
}

type summary struct {
	Digest, Compression string
	Lengths             []uint32 // of the clusters
	Entries             int64    // where they start
}

func padded(size int64) int64 { return (size + blockSize - 1) / blockSize * blockSize }

const sealSize = 16

type sealer struct{ *xxh3.Hasher }

func newSeal(key string) sealer {
	seal := sealer{xxh3.New()}
	_, _ = seal.WriteString(key) // a hash takes all
	return seal
}

func (s sealer) bytes() []byte {
	sum := s.Sum128().Bytes()
	return sum[:]
}

// Write makes a pack at path, and opens it. It opens again only with the same key.
func Write(ctx context.Context, path, key, compression string, source Source) (*Pack, error) {
	f, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	if err := write(ctx, f, key, compression, source); err != nil {
		return nil, errors.Join(err, f.Close(), os.Remove(path))
	}
	return load(f)
}

func write(ctx context.Context, f *os.File, key, compression string, source Source) error {
	entries, err := scratch.Unnamed(filepath.Dir(f.Name()))
	if err != nil {
		return err
	}
	defer entries.Close()
	seal, s := newSeal(key), summary{Compression: compression}
	out := io.MultiWriter(f, seal)
	s.Lengths, err = qcow2.Compress(ctx, out, compression, func(content io.Writer) (err error) {
		s.Digest, err = split(source, entries, content)
		return err
	})
	if err != nil {
		return err
	}
	if s.Entries, err = f.Seek(0, io.SeekCurrent); err != nil {
		return err
	}
	size, err := io.Copy(out, io.NewSectionReader(entries, 0, 1<<62))
	if err != nil {
		return err
	}
	err = errors.Join(gob.NewEncoder(out).Encode(s), binary.Write(out, binary.BigEndian, s.Entries+size))
	if err != nil {
		return err
	}
	_, err = f.Write(seal.bytes())
	return err
}

// split sends the files' headers one way and their content the other.
func split(source Source, entries, content io.Writer) (digest string, err error) {
	buffered := bufio.NewWriter(entries)
	encoder, buffer, left := gob.NewEncoder(buffered), make([]byte, 128<<10), int64(maxSize)
	digest, err = source(func(h *tar.Header, r io.Reader) error {
		if h.Size > left { // a sparse entry can claim any size
			return fmt.Errorf("it unpacks to over %d GiB", maxSize>>30)
		}
		size, err := io.CopyBuffer(content, r, buffer)
		if err != nil {
			return err
		}
		left -= padded(size)
		padding := buffer[:padded(size)-size]
		clear(padding)
		if _, err := content.Write(padding); err != nil {
			return err
		}
		return encoder.Encode(entry{*h, size})
	})
	if err != nil {
		return "", err
	}
	return digest, buffered.Flush()
}

// Pack is an open one. Its file may be removed or replaced meanwhile, but not changed in place.
type Pack struct {
	*qcow2.Clusters
	Digest string // as its Source gave it
	Seal   string

	file        *os.File
	compression string
	entries     *io.SectionReader
}

// ErrDamaged is for a file that is not what Write made under that key.
var ErrDamaged = errors.New("it does not match its seal")

// Open checks the whole file against its seal.
func Open(ctx context.Context, path, key string) (*Pack, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := check(ctx, f, key); err != nil {
		f.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return load(f)
}

const tailSize = 8 + sealSize

// readTail returns the last two fields, and where they start.
func readTail(f *os.File) (summaryAt int64, seal []byte, at int64, err error) {
	info, err := f.Stat()
	if err != nil {
		return 0, nil, 0, err
	}
	if at = info.Size() - tailSize; at < 0 {
		return 0, nil, 0, ErrDamaged
	}
	tail := make([]byte, tailSize)
	_, err = f.ReadAt(tail, at)
	return int64(binary.BigEndian.Uint64(tail)), tail[8:], at, err
}

func check(ctx context.Context, f *os.File, key string) error {
	_, want, at, err := readTail(f)
	if err != nil {
		return err
	}
	seal, sealed := newSeal(key), io.NopCloser(io.NewSectionReader(f, 0, at+8))
	if _, err := io.CopyBuffer(seal, transport.Interruptible(ctx, sealed), make([]byte, 256<<10)); err != nil {
		return err
	}
	if !bytes.Equal(seal.bytes(), want) {
		return ErrDamaged
	}
	return nil
}

// load takes over the file.
func load(f *os.File) (p *Pack, err error) {
	defer func() {
		if err != nil {
			p, err = nil, errors.Join(fmt.Errorf("%s: %w", f.Name(), err), f.Close())
		}
	}()
	start, seal, end, err := readTail(f)
	if err != nil {
		return nil, err
	}
	var s summary
	if err := gob.NewDecoder(io.NewSectionReader(f, start, end-start)).Decode(&s); err != nil {
		return nil, err
	}
	p = &Pack{Digest: s.Digest, Seal: hex.EncodeToString(seal), file: f, compression: s.Compression}
	p.entries = io.NewSectionReader(f, s.Entries, start-s.Entries)
	p.Clusters, err = qcow2.NewClusters(f, s.Compression, s.Lengths)
	return p, err
}

// Close ends all reading, through an overlay too. A nil Pack allows it.
func (p *Pack) Close() error {
	if p == nil {
		return nil
	}
	return p.file.Close()
}

// Walk visits the files in the order of its Source. An ext4.Editor borrows their content without reading it.
func (p *Pack) Walk(visit Visit) error {
	decoder := gob.NewDecoder(io.NewSectionReader(p.entries, 0, p.entries.Size()))
	for offset := int64(0); ; {
		var e entry
		if err := decoder.Decode(&e); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%s: %w", p.file.Name(), err)
		}
		if err := visit(&e.Header, io.NewSectionReader(p.Clusters, offset, e.Size)); err != nil {
			return err
		}
		offset += padded(e.Size)
	}
}
