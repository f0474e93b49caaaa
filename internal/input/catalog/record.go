package catalog

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/secreturl"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Recorded returns the settings that shape the image's disk, as its record may show them to anyone.
func (img Image) Recorded() *artifact.Settings {
	s := &artifact.Settings{
		Packages: img.Packages, Images: slice.Map(img.Images, func(p PrePull) string { return p.Ref }),
		KernelArgs: slice.Map(img.KernelArgs, func(arg string) string {
			if name, value, ok := strings.Cut(arg, "="); ok {
				return name + "=" + shown(name, value)
			}
			return arg
		}),
	}
	s.SmokeChecks = slice.Map(img.Testing.Checks, SiteCheck.Recorded)
	if img.Packer != nil { // the other settings have no effect
		s.PackerVariables = slices.Sorted(maps.Keys(img.Packer.Variables))
		return s
	}
	s.Modules, s.Datasources, s.RegistryMirrors = img.Modules, img.Datasources, img.RegistryMirrors
	s.NTPServers, s.Proxy, s.Kubelet, s.Storage = img.NTPServers, img.Proxy, img.Kubelet, img.Storage
	s.Hooks = slice.Map(img.Hooks, func(h Hook) string { return h.Name })
	for _, r := range img.AptRepositories {
		s.AptRepositories = append(s.AptRepositories,
			artifact.AptRepository{Name: r.Name, URL: r.URL, Suite: r.Suite, Components: r.Components})
	}
	for _, f := range img.Files {
		mode, owner := fmt.Sprintf("%04o", f.Mode), fmt.Sprintf("%d:%d", f.UID, f.GID)
		s.Files = append(s.Files, artifact.PlacedFile{Path: f.Path, Mode: mode, Owner: owner})
	}
	s.Sysctls = maps.Clone(img.Sysctls)
	for name, value := range s.Sysctls {
		s.Sysctls[name] = shown(name, value)
	}
	return s
}

var secretName = regexp.MustCompile(`(?i)secret|passw|token|credential|(^|[._-])(key|psk)$`)

// shown hides the likes of net.ipv4.tcp_fastopen_key. The catalog's URLs can hold no credentials, but a value can.
func shown(name, value string) string {
	if secretName.MatchString(name) || secreturl.Redact(value) != value ||
		strings.Contains(value, "://") && strings.Contains(value, "?") {
		return artifact.Withheld
	}
	return value
}

// Checkout is where a catalog and its lock lie. The zero one is in no repository.
type Checkout struct{ Catalog, Lock string }

// Commit says at which commit the catalog is, and whether it, the lock and the image's files are as in that.
// It is nil if there is no git, or the catalog is in no repository's commit.
func (c Checkout) Commit(ctx context.Context, img Image) *artifact.Commit {
	if c.Catalog == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	git := func(args ...string) (string, error) {
		options := []string{"-C", filepath.Dir(c.Catalog), "--literal-pathspecs", "--no-optional-locks"}
		text, err := host.Output(ctx, host.Command(ctx, "git", append(options, args...)...))
		return strings.TrimSpace(string(text)), err
	}
	id, err := git("rev-parse", "--verify", "HEAD")
	if err == nil {
		_, err = git("cat-file", "-e", id+":./"+filepath.Base(c.Catalog))
	}
	if err != nil {
		return nil
	}
	img.Base = Base{} // the catalog has its digest
	paths := append(img.hostPaths(), c.Catalog, c.Lock)
	if img.Packer != nil {
		paths = slices.Concat(paths, []string{img.Packer.Template}, img.Packer.VarFiles, img.Packer.Watch)
	}
	status := []string{"status", "--porcelain", "--untracked-files=normal", "--ignored", "--"}
	for _, path := range slice.Without(paths, []string{""}) {
		absolute, _ := filepath.Abs(path) // git refuses the empty result of a failure
		status = append(status, absolute)
	}
	changes, err := git(status...) // which also fails for a file outside the repository
	return &artifact.Commit{ID: id, Modified: changes != "" || err != nil}
}
