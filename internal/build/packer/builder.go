package packer

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/build/adopt"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
)

// Builder runs a template, and adopts the disk.
type Builder struct {
	Cache, Out string
	Version    string // of nodekiln
	Catalog    catalog.Checkout
}

// options has a build key in two halves: of what decides the disk, and of what only its record
// says. So a new tag or suite does not cost a run of Packer.
func (b Builder) options(img catalog.Image, r *Recipe) (o adopt.Options, diskKey string) {
	o = adopt.Options{
		Want: img.Identity(), Drivers: img.Drivers, Suites: img.Owed(), ImageRepository: img.ImageRepository,
		Glance: img.Glance(), Allow: r.Allow, Settings: img.Recorded(),
	}
	record := fmt.Appendf(nil, "%q %q %q %q %q", o.Drivers, o.Suites, img.Properties, img.Tags, o.Allow)
	for _, name := range img.OmitProperties {
		record = fmt.Appendf(record, " -%q", name)
	}
	for _, check := range o.Settings.SmokeChecks {
		record = fmt.Appendf(record, " %q", check)
	}
	described := sha256.Sum256(record)
	diskKey = r.Key[:len(r.Key)/2]
	o.BuildKey = fmt.Sprintf("%s%x", diskKey, described[:len(described)/2])
	o.Cache, o.BuiltBy, o.Builder.Version = b.Cache, "Packer, from "+filepath.Base(r.Template), b.Version
	return o, diskKey
}

// Current reports whether record is of an image built from these very inputs.
func (b Builder) Current(ctx context.Context, img catalog.Image, in lock.Inputs, record artifact.Image) bool {
	r, err := NewRecipe(ctx, img, in)
	if err != nil {
		return false
	}
	o, _ := b.options(img, r)
	return record.BuildKey == o.BuildKey
}

// SameDisk is Current for the inputs that decide the disk. If only others have changed, Packer does not run.
func (b Builder) SameDisk(ctx context.Context, img catalog.Image, in lock.Inputs, record artifact.Image) bool {
	r, err := NewRecipe(ctx, img, in)
	if err != nil {
		return false
	}
	_, diskKey := b.options(img, r)
	return strings.HasPrefix(record.BuildKey, diskKey)
}

// Build makes the image in dir, unless it is there already, and reports whether it had to.
func (b Builder) Build(
	ctx context.Context, img catalog.Image, in lock.Inputs, dir artifact.Dir,
) (record artifact.Image, built bool, err error) {
	r, err := NewRecipe(ctx, img, in)
	if err != nil {
		return record, false, err
	}
	// Adopting locks the image's folder itself.
	logs := dir.File(artifact.LogsDir)
	unlock, err := scratch.LockDir(ctx, logs, 2*r.Timeout)
	if err != nil {
		return record, false, err
	}
	defer unlock()

	o, diskKey := b.options(img, r)
	o.Catalog = b.Catalog.Commit(ctx, img)
	old, err := dir.Image()
	switch {
	case err != nil || !strings.HasPrefix(old.BuildKey, diskKey) || dir.CheckDisk(ctx, old) != nil:
		record, err = b.run(ctx, r, o, filepath.Join(logs, "packer.log"))
		return record, err == nil, err
	case old.BuildKey == o.BuildKey:
		return adopt.Describe(ctx, dir, old, o.Settings, b.Cache)
	}
	o.Builder = old.Builder
	return adopt.Adopt(ctx, dir.Disk(old), b.Out, o)
}

// Receive adopts the disk once more, so that its record says what the catalog and the disk say.
func (b Builder) Receive(
	ctx context.Context, img catalog.Image, in lock.Inputs, from, dir artifact.Dir,
) (record artifact.Image, fresh bool, err error) {
	if old, err := dir.Image(); err == nil && old.Irreplaceable() {
		return record, false, fmt.Errorf("%s holds an adopted disk; remove it, or choose another --out", dir)
	}
	r, err := NewRecipe(ctx, img, in)
	if err != nil {
		return record, false, err
	}
	offered, err := from.Image()
	if err != nil {
		return record, false, err
	}
	o, _ := b.options(img, r)
	if offered.BuildKey != o.BuildKey {
		return record, false, fmt.Errorf("%s was built from other inputs; build it again, from the same commit", from)
	}
	// A link could lead to any disk on this machine.
	if info, err := os.Lstat(from.Disk(offered)); err == nil && !info.Mode().IsRegular() {
		return record, false, fmt.Errorf("%s is not a regular file", from.Disk(offered))
	}
	if err := from.CheckDisk(ctx, offered); err != nil {
		return record, false, err
	}
	o.Builder, o.Catalog = offered.Builder, b.Catalog.Commit(ctx, img)
	return adopt.Adopt(ctx, from.Disk(offered), b.Out, o)
}

func (b Builder) run(
	ctx context.Context, r *Recipe, o adopt.Options, logPath string,
) (record artifact.Image, err error) {
	version, err := Version(ctx)
	if err != nil {
		return record, err
	}
	o.Builder.Tools = []artifact.Tool{{Name: "packer", Version: version}}
	work, err := scratch.New(ctx, b.Cache, "packer")
	if err != nil {
		return record, err
	}
	defer work.Remove()
	log, err := os.Create(logPath)
	if err != nil {
		return record, err
	}
	defer log.Close()

	var disk string
	if err := progress.Step(ctx, "run Packer", func() (err error) {
		disk, err = r.Run(ctx, work.Path, log)
		return err
	}); err != nil {
		return record, fmt.Errorf("%w\nthe whole log is %s", err, logPath)
	}
	if !strings.HasPrefix(disk, work.Path) {
		progress.Noticef(ctx, "%s stays where it is; a template that writes to output_directory leaves nothing behind",
			disk)
	}
	if record, _, err = adopt.Adopt(ctx, disk, b.Out, o); err != nil {
		return record, fmt.Errorf("the disk from %s: %w", filepath.Base(r.Template), err)
	}
	return record, nil
}

// Recipe is one run of a template, read and checked before any work starts.
type Recipe struct {
	// Key changes with whatever decides the disk, but not with where on the host the files lie.
	Key string

	catalog.Packer // with absolute paths
	variables      map[string]string
}

// NewRecipe reads the files of an image that has builder: packer.
func NewRecipe(ctx context.Context, img catalog.Image, in lock.Inputs) (*Recipe, error) {
	r := &Recipe{Packer: *img.Packer, variables: Variables(img, in)}
	maps.Copy(r.variables, r.Variables)
	r.VarFiles = slices.Clone(r.VarFiles)
	here, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	if err := r.locate(here); err != nil {
		return nil, err
	}
	template, err := digests(ctx, r.Template, isTemplate)
	if err != nil {
		return nil, unreadable("template", err)
	}
	if len(template) == 0 {
		return nil, fmt.Errorf(
			"packer: template: %s has no *.pkr.hcl or *.pkr.json file; name a legacy template by its file", r.Template)
	}
	read := map[string][]artifact.LocalFile{"template": template}
	for setting, paths := range map[string][]string{"var_files": r.VarFiles, "watch": r.Watch} {
		for _, path := range paths {
			files, err := digests(ctx, path, isContent)
			if err != nil {
				return nil, unreadable(setting, err)
			}
			read[setting] = append(read[setting], files...)
		}
	}
	text, err := json.Marshal(struct {
		Files          map[string][]artifact.LocalFile
		Variables      map[string]string
		Only, Artifact string
	}{read, r.variables, r.Only, r.Artifact})
	r.Key = artifact.Hash(text)
	return r, err
}

// locate makes absolute the paths that Packer gets, since it runs in another folder.
func (r *Recipe) locate(here string) error {
	absolute := func(path string) string {
		if filepath.IsAbs(path) {
			return path
		}
		return filepath.Join(here, path)
	}
	r.Template = absolute(r.Template)
	for i, path := range r.VarFiles {
		r.VarFiles[i] = absolute(path)
	}
	template, err := os.Stat(r.Template)
	switch {
	case err != nil:
		return unreadable("template", err)
	case r.Dir != "":
		r.Dir = absolute(r.Dir)
	case template.IsDir():
		r.Dir = r.Template
	default:
		r.Dir = filepath.Dir(r.Template)
	}
	if _, err := os.ReadDir(r.Dir); err != nil {
		return unreadable("dir", err)
	}
	return nil
}

func unreadable(setting string, err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("packer: %s: %w; a relative path starts at the catalog's folder", setting, err)
	}
	return fmt.Errorf("packer: %s: %w", setting, err)
}

var templateName = regexp.MustCompile(`\.(pkr|auto\.pkrvars)\.(hcl|json)$`)

// isTemplate knows the files that Packer reads from a folder.
func isTemplate(entry fs.FileInfo) bool {
	return !entry.IsDir() && templateName.MatchString(entry.Name())
}

// isContent leaves out what editors, version control and the build itself put into a folder.
func isContent(entry fs.FileInfo) bool {
	name := entry.Name()
	return name[0] != '.' && !strings.HasSuffix(name, "~") && name != "packer_cache" && name != "__pycache__"
}

// digests lists a file, or the wanted files below a folder. It follows links, as Packer's provisioners do.
func digests(ctx context.Context, root string, wanted func(fs.FileInfo) bool) (files []artifact.LocalFile, err error) {
	var visit func(path, name string, info fs.FileInfo, parents []fs.FileInfo) error
	visit = func(path, name string, info fs.FileInfo, parents []fs.FileInfo) error {
		if info.Mode().IsRegular() {
			sum, err := artifact.HashFile(ctx, path)
			files = append(files, artifact.LocalFile{Name: name, SHA256: sum})
			return err
		}
		if !info.IsDir() || slices.ContainsFunc(parents, func(p fs.FileInfo) bool { return os.SameFile(p, info) }) {
			return nil
		}
		entries, err := os.ReadDir(path)
		for _, entry := range entries {
			below := filepath.Join(path, entry.Name())
			if child, broken := os.Stat(below); err == nil && broken == nil && wanted(child) {
				err = visit(below, filepath.Join(name, entry.Name()), child, append(parents, info))
			}
		}
		return err
	}
	info, err := os.Stat(root)
	if err != nil {
		return nil, err
	}
	name := ""
	if !info.IsDir() {
		name = info.Name()
	}
	err = visit(root, name, info, nil)
	return files, err
}
