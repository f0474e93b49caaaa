package glance

import (
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nodekiln/nodekiln/internal/artifact"
	"github.com/nodekiln/nodekiln/internal/progress"
)

var errStalled = errors.New("the upload stands still")

// fill sees a record through to holding the image's bytes, whichever run sends them.
func (c *Cloud) fill(ctx context.Context, p Plan, id string) (err error) {
	const maxUploads = 3
	var (
		uploads int
		failure error // of the last upload
		sending bool  // Glance took bytes from us in the last upload
		waited  bool
	)
	defer func() {
		// A stalled record stays, to be looked at. One that we only waited for is another run's.
		if err != nil && !errors.Is(err, errStalled) && (uploads > 0 || !waited) {
			err = errors.Join(err, c.abandon(ctx, id, sending))
		}
	}()
	for {
		r, err := c.get(ctx, id)
		switch {
		case err != nil:
			return err
		case r.Status != statusQueued && !r.filling():
			return c.compare(ctx, r, p.img)
		case errors.Is(failure, errStalled), r.filling() && r.idle > p.timeout:
			return fmt.Errorf("%w: image %s is %s, and has not moved for %s; run this again to replace it, or raise --upload-timeout",
				errStalled, id, r.Status, p.timeout)
		case r.filling():
			if !waited {
				progress.Infof(ctx, "%s: waiting for image %s, which is %s", c.name, id, r.Status)
			}
			waited, sending = true, false
		case uploads == maxUploads && failure == nil:
			return fmt.Errorf("image %s is still queued after %d uploads: Glance does not keep the bytes", id, uploads)
		case uploads == maxUploads:
			return failure
		default:
			uploads++
			sending, failure = c.upload(ctx, p, id)
			if failure == nil || errors.Is(failure, errStalled) {
				continue
			}
			// 409: another run was quicker. 401: the next read logs in again. 404, 410: it tells more.
			code := status(failure)
			if ctx.Err() != nil || !transient(failure) && code != 409 && code != 401 && code != 404 && code != 410 {
				return failure
			}
			sending = sending && code != http.StatusConflict
		}
		if err := sleep(ctx, time.Second); err != nil {
			return err
		}
	}
}

// compare deletes a candidate for which Glance has stored other bytes than ours.
func (c *Cloud) compare(ctx context.Context, r record, img artifact.Image) error {
	err := r.holds(img.File)
	if err == nil {
		return c.patch(ctx, r, Change{Remove: []string{propSent}})
	}
	if !errors.Is(err, errOtherBytes) || r.state() != artifact.Candidate {
		return err
	}
	ctx, cancel := cleanup(ctx)
	defer cancel()
	if deleteErr := c.delete(ctx, r.ID); deleteErr != nil {
		return errors.Join(err, deleteErr)
	}
	return fmt.Errorf("%w; the candidate was deleted: look for a proxy or a store that changes uploads", err)
}

// abandon deletes a half-made candidate, unless another run is filling it.
func (c *Cloud) abandon(ctx context.Context, id string, sending bool) error {
	ctx, cancel := cleanup(ctx)
	defer cancel()
	r, err := c.get(ctx, id)
	if errors.Is(err, errGone) {
		return nil
	}
	if err == nil && r.Owner == c.project && (r.Status == statusQueued || r.filling() && sending) {
		return c.delete(ctx, id)
	}
	return err
}

// upload makes one request, for as long as it moves. It reports whether any byte was taken.
func (c *Cloud) upload(ctx context.Context, p Plan, id string) (sent bool, err error) {
	f, err := os.Open(p.dir.Disk(p.img))
	if err != nil {
		return false, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil {
		return false, err
	} else if info.Size() != p.img.Size || info.Size() == 0 {
		return false, fmt.Errorf("%s has changed since it was built: it has %d bytes, but %s says %d; build it again", f.Name(), info.Size(), artifact.ImageFile, p.img.Size)
	}

	task := progress.Start(ctx, "upload to "+c.name, p.img.Size)
	defer func() { task.End(err) }()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(p.timeout, func() { cancel(errStalled) })
	defer watchdog.Stop()

	body := &checkedReader{file: f, want: p.img.File, sha256: sha256.New(), sha512: sha512.New(), fail: cancel}
	beat := time.Now()
	body.moved = func(n int) {
		task.Add(int64(n))
		// A patch rewrites the whole record, status included. Made from here, with bytes still
		// to send, it cannot cross the end of the upload. If it fails, only the sign of life is lost.
		if time.Since(beat) > min(p.timeout/4, 30*time.Second) {
			_ = c.patch(ctx, record{ID: id}, Change{Set: map[string]string{propSent: strconv.FormatInt(body.read.Load(), 10)}})
			beat = time.Now()
		}
		watchdog.Reset(p.timeout)
	}
	if err = c.put(ctx, id, body, p.img.Size); err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return body.read.Load() > 0, err
}

// put bypasses the library, which sends no length and has no deadline that suits a stream.
func (c *Cloud) put(ctx context.Context, id string, body io.Reader, size int64) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, c.url(id, "file"), body)
	if err != nil {
		return err
	}
	request.ContentLength = size
	request.Header = http.Header{
		"Content-Type":           {"application/octet-stream"},
		"Expect":                 {"100-continue"}, // a refusal then costs no bytes
		"User-Agent":             {c.images.UserAgent.Join()},
		"X-Auth-Token":           {c.images.Token()},
		"X-Openstack-Image-Size": {strconv.FormatInt(size, 10)},
	}
	response, err := c.transport.RoundTrip(request)
	if err == nil {
		defer response.Body.Close()
		if response.StatusCode/100 == 2 {
			return nil
		}
		text, _ := io.ReadAll(io.LimitReader(response.Body, 1<<16)) // the status is enough
		err = newRefusal(response.StatusCode, text)
	}
	return fmt.Errorf("uploading to image %s: %w", id, err)
}

// checkedReader hashes what it reads, and holds back the end of a file that has
// the wrong digest, so that such an upload can never become active.
type checkedReader struct {
	file           *os.File
	want           artifact.File
	sha256, sha512 hash.Hash
	read           atomic.Int64
	moved          func(n int)
	fail           func(error)
}

func (r *checkedReader) Read(p []byte) (int, error) {
	left := r.want.Size - r.read.Load()
	if left == 0 {
		return 0, io.EOF
	}
	n, err := io.ReadFull(r.file, p[:min(int64(len(p)), left)])
	r.sha256.Write(p[:n])
	r.sha512.Write(p[:n])
	if err != nil {
		err = fmt.Errorf("reading %s: %s", r.file.Name(), err.Error()) // not wrapped: this is no broken connection
	} else if int64(n) == left {
		err = r.check()
	}
	if err != nil {
		r.fail(err)
		return 0, err
	}
	r.read.Add(int64(n))
	r.moved(n)
	return n, nil
}

func (r *checkedReader) check() error {
	algorithm, got, want := "SHA-256", hex.EncodeToString(r.sha256.Sum(nil)), r.want.SHA256
	if got == want {
		algorithm, got, want = "SHA-512", hex.EncodeToString(r.sha512.Sum(nil)), r.want.SHA512
	}
	if got != want {
		return fmt.Errorf("%s has changed since it was built: its %s is %s, but %s says %s; build it again", r.file.Name(), algorithm, got, artifact.ImageFile, want)
	}
	return nil
}
