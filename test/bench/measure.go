package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
)

// sample is what one case took and made.
type sample struct {
	time        time.Duration
	disk        string
	size        int64
	memory      int64 // the peak of the process itself, without its children
	cacheGrowth int64

	cpu, serverCPU time.Duration // user and system
	downloads      int64         // of a disk
}

// add counts further builds in. The size is the last one's.
func (s *sample) add(builds ...sample) {
	for _, b := range builds {
		s.time, s.cpu, s.cacheGrowth = s.time+b.time, s.cpu+b.cpu, s.cacheGrowth+b.cacheGrowth
		s.size, s.memory = b.size, max(s.memory, b.memory)
	}
}

// measure runs a command that is to be timed.
func measure(ctx context.Context, cmd *exec.Cmd) (sample, error) {
	syscall.Sync() // no case pays for the writes of the one before
	return observe(ctx, cmd)
}

// observe runs a command. The kernel's account at exit would include its
// children, so the peak is read while it runs.
func observe(ctx context.Context, cmd *exec.Cmd) (s sample, err error) {
	var output host.Tail
	cmd.Stdout, cmd.Stderr = &output, &output
	start := time.Now()
	if err := cmd.Start(); err != nil {
		return s, err
	}
	done := make(chan error)
	go func() { done <- cmd.Wait() }()
	status := fmt.Sprintf("/proc/%d/status", cmd.Process.Pid)
	for tick := time.Tick(10 * time.Millisecond); ; {
		s.memory = max(s.memory, procBytes(status, "VmHWM"))
		select {
		case <-tick:
		case err := <-done:
			s.time = time.Since(start)
			if state := cmd.ProcessState; state != nil {
				s.cpu = state.UserTime() + state.SystemTime()
			}
			if err != nil && ctx.Err() == nil {
				return s, fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, output.String())
			}
			return s, context.Cause(ctx)
		}
	}
}

// procField returns the value of the first "key: value" line in a file of /proc, or "".
func procField(path, key string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if name, value, _ := strings.Cut(line, ":"); strings.TrimSpace(name) == key {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func procBytes(path, key string) int64 {
	var kib int64
	_, _ = fmt.Sscanf(procField(path, key), "%d kB", &kib)
	return kib << 10
}

func folderSize(dir string) (size int64, err error) {
	err = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() {
			size += info.Size()
		}
		return err
	})
	return size, err
}

// downloadClock runs while the archive answers any request for which it has to go upstream.
type downloadClock struct {
	dir  string
	next http.Handler

	mu      sync.Mutex
	running int
	since   time.Time
	total   time.Duration
}

func (c *downloadClock) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if _, err := os.Stat(filepath.Join(c.dir, r.URL.Path)); errors.Is(err, fs.ErrNotExist) {
		c.count(1)
		defer c.count(-1)
	}
	c.next.ServeHTTP(w, r)
}

func (c *downloadClock) elapsed() time.Duration { return c.count(0) }

func (c *downloadClock) count(change int) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if c.running > 0 {
		c.total += now.Sub(c.since)
	}
	c.running, c.since = c.running+change, now
	return c.total
}
