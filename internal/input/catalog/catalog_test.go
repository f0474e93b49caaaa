package catalog

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

const minimal = "schema: 1\nseries:\n  \"1.30\":\n    versions: [1.30.2]\n"

// withDefaults puts the settings, which start on line 6, into a minimal catalog.
func withDefaults(settings string) string { return minimal + "defaults:\n  " + settings + "\n" }

func mustParse(t *testing.T, text string) *Catalog {
	t.Helper()
	c, err := Parse("site/versions.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func full(t *testing.T) *Catalog { return mustParse(t, string(read(t, "testdata/full.yaml"))) }

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("\n got %+v\nwant %+v", got, want)
	}
}

func names(images []Image) string {
	var all []string
	for _, img := range images {
		all = append(all, img.Name)
	}
	return strings.Join(all, " ")
}

// refused wants one problem for each text, in order.
func refused(t *testing.T, err error, want ...string) {
	t.Helper()
	bad, ok := errors.AsType[*Invalid](err)
	if !ok {
		t.Fatalf("got %v, want an *Invalid with %q", err, want)
	}
	mentions(t, bad.Problems, want...)
}

func mentions(t *testing.T, problems []Problem, want ...string) {
	t.Helper()
	if !slices.EqualFunc(problems, want, func(p Problem, text string) bool { return strings.Contains(p.String(), text) }) {
		t.Errorf("got:\n%v\nwant: %q", &Invalid{problems}, want)
	}
}

func TestBuiltInDefaults(t *testing.T) {
	equal(t, mustParse(t, minimal).Images(), []Image{{
		Name: "debian-13-kube-v1.30.2", Kubernetes: "1.30.2", Series: "1.30", Variant: "default",
		Settings: Settings{
			OS: "debian-13", CPU: "x86-64-v1", Containerd: "2.3.2", Runc: "1.4.3", CNI: "1.9.1", Crictl: "1.30.0",
			Drivers: []string{"capo", "magnum-cluster-api"}, Smoke: []string{"base", "external-cloud"}, ImageRepository: "registry.k8s.io",
			Datasources: []string{"ConfigDrive", "OpenStack"}, DiskSize: 8 << 30, Format: "qcow2", Compression: "zlib",
		},
	}})
}

func TestLevelsMerge(t *testing.T) {
	c := full(t)
	images, eol := c.Images(), time.Date(2027, 2, 28, 0, 0, 0, 0, time.UTC)
	equal(t, names(images), "debian-12-kube-v1.34.3 "+
		"ubuntu-2404-kube-v1.35.9 ubuntu-2404-kube-avx2-v1.35.9 ubuntu-2404-kube-gardener-v1.35.9 "+
		"ubuntu-2404-kube-v1.35.10 ubuntu-2404-kube-avx2-v1.35.10 ubuntu-2404-kube-gardener-v1.35.10")
	equal(t, []string{images[0].Containerd, images[1].Containerd}, []string{"2.3.2", "2.2.1"})
	equal(t, images[0].Base, Base{"https://example.org/disk.qcow2", "sha256:" + strings.Repeat("a", 64)})
	equal(t, images[3], Image{
		Name: "ubuntu-2404-kube-gardener-v1.35.9", Kubernetes: "1.35.9", Series: "1.35", Variant: "gardener", EOL: eol,
		Testing: Testing{
			Named: []string{"base"}, KubeletArgs: []string{"--node-ip=0.0.0.0"}, CPUAllow: []string{"/opt/vendor/*"},
			Checks: []SiteCheck{{"motd", "test -s /etc/motd", 2 * time.Minute}},
			Addons: []Addon{
				{Name: "cilium", Chart: "cilium", Repository: "https://helm.example.org", Version: "1.18.4", Values: []string{"site/cilium.yaml"}, Namespace: "kube-system"},
				{Name: "site", Manifest: "site/addons", Namespace: "site"},
			},
		},
		Settings: Settings{
			OS: "ubuntu-24.04", CPU: "x86-64-v1", Containerd: "1.7.30", Runc: Distro, CNI: "1.8.0", Crictl: "1.34.1",
			Drivers: []string{"capo"}, Smoke: []string{"base"},
			Packages:        []string{"jq=1.7.1-6", "nfs-common", "htop", "open-iscsi"},
			AptRepositories: []AptRepository{{Name: "site", URL: "https://apt.example.org/new", Suite: "./", Key: "/etc/site.gpg"}},
			CACertificates:  []string{"site/certs/ca.pem"},
			Files:           []File{{Path: "/etc/motd", Source: "motd", Mode: 0o600, UID: 1000, GID: 100}, {Path: "/etc/empty", Mode: 0o644}},
			Hooks:           []Hook{{Name: "first.sh", Script: "site/hooks/first.sh"}, {Name: "second", Run: `echo "$NODEKILN_IMAGE"`}},
			Images:          []PrePull{{"docker.io/library/busybox:1.37"}, {"docker.io/kubeovn/kube-ovn:v1.14.0-no-avx512"}},
			ImageRepository: "registry.example.org/k8s",
			RegistryMirrors: map[string][]string{"docker.io": {"https://c.example.org"}, "_default": {"http://b.example.org:5000"}},
			KernelArgs:      []string{"console=ttyS0,115200", "quiet"},
			Sysctls:         map[string]string{"vm.max_map_count": "262144", "vm.swappiness": "10"},
			Modules:         []string{"nvme_tcp"}, Datasources: []string{"NoCloud", "None"},
			DiskSize: 20 << 30, Format: "raw", Compression: "zstd",
			Properties: map[string]string{"hw_qemu_guest_agent": "true", "release": "1.30"}, Tags: []string{"site", "gardener"},
			OmitProperties: []string{"hypervisor_type"},
			NTPServers:     []string{"ntp1.example.org", "2001:db8::1"}, Storage: []string{"nfs"},
			Proxy: artifact.Proxy{HTTP: "http://proxy.example.org:3128", HTTPS: "http://proxy.example.org:3128",
				NoProxy: slices.Concat(neverProxied, []string{".example.org", "192.0.2.0/24"})},
			Kubelet: artifact.Kubelet{SystemReserved: map[string]string{"cpu": "500m", "memory": "1Gi"}, MaxPods: 200},
		},
	})
	old, current := c.Series()[0], c.Series()[1]
	equal(t, []any{old.Name, old.Hold, old.EOL.IsZero()}, []any{"1.34", true, true})
	equal(t, []any{current.Versions, current.Hold, current.EOL}, []any{[]string{"1.35.9", "1.35.10"}, false, eol})
}

func TestImagesShareNothing(t *testing.T) {
	c := full(t)
	img := c.Images()[1]
	img.Packages[0], img.Drivers[0], img.Files[0].Path, img.Sysctls["x"], img.Properties["x"] = "x", "x", "x", "x", "x"
	img.RegistryMirrors["docker.io"][0], img.AptRepositories[0].Components[0] = "x", "x"
	img.NTPServers[0], img.Storage[0], img.Proxy.NoProxy[0], img.Kubelet.SystemReserved["cpu"], img.Testing.Checks[0].Run = "x", "x", "x", "x", "x"
	equal(t, c.Images(), full(t).Images())
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	clean := withDefaults("cpu: x86-64-v3\n  datasources: [ConfigDrive]\n  runc: 1.4.0")
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	for name, text := range map[string]string{
		"BOM and CRLF":     "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"UTF-16":           utf16,
		"upper case":       strings.ToUpper(clean),
		"lower case":       strings.ToLower(clean),
		"no-break spaces":  strings.ReplaceAll(clean, " ", "\u00a0"),
		"stray spaces":     strings.NewReplacer("1.4.0", "\" 1.4.0\u00a0\u200b\"", "cpu:", "cpu\u00a0:").Replace(clean),
		"leading v":        strings.NewReplacer("1.30", "v1.30", "1.4.0", "V1.4.0", "x86-64-", "").Replace(clean),
		"unquoted series":  strings.ReplaceAll(clean, `"`, ""),
		"single values":    strings.NewReplacer("[", "", "]", "").Replace(clean),
		"document markers": "---\n" + clean + "---\n",
		"emptied keys":     clean + "  packages:\n  sysctls:\nvariants:\n",
		"merge keys":       minimal + "variants: {a: &a {cpu: v3, runc: 1.0.0}, b: &b {cpu: v2, datasources: configdrive}}\ndefaults: {<<: [*a, *b], runc: 1.4.0}",
	} {
		t.Run(name, func(t *testing.T) { equal(t, mustParse(t, text).Images(), mustParse(t, clean).Images()) })
	}
}

func TestContentStaysAsWritten(t *testing.T) {
	c := mustParse(t, withDefaults("files:\n    - path: /a\n      content: |\n        a\u00a0b \n        \t$(c)"))
	equal(t, c.Images()[0].Files[0].Content, "a\u00a0b \n\t$(c)\n")
}

func TestDiskSizes(t *testing.T) {
	for text, want := range map[string]int64{"4G": 4 << 30, "8 gb": 8 << 30, "4.5GiB": 4608 << 20, "10Gi": 10 << 30, "5000M": 5000 << 20, "1TiB": 1 << 40} {
		equal(t, mustParse(t, withDefaults("disk_size: "+text)).Images()[0].DiskSize, want)
	}
}

func TestLocalBaseAndCheckFiles(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	hex := strings.Repeat("AB", 64)
	c := mustParse(t, withDefaults("base: {url: my disk.img, digest: "+hex+"}\n  hooks: h.sh\n  ca_certificates: ca.pem\n"+
		"  files: [{path: /a, source: a}, {path: /b, content: b}]\n  apt_repositories: {name: r, url: 'http://r', suite: ./, key: k}"))
	base := Base{"file://" + dir + "/site/my%20disk.img", "sha512:" + strings.ToLower(hex)}
	equal(t, c.Images()[0].Base, base)
	equal(t, mustParse(t, withDefaults("base: {url: '"+base.URL+"', digest: '"+base.Digest+"'}")).Images()[0].Base, base)

	if err := os.MkdirAll("site/ca.pem", 0o755); err != nil {
		t.Fatal(err)
	}
	refused(t, c.CheckFiles(c.Images()), ":6: cannot read "+dir+"/site/my disk.img", ":7: cannot read site/h.sh: no such file",
		":8: cannot read site/ca.pem: not a regular file", ":9: cannot read site/a", ":10: cannot read site/k")
	equal(t, c.CheckFiles(nil), nil)
	equal(t, os.Remove("site/ca.pem"), nil)
	for _, name := range []string{"my disk.img", "h.sh", "ca.pem", "a", "k"} {
		equal(t, os.WriteFile(filepath.Join("site", name), nil, 0o644), nil)
	}
	equal(t, c.CheckFiles(c.Images()), nil)
}

func TestLoad(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "versions.yaml")
	_, err := Load(path)
	refused(t, err, path+": there is no such catalog; `nodekiln init`")
	_, err = Load(dir)
	refused(t, err, "is a directory")

	equal(t, os.WriteFile(path, []byte(withDefaults("hooks: h.sh")), 0o644), nil)
	c, err := Load(path)
	equal(t, err, nil)
	equal(t, c.Images()[0].Hooks[0].Script, filepath.Join(dir, "h.sh"))

	equal(t, os.Truncate(path, 1<<32), nil)
	_, err = Load(path)
	refused(t, err, "limit of 1 MiB")
}

func TestWarnings(t *testing.T) {
	lastDay := time.Date(2027, 2, 28, 23, 59, 0, 0, time.UTC)
	c := mustParse(t, "schema: 1\nvariants:\n  spare:\nseries:\n  1.35:\n    versions: [1.35.1, 1.35.2]\n    eol: 2027-02-28\n")
	mentions(t, c.Warnings(lastDay, nothingVouched), `:3: no series lists the variant "spare"`)
	mentions(t, c.Warnings(lastDay.Add(time.Minute), nothingVouched), "spare", ":7: Kubernetes 1.35 reached its end of life on 2027-02-28")

	for pair, warns := range map[string]bool{
		"1.35 1.7.28": false, "1.35 1.7.27": true, "1.35 2.0.9": true, "1.35 2.1.5": false, "1.35 2.3.2": false,
		"1.36 1.7.30": true, "1.36 2.1.9": true, "1.36 distro": false, "1.99 1.7.0": false, "1.27 1.6.15": false,
	} {
		series, containerd, _ := strings.Cut(pair, " ")
		c := mustParse(t, strings.ReplaceAll(minimal, "1.30", series)+"    containerd: "+containerd)
		var want []string
		if warns {
			want = []string{":5: containerd " + containerd + " is outside containerd's support table for Kubernetes " + series}
		}
		mentions(t, c.Warnings(lastDay, nothingVouched), want...)
	}
}

func nothingVouched(_, _ string) bool { return false }
