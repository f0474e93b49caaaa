package imagestore

import (
	"archive/tar"
	"bytes"
	"fmt"
	"maps"
	"path"
	"reflect"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/zstd"
	bolt "go.etcd.io/bbolt"

	"github.com/nodekiln/nodekiln/internal/disk/archive"
	"github.com/nodekiln/nodekiln/internal/disk/pack"
	"github.com/nodekiln/nodekiln/internal/image/oci"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
)

func TestSameImagesGiveSameBytes(t *testing.T) {
	c := newCache(t)
	for i := range 8 {
		c.add(fmt.Sprintf("example.org/app%d:1", i), layer(t, regular("base")), layer(t, regular(fmt.Sprint(i))))
	}
	first := c.write()
	if len(first[metadataDir+"/meta.db"].content) == 0 {
		t.Fatal("there is no database")
	}
	for range 3 {
		if !reflect.DeepEqual(first, c.write()) {
			t.Fatal("two stores differ")
		}
	}
}

func TestLayersBecomeOverlayFolders(t *testing.T) {
	ping := regular("/bin/ping")
	ping.PAXRecords = map[string]string{xattr + "security.capability": "cap", xattr + "security.selinux": "label", xattr + "trusted.overlay.redirect": "/"}
	tree := newCache(t).add("example.org/app:1",
		layer(t, &tar.Header{Typeflag: tar.TypeDir, Name: "./home/", Mode: 0o750, Uid: 7}, regular("home/old"), ping, link(tar.TypeLink, "ping", "./bin/ping")),
		layer(t, regular("home/.wh.old"), regular("bin/.wh..wh..opq"), directory("bin/", 0o711)),
	).write()

	if n := tree[inSnapshot(1, "bin/ping")]; string(n.content) != "/bin/ping" || !maps.Equal(n.PAXRecords, map[string]string{xattr + "security.capability": "cap"}) {
		t.Errorf("a file: %+v", n)
	}
	if n := tree[inSnapshot(1, "ping")]; n.Linkname != inSnapshot(1, "bin/ping") {
		t.Errorf("a hard link: %+v", n)
	}
	if n := tree[inSnapshot(1, "bin")]; n.Typeflag != tar.TypeDir || n.Mode != 0o755 {
		t.Errorf("a parent that no layer describes: %+v", n)
	}
	if n := tree[inSnapshot(2, "home")]; n.Mode != 0o750 || n.Uid != 7 || len(n.PAXRecords) > 0 {
		t.Errorf("a parent that a lower layer describes: %+v", n)
	}
	if n := tree[inSnapshot(2, "home/old")]; n.Typeflag != tar.TypeChar || n.Devmajor != 0 || n.Devminor != 0 {
		t.Errorf("a whiteout: %+v", n)
	}
	if n := tree[inSnapshot(2, "bin")]; n.Mode != 0o711 || n.PAXRecords[xattr+"trusted.overlay.opaque"] != "y" {
		t.Errorf("an opaque directory: %+v", n)
	}
	for name := range tree {
		if strings.Contains(name, ".wh.") {
			t.Errorf("the marker %s is left", name)
		}
	}
}

func TestAWhiteoutHidesOnlyLowerLayers(t *testing.T) {
	tree := newCache(t).add("example.org/app:1", layer(t,
		regular(".wh.before"), regular("before/new"), regular("after/new"), regular(".wh.after"), regular("file"), regular(".wh.file"),
	)).write()
	for _, dir := range []string{"before", "after"} {
		if n := tree[inSnapshot(1, dir)]; n.Typeflag != tar.TypeDir || n.PAXRecords[xattr+"trusted.overlay.opaque"] != "y" {
			t.Errorf("%s: %+v", dir, n)
		}
	}
	if n := tree[inSnapshot(1, "file")]; n.Typeflag != tar.TypeReg {
		t.Errorf("the layer's own file: %+v", n)
	}
}

func TestSharedLayersAreStoredOnce(t *testing.T) {
	base, app := layer(t, regular("base")), layer(t, regular("app"))
	// On another parent, the same layer is another snapshot.
	c := newCache(t).add("example.org/a:1", base).add("example.org/b:1", base, app).add("example.org/c:1", app)
	tree := c.write()
	for i, name := range []string{"base", "app", "app"} {
		if _, ok := tree[inSnapshot(i+1, name)]; !ok {
			t.Errorf("snapshot %d lacks %s", i+1, name)
		}
	}
	if _, ok := tree[snapshotsDir+"/snapshots/4"]; ok {
		t.Error("there is a fourth snapshot")
	}

	tree = c.write("example.org/b:1", "example.org/c:1")
	for i, want := range []bool{true, false} {
		if _, kept := tree[contentDir+"/blobs/sha256/"+c.Images[1].Layers[i].Digest.Hex]; kept != want {
			t.Errorf("compressed layer %d is kept: %t", i, kept)
		}
	}
}

func TestPlainAndZstdLayers(t *testing.T) {
	plain := layer(t, regular("file"))
	encoder, err := zstd.NewWriter(nil)
	expect.OK(t, err)
	for _, stored := range [][]byte{plain, encoder.EncodeAll(plain, nil)} {
		c := newCache(t).add("example.org/app:1", plain)
		c.Images[0].Layers[0] = c.blob(stored)
		if got := c.write()[inSnapshot(1, "file")].content; string(got) != "file" {
			t.Errorf("got %q", got)
		}
	}
}

func TestNames(t *testing.T) {
	for ref, want := range map[string]string{
		"host:5000/app:1":          "sha256:c host:5000/app@sha256:t host:5000/app:1",
		"host:5000/app:1@sha256:t": "sha256:c host:5000/app@sha256:t host:5000/app:1",
		"host:5000/app@sha256:t":   "sha256:c host:5000/app@sha256:t",
	} {
		if got := names(oci.Image{Ref: ref, Config: v1.Descriptor{Digest: v1.Hash{Algorithm: "sha256", Hex: "c"}}, Target: v1.Descriptor{Digest: v1.Hash{Algorithm: "sha256", Hex: "t"}}}); strings.Join(got, " ") != want {
			t.Errorf("%s: got %s", ref, got)
		}
	}
}

func TestRefusals(t *testing.T) {
	of := func(headers ...*tar.Header) *cache { return newCache(t).add("example.org/app:1", layer(t, headers...)) }
	swapped, short := of(regular("a")), of(regular("a"))
	swapped.Images[0].Layers[0] = swapped.blob(layer(t, regular("b")))
	short.Images[0].Layers = nil
	for want, c := range map[string]*cache{
		`"a/../../b" escapes`:            of(regular("a/../../b")),
		`escapes through "etc"`:          of(link(tar.TypeSymlink, "etc", "/etc"), regular("etc/cron.d/job")),
		`"../shadow" escapes`:            of(link(tar.TypeLink, "a", "../shadow")),
		"not a file of this layer":       of(link(tar.TypeSymlink, "etc", "/etc"), link(tar.TypeLink, "a", "etc/shadow")),
		"both as a directory":            of(regular("etc/a"), link(tar.TypeSymlink, "etc", "/etc")),
		"a whiteout with no name":        of(regular(".wh...")),
		"the image's configuration says": swapped,
		"has 0 layers":                   short,
	} {
		if _, err := c.try(); !strings.Contains(fmt.Sprint(err), want) || !strings.Contains(err.Error(), "example.org/app:1") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzUnpack(f *testing.F) {
	f.Add(layer(f, regular("a/b"), link(tar.TypeLink, "c", "a/b"), regular("a/.wh..wh..opq"), regular(".wh.d")))
	f.Add(layer(f, link(tar.TypeSymlink, "a", "/"), regular("a/b")))
	f.Fuzz(func(t *testing.T, plain []byte) {
		tree := memory{}
		// What was added before a refusal has to be inside too.
		_ = (&snapshot{id: 1, dirs: map[string]*tar.Header{}}).unpack(tree, func(visit pack.Visit) error {
			return archive.Walk(bytes.NewReader(plain), visit)
		})
		const top = snapshotsDir + "/snapshots/1"
		for name, n := range tree {
			if name == top || name == top+"/work" {
				continue
			}
			if !strings.HasPrefix(name+"/", top+"/fs/") || name != path.Clean(name) || tree[path.Dir(name)].Typeflag != tar.TypeDir {
				t.Errorf("%q is not in a directory of the layer", name)
			}
			if _, ok := tree[n.Linkname]; n.Typeflag == tar.TypeLink && !ok {
				t.Errorf("%q links to %q", name, n.Linkname)
			}
		}
	})
}

func TestDownloadsAreAllThatWriteAsksFor(t *testing.T) {
	large := append(layer(t, regular("large")), make([]byte, largeBlob)...)
	c := newCache(t).add("example.org/kept:1", layer(t, regular("small")), large).add("example.org/unpacked:1", large[1024:])
	c.Images[0].Layers[1], c.Images[1].Layers[0] = c.blob(large), c.blob(large[1024:])
	o, tree := Options{Work: t.TempDir(), Packs: madeup.Packs(t, c.Paths), UnpackedOnly: []string{"example.org/unpacked:1"}}, memory{}
	o.Packs.Prepare(t.Context(), o.Downloads(c.Images))
	expect.Equal(t, "packs beforehand", len(pack.List(o.Packs.Dir)), 4)
	expect.OK(t, Write(t.Context(), tree, c.Images, o))
	expect.Equal(t, "packs afterwards", len(pack.List(o.Packs.Dir)), 4)
	blob := tree[contentDir+"/blobs/sha256/"+c.Images[0].Layers[1].Digest.Hex]
	if blob.Size != int64(len(large)) || blob.Mode != 0o444 || !bytes.HasPrefix(large, blob.content) {
		t.Errorf("the large blob: %+v", blob.Header)
	}
}

func TestOnlyPauseIsPinned(t *testing.T) {
	c := newCache(t).add("example.org/pause:3.10", layer(t, regular("pause"))).add("example.org/app:1", layer(t, regular("app")))
	work := t.TempDir()
	expect.OK(t, Write(t.Context(), memory{}, c.Images, Options{Work: work, Packs: madeup.Packs(t, c.Paths), Pinned: []string{"example.org/pause:3.10"}}))
	db, err := bolt.Open(path.Join(work, "meta.db"), 0o600, nil)
	expect.OK(t, err)
	defer db.Close()
	var pinned []string
	expect.OK(t, db.View(func(tx *bolt.Tx) error {
		images := tx.Bucket([]byte("v1")).Bucket([]byte("k8s.io")).Bucket([]byte("images"))
		return images.ForEachBucket(func(name []byte) error {
			if string(images.Bucket(name).Bucket([]byte("labels")).Get([]byte("io.cri-containerd.pinned"))) == "pinned" {
				pinned = append(pinned, string(name))
			}
			return nil
		})
	}))
	pause := c.Images[0]
	expect.Equal(t, "pinned", pinned, []string{"example.org/pause:3.10", "example.org/pause@" + pause.Target.Digest.String(), pause.Config.Digest.String()})
}
