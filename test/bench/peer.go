package main

import (
	"context"
	"embed"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
)

//go:embed peer
var peerFiles embed.FS

func peerPrograms() []host.Program {
	return []host.Program{
		{Name: "disk-image-create", Package: "python3-diskimage-builder"},
		{Name: "debootstrap", Package: "debootstrap"},
		{Name: "sudo", Package: "sudo"}, // the peer calls it even as root
	}
}

// buildWithPeer gives diskimage-builder the inputs that the lock names for the first release.
func (b *bench) buildWithPeer(ctx context.Context) (sample, error) {
	img, in, fetched, err := b.lockedInputs(ctx)
	if err != nil {
		return sample{}, err
	}
	if err := b.stagePeer(in, fetched); err != nil {
		return sample{}, err
	}
	args := []string{"unshare", "--mount", "bash", "build.sh",
		b.archive.URL, strconv.FormatInt(img.DiskSize/gib, 10), strings.Join(in.System.Requested, ",")}
	if os.Geteuid() != 0 {
		// Any password is typed before the clock starts.
		if err := host.Run(ctx, exec.CommandContext(ctx, "sudo", "true")); err != nil {
			return sample{}, err
		}
		args = slices.Insert(args, 0, "sudo")
	}
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Dir, cmd.WaitDelay = b.file("peer"), time.Minute
	// A user cannot signal root's script, which therefore stops when its input ends.
	lifeline, err := cmd.StdinPipe()
	if err != nil {
		return sample{}, err
	}
	cmd.Cancel = lifeline.Close

	before := b.downloads.elapsed()
	s, err := measure(ctx, cmd)
	if err != nil {
		return s, err
	}
	b.results.peerDownloads = b.downloads.elapsed() - before
	text, err := os.ReadFile(b.file("peer", "size"))
	if err != nil {
		return s, err
	}
	size, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return sample{time: s.time - b.results.peerDownloads, cpu: s.cpu, size: size}, err
}

func (b *bench) lockedInputs(ctx context.Context) (img catalog.Image, in lock.Inputs, fetched lock.Fetched, err error) {
	c, err := catalog.Load(b.file("versions.yaml"))
	if err != nil {
		return img, in, fetched, err
	}
	images, err := c.Select(catalog.Selection{Versions: []string{release}, Variants: []string{catalog.DefaultVariant}})
	if err != nil {
		return img, in, fetched, err
	}
	img = images[0]
	locked, err := lock.Load(b.file("versions.lock"))
	if err != nil {
		return img, in, fetched, err
	}
	if in, err = locked.For(img); err != nil {
		return img, in, fetched, err
	}
	client, err := fetch.New(
		fetch.Config{Cache: b.file("cache"), Mirror: b.mirror.URL, OSArchives: []string{b.archive.URL}})
	if err != nil {
		return img, in, fetched, err
	}
	fetched, err = lock.Fetch(ctx, client, img, in)
	return img, in, fetched, err
}

// stagePeer writes the scripts, each download under its name, and the container images as one OCI layout.
func (b *bench) stagePeer(in lock.Inputs, fetched lock.Fetched) error {
	if err := os.CopyFS(b.dir, peerFiles); err != nil {
		return err
	}
	inputs := b.file("peer", "inputs")
	if err := os.MkdirAll(filepath.Join(inputs, "images/blobs/sha256"), 0o755); err != nil {
		return err
	}
	links := map[string]string{}
	for _, d := range in.Downloads {
		links[d.Name] = d.SHA256
	}
	index := v1.IndexManifest{SchemaVersion: 2}
	for _, image := range fetched.Images {
		m := image.Manifest
		m.Annotations = map[string]string{"io.containerd.image.name": image.Ref}
		index.Manifests = append(index.Manifests, m)
		for _, blob := range append([]v1.Descriptor{m, image.Config}, image.Layers...) {
			links["images/blobs/sha256/"+blob.Digest.Hex] = blob.Digest.Hex
		}
	}
	for name, sum := range links {
		if err := os.Link(fetched.Paths[sum], filepath.Join(inputs, name)); err != nil {
			return fmt.Errorf("staging %s: %w", name, err)
		}
	}
	text, err := json.Marshal(index)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(inputs, "images/index.json"), text, 0o644); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(inputs, "images/oci-layout"), []byte(`{"imageLayoutVersion":"1.0.0"}`), 0o644)
}
