package builder

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestAHardLinkOutlivesItsCleanedFirstName(t *testing.T) {
	tree, err := os.Create(filepath.Join(t.TempDir(), "tree.tar"))
	if err != nil {
		t.Fatal(err)
	}
	defer tree.Close()
	archive := tar.NewWriter(tree)
	err = archive.WriteHeader(&tar.Header{Name: "./tmp/tool", Size: 4})
	_, writeErr := archive.Write([]byte("code"))
	for _, name := range []string{"./usr/a", "./usr/b"} {
		err = errors.Join(err, archive.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: "./tmp/tool"}))
	}
	err = errors.Join(err, writeErr, archive.Close())
	_, seekErr := tree.Seek(0, io.SeekStart)
	var got []string
	err = errors.Join(err, seekErr, cleaned(tree, nil, func(h *tar.Header, content io.Reader) error {
		text, err := io.ReadAll(content)
		got = append(got, fmt.Sprintf("%s=%s%s", h.Name, text, h.Linkname))
		return err
	}))
	if want := []string{"./usr/a=code", "./usr/b=./usr/a"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestOnlyOurFoldersCountAsCachedSystems(t *testing.T) {
	cache, key := t.TempDir(), strings.Repeat("ab", 32)
	for _, name := range []string{"notes", key} {
		if err := os.MkdirAll(filepath.Join(systemsDir(cache), name), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	if systems, err := CachedSystems(cache); err != nil || len(systems) != 1 || systems[0].Key != key {
		t.Errorf("got %+v, %v", systems, err)
	}
}
