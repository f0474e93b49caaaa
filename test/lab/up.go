package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

const (
	mirrorFolder    = "lab-mirror"
	openstackFolder = "lab-openstack"
	startAgain      = "stop it with `make lab-down`, which deletes its images, and start it again"
	signature       = "# Written by the nodekiln lab."
	envHeader       = signature + " Source this file.\n"
)

// Up assembles the lab, as Assemble does, and starts, in dir, those of its servers that do not run.
// It reports whether it started any. The mirror is this same program, run with
// the argument "serve", which must call Serve.
func (c Cache) Up(ctx context.Context, dir, version string, with Services) (started bool, err error) {
	if dir, err = filepath.Abs(dir); err != nil {
		return false, err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return false, err
	}
	unlock, err := lock(ctx, dir)
	if err != nil {
		return false, err
	}
	defer unlock()
	compute, env := Compute(dir), filepath.Join(dir, "env")
	for _, file := range []string{env, compute.Enter()} {
		if exists(file) && !isOurs(file) {
			return false, fmt.Errorf("%s is not the lab's; move it, or choose another folder", file)
		}
	}
	for _, service := range with {
		if has, runs := running(dir); runs && !has.has(service) {
			return false, fmt.Errorf("the lab is running without %s; %s", service, startAgain)
		}
	}
	if err := c.Assemble(ctx, version); err != nil {
		return false, err
	}

	var settings string
	mirror := filepath.Join(dir, mirrorFolder)
	startMirror := func() error { return c.StartMirror(ctx, mirror) }
	if with.has("compute") || compute.runs() {
		started, settings, err = c.upCompute(ctx, compute, with)
		startMirror = func() error { return c.startMirrorInside(ctx, compute, mirror) }
	} else {
		started, settings, err = upOpenStack(ctx, dir)
	}
	if err != nil {
		return false, err
	}
	if !c.mirrorRuns(mirror) {
		started = true
		if err := startMirror(); err != nil {
			return false, fmt.Errorf("start the mirror: %w", err)
		}
	}
	if err := writeCatalog(ctx, filepath.Join(dir, "versions.yaml"), version); err != nil {
		return false, err
	}
	return started, artifact.WriteFile(env, []byte(envHeader+
		export("NODEKILN_MIRROR", "http://"+read(filepath.Join(mirror, "address")))+settings))
}

// Down stops the lab in dir and removes its servers' state. All other files stay.
func Down(ctx context.Context, dir string) error {
	if !exists(dir) {
		return nil
	}
	unlock, err := lock(ctx, dir)
	if err != nil {
		return err
	}
	defer unlock()
	return stopAll(ctx, dir)
}

func lock(ctx context.Context, dir string) (unlock func(), err error) {
	if exists(Compute(dir).File("")) && os.Geteuid() != 0 {
		return nil, errNeedsRoot
	}
	return scratch.Lock(ctx, dir, patience)
}

func stopAll(ctx context.Context, dir string) (err error) {
	for _, file := range []string{filepath.Join(dir, "env"), Compute(dir).Enter()} {
		if isOurs(file) {
			err = errors.Join(err, os.Remove(file))
		}
	}
	return errors.Join(err, dismantle(filepath.Join(dir, mirrorFolder)), dismantle(filepath.Join(dir, openstackFolder)),
		Compute(dir).stop(ctx))
}

func isOurs(file string) bool { return strings.Contains(read(file), signature) }

// running returns the services of the lab in dir, if it runs.
func running(dir string) (has Services, runs bool) {
	compute, openstack := Compute(dir), filepath.Join(dir, openstackFolder)
	if compute.runs() {
		return strings.Fields(read(compute.File("ready"))), true
	}
	for _, service := range []string{"barbican", "magnum"} {
		if daemon(filepath.Join(openstack, service+".pid")).running() {
			has = append(has, service)
		}
	}
	return has, openstackRuns(openstack)
}

// upOpenStack starts Keystone and Glance unless they run, and returns their settings as lines for a shell.
func upOpenStack(ctx context.Context, dir string) (started bool, env string, err error) {
	openstack := filepath.Join(dir, openstackFolder)
	if exists(Compute(dir).File("")) { // the remains of another kind of lab
		if err := stopAll(ctx, dir); err != nil {
			return false, "", err
		}
	}
	if started = !openstackRuns(openstack); started {
		err = progress.Step(ctx, "start Keystone and Glance", func() error { return startOpenStack(ctx, openstack) })
	}
	return started, export("OS_CLIENT_CONFIG_FILE", filepath.Join(openstack, "clouds.yaml")), err
}

func openstackRuns(dir string) bool {
	return exists(filepath.Join(dir, "ready")) &&
		daemon(filepath.Join(dir, "keystone.pid")).running() && daemon(filepath.Join(dir, "glance.pid")).running()
}

func startOpenStack(ctx context.Context, dir string) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	script, err := findScript(ctx, "openstack-up")
	if err != nil {
		return err
	}
	if err := host.Require(
		host.Program{Name: "keystone-manage", Package: "python3-keystone python3-glance"}); err != nil {
		return err
	}
	if err := dismantle(dir); err != nil {
		return err
	}
	if err := host.Run(ctx, host.Command(ctx, script, dir)); err != nil {
		if ctx.Err() != nil { // the script was killed, so it could not stop its servers
			return errors.Join(err, dismantle(dir))
		}
		return err
	}
	return artifact.WriteFile(filepath.Join(dir, "ready"), nil)
}

func findScript(ctx context.Context, name string) (string, error) {
	goMod, err := host.Output(ctx, host.Command(ctx, "go", "env", "GOMOD"))
	if err != nil {
		return "", err
	}
	script := filepath.Join(filepath.Dir(strings.TrimSpace(string(goMod))), "scripts", name)
	if !exists(script) {
		return "", fmt.Errorf("scripts/%s not found; run this inside a checkout of nodekiln", name)
	}
	return script, nil
}

// inventory lists the folders to serve: a mirror that started with others is out of date.
func (c Cache) inventory() string {
	var list strings.Builder
	for _, p := range contents() {
		fmt.Fprintln(&list, c.dir(p))
	}
	return list.String()
}

func (c Cache) mirrorRuns(dir string) bool {
	return daemon(filepath.Join(dir, "mirror.pid")).running() && read(filepath.Join(dir, "parts")) == c.inventory()
}

// StartMirror starts the mirror in this process's network, with its state in dir.
func (c Cache) StartMirror(ctx context.Context, dir string) error {
	const anyPort = "127.0.0.1:0"
	previous := read(filepath.Join(dir, "address")) // shells that sourced env still use it
	if err := dismantle(dir); err != nil {
		return err
	}
	var config net.ListenConfig
	listener, err := config.Listen(ctx, "tcp", cmp.Or(previous, anyPort))
	if err != nil {
		if listener, err = config.Listen(ctx, "tcp", anyPort); err != nil {
			return err
		}
	}
	defer listener.Close()
	socket, err := listener.(*net.TCPListener).File()
	if err != nil {
		return err
	}
	defer socket.Close()
	if err := errors.Join(
		artifact.WriteFile(filepath.Join(dir, "address"), []byte(listener.Addr().String())),
		artifact.WriteFile(filepath.Join(dir, "parts"), []byte(c.inventory())),
	); err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(dir, "mirror.log"))
	if err != nil {
		return err
	}
	defer log.Close()

	// The socket already listens, so there is no start-up to wait for.
	cmd := exec.CommandContext(context.WithoutCancel(ctx), "/proc/self/exe", "serve")
	cmd.Args[0] = "nodekiln-lab"
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = dir, log, log, []*os.File{socket}
	cmd.Env = append(os.Environ(), "NODEKILN_LAB_CACHE="+string(c))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "mirror.pid"), []byte(strconv.Itoa(cmd.Process.Pid)), 0o644); err != nil {
		return errors.Join(err, cmd.Process.Kill())
	}
	return nil
}

// Serve runs the mirror on the socket that Up hands down, until ctx ends. It serves each part once that is assembled.
func (c Cache) Serve(ctx context.Context) error {
	listener, err := net.FileListener(os.NewFile(3, "socket"))
	if err != nil {
		return fmt.Errorf("only `lab up` starts the mirror: %w", err)
	}
	server := &http.Server{Handler: c.folders(), ReadHeaderTimeout: time.Minute}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func writeCatalog(ctx context.Context, path, version string) error {
	_, catalog, err := contentsFor(version)
	if err != nil {
		return err
	}
	if !exists(path) {
		return artifact.WriteFile(path, []byte(catalog))
	}
	if read(path) != catalog {
		progress.Warnf(ctx, "keeping %s, which differs from the lab's catalog; delete it to get that back", path)
	}
	return nil
}

func export(name, value string) string {
	return "export " + name + "=" + host.Quote(value) + "\n"
}

// read returns a small file's text, or nothing if it cannot be read.
func read(path string) string {
	text, _ := os.ReadFile(path)
	return string(text)
}
