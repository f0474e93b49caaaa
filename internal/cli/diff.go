package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/app/survey"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/diff"
	"github.com/nodekiln/nodekiln/internal/store/channel"
)

func (a *app) diffCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff A B",
		Short: "Show what changed between two builds, or two indexes of a channel",
		Long: "A build is an image's folder, a SHA-256, an image ID, or a name or version.\n" +
			"A name means the build that --channel or --cloud lists, or else the one in --out.\n" +
			"An index is its number in --channel, `latest`, or its file or URL.\n" +
			"What the evidence cannot show is named. It exits 0 whether or not anything differs.",
		Example: "  nodekiln diff 1.34.2 1.34.3\n" +
			"  nodekiln diff debian-13-kube-v1.34.3 out/debian-13-kube-v1.34.3 --channel s3://images/k8s\n" +
			"  nodekiln diff 41 latest --channel s3://images/k8s --markdown",
		Args: cobra.ExactArgs(2),
	}
	markdown := a.takeSources(cmd).Bool("markdown", false, "print the result in Markdown")
	return runs(cmd, func(ctx context.Context, args []string) error {
		args = slice.Map(args, strings.TrimSpace)
		compare := a.diffBuilds
		switch first, second := indexWord.MatchString(args[0]), indexWord.MatchString(args[1]); {
		case *markdown && a.json:
			return usagef("give either --markdown or --json")
		case first != second:
			return usagef("one of these is an index, and one a build; give two of a kind")
		case first:
			compare = a.diffIndexes
		}
		sources, unreached, err := a.sources(ctx, a.given("cloud"))
		if err = errors.Join(err, unreached); err != nil {
			return err
		}
		diffs, err := compare(ctx, sources, args)
		if err != nil {
			return err
		}
		if sources.Trusted == nil && (a.given("channel") || indexWord.MatchString(args[0])) {
			progress.Warnf(ctx, "no index was verified; --key does that")
		}
		result := struct {
			Diffs []diff.Diff `json:"diffs"`
		}{diffs}
		return answer(a, result, func(w io.Writer) {
			switch {
			case len(diffs) == 0:
				say(w, "Both indexes list the same builds.")
			case *markdown:
				fmt.Fprint(w, diff.Markdown(diffs, 0))
			default:
				printDiffs(w, diffs)
			}
		})
	})
}

func (a *app) diffBuilds(ctx context.Context, sources survey.Sources, words []string) ([]diff.Diff, error) {
	find := sync.OnceValues(func() (survey.Survey, error) { return sources.Find(ctx) })
	var builds [2]*survey.Build
	for i, word := range words {
		var err error
		if dir, ok := imageFolder(word); ok {
			builds[i], err = survey.InFolder(dir)
		} else if found, failure := find(); failure != nil {
			err = failure
		} else {
			builds[i], err = found.Pick(artifact.Selector(word))
		}
		if err != nil {
			return nil, err
		}
	}
	d, err := survey.Diff(ctx, builds[0], builds[1])
	return []diff.Diff{d}, err
}

// imageFolder also takes a file in one, such as the disk.
func imageFolder(path string) (artifact.Dir, bool) {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		path = filepath.Dir(path)
	}
	return artifact.Dir(path), err == nil && exists(filepath.Join(path, artifact.ImageFile))
}

// indexWord is a number or latest, alone or as a file of some channel. A SHA-256 has at least 12 digits.
var indexWord = regexp.MustCompile(`^(?:([1-9]\d{0,8})|(?i:latest)|(|.*/)index(?:/([1-9]\d{0,8}))?(\.json))$`)

func (a *app) diffIndexes(ctx context.Context, sources survey.Sources, words []string) ([]diff.Diff, error) {
	var indexes [2]survey.Index
	for i, word := range words {
		parts := indexWord.FindStringSubmatch(word)
		number, _ := strconv.Atoi(parts[1] + parts[3]) // none is the newest
		c, err := a.channelOfIndex(sources, parts[2], parts[4] != "")
		if err != nil {
			return nil, release.Usage(err)
		}
		if indexes[i], err = sources.ReadIndex(ctx, c, number); err != nil {
			return nil, err
		}
	}
	return survey.DiffIndexes(ctx, indexes[0], indexes[1])
}

func (a *app) channelOfIndex(sources survey.Sources, place string, isFile bool) (*channel.Channel, error) {
	switch {
	case isFile:
		return channel.Open(cmp.Or(place, "."), a.channelConfig())
	case len(sources.Channels) != 1:
		return nil, errors.New("an index's number needs one --channel; or give its file, as in www/index/41.json")
	}
	return sources.Channels[0], nil
}

func printDiffs(w io.Writer, diffs []diff.Diff) {
	for i, d := range diffs {
		if i > 0 {
			row(w)
		}
		for _, line := range slice.Without([]string{d.Title(plain), d.Note, d.Verdict()}, []string{""}) {
			row(w, line)
		}
		rows := table{{"WHAT", "NAME", "CHANGE", "VALUE"}}
		for _, c := range slice.Map(d.Changes, diff.Change.Brief) {
			values := slice.Distinct(slice.Without([]string{c.From, c.To}, []string{""}))
			rows.add(string(c.Kind), c.Name, string(c.Action), strings.Join(values, " → "))
		}
		rows.print(w)
		for _, u := range d.Unknown {
			say(w, "Not compared: %s, for %s.", u.What, u.Why)
		}
	}
}
