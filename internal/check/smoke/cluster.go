package smoke

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/Masterminds/semver/v3"
	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/client/kube"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/manifests"
)

// cluster is the thing under test. It has no machine until a check boots one.
type cluster struct {
	podChecks
	provider   runner.Cluster
	life       context.Context // of its machines, which outlast the check that boots them
	options    Options
	from       runner.Source // of its first machine
	addons     bool          // whether it will get any
	untestable string        // why the runner has no machine at the baseline of from
	keys       secrets

	machines   []*machine // all that it has had
	second     *machine   // of the suite base, if it has one
	hostFault  error
	clock      *clock // of the check that is running
	sideLoaded []artifact.ContainerImage

	leader    atomic.Pointer[machine]                 // the control plane that has the endpoint
	interrupt atomic.Pointer[context.CancelCauseFunc] // ends the check that is running
}

func newCluster(life context.Context, plan runner.Plan, o Options) (c *cluster, err error) {
	c = &cluster{life: life, options: o, from: plan.From}
	if err := o.Runner.CanRun(c.from.CPU); errors.Is(err, runner.ErrNoBaseline) {
		c.untestable = err.Error()
	} else if err != nil {
		return nil, err
	}
	if c.keys, err = newSecrets(); err != nil {
		return nil, err
	}
	if c.provider, err = o.Runner.Start(life, plan); err != nil {
		return nil, err
	}
	throughLeader := func(ctx context.Context, network, address string) (net.Conn, error) {
		return c.controlPlane().Dial(ctx, network, address)
	}
	c.api = kube.New("https://127.0.0.1:6443", c.keys.admin, throughLeader)
	if c.values, err = c.valuesFor(c.from.Image); err != nil {
		c.stop()
	}
	return c, err
}

func (c *cluster) controlPlane() *machine { return c.leader.Load() }

func (c *cluster) lead(m *machine) {
	c.leader.Store(m)
	c.api.Transport.CloseIdleConnections()
}

func (c *cluster) running() []*machine {
	return slices.DeleteFunc(slices.Clone(c.machines), func(m *machine) bool { return m.down })
}

// guard returns a check's context, which ends with ctx, when a machine does, or when a console shows a fatal fault.
func (c *cluster) guard(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancelCause(ctx)
	c.interrupt.Store(&cancel)
	for _, m := range c.running() {
		if m.health.Err() != nil && !m.idle {
			cancel(context.Cause(m.health))
		}
	}
	return ctx
}

// abort ends the check that is running. Only a check starts what may call it.
func (c *cluster) abort(why error) { (*c.interrupt.Load())(why) }

// boot starts a machine. The first makes the cluster; any other waits to be told to join.
func (c *cluster) boot(r role, from runner.Source) (*machine, error) {
	info := c.provider.Info()
	r.prefix = info.Prefix
	// A cloud may take long to bring the disk to a hypervisor. The runner has its own limit for that.
	resume := c.clock.pause()
	started, err := c.start(r, from)
	resume()
	if err != nil {
		c.hostFault = cmp.Or(c.hostFault, err)
		return nil, err
	}
	m := &machine{Guest: &runner.Guest{Machine: started}, role: r, img: from.Image, login: c.keys.login}
	m.address, m.diskSize = info.Addresses[len(c.machines)], cmp.Or(info.DiskSize, grownSize(from.VirtualSize))
	m.health, m.fail = context.WithCancelCause(c.life)
	if c.machines = append(c.machines, m); len(c.machines) == 1 {
		c.lead(m)
	}
	go func() {
		m.fail(watchConsole(m.health, m.Guest))
		if why := context.Cause(m.health); !errors.Is(why, errShutDown) && !m.idle {
			c.abort(why)
		}
	}()
	return m, nil
}

func (c *cluster) start(r role, from runner.Source) (runner.Machine, error) {
	values, err := c.valuesFor(from.Image)
	if err != nil {
		return nil, err
	}
	values.Seat, values.First, values.ControlPlane = len(c.machines), len(c.machines) == 0, r.controlPlane
	values.Idle = r.idle
	config, err := userData(values, c.keys)
	if err != nil {
		return nil, err
	}
	h := c.options.hardware(from.Glance)
	h.Firmware, h.DiskBus = cmp.Or(r.firmware, h.Firmware), cmp.Or(r.diskBus, h.DiskBus)
	return c.provider.Add(runner.MachineSpec{
		Hostname: r.node(), From: from, DiskSize: grownSize(from.VirtualSize), Hardware: h.Settled(),
		ControlPlane: r.controlPlane, UserData: config, MetadataService: r.metadata, Static: r.static, Idle: r.idle,
	})
}

var errShutDown = errors.New("the test has shut the machine down")

// shutDown takes a machine's logs and ends it.
func (c *cluster) shutDown(ctx context.Context, m *machine) {
	m.fail(errShutDown)
	m.logs, m.down = m.collectLogs(ctx), true
	if err := m.Err(); err != nil && !errors.Is(err, runner.ErrPoweredOff) {
		c.hostFault = cmp.Or(c.hostFault, err)
	}
	m.Stop()
}

// remove shuts a machine down and deletes its node, as Cluster API does last.
func (c *cluster) remove(ctx context.Context, m *machine) error {
	c.shutDown(ctx, m)
	return waitFor(ctx, func() error {
		if err := c.api.Delete(ctx, nodes+m.node()); err != nil {
			return err
		}
		// Kubernetes would take a minute to see that these have no node.
		return c.deletePods(ctx, "/api/v1/pods?fieldSelector=spec.nodeName="+m.node(), atOnce)
	})
}

func (c *cluster) stop() {
	c.provider.Close()
	c.api.Transport.CloseIdleConnections()
}

// conditions are those of the first machine.
func (c *cluster) conditions() artifact.Conditions {
	if len(c.machines) == 0 {
		return artifact.Conditions{Accelerator: c.provider.Info().Accelerator, KernelArgs: []string{},
			Hardware: c.options.hardware(c.from.Glance).Settled()}
	}
	on := c.machines[0].Conditions()
	on.KernelArgs = argsInEffect(on.KernelArgs, c.machines[0].cmdline)
	return on
}

// argsInEffect leaves out the kernel arguments that were offered but not taken up.
func argsInEffect(offered []string, cmdline string) []string {
	ignored := func(arg string) bool { return !slices.Contains(strings.Fields(cmdline), arg) }
	return slices.DeleteFunc(append([]string{}, offered...), ignored)
}

// role is what a machine is for.
type role struct {
	suite, name       string
	controlPlane      bool
	firmware, diskBus string // if not those of the options or the image's record
	prefix            string // of its name, if the runner has one
	metadata, static  bool   // as in runner.MachineSpec
	idle              bool   // it joins no cluster, and its faults end no check of another machine
}

// node is the machine's name in the cluster.
func (r role) node() string { return cmp.Or(r.prefix, "smoke-") + r.name }

// folder is where the machine's logs go.
func (r role) folder() string {
	if r.suite == artifact.BaseSuite && !r.idle {
		return ""
	}
	return path.Join(r.suite, r.name)
}

// machine is one guest of a cluster.
type machine struct {
	*runner.Guest
	role
	img      artifact.Image
	login    runner.Login
	address  string
	diskSize int64
	source   string // of its user data, once it has let us in
	// health ends, with the reason, when the machine is of no more use.
	health  context.Context
	fail    context.CancelCauseFunc
	cmdline string // the kernel's, once it has been read
	down    bool
	logs    logs // once it is down
}

// grownSize is enough larger than the image that only a grown root can exceed the image's size.
func grownSize(image int64) int64 { return image + max(8<<30, image/4)&^(1<<20-1) }

// joinNode lets a machine that we are logged in to run kubeadm join, and waits for its node.
func (c *cluster) joinNode(ctx context.Context, m *machine) (string, error) {
	if _, err := m.Run(ctx, openGate); err != nil {
		return "", err
	}
	if _, err := m.checkBootstrap(ctx); err != nil {
		return "", fmt.Errorf("%s: %w", m.node(), err)
	}
	return c.awaitNode(ctx, m.node())
}

// logs are the texts that explain a failure. One that could not be read is empty.
type logs struct{ console, kubelet, containerd, cloudInit, pods string }

func (m *machine) collectLogs(ctx context.Context) logs {
	timeout := 90 * time.Second
	if kernelFault.MatchString(m.Console().String()) {
		timeout = 5 * time.Second // it will hardly answer
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	read := func(script string) string {
		text, _ := m.Run(ctx, script) // half a log is better than none
		return text
	}
	const journal = "journalctl -q -n 20000 -o short-monotonic -u "
	return logs{
		kubelet:    read(journal + "kubelet"),
		containerd: read(journal + "containerd"),
		cloudInit:  read("tail -v -n 5000 /var/log/cloud-init.log " + cloudInitOutput),
		pods:       read("tail -v -n 100 /var/log/pods/*/*/*.log"),
		console:    m.Console().String(),
	}
}

const (
	successFile     = "/run/cluster-api/bootstrap-success.complete"
	finishedFile    = "/run/nodekiln/finished" // whether kubeadm succeeded or not
	gateFile        = "/run/nodekiln/join"     // kubeadm join waits for it, as does init on an adopted disk
	openGate        = "mkdir -p /run/nodekiln && touch " + gateFile
	networkScript   = "/var/lib/nodekiln/network.sh"
	initConfig      = "/run/kubeadm/kubeadm.yaml"
	joinConfig      = "/run/kubeadm/kubeadm-join-config.yaml"
	cloudInitOutput = "/var/log/cloud-init-output.log"
)

// imageName also keeps a name from being read as Jinja.
var imageName = regexp.MustCompile(`^[\w.:/@\[\]-]*$`)

func (c *cluster) valuesFor(img artifact.Image) (manifests.SmokeValues, error) {
	info := c.provider.Info()
	values := manifests.SmokeValues{
		Kubernetes: img.Kubernetes, KubeadmAPI: "v1beta4", Adopted: img.Adopted != nil, Addons: c.addons,
		ImageRepository: img.Inputs.ImageRepository, Pause: img.Inputs.Pause,
		Token: c.keys.token, CAHash: c.keys.caHash, Endpoint: info.Endpoint, Addresses: info.Addresses,
		Gateway: info.Gateway, NameServer: info.NameServer, Tunnel: info.Foreign && len(info.Addresses) > 1,
	}
	var err error
	if values.Pods, values.Services, err = subnetsBeside(info.Taken); err != nil {
		return values, err
	}
	version, err := semver.StrictNewVersion(img.Kubernetes)
	if err != nil {
		return values, fmt.Errorf("%s: bad Kubernetes version %q; build the image again",
			artifact.ImageFile, img.Kubernetes)
	}
	if version.Minor() < 31 {
		values.KubeadmAPI = "v1beta3"
	}
	if containerd, err := semver.NewVersion(img.Inputs.Versions().Containerd); err == nil && !values.Adopted {
		values.CollectsStats = !containerd.LessThan(semver.New(2, 3, 0, "", ""))
	}
	// The machine of an adopted disk names its own pause image.
	if values.Pause == "" && !values.Adopted || !imageName.MatchString(values.Pause+values.ImageRepository) {
		return values, fmt.Errorf("%s: bad pause image %q or image repository %q; build the image again",
			artifact.ImageFile, values.Pause, values.ImageRepository)
	}
	return values, nil
}

// subnetsBeside chooses the pods' and the Services' subnets: the usual ones, unless the site has addresses there.
func subnetsBeside(taken []netip.Prefix) (pods, services netip.Prefix, err error) {
	for _, pair := range [][2]string{
		{"10.244.0.0/16", "10.96.0.0/12"}, {"172.28.0.0/16", "172.29.0.0/16"}, {"198.18.0.0/16", "198.19.0.0/16"},
	} {
		pods, services = netip.MustParsePrefix(pair[0]), netip.MustParsePrefix(pair[1])
		if !slices.ContainsFunc(taken, pods.Overlaps) && !slices.ContainsFunc(taken, services.Overlaps) {
			return pods, services, nil
		}
	}
	return pods, services, fmt.Errorf("the addresses %v leave no subnets for pods; use another network", taken)
}

// file is an entry of cloud-init's write_files.
type file struct {
	Path        string `yaml:"path"`
	Owner       string `yaml:"owner"`
	Permissions string `yaml:"permissions"`
	Content     string `yaml:"content"`
}

func rootFile(path, permissions, content string) file {
	return file{path, "root:root", permissions, content}
}

// sshdConfig is for a hardened image, which may forbid our account or the tunnel to the API server.
const sshdConfig = "Match User %[1]s\n  AllowUsers %[1]s\n  AllowGroups *\n" +
	"  AllowTcpForwarding local\n  DisableForwarding no\nMatch all\n"

func ifEmulated(script string) string {
	return "if [ $(systemd-detect-virt) = qemu ]; then\n" + script + "\nfi"
}

// userData has the form that Cluster API's kubeadm bootstrap provider gives a machine.
func userData(values manifests.SmokeValues, keys secrets) ([]byte, error) {
	var unrendered error
	render := func(name string) string {
		text, err := manifests.Smoke(name, values)
		unrendered = errors.Join(unrendered, err)
		return string(text)
	}
	kubeadm, config, template := "kubeadm join --config "+joinConfig, joinConfig, "kubeadm-join.yaml"
	if values.First {
		kubeadm, config = "kubeadm init --config "+initConfig+" --skip-token-print", initConfig
		template = "kubeadm.yaml"
	}
	if !values.First || values.Adopted {
		// Until then the kubelet would fail and start again every ten seconds, at much cost.
		kubeadm = "systemctl stop kubelet; until [ -e " + gateFile + " ]; do sleep 2; done; " + kubeadm
	}
	files := []file{
		rootFile("/run/cluster-api/placeholder", "0640", "Makes the folder for the success file.\n"),
		rootFile("/run/nodekiln/placeholder", "0640", ""),
		rootFile("/etc/ssh/sshd_config.d/00-nodekiln-smoke.conf", "0644", fmt.Sprintf(sshdConfig, keys.login.User)),
	}
	if values.ControlPlane {
		files = append(files, keys.files...)
	}
	files = append(files, rootFile(config, "0640", render(template)),
		rootFile("/etc/cni/net.d/10-smoke.conflist", "0640", render("cni.conflist")),
		rootFile(networkScript, "0640", render("network.sh")))
	bootCmd := []string{
		"echo '" + runner.UserDataMarker + "' > /dev/ttyS0",
		"[ ! -e " + networkScript + " ] || sh " + networkScript + " rebooted", // at first boot, it is written later
	}
	if values.Idle {
		bootCmd = append(bootCmd, "systemctl --no-block stop kubelet containerd") // before they have started
	}
	// No cloud says beforehand whether it emulates. So each machine gets the relief, and takes it if it is.
	values.Emulated = true
	bootCmd = append(bootCmd, ifEmulated(render("emulation.sh")))
	files = append(files, rootFile(config+".emulated", "0640", render(template)))
	if values.ControlPlane {
		for _, values.Name = range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
			patch := render("static-pod.patch.yaml")
			files = append(files, rootFile("/run/kubeadm/patches/"+values.Name+".yaml", "0640", patch))
		}
	}
	var hostKeys []string
	if !values.Adopted { // whose server may ask for any kind
		hostKeys = []string{"ed25519", "ecdsa"} // RSA takes an emulated guest long
	}
	runCmd := []string{
		"sh " + networkScript, ifEmulated("mv " + config + ".emulated " + config + "; export GOGC=400"),
		kubeadm + " && echo success > " + successFile, "touch " + finishedFile,
	}
	text, err := yaml.Marshal(struct {
		HostKeys   []string `yaml:"ssh_genkeytypes,omitempty"`
		BootCmd    []string `yaml:"bootcmd"`
		WriteFiles []file   `yaml:"write_files"`
		RunCmd     []string `yaml:"runcmd"`
	}{hostKeys, bootCmd, files, runCmd})
	return slices.Concat([]byte("## template: jinja\n"), keys.login.CloudConfig(), text), errors.Join(unrendered, err)
}

// secrets are what Cluster API makes for a cluster before its first machine boots.
type secrets struct {
	files []file       // for the machine
	admin *tls.Config  // for us, to the API server
	etcd  *tls.Config  // and to etcd
	login runner.Login // and to each machine
	// With these, a machine joins.
	token, caHash string
}

func newSecrets() (secrets, error) {
	secret := strings.ToLower(rand.Text())
	login, loginErr := runner.NewLogin()
	p := secrets{login: login, token: secret[:6] + "." + secret[6:22]}
	for _, name := range []string{"ca", "etcd/ca", "front-proxy-ca", "sa"} {
		ca, err := kube.Issue(x509.Certificate{
			Subject: pkix.Name{CommonName: "kubernetes"}, IsCA: true, BasicConstraintsValid: true,
			KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		}, nil)
		if err != nil {
			return p, err
		}
		base, key := "/etc/kubernetes/pki/"+name, ca.Leaf.RawSubjectPublicKeyInfo
		public := rootFile(base+".crt", "0640", string(ca.CertPEM))
		switch name {
		case "ca":
			p.caHash = fmt.Sprintf("sha256:%x", sha256.Sum256(key))
			p.admin, err = adminOf(ca, "kubernetes")
		case "etcd/ca":
			p.etcd, err = adminOf(ca, "localhost")
		case "sa": // service accounts have a bare key
			bare := pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: key})
			public = rootFile(base+".pub", "0640", string(bare))
		}
		if err != nil {
			return p, err
		}
		p.files = append(p.files, public, rootFile(base+".key", "0600", string(ca.KeyPEM)))
	}
	return p, loginErr
}

func adminOf(ca kube.Identity, server string) (*tls.Config, error) {
	admin, err := kube.Issue(x509.Certificate{Subject: kube.Admin,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}, &ca)
	return admin.Credentials(ca, server), err
}
