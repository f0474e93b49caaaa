package vuln

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/package-url/packageurl-go"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// document is OpenVEX 0.2.0. It has every key of the standard, so that a misspelt one can be refused:
// passing over "subcomponent" would widen an exception to the whole image.
type document struct {
	Context     string      `json:"@context"`
	ID          string      `json:"@id"`
	Author      string      `json:"author"`
	Role        string      `json:"role,omitempty"`
	Timestamp   string      `json:"timestamp"`
	LastUpdated string      `json:"last_updated,omitempty"`
	Version     json.Number `json:"version"`
	Tooling     string      `json:"tooling,omitempty"`
	Supplier    string      `json:"supplier,omitempty"`
	Statements  []statement `json:"statements"`
}

type statement struct {
	ID            string      `json:"@id,omitempty"`
	Version       json.Number `json:"version,omitempty"`
	Vulnerability struct {
		ID          string   `json:"@id,omitempty"`
		Name        string   `json:"name"`
		Description string   `json:"description,omitempty"`
		Aliases     []string `json:"aliases,omitempty"`
	} `json:"vulnerability"`
	Timestamp       string      `json:"timestamp,omitempty"`
	LastUpdated     string      `json:"last_updated,omitempty"`
	Products        []component `json:"products"`
	Status          string      `json:"status"`
	Supplier        string      `json:"supplier,omitempty"`
	Notes           string      `json:"status_notes,omitempty"`
	Justification   string      `json:"justification,omitempty"`
	Impact          string      `json:"impact_statement,omitempty"`
	Action          string      `json:"action_statement,omitempty"`
	ActionTimestamp string      `json:"action_statement_timestamp,omitempty"`
}

type component struct {
	ID            string            `json:"@id,omitempty"`
	Identifiers   map[string]string `json:"identifiers,omitempty"`
	Hashes        map[string]string `json:"hashes,omitempty"`
	Supplier      string            `json:"supplier,omitempty"`
	Subcomponents []component       `json:"subcomponents,omitempty"`
}

const (
	vexContext    = artifact.ExceptionsPredicate + "/v0.2.0"
	maxVEX        = 4 << 20
	maxStatements = 5000
	maxReason     = 2000

	notAffected, affected, fixed, investigating = "not_affected", "affected", "fixed", "under_investigation"
)

var justifications = []string{"component_not_present", "vulnerable_code_not_present",
	"vulnerable_code_not_in_execute_path", "vulnerable_code_cannot_be_controlled_by_adversary",
	"inline_mitigations_already_exist"}

// LoadExceptions reads an OpenVEX file. With no path there are none.
func LoadExceptions(path string) (Exceptions, error) {
	if path == "" {
		return nil, nil
	}
	text, err := textfile.Read(path, maxVEX)
	if err != nil {
		return nil, fmt.Errorf("the scan's exceptions cannot be read: %w", err)
	}
	return parseExceptions(path, text)
}

// PublishedExceptions takes the outcome of reading an image's own file, which only one with exceptions has.
func PublishedExceptions(text []byte, unread error) (Exceptions, error) {
	if errors.Is(unread, fs.ErrNotExist) {
		return nil, nil
	} else if unread != nil {
		return nil, unread
	}
	return parseExceptions(artifact.ExceptionsFile, text)
}

// parseExceptions reports every faulty statement.
func parseExceptions(name string, text []byte) (all Exceptions, err error) {
	doc, err := decodeVEX(text)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s%w", name, err)
	case !strings.HasPrefix(strings.TrimSpace(doc.Context), artifact.ExceptionsPredicate):
		return nil, fmt.Errorf(`%s: it is not OpenVEX; begin it with "@context": %q`, name, vexContext)
	case strings.TrimSpace(doc.Author) == "":
		return nil, fmt.Errorf(`%s: add an "author", who answers for the exceptions`, name)
	case len(doc.Statements) > maxStatements:
		return nil, fmt.Errorf("%s: more than %d statements; remove those that have ended", name, maxStatements)
	}
	for i, s := range doc.Statements {
		c, fault := s.claim(doc)
		if fault != nil {
			err = errors.Join(err, fmt.Errorf("%s: statement %d (%.60q): %w", name, i+1, s.Vulnerability.Name, fault))
		}
		all = append(all, c)
	}
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(all, func(a, b claim) int { return a.Issued.Compare(b.Issued) })
	return all, nil
}

// decodeVEX has an error that reads on from the file's name.
func decodeVEX(text []byte) (doc document, err error) {
	// Text pasted from a web page may be indented with no-break spaces.
	text = bytes.ReplaceAll(text, []byte("\u00a0"), []byte(" "))
	lineAt := func(offset int64) int { return 1 + bytes.Count(text[:min(int(offset), len(text))], []byte("\n")) }
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&doc)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return doc, fmt.Errorf(":%d: not valid JSON: %w", lineAt(syntax.Offset), err)
	} else if shape, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return doc, fmt.Errorf(":%d: OpenVEX 0.2.0 takes no %s as %s",
			lineAt(shape.Offset), shape.Value, cmp.Or(shape.Field, "the document"))
	}
	switch rest := decoder.InputOffset(); {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return doc, errors.New(": it is empty, or cut short")
	case err != nil:
		return doc, fmt.Errorf(": OpenVEX 0.2.0 has no such key: %.200s", strings.TrimPrefix(err.Error(), "json: "))
	case len(bytes.TrimSpace(text[rest:])) > 0:
		return doc, fmt.Errorf(":%d: more follows the document; put all statements into one", lineAt(rest))
	}
	return doc, nil
}

// endDate stands in the notes, since OpenVEX has no key for it and allows no further ones.
var endDate = regexp.MustCompile(`(?i)\buntil:?\s+(\d[\w./:+-]*\w)`)

func (s statement) claim(doc document) (c claim, err error) {
	word := func(text string) string { return strings.ToLower(strings.TrimSpace(text)) }
	c.Status, c.Justification, c.Author = word(s.Status), word(s.Justification), OneLine(doc.Author, maxReason)
	c.advisories = slice.Map(append(s.Vulnerability.Aliases, s.Vulnerability.Name), strings.TrimSpace)
	notes := strings.Trim(endDate.ReplaceAllString(s.Notes, ""), " \t\n.,;:")
	c.Reason = cmp.Or(OneLine(s.Impact, maxReason), OneLine(s.Action, maxReason), OneLine(notes, maxReason))
	issued := strings.TrimSpace(cmp.Or(s.Timestamp, doc.Timestamp))
	c.Issued, err = time.Parse(time.RFC3339, strings.Replace(issued, " ", "T", 1))
	c.Issued = c.Issued.UTC()
	dates := endDate.FindAllStringSubmatch(s.Notes, -1)
	switch {
	case err != nil:
		return c, fmt.Errorf("its timestamp, or the document's, is %.60q; write it as in 2027-01-15T00:00:00Z", issued)
	case slices.Contains(c.advisories, ""):
		return c, errors.New(`it names no advisory; add "vulnerability": {"name": "CVE-..."}`)
	case !slices.Contains([]string{notAffected, affected, fixed, investigating}, c.Status):
		return c, fmt.Errorf("its status is %.60q; use %s, %s, %s or %s",
			s.Status, notAffected, affected, fixed, investigating)
	case c.Justification != "" && !slices.Contains(justifications, c.Justification):
		return c, fmt.Errorf("its justification is %.60q; use one of: %s",
			s.Justification, strings.Join(justifications, ", "))
	case len(s.Products) == 0:
		return c, errors.New(`it has no products; add "products": [{"@id": "pkg:..."}], with the purl that ` +
			"`nodekiln scan --json` gives")
	case len(dates) > 1 || len(dates) == 0 && (c.Status == notAffected || c.Status == fixed):
		return c, errors.New(`an exception needs one end date; write "status_notes": "until 2027-03-31"`)
	case len(dates) == 1 && c.Reason == "":
		return c, errors.New(`an exception needs a reason; give it as "impact_statement" if the image is ` +
			`not affected, as "action_statement" if it is, and otherwise in "status_notes"`)
	case len(dates) == 1:
		if c.Until = dates[0][1]; !c.Holds(time.Time{}) {
			return c, fmt.Errorf("its end date is %.60q; write year-month-day, as in 2027-03-31", c.Until)
		}
	}
	for _, given := range s.Products {
		p, err := given.product()
		if err != nil {
			return c, err
		}
		c.products = append(c.products, p)
	}
	return c, nil
}

func (c component) product() (p product, err error) {
	text := strings.TrimSpace(cmp.Or(c.Identifiers["purl"], c.ID))
	switch p.PackageURL, err = packageurl.FromString(text); {
	case err != nil:
		return p, fmt.Errorf("%.100q is no package URL; write pkg:generic/NAME for an image, "+
			"or the purl that `nodekiln scan --json` gives", text)
	case len(c.Hashes) > 0:
		return p, fmt.Errorf("%.100q has hashes, by which nothing is matched; leave them out", text)
	case p.Subpath != "":
		return p, fmt.Errorf("%.100q names a path in a package, and only a whole one is matched; leave it out", text)
	case p.Type == packageurl.TypeGeneric && (p.Namespace != "" || len(p.Qualifiers) > 0):
		return p, fmt.Errorf("%.100q says more than the name by which an image is matched; use pkg:generic/NAME", text)
	case len(c.Subcomponents) > 0 && p.Type != packageurl.TypeGeneric:
		return p, fmt.Errorf("%.100q has subcomponents, which only an image, pkg:generic/NAME, can have", text)
	}
	for _, sub := range c.Subcomponents {
		inner, err := sub.product()
		if err != nil {
			return p, err
		}
		p.within = append(p.within, inner.PackageURL)
	}
	return p, nil
}

// OpenVEX returns the exceptions that held when the scan was made, or nil if none did. Each names this image
// and its very packages, as other scanners need it, and so nothing is told of the site's other images.
func (s Scan) OpenVEX() []byte {
	doc := document{Context: vexContext, Version: "1", Tooling: "nodekiln"}
	image := packageurl.NewPackageURL(packageurl.TypeGeneric, "", strings.ToLower(s.Name), s.Kubernetes, nil, "")
	seen := map[[2]string]bool{}
	for _, f := range s.Findings {
		e, key := f.Exception, [2]string{f.ID, f.Package.URL}
		if !e.Holds(s.Scanned) || seen[key] {
			continue
		}
		// grype takes no image's name from an SBOM of a disk, and then looks for the package as a product.
		pkg := component{ID: f.Package.URL}
		one := statement{
			Timestamp: e.Issued.Format(time.RFC3339), Status: e.Status, Notes: "until " + e.Until,
			Products: []component{{ID: image.ToString(), Subcomponents: []component{pkg}}, pkg},
		}
		one.Vulnerability.Name, one.Vulnerability.Aliases = f.ID, f.Aliases
		switch e.Status {
		case notAffected:
			one.Justification, one.Impact = e.Justification, e.Reason
		case affected:
			one.Action = e.Reason
		default:
			one.Notes += ": " + endDate.ReplaceAllString(e.Reason, "till $1")
		}
		doc.Author, doc.Timestamp = e.Author, max(doc.Timestamp, one.Timestamp)
		doc.Statements, seen[key] = append(doc.Statements, one), true
	}
	if len(doc.Statements) == 0 {
		return nil
	}
	content, _ := json.Marshal(doc) // plain data
	doc.ID = "urn:sha256:" + artifact.Hash(content)
	text, _ := json.MarshalIndent(doc, "", "  ")
	return append(text, '\n')
}
