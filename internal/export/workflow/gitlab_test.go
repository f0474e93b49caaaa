package workflow

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/gitlab"
	"github.com/nodekiln/nodekiln/test/need"
)

func gitLabJobs(t *testing.T) []byte {
	return render(t, Site{System: GitLab, Catalog: oddCatalog, Version: "v1.2.3"})[0].Text
}

func TestShellcheckPassesGitLabsJobs(t *testing.T) {
	need.Programs(t, "shellcheck")
	for name, job := range gitlab.Parse(t, gitLabJobs(t)) {
		cmd := exec.CommandContext(t.Context(), "shellcheck", "--shell=bash", "--exclude=SC2016", "-")
		cmd.Stdin = strings.NewReader(job.Shell())
		if text, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%s: %v\n%s", name, err, text)
		}
	}
}

// newProject has a nodekiln that prints its arguments. As update, it writes $NEW into the catalog, and exits with $CODE.
func newProject(t *testing.T) *gitlab.Project {
	dir := t.TempDir()
	for name, text := range map[string]string{GitLabJobs: string(gitLabJobs(t)), oddCatalog: "old\n", "nodekiln": `#!/bin/sh
printf '[%s]' "$@" "$OS_CLIENT_CONFIG_FILE"
[ "$1" != update ] || { echo "${NEW:-old}" >"$3"; exit "${CODE:-0}"; }`} {
		expect.OK(t, artifact.WriteFile(filepath.Join(dir, name), []byte(text)))
	}
	expect.OK(t, os.Chmod(filepath.Join(dir, "nodekiln"), 0o755))
	p := gitlab.Start(t, dir)
	p.Env = []string{"PATH=" + dir + ":" + os.Getenv("PATH")}
	p.Commit(".")
	return p
}

func TestGitLabsJobsTakeTheirVariables(t *testing.T) {
	p := newProject(t)
	const file, pasted = "nodekiln", "-----BEGIN " + expect.Secret
	for _, tc := range []struct{ variables, release, prune string }{
		{"NODEKILN_CHANNEL=a b,COSIGN_KEY=openbao://k", "[--key][openbao://k][--channel=a b][]", "[--key=openbao://k][--channel=a b][--yes][]"},
		{"NODEKILN_CLOUDS=a\r\nb,CLOUDS_YAML=" + file + ",NODEKILN_RELEASE_FLAGS=--visibility\r\npublic", "[--cloud=a][--cloud=b][--visibility][public][" + file + "]", "[--if-asked][--cloud=a][--cloud=b][" + file + "]"},
		{"NODEKILN_CLOUDS=a,CLOUDS_YAML=" + file + ",PRUNE_KUBECONFIG=" + file, "[release][--catalog][" + oddCatalog + "][--keep-revoked]", "[--yes][--kubeconfig]"},
		{"", "Set the variable NODEKILN_CHANNEL or", ""},
		{"NODEKILN_CHANNEL=a,COSIGN_KEY=" + pasted, "Set the variable COSIGN_KEY", ""},
		{"NODEKILN_CLOUDS=a,CLOUDS_YAML=" + pasted, "Set the variable CLOUDS_YAML", ""},
		{"NODEKILN_CHANNEL=a,PRUNE_KUBECONFIG=" + pasted, "Set the variable PRUNE_KUBECONFIG", ""},
	} {
		own := map[string]string{"COSIGN_KEY": file}
		for setting := range strings.FieldsFuncSeq(tc.variables, func(r rune) bool { return r == ',' }) {
			name, value, _ := strings.Cut(setting, "=")
			own[name] = value
		}
		p.Variables = map[string]map[string]string{"node-images": own}
		results := p.Run(GitLabJobs, "schedule")
		release, prune := results["node-images"], results["node-images-prune"]
		if !strings.Contains(release.Log, tc.release) || strings.Contains(release.Log+prune.Log, expect.Secret) || prune.Log == "" ||
			!strings.Contains(prune.Log, tc.prune) || release.Passed != (tc.prune != "") {
			t.Errorf("with %q: %+v", tc.variables, results)
		}
	}
	expect.Equal(t, "the jobs of a push", len(p.Run(GitLabJobs, "push")), 1)
}

func TestGitLabsUpdateKeepsOneBranch(t *testing.T) {
	p := newProject(t)
	own := map[string]string{}
	p.Variables = map[string]map[string]string{"node-images-update": own}
	update := func(content string, passes bool, says string, pushes int) {
		t.Helper()
		own["NEW"] = content
		result := p.Run(GitLabJobs, "schedule")["node-images-update"]
		if result.Passed != passes || !strings.Contains(result.Log, says) || strings.Contains(result.Log, expect.Secret) || len(p.PushOptions()) != 3*pushes {
			t.Fatalf("for %s: %+v, after the options %q", content, result, p.PushOptions())
		}
	}
	proposed := func() string { return p.Git("show", "nodekiln/update:"+oddCatalog) }
	update("one", false, "Set the variable NODEKILN_PUSH_TOKEN", 0)
	own["NODEKILN_PUSH_TOKEN"] = "expired"
	update("one", false, "Authentication failed", 0)
	own["NODEKILN_PUSH_TOKEN"] = gitlab.Token
	update("old", true, "[--refresh-os][--components]", 0)
	update("one", true, "", 1)
	expect.Equal(t, "the options", p.PushOptions(), []string{"merge_request.create", "merge_request.target=main", "merge_request.remove_source_branch"})
	update("one", true, "proposes this already", 1)

	t.Log("What an update that fails has written is proposed too, in place of the earlier commit.")
	own["CODE"] = "1"
	update("two", false, "", 2)
	expect.Equal(t, "the branch", proposed()+p.Git("rev-list", "--count", "main..nodekiln/update"), "two\n1\n")

	t.Log("A person's commit stays.")
	own["CODE"] = "0"
	theirs := p.Git("commit-tree", "-p", "nodekiln/update", "-m", "Hold 1.34", "nodekiln/update^{tree}")
	p.Git("update-ref", "refs/heads/nodekiln/update", strings.TrimSpace(theirs))
	update("three", false, "operator@example.org", 2)
	expect.Equal(t, "the branch", proposed(), "two\n")
}
