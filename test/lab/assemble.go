package lab

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
)

// patience bounds one part's build, and the wait for another process that builds it.
const patience = time.Hour

// part is a folder in the cache that is built once and then never changes.
type part struct {
	name string
	// recipe is all that decides the contents, besides the name and the needs.
	// Where code decides them, it is a revision to raise when that code changes.
	recipe string
	needs  []part
	build  func(ctx context.Context, w workshop) error
}

// workshop is where a part is built.
type workshop struct {
	out   string   // becomes the part
	work  string   // is thrown away
	needs []string // the folders of the part's needs, in their order
}

// id is the name of the part's folder.
func (p part) id() string {
	h := sha256.New()
	fmt.Fprintf(h, "%q", p.recipe)
	for _, need := range p.needs {
		fmt.Fprintf(h, "%q", need.id())
	}
	return fmt.Sprintf("%s-%x", p.name, h.Sum(nil)[:6])
}

func (c Cache) dir(p part) string { return filepath.Join(string(c), "parts", p.id()) }

func (c Cache) require(p part) error {
	if !exists(c.dir(p)) {
		return fmt.Errorf("the lab in %s lacks %s (`go run ./test/lab/cmd/lab assemble` builds it)", c, p.name)
	}
	return nil
}

// Assemble builds whatever the mirror lacks, or only what it lacks for the image of one version of Kubernetes.
// Several may run at once, and any may be killed.
func (c Cache) Assemble(ctx context.Context, version string) error {
	parts, _, err := contentsFor(version)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(3) // so that one part compiles while another downloads
	for _, p := range parts {
		group.Go(func() error { return c.ensure(ctx, p) })
	}
	return group.Wait()
}

func (c Cache) ensure(ctx context.Context, p part) error {
	if exists(c.dir(p)) {
		return nil
	}
	var needs []string
	for _, need := range p.needs {
		if err := c.ensure(ctx, need); err != nil {
			return err
		}
		needs = append(needs, c.dir(need))
	}
	unlock, err := scratch.Lock(ctx, filepath.Join(string(c), "locks", p.id()), patience)
	if err != nil {
		return err
	}
	defer unlock()
	if exists(c.dir(p)) {
		return nil
	}
	if err := progress.Step(ctx, "assemble "+p.name, func() error { return c.build(ctx, p, needs) }); err != nil {
		return fmt.Errorf("assemble %s: %w", p.name, err)
	}
	return nil
}

func (c Cache) build(ctx context.Context, p part, needs []string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	tmp, err := scratch.New(ctx, string(c), p.name)
	if err != nil {
		return err
	}
	defer tmp.Remove()
	w := workshop{out: tmp.File("out"), work: tmp.File("work"), needs: needs}
	for _, dir := range []string{w.out, w.work, filepath.Dir(c.dir(p))} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	if err := p.build(ctx, w); err != nil {
		return err
	}
	return os.Rename(w.out, c.dir(p))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
