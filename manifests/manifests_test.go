package manifests

import (
	"slices"
	"strings"
	"testing"

	"github.com/Masterminds/semver/v3"
)

func TestSystemsAreWhole(t *testing.T) {
	for _, name := range []string{"debian-12", "debian-13", "ubuntu-22.04", "ubuntu-24.04"} {
		s, err := System(name)
		if err != nil {
			t.Fatal(err)
		}
		for what, ok := range map[string]bool{
			"its os-release": s.Distro+"-"+s.Release == name,
			"a user":         s.User != "",
			"a keyring":      s.Keyring.Path != "" && s.Keyring.Package != "",
			"loaders":        len(s.EFI.Shim) > 0 && s.EFI.GRUB != "",
			"cloud-init":     slices.Contains(s.Packages, "cloud-init"),
			"a kernel":       slices.ContainsFunc(s.Packages, func(p string) bool { return strings.HasPrefix(p, "linux-image-") }),
			"security fixes": slices.ContainsFunc(s.Archives, func(a Archive) bool { return slices.Contains(a.Suites, s.Codename+"-security") }),
		} {
			if !ok {
				t.Errorf("%s lacks %s", name, what)
			}
		}
	}
	if _, err := System("debian"); err == nil {
		t.Error("an unknown system was found")
	}
}

func TestEachBaselineHasAllOfTheOneBelow(t *testing.T) {
	levels := Baselines()
	for i, level := range levels[1:] {
		below := levels[i]
		if len(level.Flags) <= len(below.Flags) || !slices.Equal(level.Flags[:len(below.Flags)], below.Flags) ||
			!slices.Equal(level.Traits[:len(below.Traits)], below.Traits) || CPU(level.Name).Name != level.Name {
			t.Errorf("%v does not extend %v", level, below)
		}
	}
}

func TestContainerdTableIsInOrder(t *testing.T) {
	if len(LowestContainerd("1.34")) == 0 || LowestContainerd("0.1") != nil {
		t.Error("a series is looked up wrongly")
	}
	for series, versions := range containerdSupport() {
		if !slices.IsSortedFunc(versions, func(a, b string) int { return semver.MustParse(a).Compare(semver.MustParse(b)) }) {
			t.Errorf("%s: %v", series, versions)
		}
	}
}
