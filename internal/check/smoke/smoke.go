// Package smoke boots an image into a Kubernetes cluster, as Cluster API on
// OpenStack would, and records whether the cluster works.
package smoke

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/finding"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/disk/inspect"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/addon"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
)

// Run tests the image in dir on one runner, and writes smoke.json, the JUnit report and the logs there.
// The record keeps an earlier one's results for the same bytes, for other runners and for suites that were not run.
// Unless all of this runner's part has passed, Run returns an error beside it.
// When ctx ends or the place is at fault, the record is empty, and only what had failed by then is kept.
func Run(ctx context.Context, dir artifact.Dir, test Test, o Options) (artifact.Smoke, error) {
	if err := Preflight(o, test.Suites...); err != nil {
		return artifact.Smoke{}, err
	}
	img, err := dir.Image()
	if err != nil {
		return artifact.Smoke{}, err
	}
	o.Timeout = cmp.Or(o.Timeout, DefaultTimeout)
	on := o.Name()
	test, err = test.resolve(img, on)
	if err := cmp.Or(o.CanBoot(img.Glance), err); err != nil {
		return artifact.Smoke{}, err
	}
	if err := o.Contradicts(img.Glance); err != nil {
		progress.Warnf(ctx, "%v", err)
	}
	if err := dir.CheckDisk(ctx, img); err != nil {
		return artifact.Smoke{}, err
	}
	started, run := time.Now(), onMachines
	if on != artifact.QEMU {
		run = inCloud
	}
	result, err := run(ctx, runner.Source{Disk: dir.Disk(img), Image: img}, test, o)
	if err != nil {
		partial := unfinished(started, qualified(on, result.soFar))
		return artifact.Smoke{}, errors.Join(err, keepFailures(dir, img, partial))
	}
	result.qualify(on)
	result.record.Seconds = secondsSince(started)
	// Two runners may end at once, and neither may lose the other's results.
	unlock, err := scratch.Lock(context.WithoutCancel(ctx), string(dir), time.Minute)
	if err != nil {
		return artifact.Smoke{}, err
	}
	defer unlock()
	earlier, _ := dir.Smoke() // one that cannot be read is replaced
	// That this host cannot test the image says nothing against a test that another has run.
	base := result.record.ChecksOf(on.Qualify(test.Suites[0]))
	untested := artifact.OutcomeOf(base) == artifact.Skipped
	if untested && earlier.SHA256 == img.SHA256 && earlier.Result != artifact.Skipped {
		return artifact.Smoke{}, fmt.Errorf("%s; the earlier record stays", base[len(base)-1].Detail)
	}
	result.record, result.fresh = merge(earlier, result.record)
	if err := keepFailures(dir, img, result.record); err != nil {
		return artifact.Smoke{}, err
	}
	if err := result.write(dir); err != nil {
		return artifact.Smoke{}, err
	}
	standing, err := dir.Failures(img.SHA256)
	if err = cmp.Or(result.verdict(dir), err, standing.Under(on).Err()); err == nil && len(standing) > 0 {
		progress.Warnf(ctx, "%v", standing.Err())
	}
	return result.record, err
}

// onMachines runs the prechecks, and then the suites on the runner's machines. Its error is never the image's fault.
func onMachines(ctx context.Context, tested runner.Source, test Test, o Options) (result report, err error) {
	prechecked, err := runPrechecks(ctx, test.Prechecks)
	if err == nil {
		result, err = withRetries(ctx, o, func(o Options) (report, error) {
			return attempt(ctx, tested, test, o, prechecked)
		})
	}
	result.soFar = slices.Concat(prechecked, result.soFar)
	return result, err
}

// keepFailures notes what stands against the image apart from smoke.json, which may be deleted or replaced.
func keepFailures(dir artifact.Dir, img artifact.Image, latest artifact.Smoke) error {
	kept, _ := dir.Failures(img.SHA256) // a file that cannot be read is replaced
	if earlier, _ := dir.Smoke(); earlier.SHA256 == img.SHA256 {
		kept = kept.With(earlier.Failures())
	}
	return dir.KeepFailures(img.SHA256, kept.After(latest))
}

// unfinished is the record of a run that broke off. It clears nothing.
func unfinished(started time.Time, checks []artifact.Check) artifact.Smoke {
	checks = slice.Filter(checks, failed)
	record := artifact.Smoke{Result: artifact.Skipped, Started: started.UTC().Truncate(time.Second), Checks: checks}
	for _, suite := range artifact.RecordedSuites() {
		record.Runs = append(record.Runs, record.NewRun(suite))
	}
	return record
}

// withRetries gives an emulated kernel a second chance, and records that: emulation itself can crash
// a sound kernel now and then, and a broken one crashes again. A runner that fails may hand over to another.
func withRetries(ctx context.Context, o Options, try func(Options) (report, error)) (report, error) {
	result, err := try(o)
	if crash := result.crash(); crash != "" && result.emulated {
		progress.Warnf(ctx, "starting again, once, since an emulated kernel crashed: %s", crash)
		result, err = try(o)
		for i := range result.record.Runs {
			result.record.Runs[i].RepeatedAfter = crash
		}
	}
	if o.Runner = o.Runner.Fallback(ctx, err); o.Runner != nil {
		return withRetries(ctx, o, try)
	}
	return result, err
}

// DefaultTimeout leaves room for emulation on a busy host.
const DefaultTimeout = 20 * time.Minute

// Options say how to run the test. Cache must be set, and either Runner or Manager.
type Options struct {
	On       artifact.Runner // the name of either; empty means QEMU
	Runner   runner.Runner
	Manager  Manager
	Cache    string        // holds the work folder
	Firmware string        // bios or uefi, in place of what the image's record says
	DiskBus  string        // scsi or virtio, likewise
	Timeout  time.Duration // for each suite, and twice that for upgrade; 0 means DefaultTimeout
	SideLoad SideLoad      // for an adopted disk
}

// Name is the runner's in the record.
func (o Options) Name() artifact.Runner { return cmp.Or(o.On, artifact.QEMU) }

// Validate reports every value that is not allowed.
func (o Options) Validate() error {
	var errs []error
	h := o.hardware(artifact.Glance{}).Settled()
	if h.Firmware != runner.BIOS && h.Firmware != runner.UEFI {
		errs = append(errs, fmt.Errorf("unknown firmware %q; use one of: bios, uefi", h.Firmware))
	}
	if h.DiskBus != runner.SCSI && h.DiskBus != runner.Virtio {
		errs = append(errs, fmt.Errorf("unknown disk bus %q; use one of: scsi, virtio", h.DiskBus))
	}
	if o.Timeout < 0 {
		errs = append(errs, fmt.Errorf("the timeout %s is negative; use one such as 20m", o.Timeout))
	}
	return errors.Join(errs...)
}

// Preflight names what the runner lacks to run the test with those suites, and how to get it.
func Preflight(o Options, suites ...string) error {
	if o.Manager != nil {
		return o.Validate()
	}
	if slices.Contains(suites, artifact.JoinSuite) {
		return cmp.Or(o.Validate(), o.Runner.Preflight(runner.UEFI)) // one of its two machines has it
	}
	return cmp.Or(o.Validate(), o.Runner.Preflight(strings.ToLower(o.Firmware)))
}

// hardware is the machine that the image's record in Glance will ask for, but for what the options say.
func (o Options) hardware(record artifact.Glance) artifact.Hardware {
	h := record.Hardware()
	h.Firmware = cmp.Or(strings.ToLower(o.Firmware), h.Firmware)
	h.DiskBus = cmp.Or(strings.ToLower(o.DiskBus), h.DiskBus)
	return h
}

// Contradicts says why a test with these options would not count for an image with this record, if it would not.
func (o Options) Contradicts(record artifact.Glance) error {
	if other := o.hardware(record).Differs(record.Hardware()); other != "" {
		return fmt.Errorf("a test with %s, does not count for listing the image; "+
			"leave out --firmware and --disk-bus, or set that among the catalog's properties", other)
	}
	return nil
}

// CanBoot says why the runner cannot build the machine for an image with this record.
func (o Options) CanBoot(record artifact.Glance) error {
	if o.Manager != nil {
		return nil
	}
	return o.Runner.CanBoot(o.hardware(record))
}

// Test says what an image must show. The zero value asks for the suite base alone.
type Test struct {
	Suites    []string // base runs whether it is named or not
	Prechecks []Precheck
	// Candidate is for a runner in a cloud. It returns the image's ID there, once Glance has shown the same bytes.
	Candidate func(context.Context) (id string, err error)
	Older     *runner.Source // with a checked disk, from which upgrade starts; nil: that is not applicable
	Addons    []addon.Source
	// AddonsSHA256 identifies the add-ons with their values and images. It is only recorded.
	AddonsSHA256 string
	AddonImages  func(w io.Writer) error // writes an OCI archive; may be nil
	CPUAllow     []string                // what the prechecks were given; it is only recorded
	KubeletArgs  []string                // beside --cloud-provider=external
	SiteChecks   []catalog.SiteCheck
}

func (t Test) has(suite string) bool { return slices.Contains(t.Suites, suite) }

// resolve returns the test with the suites that it will run, in their usual order.
func (t Test) resolve(img artifact.Image, on artifact.Runner) (Test, error) {
	for _, suite := range t.Suites {
		if !slices.Contains(on.Suites(), suite) {
			return t, fmt.Errorf("unknown suite %q; use one of: %s", suite, strings.Join(on.Suites(), ", "))
		}
	}
	wanted := slices.Clone(t.Suites)
	// Each of these two passes alone where together they deadlock.
	const cloud, addons = artifact.ExternalCloudSuite, artifact.AddonsSuite
	if len(t.Addons) > 0 && (t.has(cloud) || t.has(addons) && slices.Contains(img.Suites, cloud)) {
		wanted = append(wanted, cloud, addons)
	}
	t.Suites = on.Owes(wanted)
	return t, nil
}

// attempt runs the test with one runner. Its error is never the image's fault.
//
// All suites but upgrade share one control plane: join adds a worker and takes it away
// again, and then external-cloud and addons change the node for good.
func attempt(ctx context.Context, tested runner.Source, test Test, o Options, pre []artifact.Check) (report, error) {
	started := time.Now().UTC().Truncate(time.Second)
	r, skip := newCheckRecorder(o.Timeout), ""
	r.results = slices.Clone(pre)
	if i := slices.IndexFunc(pre, failed); i >= 0 {
		skip = pre[i].Name + " failed"
	}
	work, err := scratch.New(ctx, o.Cache, "smoke")
	if err != nil {
		return report{}, err
	}
	defer work.Remove()

	plan := runner.Plan{Dir: work.Path, From: tested, Machines: 1}
	if test.has(artifact.JoinSuite) {
		plan.Machines++
	}
	c, err := newCluster(ctx, plan, o)
	if err != nil {
		return report{}, err
	}
	defer c.stop()
	c.addons = test.has(artifact.AddonsSuite) && len(test.Addons) > 0
	skip = r.run(ctx, c, skip, append(baseSuite(c), c.siteChecks(test.SiteChecks)...))
	if test.has(artifact.JoinSuite) {
		j := &join{cluster: c}
		r.run(ctx, c, skip, j.checks())
		j.leave(ctx)
	}
	cloud := &externalCloud{cluster: c, kubeletArgs: test.KubeletArgs}
	if test.has(artifact.AddonsSuite) && len(test.Addons) == 0 {
		r.notApplicable(artifact.AddonsSuite, "the catalog has no add-ons for this image")
	}
	r.run(ctx, c, skip, cloudAndAddons(test, cloud))
	if err := r.finish(ctx, c); err != nil {
		return report{soFar: r.results}, err
	}
	if test.has(artifact.UpgradeSuite) && test.Older == nil {
		r.notApplicable(artifact.UpgradeSuite,
			"there is no image of the series before, in the output folder or a channel")
	} else if test.has(artifact.UpgradeSuite) {
		u := &upgrade{to: tested}
		plan.From, plan.Machines = *test.Older, 4
		if u.cluster, err = newCluster(ctx, plan, o); err == nil {
			defer u.stop()
			r.run(ctx, u.cluster, skip, u.checks())
			u.probe.stop()
			err = r.finish(ctx, u.cluster)
		}
		if err != nil {
			return report{soFar: r.results}, err
		}
	}

	record := artifact.Smoke{
		Schema: artifact.Schema, Identity: tested.Identity, SHA256: tested.SHA256,
		Started: started, Conditions: c.conditions(), Checks: r.results, SideLoaded: c.sideLoaded,
		CPUAllow: append([]string{}, test.CPUAllow...),
	}
	if tested.Adopted != nil {
		adviseAdopter(record.Checks)
	}
	for _, suite := range test.Suites {
		run := record.NewRun(suite)
		switch {
		case suite == artifact.BaseSuite:
			run.SiteChecks = slice.Map(test.SiteChecks, catalog.SiteCheck.Recorded)
		case suite == artifact.ExternalCloudSuite:
			run.KubeletArgs, run.NodeHadAddress = test.KubeletArgs, cloud.hadAddress
		case suite == artifact.AddonsSuite:
			run.Addons, run.AddonsSHA256 = namesOf(test.Addons), test.AddonsSHA256
		case suite == artifact.UpgradeSuite && test.Older != nil:
			run.Older, run.OlderSHA256 = test.Older.Name, test.Older.SHA256
		}
		record.Runs = append(record.Runs, run)
	}
	return report{record: record, logs: r.logs, emulated: record.Conditions.Accelerator == runner.Emulated}, nil
}

// Precheck is a check of the suite base that needs no machine. A finding.Error fails the test before any boot.
type Precheck struct {
	Name string
	// Run's error is the host's fault, and leaves no record.
	Run func(ctx context.Context) (detail string, found finding.List, err error)
}

// CPUCheck names the precheck for programs that need a newer CPU than the baseline.
const CPUCheck = "cpu-baseline"

// Inspection is the prechecks that share one look at the disk.
func Inspection(disk, cache string, record artifact.Image, allow []string) []Precheck {
	var report inspect.Report
	prechecks := []Precheck{
		{Name: "leftovers", Run: func(ctx context.Context) (detail string, found finding.List, err error) {
			report, err = inspect.Disk(ctx, disk, cache, record, allow)
			return "no identity, secret or state of the build is on the disk", report.Leftovers, err
		}},
		{Name: CPUCheck, Run: func(context.Context) (string, finding.List, error) {
			return fmt.Sprintf("%d programs examined against %s", report.Looked, record.CPU), report.Programs, nil
		}},
	}
	if record.Adopted != nil {
		prechecks = append(prechecks, Precheck{"programs", func(context.Context) (string, finding.List, error) {
			return "the disk has the programs that Cluster API and this test need", report.Lacking, nil
		}})
	}
	return prechecks
}

// runPrechecks runs them all, since all that they find can be corrected at once.
func runPrechecks(ctx context.Context, prechecks []Precheck) ([]artifact.Check, error) {
	var results []artifact.Check
	for _, s := range prechecks {
		started, task := time.Now(), progress.Start(ctx, "check "+s.Name, 0)
		detail, found, err := s.Run(ctx)
		task.End(errors.Join(err, found.Verdict(false)))
		if err != nil {
			return results, err
		}
		result := passed(artifact.BaseSuite, s.Name, started)
		lines, errs, warnings := []string{detail}, found.Of(finding.Error), found.Of(finding.Warning)
		for _, warning := range warnings {
			progress.Warnf(ctx, "%s", warning)
		}
		if len(errs) > 0 {
			result.Result, result.Cause, result.Fix = artifact.Failed, errs[0].Subject+": "+errs[0].Problem, errs[0].Fix
			lines[0] = found.Verdict(false).Error()
		}
		worth := slices.Concat(errs, warnings)
		const most = 50
		for _, f := range worth[:min(most, len(worth))] {
			lines = append(lines, fmt.Sprintf("%s: %s", f.Severity, f))
		}
		if len(worth) > most {
			lines = append(lines, fmt.Sprintf("and %d more", len(worth)-most))
		}
		result.Detail = strings.Join(lines, "\n")
		results = append(results, result)
	}
	return results, nil
}
