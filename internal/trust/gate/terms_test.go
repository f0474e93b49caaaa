package gate_test

import (
	"errors"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/internal/trust/gate"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
	"github.com/nodekiln/nodekiln/test/signed"
)

func TestTermsHoldUntilTheCatalogAsksForMore(t *testing.T) {
	exceptions := func(text string) string {
		path := filepath.Join(t.TempDir(), "exceptions.json")
		signed.Write(t, path, text)
		return path
	}
	c := gate.Catalog{Lock: func() (*lock.Lock, error) { return nil, nil }, Older: func(artifact.Identity) error { return nil }}
	c.Image.Smoke = []string{artifact.BaseSuite, artifact.ExternalCloudSuite, artifact.UpgradeSuite}
	c.Image.Testing.Scan = catalog.Scan{On: true, Rule: vuln.Default(), Exceptions: exceptions("one\n")}
	img := artifact.Image{BuildKey: "key"}
	approval := artifact.Approval{Image: img, Smoke: madeup.Smoke(img, artifact.Passed)}
	met := c.TermsMetBy(approval)
	gainsOlder := func(c *gate.Catalog) { c.Older = func(artifact.Identity) error { return errors.New("there is one") } }
	for what, tc := range map[string]struct {
		edit  func(*gate.Catalog)
		holds bool
	}{
		"another checkout":  {func(c *gate.Catalog) { c.Image.Testing.Scan.Exceptions = exceptions("one\r\n") }, true},
		"other exceptions":  {func(c *gate.Catalog) { c.Image.Testing.Scan.Exceptions = exceptions("two\n") }, false},
		"lost exceptions":   {func(c *gate.Catalog) { c.Image.Testing.Scan.Exceptions += "x" }, false},
		"a severity":        {func(c *gate.Catalog) { c.Image.Testing.Scan.Severity = vuln.Medium }, false},
		"a reach":           {func(c *gate.Catalog) { c.Image.Testing.Scan.Refuse = vuln.All }, false},
		"kubelet arguments": {func(c *gate.Catalog) { c.Image.Testing.KubeletArgs = []string{"--v=2"} }, false},
		"add-ons":           {func(c *gate.Catalog) { c.Image.Testing.Addons = []catalog.Addon{{Name: "cilium"}} }, false},
		"an older series":   {gainsOlder, false},
	} {
		now := c
		tc.edit(&now)
		expect.Equal(t, "with "+what+", whether they hold", now.Asks(met), tc.holds)
	}

	approval.Smoke.Checks = append(approval.Smoke.Checks, artifact.Check{Suite: artifact.UpgradeSuite, Result: artifact.Passed})
	gainsOlder(&c)
	expect.Equal(t, "after an upgrade", c.Asks(c.TermsMetBy(approval)), true)
	approval.Waiver = "urgent"
	expect.Equal(t, "after a waiver", c.Asks(c.TermsMetBy(approval)), false)
}

// A new setting that the gate reads must enter the terms, or a fresh clone would pass over it.
func TestTermsKnowEverySettingOfTheTest(t *testing.T) {
	known := map[string]string{
		"Addons": "terms", "KubeletArgs": "terms", "Scan": "terms", "Checks": "settings",
		"Named": "build key", "Runners": "build key", "CPUAllow": "no rule reads it",
	}
	for field := range reflect.TypeFor[catalog.Testing]().Fields() {
		if known[field.Name] == "" {
			t.Errorf("enter Testing.%s in terms.go, or say here why not", field.Name)
		}
	}
}
