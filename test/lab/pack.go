package lab

import (
	"archive/tar"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/klauspost/compress/gzip"
)

// entry is one member of an archive. A regular file holds the file at source, or else text.
type entry struct {
	tar.Header
	source, text string
}

func folder(name string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}}
}

func program(name, source string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o755}, source: source}
}

func textFile(name, text string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644}, text: text}
}

func symlink(name, target string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777}}
}

func hardLink(name, target string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target, Mode: 0o644}}
}

// tree lists the folders and programs under dir, with prefix before each name.
func tree(dir, prefix string) ([]entry, error) {
	var entries []entry
	if prefix != "" {
		entries = append(entries, folder(prefix))
	}
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, d fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
		case d.IsDir():
			entries = append(entries, folder(prefix+name+"/"))
		default:
			entries = append(entries, program(prefix+name, filepath.Join(dir, name)))
		}
		return err
	})
	return entries, err
}

// pack writes a tar.gz that depends on the entries alone, and returns the SHA-256 of the plain tar.
func pack(path string, entries []entry) (string, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return "", err
	}
	f, err := os.Create(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	compressed, plain := gzip.NewWriter(f), sha256.New()
	archive := tar.NewWriter(io.MultiWriter(compressed, plain))
	for _, e := range entries {
		if err := e.write(archive); err != nil {
			return "", fmt.Errorf("pack %s: %w", e.Name, err)
		}
	}
	err = errors.Join(archive.Close(), compressed.Close(), f.Close())
	return fmt.Sprintf("%x", plain.Sum(nil)), err
}

func (e entry) write(archive *tar.Writer) error {
	e.ModTime = epoch()
	if e.source == "" {
		e.Size = int64(len(e.text))
		if err := archive.WriteHeader(&e.Header); err != nil {
			return err
		}
		_, err := io.WriteString(archive, e.text)
		return err
	}
	f, err := os.Open(e.source)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	e.Size = info.Size()
	if err := archive.WriteHeader(&e.Header); err != nil {
		return err
	}
	_, err = io.Copy(archive, f)
	return err
}

// epoch is the time of everything in the lab's archives and images.
func epoch() time.Time { return time.Date(2025, 1, 1, 0, 0, 0, 0, time.UTC) }
