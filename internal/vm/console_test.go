package vm

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestConsoleMatchesAcrossWritesAndColours(t *testing.T) {
	var c Console
	go func() {
		for _, b := range []byte("\x1bc\x1b[?7l[\x1b[0;32m  OK  \x1b[0m] Started\r\n\x1b]104\anode login: ") {
			fmt.Fprintf(&c, "%c", b)
		}
	}()
	if line, err := c.Wait(t.Context(), 0, regexp.MustCompile(`login: `)); err != nil || line != "node login: " {
		t.Fatalf("got %q, %v", line, err)
	}
	if got := c.String(); got != "[  OK  ] Started\nnode login: " {
		t.Errorf("got %q", got)
	}
}

func TestConsoleWaitsFromAMark(t *testing.T) {
	var c Console
	fmt.Fprintln(&c, "boot 1")
	mark, boot := c.Mark(), regexp.MustCompile(`boot \d`)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if line, err := c.Wait(ended, mark, boot); !errors.Is(err, context.Canceled) {
		t.Errorf("got %q, %v", line, err)
	}
	fmt.Fprintln(&c, "boot 2")
	if line, _ := c.Wait(ended, mark, boot); line != "boot 2" {
		t.Errorf("got %q", line)
	}
}

func TestFloodedConsoleKeepsItsEnd(t *testing.T) {
	var c Console
	fmt.Fprint(&c, "first\n", strings.Repeat("\n", maxLines), strings.Repeat("x", 1<<20), "\nlast\n")
	if got := c.String(); len(got) > maxLines+maxLineSize+10 || strings.Contains(got, "first") || !strings.HasSuffix(got, "x\nlast\n") {
		t.Errorf("kept %d bytes", len(got))
	}
	if c.Mark() != maxLines+3 {
		t.Errorf("at line %d", c.Mark())
	}
}

func FuzzConsole(f *testing.F) {
	f.Add("a\x1b[1mb\r\n\xff", 3)
	f.Fuzz(func(t *testing.T, text string, cut int) {
		cut = min(max(cut, 0), len(text))
		var whole, pieces Console
		fmt.Fprint(&whole, text)
		fmt.Fprint(&pieces, text[:cut])
		fmt.Fprint(&pieces, text[cut:])
		if got := pieces.String(); got != whole.String() || !utf8.ValidString(got) || strings.Contains(got, "\x1b") {
			t.Errorf("got %q, and %q from one write", got, whole.String())
		}
	})
}
