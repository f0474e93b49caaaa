package glance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nodekiln/nodekiln/internal/artifact"
)

func TestPromoteSupersedesAndRollsBack(t *testing.T) {
	t.Parallel()
	for cloud, visibility := range map[string]Visibility{"admin": Public, "member": Community} {
		t.Run(cloud, func(t *testing.T) {
			t.Parallel()
			c, old, b := connect(t, cloud), newBuild(t), newBuild(t)
			oldID := old.release(c, visibility)
			equal(t, "receipts", old.receipts(), cloud+" "+oldID+" usable")
			for key, want := range map[string]string{
				"state": "usable", "key": "sha256:key", "smoke": "passed", "smoke_time": "2025-12-01T10:00:00Z",
				"smoke_checks": "dns,pod", "smoke_suites": "base", "smoke_accelerator": "tcg", "smoke_cpu_model": "qemu64",
			} {
				equal(t, key, get(t, c, oldID).Properties["nodekiln_"+key], want)
			}

			id := b.publish(c)
			equal(t, "found after publish", b.found(c), oldID)
			must(t, b.promote(c, ""))
			equal(t, "found", b.found(c), id)
			equal(t, "visibility", get(t, c, id).Visibility, visibility)
			b.settled(c)
			byID := get(t, connect(t, "other"), oldID)
			equal(t, "predecessor, for another project", byID.state(), artifact.Superseded)
			must(t, byID.holds(old.img.File))

			must(t, old.promote(c, ""))
			equal(t, "found after the rollback", b.found(c), oldID)
			old.settled(c)
		})
	}
}

func TestWaiverIsRecordedUntilASmokeTestPasses(t *testing.T) {
	t.Parallel()
	c, b := connect(t, "member"), newBuild(t)
	id := b.publish(c)
	p, err := c.PlanPromote(t.Context(), b.dir, artifact.Clearance{Image: b.img, Key: "k", Waiver: "no KVM"}, "")
	must(t, err)
	_, err = c.Apply(t.Context(), p)
	must(t, err)
	smoke := func() string {
		p := get(t, c, id).Properties
		return p["nodekiln_smoke"] + ":" + p["nodekiln_smoke_waiver"]
	}
	equal(t, "smoke", smoke(), "waived:no KVM")
	must(t, b.promote(c, ""))
	equal(t, "smoke", smoke(), "passed:")
}

func TestPreviewIsTheRealPlanButCannotBeApplied(t *testing.T) {
	t.Parallel()
	c, b := connect(t, "member"), newBuild(t)
	oldID := newBuild(t).release(c, "")
	wantError(t, b.promote(c, ""), "nodekiln publish")
	publish, err := c.PlanPublish(t.Context(), b.dir, b.img, Options{})
	must(t, err)
	ahead, err := c.PlanPromoteAfter(t.Context(), publish, b.cleared(), "")
	must(t, err)
	ungated, err := c.PlanPromoteAfter(t.Context(), publish, artifact.Clearance{Image: b.img}, "")
	must(t, err)
	_, err = c.Apply(t.Context(), ahead)
	wantError(t, err, "no longer exists")

	b.publish(c)
	actual, err := c.PlanPromote(t.Context(), b.dir, b.cleared(), "")
	must(t, err)
	equal(t, "plan made ahead", ahead.String(), actual.String())
	_, err = c.Apply(t.Context(), ungated)
	wantError(t, err, "only a preview")
	_, err = connect(t, "other").Apply(t.Context(), actual)
	wantError(t, err, "not made for this cloud")
	equal(t, "found", b.found(c), oldID)
}

func TestMemberMayNotPublicizeAndNothingChanges(t *testing.T) {
	t.Parallel()
	c, b := connect(t, "member"), newBuild(t)
	oldID, id := newBuild(t).release(c, ""), b.publish(c)
	before := get(t, c, id)
	wantError(t, b.promote(c, Public), "may not make an image public", "--visibility")
	equal(t, "found", b.found(c), oldID)
	equal(t, "properties", fmt.Sprint(get(t, c, id).Properties), fmt.Sprint(before.Properties))

	wantError(t, c.CheckRights(t.Context(), Public), "may not make an image public")
	must(t, c.CheckRights(t.Context(), Community))
	must(t, c.CheckRights(t.Context(), ""))
	admin := connect(t, "admin")
	must(t, admin.CheckRights(t.Context(), Public))
	left, err := admin.all(t.Context(), "name", probeName)
	must(t, err)
	equal(t, "probes left", ids(left), "")
}

func TestForeignNamesakes(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		we, owner  string
		visibility Visibility
		membership string
		clash      bool
	}{
		"in our project":            {"member", "member", Private, "", true},
		"public":                    {"member", "admin", Public, "", true},
		"shared with us":            {"member", "other", Shared, accepted, true},
		"offered to us":             {"member", "other", Shared, "pending", false},
		"community":                 {"member", "other", Community, "", false},
		"private, seen by an admin": {"admin", "other", Private, "", false},
		"shared, seen by an admin":  {"admin", "other", Shared, "", false},
		"shared with the admin":     {"admin", "other", Shared, accepted, true},
	} {
		t.Run(strings.NewReplacer(",", "", " ", "-").Replace(name), func(t *testing.T) {
			t.Parallel()
			c, owner, b := connect(t, tc.we), connect(t, tc.owner), newBuild(t)
			theirs := foreign(t, owner, b.img.Name, tc.visibility)
			if tc.membership != "" {
				must(t, owner.share(t.Context(), Step{ImageID: theirs, Project: c.project}))
				must(t, c.send(t.Context(), http.MethodPut, c.url(theirs, "members", c.project), map[string]string{"status": tc.membership}))
			}
			id := b.publish(c)
			for _, err := range []error{c.CheckName(t.Context(), b.img.Name), b.promote(c, "")} {
				if tc.clash {
					wantError(t, err, theirs)
				} else {
					must(t, err)
				}
			}
			equal(t, "ours is hidden", get(t, c, id).Hidden, tc.clash)
			equal(t, "theirs is hidden", get(t, owner, theirs).Hidden, false)
		})
	}
}

func TestForeignImageThatAppearsAfterThePlanUndoesIt(t *testing.T) {
	t.Parallel()
	c, b := connect(t, "member"), newBuild(t)
	id := b.publish(c)
	p, err := c.PlanPromote(t.Context(), b.dir, b.cleared(), Community)
	must(t, err)
	theirs := foreign(t, c, b.img.Name, Private)
	_, err = c.Apply(t.Context(), p)
	wantError(t, err, theirs)
	equal(t, "found", b.found(c), theirs)
	equal(t, "visibility", get(t, c, id).Visibility, Private)
}

func TestDeactivatedBytesNeverComeBack(t *testing.T) {
	t.Parallel()
	c, b := connect(t, "member"), newBuild(t)
	id := b.publish(c)
	p, err := c.PlanPromote(t.Context(), b.dir, b.cleared(), "")
	must(t, err)
	must(t, c.send(t.Context(), http.MethodPost, c.url(id, "actions", "deactivate"), nil))
	_, err = c.Apply(t.Context(), p)
	wantError(t, err, id, "has changed")
	wantError(t, b.promote(c, ""), id, "revoked")
	b.img.Name += "-renamed"
	_, err = b.tryPublish(c, 0)
	wantError(t, err, id, "revoked")
}

func TestMembersOfASharedPredecessorCarryOver(t *testing.T) {
	t.Parallel()
	for cloud, want := range map[string]string{"admin": accepted, "member": "pending"} {
		t.Run(cloud, func(t *testing.T) {
			t.Parallel()
			c, other, b := connect(t, cloud), connect(t, "other"), newBuild(t)
			oldID := newBuild(t).release(c, Shared)
			must(t, c.share(t.Context(), Step{ImageID: oldID, Project: other.project}))
			must(t, other.send(t.Context(), http.MethodPut, other.url(oldID, "members", other.project), map[string]string{"status": accepted}))
			members, err := c.members(t.Context(), get(t, c, b.release(c, "")))
			must(t, err)
			equal(t, "members", fmt.Sprint(members), fmt.Sprint([]member{{other.project, want}}))
			b.settled(c)
		})
	}
}

func TestRollbackDoesNotListASecondImage(t *testing.T) {
	t.Parallel()
	c, b := connect(t, "member"), newBuild(t)
	hiddenID := newBuild(t).release(c, "")
	othersID := b.release(c, "")
	must(t, c.rollBack(t.Context(), []Step{{ImageID: hiddenID, Change: toState(artifact.Usable)}}))
	equal(t, "found", b.found(c), othersID)
}

func TestFailedOrInterruptedPromoteRollsBack(t *testing.T) {
	t.Parallel()
	c, b := connect(t, "member"), newBuild(t)
	oldID, id := newBuild(t).release(c, Community), b.publish(c)
	before := fmt.Sprint(get(t, c, id).Properties, get(t, c, oldID).Properties)
	for _, interrupted := range []bool{false, true} {
		ctx, interrupt := context.WithCancel(t.Context())
		faulty := through(t, c, func(w http.ResponseWriter, r *http.Request, glance http.Handler) {
			body, _ := io.ReadAll(r.Body)
			r.Body = io.NopCloser(bytes.NewReader(body))
			if !strings.HasSuffix(r.URL.Path, id) || !bytes.Contains(body, []byte(`"usable"`)) {
				glance.ServeHTTP(w, r)
				return
			}
			if interrupted { // just after the image was listed
				glance.ServeHTTP(lostAnswer{}, r)
				interrupt()
			}
			w.WriteHeader(http.StatusBadRequest)
		})
		p, err := faulty.PlanPromote(ctx, b.dir, b.cleared(), "")
		must(t, err)
		_, err = faulty.Apply(ctx, p)
		interrupt()
		wantError(t, err, id)
		equal(t, "found", b.found(c), oldID)
		equal(t, "properties", fmt.Sprint(get(t, c, id).Properties, get(t, c, oldID).Properties), before)
		equal(t, "visibility", get(t, c, id).Visibility, Private)
	}
}

func TestPromoteThatCrashesAnywhereConverges(t *testing.T) {
	t.Parallel()
	for patches := int32(1); patches <= 3; patches++ {
		t.Run(fmt.Sprint(patches), func(t *testing.T) {
			t.Parallel()
			c, b := connect(t, "member"), newBuild(t)
			newBuild(t).release(c, Community)
			id := b.publish(c)
			var made atomic.Int32
			wantError(t, b.promote(through(t, c, func(w http.ResponseWriter, r *http.Request, glance http.Handler) {
				if made.Load() == patches { // from here on, nothing reaches Glance
					w.WriteHeader(http.StatusBadRequest)
					return
				}
				if r.Method == http.MethodPatch {
					made.Add(1)
				}
				glance.ServeHTTP(w, r)
			}), ""), "rollback failed")
			equal(t, "two are listed", strings.Contains(b.found(c), " "), false)
			equal(t, "found", b.release(c, "")+" "+b.found(c), id+" "+id)
			equal(t, "visibility", get(t, c, id).Visibility, Community)
			b.settled(c)
		})
	}
}

func TestRacingPromotesLeaveOneListed(t *testing.T) {
	t.Parallel()
	c := connect(t, "member")
	newBuild(t).release(c, "")
	var plans []Plan
	for _, b := range []*build{newBuild(t), newBuild(t), newBuild(t)} {
		b.publish(c)
		p, err := c.PlanPromote(t.Context(), b.dir, b.cleared(), "")
		must(t, err)
		plans = append(plans, p)
	}
	errs := race(t, c, plans...)
	winner, won := newBuild(t).found(c), false
	for i, err := range errs {
		if plans[i].ImageID == winner {
			won = err == nil
		} else if err != nil && !errors.Is(err, errOvertaken) {
			t.Error(err)
		}
	}
	if !won {
		t.Errorf("listed: %q; errors: %v", winner, errs)
	}

	b := newBuild(t)
	id := b.publish(c)
	p, err := c.PlanPromote(t.Context(), b.dir, b.cleared(), "")
	must(t, err)
	must(t, errors.Join(race(t, c, p, p)...))
	equal(t, "found after a race with the same bytes", b.found(c), id)
	b.settled(c)
}
