// Package manifests holds the data that nodekiln carries within itself.
package manifests

import (
	"bytes"
	"embed"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"text/template"

	"gopkg.in/yaml.v3"
)

// parsed decodes a file when it is first needed.
func parsed[T any](text []byte) func() T {
	return sync.OnceValue(func() (value T) {
		decoder := yaml.NewDecoder(bytes.NewReader(text))
		decoder.KnownFields(true)
		if err := decoder.Decode(&value); err != nil {
			panic(err) // the file is compiled in, and a test reads it
		}
		return value
	})
}

// Node holds the files that go into an image, in one folder for each moment
// or condition: system (before packages are installed), bootstrap (then too,
// but not on a base disk), release, cpu (above the lowest baseline), kubelet
// (if the catalog sets that), a kind of storage, and boot (last).
// A name that ends in .tmpl is a text/template; one that comes out blank is left out.
//
//go:embed node
var Node embed.FS

//go:embed containerd.yaml
var containerdYAML []byte

var containerdSupport = parsed[map[string][]string](containerdYAML)

// LowestContainerd returns the lowest release of each containerd line that its makers
// recommend for a Kubernetes series, oldest first, or nothing if the series is unknown.
func LowestContainerd(series string) []string { return slices.Clone(containerdSupport()[series]) }

var (
	// Compatibility is the text of the built-in compatibility table.
	//go:embed compatibility.yaml
	Compatibility []byte
	// ChannelPage is the html/template of a channel's page.
	//go:embed channel/page.html
	ChannelPage string
	// CI has, in ci/, a text/template for each GitHub workflow and for GitLab's jobs, and shared steps in parts.tmpl.
	//go:embed ci
	CI embed.FS
	// MAASConfig is cloud-init's settings for a disk that MAAS deploys.
	//go:embed export/maas.cfg
	MAASConfig string
	// CurtinHooks is the program that MAAS's installer runs from such a disk.
	//go:embed export/curtin-hooks
	CurtinHooks string
)

//go:embed export/magnum.yaml
var magnumYAML []byte

// MagnumNetworks returns the releases that magnum-cluster-api bundles of each pod network, oldest first.
var MagnumNetworks = parsed[map[string][]string](magnumYAML)

//go:embed smoke
var smokeFiles embed.FS

// SmokeValues are what the smoke test's files leave open.
type SmokeValues struct {
	Kubernetes      string // 1.34.3
	KubeadmAPI      string // v1beta3 or v1beta4
	ImageRepository string
	Pause           string
	Emulated        bool // for the files that a machine takes once it finds that it is
	Adopted         bool // whether the disk may lack images, so that kubeadm must wait for them
	Addons          bool // whether the cluster will get any, which may need every controller
	CollectsStats   bool // whether its containerd does so unasked, and is set up as nodekiln does it

	Endpoint     string   // the address that stands for the control plane's load balancer
	Token        string   // with which machines join
	CAHash       string   // sha256:HEX, by which they know the cluster
	ControlPlane bool     // whether this machine runs one
	First        bool     // whether this machine makes the cluster
	Idle         bool     // whether this machine only boots, and so needs no container runtime
	Seat         int      // this machine's place in Addresses
	Addresses    []string // of all machines that there may be

	Pods, Services      netip.Prefix // the first is a /16
	Gateway, NameServer string       // if the network offers none
	Tunnel              bool         // whether pods' traffic between machines needs one

	Name    string // of the pod, Service or container
	Server  string // the name of the Service that a client tries
	Address string // of that Service
	Node    string // that a pod must run on

	// For a cluster that a site has shaped. Each has a default.
	Namespace string // of the pods
	Domain    string // of the Services
	CPU       string // that a pod requests
}

// flags writes NAME=VALUE pairs as kubeadm's extraArgs.
func (v SmokeValues) flags(pairs ...string) string {
	entry, all := "{name: %s, value: %q}", "[%s]"
	if v.KubeadmAPI == "v1beta3" {
		entry, all = "%s: %q", "{%s}"
	}
	var entries []string
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		entries = append(entries, fmt.Sprintf(entry, name, value))
	}
	return fmt.Sprintf(all, strings.Join(entries, ", "))
}

// PodsOn returns the subnet of the pods on the machine in that seat.
func (v SmokeValues) PodsOn(seat int) string { return v.amongPods(seat, 0) + "/24" }

// TunnelAddress is that of the machine in that seat. The tunnel has the last subnet.
func (v SmokeValues) TunnelAddress(seat int) string { return v.amongPods(255, seat+1) }

func (v SmokeValues) amongPods(third, fourth int) string {
	start := v.Pods.Addr().As4()
	return fmt.Sprintf("%d.%d.%d.%d", start[0], start[1], third, fourth)
}

// Smoke fills in one file of the smoke folder. Its blanks are written <% so %>,
// which leaves {{ this }} to cloud-init.
func Smoke(name string, values SmokeValues) ([]byte, error) {
	file, err := template.New(name).Delims("<%", "%>").
		Funcs(template.FuncMap{"quote": strconv.Quote, "flags": values.flags}).
		ParseFS(smokeFiles, "smoke/"+name, "smoke/*.tmpl")
	if err != nil {
		return nil, err
	}
	var text bytes.Buffer
	err = file.Execute(&text, values)
	return text.Bytes(), err
}
