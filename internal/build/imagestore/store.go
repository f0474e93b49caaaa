// Package imagestore lays out /var/lib/containerd as if containerd had pulled
// and unpacked some images.
//
// Running containerd to do so would need privileges, take longer, and leave
// clock times and random names behind. The databases are written in the schema
// of containerd 1.6, which every later release migrates when it starts.
package imagestore

import (
	"archive/tar"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	bolt "go.etcd.io/bbolt"

	"github.com/nodekiln/nodekiln/internal/disk/pack"
	"github.com/nodekiln/nodekiln/internal/image/oci"
)

const (
	root         = "var/lib/containerd"
	contentDir   = root + "/io.containerd.content.v1.content"
	metadataDir  = root + "/io.containerd.metadata.v1.bolt"
	snapshotsDir = root + "/io.containerd.snapshotter.v1.overlayfs"
)

// Tree is the file system that receives the store.
type Tree interface {
	Add(h *tar.Header, content io.Reader) error
	AddFile(h *tar.Header, hostPath string) error // with that file's size
}

type store struct {
	Options
	images    []oci.Image
	tree      Tree
	blobs     []*blob
	snapshots []*snapshot
}

// blob is a piece of content. Its labels tell the garbage collector what it keeps alive.
type blob struct {
	v1.Descriptor
	labels map[string]string
}

// Options are those of Write.
type Options struct {
	Date  time.Time   // of every record
	Work  string      // a folder for temporary files
	Packs *pack.Cache // has the blobs
	// UnpackedOnly names the images whose compressed layers are left out, as with containerd's
	// discard_unpacked_layers. They run, but cannot be exported or unpacked for another snapshotter.
	UnpackedOnly []string
	// Pinned names the sandbox images. A pull pins one, so that the kubelet does not collect it.
	Pinned []string
}

// Write adds the images to tree.
func Write(ctx context.Context, tree Tree, images []oci.Image, o Options) error {
	s := &store{Options: o, images: images, tree: tree}
	for _, dir := range []*tar.Header{
		directory(root, 0o700), directory(metadataDir, 0o711), directory(contentDir+"/ingest", 0o755),
		directory(snapshotsDir, 0o700), directory(snapshotsDir+"/snapshots", 0o700),
	} {
		if err := tree.Add(dir, nil); err != nil {
			return err
		}
	}
	for _, image := range images {
		if err := s.addImage(ctx, image); err != nil {
			return fmt.Errorf("container image %s: %w", image.Ref, err)
		}
	}
	for _, b := range s.blobs {
		if err := s.addBlob(ctx, b.Descriptor); err != nil {
			return err
		}
	}
	if err := s.addDatabase(metadataDir+"/meta.db", s.metadata()); err != nil {
		return err
	}
	return s.addDatabase(snapshotsDir+"/metadata.db", s.snapshotter())
}

// Downloads lists the packs that Write will ask for.
func (o Options) Downloads(images []oci.Image) (all []pack.Download) {
	for _, image := range images {
		for _, layer := range image.Layers {
			all = append(all, pack.Download{SHA256: layer.Digest.Hex, Archive: true})
			if layer.Size >= largeBlob && !slices.Contains(o.UnpackedOnly, image.Ref) {
				all = append(all, pack.Download{SHA256: layer.Digest.Hex})
			}
		}
	}
	return all
}

// largeBlob is the size from which one is worth a pack.
const largeBlob = 1 << 20

func (s *store) addBlob(ctx context.Context, b v1.Descriptor) error {
	h := tar.Header{Typeflag: tar.TypeReg, Name: contentDir + "/blobs/sha256/" + b.Digest.Hex, Mode: 0o444}
	if b.Size >= largeBlob {
		return s.Packs.AddFile(ctx, s.tree, h, b.Digest.Hex)
	}
	file, err := s.Packs.Downloads.Path(ctx, b.Digest.Hex)
	if err != nil {
		return err
	}
	return s.tree.AddFile(&h, file)
}

func (s *store) addImage(ctx context.Context, image oci.Image) error {
	diffIDs, err := s.readDiffIDs(ctx, image)
	if err != nil {
		return err
	}
	if len(diffIDs) != len(image.Layers) || len(diffIDs) == 0 {
		return fmt.Errorf("its manifest has %d layers and its configuration %d", len(image.Layers), len(diffIDs))
	}
	const keeps = "containerd.io/gc.ref."
	var top *snapshot
	for i, layer := range image.Layers {
		if top, err = s.snapshot(ctx, top, layer.Digest.Hex, diffIDs[:i+1]); err != nil {
			return fmt.Errorf("layer %s: %w", layer.Digest, err)
		}
		if !slices.Contains(s.UnpackedOnly, image.Ref) {
			s.label(layer, "containerd.io/uncompressed", diffIDs[i].String())
			s.label(image.Manifest, keeps+"content.l."+strconv.Itoa(i), layer.Digest.String())
		}
	}
	s.label(image.Config, keeps+"snapshot.overlayfs", top.chainID)
	s.label(image.Manifest, keeps+"content.config", image.Config.Digest.String())
	if image.Target.Digest.Hex != image.Manifest.Digest.Hex {
		s.label(image.Target, keeps+"content.m.0", image.Manifest.Digest.String())
	}
	return nil
}

// label puts a blob in the store, if it is new, and labels it.
func (s *store) label(piece v1.Descriptor, key, value string) {
	for _, b := range s.blobs {
		if b.Digest.Hex == piece.Digest.Hex {
			b.labels[key] = value
			return
		}
	}
	s.blobs = append(s.blobs, &blob{piece, map[string]string{key: value}})
}

func (s *store) readDiffIDs(ctx context.Context, image oci.Image) ([]digest.Digest, error) {
	file, err := s.Packs.Downloads.Path(ctx, image.Config.Digest.Hex)
	if err != nil {
		return nil, err
	}
	f, err := os.Open(file)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var config struct {
		RootFS struct {
			DiffIDs []digest.Digest `json:"diff_ids"`
		} `json:"rootfs"`
	}
	if err := json.NewDecoder(io.LimitReader(f, 16<<20)).Decode(&config); err != nil {
		return nil, fmt.Errorf("reading its configuration: %w", err)
	}
	return config.RootFS.DiffIDs, nil
}

// addDatabase commits one bucket at a time: within a transaction, bolt
// places the pages of sibling buckets in random order.
func (s *store) addDatabase(name string, buckets []bucket) error {
	file := filepath.Join(s.Work, path.Base(name))
	db, err := bolt.Open(file, 0o600, &bolt.Options{PageSize: 4096, NoSync: true, NoGrowSync: true})
	if err != nil {
		return err
	}
	for _, b := range buckets {
		if err := db.Update(b.write); err != nil {
			return errors.Join(err, db.Close())
		}
	}
	if err := db.Close(); err != nil {
		return err
	}
	return s.tree.AddFile(&tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o600}, file)
}

func directory(name string, mode int64) *tar.Header {
	return &tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: mode}
}

// namespace is the one that the kubelet's images live in.
const namespace = "k8s.io"

// bucket is one bucket of a bolt database, by its path from the top.
type bucket struct {
	path     []string
	values   map[string]string
	sequence uint64
}

func at(path ...string) bucket { return bucket{path: path} }

func (b bucket) child(names ...string) bucket { return at(slices.Concat(b.path, names)...) }

func (b bucket) with(values map[string]string) bucket {
	b.values = values
	return b
}

// dated adds the creation and update times that every record has.
func (s *store) dated(values map[string]string) map[string]string {
	stamp, _ := s.Date.UTC().MarshalBinary() // fails only for odd time zones
	values["createdat"], values["updatedat"] = string(stamp), string(stamp)
	return values
}

func varint(n int64) string   { return string(binary.AppendVarint(nil, n)) }
func uvarint(n uint64) string { return string(binary.AppendUvarint(nil, n)) }

// metadata is containerd's own database: images, content and snapshots by namespace.
func (s *store) metadata() []bucket {
	ns := at("v1", namespace)
	buckets := []bucket{at("v1").with(map[string]string{"version": varint(3)})}
	for _, image := range s.images {
		labels := map[string]string{"io.cri-containerd.image": "managed"}
		if slices.Contains(s.Pinned, image.Ref) {
			labels["io.cri-containerd.pinned"] = "pinned"
		}
		for _, name := range names(image) {
			record := ns.child("images", name)
			buckets = append(buckets,
				record.with(s.dated(map[string]string{})),
				record.child("labels").with(labels),
				record.child("target").with(map[string]string{
					"digest": image.Target.Digest.String(), "mediatype": string(image.Target.MediaType),
					"size": varint(image.Target.Size),
				}))
		}
	}
	for _, b := range s.blobs {
		record := ns.child("content", "blob", b.Digest.String())
		buckets = append(buckets,
			record.with(s.dated(map[string]string{"size": varint(b.Size)})),
			record.child("labels").with(b.labels))
	}
	overlay := ns.child("snapshots", "overlayfs")
	overlay.sequence = uint64(len(s.snapshots))
	for _, snap := range s.snapshots {
		values := map[string]string{"name": snap.key()}
		if snap.parent != nil {
			values["parent"] = snap.parent.chainID
			children := overlay.child(snap.parent.chainID, "children")
			buckets = append(buckets, children.with(map[string]string{snap.chainID: ""}))
		}
		buckets = append(buckets, overlay.child(snap.chainID).with(s.dated(values)))
	}
	return append(buckets, overlay)
}

// snapshotter is the overlayfs snapshotter's database, which maps keys to numbered folders.
func (s *store) snapshotter() []bucket {
	const committed = "\x03"
	snapshots, parents := at("v1", "snapshots"), at("v1", "parents").with(map[string]string{})
	snapshots.sequence = uint64(len(s.snapshots))
	var buckets []bucket
	for _, snap := range s.snapshots {
		values := map[string]string{
			"id": uvarint(snap.id), "kind": committed, "size": varint(snap.size), "inodes": varint(snap.inodes),
		}
		if snap.parent != nil {
			values["parent"] = snap.parent.key()
			parents.values[uvarint(snap.parent.id)+"\x00"+uvarint(snap.id)] = snap.key()
		}
		buckets = append(buckets, snapshots.child(snap.key()).with(s.dated(values)))
	}
	return append(buckets, snapshots, parents)
}

func (snap *snapshot) key() string { return fmt.Sprintf("%s/%d/%s", namespace, snap.id, snap.chainID) }

// names lists what a pull through the kubelet would call an image: its ID, its digest and its tag.
func names(image oci.Image) []string {
	tagged, _, _ := strings.Cut(image.Ref, "@")
	dir, last := path.Split(tagged)
	last, _, hasTag := strings.Cut(last, ":")
	all := []string{image.Config.Digest.String(), dir + last + "@" + image.Target.Digest.String()}
	if hasTag {
		all = append(all, tagged)
	}
	return all
}

func (b bucket) write(tx *bolt.Tx) error {
	stored, err := tx.CreateBucketIfNotExists([]byte(b.path[0]))
	if err != nil {
		return err
	}
	for _, name := range b.path[1:] {
		if stored, err = stored.CreateBucketIfNotExists([]byte(name)); err != nil {
			return err
		}
	}
	for _, key := range slices.Sorted(maps.Keys(b.values)) {
		if err := stored.Put([]byte(key), []byte(b.values[key])); err != nil {
			return err
		}
	}
	return stored.SetSequence(b.sequence)
}

// snapshot is one layer, unpacked for overlayfs on top of its parent.
type snapshot struct {
	id           uint64
	chainID      string
	parent       *snapshot
	size, inodes int64
	// dirs has the directories of this layer and those below it. A layer may
	// leave out a parent directory, which then keeps its owner and mode.
	dirs map[string]*tar.Header
}

// snapshot unpacks the last of some layers on top of parent, unless another image has brought it already.
func (s *store) snapshot(ctx context.Context, parent *snapshot, sum string, diffs []digest.Digest) (*snapshot, error) {
	chainID, diffID := identity.ChainID(diffs).String(), diffs[len(diffs)-1]
	if i := slices.IndexFunc(s.snapshots, func(known *snapshot) bool { return known.chainID == chainID }); i >= 0 {
		return s.snapshots[i], nil
	}
	snap := &snapshot{id: uint64(len(s.snapshots) + 1), chainID: chainID, dirs: map[string]*tar.Header{}}
	if snap.parent = parent; parent != nil {
		maps.Copy(snap.dirs, parent.dirs)
	}
	s.snapshots = append(s.snapshots, snap)
	layer, err := s.Packs.Get(ctx, pack.Download{SHA256: sum, Archive: true})
	if err != nil {
		return nil, err
	} else if layer.Digest != diffID.String() {
		return nil, fmt.Errorf("its content is %s, but the image's configuration says %s", layer.Digest, diffID)
	}
	return snap, snap.unpack(s.tree, layer.Walk)
}

func (snap *snapshot) unpack(tree Tree, walk func(pack.Visit) error) error {
	dir := fmt.Sprintf("%s/snapshots/%d", snapshotsDir, snap.id)
	for _, h := range []*tar.Header{directory(dir, 0o700), directory(dir+"/work", 0o711), directory(dir+"/fs", 0o755)} {
		if err := tree.Add(h, nil); err != nil {
			return err
		}
	}
	u := unpacker{snap, tree, dir + "/fs", map[string]byte{".": tar.TypeDir}, map[string]bool{}}
	return walk(func(h *tar.Header, content io.Reader) error {
		if err := u.entry(h, content); err != nil {
			return fmt.Errorf("%q: %w", h.Name, err)
		}
		return nil
	})
}

// unpacker keeps a layer's entries inside its own folder.
type unpacker struct {
	*snapshot
	tree   Tree
	base   string
	kinds  map[string]byte // of what this layer has made so far
	opaque map[string]bool
}

const xattr = "SCHILY.xattr."

func (u unpacker) entry(from *tar.Header, content io.Reader) error {
	if from.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	name, err := inside(from.Name)
	if err != nil || name == "." {
		return err
	}
	parent, base := path.Dir(name), path.Base(name)
	if err := u.ensureDir(parent); err != nil {
		return err
	}
	if base == ".wh..wh..opq" {
		return u.makeOpaque(parent)
	}
	if hidden, ok := strings.CutPrefix(base, ".wh."); ok {
		if hidden == "" || hidden == "." || hidden == ".." {
			return errors.New("a whiteout with no name")
		}
		return u.hide(path.Join(parent, hidden))
	}
	h := *from
	if h.Typeflag == tar.TypeLink {
		target, err := inside(h.Linkname)
		if err != nil {
			return err
		}
		if kind, ok := u.kinds[target]; !ok || kind == tar.TypeDir {
			return fmt.Errorf("a hard link to %q, which is not a file of this layer", h.Linkname)
		}
		h.Linkname = path.Join(u.base, target)
	}
	u.size += (h.Size + 4095) &^ 4095
	return u.add(name, &h, content)
}

// hide applies a whiteout, which concerns only the layers below: what this one has under the name stays.
func (u unpacker) hide(name string) error {
	switch kind, exists := u.kinds[name]; {
	case !exists:
		// The device stands in until this layer brings something else, and a directory must then be opaque.
		u.opaque[name] = true
		return u.tree.Add(&tar.Header{Typeflag: tar.TypeChar, Name: path.Join(u.base, name)}, nil)
	case kind == tar.TypeDir:
		return u.makeOpaque(name)
	}
	return nil
}

func (u unpacker) makeOpaque(dir string) error {
	u.opaque[dir] = true
	return u.add(dir, u.dirHeader(dir), nil)
}

// ensureDir makes a missing parent. It refuses a symbolic link, which could lead out of the layer.
func (u unpacker) ensureDir(name string) error {
	if kind, ok := u.kinds[name]; ok {
		if kind != tar.TypeDir {
			return fmt.Errorf("the path escapes through %q, which is not a directory", name)
		}
		return nil
	}
	if err := u.ensureDir(path.Dir(name)); err != nil {
		return err
	}
	return u.add(name, u.dirHeader(name), nil)
}

func (u unpacker) dirHeader(name string) *tar.Header {
	return cmp.Or(u.dirs[name], directory(name, 0o755))
}

func (u unpacker) add(name string, from *tar.Header, content io.Reader) error {
	kind, exists := u.kinds[name]
	if exists && (kind == tar.TypeDir) != (from.Typeflag == tar.TypeDir) {
		return errors.New("the layer has this path both as a directory and as something else")
	}
	if !exists {
		u.inodes++
	}
	u.kinds[name] = from.Typeflag
	if from.Typeflag == tar.TypeDir {
		u.dirs[name] = from
	}
	h := *from
	h.Name, h.PAXRecords = path.Join(u.base, name), map[string]string{}
	for key, value := range from.PAXRecords {
		// Other attributes would steer overlayfs, or are the labels of the machine that made the layer.
		if key == xattr+"security.capability" || strings.HasPrefix(key, xattr+"user.") {
			h.PAXRecords[key] = value
		}
	}
	if u.opaque[name] && h.Typeflag == tar.TypeDir {
		h.PAXRecords[xattr+"trusted.overlay.opaque"] = "y"
	}
	return u.tree.Add(&h, content)
}

// inside returns an entry's name relative to the layer's root.
func inside(name string) (string, error) {
	clean := path.Clean(strings.TrimLeft(name, "/"))
	if !filepath.IsLocal(clean) {
		return "", fmt.Errorf("the path %q escapes the layer", name)
	}
	return clean, nil
}
