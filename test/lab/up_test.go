package lab

import (
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/test/expect"
)

func TestDownEndsOnlyItsOwn(t *testing.T) {
	dir := t.TempDir()
	sleeper := func(pidFile, cwd string) string {
		put(t, pidFile, "")
		cmd := exec.CommandContext(t.Context(), "sleep", "600")
		cmd.Dir = cwd
		expect.OK(t, cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() })
		put(t, pidFile, strconv.Itoa(cmd.Process.Pid))
		return "/proc/" + strconv.Itoa(cmd.Process.Pid) + "/cwd"
	}
	ours := sleeper(filepath.Join(dir, mirrorFolder, "mirror.pid"), filepath.Join(dir, mirrorFolder))
	stranger := sleeper(filepath.Join(dir, openstackFolder, "glance.pid"), "/")
	put(t, filepath.Join(dir, "env"), envHeader)
	put(t, filepath.Join(dir, "cosign.key"), "the user's")

	expect.OK(t, Down(t.Context(), dir))
	if read(filepath.Join(filepath.Dir(ours), "cmdline")) != "" || !exists(stranger) {
		t.Error("want our process ended, and the one that reused an ID alive")
	}
	if left, _ := filepath.Glob(filepath.Join(dir, "*")); len(left) != 1 || filepath.Base(left[0]) != "cosign.key" {
		t.Errorf("left %v, want only the user's file", left)
	}
	expect.OK(t, Down(t.Context(), dir))
}

func TestUpKeepsAStrangersEnv(t *testing.T) {
	dir := t.TempDir()
	put(t, filepath.Join(dir, "env"), "mine")
	_, err := Cache(t.TempDir()).Up(t.Context(), dir, "", nil)
	if err == nil || !strings.Contains(err.Error(), "not the lab's") || read(filepath.Join(dir, "env")) != "mine" {
		t.Errorf("got %v, want a refusal", err)
	}
}

func TestExportSurvivesTheShell(t *testing.T) {
	const value = `/it's a "$folder"/\`
	out, err := exec.CommandContext(t.Context(), "sh", "-c", export("V", value)+`printf %s "$V"`).Output()
	if err != nil || string(out) != value {
		t.Errorf("got %q, %v", out, err)
	}
}
