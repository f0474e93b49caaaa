package migrate

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/test/expect"
)

func TestTheNodesSettings(t *testing.T) {
	result, err := from(t, map[string]string{
		"site.json": `{"http_proxy": "http://proxy.example.org:3128", "https_proxy": "", "no_proxy": "localhost, .example.org",
			"extra_debs": "jq nfs-common open-iscsi=2.1.9-3 lvm2", "node_custom_roles_post": "multipathd",
			"kubernetes_enable_automatic_resource_sizing": "true", "ntp_servers": "a.example.org,b.example.org",
			"ansible_user_vars": "kubelet_extra_args='--kube-reserved=cpu=250m,memory=1Gi --max-pods 200 --eviction-hard=memory.available<5% --seccomp-default --v=2'"}`,
		"v1.34.json":     `{"kubernetes_semver": "v1.34.3"}`,
		"v1.34-far.json": `{"kubernetes_semver": "v1.34.3", "ntp_servers": "b.example.org c.example.org", "https_proxy": "http://192.0.2.1"}`,
	})
	expect.OK(t, err)
	expect.Equal(t, "catalog", string(result.Catalog), header+`schema: 1
defaults:
  os: ubuntu-24.04
  packages: [jq, open-iscsi=2.1.9-3]
  storage: [nfs, iscsi, multipath, lvm]
  proxy:
    http: http://proxy.example.org:3128
    no_proxy: [localhost, .example.org]
  kubelet:
    autoReserve: true
    evictionHard:
      memory.available: 5%
    kubeReserved:
      cpu: 250m
      memory: 1Gi
    maxPods: 200
    seccompDefault: true
  scan: true
variants:
  far:
    ntp_servers: [b.example.org, c.example.org]
    proxy:
      https: http://192.0.2.1
series:
  "1.34":
    versions: [1.34.3]
    variants: [default, far]
    ntp_servers: [a.example.org, b.example.org]
`)
	wantLeft(t, result, "site.json", kubeletArgs, "no key for --v;")
	wantLeft(t, result, "site.json", "node_custom_roles_post", "runs no Ansible")
	expect.Equal(t, "omissions", len(result.Left), 2)
	expect.Equal(t, "telling of the proxy", strings.Contains(fmt.Sprint(result.Assumed), "pull through the proxy too"), true)
}

func TestAProxyComesWithoutItsPassword(t *testing.T) {
	result, err := from(t, map[string]string{"a.json": `{"kubernetes_semver": "v1.34.3", "no_proxy": ".example.org",
		"https_proxy": "http://me:a@b, ` + expect.Secret + `@proxy.example.org:3128"}`})
	expect.OK(t, err)
	wantLeft(t, result, "a.json", "https_proxy", "without its credentials")
	text := string(result.Catalog)
	if !strings.Contains(text, "https: http://proxy.example.org:3128\n    no_proxy: [.example.org]") || strings.Contains(text+fmt.Sprint(result.Left), expect.Secret) {
		t.Errorf("got %v, and:\n%s", result.Left, text)
	}
}

func TestNodeSettingsThatStayBehind(t *testing.T) {
	for _, c := range [][4]string{
		{"1.34.3", "https_proxy", "me:" + expect.Secret + "@proxy.example.org", "credentials"},
		{"1.34.3", "http_proxy", "{{env `http_proxy`}}", "not plain text"},
		{"1.34.3", "no_proxy", ".example.org", "but no proxy"},
		{"1.34.3", kubeletArgs, "--system-reserved=memory=512m", "is not a size"},
		{"1.29.4", kubeletArgs, "--max-pods=200", "1.30 and later"},
	} {
		result, err := from(t, map[string]string{"a.json": fmt.Sprintf(`{"kubernetes_semver": %q, %q: %q}`, c[0], c[1], c[2])})
		expect.OK(t, err)
		wantLeft(t, result, "a.json", c[1], c[3])
		if text := string(result.Catalog); strings.Contains(text, "proxy") || strings.Contains(text, "kubelet") || strings.Contains(fmt.Sprint(result), expect.Secret) {
			t.Errorf("%s gave %v, and:\n%s", c[1], result.Left, text)
		}
	}
}
