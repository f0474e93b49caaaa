package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Promotion asks for a build to be the one that its name finds.
type Promotion struct {
	Dir artifact.Dir
	// Approval may hold the image alone, for a preview. Such a plan cannot be applied.
	Approval artifact.Approval
	EOL      string // the day on which its series ends (2027-02-28), or empty
	// Terms is a digest of what the gate asked of the evidence, beyond what the build key covers. It may be unknown.
	Terms string
	// Rollback allows a build that was superseded, or is older than the listed one.
	Rollback bool
	// Unpublished plans as if the plan of PlanPublish had been applied.
	Unpublished bool
}

// Promote hides what the name lists, and then lists the image as its last promoted build. id is the record
// that holds it, in a cloud. If that build alone is listed already, there is no change.
func (s Snapshot) Promote(p Promotion, id string) (o Outcome, err error) {
	img := p.Approval.Image
	if err := cmp.Or(s.Admit(img), s.CheckName(img.Name), checkWaiver(p.Approval.Waiver)); err != nil {
		return o, err
	}
	if err := s.CheckRollback(img); err != nil && !p.Rollback {
		return o, err
	}
	target := Build{Identity: img.Identity, ID: id, SHA256: img.SHA256, Built: img.Built, State: artifact.Candidate}
	if i := slices.IndexFunc(s.Builds, target.Is); i >= 0 {
		target = s.Builds[i]
	}
	for _, b := range s.Listed(img.Name) {
		if !b.Is(target) {
			o.add(OpHide, b, "superseded by "+target.Ref())
		}
	}
	if target.State != artifact.Usable {
		target.Order, target.StandsIn, target.Deleted = 1, "", false
		target.Smoke = artifact.Verdict(p.Approval.Waiver, p.Approval.Failed)
		if builds := s.Named(img.Name); len(builds) > 0 {
			target.Order += builds[0].Order
		}
		o.add(OpList, target, "from "+string(target.State)+" to usable")
	}
	return o, nil
}

// Admit refuses revoked bytes under any name, and any bytes under a retired name.
func (s Snapshot) Admit(img artifact.Image) error {
	return cmp.Or(s.CheckRevoked(img.SHA256), s.checkRetired(img.Name))
}

// CheckRevoked refuses revoked bytes. Where a cloud chose only to warn, they may stay listed, but not be listed anew.
func (s Snapshot) CheckRevoked(sha256 string) error {
	for _, b := range s.Builds {
		if b.SHA256 == sha256 && b.IsRevoked() && b.State != artifact.Usable {
			return fmt.Errorf("these bytes were %w as %s, build %s (%s); "+
				"use a rebuild, or take that back with `nodekiln revoke --undo`",
				ErrRevoked, b.Name, b.Ref(), cmp.Or(b.Revoked, "deactivated in Glance"))
		}
	}
	return nil
}

// CheckName refuses a name that is retired, or that finds an image which is not ours.
func (s Snapshot) CheckName(name string) error {
	return cmp.Or(s.checkRetired(name), s.CheckForeign(name))
}

func (s Snapshot) checkRetired(name string) error {
	for _, b := range s.Builds {
		if b.Name == name && b.Retired != "" {
			return fmt.Errorf("%s was %w with build %s (%s); to use it again, run `nodekiln prune --undo`",
				name, ErrRetired, b.Ref(), b.Retired)
		}
	}
	return nil
}

// CheckForeign refuses a name that finds an image which is not ours.
func (s Snapshot) CheckForeign(name string) error {
	if image := s.Foreign[name]; image != "" {
		return fmt.Errorf("%s is already listed as %s, and nodekiln does not manage it for this project; a second one "+
			"would break every template that uses the name: have its owner hide, rename or delete it", image, name)
	}
	return nil
}

// CheckRollback refuses to take a name back to an earlier build, as a stale folder of images would.
func (s Snapshot) CheckRollback(img artifact.Image) error {
	const advice = "is --out stale? Build it again or, to go back to it, give --rollback"
	same := func(b Build) bool { return b.SHA256 == img.SHA256 }
	sound := func(b Build) bool { return !b.IsRevoked() && !b.Deleted }
	promoted := slice.Filter(s.Named(img.Name), func(b Build) bool { return b.Order > 0 })
	listed := slice.Filter(s.Listed(img.Name), sound)
	if head, _ := s.Head(img.Name); slices.ContainsFunc(listed, same) || len(listed) == 0 && same(head) {
		return nil
	}
	if slices.ContainsFunc(promoted, same) {
		return fmt.Errorf("build %.12s of %s was superseded by %.12s; %s",
			img.SHA256, img.Name, append(listed, promoted...)[0].SHA256, advice)
	}
	current := slices.Concat(listed, slice.Filter(promoted, sound))
	if len(current) > 0 && current[0].Built.After(img.Built) {
		return fmt.Errorf("build %.12s of %s, made on %s, is older than the current one (%.12s, made on %s); %s",
			img.SHA256, img.Name, img.Built.UTC().Format(time.DateTime),
			current[0].SHA256, current[0].Built.UTC().Format(time.DateTime), advice)
	}
	return nil
}

// MaxReason is the number of characters that a reason may have.
const MaxReason = 1000

// CheckReason refuses a reason that is not safe to show, on one line, on other people's terminals.
func CheckReason(reason string) error {
	switch reason = oneLine(reason); {
	case reason == "":
		return errors.New("a reason is needed: it is shown to all who use the image")
	case utf8.RuneCountInString(reason) > MaxReason:
		return fmt.Errorf("the reason is over the limit of %d characters", MaxReason)
	case !utf8.ValidString(reason) || strings.ContainsFunc(reason, unicode.IsControl):
		return errors.New("the reason must be plain text, in UTF-8 and with no control characters")
	}
	return nil
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// checkWaiver is as strict for a channel as for a cloud, since the channel's followers are clouds.
func checkWaiver(waiver string) error {
	if waiver == "" {
		return nil
	}
	err := CheckReason(waiver)
	if err == nil && (artifact.Storable(waiver) != waiver || utf8.RuneCountInString(waiver) > MaxReason) {
		err = fmt.Errorf("the reason must have at most %d characters, and no emoji, which Glance refuses", MaxReason)
	}
	if err != nil {
		return fmt.Errorf("--waive-smoke: %w", err)
	}
	return nil
}
