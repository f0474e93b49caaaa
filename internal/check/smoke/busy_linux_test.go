//go:build full

package smoke

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
)

// crowdQEMU has each QEMU share one core with a rival that gets nearly all of it.
func crowdQEMU(t *testing.T) {
	const name, onOneCore = "qemu-system-x86_64", `exec taskset -c "$(taskset -cp $$ | grep -o '[0-9]*$')" `
	program, err := exec.LookPath(name)
	expect.OK(t, err)
	dir := t.TempDir()
	script := "#!/bin/sh\n" + onOneCore + "nice -n 10 " + program + ` "$@"`
	expect.OK(t, os.WriteFile(filepath.Join(dir, name), []byte(script), 0o755))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	rival := exec.CommandContext(t.Context(), "sh", "-c", onOneCore+"sh -c 'while :; do :; done'")
	expect.OK(t, rival.Start())
	t.Cleanup(func() { _ = rival.Wait() })
}

func TestOnABusyHostAStarvedGuestIsToldFromADeadOne(t *testing.T) {
	crowdQEMU(t)
	working := printing("")
	working[15] = 0x90 // nop in place of hlt
	dir, o := built(t, testImage(), working)
	o.Timeout = 22 * time.Second
	_, err := Run(t.Context(), dir, Test{}, o)
	if t.Log(err); !errors.Is(err, runner.ErrStarved) {
		t.Errorf("got %v", err)
	}
	assertNothingWritten(t, dir)
	assertNoMachine(t, o.Cache)

	dir, _ = built(t, testImage(), printing(""))
	_, err = Run(t.Context(), dir, Test{}, o)
	assertHas(t, err, `"boot" failed`)
	if record, err := dir.Smoke(); err != nil || record.Result != artifact.Failed {
		t.Errorf("got %+v, %v", record, err)
	}
}
