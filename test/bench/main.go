// Command bench compares nodekiln with Debian's diskimage-builder at building, and with
// curl and the openstack client at syncing, and with its first release at the smoke test.
// It also measures how a channel grows, and prints Markdown.
//
// A missed target is a result, not an error: only a command that fails ends the run.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/nodekiln/nodekiln/internal/base/progress"
)

// options says which of the slow cases run.
type options struct {
	only                                       string
	smoke                                      smokeOptions
	peer, builds, convert, many, large, update bool
}

func main() {
	var o options
	flag.StringVar(&o.only, "only", "",
		"run only the cases of `part`: build, sync, channel or smoke; the flags -CASE are for build")
	o.smoke.define()
	flag.BoolVar(&o.peer, "peer", true, "build with diskimage-builder, through sudo unless you are root")
	flag.BoolVar(&o.builds, "nodekiln", true, "build with nodekiln; -convert, -many, -large and -update need this")
	flag.BoolVar(&o.convert, "convert", true, "compress one of nodekiln's disks with qemu-img, and check it")
	flag.BoolVar(&o.many, "many", true, "build 20 images against 2")
	flag.BoolVar(&o.large, "large", true, "build a 64 GiB disk with 2 GiB of random data")
	flag.BoolVar(&o.update, "update", true, "build 12 images after an OS update")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: go run ./test/bench [-only=build|sync|channel|smoke] [-CASE=false]...\n"+
			"It works in $TMPDIR, and needs about 15 GiB there; for sync alone, 5 GiB.")
		flag.PrintDefaults()
	}
	if flag.Parse(); flag.NArg() > 0 || !slices.Contains([]string{"", "build", "sync", "channel", "smoke"}, o.only) {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(o options) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP,
		syscall.SIGPIPE)
	defer stop()
	ctx = progress.WithLines(ctx, os.Stderr)
	for _, part := range []struct {
		name string
		run  func(context.Context) error
	}{
		{"build", func(ctx context.Context) error { return runBuilds(ctx, o) }},
		{"sync", runSync},
		{"channel", runChannel},
		{"smoke", o.smoke.run},
	} {
		if o.only != "" && o.only != part.name {
			continue
		}
		if err := part.run(ctx); err != nil {
			return err
		}
		fmt.Println()
	}
	return nil
}

func runBuilds(ctx context.Context, o options) (err error) {
	b, err := newBench(ctx, o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.close(ctx)) }()
	if err := progress.Step(ctx, "compile, lock and fetch", func() error { return b.prepare(ctx) }); err != nil {
		return err
	}
	machine := b.describeMachine(ctx, "python3-diskimage-builder", "debootstrap", "qemu-utils", "mmdebstrap",
		"e2fsprogs")
	if err := b.runCases(ctx); err != nil {
		return err
	}
	b.results.print(os.Stdout)
	fmt.Print("\n", machine)
	return nil
}
