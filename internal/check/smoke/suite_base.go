package smoke

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// baseSuite puts what is quick to see before what is slow to come.
func baseSuite(c *cluster) []step {
	on := func(look func(*machine, context.Context) (string, error)) checkFunc {
		return func(ctx context.Context) (string, error) { return look(c.controlPlane(), ctx) }
	}
	client := func(step string) checkFunc {
		return func(ctx context.Context) (string, error) { return c.awaitClient(ctx, basePair.client, step) }
	}
	nodeReady := func(ctx context.Context) (string, error) { return c.awaitNode(ctx, c.controlPlane().node()) }
	return c.withSideLoad(c.withBoots(c.withNode(in(artifact.BaseSuite,
		check{"boot", 5 * time.Minute, c.checkBoot, advice{"the boot loader or the kernel does not start " +
			"on this firmware and disk bus, or the kernel lacks console=ttyS0", fixImage}},
		check{"cloud-init", 6 * time.Minute, on((*machine).checkCloudInit), advice{"cloud-init did not take " +
			"its user data, or the network or the SSH server did not start", fixImage}},
		check{"os", 2 * time.Minute, on((*machine).checkOS), advice{
			"the image is of another OS release than the catalog says", "make the catalog's os and base agree"}},
		check{"versions", 3 * time.Minute, on((*machine).checkVersions), advice{
			"a download, base image or hook put another program in the image than the catalog says", fixImage}},
		check{"disk-grew", time.Minute, on((*machine).checkDisk), advice{"cloud-init's growpart or resizefs " +
			"did not work: cloud-guest-utils is missing, or root is not the last partition", fixImage}},
		check{"images", 3 * time.Minute, on((*machine).checkImages), advice{
			"containerd does not run, or the images are not in its k8s.io namespace", fixImage}},
		check{"bootstrap", 15 * time.Minute, on((*machine).checkBootstrap), advice{
			"kubeadm init did not succeed", "correct what its output in cloud-init.log complains of"}},
		check{"node-ready", 4 * time.Minute, nodeReady, advice{
			"the kubelet is unhealthy or has no address, or containerd does not read /etc/cni/net.d", fixKubelet}},
		check{"pod", 5 * time.Minute, c.checkPod, advice{"containerd cannot start an ordinary pod", fixKubelet}},
		check{"service", 4 * time.Minute, client("service"), advice{"kube-proxy does not work, " +
			"or br_netfilter and net.bridge.bridge-nf-call-iptables are not in effect", fixImage}},
		check{"dns", 3 * time.Minute, client("dns"), advice{
			"CoreDNS does not run, or cannot reach the API server", fixPods}},
		check{"nothing-pulled", 2 * time.Minute, on((*machine).checkNothingPulled), notPrePulled},
		check{"units", 3 * time.Minute, on((*machine).checkUnits), advice{
			"a service in the image fails, or never finishes starting, on a machine with no outside network", fixUnit}},
		check{"kernel", time.Minute, on((*machine).checkKernel), kernelCrashed},
	))))
}

// insertChecks puts checks before the steps that they are listed under.
func insertChecks(base []step, before map[string][]check) (steps []step) {
	for _, s := range base {
		steps = append(append(steps, in(s.suite, before[s.name]...)...), s)
	}
	return steps
}

func (c *cluster) checkBoot(ctx context.Context) (string, error) {
	m, err := c.boot(role{suite: artifact.BaseSuite, name: "control-plane", controlPlane: true, static: true}, c.from)
	if err == nil {
		err = c.bootSecond()
	}
	if err != nil {
		return "", err
	}
	if on := m.Conditions(); !c.provider.Info().Foreign {
		progress.Infof(ctx, "booting with %s, %s and a %s disk on an %s CPU",
			on.Accelerator, on.Firmware, on.DiskBus, m.img.CPU)
	}
	_, err = m.WaitConsole(ctx, runner.UserSpace)
	return "the kernel mounted the root file system and started init", err
}

func (c *podChecks) checkPod(ctx context.Context) (string, error) {
	if err := c.shrinkAddons(ctx); err != nil {
		return "", err
	}
	p, err := c.startPair(ctx, basePair)
	return "a pod is Ready at " + p.Status.PodIP, err
}

// loginGrace covers a marker that other console output tore apart.
const loginGrace = 30 * time.Second

func (m *machine) checkCloudInit(ctx context.Context) (string, error) {
	line, err := m.WaitConsole(ctx, runner.WorthALogin)
	if err != nil {
		return "", err
	}
	source, notTaken := "the config drive", noCloudInit
	if m.metadata {
		source, notTaken = "the metadata service", noMetadataService
	}
	// cloud-init runs bootcmd before anyone may log in, so the prompt means that it never will.
	refused := advice{"sshd_config lets in no account with an Ed25519 or ECDSA key, " +
		"or cloud-init does not make the user data's accounts", fixImage}
	if !strings.Contains(line, runner.UserDataMarker) && line != runner.NoConsole {
		refused = notTaken
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, loginGrace,
			withAdvice(errors.New("the login prompt came, but cloud-init never ran the user data"), notTaken))
		defer cancel()
	}
	if err := m.Connect(ctx, m.login); errors.Is(err, runner.ErrKeyRefused) {
		return "", conclusive(err, refused)
	} else if err != nil {
		if cause, ok := context.Cause(ctx).(diagnosedError); ok { //nolint:errorlint // a cause is never wrapped
			return "", cause
		}
		return "", err
	}
	m.source = source
	if m.cmdline, err = m.Run(ctx, "cat /proc/cmdline"); err != nil {
		return "", err
	}
	if remote, ok := m.Machine.(runner.Remote); ok {
		m.source, err = remote.Meet(ctx, m.Guest)
	}
	return "the user data from " + m.source + " made an account that logs in by SSH", err
}

func (m *machine) checkOS(ctx context.Context) (string, error) {
	found, err := m.Run(ctx, `. /etc/os-release && printf %s "$ID-$VERSION_ID"`)
	if err == nil && found != m.img.OS {
		err = evident(fmt.Errorf("the catalog says %s, but /etc/os-release says %s", m.img.OS, found))
	}
	return found, err
}

// watch runs a script until its output passes.
func (m *machine) watch(ctx context.Context, script string, judge func(out string) (string, error)) (string, error) {
	return observe(ctx, func() (string, error) {
		out, err := m.Run(ctx, script)
		if err != nil {
			return "", err
		}
		return judge(out)
	})
}

func (m *machine) checkDisk(ctx context.Context) (string, error) {
	return m.watch(ctx, `cat "/sys/dev/block/$(mountpoint -d /)/size" && stat -f -c '%b %S' /`, m.judgeDisk)
}

// judgeDisk takes the root partition's sectors, and its file system's blocks and block size.
func (m *machine) judgeDisk(sizes string) (string, error) {
	var sectors, blocks, blockSize int64
	if _, err := fmt.Sscan(sizes, &sectors, &blocks, &blockSize); err != nil {
		return "", fmt.Errorf("unreadable disk sizes %q: %w", sizes, err)
	}
	partition, fileSystem, image := sectors*512, blocks*blockSize, m.img.VirtualSize
	seen := fmt.Sprintf("the root partition has %s and its file system %s, from an image of %s on a disk of %s",
		progress.Bytes(partition), progress.Bytes(fileSystem), progress.Bytes(image), progress.Bytes(m.diskSize))
	if min(partition, fileSystem) <= image {
		return "", errors.New(seen)
	}
	return seen, nil
}

func (m *machine) checkUnits(ctx context.Context) (string, error) {
	return m.watch(ctx, "systemctl is-system-running; systemctl list-units --failed --plain --no-legend; "+
		"systemctl list-jobs --no-legend", m.judgeUnits)
}

// judgeUnits takes systemd's state, followed by its failed units and its jobs.
func (m *machine) judgeUnits(out string) (string, error) {
	state, list, _ := strings.Cut(out, "\n")
	var broken, allowed, pending []string
	for line := range strings.Lines(list) {
		switch fields := strings.Fields(line); {
		case len(fields) > 3 && fields[2] == "failed" && m.img.Adopted.AllowsUnit(fields[0]):
			allowed = append(allowed, fields[0])
		case len(fields) > 3 && fields[2] == "failed":
			broken = append(broken, fields[0])
		case len(fields) == 4 && fields[3] == "running":
			pending = append(pending, fields[1])
		}
	}
	if len(broken) > 0 {
		return "", poll.Permanent(fmt.Errorf("failed units: %s", strings.Join(broken, ", ")))
	}
	if state == "degraded" && len(allowed) > 0 {
		return "systemd has finished starting, and only these have failed, as --allow lets them: " +
			strings.Join(allowed, ", "), nil
	}
	if state != "running" {
		return "", fmt.Errorf("systemd is %s, and waits for: %s", state, strings.Join(pending, ", "))
	}
	return "systemd has finished starting, with no failed unit", nil
}

// checkKernel asks the kernel too, since a quiet one keeps things off the console.
func (m *machine) checkKernel(ctx context.Context) (string, error) {
	out, err := m.Run(ctx, "cat /proc/sys/kernel/tainted /proc/sys/kernel/osrelease")
	if err != nil {
		return "", err
	}
	return judgeKernel(out, m.Console().String())
}

func judgeKernel(taintAndRelease, console string) (string, error) {
	const died = 1 << 7
	flags, release, _ := strings.Cut(strings.TrimSpace(taintAndRelease), "\n")
	taint, err := strconv.Atoi(flags)
	if err != nil {
		return "", err
	}
	if taint&died != 0 {
		return "", evident(fmt.Errorf("kernel %s has had an oops (taint %d)", release, taint))
	}
	return release + " ran with no panic, oops or emergency shell", consoleFault(console)
}

func (m *machine) checkVersions(ctx context.Context) (string, error) {
	var seen []string
	for _, program := range []struct{ name, args string }{
		{"kubelet", "--version"}, {"kubeadm", "version -o short"}, {"containerd", "--version"}, {"runc", "--version"},
	} {
		out, err := m.Run(ctx, program.name+" "+program.args)
		if err != nil {
			return "", fmt.Errorf("%s does not run: %w", program.name, err)
		}
		version, err := judgeVersion(m.img, program.name, out)
		if err != nil {
			return "", evident(err)
		}
		seen = append(seen, program.name+" "+version)
	}
	return strings.Join(seen, ", "), nil
}

var releaseNumber = regexp.MustCompile(`\d+\.\d+\.\d+([-~](alpha|beta|rc)\.?\d+)?`)

// release finds upstream's version in a program's output or a package's version.
func release(text string) string {
	plain := strings.NewReplacer("~", "-", "alpha.", "alpha", "beta.", "beta", "rc.", "rc")
	return plain.Replace(releaseNumber.FindString(text))
}

func judgeVersion(img artifact.Image, program, output string) (string, error) {
	found := release(output)
	if found == "" {
		return "", fmt.Errorf("%s states no version: %q", program, output)
	}
	var wanted []string
	if strings.HasPrefix(program, "kube") {
		wanted = append(wanted, img.Kubernetes)
	}
	for _, component := range img.Inputs.Components {
		if component.Name == program {
			wanted = append(wanted, component.Version)
		}
	}
	for _, want := range wanted {
		if release(want) != found {
			return "", fmt.Errorf("the catalog says %s %s, but the image has %s", program, want, found)
		}
	}
	if len(wanted) == 0 {
		return found + " (no version on record)", nil
	}
	return found, nil
}

const listImages = "ctr -n k8s.io images list -q"

func (m *machine) checkImages(ctx context.Context) (string, error) {
	return m.watch(ctx, listImages, func(list string) (string, error) {
		if missing := missingImages(m.img.Inputs.Images, strings.Fields(list)); len(missing) > 0 {
			return "", fatal(fmt.Errorf("containerd does not have %s", strings.Join(missing, ", ")), notPrePulled)
		}
		if len(m.img.Inputs.Images) == 0 {
			return "containerd runs, and no image is pre-pulled", nil
		}
		return fmt.Sprintf("containerd has all %d pre-pulled images", len(m.img.Inputs.Images)), nil
	})
}

var tagBeforeDigest = regexp.MustCompile(`:[\w.-]+@`)

func missingImages(wanted []artifact.ContainerImage, known []string) (missing []string) {
	for _, image := range wanted {
		// The runtime looks NAME:TAG@DIGEST up as NAME@DIGEST.
		untagged := tagBeforeDigest.ReplaceAllString(image.Ref, "@")
		if !slices.Contains(known, image.Ref) && !slices.Contains(known, untagged) {
			missing = append(missing, image.Ref)
		}
	}
	return missing
}

const userDataEnded = "[ -e " + finishedFile + " ] || [ -e /run/cloud-init/result.json ]"

// bootstrapScript waits inside the guest, which costs it far less than being polled.
const bootstrapScript = `
for _ in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20; do
  ` + userDataEnded + ` && break
  sleep 1
done
if [ -e ` + successFile + ` ]; then echo succeeded
elif ` + userDataEnded + `; then echo failed; tail -n 60 ` + cloudInitOutput + `
else echo running; journalctl -q -b -n 100 -o cat -u containerd -u kubelet
fi`

func (m *machine) checkBootstrap(ctx context.Context) (string, error) {
	return observe(ctx, func() (string, error) {
		out, err := m.Run(ctx, bootstrapScript)
		if err != nil {
			return "", poll.Permanent(err)
		}
		return judgeBootstrap(out)
	})
}

var (
	// containerd 1.7 logs no PullImage for the sandbox image, but only how that ended.
	pull         = regexp.MustCompile(`(?m)^.*(PullImage \\*"|Pulled image \\*"|failed to get sandbox image).*`)
	crashLoop    = regexp.MustCompile(`back-off \d+m\d+s restarting failed container=(\S+)`)
	kubeadmError = regexp.MustCompile(`(?m)^(\s*\[ERROR |error\b|.*: not found$).*`)
)

// judgeBootstrap takes bootstrapScript's output: a state and then a log.
func judgeBootstrap(out string) (string, error) {
	state, log, _ := strings.Cut(out, "\n")
	switch state {
	case "succeeded":
		return "kubeadm succeeded and " + successFile + " exists", nil
	case "failed":
		lines := kubeadmError.FindAllString(log, 5)
		if lines == nil {
			lines = strings.Split(strings.TrimSpace(log), "\n")
			lines = lines[max(0, len(lines)-5):]
		}
		said := strings.Join(lines, "\n")
		return "", poll.Permanent(fmt.Errorf("the user data ended without %s:\n%s", successFile, said))
	}
	// kubeadm would wait out its own long timeout for these.
	if err := judgeKubeletStart(log); err != nil {
		return "", err
	}
	if err := judgePulls(log); err != nil {
		return "", poll.Permanent(err)
	}
	for _, found := range crashLoop.FindAllStringSubmatch(log, -1) {
		// That one gives up every ten seconds for as long as the API server is starting.
		if found[1] != "kube-controller-manager" {
			return "", fatal(fmt.Errorf("%s keeps crashing", found[1]), cannotRun(found[1]))
		}
	}
	return "", errors.New("kubeadm has not finished")
}

func (m *machine) checkNothingPulled(ctx context.Context) (string, error) {
	journal, err := m.Run(ctx, "journalctl -q -b -o cat -u containerd")
	if err != nil {
		return "", err
	}
	if !strings.Contains(journal, "RunPodSandbox") {
		return "", withAdvice(errors.New("containerd's journal shows no pod, so it would show no pull either"),
			advice{"containerd does not log to the journal at level info", "leave its log settings as they are"})
	}
	return "containerd tried to pull no image", judgePulls(journal)
}

func judgePulls(journal string) error {
	if line := pull.FindString(journal); line != "" {
		return withAdvice(fmt.Errorf("containerd tried to pull an image: %.400s", line), notPrePulled)
	}
	return nil
}
