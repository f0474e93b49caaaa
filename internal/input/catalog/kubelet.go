package catalog

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// firstDropIns is the series from which the kubelet takes --config-dir with no switch, and merges it rightly.
const firstDropIns = "1.30"

// kubeletKeys are spelt as in KubeletConfiguration, and merge key by key.
var kubeletKeys = lenient(object(
	replaces("autoReserve", "Has each node work out systemReserved from its size. Default: false.",
		boolean, func(d *draft) *bool { return &d.Kubelet.AutoReserve }),
	merges("systemReserved", "What pods must leave to the OS.",
		reserved, func(d *draft) *map[string]string { return &d.Kubelet.SystemReserved }),
	merges("kubeReserved", "What pods must leave to the kubelet and containerd.",
		reserved, func(d *draft) *map[string]string { return &d.Kubelet.KubeReserved }),
	merges("evictionHard", "The least that may be free before pods are evicted. Other signals keep their thresholds.",
		thresholds, func(d *draft) *map[string]string { return &d.Kubelet.EvictionHard }),
	replaces("maxPods", "The most pods on a node.",
		between(10, 10000), func(d *draft) *int { return &d.Kubelet.MaxPods }),
	replaces("podPidsLimit", "The most processes and threads in a pod.",
		between(100, 1<<22), func(d *draft) *int { return &d.Kubelet.PodPidsLimit }),
	replaces("imageGCHighThresholdPercent", "How full the disk is when unused container images begin to go.",
		between(1, 100), func(d *draft) *int { return &d.Kubelet.ImageGCHighThresholdPercent }),
	replaces("imageGCLowThresholdPercent", "How full the disk is when that stops.",
		between(1, 100), func(d *draft) *int { return &d.Kubelet.ImageGCLowThresholdPercent }),
	replaces("containerLogMaxSize", "The size at which a container's log is rotated.",
		byteCount, func(d *draft) *string { return &d.Kubelet.ContainerLogMaxSize }),
	replaces("containerLogMaxFiles", "How many log files a container keeps.",
		between(2, 1000), func(d *draft) *int { return &d.Kubelet.ContainerLogMaxFiles }),
	replaces("serializeImagePulls", "Whether container images are pulled one at a time.",
		given, func(d *draft) **bool { return &d.Kubelet.SerializeImagePulls }),
	replaces("maxParallelImagePulls", "The most pulls at once. It needs serializeImagePulls: false.",
		between(1, 1000), func(d *draft) *int { return &d.Kubelet.MaxParallelImagePulls }),
	replaces("shutdownGracePeriod", "How long a node delays its shutdown for pods to end, as in 30s.",
		gracePeriod, func(d *draft) *string { return &d.Kubelet.ShutdownGracePeriod }),
	replaces("shutdownGracePeriodCriticalPods", "The part of that which is kept for critical pods.",
		gracePeriod, func(d *draft) *string { return &d.Kubelet.ShutdownGracePeriodCriticalPods }),
	replaces("cpuManagerPolicy", "Whether guaranteed pods get CPUs of their own.",
		enum("none", "static"), func(d *draft) *string { return &d.Kubelet.CPUManagerPolicy }),
	replaces("topologyManagerPolicy", "How strictly a pod is kept to one NUMA node.",
		enum("none", "best-effort", "restricted", "single-numa-node"),
		func(d *draft) *string { return &d.Kubelet.TopologyManagerPolicy }),
	replaces("seccompDefault", "Whether pods that name no seccomp profile get the runtime's.",
		given, func(d *draft) **bool { return &d.Kubelet.SeccompDefault }),
	adds("allowedUnsafeSysctls", "Further sysctls that pods may set, each a name or a pattern that ends in *.",
		word(`^((net\.|fs\.mqueue\.)[a-z0-9_.-]*[a-z0-9*]|kernel\.(shm|msg|sem)([a-z_]*[a-z*])?)$`,
			"a sysctl that a pod can have of its own",
			"give one under net., fs.mqueue., kernel.shm, kernel.msg or kernel.sem", itself),
		itself, func(d *draft) *[]string { return &d.Kubelet.AllowedUnsafeSysctls }),
	merges("featureGates", "The kubelet's feature gates, each true or false.",
		dictionary(word(`^[A-Z][A-Za-z0-9]*$`, "a feature gate", "write it as in NodeSwap", itself), boolean),
		func(d *draft) *map[string]bool { return &d.Kubelet.FeatureGates }),
))

// given tells false from unset.
var given = convert(boolean, func(is bool) *bool { return &is })

func between(least, most int) kind[int] {
	return refine(line, func(v value, text string) (int, bool) {
		n, err := strconv.Atoi(text)
		return n, err == nil && n >= least && n <= most ||
			v.fail(quote(text)+" is out of range", fmt.Sprintf("give a whole number from %d to %d", least, most))
	}).withSchema(jsonschema.Schema{Type: "integer", Minimum: new(float64(least)), Maximum: new(float64(most))})
}

// gracePeriod is spelt as the kubelet reports it.
var gracePeriod = refine(duration, func(v value, d time.Duration) (string, bool) {
	return d.String(), d >= time.Second || v.fail("the time is below a second", "write one such as 30s")
})

// To Kubernetes, 512m of memory is half a byte, and 512 is bytes. So a size needs one of these units.
const (
	bytesPattern   = `[0-9]{1,9}(\.[0-9]{1,3})?([kMGT]|[KMGT]i)`
	percentPattern = `([0-9]{1,2}(\.[0-9]{1,3})?|100)%`
)

var (
	byteCount = word(`^`+bytesPattern+`$`, "a size", "write it as in 512Mi or 2Gi", itself)
	cores     = word(`^([0-9]{1,5}m|[0-9]{1,2}(\.[0-9]{1,3})?)$`, "an amount of CPU",
		"write it as in 500m or 1.5", itself)
	freeBytes = threshold(bytesPattern, "write it as in 500Mi or 10%")
	freeCount = threshold(`[0-9]{1,9}k?`, "write it as in 1000 or 5%")
)

func threshold(quantity, suggestion string) kind[string] {
	written := word(`^(`+quantity+`|`+percentPattern+`)$`, "a threshold", suggestion, itself)
	return refine(written, func(v value, text string) (string, bool) {
		return text, artifact.Amount(text) > 0 || strings.HasSuffix(text, "%") ||
			v.fail("the kubelet refuses a threshold of "+text, "write 0% to turn the signal off")
	})
}

var reserved = object(
	amount("cpu", "In cores, as in 500m.", cores),
	amount("memory", "As in 1Gi.", byteCount),
	amount("ephemeral-storage", "On the root file system, as in 2Gi.", byteCount),
	amount("pid", "A number of processes.", convert(between(1, 1<<21), strconv.Itoa)),
)

var thresholds = object(
	amount("memory.available", "As in 500Mi or 5%.", freeBytes),
	amount("nodefs.available", "On the kubelet's file system.", freeBytes),
	amount("nodefs.inodesFree", "On the kubelet's file system.", freeCount),
	amount("imagefs.available", "On containerd's file system.", freeBytes),
	amount("imagefs.inodesFree", "On containerd's file system.", freeCount),
	amount("pid.available", "A number of processes, or a percentage.", freeCount),
)

func amount(name, description string, k kind[string]) field[map[string]string] {
	return optional(name, description, k, func(all *map[string]string, read string) {
		if *all == nil {
			*all = map[string]string{}
		}
		(*all)[name] = read
	})
}

// checkKubelet refuses what would keep the kubelet from starting, once the levels are merged.
func (d draft) checkKubelet(series string, r *report) {
	k := d.Kubelet
	refuse := func(problem, suggestion string, keys ...string) {
		at := d.lines["kubelet"]
		for _, key := range keys {
			at = cmp.Or(d.lines[key], at)
		}
		r.add(at, "kubelet: "+problem, suggestion)
	}
	if !k.IsZero() && artifact.CompareVersions(series, firstDropIns) < 0 {
		refuse("Kubernetes "+series+" cannot keep these settings apart from kubeadm's",
			"set them only for "+firstDropIns+" and later, and put flags in /etc/default/kubelet with files")
	}
	high, low := cmp.Or(k.ImageGCHighThresholdPercent, 85), cmp.Or(k.ImageGCLowThresholdPercent, 80)
	if low >= high {
		refuse(fmt.Sprintf("imageGCLowThresholdPercent is %d, and must be below imageGCHighThresholdPercent, %d",
			low, high), "set both", "imageGCHighThresholdPercent", "imageGCLowThresholdPercent")
	}
	if k.MaxParallelImagePulls > 1 && (k.SerializeImagePulls == nil || *k.SerializeImagePulls) {
		refuse("maxParallelImagePulls needs pulls that are not serialized", "add `serializeImagePulls: false`",
			"maxParallelImagePulls")
	}
	whole, _ := time.ParseDuration(k.ShutdownGracePeriod)
	if critical, _ := time.ParseDuration(k.ShutdownGracePeriodCriticalPods); critical > whole {
		refuse("shutdownGracePeriodCriticalPods is a part of shutdownGracePeriod, but longer",
			"raise shutdownGracePeriod", "shutdownGracePeriodCriticalPods")
	}
	cpu := artifact.Amount(k.SystemReserved["cpu"]) + artifact.Amount(k.KubeReserved["cpu"])
	if k.CPUManagerPolicy == "static" && cpu == 0 { // autoReserve yields to a cluster that may reserve no CPU
		refuse("the CPU manager's policy static needs reserved CPU", "add `kubeReserved: {cpu: 500m}`",
			"cpuManagerPolicy")
	}
}

func cloneKubelet(k artifact.Kubelet) artifact.Kubelet {
	k.SystemReserved, k.KubeReserved = maps.Clone(k.SystemReserved), maps.Clone(k.KubeReserved)
	k.EvictionHard, k.FeatureGates = maps.Clone(k.EvictionHard), maps.Clone(k.FeatureGates)
	k.AllowedUnsafeSysctls = slices.Clone(k.AllowedUnsafeSysctls)
	return k
}
