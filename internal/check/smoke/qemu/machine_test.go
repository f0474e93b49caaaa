package qemu

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
)

// blankDisk returns a work folder with an awkward name, and a machine with nothing to boot.
func blankDisk(t *testing.T) (string, Spec) {
	t.Helper()
	need.Met(t, Require(hardware{}))
	base := filepath.Join(t.TempDir(), "a,b c:d")
	work, disk := filepath.Join(base, "work"), filepath.Join(base, "disk.raw")
	if err := os.MkdirAll(work, 0o700); err != nil {
		t.Fatal(err)
	}
	write(t, disk, make([]byte, 1<<20))
	return work, Spec{Disk: disk, Format: "raw", MemoryMiB: 128, CPUs: 1}
}

func assertEmpty(t *testing.T, dir string) {
	t.Helper()
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

func TestMachineRunsUntilCancelled(t *testing.T) {
	for _, level := range []string{"x86-64-v1", "x86-64-v2", "x86-64-v3"} {
		t.Run(level, func(t *testing.T) {
			work, spec := blankDisk(t)
			spec.CPU, _ = BaselineCPU(level, TCG)
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			started, err := Start(ctx, work, spec)
			if err != nil {
				t.Fatal(err)
			}
			m := &runner.Guest{Machine: started}
			defer m.Stop()
			if _, err := m.WaitConsole(ctx, regexp.MustCompile("No bootable device")); err != nil {
				t.Fatalf("%v; console:\n%s", err, m.Console())
			}
			if _, err := m.Run(ctx, "true"); !errors.Is(err, runner.ErrNotConnected) {
				t.Errorf("Run before Connect: got %v", err)
			}
			conn, err := m.DialSSH(ctx)
			if err != nil {
				t.Fatalf("QEMU %s does not listen: %v", m.Conditions().QEMU, err)
			}
			conn.Close()

			cancel()
			<-started.(*machine).gone
			if !errors.Is(m.Err(), context.Canceled) {
				t.Errorf("ended with %v", m.Err())
			}
			assertEmpty(t, work)
		})
	}
}

func TestStartReportsWhatQEMUSays(t *testing.T) {
	work, spec := blankDisk(t)
	spec.CPU = "no-such-model"
	if _, err := Start(t.Context(), work, spec); err == nil || !strings.Contains(err.Error(), "no-such-model") || errors.Is(err, errKVM) {
		t.Errorf("got %v", err)
	}
	assertEmpty(t, work)
}

func TestFullHostDiskIsNoticed(t *testing.T) {
	for events, want := range map[string]bool{
		`{"event": "RESET", "data": {"guest": true}} {"event": "BLOCK_IO_ERROR", "data": {"nospace": true}}`: true,
		`{"event": "BLOCK_IO_ERROR", "data": {"nospace": false}}`:                                            false,
	} {
		if got := (monitor{out: json.NewDecoder(strings.NewReader(events))}).diskFilled(); got != want {
			t.Errorf("%s: got %v", events, got)
		}
	}
}

func TestGatewaysSeeOnlyTheirOwnGuest(t *testing.T) {
	var n network
	plug := func() (guest, gateway *os.File) {
		ends, err := n.plug(0, nil)
		expect.OK(t, err)
		for _, end := range ends {
			expect.OK(t, end.SetDeadline(time.Now().Add(time.Minute)))
			t.Cleanup(func() { end.Close() })
		}
		return ends[0], ends[1]
	}
	frame := func(destination, text string) []byte {
		body := destination + strings.Repeat(".", minFrame) + text
		return append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...)
	}
	send := func(from *os.File, frames ...[]byte) {
		_, err := from.Write(slices.Concat(frames...))
		expect.OK(t, err)
	}
	receives := func(end *os.File, frames ...[]byte) {
		t.Helper()
		got := make([]byte, len(slices.Concat(frames...)))
		_, err := io.ReadFull(end, got)
		expect.OK(t, err)
		expect.Equal(t, "the frames", got, slices.Concat(frames...))
	}
	a, gatewayA := plug()
	b, gatewayB := plug()
	stalled, _ := plug()
	peer, up, all := frame("\xfa\x16", "peer"), frame(gatewayPrefix, "up"), frame("\xff\xff", "all")

	send(a, peer, make([]byte, lengthSize), up, all)
	receives(gatewayA, up, all)
	receives(b, peer, all)
	send(gatewayB, peer)
	receives(b, peer)
	own := frame(gatewayPrefix, "own")
	send(b, own, all)
	receives(gatewayB, own, all)
	receives(a, all)

	// Neither a guest that does not read nor one that has gone holds the others up.
	big := frame("\xfa\x16", strings.Repeat("x", 1300))
	for i := range 3000 {
		if i == 2500 {
			stalled.Close()
		}
		send(a, big)
		receives(b, big)
	}
}

func TestMachineOnANetworkHasNoWayOut(t *testing.T) {
	line := strings.Join(Spec{seat: 2}.arguments(files{}), " ")
	if strings.Count(line, "-netdev user") != 1 || !strings.Contains(line, "user,id=gateway,restrict=on") || !strings.Contains(line, "-10.0.2.17:22") {
		t.Errorf("got %s", line)
	}
}
