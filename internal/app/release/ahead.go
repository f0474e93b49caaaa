package release

import (
	"context"
	"errors"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/store/glance"
)

// aheadFunc does the long part of a stage before its turn, and then calls hold. When that returns, the stage has run
// or never will, and it takes back whatever the stage has not made its own.
type aheadFunc func(ctx context.Context, img catalog.Image, hold func() error) error

// uploadAhead gives a cloud those images while they are under test, as the copies that a borrowed cloud gets.
// Only publishing makes one stay. A channel gets nothing early: anyone may read its files, and none is taken back.
func (d *delivery) uploadAhead(cloud *glance.Cloud, images []catalog.Image) aheadFunc {
	if d.config.Jobs < 2 || d.to.DryRun {
		return nil
	}
	trial := Trial{Ground: Ground{Cloud: cloud, Borrowed: true, Upload: d.to.Upload}}
	trial.Cache = d.config.Fetch.Cache
	return func(ctx context.Context, img catalog.Image, hold func() error) error {
		if !hasName(images, img.Name) {
			return nil
		}
		record, err := d.built(img)
		if err == nil {
			err = d.askChannel(ctx, record, false)
		}
		if err != nil {
			return err
		}
		return trial.withCandidate(ctx, d.dir(img), record, hold)
	}
}

// headStart is an aheadFunc at work. Its methods do nothing for nil.
type headStart struct {
	stop              context.CancelFunc
	ready, over, done chan struct{}
}

// startAhead only warns of a failure: the stage does the work again, and has the last word.
func (s stage) startAhead(ctx context.Context, img catalog.Image) *headStart {
	h := &headStart{ready: make(chan struct{}), over: make(chan struct{}), done: make(chan struct{})}
	ctx, h.stop = context.WithCancel(progress.Stage(ctx, s.title()))
	go func() {
		defer close(h.done)
		err := s.ahead(ctx, img, func() error {
			close(h.ready)
			<-h.over
			return nil
		})
		if err = apartFrom(context.Cause(ctx), err); err != nil {
			progress.Warnf(ctx, "%s, beside the test: %v", s.title(), err)
		}
	}()
	return h
}

// apartFrom leaves one reason out of joined errors.
func apartFrom(reason, err error) error {
	joined, ok := err.(interface{ Unwrap() []error }) //nolint:errorlint // only the outermost is taken apart
	if !ok {
		if reason != nil && (errors.Is(err, reason) || errors.Is(err, context.Canceled)) {
			return nil
		}
		return err
	}
	var rest []error
	for _, err := range joined.Unwrap() {
		rest = append(rest, apartFrom(reason, err))
	}
	return errors.Join(rest...)
}

// await returns when the work is done or has failed, and sees that nothing more of it crosses the stage's own.
func (h *headStart) await() {
	if h != nil {
		select {
		case <-h.ready:
		case <-h.done:
		}
		h.stop()
	}
}

// end returns when all is taken back that is not to stay.
func (h *headStart) end() {
	if h != nil {
		h.stop()
		close(h.over)
		<-h.done
	}
}
