//go:build e2e && full

package e2e

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/test/actions"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/github"
	"github.com/nodekiln/nodekiln/test/need"
	"github.com/nodekiln/nodekiln/test/openstack"
	"github.com/nodekiln/nodekiln/test/sigstore"
)

const (
	imagesWorkflow   = ".github/workflows/node-images.yml"
	updateWorkflow   = ".github/workflows/node-images-update.yml"
	workflowIdentity = "https://github.com/site/images/" + imagesWorkflow + "@refs/heads/main"

	// The variant keeps these names apart from other tests' in the cloud.
	rehearsalCatalog = `schema: 1
defaults: {containerd: 2.3.2, runc: 1.4.1, cni: 1.3.0}
variants:
  ci: {tags: [rehearsal]}
series:
  "1.34":
    versions: [1.34.2]
    variants: [ci]
`
	unbuildable = "debian-13-kube-ci-v1.34.2"
	rehearsed   = "debian-13-kube-ci-v1.34.3"
)

// The workflows that init writes run as they stand. They build and boot one image.
func TestFullRehearsal(t *testing.T) {
	s := newSite(t, rehearsalCatalog)
	r := newRehearsal(s, releaseCloud.Get(t), withEarlierPatch(t, s.mirror))
	t.Log("A release appears, and update proposes it.")
	r.github.Publish(github.Kubernetes, github.Release{Tag: "v1.34.2"}, github.Release{Tag: "v1.34.3"})
	r.workflow(updateWorkflow, "schedule", nil, "update=success")
	pulls := r.repository.Pulls()
	if len(pulls) != 1 {
		t.Fatalf("the pull requests are %+v", pulls)
	}
	r.contains("the pull request", pulls[0].Body, "1.34.3")
	r.contains("what gh was asked", r.read("bin", "gh.log"), "pr merge --auto --squash http", "/site/images/pull/1\n")

	t.Log("The merge releases it, although the other image fails.")
	r.repository.Merge(pulls[0].Number)
	r.workflow(updateWorkflow, "schedule", nil, "update=success")
	expect.Equal(t, "the merges asked for, with nothing new", strings.Count(r.read("bin", "gh.log"), "\n"), 1)
	run := r.workflow(imagesWorkflow, "push", nil, "build "+unbuildable+"=failure", "smoke "+unbuildable+"=failure",
		"build "+rehearsed+"=success", "smoke "+rehearsed+"=success", "promote=success", "revoke=skipped", "prune=skipped", "scan=skipped")
	r.contains("the smoke job's summary", run.Summaries["smoke "+rehearsed], "| base | dns | passed |")
	r.contains("the last job's summary", run.Summaries["promote"], "| missing | missing |", "| usable | usable |", "| external-cloud | cloud-pods | passed |")
	r.finds("member", 1)

	t.Log("A second cloud follows the channel, on the word of that workflow alone.")
	sync := func(identity string) []string {
		return []string{"sync", "--base-url", r.runners.Vars["NODEKILN_CHANNEL_URL"], "--cloud", "other", "--certificate-identity", identity, "--certificate-oidc-issuer", sigstore.Issuer}
	}
	r.refused(workflowIdentity, sync(strings.Replace(workflowIdentity, imagesWorkflow, updateWorkflow, 1))...)
	r.finds("other", 0)
	r.run(sync(workflowIdentity)...)
	r.finds("other", 1)

	t.Log("With nothing missing, and no scan or retention in the catalog, the daily run only renews the index.")
	r.repository.Push(github.DefaultBranch, "Drop 1.34.2", github.Files{"versions.yaml": []byte(strings.Replace(rehearsalCatalog, "1.34.2", "1.34.3", 1))})
	before := r.index()
	r.workflow(imagesWorkflow, "schedule", nil, "plan=success", "build=skipped", "smoke=skipped", "promote=success", "prune=success", "scan=success")
	expect.Equal(t, "the index's number", r.index().Number, before.Number+1)

	t.Log("A lock with other packages would have it built again.")
	files := r.repository.Files(github.DefaultBranch)
	r.write("versions.yaml", string(files["versions.yaml"]))
	r.write("versions.lock", strings.Replace(string(files["versions.lock"]), "name: bash, version: ", "name: bash, version: 9", 1))
	for _, place := range []string{"--cloud=member", "--channel=" + r.path("channel")} {
		if jobs := decode[release.Matrix](r.site, r.run("plan", "--matrix", place).stdout).Include; len(jobs) != 1 || jobs[0].Reason != "outdated" {
			t.Errorf("with %s, the matrix is %+v", place, jobs)
		}
	}

	t.Log("The image is revoked, the second cloud follows, and no run brings it back.")
	const reason = `it's "bad"; $(exit 1)`
	r.workflow(imagesWorkflow, "workflow_dispatch", map[string]string{"revoke": rehearsed, "reason": reason, "undo": "false"}, "revoke=success", "plan=skipped", "promote=skipped")
	if revoked := r.index().Revocations; len(revoked) != 1 || revoked[0].Reason != reason {
		t.Errorf("the revocations are %+v", revoked)
	}
	r.finds("member", 0)
	r.contains("sync's output", r.run(sync(workflowIdentity)...).stdout, "revoked")
	r.finds("other", 0)
	run = r.workflow(imagesWorkflow, "schedule", nil, "plan=success", "build=skipped", "promote=success")
	r.contains("the summary", run.Summaries["promote"], "| revoked | revoked |")
}

// rehearsal's own folder is the operator's, and no job sees it but for the channel in it.
type rehearsal struct {
	*site
	github     *github.Server
	repository *github.Repository
	runners    actions.Repository
}

// newRehearsal commits the site's catalog, its lock, the workflows and some further files.
func newRehearsal(s *site, cloud *openstack.Cloud, upstream string, further ...string) *rehearsal {
	t := s.T
	need.Programs(t, "bash", "openssl", "jq")
	r := &rehearsal{site: s, github: github.Start(t)}
	mirror := "NODEKILN_MIRROR=" + upstream
	authority := sigstore.Start(t)
	r.env = append(r.env, mirror, "NODEKILN_TRUSTED_ROOT="+authority.Root, "OS_CLIENT_CONFIG_FILE="+cloud.CloudsYAML)
	r.run("init", "--ci", "github")
	r.run("lock")
	files := github.Files{}
	for _, name := range append(further, "versions.yaml", "versions.lock", imagesWorkflow, updateWorkflow) {
		files[name] = []byte(r.read(name))
	}
	r.repository = r.github.Repository("site/images", files)

	web := httptest.NewServer(http.FileServer(http.Dir(r.path("channel"))))
	t.Cleanup(web.Close)
	clouds, err := os.ReadFile(cloud.CloudsYAML)
	r.check(err)
	r.write("bin/gh", "#!/bin/sh\necho \"$*\" >>\"$0.log\"\n")
	r.check(os.Chmod(r.path("bin/gh"), 0o755))
	r.runners = actions.Repository{
		Name: "site/images", Cache: filepath.Join(top, "cache"),
		Vars: map[string]string{
			"NODEKILN_CHANNEL": r.path("channel"), "NODEKILN_CHANNEL_URL": web.URL, "NODEKILN_CLOUDS": "member",
			"NODEKILN_OIDC_ISSUER": sigstore.Issuer, "NODEKILN_AUTO_MERGE": "true",
			"NODEKILN_MIRROR": upstream, "NODEKILN_OS_ARCHIVE": r.mirror,
		},
		Secrets: map[string]string{"GITHUB_TOKEN": github.Token, "CLOUDS_YAML": string(clouds)},
		Env: []string{
			"PATH=" + r.path("bin") + ":" + os.Getenv("PATH"), "BINARY=" + binary(), "GITHUB_API_URL=" + r.github.URL,
			"NODEKILN_TRUSTED_ROOT=" + authority.Root,
		},
		IDToken: authority.Env(workflowIdentity),
		Instead: map[string]string{
			"Prepare the runner": "",
			"Install grype":      "exit 1", // the catalog asks for no scan
			"Install nodekiln":   `install -D "$BINARY" "$RUNNER_TEMP/bin/nodekiln" && echo "$RUNNER_TEMP/bin" >>"$GITHUB_PATH"`,
		},
	}
	return r
}

// withEarlierPatch also serves 1.34.3's files as 1.34.2, which can then be locked. Its build fails at once, at the kubelet's version.
func withEarlierPatch(t *testing.T, mirror string) string {
	upstream, err := url.Parse(mirror)
	expect.OK(t, err)
	server := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(upstream)
		r.Out.URL.Path = strings.ReplaceAll(r.Out.URL.Path, "v1.34.2", "v1.34.3")
	}})
	t.Cleanup(server.Close)
	return server.URL
}

// workflow runs one on the default branch as it is now, and wants each JOB=RESULT.
func (r *rehearsal) workflow(file, event string, inputs map[string]string, results ...string) *actions.Run {
	r.Helper()
	r.runners.Files = r.TempDir()
	for name, content := range r.repository.Files(github.DefaultBranch) {
		r.check(artifact.WriteFile(filepath.Join(r.runners.Files, name), content))
	}
	run := r.runners.Run(r.T, file, event, inputs)
	if slices.ContainsFunc(results, func(want string) bool {
		job, result, _ := strings.Cut(want, "=")
		return run.Results[job] != result
	}) {
		for _, a := range run.Artifacts {
			if strings.HasPrefix(a.Name, "logs-") {
				_ = os.CopyFS(r.path("out"), os.DirFS(a.Dir)) // where keepLogs looks
			}
		}
		r.Fatalf("the jobs ended as %v, want %v", run.Results, results)
	}
	return run
}

func (r *rehearsal) finds(cloud string, want int) {
	r.Helper()
	if found := r.listed(cloud, rehearsed); len(found) != want {
		r.Fatalf("in the cloud %s, a driver finds %+v", cloud, found)
	}
}

func (r *rehearsal) index() channel.Index {
	return decode[channel.Index](r.site, r.read("channel", "index.json"))
}
