package survey

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/openstack"
	"github.com/nodekiln/nodekiln/internal/image/affected"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/store/glance"
	"github.com/nodekiln/nodekiln/test/expect"
)

// judged reads builds in the order of their age. Each is a version, a state, and then
// sound, unknown, or the container images in which it has the fault. Its name is its number.
func judged(lines ...string) (all []Judged) {
	for n, line := range lines {
		words := strings.Fields(line)
		b := Judged{Build: &Build{
			Identity: artifact.Identity{Name: fmt.Sprint(n), Kubernetes: words[0]}, Built: time.Unix(int64(n), 0),
			Places: []Place{{Kind: InCloud, Where: "a", State: artifact.State(words[1])}}, revoked: words[1] == "revoked",
		}}
		if b.Verdict = map[string]affected.Verdict{"sound": affected.NotAffected, "unknown": affected.Unknown}[words[2]]; b.Verdict == "" {
			places := slice.Map(words[2:], func(image string) inventory.Place { return inventory.Place{Image: image} })
			b.Answer = affected.Answer{Verdict: affected.Affected, Hits: []affected.Hit{{Places: places}}}
		}
		all = append(all, b)
	}
	return all
}

func TestWhichBuildMendsIt(t *testing.T) {
	for _, c := range []struct {
		name   string
		builds []string
		asked  int
		want   string
	}{
		{"the first, and the first that is listed", []string{"1.34.1 superseded a", "1.34.1 revoked sound", "1.34.1 superseded sound", "1.34.2 usable sound"}, 0,
			"{2 (), which is not listed, and by 3 (), listed in cloud a <nil> <nil>}"},
		{"no older build or lower patch", []string{"1.34.0 usable sound", "1.34.1 superseded sound", "1.34.1 usable a"}, 2, "{<nil> <nil> <nil>}"},
		{"the one that has come back", []string{"1.34.1 usable sound", "1.34.1 revoked a"}, 1, "{0 (), listed in cloud a <nil> <nil>}"},
		{"another series", []string{"1.33.1 usable a", "1.35.1 usable sound"}, 0, "{1 (), with an upgrade to 1.35, listed in cloud a <nil> <nil>}"},
		{"one that cannot be judged", []string{"1.34.1 superseded a", "1.34.1 usable unknown"}, 0, "{<nil> 1 (), listed in cloud a <nil>}"},
		{"in part", []string{"1.34.1 usable a:1 b:1", "1.34.2 usable a:2 b:2", "1.34.3 usable c:3", "1.34.4 usable b:4"}, 0, "{<nil> <nil> 3 (), listed in cloud a}"},
	} {
		all := judged(c.builds...)
		expect.Equal(t, c.name, fmt.Sprint(all[c.asked].remedy(all)), c.want)
	}
}

func TestAServerCountsOnceAndAsNovaShowsIt(t *testing.T) {
	at := func(id, status string) glance.Server {
		return glance.Server{Instance: openstack.Instance{ID: id, Status: status}}
	}
	b := Build{Places: []Place{{Servers: []glance.Server{at("a", ""), at("b", "ACTIVE"), at("c", "")}}, {Servers: []glance.Server{at("a", "ACTIVE"), at("b", "ACTIVE"), at("c", "")}}}}
	expect.Equal(t, "servers", slice.Map(b.Servers(), func(s glance.Server) string { return s.ID + s.Status }), []string{"bACTIVE", "aACTIVE", "c"})
}
