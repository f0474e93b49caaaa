package ext4

import (
	"context"
	"fmt"
	iofs "io/fs"
	"os"
	"path"
	"strings"
)

// maxLine is the longest command that debugfs reads whole. It would take the
// rest of a longer one for the next command.
const maxLine = 8190

// script is the debugfs commands that give a tree its names, inodes, blocks and
// extended attributes. Names start with "./", so that none is taken for an
// option or an inode number.
type script struct {
	text    strings.Builder
	files   map[string]string // values of extended attributes, by the name that commands use
	freed   []*node           // stored files that lose their last name
	created map[*node]string  // each new file's first path
	err     error
}

// plan compares a tree with what is stored. Removals come first, to make room.
func plan(root *node) (*script, error) {
	s := &script{files: map[string]string{}, created: map[*node]string{}}
	s.removeUnder(root, map[*node]bool{})
	s.run("cd", "/")
	s.setXattrs(root, ".")
	s.createUnder(root, "/")
	return s, s.err
}

func (s *script) run(command string, args ...any) {
	line := command
	for _, arg := range args {
		line += ` "` + strings.ReplaceAll(fmt.Sprint(arg), `"`, `""`) + `"`
	}
	if s.err == nil && (len(line) > maxLine || strings.ContainsAny(line, lineBreaks)) {
		s.err = fmt.Errorf("a name is too long for debugfs, or has a line break: %.300q", line)
	}
	s.text.WriteString(line + "\n")
}

func (in *inode) reference() string { return fmt.Sprintf("<%d>", in.number) }

func (s *script) removeUnder(dir *node, freed map[*node]bool) {
	for _, name := range sortedNames(dir.storedChildren) {
		n := dir.storedChildren[name]
		if n == dir.children[name] {
			s.removeUnder(n, freed)
			continue
		}
		s.run("cd", dir.stored.reference())
		s.run("unlink", "./"+name)
		if n.links == 0 && !freed[n] {
			freed[n] = true
			s.free(n)
		}
	}
}

func (s *script) free(n *node) {
	s.freed = append(s.freed, n)
	file := n.stored.reference()
	s.run("set_inode_field", file, "file_acl", 0)
	s.run("set_inode_field", file, "links_count", 0)
	s.run("kill_file", file)
	// No command frees a block of extended attributes, so pass it off as the dead inode's content.
	if block := n.stored.xattrBlock(); block != 0 {
		s.run("set_inode_field", file, "flags", 0)
		s.run("set_inode_field", file, "block[0]", block)
		s.run("punch", file, 0, 0)
	}
}

// createUnder starts and ends in dir.
func (s *script) createUnder(dir *node, path string) {
	for _, name := range sortedNames(dir.children) {
		n := dir.children[name]
		switch first, made := s.created[n]; {
		case n == dir.storedChildren[name]:
			s.setXattrs(n, n.stored.reference())
		case n.stored != nil:
			s.link(n.stored.reference(), name)
		case made:
			s.link(first, name)
		default:
			s.created[n] = path + name
			s.create(n, name)
			s.setXattrs(n, "./"+name)
		}
		if len(n.children) > 0 {
			s.run("cd", inodeOrName(n, name))
			s.createUnder(n, path+name+"/")
			s.run("cd", "..")
		}
	}
}

func inodeOrName(n *node, name string) string {
	if n.stored != nil {
		return n.stored.reference()
	}
	return "./" + name
}

func (s *script) create(n *node, name string) {
	switch n.mode & typeMask {
	case typeDir:
		s.run("mkdir", "./"+name)
	case typeSymlink:
		s.run("symlink", "./"+name, n.target)
	case typeChar: // mknod takes its name literally
		s.run("mknod", name, "c", n.major, n.minor)
	case typeBlock:
		s.run("mknod", name, "b", n.major, n.minor)
	case typeFifo:
		s.run("mknod", name, "p")
	case typeRegular:
		s.run("write", "/dev/null", "./"+name)
		if n.size > 0 && n.packed == nil {
			s.run("fallocate", "./"+name, 0, (n.size-1)/blockSize)
		}
	}
}

// link makes room with a placeholder, since ln does not enlarge a full directory.
func (s *script) link(file, name string) {
	s.run("mknod", name, "p")
	s.run("rm", "./"+name)
	s.run("ln", file, "./"+name)
}

func (s *script) setXattrs(n *node, file string) {
	if !n.newAttributes {
		return
	}
	for _, name := range n.storedXattrs {
		s.run("ea_rm", file, name)
	}
	for _, name := range sortedNames(n.xattrs) {
		value := fmt.Sprint("value", len(s.files))
		s.files[value] = n.xattrs[name]
		s.run("ea_set", "-f", value, file, name)
	}
}

// File is a small file of root's.
type File struct {
	Path    string // absolute
	Mode    iofs.FileMode
	Content string
}

// AddFiles adds new files, and the folders that they lack. Unlike an Editor, it works on any file system.
func (fs FS) AddFiles(ctx context.Context, files ...File) error {
	if err := fs.checkTime(); err != nil {
		return err
	}
	t, err := openTree(fs, os.O_RDWR)
	if err != nil {
		return err
	}
	defer t.file.Close()
	s, made := &script{files: map[string]string{}}, map[string]bool{}
	var makeDir func(dir string)
	makeDir = func(dir string) {
		if _, err := t.resolve(dir, nil); absent(err) && !made[dir] {
			makeDir(path.Dir(dir))
			s.run("cd", path.Dir(dir))
			s.run("mkdir", "./"+path.Base(dir))
			made[dir] = true
		}
	}
	for i, file := range files {
		if _, err := t.resolve(file.Path, nil); err == nil {
			return fmt.Errorf("add %q: %w", file.Path, iofs.ErrExist)
		}
		source, name := fmt.Sprint("file", i), "./"+path.Base(file.Path)
		s.files[source] = file.Content
		makeDir(path.Dir(file.Path))
		s.run("cd", path.Dir(file.Path))
		s.run("write", source, name)
		s.run("set_inode_field", name, "mode", fmt.Sprintf("0%o", typeRegular|int64(file.Mode.Perm())))
	}
	if s.err != nil {
		return s.err
	}
	return fs.debug(ctx, t.file, s)
}
