package sign

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/artifact"
	"github.com/nodekiln/nodekiln/internal/progress"
)

// Gate decides whether an image may be promoted. A waiver, the operator's reason
// to do without a passed smoke record, excuses that record and nothing else.
func Gate(ctx context.Context, dir artifact.Dir, keys Keys, waiver string) (artifact.Clearance, error) {
	reason := strings.TrimSpace(waiver)
	if reason == "" && waiver != "" {
		return artifact.Clearance{}, errors.New("--waive-smoke needs a reason, which is recorded on the image")
	}
	img, err := builtImage(dir)
	if err != nil {
		return artifact.Clearance{}, err
	}
	report, err := Verify(ctx, dir.Disk(img), keys)
	if err != nil {
		return artifact.Clearance{}, err
	}
	if report.SHA256 != img.SHA256 {
		return artifact.Clearance{}, fmt.Errorf("%s has changed since it was built: its SHA-256 is %s, but %s says %s; run `nodekiln build` again",
			report.File, report.SHA256, artifact.ImageFile, img.SHA256)
	}
	// The first failure is the one to mend: a wrong key, for one, fails every check.
	var untested error
	for _, c := range report.Checks {
		switch {
		case c.Name == checkSmoke:
			untested = smokeRefusal(dir, c)
		case c.Result == artifact.Failed, c.Name == checkImage && c.Result != artifact.Passed:
			return artifact.Clearance{}, errors.New(c.Detail)
		}
	}

	cleared := artifact.Clearance{Image: *report.Image, Key: report.Key}
	switch {
	case untested == nil:
		cleared.Smoke = report.Smoke
		if reason != "" {
			progress.Infof(ctx, "the smoke test passed, so the waiver is not used")
		}
	case reason != "":
		cleared.Waiver = reason
		progress.Warnf(ctx, "waived (%s): %v", reason, untested)
	default:
		return artifact.Clearance{}, untested
	}
	return cleared, nil
}

func smokeRefusal(dir artifact.Dir, c Check) error {
	// An attestation alone satisfies Verify, but here a deleted record is a withdrawn one.
	if _, err := os.Stat(dir.File(artifact.SmokeFile)); err != nil {
		return fmt.Errorf("there is no smoke record (%w); run `nodekiln smoke`, then `nodekiln sign`", err)
	}
	if c.Result != artifact.Passed {
		return errors.New(c.Detail)
	}
	return nil
}

// judge says why a smoke record does not vouch for an image. Without img, it looks only at the result.
func judge(smoke artifact.Smoke, img *artifact.Image) error {
	const remedy = "run `nodekiln smoke` again, then `nodekiln sign`"
	if !smoke.Passed() {
		for _, result := range []artifact.Outcome{artifact.Failed, artifact.Skipped} {
			if i := slices.IndexFunc(smoke.Checks, func(c artifact.Check) bool { return c.Result == result }); i >= 0 {
				return fmt.Errorf("the smoke test failed (check %s: %s); mend the cause that %s gives, and %s", smoke.Checks[i].Name, result, artifact.SmokeFile, remedy)
			}
		}
		return fmt.Errorf("the smoke test failed (result %q, %d checks); %s", smoke.Result, len(smoke.Checks), remedy)
	}
	if img == nil {
		return nil
	}
	if smoke.Name != img.Name || smoke.Kubernetes != img.Kubernetes || smoke.OS != img.OS {
		return fmt.Errorf("the smoke record is for %s, but the image is %s; %s", describe(smoke.Identity), describe(img.Identity), remedy)
	}
	for _, suite := range img.Suites {
		if !slices.ContainsFunc(smoke.Checks, func(c artifact.Check) bool { return c.Suite == suite }) {
			return fmt.Errorf("the smoke record lacks the suite %q, which the catalog requires; %s", suite, remedy)
		}
	}
	return nil
}
