package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/github"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/compat"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	updates "github.com/nodekiln/nodekiln/internal/input/update"
)

// catalogFlags choose among the catalog's images, and say how they are built and judged.
type catalogFlags struct {
	selection              catalog.Selection
	jobs                   int
	replaceAdopted, strict bool
	tables                 []string
	kubernetesRoot         string // lock's --trusted-root
	releasesAPI            string
}

func (c *catalogFlags) define(flags *pflag.FlagSet) {
	flags.StringArrayVar(&c.selection.Variants, "variant", nil, "only this variant (`name`); repeats")
	flags.StringVar(&c.selection.CPU, "cpu", "", "take each image at this CPU baseline (`level`), as its own variant")
	flags.IntVarP(&c.jobs, "jobs", "j", 1, "how many images to work on at once")
	flags.BoolVar(&c.replaceAdopted, "replace-adopted", false, "build an image even where an adopted disk has its name")
	flags.StringVar(&c.releasesAPI, "releases-api", "",
		"read releases at this `URL`, without the token, where $GITHUB_API_URL is a server of your own")
	flags.BoolVar(&c.strict, "strict", false, "exit 1 for a warning too")
	flags.StringArrayVar(&c.tables, "compatibility", nil, "a `file` of further rows for the compatibility table; "+
		"repeats (compatibility.yaml beside the catalog is always read)")
}

// hasCatalog is for a command that can do without one. One that was named counts, so that a mistyped name is an error.
func (a *app) hasCatalog() bool { return a.given("catalog") || exists(a.catalog) }

// compatibility reads the table, with the user's own rows.
func (a *app) compatibility() (*compat.Table, error) {
	files := a.tables
	if beside := filepath.Join(filepath.Dir(a.catalog), "compatibility.yaml"); exists(beside) {
		files = append([]string{beside}, files...)
	}
	table, err := compat.Load(files...)
	return table, release.Usage(err)
}

func (a *app) config() (release.Config, error) {
	table, err := a.compatibility()
	return release.Config{
		Catalog: a.catalog, Out: a.out, Fetch: a.fetch, Version: version(), Table: table,
		Selection: a.selection, Jobs: a.jobs, ReplaceAdopted: a.replaceAdopted, GitHub: a.gitHub(),
		KubernetesRoot: cmp.Or(a.kubernetesRoot, a.get("NODEKILN_KUBERNETES_ROOT")),
		// A mistyped --catalog must not spare an adopted image the catalog's suites.
		CatalogOptional: a.catalog == defaultCatalog,
	}, err
}

// Whether a command also takes the adopted images in --out.
const catalogOnly, withAdopted = false, true

func (a *app) open(ctx context.Context, versions []string, adopted bool) (*release.Pipeline, error) {
	if a.jobs < 1 {
		return nil, usagef("--jobs is %d; it must be 1 or more", a.jobs)
	}
	if slices.Contains(a.selection.Variants, "") {
		return nil, usagef("--variant is empty; the plain image's is called default")
	}
	config, err := a.config()
	if err != nil {
		return nil, err
	}
	config.Selection.Versions, config.WithAdopted = versions, adopted
	return release.Open(ctx, config)
}

// selects lets a command take versions as arguments, --variant and --cpu.
func (a *app) selects(cmd *cobra.Command) {
	a.take(cmd, "variant cpu")
	cmd.Use += " [VERSION...]"
	cmd.ValidArgsFunction = a.offer(func(img catalog.Image) string { return img.Kubernetes })
	_ = cmd.RegisterFlagCompletionFunc("variant", a.offer(func(img catalog.Image) string { return img.Variant }))
}

// offer lets a shell complete a word from the catalog's images.
func (a *app) offer(word func(catalog.Image) string) cobra.CompletionFunc {
	return func(*cobra.Command, []string, string) (words []string, _ cobra.ShellCompDirective) {
		if c, err := catalog.Load(a.catalog); err == nil {
			words = slice.Distinct(slice.Map(c.Images(), word))
		}
		return words, cobra.ShellCompDirectiveNoFileComp
	}
}

// onImages makes a command work on the images that its arguments select.
func (a *app) onImages(
	cmd *cobra.Command, adopted bool, work func(context.Context, *release.Pipeline) error,
) *cobra.Command {
	a.selects(cmd)
	return runs(cmd, func(ctx context.Context, args []string) error {
		p, err := a.open(ctx, args, adopted)
		if err != nil {
			return err
		}
		return work(ctx, p)
	})
}

// withFolder is onImages for a stage whose first argument is a folder.
func (a *app) withFolder(
	run func(*release.Pipeline, context.Context, string) (release.Report, error), cmd *cobra.Command,
) *cobra.Command {
	a.selects(cmd)
	cmd.Args, cmd.ValidArgsFunction = cobra.MinimumNArgs(1), nil
	return runs(cmd, func(ctx context.Context, args []string) error {
		if args[0] == "" {
			return usagef("the folder's name is empty")
		}
		p, err := a.open(ctx, args[1:], catalogOnly)
		if err != nil {
			return err
		}
		return a.report(run(p, ctx, args[0]))
	})
}

func (a *app) planCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "plan",
		Short: "List the catalog's images and the stage that each has reached",
		Long: "List the catalog's images and the stage that each has reached, and warn of what the compatibility\n" +
			"table has against them. It needs no lock, and no network unless --cloud or --channel asks what is\n" +
			"missing or outdated there. A missing or revoked image means exit 1.\n" +
			"With --matrix it prints the images that are missing, or were built from other inputs than the lock's,\n" +
			"as a job matrix for GitHub Actions, and exits 0.",
		Example: "  nodekiln plan\n  nodekiln plan '>=1.35' --json\n" +
			"  nodekiln plan --cloud production --channel https://images.example.org/\n" +
			"  nodekiln plan --matrix --channel s3://images/k8s",
	}
	a.selects(cmd)
	flags := a.take(cmd, "cloud channel strict compatibility")
	flags.Lookup("cloud").Usage = cloudUsage
	asMatrix := flags.Bool("matrix", false, "print the images to build, as one line of JSON for a workflow's matrix")
	most := flags.Int("max-images", release.MaxMatrix, "with --matrix, leave all beyond this `number` to a later run")
	reinstate := flags.StringArray("reinstate", nil,
		"with --matrix, build this revoked image (`name`) again, from inputs that have changed; repeats")
	return runs(cmd, func(ctx context.Context, args []string) error {
		switch {
		case a.given("max-images") && (!*asMatrix || *most < 1 || *most > release.MaxMatrix):
			return usagef("--max-images goes with --matrix, and is from 1 to %d, GitHub's limit", release.MaxMatrix)
		case len(*reinstate) > 0 && !*asMatrix:
			return usagef("--reinstate goes with --matrix")
		case *asMatrix && a.strict:
			return usagef("--matrix judges nothing; run `nodekiln plan --strict` by itself")
		}
		p, err := a.open(ctx, args, !*asMatrix) // no job can build an adopted image
		if err != nil {
			return err
		}
		in, err := a.lookAt(ctx)
		if err != nil {
			return err
		}
		if *asMatrix {
			matrix, err := p.Matrix(ctx, in, *most, *reinstate...)
			if err != nil {
				return err
			}
			return answer(a, matrix, func(w io.Writer) { _ = json.NewEncoder(w).Encode(matrix) })
		}
		plan, err := p.Plan(ctx, in)
		if err != nil {
			return err
		}
		for _, f := range plan.Findings {
			progress.Warnf(ctx, "%s", f)
		}
		if a.strict {
			err = plan.Findings.Verdict(true)
		}
		return errors.Join(answer(a, plan, func(w io.Writer) { printPlan(w, plan) }), plan.Err(), err)
	})
}

func printPlan(w io.Writer, plan release.Plan) {
	scans := slices.ContainsFunc(plan.Images, func(img release.PlannedImage) bool { return img.Scan != "" })
	for i, img := range plan.Images {
		if img.Outdated {
			img.Stage += " (outdated)"
		} else if img.Adopted {
			img.Stage += " (adopted)"
		}
		if runners := artifact.Elsewhere(img.Awaits); runners != "" {
			img.Stage += ", awaits " + runners
		}
		head := []string{"NAME", "KUBERNETES", "VARIANT", "OS", "CPU"}
		cells := []string{img.Name, img.Kubernetes, img.Variant, img.OS, img.CPU}
		if scans {
			head, cells = append(head, "SCAN"), append(cells, orDash(img.Scan))
		}
		head, cells = append(head, "STAGE"), append(cells, img.Stage)
		for _, in := range img.Places {
			head, cells = append(head, strings.ToUpper(in.Label())), append(cells, string(in.State))
		}
		if i == 0 {
			row(w, head...)
		}
		row(w, cells...)
	}
}

func (a *app) lockCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "lock",
		Short: "Resolve every input to a URL and a digest",
		Long: "Resolve every input to a URL and a digest, in versions.lock beside the catalog.\n" +
			"What the lock has already stays, unless you ask to refresh it.",
		Example: "  nodekiln lock\n  nodekiln lock --refresh-os    # take up security updates\n" +
			"  nodekiln lock --verify-signatures\n  nodekiln lock --check",
	}
	var options lock.Options
	flags := cmd.Flags()
	flags.BoolVar(&options.Refresh, "refresh", false, "resolve everything again")
	flags.BoolVar(&options.RefreshOS, "refresh-os", false, "resolve the OS packages again")
	check := flags.Bool("check", false, "change nothing, and exit 1 if the lock lacks something; needs no network")
	verifies := flags.Bool("verify-signatures", false,
		"verify Kubernetes's signatures on its binaries, now and in later runs, until it is given as =false")
	flags.StringVar(&a.kubernetesRoot, "trusted-root", "", "a copy (`file`) of the public Sigstore's trusted root, "+
		"for those signatures ($NODEKILN_KUBERNETES_ROOT; default: download it)")
	return a.onImages(cmd, catalogOnly, func(ctx context.Context, p *release.Pipeline) error {
		switch options.RefreshOS = options.RefreshOS || options.Refresh; {
		case *check && options.RefreshOS:
			return usagef("--check changes nothing, so it cannot refresh; give one or the other")
		case *check && a.given("verify-signatures"):
			return usagef("--check verifies no signature; it finds those missing from a lock that has them")
		case *check:
			return a.report(p.CheckLock(ctx))
		case a.given("verify-signatures"):
			options.VerifySignatures = verifies
		}
		locked, failure := p.Lock(ctx, options)
		if failure != nil && !locked.Written {
			return failure
		}
		return errors.Join(failure, answer(a, locked, func(w io.Writer) {
			if a.printLocked(w, locked); locked.Written && failure == nil {
				say(w, "Next: commit it with the catalog, and run `nodekiln release`.")
			}
		}))
	})
}

// printLocked only counts what is new, unless it is asked for more: a first lock adds many entries.
func (a *app) printLocked(w io.Writer, locked release.Locked) {
	added := 0
	for _, change := range locked.Changes {
		if change.Action == lock.Added && !a.verbose {
			added++
		} else {
			row(w, change.String())
		}
	}
	switch {
	case !locked.Written:
		say(w, "%s is up to date.", locked.File)
	case added > 0:
		say(w, "Wrote %s. New entries: %d; --verbose lists them.", locked.File, added)
	default:
		say(w, "Wrote %s.", locked.File)
	}
}

func (a *app) fetchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "fetch",
		Short:   "Download what the lock names into the cache",
		Example: "  nodekiln fetch\n  nodekiln fetch 1.35 --mirror https://mirror.example.org --ca-file site-ca.pem",
	}
	return a.onImages(cmd, catalogOnly, func(ctx context.Context, p *release.Pipeline) error {
		return a.report(p.Fetch(ctx))
	})
}

func (a *app) mirrorCommand() *cobra.Command {
	return a.withFolder((*release.Pipeline).Mirror, &cobra.Command{
		Use:   "mirror DIR",
		Short: "Save all that the lock names in a folder, for a site with no network",
		Example: "  nodekiln mirror /media/usb/mirror\n" +
			"  nodekiln build --mirror /media/usb/mirror    # at the other site",
	})
}

func (a *app) schemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "schema",
		Short:   "Print the catalog's JSON Schema",
		Example: "  nodekiln schema > versions.schema.json",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			_, err := a.Out.Write(catalog.Schema())
			return err
		},
	}
}

func (a *app) updateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "update",
		Short: "Add upstream's new releases to the catalog and the lock",
		Long: "Add the newest stable patch to each series that is not held, and refresh the lock if there is one.\n" +
			"Releases are read from GitHub, with $GITHUB_TOKEN and $GITHUB_API_URL if they are set.",
		Example: "  nodekiln update\n  nodekiln update --check\n" +
			"  nodekiln update --new-series --components --drop-ended --dry-run\n" +
			"  nodekiln update --refresh-os --pull-request --repo example/images",
		Args: cobra.NoArgs,
	}
	var u release.Update
	flags := a.take(cmd, "strict dry-run releases-api")
	flags.BoolVar(&u.NewSeries, "new-series", false, "also add series that are newer than the catalog's")
	flags.BoolVar(&u.Components, "components", false, "also move containerd, runc, cni and crictl to the newest patch")
	flags.BoolVar(&u.DropEnded, "drop-ended", false, "also remove series that are past their end of life")
	flags.BoolVar(&u.RefreshOS, "refresh-os", false, "also resolve the OS packages again")
	flags.BoolVar(&u.Check, "check", false, "change nothing, and exit 1 if the catalog is behind")
	flags.BoolVar(&u.PullRequest, "pull-request", false, "open or update a pull request, and change no file here")
	flags.StringVar(&u.Repository, "repo", "", "the catalog's repository, as `OWNER/NAME` ($GITHUB_REPOSITORY)")
	flags.StringVar(&u.Base, "base", "", "the `branch` that the pull request is for (default: the repository's)")
	flags.BoolVar(&u.Force, "force", false, "overwrite people's commits on the pull request's branch if need be")
	return runs(cmd, func(ctx context.Context, _ []string) error {
		if err := a.completeUpdate(&u); err != nil {
			return release.Usage(err)
		}
		p, err := a.open(ctx, nil, catalogOnly)
		if err != nil {
			return err
		}
		result, err := p.Update(ctx, u)
		if err != nil {
			return err
		}
		return conclude(a, result, result.Findings, func(w io.Writer) { printUpdate(w, result) })
	})
}

func (a *app) gitHub() release.GitHub {
	token := strings.TrimSpace(a.get("GITHUB_TOKEN"))
	return release.GitHub{API: a.get("GITHUB_API_URL"), Token: token, ReleasesAPI: a.releasesAPI}
}

func (a *app) completeUpdate(u *release.Update) error {
	u.DryRun, u.GitHub = a.dryRun, a.gitHub()
	switch {
	case u.Check && (u.PullRequest || u.RefreshOS):
		return errors.New("--check only compares the catalog with the releases; " +
			"with --pull-request or --refresh-os, use --dry-run")
	case !u.PullRequest && (u.Repository != "" || u.Base != "" || u.Force):
		return errors.New("--repo, --base and --force go with --pull-request")
	case !u.PullRequest:
		return nil
	case u.Token == "":
		return errors.New("--pull-request needs GITHUB_TOKEN, with the right to write contents and pull requests")
	}
	u.Repository = strings.TrimSpace(cmp.Or(u.Repository, a.get("GITHUB_REPOSITORY")))
	return github.CheckRepository(u.Repository)
}

func printUpdate(w io.Writer, result release.Updated) {
	rows, behind := table{{"WHERE", "CHANGE", "DAYS", "STATUS", "DETAIL"}}, false
	for _, c := range result.Changes {
		days, status := strconv.Itoa(c.Days), string(c.Status)
		if c.Deadline > 0 {
			days += " of " + strconv.Itoa(c.Deadline)
		}
		if c.Status == updates.Applied && result.DryRun {
			status = "planned"
		} else if c.Status == updates.Applied && result.PullRequest != nil {
			status = "proposed"
		}
		behind = behind || c.Status == updates.Behind || c.Status == updates.Waiting || c.Status == updates.ByHand
		rows.add(c.Where, c.String(), days, status, c.Detail)
	}
	if rows.print(w); len(result.Changes) > 0 {
		fmt.Fprintln(w)
	}
	for _, change := range result.LockChanges {
		fmt.Fprintln(w, "lock:", change)
	}
	switch files, pull := strings.Join(result.Files, " and "), result.PullRequest; {
	case files == "" && behind:
		fmt.Fprintf(w, "%s is behind, and stays as it is.\n", result.Catalog)
	case files == "" && pull != nil && pull.Action == github.Leave && pull.URL != "":
		fmt.Fprintf(w, "There is nothing to propose; %s is still open.\n", pull.URL)
	case files == "":
		fmt.Fprintf(w, "%s is up to date.\n", result.Catalog)
	case pull != nil:
		printPullRequest(w, *pull, result.DryRun)
	case result.DryRun:
		fmt.Fprintf(w, "Would write %s.\n", files)
	default:
		fmt.Fprintf(w, "Wrote %s.\nNext: commit that, and run `nodekiln release`.\n", files)
	}
}

func printPullRequest(w io.Writer, pull github.PullRequest, dryRun bool) {
	switch {
	case pull.Action == github.Leave:
		fmt.Fprintf(w, "%s proposes this already.\n", pull.URL)
	case pull.Action == github.Declined:
		fmt.Fprintf(w, "%s proposed this and was closed; reopen it if you want it.\n", pull.URL)
	case dryRun:
		fmt.Fprintf(w, "Would %s the pull request from %s to %s in %s (push: %s).\n",
			pull.Action, pull.Branch, pull.Base, pull.Repository, pull.Push)
		for _, commit := range pull.Overwritten {
			fmt.Fprintln(w, "Would overwrite the commit", commit)
		}
		fmt.Fprintf(w, "\n%s\n\n%s", pull.Title, pull.Body)
	case pull.Action == github.Open:
		fmt.Fprintf(w, "Opened %s: %s\n", pull.URL, pull.Title)
	default:
		fmt.Fprintf(w, "Updated %s: %s\n", pull.URL, pull.Title)
	}
}
