package smoke

import (
	"context"
	"fmt"
	"regexp"
	"strings"

	"github.com/nodekiln/nodekiln/internal/artifact"
	"github.com/nodekiln/nodekiln/internal/vm"
)

const (
	causeKernel      = "the kernel crashed; the trace is in console.log"
	causePull        = "an image that the cluster needs is not pre-pulled under the name that it asks for"
	causeNoCloudInit = "cloud-init is missing, disabled (/etc/cloud/cloud-init.disabled) or pinned to a datasource other than ConfigDrive, " +
		"or the kernel has no driver for the config drive's CD-ROM"
)

// symptom ties a line of output to its cause. The cause may quote the pattern's groups, as ${1}.
type symptom struct {
	pattern *regexp.Regexp
	cause   string
}

var kernelFault = regexp.MustCompile(`Kernel panic - not syncing|kernel BUG at |BUG: (unable to handle|kernel NULL)|: [0-9a-f]{4} \[#\d+\]`)

// fatalSymptoms are the console lines after which a machine will not pass.
func fatalSymptoms() []symptom {
	return []symptom{
		{regexp.MustCompile(`No bootable (device|option)|>>Start PXE|UEFI Interactive Shell`),
			"the firmware finds no boot loader on the disk"},
		{regexp.MustCompile(`grub rescue>|grub> |you need to load the kernel first`),
			"GRUB cannot find its configuration or the kernel"},
		{regexp.MustCompile(`Unable to mount root fs|Gave up waiting for root|\(initramfs\) `),
			"the root file system is damaged or wrongly named, or the initramfs has no driver for this disk bus"},
		{regexp.MustCompile(`You are in emergency mode|Reached target .*Emergency Mode`),
			"systemd fell back to its emergency shell, usually for an entry of /etc/fstab that cannot be mounted"},
		{regexp.MustCompile(`nodekiln: this CPU|CPU does not support x86-64-v|CPU ISA level is lower`),
			"the image needs a newer CPU than the baseline that its record states"},
		{kernelFault, causeKernel},
	}
}

// logSymptoms explain a failed check, the most telling first. None appears in a healthy node's logs.
func logSymptoms() []symptom {
	return []symptom{
		{regexp.MustCompile(`(?i)illegal instruction|SIGILL|trap invalid opcode|only be run on AMD64 processors with v\d`),
			"a program needs a newer CPU than the image's baseline; raise the catalog's cpu, or use a build for an older one"},
		{regexp.MustCompile(`failed to find plugin \\*"([\w-]+)\\*" in path \[([^\]]*)\]`),
			"the CNI plugin ${1} is not in ${2}: the plugins are missing, or containerd's bin_dir is not /opt/cni/bin"},
		{regexp.MustCompile(`failed to get sandbox image \\*"([^"\\]+)`),
			"containerd's sandbox image, ${1}, is not pre-pulled; it must be the pause image that kubeadm names"},
		{regexp.MustCompile(`PullImage \\*"([^"\\]+)`), "${1} is not pre-pulled under that name"},
		{regexp.MustCompile(`unknown service runtime\.v1\.(Runtime|Image)Service`),
			"containerd's CRI plugin is disabled, or its configuration is invalid"},
		{regexp.MustCompile(`expected cgroupsPath to be of format`),
			"the kubelet and containerd disagree on the cgroup driver; containerd needs SystemdCgroup = true"},
		{regexp.MustCompile(`running with swap on is not supported`), "the image turns swap on"},
		{regexp.MustCompile(`\[ERROR ([^\]]+)\]: (.*)`), "kubeadm's preflight check ${1} failed: ${2}"},
		{regexp.MustCompile(`\b(kubeadm|kubelet|containerd|runc|ctr): not found`), "${1} is not installed, or not on root's PATH"},
		{regexp.MustCompile(`(?i)no space left on device`), "the root file system is full"},
		{regexp.MustCompile(`kube-apiserver check failed at .*(deadline exceeded|handshake timeout)`),
			"the control plane timed out on itself, as it does when the host is too busy to emulate it; try again on idle cores, or with KVM"},
	}
}

// explain returns the first symptom's cause that text shows, and the line that shows it.
func explain(symptoms []symptom, text string) (cause, line string) {
	for _, s := range symptoms {
		if at := s.pattern.FindStringSubmatchIndex(text); at != nil {
			line, _, _ = strings.Cut(text[strings.LastIndex(text[:at[0]], "\n")+1:], "\n")
			return string(s.pattern.ExpandString(nil, s.cause, text, at)), strings.TrimSpace(line)
		}
	}
	return "", ""
}

// watchConsole returns when the console shows a fatal symptom, or ctx ends.
func watchConsole(ctx context.Context, console *vm.Console) error {
	var patterns []string
	for _, s := range fatalSymptoms() {
		patterns = append(patterns, s.pattern.String())
	}
	if _, err := console.Wait(ctx, 0, regexp.MustCompile(strings.Join(patterns, "|"))); err != nil {
		return err
	}
	return consoleFault(console.String())
}

func consoleFault(console string) error {
	if cause, line := explain(fatalSymptoms(), console); cause != "" {
		return blame(fmt.Errorf("the console shows %q", line), cause)
	}
	return nil
}

// diagnose returns the likeliest cause of a failed check. What the check itself saw counts most.
func diagnose(check artifact.Check, l logs) string {
	if consoleFault(check.Detail) != nil {
		return check.Cause
	}
	for _, text := range []string{check.Detail, strings.Join([]string{l.containerd, l.kubelet, l.pods, l.console}, "\n")} {
		if cause, _ := explain(logSymptoms(), text); cause != "" {
			return cause
		}
	}
	return check.Cause
}
