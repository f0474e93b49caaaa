package glance

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
)

// Glance's statuses that matter here.
const (
	statusQueued      = "queued"
	statusStaging     = "uploading"
	statusActive      = "active"
	statusDeactivated = "deactivated"
)

// record is an image as Glance describes it.
type record struct {
	ID, Name, Owner, Status string
	Format                  string
	Visibility              Visibility
	Hidden, Protected       bool
	Size, VirtualSize       int64
	HashAlgo, HashValue     string
	MinDisk, MinRAM         int64
	Tags                    []string
	Created, Updated        time.Time
	Properties              map[string]string

	// alias is its name in Glance, if Name is not. It then counts as Hidden, even if a person has unhidden it.
	alias    string
	unhidden bool
	// untagged is set if it is known for nodekiln's though it lacks the tag, which ORC for one strips.
	untagged bool
	// importTask is set while an import holds the image, and failedStores once one has failed.
	importTask, failedStores string
	imported                 bool   // an import has begun, however it went
	inStores                 string // with commas between them
	// idle is how long ago it last changed, by the server's own clock.
	idle time.Duration
}

// UnmarshalJSON gathers the properties, which Glance puts beside its own fields.
// Names must match exactly, since anyone can call a property Owner or Size.
// A value of an odd type reads as missing: one foreign image must not spoil a listing.
func (r *record) UnmarshalJSON(text []byte) error {
	var all map[string]json.RawMessage
	if err := json.Unmarshal(text, &all); err != nil {
		return err
	}
	*r = record{Properties: map[string]string{}, imported: all["os_glance_importing_to_stores"] != nil}
	fields := map[string]any{
		"id": &r.ID, "name": &r.Name, "owner": &r.Owner, "status": &r.Status, "disk_format": &r.Format,
		"visibility": &r.Visibility, "os_hidden": &r.Hidden, "protected": &r.Protected, "size": &r.Size,
		"os_hash_algo": &r.HashAlgo, "os_hash_value": &r.HashValue, "min_disk": &r.MinDisk, "min_ram": &r.MinRAM,
		"virtual_size": &r.VirtualSize, "tags": &r.Tags, "created_at": &r.Created, "updated_at": &r.Updated,
		"os_glance_import_task": &r.importTask, "os_glance_failed_import": &r.failedStores, "stores": &r.inStores,
	}
	for key, raw := range all {
		var value *string
		if field, ok := fields[key]; ok {
			_ = json.Unmarshal(raw, field)
		} else if !builtIn(key) && json.Unmarshal(raw, &value) == nil && value != nil {
			r.Properties[key] = *value
		}
	}
	r.readAlias()
	r.untagged = r.sha256() != "" && !slices.Contains(r.Tags, managedTag) && r.original()
	return nil
}

// builtIn reports whether Glance keeps a name for itself.
func builtIn(key string) bool {
	return strings.HasPrefix(key, "os_glance") || slices.Contains([]string{
		"checksum", "container_format", "created_at", "deleted", "deleted_at", "direct_url", "disk_format", "file",
		"id", "location", "locations", "min_disk", "min_ram", "name", "os_hash_algo", "os_hash_value", "os_hidden",
		"owner", "protected", "schema", "self", "size", "status", "stores", "tags", "updated_at", "virtual_size",
		"visibility",
	}, key)
}

func (r record) sha256() string { return r.Properties[propSHA256] }

func (r record) ours(project string) bool {
	return r.Owner == project && r.sha256() != "" && (r.untagged || slices.Contains(r.Tags, managedTag))
}

// original tells an image from its snapshots, which inherit its properties: it has an ID that
// nodekiln derives or, since a take-over keeps the ID, the very bytes that were noted on it.
func (r record) original() bool {
	if r.HashValue != "" && r.HashValue == r.Properties[propStored512] {
		return true
	}
	for id := range imageIDs(r.Owner, r.Name, r.sha256(), r.Created) {
		if id == r.ID {
			return true
		}
	}
	return false
}

// retired reports whether the record keeps its name retired.
func (r record) retired() bool { return r.Properties[propRetired] != "" }

// state believes the property only as far as the rest of the record bears it out.
func (r record) state() artifact.State {
	switch noted := artifact.State(r.Properties[propState]); {
	case noted == artifact.Revoked || r.Status == statusDeactivated:
		return artifact.Revoked
	case r.retired():
		return artifact.Superseded
	case noted == artifact.Usable && !r.Hidden:
		return artifact.Usable
	case noted == artifact.Usable || noted == artifact.Superseded:
		return artifact.Superseded
	}
	return artifact.Candidate
}

// vacant reports whether it has no bytes, and awaits none.
func (r record) vacant() bool { return r.Status == statusQueued && r.importTask == "" }

// filling reports whether bytes are on their way in.
func (r record) filling() bool {
	return slices.Contains([]string{statusQueued, "saving", statusStaging, "importing"}, r.Status) && !r.vacant()
}

// staged reports whether all the bytes have arrived, and wait for someone to import them.
func (r record) staged() bool { return r.Status == statusStaging && r.Size > 0 && r.importTask == "" }

// importFailed cannot go by the status, which may stay at importing.
func (r record) importFailed() bool {
	return r.filling() && r.failedStores != "" || r.vacant() && (r.imported || r.failedStores != "")
}

// stale says why a record that is not active never will be, if that is so.
func (r record) stale(timeout time.Duration) string {
	switch {
	case r.importFailed():
		return "it is " + r.Status + ", and its import has failed"
	case r.idle > timeout:
		return fmt.Sprintf("it is %s, and has not moved for %s", r.Status, r.idle)
	}
	return ""
}

func (r record) converted() bool { return r.Properties[propStored256] != "" }

func (r record) nativelySigned() bool {
	has := func(suffix string) bool { return r.Properties[propSignature+suffix] != "" }
	return has("") && has("_certificate_uuid") && has("_hash_method") && has("_key_type")
}

// expected returns what the record should store for a source's file. It believes
// the record's own notes only where the source cannot say.
func (r record) expected(source artifact.File) artifact.File {
	if r.converted() {
		source = artifact.File{SHA256: r.Properties[propStored256]}
	}
	source.SHA512 = cmp.Or(source.SHA512, r.Properties[propStored512])
	return source
}

// unchecked reports whether only the source's bytes can tell if the record holds them.
// A candidate is judged by its note; any other record's note may have been spoiled since.
func (r record) unchecked(source artifact.File) bool {
	note := r.Properties[propStored512]
	return r.Status == statusActive && r.HashAlgo == "sha512" && r.HashValue != "" && source.SHA512 == "" &&
		!r.converted() && r.Format == source.Format &&
		(note == "" || note != r.HashValue && r.state() != artifact.Candidate)
}

var errOtherBytes = errors.New("holds other bytes")

// holds makes sure that Glance, by its own hash, stores the source's file or what was converted from it.
func (r record) holds(source artifact.File) error { return r.stores(r.expected(source)) }

// stores makes sure that Glance, by its own hash, stores this very file. Its size may be unknown.
func (r record) stores(file artifact.File) error {
	if r.Status != statusActive {
		return fmt.Errorf("image %s is %s, not active", r.ID, r.Status)
	}
	want, known := map[string]string{"sha256": file.SHA256, "sha512": file.SHA512}[r.HashAlgo]
	if !known || r.HashValue == "" {
		return fmt.Errorf("image %s cannot be checked: its os_hash_algo is %q, not sha512 or sha256", r.ID, r.HashAlgo)
	}
	if r.HashValue == want && (file.Size == 0 || r.Size == file.Size) {
		return nil
	}
	if want = cmp.Or(want, "none on record"); file.Size > 0 {
		want += fmt.Sprintf(" (%d bytes)", file.Size)
	}
	return fmt.Errorf("image %s %w: Glance has %s %s (%d bytes), but the file has %s",
		r.ID, errOtherBytes, r.HashAlgo, r.HashValue, r.Size, want)
}

// newestFirst is an order on which racing runs agree.
func newestFirst(a, b record) int {
	return cmp.Or(b.Created.Compare(a.Created), cmp.Compare(a.ID, b.ID))
}

// build puts a record in the lifecycle's terms. all are the cloud's records, which show whether it still stands in.
func (r record) build(all []record) lifecycle.Build {
	p, state := r.Properties, r.state()
	b := lifecycle.Build{
		Identity: r.identity(), ID: r.ID, SHA256: r.sha256(), Size: r.Size, State: state, Hidden: r.Hidden,
		Smoke: artifact.Outcome(p[propSmoke]), Created: r.Created, Built: r.built(), BuildKey: p[propBuildKey],
		Revoked: p[propRevoked], Retired: p[propRetired], Order: r.order(), Hold: r.pin(),
		Boots: r.Status == statusActive, Terms: p[propTerms],
		Deleted: !r.stored() && (r.retired() || state == artifact.Usable || state == artifact.Superseded),
		// One that a person has deactivated is revoked too, but is still on its name.
		WasListed: r.revokedWhileListed() || state == artifact.Revoked && !r.Hidden && !r.markedRevoked(),
	}
	if r.failedHere() != nil {
		b.Smoke = artifact.Failed // and so it stands in for no revoked build
	}
	if number, ok := strings.CutPrefix(p[propPinned], syncPin+" --pin "); ok {
		b.PinnedIndex, _ = strconv.Atoi(number) // a spoiled one counts as none, and still holds the build
	}
	revoked := func(other record) bool { return other.sha256() == p[propStandsIn] && other.revoked() }
	if p[propStandsIn] != "" && state == artifact.Usable && slices.ContainsFunc(all, revoked) {
		b.StandsIn = p[propStandsIn]
	}
	return b
}

func (r record) identity() artifact.Identity {
	p := r.Properties
	return artifact.Identity{
		Name: r.Name, Kubernetes: strings.TrimPrefix(p["kube_version"], "v"),
		OS: cmp.Or(p[propOS], p["os_distro"]+"-"+p["os_version"]), Variant: p[propVariant], CPU: p[propCPU],
	}
}

func (r record) stored() bool { return r.Status == statusActive || r.Status == statusDeactivated }

// revoked also holds for an image that stays usable because its cloud chose only to warn.
func (r record) revoked() bool {
	return r.state() == artifact.Revoked || r.Properties[propRevoked] != ""
}

func (r record) markedRevoked() bool { return r.Properties[propState] == string(artifact.Revoked) }

func (r record) revokedWhileListed() bool {
	return r.markedRevoked() && r.Properties[propRevokedFrom] == string(artifact.Usable)
}

// marker reports whether a record is only there to keep its name retired.
func (r record) marker() bool { return r.retired() && r.Status == statusQueued }

// pin says why an image itself asks to be kept, if it does.
func (r record) pin() string {
	switch why, pinned := r.Properties[propPinned]; {
	case pinned:
		return strings.TrimSuffix("pinned: "+why, ": ")
	case r.Protected:
		return "protected in Glance"
	}
	return ""
}

// order is a build's place among the promotions of its name, or 0 if it has had none. Without the property,
// which the first release lacked, it goes by the last change: for a superseded build, the next one's promotion.
func (r record) order() int64 {
	from := artifact.State(r.Properties[propRevokedFrom])
	noted, unnoted := strconv.ParseInt(r.Properties[propOrder], 10, 64)
	switch {
	case r.Properties[propSmoke] == "" || r.state() == artifact.Candidate || from == artifact.Candidate:
		return 0
	case unnoted == nil:
		return noted
	case r.Properties[propStandsIn] != "" || from == artifact.Superseded: // its last change came of a revocation
		return max(1, 2*r.Created.Unix())
	case r.retired(): // it was the listed one, whatever was done to the others since
		return 1 << 40
	case r.Hidden:
		return max(1, 2*r.Updated.Unix())
	}
	return max(2, 2*r.Updated.Unix()+1) // it was listed in the second in which its predecessor was hidden
}

// built is when the image was built, or the zero time if its record does not say.
func (r record) built() time.Time {
	for _, layout := range []string{time.DateTime, time.DateOnly} {
		if built, err := time.Parse(layout, r.Properties[propBuildDate]); err == nil {
			return built
		}
	}
	return time.Time{}
}

// Hiding an image is not enough: where no listed image has a name, openstacksdk looks among the hidden ones.
// So a hidden build goes by an alias in Glance, such as "NAME (candidate)", and propName keeps its own name.
const propName = "nodekiln_name"

func alias(name, state string) string {
	const limit = 255
	suffix := " (" + state + ")"
	return fmt.Sprintf("%.*s%s", limit-len(suffix), name, suffix)
}

func aliases(name string) (all []string) {
	for _, state := range []artifact.State{artifact.Candidate, artifact.Superseded, artifact.Revoked, "retired"} {
		all = append(all, alias(name, string(state)))
	}
	return all
}

// readAlias gives a record its own name back. One that a person has renamed keeps the name that they chose.
func (r *record) readAlias() {
	if own := r.Properties[propName]; slices.Contains(aliases(own), r.Name) {
		r.Name, r.alias, r.Hidden, r.unhidden = own, r.Name, true, !r.Hidden
	}
}

// glanceName is the name that everyone else sees.
func (r record) glanceName() string { return cmp.Or(r.alias, r.Name) }

func (r record) properName() string {
	switch {
	case !r.Hidden:
		return r.Name
	case !r.ours(r.Owner) && !r.displaced():
		return r.glanceName()
	case r.retired() && r.state() != artifact.Revoked:
		return alias(r.Name, "retired")
	}
	return alias(r.Name, string(r.state()))
}

// displaced reports whether a take-over has hidden this image, which it could not make ours.
func (r record) displaced() bool {
	return r.sha256() == "" && r.Properties[propState] == string(artifact.Superseded)
}

// renaming adds the name that a change calls for, so that no request can hide a build and leave it its name.
func (c Change) renaming(r record) Change {
	notes := map[string]string{}
	if c.Name = unlessEqual(c.appliedTo(r).properName(), r.glanceName()); c.Name != "" {
		notes[propName] = r.Name
	} else if c.Hidden == nil {
		return c
	}
	if _, noted := r.Properties[propOrder]; !noted && r.order() > 0 { // it goes by a time that this request overwrites
		notes[propOrder] = strconv.FormatInt(r.order(), 10)
	}
	maps.Copy(notes, c.Set)
	c.Set = notes
	return c
}

// namesakes returns every image that has a name, hidden or not, or one of its aliases.
func (c *Cloud) namesakes(ctx context.Context, name string) ([]record, error) {
	if strings.ContainsAny(name, `"\`) { // which Glance cannot take in a list, and only a person would put in a name
		return c.all(ctx, "name", name)
	}
	return c.all(ctx, "name", `in:"`+strings.Join(append(aliases(name), name), `","`)+`"`)
}
