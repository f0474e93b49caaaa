package actions

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/test/expect"
)

// Repository is a repository's files and settings, and its runners.
type Repository struct {
	Name          string // OWNER/NAME; its default branch is main
	Files         string // the folder that a checkout copies
	Vars, Secrets map[string]string
	// Env is what every runner has, PATH included. IDToken is added for a job with id-token: write.
	Env, IDToken []string
	// Cache is the folder that actions/cache restores, whatever the key. Nothing is saved in it.
	Cache string
	// Instead has a script to run in place of each step of that name.
	Instead map[string]string
}

// Run is one run of a workflow.
type Run struct {
	// Results has success, failure or skipped for each job's ID, and for each name in a matrix.
	Results map[string]string
	// Summaries are by the job's name.
	Summaries map[string]string
	Artifacts []Artifact

	t        testing.TB
	repo     Repository
	workflow Workflow
	dir      string
	values   map[string]string
	outputs  map[string]map[string]string
}

// Run carries out the workflow in that file of the repository, one job at a time.
func (r Repository) Run(t testing.TB, file, event string, inputs map[string]string) *Run {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(r.Files, file))
	expect.OK(t, err)
	run := &Run{
		Results: map[string]string{}, Summaries: map[string]string{},
		t: t, repo: r, workflow: Parse(t, text), dir: t.TempDir(), outputs: map[string]map[string]string{},
		values: map[string]string{
			"github.event_name": event, "github.ref_name": "main", "github.event.repository.default_branch": "main",
			"github.run_attempt": "1",
			"github.server_url":  "https://github.com", "github.workflow_ref": r.Name + "/" + file + "@refs/heads/main",
			"github.token": r.Secrets["GITHUB_TOKEN"],
		},
	}
	put(run.values, "vars.", r.Vars)
	put(run.values, "secrets.", r.Secrets)
	put(run.values, "inputs.", inputs)
	for _, id := range slices.Sorted(maps.Keys(run.workflow.Jobs)) {
		run.job(id)
	}
	return run
}

func put(values map[string]string, prefix string, more map[string]string) {
	for key, value := range more {
		values[prefix+key] = value
	}
}

// job runs a job after those that it needs, unless it has run.
func (r *Run) job(id string) {
	if r.Results[id] != "" {
		return
	}
	job := r.workflow.Jobs[id]
	s := scope{TB: r.t, values: maps.Clone(r.values), succeeded: true}
	for _, need := range job.Needs {
		r.job(need)
		s.values["needs."+need+".result"] = r.Results[need]
		put(s.values, "needs."+need+".outputs.", r.outputs[need])
		s.succeeded, s.failed = s.succeeded && r.Results[need] == "success", s.failed || r.Results[need] == "failure"
	}
	if r.Results[id] = "skipped"; !s.holds(job.If) {
		return
	}
	matrix := struct{ Include []map[string]string }{[]map[string]string{{}}}
	if job.Strategy.Matrix != "" {
		expect.OK(r.t, json.Unmarshal([]byte(s.expand(job.Strategy.Matrix)), &matrix))
	}
	if n := len(matrix.Include); n == 0 || n > 256 {
		r.t.Fatalf("%s: GitHub refuses a matrix of %d jobs", id, n)
	}
	result := "success"
	for _, entry := range matrix.Include {
		m := &machine{scope: scope{TB: r.t, values: maps.Clone(s.values), succeeded: true}, run: r, job: job, name: id}
		m.values["github.job"] = id
		if put(m.values, "matrix.", entry); job.Name != "" {
			m.name = m.expand(job.Name)
		}
		r.outputs[id], r.Results[m.name] = m.work(), "success"
		if m.failed {
			result, r.Results[m.name] = "failure", "failure"
		}
	}
	r.Results[id] = result
}

// machine is one job's runner. Nothing of it outlives the job but artifacts, outputs and the summary.
type machine struct {
	scope
	run        *Run
	job        Job
	name, home string
}

func (m *machine) file(name string) string { return filepath.Join(m.home, name) }

func (m *machine) read(name string) string {
	text, _ := os.ReadFile(m.file(name)) // no step has written it
	return string(text)
}

func (m *machine) work() (outputs map[string]string) {
	var err error
	m.home, err = os.MkdirTemp(m.run.dir, "job")
	expect.OK(m, err)
	defer os.RemoveAll(m.home)
	m.workspace, m.values["runner.temp"] = m.file("workspace"), m.file("temp")
	expect.OK(m, os.Mkdir(m.workspace, 0o755))
	expect.OK(m, os.Mkdir(m.file("temp"), 0o755))
	for _, step := range m.job.Steps {
		if !m.holds(step.If) {
			continue
		}
		started, do := time.Now(), m.shell
		if step.Uses != "" {
			do = m.action
		}
		log, err := do(step)
		if err != nil {
			m.succeeded, m.failed, log = false, true, fmt.Sprintf("%sFAILED: %v", log, err)
		}
		if log != "" {
			m.Logf("%s: %s (%.1fs)\n%s", m.name, step.Name, time.Since(started).Seconds(), log)
		}
	}
	m.run.Summaries[m.name], outputs = m.read("summary"), map[string]string{}
	for key, value := range m.job.Outputs {
		outputs[key] = m.expand(value)
	}
	return outputs
}

func (m *machine) shell(step Step) (log string, err error) {
	script, replaced := m.run.repo.Instead[step.Name]
	if !replaced {
		script = m.expand(step.Run)
	}
	cmd := exec.CommandContext(m.Context(), "bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script)
	cmd.Dir, cmd.Env, cmd.WaitDelay = m.workspace, m.environ(step), time.Minute
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	text, err := cmd.CombinedOutput()
	for line := range strings.Lines(m.read("output")) {
		key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "=")
		m.values["steps."+step.ID+".outputs."+key] = value
	}
	_ = os.Remove(m.file("output"))
	return string(text), err
}

// environ has a secret only where the workflow names it.
func (m *machine) environ(step Step) []string {
	env := slices.Concat(m.run.repo.Env, []string{
		"CI=true", "HOME=" + m.home, "RUNNER_TEMP=" + m.file("temp"), "GITHUB_REPOSITORY=" + m.run.repo.Name,
		"GITHUB_REF_NAME=main",
		"GITHUB_OUTPUT=" + m.file("output"), "GITHUB_PATH=" + m.file("path"),
		"GITHUB_STEP_SUMMARY=" + m.file("summary"),
	})
	for i, setting := range env {
		if path, ok := strings.CutPrefix(setting, "PATH="); ok {
			env[i] = "PATH=" + strings.ReplaceAll(m.read("path"), "\n", ":") + path
		}
	}
	permissions := m.job.Permissions
	if permissions == nil {
		permissions = m.run.workflow.Permissions
	}
	if permissions["id-token"] == "write" {
		env = append(env, m.run.repo.IDToken...)
	}
	for _, level := range []map[string]string{m.run.workflow.Env, m.job.Env, step.Env} {
		for name, value := range level {
			env = append(env, name+"="+m.expand(value))
		}
	}
	return env
}
