package qemu

import (
	"context"
	"errors"
	"regexp"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestStarvingIsToldFromIdlingAndFromHardWork(t *testing.T) {
	// A phase is in cores: those that ran and those that waited, and the share that the host's hypervisor took.
	type phase struct {
		seconds             int
		ran, waited, stolen float64
	}
	for name, c := range map[string]struct {
		phases  []phase
		starved bool
	}{
		"idle cores":                    {[]phase{{300, 1.9, 0.1, 0}}, false},
		"one rival on two cores":        {[]phase{{300, 1.33, 0.67, 0}}, false},
		"three CPUs on two idle cores":  {[]phase{{300, 1.9, 1.1, 0}}, false},
		"six CPUs on two idle cores":    {[]phase{{300, 1.9, 4.1, 0}}, false},
		"a hung guest on a busy host":   {[]phase{{300, 0.03, 0.15, 0}}, false},
		"a short burst of other work":   {[]phase{{60, 1.9, 0, 0}, {8, 0.4, 1.6, 0}, {60, 1.9, 0, 0}}, false},
		"four rivals":                   {[]phase{{30, 0.67, 1.33, 0}}, true},
		"one CPU on half a core":        {[]phase{{60, 0.5, 0.5, 0}}, true},
		"a busy hypervisor":             {[]phase{{60, 2, 0, 0.6}}, true},
		"a unit that timed out earlier": {[]phase{{90, 0.2, 1.8, 0}, {900, 1.9, 0, 0}}, true},
	} {
		var m meter
		now := reading{at: time.Now()}
		m.add(now)
		for _, p := range c.phases {
			for range p.seconds {
				now.at = now.at.Add(time.Second)
				now.ran += time.Duration(p.ran * 1e9)
				now.waited += time.Duration(p.waited * 1e9)
				now.busy, now.stolen = now.busy+int64(200*(1-p.stolen)), now.stolen+int64(200*p.stolen)
				m.add(now)
			}
		}
		expect.Equal(t, name, m.worst.starves(), c.starved)
		expect.Equal(t, name+": crowded", errors.Is(m.judge(), runner.ErrCrowded), name == "six CPUs on two idle cores")
		expect.Equal(t, name+": few readings are kept", len(m.recent) <= 62, true)
	}
}

func TestStealTimeIsRead(t *testing.T) {
	got := parseHostTime("cpu  37831 1 12256 15289 746 2 230 158 7 0\ncpu0 1 1 1 1 1 1 1 1 1 1\n")
	expect.Equal(t, "the ticks", got, hostTime{busy: 50320, stolen: 158})
}

func TestARealMachineIsMetered(t *testing.T) {
	work, spec := blankDisk(t)
	spec.CPUs, spec.meter = 2, new(meter)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	m, err := Start(ctx, work, spec)
	expect.OK(t, err)
	defer m.Stop()
	_, err = m.Console().Wait(ctx, regexp.MustCompile("No bootable device"))
	expect.OK(t, err)
	ran := func() time.Duration {
		spec.meter.read()
		spec.meter.mu.Lock()
		defer spec.meter.mu.Unlock()
		expect.Equal(t, "the threads", len(spec.meter.threads), 2)
		return spec.meter.recent[len(spec.meter.recent)-1].ran
	}
	running := ran()
	m.Stop()
	if ended := ran(); running == 0 || ended < running {
		t.Errorf("its CPUs have run for %s, and once it has ended, for %s", running, ended)
	}
}
