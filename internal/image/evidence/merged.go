package evidence

import (
	cdx "github.com/CycloneDX/cyclonedx-go"

	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// Merged returns an SBOM with each of the packages once, under its Ref, so that one run of a scanner serves
// any number of images. It leaves out what a distribution has patched, as an image's own SBOM does.
func Merged(packages []inventory.Package) ([]byte, error) {
	components, seen := []cdx.Component{}, map[inventory.Package]bool{}
	refs := map[string]bool{}
	for _, p := range packages {
		if p.Path = ""; p.PatchedBy != "" || seen[p] {
			continue
		}
		c := packageComponent(p)
		if c.Evidence = nil; !refs[c.BOMRef] {
			components = append(components, c)
		}
		seen[p], refs[c.BOMRef] = true, true
	}
	return encode(cdx.BOM{
		BOMFormat: cdx.BOMFormat, SpecVersion: cdx.SpecVersion1_6, Version: 1, Components: &components,
	})
}
