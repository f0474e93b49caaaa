// Package gitlab stands in for GitLab: it runs a pipeline's jobs on this machine, and serves a project's repository.
//
// It knows only what nodekiln's jobs use, and fails the test at anything else. The scripts, and git, are real.
package gitlab

import (
	"bytes"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/test/expect"
)

// Job is one of a pipeline's jobs, with all that it extends.
type Job struct {
	Extends, Stage, Image, Timeout string
	When                           string
	ResourceGroup                  string `yaml:"resource_group"`
	Tags, Needs, Dependencies      []string
	Variables                      map[string]string
	Inherit                        struct{ Default *bool }
	Rules                          []struct{ If string }
	Environment                    environment
	BeforeScript                   []string `yaml:"before_script"`
	Script                         []string
	Artifacts                      struct {
		When     string
		Paths    []string
		ExpireIn string `yaml:"expire_in"`
	}
}

type environment struct{ Name, Action string }

func (e *environment) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode {
		*e = environment{Name: node.Value}
		return nil
	}
	return node.Decode((*struct{ Name, Action string })(e))
}

// Shell is what the runner gives to bash.
func (j Job) Shell() string {
	return "set -eo pipefail\n" + strings.Join(slices.Concat(j.BeforeScript, j.Script), "\n")
}

// Parse returns the jobs that are not hidden. It refuses a key that it does not know.
func Parse(t testing.TB, text []byte) map[string]Job {
	t.Helper()
	var written map[string]Job
	var nodes map[string]yaml.Node
	strict := yaml.NewDecoder(bytes.NewReader(text))
	strict.KnownFields(true)
	expect.OK(t, strict.Decode(&written))
	expect.OK(t, yaml.Unmarshal(text, &nodes))
	var resolve func(name string) Job
	resolve = func(name string) (job Job) {
		if parent := written[name].Extends; parent != "" {
			job = resolve(parent)
		}
		node := nodes[name]
		expect.OK(t, node.Decode(&job)) // which merges mappings and replaces lists, as GitLab does
		return job
	}
	jobs := map[string]Job{}
	for name := range written {
		if !strings.HasPrefix(name, ".") {
			jobs[name] = resolve(name)
		}
	}
	return jobs
}

// Result is how a job ended. One that the rules leave out, or whose needs have failed, has none.
type Result struct {
	Passed    bool
	Log       string
	Artifacts []string
}

// Run carries out the jobs of a file on the default branch, each in a new clone. source is push or schedule.
func (p *Project) Run(file, source string) map[string]Result {
	p.t.Helper()
	jobs, results := Parse(p.t, []byte(p.Git("show", "main:"+file))), map[string]Result{}
	for _, name := range slices.Sorted(maps.Keys(jobs)) { // which puts each of ours after those that it needs
		job, env := jobs[name], map[string]string{
			"CI": "true", "CI_COMMIT_BRANCH": "main", "CI_DEFAULT_BRANCH": "main", "CI_PIPELINE_SOURCE": source,
			"CI_SERVER_HOST": "gitlab.example.org", "CI_PROJECT_URL": p.URL, "HOME": p.t.TempDir(),
		}
		for _, level := range []map[string]string{job.Variables, p.Variables["*"], p.Variables[job.Environment.Name]} {
			maps.Copy(env, level)
		}
		failed := func(need string) bool { return !results[need].Passed && job.When != "always" }
		if p.admits(job, env) && !slices.ContainsFunc(job.Needs, failed) {
			results[name] = p.work(job, env)
			p.t.Logf("%s:\n%s", name, results[name].Log)
		}
	}
	return results
}

// admits knows rules that are comparisons with && between them.
func (p *Project) admits(job Job, env map[string]string) bool {
	return slices.ContainsFunc(job.Rules, func(rule struct{ If string }) bool {
		return !slices.ContainsFunc(strings.Split(rule.If, " && "), func(term string) bool {
			left, right, ok := strings.Cut(os.Expand(term, func(name string) string { return env[name] }), " == ")
			if !ok {
				p.t.Fatalf("this stand-in cannot evaluate %s", term)
			}
			return left != strings.Trim(right, `"`)
		})
	})
}

func (p *Project) work(job Job, env map[string]string) Result {
	dir := p.t.TempDir()
	p.Git("clone", "--quiet", p.bare, dir)
	p.Git("-C", dir, "checkout", "--quiet", "--detach")
	cmd := exec.CommandContext(p.t.Context(), "bash", "--noprofile", "--norc", "-c", job.Shell())
	cmd.Dir, cmd.Env = dir, slices.Clone(p.Env)
	for name, value := range env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	log, err := cmd.CombinedOutput()
	result := Result{Passed: err == nil, Log: string(log)}
	for _, pattern := range job.Artifacts.Paths {
		found, _ := filepath.Glob(filepath.Join(dir, pattern))
		if result.Passed != (job.Artifacts.When == "on_failure") {
			result.Artifacts = append(result.Artifacts, found...)
		}
	}
	return result
}
