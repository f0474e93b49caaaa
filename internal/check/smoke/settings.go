package smoke

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/kube"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/manifests"
)

// settingChecks ask the running programs whether they have what the catalog set. The late ones need the cluster.
func (c *cluster) settingChecks() (early, late []check) {
	s := c.from.Settings
	if s == nil {
		return nil, nil
	}
	add := func(set bool, name, script string, judge func(artifact.Settings, string) (string, error), cause string) {
		look := func(ctx context.Context) (string, error) {
			return c.controlPlane().watch(ctx, script, func(out string) (string, error) { return judge(*s, out) })
		}
		if set {
			early = append(early, check{name, 2 * time.Minute, look, advice{cause, fixImage}})
		}
	}
	add(len(s.NTPServers) > 0, "ntp-servers", timeServersScript, judgeTimeServers,
		"the time service does not run, or a file of its own goes before nodekiln's")
	add(s.Proxy.HTTPS != "", "proxy", proxyScript, judgeProxy,
		"a drop-in of containerd's unit, or /etc/default/containerd-proxy, overrides the proxy")
	add(len(s.Storage) > 0, "storage", storageScript(manifests.StorageFor(s.Storage)), judgeStorage,
		"a service is masked or fails, a module is blocked, or the image has an identity that every node would share")
	if !s.Kubelet.IsZero() {
		late = append(late, check{"kubelet", 2 * time.Minute, c.checkKubelet, advice{
			"a flag in /etc/default/kubelet, or a later file in kubelet.conf.d, overrides it", fixImage}})
	}
	return early, late
}

// timeServersScript gets their names even if they cannot be resolved or reached, as here.
const timeServersScript = `if systemctl -q is-active chrony; then chronyc -c -N sources -a | cut -d, -f3
else timedatectl show-timesync --value -p SystemNTPServers; fi`

func judgeTimeServers(s artifact.Settings, out string) (string, error) {
	if lacking := slice.Without(s.NTPServers, strings.Fields(out)); len(lacking) > 0 {
		return "", fmt.Errorf("the time service does not have %s among its servers", strings.Join(lacking, ", "))
	}
	return "the time service has the servers " + strings.Join(s.NTPServers, ", "), nil
}

const proxyScript = `cat "/proc/$(systemctl show --value -p MainPID containerd)/environ"`

// judgeProxy never repeats what it finds, which may have a password.
func judgeProxy(s artifact.Settings, environ string) (string, error) {
	if lacking := slice.Without(s.Proxy.Environment(), strings.Split(environ, "\x00")); len(lacking) > 0 {
		return "", fmt.Errorf("containerd does not run with %s", lacking[0])
	}
	return "containerd runs with the proxy " + s.Proxy.HTTPS + ", and leaves out the private ranges", nil
}

// storageScript prints what is lacking, and then "end". A file from the build is no newer than the release's own.
func storageScript(needs manifests.Storage) string {
	each := func(names []string, test, lack string) string {
		return fmt.Sprintf("for x in %s; do %s || echo \"%s\"; done\n", strings.Join(names, " "), test, lack)
	}
	return each(needs.Programs, "command -v $x >/dev/null", "there is no $x") +
		each(needs.Modules, "[ -d /sys/module/$x ]", "the module $x is not loaded") +
		each(needs.Units, "systemctl -q is-active $x", "$x is not active") +
		each(needs.Identity, "[ -s $x ] && [ $x -nt /etc/nodekiln-release ]", "this node has not made its own $x") +
		"echo end"
}

func judgeStorage(s artifact.Settings, out string) (string, error) {
	if out != "end\n" {
		return "", errors.New(strings.ReplaceAll(strings.TrimSuffix(out, "\nend\n"), "\n", "; "))
	}
	return "the node has the programs, modules, services and identity for " + strings.Join(s.Storage, ", "), nil
}

func (c *cluster) checkKubelet(ctx context.Context) (string, error) {
	var running struct{ KubeletConfig artifact.Kubelet }
	if err := waitFor(ctx, func() (err error) {
		running, err = kube.Get[struct{ KubeletConfig artifact.Kubelet }](ctx, c.api,
			nodes+c.controlPlane().node()+"/proxy/configz")
		return err
	}); err != nil {
		return "", err
	}
	return judgeKubelet(c.from.Settings.Kubelet, running.KubeletConfig)
}

func judgeKubelet(set, running artifact.Kubelet) (string, error) {
	want, got := set.Values(), running.Values()
	if set.AutoReserve {
		delete(want, "autoReserve")
		for _, name := range []string{"systemReserved.cpu", "systemReserved.memory"} {
			want[name] = cmp.Or(want[name], got[name], "a share of the machine")
		}
	}
	var seen []string
	for _, name := range slices.Sorted(maps.Keys(want)) {
		// The kubelet leaves out some that are off.
		if got[name] != want[name] && (got[name] != "" || want[name] != "false") {
			return "", evident(fmt.Errorf("the catalog sets %s to %s, but the kubelet runs with %s",
				name, want[name], cmp.Or(got[name], "none")))
		}
		seen = append(seen, name+"="+want[name])
	}
	return "after kubeadm, the kubelet runs with " + strings.Join(seen, ", "), nil
}

var kubeletRefusal = regexp.MustCompile(`(failed to (validate kubelet configuration|merge kubelet configs|` +
	`set feature gates)|invalid Node Allocatable configuration).{0,300}`)

// judgeKubeletStart spares the minutes for which kubeadm would wait for a kubelet that refuses its settings.
func judgeKubeletStart(journal string) error {
	if line := kubeletRefusal.FindString(journal); line != "" {
		return conclusive(evident(fmt.Errorf("the kubelet does not start: %s", line)), advice{
			"this release of the kubelet refuses one of its settings", "correct the catalog's kubelet"})
	}
	return nil
}
