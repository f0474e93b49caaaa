package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// daemon is the path of a file that holds a server's process ID. The server
// works in that file's folder, which tells it from a stranger that got its ID.
type daemon string

func (d daemon) pid() (pid int, running bool) {
	text, err := os.ReadFile(string(d))
	if err != nil {
		return 0, false
	}
	if pid, err = strconv.Atoi(strings.TrimSpace(string(text))); err != nil {
		return 0, false
	}
	cwd, err := os.Stat(fmt.Sprintf("/proc/%d/cwd", pid))
	if err != nil {
		return 0, false
	}
	home, err := os.Stat(filepath.Dir(string(d)))
	return pid, err == nil && os.SameFile(cwd, home)
}

func (d daemon) running() bool {
	_, running := d.pid()
	return running
}

func (d daemon) stop() error {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		pid, running := d.pid()
		if !running {
			return nil
		}
		if err := syscall.Kill(pid, signal); err != nil && !errors.Is(err, syscall.ESRCH) {
			return fmt.Errorf("stop the process in %s: %w", d, err)
		}
		for deadline := time.Now().Add(5 * time.Second); d.running() && time.Now().Before(deadline); {
			time.Sleep(20 * time.Millisecond)
		}
	}
	if d.running() {
		return fmt.Errorf("the process in %s does not stop", d)
	}
	return nil
}

// dismantle stops the daemons of a folder and removes it.
func dismantle(dir string) error {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == ".pid" {
			if err := daemon(filepath.Join(dir, entry.Name())).stop(); err != nil {
				return err
			}
		}
	}
	return os.RemoveAll(dir)
}
