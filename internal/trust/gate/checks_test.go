package gate_test

import (
	"testing"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/trust/gate"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/signed"
)

func TestTheSitesChecksMustHaveRun(t *testing.T) {
	const check, edited = "smoke_checks: {name: agent, run: one}", "smoke_checks: {name: agent, run: two}"
	s := signed.NewSigner(t)
	for name, c := range map[string]struct{ builtWith, ran, now, want string }{
		"as they are":      {check, check, check, ""},
		"one that is new":  {"", "", check, "other smoke_checks"},
		"one that changed": {check, check, edited, "other smoke_checks"},
		"one that is gone": {"", check, "", ""},
		"only rebuilt":     {edited, check, edited, `has not run the check "agent"`},
	} {
		t.Run(name, func(t *testing.T) {
			b, built, now := signed.NewBuild(t, "disk"), demanding(t, c.builtWith).Image, demanding(t, c.now)
			b.Image.Suites, b.Image.Settings = built.Owed(), built.Recorded()
			tested(b, "base external-cloud")
			b.Smoke.Runs[0].SiteChecks = demanding(t, c.ran).Image.Recorded().SmokeChecks
			b.Save()
			b.Sign(s)
			if _, err := gate.Approve(t.Context(), b.Folder, s.Keys(), gate.Waiver{}, now.Rule()); c.want == "" {
				expect.OK(t, err)
			} else {
				expect.Error(t, err, c.want)
			}
			expect.Equal(t, "release tests it again", !now.Passed(artifact.QEMU, b.Folder, b.Image), c.want != "")
			_, err := gate.ApproveEvidence(t.Context(), b.Folder, b.Disk(), b.Image.SHA256, s.Keys(), gate.Waiver{})
			expect.Equal(t, "a follower refuses it", err != nil, name == "only rebuilt")
		})
	}
}
