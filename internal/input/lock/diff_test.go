package lock

import (
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/image/diff"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestTwoLocksShowWhatTheBuildsWouldGain(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	before := []catalog.Image{w.image("1.34.2")}
	after := []catalog.Image{before[0], w.image("1.34.3")}
	w.release(before[0])
	old := w.resolve(nil, Options{}, before...)
	next := w.resolve(old, Options{}, after...)
	diffs := Diffs(old.Planned(before), next.Planned(after))
	expect.Equal(t, "images that change", len(diffs), 1)
	if text := diff.Markdown(diffs, 0); !strings.Contains(text, "| `registry.k8s.io/kube-apiserver` | changed | `v1.34.2` | `v1.34.3` |") {
		t.Errorf("got:\n%s", text)
	}
	expect.Equal(t, "images that a stale lock cannot vouch for", len(Diffs(old.Planned(after), next.Planned(after))), 1)
}
