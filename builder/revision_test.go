package builder

import (
	"bytes"
	"crypto/sha256"
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/printer"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/nodekiln/nodekiln/test/expect"
)

var update = flag.Bool("update", false, "rewrite revision.go")

const module = "github.com/nodekiln/nodekiln/"

// shapingCode is the packages that Revision counts. The lists name files or declarations.
var shapingCode = map[string]struct{ only, except []string }{
	// builder.go and describe.go keep the records, and check.go can only refuse.
	"builder":                   {except: []string{"builder.go", "describe.go", "check.go", "revision.go", "CachedSystem", "CachedSystems", "Remove"}},
	"internal/base/arch":        {},
	"internal/base/sandbox":     {except: []string{"run_other.go", "unavailable", "Ask", "answer", "Write", "relay"}},
	"internal/build/imagestore": {},
	"internal/client/fetch":     {only: []string{"Image", "document"}}, // what containerd is told of an image
	"internal/disk/archive":     {},
	"internal/disk/diskimage":   {except: []string{"check.go", "diff.go", "Amend", "CanAmend", "CanExpand", "Convert", "compress"}},
	"internal/disk/ext4":        {except: []string{"AddFiles"}},
	"internal/disk/pack":        {except: []string{"folder.go"}},
	"internal/disk/qcow2":       {},
	"internal/distro/installed": {except: []string{"lists.go", "SandboxImage", "sandboxSetting"}},
	"internal/distro/leftover":  {},
	"internal/image/oci":        {except: []string{"WriteArchive", "addText", "addFile", "add"}},
}

// shapingModules count by their versions: another release may compress, or lay out a database, differently.
var shapingModules = []string{"github.com/klauspost/compress", "go.etcd.io/bbolt"}

// notShaping is all else that the counted code may use, beside Go's own library.
var notShaping = map[string]string{
	module + "internal/base/host":      "starts programs, whose arguments and environment are counted",
	module + "internal/base/progress":  "only prints",
	module + "internal/base/scratch":   "work folders and locks",
	module + "internal/base/slice":     "as fixed in its meaning as Go's own slices",
	module + "internal/base/textfile":  "what it reads enters the key by its digest",
	module + "internal/base/transport": "passes bytes on",
	module + "internal/distro/apt":     "the key that it reads enters the key by its digest",
	module + "internal/image/artifact": "records, and SHA-256",
	module + "internal/input/catalog":  "its settings enter the key",
	module + "internal/input/lock":     "its inputs enter the key, and TestTheSeedOfUUIDsStays pins their form",
	module + "manifests":               "node/ is counted, and an image's OS and CPU flags enter its key",

	"github.com/google/go-containerregistry": "the types of OCI's specification",
	"github.com/google/uuid":                 "RFC 9562's version 5",
	"github.com/opencontainers/go-digest":    "SHA-256",
	"github.com/opencontainers/image-spec":   "chain IDs, which the specification fixes",
	"github.com/zeebo/xxh3":                  "a pack's seal, which stays in the cache",
	"golang.org/x/sync":                      "no result depends on the order of work",
	"golang.org/x/sys":                       "system calls",
}

// source is what of the repository's files can shape a disk.
type source struct {
	parts []string        // in no order, so that moving code changes nothing
	uses  map[string]bool // import paths
	named map[string]bool // the entries of shapingCode's lists that were met
}

func readSource(t *testing.T, repository fs.FS) source {
	t.Helper()
	s := source{uses: map[string]bool{}, named: map[string]bool{}}
	for dir := range shapingCode {
		files, _ := fs.Glob(repository, dir+"/*.go")
		if len(files) == 0 {
			t.Fatalf("%s has no Go files; say in shapingCode where they went", dir)
		}
		for _, name := range files {
			if !strings.HasSuffix(name, "_test.go") {
				s.addCode(t, name, contentOf(t, repository, name))
			}
		}
	}
	for _, dir := range []string{"builder/scripts", "manifests/node"} {
		expect.OK(t, fs.WalkDir(repository, dir, func(name string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				text := contentOf(t, repository, name)
				if dir == "builder/scripts" && !strings.Contains(text, "<<") { // a node's files keep their comments
					text = regexp.MustCompile(`(?m)^[ \t]*(#.*)?\n`).ReplaceAllString(text, "")
				}
				s.parts = append(s.parts, strings.TrimPrefix(name, dir)+"\n"+text)
			}
			return err
		}))
	}
	for _, name := range shapingModules {
		required := regexp.MustCompile(regexp.QuoteMeta(name) + ` v\S+`).FindString(contentOf(t, repository, "go.mod"))
		if required == "" {
			t.Fatalf("go.mod lacks %s", name)
		}
		s.parts = append(s.parts, required)
	}
	return s
}

func (s source) revision() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", slices.Sorted(slices.Values(s.parts))))
	return fmt.Sprintf("%x", sum[:8])
}

func contentOf(t *testing.T, repository fs.FS, name string) string {
	t.Helper()
	text, err := fs.ReadFile(repository, name)
	expect.OK(t, err)
	return string(text)
}

// addCode adds a file's declarations, without their comments, layout and messages.
func (s *source) addCode(t *testing.T, name, text string) {
	file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.SkipObjectResolution)
	expect.OK(t, err)
	imports := map[string]string{}
	for _, spec := range file.Imports {
		imported := strings.Trim(spec.Path.Value, `"`)
		as := strings.TrimPrefix(path.Base(regexp.MustCompile(`[/.]v\d+$`).ReplaceAllString(imported, "")), "go-")
		if spec.Name != nil {
			as = spec.Name.Name
		}
		if as != "_" && !strings.Contains(text, as+".") {
			t.Fatalf("%s: give the import of %s a name", name, imported)
		}
		imports[as] = imported
	}
	for _, decl := range file.Decls {
		if !s.counts(name, decl) {
			continue
		}
		ast.Inspect(decl, dropMessages)
		ast.Inspect(decl, func(node ast.Node) bool {
			if selector, ok := node.(*ast.SelectorExpr); ok {
				if id, ok := selector.X.(*ast.Ident); ok && imports[id.Name] != "" {
					imported := imports[id.Name]
					if s.uses[imported] = true; !strings.HasPrefix(imported, module) {
						id.Name = imported // one gzip is not another
					}
				}
			}
			return true
		})
		var printed bytes.Buffer
		expect.OK(t, printer.Fprint(&printed, token.NewFileSet(), decl))
		s.parts = append(s.parts, printed.String())
	}
}

func (s *source) counts(file string, decl ast.Decl) bool {
	var name string
	switch decl := decl.(type) {
	case *ast.FuncDecl:
		name = decl.Name.Name
	case *ast.GenDecl:
		switch spec := decl.Specs[0].(type) {
		case *ast.ImportSpec:
			return false
		case *ast.TypeSpec:
			name = spec.Name.Name
		case *ast.ValueSpec:
			name = spec.Names[0].Name
		}
	}
	dir, base := path.Dir(file), path.Base(file)
	s.named[dir+" "+name], s.named[dir+" "+base] = true, true
	has := func(list []string) bool { return slices.Contains(list, name) || slices.Contains(list, base) }
	return !has(shapingCode[dir].except) && (shapingCode[dir].only == nil || has(shapingCode[dir].only))
}

func callee(node ast.Node) string {
	if statement, ok := node.(*ast.ExprStmt); ok {
		node = statement.X
	}
	var name strings.Builder
	if call, ok := node.(*ast.CallExpr); ok {
		_ = printer.Fprint(&name, token.NewFileSet(), call.Fun)
	}
	return name.String()
}

// dropMessages takes out what is only said to the user.
func dropMessages(node ast.Node) bool {
	prints := func(s ast.Stmt) bool {
		return slices.Contains([]string{"progress.Infof", "progress.Noticef", "progress.Warnf"}, callee(s))
	}
	switch node := node.(type) {
	case *ast.BlockStmt:
		node.List = slices.DeleteFunc(node.List, prints)
	case *ast.CaseClause:
		node.Body = slices.DeleteFunc(node.Body, prints)
	case *ast.CallExpr:
		switch callee(node) {
		case "errors.New", "fmt.Errorf", "damaged", "progress.Start":
			*node = ast.CallExpr{Fun: ast.NewIdent("message")}
		case "progress.Step", "kind": // the latter is leftover's, and begins with the harm and its description
			node.Args = node.Args[2:]
		}
	}
	return true
}

func TestRevisionIsCurrent(t *testing.T) {
	want := readSource(t, os.DirFS("..")).revision()
	if *update {
		text := strings.Replace(contentOf(t, os.DirFS("."), "revision.go"), `"`+Revision+`"`, `"`+want+`"`, 1)
		expect.OK(t, os.WriteFile("revision.go", []byte(text), 0o644))
	} else if Revision != want {
		t.Error("code that shapes disks has changed, so every site will build its images again. " +
			"Run `go test ./builder -run Revision -update`, and say so in the changelog")
	}
}

// unclassified lists what the counted code uses, and is neither counted nor known not to shape a disk.
func (s source) unclassified() []string {
	known := slices.AppendSeq(slices.Clone(shapingModules), maps.Keys(notShaping))
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.uses)), func(imported string) bool {
		_, counted := shapingCode[strings.TrimPrefix(imported, module)]
		host, _, _ := strings.Cut(imported, "/")
		return counted || !strings.Contains(host, ".") || slices.ContainsFunc(known, func(name string) bool {
			return imported == name || !strings.HasPrefix(name, module) && strings.HasPrefix(imported, name+"/")
		})
	})
}

func TestRevisionAccountsForEveryImport(t *testing.T) {
	s := readSource(t, os.DirFS(".."))
	for _, imported := range s.unclassified() {
		t.Errorf("code that shapes disks uses %s; add it to shapingCode or shapingModules, or say in notShaping why not", imported)
	}
	for dir, lists := range shapingCode {
		for _, name := range slices.Concat(lists.only, lists.except) {
			if !s.named[dir+" "+name] {
				t.Errorf("%s has no %s any more; correct shapingCode", dir, name)
			}
		}
	}
}

func TestRevisionFollowsOnlyWhatShapesADisk(t *testing.T) {
	repository, original := os.DirFS(".."), fstest.MapFS{}
	for _, top := range slices.AppendSeq([]string{"go.mod", "manifests/node"}, maps.Keys(shapingCode)) {
		expect.OK(t, fs.WalkDir(repository, top, func(name string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				original[name] = &fstest.MapFile{Data: []byte(contentOf(t, repository, name))}
			}
			return err
		}))
	}
	edited := func(file, old, replacement string) source {
		text := string(original[file].Data)
		if !strings.Contains(text, old) {
			t.Fatalf("%s has no %q", file, old)
		}
		changed := maps.Clone(original)
		changed[file] = &fstest.MapFile{Data: []byte(strings.Replace(text, old, replacement, 1))}
		return readSource(t, changed)
	}
	before := readSource(t, original).revision()
	for what, c := range map[string]struct {
		file, old, replacement string
		shapes                 bool
	}{
		"a comment":               {"builder/disk.go", "// The disk has", "// Every disk has", false},
		"a wrapped line":          {"builder/disk.go", `"sfdisk", "--quiet",`, "\"sfdisk\",\n\n\"--quiet\",", false},
		"a reworded error":        {"builder/rootfs.go", `errors.New("the image has no kernel in /boot")`, `fmt.Errorf("%s has no kernel", j.Name)`, false},
		"a reworded step":         {"builder/node.go", `"add Kubernetes"`, `"install Kubernetes"`, false},
		"a new progress line":     {"builder/node.go", "\tdata.Kernel =", "progress.Infof(ctx, \"hi\")\ndata.Kernel =", false},
		"a leftover's wording":    {"internal/distro/leftover/leftover.go", "scratch files are left", "there are scratch files", false},
		"a script's comment":      {"builder/scripts/finish.sh", "# Makes", "# This makes", false},
		"another module":          {"go.mod", "github.com/spf13/cobra v", "github.com/spf13/cobra v9", false},
		"the builder's logic":     {"builder/disk.go", "rootOffset = 128", "rootOffset = 256", true},
		"an argument of a tool":   {"builder/disk.go", `"--invariant", `, "", true},
		"the work of a step":      {"builder/node.go", "return j.addKubernetes(ctx, sys.root, data)", "return nil", true},
		"a slice's bounds":        {"builder/disk.go", "id[:4]", "id[4:]", true},
		"how base disks are read": {"internal/disk/diskimage/diskimage.go", "/grub/grub.cfg", "/grub2/grub.cfg", true},
		"a leftover's path":       {"internal/distro/leftover/leftover.go", `"/swapfile"`, `"/swap"`, true},
		"another compressor":      {"internal/disk/qcow2/compression.go", "github.com/klauspost/compress/flate", "compress/flate", true},
		"its next release":        {"go.mod", "github.com/klauspost/compress v", "github.com/klauspost/compress v9", true},
		"a script":                {"builder/scripts/finish.sh", "set -eu", "set -eu\nrm /etc/motd", true},
		"a node's file":           {"manifests/node/system/etc/hostname", "\n", "2\n", true},
	} {
		expect.Equal(t, what+" changes the revision", edited(c.file, c.old, c.replacement).revision() != before, c.shapes)
	}

	moved := maps.Clone(original)
	moved["builder/partitions.go"] = moved["builder/disk.go"]
	delete(moved, "builder/disk.go")
	expect.Equal(t, "the revision after a move", readSource(t, moved).revision(), before)

	foreign := edited("builder/recipe.go", "github.com/google/uuid", "example.org/uuid")
	expect.Equal(t, "a new module", foreign.unclassified(), []string{"example.org/uuid"})
}
