package ext4

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/transport"
)

// node is a file of any type, as stored or as an Editor means it to be.
type node struct {
	attributes
	stored       *inode // nil for a new one
	storedXattrs []string
	links        int64 // kept up to date for all but directories

	// Of a directory, once listed.
	children, storedChildren map[string]*node

	// Left for Close to write.
	content                   io.ReaderAt
	packed                    *packed // in place of content
	newAttributes, newLinkage bool
}

func (n *node) is(fileType int64) bool { return n.mode&typeMask == fileType }

func sortedNames[T any](m map[string]T) []string { return slices.Sorted(maps.Keys(m)) }

// tree is a volume's files. It reads a directory when it is first needed.
type tree struct {
	*volume
	root  *node
	nodes map[int64]*node // by inode number, so that hard links share one
}

func openTree(fs FS, flag int) (*tree, error) {
	v, err := openVolume(fs, flag)
	if err != nil {
		return nil, err
	}
	t := &tree{volume: v, nodes: map[int64]*node{}}
	if t.root, err = t.load(rootInode); err == nil && !t.root.is(typeDir) {
		err = damaged("its root is not a directory")
	}
	if err != nil {
		v.file.Close()
		return nil, fmt.Errorf("%s: %w", fs.Path, err)
	}
	return t, nil
}

func (t *tree) load(number int64) (*node, error) {
	if n := t.nodes[number]; n != nil {
		if n.is(typeDir) {
			return nil, damaged("directory %d has two names", number)
		}
		return n, nil
	}
	in, err := t.inode(number)
	if err != nil {
		return nil, err
	}
	n := &node{stored: in, links: le16(in.raw, atLinks)}
	if n.attributes, err = in.attributes(); err != nil {
		return nil, err
	}
	n.storedXattrs = sortedNames(n.xattrs)
	t.nodes[number] = n
	return n, nil
}

// list fills in a directory's children.
func (t *tree) list(dir *node) error {
	if dir.children != nil {
		return nil
	}
	children := map[string]*node{}
	if dir.stored != nil {
		entries, err := dir.stored.entries()
		if err != nil {
			return err
		}
		for name, number := range entries {
			if children[name], err = t.load(number); err != nil {
				return err
			}
		}
	}
	dir.children, dir.storedChildren = children, maps.Clone(children)
	return nil
}

// resolve follows a path and every symbolic link in it, as the kernel would
// with this file system at the root. A directory that it returns is listed. If
// makeDir is not nil, it supplies the directories that are missing.
func (t *tree) resolve(path string, makeDir func() *node) (*node, error) {
	const maxSymlinks = 40
	stack, todo := []*node{t.root}, strings.Split(path, "/")
	for followed := 0; ; {
		here := stack[len(stack)-1]
		if here.is(typeDir) {
			if err := t.list(here); err != nil {
				return nil, err
			}
		} else if len(todo) > 0 {
			return nil, syscall.ENOTDIR
		}
		if len(todo) == 0 {
			return here, nil
		}
		name := todo[0]
		todo = todo[1:]
		switch next := here.children[name]; {
		case name == "" || name == ".":
		case name == "..":
			stack = stack[:max(1, len(stack)-1)]
		case next == nil && makeDir == nil:
			return nil, iofs.ErrNotExist
		case next == nil:
			if err := checkName(name); err != nil { // it may come from a link's target
				return nil, err
			}
			here.children[name] = makeDir()
			stack = append(stack, here.children[name])
		case !next.is(typeSymlink):
			stack = append(stack, next)
		case followed == maxSymlinks:
			return nil, syscall.ELOOP
		default:
			followed++
			if strings.HasPrefix(next.target, "/") {
				stack = stack[:1]
			}
			todo = append(strings.Split(next.target, "/"), todo...)
		}
	}
}

// absent reports whether resolve failed only because nothing is at the path.
func absent(err error) bool {
	return errors.Is(err, iofs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

const (
	paxXattr = "SCHILY.xattr."

	maxName  = 255
	maxPath  = 4095
	maxLinks = 65000
	// maxXattrs is what one block holds between its header and its end mark.
	maxXattrs = blockSize - 32 - 4

	// lineBreaks would end a debugfs command, whatever the quoting.
	lineBreaks = "\n\r\x00"
)

// attributes is all that a file has besides its names and content.
type attributes struct {
	mode, uid, gid int64
	mtime          time.Time
	xattrs         map[string]string
	size           int64  // of a regular file
	target         string // of a symbolic link
	major, minor   int64  // of a device
}

// attributesOf reads a header of anything but a hard link.
func attributesOf(h *tar.Header, now time.Time) (attributes, error) {
	a := attributes{mode: h.Mode & 0o7777, uid: int64(h.Uid), gid: int64(h.Gid), mtime: h.ModTime}
	if a.mtime.IsZero() || a.mtime.After(now) {
		a.mtime = now
	} else if a.mtime.Unix() < math.MinInt32 {
		a.mtime = time.Unix(math.MinInt32, 0)
	}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse, 0:
		a.mode, a.size = a.mode|typeRegular, h.Size
	case tar.TypeDir:
		a.mode |= typeDir
	case tar.TypeSymlink:
		a.mode, a.target = typeSymlink|0o777, h.Linkname
		if a.target == "" || len(a.target) > maxPath || strings.ContainsAny(a.target, lineBreaks) {
			return a, fmt.Errorf("a link's target must have 1 to %d bytes and no line break or NUL", maxPath)
		}
	case tar.TypeChar:
		a.mode, a.major, a.minor = a.mode|typeChar, h.Devmajor, h.Devminor
	case tar.TypeBlock:
		a.mode, a.major, a.minor = a.mode|typeBlock, h.Devmajor, h.Devminor
	case tar.TypeFifo:
		a.mode |= typeFifo
	default:
		return a, fmt.Errorf("unknown tar entry type %q", h.Typeflag)
	}
	switch {
	case a.size < 0:
		return a, fmt.Errorf("size %d is out of range", a.size)
	case uint64(a.uid) >= math.MaxUint32 || uint64(a.gid) >= math.MaxUint32:
		return a, fmt.Errorf("owner %d:%d is out of range", a.uid, a.gid)
	case uint64(a.major) > 0xFFF || uint64(a.minor) > 0xFFFF:
		return a, fmt.Errorf("device number %d:%d is out of range", a.major, a.minor)
	}
	var err error
	a.xattrs, err = xattrsOf(h)
	return a, err
}

// xattrsOf leaves out the attributes that Linux would, such as those of macOS.
func xattrsOf(h *tar.Header) (map[string]string, error) {
	xattrs, total := map[string]string{}, 0
	for key, value := range h.PAXRecords {
		name, ok := strings.CutPrefix(key, paxXattr)
		namespace, rest, _ := strings.Cut(name, ".")
		known := namespace == "user" || namespace == "trusted" || namespace == "security" ||
			name == accessACL || name == defaultACL
		if !ok || !known {
			continue
		}
		if rest == "" || len(name) > maxName || strings.ContainsAny(name, lineBreaks) {
			return nil, fmt.Errorf("%q cannot name an extended attribute", name)
		}
		xattrs[name] = value
		total += 16 + (len(rest)+3)&^3 + (len(value)+3)&^3
	}
	if total > maxXattrs {
		return nil, fmt.Errorf("its extended attributes take %d bytes, and the limit is %d", total, maxXattrs)
	}
	return xattrs, nil
}

var tarTypes = map[int64]byte{
	typeRegular: tar.TypeReg, typeDir: tar.TypeDir, typeSymlink: tar.TypeSymlink,
	typeChar: tar.TypeChar, typeBlock: tar.TypeBlock, typeFifo: tar.TypeFifo,
}

// header is the reverse of attributesOf.
func (a attributes) header(name string) (*tar.Header, error) {
	h := &tar.Header{
		Format: tar.FormatPAX, Name: name, Mode: a.mode &^ typeMask, Uid: int(a.uid), Gid: int(a.gid),
		ModTime: a.mtime, Size: a.size, Linkname: a.target, Devmajor: a.major, Devminor: a.minor,
	}
	if h.Typeflag = tarTypes[a.mode&typeMask]; h.Typeflag == 0 {
		return nil, damaged("%q has no known type", name)
	} else if h.Typeflag == tar.TypeDir {
		h.Name += "/"
	}
	if len(a.xattrs) > 0 {
		h.PAXRecords = map[string]string{}
		for name, value := range a.xattrs {
			h.PAXRecords[paxXattr+name] = value
		}
	}
	return h, nil
}

func checkName(name string) error {
	if len(name) > maxName {
		return fmt.Errorf("a name in the path is longer than %d bytes", maxName)
	}
	if strings.ContainsAny(name, lineBreaks) {
		return errors.New("the path has a line break or NUL in it")
	}
	return nil
}

// maxReadFile keeps ReadFile's memory in bounds. Walk streams files of any size.
const maxReadFile = 256 << 20

// Reader is a file system that is held open, so that many files can be read at once and at any offset.
type Reader struct{ *tree }

// Open returns a Reader, which the caller must Close.
func (fs FS) Open() (Reader, error) {
	t, err := openTree(fs, os.O_RDONLY)
	return Reader{t}, err
}

// Close ends all reading.
func (r Reader) Close() error { return r.file.Close() }

// File returns a regular file's content, following symbolic links. With none, the error is fs.ErrNotExist.
func (r Reader) File(path string) (*io.SectionReader, error) {
	n, err := r.resolve(path, nil)
	switch {
	case absent(err):
		err = iofs.ErrNotExist
	case err == nil && n.is(typeRegular):
		return n.stored.open()
	case err == nil:
		err = errors.New("it is not a regular file")
	}
	return nil, fmt.Errorf("read %q in the image: %w", path, err)
}

// ReadFile returns all that File has.
func (fs FS) ReadFile(ctx context.Context, path string) ([]byte, error) {
	r, err := fs.Open()
	if err != nil {
		return nil, err
	}
	defer r.Close()
	content, err := r.File(path)
	if err != nil {
		return nil, err
	} else if content.Size() > maxReadFile {
		return nil, fmt.Errorf("read %q in the image: it is larger than %d MiB", path, maxReadFile>>20)
	}
	data := make([]byte, content.Size())
	_, err = io.ReadFull(transport.Interruptible(ctx, io.NopCloser(content)), data)
	return data, err
}

// Export writes what Walk visits as a PAX tar archive, with dir in place of the dot that begins each name.
func (fs FS) Export(ctx context.Context, dir string, w io.Writer) error {
	buffered := bufio.NewWriterSize(w, copyBufferSize)
	archive, buffer := tar.NewWriter(buffered), make([]byte, copyBufferSize)
	err := fs.Walk(ctx, func(h *tar.Header, content io.Reader) error {
		if h.Name = dir + h.Name[1:]; h.Typeflag == tar.TypeLink {
			h.Linkname = dir + h.Linkname[1:]
		}
		if err := archive.WriteHeader(h); err != nil {
			return fmt.Errorf("export %q: %w", h.Name, err)
		}
		_, err := io.CopyBuffer(archive, content, buffer)
		return err
	})
	if err != nil {
		return err
	}
	return cmp.Or(archive.Close(), buffered.Flush())
}

// Walk visits everything in an ext2, ext3 or ext4 file system but lost+found
// and sockets: each directory, then its entries in byte order. Names are like
// "./", "./etc/" and "./etc/passwd". A file's later names are hard links to its
// first. Content is empty for all but regular files, and is valid until visit returns.
func (fs FS) Walk(ctx context.Context, visit func(h *tar.Header, content io.Reader) error) error {
	r, err := fs.Open()
	if err != nil {
		return err
	}
	defer r.Close()
	return r.Walk(ctx, func(h *tar.Header, content *io.SectionReader) error {
		return visit(h, transport.Interruptible(ctx, io.NopCloser(content)))
	})
}

// Walk is like FS.Walk, but any goroutine may read the content until Close.
func (r Reader) Walk(ctx context.Context, visit func(*tar.Header, *io.SectionReader) error) error {
	firstName := map[*node]string{}
	var walk func(n *node, path string) error
	walk = func(n *node, path string) error {
		if n.is(typeSocket) || path == "./lost+found" {
			return nil
		}
		h, content, err := r.entry(n, path, firstName)
		if err != nil {
			return fmt.Errorf("read %.300q in the image: %w", path, err)
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := visit(h, content); err != nil {
			return err
		}
		for _, name := range sortedNames(n.children) {
			if err := walk(n.children[name], path+"/"+name); err != nil {
				return err
			}
		}
		return nil
	}
	return walk(r.root, ".")
}

// entry describes a node under one of its names, and lists it if it is a directory.
func (t *tree) entry(n *node, path string, firstName map[*node]string) (*tar.Header, *io.SectionReader, error) {
	if len(path) > len("./")+maxPath {
		return nil, nil, fmt.Errorf("the path is longer than %d bytes", maxPath)
	}
	h, err := n.header(path)
	if err != nil {
		return nil, nil, err
	}
	content := io.NewSectionReader(strings.NewReader(""), 0, 0)
	if first, ok := firstName[n]; ok {
		h.Typeflag, h.Linkname, h.Size, h.PAXRecords = tar.TypeLink, first, 0, nil
		return h, content, nil
	}
	if n.is(typeDir) {
		return h, content, t.list(n)
	}
	if n.links > 1 {
		firstName[n] = path
	}
	if n.is(typeRegular) {
		content, err = n.stored.open()
	}
	return h, content, err
}
