package smoke

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"testing"

	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/manifests"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestUserDataIsAsClusterAPIWritesIt(t *testing.T) {
	for kubernetes, api := range map[string]string{"1.30.14": "v1beta3", "1.31.0": "v1beta4"} {
		img := testImage()
		img.Kubernetes, img.Inputs.ImageRepository = kubernetes, "mirror.example:5000/k8s"
		c := clusterOf(t, img)
		values, login, keys := c.values, c.keys.login, c.keys
		values.First, values.ControlPlane = true, true
		text, err := userData(values, keys)
		expect.OK(t, err)

		if !strings.HasPrefix(string(text), "## template: jinja\n#cloud-config\n") || strings.Count(string(text), "{{") != strings.Count(string(text), "{{ local_hostname }}") {
			t.Errorf("not the template that cloud-init expects:\n%s", text)
		}
		var config struct {
			WriteFiles []file `yaml:"write_files"`
			Users      []struct{ Name string }
			RunCmd     []string
		}
		expect.OK(t, yaml.Unmarshal([]byte(strings.ReplaceAll(string(text), "{{ local_hostname }}", "node-1")), &config))
		assertHas(t, config.Users, login.User)
		assertHas(t, config.RunCmd, "kubeadm init --config /run/kubeadm/kubeadm.yaml --skip-token-print && echo success > "+successFile)
		content := map[string]string{}
		for _, f := range config.WriteFiles {
			content[f.Path] = f.Content
			if strings.Contains(f.Content, "PRIVATE KEY") && f.Permissions != "0600" {
				t.Errorf("%s has mode %s", f.Path, f.Permissions)
			}
		}
		assertHas(t, content["/run/kubeadm/kubeadm.yaml"], "kubeadm.k8s.io/"+api+"\nkind: InitConfiguration", "name: 'node-1'",
			`kubernetesVersion: "v`+kubernetes, `imageRepository: "mirror.example:5000/k8s"`, "imagePullPolicy: Never")
		if !json.Valid([]byte(content["/etc/cni/net.d/10-smoke.conflist"])) {
			t.Error("the CNI configuration is not JSON")
		}
		for _, name := range []string{"ca", "etcd/ca", "front-proxy-ca"} {
			_, err := tls.X509KeyPair([]byte(content["/etc/kubernetes/pki/"+name+".crt"]), []byte(content["/etc/kubernetes/pki/"+name+".key"]))
			expect.OK(t, err)
		}
		public, _ := pem.Decode([]byte(content["/etc/kubernetes/pki/sa.pub"]))
		private, _ := pem.Decode([]byte(content["/etc/kubernetes/pki/sa.key"]))
		verifier, publicErr := x509.ParsePKIXPublicKey(public.Bytes)
		signer, privateErr := x509.ParseECPrivateKey(private.Bytes)
		expect.OK(t, errors.Join(publicErr, privateErr))
		expect.Equal(t, "the service accounts' keys being a pair", public.Type == "PUBLIC KEY" && signer.PublicKey.Equal(verifier), true)
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM([]byte(content["/etc/kubernetes/pki/ca.crt"]))
		_, err = keys.admin.Certificates[0].Leaf.Verify(x509.VerifyOptions{Roots: roots, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
		expect.OK(t, err)
	}
}

// In containerd 1.7 a drop-in can replace a plugin's whole table, and another maker's disk may read none.
func TestOnlyAContainerdThatCollectsStatsIsSlowedDown(t *testing.T) {
	for _, c := range []struct {
		version string
		adopted *artifact.Adoption
		want    bool
	}{{"2.3.2", nil, true}, {"3.0.0", nil, true}, {"2.2.1", nil, false}, {"1.7.24", nil, false}, {"2.3.2", &artifact.Adoption{}, false}} {
		img := testImage()
		img.Adopted, img.Inputs.Components = c.adopted, []artifact.Component{{Name: "containerd", Version: c.version}}
		cluster := clusterOf(t, img)
		text, err := userData(cluster.values, cluster.keys)
		expect.OK(t, err)
		expect.Equal(t, "a drop-in for "+c.version, strings.Contains(string(text), "stats_collect_period"), c.want)
	}
}

func TestRecordsTextIsNeverATemplate(t *testing.T) {
	repository, version, pause := testImage(), testImage(), testImage()
	repository.Inputs.ImageRepository, version.Kubernetes, pause.Inputs.Pause = "{{ 6*7 }}", "1.34.3\nx: y", ""
	c := clusterOf(t, testImage())
	_, err := c.valuesFor(repository)
	assertHas(t, err, "image.json", "{{ 6*7 }}")
	_, err = c.valuesFor(version)
	assertHas(t, err, "bad Kubernetes version")
	_, err = c.valuesFor(pause)
	assertHas(t, err, "bad pause image")
}

func TestWorkloadNeedsOnlyThePauseImage(t *testing.T) {
	for _, name := range []string{"server.yaml", "client.yaml"} {
		text, err := manifests.Smoke(name, manifests.SmokeValues{Pause: "example/pause:1"})
		expect.OK(t, err)
		var p struct {
			Spec struct {
				Containers []struct {
					Image  string
					Policy string `yaml:"imagePullPolicy"`
				}
			}
		}
		expect.OK(t, yaml.Unmarshal(text, &p))
		if c := p.Spec.Containers; len(c) != 1 || c[0].Image != "example/pause:1" || c[0].Policy != "Never" {
			t.Errorf("%s has %+v", name, c)
		}
	}
}

func TestOnlyAControlPlaneGetsTheKeys(t *testing.T) {
	for _, kubernetes := range []string{"1.30.14", "1.34.3"} {
		img := testImage()
		img.Kubernetes = kubernetes
		c := clusterOf(t, img)
		for _, controlPlane := range []bool{false, true} {
			c.values.ControlPlane, c.values.Seat = controlPlane, 1
			text, err := userData(c.values, c.keys)
			expect.OK(t, err)
			var config struct {
				Files []file `yaml:"write_files"`
			}
			expect.OK(t, yaml.Unmarshal(text, &config))
			files := config.Files
			assertHas(t, files, "kind: JoinConfiguration", c.keys.token, c.keys.caHash, "10.244.1.0/24", "route replace 10.244.0.0/24 via 10.0.2.15")
			expect.Equal(t, "having keys", strings.Contains(fmt.Sprint(files), "PRIVATE KEY"), controlPlane)
			expect.Equal(t, "joining as a control plane", strings.Contains(fmt.Sprint(files), "controlPlane: {}"), controlPlane)
			for _, f := range files {
				if strings.HasSuffix(f.Path, ".yaml") {
					expect.OK(t, yaml.Unmarshal([]byte(f.Content), new(fields)))
				}
			}
		}
	}
}
