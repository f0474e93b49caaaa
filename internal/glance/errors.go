package glance

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gophercloud/gophercloud/v2"
)

// refusal is a service's answer, put for people.
type refusal struct {
	code    int
	message string
}

func (r refusal) Error() string {
	return strings.TrimSuffix(fmt.Sprintf("HTTP %d %s: %s", r.code, http.StatusText(r.code), r.message), ": ")
}

// newRefusal digs the message out of a body in JSON, HTML or plain text.
func newRefusal(code int, body []byte) refusal {
	var parsed struct {
		Message string
		Error   struct{ Message string }
	}
	_ = json.Unmarshal(body, &parsed) // anything else is shown as text
	text := cmp.Or(parsed.Message, parsed.Error.Message, string(body))
	text = html.UnescapeString(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(text, " "))
	text = strings.Join(strings.Fields(strings.ReplaceAll(text, fmt.Sprintf("%d %s", code, http.StatusText(code)), "")), " ")
	return refusal{code, fmt.Sprintf("%.300s", strings.TrimSuffix(text, "."))}
}

// explain replaces the library's account of a refused request with a short one.
func explain(err error) error {
	if response, ok := errors.AsType[gophercloud.ErrUnexpectedResponseCode](err); ok {
		return newRefusal(response.Actual, response.Body)
	}
	return err
}

// status returns the HTTP status behind an error, or 0.
func status(err error) int {
	r, _ := errors.AsType[refusal](explain(err))
	return r.code
}

// transient reports whether the same request may well succeed a little later.
func transient(err error) bool {
	if code := status(err); code != 0 {
		return slices.Contains([]int{408, 429, 500, 502, 503, 504}, code)
	}
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return dns.IsTemporary
	}
	_, broken := errors.AsType[*net.OpError](err)
	return broken && !errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// retry waits before the next try, or returns err. Every request here is safe to repeat:
// even a new image has an ID that we chose.
func retry(ctx context.Context, _, _ string, _ *gophercloud.RequestOpts, err error, failures uint) error {
	const maxFailures = 5
	if !transient(err) || failures >= maxFailures {
		return err
	}
	delay := 250 * time.Millisecond << failures
	if response, ok := errors.AsType[gophercloud.ErrUnexpectedResponseCode](err); ok {
		if seconds, err := strconv.ParseUint(response.ResponseHeader.Get("Retry-After"), 10, 16); err == nil {
			delay = min(time.Duration(seconds)*time.Second, time.Minute)
		}
	}
	return sleep(ctx, delay)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// cleanup returns a context in which to tidy up, even after ctx was cancelled.
func cleanup(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
}
