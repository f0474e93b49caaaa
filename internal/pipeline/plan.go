package pipeline

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/nodekiln/nodekiln/internal/artifact"
	"github.com/nodekiln/nodekiln/internal/catalog"
	"github.com/nodekiln/nodekiln/internal/lock"
	"github.com/nodekiln/nodekiln/internal/progress"
	"github.com/nodekiln/nodekiln/internal/sign"
)

// Plan is the images that the catalog asks for.
type Plan struct {
	Images []PlannedImage `json:"images"`
}

// PlannedImage is an image and how far it has come.
type PlannedImage struct {
	artifact.Identity
	// Stage is the last one reached with all before it: none, built, smoked, signed, published or promoted.
	Stage string `json:"stage"`
	// Outdated says that the inputs have changed since the build. It takes a lock to tell.
	Outdated bool `json:"outdated"`
}

// Plan reads only local files, and takes their word.
func (p *Pipeline) Plan(ctx context.Context) Plan {
	l, err := lock.Load(p.lockPath())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		progress.Warnf(ctx, "cannot tell which images are outdated: %v", err)
	}
	plan := Plan{Images: []PlannedImage{}}
	for _, img := range p.images {
		planned := PlannedImage{Identity: identity(img), Stage: "none"}
		if record, err := p.built(img); err == nil {
			planned.Stage = p.reached(img, record)
			if l != nil && planned.Stage != "none" {
				in, err := l.For(img)
				planned.Outdated = err != nil || !p.builder.Current(ctx, img, in, record)
			}
		}
		plan.Images = append(plan.Images, planned)
	}
	return plan
}

func (p *Pipeline) reached(img catalog.Image, record artifact.Image) string {
	dir := p.dir(img)
	receipts, _ := dir.Receipts(record)
	in := func(state artifact.State) bool {
		return slices.ContainsFunc(receipts, func(r artifact.Receipt) bool { return r.State == state })
	}
	switch {
	case in(artifact.Usable): // perhaps by a waiver
		return "promoted"
	case !p.hasDisk(img, record):
		return "none"
	case !p.passedSmoke(img, record):
		return "built"
	case !sign.Current(dir):
		return "smoked"
	case !in(artifact.Candidate):
		return "signed"
	}
	return "published"
}
