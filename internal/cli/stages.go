package cli

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/check/smoke"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/trust/gate"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
	"github.com/nodekiln/nodekiln/manifests"
)

func (a *app) buildCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "build",
		Short: "Build disk images from the lock",
		Long: "Build disk images from the lock, with no VM and no root.\n" +
			"An image whose inputs have not changed is left alone.",
		Example: "  nodekiln build 1.35.6\n  nodekiln build '>=1.35' --variant gardener --jobs 2\n" +
			"  nodekiln build 1.35 --cpu x86-64-v3",
	}
	a.take(cmd, "jobs replace-adopted")
	return a.onImages(cmd, catalogOnly, func(ctx context.Context, p *release.Pipeline) error {
		return a.report(p.Build(ctx))
	})
}

func (a *app) smokeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "smoke",
		Short: "Boot each image into a cluster, and record the checks",
		Long: "Inspect each image, boot it into a cluster, and run the suites that the catalog requires.\n" +
			"The suite upgrade starts from the previous series' image in --out, or else in --channel.\n" +
			"Any runner but qemu boots the candidate that `nodekiln publish` has left in --cloud.",
		Example: "  nodekiln smoke 1.35.6\n  nodekiln smoke 1.35.6 --firmware uefi --disk-bus virtio\n" +
			"  nodekiln smoke 1.35.6 --suite upgrade --channel https://images.example.org/",
	}
	flags := a.takePublicKeys(cmd, a.bootFlags(), "runner cloud smoke-cloud channel compatibility")
	flags.Lookup("smoke-cloud").Usage = "in place of --cloud, a cloud (`name`) to which the image is uploaded " +
		"for the test, and from which it is then deleted"
	flags.Lookup("cloud").Usage = "the `name` in clouds.yaml of the cloud that has the candidate, " +
		"for any runner but qemu (default: $OS_CLOUD, or the OS_* variables)"
	suites := flags.StringSlice("suite", nil,
		"run this suite (`name`) and base, in place of the required ones; all runs every one; repeats")
	return a.onImages(cmd, withAdopted, func(ctx context.Context, p *release.Pipeline) error {
		on, err := a.chosenRunner()
		if err != nil {
			return err
		}
		var trial release.Trial
		var errs [4]error
		trial.Suites, errs[0] = parseSuites(*suites, on)
		switch {
		case on == artifact.QEMU && a.given("cloud"):
			errs[1] = usagef("--cloud is for a runner in a cloud; add --runner nova or --runner capo")
		case on != artifact.QEMU && a.given("channel key compatibility trusted-root", identityFlags):
			errs[1] = usagef("a channel, its keys and --compatibility are for the suites upgrade and addons, " +
				"which only the runner qemu has")
		case len(slice.Distinct(a.clouds)) > 1 || a.given("cloud") && a.given("smoke-cloud"):
			errs[1] = usagef("a record has one result for each runner, so name one cloud")
		default:
			if trial.Channel, errs[1] = a.openChannel(); trial.Channel != nil {
				trial.Keys, errs[2] = a.loadKeys(ctx)
			}
		}
		if on != artifact.QEMU && errors.Join(errs[:]...) == nil {
			if trial.Borrowed = a.given("smoke-cloud"); trial.Borrowed {
				trial.Cloud, errs[3] = a.connectToSmokeCloud(ctx)
			} else {
				trial.Cloud, errs[3] = a.connect(ctx, cmp.Or(a.clouds...))
			}
		}
		if err := errors.Join(errs[:]...); err != nil {
			return err
		}
		if trial.Options, err = a.smokeOptions(ctx, on, trial.Cloud); err != nil {
			return err
		}
		return a.report(p.Smoke(ctx, trial))
	})
}

func parseSuites(names []string, on artifact.Runner) (suites []string, err error) {
	for _, name := range names {
		switch known := on.Suites(); {
		case name == "all":
			suites = append(suites, known...)
		case slices.Contains(known, name):
			suites = append(suites, name)
		case slices.Contains(artifact.Suites(), name):
			return nil, usagef("the runner %s cannot run the suite %q; it has: %s", on, name, strings.Join(known, ", "))
		default:
			return nil, usagef("unknown suite %q; use all, or one of: %s", name, strings.Join(known, ", "))
		}
	}
	return suites, nil
}

func (a *app) signCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sign",
		Short: "Sign each image and the evidence about it",
		Example: "  COSIGN_PASSWORD=... nodekiln sign 1.35.6 --key cosign.key\n" +
			"  nodekiln sign --keyless    # in a workflow",
	}
	a.takePrivateKey(cmd, keylessFlags)
	return a.onImages(cmd, withAdopted, func(ctx context.Context, p *release.Pipeline) error {
		signer, err := a.loadSigner(ctx, a.privateKey)
		if err != nil {
			return err
		}
		return a.report(p.Sign(ctx, signer))
	})
}

func (a *app) publishCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "publish",
		Short: "Upload each image to Glance or a channel, as a candidate that nothing finds",
		Example: "  nodekiln publish 1.35.6 --cloud staging --cloud production\n" +
			"  nodekiln publish --channel s3://images/k8s --dry-run",
	}
	a.take(cmd, "cloud channel dry-run", uploadFlags)
	return a.onImages(cmd, withAdopted, func(ctx context.Context, p *release.Pipeline) error {
		to, err := a.destination(ctx)
		if err != nil {
			return err
		}
		return a.report(p.Publish(ctx, to))
	})
}

func (a *app) promoteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "promote",
		Short: "Make each tested, signed candidate the one image listed under its name",
		Long: "Make each candidate the one image listed under its name.\n" +
			"It needs a valid signature, and a passed, signed smoke record for exactly those bytes,\n" +
			"with every required suite, and where the catalog has scan, a recent signed scan that its rule passes.\n" +
			"In a channel it writes the next index, or renews one past half its time.",
		Example: "  nodekiln promote 1.35.6 --cloud production --visibility public\n" +
			"  nodekiln promote --cloud production --key cosign.pub --dry-run\n" +
			"  nodekiln promote --channel /srv/images --index-key cosign.key",
	}
	var waiver gate.Waiver
	flags := a.takePublicKeys(cmd, listingFlags, "index-key")
	flags.StringVar(&waiver.Reason, "waive-smoke", "",
		"excuse a smoke test that did not run; the `reason` is recorded on the image")
	flags.StringSliceVar(&waiver.Failed, "waive-check", nil,
		"with --waive-smoke, excuse a check (`name`) that ran and failed; the image's record says so; repeats")
	return a.onImages(cmd, withAdopted, func(ctx context.Context, p *release.Pipeline) error {
		if err := a.checkWaiver(waiver); err != nil {
			return err
		}
		keys, signer, err := a.gateKeys(ctx)
		if err != nil {
			return err
		}
		to, err := a.destination(ctx)
		if err == nil && to.Channel != nil {
			if key := privateHalf(a.publicKeys[0]); !a.given("index-key") && keyIsThere(key) {
				a.indexKey = key
			}
			to.Index, _, err = a.indexOptions(ctx, signer, keys)
		}
		if err != nil {
			return err
		}
		return a.report(p.Promote(ctx, to, keys, waiver))
	})
}

const listingFlags = "cloud channel dry-run visibility rollback expires trust osism-pointers " + keylessFlags

func (a *app) checkWaiver(w gate.Waiver) error {
	// A forgotten value would otherwise swallow the next flag, such as --dry-run.
	forgotten := func(value string) bool { return value == "" || strings.HasPrefix(value, "-") }
	switch {
	case a.given("waive-smoke") && forgotten(strings.TrimSpace(w.Reason)):
		return usagef("--waive-smoke needs a reason, which is recorded on the image")
	case slices.ContainsFunc(w.Failed, forgotten):
		return usagef("--waive-check needs the name of a check that failed, as smoke.json has it")
	case w.Reason != "" && a.flags.NArg() == 0:
		return usagef("a waiver is never for all images; name them, as in: promote 1.35.6 --waive-smoke 'REASON'")
	}
	return release.Usage(w.Validate())
}

// gateKeys is loadKeys for promote. With --keyless it also returns the signer, whom it trusts unless others are named.
func (a *app) gateKeys(ctx context.Context) (keys sign.Keys, signer *sign.Signer, err error) {
	if !a.keyless || a.trustNamed() {
		keys, err = a.loadKeys(ctx)
	} else if signer, err = a.loadSigner(ctx, ""); err == nil {
		keys = signer.Keys()
	}
	return keys, signer, err
}

func (a *app) releaseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "release",
		Short: "Run all the stages: build, scan, smoke, sign, publish and promote",
		Long: "Run all the stages in order, skipping what is done.\n" +
			"It checks programs, key, disk space and cloud rights first, and writes the lock if there is none.\n" +
			"Where the catalog has scan, every run judges the image with grype before it is booted.\n" +
			"Where the catalog's smoke_runners has nova or capo, the first --cloud gets the unlisted candidate and\n" +
			"tests it, and no other cloud or channel gets the image until it has passed.\n" +
			"With --jobs, as many are tested at once as the host has room for, and each is uploaded during its test.",
		Example: "  nodekiln release --cloud production\n" +
			"  nodekiln release 1.35 --cloud production --visibility public --dry-run\n" +
			"  nodekiln release --channel s3://images/k8s",
	}
	a.takeReleaseFlags(cmd)
	keepRevoked := a.take(cmd, "jobs replace-adopted releases-api").Bool("keep-revoked", false,
		"refuse a name whose builds are all revoked, even from other inputs; for a scheduled job")
	return a.onImages(cmd, withAdopted, func(ctx context.Context, p *release.Pipeline) error {
		settings, err := a.releaseSettings(ctx)
		if err != nil {
			return err
		}
		settings.KeepRevoked = *keepRevoked
		return a.report(p.Release(ctx, *settings))
	})
}

// The flags of the stages that follow a build.
const (
	testingFlags    = qemuFlags + " timeout compatibility" // on this machine
	publishingFlags = listingFlags + " " + uploadFlags + " " + identityFlags + " smoke-cloud"
)

func (a *app) takeReleaseFlags(cmd *cobra.Command) {
	a.takePrivateKey(cmd, testingFlags, a.bootFlags(), publishingFlags)
	forChannel(cmd.Flags(), identityFlags)
}

// releaseSettings loads the key and logs in, so that a mistake shows before any work.
func (a *app) releaseSettings(ctx context.Context) (*release.Release, error) {
	r := release.Release{Open: a.smokeOptions, Admit: func(demanded []artifact.Runner) error {
		return a.refuseIdleRunners(demanded, "add %s to the catalog's smoke_runners")
	}}
	var errs [4]error
	r.Smoke, errs[0] = a.smokeOptions(ctx, artifact.QEMU, nil)
	r.Signer, errs[1] = a.loadSigner(ctx, a.privateKey)
	r.Target, errs[2] = a.destination(ctx)
	r.SmokeCloud, errs[3] = a.connectToSmokeCloud(ctx)
	err := errors.Join(errs[:]...)
	if err == nil && r.Target.Channel != nil {
		r.Target.Index, r.Trusted, err = a.indexOptions(ctx, r.Signer, nil)
	}
	return &r, errors.Join(err, a.hideTokens())
}

const allowUsage = "a `path` in the disk that is meant to be there although the inspection refuses it, " +
	"a systemd unit that may fail, or a pattern; repeats"

func (a *app) adoptCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "adopt FILE",
		Short: "Take a disk that was built elsewhere through the same gate",
		Long: "Read the OS and the Kubernetes version from a qcow2 or raw disk, and copy it into --out,\n" +
			"where the other stages find it. With --smoke it is also tested.\n" +
			"With --cloud or --channel it is tested, signed, published and promoted.\n" +
			"It needs no catalog, but heeds one. Nothing in the disk runs on this machine.",
		Example: "  nodekiln adopt ubuntu-2404-kube-v1.35.6.qcow2 --built-by image-builder\n" +
			"  nodekiln adopt node.raw --variant gpu --smoke\n" +
			"  nodekiln adopt node.qcow2 --cloud production --visibility public",
		Args: cobra.ExactArgs(1),
	}
	a.takeReleaseFlags(cmd)
	var adoption release.Adoption
	flags, want := cmd.Flags(), &adoption.Want
	flags.Lookup("cloud").Usage = cloudUsage
	flags.StringVar(&want.Variant, "variant", "",
		"the variant's `name`, which becomes part of the image's (default: default)")
	flags.StringVar(&want.Name, "name", "", "the image's whole `name`, in place of the usual one")
	flags.StringVar(&want.CPU, "cpu", "",
		"the oldest CPU that the disk is for (`level`); another than the usual makes a variant")
	flags.StringArrayVar(&adoption.Allow, "allow", nil, allowUsage)
	flags.StringVar(&adoption.BuiltBy, "built-by", "", "what built the disk, as `text` for its provenance")
	flags.BoolVar(&adoption.Replace, "replace", false, "take the place of an image that was built from the catalog")
	boots := flags.Bool("smoke", false, "go on through the smoke test")
	return runs(cmd, func(ctx context.Context, args []string) error {
		adoption.File, adoption.DryRun, want.Name = args[0], a.dryRun, strings.TrimSpace(want.Name)
		if level, ok := manifests.ParseBaseline(want.CPU); ok {
			want.CPU = level
		}
		if err := cmp.Or(a.refuseIdleFlags(*boots), release.Usage(adoption.Validate())); err != nil {
			return err
		}
		config, err := a.config()
		switch {
		case err != nil:
		case a.given("cloud channel"):
			adoption.Release, err = a.releaseSettings(ctx)
		case *boots:
			adoption.Smoke = new(smoke.Options)
			if *adoption.Smoke, err = a.smokeOptions(ctx, artifact.QEMU, nil); err == nil && !a.dryRun {
				err = smoke.Preflight(*adoption.Smoke)
			}
		}
		if err != nil {
			return err
		}
		return a.report(release.Adopt(ctx, config, adoption))
	})
}

// refuseIdleFlags refuses a flag of a stage that would not run, so that nobody takes an image for tested or published.
func (a *app) refuseIdleFlags(boots bool) error {
	for name := range strings.FieldsSeq(testingFlags + " key " + publishingFlags + " " + a.bootFlags()) {
		switch ofSmoke := slices.Contains(strings.Fields(testingFlags), name); {
		case !a.given(name) || a.given("cloud channel") || name == "dry-run" || ofSmoke && boots:
		case ofSmoke:
			return usagef("--%s is about the smoke test; add --smoke, --cloud or --channel", name)
		case slices.Contains(strings.Fields(a.bootFlags()+" smoke-cloud"), name):
			return usagef("--%s is about a test in a cloud, which is part of a release; add --cloud or --channel", name)
		default:
			return usagef("--%s is about publishing; add --cloud or --channel", name)
		}
	}
	return nil
}

func (a *app) receiveCommand() *cobra.Command {
	return a.withFolder((*release.Pipeline).Receive, &cobra.Command{
		Use:   "receive DIR",
		Short: "Take the disks that another job has built, without its test results or signatures",
		Long: "Take images from DIR, the --out of a build on another machine, to test them here.\n" +
			"Only the disk is taken, and image.json if it agrees with the catalog and the lock.\n" +
			"The SBOM and the provenance are written anew. A smoke record or a signature stays behind.",
		Example: "  nodekiln receive built 1.35.6",
	})
}
