package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/client/keyless"
	"github.com/nodekiln/nodekiln/internal/client/transit"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
)

const passwordVariable = "COSIGN_PASSWORD"

var errNoTerminal = errors.New("the key has a password; set " + passwordVariable)

// keyFlags say who signs, and whose signatures count.
type keyFlags struct {
	privateKey string
	publicKeys []string

	keyless                    bool
	signingConfig, trustedRoot string
	names, patterns, issuers   []string
}

func (k *keyFlags) define(flags *pflag.FlagSet) {
	flags.BoolVar(&k.keyless, "keyless", false,
		"sign through Sigstore with no key, as this workflow or as $SIGSTORE_ID_TOKEN")
	flags.StringVar(&k.signingConfig, "signing-config", "", "a private Sigstore's `file` of service URLs, "+
		"for --keyless ($NODEKILN_SIGNING_CONFIG; default: the public one's)")
	flags.StringVar(&k.trustedRoot, "trusted-root", "", "a Sigstore's `file` of authorities and logs "+
		"($NODEKILN_TRUSTED_ROOT; default: the public one's, which is downloaded)")
	flags.StringArrayVar(&k.names, "certificate-identity", nil,
		"trust the keyless signatures of this `name`, such as a workflow's URL; repeats")
	flags.StringArrayVar(&k.patterns, "certificate-identity-regexp", nil,
		"the same for every name that this `pattern` matches as a whole; repeats")
	flags.StringArrayVar(&k.issuers, "certificate-oidc-issuer", nil,
		"the `URL` of the names' issuer; give one for all, or one for each")
}

// takePrivateKey is for a command that signs. As with cosign, --key is private or public by the command.
func (a *app) takePrivateKey(cmd *cobra.Command, more ...string) {
	const usage = "the private key's `file`, whose password is $" + passwordVariable + orKMS
	a.take(cmd, more...).StringVar(&a.privateKey, "key", "cosign.key", usage)
}

// takePublicKeys is for a command that verifies.
func (a *app) takePublicKeys(cmd *cobra.Command, more ...string) *pflag.FlagSet {
	flags := a.take(cmd, append(more, identityFlags, "trusted-root")...)
	flags.StringArrayVar(&a.publicKeys, "key", []string{"cosign.pub"},
		"a trusted public key's `file`"+orKMS+"; repeats")
	return flags
}

// keyPair is the result of keygen.
type keyPair struct {
	Private string `json:"private_key"`
	Public  string `json:"public_key"`
}

func (a *app) keygenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "keygen",
		Short: "Write a signing key pair in cosign's format",
		Long: "Write cosign.key and cosign.pub. It never overwrites a key, and names the private one\n" +
			"in the .gitignore of its folder. The password is $" + passwordVariable + ", or else is asked for.\n" +
			"For a key in Vault or OpenBao, it makes that key if there is none, and writes only cosign.pub.",
		Example: "  nodekiln keygen\n  COSIGN_PASSWORD=... nodekiln keygen --key keys/site.key\n" +
			"  nodekiln keygen --key hashivault://node-images",
		Args: cobra.NoArgs,
	}
	a.takePrivateKey(cmd)
	return runs(cmd, func(ctx context.Context, _ []string) error {
		if transit.IsReference(a.privateKey) {
			return a.keygenInKMS(ctx)
		}
		password, err := a.newPassword(ctx)
		if err != nil {
			return err
		}
		pair := keyPair{a.privateKey, strings.TrimSuffix(a.privateKey, ".key") + ".pub"}
		if err := sign.KeepFromGit(ctx, pair.Private); err != nil {
			return err
		}
		if err := sign.Keygen(pair.Private, pair.Public, password); err != nil {
			return err
		}
		if len(password) == 0 {
			progress.Warnf(ctx, "%s has no password; %s would give it one", pair.Private, passwordVariable)
		}
		return answer(a, pair, func(w io.Writer) {
			say(w, "Wrote %s, to keep secret, and %s, to hand out.", pair.Private, pair.Public)
			say(w, "The .gitignore beside them keeps the private key out of git.")
		})
	})
}

func (a *app) newPassword(ctx context.Context) ([]byte, error) {
	password, err := a.password(ctx, "Password for the new key: ")
	if errors.Is(err, errNoTerminal) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	again, err := a.password(ctx, "The same again: ")
	if err == nil && !bytes.Equal(password, again) {
		return nil, errors.New("the two passwords differ; nothing was written")
	}
	return password, err
}

// loadSigner reads a private key or, with --keyless, gets a certificate.
func (a *app) loadSigner(ctx context.Context, path string) (*sign.Signer, error) {
	if err := a.checkSigstoreFlags(); err != nil {
		return nil, err
	}
	if !a.keyless && transit.IsReference(path) {
		return a.kmsSigner(ctx, path)
	} else if !a.keyless {
		return sign.LoadSigner(path, func() ([]byte, error) { return a.password(ctx, "Password for "+path+": ") })
	}
	with, err := a.sigstore()
	if err != nil {
		return nil, err
	}
	signer, err := sign.Keyless(ctx, with)
	if err == nil {
		progress.Noticef(ctx, "signing as %s", signer.Keys())
	}
	return signer, err
}

// trustNamed reports whether a flag says whose signatures count.
func (a *app) trustNamed() bool { return a.given("key", identityFlags) }

// loadKeys returns whom the flags trust. Where they name an identity, the default key file does not count.
func (a *app) loadKeys(ctx context.Context) (sign.Keys, error) {
	if a.given(identityFlags) && !a.given("key") {
		return a.keysAndIdentities(ctx, nil)
	}
	return a.keysAndIdentities(ctx, a.publicKeys)
}

// keysAndIdentities returns the keys in the files, and the identities that the flags name.
func (a *app) keysAndIdentities(ctx context.Context, files []string) (keys sign.Keys, err error) {
	if err = a.checkSigstoreFlags(); err == nil && len(files) > 0 {
		keys, err = a.readKeys(ctx, files)
	}
	if err != nil || !a.given(identityFlags) {
		return keys, err
	}
	wanted, err := a.wantedIdentities()
	if err != nil {
		return nil, release.Usage(err)
	}
	from, err := a.sigstore()
	if err != nil {
		return nil, err
	}
	identities, err := sign.Identities(ctx, from, wanted...)
	return append(keys, identities...), err
}

// checkSigstoreFlags refuses what would be ignored, or would mean the public Sigstore by accident.
func (a *app) checkSigstoreFlags() error {
	private := "key"
	if a.flags.Lookup("index-key") != nil {
		private = "index-key"
	}
	switch {
	case a.given("trusted-root") && a.trustedRoot == "":
		return usagef("--trusted-root is empty; give a file")
	case a.given("signing-config") && a.signingConfig == "":
		return usagef("--signing-config is empty; give a file")
	case a.keyless && a.given(private):
		return usagef("--keyless signs with no key; give it or --%s, not both", private)
	case !a.keyless && a.given("signing-config"):
		return usagef("--signing-config is for --keyless")
	case !a.keyless && !a.given(identityFlags) && a.given("trusted-root"):
		return usagef("--trusted-root is for keyless signatures; " +
			"give --certificate-identity to verify them, or --keyless to make them")
	}
	return nil
}

func (a *app) openSigstore() (*keyless.Sigstore, error) {
	client, err := fetch.New(a.fetch)
	if err != nil {
		return nil, release.Usage(err)
	}
	return keyless.Open(keyless.Config{
		TrustedRoot:   cmp.Or(a.trustedRoot, a.get("NODEKILN_TRUSTED_ROOT")),
		SigningConfig: cmp.Or(a.signingConfig, a.get("NODEKILN_SIGNING_CONFIG")),
		Getenv:        a.get,
	}, client), nil
}

func (k *keyFlags) wantedIdentities() (all []keyless.Wanted, err error) {
	texts := slice.Map(slices.Concat(k.names, k.patterns), strings.TrimSpace)
	issuers := slice.Map(k.issuers, strings.TrimSpace)
	switch {
	case slices.Contains(slices.Concat(texts, issuers), ""):
		return nil, errors.New("--certificate-identity, its -regexp or --certificate-oidc-issuer is empty; " +
			"is a variable not set?")
	case strings.Contains(strings.Join(issuers, ""), "@"):
		return nil, errors.New("--certificate-oidc-issuer takes no password: " +
			"it is only compared with what a certificate says")
	case len(texts) == 0:
		return nil, errors.New("--certificate-oidc-issuer needs --certificate-identity, " +
			"or anyone with an account there could sign")
	case len(issuers) == 0:
		return nil, errors.New("an identity needs --certificate-oidc-issuer; " +
			"a GitHub workflow's is https://token.actions.githubusercontent.com")
	case len(issuers) == 1:
		issuers = slices.Repeat(issuers, len(texts))
	case len(issuers) != len(texts) || len(k.names) > 0 && len(k.patterns) > 0:
		return nil, errors.New("it is not clear which identity goes with which issuer; give one " +
			"--certificate-oidc-issuer for all, or one for each, in order, and then only names or only patterns")
	}
	for i, text := range texts {
		var wanted keyless.Wanted
		if i < len(k.names) {
			wanted, err = keyless.Exactly(keyless.Identity{Name: text, Issuer: issuers[i]})
		} else if wanted, err = keyless.Matching(text, issuers[i]); err != nil {
			err = fmt.Errorf("--certificate-identity-regexp: %w", err)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, wanted)
	}
	return all, nil
}

type verdict struct {
	sign.Report
	Rebuild *release.Rebuilt `json:"rebuild,omitempty"`
}

func (a *app) verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify FILE",
		Short: "Check an image against its signature and its evidence",
		Long: "Check an image against its signature and the evidence beside it. It needs no network,\n" +
			"except to get the public Sigstore's trusted root for an identity.\n" +
			"With --rebuild, also build it again from the catalog and the lock, and compare.",
		Example: "  nodekiln verify out/debian-13-kube-v1.35.6/debian-13-kube-v1.35.6.qcow2 --key cosign.pub\n" +
			"  nodekiln verify out/debian-13-kube-v1.35.6 --certificate-identity \"$WORKFLOW\" " +
			"--certificate-oidc-issuer https://token.actions.githubusercontent.com\n" +
			"  nodekiln verify out/debian-13-kube-v1.35.6 --rebuild",
		Args: cobra.ExactArgs(1),
	}
	rebuild := a.takePublicKeys(cmd).Bool("rebuild", false,
		"build the image again from nothing but downloads, and name what differs")
	return runs(cmd, func(ctx context.Context, args []string) error {
		disk, err := diskAt(args[0])
		if err != nil {
			return err
		}
		var v verdict
		var keys sign.Keys
		if *rebuild && !a.trustNamed() && !exists(a.publicKeys[0]) {
			v.Report, err = unverified(ctx, disk)
		} else if keys, err = a.loadKeys(ctx); err == nil {
			v.Report, err = sign.Verify(ctx, disk, keys)
		}
		if err == nil && *rebuild {
			err = a.rebuild(ctx, &v)
		}
		if err != nil {
			return err
		}
		return errors.Join(answer(a, v, v.print), v.Err())
	})
}

// diskAt also takes an image's folder.
func diskAt(path string) (string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return path, err
	}
	record, err := artifact.Dir(path).Image()
	if errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("%s holds no %s; give a disk file, or an image's own folder such as out/NAME",
			path, artifact.ImageFile)
	}
	disk, inChannel := artifact.Dir(path).Disk(record), filepath.Join(path, channel.DiskName(record))
	if err == nil && !exists(disk) && exists(inChannel) {
		return inChannel, nil
	}
	return disk, err
}

// unverified lets someone who has no key still try a rebuild.
func unverified(ctx context.Context, disk string) (sign.Report, error) {
	sum, err := artifact.HashFile(ctx, disk)
	return sign.Report{File: disk, SHA256: sum, Checks: []sign.Check{
		{Name: "signature", Result: artifact.Skipped, Detail: "there is no cosign.pub, and no --key was given"},
	}}, err
}

func (a *app) rebuild(ctx context.Context, v *verdict) error {
	if err := release.Rebuildable(v.File); err != nil { // before a catalog is missed
		return err
	}
	p, err := a.open(ctx, nil, catalogOnly)
	if err != nil {
		return err
	}
	rebuilt, err := p.Rebuild(ctx, v.File, v.SHA256)
	if err != nil {
		return err
	}
	check := sign.Check{Name: "rebuild", Result: artifact.Passed, Detail: "the same bytes"}
	if !rebuilt.Identical {
		check.Result, check.Detail = artifact.Failed, "its SHA-256 is "+rebuilt.SHA256
	}
	v.Rebuild, v.Checks = &rebuilt, append(v.Checks, check)
	return nil
}

func (v verdict) print(w io.Writer) {
	fmt.Fprintf(w, "%s\nsha256:%s\n\n", v.File, v.SHA256)
	row(w, "CHECK", "RESULT", "DETAIL")
	for _, check := range v.Checks {
		if check.Result == artifact.Failed {
			check.Detail = ""
		}
		row(w, check.Name, string(check.Result), check.Detail)
	}
	if v.Rebuild == nil || v.Rebuild.Identical {
		return
	}
	fmt.Fprintln(w, "\nIn the rebuild:")
	for _, cause := range v.Rebuild.Causes {
		fmt.Fprintln(w, "  "+cause)
	}
	const most = 50
	for _, file := range v.Rebuild.Files[:min(most, len(v.Rebuild.Files))] {
		row(w, "  "+file.Path, file.How)
	}
	switch more := len(v.Rebuild.Files) - most; {
	case more > 0:
		fmt.Fprintf(w, "  and %d more; --json lists all\n", more)
	case len(v.Rebuild.Files) == 0:
		fmt.Fprintln(w, "  no file was found to differ: look to the partitions, the boot code or the disk file itself")
	}
}
