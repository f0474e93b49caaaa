package smoke

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
)

// excuse says why a check's failure may not be the image's, if it may not.
func (c *cluster) excuse(ctx context.Context, check string, failure error) error {
	switch {
	case errors.Is(failure, runner.ErrNoAlgorithm):
		return fmt.Errorf("the image cannot be tested, for %w; let its sshd_config allow one that nodekiln offers",
			failure)
	case errors.Is(failure, runner.ErrImpostor):
		return failure
	}
	for _, m := range c.running() {
		place, ok := m.Machine.(runner.Excuser)
		if !ok {
			continue
		}
		why := place.Excuse(ctx) // which may read the console once more
		switch console := m.Console().String(); {
		case !errors.Is(why, runner.ErrStarved):
			// A machine that has crashed needs no other reason to be silent.
			if why != nil && consoleFault(console) == nil {
				return why
			}
		case errors.Is(why, runner.ErrCrowded) && !timedOut.MatchString(failure.Error()):
		case !isEvident(failure, console):
			return fmt.Errorf("%w\nsmoke check %q then ended with: %w\n"+
				"that may not be the image's fault, and is not recorded against it; "+
				"test again on idle cores, or with fewer --jobs", why, check, failure)
		}
	}
	return nil
}

// evidentError is a failure that no lack of time brings about, such as a wrong version.
type evidentError struct{ error }

func (e evidentError) Unwrap() error { return e.error }

func evident(err error) error { return evidentError{err} }

// timedOut matches a failure's text, since most timeouts are told by a program in the guest.
var timedOut = regexp.MustCompile(`(?i)timed out|timeout|deadline exceeded|gave up after`)

// gaveUpWaiting matches the symptoms that a sound machine shows too, if it is slow enough.
var gaveUpWaiting = regexp.MustCompile(
	`Gave up waiting for root|\(initramfs\) |(?i:emergency mode)|deadline exceeded|handshake timeout`)

// isEvident reports whether a failure stands even on a machine that has starved.
// Few do: its programs have deadlines of their own, at which they crash, or fail one another.
func isEvident(failure error, console string) bool {
	known, _ := errors.AsType[diagnosedError](failure)
	_, line := explain(slices.Concat(fatalSymptoms, logSymptoms), failure.Error()+"\n"+console)
	return errors.As(failure, new(evidentError)) || errors.Is(failure, runner.ErrPoweredOff) ||
		known.advice == notPrePulled || line != "" && !gaveUpWaiting.MatchString(line)
}
