// Package qemu boots a throw-away copy of a disk in QEMU, on hardware like Nova's
// and with no way out to any network.
package qemu

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// The accelerators.
const (
	Auto = "auto"
	KVM  = "kvm"
	TCG  = runner.Emulated
)

// local is the runner: QEMU on this host.
type local struct {
	accel     string // KVM or TCG
	automatic bool   // TCG may follow KVM
	noKVM     error  // why KVM, which was asked for, is not usable
}

// New returns the runner for Auto, which is the default, KVM or TCG.
func New(accel string) (runner.Runner, error) {
	accel = cmp.Or(accel, Auto)
	r := local{accel: KVM, automatic: accel == Auto}
	if accel == TCG {
		r.accel = TCG
	} else if err := usableKVM("/dev/kvm", "/proc/cpuinfo"); err != nil && r.automatic {
		r.accel = TCG
	} else if err != nil {
		r.noKVM = fmt.Errorf("KVM is not usable here: %w; use the accelerator tcg or auto", err)
	}
	return r, oneOf("accelerator", accel, Auto, KVM, TCG)
}

func (r local) Preflight(firmware string) error {
	return errors.Join(Require(artifact.Hardware{Firmware: firmware}), r.noKVM)
}

func (local) CanBoot(h artifact.Hardware) error {
	if err := checkHardware(h); err != nil {
		return fmt.Errorf("the image cannot be booted as its properties ask: %w", err)
	}
	return Require(h)
}

func (r local) CanRun(baseline string) error {
	_, err := BaselineCPU(baseline, r.accel)
	return err
}

func (r local) Fallback(ctx context.Context, err error) runner.Runner {
	if !errors.Is(err, errKVM) || !r.automatic {
		return nil
	}
	progress.Warnf(ctx, "starting again under emulation: %v", err)
	return local{accel: TCG}
}

func (r local) Start(ctx context.Context, plan runner.Plan) (runner.Cluster, error) {
	return &cluster{life: ctx, dir: plan.Dir, accel: r.accel}, nil
}

// cluster is the machines on one network.
type cluster struct {
	life       context.Context
	dir, accel string
	network    network
	meter      meter
	machines   []runner.Machine
}

func (c *cluster) Info() runner.Info {
	info := runner.Info{Accelerator: c.accel, Endpoint: "10.0.2.100", NameServer: "10.0.2.3", Network: new(lan)}
	for seat := range seats {
		info.Addresses = append(info.Addresses, address(seat).String())
	}
	return info
}

func (c *cluster) Add(s runner.MachineSpec) (runner.Machine, error) {
	cpu, err := BaselineCPU(s.From.CPU, c.accel)
	if err != nil {
		return nil, err
	}
	spec := Spec{
		Disk: s.From.Disk, Format: s.From.Format, DiskSize: s.DiskSize, Hardware: s.Hardware, Accel: c.accel, CPU: cpu,
		network: &c.network, meter: &c.meter, seat: len(c.machines), Hostname: s.Hostname, UserData: s.UserData,
		MetadataService: s.MetadataService, Static: s.Static,
	}
	if !s.ControlPlane {
		spec.CPUs, spec.MemoryMiB = 1, 1536
	}
	spec.fit(s)
	if c.accel != KVM {
		spec.KernelArgs = EmulationArgs()
		if s.Idle {
			spec.KernelArgs = append(spec.KernelArgs, idleArgs...)
		}
	}
	m, err := Start(c.life, c.dir, spec)
	if err == nil {
		c.machines = append(c.machines, m)
	}
	return m, err
}

func (c *cluster) Close() {
	for _, m := range c.machines {
		m.Stop()
	}
}

// BaselineCPU returns a CPU model with exactly the instructions of an x86-64 level.
func BaselineCPU(level, accel string) (string, error) {
	// Named models have more than their level, and Intel's turn on costly mitigations.
	const (
		v1 = "qemu64,-pni,-cx16,-lahf-lm"
		v2 = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt"
		// With xsave but not xsaveopt, an emulated kernel hangs.
		v3 = v2 + ",+avx,+avx2,+bmi1,+bmi2,+f16c,+fma,+abm,+movbe,+xsave,+xsaveopt"
		v4 = v3 + ",+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
	)
	model, known := map[string]string{"x86-64-v1": v1, "x86-64-v2": v2, "x86-64-v3": v3, "x86-64-v4": v4}[level]
	switch {
	case !known:
		return "", fmt.Errorf("unknown CPU baseline %q; use x86-64-v1 to x86-64-v4", level)
	case model == v4 && accel != KVM:
		return "", fmt.Errorf("%w, %s: QEMU cannot emulate AVX-512", runner.ErrNoBaseline, level)
	}
	return model, nil
}

var virtualisation = regexp.MustCompile(`(?m)^flags\s*:.* (vmx|svm)( |$)`)

// usableKVM asks the CPU too: some sandboxes have a device that opens and runs nothing.
func usableKVM(device, cpuinfo string) error {
	f, err := os.OpenFile(device, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	f.Close()
	info, err := os.ReadFile(cpuinfo)
	if err == nil && !virtualisation.Match(info) {
		return errors.New("the CPU has neither vmx nor svm")
	}
	return err
}

// Why a machine ended, beside runner.ErrPoweredOff.
var (
	errKVM     = errors.New("KVM failed")
	errStopped = errors.New("the machine was stopped")
)

// machine is a QEMU process.
type machine struct {
	console    runner.Console
	conditions artifact.Conditions
	life       context.Context
	end        context.CancelCauseFunc
	gone       chan struct{} // closed once QEMU and its files are
	sshAddress string
	pid        int
	meter      *meter
}

func (m *machine) Context() context.Context        { return m.life }
func (m *machine) Console() *runner.Console        { return &m.console }
func (m *machine) Conditions() artifact.Conditions { return m.conditions }
func (m *machine) Excuse(context.Context) error    { return m.meter.excuse() }

func (m *machine) DialSSH(ctx context.Context) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", m.sshAddress)
}

func (m *machine) Stop() {
	m.end(errStopped)
	<-m.gone
}

// Start boots a machine that keeps its files in a new folder under dir.
// It runs until ctx ends. Either way the caller must Stop it.
func Start(ctx context.Context, dir string, spec Spec) (runner.Machine, error) {
	if err := spec.validate(); err != nil {
		return nil, err
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if dir, err = os.MkdirTemp(dir, "vm-"); err != nil {
		return nil, err
	}
	spec.id = uuid.New()
	m := &machine{gone: make(chan struct{}), conditions: artifact.Conditions{
		Accelerator: spec.Accel, CPUModel: spec.CPU, KernelArgs: spec.KernelArgs, Hardware: spec.Settled(),
	}}
	m.meter = cmp.Or(spec.meter, new(meter))
	m.life, m.end = context.WithCancelCause(ctx)
	control, err := m.launch(dir, spec)
	if err != nil {
		m.end(err)
		os.RemoveAll(dir)
		return nil, err
	}
	if err := m.attach(control); err != nil {
		m.Stop()
		if spec.Accel == KVM && ctx.Err() == nil {
			err = fmt.Errorf("%w: %w", errKVM, err)
		}
		return nil, err
	}
	go func() {
		if control.diskFilled() {
			m.end(fmt.Errorf("no space is left for the machine's disk in %s", dir))
		}
	}()
	return m, nil
}

var kvmFailure = regexp.MustCompile(`KVM internal error|KVM: entry failed|kvm run failed`)

// launch starts QEMU, and sees to it that dir goes when QEMU does.
func (m *machine) launch(dir string, spec Spec) (monitor, error) {
	paths, err := spec.prepare(m.life, dir)
	if err != nil {
		return monitor{}, err
	}
	serial, serialEnd, err := os.Pipe()
	if err != nil {
		return monitor{}, err
	}
	defer serialEnd.Close()
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		defer serial.Close()
		_, _ = io.Copy(&m.console, serial) // ends when QEMU does
	}()

	var stderr runner.Console
	cmd := host.Command(m.life, qemu, spec.arguments(paths)...)
	cables, err := cmp.Or(spec.network, &network{}).plug(spec.seat, spec.served())
	if err != nil {
		return monitor{}, err
	}
	for _, cable := range cables {
		defer cable.Close()
	}
	cmd.ExtraFiles, cmd.Stderr = append([]*os.File{serialEnd}, cables...), &stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return monitor{}, err
	}
	if err := cmd.Start(); err != nil {
		return monitor{}, err
	}
	m.pid = cmd.Process.Pid
	go func() {
		// After such an error QEMU stays, with the guest paused.
		if line, err := stderr.Wait(m.life, kvmFailure); err == nil {
			m.end(fmt.Errorf("%w: %s", errKVM, line))
		}
	}()
	go func() {
		defer close(m.gone)
		err := cmd.Wait()
		<-drained
		m.end(exitReason(err, strings.TrimSpace(stderr.String())))
		os.RemoveAll(dir)
	}()
	return monitor{in, json.NewDecoder(out)}, nil
}

func exitReason(exit error, stderr string) error {
	switch {
	case kvmFailure.MatchString(stderr):
		return fmt.Errorf("%w: %s", errKVM, stderr)
	case exit != nil:
		return fmt.Errorf("%s: %w\n%s", qemu, exit, stderr)
	case strings.Contains(stderr, "terminating on signal"): // for which QEMU exits with 0
		return errors.New(stderr)
	}
	return runner.ErrPoweredOff
}

// attach waits until QEMU has built the machine.
func (m *machine) attach(control monitor) (err error) {
	deadline := time.AfterFunc(2*time.Minute, func() { m.end(errors.New("QEMU did not start within 2 minutes")) })
	defer deadline.Stop()
	if m.conditions.QEMU, err = control.greet(); err == nil {
		m.sshAddress, err = control.sshAddress()
	}
	if err == nil {
		var threads []int
		threads, err = control.cpuThreads()
		go m.meter.follow(m.pid, threads, m.life.Done())
	}
	if err != nil {
		// If QEMU is on its way out, what it says is worth more than a broken pipe.
		select {
		case <-m.life.Done():
			return context.Cause(m.life)
		case <-time.After(5 * time.Second):
		}
	}
	return err
}

// monitor speaks QMP, QEMU's control protocol.
type monitor struct {
	in  io.Writer
	out *json.Decoder
}

type message struct {
	QMP struct {
		Version struct {
			QEMU struct{ Major, Minor, Micro int }
		}
	}
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ NoSpace bool }
}

// greet opens the session and returns QEMU's version.
func (m monitor) greet() (string, error) {
	var hello message
	if err := m.out.Decode(&hello); err != nil {
		return "", err
	}
	_, err := call[struct{}](m, `{"execute": "qmp_capabilities"}`)
	v := hello.QMP.Version.QEMU
	return fmt.Sprintf("%d.%d.%d", v.Major, v.Minor, v.Micro), err
}

var forwardedSSH = regexp.MustCompile(`HOST_FORWARD\]\s+\d+\s+127\.0\.0\.1\s+(\d+)\s+\S+\s+22\s`)

// sshAddress asks which port of the host leads to the guest's SSH server.
func (m monitor) sshAddress() (string, error) {
	table, err := call[string](m, `{"execute": "human-monitor-command", "arguments": {"command-line": "info usernet"}}`)
	if err != nil {
		return "", err
	}
	port := forwardedSSH.FindStringSubmatch(table)
	if port == nil {
		return "", fmt.Errorf("QEMU forwards no port for SSH: %s", table)
	}
	return "127.0.0.1:" + port[1], nil
}

// cpuThreads asks which of the host's threads are the guest's CPUs.
func (m monitor) cpuThreads() ([]int, error) {
	type cpu struct {
		Thread int `json:"thread-id"`
	}
	cpus, err := call[[]cpu](m, `{"execute": "query-cpus-fast"}`)
	return slice.Map(cpus, func(c cpu) int { return c.Thread }), err
}

func call[T any](m monitor, command string) (result T, err error) {
	_, err = fmt.Fprintln(m.in, command)
	var answer message
	for err == nil && answer.Return == nil {
		if err = m.out.Decode(&answer); answer.Error != nil {
			err = errors.New(answer.Error.Desc)
		}
	}
	if err == nil {
		err = json.Unmarshal(answer.Return, &result)
	}
	return result, err
}

// diskFilled reads events until QEMU ends, or pauses the guest for lack of space on the host.
func (m monitor) diskFilled() bool {
	for {
		var event message
		if m.out.Decode(&event) != nil {
			return false
		}
		if event.Event == "BLOCK_IO_ERROR" && event.Data.NoSpace {
			return true
		}
	}
}
