package glance

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/artifact"
)

// Glance's statuses that matter here.
const (
	statusQueued      = "queued"
	statusActive      = "active"
	statusDeactivated = "deactivated"
)

// record is an image as Glance describes it.
type record struct {
	ID         string     `json:"id"`
	Name       string     `json:"name"`
	Owner      string     `json:"owner"`
	Status     string     `json:"status"`
	Visibility Visibility `json:"visibility"`
	Hidden     bool       `json:"os_hidden"`
	Size       int64      `json:"size"`
	HashAlgo   string     `json:"os_hash_algo"`
	HashValue  string     `json:"os_hash_value"`
	MinDisk    int64      `json:"min_disk"`
	MinRAM     int64      `json:"min_ram"`
	Tags       []string   `json:"tags"`
	Created    time.Time  `json:"created_at"`
	Updated    time.Time  `json:"updated_at"`

	Properties map[string]string `json:"-"`
	// idle is how long ago it last changed, by the server's own clock.
	idle time.Duration
}

// UnmarshalJSON gathers the properties, which Glance puts beside its own fields.
func (r *record) UnmarshalJSON(text []byte) error {
	type fields record
	var all map[string]any
	if err := cmp.Or(json.Unmarshal(text, (*fields)(r)), json.Unmarshal(text, &all)); err != nil {
		return err
	}
	r.Properties = map[string]string{}
	for key, value := range all {
		if value, ok := value.(string); ok && !builtIn(key) {
			r.Properties[key] = value
		}
	}
	return nil
}

// builtIn reports whether Glance keeps a name for itself.
func builtIn(key string) bool {
	return strings.HasPrefix(key, "os_glance") || slices.Contains([]string{
		"checksum", "container_format", "created_at", "deleted", "deleted_at", "direct_url", "disk_format", "file", "id",
		"location", "locations", "min_disk", "min_ram", "name", "os_hash_algo", "os_hash_value", "os_hidden", "owner",
		"protected", "schema", "self", "size", "status", "stores", "tags", "updated_at", "virtual_size", "visibility",
	}, key)
}

func (r record) sha256() string { return r.Properties[propSHA256] }

func (r record) ours(project string) bool {
	return r.Owner == project && r.sha256() != "" && slices.Contains(r.Tags, managedTag)
}

// state believes the property only as far as the rest of the record bears it out.
func (r record) state() artifact.State {
	switch noted := artifact.State(r.Properties[propState]); {
	case noted == artifact.Revoked || r.Status == statusDeactivated:
		return artifact.Revoked
	case noted == artifact.Usable && !r.Hidden:
		return artifact.Usable
	case noted == artifact.Usable || noted == artifact.Superseded:
		return artifact.Superseded
	}
	return artifact.Candidate
}

// filling reports whether bytes are on their way in.
func (r record) filling() bool {
	return slices.Contains([]string{"saving", "uploading", "importing"}, r.Status)
}

var errOtherBytes = errors.New("holds other bytes")

// holds makes sure that Glance, by its own hash, stores the file.
func (r record) holds(file artifact.File) error {
	if r.Status != statusActive {
		return fmt.Errorf("image %s is %s, not active", r.ID, r.Status)
	}
	want, known := map[string]string{"sha256": file.SHA256, "sha512": file.SHA512}[r.HashAlgo]
	if !known || r.HashValue == "" {
		return fmt.Errorf("image %s cannot be checked: its os_hash_algo is %q, and nodekiln needs sha512 or sha256", r.ID, r.HashAlgo)
	}
	if r.HashValue != want || r.Size != file.Size {
		return fmt.Errorf("image %s %w: Glance has %s %s (%d bytes), but the file has %s (%d bytes)",
			r.ID, errOtherBytes, r.HashAlgo, r.HashValue, r.Size, want, file.Size)
	}
	return nil
}

// newestFirst is an order on which racing runs agree.
func newestFirst(a, b record) int {
	return cmp.Or(b.Created.Compare(a.Created), cmp.Compare(a.ID, b.ID))
}

func where(records []record, keep func(record) bool) []record {
	return slices.DeleteFunc(slices.Clone(records), func(r record) bool { return !keep(r) })
}
