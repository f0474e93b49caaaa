//go:build e2e && full

package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/export/workflow"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/github"
	"github.com/nodekiln/nodekiln/test/gitlab"
)

// The jobs that init writes run as they stand. Packer copies a small disk, which the smoke test refuses without a boot.
func TestFullGitLabRehearsal(t *testing.T) {
	s := newCloning(t, "gitlab", "smoke: []")
	upstream := github.Start(t)
	s.env = append(s.env, "NODEKILN_MIRROR="+withEarlierRunc(t, s.mirror), "GITHUB_API_URL="+upstream.URL)
	s.places[1] = "--channel=" + s.path("channel")
	s.edit("versions.yaml", "runc: 1.4.1", "runc: 1.4.0")
	s.run("init", "--ci", "gitlab")
	s.run("lock")
	s.list()
	project := gitlab.Start(t, s.dir)
	project.Commit("versions.yaml", "versions.lock", "copy.pkr.hcl", "script", "disk.qcow2", workflow.GitLabRoot, workflow.GitLabJobs)
	project.Env = append(slices.Clone(s.env), "PATH="+top+":"+os.Getenv("PATH"), "OS_CLIENT_CONFIG_FILE=")
	project.Variables = map[string]map[string]string{
		"*":                  {"NODEKILN_CHANNEL": s.path("channel"), "NODEKILN_CLOUDS": "member"},
		"node-images":        {"COSIGN_KEY": s.path("cosign.key"), "CLOUDS_YAML": releaseCloud.Get(t).CloudsYAML},
		"node-images-update": {"NODEKILN_PUSH_TOKEN": gitlab.Token},
	}
	daily := func() map[string]gitlab.Result {
		t.Helper()
		results := project.Run(workflow.GitLabJobs, "schedule")
		for _, job := range []string{"node-images", "node-images-prune", "node-images-update"} {
			expect.Equal(t, "whether "+job+" passed", results[job].Passed, true)
		}
		return results
	}

	t.Log("The daily run finds everything released, and proposes runc's patch once.")
	upstream.Publish(github.Kubernetes, github.Release{Tag: "v1.34.3"})
	upstream.Publish(github.Runc, github.Release{Tag: "v1.4.0"}, github.Release{Tag: "v1.4.1"})
	s.contains("the release's log", daily()["node-images"].Log, "in index 1", "usable as")
	s.contains("the proposal", project.Git("show", "nodekiln/update"), "Update the node images", "runc: 1.4.1", "versions.lock")
	s.contains("the update's log", daily()["node-images-update"].Log, "proposes this already")

	t.Log("The merge has the image built and tested. It fails, and its logs are kept.")
	project.Git("update-ref", "refs/heads/main", "nodekiln/update")
	release := project.Run(workflow.GitLabJobs, "push")["node-images"]
	s.contains("the log", release.Log, "ssh_host_ed25519_key")
	s.contains("the artifacts", strings.Join(release.Artifacts, " "), s.name+"/logs", s.name+"/smoke.json")
	expect.Equal(t, "whether it passed, and the index", []any{release.Passed, s.index().Number}, []any{false, 1})
}
