package smoke

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/client/kube"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/manifests"
)

// upgrade makes a cluster of an older image, and replaces its machines as Cluster API does.
type upgrade struct {
	*cluster
	to            runner.Source
	plane, worker replacement
	probe         prober
}

var steadyAddress = steadyPair.address + ":80"

var olderBroken = advice{"the older image does not make a working cluster",
	"run `nodekiln smoke --suite join` on the older image"}

func (u *upgrade) checks() []step {
	of := func(r *replacement, do func(context.Context, *replacement) (string, error)) checkFunc {
		return func(ctx context.Context) (string, error) {
			if err := u.probe.failure(); err != nil {
				return "", err
			}
			return do(ctx, r)
		}
	}
	const fixNew = "correct what the new machine's cloud-init.log, kubelet.log and pods.log complain of"
	noNetwork := advice{"pods on the new machine do not start, or cannot be reached from the older ones", fixNew}
	noDrain := advice{"the pods that were evicted do not become Ready on another machine", fixNew}
	return in(artifact.UpgradeSuite,
		check{"older-cluster", bootTimeout(u.from.Image, 25*time.Minute), u.checkOlderCluster, olderBroken},
		check{"older-workload", 6 * time.Minute, u.checkWorkload, olderBroken},
		check{"new-machines", bootTimeout(u.to.Image, 10*time.Minute), u.checkNewMachines, advice{
			"the image does not boot a second time", fixNew}},
		check{"new-control-plane", 15 * time.Minute, of(&u.plane, u.checkNewControlPlane), advice{
			"this release's kubeadm, etcd or API server does not join the older cluster",
			"run `nodekiln check upgrade` on the two versions, and " + fixNew}},
		check{"new-control-plane-network", 6 * time.Minute, of(&u.plane, u.checkNetwork), noNetwork},
		check{"old-control-plane-drain", 6 * time.Minute, of(&u.plane, u.checkFirstDrain), noDrain},
		check{"old-control-plane-removal", 6 * time.Minute, of(&u.plane, u.checkHandOver), advice{
			"the new control plane does not carry the cluster alone", fixNew}},
		check{"new-worker", 10 * time.Minute, of(&u.worker, u.checkJoin), advice{
			"kubeadm join did not succeed on the upgraded control plane", fixNew}},
		check{"new-worker-network", 6 * time.Minute, of(&u.worker, u.checkNetwork), noNetwork},
		check{"old-worker-drain", 8 * time.Minute, of(&u.worker, u.checkDrain), noDrain},
		check{"old-worker-removal", 4 * time.Minute, of(&u.worker, u.checkRemoval), advice{
			"the API server does not delete the old node", fixNew}},
		check{"upgraded", 6 * time.Minute, of(&u.worker, u.checkUpgraded), advice{
			"the cluster does not work once the older machines are gone", fixNew}},
	)
}

// bootBoth boots a control plane and a worker side by side, and logs in to them.
func (u *upgrade) bootBoth(ctx context.Context, age string, from runner.Source) (plane, worker *machine, err error) {
	r := role{suite: artifact.UpgradeSuite, firmware: onlyFirmware(from.Image)}
	r.name, r.controlPlane = age+"-control-plane", true
	if plane, err = u.boot(r, from); err != nil {
		return nil, nil, err
	}
	r.name, r.controlPlane = age+"-worker", false
	if worker, err = u.boot(r, from); err != nil {
		return nil, nil, err
	}
	if err := u.prepare(ctx, plane); err != nil {
		return nil, nil, err
	}
	return plane, worker, u.prepare(ctx, worker)
}

func (u *upgrade) checkOlderCluster(ctx context.Context) (seen string, err error) {
	if u.plane.old, u.worker.old, err = u.bootBoth(ctx, "old", u.from); err != nil {
		return "", err
	}
	if _, err := u.plane.old.checkBootstrap(ctx); err != nil {
		return "", err
	}
	if err := u.shrinkAddons(ctx); err != nil {
		return "", err
	}
	_, err = u.joinNode(ctx, u.worker.old)
	return "a control plane and a worker run " + u.from.Describe(), err
}

func (u *upgrade) checkWorkload(ctx context.Context) (string, error) {
	err := u.send(ctx, steadyPair.with(u.values, "", nil), "service.yaml", "budget.yaml", "steady.yaml")
	if err != nil {
		return "", err
	}
	if err := u.awaitReplicas(ctx); err != nil {
		return "", err
	}
	for _, m := range []*machine{u.plane.old, u.worker.old} {
		if err := u.putInService(ctx, m); err != nil {
			return "", err
		}
	}
	u.probe.start(u.life, steadyAddress, u.abort)
	return "two replicas, of which a disruption budget keeps one, answer through both nodes", nil
}

func (u *upgrade) readyReplicas(ctx context.Context) (int, error) {
	pods, err := kube.Get[list[pod]](ctx, u.api, defaultNamespace+"pods?labelSelector=app="+steadyPair.server)
	ready := 0
	for _, p := range pods.Items {
		if p.ready() && p.Metadata.DeletionTimestamp == "" {
			ready++
		} else {
			err = errors.Join(err, podFailure(p))
		}
	}
	return ready, err
}

func (u *upgrade) awaitReplicas(ctx context.Context) error {
	return waitFor(ctx, func() error {
		ready, err := u.readyReplicas(ctx)
		if err == nil && ready < 2 {
			return fmt.Errorf("%d of the workload's 2 pods are Ready", ready)
		}
		return err
	})
}

// putInService has the workload probed through a node, once its kube-proxy works.
func (u *upgrade) putInService(ctx context.Context, m *machine) error {
	if err := waitFor(ctx, func() error { return greet(ctx, m, steadyAddress) }); err != nil {
		return fmt.Errorf("from %s: %w", m.node(), err)
	}
	u.probe.add(m)
	return nil
}

func (u *upgrade) checkNewMachines(ctx context.Context) (seen string, err error) {
	if err := u.limitOlder(ctx, "5%"); err != nil {
		return "", err
	}
	if u.plane.new, u.worker.new, err = u.bootBoth(ctx, "new", u.to); err != nil {
		return "", err
	}
	return "two machines run " + u.to.Describe(),
		errors.Join(u.giveAliases(ctx, u.plane.new), u.giveAliases(ctx, u.worker.new))
}

// limitOlder sets the share of a CPU, or with "" lifts it, for the older machines' kubelet and containerd, if emulated.
// Those have nothing to do until the first drain, but their polling would take the core that the new machines need.
func (u *upgrade) limitOlder(ctx context.Context, share string) error {
	script := ifEmulated("for unit in kubelet containerd; do systemctl set-property --runtime $unit CPUQuota=" +
		share + " || exit; done")
	for _, m := range []*machine{u.plane.old, u.worker.old} {
		if _, err := m.Run(ctx, script); err != nil {
			return withAdvice(fmt.Errorf("%s: %w", m.node(), err), olderBroken)
		}
	}
	return nil
}

func (u *upgrade) giveAliases(ctx context.Context, m *machine) error {
	script := "set -e"
	for _, a := range aliases(u.from.Image, m.img) {
		script += "; ctr -n k8s.io images tag --force " + host.Quote(a.ours) + " " + host.Quote(a.older)
	}
	_, err := observe(ctx, func() (string, error) { return m.Run(ctx, script) })
	return err
}

type alias struct{ older, ours string }

// aliases stand in for what a new node would pull: the images that the older cluster's
// kube-proxy, CoreDNS and workload name. So each node runs its own release's.
func aliases(older, ours artifact.Image) (all []alias) {
	find := func(img artifact.Image, name string) string {
		if name == "pause" {
			return img.Inputs.Pause
		}
		for _, image := range img.Inputs.Images {
			own := strings.HasPrefix(image.Ref, img.Inputs.ImageRepository)
			if own && strings.HasPrefix(path.Base(image.Ref), name+":") {
				return image.Ref
			}
		}
		return ""
	}
	for _, name := range []string{"kube-proxy", "coredns", "pause"} {
		if a := (alias{find(older, name), find(ours, name)}); a.older != "" && a.ours != "" && a.older != a.ours {
			all = append(all, a)
		}
	}
	return all
}

// newConfiguration is the ClusterConfiguration from which the new control plane takes its version and its flags.
func (u *upgrade) newConfiguration() (string, error) {
	values, err := u.valuesFor(u.to.Image)
	if err != nil {
		return "", err
	}
	values.Emulated = u.provider.Info().Accelerator == runner.Emulated // as the old one has found for itself
	config, err := manifests.Smoke("kubeadm.yaml", values)
	first, _, _ := strings.Cut(string(config), "---\n")
	return first, err
}

// checkNewControlPlane first tells the cluster its new version, which kubeadm join reads.
func (u *upgrade) checkNewControlPlane(ctx context.Context, r *replacement) (string, error) {
	clusterConfiguration, err := u.newConfiguration()
	if err != nil {
		return "", err
	}
	data := fields{"ClusterConfiguration": clusterConfiguration}
	if err := u.patch(ctx, systemNamespace+"configmaps/kubeadm-config", fields{"data": data}); err != nil {
		return "", err
	}
	if err := u.grantKubeadm(ctx); err != nil {
		return "", err
	}
	return u.checkJoin(ctx, r)
}

// grantKubeadm adds the bindings that a later kubeadm relies on and its join does not make, as Cluster API does.
func (c *podChecks) grantKubeadm(ctx context.Context) error {
	return c.send(ctx, c.values, "cluster-admins.yaml", "kubelet-client.yaml")
}

func (u *upgrade) checkUpgraded(ctx context.Context, r *replacement) (string, error) {
	if err := u.awaitReplicas(ctx); err != nil {
		return "", err
	}
	if _, err := u.tryFrom(ctx, r.new, steadyPair); err != nil {
		return "", err
	}
	if err := waitFor(ctx, func() error {
		server, err := kube.Get[struct{ GitVersion string }](ctx, u.api, "/version")
		if err != nil {
			return err
		}
		all, err := kube.Get[list[node]](ctx, u.api, nodes)
		if err != nil {
			return err
		}
		return judgeUpgraded(u.to.Kubernetes, server.GitVersion, all.Items)
	}); err != nil {
		return "", err
	}
	u.probe.stop()
	return fmt.Sprintf("the API server and both nodes went from %s to %s; "+
		"the workload answered all %d probes, with %d tries repeated",
		u.from.Kubernetes, u.to.Kubernetes, u.probe.answers, u.probe.retries), u.probe.failure()
}

func judgeUpgraded(want, server string, all []node) error {
	if release(server) != release(want) {
		return poll.Permanent(fmt.Errorf("the API server is %s, not %s", server, want))
	}
	for _, n := range all {
		if version := n.Status.NodeInfo.KubeletVersion; release(version) != release(want) {
			return fmt.Errorf("%s runs %s, not %s", n.Metadata.Name, version, want)
		}
		if _, err := judgeNode(n); err != nil {
			return err
		}
	}
	return nil
}

// replacement is a machine of the older image, and the one that takes its place.
type replacement struct{ old, new *machine }

func (u *upgrade) checkJoin(ctx context.Context, r *replacement) (string, error) {
	return u.joinNode(ctx, r.new)
}

// checkNetwork asks more than that the node is Ready, which takes only a CNI configuration.
func (u *upgrade) checkNetwork(ctx context.Context, r *replacement) (string, error) {
	name := "on-" + r.new.name
	if err := u.send(ctx, pair{}.with(u.values, name, r.new), "server.yaml"); err != nil {
		return "", err
	}
	p, err := u.awaitPod(ctx, name)
	if err != nil {
		return "", err
	}
	if err := waitFor(ctx, func() error { return greet(ctx, r.old, p.Status.PodIP+":8080") }); err != nil {
		return "", err
	}
	return fmt.Sprintf("%s reaches a pod on %s, which reaches the workload", r.old.node(), r.new.node()),
		u.putInService(ctx, r.new)
}

func (u *upgrade) checkFirstDrain(ctx context.Context, r *replacement) (string, error) {
	if err := u.limitOlder(ctx, ""); err != nil {
		return "", err
	}
	return u.checkDrain(ctx, r)
}

func (u *upgrade) checkDrain(ctx context.Context, r *replacement) (string, error) {
	if err := u.patch(ctx, nodes+r.old.node(), fields{"spec": fields{"unschedulable": true}}); err != nil {
		return "", err
	}
	evicted, refused := 0, 0
	err := waitFor(ctx, func() error {
		pods, err := kube.Get[list[pod]](ctx, u.api, "/api/v1/pods?fieldSelector=spec.nodeName="+r.old.node())
		for _, p := range pods.Items {
			if slices.Contains([]string{"DaemonSet", "Node"}, p.Metadata.owner()) {
				continue
			}
			left := fmt.Errorf("the pod %s has not left", p)
			if p.Metadata.DeletionTimestamp == "" {
				eviction := fields{"apiVersion": "policy/v1", "kind": "Eviction"}
				eviction["metadata"] = fields{"name": p.Metadata.Name}
				switch _, err := u.api.Send(ctx, http.MethodPost, p.path()+"/eviction", kube.JSON, eviction); {
				case err == nil:
					evicted++
				case kube.StatusOf(err).Code == http.StatusTooManyRequests:
					refused++
					left = fmt.Errorf("the disruption budget holds the pod %s back", p)
				default:
					left = err
				}
			}
			err = errors.Join(err, left)
		}
		return err
	})
	return fmt.Sprintf("%s is drained: %d evicted, and %d evictions refused by the budget",
		r.old.node(), evicted, refused), err
}

// checkHandOver gives the new control plane etcd's leadership and the endpoint, and removes the old.
func (u *upgrade) checkHandOver(ctx context.Context, r *replacement) (string, error) {
	oldEtcd, newEtcd := u.etcdOn(r.old), u.etcdOn(r.new)
	if err := waitFor(ctx, func() error { return oldEtcd.yieldTo(ctx, r.new.node()) }); err != nil {
		return "", err
	}
	u.lead(r.new)
	if err := waitFor(ctx, func() error {
		_, err := u.api.Read(ctx, "/readyz")
		return err
	}); err != nil {
		return "", err
	}
	if err := u.moveEndpoint(ctx, r); err != nil {
		return "", err
	}
	if err := waitFor(ctx, func() error { return newEtcd.remove(ctx, r.old.node()) }); err != nil {
		return "", err
	}
	seen, err := u.checkRemoval(ctx, r)
	return "with its etcd member, " + seen, err
}

func (u *upgrade) moveEndpoint(ctx context.Context, r *replacement) error {
	endpoint := u.values.Endpoint
	if _, err := r.new.Run(ctx, "ip address add "+endpoint+"/32 dev lo scope host"); err != nil {
		return err
	}
	if _, err := r.old.Run(ctx, "ip address delete "+endpoint+"/32 dev lo"); err != nil {
		return err
	}
	_, err := u.worker.old.Run(ctx, "ip neighbour flush to "+endpoint)
	return err
}

func (u *upgrade) checkRemoval(ctx context.Context, r *replacement) (string, error) {
	u.probe.drop(r.old)
	if err := u.remove(ctx, r.old); err != nil {
		return "", err
	}
	// A probe might miss a short outage.
	return observe(ctx, func() (string, error) {
		ready, err := u.readyReplicas(ctx)
		if err == nil && ready == 0 {
			err = outage(fmt.Errorf("%s went with its last Ready pod", r.old.node()))
		}
		return r.old.node() + " is gone", err
	})
}

// etcd is one member, asked through its JSON gateway. Nodes have no etcdctl.
type etcd struct{ gateway kube.Client }

func (c *cluster) etcdOn(m *machine) etcd {
	return etcd{kube.New("https://127.0.0.1:2379", c.keys.etcd, m.Dial)}
}

type etcdAnswer struct {
	Leader  string
	Members []struct {
		ID, Name  string
		IsLearner bool
	}
}

func (e etcd) call(ctx context.Context, method string, request fields) (answer etcdAnswer, err error) {
	r, err := e.gateway.Send(ctx, http.MethodPost, "/v3/"+method, kube.JSON, request)
	if err == nil {
		err = json.Unmarshal(r.Body, &answer)
	}
	return answer, err
}

// voter returns the ID of the member of that name, or "" if it is none that votes.
func (e etcd) voter(ctx context.Context, name string) (string, error) {
	answer, err := e.call(ctx, "cluster/member/list", fields{})
	for _, m := range answer.Members {
		if m.Name == name && !m.IsLearner {
			return m.ID, nil
		}
	}
	return "", err
}

// yieldTo makes another member the leader, if this one is.
func (e etcd) yieldTo(ctx context.Context, name string) error {
	heir, err := e.voter(ctx, name)
	if heir == "" {
		return cmp.Or(err, fmt.Errorf("%s is no voting member of etcd", name))
	}
	status, err := e.call(ctx, "maintenance/status", fields{})
	if err == nil && status.Leader != heir {
		_, err = e.call(ctx, "maintenance/transfer-leadership", fields{"targetID": heir})
	}
	return err
}

func (e etcd) remove(ctx context.Context, name string) error {
	id, err := e.voter(ctx, name)
	if id != "" {
		_, err = e.call(ctx, "cluster/member/remove", fields{"ID": id})
	}
	return err
}

// dialer is a node from which to try an address.
type dialer interface {
	Dial(ctx context.Context, network, address string) (net.Conn, error)
}

// greet connects from a node to one of the test's servers, and reads its greeting.
// A kernel accepts a connection soon, however long the server behind it waits for a CPU.
func greet(ctx context.Context, from dialer, address string) error {
	connecting, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	conn, err := from.Dial(connecting, "tcp", address)
	if err != nil {
		return fmt.Errorf("%s: %w", address, err)
	}
	defer conn.Close()
	ctx, cancel = context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if line, _ := bufio.NewReader(conn).ReadString('\n'); !strings.HasPrefix(line, "hello from ") {
		return fmt.Errorf("%s answers %q", address, line)
	}
	return nil
}

// prober keeps asking a Service, as a load balancer before the nodes would.
type prober struct {
	mu      sync.Mutex
	nodes   []dialer // that are in service
	answers int
	retries int
	outage  error

	cancel func()
	done   chan struct{}
}

const probeInterval, probeRounds = time.Second, 3

func (p *prober) add(node dialer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.nodes = append(p.nodes, node)
}

func (p *prober) drop(node dialer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.nodes = slices.DeleteFunc(slices.Clone(p.nodes), func(d dialer) bool { return d == node })
}

// start probes until it is stopped, or until the first outage, which it reports.
func (p *prober) start(ctx context.Context, address string, report func(error)) {
	ctx, p.cancel = context.WithCancel(ctx)
	p.done = make(chan struct{})
	go func() {
		defer close(p.done)
		for ctx.Err() == nil {
			if err := p.once(ctx, address); err != nil && ctx.Err() == nil {
				p.mu.Lock()
				p.outage = outage(fmt.Errorf("after %d answers, no node could reach it: %w", p.answers, err))
				p.mu.Unlock()
				report(p.outage)
				return
			}
			_ = host.Sleep(ctx, probeInterval) // the loop sees the end
		}
	}()
}

// once tries each node in turn, with no pause, until one has an answer.
func (p *prober) once(ctx context.Context, address string) error {
	err := errors.New("no node is in service")
	for range probeRounds {
		p.mu.Lock()
		nodes := p.nodes
		p.mu.Unlock()
		for i := range nodes {
			if err = greet(ctx, nodes[(p.answers+i)%len(nodes)], address); err == nil {
				p.answers++
				return nil
			}
			if ctx.Err() == nil {
				p.retries++
			}
		}
	}
	return err
}

// failure is the outage, if there has been one.
func (p *prober) failure() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.outage
}

// stop returns when the counts are final.
func (p *prober) stop() {
	if p.cancel != nil {
		p.cancel()
		<-p.done
	}
}

func outage(err error) error {
	return conclusive(fmt.Errorf("the workload became unavailable: %w", err), advice{
		"an old machine went before the workload ran elsewhere, " +
			"or a new machine's pod network does not carry its traffic",
		"remove an old machine only once the new one has a pod network and the old one is drained; " +
			"`nodekiln check upgrade` knows providers that do not wait",
	})
}
