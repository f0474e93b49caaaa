package release

import (
	"context"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// What one test under QEMU needs: its machines have 4.5 GiB, and QEMU itself takes more.
// The suite upgrade has twice the machines.
const coresPerTest, memoryPerTest = 2, 6 << 30

// testsThatFit is never 0: a host that is too small for one test may still try.
func testsThatFit(cores int, memory int64) int64 {
	return max(1, min(int64(cores/coresPerTest), memory/memoryPerTest))
}

// room admits tests in their order, as many at once as fit. Guests that compete for cores miss their deadlines.
type room struct {
	size  int64
	seats *semaphore.Weighted
	tell  sync.Once
}

func newRoom(size int64) *room { return &room{size: size, seats: semaphore.NewWeighted(size)} }

// roomOn gives a runner in a cloud one test at a time, since its quota and cluster names are planned for one.
func roomOn(runner artifact.Runner) *room {
	if runner != artifact.QEMU {
		return newRoom(1)
	}
	return newRoom(testsThatFit(runtime.GOMAXPROCS(0), host.FreeMemory())) // which heeds a container's limit
}

// enter waits for the turn of a test with those suites.
func (r *room) enter(ctx context.Context, suites []string) (leave func(), err error) {
	seats := int64(1)
	if slices.Contains(suites, artifact.UpgradeSuite) {
		seats = min(2, r.size)
	}
	if !r.seats.TryAcquire(seats) {
		r.tell.Do(func() { progress.Noticef(ctx, "waits: there is room for %d under test at once", r.size) })
		if err := r.seats.Acquire(ctx, seats); err != nil {
			return nil, context.Cause(ctx)
		}
	}
	return func() { r.seats.Release(seats) }, nil
}
