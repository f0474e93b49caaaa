package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nodekiln/nodekiln/internal/app/operate"
	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/grype"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
)

// recordingFlags are for the index that scan --record writes.
const recordingFlags = "index-key expires trust keyless signing-config"

func (a *app) scanCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "scan",
		Short: "Find each image's known vulnerabilities with grype, and say who can mend them",
		Long: "Judge each image's SBOM with grype, under grype's own settings, and write the result beside it.\n" +
			"A folder outside --out, and what --channel and --cloud list, are judged and left as they are.\n" +
			"It exits 1 if the catalog's rule refuses a finding, or an image cannot be judged. By default that is\n" +
			"a high or critical finding which this site could mend today.",
		Example: "  nodekiln scan 1.35.6\n  nodekiln scan downloads/debian-13-kube-v1.35.6 --json\n" +
			"  nodekiln scan --cloud production --channel https://images.example.org/ --key site.pub\n" +
			"  nodekiln scan --channel s3://images/k8s --record",
	}
	a.selects(cmd)
	cmd.Use = "scan [VERSION...|FOLDER]"
	flags := a.takePublicKeys(cmd, "cloud channel releases-api", recordingFlags)
	forChannel(flags, "key", identityFlags)
	flags.Lookup("cloud").Usage = cloudUsage
	key := flags.Lookup("key")
	key.Usage, key.DefValue = "a public key's `file` to verify the channel's index with; repeats", "[]"
	record := flags.Bool("record", false, "sum up the findings in the channel's next index, and so on its page")
	ifAsked := flags.Bool("if-asked", false, "pass over the images whose catalog has no scan")
	return runs(cmd, func(ctx context.Context, args []string) (err error) {
		var scans release.Scans
		switch listed := a.given("cloud channel"); {
		case *record && !a.given("channel"):
			return usagef("--record writes a channel's index; name one with --channel")
		case !*record && a.given(recordingFlags):
			return usagef("the index's key and expiry are for writing it; add --record")
		case listed && *ifAsked:
			return usagef("--if-asked is about the images in --out, and not what a cloud or a channel lists")
		case listed:
			scans, err = a.scanListed(ctx, args, *record)
		case a.given("key trusted-root", identityFlags):
			return usagef("keys and identities are about a channel; name one with --channel")
		default:
			scans, err = a.scanHere(ctx, args, *ifAsked)
		}
		if err != nil && len(scans.Images) == 0 {
			return err
		}
		return errors.Join(answer(a, scans, func(w io.Writer) { a.printScans(w, scans) }), err, scans.Err())
	})
}

// openIfAny is for work that heeds a catalog, and can do without one.
func (a *app) openIfAny(ctx context.Context) (*release.Pipeline, error) {
	config, err := a.config()
	if config.Selection = (catalog.Selection{}); err != nil {
		return nil, err
	} else if !a.hasCatalog() {
		config.Catalog = ""
	}
	return release.Open(ctx, config)
}

func (a *app) scanHere(ctx context.Context, args []string, ifAsked bool) (release.Scans, error) {
	isFolder := func(arg string) bool {
		return strings.Contains(arg, "/") || exists(filepath.Join(arg, artifact.ImageFile))
	}
	if slices.ContainsFunc(args, isFolder) {
		dir := artifact.Dir(args[0])
		img, err := dir.Image()
		if len(args) > 1 {
			return release.Scans{}, usagef("give one folder, or else versions")
		} else if err != nil {
			return release.Scans{}, usagef("%s is no image's folder: %w", dir, err)
		}
		here, _ := os.Stat(string(dir))
		own, _ := os.Stat(string(artifact.In(a.out, img.Name)))
		if args = []string{img.Name}; !os.SameFile(here, own) || !a.hasCatalog() && !img.Irreplaceable() {
			p, err := a.openIfAny(ctx)
			if err != nil {
				return release.Scans{}, err
			}
			return p.ScanFolder(ctx, dir)
		}
	}
	p, err := a.open(ctx, args, withAdopted)
	if err != nil {
		return release.Scans{}, err
	}
	scans, err := p.Scan(ctx, ifAsked)
	if err != nil {
		return release.Scans{}, err
	}
	return scans, nil
}

func (a *app) scanListed(ctx context.Context, versions []string, record bool) (none release.Scans, _ error) {
	p, err := a.openIfAny(ctx)
	if err != nil {
		return none, err
	}
	in, err := a.reach(ctx, false)
	if err != nil {
		return none, err
	}
	var trusted sign.Keys
	if a.trustNamed() {
		if trusted, err = a.loadKeys(ctx); err != nil {
			return none, err
		}
		in.Index.Trusted = trusted
	}
	if record {
		if err = release.Usage(in.Channel.Writable()); err == nil {
			in.Index, _, err = a.indexOptions(ctx, nil, trusted)
		}
		if err != nil {
			return none, err
		}
	}
	only := a.selection
	only.Versions = versions
	return p.ScanListed(ctx, in, only, record)
}

func (a *app) printScans(w io.Writer, scans release.Scans) {
	if len(scans.Images) == 0 {
		say(w, "There is no image to scan.")
	}
	for _, img := range scans.Images {
		if img.SHA256 != "" { // or else there is only an error
			a.printScan(w, img)
			row(w)
		}
	}
	for _, limit := range scans.Limits {
		say(w, "Note: %s.", limit)
	}
	if scans.Index != "" {
		say(w, "The findings are %s.", scans.Index)
	}
}

// printScan leads with what is refused, and then with what else the site can mend.
func (a *app) printScan(w io.Writer, img release.ScannedImage) {
	const most = 20 // of the findings that nobody here can act on
	now := time.Now()
	places := strings.Join(img.Places, " and ")
	say(w, "%s (%s, in %s): %s", img.Name, short(img.SHA256), places, release.Tally(img.Scan))
	refused := func(f vuln.Finding) bool { return img.Rule.Refuses(f, now) }
	ranked := img.Ranked(now)
	ranked = append(slice.Filter(ranked, refused), slices.DeleteFunc(slices.Clone(ranked), refused)...)
	rows := table{{"SEVERITY", "ADVISORY", "PACKAGE", "VERSION", "FIXED", "WHERE", "DAYS", "WHAT TO DO"}}
	others := 0
	for _, f := range ranked {
		if !refused(f) && f.Mend.By != vuln.Site && f.Exception == nil && !a.verbose {
			if !f.Severity.AtLeast(img.Rule.Severity) || others == most {
				continue
			}
			others++
		}
		rows.add(string(f.Severity), f.ID, f.Package.Subject(), f.Package.Version, orDash(f.Fixed), placesOf(f),
			fmt.Sprint(int(now.Sub(f.FirstSeen).Hours()/24)), todo(f, refused(f), now))
	}
	if rows.print(w); len(ranked) > len(rows)-1 {
		say(w, "%d more; --verbose or --json lists all.", len(ranked)-len(rows)+1)
	}
	// Nearly every image has single programs that cannot be judged. A doubt about the node's whole OS is news.
	node := inventory.Place{Path: "/"}
	shown := slice.Filter(img.Gaps, func(g inventory.Gap) bool { return a.verbose || g.Place == node })
	for _, gap := range shown {
		say(w, "Not judged: %s: %s", gap.Place, gap.Reason)
	}
	if more := len(img.Gaps) - len(shown); more > 0 {
		say(w, "Places that could not be judged: %d; --verbose names them.", more)
	}
}

func placesOf(f vuln.Finding) string {
	first := f.Places[0]
	text := cmp.Or(first.Image, first.Path, "-")
	if f.Part == vuln.OS {
		return "the OS"
	} else if more := len(f.Places) - 1; more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	return text
}

// todo is short, since the command's error explains each refusal.
func todo(f vuln.Finding, refused bool, now time.Time) string {
	if f.Exception.Holds(now) {
		return fmt.Sprintf("excused until %s: %s", f.Exception.Until, vuln.OneLine(f.Exception.Reason, 80))
	}
	text := map[vuln.Who]string{
		vuln.Site: f.Mend.Command, vuln.Perhaps: "rebuild, if the fix can be had", vuln.Successor: f.Mend.Note,
		vuln.Later: "wait: no command takes the fix yet", vuln.Upstream: "wait for upstream",
	}[f.Mend.By]
	if refused {
		text = "REFUSED: " + text
	}
	return text
}

// followerScan is sync's flags for a rule of its own.
type followerScan struct{ severity, refuse, exceptions string }

func (f *followerScan) define(flags *pflag.FlagSet) {
	flags.StringVar(&f.severity, "scan", "",
		"judge each new build with grype, and refuse one with findings of this `severity` or worse")
	flags.StringVar(&f.refuse, "scan-refuse", string(vuln.Mendable),
		"with --scan, `which` findings: mendable by a rebuild, fixed in any version, or all")
	flags.StringVar(&f.exceptions, "scan-exceptions", "",
		"with --scan, an OpenVEX `file` of exceptions, in place of the publisher's")
}

// rule is nil without --scan.
func (f followerScan) rule(ctx context.Context, a *app) (*operate.ScanRule, error) {
	severity, known := vuln.ParseSeverity(f.severity)
	switch {
	case !a.given("scan") && a.given("scan-refuse scan-exceptions"):
		return nil, errors.New("--scan-refuse and --scan-exceptions need --scan SEVERITY")
	case !a.given("scan"):
		return nil, nil
	case !known:
		return nil, fmt.Errorf("--scan is %.40q; use one of: %s", f.severity, strings.Join(keywords["scan"], ", "))
	case !slices.Contains(vuln.Reaches(), f.refuse):
		return nil, fmt.Errorf("--scan-refuse is %.40q; use one of: %s", f.refuse, strings.Join(vuln.Reaches(), ", "))
	case a.given("scan-exceptions") && f.exceptions == "":
		return nil, errors.New("--scan-exceptions is empty; give a file")
	}
	if err := grype.Installed(); err != nil {
		progress.Warnf(ctx, "--scan will refuse every new build: %v", err)
	}
	rule := &operate.ScanRule{Rule: vuln.Rule{Severity: severity, Refuse: vuln.Reach(f.refuse)}}
	own, err := vuln.LoadExceptions(f.exceptions)
	if f.exceptions != "" {
		rule.Own = &own
	}
	return rule, err
}
