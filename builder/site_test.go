package builder

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
)

func filesFor(t *testing.T, settings string) map[string]string {
	t.Helper()
	c, err := catalog.Parse("versions.yaml", []byte(`{schema: 1, defaults: {`+settings+`}, series: {"1.34": {versions: [1.34.3]}}}`))
	expect.OK(t, err)
	return configured(t, recipeOf(t, c.Images()[0]))
}

func TestEachSettingAddsOnlyItsOwnFiles(t *testing.T) {
	const units = "etc/systemd/system/"
	plain := slices.Collect(maps.Keys(filesFor(t, "os: ubuntu-26.04")))
	for settings, want := range map[string]map[string]string{
		"ntp_servers: [a, b]": {"etc/systemd/timesyncd.conf.d/10-nodekiln.conf": "\nNTP=a b\nFallbackNTP=\n"},
		"packages: chrony":    {},
		"ntp_servers: [a, b], packages: chrony": {
			"etc/chrony/chrony.conf": "server a iburst\nserver b iburst\n", "etc/chrony/sources.d/ubuntu-ntp-pools.sources": "#"},
		"proxy: {https: 'http://p:1'}": {units + "containerd.service.d/10-proxy.conf": "[Service]\nEnvironment=\"HTTPS_PROXY=http://p:1\"\nEnvironment=\"NO_PROXY=localhost,"},
		"kubelet: {maxPods: 20}": {
			"etc/kubernetes/kubelet.conf.d/20-nodekiln.conf": "\"KubeletConfiguration\",\n  \"maxPods\": 20\n}",
			units + "kubelet.service.d/20-nodekiln.conf":     "--config-dir="},
		"kubelet: {autoReserve: true}": {
			"etc/kubernetes/kubelet.conf.d/20-nodekiln.conf": "\"KubeletConfiguration\"\n}",
			units + "kubelet.service.d/20-nodekiln.conf":     "\nExecStartPre=", "usr/local/sbin/nodekiln-reserve": "#!"},
		"storage: [nfs, lvm, iscsi]": {units + "multi-user.target.wants/iscsid.service": ""},
	} {
		files := filesFor(t, "os: ubuntu-26.04, "+settings)
		expect.Equal(t, settings, slice.Without(slices.Sorted(maps.Keys(files)), plain), slices.Sorted(maps.Keys(want)))
		for name, part := range want {
			contains(t, files[name], part)
		}
	}
	expect.Equal(t, "the modules", filesFor(t, "storage: [nvme, iscsi], modules: [rbd, nvme_tcp]")["etc/modules-load.d/kubernetes.conf"],
		"overlay\nbr_netfilter\nrbd\nnvme_tcp\niscsi_tcp\n")
}

// The figures are what image-builder's rule gives: for memory a quarter of the first 4 GiB, then 20, 10, 6 and 2 in a hundred.
func TestAutomaticReservations(t *testing.T) {
	script := filesFor(t, "kubelet: {autoReserve: true}")["usr/local/sbin/nodekiln-reserve"]
	reserve := func(kibibytes, cores, config string) string {
		dropIn := saved(t, "stale")
		local := strings.NewReplacer("/proc/meminfo", saved(t, "MemTotal: "+kibibytes+" kB\nMemFree: 1 kB\n"), "$(nproc)", cores,
			"/var/lib/kubelet/config.yaml", saved(t, config)).Replace(script)
		expect.OK(t, host.Run(t.Context(), host.Command(t.Context(), "sh", "-c", local, "reserve", dropIn)))
		text, _ := os.ReadFile(dropIn)
		var written struct {
			Reserved struct{ CPU, Memory string } `yaml:"systemReserved"`
		}
		expect.OK(t, yaml.Unmarshal(text, &written))
		return written.Reserved.CPU + " " + written.Reserved.Memory
	}
	for _, c := range [][3]string{
		{"900000", "1", "60m 255Mi"}, {"4194304", "2", "70m 1024Mi"}, {"16777216", "4", "80m 2663Mi"}, {"268435456", "65", "233m 12166Mi"},
	} {
		expect.Equal(t, c[0]+" KiB", reserve(c[0], c[1], "kind: KubeletConfiguration\n"), c[2])
	}
	expect.Equal(t, "with the cluster's own", reserve("4194304", "2", "systemReserved:\n  cpu: 1\n"), " ")
}

func TestRulesForTaggedDisks(t *testing.T) {
	need.Programs(t, "python3")
	script := saved(t, filesFor(t, "")["usr/local/sbin/nodekiln-volume-tags"])
	rulesFor := func(data string) (rules, said string) {
		path := filepath.Join(t.TempDir(), "rules.d/tags.rules")
		out, err := host.Output(t.Context(), host.Command(t.Context(), "python3", "-IS", script, saved(t, data), path))
		expect.OK(t, err)
		text, err := os.ReadFile(path)
		expect.OK(t, err)
		return strings.ReplaceAll(string(text), `SUBSYSTEM=="block", ENV{DEVTYPE}=="disk", `, ""), string(out)
	}
	rules, said := rulesFor(`{"ds": {"meta_data": {"devices": [
		{"type": "nic", "bus": "pci", "address": "0000:00:03.0", "tags": ["net"]},
		{"type": "disk", "bus": "pci", "address": "0000:00:05.0", "serial": "01234567-89ab-cdef-0123-456789abcdef", "tags": ["etcd", "a\" b", ".."]},
		{"type": "disk", "bus": "pci", "address": "0000:00:06.0", "tags": ["scratch"]},
		{"type": "disk", "bus": "pci", "address": "0000:05:00.0", "tags": ["bridged"]},
		{"type": "disk", "bus": "scsi", "address": "0:0:0:2", "tags": ["logs"]},
		{"type": "disk", "bus": "none", "address": "none", "tags": ["lost"]}]}}}`)
	expect.Equal(t, "the rules", rules, `ENV{ID_SERIAL}=="*01234567-89ab-cdef-0*", SYMLINK+="disk/openstack/by-tag/etcd"
KERNELS=="0000:00:06.0", SYMLINK+="disk/openstack/by-tag/scratch"
ENV{ID_PATH}=="*-scsi-*:0:0:2", SYMLINK+="disk/openstack/by-tag/logs"
`)
	contains(t, said, `'a" b'`, "'..'", "'bridged'", "'lost'")
	rules, _ = rulesFor(`{"ds": {"meta_data": {"tags": ["another cloud's"]}}}`)
	expect.Equal(t, "the rules elsewhere", rules, "")
}
