package artifact

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Promise is something that the builder has set up in a node, and the name of the smoke check that looks at it.
// A disk is held only to those in its own record, so an earlier release's and an adopted one are held to none.
type Promise string

// The promises.
const (
	LinkAddresses  Promise = "link-addresses"
	NeighbourTable Promise = "neighbour-table"
	LockedMemory   Promise = "locked-memory"
	VolumeTags     Promise = "volume-tags"
)

// Promises returns those of a disk that this release builds.
func Promises() []Promise { return []Promise{LinkAddresses, NeighbourTable, LockedMemory, VolumeTags} }

// Proxy is what containerd pulls through.
type Proxy struct {
	HTTP    string   `json:"http,omitempty"`
	HTTPS   string   `json:"https,omitempty"`
	NoProxy []string `json:"no_proxy,omitempty"`
}

// Environment returns the variables as NAME=VALUE, or nothing if there is no proxy.
func (p Proxy) Environment() []string {
	all := []string{"HTTP_PROXY=" + p.HTTP, "HTTPS_PROXY=" + p.HTTPS, "NO_PROXY=" + strings.Join(p.NoProxy, ",")}
	return slices.DeleteFunc(all, func(variable string) bool { return strings.HasSuffix(variable, "=") })
}

// SiteCheck stands for one of the catalog's smoke_checks. The command itself may hold a secret.
type SiteCheck struct {
	Name   string `json:"name"`
	SHA256 string `json:"sha256"`
}

// Kubelet is the fields of KubeletConfiguration that a catalog can set, and one of our own.
type Kubelet struct {
	// AutoReserve has each node work out its SystemReserved from its size.
	AutoReserve bool `json:"autoReserve,omitempty"`

	SystemReserved                  map[string]string `json:"systemReserved,omitempty"`
	KubeReserved                    map[string]string `json:"kubeReserved,omitempty"`
	EvictionHard                    map[string]string `json:"evictionHard,omitempty"`
	MaxPods                         int               `json:"maxPods,omitempty"`
	PodPidsLimit                    int               `json:"podPidsLimit,omitempty"`
	ImageGCHighThresholdPercent     int               `json:"imageGCHighThresholdPercent,omitempty"`
	ImageGCLowThresholdPercent      int               `json:"imageGCLowThresholdPercent,omitempty"`
	ContainerLogMaxSize             string            `json:"containerLogMaxSize,omitempty"`
	ContainerLogMaxFiles            int               `json:"containerLogMaxFiles,omitempty"`
	SerializeImagePulls             *bool             `json:"serializeImagePulls,omitempty"`
	MaxParallelImagePulls           int               `json:"maxParallelImagePulls,omitempty"`
	ShutdownGracePeriod             string            `json:"shutdownGracePeriod,omitempty"`
	ShutdownGracePeriodCriticalPods string            `json:"shutdownGracePeriodCriticalPods,omitempty"`
	CPUManagerPolicy                string            `json:"cpuManagerPolicy,omitempty"`
	TopologyManagerPolicy           string            `json:"topologyManagerPolicy,omitempty"`
	SeccompDefault                  *bool             `json:"seccompDefault,omitempty"`
	AllowedUnsafeSysctls            []string          `json:"allowedUnsafeSysctls,omitempty"`
	FeatureGates                    map[string]bool   `json:"featureGates,omitempty"`
}

// Values returns each value that is set by its path, such as systemReserved.memory.
func (k Kubelet) Values() map[string]string {
	var fields map[string]json.RawMessage
	text, _ := json.Marshal(k) // plain data
	_ = json.Unmarshal(text, &fields)
	plain := strings.NewReplacer(`"`, "", "[", "", "]", "")
	values := map[string]string{}
	for name, field := range fields {
		var members map[string]json.RawMessage
		if json.Unmarshal(field, &members) != nil {
			values[name] = plain.Replace(string(field))
		}
		for key, member := range members {
			values[name+"."+key] = plain.Replace(string(member))
		}
	}
	return values
}

// IsZero reports whether nothing is set.
func (k Kubelet) IsZero() bool { return len(k.Values()) == 0 }

// DropIn is the file for the kubelet's --config-dir.
func (k Kubelet) DropIn() string {
	k.AutoReserve = false
	text, _ := json.MarshalIndent(struct { // plain data
		APIVersion string `json:"apiVersion"`
		Kind       string `json:"kind"`
		Kubelet
	}{"kubelet.config.k8s.io/v1beta1", "KubeletConfiguration", k}, "", "  ")
	return fmt.Sprintf("%s\n", text)
}

// Room is a part of a machine, in whole units.
type Room struct{ CPUs, MemoryMiB, DiskGiB int }

// Reserved is what the image's kubelet keeps from pods, and so what a small machine needs in addition.
func (img Image) Reserved() Room {
	if img.Settings == nil {
		return Room{}
	}
	k := img.Settings.Kubelet
	sum := func(resource, signal string, unit float64) int {
		all := Amount(k.SystemReserved[resource]) + Amount(k.KubeReserved[resource]) + Amount(k.EvictionHard[signal])
		return int(math.Ceil(all / unit))
	}
	room := Room{sum("cpu", "", 1), sum("memory", "memory.available", 1<<20),
		sum("ephemeral-storage", "nodefs.available", 1<<30)}
	if k.AutoReserve { // which takes less than this of a small machine
		room.CPUs, room.MemoryMiB = max(room.CPUs, 1), room.MemoryMiB+1024
	}
	return room
}

var units = map[string]float64{
	"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12,
	"Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40,
}

// Amount reads a quantity such as 500m or 1.5Gi. That of a percentage, or of any other text, is zero.
func Amount(quantity string) float64 {
	digits := strings.TrimRight(quantity, "mkKMGTi")
	if number, err := strconv.ParseFloat(digits, 64); err == nil && number > 0 && number < 1e15 {
		return number * units[quantity[len(digits):]]
	}
	return 0
}
