package ext4

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"os"
	"path"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/scratch"
)

// Editor collects changes, and makes them all in Close. The result depends on
// the final tree, and on the order of the calls only for the files of a pack.
// Regular files are stored without holes. An Editor is for one goroutine at a time.
type Editor struct {
	ctx    context.Context
	fs     FS
	tree   *tree // nil once closed
	spool  *spool
	packed []*node
}

// Edit starts changing a file system that Create made. End with Close or Discard.
func (fs FS) Edit(ctx context.Context) (*Editor, error) {
	if err := fs.checkTime(); err != nil {
		return nil, err
	}
	fs.Time = time.Unix(fs.Time.Unix(), 0)
	t, err := openTree(fs, os.O_RDWR)
	if err != nil {
		return nil, err
	}
	if !t.editable() || fs.Offset != 0 {
		t.file.Close()
		return nil, fmt.Errorf("%s: cannot change a file system with other features than nodekiln's own", fs.Path)
	}
	file, err := scratch.Unnamed(fs.Work)
	if err != nil {
		t.file.Close()
		return nil, explainHostFull(err)
	}
	s := &spool{ctx: ctx, file: file, buffer: make([]byte, copyBufferSize)}
	return &Editor{ctx: ctx, fs: fs, tree: t, spool: s}, nil
}

// Add puts a tar entry in the file system, following symbolic links in its
// parents and making the parents that are missing. It replaces whatever has the
// name, except that a directory stays and only takes the attributes of another.
// Modification times are clamped to the file system's Time. Content is read
// only for a regular file, and must have h.Size bytes. That of a pack is not
// read, and the pack must stay open for as long as the file system is in use.
func (e *Editor) Add(h *tar.Header, content io.Reader) error {
	return e.do(h.Name, func() error {
		return e.add(h, func(n *node) (err error) {
			if n.packed = packedIn(content, n.size); n.packed != nil {
				e.packed = append(e.packed, n)
			} else {
				n.content, err = e.spool.copy(content, n.size)
			}
			return err
		})
	})
}

// AddFile is Add for a regular file whose content and size are those of a file
// on this machine. That file may be removed, but not changed, before Close.
func (e *Editor) AddFile(h *tar.Header, hostPath string) error {
	return e.do(h.Name, func() error {
		info, err := os.Stat(hostPath)
		if err != nil {
			return err
		}
		if !info.Mode().IsRegular() {
			return fmt.Errorf("%s is not a regular file", hostPath)
		}
		sized := *h
		sized.Size = info.Size()
		return e.add(&sized, func(n *node) (err error) {
			n.content, err = e.spool.borrow(hostPath, n.size)
			return err
		})
	})
}

// Close makes the changes. If it fails, the file system is no longer of use.
// After the first Close or Discard, both do nothing.
func (e *Editor) Close() error {
	if e.tree == nil {
		return nil
	}
	defer e.Discard()
	if err := e.apply(); err != nil {
		return err
	}
	return explainHostFull(e.tree.file.Close())
}

// Discard drops the changes and leaves the file system as it was.
func (e *Editor) Discard() {
	if e.tree != nil {
		e.tree.file.Close()
		e.spool.close()
		e.tree = nil
	}
}

func (e *Editor) do(name string, change func() error) error {
	err := context.Cause(e.ctx)
	if e.tree == nil {
		err = iofs.ErrClosed
	}
	if err == nil {
		err = explainHostFull(change())
	}
	if err != nil {
		return fmt.Errorf("add %.300q: %w", name, err)
	}
	return nil
}

func (e *Editor) add(h *tar.Header, keepContent func(*node) error) error {
	if h.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	n, err := e.nodeFor(h)
	if err != nil {
		return err
	}
	dir, name, err := e.locate(h.Name, func() *node {
		return &node{attributes: attributes{mode: typeDir | 0o755, mtime: e.fs.Time}, newAttributes: true}
	})
	if err != nil {
		return err
	}
	old := dir.children[name]
	if name == "." {
		old = dir
	}
	if old != nil && old.is(typeDir) {
		if !n.is(typeDir) {
			return errors.New("a directory has that name")
		}
		old.attributes, old.newAttributes = n.attributes, true
		return nil
	}
	if n.is(typeRegular) && h.Typeflag != tar.TypeLink {
		if n.size > e.tree.size() {
			return fmt.Errorf("%w: the file alone has %d MiB", ErrFull, n.size>>20)
		}
		if err := keepContent(n); err != nil {
			return err
		}
	}
	dir.unlink(name)
	dir.children[name] = n
	n.links++
	n.newLinkage = true
	return nil
}

// nodeFor returns a new node, or for a hard link the one that it names.
func (e *Editor) nodeFor(h *tar.Header) (*node, error) {
	if h.Typeflag != tar.TypeLink {
		a, err := attributesOf(h, e.fs.Time)
		return &node{attributes: a, newAttributes: true}, err
	}
	dir, name, err := e.locate(h.Linkname, nil)
	if err == nil {
		switch n := dir.children[name]; {
		case n == nil:
			err = iofs.ErrNotExist
		case n.is(typeDir):
			err = errors.New("it is a directory")
		case n.links >= maxLinks:
			err = errors.New("it has too many links")
		default:
			return n, nil
		}
	}
	return nil, fmt.Errorf("hard link to %.300q: %w", h.Linkname, err)
}

// locate returns the directory that holds a path's last name, and that name. For the root, that is ".".
func (e *Editor) locate(p string, makeDir func() *node) (dir *node, name string, err error) {
	if len(p) > maxPath {
		return nil, "", fmt.Errorf("the path is longer than %d bytes", maxPath)
	}
	for name := range strings.SplitSeq(p, "/") {
		if err := checkName(name); err != nil {
			return nil, "", err
		}
	}
	p = path.Clean(strings.TrimLeft(p, "/"))
	if p == ".." || strings.HasPrefix(p, "../") {
		return nil, "", errors.New("the path escapes from the file system through '..'")
	}
	parent, name := path.Split(p)
	dir, err = e.tree.resolve(parent, makeDir)
	return dir, name, err
}

func (n *node) unlink(name string) {
	if child := n.children[name]; child != nil {
		delete(n.children, name)
		child.links--
		child.newLinkage = true
	}
}

// apply has debugfs allocate, and then fills in what it allocated.
func (e *Editor) apply() error {
	s, err := plan(e.tree.root)
	if err != nil {
		return err
	}
	for _, n := range s.freed {
		if err := e.wipe(n); err != nil {
			return explainHostFull(err)
		}
	}
	if err := e.fs.debug(e.ctx, e.tree.file, s); err != nil {
		return err
	}
	if err := e.place(); err != nil {
		return explainHostFull(err)
	}
	return explainHostFull(e.fill(e.tree.root, rootInode, "/"))
}

// wipe zeroes a removed file's content, so that the image neither reveals nor carries it.
func (e *Editor) wipe(n *node) error {
	if block := n.stored.xattrBlock(); block != 0 {
		header, err := e.tree.read(block, 0, 8)
		if err != nil {
			return err
		}
		if users := le32(header, 4); users > 1 { // only Linux shares them
			return fmt.Errorf("cannot remove inode %d: it shares its extended attributes with another", n.stored.number)
		}
	}
	if !n.is(typeRegular) {
		return nil
	}
	extents, err := n.stored.extents()
	if err != nil {
		return err
	}
	for _, x := range extents {
		if err := e.fs.Overlay.Settle(e.tree.file, x.offset, x.size); err != nil {
			return err
		}
	}
	return e.writeExtents(extents, strings.NewReader(""), 0)
}

// fill writes what changed in a node, which has the given inode, and under it.
func (e *Editor) fill(n *node, number int64, path string) error {
	if !n.newAttributes && !n.newLinkage && len(n.children) == 0 {
		return nil
	}
	in, err := e.tree.inode(number)
	if err == nil && (n.newAttributes || n.newLinkage) {
		err = e.fillInode(n, in)
	}
	var entries map[string]int64
	if err == nil && len(n.children) > 0 {
		entries, err = in.entries()
	}
	if err != nil {
		return fmt.Errorf("write %q: %w", path, err)
	}
	for _, name := range sortedNames(n.children) {
		if entries[name] == 0 {
			return fmt.Errorf("debugfs did not make %q in %q", name, path)
		}
		if err := e.fill(n.children[name], entries[name], strings.TrimSuffix(path, "/")+"/"+name); err != nil {
			return err
		}
	}
	return context.Cause(e.ctx)
}

func (e *Editor) fillInode(n *node, in *inode) error {
	if le16(in.raw, atMode)&typeMask != n.mode&typeMask {
		return errors.New("debugfs made a file of another type")
	}
	if n.content != nil {
		if err := e.fillContent(n, in); err != nil {
			return err
		}
	}
	if n.packed != nil {
		if err := n.packed.mapTo(in); err != nil {
			return err
		}
	}
	if n.newAttributes {
		in.setAttributes(n.attributes, e.fs.Time)
	}
	if !n.is(typeDir) {
		put16(in.raw, atLinks, n.links)
	}
	n.content, n.packed, n.newAttributes, n.newLinkage = nil, nil, false, false // its other names need nothing
	return in.save()
}

func (e *Editor) fillContent(n *node, in *inode) error {
	if err := in.markWritten(); err != nil {
		return err
	}
	extents, err := in.extents()
	if err != nil {
		return err
	}
	var allocated int64
	for _, x := range extents {
		allocated += x.size
	}
	if allocated < n.size {
		return fmt.Errorf("%w: no free blocks", ErrFull)
	}
	return e.writeExtents(extents, n.content, n.size)
}

// writeExtents fills extents with size bytes of content, and then with zeros.
func (e *Editor) writeExtents(extents []extent, content io.ReaderAt, size int64) error {
	for _, x := range extents {
		for done := int64(0); done < x.size; done += copyBufferSize {
			if err := context.Cause(e.ctx); err != nil {
				return err
			}
			chunk := e.spool.buffer[:min(copyBufferSize, x.size-done)]
			data := chunk[:min(int64(len(chunk)), max(0, size-x.start-done))]
			if n, err := content.ReadAt(data, x.start+done); n < len(data) {
				return fmt.Errorf("its source changed or cannot be read: %w", err)
			}
			clear(chunk[len(data):])
			if _, err := e.tree.file.WriteAt(chunk, x.offset+done); err != nil {
				return err
			}
		}
	}
	return nil
}

const copyBufferSize = 256 << 10

// spool holds the content of new files until they have blocks.
type spool struct {
	ctx      context.Context
	file     *os.File
	size     int64
	buffer   []byte
	borrowed []*os.File
}

// copy keeps content, which must have exactly size bytes.
func (s *spool) copy(content io.Reader, size int64) (io.ReaderAt, error) {
	if content == nil {
		content = strings.NewReader("")
	}
	start := s.size
	n, err := io.CopyBuffer(s, io.LimitReader(content, size+1), s.buffer)
	switch {
	case err != nil:
		return nil, err
	case n != size:
		return nil, fmt.Errorf("the content does not have the %d bytes that its header states", size)
	}
	return io.NewSectionReader(s.file, start, size), nil
}

// borrow keeps a large file open in place of a copy. Small ones are copied,
// because there may be more of them than a process can have open.
func (s *spool) borrow(path string, size int64) (io.ReaderAt, error) {
	const large, maxOpen = 1 << 20, 256
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if size < large || len(s.borrowed) == maxOpen {
		defer file.Close()
		return s.copy(file, size)
	}
	s.borrowed = append(s.borrowed, file)
	return file, nil
}

func (s *spool) Write(p []byte) (int, error) {
	if err := context.Cause(s.ctx); err != nil {
		return 0, err
	}
	n, err := s.file.WriteAt(p, s.size)
	s.size += int64(n)
	return n, err
}

func (s *spool) close() {
	s.file.Close()
	for _, file := range s.borrowed {
		file.Close()
	}
}
