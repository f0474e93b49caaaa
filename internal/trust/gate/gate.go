// Package gate has the rules by which an image may be listed. It is the same for
// promote, which has the image's folder, and for sync, which has a channel's evidence.
package gate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
)

// Rule is what is asked of one kind of evidence. A kind that has a rule must be there, and signed.
type Rule struct {
	Kind  string // its name in artifact.Kinds
	Check func(sign.Report) error
}

// Approve decides whether the image in a folder may be promoted. A waiver excuses the smoke record and nothing else.
// That record must have the suites that image.json names, and all evidence must meet any further rules.
func Approve(
	ctx context.Context, dir artifact.Dir, keys sign.Keys, waiver Waiver, rules ...Rule,
) (artifact.Approval, error) {
	img, err := dir.Built(ctx)
	if err == nil {
		err = checkComplete(dir, img)
	}
	if err != nil {
		return artifact.Approval{}, err
	}
	report := sign.VerifyDigest(dir.Disk(img), img.SHA256, keys)
	failures, err := failuresOf(dir, report)
	if err != nil {
		return artifact.Approval{}, err
	}
	return approve(ctx, dir, report, failures, waiver, rules)
}

// ApproveEvidence is Approve for a disk that is not here: dir holds only the evidence, in which
// the disk is called file. The caller must make sure that the bytes have that SHA-256.
// A waived record is not among the evidence, so the publisher's waiver says what failed.
func ApproveEvidence(
	ctx context.Context, dir artifact.Dir, file, sha256 string, keys sign.Keys, waiver Waiver, rules ...Rule,
) (artifact.Approval, error) {
	failures := slice.Map(waiver.Failed, func(name string) artifact.Failure { return artifact.Failure{Check: name} })
	return approve(ctx, dir, sign.VerifyDigest(dir.File(filepath.Base(file)), sha256, keys), failures, waiver, rules)
}

func approve(
	ctx context.Context, dir artifact.Dir, report sign.Report, failures artifact.Failures, waiver Waiver, rules []Rule,
) (artifact.Approval, error) {
	if err := waiver.Validate(); err != nil {
		return artifact.Approval{}, err
	}
	exists := func(sign.Report) error { return nil }
	passed := func(r sign.Report) error { return cmp.Or(r.Smoke.Vouches(*r.Image), failures.Err()) }
	rules = append([]Rule{{artifact.ImageEvidence, exists}, {artifact.SmokeEvidence, passed}}, rules...)
	// The first failure is the one to correct: a wrong key, for one, fails every check.
	var untested error
	for _, c := range report.Checks {
		if err := judge(c, report, rules); c.Name == artifact.SmokeEvidence {
			untested = err
		} else if err != nil {
			return artifact.Approval{}, err
		}
	}
	for _, kind := range slice.Filter(artifact.Kinds(), artifact.Kind.Optional) { // the report is silent on their lack
		asked := slices.ContainsFunc(rules, func(r Rule) bool { return r.Kind == kind.Name })
		// A deleted scan may have been a later one than the attestation's.
		if _, gone := os.Stat(dir.File(kind.File)); asked && (gone != nil || report.Attested[kind.Name] == nil) {
			return artifact.Approval{}, fmt.Errorf("there is no %s; run `nodekiln %s`, then `nodekiln sign`",
				kind.File, kind.Stage)
		}
	}
	// An attestation alone satisfies Verify, but here a deleted record is a withdrawn one.
	if _, err := os.Stat(dir.File(artifact.SmokeFile)); err != nil {
		untested = fmt.Errorf("there is no smoke record (%w); run `nodekiln smoke`, then `nodekiln sign`", err)
	}

	approval, reason := artifact.Approval{Image: *report.Image, Key: report.Key}, strings.TrimSpace(waiver.Reason)
	switch {
	case untested == nil:
		if approval.Smoke = report.Smoke; reason != "" {
			progress.Noticef(ctx, "the smoke test passed, so the waiver is not used")
		}
	case reason == "":
		return artifact.Approval{}, untested
	default:
		if err := waiver.excuses(failures); err != nil {
			return artifact.Approval{}, err
		}
		approval.Waiver, approval.Failed = reason, failures.Checks()
		progress.Warnf(ctx, "waived (%s): %v", reason, untested)
	}
	return approval, nil
}

// judge holds one check of a report to the rules for its kind.
func judge(c sign.Check, report sign.Report, rules []Rule) error {
	rules = slice.Filter(rules, func(r Rule) bool { return r.Kind == c.Name })
	if c.Result == artifact.Failed || c.Result != artifact.Passed && len(rules) > 0 {
		return errors.New(c.Detail)
	}
	for _, rule := range rules {
		if err := rule.Check(report); err != nil {
			return err
		}
	}
	return nil
}

// checkComplete asks for all the evidence that a build or an adoption has written.
func checkComplete(dir artifact.Dir, img artifact.Image) error {
	remedy := "run `nodekiln build`"
	if img.Irreplaceable() {
		remedy = "adopt the disk again"
	} else if img.BuildKey == "" {
		return nil
	}
	for _, kind := range artifact.Kinds() {
		if _, err := os.Stat(dir.File(kind.File)); err != nil && kind.Stage == "build" {
			return fmt.Errorf("the image has lost its %s (%w); %s, which writes it anew, and then `nodekiln sign`",
				kind.File, err, remedy)
		}
	}
	return nil
}

// failuresOf gathers what speaks against the bytes. Anyone's word counts against them,
// signed or not, but only a later signed record clears them.
func failuresOf(dir artifact.Dir, report sign.Report) (artifact.Failures, error) {
	failures, err := dir.Failures(report.SHA256)
	if err != nil {
		return nil, err
	}
	plain, err := dir.Smoke()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no telling whether the smoke test failed: %w", err)
	}
	if plain.SHA256 == report.SHA256 {
		failures = failures.With(plain.Failures())
	}
	failures = failures.With(sign.ClaimedFailures(dir, report.SHA256))
	if report.Smoke != nil {
		failures = failures.After(*report.Smoke)
	}
	return failures, nil
}

// Waiver is the operator's leave to do without a passed smoke record. The zero value gives none.
type Waiver struct {
	Reason string
	// Failed names each check that ran and failed. Without that, a waiver excuses only a test that did not run.
	Failed []string
}

// Validate refuses a waiver that gives no reason.
func (w Waiver) Validate() error {
	switch {
	case w.Reason == "" && len(w.Failed) > 0:
		return errors.New("--waive-check needs --waive-smoke REASON too")
	case w.Reason != "" && strings.TrimSpace(w.Reason) == "":
		return errors.New("--waive-smoke needs a reason, which is recorded on the image")
	}
	return nil
}

// excuses says why the waiver does not name exactly these failures. It is nil if it does.
func (w Waiver) excuses(failures artifact.Failures) error {
	failed := failures.Checks()
	for _, f := range failures {
		if !slices.Contains(w.Failed, f.Name()) {
			return fmt.Errorf("the smoke test ran on these bytes and failed (%s), "+
				"and --waive-smoke alone excuses only a test that did not run; fix the cause and run "+
				"`%s`, or add --waive-check %s to list the image as one that failed",
				strings.Join(failed, ", "), f.Command(), strings.Join(failed, ","))
		}
	}
	for _, name := range w.Failed {
		if !slices.Contains(failed, name) {
			return fmt.Errorf("--waive-check %.100q: there is no record here that such a check has failed "+
				"on these bytes; leave it out, or bring the %s that says so", name, artifact.SmokeFile)
		}
	}
	return nil
}

// Catalog is what a catalog, as it is now, asks of an image's smoke record. A suite that it has only
// by default counts from the next build, so that an upgrade of nodekiln voids no finished test.
type Catalog struct {
	Image catalog.Image
	// Lock gives nil on a machine that has the catalog but not its lock.
	Lock func() (*lock.Lock, error)
	// Older objects to an upgrade that was not applicable, unless there is indeed nothing to upgrade from.
	Older func(artifact.Identity) error
}

// Rule puts the catalog's requirements to the gate.
func (c Catalog) Rule() Rule {
	return Rule{artifact.SmokeEvidence, func(r sign.Report) error { return c.Check(*r.Smoke, *r.Image) }}
}

// Passed reports whether the gate would take one runner's part of the smoke record in dir, once that is signed.
func (c Catalog) Passed(on artifact.Runner, dir artifact.Dir, record artifact.Image) bool {
	result, err := dir.Smoke()
	kept, unread := dir.Failures(record.SHA256)
	owed := slice.Filter(c.owed(record), func(suite string) bool { return artifact.RunnerOf(suite) == on })
	return err == nil && unread == nil && result.Identity == record.Identity &&
		c.check(result.Under(on), record, owed) == nil && len(kept.After(result).Under(on)) == 0
}

// Awaits returns the runners that have yet to pass the image in dir: those that it is asked of, and any that it failed.
func (c Catalog) Awaits(dir artifact.Dir, record artifact.Image) []artifact.Runner {
	failures, _ := dir.Failures(record.SHA256) // if they cannot be read, no runner has passed
	if result, err := dir.Smoke(); err == nil && result.SHA256 == record.SHA256 {
		failures = failures.After(result)
	}
	suites := append(c.owed(record), slice.Map(failures, func(f artifact.Failure) string { return f.Suite })...)
	return slice.Filter(artifact.RunnersOf(suites), func(on artifact.Runner) bool { return !c.Passed(on, dir, record) })
}

// Check says what a smoke record lacks, if anything.
func (c Catalog) Check(result artifact.Smoke, record artifact.Image) error {
	return c.check(result, record, c.owed(record))
}

// owed returns the suites that must be in the record. A runner that the catalog has gained counts at once.
func (c Catalog) owed(record artifact.Image) []string {
	img, built := c.Image, slice.Map(record.Suites, artifact.Unqualified)
	still := slice.Filter(img.Smoke, func(suite string) bool { return slices.Contains(built, suite) })
	named := slices.Concat([]string{artifact.BaseSuite}, still, img.Testing.Named, AddonSuites(img, img.Smoke))
	return slices.Concat(record.Suites, artifact.Owed(img.Runners(), named))
}

func (c Catalog) check(result artifact.Smoke, record artifact.Image, owed []string) error {
	record.Suites = owed
	if err := result.Vouches(record); err != nil {
		return err
	}
	required := slices.Concat(owed, c.Image.Owed())
	for _, check := range result.Checks {
		// It must have run on the machine that Nova will build.
		run, on := result.Run(check.Suite), artifact.RunnerOf(check.Suite)
		other := run.Conditions.Differs(record.Glance.Hardware())
		if run.Suite == "" {
			other = "hardware that its record does not name"
		}
		switch {
		case other == "" || check.Result != artifact.Passed || !slices.Contains(required, check.Suite):
		case on != artifact.QEMU:
			return fmt.Errorf("the suite %q ran with %s; %s", check.Suite, other, on.Again())
		default:
			return fmt.Errorf("the suite %q ran with %s; "+
				"run `nodekiln smoke` again without --firmware or --disk-bus, then `nodekiln sign`", check.Suite, other)
		}
	}
	upgrade := result.ChecksOf(artifact.UpgradeSuite)
	if len(upgrade) > 0 && upgrade[0].Result == artifact.NotApplicable && slices.Contains(required, upgrade[0].Suite) {
		if err := c.Older(record.Identity); err != nil {
			return err
		}
	}
	for _, run := range result.Runs {
		if err := c.sameSettings(run); err != nil {
			return err
		}
	}
	return nil
}

// sameSettings refuses a run with other kubelet arguments, checks or add-ons than the catalog's.
func (c Catalog) sameSettings(run artifact.SuiteRun) error {
	img, same, what := c.Image, true, ""
	switch {
	case artifact.Unqualified(run.Suite) == artifact.ExternalCloudSuite && slices.Contains(img.Owed(), run.Suite):
		same, what = slices.Equal(run.KubeletArgs, img.Testing.KubeletArgs), "smoke_kubelet_args"
	case artifact.Unqualified(run.Suite) == artifact.BaseSuite && slices.Contains(img.Owed(), run.Suite):
		same, what = len(slice.Without(img.Recorded().SmokeChecks, run.SiteChecks)) == 0, "smoke_checks"
	case run.Suite == artifact.AddonsSuite && AddonSuites(img, img.Smoke) != nil:
		l, err := c.Lock()
		if err != nil {
			return fmt.Errorf("it takes the lock to tell whether the tested add-ons are the catalog's: %w", err)
		}
		same, what = sameAddons(l, img, run), "add-ons"
	}
	if same {
		return nil
	}
	return fmt.Errorf("the suite %q ran with other %s than the catalog has now; %s",
		run.Suite, what, artifact.RunnerOf(run.Suite).Again())
}

// sameAddons goes by their names alone where there is no lock.
func sameAddons(l *lock.Lock, img catalog.Image, run artifact.SuiteRun) bool {
	if l != nil {
		sum, err := l.AddonsSHA256(img)
		return err == nil && sum == run.AddonsSHA256
	}
	named := func(a catalog.Addon, name string) bool { return a.Name == name }
	return slices.EqualFunc(img.Testing.Addons, run.Addons, named)
}

// AddonSuites returns the suites that the image's add-ons must pass together, or nil if none of the given
// suites installs them. external-cloud does, since each of the two passes alone where together they deadlock.
func AddonSuites(img catalog.Image, suites []string) []string {
	installs := slices.Contains(suites, artifact.AddonsSuite) || slices.Contains(suites, artifact.ExternalCloudSuite)
	switch {
	case len(img.Testing.Addons) == 0 || !installs:
		return nil
	case slices.Contains(img.Smoke, artifact.ExternalCloudSuite):
		return []string{artifact.ExternalCloudSuite, artifact.AddonsSuite}
	}
	return []string{artifact.AddonsSuite}
}
