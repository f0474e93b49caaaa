package release

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/internal/store/glance"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/openstack"
)

func TestAnImageIsUploadedDuringItsTest(t *testing.T) {
	settings := map[string]string{"OS_CLIENT_CONFIG_FILE": openstack.New(t).CloudsYAML}
	cloud, err := glance.Connect(t.Context(), glance.Config{Cloud: "member", Getenv: func(name string) string { return settings[name] }})
	expect.OK(t, err)
	p, signer, folder := project(t, "1.34.1"), newSigner(t), t.TempDir()
	img := p.images[0]
	record := pretendBuild(t, p, img, "")
	r := Release{Signer: signer, Target: Target{Clouds: []*glance.Cloud{cloud}, Index: channel.Options{Signer: signer, Trusted: signer.Keys()}}}
	r.Target.Channel, err = channel.Open(folder, channel.Config{})
	expect.OK(t, err)

	var id string
	inCloud := func() (all string) {
		images, err := cloud.List(t.Context())
		expect.OK(t, err)
		for _, image := range images {
			all, id = all+fmt.Sprint(image.State, " ", image.Status), image.ID
			if strings.Contains(fmt.Sprint(image.Tags, image.Properties), "nodekiln_trial") {
				all += " on trial"
			}
		}
		return all
	}
	// release runs the real stages, but for the build and the test.
	release := func(ctx context.Context, jobs int, test func() error) string {
		p.config.Jobs = jobs
		d, output := p.deliverTo(r.Target), new(strings.Builder)
		stages := d.releaseStages(r, work{smoke: map[artifact.Runner][]catalog.Image{artifact.QEMU: p.images}})
		stages = slices.DeleteFunc(stages, func(s stage) bool { return s.name == "build" })
		smoke := slices.IndexFunc(stages, func(s stage) bool { return s.name == "smoke" })
		stages[smoke].run = func(context.Context, catalog.Image) (Step, error) { return Step{Result: Done}, test() }
		report := d.deliver(progress.WithLines(ctx, output), stages...)
		if strings.Contains(output.String(), "beside the test") {
			t.Errorf("it warned:\n%s", output)
		}
		return strings.TrimPrefix(results(report), "unchanged unchanged ")
	}
	awaitUpload := func() {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		defer cancel()
		if err := poll.Until(ctx, 50*time.Millisecond, func() error {
			if got := inCloud(); got != "candidate active on trial" {
				return errors.New(got)
			}
			return nil
		}); err != nil {
			t.Error(err)
		}
		files, _ := os.ReadDir(folder)
		equal(t, len(files), 0)
	}
	const failed = "failed skipped skipped skipped skipped skipped"
	broken := errors.New("it broke")

	equal(t, release(t.Context(), 1, func() error { time.Sleep(time.Second); equal(t, inCloud(), ""); return broken }), failed)
	equal(t, release(t.Context(), 2, func() error { return broken }), failed)
	equal(t, inCloud(), "")
	equal(t, release(t.Context(), 2, func() error { awaitUpload(); return broken }), failed)
	equal(t, inCloud(), "")
	ctx, interrupt := context.WithCancel(t.Context())
	equal(t, release(ctx, 2, func() error { awaitUpload(); interrupt(); return ctx.Err() }), failed)
	equal(t, inCloud(), "")

	// What a killed run has left is used, and loses its marks.
	expect.OK(t, cloud.UploadTrial(t.Context(), p.dir(img), record, glance.Options{}))
	expect.OK(t, cloud.MarkTrial(t.Context(), record, "killed", "nodekiln smoke test killedrun0, alive until 2020-01-01T00:00:00Z"))
	awaitUpload()
	uploaded := id
	equal(t, release(t.Context(), 2, func() error { pretendSmoke(t, p, img, artifact.Passed); return nil }), "done done done done done done")
	equal(t, inCloud(), "usable active")
	equal(t, id, uploaded)

	// A listed image that fails a later test is not this run's to delete.
	equal(t, release(t.Context(), 2, func() error { time.Sleep(time.Second); return broken }), failed)
	equal(t, inCloud(), "usable active")
}

func TestNothingBeginsAheadInAPlaceThatHasFailed(t *testing.T) {
	begun := make(chan string, 2)
	publish := func(cloud string) stage {
		s := succeeds("publish", cloud)
		s.ahead = func(context.Context, catalog.Image, func() error) error { begun <- cloud; return errors.New("no luck") }
		return s
	}
	test, output := succeeds("smoke", ""), new(strings.Builder)
	test.long = true
	report := project(t, "1.34.1").run(progress.WithLines(t.Context(), output),
		failsFor("1.34.1", "name", "east"), succeeds("name", "west"), test, publish("east"), publish("west"))
	equal(t, results(report), "failed done done skipped done")
	equal(t, fmt.Sprint(len(begun), <-begun), "1west")
	equal(t, strings.Contains(output.String(), "warning: debian-13-kube-v1.34.1: publish (west), beside the test: no luck"), true)
}
