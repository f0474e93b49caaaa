package migrate

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/nodekiln/nodekiln/internal/base/textfile"
)

// Limits, far above any real folder.
const (
	maxFile   = 1 << 20
	maxFiles  = 500
	maxTokens = 20_000 // of HCL, whose parser recurses with no limit of its own
)

// variable is a value, with the file that set it.
type variable struct {
	value, file string
	complex     bool // a list, a map or an expression, so it has no value
}

type variables map[string]variable

type file struct {
	name string
	variables
}

var varFile = regexp.MustCompile(`(?i)(\.auto)?(\.pkrvars)?\.json$|(\.auto)?\.pkrvars\.hcl$`)

func (m *migration) read(path string) (files []file, err error) {
	dir, names, err := m.list(path)
	if err != nil {
		return nil, err
	}
	if len(names) > maxFiles {
		return nil, fmt.Errorf("%s has more than %d variable files; is this the right folder?", dir, maxFiles)
	}
	for _, name := range names {
		path := filepath.Join(dir, name)
		text, err := textfile.Read(path, maxFile)
		if err != nil {
			return nil, err
		}
		parse := parseJSON
		if strings.EqualFold(filepath.Ext(name), ".hcl") {
			parse = parseHCL
		}
		read, err := parse(text)
		if err != nil {
			return nil, fmt.Errorf("%s:%w", path, err)
		}
		f := file{printable(name), variables{}}
		for _, key := range sortedKeys(read) {
			v, usual := read[key], printable(strings.ToLower(strings.TrimSpace(key)))
			v.value, v.file = strings.TrimSpace(v.value), f.name
			if other, seen := f.variables[usual]; seen && other != v {
				return nil, fmt.Errorf("%s: %s is set twice, in different spellings; keep one", path, usual)
			}
			f.variables[usual] = v
		}
		files, m.Files = append(files, f), append(m.Files, path)
	}
	return files, nil
}

// list also takes the top of a checkout of OSISM's repository or of image-builder.
func (m *migration) list(path string) (dir string, names []string, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", nil, err
	}
	if !info.IsDir() {
		return filepath.Dir(path), []string{filepath.Base(path)}, nil
	}
	dir = path
	for _, usual := range []string{"overrides", "images/capi/packer/config", "packer/config"} {
		if info, err := os.Stat(filepath.Join(path, usual)); err == nil && info.IsDir() {
			dir = filepath.Join(path, usual)
			m.assume("the variable files are those in " + dir)
			break
		}
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		switch name := entry.Name(); {
		case strings.HasPrefix(name, ".") || name == "versions.schema.json":
		case entry.IsDir():
			m.omit(printable(name)+"/", "", "folders within the folder are not read")
		case varFile.MatchString(name):
			names = append(names, name)
		default:
			m.omit(printable(name), "", "not a .json or .pkrvars.hcl file")
		}
	}
	return dir, names, err
}

// printable keeps a name from steering the terminal.
func printable(name string) string {
	quoted := strconv.Quote(name)
	return quoted[1 : len(quoted)-1]
}

// parseJSON's errors start with a line number, as parseHCL's do.
func parseJSON(text []byte) (variables, error) {
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, errors.New("1: the file is empty; remove it, or write {} in it")
	}
	var raw map[string]json.RawMessage
	err := json.Unmarshal(text, &raw)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("%d: not valid JSON: %w; look for a comment, or a comma or quote too many or too few",
			1+bytes.Count(text[:syntax.Offset], []byte("\n")), err)
	}
	if err != nil {
		return nil, errors.New(`1: not a variable file, which is one object such as ` +
			`{"kubernetes_semver": "v1.35.6"}; move it out of the folder`)
	}
	read := variables{}
	for name, value := range raw {
		read[name] = literal(string(value))
	}
	return read, nil
}

// literal reads a string, number, truth value or null, which JSON and HCL write alike.
func literal(text string) (v variable) {
	switch {
	case json.Unmarshal([]byte(text), &v.value) == nil:
	case json.Valid([]byte(text)) && !strings.ContainsAny(text, "[{"):
		v.value = text
	default:
		v.complex = true
	}
	return v
}

// parseHCL evaluates nothing: in a variable file, only a literal is of use to us.
func parseHCL(text []byte) (variables, error) {
	// Text pasted from a web page has no-break spaces.
	text = append(bytes.TrimRight(bytes.ReplaceAll(text, []byte("\u00a0"), []byte(" ")), "\n"), '\n')
	if tokens, _ := hclsyntax.LexConfig(text, "", hcl.InitialPos); len(tokens) > maxTokens {
		return nil, fmt.Errorf("1: more than %d words and signs; is this the right file?", maxTokens)
	}
	parsed, problems := hclsyntax.ParseConfig(text, "", hcl.InitialPos)
	attributes, blocks := parsed.Body.JustAttributes()
	if problems = append(problems, blocks...); problems.HasErrors() {
		line := min(problems[0].Subject.Start.Line, bytes.Count(text, []byte("\n")))
		// Only the summary is shown, since the detail can quote a password.
		return nil, fmt.Errorf("%d: expected `name = value` (%s); check its quotes and brackets",
			line, problems[0].Summary)
	}
	read := variables{}
	for name, a := range attributes {
		read[name] = literal(string(a.Expr.Range().SliceBytes(text)))
	}
	return read, nil
}

var userVariable = regexp.MustCompile("{{\\s*user\\s+`(\\w+)`\\s*}}")

// get fills in references to other variables, one level deep. Other templates stay as they are.
func (vs variables) get(name string) string {
	const most = 16 // so that a file of references cannot multiply itself
	value := vs[name].value
	for _, reference := range userVariable.FindAllStringSubmatch(value, most) {
		if v, set := vs[reference[1]]; set {
			value = strings.Replace(value, reference[0], v.value, 1)
		}
	}
	return value
}

// isPlain says whether a value is text, with no template left in it.
func (vs variables) isPlain(name string) bool {
	return !vs[name].complex && !strings.Contains(vs.get(name), "{{") && !strings.Contains(vs.get(name), "${")
}

// unset says whether a variable asks for nothing.
func (vs variables) unset(name string) bool {
	return !vs[name].complex && (vs[name].value == "" || strings.EqualFold(vs[name].value, "false"))
}
