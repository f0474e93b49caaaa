package release

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestTheScarcerOfCoresAndMemoryBoundsTheTests(t *testing.T) {
	for _, c := range []struct {
		cores     int
		gib, want int64
	}{{1, 2, 1}, {2, 24, 1}, {4, 15, 2}, {32, 15, 2}, {7, 256, 3}, {16, 0, 1}} {
		equal(t, testsThatFit(c.cores, c.gib<<30), c.want)
	}
	equal(t, roomOn(artifact.Nova).size, 1)
}

func TestRoomAdmitsWhatFits(t *testing.T) {
	for _, c := range []struct {
		size  int64
		suite string
		want  int32
	}{{1, "base", 1}, {3, "base", 3}, {1, "upgrade", 1}, {3, "upgrade", 1}, {4, "upgrade", 2}} {
		synctest.Test(t, func(t *testing.T) {
			r, end := newRoom(c.size), make(chan struct{})
			var entered atomic.Int32
			for range 5 {
				go func() {
					leave, err := r.enter(t.Context(), []string{c.suite})
					expect.OK(t, err)
					entered.Add(1)
					<-end
					leave()
				}()
			}
			synctest.Wait()
			equal(t, entered.Load(), c.want)
			interrupted, cancel := context.WithCancel(t.Context())
			cancel()
			_, err := r.enter(interrupted, []string{c.suite})
			expect.Error(t, err, "canceled")
			close(end)
			synctest.Wait()
			equal(t, entered.Load(), 5)
		})
	}
}
