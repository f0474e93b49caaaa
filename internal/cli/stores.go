package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nodekiln/nodekiln/internal/app/operate"
	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/cloudconfig"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/internal/store/glance"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
)

// storeFlags say which clouds and channel a command works on, and how.
type storeFlags struct {
	dryRun, rollback bool

	clouds, channels, kubeconfigs   []string
	visibility                      string
	upload                          glance.Options
	importMethod                    string
	glanceKey, glanceCertificate    string
	channel                         string
	indexKey, expires, osismPointer string
	trust                           []string
}

func (s *storeFlags) define(flags *pflag.FlagSet) {
	flags.BoolVar(&s.dryRun, "dry-run", false, "print what would happen, and change nothing")
	flags.BoolVar(&s.rollback, "rollback", false, "list a build that was superseded, or is older than the listed one")

	flags.StringArrayVar(&s.clouds, "cloud", nil, cloudUsage+" (default: $OS_CLOUD, or the OS_* variables)")
	flags.StringVar(&s.visibility, "visibility", "",
		"private, shared, community or public (default: what the name has now, else private)")
	flags.DurationVar(&s.upload.UploadTimeout, "upload-timeout", glance.DefaultUploadTimeout,
		"how long an upload, this run's or another's, may stand still")
	flags.StringArrayVar(&s.upload.Stores, "store", nil,
		"the `name` of a Glance store to fill; repeats (default: the cloud's default store)")
	flags.StringVar(&s.glanceKey, "glance-signing-key", "",
		"an RSA or P-384 key `file` in PEM, to sign new images for Glance and Nova")
	flags.StringVar(&s.glanceCertificate, "glance-certificate", "",
		"the `UUID` of the Barbican secret that holds that key's certificate")

	flags.StringVar(&s.channel, "channel", "",
		"a channel's `place`: a folder, s3://BUCKET/PREFIX or, to read only, an http(s) URL")
	flags.StringVar(&s.indexKey, "index-key", "cosign.key",
		"the private key's `file` that signs the channel's index"+orKMS)
	flags.StringVar(&s.expires, "expires", "",
		"how long the channel's index lasts, as a `span` such as 90d (default: as before, at first 30d)")
	flags.StringArrayVar(&s.trust, "trust", nil,
		"the public key's `file` of another who may have signed the present index; repeats")
	flags.StringVar(&s.osismPointer, "osism-pointers", "",
		"keep OSISM's pointers in the channel for this `os`, such as ubuntu-24.04, or none (default: as before)")
	forChannel(flags, "index-key expires trust osism-pointers")
}

const cloudUsage = "a `name` in clouds.yaml; repeats"

// forChannel marks flags that mean nothing without --channel.
func forChannel(flags *pflag.FlagSet, names ...string) {
	for name := range strings.FieldsSeq(strings.Join(names, " ")) {
		flags.Lookup(name).Annotations = map[string][]string{"needs": {"channel"}}
	}
}

// takeIndexKey is for a command that writes an index, and has no other use for keys and identities.
func (a *app) takeIndexKey(cmd *cobra.Command) {
	flags := a.take(cmd, "channel dry-run index-key expires trust", keylessFlags, identityFlags)
	forChannel(flags, "keyless", identityFlags)
	flags.Lookup("index-key").Usage += "; also --key"
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if name == "key" {
			name = "index-key"
		}
		return pflag.NormalizedName(name)
	})
}

// reach opens the channel, if one is named, and logs in to every cloud, so that a wrong name or password shows
// before any work. Only with neither --channel nor --cloud does it fall back on the default cloud.
func (a *app) reach(ctx context.Context, byRegion bool) (t release.Target, err error) {
	t.DryRun, t.Rollback = a.dryRun, a.rollback
	if t.Channel, err = a.openChannel(); err != nil {
		return t, err
	}
	if t.Upload, err = a.uploadOptions(); err != nil {
		return t, release.Usage(err)
	}
	if t.Channel != nil && len(a.clouds) == 0 {
		if a.visibility != "" {
			return t, usagef("--visibility is about a cloud; name one with --cloud")
		}
		return t, nil
	}
	if t.Visibility, err = glance.ParseVisibility(a.visibility); err != nil {
		return t, release.Usage(err)
	}
	sessions, err := a.logIn(ctx, byRegion)
	for _, s := range sessions {
		t.Clouds, err = append(t.Clouds, s.Cloud), errors.Join(err, s.Err)
	}
	return t, err
}

// lookAt is reach for a command that needs no cloud or channel unless one is named.
func (a *app) lookAt(ctx context.Context) (release.Target, error) {
	if !a.given("cloud channel") {
		return release.Target{}, nil
	}
	return a.reach(ctx, false)
}

// destination is reach for a command that writes.
func (a *app) destination(ctx context.Context) (release.Target, error) {
	to, err := a.reach(ctx, false)
	if err == nil && to.Channel != nil {
		err = release.Usage(to.Channel.Writable())
	}
	return to, err
}

// uploadOptions checks the flags that say how bytes get into Glance, and reads the key.
func (a *app) uploadOptions() (o glance.Options, err error) {
	o = a.upload
	o.Stores = storeNames(o.Stores)
	switch o.Method, err = glance.ParseMethod(a.importMethod); {
	case err != nil:
	case o.UploadTimeout <= 0:
		err = errors.New("--upload-timeout must be above zero, such as 10m")
	case slices.Contains(o.Stores, ""):
		err = errors.New("--store is empty; `openstack image stores list` shows the names")
	case (a.glanceKey == "") != (a.glanceCertificate == ""):
		err = errors.New("--glance-signing-key and --glance-certificate go together; give both")
	case a.glanceKey != "":
		if o.Native, err = glance.LoadNativeSigner(a.glanceKey, a.glanceCertificate); err != nil {
			err = fmt.Errorf("--glance-signing-key, --glance-certificate: %w", err)
		}
	}
	return o, err
}

func storeNames(typed []string) []string { return slice.Distinct(slice.Map(typed, strings.TrimSpace)) }

// sessions logs in to each cloud by itself. Only a mistake in the settings stops the command.
func (a *app) sessions(ctx context.Context) ([]operate.Session, error) {
	sessions, err := a.logIn(ctx, false)
	for _, s := range sessions {
		if exitCode(s.Err) == exitUsage {
			return nil, s.Err
		}
	}
	return sessions, err
}

// logIn tries all the clouds at once. Its own error is that two of them are one place, which would pass for two done.
// byRegion is for a command that only reads, and to which regions that share a Glance are different places.
func (a *app) logIn(ctx context.Context, byRegion bool) ([]operate.Session, error) {
	names, err := a.cloudNames("")
	if err != nil {
		return nil, err
	}
	sessions := make([]operate.Session, len(names))
	var logins sync.WaitGroup
	for i, name := range names {
		logins.Go(func() {
			s := &sessions[i]
			s.Name = cmp.Or(name, a.get("OS_CLOUD"), "default")
			if s.Cloud, s.Err = a.connect(ctx, name); s.Err == nil {
				s.Name = s.Cloud.Name()
			}
		})
	}
	logins.Wait()
	for i, s := range sessions {
		for _, earlier := range sessions[:i] {
			if s.Err != nil || earlier.Err != nil || byRegion && s.Cloud.Region() != earlier.Cloud.Region() {
				continue
			}
			if s.Cloud.SamePlace(earlier.Cloud.Session) {
				return nil, usagef("the clouds %s and %s are the same project in the same Glance; "+
					"name only one, or give each its own region_name or project in clouds.yaml", earlier.Name, s.Name)
			}
		}
	}
	return sessions, nil
}

func (a *app) connect(ctx context.Context, name string) (*glance.Cloud, error) {
	config := glance.Config{Cloud: name, CAFile: a.fetch.CAFile, UserAgent: a.fetch.UserAgent, Getenv: a.get}
	return glance.Connect(ctx, config)
}

// cloudNames gives each --cloud once, or else the fallback.
func (a *app) cloudNames(fallback string) ([]string, error) {
	names := slice.Distinct(a.clouds)
	if len(names) == 0 {
		return []string{fallback}, nil
	}
	return names, a.checkSecrets(names)
}

// checkSecrets keeps one cloud's secret from the others.
func (a *app) checkSecrets(names []string) error {
	secrets := []string{"OS_PASSWORD", "OS_TOKEN", "OS_AUTH_TOKEN", "OS_APPLICATION_CREDENTIAL_SECRET"}
	i := slices.IndexFunc(secrets, func(name string) bool { return a.get(name) != "" })
	if len(names) == 1 || i < 0 || a.get("OS_AUTH_URL") != "" {
		return nil
	}
	withoutSecrets := func(name string) string {
		if slices.Contains(secrets, name) {
			return ""
		}
		return a.get(name)
	}
	for _, name := range names {
		if _, err := cloudconfig.Load(name, "", withoutSecrets); err != nil {
			return usagef("%w\n%s would be sent to every --cloud that lacks a secret of its own; "+
				"put those in secure.yaml, or set OS_AUTH_URL to say whose it is", err, secrets[i])
		}
	}
	return nil
}

func (a *app) channelConfig() channel.Config {
	return channel.Config{CAFile: a.fetch.CAFile, UserAgent: a.fetch.UserAgent, Getenv: a.get}
}

// openChannel returns nil if no channel is named.
func (a *app) openChannel() (c *channel.Channel, err error) {
	if !a.given("channel") {
		a.flags.Visit(func(flag *pflag.Flag) {
			if err == nil && flag.Annotations["needs"] != nil {
				err = usagef("--%s is about a channel; name one with --channel", flag.Name)
			}
		})
		return nil, err
	}
	if a.channel == "" {
		return nil, usagef("--channel is empty; give a folder, or s3://BUCKET/PREFIX")
	}
	config := a.channelConfig()
	// A fresh checkout has a new --out, and another machine a new cache.
	if config.Memory = []string{a.fetch.Cache}; exists(a.out) {
		config.Memory = append(config.Memory, a.out)
	}
	c, err = channel.Open(a.channel, config)
	return c, release.Usage(err)
}

// indexOptions says how to write an index, and returns the keys that it trusts. With a nil signer it reads --index-key.
func (a *app) indexOptions(
	ctx context.Context, signer *sign.Signer, trusted sign.Keys,
) (o channel.Options, all sign.Keys, err error) {
	o.Pointers = a.osismPointer
	if o.Validity, err = parseSpan(a.expires); err == nil {
		err = o.Check()
	}
	if err != nil {
		return o, nil, release.Usage(err)
	}
	if i := slices.IndexFunc(a.trust, func(file string) bool { return !keyIsThere(file) }); i >= 0 {
		return o, nil, fmt.Errorf("--trust %s: %w", a.trust[i], fs.ErrNotExist)
	}
	others, err := a.keysAndIdentities(ctx, a.trust)
	if err != nil {
		return o, nil, err
	}
	if signer == nil {
		if !a.keyless && !keyIsThere(a.indexKey) {
			if len(others) > 0 {
				o.Trusted = others // which is enough for a plan
			}
			return o, nil, fmt.Errorf("%s: %w; a channel's index is signed, "+
				"so name the private key with --index-key, or give --keyless", a.indexKey, fs.ErrNotExist)
		}
		if signer, err = a.loadSigner(ctx, a.indexKey); err != nil {
			return o, nil, err
		}
	}
	all = sign.Join(signer.Keys(), trusted, others)
	o.Signer, o.Trusted = signer, all
	return o, all, nil
}

// parseSpan reads Go's durations, and whole days. No text is zero.
func parseSpan(text string) (time.Duration, error) {
	span, _ := time.ParseDuration(text)
	if count, inDays := strings.CutSuffix(text, "d"); inDays {
		if days, err := strconv.ParseInt(count, 10, 16); err == nil {
			span = time.Duration(days) * 24 * time.Hour
		}
	}
	if span <= 0 && text != "" {
		return 0, fmt.Errorf("--expires %q is not a span of time; write it as in 90d or 36h", text)
	}
	return span, nil
}
