package actions

import (
	"os"
	"slices"
	"testing"

	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/manifests"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestEveryUbuntuIsScheduled(t *testing.T) {
	text, err := os.ReadFile("../../.github/workflows/ubuntu.yml")
	expect.OK(t, err)
	var workflow struct {
		Jobs struct {
			Smoke struct {
				Strategy struct {
					Matrix struct{ Variant, Firmware []string }
				}
			}
		}
	}
	expect.OK(t, yaml.Unmarshal(text, &workflow))
	c, err := catalog.Load("../ubuntu/versions.yaml")
	expect.OK(t, err)
	matrix := workflow.Jobs.Smoke.Strategy.Matrix
	expect.Equal(t, "the firmwares", matrix.Firmware, []string{"bios", "uefi"})
	expect.Equal(t, "the variants", slice.SortedSet(matrix.Variant), c.Series()[0].Variants)
	for _, system := range manifests.Systems() {
		for _, storage := range [][]string{nil, slice.SortedSet(manifests.StorageNames())} {
			built := func(img catalog.Image) bool { return img.OS == system.Name && slices.Equal(img.Storage, storage) }
			if system.Distro == "ubuntu" && !slices.ContainsFunc(c.Images(), built) {
				t.Errorf("no variant has %s with the storage %v", system.Name, storage)
			}
		}
	}
}
