package qemu

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
)

// Machines have starved if, within some window, they have gone without minLoss of CPU time, and have had less than
// minShare of what they asked for. A guest that hangs or idles asks for little, and so cannot starve.
// What a larger suite asks beyond enoughCores counts only as crowding, since it often passes on that many.
const (
	window      = time.Minute
	minLoss     = 15 * time.Second
	minShare    = 0.6
	enoughCores = 2

	readEvery = 5 * time.Second
)

// threadTime is how long threads have run, and how long they have waited for a core.
type threadTime struct{ ran, waited time.Duration }

// hostTime is the ticks in which the host's cores have worked, and those that its own hypervisor has withheld.
type hostTime struct{ busy, stolen int64 }

// reading is all that has been counted by one moment.
type reading struct {
	at time.Time
	threadTime
	hostTime
}

// supply is the CPU time that machines have had and wanted between two readings.
type supply struct{ span, had, wanted time.Duration }

func (r reading) since(start reading) supply {
	s := r.allSince(start)
	s.wanted = min(s.wanted, enoughCores*s.span)
	return s
}

func (r reading) allSince(start reading) supply {
	span, ran := r.at.Sub(start.at), r.ran-start.ran
	stolen := float64(r.stolen-start.stolen) / float64(max(1, r.busy+r.stolen-start.busy-start.stolen))
	return supply{span, time.Duration(float64(ran) * (1 - stolen)), ran + r.waited - start.waited}
}

func (s supply) loss() time.Duration { return s.wanted - s.had }

func (s supply) starves() bool {
	return s.loss() >= minLoss && s.had.Seconds() < minShare*s.wanted.Seconds()
}

// meter follows the virtual CPUs of a cluster's machines. The zero value is ready to use.
// On a host whose kernel keeps no such accounts, nothing ever starves.
type meter struct {
	mu      sync.Mutex
	threads map[string]threadTime // by their file in /proc; one that has ended keeps its last
	recent  []reading
	worst   supply // of those that starve
}

// follow takes readings of a machine's threads until done is closed.
func (m *meter) follow(pid int, threads []int, done <-chan struct{}) {
	m.mu.Lock()
	if m.threads == nil {
		m.threads = map[string]threadTime{}
	}
	for _, id := range threads {
		m.threads[fmt.Sprintf("/proc/%d/task/%d/schedstat", pid, id)] = threadTime{}
	}
	m.mu.Unlock()
	for tick := time.Tick(readEvery); ; {
		m.read()
		select {
		case <-tick:
		case <-done:
			return
		}
	}
}

// read takes a reading.
func (m *meter) read() {
	m.mu.Lock()
	defer m.mu.Unlock()
	stat, _ := os.ReadFile("/proc/stat")
	now := reading{at: time.Now(), hostTime: parseHostTime(string(stat))}
	for file := range m.threads {
		var t threadTime
		text, _ := os.ReadFile(file)
		if _, err := fmt.Sscan(string(text), &t.ran, &t.waited); err == nil {
			m.threads[file] = t
		}
		now.ran, now.waited = now.ran+m.threads[file].ran, now.waited+m.threads[file].waited
	}
	m.add(now)
}

// add keeps the newest reading that is too old, since a host can be so busy that we miss our own turn.
func (m *meter) add(now reading) {
	m.recent = append(m.recent, now)
	inWindow := slices.IndexFunc(m.recent, func(r reading) bool { return now.at.Sub(r.at) < window })
	m.recent = m.recent[max(0, inWindow-1):]
	for _, start := range m.recent {
		if s := now.since(start); s.starves() && s.loss() > m.worst.loss() {
			m.worst = s
		}
	}
}

func parseHostTime(stat string) hostTime {
	var user, nice, system, idle, iowait, irq, softirq, steal int64
	_, _ = fmt.Sscanf(stat, "cpu %d %d %d %d %d %d %d %d",
		&user, &nice, &system, &idle, &iowait, &irq, &softirq, &steal)
	return hostTime{user + nice + system + irq + softirq, steal}
}

func (m *meter) excuse() error {
	m.read()
	return m.judge()
}

func (m *meter) judge() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	s, why := m.worst, runner.ErrStarved
	if !s.starves() {
		s, why = m.recent[len(m.recent)-1].allSince(m.recent[0]), runner.ErrCrowded
	}
	if !s.starves() {
		return nil
	}
	return fmt.Errorf("%w: for %.0f s its machines had %.1f cores, where they needed %.1f", why,
		s.span.Seconds(), s.had.Seconds()/s.span.Seconds(), s.wanted.Seconds()/s.span.Seconds())
}
