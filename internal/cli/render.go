package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/secreturl"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/store/glance"
)

// answer prints a command's result: as JSON, or as text in which tabs separate columns.
// The text leaves out why anything failed, since the command's error follows it.
func answer[T any](a *app, result T, text func(w io.Writer)) error {
	a.answered = true
	if a.json {
		encoder := json.NewEncoder(a.Out)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(result)
	}
	return printAligned(a.Out, text)
}

func printAligned(out io.Writer, text func(w io.Writer)) error {
	var aligned, trimmed strings.Builder
	columns := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	text(columns)
	_ = columns.Flush() // a Builder takes everything
	for line := range strings.Lines(aligned.String()) {
		trimmed.WriteString(strings.TrimRight(line, " \n") + "\n")
	}
	_, err := io.WriteString(out, trimmed.String())
	return err
}

func row(w io.Writer, cells ...string) { fmt.Fprintln(w, strings.Join(slice.Map(cells, plain), "\t")) }

// table is a header and its rows.
type table [][]string

func (t *table) add(cells ...string) { *t = append(*t, cells) }

// print leaves out a header with no rows.
func (t table) print(w io.Writer) {
	if len(t) > 1 {
		for _, cells := range t {
			row(w, cells...)
		}
	}
}

// say prints one line.
func say(w io.Writer, format string, args ...any) { row(w, fmt.Sprintf(format, args...)) }

// plain keeps other people's text from breaking a table, or driving the terminal.
func plain(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp) {
			return ' '
		}
		return r
	}, text)
}

// printSteps prints a plan, with what each step changes in a record.
func printSteps(w io.Writer, steps []lifecycle.Step) {
	for _, step := range steps {
		say(w, "  %s", step)
		for _, line := range step.Lines {
			say(w, "    %s", line)
		}
	}
	row(w)
}

// endDryRun says that a result was only a plan.
func (a *app) endDryRun(w io.Writer) {
	if !a.verbose {
		say(w, "This was a dry run; --verbose shows each step.")
	}
}

// complain reports the error that ends a command. With --json, standard output is never left empty.
func (a *app) complain(err error) {
	failure := struct {
		Error    string            `json:"error"`
		Problems []catalog.Problem `json:"problems,omitempty"`
	}{Error: explain(err)}
	if invalid, ok := errors.AsType[*catalog.Invalid](err); ok {
		// Editors and CI systems look for file:line at the start of a line.
		for _, problem := range invalid.Problems {
			problem.File = secreturl.Redact(problem.File)
			failure.Problems = append(failure.Problems, problem)
		}
		fmt.Fprintln(a.Err, failure.Error)
	} else {
		fmt.Fprintln(a.Err, "nodekiln:", failure.Error)
	}
	if a.json && !a.answered {
		_ = answer(a, failure, nil) // there is nowhere left to report to
	}
}

// explain gives each of the joined errors once. One may be about a URL that was given for a file or a name.
func explain(err error) string {
	var texts []string
	var add func(error)
	add = func(err error) {
		joined, ok := err.(interface{ Unwrap() []error })
		if ok && errors.Join(joined.Unwrap()...).Error() == err.Error() {
			for _, part := range joined.Unwrap() {
				add(part)
			}
		} else if !slices.Contains(texts, err.Error()) {
			texts = append(texts, err.Error())
		}
	}
	add(err)
	return secreturl.Redact(strings.Join(texts, "\n"))
}

func seconds(s float64) string { return fmt.Sprintf("%.1fs", s) }

// short is as much of a digest as tells builds apart, and as commands take.
func short(sha256 string) string { return fmt.Sprintf("%.12s", sha256) }

func orDash[Text ~string](cell Text) string { return cmp.Or(string(cell), "-") }

// report prints the result of a stage command, and returns its failures.
func (a *app) report(report release.Report, err error) error {
	if err != nil {
		return err
	}
	return errors.Join(answer(a, report, func(w io.Writer) { a.printStages(w, report) }), report.Err())
}

// nextStep is what to do after each stage, if it is the command's last.
var nextStep = map[string]string{
	"build":   "`nodekiln smoke` boots the image into a cluster",
	"adopt":   "`nodekiln smoke` boots the image into a cluster",
	"smoke":   "`nodekiln sign` signs the image and its test result",
	"sign":    "`nodekiln publish` uploads the image as a candidate",
	"publish": "`nodekiln promote` makes the candidate usable",
	"promote": "`nodekiln export` writes what CAPO, Magnum and others need to use the image",
}

func (a *app) printStages(w io.Writer, report release.Report) {
	rows := table{{"IMAGE", "STAGE", "RESULT", "TIME", "DETAIL"}}
	var plans []string
	var next string
	for _, image := range report.Images {
		last := image.Steps[len(image.Steps)-1].Stage
		idle := !slices.ContainsFunc(image.Steps, func(s release.Step) bool {
			return s.Result != release.Unchanged && s.Result != release.Skipped
		})
		var planned []string
		for _, step := range image.Steps {
			if a.printDetails(w, image.Name, step); step.Result == release.Failed {
				step.Detail = ""
			}
			if step.Result == release.Done && step.Stage == last {
				next = nextStep[last]
			}
			// Where nothing has changed, the last stage says how the image stands.
			if step.Result == release.Planned && !a.verbose {
				planned = append(planned, intent(step))
			} else if a.verbose || step.Result != release.Unchanged || idle && step.Stage == last {
				rows.add(image.Name, step.Title(), string(step.Result), seconds(step.Seconds), step.Detail)
			}
		}
		if len(planned) > 0 {
			plans = append(plans, image.Name+": would "+strings.Join(planned, ", "))
		}
	}
	rows.print(w)
	for _, plan := range plans {
		row(w, plan)
	}
	if len(plans) > 0 {
		a.endDryRun(w)
	} else if next != "" && report.Err() == nil {
		say(w, "Next: %s.", next)
	}
}

// intent is what a dry run's step would do.
func intent(step release.Step) string {
	where := step.Cloud
	if step.Channel != "" {
		where = "the channel"
	}
	switch step.Stage {
	case "build":
		switch step.Detail {
		case release.OnlyRecord:
			return "keep the disk and rewrite its record"
		case release.OnlySBOM:
			return "keep the disk and write a new SBOM"
		}
	case "smoke":
		if step.Runner != "" {
			return strings.TrimSpace(fmt.Sprintf("test on %s %s", step.Runner, step.Detail))
		}
		return "test"
	case "publish":
		return "upload to " + where
	case "promote":
		hides := func(s lifecycle.Step) bool { return s.Action == string(glance.Hide) }
		if i := slices.IndexFunc(step.Plan, hides); i >= 0 {
			where += " in place of " + step.Plan[i].ImageID
		}
		return "list in " + where
	}
	return step.Stage
}

// printDetails prints what a dry run would do, and what a smoke test checked.
// Without --verbose, that is only the checks that failed or did not apply.
func (a *app) printDetails(w io.Writer, name string, step release.Step) {
	if a.verbose && step.Result == release.Planned && len(step.Plan)+len(step.ChannelPlan) > 0 {
		say(w, "%s: %s would:", name, step.Title())
		printSteps(w, slices.Concat(step.Plan, step.ChannelPlan))
	}
	checks := table{{name + ": checks"}}
	for _, c := range step.Checks {
		if !a.verbose && c.Result != artifact.Failed && c.Result != artifact.NotApplicable {
			continue
		}
		if c.Result != artifact.Passed && strings.Contains(step.Error, c.Detail) {
			c.Detail = ""
		}
		lines := strings.Split(c.Detail, "\n")
		checks.add("  "+c.Suite, c.Name, string(c.Result), seconds(c.Seconds), lines[0])
		for _, line := range lines[1:] {
			checks.add("", "", "", "", line)
		}
	}
	if checks.print(w); len(checks) > 1 {
		row(w)
	}
}

func (a *app) summaryCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "summary",
		Short: "Print each image's state and checks in Markdown, for a job summary",
		Long: "Print in Markdown what --out has of each image, with every check of its smoke test,\n" +
			"and with --cloud or --channel, what is usable there. It exits 0 whatever the checks say.",
		Example: "  nodekiln summary 1.35.6 > summary.md\n" +
			"  nodekiln summary --cloud production --channel s3://images/k8s",
	}
	a.take(cmd, "cloud channel").Lookup("cloud").Usage = cloudUsage
	return a.onImages(cmd, catalogOnly, func(ctx context.Context, p *release.Pipeline) error {
		in, err := a.lookAt(ctx)
		if err != nil {
			return err
		}
		overview, err := p.Overview(ctx, in)
		if err != nil {
			return err
		}
		return answer(a, overview, func(w io.Writer) { fmt.Fprint(w, summary(overview)) })
	})
}

// maxSummary stays under the 1 MiB beyond which GitHub shows nothing of a step's summary.
const maxSummary = 1000 << 10

func summary(overview release.Overview) string {
	var text strings.Builder
	for i, img := range overview.Images {
		head, cells := []string{"Image", "Build", "Smoke test"}, []string{img.Name, "not in this job", ""}
		if img.SHA256 != "" {
			cells[1], cells[2] = fmt.Sprintf("%.12s, %s", img.SHA256, progress.Bytes(img.Size)), smokeVerdict(img.Smoke)
		}
		for _, in := range img.Places {
			head, cells = append(head, "In "+in.Label()), append(cells, string(in.State))
		}
		if i == 0 {
			text.WriteString(markdownHead(head...))
		}
		text.WriteString(markdownRow(cells...))
	}
	for _, img := range overview.Images {
		section := checksOf(img)
		if text.Len()+len(section) > maxSummary {
			text.WriteString("\nFurther checks do not fit here. Each image's smoke.json has them all.\n")
			break
		}
		text.WriteString(section)
	}
	return text.String()
}

// smokeVerdict counts each result, so that a skipped check is never taken for a passed one.
func smokeVerdict(record *artifact.Smoke) string {
	if record == nil {
		return "no result"
	}
	count := map[artifact.Outcome]int{}
	for _, c := range record.Checks {
		count[c.Result]++
	}
	var counts []string
	for _, r := range []artifact.Outcome{artifact.Failed, artifact.Skipped, artifact.Passed, artifact.NotApplicable} {
		if count[r] > 0 {
			counts = append(counts, fmt.Sprintf("%d %s", count[r], r))
		}
	}
	if record.Passed() {
		return "✅ " + strings.Join(counts, ", ")
	}
	return "❌ " + strings.Join(counts, ", ")
}

// checksOf is folded unless the test failed.
func checksOf(img release.ImageOverview) string {
	record := img.Smoke
	if record == nil {
		return ""
	}
	open := " open"
	if record.Passed() {
		open = ""
	}
	var text strings.Builder
	on := record.Conditions
	conditions := fmt.Sprintf("%s under %s, on %s, by %s from %s.",
		seconds(record.Seconds), on.Accelerator, on.CPUModel, on.Firmware, on.DiskBus)
	if runners := artifact.Elsewhere(record.Runners()); runners != "" {
		conditions = "Tested on " + runners + "."
	}
	fmt.Fprintf(&text, "\n<details%s><summary>%s: %s</summary>\n\n%s\n\n%s", open, img.Name, smokeVerdict(record),
		markdownText(conditions), markdownHead("Suite", "Check", "Result", "Time", "Seen"))
	for _, c := range record.Checks {
		text.WriteString(markdownRow(c.Suite, c.Name, string(c.Result), seconds(c.Seconds), c.Detail))
		for _, advice := range [][2]string{{"cause", c.Cause}, {"fix", c.Fix}} {
			if advice[1] != "" {
				text.WriteString(markdownRow("", "", advice[0], "", advice[1]))
			}
		}
	}
	return text.String() + "\n</details>\n"
}

func markdownHead(titles ...string) string {
	return markdownRow(titles...) + strings.Repeat("|---", len(titles)) + "|\n"
}

func markdownRow(cells ...string) string {
	return "| " + strings.Join(slice.Map(cells, markdownText), " | ") + " |\n"
}

// markdownText makes one short line with no markup. Much of it is what a guest has printed.
func markdownText(text string) string {
	const width = 500
	letters := []rune(strings.Join(strings.Fields(text), " "))
	if len(letters) > width {
		letters = append(letters[:width-1], '…')
	}
	var plain strings.Builder
	for _, r := range letters {
		switch {
		case strings.ContainsRune("\\`*_[]<>|&~$", r):
			fmt.Fprintf(&plain, "&#%d;", r)
		case r >= ' ':
			plain.WriteRune(r)
		}
	}
	return plain.String()
}
