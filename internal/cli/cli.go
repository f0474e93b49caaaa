// Package cli is nodekiln's command line. A command parses, wires, calls and renders.
package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/client/keyless"
	"github.com/nodekiln/nodekiln/internal/client/openstack"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/driver"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/input/addon"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/store/glance"
	"github.com/nodekiln/nodekiln/manifests"
)

// Env is the process's surroundings.
type Env struct {
	In       io.Reader
	Out, Err io.Writer
	Lookup   func(name string) (string, bool)
}

func (e Env) get(name string) string {
	value, _ := e.Lookup(name)
	return value
}

// The exit codes.
const (
	exitDone   = 0
	exitFailed = 1
	exitUsage  = 2
)

// app is one run of the command line.
type app struct {
	Env
	globalFlags
	// Only one command runs, so all that take a shared flag keep its value in the same place.
	catalogFlags
	smokeFlags
	storeFlags
	keyFlags
	shared pflag.FlagSet
	flags  *pflag.FlagSet // of the command that runs

	// sigstore is opened once, so that signing and verifying get the trusted root once.
	sigstore func() (*keyless.Sigstore, error)
	started  bool // the arguments were understood
	answered bool // standard output has a result
}

// Run carries out a command line, reports its error, and returns its exit code.
func Run(ctx context.Context, args []string, env Env) int {
	a := &app{Env: env}
	cmd, err := a.execute(ctx, args)
	if err == nil {
		return exitDone
	}
	// The parser stops at the first mistake, perhaps before it has come to this flag.
	a.json = a.json || !a.started && slices.Contains(args, "--json")
	a.complain(err)
	if !a.started {
		fmt.Fprintf(a.Err, "Run `%s --help` for usage.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitCode(err)
}

// Execute is Run for a program that reports the error itself.
func Execute(ctx context.Context, args []string, env Env) error {
	if _, err := (&app{Env: env}).execute(ctx, args); err != nil {
		return errors.New(explain(err))
	}
	return nil
}

func (a *app) execute(ctx context.Context, args []string) (*cobra.Command, error) {
	if _, ok := terminal(a.Err); ok && a.get("CI") == "" && a.get("TERM") != "dumb" {
		ctx = progress.WithBars(ctx, a.Err)
	} else {
		ctx = progress.WithLines(ctx, a.Err)
	}
	root := a.root()
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if ctx.Err() != nil {
		err = errors.Join(errors.New("interrupted; run the command again to go on"), err)
	}
	return cmd, err
}

func exitCode(err error) int {
	if errors.As(err, new(release.UsageError)) ||
		errors.As(err, new(*catalog.Invalid)) || errors.As(err, new(*openstack.ConfigError)) {
		return exitUsage
	}
	return exitFailed
}

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "nodekiln",
		Short: "Build, test, sign and publish Cluster API node images for OpenStack",
		Long: "nodekiln turns a version catalog into Kubernetes node images in Glance.\n" +
			"A driver can find an image only after that exact file has run a cluster.",
		Example: "  nodekiln init\n  nodekiln keygen\n  nodekiln release --cloud mycloud",
		Version: version(), SilenceErrors: true, SilenceUsage: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			a.started, a.flags, a.sigstore = true, cmd.Flags(), sync.OnceValues(a.openSigstore)
			if a.foldKeywords(); !a.verbose {
				cmd.SetContext(progress.Brief(cmd.Context()))
			}
			return release.Usage(a.complete(a.Env))
		},
	}
	root.SetOut(a.Out)
	root.SetErr(a.Err)
	a.globalFlags.define(root.PersistentFlags())
	a.catalogFlags.define(&a.shared)
	a.smokeFlags.define(&a.shared)
	a.storeFlags.define(&a.shared)
	a.keyFlags.define(&a.shared)
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title})
		for _, cmd := range commands {
			cmd.GroupID = title
			root.AddCommand(cmd)
		}
	}
	group("Catalog:", a.initCommand(), a.planCommand(), a.updateCommand(), a.lockCommand(), a.fetchCommand(),
		a.mirrorCommand(), a.schemaCommand())
	group("Stages:", a.releaseCommand(), a.buildCommand(), a.adoptCommand(), a.scanCommand(), a.smokeCommand(),
		a.signCommand(), a.publishCommand(), a.promoteCommand())
	group("Clouds and channels:", a.syncCommand(), a.listCommand(), a.doctorCommand(), a.pruneCommand(),
		a.revokeCommand(), a.renewCommand(), a.exportCommand())
	group("Checks:", a.checkCommand(), a.affectedCommand(), a.diffCommand())
	group("Jobs in CI:", a.receiveCommand(), a.summaryCommand())
	group("Keys, images and the cache:", a.keygenCommand(), a.verifyCommand(), a.cacheCommand())
	offerKeywords(root)
	tightenBuiltIns(root)
	return root
}

// runs gives a command its work.
func runs(cmd *cobra.Command, work func(ctx context.Context, args []string) error) *cobra.Command {
	cmd.RunE = func(cmd *cobra.Command, args []string) error { return work(cmd.Context(), args) }
	return cmd
}

// tightenBuiltIns makes cobra's own commands refuse a mistyped word, where they would print help and exit 0.
func tightenBuiltIns(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "completion":
			cmd.Example = "  source <(nodekiln completion bash)"
			cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
		case "help":
			cmd.Example = "  nodekiln help cache trim"
			cmd.Args = func(_ *cobra.Command, topic []string) error {
				_, _, err := root.Find(topic)
				return err
			}
		}
	}
}

// version is the module's, which Go derives from the tag or commit.
func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

// typingTime is how long a prompt waits.
const typingTime = 10 * time.Minute

func terminal[Stream any](stream Stream) (fd int, ok bool) {
	if f, isFile := any(stream).(*os.File); isFile {
		return int(f.Fd()), term.IsTerminal(int(f.Fd()))
	}
	return 0, false
}

// await stops waiting for a read when ctx ends. The read itself cannot be cancelled.
func await[T any](ctx context.Context, read func() (T, error)) (none T, _ error) {
	var value T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

func (a *app) password(ctx context.Context, prompt string) ([]byte, error) {
	if password, ok := a.Lookup(passwordVariable); ok {
		return []byte(password), nil
	}
	fd, ok := terminal(a.In)
	if !ok {
		return nil, errNoTerminal
	}
	// An interrupted read would leave the terminal without echo.
	state, err := term.GetState(fd)
	if err != nil {
		return nil, err
	}
	defer func() { _ = term.Restore(fd, state) }()
	fmt.Fprint(a.Err, prompt)
	defer fmt.Fprintln(a.Err)
	ctx, cancel := context.WithTimeoutCause(ctx, typingTime, errors.New("no password was typed; set "+passwordVariable))
	defer cancel()
	return await(ctx, func() ([]byte, error) { return term.ReadPassword(fd) })
}

// confirm takes anything but a yes for a no, also the end of input.
func (a *app) confirm(ctx context.Context, question string) error {
	fmt.Fprintf(a.Err, "%s [y/N] ", question)
	ctx, cancel := context.WithTimeout(ctx, typingTime)
	defer cancel()
	line, _ := await(ctx, func() (string, error) { return bufio.NewReader(a.In).ReadString('\n') })
	if word := folded(line); word != "y" && word != "yes" {
		return errors.New("nothing was changed: it was not confirmed")
	}
	return nil
}

// saveInput copies an add-on from standard input to a file.
func (a *app) saveInput(ctx context.Context, file string) error {
	text, err := await(ctx, func() ([]byte, error) { return io.ReadAll(io.LimitReader(a.In, addon.MaxSize+1)) })
	if err != nil {
		return err
	}
	if len(text) > addon.MaxSize {
		return fmt.Errorf("standard input is larger than the limit of %d MiB", addon.MaxSize>>20)
	}
	return os.WriteFile(file, text, 0o600)
}

const defaultCatalog = "versions.yaml"

// globalFlags are those of every command, so that a script can pass the same to all.
type globalFlags struct {
	catalog, out  string
	fetch         fetch.Config
	json, verbose bool
}

func (g *globalFlags) define(flags *pflag.FlagSet) {
	f := &g.fetch
	flags.StringVar(&g.catalog, "catalog", defaultCatalog, "the catalog `file`; its lock lies beside it")
	flags.StringVar(&g.out, "out", "out", "the `folder` for images and their evidence")
	flags.StringVar(&f.Cache, "cache", "",
		"the `folder` for downloads and work ($NODEKILN_CACHE; default: nodekiln in your cache folder)")
	flags.StringVar(&f.Mirror, "mirror", "", "a `URL` or folder that replaces the upstream hosts ($NODEKILN_MIRROR)")
	flags.StringArrayVar(&f.OSArchives, "os-archive", nil,
		"a `URL` that holds the OS's archives, or NAME=URL for one; repeats ($NODEKILN_OS_ARCHIVE)")
	flags.StringArrayVar(&f.Snapshot, "os-snapshot", nil,
		"a `URL` like --os-archive, for packages that have left the archive ($NODEKILN_OS_SNAPSHOT)")
	flags.StringVar(&f.CAFile, "ca-file", "", "a PEM `file` of further CAs to trust ($NODEKILN_CA_FILE)")
	flags.BoolVar(&g.json, "json", false, "print the result as JSON")
	flags.BoolVar(&g.verbose, "verbose", false, "also print each step, check and property, and what is unchanged")
}

// complete takes from the environment what no flag gave. As a flag's default, a
// URL with a password in it would show in the help.
func (g *globalFlags) complete(env Env) (err error) {
	f := &g.fetch
	f.UserAgent = "nodekiln/" + version()
	f.Mirror = cmp.Or(f.Mirror, env.get("NODEKILN_MIRROR"))
	f.CAFile = cmp.Or(f.CAFile, env.get("NODEKILN_CA_FILE"))
	if f.OSArchives == nil {
		f.OSArchives = strings.Fields(env.get("NODEKILN_OS_ARCHIVE"))
	}
	if f.Snapshot == nil {
		f.Snapshot = strings.Fields(env.get("NODEKILN_OS_SNAPSHOT"))
	}
	if g.catalog == "" {
		return errors.New("--catalog is empty; give a file")
	}
	if g.out == "" {
		return errors.New("--out is empty; give a folder")
	}
	if f.Cache = cmp.Or(f.Cache, env.get("NODEKILN_CACHE")); f.Cache == "" {
		// A service may have no home folder, and most commands need no cache.
		f.Cache = ".nodekiln-cache"
		if dir, err := os.UserCacheDir(); err == nil {
			f.Cache = filepath.Join(dir, "nodekiln")
		}
	}
	f.Cache, err = filepath.Abs(f.Cache)
	return err
}

// Shared flags that go together.
const (
	uploadFlags   = "upload-timeout store glance-signing-key glance-certificate"
	keylessFlags  = "keyless signing-config trusted-root"
	identityFlags = "certificate-identity certificate-identity-regexp certificate-oidc-issuer"
)

// take gives a command some of the shared flags, and returns all of its flags. Each argument may name several.
func (a *app) take(cmd *cobra.Command, names ...string) *pflag.FlagSet {
	flags := cmd.Flags()
	for name := range strings.FieldsSeq(strings.Join(names, " ")) {
		if own := *a.shared.Lookup(name); flags.Lookup(name) == nil {
			flags.AddFlag(&own) // a copy, so that the command can reword its usage
		}
	}
	return flags
}

// keywords are the flags whose values count in any letter case, with the choices that a shell can offer.
var keywords = map[string][]string{
	"accel": {"auto", "kvm", "tcg"}, "firmware": {"bios", "uefi"}, "disk-bus": {"scsi", "virtio"},
	"cpu": manifests.BaselineNames(), "baseline": manifests.BaselineNames(),
	"suite": append(artifact.Suites(), "all"), "driver": driver.Names(), "runner": {"qemu", "nova", "capo"},
	"scan": slice.Map(vuln.Severities(), vuln.Severity.String), "scan-refuse": vuln.Reaches(),
	"ci": {"github", "gitlab"}, "signing": {"key", "keyless"},
	"by": {"id", "name", "orc"}, "api-version": {"v1beta1", "v1beta2"}, "cni": {"calico", "cilium"},
	"visibility": {"private", "shared", "community", "public"}, "on-revoke": {"warn", "hide", "deactivate"},
	"import-method": {string(glance.DirectUpload), string(glance.GlanceDirect), string(glance.WebDownload)},

	"variant": nil, "os": nil, "reinstate": nil, "undo": nil, "waive-check": nil, "osism-pointers": nil, "expires": nil,
}

// offerKeywords lets a shell complete them, for a command and those beneath it.
func offerKeywords(cmd *cobra.Command) {
	for name, words := range keywords {
		if words != nil && cmd.Flags().Lookup(name) != nil {
			_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp))
		}
	}
	for _, sub := range cmd.Commands() {
		offerKeywords(sub)
	}
}

// foldKeywords puts those that were given in lower case. No flag refuses a value that it has taken once.
func (a *app) foldKeywords() {
	a.flags.Visit(func(flag *pflag.Flag) {
		if _, ok := keywords[flag.Name]; !ok {
			return
		}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			_ = list.Replace(slice.Map(list.GetSlice(), folded))
		} else {
			_ = flag.Value.Set(folded(flag.Value.String()))
		}
	})
}

// folded is a word that a user gave, whatever its letter case and the space around it.
func folded(word string) string { return strings.ToLower(strings.TrimSpace(word)) }

// given reports whether the command line has any of the flags. Each argument may name several.
func (a *app) given(names ...string) bool {
	return slices.ContainsFunc(strings.Fields(strings.Join(names, " ")), a.flags.Changed)
}

// usagef is the error for a command that was not given as it must be.
func usagef(format string, args ...any) error { return release.Usage(fmt.Errorf(format, args...)) }

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
