package doctor

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/finding"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/driver"
	"github.com/nodekiln/nodekiln/manifests"
)

var (
	// bareName is as in ubuntu-22.04-v1.31.4.
	bareName = regexp.MustCompile(`(?i)^(ubuntu|debian|flatcar|rocky|rockylinux)[-_ \d.]*[-_ ]v1\.\d\d\.\d+$`)
	// heatName is of an image whose os_distro must be more than fedora.
	heatName = regexp.MustCompile(`(?i)core[-_ ]?os|atomic`)
	word     = regexp.MustCompile(`[a-z]+`)
)

// isNode reports whether an image is, by its own account, a Kubernetes node image.
func isNode(img Image) bool {
	p := img.Properties
	switch {
	case p["image_type"] == "snapshot" || p["image_type"] == "backup": // Nova copies a node's properties to these
		return false
	case img.Copy: // only CAPO is led to it, which needs no property
		return false
	case img.State != "" || p["kube_version"] != "" || p["os_purpose"] == "k8snode":
		return true
	case forHeat(p["os_distro"]):
		return false
	case p["magnum_driver"] != "" || bareName.MatchString(img.Name):
		return true
	}
	return driver.MentionsKubernetes(img.Name) &&
		(versionInName(img.Name).series != "" || p["os_purpose"] == "" && len(distrosIn(img.Name)) > 0)
}

// forHeat reports whether a distribution is one on which Magnum's older driver installs Kubernetes by itself.
func forHeat(distro string) bool {
	return slices.Contains([]string{"fedora-coreos", "fedora-atomic", "coreos"}, distro)
}

// distrosIn returns the distributions that some texts mention, as os_distro spells them.
func distrosIn(texts ...string) (distros []string) {
	for _, w := range word.FindAllString(strings.ToLower(strings.Join(texts, " ")), -1) {
		switch w {
		case "ubuntu", "focal", "jammy", "noble", "resolute":
			distros = append(distros, "ubuntu")
		case "debian", "bullseye", "bookworm", "trixie":
			distros = append(distros, "debian")
		case "rocky", "rockylinux":
			distros = append(distros, "rockylinux")
		case "flatcar", "almalinux", "centos", "fedora", "rhel", "gardenlinux", "opensuse", "sles", "talos", "windows":
			distros = append(distros, w)
		}
	}
	return slice.SortedSet(distros)
}

// distroOf returns the one distribution that the name, the os: tags and os_distro itself all point to, if there is one.
func distroOf(img Image) string {
	current := strings.TrimSpace(img.Properties["os_distro"])
	tags := slice.Filter(img.Tags, func(tag string) bool { return strings.HasPrefix(tag, "os:") })
	distros := distrosIn(append(tags, img.Name, current)...)
	if len(distros) != 1 || current != "" && len(distrosIn(current)) == 0 ||
		current == "" && heatName.MatchString(img.Name) {
		return ""
	}
	return distros[0]
}

var releaseInName = regexp.MustCompile(`(?i)ubuntu[-_ ]?(\d\d)\.?(04|10)(?:\D|$)|debian[-_ ]?(1\d)(?:\D|$)`)

// releaseOf returns the os_version that the name gives, if it does.
func releaseOf(img Image) string {
	switch parts := releaseInName.FindStringSubmatch(img.Name); {
	case parts == nil || distroOf(img) == "":
		return ""
	case parts[3] != "":
		return parts[3]
	default:
		return parts[1] + "." + parts[2]
	}
}

// version is a Kubernetes version, as far as a text gives it.
type version struct {
	series, patch string
	early         bool // an alpha, a beta or a release candidate
}

const versionPattern = `v?(1\.\d\d?)(?:\.(\d+))?([-.+_]?(?:alpha|beta|rc))?(?:\D|$)`

var (
	leadingVersion = regexp.MustCompile(`(?i)^\s*` + versionPattern)
	kubeVersion    = regexp.MustCompile(`(?i)(?:kube|kubernetes|k8s)[-_ ]?` + versionPattern)
	anyVersion     = regexp.MustCompile(`(?i)(?:^|[^0-9.])` + versionPattern)
)

func versionOf(parts []string) version {
	if parts == nil {
		return version{}
	}
	return version{parts[1], parts[2], parts[3] != ""}
}

func parseVersion(text string) version { return versionOf(leadingVersion.FindStringSubmatch(text)) }

// versionInName takes the version after "kube", or else the only one that Kubernetes could have.
func versionInName(name string) version {
	if parts := kubeVersion.FindStringSubmatch(name); parts != nil {
		return versionOf(parts)
	}
	// A match takes the separator after it, which the next one needs too.
	spaced := strings.NewReplacer("-", "--", "_", "__", " ", "  ").Replace(name)
	found := slice.Filter(anyVersion.FindAllStringSubmatch(spaced, -1),
		func(parts []string) bool { return len(parts[1]) == len("1.35") })
	if len(found) != 1 {
		return version{}
	}
	v := versionOf(found[0])
	v.early = slices.ContainsFunc(word.FindAllString(strings.ToLower(name), -1),
		func(w string) bool { return w == "alpha" || w == "beta" || w == "rc" })
	return v
}

func (v version) String() string { return strings.TrimSuffix("v"+v.series+"."+v.patch, ".") }

// contradicts compares as much as both give.
func (v version) contradicts(other version) bool {
	differ := func(a, b string) bool { return a != "" && b != "" && a != b }
	return differ(v.series, other.series) || differ(v.patch, other.patch)
}

// kubernetes prefers the property to the name.
func kubernetesOf(img Image) version {
	stated, named := parseVersion(img.Properties["kube_version"]), versionInName(img.Name)
	if stated.series == "" || stated.patch == "" && named.patch != "" && !stated.contradicts(named) {
		return named
	}
	return stated
}

// checkRecord judges the properties. node says that the image is known to be a node image.
func (a *audit) checkRecord(img Image, node bool) []symptom {
	faults := a.drivers.Check(img.Record)
	about := func(what string) []driver.Fault {
		return slice.Filter(faults, func(f driver.Fault) bool { return f.About == what })
	}
	symptoms := slices.Concat(a.checkDistro(img, about("os_distro")), checkVersion(img, about("kube_version"), node),
		checkDisk(img), a.checkMagnumDriver(img))
	rest := slice.Filter(faults, func(f driver.Fault) bool {
		return f.About != "name" && !slices.ContainsFunc(symptoms, func(s symptom) bool { return s.check == f.About })
	})
	symptoms = append(symptoms,
		a.checkSCS(img, slice.Filter(rest, func(f driver.Fault) bool { return f.Driver == scs }), node)...)
	for _, f := range about("name") {
		// Few clouds have cluster stacks, and most names were never meant for them.
		if f.Driver == scs || a.chosen(img, f.Driver) {
			symptoms = append(symptoms, symptom{severity: errorIf(a.chosen(img, f.Driver)), check: "name",
				cause: f.Problem, fix: f.Fix, says: f.Says})
		}
	}
	return symptoms
}

const scs = "scs"

func said(faults []driver.Fault) (messages []driver.Message) {
	for _, f := range faults {
		messages = slice.AppendNew(messages, f.Says...)
	}
	return messages
}

// repairing makes setting a property the symptom's fix.
func (s symptom) repairing(img Image, property, value string) []symptom {
	s.edits = []driver.Edit{{Property: property, From: img.Properties[property], To: value}}
	s.fix = command(img, "--property "+property+"="+value)
	if property == "min_disk" {
		s.fix = command(img, "--min-disk "+value)
	}
	return []symptom{s}
}

func (a *audit) checkDistro(img Image, faults []driver.Fault) []symptom {
	current, likely := img.Properties["os_distro"], distroOf(img)
	s := symptom{
		severity: finding.Error, check: "os_distro", says: said(faults),
		fix: "find the distribution in the image's /etc/os-release, then " +
			command(img, "--property os_distro=DISTRO"),
	}
	providers, named := a.drivers.Providing(current), distrosIn(img.Name)
	wanting := slice.Filter(faults, func(f driver.Fault) bool { return a.chosen(img, f.Driver) })
	switch {
	case len(faults) > 0 && current == "":
		s.cause = "os_distro is missing"
	case len(faults) > 0 && len(providers) == 0:
		s.cause = fmt.Sprintf("os_distro is %q, which is not provided by %s", current,
			strings.Join(a.drivers.Magnum().Names(), " or "))
		if len(a.drivers.Providing(likely)) == 0 && likely != "" {
			s.fix = faults[0].Fix
			return []symptom{s}
		}
	case current != "" && len(named) == 1 && !slices.Equal(distrosIn(current), named):
		s.cause, s.says = fmt.Sprintf("os_distro is %q, but the name says %s", current, named[0]), nil
	case len(wanting) > 0:
		s.cause, s.fix = wanting[0].Problem, wanting[0].Fix
		return []symptom{s}
	case len(faults) > 0 && img.State == "":
		s.severity, s.cause = finding.Info, faults[0].Problem
		s.fix = fmt.Sprintf("use it with %s, or %s", strings.Join(providers.Releases(current), " or "), faults[0].Fix)
		return []symptom{s}
	default:
		return nil
	}
	if likely != "" {
		return s.repairing(img, "os_distro", likely)
	}
	return []symptom{s}
}

// checkMagnumDriver asks whether a newer Magnum, which does not go by os_distro, picks a driver that provides it.
func (a *audit) checkMagnumDriver(img Image) []symptom {
	distro, named := img.Properties["os_distro"], img.Properties[driver.MagnumProperty]
	owner, sole := driver.All().Owning(named), driver.Sole(distro)
	s := symptom{severity: finding.Warning, check: driver.MagnumProperty}
	switch {
	case sole == "" || len(a.drivers.Magnum()) == 0:
		return nil
	case len(owner) > 0 && len(owner.Providing(distro)) == 0:
		s.severity = finding.Error
		s.cause = fmt.Sprintf("magnum_driver is %q, and %s does not provide os_distro %q", named, owner[0].Name, distro)
	case named == "" && a.Magnum && len(a.drivers.Magnum()) > 1:
		s.cause = fmt.Sprintf("magnum_driver is missing, so a newer Magnum gives it the default driver, "+
			"but only %s provides os_distro %q", a.drivers.Providing(distro).Releases(distro)[0], distro)
	default:
		return nil
	}
	return s.repairing(img, driver.MagnumProperty, sole)
}

// checkVersion repairs only a node image. In another's name, a version may be that of anything.
func checkVersion(img Image, faults []driver.Fault, node bool) []symptom {
	current := img.Properties["kube_version"]
	stated, named := parseVersion(current), versionInName(img.Name)
	s := symptom{
		severity: finding.Error, check: "kube_version", says: said(faults),
		fix: "find the version with `kubeadm version` in the image, then " +
			command(img, "--property kube_version=vX.Y.Z"),
	}
	switch {
	case stated.contradicts(named):
		s.cause = fmt.Sprintf("kube_version is %q, but the name says %s; "+
			"magnum-capi-helm believes the property, and people the name", current, named)
		s.fix += " or " + command(img, "--name NAME")
		return []symptom{s}
	case len(faults) == 0:
		return nil
	}
	s.cause = faults[0].Problem
	if likely := kubernetesOf(img); node && likely.patch != "" && !stated.early && !named.early {
		return s.repairing(img, "kube_version", likely.String())
	}
	return []symptom{s}
}

func checkDisk(img Image) []symptom {
	const gib = 1 << 30
	size := max(img.Size, img.VirtualSize)
	minDisk, _ := strconv.ParseInt(img.Properties["min_disk"], 10, 64) // 0 if it is not set
	needed := (size + gib - 1) / gib
	if minDisk >= needed {
		return nil
	}
	s := symptom{
		severity: errorIf(minDisk > 0), check: "min_disk",
		cause: fmt.Sprintf("min_disk is %d, but the disk needs %d GiB, so a flavor or volume that is too small is "+
			"accepted, and fails later", minDisk, needed),
		fix: "find the virtual size with `qemu-img info`, then " + command(img, "--min-disk GIB"),
	}
	if minDisk > 0 {
		const text = "Flavor's disk is too small for requested image. Flavor disk is %d bytes, image is %d bytes."
		s.says = []driver.Message{{By: "Nova", Text: fmt.Sprintf(text, minDisk*gib, size)}}
	}
	if img.VirtualSize == 0 {
		return []symptom{s}
	}
	return s.repairing(img, "min_disk", strconv.FormatInt(needed, 10))
}

// checkTraits is for whoever asks why an image's nodes do not start. No API tells a host's cpu_models.
func (a *audit) checkTraits(img Image) []symptom {
	traits := slice.Filter(slices.Sorted(maps.Keys(img.Properties)), func(key string) bool {
		return strings.HasPrefix(key, "trait:HW_CPU_") && img.Properties[key] == "required"
	})
	if !a.named() || traits == nil {
		return nil
	}
	return []symptom{{
		severity: finding.Info, check: "cpu",
		cause: "its traits choose the host, but not the guest's CPU: a host with several cpu_models goes by the flavor",
		fix:   "on such a cloud, `" + manifests.FlavorCommand(traits) + "`",
	}}
}

// checkSCS repairs only what the image itself tells. The rest is its maker's knowledge, or the site's promise.
func (a *audit) checkSCS(img Image, faults []driver.Fault, node bool) []symptom {
	if len(faults) == 0 {
		return nil
	}
	known := map[string]string{"os_version": releaseOf(img)}
	if node {
		known["os_purpose"] = "k8snode"
	}
	s := symptom{severity: errorIf(a.chosen(img, scs)), check: scs, says: said(faults)}
	var missing, causes, options []string
	for _, f := range faults {
		option := "--property " + f.About + "=VALUE"
		switch value := known[f.About]; {
		case img.Properties[f.About] != "":
			causes = append(causes, fmt.Sprintf("%s (%s)", f.Problem, f.Fix))
			options = append(options, option)
			continue
		case value != "":
			s.edits, option = append(s.edits, driver.Edit{Property: f.About, To: value}),
				"--property "+f.About+"="+value
		case strings.HasPrefix(f.About, "min_"):
			option = "--" + strings.ReplaceAll(f.About, "_", "-") + " VALUE"
		}
		missing, options = append(missing, f.About), append(options, option)
	}
	if len(missing) > 0 {
		causes = slices.Insert(causes, 0,
			"it lacks what SCS asks of a public or community image: "+strings.Join(missing, ", "))
	}
	s.cause, s.fix = strings.Join(causes, "; "), command(img, strings.Join(options, " "))
	return []symptom{s}
}
