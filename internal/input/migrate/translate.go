package migrate

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/arch"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/manifests"
)

// translation is how one of the catalog's settings comes from image-builder's variables.
type translation struct {
	key, variable string
	shape         shape
	from          func(value string) []string
	of            func(catalog.Image) []string
}

// shape is that of a setting's value.
type shape int

const (
	single    shape = iota
	addedList       // to that of the level above
	wholeList       // which replaces that one
)

func allTranslations() []translation { return append(translations(), nodeTranslations()...) }

func replaces(key string) bool {
	whole := func(t translation) bool { return t.key == key && t.shape == wholeList }
	return slices.ContainsFunc(allTranslations(), whole)
}

func one(value string) []string { return []string{value} }

func translations() []translation {
	version := func(value string) []string {
		upstream, _, _ := strings.Cut(strings.TrimPrefix(strings.ToLower(value), "v"), "-")
		return one(upstream)
	}
	exact := func(value string) []string { return one(strings.TrimPrefix(strings.ToLower(value), "v")) }
	return []translation{
		{"os", "build_name", single, one, func(i catalog.Image) []string { return one(i.OS) }},
		{"containerd", "containerd_version", single, exact,
			func(i catalog.Image) []string { return one(i.Containerd) }},
		{"runc", "runc_version", single, exact, func(i catalog.Image) []string { return one(i.Runc) }},
		{"cni", "kubernetes_cni_semver", single, version, func(i catalog.Image) []string { return one(i.CNI) }},
		{"crictl", "crictl_version", single, exact, func(i catalog.Image) []string { return one(i.Crictl) }},
		{"image_repository", "kubernetes_container_registry", single, one,
			func(i catalog.Image) []string { return one(i.ImageRepository) }},
		{"disk_size", "disk_size", single, diskSize,
			func(i catalog.Image) []string { return one(strconv.FormatInt(i.DiskSize>>20, 10) + "MiB") }},
		{"format", "format", single, one, func(i catalog.Image) []string { return one(i.Format) }},
		{"packages", "extra_debs", addedList, words,
			func(i catalog.Image) []string { return slices.Sorted(slices.Values(i.Packages)) }},
		{"kernel_args", "extra_kernel_boot_params", addedList, words,
			func(i catalog.Image) []string { return i.KernelArgs }},
		{"images", "additional_registry_images_list", addedList, references, prePulled},
	}
}

// words also takes the inner quotes that older releases of image-builder asked for.
func words(value string) []string { return strings.Fields(strings.Trim(value, `"'`)) }

func references(value string) (refs []string) {
	for _, ref := range words(strings.ReplaceAll(value, ",", " ")) {
		if !strings.ContainsAny(ref[strings.LastIndexByte(ref, '/')+1:], ":@") {
			ref += ":latest"
		}
		refs = append(refs, ref)
	}
	return refs
}

func prePulled(img catalog.Image) []string {
	refs := slice.Map(img.Images, func(image catalog.PrePull) string { return image.Ref })
	slices.Sort(refs)
	return refs
}

// diskSize reads a bare number as Packer's QEMU builder does, in MiB.
func diskSize(value string) []string {
	switch mib, err := strconv.Atoi(value); {
	case err != nil:
		return one(value)
	case mib%1024 == 0:
		return one(strconv.Itoa(mib/1024) + "GiB")
	}
	return one(value + "MiB")
}

// translate returns the settings for some variables, and reports the rest. Those that state the OS are done.
func (m *migration) translate(version string, vs variables, done []string) settings {
	done = append(done, "kubernetes_semver", "kubernetes_series", "kubernetes_cni_source_type",
		"load_additional_components", "additional_registry_images")
	result := settings{}
	for _, t := range translations() {
		name, value := source(t, vs)
		done = append(done, name)
		if t.key == "os" || value == "" && !vs[name].complex {
			continue
		}
		words := t.from(value)
		_, problem := tryAlone(version, settings{t.key: words})
		switch {
		case !vs.isPlain(name):
			m.omit(vs[name].file, name, "its value is not plain text; set "+t.key+" in the catalog")
		case t.key == "images" && (vs.unset("load_additional_components") || vs.unset("additional_registry_images")):
			m.omit(vs[name].file, name,
				"it has no effect without load_additional_components and additional_registry_images")
		case problem != "":
			m.omit(vs[name].file, name, problem)
		case len(words) > 0:
			result[t.key] = words
		}
	}
	done = append(done, m.translateNode(version, vs, result)...)
	for name, v := range vs {
		if !slices.Contains(done, name) && !vs.unset(name) {
			m.omit(v.file, name, advice(name))
		}
	}
	return result
}

// source finds the variable that decides a setting.
func source(t translation, vs variables) (name, value string) {
	if t.key == "cni" && !strings.EqualFold(vs.get("kubernetes_cni_source_type"), "http") {
		// image-builder then installs the package, whatever kubernetes_cni_semver says.
		t.variable = "kubernetes_cni_deb_version"
	}
	return t.variable, vs.get(t.variable)
}

func foreignArchitecture(vs variables) string {
	if name := vs.get("kubernetes_goarch"); name != "" && name != arch.Node.Name {
		return "nodekiln builds for " + arch.Node.Name + " only"
	}
	return ""
}

// hints say what to do about a variable that no setting matches. The first match counts.
var hints = []struct {
	names *regexp.Regexp
	text  string
}{
	{statesSystem, "another variable states the OS, and this one does not agree with it"},
	{regexp.MustCompile(`^kubernetes_cni_semver$`),
		"it has no effect unless kubernetes_cni_source_type is http; set cni to choose a version"},
	{regexp.MustCompile(`^kubernetes_(deb|rpm|source_type|cni_(deb|rpm))`),
		"nodekiln installs upstream's binaries, and not Kubernetes's packages"},
	{regexp.MustCompile(`_http_source$|^(containerd|crictl|runc)_(service_)?url$`),
		"downloads come from upstream, or from --mirror"},
	{regexp.MustCompile(`^(containerd|crictl|runc|kubernetes_cni)_(sha256|http_checksum)`),
		"`nodekiln lock` finds the checksums"},
	{regexp.MustCompile(`^ubuntu_(security_)?repo$`), "give another OS archive with --os-archive"},
	{regexp.MustCompile(`^pause_image$`), "the pause image is the one that kubeadm asks for"},
	{regexp.MustCompile(`extra_repos$|public_repos$`), "add repositories, with their keys, under apt_repositories"},
	{regexp.MustCompile(`custom_role|^ansible_`),
		"nodekiln runs no Ansible; put your own steps under hooks, or keep your template with `builder: packer`"},
	{regexp.MustCompile(`^containerd_|^ecr_|^additional_|^pip_conf_file$`),
		"add what you need of it under files, images or hooks"},
	{regexp.MustCompile(`^goss_`), "the smoke test takes the place of goss"},
	{regexp.MustCompile(`rpm|^redhat_`), "nodekiln builds Debian and Ubuntu only"},
	{regexp.MustCompile(`^(iso|boot|ssh|output|shutdown|source_image)|` +
		`^(accelerator|cpus|memory|headless|firmware|flavor|networks|floating_ip_network|guest_os_type|unmount_iso)$`),
		"nodekiln builds with no installer and no virtual machine; base names a cloud image to start from"},
}

func advice(name string) string {
	for _, hint := range hints {
		if hint.names.MatchString(name) {
			return hint.text
		}
	}
	return "the catalog has no such setting"
}

// system is what files state of the OS. Either part may be missing.
type system struct {
	distro, release string
	file            string
	variables       []string // those that say this and nothing else
	unread          string   // a variable that states something which we cannot read
}

var (
	// Sites' templates have many names for the variables that state the OS.
	statesSystem = regexp.MustCompile(`^(distro|distribution|os|ubuntu|debian)` +
		`(_(name|distro|(release_)?version(_slug)?|release|codename|series|suite|display_name))?$`)
	// These are free text, which often has the OS in it.
	mentionsSystem = []string{"source_image_name", "source_image", "base_image", "iso_url", "image_name"}

	distroName = regexp.MustCompile(`ubuntu|debian|flatcar|rocky(?:linux)?|alma(?:linux)?\b|` +
		`centos|rhel|photon|azurelinux|amazon|windows|fedora|suse|gardenlinux`)
	releaseAfter  = regexp.MustCompile(`ubuntu[-_ ]?([12]\d)[-_.]?(04|10)|debian[-_ ]?(\d\d)(?:\D|$)`)
	releaseNumber = regexp.MustCompile(`^(?:([12]\d)\.?(04|10)|(\d\d?))(?:[. ]|$)`)
	codenames     = map[string]string{
		"bionic": "ubuntu-18.04", "focal": "ubuntu-20.04", "jammy": "ubuntu-22.04", "noble": "ubuntu-24.04",
		"resolute": "ubuntu-26.04", "bullseye": "debian-11", "bookworm": "debian-12", "trixie": "debian-13",
		"forky": "debian-14",
	}
)

// systemIn reads the OS out of a text such as ubuntu-2204, jammy or debian.
func systemIn(text string) system {
	text = strings.ToLower(text)
	if match := releaseAfter.FindStringSubmatch(text); match != nil {
		return numbered("debian", match)
	}
	for _, word := range notInName.Split(text, -1) {
		if distro, release, ok := strings.Cut(codenames[word], "-"); ok {
			return system{distro: distro, release: release}
		}
	}
	return system{distro: distroName.FindString(text)}
}

// numbered takes a match of Ubuntu's year and month, or else of the one number that other distributions have.
func numbered(distro string, match []string) system {
	if match[1] != "" {
		return system{distro: "ubuntu", release: match[1] + "." + match[2]}
	}
	return system{distro: distro, release: match[3]}
}

// systemOf gathers what a file states. build_name counts first, and the file's own name last.
func systemOf(name string, vs variables) system {
	stating := slices.DeleteFunc(sortedKeys(vs),
		func(v string) bool { return !statesSystem.MatchString(v) || vs.unset(v) })
	all := system{file: name}
	for _, variable := range slices.Concat([]string{"build_name"}, stating, mentionsSystem) {
		one := systemIn(vs.get(variable))
		if slices.Contains(stating, variable) {
			if match := releaseNumber.FindStringSubmatch(vs.get(variable)); match != nil {
				one = numbered(systemIn(variable).distro, match)
			} else if !one.stated() {
				all.unread = variable
			}
		}
		if one.stated() && all.agrees(one) {
			all = all.with(one)
			if !slices.Contains(mentionsSystem, variable) {
				all.variables = append(all.variables, variable)
			}
		}
	}
	if named := systemIn(name); all.agrees(named) {
		all = all.with(named)
	}
	return all
}

func (s system) stated() bool { return s.distro != "" || s.release != "" || s.unread != "" }

func (s system) agrees(other system) bool {
	same := func(a, b string) bool { return a == "" || b == "" || a == b }
	return same(s.distro, other.distro) && same(s.release, other.release)
}

// with fills in what s leaves open.
func (s system) with(other system) system {
	s.distro, s.release = cmp.Or(s.distro, other.distro), cmp.Or(s.release, other.release)
	return s
}

// over lets a later file's word replace an earlier one's, and keeps of that what agrees with it.
func (s system) over(earlier system) system {
	switch {
	case !s.stated():
		return earlier
	case s.unread == "" && s.agrees(earlier):
		s.unread = earlier.unread
		return s.with(earlier)
	}
	return s
}

// name is as the catalog writes it.
func (s system) name() string { return strings.Trim(s.distro+"-"+s.release, "-") }

// foreign says that nodekiln does not build what is stated, if so.
func (s system) foreign() string {
	builds := func(os manifests.OS) bool { return s.agrees(system{distro: os.Distro, release: os.Release}) }
	if slices.ContainsFunc(manifests.Systems(), builds) {
		return ""
	}
	return "nodekiln does not build " + s.name()
}

// choose returns the OS for a release of Kubernetes. It guesses only what no file states.
func (m *migration) choose(s system, series string) (name, problem string) {
	advice := "; set build_name to one of " + strings.Join(manifests.SystemNames(), ", ")
	switch {
	case s.foreign() != "":
		return "", s.foreign() + ", which " + s.file + " states" + advice
	case slices.Contains(manifests.SystemNames(), s.name()):
		return s.name(), ""
	case s.unread != "":
		return "", s.unread + " states an OS that nodekiln does not know" + advice
	case s.stated() && s.name() != "ubuntu":
		return "", s.file + " says only " + s.name() + " of the OS" + advice
	}
	name, which := "ubuntu-24.04", "from 1.33 on"
	if artifact.CompareVersions(series, "1.33") < 0 {
		name, which = "ubuntu-22.04", "up to 1.32"
	}
	m.assume("where no file names the OS's release, it is " + name + " " + which)
	return name, ""
}
