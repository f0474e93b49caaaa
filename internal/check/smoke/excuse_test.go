package smoke

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
)

// starved is a machine on a host that is too busy.
type starved struct {
	onlyConsole
	why error
}

func (s *starved) Excuse(context.Context) error { return cmp.Or(s.why, runner.ErrStarved) }
func (*starved) Stop()                          {}

func starvedCluster(t *testing.T, console string) *cluster {
	m := &machine{Guest: &runner.Guest{Machine: &starved{}}}
	m.health, m.fail = context.WithCancelCause(t.Context())
	fmt.Fprint(m.Console(), console)
	return &cluster{machines: []*machine{m}}
}

func endingIn(suite string, err error) []step {
	return in(suite, check{"it", time.Minute, func(context.Context) (string, error) { return "", err }, slowHost})
}

func TestABusyHostExcusesOnlyWhatSlownessCanCause(t *testing.T) {
	of := func(_ string, err error) error { return err }
	late := errors.New("gave up after 5m0s")
	for name, c := range map[string]struct {
		failure error
		console string
		want    artifact.Outcome
	}{
		"a timeout":            {late, healthyConsole, artifact.Skipped},
		"kubeadm's timeout":    {of(judgeBootstrap("failed\nerror: kube-apiserver check failed at x: deadline exceeded")), "", artifact.Skipped},
		"a crash loop":         {of(judgeBootstrap("running\nback-off 1m20s restarting failed container=etcd")), "", artifact.Skipped},
		"a unit":               {of(new(machine).judgeUnits("degraded\nssh.service loaded failed failed x")), "", artifact.Skipped},
		"a disk that was late": {consoleFault("You are in emergency mode."), "You are in emergency mode.", artifact.Skipped},

		"a preflight check": {of(judgeBootstrap("failed\n[ERROR FileExisting-ip]: ip not found")), "", artifact.Failed},
		"a pull":            {of(judgeBootstrap("running\nPulled image \"etcd\"")), "", artifact.Failed},
		"a wrong MTU":       {of(link{offered: runner.Network{MTU: 1400}}.judgeMTU()), "", artifact.Failed},
		"an oops":           {of(judgeKernel("128\n6.12", "")), "", artifact.Failed},
		"a panic":           {late, "Kernel panic - not syncing: x", artifact.Failed},
		"a newer CPU":       {late, "traps: kubelet[9] trap invalid opcode ip:1", artifact.Failed},
		"powering off":      {runner.ErrPoweredOff, "", artifact.Failed},
	} {
		r, on := newCheckRecorder(time.Hour), starvedCluster(t, c.console)
		r.run(t.Context(), on, "", endingIn("base", c.failure))
		expect.Equal(t, name, r.results[0].Result, c.want)
		if err := r.finish(t.Context(), on); c.want == artifact.Skipped {
			expect.Error(t, err, "too busy", `check "it"`, c.failure.Error(), "not recorded against it")
		} else {
			expect.OK(t, err)
		}
	}
}

func TestCrowdingExcusesOnlyATimeout(t *testing.T) {
	for failure, want := range map[string]artifact.Outcome{
		"error patching Node: request canceled (Client.Timeout exceeded while awaiting headers)": artifact.Skipped,
		"the workload became unavailable: no pod is Ready":                                       artifact.Failed,
	} {
		r, on := newCheckRecorder(time.Hour), starvedCluster(t, "")
		on.machines[0].Machine = &starved{why: runner.ErrCrowded}
		r.run(t.Context(), on, "", endingIn("upgrade", errors.New(failure)))
		expect.Equal(t, failure, r.results[0].Result, want)
	}
}

// As on Nova's worker, whose failure to come up has advice of its own.
func TestAdviceHidesNoExcuse(t *testing.T) {
	for _, why := range []error{runner.ErrImpostor, runner.ErrNoAlgorithm} {
		r, on := newCheckRecorder(time.Hour), &cluster{}
		r.run(t.Context(), on, "", endingIn("join", withAdvice(why, slowHost)))
		expect.Equal(t, why.Error(), r.results[0].Result, artifact.Skipped)
	}
}

func TestStarvingLaterHidesNoFailure(t *testing.T) {
	r, c := newCheckRecorder(time.Hour), starvedCluster(t, "")
	r.run(t.Context(), c, "", endingIn("join", evident(errors.New("wrong"))))
	r.run(t.Context(), c, "", endingIn("addons", errors.New("late")))
	expect.Error(t, r.finish(t.Context(), c), "too busy")
	suites := slice.Map(slice.Filter(r.results, failed), func(c artifact.Check) string { return c.Suite })
	expect.Equal(t, "the failures", suites, []string{"join"})
}
