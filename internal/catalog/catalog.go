// Package catalog reads versions.yaml and works out which images it asks for.
//
// The grammar is a table (layout.go, settings.go) of kinds, each of which both
// reads a YAML node and carries its JSON Schema.
package catalog

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"
	"unicode"

	"github.com/nodekiln/nodekiln/internal/textfile"
)

// Catalog is a valid versions.yaml.
type Catalog struct {
	path         string
	series       []*Series
	recipes      []recipe
	variantLines map[string]int
	pathLines    map[string]int
}

// Series is one Kubernetes minor release.
type Series struct {
	Name     string   // 1.35
	Versions []string // oldest first
	Variants []string
	Hold     bool
	EOL      time.Time // zero if the catalog gives none

	line, eolLine int
}

// Load reads a catalog. Its error is an *Invalid with every problem found.
func Load(path string) (*Catalog, error) {
	text, err := readStart(path, maxSize+1)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, invalid(path, "there is no such catalog", initHint+", and --catalog names another")
	case err != nil:
		return nil, invalid(path, "cannot read the catalog: "+cause(err), "give --catalog a readable YAML file")
	}
	return Parse(path, text)
}

func readStart(path string, size int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, size))
}

// Parse is Load for the bytes of a file. The path serves for messages and relative paths.
func Parse(path string, text []byte) (*Catalog, error) {
	if len(text) > maxSize {
		return nil, invalid(path, fmt.Sprintf("larger than the limit of %d MiB", maxSize>>20), "keep long contents in files of their own, and name those with source or script")
	}
	text, err := textfile.Decode(text)
	if err != nil {
		return nil, invalid(path, err.Error(), "")
	}
	c, err := parse(path, text)
	// Text pasted from a web page may even be indented with no-break spaces. They are
	// replaced only if need be, because in a file's content they can be meant.
	if plain := bytes.Map(plainSpace, text); err != nil && !bytes.Equal(plain, text) {
		return parse(path, plain)
	}
	return c, err
}

func plainSpace(r rune) rune {
	switch {
	case unicode.Is(unicode.Zs, r):
		return ' '
	case r == '\u200b' || r == '\ufeff':
		return -1
	}
	return r
}

func parse(path string, text []byte) (*Catalog, error) {
	p := &parser{report{file: path}, map[string]int{}}
	c := &Catalog{path: path, variantLines: map[string]int{}, pathLines: p.pathLines}
	if root := decode(text, &p.report); root != nil {
		doc, _ := layout().read(value{p: p}.child("", root))
		c.resolve(doc, &p.report)
	}
	if err := p.err(); err != nil {
		return nil, err
	}
	return c, nil
}

func invalid(path, message, suggestion string) error {
	return &Invalid{[]Problem{{File: path, Message: message, Suggestion: suggestion}}}
}

// Images returns every image, by version and then by variant, the default first.
func (c *Catalog) Images() []Image { return images(c.recipes) }

func images(recipes []recipe) []Image {
	result := make([]Image, len(recipes))
	for i, r := range recipes {
		result[i] = r.image()
	}
	return result
}

// Series returns the series, oldest first.
func (c *Catalog) Series() []Series {
	result := make([]Series, len(c.series))
	for i, s := range c.series {
		result[i] = *s
		result[i].Versions, result[i].Variants = slices.Clone(s.Versions), slices.Clone(s.Variants)
	}
	return result
}
