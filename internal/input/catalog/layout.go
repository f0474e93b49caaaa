package catalog

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/driver"
	"github.com/nodekiln/nodekiln/manifests"
)

// document is a catalog as it is written.
type document struct {
	defaults layer
	variants map[string]placed[layer]
	series   map[string]placed[seriesEntry]

	retention *Retention
}

type seriesEntry struct {
	versions []placed[string]
	variants []placed[string]
	eol      placed[time.Time]
	hold     bool
	settings layer
}

// layout is the whole grammar of a catalog, for the parser and for the JSON Schema.
func layout() kind[document] {
	definitions := map[string]*jsonschema.Schema{}
	table := settings()
	for i, f := range table {
		definitions[f.name] = &f.schema
		table[i].schema = jsonschema.Schema{Ref: "#/definitions/" + f.name}
	}
	level := lenient(object(table...))
	k := object(
		required("schema", "1", "The version of the catalog's format.", schemaVersion, func(*document, string) {}),
		optional("defaults", "Settings for every image.", level, func(d *document, l layer) { d.defaults = l }),
		optional("variants",
			"Named sets of settings. Each gives a further image for every version of a series that lists it.",
			members(refine(label("a variant's name"), definable), level),
			func(d *document, m map[string]placed[layer]) { d.variants = m }),
		required("series", `{"1.35": {versions: [1.35.6]}}`, `The Kubernetes series to build, by name, such as "1.35".`,
			filled(members(seriesName, series(table)), `add one, such as "1.35": {versions: [1.35.6]}`),
			func(d *document, m map[string]placed[seriesEntry]) { d.series = m }),
		optional("retention", "What prune keeps when it is given no policy, as in the daily workflow. "+
			"What is in use always stays.", retention, func(d *document, r *Retention) { d.retention = r }),
	)
	k.schema.Definitions = definitions
	return k
}

func series(table []field[layer]) kind[seriesEntry] {
	fields := []field[seriesEntry]{
		required("versions", "[...]", "The releases of this series to build.",
			filled(each(kubernetesVersion), "add a release, or remove the series"),
			func(s *seriesEntry, l []placed[string]) { s.versions = l }),
		optional("variants", "The variants to build of each release. Default: [default].",
			filled(each(label("a variant's name")), "name a variant, or remove the key"),
			func(s *seriesEntry, l []placed[string]) { s.variants = l }),
		optional("eol", "The last day of upstream's support. After it, nodekiln warns.",
			withPlace(date), func(s *seriesEntry, day placed[time.Time]) { s.eol = day }),
		optional("hold", "Marks a series that is to get no new releases automatically. Default: false.",
			boolean, func(s *seriesEntry, hold bool) { s.hold = hold }),
	}
	for _, f := range table {
		fields = append(fields, field[seriesEntry]{name: f.name, schema: f.schema,
			read: func(v value, s *seriesEntry) { f.read(v, &s.settings) }})
	}
	return object(fields...)
}

// lenient passes on what an object could read, so that one bad key hides no other problem.
func lenient[T any](k kind[T]) kind[T] {
	return kind[T]{k.schema, func(v value) (T, bool) {
		read, _ := k.read(v)
		return read, true
	}}
}

var schemaVersion = refine(line, func(v value, text string) (string, bool) {
	return text, text == "1" ||
		v.fail("this nodekiln reads schema 1, not "+quote(text), "write `schema: 1`, or use a newer nodekiln")
}).withSchema(jsonschema.Schema{Enum: []any{1}})

// label is a name that is safe in file names and URLs.
func label(what string) kind[string] {
	return word(fmt.Sprintf(`^[a-z0-9]([a-z0-9-]{0,%d}[a-z0-9])?$`, maxName-2), what,
		fmt.Sprintf("use up to %d lower-case letters, digits and inner hyphens", maxName), fold)
}

func definable(v value, name string) (string, bool) {
	return name, name != DefaultVariant ||
		v.fail("the variant "+quote(name)+" cannot be defined", "put its settings under defaults")
}

// settings is the table of keys that are valid in defaults, in a series and in a variant.
func settings() []field[layer] {
	return []field[layer]{
		replaces("os", "The operating system. Default: debian-13.",
			enum(manifests.SystemNames()...), func(d *draft) *string { return &d.OS }),
		replaces("cpu", "The oldest CPU that the image is for. Default: x86-64-v1.",
			baseline, func(d *draft) *string { return &d.CPU }),
		replaces("containerd", "containerd's version, or distro for the distribution's package. Default: 2.3.2.",
			componentVersion, func(d *draft) *string { return &d.Containerd }),
		replaces("runc", "runc's version, or distro. Default: 1.4.3.",
			componentVersion, func(d *draft) *string { return &d.Runc }),
		replaces("cni", "The version of the CNI plugins, or distro. Default: 1.9.1.",
			componentVersion, func(d *draft) *string { return &d.CNI }),
		replaces("crictl", "crictl's version. Default: the first release of the Kubernetes series.",
			componentVersion, func(d *draft) *string { return &d.Crictl }),
		replaces("drivers", "The consumers that are to use the image. Default: capo, magnum-cluster-api.",
			filled(set(enum(driver.Names()...)), "name a driver, or remove the key"),
			func(d *draft) *[]string { return &d.Drivers }),

		replaces("smoke", "The smoke suites that the image must pass; base is always one. "+
			"Default: external-cloud, and addons if there are any.",
			set(enum(artifact.Suites()...), artifact.BaseSuite), func(d *draft) *[]string { return &d.testing.Named }),
		replaces("smoke_runners", "Where the image must pass: qemu on the build host, nova in a cloud, "+
			"capo through Cluster API. Default: qemu.",
			runners, func(d *draft) *[]artifact.Runner { return &d.testing.Runners }),
		adds("addons", "What the site installs in each cluster, its pod network included.",
			addon, func(a Addon) string { return a.Name }, func(d *draft) *[]Addon { return &d.testing.Addons }),
		adds("smoke_kubelet_args", "Flags that the site's cluster templates give the kubelet beside "+
			"--cloud-provider=external, for the smoke test to give too.",
			kubeletArg, beforeEquals, func(d *draft) *[]string { return &d.testing.KubeletArgs }),
		adds("smoke_checks", "The site's own checks, which the suite base runs on the node once the cluster works.",
			siteCheck, func(c SiteCheck) string { return c.Name },
			func(d *draft) *[]SiteCheck { return &d.testing.Checks }),
		adds("cpu_allow", "Paths or patterns of programs, in the image or its container images, that may need a "+
			"newer CPU than cpu.",
			pathPattern, itself, func(d *draft) *[]string { return &d.testing.CPUAllow }),
		optional("scan", "Whether the image must pass a scan for known vulnerabilities: true, false, or a rule. "+
			"Default: false.",
			scanKeys, func(l *layer, more layer) { *l = append(*l, more...) }),

		replaces("builder", "What makes the disk: nodekiln itself, or a Packer template. Default: nodekiln.",
			enum(nativeBuilder, packerBuilder), func(d *draft) *string { return &d.builder }),
		optional("packer", "The template that builds the image, with builder: packer.",
			lenient(packerKeys), func(l *layer, more layer) { *l = append(*l, more...) }),

		replaces("base", "A cloud image to start from, or none to install the OS from packages. Default: none.",
			baseDisk, func(d *draft) *Base { return &d.Base }),
		adds("packages", "Further OS packages, each as name or name=version.",
			debianPackage, beforeEquals, func(d *draft) *[]string { return &d.Packages }),
		adds("apt_repositories", "Further sources of OS packages.",
			aptRepository, func(r AptRepository) string { return r.Name },
			func(d *draft) *[]AptRepository { return &d.AptRepositories }),
		adds("ca_certificates", "PEM files with certificate authorities that the node trusts, relative to the catalog.",
			hostPath, itself, func(d *draft) *[]string { return &d.CACertificates }),
		adds("files", "Files to put in the image. They override nodekiln's own.",
			file, func(f File) string { return f.Path }, func(d *draft) *[]File { return &d.Files }),
		adds("hooks", "Scripts to run in the image, in order, as root and with no network.",
			hook, whole, func(d *draft) *[]Hook { return &d.Hooks }),

		adds("images",
			"Further container images to pre-pull: each a reference, or a map from CPU baseline to reference.",
			prePull, whole, func(d *draft) *[]imageChoice { return &d.choices }),
		replaces("image_repository",
			"kubeadm's imageRepository, which the control plane's images are named for. Default: registry.k8s.io.",
			imageRepository, func(d *draft) *string { return &d.ImageRepository }),
		merges("registry_mirrors",
			"For each registry host, or _default, the mirrors that the node's containerd tries first.",
			dictionary(registryHost, filled(set(serverURL), "give the URL of a mirror")),
			func(d *draft) *map[string][]string { return &d.RegistryMirrors }),

		replaces("ntp_servers", "The node's time servers, in place of the distribution's.",
			set(ntpServer), func(d *draft) *[]string { return &d.NTPServers }),
		nested("proxy", "The proxy that containerd pulls through: a URL, a map, or none. Default: none.", proxyKeys),
		nested("kubelet", "Settings of the kubelet, named as in KubeletConfiguration. They need Kubernetes "+
			firstDropIns+".", kubeletKeys),
		adds("storage", "The kinds of storage that the node is ready for, with all that CSI drivers need of it.",
			storageKind, itself, func(d *draft) *[]string { return &d.Storage }),

		// Order and repeats matter, as in hugepagesz=1G hugepages=4 hugepagesz=2M hugepages=4.
		setting("kernel_args", "Further words for the kernel's command line.", kernelArgs,
			func(d *draft, words []string) { d.KernelArgs = append(d.KernelArgs, words...) }),
		merges("sysctls", "Kernel parameters to set at boot.",
			sysctls, func(d *draft) *map[string]string { return &d.Sysctls }),
		adds("modules", "Kernel modules to load at boot.",
			module, itself, func(d *draft) *[]string { return &d.Modules }),
		replaces("datasources", "cloud-init's datasources, in order. Default: ConfigDrive, OpenStack.",
			filled(set(datasource), "name a datasource, or remove the key"),
			func(d *draft) *[]string { return &d.Datasources }),
		replaces("disk_size", "The disk's virtual size, from 4GiB to 1TiB. Default: 8GiB.",
			diskSize, func(d *draft) *int64 { return &d.DiskSize }),
		replaces("format", "The disk's file format. Default: qcow2.",
			enum("qcow2", "raw"), func(d *draft) *string { return &d.Format }),
		replaces("compression", "How a qcow2 file is compressed. Default: zlib.",
			enum("zlib", "zstd"), func(d *draft) *string { return &d.Compression }),

		merges("properties", "Further properties of the image in Glance.",
			properties, func(d *draft) *map[string]string { return &d.Properties }),
		adds("omit_properties", "Default properties that the image goes without, for a Glance that protects them.",
			omittable(), itself, func(d *draft) *[]string { return &d.OmitProperties }),
		adds("tags", "Further tags of the image in Glance.",
			glanceName, itself, func(d *draft) *[]string { return &d.Tags }),
	}
}

// set is a list without repeats, which starts with always.
func set(item kind[string], always ...string) kind[[]string] {
	return convert(list(item), func(read []string) []string { return union(itself, always, read) })
}

//go:embed starter.yaml
var starter string

// Starter returns a commented catalog to begin with. It expects Schema beside it, as versions.schema.json.
func Starter() []byte { return []byte(starter) }

// Schema returns the catalog's JSON Schema, for editors. It describes the usual
// spellings; the parser takes more, and also checks what a schema cannot.
func Schema() []byte {
	schema := layout().schema
	schema.Schema = "http://json-schema.org/draft-07/schema#"
	schema.Title = "nodekiln catalog"
	schema.Description = "The Kubernetes node images that nodekiln builds."
	text, err := json.MarshalIndent(&schema, "", "  ")
	if err != nil {
		panic(err) // the table is compiled in, and a test writes it
	}
	return append(text, '\n')
}

// number has no leading zero, and fits any integer type.
const number = `(0|[1-9][0-9]{0,5})`

const oldestSeries = "1.27"

var preRelease = regexp.MustCompile(`^v?\d+\.\d+\.\d+[-+]`)

// release is a final version, returned without its v.
func release(pattern, suggestion string) kind[string] {
	final := convert(word(pattern, "a version", suggestion, fold), withoutV)
	return kind[string]{final.schema, func(v value) (string, bool) {
		if preRelease.MatchString(fold(v.Value)) {
			return "", v.fail(quote(v.Value)+" is a pre-release or a packaged version",
				"use a final upstream release, with nothing after its three numbers")
		}
		return final.read(v)
	}}
}

func withoutV(text string) string { return strings.TrimPrefix(text, "v") }

var kubernetesVersion = release(`^v?`+number+`\.`+number+`\.`+number+`$`, "write all three numbers, as in 1.35.6")

var componentVersion = release(`^(v?`+number+`\.`+number+`\.`+number+`|`+Distro+`)$`,
	"write all three numbers, as in 1.4.3, or "+Distro)

var seriesName = refine(word(`^v?1\.`+number+`$`, "a Kubernetes series", `write its two numbers, as in "1.35"`, fold),
	func(v value, name string) (string, bool) {
		if name = withoutV(name); artifact.CompareVersions(name, oldestSeries) < 0 {
			v.fail("Kubernetes "+name+" is too old", "nodekiln builds "+oldestSeries+" and later")
		}
		return name, true
	})
