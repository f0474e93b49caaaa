package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/lab"
)

const (
	firstRelease = "76fdeb2"
	smokeImage   = "debian-13-kube-v" + release
)

// smokeResult is one program's default smoke test.
type smokeResult struct {
	sample
	checks []artifact.Check
}

func (r smokeResult) passed() []string {
	passed := slice.Filter(r.checks, func(c artifact.Check) bool { return c.Result == artifact.Passed })
	return slice.Map(passed, func(c artifact.Check) string { return c.Name })
}

func (r smokeResult) cells() []string {
	long := slice.Map(slice.Filter(r.checks, func(c artifact.Check) bool { return c.Seconds >= 5 }),
		func(c artifact.Check) string { return fmt.Sprintf("`%s` %.0f", c.Name, c.Seconds) })
	return []string{seconds(r.time), seconds(r.cpu), strconv.Itoa(len(r.passed())), strings.Join(long, ", ")}
}

// smokeOptions name what is at hand already. The rest is compiled or built.
type smokeOptions struct{ first, this, site string }

func (o *smokeOptions) define() {
	flag.StringVar(&o.first, "first", "", "for smoke: the compiled `program` of commit "+firstRelease)
	flag.StringVar(&o.this, "this", "", "for smoke: the compiled `program` of this checkout")
	flag.StringVar(&o.site, "site", "", "for smoke: a `folder` with the lab's image in out/")
}

// run has this checkout and the first release test the same file, under emulation.
func (o *smokeOptions) run(ctx context.Context) (err error) {
	b, err := newBench(ctx, options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.close(ctx)) }()
	if err := progress.Step(ctx, "compile both, and build the image", func() error {
		err := errors.Join(b.provide(ctx, firstRelease, o.first, b.compileFirstRelease),
			b.provide(ctx, "nodekiln", o.this, b.compile))
		if err != nil {
			return err
		}
		return b.prepareSmoke(ctx, o.site)
	}); err != nil {
		return err
	}
	machine := b.describeMachine(ctx, "qemu-system-x86")
	var results [2]smokeResult
	for i, program := range []string{"nodekiln", firstRelease} {
		if err := progress.Step(ctx, "smoke test by "+program, func() (err error) {
			results[i], err = b.timeSmoke(ctx, program, 2)
			return err
		}); err != nil {
			return err
		}
		progress.Noticef(ctx, "%s", strings.Join(results[i].cells(), "; "))
	}
	printSmoke(os.Stdout, results[1], results[0])
	fmt.Print("\n", machine)
	return nil
}

func (w workspace) provide(ctx context.Context, name, compiled string, compile func(context.Context) error) error {
	if compiled == "" {
		return compile(ctx)
	}
	return host.Copy(compiled, w.file(name), 0o755)
}

// compileFirstRelease takes it from this checkout's history.
func (w workspace) compileFirstRelease(ctx context.Context) error {
	const script = `git archive --prefix=first/ -o "$1/first.tar" "$2" && cd "$1" && tar -xf first.tar &&
		go build -C first -buildvcs=false -o "$1/$2" ./cmd/nodekiln`
	if err := host.Run(ctx, host.Command(ctx, "sh", "-c", script, "sh", w.dir, firstRelease)); err != nil {
		return fmt.Errorf("compiling %s, which needs the top folder of a clone with its history: %w", firstRelease, err)
	}
	return nil
}

// prepareSmoke leaves the lab's catalog and its image, which a site may have built already.
func (b *bench) prepareSmoke(ctx context.Context, site string) error {
	if err := os.WriteFile(b.file("versions.yaml"), []byte(lab.Catalog), 0o644); err != nil {
		return err
	}
	if site != "" {
		return copyImage(artifact.In(filepath.Join(site, "out"), smokeImage), artifact.In(b.file("out"), smokeImage))
	}
	if err := host.Run(ctx, b.nodekiln(ctx, "lock", release)); err != nil {
		return err
	}
	return host.Run(ctx, b.nodekiln(ctx, "build", release))
}

// copyImage takes the disk and its record, and no result of a test.
func copyImage(from, to artifact.Dir) error {
	img, err := from.Image()
	if err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(string(to), 0o755), host.Copy(from.Disk(img), to.Disk(img), 0o644),
		host.Copy(from.File(artifact.ImageFile), to.File(artifact.ImageFile), 0o644))
}

// timeSmoke repeats a run that an emulated kernel's crash has lengthened, up to so many times.
func (w workspace) timeSmoke(ctx context.Context, program string, repeats int) (r smokeResult, err error) {
	out := w.file("out-" + program)
	dir := artifact.In(out, smokeImage)
	if err := errors.Join(os.RemoveAll(out), copyImage(artifact.In(w.file("out"), smokeImage), dir)); err != nil {
		return r, err
	}
	r.sample, err = measure(ctx, w.command(ctx, w.file(program), "smoke", release, "--accel=tcg", "--out="+out))
	if err != nil {
		return r, err
	}
	record, err := dir.Smoke()
	if crash := record.Run(artifact.BaseSuite).RepeatedAfter; crash != "" && repeats == 0 {
		return r, fmt.Errorf("the emulated kernel keeps crashing: %s", crash)
	} else if crash != "" {
		progress.Warnf(ctx, "measuring %s again, since its emulated kernel crashed: %s", program, crash)
		return w.timeSmoke(ctx, program, repeats-1)
	}
	r.checks = record.Checks
	return r, err
}

func printSmoke(w io.Writer, first, now smokeResult) {
	row(w, "`nodekiln smoke`", "Time", "CPU", "Checks passed", "Those of 5 s or more")
	row(w, "---", "--:", "--:", "--:", "---")
	row(w, append([]string{"Commit `" + firstRelease + "`"}, first.cells()...)...)
	row(w, append([]string{"This checkout"}, now.cells()...)...)
	fmt.Fprintln(w)
	dropped := float64(len(slice.Without(first.passed(), now.passed())))
	printTargets(w, []target{
		{"The default smoke test: time against `" + firstRelease + "`", atMost(0.75, "x"),
			ratio(took, &now.sample, &first.sample)},
		{"Checks that only `" + firstRelease + "` has passed", atMost(0, ""), &dropped},
	})
	fmt.Fprintf(w, "\nEach tests the same file of %s once, under emulation. CPU includes QEMU's.\n", smokeImage)
}
