//go:build e2e && full

package e2e

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/gophercloud/gophercloud/v2"
	gopenstack "github.com/gophercloud/gophercloud/v2/openstack"
	"github.com/gophercloud/gophercloud/v2/openstack/image/v2/images"
	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/client/kube"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/madeup"
)

// capoSite has a namespace of its own in the management cluster, and the variables of examples/capo/cluster.yaml.
type capoSite struct {
	*site
	home       string
	management kube.Client
}

func withManagement(s *site) capoSite {
	admin, err := kube.Load(computeLab.Kubeconfig())
	s.check(err)
	c := capoSite{s, "site-" + strings.ToLower(rand.Text()[:8]), admin.Client}
	s.write("kubeconfig", c.readFile(computeLab.Kubeconfig()))
	s.write("flannel.yaml", c.readFile("testdata/addons/flannel.yaml"))
	s.env = append(s.env, "KUBECONFIG="+s.path("kubeconfig"), "OPENSTACK_CLOUD=member", "OPENSTACK_LOAD_BALANCER=false",
		"OPENSTACK_CLOUD_YAML_B64="+base64.StdEncoding.EncodeToString([]byte(c.readFile(computeLab.CloudsYAML()))),
		"OPENSTACK_CONTROL_PLANE_MACHINE_FLAVOR=node", "OPENSTACK_NODE_MACHINE_FLAVOR=node")
	c.kubectl("config", "set-context", "--current", "--namespace", c.home)
	c.kubectl("create", "namespace", c.home)
	s.Cleanup(func() {
		c.deleteAndWait("/apis/cluster.x-k8s.io/v1beta2/namespaces/" + c.home + "/clusters/" + c.home)
		s.check(c.management.Delete(context.Background(), "/api/v1/namespaces/"+c.home))
	})
	c.kubectl("create", "secret", "generic", "cluster-addons", "--type", "addons.cluster.x-k8s.io/resource-set",
		"--from-file", "flannel.yaml")
	return c
}

func (c capoSite) readFile(path string) string {
	c.Helper()
	text, err := os.ReadFile(path)
	c.check(err)
	return string(text)
}

func (c capoSite) kubectl(args ...string) string {
	c.Helper()
	return c.tool("kubectl", args...)
}

func (c capoSite) deleteAndWait(path string) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	c.check(c.management.Delete(ctx, path))
	c.check(poll.Until(ctx, time.Second, func() error {
		if _, err := c.management.Read(ctx, path); kube.StatusOf(err).Code != http.StatusNotFound {
			return errors.Join(errors.New(path+" is still there"), err)
		}
		return nil
	}))
}

type yamlTree = map[string]any

func (c capoSite) documents(text string) (all []yamlTree) {
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yamlTree
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return all
		} else if c.check(err); document != nil {
			all = append(all, document)
		}
	}
}

// mergePatch changes a tree as kubectl patch --type merge does.
func mergePatch(into, patch yamlTree) {
	for key, value := range patch {
		switch branch, isBranch := value.(yamlTree); {
		case value == nil:
			delete(into, key)
		case isBranch:
			if _, has := into[key].(yamlTree); !has {
				into[key] = yamlTree{}
			}
			mergePatch(into[key].(yamlTree), branch)
		default:
			into[key] = value
		}
	}
}

// example writes cluster.yaml. A change with an apiVersion is a further object, one with only a kind takes that
// kind's objects out, and any other is a patch for them.
func (c capoSite) example(changes ...string) {
	objects := c.documents(c.readFile("../../examples/capo/cluster.yaml"))
	for _, change := range c.documents(strings.Join(changes, "\n---\n")) {
		meant := func(o yamlTree) bool { return o["kind"] == change["kind"] }
		switch {
		case change["apiVersion"] != nil:
			objects = append(objects, change)
		case len(change) == 1:
			objects = slices.DeleteFunc(objects, meant)
		default:
			for _, o := range objects {
				if meant(o) {
					mergePatch(o, change)
				}
			}
		}
	}
	text, err := textfile.EncodeYAML(2, objects...)
	c.check(err)
	c.write("cluster.yaml", text)
}

// onLabNetwork spares CAPO a network and a router. The endpoint is a port of the lab's own address on that network.
func onLabNetwork(port int) string {
	return fmt.Sprintf(`{kind: OpenStackCluster, spec: {network: {filter: {name: lab}}, managedSubnets: null, externalNetwork: null,
		disableExternalNetwork: true, disableAPIServerFloatingIP: true, controlPlaneEndpoint: {host: 198.51.100.1, port: %d}}}`, port)
}

var capoFlags = []string{"--cloud", "member", "--kubeconfig", "kubeconfig", "--cluster", "cluster.yaml"}

func capoSmoke(more ...string) []string {
	return slices.Concat([]string{"smoke", "--runner", "capo"}, capoFlags, more)
}

// takeAsPassed stands in for the smoke test under QEMU, which has tests of its own.
func (c capoSite) takeAsPassed(name string) {
	record := c.record(name)
	passed := madeup.Smoke(record, artifact.Passed)
	passed.Checks, passed.Runs, passed.Conditions.Hardware = nil, nil, record.Glance.Hardware().Settled()
	for _, suite := range artifact.QEMU.Owes(record.Suites) {
		passed.Checks = append(passed.Checks, artifact.Check{Suite: suite, Name: "made-up", Result: artifact.Passed})
		passed.Runs = append(passed.Runs, passed.NewRun(suite))
	}
	c.check(artifact.WriteJSON(c.out(name).File(artifact.SmokeFile), passed))
}

// inGlance returns the records of an image's builds, listed or not.
func (c capoSite) inGlance(name string) (found []images.Image) {
	for _, hidden := range []bool{false, true} {
		pages, err := images.List(c.glance("member"), images.ListOpts{Hidden: hidden}).AllPages(context.Background())
		c.check(err)
		all, err := images.ExtractImages(pages)
		c.check(err)
		found = append(found, slices.DeleteFunc(all, func(img images.Image) bool { return !strings.HasPrefix(img.Name+" ", name+" ") })...)
	}
	return found
}

func (c capoSite) deleteAtEnd(name string) {
	c.Cleanup(func() {
		for _, img := range c.inGlance(name) {
			unprotect := images.UpdateOpts{images.ReplaceImageProtected{}}
			c.check(images.Update(context.Background(), c.glance("member"), img.ID, unprotect).Err)
			c.check(images.Delete(context.Background(), c.glance("member"), img.ID).Err)
		}
	})
}

var capoRunName = regexp.MustCompile(`nodekiln-capo-[a-z0-9]{10}`)

// traces names the kinds of things in the cloud and the management cluster that have a run's name on them.
func (c capoSite) traces(run string) (kinds []string) {
	c.Helper()
	nova, neutron := c.service("member", gopenstack.NewComputeV2), c.service("member", gopenstack.NewNetworkV2)
	for _, kind := range []string{"servers", "ports", "networks", "subnets", "routers", "security-groups", "floatingips"} {
		client := map[bool]*gophercloud.ServiceClient{true: nova, false: neutron}[kind == "servers"]
		var all json.RawMessage
		_, err := client.Get(c.Context(), client.ServiceURL(kind), &all, nil) //nolint:bodyclose // the library closes it
		if c.check(err); strings.Contains(string(all), run) {
			kinds = append(kinds, kind)
		}
	}
	if _, err := c.management.Read(c.Context(), "/api/v1/namespaces/"+run); kube.StatusOf(err).Code != http.StatusNotFound {
		kinds = append(kinds, "namespace")
	}
	return kinds
}

// leftNoTrace takes the output of a run that has begun a cluster.
func (c capoSite) leftNoTrace(output string) {
	c.Helper()
	runs := capoRunName.FindAllString(output, -1)
	if runs == nil {
		c.Fatalf("no cluster was begun:\n%s", output)
	}
	for _, run := range slices.Compact(runs) {
		if left := c.traces(run); left != nil {
			c.Errorf("%s has left its %s", run, left)
		}
	}
}
