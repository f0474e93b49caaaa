package qcow2

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
)

// mixed returns clusters of zeros, noise, one byte, text, and noise that only just compresses.
func mixed(seed uint64, size int) []byte {
	r := rand.New(rand.NewPCG(seed, 0))
	noise := rand.NewChaCha8([32]byte{byte(seed)})
	data := make([]byte, roundUp(int64(size), ClusterSize))
	for at := 0; at < len(data); at += ClusterSize {
		switch c := data[at:][:ClusterSize]; r.IntN(6) {
		case 0:
			_, _ = noise.Read(c)
		case 1:
			copy(c, bytes.Repeat([]byte{byte(1 + r.IntN(255))}, ClusterSize))
		case 2:
			for i := 0; i < len(c); {
				i += copy(c[i:], fmt.Sprintln("line", r.IntN(5000)))
			}
		case 3:
			_, _ = noise.Read(c[r.IntN(600):])
		case 4:
			c[ClusterSize-1] = 1
		}
	}
	return data[:size]
}

func save(t testing.TB, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	expect.OK(t, os.WriteFile(path, data, 0o600))
	return path
}

func load(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	expect.OK(t, err)
	return data
}

func diskOf(t testing.TB, data []byte) Disk {
	return Disk{Size: int64(len(data)), Parts: []Part{{Path: save(t, data)}}}
}

func image(t testing.TB, d Disk, o Options) []byte {
	t.Helper()
	var out bytes.Buffer
	o.Work = t.TempDir()
	expect.OK(t, Write(t.Context(), &out, d, o))
	if left, _ := os.ReadDir(o.Work); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
	return out.Bytes()
}

func expand(t testing.TB, image []byte) string {
	t.Helper()
	raw := filepath.Join(t.TempDir(), "raw")
	expect.OK(t, Expand(t.Context(), save(t, image), raw))
	return raw
}

func rawOf(t testing.TB, d Disk, hash io.Writer) string {
	t.Helper()
	f, err := os.OpenFile(save(t, []byte("old content")), os.O_WRONLY, 0)
	expect.OK(t, err)
	defer f.Close()
	expect.OK(t, WriteRaw(t.Context(), f, hash, d))
	return f.Name()
}

// qemuImg fails on any exit status but 0, which for check means no errors and no leaks.
func qemuImg(t *testing.T, args ...string) string {
	t.Helper()
	need.Programs(t, "qemu-img")
	out, err := host.Output(t.Context(), host.Command(t.Context(), "qemu-img", args...))
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return string(out)
}

func eachCompression(t *testing.T, test func(t *testing.T, o Options)) {
	for _, name := range []string{"zlib", "zstd"} {
		t.Run(name, func(t *testing.T) { test(t, Options{Compression: name}) })
	}
}

func TestQEMUAndExpandReadRandomDisks(t *testing.T) {
	eachCompression(t, func(t *testing.T, o Options) {
		for seed := range uint64(8) {
			r := rand.New(rand.NewPCG(seed, 1))
			var d Disk
			var want []byte
			for range seed % 4 {
				offset := roundUp(int64(len(want)), ClusterSize) + r.Int64N(3)*ClusterSize
				data := mixed(r.Uint64(), r.IntN(2<<20))
				want = append(append(want, make([]byte, offset-int64(len(want)))...), data...)
				d.Parts = append([]Part{{offset, save(t, data), nil}}, d.Parts...)
			}
			d.Size = roundUp(int64(len(want))+1, sectorSize)
			want = append(want, make([]byte, d.Size-int64(len(want)))...)

			written := image(t, d, o)
			path := save(t, written)
			qemuImg(t, "check", "-f", "qcow2", path)
			qemuImg(t, "compare", "-f", "qcow2", "-F", "raw", path, save(t, want))
			if raw := expand(t, written); !bytes.Equal(load(t, raw), want) {
				t.Errorf("seed %d: Expand gave another disk", seed)
			}
			hash := sha256.New()
			if !bytes.Equal(load(t, rawOf(t, d, hash)), want) || [32]byte(hash.Sum(nil)) != sha256.Sum256(want) {
				t.Errorf("seed %d: WriteRaw gave another disk or hash", seed)
			}
		}
	})
}

func TestLargeSparseDisk(t *testing.T) {
	part := save(t, mixed(1, 1<<20))
	d := Disk{Size: 5 << 40, Parts: []Part{{0, part, nil}, {512<<20 - 4*ClusterSize, part, nil}, {5<<40 - 1<<20, part, nil}}}
	written := image(t, d, Options{})
	path := save(t, written)
	qemuImg(t, "check", "-f", "qcow2", path)
	raw := expand(t, written)
	if again := image(t, Disk{d.Size, []Part{{0, raw, nil}}}, Options{}); !bytes.Equal(again, written) {
		t.Error("the expanded disk gives another image")
	}
	if info := qemuImg(t, "info", "--output=json", path); !strings.Contains(info, fmt.Sprint(d.Size)) {
		t.Errorf("wrong size:\n%s", info)
	}
}

// An image over 2 GiB needs a second refcount block. Checking does not read the clusters, so they are a hole.
func TestSeveralRefcountBlocks(t *testing.T) {
	for _, count := range []uint32{refcountEntries - 9, refcountEntries - 8, refcountEntries - 7, 3 * refcountEntries} {
		clusters := make([]cluster, count)
		for i := range count {
			clusters[i] = cluster{i, ClusterSize - i%2}
		}
		l := newLayout(8<<30, zlibCompression, clusters)
		var tables bytes.Buffer
		expect.OK(t, l.writeTables(&tables))
		path := save(t, tables.Bytes())
		expect.OK(t, os.Truncate(path, l.end+int64(len(l.trailer()))+crc32.Size))
		qemuImg(t, "check", "-f", "qcow2", path)
	}
}

// OpenStack's format inspector refuses a backing file, a data file and unknown features.
func TestHeaderIsPlain(t *testing.T) {
	eachCompression(t, func(t *testing.T, o Options) {
		header := image(t, Disk{Size: 1 << 20}, o)
		want := map[string]uint64{"zlib": 0, "zstd": 8}[o.Compression]
		if string(header[:8]) != "QFI\xfb\x00\x00\x00\x03" || !isZero(header[8:20]) ||
			binary.BigEndian.Uint64(header[72:]) != want || !isZero(header[80:96]) || !isZero(header[105:ClusterSize]) {
			t.Errorf("header: %x", header[:headerLength])
		}
	})
}

func TestNoLargerThanQEMU(t *testing.T) {
	self, err := os.Executable()
	expect.OK(t, err)
	program := load(t, self)
	d := diskOf(t, program[:len(program)/sectorSize*sectorSize])
	eachCompression(t, func(t *testing.T, o Options) {
		theirs := filepath.Join(t.TempDir(), "qemu.qcow2")
		qemuImg(t, "convert", "-c", "-f", "raw", "-O", "qcow2", "-o", "compression_type="+o.Compression, d.Parts[0].Path, theirs)
		if ratio := float64(len(image(t, d, o))) / float64(len(load(t, theirs))); ratio > 1.05 {
			t.Errorf("%.3f times the size of QEMU's", ratio)
		}
	})
}

func TestSameImageWhateverTheCoresAndHoles(t *testing.T) {
	dense := diskOf(t, mixed(2, 8<<20))
	sparse := Disk{dense.Size, []Part{{0, rawOf(t, dense, io.Discard), nil}}}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	eachCompression(t, func(t *testing.T, o Options) {
		runtime.GOMAXPROCS(1)
		want := image(t, dense, o)
		runtime.GOMAXPROCS(7)
		if !bytes.Equal(image(t, dense, o), want) || !bytes.Equal(image(t, sparse, o), want) {
			t.Error("the images differ")
		}
	})
}

func TestProgressAddsUpAndHolesAreSkipped(t *testing.T) {
	d := Disk{1 << 30, []Part{{0, rawOf(t, Disk{1 << 30, []Part{{1 << 20, save(t, mixed(3, 3_000_000)), nil}}}, io.Discard), nil}}}
	total, err := d.Allocated()
	expect.OK(t, err)
	var done int64
	image(t, d, Options{Progress: func(n int64) { done += n }})
	if done != total || total == 0 || total > 16<<20 {
		t.Errorf("progress %d of %d", done, total)
	}
}

func clustersOf(t *testing.T, data []byte, compression string) *Clusters {
	t.Helper()
	f, err := os.Create(save(t, nil))
	expect.OK(t, err)
	t.Cleanup(func() { f.Close() })
	lengths, err := Compress(t.Context(), f, compression, func(w io.Writer) error {
		_, err := io.CopyBuffer(w, io.LimitReader(bytes.NewReader(data), 1<<30), make([]byte, 100_001))
		return err
	})
	expect.OK(t, err)
	c, err := NewClusters(f, compression, lengths)
	expect.OK(t, err)
	return c
}

func TestAnOverlayNeverChangesTheImage(t *testing.T) {
	const offset = 1 << 20
	lent, own := mixed(4, 3<<20-5), append(mixed(5, 2<<20), make([]byte, 4<<20)...)
	loans := []Loan{{At: 1 << 20, From: 0, Size: 2 << 20}, {At: 5 << 20, From: 2 << 20, Size: 1 << 20}}
	whole := bytes.Clone(own)
	for _, l := range loans {
		copy(whole[l.At:][:l.Size], lent[l.From:])
	}
	plain := Disk{8 << 20, []Part{{Offset: offset, Path: save(t, whole)}}}
	eachCompression(t, func(t *testing.T, o Options) {
		for _, compression := range []string{"zlib", "zstd"} {
			overlay, clusters := NewOverlay(), clustersOf(t, lent, compression)
			for _, l := range loans {
				overlay.Lend(clusters, l)
			}
			expect.Equal(t, "loans", overlay.Loans(), loans)
			d := Disk{8 << 20, []Part{{offset, rawOf(t, diskOf(t, own), io.Discard), overlay}}}
			if !bytes.Equal(image(t, d, o), image(t, plain, o)) {
				t.Errorf("clusters in %s change the image", compression)
			}
			if !bytes.Equal(load(t, rawOf(t, d, io.Discard)), load(t, rawOf(t, plain, io.Discard))) {
				t.Errorf("clusters in %s change the raw disk", compression)
			}
		}
	})
}

func TestLentClustersAreCopiedAsTheyAre(t *testing.T) {
	overlay, clusters := NewOverlay(), clustersOf(t, bytes.Repeat([]byte("text"), ClusterSize), "")
	overlay.Lend(clusters, Loan{Size: clusters.Size()})
	d := diskOf(t, make([]byte, 1<<20))
	d.Parts[0].Overlay = overlay
	_, err := clusters.file.WriteAt([]byte("a mark"), 0)
	expect.OK(t, err)
	expect.Equal(t, "marked", bytes.Contains(image(t, d, Options{}), []byte("a mark")), true)

	expect.OK(t, clusters.file.Truncate(0))
	expect.Error(t, Write(t.Context(), io.Discard, d, Options{Work: t.TempDir()}), "cut short")
	_, err = clusters.ReadAt(make([]byte, 1), 0)
	expect.Error(t, err, "cut short")
}

func TestBadDisks(t *testing.T) {
	part := save(t, make([]byte, ClusterSize+1))
	for want, d := range map[string]Disk{
		"disk size 0":        {},
		"disk size 1000":     {Size: 1000},
		"multiple of 64 KiB": {1 << 20, []Part{{512, part, nil}}},
		"overlaps":           {1 << 20, []Part{{0, part, nil}, {ClusterSize, part, nil}}},
		"past the end":       {ClusterSize, []Part{{0, part, nil}}},
		"no such file":       {1 << 20, []Part{{0, part + "x", nil}}},
		"not a regular file": {1 << 20, []Part{{0, t.TempDir(), nil}}},
	} {
		if err := Write(t.Context(), io.Discard, d, Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	if err := Write(t.Context(), io.Discard, Disk{Size: 512}, Options{Compression: "xz"}); err == nil {
		t.Error("accepted an unknown compression")
	}
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, syscall.ENOSPC }

func TestFailureAndCancellation(t *testing.T) {
	d := diskOf(t, mixed(8, 8<<20))
	_, err := Compress(t.Context(), fullDisk{}, "", func(w io.Writer) error {
		_, err := w.Write(mixed(8, 8<<20))
		return err
	})
	if !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("Compress: %v", err)
	}
	if err := Write(t.Context(), fullDisk{}, d, Options{}); !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("full disk: %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var out bytes.Buffer
	if err := Write(ctx, &out, d, Options{Progress: func(int64) { cancel() }}); !errors.Is(err, context.Canceled) || out.Len() > 0 {
		t.Errorf("Write: %v, after %d bytes", err, out.Len())
	}
	raw := filepath.Join(t.TempDir(), "raw")
	if err := Expand(ctx, save(t, image(t, d, Options{})), raw); !errors.Is(err, context.Canceled) {
		t.Errorf("Expand: %v", err)
	}
	f, err := os.OpenFile(raw, os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
	expect.OK(t, err)
	defer f.Close()
	if err := WriteRaw(ctx, f, io.Discard, d); !errors.Is(err, context.Canceled) {
		t.Errorf("WriteRaw: %v", err)
	}
	if err := WriteRaw(t.Context(), f, fullDisk{}, d); !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("WriteRaw: %v", err)
	}
}

func TestExpandNoticesAnyDamage(t *testing.T) {
	good := image(t, diskOf(t, mixed(9, 1<<20)), Options{})
	r := rand.New(rand.NewPCG(9, 9))
	raw := filepath.Join(t.TempDir(), "raw")
	for i := range 60 {
		bad := bytes.Clone(good)
		switch at := r.IntN(len(bad)); {
		case i < int(trailerLength):
			bad[len(bad)-1-i] ^= 1
		case i%3 == 0:
			bad = bad[:at]
		default:
			bad[at] ^= 1 << r.IntN(8)
		}
		if err := Expand(t.Context(), save(t, bad), raw); !errors.Is(err, errDamaged) {
			t.Fatalf("case %d: %v", i, err)
		}
		if _, err := os.Stat(raw); err == nil {
			t.Fatalf("case %d left a raw file", i)
		}
	}
}

// FuzzExpand repairs the checksum after each change, to reach the code behind it.
func FuzzExpand(f *testing.F) {
	d := diskOf(f, mixed(10, 8*ClusterSize))
	images := map[bool][]byte{false: image(f, d, Options{}), true: image(f, d, Options{Compression: "zstd"})}
	for block := range uint8(len(images[false])/ClusterSize + 1) {
		f.Add(block%2 == 0, block, uint16(6), []byte{0xFF, 0x7F})
		f.Add(block%2 == 1, block, uint16(unsafe.Offsetof(Header{}.Size)), []byte{0, 0, 1})
	}
	f.Fuzz(func(t *testing.T, zstd bool, block uint8, offset uint16, patch []byte) {
		bad := bytes.Clone(images[zstd])
		body := bad[:len(bad)-crc32.Size]
		copy(body[(int(block)*ClusterSize+int(offset))%len(body):], patch)
		binary.BigEndian.PutUint32(bad[len(body):], crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli)))
		raw := filepath.Join(t.TempDir(), "raw")
		err := Expand(t.Context(), save(t, bad), raw)
		if _, missing := os.Stat(raw); (err == nil) != (missing == nil) {
			t.Errorf("error %v, raw file %v", err, missing)
		}
	})
}
