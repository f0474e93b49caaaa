package smoke

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/artifact"
	"github.com/nodekiln/nodekiln/internal/vm"
	"github.com/nodekiln/nodekiln/manifests"
)

// cluster is the thing under test: one machine that makes itself a control plane.
type cluster struct {
	img     artifact.Image
	values  manifests.SmokeValues
	login   vm.Login
	node    *vm.Machine
	api     apiServer
	cmdline string // the kernel's, once it has been read
}

func startCluster(ctx context.Context, dir string, img artifact.Image, spec vm.Spec) (*cluster, error) {
	values, err := valuesFor(img)
	if err != nil {
		return nil, err
	}
	values.Emulated = spec.Accel != vm.KVM
	login, err := vm.NewLogin()
	if err != nil {
		return nil, err
	}
	keys, err := newPKI()
	if err != nil {
		return nil, err
	}
	spec.Hostname = nodeName
	if spec.UserData, err = userData(values, login, keys); err != nil {
		return nil, err
	}
	node, err := vm.Start(ctx, dir, spec)
	if err != nil {
		return nil, err
	}
	return &cluster{img: img, values: values, login: login, node: node, api: newAPIServer(node.Dial, keys.admin)}, nil
}

func (c *cluster) stop() {
	c.node.Stop()
	c.api.client.CloseIdleConnections()
}

// test runs a suite, and cuts it short when the machine ends or its console shows it beyond hope.
func (c *cluster) test(ctx context.Context, s suite, timeout time.Duration) []artifact.Check {
	ctx, release := c.node.While(ctx)
	defer release()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	go func() { abort(watchConsole(ctx, c.node.Console)) }()
	return s.run(ctx, c, timeout)
}

// kernelArgsInEffect leaves out what was offered but not taken up.
func (c *cluster) kernelArgsInEffect(offered []string) []string {
	taken := strings.Fields(c.cmdline)
	return slices.DeleteFunc(append([]string{}, offered...), func(arg string) bool { return !slices.Contains(taken, arg) })
}

// logs are the texts that explain a failure. One that could not be read is empty.
type logs struct{ console, kubelet, containerd, cloudInit, pods string }

func (c *cluster) collectLogs(ctx context.Context) logs {
	patience := 90 * time.Second
	if kernelFault.MatchString(c.node.Console.String()) {
		patience = 5 * time.Second // it will hardly answer
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	read := func(script string) string {
		text, _ := c.node.Run(ctx, script) // half a log is better than none
		return text
	}
	const journal = "journalctl -q -b -n 20000 -o short-monotonic -u "
	return logs{
		kubelet:    read(journal + "kubelet"),
		containerd: read(journal + "containerd"),
		cloudInit:  read("tail -v -n 5000 /var/log/cloud-init.log " + cloudInitOutput),
		pods:       read("tail -v -n 100 /var/log/pods/*/*/*.log"),
		console:    c.node.Console.String(),
	}
}
