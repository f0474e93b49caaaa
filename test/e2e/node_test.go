//go:build e2e && full

package e2e

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// siteNode builds an image with every setting of the node, and some more.
func siteNode(t *testing.T, more string) *site {
	settings, err := os.ReadFile("testdata/node.yaml")
	s := newSite(t, catalogWith(string(settings)+more))
	s.check(err)
	s.run("lock")
	s.run("build")
	return s
}

func TestFullEverySettingOfTheNodeTakesEffect(t *testing.T) {
	const image = "debian-12-kube-v1.34.3"
	s := siteNode(t, "os: debian-12\nrunc: distro\npackages: [chrony]\nproperties: {hw_disk_bus: virtio}")
	s.run("smoke")
	record, err := s.out(image).Smoke()
	s.check(err)
	var passed strings.Builder
	for _, check := range record.Checks {
		if check.Result == artifact.Passed {
			passed.WriteString(" " + check.Name + " ")
		}
	}
	s.contains("the checks that passed", passed.String(), " ntp-servers ", " proxy ", " storage ", " kubelet ", " link-addresses ",
		" neighbour-table ", " volume-tags ", " locked-memory ", " site-proxy ", " site-thin-volume ", " site-thresholds ", " site-initiator ")
	s.contains("the provenance", s.read("out", image, artifact.ProvenanceFile), "ntp.example.org", `"maxPods": 200`, "thin-volume")
}

// Nothing that a catalog can say undoes these in a running node, so that test is in the package.
func TestFullEachCheckOfTheNodeCanFail(t *testing.T) {
	s := siteNode(t, "")
	cmd := exec.CommandContext(t.Context(), "go", "test", "-v", "-count=1", "-timeout=30m", "-tags=e2e,full", "-run=TestSabotage", "../../internal/check/smoke")
	cmd.Env = append(os.Environ(), "NODEKILN_TEST_IMAGE="+string(s.out(image)))
	out, err := cmd.CombinedOutput()
	t.Logf("%s", out)
	s.check(err)
	s.contains("the output", string(out), "--- PASS: TestSabotage")
}
