package main

import (
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestASmokeTestMustBeQuickerAndNoSmaller(t *testing.T) {
	run := func(took time.Duration, dns artifact.Outcome) smokeResult {
		return smokeResult{sample{time: took}, []artifact.Check{{Name: "dns", Result: dns}}}
	}
	for missed, now := range []smokeResult{run(75, artifact.Passed), run(76, artifact.Passed), run(76, artifact.Skipped)} {
		var text strings.Builder
		printSmoke(&text, run(100, artifact.Passed), now)
		expect.Equal(t, "the targets missed", strings.Count(text.String(), "missed"), missed)
	}
}
