// Command nodekiln builds, tests, signs and publishes Cluster API node images for OpenStack.
package main

import (
	"context"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/nodekiln/nodekiln/internal/cli"
)

func main() {
	// The program itself takes half of the 100 MiB that a build may, so the heap has no room to double.
	debug.SetGCPercent(40)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	// The first signal starts the clean-up; a second ends the program at once.
	context.AfterFunc(ctx, stop)
	os.Exit(cli.Run(ctx, os.Args[1:], cli.Env{In: os.Stdin, Out: os.Stdout, Err: os.Stderr, Lookup: os.LookupEnv}))
}
