package manifests

import (
	"slices"
	"testing"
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
