package catalog

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/driver"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/manifests"
)

// draft is Settings while the levels are being merged.
type draft struct {
	Settings
	testing Testing
	builder string // empty unless given
	packer  Packer
	choices []imageChoice  // become Images once the baseline is known
	lines   map[string]int // where each setting was last given
}

// layer is what one level of the catalog does to the settings that it inherits.
type layer []func(*draft)

// merge applies the layers, in order, to the built-in defaults.
func merge(series string, layers ...layer) draft {
	d := draft{lines: map[string]int{}, packer: Packer{Timeout: 4 * time.Hour}, Settings: Settings{
		OS: "debian-13", CPU: "x86-64-v1",
		Containerd: "2.3.2", Runc: "1.4.3", CNI: "1.9.1", Crictl: series + ".0",
		Drivers:         driver.Default(),
		ImageRepository: "registry.k8s.io",
		Datasources:     []string{"ConfigDrive", "OpenStack"},
		DiskSize:        8 << 30, Format: "qcow2", Compression: "zlib",
	}}
	d.testing.Scan.Rule = vuln.Default()
	for _, edit := range slices.Concat(layers...) {
		edit(&d)
	}
	return d
}

func setting[V any](name, description string, k kind[V], apply func(*draft, V)) field[layer] {
	return optional(name, description, withPlace(k), func(l *layer, read placed[V]) {
		*l = append(*l, func(d *draft) {
			d.lines[name] = read.at.Line
			apply(d, read.is)
		})
	})
}

// nested is a setting whose keys are settings themselves.
func nested(name, description string, keys kind[layer]) field[layer] {
	return setting(name, description, keys, func(d *draft, read layer) {
		for _, edit := range read {
			edit(d)
		}
	})
}

// replaces is a setting for which the last level wins.
func replaces[V any](name, description string, k kind[V], in func(*draft) *V) field[layer] {
	return setting(name, description, k, func(d *draft, read V) { *in(d) = read })
}

// merges is a map for which the last level wins key by key.
func merges[V any](name, description string, k kind[map[string]V], in func(*draft) *map[string]V) field[layer] {
	return setting(name, description, k, func(d *draft, read map[string]V) {
		if *in(d) == nil && len(read) > 0 {
			*in(d) = map[string]V{}
		}
		maps.Copy(*in(d), read)
	})
}

// adds is a list to which every level adds. An item takes the place of an inherited one with the same identity.
func adds[V any](name, description string, k kind[V], identity func(V) string, in func(*draft) *[]V) field[layer] {
	consistent := refine(each(k), func(_ value, read []placed[V]) (items []V, ok bool) {
		first := map[string]placed[V]{}
		for _, item := range read {
			id := identity(item.is)
			if other, seen := first[id]; !seen {
				first[id], items = item, append(items, item.is)
			} else if !reflect.DeepEqual(other.is, item.is) {
				item.at.fail(fmt.Sprintf("%s is also given, differently, on line %d", quote(id), other.at.Line),
					"keep one of them")
			}
		}
		return items, true
	})
	return setting(name, description, consistent, func(d *draft, read []V) { *in(d) = union(identity, *in(d), read) })
}

// each is a list, with the place of each item.
func each[V any](item kind[V]) kind[[]placed[V]] { return list(withPlace(item)) }

// union joins lists. Of items with one identity, the last stands in the place of the first.
func union[V any](identity func(V) string, lists ...[]V) (result []V) {
	index := map[string]int{}
	for _, item := range slices.Concat(lists...) {
		id := identity(item)
		if i, seen := index[id]; seen {
			result[i] = item
		} else {
			index[id], result = len(result), append(result, item)
		}
	}
	return result
}

func itself(text string) string { return text }

// whole is the identity of an item that only its equal replaces.
func whole[V any](item V) string { return fmt.Sprintf("%#v", item) }

// clone returns settings that share nothing with s.
func (s Settings) clone() Settings {
	for _, words := range []*[]string{&s.Drivers, &s.Packages, &s.CACertificates, &s.KernelArgs, &s.Modules,
		&s.Datasources, &s.Tags, &s.NTPServers} {
		*words = slices.Clone(*words)
	}
	s.OmitProperties = slices.Clone(s.OmitProperties)
	s.AptRepositories, s.Files, s.Hooks = slices.Clone(s.AptRepositories), slices.Clone(s.Files), slices.Clone(s.Hooks)
	s.Images, s.RegistryMirrors = slices.Clone(s.Images), maps.Clone(s.RegistryMirrors)
	s.Sysctls, s.Properties = maps.Clone(s.Sysctls), maps.Clone(s.Properties)
	for i, repository := range s.AptRepositories {
		s.AptRepositories[i].Components = slices.Clone(repository.Components)
	}
	for host, urls := range s.RegistryMirrors {
		s.RegistryMirrors[host] = slices.Clone(urls)
	}
	return s
}

// recipe is one image: a version of a series, with the merged settings of a variant.
type recipe struct {
	version, variant string
	series           *Series
	draft
}

func (r recipe) name() string {
	system, _ := manifests.System(r.OS) // the parser has checked it
	parts := []string{system.Distro, strings.ReplaceAll(system.Release, ".", ""), "kube"}
	if r.variant != DefaultVariant {
		parts = append(parts, r.variant)
	}
	return strings.Join(append(parts, "v"+r.version), "-")
}

func (r recipe) image() Image {
	img := Image{Name: r.name(), Kubernetes: r.version, Series: r.series.Name, Variant: r.variant, EOL: r.series.EOL,
		Settings: r.clone()}
	img.Images = choose(r.choices, r.CPU)
	img.Smoke, img.Testing = r.testing.suites(), r.testing.clone()
	img.Packer = r.packerOf()
	img.Proxy, img.Kubelet, img.Storage = completeProxy(r.Proxy), cloneKubelet(r.Kubelet), slice.SortedSet(r.Storage)
	return img
}

func compareRecipes(a, b recipe) int {
	return cmp.Or(artifact.CompareVersions(a.version, b.version), compareVariants(a.variant, b.variant))
}

func compareVariants(a, b string) int {
	rank := func(name string) string {
		if name == DefaultVariant {
			return ""
		}
		return name
	}
	return cmp.Compare(rank(a), rank(b))
}

// resolve works out the images, and reports what only shows when parts of the catalog are put together.
func (c *Catalog) resolve(doc document, r *report) {
	for name, variant := range doc.variants {
		c.variantLines[name] = variant.at.Line
	}
	count := 0
	for _, name := range slices.SortedFunc(maps.Keys(doc.series), artifact.CompareVersions) {
		entry := doc.series[name].is
		s := &Series{
			Name: name, Versions: versionsOf(name, entry.versions), Variants: variantsOf(entry.variants, doc.variants),
			Hold: entry.hold, EOL: entry.eol.is, line: doc.series[name].at.Line,
		}
		if !s.EOL.IsZero() {
			s.eolLine = entry.eol.at.Line
		}
		c.series = append(c.series, s)
		if count += max(1, len(s.Versions)) * len(s.Variants); count > maxImages {
			r.add(s.line, fmt.Sprintf("the catalog asks for more than %d images", maxImages), "split it")
			return
		}
		for _, variant := range s.Variants {
			d := merge(name, doc.defaults, entry.settings, doc.variants[variant].is)
			d.check(r)
			d.checkKubelet(name, r)
			for _, version := range s.Versions {
				c.recipes = append(c.recipes, recipe{version, variant, s, d})
				c.recipes[len(c.recipes)-1].checkDrivers(r)
			}
		}
	}
	slices.SortFunc(c.recipes, compareRecipes)
}

func versionsOf(series string, listed []placed[string]) []string {
	for _, version := range listed {
		if own := artifact.SeriesOf(version.is); own != series {
			version.at.fail(version.is+" is not in series "+series, "move it under "+quote(own))
		}
	}
	return slices.SortedFunc(slices.Values(distinct(listed)), artifact.CompareVersions)
}

func variantsOf(listed []placed[string], defined map[string]placed[layer]) []string {
	if len(listed) == 0 {
		return []string{DefaultVariant}
	}
	known := append([]string{DefaultVariant}, slices.Sorted(maps.Keys(defined))...)
	for _, variant := range listed {
		if !slices.Contains(known, variant.is) {
			variant.at.fail("unknown variant "+quote(variant.is)+", not defined under the top-level variants",
				suggest(variant.is, known))
		}
	}
	return slices.SortedFunc(slices.Values(distinct(listed)), compareVariants)
}

// distinct reports repeats. A name holds the version and the variant, so nothing else can make two names equal.
func distinct(listed []placed[string]) (names []string) {
	for _, item := range listed {
		if slices.Contains(names, item.is) {
			item.at.fail(item.is+" is listed twice, so two images would have the same name", "remove one")
		} else {
			names = append(names, item.is)
		}
	}
	return names
}

func (d draft) check(r *report) {
	d.checkRunners(r)
	d.checkNode(r)
	if _, given := d.lines["template"]; d.builder == packerBuilder && !given {
		r.add(d.lines["builder"], "builder: packer needs a template", "add `packer: {template: node.pkr.hcl}`")
	}
	for _, name := range d.OmitProperties {
		if _, given := d.Properties[name]; given {
			r.add(d.lines["omit_properties"], "omit_properties: "+name+" is also given under properties",
				"keep one of them")
		}
	}
	system, _ := manifests.System(d.OS)
	for _, name := range Components() {
		if *d.component(name) == Distro && system.Components[name] == "" {
			r.add(d.lines[name], fmt.Sprintf("%s: nodekiln knows no package of it on %s", name, d.OS), "give a version")
		}
	}
	for name, count := range map[string]int{"properties": len(d.Properties), "tags": len(d.Tags)} {
		if count > maxGlanceEntries {
			problem := fmt.Sprintf("%s: an image would have %d, and Glance must also take nodekiln's own", name, count)
			r.add(d.lines[name], problem, fmt.Sprintf("keep to %d", maxGlanceEntries))
		}
	}
}

// checkDrivers refuses an image that one of its drivers could not use.
func (r recipe) checkDrivers(problems *report) {
	id := artifact.Identity{Name: r.name(), Kubernetes: r.version, OS: r.OS}
	for _, f := range driver.Choose(r.Drivers...).Foresee(id, r.Glance()) {
		key := "drivers"
		if _, given := r.Properties[f.About]; given {
			key = "properties"
		} else if slices.Contains(r.OmitProperties, f.About) {
			key = "omit_properties"
		} else if f.About == "os_distro" {
			f.Problem += ", that of " + r.OS
		}
		problems.add(cmp.Or(r.lines[key], r.series.line), key+": "+f.Problem, f.Remedy())
	}
}

// Warnings returns what is allowed but probably not wanted. vouched says whether the
// user has tested a containerd with a release of Kubernetes, where its makers have not.
func (c *Catalog) Warnings(now time.Time, vouched func(containerd, kubernetes string) bool) []Problem {
	r := report{file: c.path}
	used := map[string]bool{}
	for _, each := range c.recipes {
		used[each.variant] = true
		each.warnOfPacker(&r)
		lowest := manifests.LowestContainerd(each.series.Name)
		if each.Containerd != Distro && !supported(each.Containerd, lowest) && !vouched(each.Containerd, each.version) {
			r.add(cmp.Or(each.lines["containerd"], each.series.line),
				"containerd "+each.Containerd+" is outside containerd's support table for Kubernetes "+each.series.Name,
				"its makers recommend at least "+oneOf(lowest))
		}
	}
	for _, s := range c.series {
		if !s.EOL.IsZero() && !now.Before(s.EOL.AddDate(0, 0, 1)) {
			r.add(s.eolLine, "Kubernetes "+s.Name+" reached its end of life on "+s.EOL.Format(time.DateOnly),
				"remove the series once no cluster needs new images of it")
		}
	}
	for name, line := range c.variantLines {
		if !used[name] {
			r.add(line, "no series lists the variant "+quote(name), "add it to the variants of a series, or remove it")
		}
	}
	return r.sorted()
}

// supported gives the benefit of the doubt to a series, or a line of containerd, that is newer than the table.
func supported(version string, lowest []string) bool {
	return len(lowest) == 0 || artifact.CompareVersions(version, lowest[len(lowest)-1]) >= 0 ||
		slices.ContainsFunc(lowest, func(low string) bool {
			return artifact.SeriesOf(low) == artifact.SeriesOf(version) && artifact.CompareVersions(version, low) >= 0
		})
}
