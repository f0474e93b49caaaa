package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"
)

// results has a nil for each case that was skipped.
type results struct {
	peer, cold, release, variant, unchanged *sample
	convert, floor, update, refreshed       *sample
	few, many, large                        *sample
	peerDownloads                           time.Duration
}

func (r results) print(w io.Writer) {
	r.printSamples(w)
	fmt.Fprintln(w)
	printTargets(w, r.targets())
	fmt.Fprintf(w, "\nThe short cases are medians of three, on Debian 12 with Kubernetes %s; the new release is %s. "+
		"Peak memory is VmHWM of the process itself, read every 10 ms.\n", release, otherRelease)
	if r.peer != nil {
		fmt.Fprintf(w, "diskimage-builder works on a tmpfs, and makes no boot loader or checksum. "+
			"Its time leaves out %s of downloads.\n", seconds(r.peerDownloads))
	}
	if r.peer != nil && r.update != nil {
		fmt.Fprintf(w, "Its one run stands for each of %d, as it keeps nothing between runs but downloads.\n",
			afterUpdate)
	}
	if r.convert != nil {
		fmt.Fprintln(w, "nodekiln's disk passes `qemu-img check`, and `qemu-img compare` with the converted one.")
	}
}

func (r results) printSamples(w io.Writer) {
	row(w, "Case", "Time", "CPU", "File", "Peak memory", "Cache growth")
	row(w, "---", "--:", "--:", "--:", "--:", "--:")
	for _, c := range []struct {
		title string
		*sample
		ours bool
	}{
		{"diskimage-builder", r.peer, false},
		{"nodekiln, nothing cached but downloads", r.cold, true},
		{"nodekiln, a new release on the cached OS", r.release, true},
		{"nodekiln, another variant on the cached OS", r.variant, true},
		{"nodekiln, a known release on a refreshed OS", r.refreshed, true},
		{fmt.Sprintf("nodekiln, %d images after an OS update, OS included", afterUpdate), r.update, true},
		{"nodekiln, nothing changed", r.unchanged, true},
		{fmt.Sprintf("nodekiln, %d variants (time and file of each)", few), r.few, true},
		{fmt.Sprintf("nodekiln, %d variants (time and file of each)", many), r.many, true},
		{"nodekiln, a 64 GiB disk with 2 GiB of random data", r.large, true},
		{"`qemu-img convert -c` of the new release's disk", r.convert, false},
		{"The floor: copy the file, with SHA-256 and SHA-512", r.floor, false},
	} {
		switch {
		case c.sample == nil:
			row(w, c.title, "skipped", "", "", "", "")
		case c.ours:
			row(w, c.title, seconds(c.time), seconds(c.cpu), mebibytes(c.size), mebibytes(c.memory),
				mebibytes(c.cacheGrowth))
		case c.cpu > 0:
			row(w, c.title, seconds(c.time), seconds(c.cpu), mebibytes(c.size), "", "")
		default:
			row(w, c.title, seconds(c.time), "", mebibytes(c.size), "", "")
		}
	}
}

func printTargets(w io.Writer, targets []target) {
	row(w, "What", "Target", "Measured", "Result")
	row(w, "---", "---", "--:", "---")
	for _, t := range targets {
		switch {
		case t.value == nil:
			row(w, t.what, t.goal.text, "", "skipped")
		case t.goal.met(*t.value):
			row(w, t.what, t.goal.text, fmt.Sprintf("%.3f%s", *t.value, t.goal.unit), "met")
		default:
			row(w, t.what, t.goal.text, fmt.Sprintf("%.3f%s", *t.value, t.goal.unit), "**missed**")
		}
	}
}

type target struct {
	what  string
	goal  goal
	value *float64 // nil if a case that it needs was skipped
}

func (r results) targets() []target {
	size := func(s *sample) float64 { return float64(s.size) }
	growth := func(s *sample) float64 { return float64(s.cacheGrowth) / mib }
	hungriest := r.cold
	for _, s := range []*sample{r.release, r.variant, r.unchanged, r.few, r.many, r.update} {
		if s != nil && s.memory > cmp.Or(hungriest, &sample{}).memory {
			hungriest = s
		}
	}
	var peerForAll *sample
	if r.peer != nil {
		peerForAll = &sample{time: afterUpdate * r.peer.time}
	}
	return []target{
		{"Another variant: time against the floor", atMost(2.5, "x"), ratio(took, r.variant, r.floor)},
		{"A known release on a refreshed OS: time against the floor", atMost(2.5, "x"),
			ratio(took, r.refreshed, r.floor)},
		{"A new release: speed against diskimage-builder", atLeast(22, "x"), ratio(took, r.peer, r.release)},
		{"Nothing cached: speed against diskimage-builder", atLeast(3.5, "x"), ratio(took, r.peer, r.cold)},
		{fmt.Sprintf("%d images after an OS update: speed against diskimage-builder", afterUpdate), atLeast(15, "x"),
			ratio(took, peerForAll, r.update)},
		{"Nothing changed: time", under(1, " s"), value(took, r.unchanged)},
		{"A new release: size against `qemu-img convert -c`", atMost(1.05, "x"), ratio(size, r.release, r.convert)},
		{"Peak memory, usual images", under(100, " MiB"), value(memory, hungriest)},
		{"Peak memory, 64 GiB disk", under(100, " MiB"), value(memory, r.large)},
		{fmt.Sprintf("%d images against %d: time per image", many, few), atMost(1, "x"), ratio(took, r.many, r.few)},
		{fmt.Sprintf("%d images with no new downloads: cache growth", many), under(1, " MiB"), value(growth, r.many)},
	}
}

func took(s *sample) float64   { return s.time.Seconds() }
func memory(s *sample) float64 { return float64(s.memory) / mib }

func value(of func(*sample) float64, s *sample) *float64 {
	if s == nil {
		return nil
	}
	return new(of(s))
}

func ratio(of func(*sample) float64, a, b *sample) *float64 {
	if a == nil || b == nil {
		return nil
	}
	return new(of(a) / of(b))
}

type goal struct {
	text, unit string
	met        func(float64) bool
}

func atLeast(limit float64, unit string) goal {
	return goal{fmt.Sprintf("at least %g%s", limit, unit), unit, func(v float64) bool { return v >= limit }}
}

func atMost(limit float64, unit string) goal {
	return goal{fmt.Sprintf("at most %g%s", limit, unit), unit, func(v float64) bool { return v <= limit }}
}

func under(limit float64, unit string) goal {
	return goal{fmt.Sprintf("under %g%s", limit, unit), unit, func(v float64) bool { return v < limit }}
}

func row(w io.Writer, cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }
func seconds(d time.Duration) string   { return fmt.Sprintf("%.2f s", d.Seconds()) }
func mebibytes(n int64) string         { return fmt.Sprintf("%.0f MiB", float64(n)/mib) }
