package diff

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// recorded reports whether the build has its record: every one of those names kubeadm.
func recorded(b Build) bool { return len(b.Inputs.Components) > 0 }

func digest(sha256 string) string {
	if sha256 == "" {
		return ""
	}
	return "sha256:" + sha256
}

func identity(b Build) items {
	all := items{}
	all.set("kubernetes", b.Kubernetes)
	all.set("os", b.OS)
	all.set("variant", b.Variant)
	all.set("cpu", b.CPU)
	return all
}

func components(b Build) items {
	all := runtime(b)
	for _, c := range b.Inputs.Components {
		if stated := all[c.Name]; stated != nil {
			stated[0].digest = digest(c.SHA256)
		} else {
			all.add(c.Name, c.Version, digest(c.SHA256))
		}
	}
	return all
}

func runtime(b Build) items {
	all, v := items{}, cmp.Or(b.Inputs.Versions(), b.Versions)
	all.set("containerd", v.Containerd)
	all.set("runc", v.Runc)
	return all
}

func kernel(b Build) items {
	all := items{}
	all.set(inventory.Kernel, cmp.Or(b.Inputs.Versions(), b.Versions).Kernel)
	return all
}

func packages(b Build) items {
	all := items{}
	for _, p := range b.Inputs.Packages {
		all.add(p.Name, p.Version, digest(p.SHA256))
	}
	return all
}

func containers(b Build) items {
	all := items{}
	for _, image := range b.Inputs.Images {
		name := inventory.Place{Image: image.Ref}.Repository()
		all.add(name, strings.TrimLeft(image.Ref[len(name):], ":@"), image.Digest)
	}
	return all
}

func files(b Build) items {
	all := items{}
	for _, f := range b.Inputs.Local {
		all.add(f.Name, "", digest(f.SHA256))
	}
	return all
}

// libraries are all of the SBOM's packages but the node's own OS packages, which the record has.
func libraries(b Build) items {
	all := items{}
	for _, p := range b.Bill.Packages {
		switch image := p.Repository(); {
		case !p.Kind.OfOS():
			all.add(p.Name, p.Version, "")
		case image != "":
			all.add(p.Name+" in "+image, p.Version, "")
		}
	}
	return all
}

func (c *comparison) settings() {
	c.compare(Setting, described)
	const what = "the catalog's mirrors, modules, sysctls, kernel arguments, file modes and commit"
	shaped := func(b Build) bool { return b.Settings != nil }
	if !c.both(what, "was adopted, or has an earlier release's record", shaped) {
		return
	}
	c.compare(Setting, settings)
	if (c.from.Catalog != nil || c.to.Catalog != nil) &&
		c.both("the catalog's commit", "was made outside git", func(b Build) bool { return b.Catalog != nil }) {
		c.compare(Setting, commit)
	}
	before, after := settings(c.from), settings(c.to)
	for _, name := range slices.Sorted(maps.Keys(before)) {
		withheld := func(i item) bool {
			return strings.Contains(i.value, artifact.Withheld) && slices.Contains(after[name], i)
		}
		if slices.ContainsFunc(before[name], withheld) {
			c.Unknown = append(c.Unknown, Unknown{name, "a value there may be secret, and is in no record"})
		}
	}
}

// described are the settings that every record has.
func described(b Build) items {
	all := items{}
	all.set("format", b.Format)
	all.set("compression", b.Compression)
	if b.VirtualSize > 0 {
		all.set("disk size in bytes", strconv.FormatInt(b.VirtualSize, 10))
	}
	all.set("image_repository", b.Inputs.ImageRepository)
	all.set("builder's revision", b.Builder.Revision)
	all.each("drivers", b.Drivers)
	all.each("smoke", b.Suites)
	all.each("tags", b.Glance.Tags)
	all.each("omit_properties", b.Glance.Omit)
	for key, value := range b.Glance.Properties {
		all.add("properties: "+key, value, "")
	}
	return all
}

// each adds the members of a list whose order does not count.
func (all items) each(name string, values []string) {
	for _, value := range values {
		all.set(name, value)
	}
}

func settings(b Build) items {
	all, s := items{}, b.Settings
	all.each("packages", s.Packages)
	all.each("images", s.Images)
	all.each("modules", s.Modules)
	all.set("hooks", s.Hooks...)
	all.set("kernel_args", s.KernelArgs...)
	all.set("datasources", s.Datasources...)
	all.set("ntp_servers", s.NTPServers...)
	all.each("storage", s.Storage)
	all.set("proxy: http", s.Proxy.HTTP)
	all.set("proxy: https", s.Proxy.HTTPS)
	all.each("proxy: no_proxy", s.Proxy.NoProxy)
	for key, value := range s.Kubelet.Values() {
		all.set("kubelet: "+key, value)
	}
	for _, check := range s.SmokeChecks {
		all.add("smoke_checks: "+check.Name, "", digest(check.SHA256))
	}
	for _, name := range s.PackerVariables {
		all.set("packer: variables", name+"="+artifact.Withheld)
	}
	for _, r := range s.AptRepositories {
		all.set("apt_repositories: "+r.Name, append([]string{r.URL, r.Suite}, r.Components...)...)
	}
	for _, f := range s.Files {
		all.set("files: "+f.Path, f.Mode, f.Owner)
	}
	for registry, mirrors := range s.RegistryMirrors {
		all.set("registry_mirrors: "+registry, mirrors...)
	}
	for key, value := range s.Sysctls {
		all.add("sysctls: "+key, value, "")
	}
	return all
}

func commit(b Build) items {
	value := b.Catalog.ID
	if b.Catalog.Modified {
		value += " with edits"
	}
	return items{"catalog's commit": {{value: value}}}
}
