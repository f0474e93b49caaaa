package release

import (
	"cmp"
	"fmt"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
)

func TestWhatAStoreSaysToAWish(t *testing.T) {
	// Each build, the last promoted first, is STATE:KEY:SMOKE:TERMS. The wished key is Dr, of which D is the disk's half.
	for _, tc := range []struct {
		builds, built string
		rollback      bool
		keepRevoked   bool
		want          string
	}{
		{builds: "usable:Dr:passed:t", want: "has 0"},
		{builds: "usable:Dr:passed:t", built: "0", want: "has 0"},
		{builds: "revoked:Er:passed:t usable:Dr:passed:t", want: "has 1"},
		{builds: "usable:Dr:passed:t revoked:Dr:passed:t", want: "has 0"},
		{builds: "", want: "lacks: no build"},
		{builds: "usable::passed:", want: "lacks: no build"},
		{builds: "usable:Er:passed:t", want: "lacks: no build"},
		{builds: "revoked:Er:passed:t", want: "lacks: no build"},
		{builds: "revoked:Er:passed:t", keepRevoked: true, want: "refuses: each of its builds was revoked"},
		{builds: "revoked:Er:passed:t usable:Fr:passed:t", keepRevoked: true, want: "lacks: no build"},
		{builds: "superseded:Dr:passed:t", want: "lacks: no build"}, // a person has hidden it
		{builds: "usable:Ds:passed:t superseded:Dr:passed:t", want: "lacks: it is listed with other properties"},
		{builds: "usable:Dr:waived:t", want: "lacks: it is listed without"},
		{builds: "usable:Dr:failed:t", want: "lacks: it is listed without"},
		{builds: "usable:Dr:passed:u", want: "lacks: it is not known"},
		{builds: "usable:Dr:passed:t", built: "9", want: "lacks: it is listed with other bytes"},
		{builds: "revoked:Dr:passed:t", want: "refuses: these inputs gave build 0, which was revoked"},
		{builds: "revoked:Ds:passed:t usable:Er:passed:t", rollback: true, want: "refuses: these inputs gave build 0, which was revoked"},
		{builds: "revoked:Dr:passed:t", built: "9", want: "lacks: no build"},
		{builds: "usable:Er:passed:t superseded:Dr:passed:t", want: "refuses: these inputs gave build 1, which was superseded"},
		{builds: "usable:Er:passed:t superseded:Dr:passed:t", rollback: true, want: "lacks: no build"},
		{builds: "retired:Dr:passed:t", want: "refuses: image was retired"},
	} {
		var s snapshot
		for i, build := range strings.Fields(tc.builds) {
			parts := strings.Split(build, ":")
			b := buildThatIs("image", parts[0], parts[1])
			b.SHA256, b.Smoke, b.Terms, b.Order = fmt.Sprint(i), artifact.Outcome(parts[2]), parts[3], int64(9-i)
			b.Hidden = b.State != artifact.Usable
			s.Builds = append(s.Builds, b)
		}
		answer := wish{
			name: "image", built: tc.built, rollback: tc.rollback, keepRevoked: tc.keepRevoked,
			current:  func(key string) bool { return key == "Dr" },
			sameDisk: func(key string) bool { return strings.HasPrefix(key, "D") },
			asked:    func(terms string) bool { return terms == "t" },
		}.in(s)
		var got string
		if answer.listed != (lifecycle.Build{}) {
			got += "has " + answer.listed.SHA256
		}
		if answer.lack != "" {
			got += "lacks: " + answer.lack
		}
		if answer.refusal != nil {
			got += "refuses: " + answer.refusal.Error()
		}
		if !strings.HasPrefix(got, tc.want) {
			t.Errorf("%+v: got %q", tc, cmp.Or(got, "nothing"))
		}
	}
}
