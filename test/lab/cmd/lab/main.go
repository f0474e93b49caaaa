// Command lab assembles, starts and stops nodekiln's test lab.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/check/smoke/qemu"
	"github.com/nodekiln/nodekiln/test/lab"
)

var errUsage = errors.New(`usage:
  lab assemble                build the mirror's contents, once
  lab assemble cilium         add Cilium to them
  lab assemble VERSION        build only what that Kubernetes needs, with Debian's containerd
  lab up DIR [VERSION]        start the mirror, Keystone and Glance; write DIR/env and DIR/versions.yaml;
                              WITH may name barbican, magnum, compute and capi; the last two need root
  lab down DIR                stop them
  lab snapshot -- COMMAND...  record what COMMAND reads from the OS archive, for tests`)

func main() {
	switch err := run(os.Args[1:]); {
	case errors.Is(err, errUsage):
		fmt.Fprintln(os.Stderr, err)
		os.Exit(2)
	case err != nil:
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx = progress.WithLines(ctx, os.Stderr)
	cache, err := lab.DefaultCache()
	if err != nil {
		return err
	}
	switch {
	case len(args) == 1 && args[0] == "assemble":
		return cache.Assemble(ctx, "")
	case len(args) == 2 && args[0] == "assemble" && args[1] == "cilium":
		return cache.AssembleCilium(ctx)
	case len(args) == 2 && args[0] == "assemble":
		return cache.Assemble(ctx, args[1])
	case len(args) == 1 && args[0] == "serve":
		return cache.Serve(ctx)
	case len(args) == 2 && args[0] == "mirror":
		return cache.StartMirror(ctx, args[1])
	case len(args) == 2 && args[0] == "up" && isFolderName(args[1]):
		return up(ctx, cache, args[1], "")
	case len(args) == 3 && args[0] == "up" && isFolderName(args[1]):
		return up(ctx, cache, args[1], args[2])
	case len(args) == 2 && args[0] == "down" && isFolderName(args[1]):
		return lab.Down(ctx, args[1])
	case len(args) > 2 && args[0] == "snapshot" && args[1] == "--":
		return cache.Snapshot(ctx, args[2], args[3:]...)
	}
	return errUsage
}

func isFolderName(arg string) bool { return arg != "" && arg[0] != '-' }

func up(ctx context.Context, cache lab.Cache, dir, version string) error {
	with, err := lab.ParseServices(os.Getenv("WITH"))
	if err != nil {
		return err
	}
	if err := os.Setenv("KERNEL_ARGS", strings.Join(qemu.EmulationArgs(), " ")); err != nil { // for scripts/compute-up
		return err
	}
	started, err := cache.Up(ctx, dir, version, with)
	if err != nil {
		return err
	}
	state := "is already running"
	if started {
		state = "is running"
	}
	use := "source " + filepath.Join(dir, "env")
	if compute := lab.Compute(dir); compute.Process() != "" {
		use = "run " + compute.Enter() + " [COMMAND...]"
	}
	progress.Infof(ctx, "the lab %s; to use it, %s", state, use)
	return nil
}
