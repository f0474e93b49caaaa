// Command bench builds the same content with nodekiln and with Debian's
// diskimage-builder, and prints how they compare, as Markdown.
//
// A missed target is a result, not an error: only a build that fails ends the run.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/nodekiln/nodekiln/internal/progress"
)

// options says which of the slow cases run.
type options struct{ peer, builds, convert, many, large bool }

func main() {
	var o options
	flag.BoolVar(&o.peer, "peer", true, "build with diskimage-builder, through sudo unless you are root")
	flag.BoolVar(&o.builds, "nodekiln", true, "build with nodekiln; -convert, -many and -large need this")
	flag.BoolVar(&o.convert, "convert", true, "compress nodekiln's disks with qemu-img, and check them")
	flag.BoolVar(&o.many, "many", true, "build 20 images against 2")
	flag.BoolVar(&o.large, "large", true, "build a 64 GiB disk with 2 GiB of random data")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: go run ./test/bench [-CASE=false]...\nIt works in $TMPDIR, and needs about 15 GiB there.")
		flag.PrintDefaults()
	}
	if flag.Parse(); flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(o options) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()
	ctx = progress.WithLines(ctx, os.Stderr)
	b, err := newBench(ctx, o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.close(ctx)) }()
	if err := progress.Step(ctx, "compile, lock and fetch", func() error { return b.prepare(ctx) }); err != nil {
		return err
	}
	machine := b.describeMachine(ctx)
	if err := b.runCases(ctx); err != nil {
		return err
	}
	b.results.print(os.Stdout)
	fmt.Print("\n", machine)
	return nil
}
