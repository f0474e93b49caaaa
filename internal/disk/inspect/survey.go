// Package inspect looks into disks, folders and container images without running anything in them.
package inspect

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/nodekiln/nodekiln/internal/base/finding"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/disk/archive"
	"github.com/nodekiln/nodekiln/internal/disk/diskimage"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/disk/isa"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// InputError says that a path is nothing that has programs to judge.
type InputError struct{ error }

// Path surveys a program, a folder, an OCI layout, an archive of images or files, or a disk.
func Path(ctx context.Context, name, cache string, baseline isa.Level) (Survey, error) {
	info, err := os.Stat(name)
	switch {
	case err != nil:
		return Survey{}, InputError{err}
	case info.IsDir():
		return run(ctx, cache, baseline, func(s scan) ([]tree, error) { return s.folder(ctx, name) })
	case !info.Mode().IsRegular():
		return Survey{}, InputError{fmt.Errorf("%s is neither a file nor a folder; save it to a file first", name)}
	}
	f, err := os.Open(name)
	if err != nil {
		return Survey{}, err
	}
	defer f.Close()
	survey, err := oneFile(ctx, name, cache, io.NewSectionReader(f, 0, info.Size()), baseline)
	if err != nil {
		err = fmt.Errorf("%s: %w", name, err)
	}
	return survey, err
}

func oneFile(ctx context.Context, name, cache string, content *io.SectionReader, baseline isa.Level) (Survey, error) {
	var program *isa.Program
	switch {
	case startsWith(content, isa.Magic):
		var err error
		if program, err = isa.Examine(content); errors.Is(err, isa.ErrNoProgram) {
			program = isa.Unreadable(err)
		} else if err != nil {
			return Survey{}, InputError{err}
		}
	case startsWith(content, "#!"):
		program = isa.Unreadable(errors.New("it is a script; check the programs that it runs"))
	case isTar(content), startsWith(content, archive.GzipMagic), startsWith(content, archive.ZstdMagic),
		startsWith(content, archive.Bzip2Magic):
		label := filepath.Base(name)
		return run(ctx, cache, baseline, func(s scan) ([]tree, error) { return s.archive(ctx, content, label) })
	case diskimage.IsDisk(content):
		return run(ctx, cache, baseline, func(s scan) ([]tree, error) { return s.disk(ctx, name, func(files) {}) })
	default:
		return Survey{}, InputError{errors.New("it is not a Linux program, " +
			"a tar archive (plain, gzip, zstd or bzip2) or a qcow2 or raw disk")}
	}
	only := &layer{slots: map[string]*slot{name: {program: program}}}
	return Survey{Baseline: baseline, Programs: judge([]tree{{layers: []*layer{only}}}, baseline)}, nil
}

// folder follows no symbolic link below the top: in an unpacked image, one would lead to the host's own files.
func (s scan) folder(ctx context.Context, dir string) ([]tree, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	open := func(name string) (*os.File, error) { return root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0) }
	trees, err := s.store(func(name string) (io.ReadCloser, error) { return open(name) }).images(ctx, dir)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir, err)
	} else if trees != nil {
		return trees, nil
	}
	l := newLayer()
	err = fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			var f *os.File
			if f, err = open(name); err == nil {
				err = s.addFile(ctx, l, filepath.Join(dir, name), f)
			}
		}
		if err != nil {
			s.skip(filepath.Join(dir, name), err)
		}
		return context.Cause(ctx)
	})
	return []tree{{layers: []*layer{l}}}, err
}

func (s scan) addFile(ctx context.Context, l *layer, name string, f *os.File) error {
	info, err := f.Stat()
	if err != nil || !startsWith(f, isa.Magic) {
		return errors.Join(err, f.Close())
	}
	l.slots[name] = s.examine(ctx, name, io.NewSectionReader(f, 0, info.Size()), f.Close)
	return nil
}

// Survey is the verdicts for all the programs in one place.
type Survey struct {
	Baseline isa.Level `json:"baseline"`
	Programs []Program `json:"programs"`
	unread   finding.List
}

// Findings has an error for each definite need, and a warning for what could not be judged.
func (s Survey) Findings() finding.List {
	var needs, doubts finding.List
	for _, p := range s.Programs {
		switch p.Answer {
		case isa.Needs:
			needs = append(needs, newFinding(finding.Error, p.subject(), p.need(s.Baseline),
				fmt.Sprintf("use a build for %s, or run it only on nodes of %s", s.Baseline, p.Needs)))
		case isa.Undetermined:
			doubts = append(doubts, newFinding(finding.Warning, p.subject(), "undetermined: "+p.Reason, ""))
		}
	}
	if len(s.Programs) == 0 {
		doubts = append(doubts, newFinding(finding.Warning, "programs", "there are none to examine",
			"give an archive or a disk by its own path, since those in a folder are not opened"))
	}
	return append(append(append(finding.List{}, needs...), doubts...), s.unread...)
}

// Summary is one answer for a whole survey: the worst of its programs'.
type Summary struct {
	Answer isa.Answer `json:"answer"`
	Needs  isa.Level  `json:"needs,omitempty"`
	Counts struct {
		Runs         int `json:"runs"`
		Chooses      int `json:"chooses"`
		Undetermined int `json:"undetermined"`
		Needs        int `json:"needs"`
	} `json:"counts"`
}

// Summary is undetermined if there are no programs, or if some could not be looked at.
func (s Survey) Summary() (sum Summary) {
	count := map[isa.Answer]int{}
	for _, p := range s.Programs {
		count[p.Answer]++
		sum.Needs = max(sum.Needs, p.Needs)
	}
	c := &sum.Counts
	c.Runs, c.Chooses = count[isa.Runs], count[isa.Chooses]
	c.Undetermined, c.Needs = count[isa.Undetermined], count[isa.Needs]
	switch {
	case c.Needs > 0:
		sum.Answer = isa.Needs
	case c.Undetermined > 0 || len(s.unread) > 0 || len(s.Programs) == 0:
		sum.Answer = isa.Undetermined
	case c.Chooses > 0:
		sum.Answer = isa.Chooses
	default:
		sum.Answer = isa.Runs
	}
	return sum
}

func (p Program) subject() string {
	if p.Image == "" {
		return printable(p.Path)
	}
	return printable(p.Path) + " in " + printable(p.Image)
}

// printable keeps a name in an image from steering the terminal.
func printable(name string) string {
	if quoted := fmt.Sprintf("%q", name); quoted[1:len(quoted)-1] != name {
		return quoted
	}
	return name
}

func (p Program) need(baseline isa.Level) string {
	text := fmt.Sprintf("needs %s: %s", p.Needs, p.Reason)
	if p.Instruction != "" {
		text += ", and it has " + p.Instruction
	}
	return text + ", so on " + baseline.String() + " it refuses to start or dies of an illegal instruction"
}

func newFinding(severity finding.Severity, subject, problem, fix string) finding.Finding {
	return finding.Finding{Severity: severity, Subject: subject, Problem: problem, Fix: fix}
}

// Report is what is wrong with a disk.
type Report struct {
	Leftovers, Programs finding.List
	Looked              int // programs examined
	// Lacking is the programs that an adopted disk must have, and has not.
	Lacking finding.List
}

// Disk inspects a qcow2 or raw disk. A program may need more than the image's baseline if one of the
// patterns in allow matches its path, or a folder above it, in the disk or in a container image.
func Disk(ctx context.Context, diskPath, cache string, img artifact.Image, allow []string) (Report, error) {
	baseline, err := isa.ParseLevel(img.CPU)
	if err != nil {
		return Report{}, err
	}
	var report Report
	survey, err := run(ctx, cache, baseline, func(s scan) ([]tree, error) {
		return s.disk(ctx, diskPath, func(fs files) {
			if img.Adopted == nil {
				report.Leftovers = leftovers(fs, img.Inputs.Local)
			} else {
				report.Leftovers, report.Lacking = adoptedLeftovers(fs, img.Adopted.Allow), lacking(fs)
			}
		})
	})
	if err != nil {
		return Report{}, fmt.Errorf("inspect %s: %w", diskPath, err)
	}
	fix := "use a build for %s, set `cpu: %s` in the catalog, or add %s to cpu_allow"
	if img.Adopted != nil {
		allow = slices.Concat(allow, img.Adopted.Allow)
		fix = "use a build for %s, or adopt the disk with --cpu %s or --allow %s"
	}
	for _, p := range survey.Programs {
		if p.Answer != isa.Needs {
			continue
		}
		f := newFinding(finding.Error, p.subject(), p.need(baseline),
			fmt.Sprintf(fix, baseline, p.Needs, printable(p.Path)))
		if slices.ContainsFunc(append(p.links, p.Path), func(name string) bool { return allowed(allow, name) }) {
			f = newFinding(finding.Info, f.Subject, f.Problem+"; cpu_allow permits it", "")
		}
		report.Programs = append(report.Programs, f)
	}
	report.Programs, report.Looked = append(report.Programs, survey.unread...), len(survey.Programs)
	return report, nil
}

func allowed(patterns []string, name string) bool {
	return matchesAny(patterns, name) || name != "/" && allowed(patterns, path.Dir(name))
}

// run judges the trees that read finds.
func run(ctx context.Context, cache string, baseline isa.Level, read func(scan) ([]tree, error)) (Survey, error) {
	work, err := scratch.New(ctx, cache, "inspect")
	if err != nil {
		return Survey{}, err
	}
	defer work.Remove()
	trees, unread, err := scan{work: work.Path}.read(read)
	if err != nil {
		return Survey{}, err
	}
	survey := Survey{Baseline: baseline, Programs: judge(trees, baseline)}
	for _, u := range unread {
		survey.unread = append(survey.unread,
			newFinding(finding.Warning, printable(u.subject), "not examined: "+u.err.Error(), ""))
	}
	return survey, nil
}

func (s scan) disk(ctx context.Context, diskPath string, look func(files)) ([]tree, error) {
	disk, err := diskimage.Open(ctx, diskPath, s.work)
	if err != nil {
		return nil, err
	}
	return s.root(ctx, disk.Root, look)
}

// isKernelModule spares a look into thousands of files that are no programs, and may have to be inflated for it.
func isKernelModule(name string) bool {
	return strings.HasPrefix(unmerged(name), "/lib/modules/") && strings.Contains(path.Base(name), ".ko")
}

// root returns the root file system and then the pre-pulled images. It shows the files to look while they can be read.
func (s scan) root(ctx context.Context, fileSystem ext4.FS, look func(files)) (trees []tree, err error) {
	root, err := fileSystem.Open()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, s.Wait(), root.Close()) }()
	fs, slots, system, snapshots := files{}, map[string]*slot{}, newLayer(), map[string]*layer{}
	err = root.Walk(ctx, func(h *tar.Header, content *io.SectionReader) error {
		name := absolute(h.Name)
		id, inner, unpacked := inSnapshot(name)
		if !unpacked {
			inner = name
		}
		switch {
		case h.Typeflag == tar.TypeLink:
			fs[name], slots[name] = fs[absolute(h.Linkname)], slots[absolute(h.Linkname)]
		case h.Typeflag != tar.TypeDir:
			fs[name] = file{h.Typeflag, content}
			if !isKernelModule(inner) && startsWith(content, isa.Magic) || s.wants(inner, h) {
				slots[name] = s.examine(ctx, inner, content, func() error { return nil })
			}
		}
		if unpacked {
			if snapshots[id] == nil {
				snapshots[id] = newLayer()
			}
			snapshots[id].add(inner, h, slots[name])
		} else if slots[name] != nil {
			system.slots[name] = slots[name]
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	look(fs)
	return append([]tree{{layers: []*layer{system}}}, s.prePulled(ctx, fs, snapshots)...), context.Cause(ctx)
}
