package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nodekiln/nodekiln/internal/app/operate"
	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/app/survey"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/grype"
	"github.com/nodekiln/nodekiln/internal/image/affected"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/lifecycle"
	"github.com/nodekiln/nodekiln/internal/store/glance"
)

func (a *app) affectedCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "affected ID|PACKAGE",
		Short: "Find the builds and servers that have a vulnerability, and the build that mends it",
		Long: "Ask about an advisory's ID, which takes grype, or about a package and its versions, which does not.\n" +
			"It judges every build in --out, the channels and the clouds, superseded and revoked ones too.\n" +
			"With neither --channel nor --cloud, it also asks the cloud that $OS_CLOUD or $OS_AUTH_URL names.\n" +
			"It exits 1 if anything is affected, or if that cannot be told.",
		Example: "  nodekiln affected CVE-2025-31133 --cloud production --channel s3://images/k8s\n" +
			"  nodekiln affected 'runc<1.2.8 || >=1.3.0,<1.3.3' --cloud production --kubeconfig management.yaml\n" +
			"  nodekiln affected 'kernel<6.12.48-1' --json",
		Args: cobra.ExactArgs(1),
	}
	flags := a.takeSources(cmd)
	forChannel(flags, "key", identityFlags)
	a.takeKubeconfigs(flags)
	flags.Lookup("kubeconfig").Usage = "the `file` of a management cluster, which tells each server's cluster; repeats"
	return runs(cmd, func(ctx context.Context, args []string) error {
		q, err := affected.Parse(args[0])
		if err != nil {
			return release.Usage(err)
		}
		found, incomplete, err := a.takeCensus(ctx)
		if err != nil {
			return err
		}
		e, err := found.Judge(ctx, q, func() (*grype.Scanner, error) { return grype.Open(ctx, a.fetch.Cache) })
		if err != nil {
			return errors.Join(err, incomplete)
		}
		printed := answer(a, e, func(w io.Writer) { printExposure(w, e, a.verbose) })
		return errors.Join(printed, e.Err(), incomplete)
	})
}

// takeCensus goes on without a source that fails, for an answer is wanted at once.
func (a *app) takeCensus(ctx context.Context) (found survey.Survey, incomplete, err error) {
	if !a.given("channel") {
		if _, err := a.openChannel(); err != nil { // which refuses the flags that need one
			return found, nil, err
		}
	}
	management, err := a.management(ctx)
	if err != nil {
		return found, nil, err
	}
	inCloud := a.given("cloud kubeconfig") || !a.given("channel") && a.get("OS_CLOUD")+a.get("OS_AUTH_URL") != ""
	sources, unreached, err := a.sources(ctx, inCloud)
	if err != nil {
		return found, nil, err
	}
	sources.WithServers, sources.Management = true, management
	found, incomplete = sources.Gather(ctx)
	if incomplete = errors.Join(unreached, incomplete); incomplete != nil {
		found.Limits = append(found.Limits, "this answer is incomplete: a source has failed")
	}
	if !inCloud {
		found.Limits = append(found.Limits, "no server was looked at; --cloud does that")
	}
	if len(found.Builds)+len(found.Untraced) == 0 || ctx.Err() != nil {
		const none = "there is no build to judge; --out, --channel and --cloud say where to look"
		err = cmp.Or(incomplete, errors.New(none))
	}
	return found, incomplete, err
}

func printExposure(w io.Writer, e survey.Exposure, verbose bool) {
	say(w, "Looked in: %s", strings.Join(e.Looked, ", "))
	if e.Scanner != nil {
		say(w, "By grype's database of %s, %s is about: %s", e.Scanner.Database.Format(time.DateOnly),
			strings.Join(append([]string{e.Query}, e.Aliases...), " = "), some(e.Subjects, verbose))
	}
	servers := table{{"SERVER", "ID", "STATUS", "CLOUD", "PROJECT", "CLUSTER", "IMAGE", "BUILD", "VERDICT"}}
	add := func(s glance.Server, image, build string, verdict affected.Verdict) {
		project := cmp.Or(s.Project, "-")
		if s.ProjectName != "" {
			project = s.ProjectName + " (" + s.Project + ")"
		}
		servers.add(s.Name, s.ID, cmp.Or(s.Status, "not visible"), orDash(s.Cloud), project, orDash(s.Cluster),
			image, build, string(verdict))
	}
	for _, b := range e.Builds {
		if b.Verdict.Passes() && !verbose {
			continue
		}
		printJudged(w, b, verbose)
		for _, s := range b.Servers() {
			add(s, b.Name, short(b.SHA256), b.Verdict)
		}
	}
	for _, s := range e.Untraced {
		add(s, s.Doubt, "-", affected.Unknown)
	}
	if len(servers) > 1 {
		row(w)
	}
	servers.print(w)
	row(w)
	if n := len(e.With(affected.NotAffected)); n > 0 {
		say(w, "Not affected: %s.", survey.Count(n, "build"))
	}
	if builds := e.With(affected.NotFound); len(builds) > 0 {
		say(w, "Not found in any package: %s. What a program in no package links is not seen, as with %s.",
			survey.Count(len(builds), "build"), builds[0].Doubts[0].Place)
	}
	if e.Others > 0 {
		say(w, "Not judged: %s whose image is not known as nodekiln's.", survey.Count(e.Others, "server"))
	}
	for _, limit := range e.Limits {
		say(w, "Note: %s.", limit)
	}
}

func printJudged(w io.Writer, b survey.Judged, verbose bool) {
	row(w)
	say(w, "%s (%s): %s", b.Name, short(b.SHA256), b.Verdict)
	at := func(places []inventory.Place) string {
		if words := slice.Without(slice.Map(places, inventory.Place.String), []string{"", "/"}); words != nil {
			return " (at " + some(slice.Distinct(words), verbose) + ")"
		}
		return ""
	}
	for _, h := range b.Hits {
		text := h.Name + " " + h.Version + at(h.Places)
		if h.Fixed != "" {
			text += "; fixed in " + h.Fixed
		}
		row(w, "  has", text)
	}
	for _, reason := range slice.Distinct(slice.Map(b.Doubts, func(g inventory.Gap) string { return g.Reason })) {
		gaps := slice.Filter(b.Doubts, func(g inventory.Gap) bool { return g.Reason == reason })
		places := slice.Map(gaps, func(g inventory.Gap) inventory.Place { return g.Place })
		row(w, "  because", reason+at(places))
	}
	for _, p := range b.Places {
		words := []string{p.String(), string(p.State), p.Note, p.ID}
		row(w, "  is in", strings.Join(slice.Without(words, []string{""}), ", "))
	}
	switch {
	case b.MendedBy != nil:
		row(w, "  mended by", b.MendedBy.String())
	case b.PerhapsBy != nil:
		row(w, "  mended by", "perhaps "+b.PerhapsBy.String()+"; its own verdict is unknown")
	case b.Verdict == affected.Affected:
		row(w, "  mended by", "no build yet")
	}
	if b.PartlyBy != nil {
		row(w, "  in part by", b.PartlyBy.String())
	}
}

// some shortens a long list, unless all of it is wanted.
func some(words []string, all bool) string {
	const most = 3
	if more := len(words) - most; more > 0 && !all {
		words = append(slices.Clone(words[:most]), fmt.Sprintf("and %d more", more))
	}
	return cmp.Or(strings.Join(words, ", "), "-")
}

// warnOfRelapses adds to a revocation's plans what speaks against the builds that they bring back.
func (a *app) warnOfRelapses(ctx context.Context, stores operate.Stores, plans operate.Withdrawals, reason string) {
	returning := func(p *operate.Withdrawal) []string {
		listed := slice.Filter(p.Changes, func(c lifecycle.Change) bool { return c.Op == lifecycle.OpList })
		return slice.Map(listed, func(c lifecycle.Change) string { return c.Build.SHA256 })
	}
	sources := survey.Sources{Out: a.out, Cache: a.fetch.Cache}
	if own := stores.Channel; own != nil {
		sources.Channels, sources.Trusted = append(sources.Channels, own.Channel), own.Options.Trusted
	}
	for _, session := range slice.Filter(stores.Clouds, func(s operate.Session) bool { return s.Err == nil }) {
		sources.Clouds = append(sources.Clouds, session.Cloud)
	}
	relapses := sources.Relapses(ctx, reason, slice.SortedSet(slice.Map(plans, returning)...))
	for _, p := range plans {
		for _, digest := range returning(p) {
			p.Warnings = append(p.Warnings, relapses[digest]...)
		}
	}
}
