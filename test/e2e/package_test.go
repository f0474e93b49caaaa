//go:build e2e && full

package e2e

import (
	"debug/elf"
	"debug/macho"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/lab"
	"github.com/nodekiln/nodekiln/test/need"
)

// shipped returns the one file of `make package` that matches.
func (s *site) shipped(pattern string) string {
	s.Helper()
	dist, err := filepath.Abs("../../dist")
	s.check(err)
	files, _ := filepath.Glob(filepath.Join(dist, pattern))
	if len(files) != 1 {
		s.Fatalf("%s has %v for %s; run `make package`", dist, files, pattern)
	}
	return files[0]
}

// The package is unpacked and not installed, which would change the machine.
func TestPackageReleasesAnImage(t *testing.T) {
	s := newSite(t, lab.Catalog)
	deb := s.shipped("nodekiln_*_amd64.deb")
	s.tool("dpkg-deb", "--extract", deb, "root")
	s.program = s.path("root/usr/bin/nodekiln")
	program, err := elf.Open(s.program)
	s.check(err)
	defer program.Close()
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		t.Error("the program is not static")
	}
	s.tool("apt-get", "install", "--simulate", deb)
	s.contains("the dependencies", s.tool("dpkg-deb", "--field", deb, "Depends"), "mmdebstrap", "mount", "qemu-system-x86")
	s.contains("the version", s.run("--version").stdout, "version v")
	s.contains("the completions", s.read("root/usr/share/bash-completion/completions/nodekiln"), "__start_nodekiln")

	s.useCloud()
	s.run("keygen")
	s.run("release", "1.34.3", "--cloud", "member")
	if found := s.listed("member", image); len(found) != 1 {
		t.Errorf("a driver finds %+v", found)
	}
}

func TestPackageForMacOS(t *testing.T) {
	s := newSite(t, "")
	for arch, cpu := range map[string]macho.Cpu{"amd64": macho.CpuAmd64, "arm64": macho.CpuArm64} {
		s.tool("tar", "-xf", s.shipped("nodekiln_*_darwin_"+arch+".tar.gz"), "nodekiln")
		program, err := macho.Open(s.path("nodekiln"))
		s.check(err)
		if program.Close(); program.Cpu != cpu {
			t.Errorf("the program for %s is for %s", arch, program.Cpu)
		}
	}
}

func TestPackageOfThePluginIsNamedAsPackerNamesIt(t *testing.T) {
	need.Programs(t, "packer", "unzip")
	s := newSite(t, "")
	s.env = append(s.env, "CHECKPOINT_DISABLE=1", "PACKER_PLUGIN_PATH="+s.path("plugins"))
	archive := s.shipped("packer-plugin-nodekiln_*.zip")
	name := strings.TrimSuffix(filepath.Base(archive), ".zip")
	s.tool("unzip", archive)
	s.tool("packer", "plugins", "install", "--path", name, "github.com/nodekiln/nodekiln")
	s.contains("Packer's plugins", s.tool("packer", "plugins", "installed"), name)
}

// The image is unpacked, and entered in namespaces as a privileged container's would be, with the host's network.
func TestPackageAsAContainerReleasesAnImage(t *testing.T) {
	s := newSite(t, lab.Catalog)
	s.check(os.Mkdir(s.path("layout"), 0o755))
	s.tool("tar", "-xf", s.shipped("nodekiln_*_amd64.oci.tar"), "-C", "layout")
	s.tool("umoci", "unpack", "--image", "layout:latest", "bundle")
	config := decode[struct{ Process struct{ Env []string } }](s, s.read("bundle/config.json"))
	clouds, err := os.ReadFile(releaseCloud.Get(t).CloudsYAML)
	s.check(err)
	s.write("bundle/rootfs/site/clouds.yaml", string(clouds))
	s.write("bundle/rootfs/site/versions.yaml", strings.Replace(catalogWith("variants: [container]"), "series:", "variants: {container: {tags: [container]}}\nseries:", 1))
	s.env = slices.Concat(s.env, config.Process.Env, []string{"NODEKILN_CACHE="})
	s.prefix = []string{"unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", `mount --bind "$0" "$0"; cd "$0"
mount -t proc proc proc; mount --rbind /dev dev; mount --rbind /sys sys
pivot_root . mnt; umount -l /mnt; cd /site; exec "$@"`, s.path("bundle/rootfs")}
	for _, tool := range [][]string{{"grype", "--version"}, {"helm", "version"}, {"git", "version"}, {"ssh", "-V"}} {
		s.program = tool[0]
		s.run(tool[1])
	}
	s.program = "nodekiln"
	s.run("keygen")
	s.run("release", "--cloud", "member")
	if found := s.listed("member", "debian-13-kube-container-v1.34.3"); len(found) != 1 {
		t.Errorf("a driver finds %+v", found)
	}
	s.check(os.RemoveAll(s.path("bundle/rootfs/site/out")))
	expect.Equal(t, "on a fresh clone, the stages", s.results(s.run("release", "--cloud", "member", "--json")),
		"name=unchanged build=unchanged smoke=unchanged sign=unchanged publish=unchanged promote=unchanged")
}
