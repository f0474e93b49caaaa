package evidence

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	cdx "github.com/CycloneDX/cyclonedx-go"
	"github.com/package-url/packageurl-go"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// Bill is an SBOM that has been read. All that it cannot show is among its gaps, so Lookup's answers
// are safe whichever release wrote it, and so is a scanner's report when it comes with Lookup's doubts.
type Bill struct {
	inventory.Inventory
	// Schema is SBOMSchema, 1 for an earlier release's, or 0 for one that nodekiln did not write.
	Schema int
	SHA256 string // of the disk, if it names one
}

// ReadSBOM reads an SBOM. It verifies no signature. Its error reads on from the file's name.
func ReadSBOM(text []byte) (Bill, error) {
	var bom cdx.BOM
	if err := json.Unmarshal(text, &bom); err != nil {
		return Bill{}, fmt.Errorf("is damaged: %w", err)
	} else if bom.BOMFormat != cdx.BOMFormat {
		return Bill{}, fmt.Errorf("is not in the format %s", cdx.BOMFormat)
	}
	var b Bill
	metadata := cmp.Or(bom.Metadata, &cdx.Metadata{})
	disk, tools := cmp.Or(metadata.Component, &cdx.Component{}), cmp.Or(metadata.Tools, &cdx.ToolsChoice{})
	b.SHA256 = strings.TrimPrefix(digestOf(*disk), "sha256:")
	if !slices.ContainsFunc(items(tools.Components), func(c cdx.Component) bool { return c.Name == tool }) {
		b.Gaps = []inventory.Gap{{Place: wholeDisk, Reason: "nodekiln did not write this SBOM, and does not read it"}}
		return b, nil
	}
	schema := cmp.Or(property(*disk, schemaProperty), "1")
	if b.Schema, _ = strconv.Atoi(schema); b.Schema < 1 || b.Schema > SBOMSchema {
		return Bill{}, fmt.Errorf("has schema %.20q, but this nodekiln reads up to schema %d; "+
			"use the release that wrote it, or a later one", schema, SBOMSchema)
	}
	if b.Schema == 1 {
		b.Gaps = []inventory.Gap{{Place: wholeDisk, Reason: "an earlier nodekiln wrote this SBOM, which names no " +
			"source packages, no libraries of Go programs and nothing inside container images"}}
	} else if len(items(bom.Components)) == 0 {
		return Bill{}, errors.New("is damaged: it has no components")
	}
	err := b.read(items(bom.Components), "")
	return b, err
}

var wholeDisk = inventory.Place{Path: "/"}

func (b *Bill) read(components []cdx.Component, patchedBy string) error {
	for _, c := range components {
		switch {
		case strings.HasPrefix(c.BOMRef, gapRef):
			stated := func(name string) string { return strings.TrimPrefix(property(c, name), anything) }
			b.Gaps = append(b.Gaps, inventory.Gap{Place: places(c)[0], Reason: c.Description,
				Kind: inventory.Kind(stated(gapKindProperty)), Name: stated(gapNameProperty)})
		case c.Type == cdx.ComponentTypeContainer:
			name := cmp.Or(property(c, imageProperty), c.Name+":"+c.Version)
			b.Images = append(b.Images, inventory.Image{Name: strings.Replace(name, ":sha256:", "@sha256:", 1),
				Digest: digestOf(c)})
		// Schema 1 has only the downloads to tell a Go program by.
		case c.Type == cdx.ComponentTypeLibrary, c.Type == cdx.ComponentTypeApplication && b.Schema == 1:
			if err := b.readPackage(c, patchedBy); err != nil {
				return err
			}
		}
		ancestors := items(cmp.Or(c.Pedigree, &cdx.Pedigree{}).Ancestors)
		if err := cmp.Or(b.read(items(c.Components), ""), b.read(ancestors, c.Name)); err != nil {
			return err
		}
	}
	return nil
}

func (b *Bill) readPackage(c cdx.Component, patchedBy string) error {
	url, err := packageurl.FromString(c.PackageURL)
	if err != nil {
		return fmt.Errorf("is damaged: the URL of %.100q: %w", c.Name, err)
	}
	p := inventory.Package{Kind: inventory.Kind(url.Type), Name: c.Name, Version: c.Version, PatchedBy: patchedBy}
	if c.Type == cdx.ComponentTypeApplication {
		p.Kind, p.Name, p.Version = inventory.Go, url.Namespace+"/"+url.Name, url.Version
	}
	if q := url.Qualifiers.Map(); p.Kind.OfOS() {
		p.OS, p.Arch = q["distro"], q["arch"]
		if source, version, _ := strings.Cut(q["upstream"], "@"); b.Schema > 1 {
			p.Source, p.SourceVersion = cmp.Or(source, p.Name), cmp.Or(version, p.Version)
		}
	}
	for _, p.Place = range places(c) {
		b.Packages = append(b.Packages, p)
	}
	return nil
}

// places has at least one.
func places(c cdx.Component) []inventory.Place {
	occurrences := items(cmp.Or(c.Evidence, &cdx.Evidence{}).Occurrences)
	if len(occurrences) == 0 {
		return []inventory.Place{{}}
	}
	return slice.Map(occurrences, func(o cdx.EvidenceOccurrence) inventory.Place {
		return inventory.Place{Image: o.AdditionalContext, Path: o.Location}
	})
}

func property(c cdx.Component, name string) string {
	p, _ := slice.Find(items(c.Properties), func(p cdx.Property) bool { return p.Name == name })
	return p.Value
}

// items reads one of CycloneDX's lists, which may be absent.
func items[T any](list *[]T) []T { return *cmp.Or(list, new([]T)) }
