package glance

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/nodekiln/nodekiln/internal/base/arch"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/base/transport"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/driver"
	"github.com/nodekiln/nodekiln/manifests"
)

const (
	managedTag = artifact.ManagedTag

	propState   = "nodekiln_state"
	propSHA256  = "nodekiln_sha256"
	propVariant = "nodekiln_variant"
	propCPU     = "nodekiln_cpu"
	propKey     = "nodekiln_key"
	propSmoke   = "nodekiln_smoke"
	propOS      = "nodekiln_os" // where os_version is OSISM's, and so does not tell
	propOrigin  = "nodekiln_origin"
	propChannel = "nodekiln_channel"
	propIndex   = "nodekiln_index"
	// These three are artifact.Versions.
	propKernel     = "nodekiln_kernel"
	propContainerd = "nodekiln_containerd"
	propRunc       = "nodekiln_runc"
	// propFailed names the checks that failed, and were waived.
	propFailed = "nodekiln_smoke_failed"
	// propBuildKey is the hash of the inputs that last gave these bytes.
	propBuildKey = "nodekiln_build_key"
	// propTerms is the hash of what the catalog last asked of their test and their scan.
	propTerms = "nodekiln_terms"
	// propSHA512 comes with it, so that a machine with no evidence can hold the record against Glance's own hash.
	propSHA512 = "nodekiln_sha512"
	// Each of these three holds the reason.
	propPinned  = "nodekiln_pinned"
	propRevoked = "nodekiln_revoked"
	propRetired = "nodekiln_retired"
	// propRevokedBy is the ID of the channel that a revocation came from, and propRevokedFrom the state before it.
	propRevokedBy   = "nodekiln_revoked_by"
	propRevokedFrom = "nodekiln_revoked_from"
	// propStandsIn is on a predecessor that was brought back: the digest of the build that was revoked.
	propStandsIn = "nodekiln_stands_in_for"
	// propOrder is a number that rises with each promotion under a name.
	propOrder = "nodekiln_promotion"
	// These two give the digests of the stored bytes, where the source does not.
	propStored256 = "nodekiln_stored_sha256"
	propStored512 = "nodekiln_stored_sha512"
	// These two list what the catalog added, so that it can go when the catalog drops it.
	propCatalogKeys = "nodekiln_catalog_properties"
	propCatalogTags = "nodekiln_catalog_tags"
	// propSent is rewritten during an upload, to show other runs that it moves.
	propSent      = "nodekiln_upload_sent"
	propSource    = "image_source"
	propBuildDate = "image_build_date"

	smokeUnseen = "none"

	minRAM = 2048 // MiB; kubeadm refuses a control plane with under 1700
)

// Describe returns the record that an image should have, whatever its state.
func Describe(img artifact.Image) (Change, error) {
	system, err := systemOf(img.OS)
	if err != nil {
		return Change{}, err
	}
	level := manifests.CPU(img.CPU)
	if level.Name == "" {
		return Change{}, fmt.Errorf("unknown cpu %q", img.CPU)
	}
	want := Change{
		MinDisk: max(1, gibibytes(img.VirtualSize), gibibytes(img.Size)),
		MinRAM:  minRAM,
		AddTags: slice.SortedSet([]string{managedTag, "os:" + system.Distro}, img.Glance.Tags),
		Set: map[string]string{
			"architecture":        arch.Node.Machine,
			"os_distro":           system.Distro,
			"os_version":          system.Release,
			"os_type":             "linux",
			"os_purpose":          "k8snode",
			"kube_version":        "v" + img.Kubernetes,
			"hypervisor_type":     "qemu",
			propSource:            "private",
			propBuildDate:         img.Built.UTC().Format(time.DateTime),
			"image_original_user": system.User,
			"replace_frequency":   "never",
			"uuid_validity":       "none",
			"provided_until":      "none",
			"nodekiln_schema":     "1",
			propSHA256:            img.SHA256,
			propVariant:           img.Variant,
			propCPU:               img.CPU,
		},
	}
	made := "built"
	if img.Adopted != nil {
		made = "built elsewhere and adopted"
	}
	want.Set["image_description"] = fmt.Sprintf("Cluster API node image: Kubernetes v%s on %s %s, %s by nodekiln",
		img.Kubernetes, system.Distro, system.Release, made)
	for _, trait := range level.TraitProperties() {
		want.Set[trait] = "required"
	}
	v := img.Inputs.Versions()
	for key, version := range map[string]string{propKernel: v.Kernel, propContainerd: v.Containerd, propRunc: v.Runc} {
		if version != "" && storable(version, 255) {
			want.Set[key] = version
		}
	}
	maps.Copy(want.Set, artifact.DefaultHardware())
	maps.Copy(want.Set, driver.Choose(img.Drivers...).Properties(want.Set["os_distro"]))
	if err := cmp.Or(want.addCatalog(img.Glance), want.omit(img.Glance.Omit)); err != nil {
		return Change{}, fmt.Errorf("the catalog's %w; change that and build again", err)
	}
	if err := driver.Refuse(img); err != nil {
		return Change{}, err
	}
	return want, nil
}

func gibibytes(size int64) int64 { return (size + 1<<30 - 1) >> 30 }

func (c *Change) addCatalog(extra artifact.Glance) error {
	keys := slices.Sorted(maps.Keys(extra.Properties))
	for _, key := range keys {
		value := extra.Properties[key]
		switch {
		case builtIn(key) || strings.HasPrefix(strings.ToLower(key), "nodekiln_"):
			return fmt.Errorf("property %s is reserved", key)
		case slices.Contains([]string{"os_distro", "os_version", "kube_version"}, key) && value != c.Set[key]:
			return fmt.Errorf("property %s is %q, but must state what the image is: %q", key, value, c.Set[key])
		case key == "" || !storable(key, 255) || !storable(value, maxValue):
			return fmt.Errorf("property %.40q is too long for Glance, or holds an emoji or the like", key)
		default:
			c.Set[key] = value
		}
	}
	for key, list := range map[string][]string{propCatalogKeys: keys, propCatalogTags: slice.SortedSet(extra.Tags)} {
		if len(list) > 0 {
			text, _ := json.Marshal(list) // strings always encode
			c.Set[key] = string(text)
		}
	}
	return nil
}

// maxValue is the number of three-byte characters that fit MySQL's TEXT.
const maxValue = 65535 / 3

// storable reports whether Glance takes a text. It refuses four-byte UTF-8.
func storable(text string, limit int) bool {
	return utf8.RuneCountInString(text) <= limit && artifact.Storable(text) == text
}

// repair returns what an existing record lacks. What others have added stays.
func repair(r record, want Change) Change {
	want.Set = maps.Clone(want.Set)
	// A mirror tells no virtual size, so a min_disk that was raised towards the one that Glance found stays.
	want.MinDisk = max(want.MinDisk, gibibytes(r.Size), min(r.MinDisk, gibibytes(r.VirtualSize)))
	// Where a site also follows its own channel, promote and sync must not undo each other.
	if r.origin() != "" && want.Set[propSource] == "private" && webURL(r.Properties[propSource]) != "" {
		delete(want.Set, propSource)
	}
	// A waiver from a folder that knows nothing of the failure does not unsay it.
	if r.Properties[propSmoke] == string(artifact.Failed) && want.Set[propSmoke] == string(artifact.Waived) {
		want.Set[propSmoke], want.Set[propFailed] = string(artifact.Failed), r.Properties[propFailed]
	}
	// The same bytes can be built again, but SCS wants no build date after the upload.
	uploaded := r.Created.UTC().Format(time.DateTime)
	if old := r.Properties[propBuildDate]; old != "" && want.Set[propBuildDate] > uploaded {
		want.Set[propBuildDate] = old
	}
	stale := slice.SortedSet(want.Remove, r.noted(propCatalogKeys), r.fromProfiles(), want.obsolete(r),
		[]string{propCatalogKeys, propCatalogTags, propSent})
	want.Remove = slice.Without(stale, slices.Collect(maps.Keys(want.Set)))
	want.RemoveTags = slice.Without(r.noted(propCatalogTags), want.AddTags)
	return want.neededBy(r)
}

// noted reads a property that holds a list. One that was spoiled lists nothing.
func (r record) noted(property string) []string {
	var list []string
	if json.Unmarshal([]byte(r.Properties[property]), &list) != nil {
		return nil
	}
	return list
}

// addApproval records why the image may be used.
func (c *Change) addApproval(approval artifact.Approval) {
	facts := map[string]string{
		propKey: approval.Key, propSmoke: "", propSmoke + "_waiver": approval.Waiver,
		propSmoke + "_time": "", propSmoke + "_checks": "", propSmoke + "_suites": "", propSmoke + "_accelerator": "",
		propSmoke + "_cpu_model": "", propSmoke + "_side_loaded": "", propFailed: strings.Join(approval.Failed, ","),
	}
	if smoke := approval.Smoke; approval.Waiver != "" {
		facts[propSmoke] = string(artifact.Verdict(approval.Waiver, approval.Failed))
	} else if smoke != nil {
		var checks, suites []string
		for _, check := range smoke.Checks {
			if check.Result == artifact.Passed {
				checks = append(checks, artifact.RunnerOf(check.Suite).Qualify(check.Name))
				suites = append(suites, check.Suite)
			}
		}
		sideLoaded := slice.Map(smoke.SideLoaded, func(image artifact.ContainerImage) string { return image.Ref })
		facts[propSmoke] = string(smoke.Result)
		facts[propSmoke+"_time"] = smoke.Started.UTC().Format(time.RFC3339)
		facts[propSmoke+"_checks"] = strings.Join(slice.SortedSet(checks), ",")
		facts[propSmoke+"_suites"] = strings.Join(slice.SortedSet(suites), ",")
		facts[propSmoke+"_accelerator"] = smoke.Conditions.Accelerator
		facts[propSmoke+"_cpu_model"] = smoke.Conditions.CPUModel
		facts[propSmoke+"_side_loaded"] = strings.Join(slice.SortedSet(sideLoaded), ",")
	} else if approval.Unsigned {
		facts[propSmoke] = smokeUnseen
	}
	for key, value := range facts {
		switch {
		case value != "":
			c.Set[key] = value
		case approval.Holds(): // a preview knows nothing of what will be dropped
			c.Remove = append(c.Remove, key)
		}
	}
}

var systemName = regexp.MustCompile(`^([a-z][a-z0-9-]*)-([0-9][0-9.]*)$`)

// systemOf returns what a record says of an OS. To list an image, nodekiln need not be able to
// build it: a mirror, or a channel of a later release, may have an OS that the manifest lacks.
func systemOf(name string) (manifests.OS, error) {
	parts := systemName.FindStringSubmatch(name)
	if parts == nil {
		return manifests.OS{}, fmt.Errorf("the os %.60q is no distribution and release, as in debian-13", name)
	}
	// Cloud-init's default account is called after the distribution.
	system := manifests.OS{Name: name, Distro: parts[1], Release: parts[2], User: parts[1]}
	if known, err := manifests.System(name); err == nil {
		system = known
	}
	return system, nil
}

// needed reports whether nodekiln, the drivers or the boot itself cannot do without a property.
func needed(key string) bool {
	return builtIn(key) || strings.HasPrefix(strings.ToLower(key), "nodekiln_") ||
		slices.Contains([]string{"os_distro", "os_version", "kube_version", "hw_firmware_type"}, key)
}

// CheckOmit judges the properties that a follower would do without.
func CheckOmit(keys []string) error {
	for _, key := range keys {
		if key == "" || needed(key) {
			return fmt.Errorf("an image cannot do without %.60q", key)
		}
	}
	if slices.Contains(keys, "hw_scsi_model") && !slices.Contains(keys, "hw_disk_bus") {
		return errors.New("without hw_scsi_model, Nova picks a controller that the image may have no driver for; " +
			"omit hw_disk_bus too")
	}
	return nil
}

// omit takes properties out of a description. They also go from an existing record, unless they were edited.
func (c *Change) omit(keys []string) error {
	for _, key := range keys {
		if needed(key) {
			return fmt.Errorf("property %.60q cannot be omitted", key)
		}
		if value, set := c.Set[key]; set {
			if c.omitted == nil {
				c.omitted = map[string]string{}
			}
			c.omitted[key] = value
			delete(c.Set, key)
		}
	}
	return nil
}

// obsolete lists what a record has of ours, and should no longer have.
func (c Change) obsolete(r record) (keys []string) {
	for key, value := range c.omitted {
		// The source and the date differ from run to run.
		if r.Properties[key] == value || key == propSource || key == propBuildDate {
			keys = append(keys, key)
		}
	}
	return append(keys, r.unmatchedTraits()...)
}

// unmatchedTraits are the two that earlier releases required from x86-64-v3 on, and that keep an image off Haswell
// and Broadwell. A catalog may still ask for them.
func (r record) unmatchedTraits() []string {
	if !slices.Contains(manifests.CPU(r.Properties[propCPU]).Flags, "abm") {
		return nil
	}
	return slices.DeleteFunc([]string{"trait:HW_CPU_X86_ABM", "trait:HW_CPU_X86_F16C"}, func(key string) bool {
		return r.Properties[key] != "required" || slices.Contains(r.noted(propCatalogKeys), key)
	})
}

var reservedProperty = regexp.MustCompile(`Attribute '(.+)' is reserved`)

// protected names the property whose protection is the reason for a refusal, if it is.
func protected(err error) string {
	r, _ := errors.AsType[transport.StatusError](err)
	if match := reservedProperty.FindStringSubmatch(r.Detail); match != nil && r.Code == http.StatusForbidden {
		return match[1]
	}
	return ""
}

func protectionAdvice(key string) string {
	text := "; this cloud protects the property " + key +
		": have its admin let your role create, read, update and delete it"
	if needed(key) {
		return text + ", since an image cannot do without"
	}
	return text + ". Or do without: take it out of the catalog's properties or put it under omit_properties, " +
		"and build again; or give sync --omit-property " + key
}

func (r record) forDrivers() driver.Record {
	properties := maps.Collect(maps.All(r.Properties))
	for key, n := range map[string]int64{"min_disk": r.MinDisk, "min_ram": r.MinRAM} {
		if n != 0 {
			properties[key] = strconv.FormatInt(n, 10)
		}
	}
	return driver.Record{ID: r.ID, Name: r.Name, Created: r.Created, Properties: properties}
}

// fromProfiles names the properties that a record has because of its drivers.
func (r record) fromProfiles() []string {
	keys := slices.Collect(maps.Keys(driver.Recorded(r.Properties).Properties(r.Properties["os_distro"])))
	return append(keys, driver.ListProperty)
}

// confirm judges what the lookup by name has yielded as each of the image's drivers would.
// They all send that one query, and differ in what they need of the answer.
func (c *Cloud) confirm(ctx context.Context, p Plan, found record) error {
	drivers, seen := driver.Choose(p.img.Drivers...), found.forDrivers()
	seen.Created = time.Time{} // a cloud's clock that lags must not keep an image out for good
	var errs []error
	for _, f := range drivers.Check(seen) {
		errs = append(errs, fmt.Errorf("%s finds image %s, but could not use it: %s; "+
			"does the cloud drop or rewrite properties?", f.Driver, found.ID, f.Problem))
	}
	if len(errs) == 0 && len(drivers) > 0 {
		names := strings.Join(drivers.Releases(found.Properties["os_distro"]), ", ")
		progress.Infof(ctx, "%s: looked up as %s would: found %s, and fit for use", c.name, names, found.ID)
	}
	return errors.Join(errs...)
}
