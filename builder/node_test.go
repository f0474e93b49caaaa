package builder

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/manifests"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
)

func TestAddArchive(t *testing.T) {
	root := newRoot(t, newJob(t))
	add := func(entries ...entry) error {
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		_, err := w.Write(tarOf(t, entries...))
		expect.OK(t, err)
		expect.OK(t, w.Close())
		return edit(t.Context(), root, func(editor *ext4.Editor) error {
			sum := artifact.Hash(packed.Bytes())
			packs := madeup.Packs(t, map[string]string{sum: saved(t, packed.String())})
			return component{"cni", "opt/cni/bin", "loopback"}.addArchive(t.Context(), editor, packs, sum)
		})
	}
	loopback, hard := file("./bin/loopback", []byte("program")), symlink("hard", "loopback")
	loopback.Mode, loopback.Uid, hard.Typeflag = 0o4777, 1001, tar.TypeLink
	expect.Error(t, add(loopback, file("../../etc/passwd", nil)), "escapes")
	expect.Error(t, add(loopback, file("/etc/passwd", nil)), "escapes")
	expect.Error(t, add(loopback, symlink("bin", "/etc")), "is a link")
	expect.Error(t, add(loopback, hard), "is a link")
	expect.Error(t, add(file("bridge", nil)), "no program called loopback")

	expect.OK(t, add(directory("./"), loopback, file("LICENSE", nil)))
	var got []string
	expect.OK(t, root.Walk(t.Context(), func(h *tar.Header, _ io.Reader) error {
		if h.Typeflag != tar.TypeDir {
			got = append(got, fmt.Sprintf("%s %o %d", h.Name, h.Mode, h.Uid))
		}
		return nil
	}))
	expect.Equal(t, "files", strings.Join(got, ", "), "./opt/cni/bin/LICENSE 644 0, ./opt/cni/bin/loopback 755 0")
}

func configured(t *testing.T, r *recipe, components ...artifact.Component) map[string]string {
	t.Helper()
	entries := r.configuration(r.nodeData(components))
	files := map[string]string{}
	for _, e := range entries {
		files[e.Name] = string(e.content)
	}
	return files
}

func tomlValue(t *testing.T, text string, keys ...string) (value any) {
	t.Helper()
	expect.OK(t, toml.Unmarshal([]byte(text), &value))
	for _, key := range keys {
		table, _ := value.(map[string]any)
		value = table[key]
	}
	return value
}

func TestContainerdConfiguration(t *testing.T) {
	for _, c := range []struct{ setting, packaged, binDir string }{
		{"1.7.30", "", ""}, {"2.3.2", "", ""}, {catalog.Distro, "1:1.7.24~ds1-6", "bin_dir"}, {catalog.Distro, "2.1.3-0ubuntu1", "bin_dirs"},
	} {
		t.Run(c.setting+c.packaged, func(t *testing.T) {
			r, program := recipeOf(t, plainImage()), "/usr/bin/containerd"
			if r.Containerd = c.setting; c.setting != catalog.Distro {
				r.inputs.Downloads, program = []lock.Download{{Name: "containerd", Version: c.setting}}, "/usr/local/bin/containerd"
			}
			files := configured(t, r, r.listComponents([]artifact.Package{{Name: "containerd", Version: c.packaged}})...)
			text := files["etc/containerd/config.toml"]
			plugin := func(keys ...string) any { return tomlValue(t, text, append([]string{"plugins"}, keys...)...) }

			version, runtime, images := int64(3), "io.containerd.cri.v1.runtime", "io.containerd.cri.v1.images"
			pause := plugin(images, "pinned_images", "sandbox")
			if strings.Contains(c.setting+c.packaged, "1.7.") {
				version, runtime, images = 2, "io.containerd.grpc.v1.cri", "io.containerd.grpc.v1.cri"
				pause = plugin(images, "sandbox_image")
			}
			expect.Equal[any](t, "version", tomlValue(t, text, "version"), version)
			expect.Equal[any](t, "pause", pause, r.inputs.Pause)
			expect.Equal[any](t, "mirrors", plugin(images, "registry", "config_path"), "/etc/containerd/certs.d")
			expect.Equal[any](t, "cgroups", plugin(runtime, "containerd", "runtimes", "runc", "options", "SystemdCgroup"), true)
			expect.Equal(t, "has a CNI folder", plugin(runtime, "cni", c.binDir) != nil, c.binDir != "")
			contains(t, files["usr/local/lib/systemd/system/containerd.service"], "\nExecStart="+program+"\n")
		})
	}
}

func TestRegistryMirrors(t *testing.T) {
	const plain, project = "https://mirror.example.org", "https://harbor.example.org/v2/hub"
	text := string(registryHosts("docker.io", []string{plain, project}).content)
	expect.Equal[any](t, plain, tomlValue(t, text, "host", plain, "override_path"), nil)
	expect.Equal[any](t, project, tomlValue(t, text, "host", project, "override_path"), true)
	expect.Equal(t, "in order", strings.HasPrefix(text, `[host."`+plain), true)
}

func TestEverySystemGetsItsOwnFiles(t *testing.T) {
	for _, system := range manifests.Systems() {
		img := plainImage()
		img.OS, img.KernelArgs, img.Modules, img.Sysctls = system.Name, []string{"quiet"}, []string{"nvme_tcp"}, map[string]string{"vm.swappiness": "1"}
		files := configured(t, recipeOf(t, img))
		contains(t, files["etc/apt/sources.list.d/"+system.Distro+".sources"], "Suites: "+system.Codename, "-security", "Signed-By: /usr/share/keyrings/"+system.Distro)
		contains(t, files["etc/nodekiln-release"], "\nOS="+system.Name+"\n", "\nKUBERNETES=1.34.3\n")
		contains(t, files["etc/default/grub.d/99_nodekiln.cfg"], `console=ttyS0,115200 quiet"`)
		contains(t, files["etc/modules-load.d/kubernetes.conf"], "br_netfilter\nnvme_tcp\n")
		contains(t, files["etc/sysctl.d/95-nodekiln.conf"], "vm.swappiness = 1\n")
		contains(t, files["etc/cloud/cloud.cfg.d/zz_nodekiln.cfg"], "[ ConfigDrive, OpenStack ]")
		_, grubCloud := files["etc/grub.d/enable_cloud"]
		expect.Equal(t, system.Name+" uses grub-cloud", grubCloud, system.Distro == "debian")
	}
}

func TestCPUGuard(t *testing.T) {
	const guard = "usr/local/sbin/nodekiln-check-cpu"
	img := plainImage()
	expect.Equal(t, "the lowest baseline's guard", configured(t, recipeOf(t, img))[guard], "")

	img.CPU = "x86-64-v3"
	script := configured(t, recipeOf(t, img))[guard]
	on := func(flags string) (string, error) {
		cpuinfo := saved(t, "processor\t: 0\nflags\t\t: "+flags+"\nbugs\t\t: avx\n")
		out, err := host.Output(t.Context(), host.Command(t.Context(), "sh", "-c", strings.Replace(script, "/proc/cpuinfo", `"$0"`, 1), cpuinfo))
		return string(out), err
	}
	flags := strings.Join(manifests.CPU(img.CPU).Flags, " ")
	_, err := on(flags)
	expect.OK(t, err)
	out, err := on(strings.Replace(flags, " avx ", " ", 1)) // avx2 stays, and must not count for it
	expect.Error(t, err, "exit status 1")
	contains(t, out, "this CPU lacks avx, which", img.CPU)
}

func TestEveryNodeFileRenders(t *testing.T) {
	folders, err := manifests.Node.ReadDir("node")
	expect.OK(t, err)
	for _, folder := range folders {
		expect.Equal(t, folder.Name()+" has files", len(render(folder.Name(), recipeOf(t, plainImage()).nodeData(nil))) > 0, true)
	}
}
