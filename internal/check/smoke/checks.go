package smoke

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// check is one thing that a suite looks at.
type check struct {
	name    string
	timeout time.Duration
	run     checkFunc
	advice  advice // for a failure, when nothing points to better
}

// checkFunc says what it saw, or else what is wrong.
type checkFunc func(context.Context) (string, error)

// inapplicable ends a check that has nothing to look at, and says why.
type inapplicable string

func (why inapplicable) Error() string { return string(why) }

// pollInterval is long because every look takes CPU time from an emulated guest.
const pollInterval = 2 * time.Second

// waitFor tries until it has no error or a permanent one.
func waitFor(ctx context.Context, try func() error) error { return poll.Until(ctx, pollInterval, try) }

// observe is waitFor, for a look that says what it saw.
func observe(ctx context.Context, look func() (string, error)) (seen string, err error) {
	err = waitFor(ctx, func() (err error) {
		seen, err = look()
		return err
	})
	return seen, err
}

// step is a check in its suite. Suites that share a machine may take turns.
type step struct {
	suite string
	check
}

func in(suite string, checks ...check) []step {
	return slice.Map(checks, func(k check) step { return step{suite, k} })
}

// checkRecorder runs checks, and gathers the results of a test.
type checkRecorder struct {
	timeout time.Duration
	spent   map[string]time.Duration // by each suite
	results []artifact.Check
	unsure  []int // the results that failed for a cause that the logs may better
	logs    map[string]logs
	proven  int // the results up to this one are of clusters whose host held
}

func newCheckRecorder(timeout time.Duration) *checkRecorder {
	return &checkRecorder{timeout: timeout, spent: map[string]time.Duration{}, logs: map[string]logs{"": {}}}
}

// run does the steps in order, until one fails. It skips the rest, or all if there is
// a reason to skip them already, and returns the reason.
func (r *checkRecorder) run(ctx context.Context, c *cluster, skip string, steps []step) string {
	skip = cmp.Or(skip, c.untestable)
	for _, s := range steps {
		result := artifact.Check{Suite: s.suite, Name: s.name, Result: artifact.Skipped, Detail: skip}
		if skip == "" && c.hostFault == nil {
			if result = r.do(ctx, c, s); failed(result) {
				skip = s.name + " failed"
			}
		}
		if ctx.Err() != nil {
			result.Result = artifact.Skipped // an interruption says nothing of the image
		}
		r.results = append(r.results, result)
	}
	return skip
}

func (r *checkRecorder) do(ctx context.Context, c *cluster, s step) artifact.Check {
	limit := r.timeout
	if s.suite == artifact.UpgradeSuite {
		limit *= 2 // it makes two control planes
	}
	timeout := stretch(s.timeout, r.timeout)
	late := fmt.Errorf("gave up after %s", timeout)
	if left := limit - r.spent[s.suite]; left < timeout {
		timeout, late = left, withAdvice(fmt.Errorf("the suite's timeout of %s ran out", limit), slowHost)
	}
	timed, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	c.clock = startClock(timeout, func() { cancel(late) })

	started, task := time.Now(), progress.Start(ctx, "check "+s.name, 0)
	seen, err := s.run(c.guard(timed))
	r.spent[s.suite] += timeout - c.clock.stop()
	result := passed(s.suite, s.name, started)
	if why, ok := errors.AsType[inapplicable](err); ok {
		result.Result, seen, err = artifact.NotApplicable, string(why), nil
	}
	task.End(err)
	if result.Detail = seen; err == nil {
		return result
	}
	if c.hostFault == nil {
		c.hostFault = c.excuse(ctx, s.name, err)
	}
	if c.hostFault != nil {
		result.Result = artifact.Skipped
		return result
	}
	known, ok := errors.AsType[diagnosedError](err)
	if !ok {
		known.advice = s.advice
	}
	if !known.certain {
		r.unsure = append(r.unsure, len(r.results))
	}
	result.Result, result.Detail, result.Cause, result.Fix = artifact.Failed, err.Error(), known.cause, known.fix
	return result
}

// clock counts a check's time down.
type clock struct {
	timer *time.Timer
	end   time.Time
}

func startClock(d time.Duration, ring func()) *clock {
	if d <= 0 {
		ring()
	}
	return &clock{time.AfterFunc(d, ring), time.Now().Add(d)}
}

// stop returns the time that is left.
func (k *clock) stop() time.Duration {
	k.timer.Stop()
	return time.Until(k.end)
}

func (k *clock) pause() (resume func()) {
	left := k.stop()
	return func() {
		k.end = time.Now().Add(left)
		k.timer.Reset(left)
	}
}

// stretch lengthens a wait as a timeout above the default asks, so that one setting suits a slow host.
func stretch(wait, timeout time.Duration) time.Duration {
	return time.Duration(float64(wait) * max(1, float64(timeout)/float64(DefaultTimeout))).Round(time.Second)
}

func (r *checkRecorder) notApplicable(suite, why string) {
	result := artifact.Check{Suite: suite, Name: suite, Result: artifact.NotApplicable, Detail: why}
	r.results = append(r.results, result)
}

// finish takes a cluster's logs, ends it, and looks in them for the causes of its failures.
// Its error is never the image's fault.
func (r *checkRecorder) finish(ctx context.Context, c *cluster) error {
	for _, m := range c.running() {
		c.shutDown(ctx, m)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if c.hostFault != nil {
		if !errors.Is(c.hostFault, runner.ErrStarved) { // which each earlier failure was held against
			r.results = r.results[:r.proven]
		}
		return c.hostFault
	}
	r.proven = len(r.results)
	for _, m := range c.machines {
		r.logs[m.folder()] = m.logs
	}
	for _, i := range r.unsure {
		var evidence []logs
		for _, m := range slices.Backward(c.machines) {
			if m.suite == r.results[i].Suite || m.suite == artifact.BaseSuite {
				evidence = append(evidence, m.logs)
			}
		}
		found := diagnose(r.results[i], evidence...)
		r.results[i].Cause, r.results[i].Fix = found.cause, found.fix
	}
	r.unsure = nil
	return nil
}

func passed(suite, name string, started time.Time) artifact.Check {
	return artifact.Check{Suite: suite, Name: name, Result: artifact.Passed, Seconds: secondsSince(started)}
}

func secondsSince(start time.Time) float64 { return tenths(time.Since(start).Seconds()) }

func tenths(x float64) float64 { return math.Round(x*10) / 10 }

// advice is what a failure is put down to, and what to do about it.
type advice struct{ cause, fix string }

// diagnosedError is a failure whose cause is known where it is seen.
type diagnosedError struct {
	error
	advice
	certain bool // no log can better it
}

func (d diagnosedError) Unwrap() error { return d.error }

func withAdvice(err error, a advice) error { return diagnosedError{err, a, false} }

// fatal is for a failure that no wait will end.
func fatal(err error, a advice) error { return poll.Permanent(withAdvice(err, a)) }

// conclusive is for a failure that is final, and whose cause is beyond doubt.
func conclusive(err error, a advice) error { return poll.Permanent(diagnosedError{err, a, true}) }

// The fixes that several checks share. fixImage is for most of what is wrong with an image.
const (
	fixImage   = "undo the catalog's file, hook, package or base image that did this, and build again"
	fixPull    = "add it to the catalog's images, or correct image_repository, and build again"
	fixKubelet = "correct what kubelet.log and containerd.log complain of"
	fixPods    = "correct what its output in pods.log complains of"
	fixUnit    = "correct or disable that unit, and build again"
	fixCPU     = "use a build of it for an older CPU, or raise the catalog's cpu (in a variant, " +
		"if only some hosts have that level); `nodekiln check cpu` names the level that it needs"
)

var (
	slowHost = advice{"the host is slow or busy, or the machine hangs",
		"try a longer timeout (--timeout), idle cores, or KVM"}
	kernelCrashed = advice{"the kernel crashed; the trace is in console.log",
		"use another kernel, or leave out the module that the trace names"}
	notPrePulled = advice{"an image that the cluster needs is not pre-pulled under the name that it asks for", fixPull}
	noCloudInit  = advice{"cloud-init is missing, disabled (/etc/cloud/cloud-init.disabled) or pinned to " +
		"a datasource other than ConfigDrive, or the kernel has no driver for the config drive's CD-ROM", fixImage}
	noStreaming = advice{"the API server cannot reach the kubelet at the node's address and port 10250, " +
		"or containerd's streaming server does not work",
		"remove any firewall from the image, and correct what kubelet.log complains of"}
)

const oldCPU = `CPU does not support x86-64-v|CPU ISA level is lower`

var (
	illegalInstruction = regexp.MustCompile(
		`(?i)illegal instruction|SIGILL|trap invalid opcode|only be run on AMD64 processors with v\d|` + oldCPU)
	kernelFault = regexp.MustCompile(
		`Kernel panic - not syncing|kernel BUG at |BUG: (unable to handle|kernel NULL)|: [0-9a-f]{4} \[#\d+\]`)
)

func cannotRun(name string) advice { return advice{name + " cannot run on this node", fixPods} }

// symptom ties a line of output to its cause. The cause may quote the pattern's groups, as ${1}.
type symptom struct {
	pattern    *regexp.Regexp
	cause, fix string
}

// fatalSymptoms are the console lines after which a machine will not pass.
var fatalSymptoms = []symptom{
	{regexp.MustCompile(`from PciRoot.*: (Access Denied|Security Violation)|Verification failed: \(0x|bad shim `),
		"Secure Boot refuses the boot loader or the kernel: it is not signed, or by no key that the firmware trusts",
		"use the distribution's signed shim, GRUB and kernel, or take os_secure_boot out of the properties"},
	{regexp.MustCompile(`No bootable (device|option)|>>Start PXE|UEFI Interactive Shell`),
		"the firmware finds no boot loader on the disk", fixImage},
	{regexp.MustCompile(`grub rescue>|grub> |you need to load the kernel first`),
		"GRUB cannot find its configuration or the kernel", fixImage},
	{regexp.MustCompile(`Unable to mount root fs|Gave up waiting for root|\(initramfs\) `),
		"the root file system is damaged or wrongly named, or the initramfs has no driver for this disk bus", fixImage},
	{regexp.MustCompile(`You are in emergency mode|Reached target .*Emergency Mode`),
		"systemd fell back to its emergency shell, usually for an entry of /etc/fstab that cannot be mounted",
		`give that entry "nofail", or remove it`},
	{regexp.MustCompile(`nodekiln: this CPU|` + oldCPU),
		"the image needs a newer CPU than the baseline that its record states", fixCPU},
	{kernelFault, kernelCrashed.cause, kernelCrashed.fix},
}

// logSymptoms explain a failed check, the most telling first. None appears in a healthy node's logs.
var logSymptoms = []symptom{
	{illegalInstruction, "illegal instruction: a program needs a newer CPU than the image's baseline", fixCPU},
	{regexp.MustCompile(`failed to find plugin \\*"([\w-]+)\\*" in path \[([^\]]*)\]`),
		"the CNI plugin ${1} is not in ${2}: the plugins are missing, or containerd's bin_dir is not /opt/cni/bin",
		fixImage},
	{regexp.MustCompile(`failed to get sandbox image \\*"([^"\\]+)`),
		"containerd's sandbox image, ${1}, is not pre-pulled; it must be the pause image that kubeadm names", fixPull},
	{regexp.MustCompile(`PullImage \\*"([^"\\]+)`), "${1} is not pre-pulled under that name", fixPull},
	{regexp.MustCompile(`unknown service runtime\.v1\.(Runtime|Image)Service`),
		"containerd's CRI plugin is disabled, or its configuration is invalid", fixImage},
	{regexp.MustCompile(`expected cgroupsPath to be of format`),
		"the kubelet and containerd disagree on the cgroup driver; containerd needs SystemdCgroup = true", fixImage},
	{regexp.MustCompile(`running with swap on is not supported`), "the image turns swap on", fixImage},
	{regexp.MustCompile(`\[ERROR ([^\]]+)\]: (.*)`), "kubeadm's preflight check ${1} failed: ${2}", fixImage},
	{regexp.MustCompile(`\b(kubeadm|kubelet|containerd|runc|ctr): not found`),
		"${1} is not installed, or not on root's PATH", fixImage},
	{regexp.MustCompile(`(?i)no space left on device`), "the root file system is full",
		"raise the catalog's disk_size"},
	{regexp.MustCompile(`kube-apiserver check failed at .*(deadline exceeded|handshake timeout)`),
		"the control plane timed out on itself, as it does when the host is too busy to emulate it",
		"try again on idle cores, or with KVM"},
}

// explain returns the advice for the first symptom that text shows, and the line that shows it.
func explain(symptoms []symptom, text string) (found advice, line string) {
	for _, s := range symptoms {
		if at := s.pattern.FindStringSubmatchIndex(text); at != nil {
			line, _, _ = strings.Cut(text[strings.LastIndex(text[:at[0]], "\n")+1:], "\n")
			return advice{string(s.pattern.ExpandString(nil, s.cause, text, at)), s.fix}, strings.TrimSpace(line)
		}
	}
	return advice{}, ""
}

// watchConsole returns when the console shows a fatal symptom, or the machine or ctx ends.
func watchConsole(ctx context.Context, g *runner.Guest) error {
	patterns := slice.Map(fatalSymptoms, func(s symptom) string { return s.pattern.String() })
	if _, err := g.WaitConsole(ctx, regexp.MustCompile(strings.Join(patterns, "|"))); err != nil {
		return err
	}
	return consoleFault(g.Console().String())
}

func consoleFault(console string) error {
	if found, line := explain(fatalSymptoms, console); line != "" {
		return withAdvice(fmt.Errorf("the console shows %q", line), found)
	}
	return nil
}

// diagnose looks for a better cause than a failed check has. What the check itself saw counts most.
func diagnose(check artifact.Check, machines ...logs) advice {
	texts := []string{check.Detail}
	for _, l := range machines {
		texts = append(texts, strings.Join([]string{l.containerd, l.kubelet, l.pods, l.console}, "\n"))
	}
	for _, text := range texts {
		if found, line := explain(logSymptoms, text); line != "" && consoleFault(check.Detail) == nil {
			return found
		}
	}
	return advice{check.Cause, check.Fix}
}
