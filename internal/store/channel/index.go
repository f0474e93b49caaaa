package channel

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
)

// Schema is the version of the index that this release writes.
const Schema = 1

// Index is one state of a channel. It is never changed: the next state has the next number.
type Index struct {
	Schema int `json:"schema"`
	// Channel is a random ID, fixed at the first index.
	Channel  string    `json:"channel"`
	Number   int       `json:"number"`
	Previous string    `json:"previous,omitempty"` // the SHA-256 of the index before
	Created  time.Time `json:"created"`
	Expires  time.Time `json:"expires"`
	// Pointers is the OS for which OSISM's pointers are kept, if any.
	Pointers string `json:"osism_pointers,omitempty"`
	// Images are in the order of their promotion.
	Images      []Entry      `json:"images"`
	Revocations []Revocation `json:"revocations"`
	Retired     []Retirement `json:"retired"`
	// Unrevoked are the revocations that were undone. That one is merely missing proves
	// nothing: the publisher may have built on a channel that was rolled back.
	Unrevoked []Revocation `json:"unrevoked,omitempty"`

	// Since is the first of the indexes whose images can be told from this one, so that their files can go.
	// For that it keeps the entries that another promotion of their bytes has replaced, and the retirements undone.
	Since    int          `json:"since,omitempty"`
	Replaced []Entry      `json:"replaced,omitempty"`
	Restored []Retirement `json:"restored,omitempty"`
	// Deleted are the folders that the last prune was to empty. It may still be at it, so nothing is promoted there.
	Deleted []string `json:"deleted,omitempty"`

	// FirstSeen has when each advisory of the current builds was first found in any.
	FirstSeen vuln.Sightings `json:"first_seen,omitempty"`
}

// Entry is one build that passed the gate.
type Entry struct {
	artifact.Identity
	artifact.File
	Path     string    `json:"path"` // of the disk, in the channel
	Built    time.Time `json:"built"`
	Promoted time.Time `json:"promoted"`
	Index    int       `json:"index,omitempty"` // that promoted it
	EOL      string    `json:"eol,omitempty"`   // of the series: 2027-02-28
	Key      string    `json:"key"`             // who signed the disk: a key's fingerprint, or an identity
	// An entry has either passed checks or a waiver.
	Passed []Suite `json:"passed"`
	Waiver string  `json:"waiver,omitempty"`
	// Failed names the checks that ran and failed, which the waiver excuses.
	Failed []string `json:"failed,omitempty"`
	// Superseded means that a later build of this name is not revoked, or that this one is barred from coming back.
	Superseded bool            `json:"superseded"`
	Glance     artifact.Glance `json:"glance,omitzero"`
	Drivers    []string        `json:"drivers,omitempty"`
	Evidence   []EvidenceFile  `json:"evidence"`
	// BuildKey is the hash of the inputs that last gave these bytes.
	BuildKey string `json:"build_key,omitempty"`
	// Terms is the hash of what the catalog last asked of its test and its scan.
	Terms string `json:"terms,omitempty"`
	// SBOMSchema is as in the image's record.
	SBOMSchema int `json:"sbom_schema,omitempty"`
	// Scan sums up the latest scan of it, which may be later than the one among the evidence.
	Scan *vuln.Summary `json:"scan,omitempty"`
	// Excused is set if the evidence has a scan. It is the SHA-256 of that scan's exceptions, of no text for none.
	Excused string `json:"excused,omitempty"`
	// Versions are from the image's record. An earlier release's entry has none.
	Versions artifact.Versions `json:"versions,omitzero"`
	// Changes is nil for the first build of its kind, and in an earlier release's entry.
	Changes *Changes `json:"changes,omitempty"`
}

// Suite names the checks of one smoke suite that passed.
type Suite struct {
	Name   string   `json:"suite"`
	Checks []string `json:"checks"`
}

// EvidenceFile is a file beside the disk.
type EvidenceFile struct {
	Name   string `json:"name"`
	SHA256 string `json:"sha256"`
}

// Revocation is a tombstone on a SHA-256. It outlasts the build's entry.
type Revocation struct {
	Name   string    `json:"name"`
	SHA256 string    `json:"sha256"`
	Reason string    `json:"reason"`
	Time   time.Time `json:"time"`
}

// Retirement is a tombstone on a name.
type Retirement struct {
	Name    string    `json:"name"`
	Reason  string    `json:"reason"`
	Time    time.Time `json:"time"`
	Deleted bool      `json:"deleted,omitempty"` // its files are gone
	Index   int       `json:"index,omitempty"`   // that made it
	Undone  int       `json:"undone,omitempty"`  // the index that undid it
}

// FileName is the disk's name among its evidence. For a variant of Ubuntu it lacks the variant.
func (e Entry) FileName() string { return path.Base(e.Path) }

// Claims is what the entry says of its build. Only the evidence proves it.
func (e Entry) Claims() artifact.Approval {
	img := artifact.Image{Identity: e.Identity, File: e.File, Built: e.Built, Glance: e.Glance, Drivers: e.Drivers}
	return artifact.Approval{Image: img, Key: e.Key, Waiver: e.Waiver, Failed: e.Failed}
}

func (e Entry) folder() string            { return path.Dir(e.Path) }
func (e Entry) beside(name string) string { return path.Join(e.folder(), name) }
func (e Entry) is(other Entry) bool       { return e.Name == other.Name && e.SHA256 == other.SHA256 }

func (i Index) entry(img artifact.Image) (Entry, bool) {
	return slice.Find(i.Images, Entry{Identity: img.Identity, File: img.File}.is)
}

// Current returns one entry for each name: not superseded, revoked or retired.
func (i Index) Current() []Entry {
	return slices.DeleteFunc(append([]Entry{}, i.Images...), func(e Entry) bool {
		_, retired := i.Retirement(e.Name)
		return e.Superseded || retired || i.revokes(e.SHA256)
	})
}

// Revocation returns the tombstone on these bytes.
func (i Index) Revocation(sha256 string) (Revocation, bool) {
	return slice.Find(i.Revocations, of(sha256))
}

func (i Index) revokes(sha256 string) bool { return slices.ContainsFunc(i.Revocations, of(sha256)) }

// Undoes reports whether the revocation of these bytes was taken back.
func (i Index) Undoes(sha256 string) bool {
	return !i.revokes(sha256) && slices.ContainsFunc(i.Unrevoked, of(sha256))
}

func of(sha256 string) func(Revocation) bool {
	return func(r Revocation) bool { return r.SHA256 == sha256 }
}

// Retirement returns the tombstone on this name.
func (i Index) Retirement(name string) (Retirement, bool) {
	return slice.Find(i.Retired, func(r Retirement) bool { return r.Name == name })
}

// Expired reports whether the index has run out.
func (i Index) Expired(now time.Time) bool { return !now.Before(i.Expires) }

// Snapshot returns the builds of some names, or of all. A tombstone with no entry among them is a deleted build.
func (i Index) Snapshot(names ...string) lifecycle.Snapshot {
	s := lifecycle.Snapshot{Indexed: true}
	seen, revokedLater := map[string]bool{}, map[string]string{}
	add := func(b lifecycle.Build) {
		revocation, revoked := i.Revocation(b.SHA256)
		retirement, retired := i.Retirement(b.Name)
		b.Revoked, b.WasListed, b.Unrevoked = revocation.Reason, revoked, i.Undoes(b.SHA256)
		b.Retired, b.Deleted = retirement.Reason, b.Deleted || retirement.Deleted
		switch b.Hidden = b.Hidden || revoked || retired; {
		case revoked:
			b.State = artifact.Revoked
			if revokedLater[b.Name] == "" {
				revokedLater[b.Name] = b.SHA256
			}
		case b.Hidden:
			b.State = artifact.Superseded
		default:
			b.State, b.StandsIn = artifact.Usable, revokedLater[b.Name]
		}
		s.Builds, seen[b.Name], seen[b.SHA256] = append(s.Builds, b), true, true
	}
	for n := len(i.Images); n > 0; n-- {
		if e := &i.Images[n-1]; len(names) == 0 || slices.Contains(names, e.Name) {
			add(lifecycle.Build{
				Identity: e.Identity, Path: e.Path, SHA256: e.SHA256, Size: e.Size, Hidden: e.Superseded, EOL: e.EOL,
				Smoke: artifact.Verdict(e.Waiver, e.Failed), Created: e.Promoted, Built: e.Built,
				BuildKey: e.BuildKey, Terms: e.Terms, Order: int64(n),
			})
		}
	}
	for _, r := range slices.Backward(i.Revocations) {
		if !seen[r.SHA256] {
			add(lifecycle.Build{Identity: artifact.Identity{Name: r.Name}, SHA256: r.SHA256, Deleted: true})
		}
	}
	for _, r := range i.Retired {
		if !seen[r.Name] && (len(names) == 0 || slices.Contains(names, r.Name)) {
			add(lifecycle.Build{Identity: artifact.Identity{Name: r.Name}, Deleted: true})
		}
	}
	return s
}

// supersede marks the entries of each name that has one which is affected, as the lifecycle decides.
func (i *Index) supersede(affected func(Entry) bool) {
	heads := map[string]lifecycle.Build{}
	for _, e := range i.Images {
		if _, known := heads[e.Name]; !known && affected(e) {
			heads[e.Name], _ = i.Snapshot(e.Name).Head(e.Name)
		}
	}
	for n := range i.Images {
		e, order := &i.Images[n], int64(n+1)
		if head, ok := heads[e.Name]; ok {
			e.Superseded = order < head.Order || order > head.Order && !i.revokes(e.SHA256)
		}
	}
}

// Under returns the index as it would be with a later one's revocations in place of its own.
func (i Index) Under(later Index) Index {
	under := i
	under.Images, under.Revocations = slices.Clone(i.Images), later.Revocations
	under.supersede(func(e Entry) bool { return i.revokes(e.SHA256) != later.revokes(e.SHA256) })
	return under
}

var (
	// A name has nothing that a URL, a shell or a file system would read as more than a name.
	nameForm   = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._+-]*$`)
	digestForm = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

func isName(text string) bool { return len(text) <= 255 && nameForm.MatchString(text) }

func checkPath(p string) error {
	for name := range strings.SplitSeq(p, "/") {
		if !isName(name) {
			return fmt.Errorf("%.200q is not a path inside the channel", p)
		}
	}
	return nil
}

func parseIndex(text []byte) (index Index, err error) {
	// A value of the wrong type does not stop the decoding, so another schema is still seen.
	err = json.Unmarshal(text, &index)
	switch {
	case err != nil && index.Schema == 0:
		return Index{}, fmt.Errorf("it is not an index (%w)", err)
	case index.Schema != Schema:
		return Index{}, fmt.Errorf("it has schema %d, but this nodekiln reads schema %d; "+
			"use the release that wrote it, or a later one", index.Schema, Schema)
	case err != nil:
		return Index{}, fmt.Errorf("it is damaged (%w)", err)
	}
	return index, index.check()
}

func (i Index) check() error {
	if !isName(i.Channel) || i.Number < 1 || i.Expires.IsZero() {
		return errors.New("it lacks the channel's ID, its number or its expiry")
	}
	for _, e := range slices.Concat(i.Images, i.Replaced) {
		if err := e.check(); err != nil {
			return fmt.Errorf("image %.200q: %w", e.Name, err)
		}
	}
	if r, ok := slice.Find(i.Revocations, func(r Revocation) bool { return !digestForm.MatchString(r.SHA256) }); ok {
		return fmt.Errorf("the revocation of %.200q has no SHA-256", r.Name)
	}
	if r, ok := slice.Find(i.Retired, func(r Retirement) bool { return !isName(r.Name) }); ok {
		return fmt.Errorf("the retired name %.200q cannot be part of a file's name", r.Name)
	}
	listed := map[string]bool{}
	for _, e := range i.Current() {
		if listed[e.Name] {
			return fmt.Errorf("it lists %s twice", e.Name)
		}
		listed[e.Name] = true
	}
	return nil
}

func (e Entry) check() error {
	for _, name := range []string{e.Name, e.Kubernetes, e.Variant, e.OS, e.Format} {
		if !isName(name) {
			return fmt.Errorf("%.200q cannot be part of a file's name", name)
		}
	}
	for _, file := range e.Evidence {
		if !isName(file.Name) || !digestForm.MatchString(file.SHA256) {
			return fmt.Errorf("%.200q is not a file beside the disk, with a SHA-256", file.Name)
		}
	}
	switch {
	case !digestForm.MatchString(e.SHA256) || e.Size <= 0:
		return errors.New("it lacks its SHA-256 or its size")
	case len(e.Evidence) > maxEvidenceFiles:
		return fmt.Errorf("it has more than %d files of evidence", maxEvidenceFiles)
	case !strings.HasPrefix(e.Path, imagesFolder+"/"):
		return fmt.Errorf("%.200q is not a path inside the channel's folder %s", e.Path, imagesFolder)
	}
	return checkPath(e.Path)
}

// clone has lists of its own, and writes an empty one as such.
func (i Index) clone() Index {
	i.Images, i.Retired = append([]Entry{}, i.Images...), append([]Retirement{}, i.Retired...)
	i.Revocations, i.Unrevoked = append([]Revocation{}, i.Revocations...), slices.Clone(i.Unrevoked)
	i.Replaced, i.Restored, i.Deleted = slices.Clone(i.Replaced), slices.Clone(i.Restored), slices.Clone(i.Deleted)
	i.FirstSeen = maps.Clone(i.FirstSeen)
	return i
}

// encode indents the index for people, unless the room is needed.
func (i Index) encode() ([]byte, error) {
	text, err := json.MarshalIndent(i, "", " ")
	if len(text) >= fullIndex {
		text, err = json.Marshal(i)
	}
	return append(text, '\n'), err
}
