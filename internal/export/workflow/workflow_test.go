package workflow

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/actions"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
)

var update = flag.Bool("update", false, "rewrite this repository's workflows")

func render(t *testing.T, site Site) []File {
	t.Helper()
	files, err := Render(site)
	expect.OK(t, err)
	return files
}

func TestOurOwnWorkflowsAreCurrent(t *testing.T) {
	for _, file := range render(t, Site{System: GitHub, Catalog: "versions.yaml", Keyless: true}) {
		path := filepath.Join("../../..", file.Path)
		if *update {
			expect.OK(t, artifact.WriteFile(path, file.Text))
		}
		if text, _ := os.ReadFile(path); string(text) != string(file.Text) {
			t.Errorf("%s differs from manifests/ci; edit that, and run `go test ./internal/export/workflow -update`", file.Path)
		}
	}
}

const oddCatalog = `my images/$(it's) #1: "größte".yaml`

func usersSites() []Site {
	return []Site{{System: GitHub, Catalog: "versions.yaml", Version: "v1.2.3", Keyless: true}, {System: GitHub, Catalog: oddCatalog, Version: "latest"}}
}

func TestActionlintPasses(t *testing.T) {
	need.Programs(t, "actionlint", "shellcheck")
	for _, site := range usersSites() {
		for _, file := range render(t, site) {
			cmd := exec.CommandContext(t.Context(), "actionlint", "-")
			cmd.Stdin = strings.NewReader(string(file.Text))
			if text, err := cmd.CombinedOutput(); err != nil {
				t.Errorf("%s for %+v: %v\n%s", file.Path, site, err, text)
			}
		}
	}
}

// breaches lists what would let a build job reach a secret, or a later job.
func breaches(w actions.Workflow) (found []string) {
	for id, job := range w.Jobs {
		report := func(broken bool, what string) {
			if broken {
				found = append(found, id+" "+what)
			}
		}
		all := fmt.Sprint(w.Env, w.Permissions, job)
		if id == "build" || id == "smoke" {
			report(job.Environment != "" || regexp.MustCompile(`secrets\.|:write`).MatchString(all), "has credentials")
			// The scan comes before anything is booted, as the checkout does.
			report(strings.Count(all, "github.token") > strings.Count(all, "nodekiln scan"), "hands on the token")
			report(job.Strategy.FailFast == nil || *job.Strategy.FailFast, "stops the other images")
		}
		report(id == "cloud" && regexp.MustCompile(`COSIGN|AWS_SECRET|:write`).MatchString(all), "can sign or publish")
		report(!strings.Contains(job.RunsOn, "vars.NODEKILN_RUNS_ON"), "ignores the site's runners")
		report(!strings.Contains(all, "vars.NODEKILN_MIRROR") || !strings.Contains(all, "vars.NODEKILN_CA_FILE"), "ignores the site's mirror")
		last := job.Steps[len(job.Steps)-1]
		for _, written := range regexp.MustCompile(`printenv \w+ >([\w.]+)`).FindAllStringSubmatch(all, -1) {
			report(last.If != "always()" || !strings.Contains(last.Run, " "+written[1]), "leaves a secret on the runner")
		}
		report(job.Timeout == 0, "has no deadline")
		for _, step := range job.Steps {
			action, commit, _ := strings.Cut(step.Uses, "@")
			report(strings.Contains(step.Run, "${{"), "has an expression in a script")
			report(action != "" && len(commit) != 40, "has an action that is not pinned")
			report(action == "actions/checkout" && step.With["persist-credentials"] != "false", "keeps git's credentials")
			report(id != "build" && (strings.HasPrefix(action, "actions/cache") || action == "actions/setup-go" && step.With["cache"] != "false"), "restores a cache")
			report(id != "smoke" && action == "actions/download-artifact" && step.With["artifact-ids"] == "" &&
				!strings.Contains(step.With["name"], "needs.fence.outputs.label") &&
				(!strings.Contains(step.With["pattern"], "needs.fence.outputs.label") || step.If != "needs.fence.result == 'success'"), "takes an artifact that a build job can name")
		}
	}
	return found
}

func TestBuildJobsAreKeptApart(t *testing.T) {
	for _, site := range usersSites() {
		for _, file := range render(t, site) {
			w := actions.Parse(t, file.Text)
			expect.Equal(t, file.Path, breaches(w), nil)
			expect.Equal(t, "the catalog", w.Env["CATALOG"], site.Catalog)
		}
	}
	images := string(render(t, usersSites()[0])[0].Text)
	for want, edit := range map[string][2]string{
		"build has credentials":                               {"env:\n  CATALOG", "env:\n  KEY: ${{ secrets.KEY }}\n  CATALOG"},
		"smoke has credentials":                               {"permissions:\n  contents: read", "permissions:\n  id-token: write"},
		"smoke hands on the token":                            {"OLDER: ${{ matrix.older }}", "OLDER: ${{ github.token }}"},
		"cloud can sign or publish":                           {"secrets.CLUSTER_VARIABLES", "secrets.COSIGN_KEY"},
		"plan leaves a secret on the runner":                  {"rm -f clouds.yaml", "rm -f"},
		"tool restores a cache":                               {"cache: false", "cache: true"},
		"revoke has an expression in a script":                {`"$REASON"`, "${{ inputs.reason }}"},
		"promote takes an artifact that a build job can name": {"pattern: tested-${{ needs.fence.outputs.label }}", "pattern: tested"},
	} {
		if got := breaches(actions.Parse(t, []byte(strings.Replace(images, edit[0], edit[1], 1)))); !strings.Contains(fmt.Sprint(got), want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestOnlyWhatIsProposedNowIsMerged(t *testing.T) {
	need.Programs(t, "bash", "jq")
	steps := actions.Parse(t, render(t, usersSites()[0])[1].Text).Jobs["update"].Steps
	const merge = "pr merge --auto --squash URL\n"
	for result, want := range map[string]string{
		`{"files": ["versions.yaml"], "pull_request": {"action": "open", "url": "URL"}}`:     merge,
		`{"files": ["versions.yaml"], "pull_request": {"action": "leave", "url": "URL"}}`:    merge,
		`{"files": ["versions.yaml"], "pull_request": {"action": "declined", "url": "URL"}}`: "",
		`{"files": [], "pull_request": {"action": "leave", "url": "URL"}}`:                   "",
		`{"files": [], "pull_request": {"action": "leave"}}`:                                 "",
	} {
		temp := t.TempDir()
		expect.OK(t, artifact.WriteFile(filepath.Join(temp, "update.json"), []byte(result)))
		cmd := exec.CommandContext(t.Context(), "bash", "-ec", `gh() { echo "$*"; }; `+steps[len(steps)-1].Run)
		cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "RUNNER_TEMP=" + temp}
		asked, err := cmd.Output()
		expect.OK(t, err)
		expect.Equal(t, result, string(asked), want)
	}
}

// GitHub's form for a variable takes several lines.
func TestListsInVariablesMayHaveSeveralLines(t *testing.T) {
	need.Programs(t, "bash")
	files := render(t, usersSites()[0])
	for want, steps := range map[string][]actions.Step{
		"[--cloud=a][--cloud=b][--cloud=c]":                  actions.Parse(t, files[0].Text).Jobs["revoke"].Steps,
		"[--components][--new-series][--drop-ended][--json]": actions.Parse(t, files[1].Text).Jobs["update"].Steps,
	} {
		step := steps[slices.IndexFunc(steps, func(s actions.Step) bool { return strings.Contains(s.Run, "read -ra") })]
		cmd := exec.CommandContext(t.Context(), "bash", "-ec", `nodekiln() { printf '[%s]' "$@"; }; `+step.Run)
		cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "RUNNER_TEMP=" + t.TempDir(), "CLOUDS=a b\r\nc\r\n", "FLAGS=--new-series\r\n--drop-ended\n"}
		args, err := cmd.Output()
		if err != nil || !strings.Contains(string(args), want) {
			t.Errorf("%s: got %q and %v, want %s", step.Name, args, err, want)
		}
	}
}

func TestRunnersInACloud(t *testing.T) {
	need.Programs(t, "bash", "jq")
	jobs := actions.Parse(t, render(t, usersSites()[0])[0].Text).Jobs
	run := func(job, command string, env ...string) (string, error) {
		steps := jobs[job].Steps
		step := steps[slices.IndexFunc(steps, func(s actions.Step) bool { return strings.Contains(s.Run, command) })]
		const program = `nodekiln() { if [[ $1 == plan ]]; then echo "$MATRIX"; else echo "$* $SECRET"; fi; }; `
		cmd := exec.CommandContext(t.Context(), "bash", "-ec", program+step.Run+"cat output")
		cmd.Dir = t.TempDir()
		expect.OK(t, artifact.WriteFile(filepath.Join(cmd.Dir, "output"), nil))
		cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "GITHUB_OUTPUT=output", "CLOUDS_YAML=", "MANAGEMENT_KUBECONFIG=", "CATALOG=c", "IMAGE=i"}, env...)
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	const both = `MATRIX={"include":[{"name":"a"},{"name":"b","in_cloud":"nova capo"}]}`
	for want, env := range map[string][]string{
		`in_cloud={"include":[]}`:                                    {`MATRIX={"include":[{"name":"a"}]}`},
		`in_cloud={"include":[{"name":"b","in_cloud":"nova capo"}]}`: {both, "CLOUDS=one", "NOVA_FLAGS=-n", "CAPO_FLAGS=-c"},
		"has nova, so set the variable NODEKILN_SMOKE_CLOUD":         {both, "NOVA_FLAGS=-n", "CAPO_FLAGS=-c"},
		"has capo, so set the variable NODEKILN_CAPO_FLAGS":          {both, "SMOKE_CLOUD=one", "NOVA_FLAGS=-n"},
	} {
		if out, err := run("plan", "nodekiln plan", env...); !strings.Contains(out, want) || (err != nil) != strings.Contains(want, "so set") {
			t.Errorf("got %q and %v, want %s", out, err, want)
		}
	}
	out, err := run("cloud", "nodekiln smoke", "RUNNERS=nova capo", "CLOUDS=one\r\ntwo", "NOVA_FLAGS=--flavor f\r\n--network n",
		"CAPO_FLAGS=--cluster c.yaml", "CLUSTER_VARIABLES=\r\nSECRET=a $(b)=c\r\n")
	expect.OK(t, err)
	expect.Equal(t, "the commands", out, "smoke --catalog c i --runner nova --smoke-cloud one --flavor f --network n a $(b)=c\n"+
		"smoke --catalog c i --runner capo --smoke-cloud one --cluster c.yaml --kubeconfig management.kubeconfig a $(b)=c\n")
}

func TestCatalogThatGitHubWouldMisread(t *testing.T) {
	for _, path := range []string{"${{ github.token }}.yaml", "$[[ inputs.a ]].yaml", "a\nb.yaml", "\xff.yaml"} {
		_, err := Render(Site{Catalog: path})
		expect.Error(t, err, "rename it")
	}
}

func TestInstallable(t *testing.T) {
	const commit = "v0.0.0-20260301080000-0123456789ab"
	for version, want := range map[string]string{"v1.2.3": "v1.2.3", commit: commit, commit + "+dirty": "latest", "devel": "latest"} {
		got, pinned := GitHub.Installable(version)
		expect.Equal(t, version, fmt.Sprint(got, pinned), fmt.Sprint(want, want == version))
		_, pinned = GitLab.Installable(version)
		expect.Equal(t, "whether "+version+" has a container image", pinned, version == "v1.2.3")
	}
}
