//go:build e2e && full

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/drone/envsubst/v2"
	gopenstack "github.com/gophercloud/gophercloud/v2/openstack"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/kube"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/manifests"
	"github.com/nodekiln/nodekiln/test/expect"
)

const capoCatalog = `schema: 1
defaults: {os: debian-13, containerd: 2.3.2, runc: 1.4.1, cni: 1.3.0}
variants:
  # The nodes have no registry, so each brings the pod network, and what the other release's add-ons run during a roll.
  capo:
    images:
      - docker.io/nodekiln-lab/flannel:v0.28.4
      - registry.k8s.io/kube-proxy:v1.33.4
      - registry.k8s.io/kube-proxy:v1.34.3
      - registry.k8s.io/coredns/coredns:v1.12.0
  rootless: {kernel_args: [rootfstype=none-such]}
series:
  "1.33": {versions: [1.33.4], crictl: 1.34.0, variants: [capo]}
  "1.34": {versions: [1.34.3], variants: [capo, rootless]}
`

const (
	capoOlder, capoNewer = "debian-13-kube-capo-v1.33.4", "debian-13-kube-capo-v1.34.3"
	capoRootless         = "debian-13-kube-rootless-v1.34.3"
)

// bootingSite has built some images, which are taken to have passed under QEMU.
func bootingSite(t *testing.T, runners string, names ...string) capoSite {
	s := cloudSiteWithImages(t)
	s.write("versions.yaml", strings.Replace(capoCatalog, "cni: 1.3.0", "cni: 1.3.0, smoke_runners: "+runners, 1))
	s.run("lock")
	s.run(append([]string{"build"}, names...)...)
	c := capoSite{site: s}
	for _, name := range names {
		c.takeAsPassed(name)
		c.deleteAtEnd(name)
	}
	return withManagement(s)
}

func TestCloudCAPOReleasesAnImageThatRunsTheSitesCluster(t *testing.T) {
	c := bootingSite(t, "[qemu, capo]", capoNewer)
	c.example(c.readFile("testdata/capo/emulation.yaml"),
		"{apiVersion: v1, kind: Namespace, metadata: {name: any, labels: {site: "+c.home+"}}}",
		"{kind: Cluster, spec: {clusterNetwork: {serviceDomain: site.test, services: {cidrBlocks: [172.20.0.0/16]}}}}")
	c.tend("site=" + c.home)

	o := c.run(slices.Concat([]string{"release", capoNewer, "--timeout", "40m", "--verbose"}, capoFlags)...)
	t.Log(o.all)
	c.leftNoTrace(o.all)
	record, err := c.out(capoNewer).Smoke()
	c.check(err)
	seen := ""
	for _, check := range record.Under(artifact.CAPO).Checks {
		seen += fmt.Sprintf("%s %s: %s\n", check.Name, check.Result, check.Detail)
	}
	t.Log(seen)
	c.contains("the record", seen, "available passed: the Cluster is Available, and its machines (1)", "service passed: 172.20.",
		"dns passed: server.nodekiln-smoke.svc.site.test is 172.20.", "logs passed", "exec passed", "kernel passed: 1 of 1")
	c.contains("the consoles", c.tool("grep", "-rh", "Datasource", c.out(capoNewer).File(artifact.LogsDir)), "DataSourceOpenStack")
	expect.Equal(t, "the images that a driver finds", len(c.listed("member", capoNewer)), 1)
}

func TestCloudCAPORefusesAnImageThatDoesNotBoot(t *testing.T) {
	c := bootingSite(t, "[qemu, capo]", capoRootless)
	c.example(onLabNetwork(9), noSecurityGroups)
	o := c.refused("likely cause: the root file system", slices.Concat([]string{"release", capoRootless}, capoFlags)...)
	t.Log(o.all)
	c.contains("the output", o.all, "Machine nodekiln-capo-", "NodeHealthy is", "the console of nodekiln-capo-", "| (initramfs)")
	c.leftNoTrace(o.all)
	c.run("sign", capoRootless)
	c.refused("capo/", "promote", capoRootless, "--cloud", "member", "--waive-smoke", "in a hurry")
	expect.Equal(t, "the images that a driver finds", len(c.listed("member", capoRootless)), 0)
}

func TestCloudCAPORollsFromOneExportToTheNext(t *testing.T) {
	c := bootingSite(t, "[qemu]", capoOlder, capoNewer)
	c.run("release", capoOlder, capoNewer, "--cloud", "member")
	apply := func(name string) (plane, workers string) {
		c.run("export", "capo", name, "--cloud", "member", "--flavor", "node", "--control-plane-flavor", "node", "-o", "machines.yaml")
		names := strings.Fields(c.kubectl("apply", "-f", "machines.yaml", "-o", "jsonpath={.items[*].metadata.name}"))
		return names[0], names[1]
	}
	const forPlane = "spec: {version: v%s, machineTemplate: {spec: {infrastructureRef: {name: %s}}}}"
	const forWorkers = "spec: {template: {spec: {version: v%s, infrastructureRef: {name: %s}}}}"

	plane, workers := apply(capoOlder)
	c.example(c.readFile("testdata/capo/emulation.yaml"), onLabNetwork(6443), "kind: OpenStackMachineTemplate",
		"kind: KubeadmControlPlane\n"+fmt.Sprintf(forPlane, "1.33.4", plane),
		"kind: MachineDeployment\n"+fmt.Sprintf(forWorkers, "1.33.4", workers))
	env := slices.Concat(c.env, []string{"CLUSTER_NAME=" + c.home, "CONTROL_PLANE_MACHINE_COUNT=1", "WORKER_MACHINE_COUNT=1"})
	text, err := envsubst.Eval(c.read("cluster.yaml"), func(name string) (value string) { // as clusterctl does
		for _, entry := range env {
			if rest, found := strings.CutPrefix(entry, name+"="); found {
				value = rest
			}
		}
		return value
	})
	c.check(err)
	c.write("cluster.yaml", text)
	site := c.tend("kubernetes.io/metadata.name=" + c.home)
	site.balance("198.51.100.1:6443")
	c.kubectl("apply", "-f", "cluster.yaml")
	site.awaitMachines("v1.33.4", "v1.33.4")
	// This is what the runner waits for where v1beta1 is all that is served.
	c.kubectl("wait", "--for", "condition=Ready", "--timeout", "2m", "clusters.v1beta1.cluster.x-k8s.io/"+c.home)
	site.resolves(capoOlder, "10.96.0.80")

	if runtime.NumCPU() < 4 {
		t.Skip("the first export has made a working cluster, but the roll has three emulated guests, and needs four cores")
	}
	plane, workers = apply(capoNewer)
	c.kubectl("patch", "kubeadmcontrolplane", c.home+"-control-plane", "--type", "merge", "-p", fmt.Sprintf(forPlane, "1.34.3", plane))
	c.kubectl("patch", "machinedeployment", c.home+"-workers", "--type", "merge", "-p", fmt.Sprintf(forWorkers, "1.34.3", workers))
	site.awaitMachines("v1.34.3", "v1.34.3")
	site.resolves(capoNewer, "10.96.0.81")
	id := c.listed("member", capoNewer)[0].ID
	expect.Equal(t, "the servers' images", c.kubectl("get", "openstackservers", "-o", "jsonpath={.items[*].status.resolved.imageID}"), id+" "+id)
}

// tended is a cluster for which the test does what the lab has no service or container image for: it runs the real
// cloud controller manager, opens the ports to pods' addresses, and may be the load balancer.
type tended struct {
	capoSite
	ctx     context.Context
	work    sync.WaitGroup
	started time.Time

	mu       sync.Mutex
	machines []capiMachine // the control plane's first, and the oldest first
}

type capiMachine struct {
	Metadata struct{ Name, CreationTimestamp, DeletionTimestamp string }
	Status   struct {
		Phase      string
		Addresses  []struct{ Type, Address string }
		NodeRef    struct{ Name string }
		NodeInfo   struct{ KubeletVersion string }
		Conditions []struct{ Type, Status string }
	}
}

func (m capiMachine) leads() bool { return strings.Contains(m.Metadata.Name, "-control-plane-") }

func (m capiMachine) ready() bool {
	return slices.Contains(m.Status.Conditions, struct{ Type, Status string }{"Ready", "True"})
}

func (t *tended) notef(format string, args ...any) {
	t.Logf("%5.0f s: %s", time.Since(t.started).Seconds(), fmt.Sprintf(format, args...))
}

// keepAt repeats a step until it works, or the test ends.
func (t *tended) keepAt(step func() error) bool { return poll.Until(t.ctx, 3*time.Second, step) == nil }

var errAgain = errors.New("once more")

// tend looks after the cluster in the namespace that a label selects, which is named as that is.
func (c capoSite) tend(selector string) *tended {
	t := &tended{capoSite: c, ctx: c.Context(), started: time.Now()}
	c.Cleanup(t.work.Wait)
	c.write("cloud.conf", "[Global]\nuse-clouds=true\nclouds-file="+computeLab.CloudsYAML()+
		"\ncloud=member\n[LoadBalancer]\nenabled=false\n[Metadata]\nsearch-order=configDrive\n")
	neutron := c.service("member", gopenstack.NewNetworkV2)
	t.work.Go(func() {
		var name string
		if !t.keepAt(func() error {
			found, err := kube.Get[struct{ Items []capiMachine }](t.ctx, c.management, "/api/v1/namespaces?labelSelector="+selector)
			if len(found.Items) == 0 {
				return errors.Join(errAgain, err)
			}
			name = found.Items[0].Metadata.Name
			return nil
		}) {
			return
		}
		t.work.Go(func() { t.control(name) })
		opened, last := map[string]bool{}, ""
		t.keepAt(func() error {
			if now := t.refresh(name); now != last {
				last = now
				t.notef("machines: %s", now)
			}
			type server struct {
				Status struct {
					Resources struct{ Ports []struct{ ID string } }
				}
			}
			servers, _ := kube.Get[struct{ Items []server }](t.ctx, c.management,
				"/apis/infrastructure.cluster.x-k8s.io/v1alpha1/namespaces/"+name+"/openstackservers")
			for _, s := range servers.Items {
				for _, port := range s.Status.Resources.Ports {
					pods := ports.UpdateOpts{AllowedAddressPairs: &[]ports.AddressPair{{IPAddress: "10.244.0.0/16"}}}
					opened[port.ID] = opened[port.ID] || ports.Update(t.ctx, neutron, port.ID, pods).Err == nil
				}
			}
			return errAgain
		})
	})
	return t
}

func (t *tended) refresh(namespace string) string {
	found, err := kube.Get[struct{ Items []capiMachine }](t.ctx, t.management,
		"/apis/cluster.x-k8s.io/v1beta2/namespaces/"+namespace+"/machines")
	if err != nil {
		return err.Error()
	}
	order := func(m capiMachine) string { return fmt.Sprint(!m.leads(), m.Metadata.CreationTimestamp) }
	slices.SortFunc(found.Items, func(a, b capiMachine) int { return strings.Compare(order(a), order(b)) })
	t.mu.Lock()
	defer t.mu.Unlock()
	t.machines = found.Items
	return strings.Join(slice.Map(found.Items, func(m capiMachine) string {
		name := strings.TrimPrefix(m.Metadata.Name, namespace+"-")
		return fmt.Sprintf("%s %s %s ready=%t", name, m.Status.Phase, m.Status.NodeInfo.KubeletVersion, m.ready())
	}), "; ")
}

func (t *tended) current() []capiMachine {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.machines
}

// control starts the cloud controller manager once kubeadm has finished, and again whenever it gives up.
func (t *tended) control(name string) {
	var api kube.Context
	if !t.keepAt(func() error {
		secret, err := kube.Get[struct{ Data struct{ Value []byte } }](t.ctx, t.management,
			"/api/v1/namespaces/"+name+"/secrets/"+name+"-kubeconfig")
		if err == nil {
			api, err = kube.Parse(secret.Data.Value)
		}
		if err == nil {
			ctx, cancel := context.WithTimeout(t.ctx, 20*time.Second)
			defer cancel()
			_, err = api.Read(ctx, "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy")
		}
		return errors.Join(err, os.WriteFile(t.path("workload"), secret.Data.Value, 0o600))
	}) {
		return
	}
	t.notef("kubeadm has finished")
	t.work.Go(func() {
		for target, file := range map[string]string{"daemonsets/kube-proxy": "kube-proxy.patch.json", "deployments/coredns": "coredns.patch.json"} {
			t.keepAt(func() error {
				patch, err := manifests.Smoke(file, manifests.SmokeValues{})
				_, refused := api.Do(t.ctx, http.MethodPatch, "/apis/apps/v1/namespaces/kube-system/"+target, kube.StrategicPatch, patch)
				return errors.Join(err, refused)
			})
		}
	})
	t.keepAt(func() error {
		manager := exec.CommandContext(t.ctx, "openstack-cloud-controller-manager", "--kubeconfig", t.path("workload"),
			"--cloud-provider", "openstack", "--cloud-config", t.path("cloud.conf"), "--leader-elect=false", "--secure-port", "0",
			"--controllers", "cloud-node-controller,cloud-node-lifecycle-controller")
		said, err := manager.CombinedOutput()
		t.notef("the cloud controller manager has ended: %v\n%s", err, said[max(0, len(said)-1500):])
		return errAgain
	})
}

// backend is the oldest control plane machine that is to stay.
func (t *tended) backend() string {
	for _, m := range t.current() {
		for _, a := range m.Status.Addresses {
			if m.leads() && m.Metadata.DeletionTimestamp == "" && a.Type == "InternalIP" {
				return a.Address + ":6443"
			}
		}
	}
	return ""
}

// balance passes each connection on to the backend, for as long as that is the same.
func (t *tended) balance(address string) {
	listener, err := new(net.ListenConfig).Listen(t.ctx, "tcp", address)
	t.check(err)
	context.AfterFunc(t.ctx, func() { listener.Close() })
	relay := func(client net.Conn) {
		defer client.Close()
		backend := t.backend()
		server, err := (&net.Dialer{Timeout: 5 * time.Second}).DialContext(t.ctx, "tcp", backend)
		if err != nil {
			return
		}
		defer server.Close()
		ctx, end := context.WithCancel(t.ctx)
		defer end()
		go func() { _, _ = io.Copy(server, client); end() }()
		go func() { _, _ = io.Copy(client, server); end() }()
		_ = poll.Until(ctx, time.Second, func() error { return map[bool]error{true: errAgain}[t.backend() == backend] })
	}
	t.work.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			t.work.Go(func() { relay(client) })
		}
	})
}

func (t *tended) within(limit time.Duration, look func() error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.ctx, limit)
	defer cancel()
	if err := poll.Until(ctx, 3*time.Second, look); err != nil {
		t.Fatalf("%v\n%s", err, t.kubectl("get", "machines", "-o", "yaml"))
	}
}

// awaitMachines waits for one Ready control plane machine and one Ready worker, with those kubelets.
func (t *tended) awaitMachines(want ...string) {
	t.Helper()
	t.within(30*time.Minute, func() error {
		got := slice.Map(t.current(), func(m capiMachine) string { return map[bool]string{true: m.Status.NodeInfo.KubeletVersion}[m.ready()] })
		if !slices.Equal(got, want) {
			return fmt.Errorf("the Ready machines have %q, not %q", got, want)
		}
		return nil
	})
	t.kubectl("wait", "--for", "condition=Available", "--timeout", "10m", "cluster/"+t.home)
	t.notef("the Cluster is Available with %s", want)
}

// resolves has a pod on the worker find one on the control plane by its Service's name.
func (t *tended) resolves(image, address string) {
	t.Helper()
	api, err := kube.Load(t.path("workload"))
	t.check(err)
	const home = "/api/v1/namespaces/default/"
	name, machines := "at-"+strings.ReplaceAll(address, ".", "-"), t.current()
	for _, part := range []struct {
		file, kind, name string
		on               capiMachine
	}{{"service.yaml", "services", name, machines[0]}, {"server.yaml", "pods", name, machines[0]}, {"client.yaml", "pods", name + "-client", machines[1]}} {
		text, err := manifests.Smoke(part.file, manifests.SmokeValues{
			Name: part.name, Server: name, Address: address, Node: part.on.Status.NodeRef.Name, Pause: t.record(image).Inputs.Pause,
		})
		t.check(err)
		t.within(3*time.Minute, func() error {
			_, refused := api.Do(t.ctx, http.MethodPost, home+part.kind, kube.YAML, text)
			if _, absent := api.Read(t.ctx, home+part.kind+"/"+part.name); absent != nil {
				return errors.Join(refused, absent)
			}
			return nil
		})
	}
	t.within(10*time.Minute, func() error {
		log, err := api.Read(t.ctx, home+"pods/"+name+"-client/log")
		if !strings.Contains(string(log), "dns ok") {
			return errors.Join(fmt.Errorf("the client says: %s", log), err)
		}
		return nil
	})
	t.notef("a pod on the worker resolves and reaches a Service")
}
