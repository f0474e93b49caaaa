package manifests

import (
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/base/slice"
)

func TestAFurtherKernelOrTimeServiceReplacesOurs(t *testing.T) {
	system, err := System("debian-13")
	if err != nil {
		t.Fatal(err)
	}
	for further, ours := range map[string]string{"linux-image-amd64": "linux-image-cloud-amd64", "chrony=4.6": "systemd-timesyncd"} {
		if got := system.With([]string{further}); slices.Contains(got, ours) || len(got) != len(system.Packages) {
			t.Errorf("with %s: %v", further, got)
		}
		if !slices.Contains(system.With([]string{"jq"}), ours) {
			t.Errorf("jq has replaced %s", ours)
		}
	}
}

func TestStorageBringsItsPackagesAndKernel(t *testing.T) {
	for _, c := range []struct{ os, further, storage, want string }{
		{"debian-13", "jq", "lvm", "jq lvm2 thin-provisioning-tools"},
		{"debian-13", "open-iscsi=2", "iscsi", "open-iscsi=2"},
		{"ubuntu-24.04", "jq", "nfs", "jq nfs-common"},
		{"ubuntu-24.04", "jq", "nvme", "jq linux-image-generic nvme-cli"},
		{"ubuntu-22.04", "linux-image-generic-hwe-22.04", "nvme", "linux-image-generic-hwe-22.04 nvme-cli"},
		{"ubuntu-26.04", "jq", "nvme", "jq nvme-cli"},
	} {
		system, err := System(c.os)
		if err != nil {
			t.Fatal(err)
		}
		all := system.With([]string{c.further}, c.storage)
		kernels := slice.Filter(all, func(name string) bool { return strings.HasPrefix(name, "linux-image-") })
		if got := strings.Join(slice.SortedSet(slice.Without(all, system.Packages)), " "); got != c.want || len(kernels) != 1 {
			t.Errorf("%v gave %s, with the kernels %v", c, got, kernels)
		}
	}
}
