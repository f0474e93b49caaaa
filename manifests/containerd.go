package manifests

import (
	_ "embed"
	"slices"
	"sync"

	"gopkg.in/yaml.v3"
)

//go:embed containerd.yaml
var containerdYAML []byte

var containerdSupport = sync.OnceValue(func() (table map[string][]string) {
	if err := yaml.Unmarshal(containerdYAML, &table); err != nil {
		panic(err) // the file is compiled in, and a test reads it
	}
	return table
})

// LowestContainerd returns the lowest release of each containerd line that its makers
// recommend for a Kubernetes series, oldest first, or nothing if the series is unknown.
func LowestContainerd(series string) []string { return slices.Clone(containerdSupport()[series]) }
