package evidence

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	cdx "github.com/CycloneDX/cyclonedx-go"
	"github.com/google/uuid"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// SBOMSchema is the kind of SBOM that this release writes. Those of schema 1 list only what a build was given.
const SBOMSchema = 2

const (
	schemaProperty  = "nodekiln:schema"
	imageProperty   = "nodekiln:image" // a container image's name in the places of what it holds
	gapKindProperty = "nodekiln:gap:kind"
	gapNameProperty = "nodekiln:gap:name"
	gapRef          = "gap:"
)

// SBOM returns the image's bill of materials as CycloneDX 1.6 JSON.
//
// Its shape is what grype and trivy need. grype takes each package's distribution from its URL, at any depth.
// trivy reads only the top level, and judges all OS packages there as the one operating system's. So those of
// a container image lie inside that image's component, where they make an SBOM of their own.
func SBOM(img artifact.Image, found inventory.Inventory) ([]byte, error) {
	given, err := materials(img)
	if err != nil {
		return nil, err
	}
	found = withRecord(found, img)
	disk, system := diskComponent(img), osComponent(img.OS, "")
	debs := osPackages(found, "")
	for i, c := range debs {
		same := func(p artifact.Package) bool { return p.Name == c.Name && p.Version == c.Version && p.SHA256 != "" }
		if p, ok := slice.Find(img.Inputs.Packages, same); ok {
			debs[i].Hashes = &[]cdx.Hash{{Algorithm: cdx.HashAlgoSHA256, Value: p.SHA256}}
		}
	}
	inputs := slice.Map(slice.Filter(given, func(m material) bool { return m.kind != cdx.ComponentTypeLibrary }),
		material.component)
	gaps := gapComponents(found.Gaps)
	others := slices.Concat(withImages(inputs, found), packageComponents(slice.Filter(found.Packages,
		func(p inventory.Package) bool { return !p.Kind.OfOS() && p.PatchedBy == "" })), gaps)

	components := slices.Concat([]cdx.Component{system}, debs, others)
	inDisk, inSystem := append(refs(others), system.BOMRef), refs(debs)
	bom := cdx.BOM{
		JSONSchema:   "http://cyclonedx.org/schema/bom-1.6.schema.json",
		BOMFormat:    cdx.BOMFormat,
		SpecVersion:  cdx.SpecVersion1_6,
		SerialNumber: uuid.NewSHA1(uuid.NameSpaceURL, []byte(homepage+"/sbom/"+img.SHA256)).URN(),
		Version:      SBOMSchema,
		Metadata: &cdx.Metadata{
			Timestamp: timestamp(img.Built),
			Tools: &cdx.ToolsChoice{Components: &[]cdx.Component{
				{Type: cdx.ComponentTypeApplication, Name: tool, Version: img.Builder.Version},
			}},
			Component: &disk,
		},
		Components: &components,
		Dependencies: &[]cdx.Dependency{
			{Ref: disk.BOMRef, Dependencies: &inDisk}, {Ref: system.BOMRef, Dependencies: &inSystem},
		},
	}
	if len(gaps) > 0 {
		bom.Compositions = &[]cdx.Composition{{Aggregate: cdx.CompositionAggregateIncomplete,
			Assemblies: &[]cdx.BOMReference{cdx.BOMReference(disk.BOMRef)}}}
	}
	return encode(bom)
}

func refs(components []cdx.Component) []string {
	return append([]string{}, slice.Map(components, func(c cdx.Component) string { return c.BOMRef })...)
}

// withRecord adds what only the record knows: the version of a downloaded
// program that states none, and that an image is there although it was not found.
func withRecord(found inventory.Inventory, img artifact.Image) inventory.Inventory {
	all := inventory.Inventory{Images: found.Images, Packages: slices.Clone(found.Packages)}
	for _, g := range found.Gaps {
		c, known := slice.Find(img.Inputs.Components, func(c artifact.Component) bool {
			placed := path.Base(g.Path) == c.Name || c.Name == "cni" && path.Dir(g.Path) == "/opt/cni/bin"
			return placed && c.URL != "" && g.Image == "" && g.Name != "" && g.Name == ModuleOf(c)
		})
		if known {
			all.Packages = append(all.Packages,
				inventory.Package{Kind: inventory.Go, Name: g.Name, Version: "v" + c.Version, Place: g.Place})
		} else {
			all.Gaps = append(all.Gaps, g)
		}
	}
	byRef := func(a, b artifact.ContainerImage) int { return cmp.Compare(a.Ref, b.Ref) }
	for _, image := range slices.SortedFunc(slices.Values(img.Inputs.Images), byRef) {
		if !slices.ContainsFunc(found.Images, func(i inventory.Image) bool { return i.Digest == image.Digest }) {
			all.Gaps = append(all.Gaps, inventory.Gap{Place: inventory.Place{Image: image.Ref, Path: "/"},
				Reason: "it was not found in containerd's store"})
		}
	}
	return all
}

// withImages puts each container image's OS packages into its component, which it adds if the record has none.
func withImages(components []cdx.Component, found inventory.Inventory) []cdx.Component {
	for _, image := range found.Images {
		i := slices.IndexFunc(components, func(c cdx.Component) bool {
			return c.Type == cdx.ComponentTypeContainer && digestOf(c) == image.Digest && c.Properties == nil
		})
		if i < 0 {
			m, err := containerImage(artifact.ContainerImage{Ref: image.Name, Digest: image.Digest})
			if err != nil || !sha256Hex.MatchString(m.sha256) {
				m = material{kind: cdx.ComponentTypeContainer, name: image.Name}
			}
			i, components = len(components), append(components, m.component())
			components[i].BOMRef = "container:" + image.Name + "@" + image.Digest
		}
		components[i].Properties = &[]cdx.Property{{Name: imageProperty, Value: image.Name}}
		if first, ok := slice.Find(found.Packages, ofOSIn(image.Name)); ok {
			inside := append([]cdx.Component{osComponent(first.OS, image.Name)}, osPackages(found, image.Name)...)
			components[i].Components = &inside
		}
	}
	return components
}

func digestOf(c cdx.Component) string {
	if hashes := items(c.Hashes); len(hashes) > 0 {
		return "sha256:" + hashes[0].Value
	}
	return ""
}

func osComponent(system, image string) cdx.Component {
	distro, release, _ := strings.Cut(system, "-")
	ref := inImage("os:"+system, image)
	return cdx.Component{BOMRef: ref, Type: cdx.ComponentTypeOS, Name: distro, Version: release}
}

func inImage(ref, image string) string { return inventory.Place{Image: image, Path: ref}.String() }

func ofOSIn(image string) func(inventory.Package) bool {
	return func(p inventory.Package) bool { return p.Kind.OfOS() && p.Image == image }
}

// osPackages returns those of the node or of one image. What a distribution has patched is its package's
// ancestor, where no scanner judges it by upstream's version.
func osPackages(found inventory.Inventory, image string) []cdx.Component {
	components := packageComponents(slice.Filter(found.Packages, ofOSIn(image)))
	for i, c := range components {
		upstream := func(p inventory.Package) bool { return p.PatchedBy == c.Name && p.Image == image }
		ancestors := packageComponents(slice.Filter(found.Packages, upstream))
		for n := range ancestors {
			ancestors[n].BOMRef = "" // the same version may be elsewhere too
		}
		if len(ancestors) > 0 {
			components[i].Pedigree = &cdx.Pedigree{Ancestors: &ancestors}
		}
	}
	return components
}

// packageComponents lists each package once, with all its places.
func packageComponents(packages []inventory.Package) []cdx.Component {
	byRef := map[string]cdx.Component{}
	for _, p := range packages {
		ref := Ref(p)
		if _, known := byRef[ref]; !known {
			byRef[ref] = packageComponent(p)
		}
		places := byRef[ref].Evidence.Occurrences
		*places = slice.AppendNew(*places, occurrence(p.Place))
	}
	return slice.Map(slices.Sorted(maps.Keys(byRef)), func(ref string) cdx.Component { return byRef[ref] })
}

// Ref returns a package's bom-ref, by which a scanner names it: grype as an artifact's id.
func Ref(p inventory.Package) string {
	if p.Kind.OfOS() {
		return inImage(URL(p), p.Image)
	}
	return URL(p)
}

// URL returns a package's purl.
func URL(p inventory.Package) string {
	if !p.Kind.OfOS() {
		return purl(string(p.Kind), p.Name, p.Version, "", nil)
	}
	q := qualifiers{"arch": p.Arch, "distro": p.OS}
	if cmp.Or(p.SourceVersion, p.Version) != p.Version {
		q["upstream"] = p.Source + "@" + p.SourceVersion
	} else if p.Source != p.Name {
		q["upstream"] = p.Source
	}
	distro, _, _ := strings.Cut(p.OS, "-")
	return purl(string(p.Kind), distro+"/"+p.Name, p.Version, "", q)
}

func packageComponent(p inventory.Package) cdx.Component {
	c := cdx.Component{
		BOMRef: Ref(p), Type: cdx.ComponentTypeLibrary, Name: p.Name, Version: p.Version, PackageURL: URL(p),
		Evidence: &cdx.Evidence{Occurrences: new([]cdx.EvidenceOccurrence)},
	}
	switch {
	case p.Kind.OfOS() && (p.Source != p.Name || p.SourceVersion != p.Version):
		c.Properties = &[]cdx.Property{
			{Name: "aquasecurity:trivy:SrcName", Value: p.Source},
			{Name: "aquasecurity:trivy:SrcVersion", Value: p.SourceVersion},
		}
	case p.Kind == inventory.Go && p.Name == inventory.Stdlib: // grype knows its advisories by CPE
		version, candidate, _ := strings.Cut(strings.TrimPrefix(p.Version, "v"), "-")
		c.CPE = "cpe:2.3:a:golang:go:" + version + ":" + cmp.Or(strings.ReplaceAll(candidate, ".", ""), "-") +
			":*:*:*:*:*:*"
	}
	return c
}

func occurrence(at inventory.Place) cdx.EvidenceOccurrence {
	return cdx.EvidenceOccurrence{Location: at.Path, AdditionalContext: at.Image}
}

// gapComponents are files with no package URL, which scanners pass over.
func gapComponents(gaps []inventory.Gap) (components []cdx.Component) {
	for i, g := range gaps {
		properties := []cdx.Property{
			{Name: gapKindProperty, Value: cmp.Or(string(g.Kind), anything)},
			{Name: gapNameProperty, Value: cmp.Or(g.Name, anything)},
		}
		components = append(components, cdx.Component{
			BOMRef: gapRef + strconv.Itoa(i+1), Type: cdx.ComponentTypeFile, Name: g.String(),
			Description: g.Reason, Properties: &properties,
			Evidence: &cdx.Evidence{Occurrences: &[]cdx.EvidenceOccurrence{occurrence(g.Place)}},
		})
	}
	return components
}

const anything = "*"

// diskComponent is not of the type operating-system, because scanners expect exactly one of those.
func diskComponent(img artifact.Image) cdx.Component {
	hashes := []cdx.Hash{{Algorithm: cdx.HashAlgoSHA256, Value: img.SHA256}}
	if img.SHA512 != "" {
		hashes = append(hashes, cdx.Hash{Algorithm: cdx.HashAlgoSHA512, Value: img.SHA512})
	}
	properties := []cdx.Property{
		{Name: "nodekiln:cpu", Value: img.CPU},
		{Name: "nodekiln:format", Value: img.Format},
		{Name: "nodekiln:variant", Value: img.Variant},
		{Name: schemaProperty, Value: strconv.Itoa(SBOMSchema)},
	}
	if img.Adopted != nil {
		const note = "built elsewhere; this lists only what nodekiln found in the disk"
		properties = append(properties, cdx.Property{Name: "nodekiln:adopted", Value: note})
	}
	return cdx.Component{
		BOMRef: "image:" + img.Name, Type: cdx.ComponentTypeFile, Name: img.Name, Version: img.Kubernetes,
		Description: "Kubernetes node image for Cluster API",
		Hashes:      &hashes,
		Properties:  &properties,
	}
}
