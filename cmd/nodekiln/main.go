// Command nodekiln builds, tests, signs and publishes Cluster API node images for OpenStack.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/nodekiln/nodekiln/internal/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	// The first signal starts the clean-up; a second ends the program at once.
	context.AfterFunc(ctx, stop)
	os.Exit(cli.Run(ctx, os.Args[1:], cli.Env{In: os.Stdin, Out: os.Stdout, Err: os.Stderr, Lookup: os.LookupEnv}))
}
