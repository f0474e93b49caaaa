package lock

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/nodekiln/nodekiln/internal/fetch"
	"github.com/nodekiln/nodekiln/internal/host"
	"github.com/nodekiln/nodekiln/internal/scratch"
)

// pause returns the list's sandbox image, or "".
func (l imageList) pause() string {
	for _, ref := range l.Images {
		if strings.HasPrefix(path.Base(ref), "pause:") {
			return ref
		}
	}
	return ""
}

// askKubeadm runs the release's own kubeadm, since the tags of etcd, CoreDNS
// and pause change between patches and are published nowhere else.
func (r Resolver) askKubeadm(ctx context.Context, kubeadm Download, repository string) ([]string, error) {
	source, err := r.Client.Upstream(kubeadm.URL)
	if err != nil {
		return nil, err
	}
	if _, err := r.Client.Get(ctx, fetch.File{Digest: "sha256:" + kubeadm.SHA256, Sources: []fetch.Source{source}}, nil); err != nil {
		return nil, advise(r.Client, err, downloadAdvice)
	}
	work, err := scratch.New(ctx, r.Cache, "kubeadm")
	if err != nil {
		return nil, err
	}
	defer work.Remove()
	if err := copyProgram(r.Client.Path(kubeadm.SHA256), work.File("kubeadm")); err != nil {
		return nil, err
	}

	// With an exact version, kubeadm asks no server.
	args := []string{"config", "images", "list", "--kubernetes-version", "v" + kubeadm.Version}
	if repository != defaultImageRepository {
		args = append(args, "--image-repository", repository)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, 2*time.Minute, errors.New("no answer within 2 minutes"))
	defer cancel()
	cmd := host.Command(ctx, work.File("kubeadm"), args...)
	cmd.Dir, cmd.Env = work.Path, []string{"HOME=" + work.Path}
	out, err := host.Output(ctx, cmd)
	switch {
	case errors.Is(err, syscall.ENOEXEC):
		return nil, fmt.Errorf("%w; it is a linux/amd64 program, and this machine is %s/%s", err, runtime.GOOS, runtime.GOARCH)
	case errors.Is(err, syscall.EACCES):
		return nil, fmt.Errorf("%w; give a --cache on a file system that is not mounted noexec", err)
	case err != nil:
		return nil, err
	}
	refs := slices.Compact(slices.Sorted(slices.Values(strings.Fields(string(out)))))
	if (imageList{Images: refs}).pause() == "" || slices.ContainsFunc(refs, func(ref string) bool { return !strings.Contains(ref, "/") || !isReference(ref) }) {
		return nil, fmt.Errorf("expected a list of images with pause among them, got %.300q", out)
	}
	return refs, nil
}

func copyProgram(from, to string) error {
	// A child forked now would hold the file open for writing, and running it would fail as "text file busy".
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	in, err := os.Open(from)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o700)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, in)
	return errors.Join(err, out.Close())
}
