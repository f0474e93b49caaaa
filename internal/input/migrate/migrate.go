// Package migrate turns image-builder's variable files, OSISM's overrides among them, into a catalog.
package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
)

// Result is a catalog, and how it differs from the files that it was made of.
type Result struct {
	Catalog []byte    `json:"-"`
	Files   []string  `json:"files"`
	Images  []string  `json:"images"`
	Left    []Omitted `json:"not_carried_over"`
	Assumed []string  `json:"assumed"`
}

// Omitted is a variable, or with none a whole file, that the catalog does not express.
// It has no value, since that may be a password.
type Omitted struct {
	File     string `json:"file"`
	Variable string `json:"variable,omitempty"`
	Reason   string `json:"reason"`
}

// From reads a folder of variable files, or one file. endOfLife gives the series their eol.
func From(path string, endOfLife func(series string) (time.Time, bool)) (Result, error) {
	m := &migration{Result{Files: []string{}, Images: []string{}, Left: []Omitted{}, Assumed: []string{}}}
	files, err := m.read(path)
	if err != nil {
		return Result{}, err
	}
	builds := m.builds(files)
	if len(builds) == 0 {
		return Result{}, m.nothingIn(path)
	}
	if m.Catalog, err = arrange(builds).render(endOfLife); err != nil {
		return Result{}, err
	}
	made, err := catalog.Parse("the new catalog", m.Catalog)
	if err != nil {
		return Result{}, err
	}
	m.compare(builds, made.Images())
	slices.SortFunc(m.Left, func(a, b Omitted) int {
		return cmp.Or(cmp.Compare(a.Reason, b.Reason), cmp.Compare(a.Variable, b.Variable), cmp.Compare(a.File, b.File))
	})
	m.Left = slices.Compact(m.Left)
	return m.Result, nil
}

type migration struct{ Result }

func (m *migration) omit(file, variable, reason string) {
	m.Left = append(m.Left, Omitted{file, variable, reason})
}

func (m *migration) assume(text string) {
	m.Assumed = slice.AppendNew(m.Assumed, text)
}

func (m *migration) nothingIn(path string) error {
	var text strings.Builder
	for _, left := range m.Left {
		if left.Variable == "" {
			fmt.Fprintf(&text, "\n  %s: %s", left.File, left.Reason)
		}
	}
	return fmt.Errorf("%s names no Kubernetes release that nodekiln can build; "+
		"give a folder whose .json or .pkrvars.hcl files set kubernetes_semver%s", path, &text)
}

// compare holds each image against what its file alone would give, since levels cannot express every mixture.
func (m *migration) compare(builds []build, images []catalog.Image) {
	for _, img := range images {
		m.Images = append(m.Images, img.Name)
		i := slices.IndexFunc(builds,
			func(b build) bool { return b.version == img.Kubernetes && b.variant == img.Variant })
		if i < 0 {
			m.assume(img.Name + " is wanted too: a series has each of its versions in each of its variants")
			continue
		}
		b := builds[i]
		alone, _ := tryAlone(b.version, b.settings) // each setting has been tried
		for _, t := range allTranslations() {
			if got, want := t.of(img), t.of(alone); !slices.Equal(got, want) {
				m.omit(b.file, t.variable,
					fmt.Sprintf("it differs from its series or variant, so %s has %s %s and not %s",
						img.Name, t.key, orNone(got), orNone(want)))
			}
		}
	}
}

func orNone(words []string) string { return cmp.Or(strings.Join(words, " "), "none") }

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

// build is one image that the files describe.
type build struct {
	file, version, variant string
	settings               settings
}

// settings are the catalog's, by key. A single value is a list of one.
type settings map[string][]string

// builds gives one for each file that names a release, on top of the files that name none. They are sorted by version.
func (m *migration) builds(files []file) (builds []build) {
	var releases, builtIn []file
	shared := &background{variables: variables{}}
	for _, f := range files {
		switch {
		case versionIn(f.variables) == "":
			m.share(shared, f)
		case strings.EqualFold(f.name, "kubernetes.json"): // image-builder's own, which the others override
			m.share(shared, f)
			builtIn = append(builtIn, f)
		default:
			releases = append(releases, f)
		}
	}
	if len(releases) == 0 {
		releases = builtIn
	} else if len(builtIn) > 0 {
		m.omit(builtIn[0].name, "kubernetes_semver", "the other files override it")
	}
	for _, f := range releases {
		if b, ok := m.build(f, shared); ok {
			builds = append(builds, b)
		}
	}
	nameVariants(builds)
	slices.SortStableFunc(builds, func(a, b build) int {
		return cmp.Or(artifact.CompareVersions(a.version, b.version), cmp.Compare(a.variant, b.variant))
	})
	var distinct []build
	for _, b := range builds {
		if n := len(distinct); n > 0 && distinct[n-1].version == b.version && distinct[n-1].variant == b.variant {
			m.omit(b.file, "", "its image would have the same name as that of "+distinct[n-1].file)
		} else {
			distinct = append(distinct, b)
		}
	}
	return distinct
}

// background is what the files that name no release say.
type background struct {
	variables
	system  system
	stating []string // the variables that were read for it
	foreign system   // of a file that was left out for it
}

// share lets the later file win, as Packer does.
func (m *migration) share(shared *background, f file) {
	stated := systemOf(f.name, f.variables)
	if stated.foreign() != "" {
		shared.foreign = stated
	}
	if reason := cmp.Or(stated.foreign(), foreignArchitecture(f.variables)); reason != "" {
		m.omit(f.name, "", reason)
		return
	}
	if !stated.agrees(shared.system) {
		m.assume(fmt.Sprintf("%s states %s, but %s comes later", shared.system.file, shared.system.name(), f.name))
	}
	shared.system, shared.stating = stated.over(shared.system), append(shared.stating, stated.variables...)
	for name, v := range f.variables {
		if earlier, set := shared.variables[name]; set && earlier.value != v.value && !shared.unset(name) {
			m.omit(earlier.file, name, f.name+" sets it too, and comes later")
		}
		shared.variables[name] = v
	}
}

func (m *migration) build(f file, shared *background) (build, bool) {
	vs := maps.Clone(shared.variables)
	maps.Copy(vs, f.variables)
	b := build{file: f.name, version: versionIn(f.variables)}
	alone, problem := tryAlone(b.version, nil)
	if problem != "" {
		m.omit(f.name, "", problem)
		return b, false
	}
	b.version = alone.Kubernetes // the catalog forgives spellings that nothing after this does
	filled := variables{}        // the file's own, which may refer to shared ones
	for name, v := range f.variables {
		v.value = vs.get(name)
		filled[name] = v
	}
	own := systemOf(f.name, filled)
	stated := own.over(shared.system)
	if stated.release == "" && stated.agrees(shared.foreign) {
		stated = shared.foreign.over(stated)
	}
	os, problem := m.choose(stated, artifact.SeriesOf(b.version))
	if reason := cmp.Or(problem, foreignArchitecture(vs)); reason != "" {
		m.omit(f.name, "", reason)
		return b, false
	}
	b.settings = m.translate(b.version, vs, slices.Concat(shared.stating, own.variables))
	b.settings["os"] = one(os)
	if slices.ContainsFunc(catalog.Components(), func(key string) bool { return b.settings[key] == nil }) {
		m.assume("a component whose version no file gives has nodekiln's default, which may not be image-builder's")
	}
	return b, true
}

func versionIn(vs variables) string {
	packaged, _, _ := strings.Cut(vs.get("kubernetes_deb_version"), "-")
	return strings.TrimPrefix(strings.ToLower(cmp.Or(vs.get("kubernetes_semver"), packaged)), "v")
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// nameVariants takes what tells a file's name from the others, once the version is left out:
// v1.33-gardener.json and extra_vars_133_gardener.json both give gardener.
func nameVariants(builds []build) {
	words, count := make([][]string, len(builds)), map[string]int{}
	for i, b := range builds {
		parts := strings.Split(b.version, ".")
		version := regexp.MustCompile(`v?` + parts[0] + `[._-]?` + parts[1] + `([._-]?` + parts[2] + `)?([^0-9]|$)`)
		name := version.ReplaceAllString(strings.ToLower(varFile.ReplaceAllString(b.file, "")), " $2")
		for _, word := range strings.Fields(notInName.ReplaceAllString(name, " ")) {
			if !slices.Contains(words[i], word) {
				words[i] = append(words[i], word)
				count[word]++
			}
		}
	}
	noise := []string{"extra", "vars", "overrides", "openstack", "kubernetes", "kube", "k8s", "default"}
	for i := range builds {
		own := slices.DeleteFunc(words[i],
			func(word string) bool { return count[word] == len(builds) || slices.Contains(noise, word) })
		builds[i].variant = cmp.Or(strings.Trim(fmt.Sprintf("%.40s", strings.Join(own, "-")), "-"),
			catalog.DefaultVariant)
	}
}

// levels is a catalog before it is written.
type levels struct {
	defaults settings
	variants map[string]settings
	series   []series
}

type series struct {
	name               string
	versions, variants []string
	settings           settings
}

// arrange puts each setting at the highest level that it holds for. The newest build settles a disagreement.
func arrange(builds []build) levels {
	l := levels{defaults: common(builds), variants: map[string]settings{}}
	for len(builds) > 0 {
		s := series{name: artifact.SeriesOf(builds[0].version)}
		var members []build
		for ; len(builds) > 0 && artifact.SeriesOf(builds[0].version) == s.name; builds = builds[1:] {
			members = append(members, builds[0])
		}
		own := common(members)
		for _, b := range members {
			s.versions = slices.Compact(append(s.versions, b.version))
			if b.variant == catalog.DefaultVariant {
				own = b.settings
			}
		}
		s.settings = own.beyond(l.defaults)
		for _, b := range members {
			s.variants = slice.AppendNew(s.variants, b.variant)
			if b.variant != catalog.DefaultVariant {
				l.variants[b.variant] = l.variants[b.variant].with(b.settings.beyond(own))
			}
		}
		l.series = append(l.series, s)
	}
	return l
}

func common(builds []build) settings {
	shared := maps.Clone(builds[0].settings)
	for _, b := range builds {
		maps.DeleteFunc(shared, func(key string, words []string) bool { return !slices.Equal(words, b.settings[key]) })
	}
	return shared
}

// beyond leaves out what is inherited. That goes for the items of a list too, if the levels' lists add up.
func (s settings) beyond(inherited settings) settings {
	rest := settings{}
	for key, words := range s {
		if replaces(key) && !slices.Equal(words, inherited[key]) {
			rest[key] = words
		} else if words = slice.Without(words, inherited[key]); len(words) > 0 {
			rest[key] = words
		}
	}
	return rest
}

func (s settings) with(more settings) settings {
	both := settings{}
	maps.Copy(both, s)
	maps.Copy(both, more)
	return both
}

const header = `# yaml-language-server: $schema=versions.schema.json
#
# Made from image-builder's variables by ` + "`nodekiln init --from`" + `.
# Every setting: https://github.com/nodekiln/nodekiln/blob/main/docs/reference/catalog.md
`

func (l levels) render(endOfLife func(series string) (time.Time, bool)) ([]byte, error) {
	root, variants, all := mapping(), mapping(), mapping()
	put(root, "schema", &yaml.Node{Kind: yaml.ScalarNode, Value: "1"})
	defaults := l.defaults.into(mapping())
	put(defaults, "scan", &yaml.Node{Kind: yaml.ScalarNode, Value: "true"})
	put(root, "defaults", defaults)
	for _, name := range sortedKeys(l.variants) {
		put(variants, name, l.variants[name].into(mapping()))
	}
	if len(l.variants) > 0 {
		put(root, "variants", variants)
	}
	for _, s := range l.series {
		entry := mapping()
		put(entry, "versions", sequence(s.versions))
		if !slices.Equal(s.variants, one(catalog.DefaultVariant)) {
			put(entry, "variants", sequence(s.variants))
		}
		if day, known := endOfLife(s.name); known {
			put(entry, "eol", &yaml.Node{Kind: yaml.ScalarNode, Value: day.Format(time.DateOnly)})
		}
		put(all, s.name, s.settings.into(entry))
	}
	put(root, "series", all)
	text, err := textfile.EncodeYAML(2, root)
	return []byte(header + text), err
}

func (s settings) into(node *yaml.Node) *yaml.Node {
	for _, t := range allTranslations() {
		switch words, inner := s[t.key], s.within(t.key); {
		case inner != nil:
			put(node, t.key, inner)
		case len(words) == 0:
		case t.shape != single:
			put(node, t.key, sequence(words))
		default:
			put(node, t.key, text(words[0]))
		}
	}
	return node
}

func mapping() *yaml.Node { return &yaml.Node{Kind: yaml.MappingNode} }

func text(value string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: value}
}

func put(node *yaml.Node, key string, value *yaml.Node) {
	node.Content = append(node.Content, text(key), value)
}

func sequence(words []string) *yaml.Node {
	return &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle, Content: slice.Map(words, text)}
}

// tryAlone has the catalog's own parser judge a version with some settings.
func tryAlone(version string, s settings) (img catalog.Image, problem string) {
	parts := strings.SplitN(version, ".", 3)
	only := series{name: strings.Join(parts[:min(len(parts), 2)], "."), versions: one(version),
		variants: one(catalog.DefaultVariant)}
	unknown := func(string) (time.Time, bool) { return time.Time{}, false }
	written, err := levels{defaults: s, series: []series{only}}.render(unknown)
	if err != nil {
		return img, err.Error()
	}
	c, err := catalog.Parse("", written)
	if invalid, ok := errors.AsType[*catalog.Invalid](err); ok {
		first := invalid.Problems[0]
		return img, strings.TrimSuffix(first.Message+"; "+first.Suggestion, "; ")
	}
	return c.Images()[0], ""
}
