package gitlab

import (
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
)

// Token may push to a project.
const Token = "glpat-" + expect.Secret

// Project is a repository behind git's own HTTP server, with its settings and its runner.
type Project struct {
	URL string
	// Variables are by their environment, or * for all. One of the type File is that file's path.
	Variables map[string]map[string]string
	// Env is what the runner has, PATH included.
	Env []string

	t            testing.TB
	source, bare string
}

// noteOptions is a hook. GitLab would open a merge request by these options.
const noteOptions = "#!/bin/sh\nenv | grep '^GIT_PUSH_OPTION_[0-9]' | sort | cut -d= -f2- >>push-options\n"

// Start serves a project until the test ends. Commit takes its files from source.
func Start(t testing.TB, source string) *Project {
	t.Helper()
	need.Programs(t, "git", "bash")
	root := t.TempDir()
	p := &Project{t: t, source: source, bare: filepath.Join(root, "images.git")}
	expect.OK(t, os.Mkdir(p.bare, 0o755))
	p.Git("init", "--quiet", "--bare", "--initial-branch=main")
	p.Git("config", "receive.advertisePushOptions", "true")
	p.Git("config", "http.receivepack", "true")
	expect.OK(t, os.WriteFile(filepath.Join(p.bare, "hooks", "post-receive"), []byte(noteOptions), 0o755))
	git, err := exec.LookPath("git")
	expect.OK(t, err)
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}}
	backend.Env = []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1"}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != Token {
			w.Header().Set("WWW-Authenticate", `Basic realm="GitLab"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	p.URL = server.URL + "/images"
	return p
}

// Git runs in the server's repository, as a person.
func (p *Project) Git(args ...string) string {
	p.t.Helper()
	cmd := exec.CommandContext(p.t.Context(), "git",
		append([]string{"-c", "user.name=Operator", "-c", "user.email=operator@example.org"}, args...)...)
	cmd.Dir, cmd.Env = p.bare, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + p.bare}
	out, err := cmd.CombinedOutput()
	if err != nil {
		p.t.Fatalf("git %q: %v\n%s", args, err, out)
	}
	return string(out)
}

// Commit puts some of the source's files on the default branch.
func (p *Project) Commit(files ...string) {
	p.t.Helper()
	p.Git(append([]string{"--work-tree=" + p.source, "add", "--"}, files...)...)
	p.Git("--work-tree="+p.source, "commit", "--quiet", "--message=Change the catalog")
}

// PushOptions returns those of all the pushes so far.
func (p *Project) PushOptions() []string {
	text, _ := os.ReadFile(filepath.Join(p.bare, "push-options")) // before the first, there is none
	return strings.Fields(string(text))
}
