package workflow

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/actions"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
)

// runStep runs a step of the keyless workflow in dir, after some shell functions that stand in for programs.
func runStep(t *testing.T, dir, job, name, functions string, env ...string) (string, error) {
	need.Programs(t, "bash")
	steps := actions.Parse(t, render(t, usersSites()[0])[0].Text).Jobs[job].Steps
	step := steps[slices.IndexFunc(steps, func(s actions.Step) bool { return strings.HasPrefix(s.Name, name) })]
	cmd := exec.CommandContext(t.Context(), "bash", "-eo", "pipefail", "-c", functions+"\n"+step.Run)
	for name, value := range step.Env {
		if !strings.Contains(value, "${{") { // which the site has not set
			cmd.Env = append(cmd.Env, name+"="+value)
		}
	}
	cmd.Dir = dir
	cmd.Env = slices.Concat(cmd.Env, env, []string{"PATH=" + os.Getenv("PATH"), "RUNNER_TEMP=" + dir, "CATALOG=c", "GITHUB_STEP_SUMMARY=summary"})
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func TestACloudIsPrunedOnlyWithItsManagementCluster(t *testing.T) {
	for want, env := range map[string][]string{
		"--channel=ch --yes --keyless":                       {"CHANNEL=ch"},
		"--channel=ch --cloud=a --keyless":                   {"CHANNEL=ch", "CLOUDS=a"},
		"--cloud=a --yes --kubeconfig management.kubeconfig": {"CLOUDS=a", "PRUNE_KUBECONFIG=k"},
		"--cloud=a --own-project-only --yes":                 {"CLOUDS=a", "FLAGS=--own-project-only\r\n--yes"},
	} {
		out, err := runStep(t, t.TempDir(), "prune", "Prune", `nodekiln() { echo "$*"; }`, env...)
		expect.OK(t, err)
		expect.Equal(t, "the command", out, "prune --catalog c --if-asked "+want+"\n")
	}
}

func TestTheDailyScanFailsWithNodekiln(t *testing.T) {
	const refusing = `nodekiln() { echo '<b>found</b>'; printf 'stale\r# database\n' >&2; return 1; }`
	dir := t.TempDir()
	_, err := runStep(t, dir, "scan", "Scan", refusing, "CHANNEL=ch")
	expect.Error(t, err, "exit status 1")
	summary, _ := os.ReadFile(filepath.Join(dir, "summary"))
	expect.Equal(t, "the summary", string(summary), "    <b>found</b>\n    stale# database\n")
}

func TestGrypeIsInstalledOnlyWithItsDigest(t *testing.T) {
	need.Programs(t, "tar", "sha256sum")
	const offline = `curl() { cp release.tar.gz grype.tar.gz; }; sudo() { :; }`
	dir := t.TempDir()
	pack := exec.CommandContext(t.Context(), "sh", "-ec", "mkdir bin; echo other >grype; tar -czf release.tar.gz grype")
	pack.Dir = dir
	expect.OK(t, pack.Run())
	archive, err := os.ReadFile(filepath.Join(dir, "release.tar.gz"))
	expect.OK(t, err)
	for _, env := range [][]string{nil, {"SHA256=" + artifact.Hash(archive)}} {
		out, err := runStep(t, dir, "smoke", "Install grype", offline, env...)
		_, missing := os.Stat(filepath.Join(dir, "bin/grype"))
		expect.Equal(t, out, []bool{err == nil, missing == nil}, []bool{env != nil, env != nil})
	}
}
