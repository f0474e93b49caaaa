package migrate

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/test/expect"
)

func from(t *testing.T, files map[string]string) (Result, error) {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		expect.OK(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		expect.OK(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	return From(dir, func(series string) (time.Time, bool) {
		return time.Date(2027, 2, 28, 0, 0, 0, 0, time.UTC), series == "1.35"
	})
}

func wantLeft(t *testing.T, result Result, file, variable, reason string) {
	t.Helper()
	if !slices.ContainsFunc(result.Left, func(o Omitted) bool {
		return o.File == file && o.Variable == variable && strings.Contains(o.Reason, reason)
	}) {
		t.Errorf("%s, %s, %q is not among %+v", file, variable, reason, result.Left)
	}
}

func TestOverrides(t *testing.T) {
	const gardener = `, "containerd_version": "1.7.30", "runc_version": "1.4.0"`
	release := func(version, more string) string {
		return fmt.Sprintf(`{"kubernetes_semver": "v%s", "kubernetes_series": "v%.4s", "kubernetes_deb_version": "%[1]s-1.1"%[3]s}`, version, version, more)
	}
	for _, names := range [][]string{
		{"overrides/v1.32.json", "overrides/v1.35.json", "overrides/v1.35-gardener.json"},
		{"extra_vars_132.json", "extra_vars_135.json", "extra_vars_135_gardener.json"},
	} {
		result, err := from(t, map[string]string{
			names[0]: release("1.32.13", ""), names[1]: "\ufeff" + release("1.35.6", "") + "\r\n", names[2]: release("1.35.6", gardener),
		})
		expect.OK(t, err)
		expect.Equal(t, "catalog", string(result.Catalog), header+`schema: 1
defaults:
  scan: true
variants:
  gardener:
    containerd: 1.7.30
    runc: 1.4.0
series:
  "1.32":
    versions: [1.32.13]
    os: ubuntu-22.04
  "1.35":
    versions: [1.35.6]
    variants: [default, gardener]
    eol: 2027-02-28
    os: ubuntu-24.04
`)
		expect.Equal(t, "images", result.Images, []string{"ubuntu-2204-kube-v1.32.13", "ubuntu-2404-kube-v1.35.6", "ubuntu-2404-kube-gardener-v1.35.6"})
		expect.Equal(t, "omissions", len(result.Left), 3)
		wantLeft(t, result, filepath.Base(names[0]), "kubernetes_deb_version", "upstream's binaries")
	}
}

func TestImageBuilderVariables(t *testing.T) {
	result, err := from(t, map[string]string{
		"kubernetes.json": `{"kubernetes_semver": "v1.34.1", "crictl_version": "1.34.0", "kubernetes_cni_semver": "v1.2.0", "extra_repos": ""}`,
		"flatcar.json":    `{"build_name": "flatcar", "runc_version": "1.0.0"}`,
		"old.json":        `{"kubernetes_semver": "v1.18.19"}`,
		"site.pkrvars.hcl": `# ours
kubernetes_semver = "v1.34.3" // pinned
build_name = "ubuntu-2204"
disk_size` + "\u00a0" + `= 20480
extra_debs = "jq nfs-common open-iscsi"
extra_kernel_boot_params = "console=ttyS0,115200 quiet"
/* both
   switches */
load_additional_components = true
additional_registry_images = "true"
additional_registry_images_list = "busybox, registry.example.org:5000/a:1"
containerd_version = "2.1.0-rc.1"
runc_version = "{{ env ` + "`RUNC`" + ` }}"
networks = [
  "a]",
]
note = <<-EOT
  it's "free" text
  EOT
additional_s3_secret = "` + expect.Secret + `"
`,
	})
	expect.OK(t, err)
	expect.Equal(t, "catalog", string(result.Catalog), header+`schema: 1
defaults:
  os: ubuntu-22.04
  crictl: 1.34.0
  disk_size: 20GiB
  packages: [jq]
  kernel_args: ['console=ttyS0,115200', quiet]
  images: ['busybox:latest', 'registry.example.org:5000/a:1']
  storage: [nfs, iscsi]
  scan: true
series:
  "1.34":
    versions: [1.34.3]
`)
	wantLeft(t, result, "flatcar.json", "", "does not build flatcar")
	wantLeft(t, result, "old.json", "", "too old")
	wantLeft(t, result, "kubernetes.json", "kubernetes_semver", "override")
	wantLeft(t, result, "kubernetes.json", "kubernetes_cni_semver", "no effect")
	for variable, reason := range map[string]string{
		"containerd_version": "pre-release", "runc_version": "not plain text", "networks": "no virtual machine", "note": "no such setting", "additional_s3_secret": "files",
	} {
		wantLeft(t, result, "site.pkrvars.hcl", variable, reason)
	}
	if strings.Contains(fmt.Sprint(result.Left), expect.Secret) {
		t.Error("a value is in the list")
	}
}

func TestAStatedOSIsNeverGuessed(t *testing.T) {
	// A file of shared settings, further variables of the release's own, and the OS or the refusal.
	for _, c := range [][4]string{
		{"os.json", `"distro_name": "ubuntu-jammy"`, "", "ubuntu-22.04"},
		{"os.json", `"os_distro": "Ubuntu", "os_version": 22.04`, "", "ubuntu-22.04"},
		{"os.json", `"distro_name": "debian"`, `, "distro_version": "12.5"`, "debian-12"},
		{"os.json", `"build_name": "ubuntu-2404"`, `, "distribution_release": "trixie"`, "debian-13"},
		{"os.json", `"base": "bookworm"`, `, "build_name": "{{user ` + "`base`" + `}}"`, "debian-12"},
		{"os.json", `"source_image": "Ubuntu 22.04 LTS"`, "", "ubuntu-22.04"},
		{"os.json", `"iso_url": "https://a.test/jammy-server-cloudimg-amd64.img"`, "", "ubuntu-22.04"},
		{"os.json", "", `, "debian_version": 13`, "debian-13"},
		{"ubuntu-2204.json", "", "", "ubuntu-22.04"},
		{"os.json", `"distro_name": "ubuntu", "build_name": "ours"`, "", "ubuntu-24.04"},
		{"os.json", "", `, "ubuntu_release": "resolute"`, "ubuntu-26.04"},
		{"os.json", `"ubuntu_version": "2004"`, "", "does not build ubuntu-20.04, which os.json states"},
		{"flatcar.json", "", "", "does not build flatcar, which flatcar.json states"},
		{"os.json", `"distro_name": "debian"`, "", "says only debian"},
		{"os.json", `"distro_name": "ubuntu", "ubuntu_release": "zealous"`, "", "ubuntu_release states an OS that"},
		{"os.json", `"os_distro": "gentoo"`, "", "os_distro states an OS that"},
	} {
		result, err := from(t, map[string]string{c[0]: "{" + c[1] + "}", "v1.35.json": `{"kubernetes_semver": "v1.35.6"` + c[2] + "}"})
		if got := fmt.Sprint(string(result.Catalog), err); !strings.Contains(got, c[3]) || (err != nil) != strings.Contains(c[3], " ") {
			t.Errorf("%q gave %s", c, got)
		}
	}
}

func TestWhatTheLevelsCannotExpress(t *testing.T) {
	result, err := from(t, map[string]string{
		"v1.33.json":     `{"kubernetes_semver": "v1.33.5"}`,
		"v1.33-gpu.json": `{"kubernetes_semver": "v1.33.4", "containerd_version": "1.7.29"}`,
		"v1.34.json":     `{"kubernetes_semver": "v1.34.3"}`,
		"v1_34.json":     `{"kubernetes_semver": "v1.34.3"}`,
		"v1.34-gpu.json": `{"kubernetes_semver": "v1.34.3", "containerd_version": "1.7.30"}`,
	})
	expect.OK(t, err)
	wantLeft(t, result, "v1.33-gpu.json", "containerd_version", "has containerd 1.7.30 and not 1.7.29")
	wantLeft(t, result, "v1_34.json", "", "same name")
	if !strings.Contains(fmt.Sprint(result.Assumed), "ubuntu-2404-kube-gpu-v1.33.5 is wanted too") {
		t.Errorf("assumed: %q", result.Assumed)
	}
}

func TestAPastedVersionReadsAsAPlainOne(t *testing.T) {
	for _, version := range []string{"v1.35.6\u200b", "v 1.35.6", "vv1.35.6"} {
		result, err := from(t, map[string]string{"v1.35.json": `{"kubernetes_semver": "` + version + `"}`})
		expect.OK(t, err)
		expect.Equal(t, version, result.Images, []string{"ubuntu-2404-kube-v1.35.6"})
	}
}

func TestBadInput(t *testing.T) {
	for _, c := range []struct{ name, content, want string }{
		{"a.json", "{\n\"a\": 1,\n}", "a.json:3: not valid JSON"},
		{"a.json", "\n", "a.json:1: the file is empty"},
		{"a.json", "[]", "a.json:1: not a variable file"},
		{"a.json", `{"runc_version": "1", "RUNC_VERSION": "2"}`, "set twice"},
		{"a.json", `{"kubernetes_semver": "latest"}`, `a.json: series: "latest" is not`},
		{"a.json", strings.Repeat(" ", maxFile+1), "larger than the limit"},
		{"a.pkrvars.hcl", "a = 1\nb = \"open\n", "a.pkrvars.hcl:2: expected"},
		{"a.pkrvars.hcl", "a = [\n", "a.pkrvars.hcl:1: expected"},
		{"a.pkrvars.hcl", "a = 1\na = 2", "a.pkrvars.hcl:2: expected `name = value` (Attribute redefined)"},
		{"a.pkrvars.hcl", "\nvariable \"a\" {}", "a.pkrvars.hcl:2: expected"},
		{"a.pkrvars.hcl", "a = " + strings.Repeat("[", maxTokens-10), "a.pkrvars.hcl:1: expected"},
		{"a.pkrvars.hcl", "a = " + strings.Repeat("[", maxTokens), "more than 20000 words"},
		{"README", "", "names no Kubernetes release"},
	} {
		_, err := from(t, map[string]string{c.name: c.content})
		expect.Error(t, err, c.want)
	}
}

func FuzzVariables(f *testing.F) {
	f.Add("kubernetes_semver = \"v1.34.3\" # c\nb = <<E\nx\nE\nextra_debs = \"a b\"\nc = [1]")
	f.Add(`{"kubernetes_semver": "v1.34.3", "disk_size": 20480, "additional_registry_images_list": "a,b"}`)
	f.Add(`{"kubernetes_semver": "v1.34.3", "http_proxy": "http://p:1", "ansible_user_vars": "kubelet_extra_args='--kube-reserved cpu=1,a/b=2,c'"}`)
	f.Fuzz(func(t *testing.T, text string) {
		for _, parse := range []func([]byte) (variables, error){parseHCL, parseJSON} {
			if read, err := parse([]byte(text)); err == nil {
				for _, b := range new(migration).builds([]file{{"a.json", read}}) {
					if _, problem := tryAlone(b.version, b.settings); problem != "" {
						t.Fatal(problem)
					}
				}
			}
		}
	})
}
