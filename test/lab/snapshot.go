package lab

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
)

// indexLifetime is well within the week for which Debian's InRelease files are valid.
const indexLifetime = 3 * 24 * time.Hour

func (c Cache) snapshotDir() string { return filepath.Join(string(c), "snapshot") }

// Snapshot runs a command against the mirror, and records what it reads from
// the OS archive, so that StartMirror can serve the same without a network.
func (c Cache) Snapshot(ctx context.Context, name string, args ...string) error {
	if err := c.Assemble(ctx, ""); err != nil {
		return err
	}
	mirror, err := c.Mirror()
	if err != nil {
		return err
	}
	unlock, err := scratch.Lock(ctx, c.snapshotDir()+".lock", patience)
	if err != nil {
		return err
	}
	defer unlock()
	if err := dropOldIndexes(c.snapshotDir(), time.Now()); err != nil {
		return err
	}
	server := httptest.NewServer(newRecorder(ctx, c.snapshotDir(), mirror))
	defer server.Close()

	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), "NODEKILN_MIRROR="+server.URL, "NODEKILN_OS_ARCHIVE="+server.URL)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 30 * time.Second
	return cmd.Run()
}

// Archive serves Debian's archives from dir, into which it first downloads what is missing.
func Archive(ctx context.Context, dir string) http.Handler {
	return newRecorder(ctx, dir, mirror{dir})
}

func newRecorder(ctx context.Context, dir string, next http.Handler) recorder {
	// Without apt, or before its first update, the list is empty and Debian's own hosts serve.
	targets, _ := host.Output(ctx, host.Command(ctx, "apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI)"))
	return recorder{
		dir:      dir,
		archives: archives(string(targets)),
		client:   aptClient(ctx),
		next:     next,
		warn:     func(err error) { progress.Warnf(ctx, "snapshot: %v", err) },
	}
}

// archives maps each archive's path in the mirror to its URL, given apt's "LABEL URI" lines.
func archives(targets string) map[string]string {
	urls := map[string]string{"debian": "http://ftp.debian.org/debian",
		"debian-security": "http://security.debian.org/debian-security"}
	for _, line := range slices.Backward(strings.Split(targets, "\n")) { // apt's first choice wins
		label, uri, _ := strings.Cut(line, " ")
		name := strings.ToLower(label)
		if urls[name] != "" && (strings.HasPrefix(uri, "http://") || strings.HasPrefix(uri, "https://")) {
			urls[name] = strings.TrimSuffix(uri, "/")
		}
	}
	return urls
}

// aptClient goes through apt's proxy if it has one, and otherwise through the environment's.
func aptClient(ctx context.Context) *http.Client {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	setting, _ := host.Output(ctx, host.Command(ctx, "apt-config", "shell", "P", "Acquire::http::Proxy"))
	if proxy, err := url.Parse(strings.Trim(strings.TrimPrefix(string(setting), "P="), "'\n")); err == nil &&
		proxy.Host != "" {
		transport.Proxy = http.ProxyURL(proxy)
	}
	return &http.Client{Transport: transport, Timeout: 15 * time.Minute}
}

// dropOldIndexes removes every index once any is old, since they vouch for one another.
func dropOldIndexes(snapshot string, now time.Time) error {
	folders, _ := fs.Glob(os.DirFS(snapshot), "*/dists")
	old := false
	for _, folder := range folders {
		err := filepath.Walk(filepath.Join(snapshot, folder), func(_ string, info fs.FileInfo, err error) error {
			old = old || err == nil && !info.IsDir() && now.Sub(info.ModTime()) > indexLifetime
			return err
		})
		if err != nil {
			return err
		}
	}
	if !old {
		return nil
	}
	// A rename comes first so that a kill cannot leave half of an archive's indexes.
	trash := snapshot + ".old"
	for _, folder := range folders {
		if err := errors.Join(os.RemoveAll(trash), os.Rename(filepath.Join(snapshot, folder), trash)); err != nil {
			return err
		}
	}
	return os.RemoveAll(trash)
}

// recorder downloads into dir what it lacks of an archive, before next serves it.
type recorder struct {
	dir      string
	archives map[string]string
	client   *http.Client
	next     http.Handler
	warn     func(error)
}

func (rec recorder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	name := strings.TrimPrefix(r.URL.Path, "/")
	archive, rest, _ := strings.Cut(strings.TrimPrefix(r.URL.EscapedPath(), "/"), "/")
	file := filepath.Join(rec.dir, name)
	if base := rec.archives[archive]; base != "" && fs.ValidPath(name) && !exists(file) {
		if err := download(r.Context(), rec.client, base+"/"+rest, file); err != nil &&
			!errors.Is(err, fs.ErrNotExist) {
			rec.warn(err)
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
	}
	rec.next.ServeHTTP(w, r)
}
