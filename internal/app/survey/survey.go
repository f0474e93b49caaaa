// Package survey gathers the builds in out/, channels and clouds, with their evidence, and answers questions on them.
package survey

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/capi"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/internal/store/glance"
)

// Sources say where to look.
type Sources struct {
	Out      string // empty for none
	Channels []*channel.Channel
	Trusted  channel.Verifier // nil leaves the indexes unverified
	Clouds   []*glance.Cloud
	// Cache is nodekiln's. It may still know what a disk holds whose folder has been built over.
	Cache string
	// WithServers has each cloud asked for its servers too, and Management for their clusters.
	WithServers bool
	Management  capi.Management
}

// Survey is what the sources have.
type Survey struct {
	// Builds are in the order of their Kubernetes versions, their names and their age.
	Builds []*Build
	// Looked names the sources that answered.
	Looked []string
	// Untraced are the servers that may run a node image which is none of Builds. Others counts the remaining ones.
	Untraced []glance.Server
	Others   int
	// Limits say what could not be seen, or was not verified.
	Limits []string
}

// Build is one disk, wherever it is and whatever its state.
type Build struct {
	artifact.Identity
	SHA256   string            `json:"sha256"`
	Built    time.Time         `json:"built"`
	Versions artifact.Versions `json:"versions,omitzero"`
	Places   []Place           `json:"places"`
	// Bill is its SBOM. If none is within reach, Unread says why.
	Bill   *evidence.Bill `json:"-"`
	Unread string         `json:"-"`

	revoked bool // also where only a tombstone says so, or a cloud goes on listing it
	shelves []shelf
	cache   inventory.Cache
}

// The kinds of places.
const (
	InOut     = "out"
	InChannel = "channel"
	InCloud   = "cloud"
)

// Place is where a build is.
type Place struct {
	Kind  string `json:"kind"`
	Where string `json:"where"`
	// State is empty in out/, and for an image that is not nodekiln's own record.
	State   artifact.State  `json:"state,omitempty"`
	ID      string          `json:"id,omitempty"`   // in a cloud
	Path    string          `json:"path,omitempty"` // in a channel
	Note    string          `json:"note,omitempty"`
	Servers []glance.Server `json:"servers,omitempty"`
}

func (p Place) String() string {
	if p.Kind == InOut {
		return p.Where
	}
	return p.Kind + " " + p.Where
}

// Is reports whether the build has that state in any place.
func (b *Build) Is(state artifact.State) bool {
	return slices.ContainsFunc(b.Places, func(p Place) bool { return p.State == state })
}

// Gather is Find, and then reads each build's SBOM.
func (s Sources) Gather(ctx context.Context) (Survey, error) {
	found, err := s.Find(ctx)
	return found, errors.Join(err, ReadBills(ctx, found.Builds))
}

// Find lists the builds. With an error, it still has those of the sources that answered.
func (s Sources) Find(ctx context.Context) (Survey, error) {
	f := finder{Sources: s, byDigest: map[string]*Build{}, revoked: map[string]bool{}}
	errs := []error{f.addOut()}
	for _, c := range s.Channels {
		errs = append(errs, f.addChannel(ctx, c))
	}
	for _, c := range s.Clouds {
		errs = append(errs, f.addCloud(ctx, c))
	}
	// A channel's deleted build is of interest only for as long as some other place has it.
	f.Builds = slice.Filter(f.Builds, func(b *Build) bool { return len(b.Places) > 0 })
	slices.SortStableFunc(f.Builds, func(a, b *Build) int {
		return cmp.Or(a.Compare(b.Identity), a.Built.Compare(b.Built))
	})
	counted := map[string]bool{}
	for _, b := range f.Builds {
		b.revoked = f.revoked[b.SHA256]
		for _, s := range b.Servers() {
			counted[s.ID] = true
		}
	}
	f.Untraced = distinct(f.Untraced, counted)
	f.Others = len(distinct(f.others, counted))
	return f.Survey, errors.Join(errs...)
}

// Servers returns those that run the build.
func (b *Build) Servers() (servers []glance.Server) {
	for _, p := range b.Places {
		servers = append(servers, p.Servers...)
	}
	return distinct(servers, map[string]bool{})
}

// distinct returns, and adds to counted, the servers that are not there yet. Two logins
// may see one server, or only one of them: Nova's account then goes before a cluster's.
func distinct(servers []glance.Server, counted map[string]bool) []glance.Server {
	first := func(inNova bool) []glance.Server {
		return slice.Filter(servers, func(s glance.Server) bool {
			fresh := (s.Status != "") == inNova && !counted[s.ID]
			counted[s.ID] = counted[s.ID] || fresh
			return fresh
		})
	}
	return append(first(true), first(false)...)
}

type finder struct {
	Sources
	Survey
	byDigest map[string]*Build
	revoked  map[string]bool
	others   []glance.Server
}

// build believes the first source that tells of some bytes, and so a cloud's record last.
func (f *finder) build(id artifact.Identity, sha256 string, built time.Time, versions artifact.Versions) *Build {
	b := f.byDigest[sha256]
	if b == nil {
		b = &Build{Identity: id, SHA256: sha256, Built: built, cache: inventory.Cache(f.Cache)}
		f.byDigest[sha256], f.Builds = b, append(f.Builds, b)
	}
	b.Versions = cmp.Or(b.Versions, versions)
	return b
}

func (f *finder) addOut() error {
	folders, err := os.ReadDir(f.Out)
	if f.Out == "" || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, folder := range folders {
		dir := artifact.In(f.Out, folder.Name())
		if info, _ := os.Stat(string(dir)); info == nil || !info.IsDir() {
			continue
		}
		if _, failure := f.addFolder(dir); !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
		}
	}
	f.Looked = append(f.Looked, f.Out)
	return err
}

func (f *finder) addFolder(dir artifact.Dir) (*Build, error) {
	img, err := dir.Image()
	if err != nil {
		return nil, err
	}
	b := f.build(img.Identity, img.SHA256, img.Built, img.Inputs.Versions())
	b.Places, b.shelves = append(b.Places, Place{Kind: InOut, Where: string(dir)}), append(b.shelves, inFolder(dir))
	return b, nil
}

func (f *finder) addChannel(ctx context.Context, c *channel.Channel) error {
	index, err := c.Latest(ctx, f.Trusted)
	if err != nil {
		return err
	}
	f.Looked = append(f.Looked, fmt.Sprintf("channel %s (index %d)", c, index.Number))
	if f.Trusted == nil {
		f.Limits = append(f.Limits, fmt.Sprintf("channel %s: its index is not verified; --key does that", c))
	}
	if index.Expired(time.Now()) {
		progress.Warnf(ctx, "%s: index %d has expired, and may be an old copy", c, index.Number)
	}
	entries := map[string]channel.Entry{}
	for _, e := range index.Images {
		entries[e.Path] = e
	}
	for _, stored := range slices.Backward(index.Snapshot().Builds) {
		f.revoked[stored.SHA256] = f.revoked[stored.SHA256] || stored.IsRevoked()
		e, listed := entries[stored.Path]
		if !listed { // only its tombstone is left
			continue
		}
		if b := f.build(e.Identity, e.SHA256, e.Built, e.Versions); !stored.Deleted {
			b.shelves = append(b.shelves, inChannel(c, e))
			b.Places = append(b.Places, Place{Kind: InChannel, Where: c.String(), State: stored.State, Path: e.Path})
		}
	}
	return nil
}

func (f *finder) addCloud(ctx context.Context, c *glance.Cloud) error {
	census, err := f.census(ctx, c)
	if err == nil {
		f.Looked = append(f.Looked, "cloud "+c.Name())
	}
	for _, img := range slices.Backward(census.Images) {
		b := f.build(img.Identity, img.SHA256, cmp.Or(img.Built, img.Created), img.Versions)
		b.Places = append(b.Places, Place{Kind: InCloud, Where: c.Name(), State: img.State, ID: img.ID,
			Note: img.Relation, Servers: img.Servers})
		f.revoked[img.SHA256] = f.revoked[img.SHA256] || img.State != "" && img.IsRevoked()
	}
	f.Untraced, f.others = append(f.Untraced, census.Untraced...), append(f.others, census.Others...)
	for _, limit := range census.Limits {
		f.Limits = append(f.Limits, "cloud "+c.Name()+": "+limit)
	}
	return err
}

func (f *finder) census(ctx context.Context, c *glance.Cloud) (glance.Census, error) {
	if f.WithServers {
		return c.Census(ctx, f.Management)
	}
	return c.Holdings(ctx)
}
