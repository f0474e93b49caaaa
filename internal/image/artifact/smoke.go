package artifact

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
)

// Outcome is how a check, or a whole smoke test, ended.
type Outcome string

// The outcomes. A check that could not run is skipped, never passed.
const (
	Passed  Outcome = "passed"
	Failed  Outcome = "failed"
	Skipped Outcome = "skipped"
	// NotApplicable is for a suite that has nothing to test, such as an upgrade with no older image.
	NotApplicable Outcome = "not-applicable"
)

// OutcomeOf is the worst among some checks.
func OutcomeOf(checks []Check) Outcome {
	for _, result := range []Outcome{Failed, Skipped} {
		if slices.ContainsFunc(checks, func(c Check) bool { return c.Result == result }) {
			return result
		}
	}
	return Passed
}

// The smoke suites.
const (
	BaseSuite          = "base"
	ExternalCloudSuite = "external-cloud"
	JoinSuite          = "join"
	AddonsSuite        = "addons"
	UpgradeSuite       = "upgrade"
)

// Suites returns those that a catalog can require.
func Suites() []string {
	return []string{BaseSuite, ExternalCloudSuite, JoinSuite, AddonsSuite, UpgradeSuite}
}

// Smoke is smoke.json: the record of one attempt to run a cluster on an image.
type Smoke struct {
	Schema int `json:"schema"`
	Identity
	SHA256     string     `json:"sha256"`
	Result     Outcome    `json:"result"`
	Started    time.Time  `json:"started"`
	Seconds    float64    `json:"seconds"`
	Conditions Conditions `json:"conditions"`
	Checks     []Check    `json:"checks"`
	// Runs has an entry for each suite of each runner. Started and Seconds above are of the latest run,
	// which may have left other suites' results as they were, and Conditions of the first runner's latest.
	Runs []SuiteRun `json:"runs,omitempty"`
	// SideLoaded are the container images that the test gave to an adopted disk. A node must pull them.
	SideLoaded []ContainerImage `json:"side_loaded,omitempty"`
	// CPUAllow is the catalog's cpu_allow, for whoever tests the image again. It is nil in a record that does not say.
	CPUAllow []string `json:"cpu_allow"`
}

// SuiteRun says when, and with what, a suite's checks were run.
type SuiteRun struct {
	Suite      string     `json:"suite"`
	Started    time.Time  `json:"started"`
	Conditions Conditions `json:"conditions"`
	// RepeatedAfter is the console line of an emulated kernel's crash, for which the run was begun again.
	RepeatedAfter string `json:"repeated_after,omitempty"`

	SiteChecks  []SiteCheck `json:"smoke_checks,omitempty"` // base
	KubeletArgs []string    `json:"kubelet_args,omitempty"` // external-cloud
	// NodeHadAddress is whether the node had an InternalIP before a cloud controller acted.
	NodeHadAddress *bool    `json:"node_had_address,omitempty"`
	Addons         []string `json:"addons,omitempty"`        // addons: their names
	AddonsSHA256   string   `json:"addons_sha256,omitempty"` // and the digest of all that the lock has on them
	Older          string   `json:"older,omitempty"`         // upgrade: the name of the image that it began with
	OlderSHA256    string   `json:"older_sha256,omitempty"`  // and its digest
}

// Conditions are what the image was booted on.
type Conditions struct {
	Accelerator string   `json:"accelerator"` // kvm or tcg; in a cloud also another hypervisor, or empty if not known
	CPUModel    string   `json:"cpu_model"`
	KernelArgs  []string `json:"kernel_args"` // added for the test only
	Hardware
	QEMU string `json:"qemu"`

	// In a cloud, which is named as in clouds.yaml.
	Cloud  string `json:"cloud,omitempty"`
	Region string `json:"region,omitempty"`
	Zone   string `json:"zone,omitempty"`
	Flavor string `json:"flavor,omitempty"`
}

// Check is one thing that the smoke test looked at.
type Check struct {
	Suite   string  `json:"suite"`
	Name    string  `json:"name"`
	Result  Outcome `json:"result"`
	Seconds float64 `json:"seconds"`
	Detail  string  `json:"detail,omitempty"` // what was seen
	Cause   string  `json:"cause,omitempty"`  // of a failure, as far as it can be told
	Fix     string  `json:"fix,omitempty"`    // what to do about that cause
}

// Holds reports whether the check has nothing against the image, having looked.
func (c Check) Holds() bool { return c.Result == Passed || c.Result == NotApplicable }

// Passed reports whether the record as a whole passed, and every check in it that applies.
func (s Smoke) Passed() bool {
	return s.Result == Passed &&
		slices.ContainsFunc(s.Checks, func(c Check) bool { return c.Result == Passed }) &&
		!slices.ContainsFunc(s.Checks, func(c Check) bool { return !c.Holds() })
}

// Has reports whether the record has a result for the suite.
func (s Smoke) Has(suite string) bool {
	return slices.ContainsFunc(s.Checks, func(c Check) bool { return c.Suite == suite })
}

// ChecksOf returns a suite's checks.
func (s Smoke) ChecksOf(suite string) []Check {
	return slice.Filter(s.Checks, func(c Check) bool { return c.Suite == suite })
}

// NewRun returns the entry for a suite that has run at the record's time, and in its conditions.
func (s Smoke) NewRun(suite string) SuiteRun {
	return SuiteRun{Suite: suite, Started: s.Started, Conditions: s.Conditions}
}

// Run says how a suite ran. It is empty if the record does not say.
func (s Smoke) Run(suite string) SuiteRun {
	run, _ := slice.Find(s.Runs, func(r SuiteRun) bool { return r.Suite == suite })
	return run
}

// SmokeAgain is the advice for a smoke record that will not do.
const SmokeAgain = "run `nodekiln smoke` again, then `nodekiln sign`"

// Err says why the record did not pass. It is nil if it did.
func (s Smoke) Err() error {
	if s.Passed() {
		return nil
	}
	for _, result := range []Outcome{Failed, Skipped} {
		if i := slices.IndexFunc(s.Checks, func(c Check) bool { return c.Result == result }); i >= 0 {
			runner := RunnerOf(s.Checks[i].Suite)
			return fmt.Errorf("the smoke test failed (check %s: %s); fix the cause that %s gives, and %s",
				runner.Qualify(s.Checks[i].Name), result, SmokeFile, runner.Again())
		}
	}
	return fmt.Errorf("the smoke test failed (result %q, %d checks); %s", s.Result, len(s.Checks), SmokeAgain)
}

// Vouches says why the record does not vouch for an image, with the suites that it needs. It is nil if it does.
func (s Smoke) Vouches(img Image) error {
	if err := s.Err(); err != nil {
		return err
	}
	if s.Name != img.Name || s.Kubernetes != img.Kubernetes || s.OS != img.OS {
		return fmt.Errorf("the smoke record is for %s, but the image is %s; %s",
			s.Describe(), img.Describe(), SmokeAgain)
	}
	if s.SHA256 != img.SHA256 {
		return fmt.Errorf("the smoke record is for SHA-256 %s, but the image has %s; %s",
			s.SHA256, img.SHA256, SmokeAgain)
	}
	for _, suite := range img.Suites {
		if !s.Has(suite) {
			return fmt.Errorf("the smoke record lacks the suite %q, which the catalog requires or, until the next "+
				"build, required; %s", suite, RunnerOf(suite).Again())
		}
		if Unqualified(suite) != BaseSuite || img.Settings == nil {
			continue
		}
		if lacking := slice.Without(img.Settings.SmokeChecks, s.Run(suite).SiteChecks); len(lacking) > 0 {
			return fmt.Errorf("the suite %q has not run the check %q as the image's record has it; "+
				"run `nodekiln build` if smoke_checks has changed, and %s",
				suite, lacking[0].Name, RunnerOf(suite).Again())
		}
	}
	return nil
}

// Failure is a check that ran on an image's bytes, and failed.
type Failure struct {
	Suite   string    `json:"suite"`
	Check   string    `json:"check"`
	Started time.Time `json:"started"` // of its run
	Detail  string    `json:"detail,omitempty"`
}

// Failures stand until a later run passes, whatever becomes of the record that had them.
type Failures []Failure

// WholeTest names the failure of a record that blames no check.
const WholeTest = "smoke-test"

// Failures returns the record's own. A result that this release does not know counts as one.
func (s Smoke) Failures() (all Failures) {
	for _, c := range s.Checks {
		if !c.Holds() && c.Result != Skipped {
			all = append(all, Failure{c.Suite, c.Name, s.Run(c.Suite).Started, c.Detail})
		}
	}
	if all == nil && s.Result != Passed && s.Result != Skipped {
		return Failures{{Suite: BaseSuite, Check: WholeTest, Started: s.Started}}
	}
	return all
}

// With adds further failures. Of two of one check, the later stays.
func (f Failures) With(more Failures) Failures {
	f = slices.Clone(f)
	for _, next := range more {
		same := func(old Failure) bool { return old.Suite == next.Suite && old.Check == next.Check }
		switch i := slices.IndexFunc(f, same); {
		case i < 0:
			f = append(f, next)
		case next.Started.After(f[i].Started):
			f[i] = next
		}
	}
	return f
}

// After returns the failures that stand once a record for the same bytes has been heard.
func (f Failures) After(s Smoke) Failures {
	return slices.DeleteFunc(slices.Clone(f), s.clears).With(s.Failures())
}

func (s Smoke) clears(f Failure) bool {
	checks := s.ChecksOf(f.Suite)
	switch {
	case len(checks) == 0 || !s.Run(f.Suite).Started.After(f.Started):
		return false
	case checks[0].Result == NotApplicable:
		// Add-ons that have left the catalog take their result along. An older image that has gone does not.
		return f.Suite == AddonsSuite
	}
	return slices.ContainsFunc(checks, func(c Check) bool { return c.Name == f.Check && c.Result == Passed }) ||
		!slices.ContainsFunc(checks, func(c Check) bool { return !c.Holds() })
}

// Checks returns their names, sorted.
func (f Failures) Checks() []string {
	return slice.SortedSet(slice.Map(f, Failure.Name))
}

// Err names the first failure. It is nil if there is none.
func (f Failures) Err() error {
	if len(f) == 0 {
		return nil
	}
	return fmt.Errorf("the smoke test failed in an earlier run on these bytes (check %s), "+
		"which stands until `%s` passes", f[0].Name(), f[0].Command())
}

// keptFailures is a file in FailuresDir. It is named for the bytes, since a rebuild can bring them back.
type keptFailures struct {
	Schema   int      `json:"schema"`
	Failures Failures `json:"failures"`
}

// FailuresFile returns the path of what is kept against these bytes.
func (d Dir) FailuresFile(sha256 string) string { return d.File(FailuresDir, sha256+".json") }

// Failures reads what is kept against these bytes.
func (d Dir) Failures(sha256 string) (Failures, error) {
	kept, err := ReadJSON[keptFailures](d.FailuresFile(sha256))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return kept.Failures, err
}

// KeepFailures replaces what is kept against these bytes.
func (d Dir) KeepFailures(sha256 string, standing Failures) error {
	if len(standing) > 0 {
		return WriteJSON(d.FailuresFile(sha256), keptFailures{Schema, standing})
	}
	if err := os.Remove(d.FailuresFile(sha256)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
