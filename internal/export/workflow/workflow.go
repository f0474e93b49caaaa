// Package workflow makes the workflows, for GitHub or GitLab, that keep a catalog's images up to date.
package workflow

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"text/template"
	"unicode"

	"golang.org/x/mod/module"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/manifests"
)

// System is a kind of CI.
type System string

// The systems.
const (
	GitHub System = "github"
	GitLab System = "gitlab"
)

// GitLab reads only GitLabRoot by itself, so that must include GitLabJobs.
const (
	GitLabRoot    = ".gitlab-ci.yml"
	GitLabJobs    = ".gitlab/node-images.yml"
	GitLabInclude = "include:\n  - local: " + GitLabJobs + "\n"
)

// containers is where each release's container image is.
const containers = "ghcr.io/nodekiln/nodekiln"

// Site is what differs between repositories.
type Site struct {
	System System
	// Catalog is its path from the top of the repository.
	Catalog string
	// Version is the release of nodekiln to install. With none, the repository is nodekiln's own.
	Version string
	// Keyless signs with a GitHub workflow's identity, in place of a key from the secrets.
	Keyless bool
}

// File is one workflow.
type File struct {
	Path string // from the top of the repository
	Text []byte
}

// templates has the name of each system's templates, and their files' paths.
var templates = map[System][][2]string{
	GitHub: {
		{"node-images.yml", ".github/workflows/node-images.yml"},
		{"node-images-update.yml", ".github/workflows/node-images-update.yml"},
	},
	GitLab: {{"gitlab.yml", GitLabJobs}},
}

// Render returns the workflows.
func Render(site Site) ([]File, error) {
	// Each system would evaluate its expressions even between quotes.
	odd := func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }
	if strings.Contains(site.Catalog, "${{") || strings.Contains(site.Catalog, "$[[") ||
		strings.ContainsFunc(site.Catalog, odd) {
		return nil, fmt.Errorf("a workflow cannot name the catalog %q; rename it", site.Catalog)
	}
	catalog := filepath.ToSlash(site.Catalog)
	values := struct {
		Catalog, ShellCatalog, Package, Container string
		Keyless                                   bool
	}{strconv.Quote(catalog), host.Quote(catalog), "./cmd/nodekiln", containers + ":" + site.Version, site.Keyless}
	if site.Version != "" {
		values.Package = "github.com/nodekiln/nodekiln/cmd/nodekiln@" + site.Version
	}
	all, err := template.New("").Delims("<%", "%>").ParseFS(manifests.CI, "ci/*")
	if err != nil {
		return nil, err
	}
	var files []File
	for _, t := range templates[site.System] {
		var text bytes.Buffer
		if err := all.ExecuteTemplate(&text, t[0], values); err != nil {
			return nil, err
		}
		files = append(files, File{t[1], text.Bytes()})
	}
	return files, nil
}

// Installable returns the version by which the system's jobs find this very program, if there is one. A build
// of a changed checkout has none. `go install` finds any commit, but only a release has a container image.
func (s System) Installable(version string) (string, bool) {
	exact := regexp.MustCompile(`^v\d+\.\d+\.\d+(-[0-9A-Za-z.-]+)?$`).MatchString(version)
	if exact && (s == GitHub || !module.IsPseudoVersion(version)) {
		return version, true
	}
	return "latest", false
}

// Locate finds the top of the repository that holds a catalog, and the catalog's path from there.
// Before `git init`, that is the working folder or, for a catalog outside it, the catalog's own.
func Locate(catalog string) (top, within string, err error) {
	if catalog, err = filepath.Abs(catalog); err != nil {
		return "", "", err
	}
	if top, err = os.Getwd(); err != nil {
		return "", "", err
	}
	if within, _ = filepath.Rel(top, catalog); !filepath.IsLocal(within) {
		top = filepath.Dir(catalog)
	}
	for dir := filepath.Dir(catalog); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil {
			top = dir
			break
		}
	}
	within, err = filepath.Rel(top, catalog)
	return top, within, err
}
