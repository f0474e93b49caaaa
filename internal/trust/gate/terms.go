package gate

import (
	"encoding/json"
	"slices"

	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
)

// terms are what the rules ask of an image's evidence, and its build key does not cover. A store keeps their digest
// with the build, so that a machine which has no evidence can tell whether that would still do. So a rule that reads
// anything more of the catalog must enter it here. Nothing in them may depend on where the checkout lies.
type terms struct {
	Settings    *artifact.Settings // as the record shows them, which a key of Packer's leaves out
	KubeletArgs []string           `json:",omitempty"`
	Addons      string             `json:",omitempty"`
	Upgraded    bool               `json:",omitempty"`
	Severity    vuln.Severity      `json:",omitempty"`
	Refuse      vuln.Reach         `json:",omitempty"`
	Exceptions  string             `json:",omitempty"`
}

// TermsMetBy returns the digest to keep with an approved build. It is empty if there is no telling, as without a lock.
func (c Catalog) TermsMetBy(a artifact.Approval) string {
	if a.Smoke == nil || a.Waiver != "" || a.Image.BuildKey == "" {
		return ""
	}
	passed := func(check artifact.Check) bool { return check.Result == artifact.Passed }
	return c.terms(slices.ContainsFunc(a.Smoke.ChecksOf(artifact.UpgradeSuite), passed))
}

// Asks reports whether a build that met the terms with this digest has met the present ones.
func (c Catalog) Asks(digest string) bool {
	owesNoUpgrade := !slices.Contains(c.Image.Smoke, artifact.UpgradeSuite) || c.Older(c.Image.Identity()) == nil
	return digest != "" && (digest == c.terms(true) || owesNoUpgrade && digest == c.terms(false))
}

func (c Catalog) terms(upgraded bool) string {
	img, t := c.Image, terms{Settings: c.Image.Recorded(), Upgraded: upgraded}
	if slices.Contains(img.Smoke, artifact.ExternalCloudSuite) {
		t.KubeletArgs = img.Testing.KubeletArgs
	}
	if AddonSuites(img, img.Smoke) != nil {
		l, err := c.Lock()
		if err != nil || l == nil {
			return ""
		} else if t.Addons, err = l.AddonsSHA256(img); err != nil {
			return ""
		}
	}
	if scan := img.Testing.Scan; scan.On {
		t.Severity, t.Refuse = scan.Severity, scan.Refuse
		if scan.Exceptions != "" {
			text, err := textfile.Read(scan.Exceptions, maxExceptions)
			if err != nil {
				return ""
			}
			t.Exceptions = artifact.Hash(text)
		}
	}
	text, _ := json.Marshal(t) // plain data
	return artifact.Hash(text)
}

// maxExceptions is more than a file of them may have.
const maxExceptions = 64 << 20
