package smoke

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/nodekiln/nodekiln/manifests"
)

func (c *cluster) checkNode(ctx context.Context) (string, error) {
	return poll(ctx, func() (string, error) {
		n, err := get[node](ctx, c.api, "/api/v1/nodes/"+nodeName)
		if err != nil {
			return "", err
		}
		return judgeNode(n)
	})
}

func judgeNode(n node) (string, error) {
	if condition, ok := ready(n.Status.Conditions); !ok {
		return "", fmt.Errorf("%s is not Ready: %s", n.Metadata.Name, condition.Message)
	}
	for _, address := range n.Status.Addresses {
		if address.Type == "InternalIP" {
			return fmt.Sprintf("%s is Ready with InternalIP %s", n.Metadata.Name, address.Address), nil
		}
	}
	return "", fmt.Errorf("%s is Ready but has no InternalIP", n.Metadata.Name)
}

// send insists, since pods are refused until the controller manager has made their service account.
func (c *cluster) send(ctx context.Context, method, path, file string) error {
	manifest, err := manifests.Smoke(file, c.values)
	if err != nil {
		return err
	}
	_, err = poll(ctx, func() (string, error) {
		_, err := c.api.do(ctx, method, path, manifest)
		return "", err
	})
	return err
}

// checkPod starts the whole workload, so that its parts come up side by side.
func (c *cluster) checkPod(ctx context.Context) (string, error) {
	for _, step := range []struct{ method, path, file string }{
		// With no CPU request, kube-proxy starves for as long as the control plane is busy.
		{http.MethodPatch, systemApps + "daemonsets/kube-proxy", "kube-proxy.patch.json"},
		{http.MethodPatch, systemApps + "deployments/coredns", "coredns.patch.json"},
		{http.MethodPost, defaultNamespace + "services", "service.yaml"},
		{http.MethodPost, defaultNamespace + "pods", "server.yaml"},
		{http.MethodPost, defaultNamespace + "pods", "client.yaml"},
	} {
		if err := c.send(ctx, step.method, step.path, step.file); err != nil {
			return "", err
		}
	}
	return poll(ctx, func() (string, error) {
		p, err := get[pod](ctx, c.api, defaultNamespace+"pods/server")
		if err != nil {
			return "", err
		}
		if _, ok := ready(p.Status.Conditions); ok {
			return "a pod is Ready at " + p.Status.PodIP, nil
		}
		warnings, err := get[list[event]](ctx, c.api, defaultNamespace+"events?fieldSelector=type=Warning,involvedObject.name=server")
		if err != nil {
			return "", err
		}
		return "", cmp.Or(doomed(p), whyPending(p, warnings.Items))
	})
}

// doomed is hopeless for a pod that will not recover, and otherwise nil.
func doomed(p pod) error {
	for _, status := range p.Status.ContainerStatuses {
		switch waiting, ended := status.State.Waiting, status.State.Terminated; {
		case strings.Contains(waiting.Reason, "Image"):
			return hopeless{blame(fmt.Errorf("pod %s: %s: %s", p.Metadata.Name, waiting.Reason, waiting.Message), causePull)}
		case waiting.Reason == "CrashLoopBackOff" && status.RestartCount >= 3:
			return hopeless{blame(fmt.Errorf("pod %s keeps crashing", p.Metadata.Name), p.Metadata.Name+" cannot run on this node; its output is in pods.log")}
		case p.Status.Phase == "Failed":
			return hopeless{fmt.Errorf("pod %s ended with status %d: %s", p.Metadata.Name, ended.ExitCode, cmp.Or(ended.Message, ended.Reason))}
		}
	}
	if p.Status.Phase == "Failed" {
		return hopeless{fmt.Errorf("pod %s failed: %s", p.Metadata.Name, p.Status.Message)}
	}
	return nil
}

// whyPending gives up on a sandbox that fails twice: once can be a slow start.
func whyPending(p pod, warnings []event) error {
	why, sandboxFailures := "", 0
	for _, warning := range warnings {
		why = fmt.Sprintf(": %s: %s", warning.Reason, warning.Message)
		// A sandbox that cannot be set up often cannot be torn down either, and is then never tried again.
		if warning.Reason == "FailedCreatePodSandBox" || warning.Reason == "FailedKillPod" {
			sandboxFailures += max(1, warning.Count)
		}
		if sandboxFailures >= 2 || strings.Contains(warning.Message, "failed to find plugin") {
			return hopeless{errors.New("the node is Ready, but pods cannot start" + why)}
		}
	}
	return fmt.Errorf("the pod is %s and not Ready%s", p.Status.Phase, why)
}

func (c *cluster) checkService(ctx context.Context) (string, error) {
	return c.awaitClient(ctx, "service", "kube-proxy")
}

func (c *cluster) checkDNS(ctx context.Context) (string, error) {
	return c.awaitClient(ctx, "dns", "kube-dns")
}

// awaitClient waits for one step of the client pod, for as long as the add-on behind it may yet work.
func (c *cluster) awaitClient(ctx context.Context, step, addon string) (string, error) {
	return poll(ctx, func() (string, error) {
		log, err := c.api.do(ctx, http.MethodGet, defaultNamespace+"pods/client/log", nil)
		if err == nil {
			var seen string
			if seen, err = judgeClient(string(log), step); err == nil {
				return seen, nil
			}
		}
		// If the list cannot be had, err already says what there is to say.
		pods, _ := get[list[pod]](ctx, c.api, "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app="+addon)
		for _, p := range pods.Items {
			err = cmp.Or(doomed(p), err)
		}
		return "", err
	})
}

// judgeClient reads the log that client.yaml describes.
func judgeClient(log, step string) (string, error) {
	last := "the client pod has not tried yet"
	for line := range strings.Lines(log) {
		if seen, ok := strings.CutPrefix(line, step+" ok: "); ok {
			return strings.TrimSpace(seen), nil
		}
		last = strings.TrimSpace(line)
	}
	return "", errors.New(last)
}
