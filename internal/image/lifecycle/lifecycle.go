// Package lifecycle decides which build of a name is listed, and which builds may go. Its rules are pure:
// they look at a Snapshot and choose changes. A Store, which is a cloud or a channel, only makes those safely.
//
// Revocation marks some bytes, and retirement a name. A name lists the last promoted build that is not revoked.
// Once another build has followed it, a build comes back only if it has passed its smoke test.
package lifecycle

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Build is one disk under one name, as a store has it.
type Build struct {
	artifact.Identity
	ID     string         `json:"id"`             // in a cloud
	Path   string         `json:"path,omitempty"` // in a channel
	SHA256 string         `json:"sha256"`
	Size   int64          `json:"size"`
	State  artifact.State `json:"state"`
	// Hidden is unset if the name finds it. In a cloud, a person can make that so whatever its state.
	Hidden bool `json:"hidden"`
	// Smoke is passed, waived, failed or none, and empty before the first promotion.
	Smoke   artifact.Outcome `json:"smoke"`
	Created time.Time        `json:"created"`       // when a cloud got it, or a channel last promoted it
	EOL     string           `json:"eol,omitempty"` // of its series, as it was published: 2027-02-28
	// Deleted is set if the bytes are gone, and only a record is left.
	Deleted bool `json:"deleted,omitempty"`
	// Revoked and Retired are the reasons. One retired build retires its name.
	Revoked string `json:"revoked,omitempty"`
	Retired string `json:"retired,omitempty"`
	// StandsIn is the SHA-256 of the revoked build in whose place this one is listed.
	StandsIn string `json:"stands_in_for,omitempty"`

	Built    time.Time `json:"-"`
	BuildKey string    `json:"-"` // the hash of its inputs, if that is known
	Terms    string    `json:"-"` // of its last promotion that knew them
	// Order rises with each promotion under the name. It is 0 for a build that has had none.
	Order int64 `json:"-"`
	// WasListed is set on a revoked build that lost its name by that. A channel sets it on each revoked build.
	WasListed bool `json:"-"`
	// Boots is set if a server can be started from it, by its ID.
	Boots bool `json:"-"`
	// Unrevoked is set if the store remembers that a revocation of it was undone.
	Unrevoked bool `json:"-"`
	// Hold says what pins or uses it, and Doubt why it may have users that cannot be seen.
	Hold  string `json:"-"`
	Doubt string `json:"-"`
	// PinnedIndex is the number of the channel's index at which sync keeps it in a cloud, or 0.
	PinnedIndex int `json:"-"`
}

// Ref is what a user can give to mean this very build.
func (b Build) Ref() string { return cmp.Or(b.ID, fmt.Sprintf("%.12s", b.SHA256)) }

// Is reports whether both are one record of a store.
func (b Build) Is(other Build) bool {
	return b.ID == other.ID && b.SHA256 == other.SHA256 && b.Name == other.Name
}

// IsRevoked also holds for a build that stays usable because its cloud chose only to warn.
func (b Build) IsRevoked() bool { return b.State == artifact.Revoked || b.Revoked != "" }

// stored reports whether the build is, or once was, in service, and still has its bytes.
func (b Build) stored() bool {
	return !b.Deleted && (b.State == artifact.Usable || b.State == artifact.Superseded)
}

// Snapshot is what a store holds at one moment.
type Snapshot struct {
	// Builds come newest first. That order settles a tie, so that racing runs agree.
	Builds []Build
	// Indexed is set for a channel, whose index keeps revocations apart from the builds, and remembers their undoing.
	// In a cloud, a revoked build's own record is all that keeps its bytes out.
	Indexed bool
	// Foreign describes, by name, the listed images that are not ours.
	Foreign map[string]string
	// Held says why a name has to stay, where the reason is none of its builds.
	Held map[string]string
	// Unsure is set if the builds' doubts come from a query that failed.
	Unsure bool
}

func (s Snapshot) where(keep func(Build) bool) []Build { return slice.Filter(s.Builds, keep) }

// Named returns the builds of a name, the last promoted first.
func (s Snapshot) Named(name string) []Build {
	builds := s.where(func(b Build) bool { return b.Name == name })
	slices.SortStableFunc(builds, func(a, b Build) int { return cmp.Compare(b.Order, a.Order) })
	return builds
}

// Listed returns what a name finds of ours, newest first. Only a race in a cloud makes that more than one build.
func (s Snapshot) Listed(name string) []Build {
	return s.where(func(b Build) bool { return b.Name == name && !b.Hidden })
}

// Revoked reports whether some bytes are revoked, under whatever name.
func (s Snapshot) Revoked(sha256 string) bool {
	return slices.ContainsFunc(s.Builds, func(b Build) bool { return b.SHA256 == sha256 && b.IsRevoked() })
}

// Retired returns the reason for which a name is retired, or "".
func (s Snapshot) Retired(name string) string {
	b, _ := slice.Find(s.Builds, func(b Build) bool { return b.Name == name && b.Retired != "" })
	return b.Retired
}

// Head returns the build that a name should list, unless it is retired. The builds' states do not count:
// it is the last promoted one that is not revoked or among except, and has passed its test if another followed it.
func (s Snapshot) Head(name string, except ...string) (Build, bool) {
	builds := s.Named(name)
	for _, b := range builds {
		fit := b.Smoke == artifact.Passed || b.SHA256 == builds[0].SHA256
		if fit && b.Order > 0 && !b.Deleted && !s.Revoked(b.SHA256) && !slices.Contains(except, b.SHA256) {
			return b, true
		}
	}
	return Build{}, false
}

// Op is a kind of change.
type Op string

// The changes. A store passes over one that it has made already.
const (
	OpList     Op = "list"     // make the build the one that its name finds, with this Order and StandsIn
	OpHide     Op = "hide"     // it is superseded
	OpRevoke   Op = "revoke"   // Why is the reason
	OpWarn     Op = "warn"     // note a revocation, and leave the build as it is
	OpUnrevoke Op = "unrevoke" // if the build is to be listed, an OpList has come before
	OpRetire   Op = "retire"   // its name; Why is the reason
	OpRestore  Op = "restore"  // the same, undone
	OpDelete   Op = "delete"   // the bytes of one hidden build
	OpPurge    Op = "purge"    // the last build of a retired name: nothing that the name had can come back
)

// Change is one thing that is to become of one build.
type Change struct {
	Op    Op
	Build Build
	Why   string
}

// Outcome is what a rule has decided.
type Outcome struct {
	// Changes are in an order that never leaves a name with two builds.
	Changes  []Change
	Warnings []string
	// Decisions, NeedsUsage and Reclaim come from Prune alone.
	Decisions []Decision
	// NeedsUsage asks a store that has not looked for the builds' users to do so, and to run the rule again.
	NeedsUsage bool
	// Reclaim lets the store also free what no build needs.
	Reclaim bool
}

func (o *Outcome) add(op Op, b Build, why string) { o.Changes = append(o.Changes, Change{op, b, why}) }

// Warnf adds a warning.
func (o *Outcome) Warnf(format string, args ...any) {
	o.Warnings = append(o.Warnings, fmt.Sprintf(format, args...))
}

// Rule decides from a snapshot. A store may run it again on a later one.
type Rule func(Snapshot) (Outcome, error)

// Store is a cloud or a channel, for the length of one command. Its methods only look: a plan's Apply makes changes.
type Store interface {
	// Observe returns the builds of these names at least, and with no name all builds.
	Observe(ctx context.Context, names ...string) (Snapshot, error)
	// Plan runs a rule, and finds the steps that its changes take.
	Plan(ctx context.Context, rule Rule) (Plan, error)
	// PlanPublish finds what it takes to hold the disk in dir, where no driver finds it.
	PlanPublish(ctx context.Context, dir artifact.Dir, img artifact.Image) (Plan, error)
	// PlanPromote finds what it takes to list a published build, as Snapshot.Promote decides.
	PlanPromote(ctx context.Context, p Promotion) (Plan, error)
	// PlanFinish finds what is left once every image has been published and promoted.
	// A channel writes one index for all the staged promotions. A cloud repairs its other records.
	PlanFinish(ctx context.Context) (Plan, error)
}

// Destination is a store that images are released to.
type Destination interface {
	Store
	// PlanKeep is PlanPromote for the listed build, where neither its disk nor its evidence is at hand. It lists
	// nothing anew, so the approval has only the image and who is to have signed it. It may fail with ErrNeedsImage.
	PlanKeep(ctx context.Context, p Promotion) (Plan, error)
}

// Plan is what a store would do. Its warnings are the caller's to show.
type Plan struct {
	// Outcome has only those changes that the store has yet to make.
	Outcome
	Steps []Step
	// ImageID and Detail say where a published or promoted build is.
	ImageID, Detail string
	// Staged is set for a promotion that takes effect only with the plan of PlanFinish.
	Staged bool
	// Refused has, by name, the staged promotions that the plan leaves out, and why.
	Refused map[string]error
	// Incomplete says what was asked for, and has to wait. The steps are taken all the same.
	Incomplete error
	// Apply returns the plan that took effect, which differs from this one if another run came first.
	Apply func(context.Context) (Plan, error)
}

// Step is one thing to do to a cloud's image, or to a channel's file.
type Step struct {
	Action  string `json:"action"`
	ImageID string `json:"image_id,omitempty"`
	Path    string `json:"path,omitempty"`
	Why     string `json:"why"`
	// Change is the edit of an image's record, if the step makes one. Lines describes it to people.
	Change  json.RawMessage `json:"change,omitempty"`
	Lines   []string        `json:"-"`
	Project string          `json:"project,omitempty"` // to share with
	Accept  bool            `json:"accept,omitempty"`  // the share
}

func (s Step) String() string { return s.Action + " " + s.ImageID + s.Path + " (" + s.Why + ")" }

var (
	// ErrRevoked refuses bytes that were revoked.
	ErrRevoked = errors.New("revoked")
	// ErrRetired refuses a name that was retired.
	ErrRetired = errors.New("retired")
	// ErrNeedsImage means that only publishing and promoting can make a listed build as it is wanted.
	ErrNeedsImage = errors.New("it has to be released again")
	// ErrKept stops a prune: a build has come into use, or into doubt, since the plan was made.
	ErrKept = errors.New("has to be kept after all")
)
