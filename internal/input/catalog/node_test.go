package catalog

import (
	"net/url"
	"strings"
	"testing"

	"golang.org/x/net/http/httpproxy"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestBadNodeSettings(t *testing.T) {
	for _, test := range [][2]string{
		{"ntp_servers: a.example.org b.example.org", "one for each item"},
		{"ntp_servers: 'a.example.org:123'", "no port"},
		{"ntp_servers: 192.0.2.300", "not a host's name"},
		{"ntp_servers: 'fe80::1%a b'", "not a host's name"},
		{"{ntp_servers: a, packages: ntpsec=1}", "but not ntpsec"},
		{"proxy: http://me:secret@p:3128", "credentials"},
		{"proxy: {https: 'me:secret@p:3128'}", "credentials"},
		{"proxy: p.example.org:3128", "not the URL of a proxy"},
		{"proxy: http://p/?secret", "not the URL of a proxy"},
		{"proxy: http://p:99999", "not the URL of a proxy"},
		{`proxy: 'http://p"%h'`, "not the URL of a proxy"},
		{"proxy: {no_proxy: .example.org}", "but no proxy"},
		{"proxy: {http: 'http://p', no_proxy: '*'}", "not a host, a domain or a range"},
		{"proxy: {http: 'http://p', no_proxy: 10.0.0.0/33}", "not a host, a domain or a range"},
		{"proxy: {http: 'http://p', no_proxy: '10.0.*'}", "not a host, a domain or a range"},
		{"kubelet: {max_pods: 200}", `did you mean "maxPods"`},
		{"kubelet: --max-pods=200", "expected a map"},
		{"kubelet: {maxPods: 1}", "from 10 to"},
		{"kubelet: {systemReserved: {memory: 512m}}", "is not a size"},
		{"kubelet: {systemReserved: {memory: 1GB}}", "is not a size"},
		{"kubelet: {kubeReserved: {cpu: 500}}", "an amount of CPU"},
		{"kubelet: {kubeReserved: {gpu: 1}}", "unknown key"},
		{"kubelet: {evictionHard: {memory.available: 101%}}", "a threshold"},
		{"kubelet: {imageGCHighThresholdPercent: 70}", "is 80, and must be below"},
		{"kubelet: {maxParallelImagePulls: 3}", "serializeImagePulls: false"},
		{"kubelet: {shutdownGracePeriodCriticalPods: 10s}", "raise shutdownGracePeriod"},
		{"kubelet: {cpuManagerPolicy: static}", "needs reserved CPU"},
		{"kubelet: {cpuManagerPolicy: static, autoReserve: true}", "needs reserved CPU"},
		{"kubelet: {evictionHard: {memory.available: 0Mi}}", "write 0%"},
		{"kubelet: {evictionHard: {nodefs.inodesFree: 0}}", "write 0%"},
		{"kubelet: {allowedUnsafeSysctls: net.core.}", "of its own"},
		{"kubelet: {allowedUnsafeSysctls: vm.swappiness}", "of its own"},
		{"storage: ceph", "use nfs, iscsi, multipath, nvme or lvm"},
		{"smoke_checks: {name: a}", "run is missing"},
		{"smoke_checks: {name: a, run: '# to do'}", "could never fail"},
		{"smoke_checks: {name: a/b, run: c}", "a check's name"},
		{"smoke_checks: [{name: a, run: b}, {name: a, run: c}]", `"a" is also given`},
	} {
		t.Run(test[0], func(t *testing.T) {
			err := problemsOf(withDefaults(test[0]))
			refused(t, err, test[1])
			if !strings.HasPrefix(err.Error(), "versions.yaml:6: ") || strings.Contains(err.Error(), "secret") {
				t.Errorf("wrong line, or a secret: %s", err)
			}
		})
	}
	refused(t, problemsOf(strings.ReplaceAll(withDefaults("kubelet: {maxPods: 20}"), "1.30", "1.29")), ":6: kubelet: Kubernetes 1.29 cannot")
}

func TestNodeSettingsCombine(t *testing.T) {
	images := mustParse(t, minimal+`    variants: [default, near]
defaults:
  ntp_servers: [NTP.example.org, "2001:DB8:0::1"]
  proxy: HTTP://Proxy.example.org:3128/
  storage: [nvme, NFS]
  kubelet: {SYSTEMRESERVED: {cpu: 1, memory: 1Gi}, seccompDefault: yes, shutdownGracePeriod: 90s}
variants:
  near:
    ntp_servers: []
    proxy: none
    storage: [lvm, nfs]
    kubelet: {systemReserved: {memory: 2Gi}, seccompDefault: false, evictionHard: {nodefs.inodesfree: 5%}}
`).Images()
	far, near := images[0], images[1]
	equal(t, far.NTPServers, []string{"ntp.example.org", "2001:db8::1"})
	equal(t, far.Proxy.Environment()[:2], []string{"HTTP_PROXY=http://proxy.example.org:3128", "HTTPS_PROXY=http://proxy.example.org:3128"})
	equal(t, far.Kubelet.Values(), map[string]string{"systemReserved.cpu": "1", "systemReserved.memory": "1Gi", "seccompDefault": "true", "shutdownGracePeriod": "1m30s"})
	equal(t, *near.Recorded(), artifact.Settings{
		Datasources: far.Datasources, Storage: []string{"lvm", "nfs", "nvme"}, Kubelet: artifact.Kubelet{
			SystemReserved: map[string]string{"cpu": "1", "memory": "2Gi"}, EvictionHard: map[string]string{"nodefs.inodesFree": "5%"},
			SeccompDefault: new(false), ShutdownGracePeriod: "1m30s",
		},
	})
}

func TestAVariantsProxyMovesThePullsToo(t *testing.T) {
	images := mustParse(t, minimal+`    variants: [far]
defaults: {proxy: "http://a:3128"}
variants: {far: {proxy: {http: "http://b:3128"}}}
`).Images()
	equal(t, images[0].Proxy.HTTPS, "http://b:3128")
}

// The judge is the library through which containerd and the network plugins read the variables.
func TestWhatGoesThroughTheProxy(t *testing.T) {
	p := mustParse(t, withDefaults(`proxy: {http: "http://p:3128", no_proxy: ["*.site.example, harbor.example:5000", "[2001:db8::1]:443", 192.0.2.0/24]}`)).Images()[0].Proxy
	choose := (&httpproxy.Config{HTTPProxy: p.HTTP, HTTPSProxy: p.HTTPS, NoProxy: strings.Join(p.NoProxy, ",")}).ProxyFunc()
	for host, proxied := range map[string]bool{
		"registry.k8s.io": true, "198.51.100.1": true, "harbor.example": true,
		"10.96.0.1": false, "10.254.0.1": false, "172.24.0.1": false, "192.168.1.1": false, "[fd00::1]": false, "kubernetes.default.svc": false,
		"a.b.svc.cluster.local": false, "a.site.example": false, "harbor.example:5000": false, "[2001:db8::1]": false, "192.0.2.7": false,
	} {
		through, err := choose(&url.URL{Scheme: "https", Host: host})
		expect.OK(t, err)
		expect.Equal(t, host+" is proxied", through != nil, proxied)
	}
}

func TestASitesCheckIsRecordedWithoutItsCommand(t *testing.T) {
	for _, builder := range []string{"nodekiln", "packer"} {
		c := mustParse(t, withDefaults("{builder: "+builder+", packer: {template: a}, storage: nfs, smoke_checks: {name: a, run: "+expect.Secret+"}}"))
		recorded := c.Images()[0].Recorded()
		equal(t, recorded.SmokeChecks, []artifact.SiteCheck{{Name: "a", SHA256: artifact.Hash([]byte(expect.Secret))}})
		expect.Equal(t, builder+" promises storage", recorded.Storage != nil, builder == "nodekiln")
	}
}
