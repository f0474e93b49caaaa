package smoke

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/nodekiln/nodekiln/internal/artifact"
	"github.com/nodekiln/nodekiln/internal/progress"
)

// suite is a list of checks, each of which may rely on those before it.
type suite struct {
	name   string
	checks []check
}

type check struct {
	name string
	// patience is how long it may take.
	patience time.Duration
	// run says what it saw, or else what is wrong.
	run func(*cluster, context.Context) (string, error)
	// suspect is the cause to give when nothing points to a better one.
	suspect string
}

// baseSuite puts what is quick to see before what is slow to come.
func baseSuite() suite {
	return suite{"base", []check{
		{"boot", 5 * time.Minute, (*cluster).checkBoot,
			"the boot loader or the kernel does not start on this firmware and disk bus, or the kernel lacks console=ttyS0"},
		{"cloud-init", 6 * time.Minute, (*cluster).checkCloudInit,
			"cloud-init did not take its user data from the config drive, or the network or the SSH server did not start"},
		{"os", 2 * time.Minute, (*cluster).checkOS,
			"the image was made from another OS release than the catalog says"},
		{"versions", 3 * time.Minute, (*cluster).checkVersions,
			"a download, base image or hook put another program in the image than the catalog says"},
		{"disk-grew", time.Minute, (*cluster).checkDisk,
			"cloud-init's growpart or resizefs did not work: cloud-guest-utils is missing, or root is not the last partition"},
		{"images", 3 * time.Minute, (*cluster).checkImages,
			"containerd does not run, or the images are not in its k8s.io namespace"},
		{"bootstrap", 15 * time.Minute, (*cluster).checkBootstrap,
			"kubeadm init did not succeed; its output is in cloud-init.log"},
		{"node-ready", 4 * time.Minute, (*cluster).checkNode,
			"the kubelet is unhealthy or has no address, or containerd does not read /etc/cni/net.d"},
		{"pod", 5 * time.Minute, (*cluster).checkPod,
			"containerd cannot start an ordinary pod"},
		{"service", 4 * time.Minute, (*cluster).checkService,
			"kube-proxy does not work, or br_netfilter and net.bridge.bridge-nf-call-iptables are not in effect"},
		{"dns", 3 * time.Minute, (*cluster).checkDNS,
			"CoreDNS does not run, or cannot reach the API server; see pods.log"},
		{"nothing-pulled", 2 * time.Minute, (*cluster).checkNothingPulled,
			causePull},
		{"units", 3 * time.Minute, (*cluster).checkUnits,
			"a service in the image fails, or never finishes starting, on a machine with no outside network"},
		{"kernel", time.Minute, (*cluster).checkKernel,
			causeKernel},
	}}
}

// run does the checks in order, and skips those after a failure. A timeout above
// the default stretches every check's patience, so one setting suits a slow host.
func (s suite) run(ctx context.Context, c *cluster, timeout time.Duration) []artifact.Check {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout,
		blame(fmt.Errorf("the test's timeout of %s ran out", timeout), "the host is slow or busy, or the machine hangs; try a longer timeout"))
	defer cancel()
	stretch := max(1, float64(timeout)/float64(DefaultTimeout))
	var results []artifact.Check
	for i, check := range s.checks {
		check.patience = time.Duration(float64(check.patience) * stretch).Round(time.Second)
		result := check.do(ctx, c)
		result.Suite = s.name
		results = append(results, result)
		if failed(result) {
			return append(results, suite{s.name, s.checks[i+1:]}.skip(check.name+" failed")...)
		}
	}
	return results
}

func (s suite) skip(why string) []artifact.Check {
	var results []artifact.Check
	for _, check := range s.checks {
		results = append(results, artifact.Check{Suite: s.name, Name: check.name, Result: artifact.Skipped, Detail: why})
	}
	return results
}

func (k check) do(ctx context.Context, c *cluster) artifact.Check {
	ctx, cancel := context.WithTimeoutCause(ctx, k.patience, fmt.Errorf("gave up after %s", k.patience))
	defer cancel()
	started, task := time.Now(), progress.Start(ctx, "check "+k.name, 0)
	seen, err := k.run(c, ctx)
	task.End(err)
	result := artifact.Check{Name: k.name, Result: artifact.Passed, Seconds: secondsSince(started), Detail: seen}
	if err != nil {
		result.Result, result.Detail, result.Cause = artifact.Failed, err.Error(), k.suspect
		if known, ok := errors.AsType[blamed](err); ok {
			result.Cause = known.cause
		}
	}
	return result
}

// blamed is a failure whose cause is known where it is seen.
type blamed struct {
	error
	cause string
}

func blame(err error, cause string) error { return blamed{err, cause} }

// hopeless is an error that waiting will not mend.
type hopeless struct{ error }

func (h hopeless) Unwrap() error { return h.error }

// pollInterval is long because every look takes CPU time from an emulated guest.
const pollInterval = 2 * time.Second

// poll looks until it sees no error or a hopeless one. When ctx ends, it says what it last saw.
func poll(ctx context.Context, look func() (string, error)) (string, error) {
	var last error
	for {
		seen, err := look()
		if _, final := errors.AsType[hopeless](err); err == nil || final {
			return seen, err
		}
		if ctx.Err() == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			if last == nil {
				return "", context.Cause(ctx)
			}
			return "", fmt.Errorf("%w: %w", context.Cause(ctx), last)
		case <-time.After(pollInterval):
		}
	}
}

func secondsSince(start time.Time) float64 { return tenths(time.Since(start).Seconds()) }

func tenths(x float64) float64 { return math.Round(x*10) / 10 }
