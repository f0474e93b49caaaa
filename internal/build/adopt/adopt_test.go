package adopt

import (
	"archive/tar"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/nodekiln/nodekiln/internal/build/imagestore"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/oci"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
	"github.com/nodekiln/nodekiln/test/need"
)

const status = "var/lib/dpkg/status"

func dpkg(kubeadm, kubelet string) string {
	return "Package: kubeadm\nStatus: hold ok installed\nVersion: " + kubeadm + "\n\nPackage: kubelet\nStatus: install ok installed\nVersion: " + kubelet + "\n"
}

// nodeDisk is a raw disk with Ubuntu and Kubernetes 1.34.3, but for the changes. No content takes a file away.
func nodeDisk(t *testing.T, changes map[string]string, more ...func(*ext4.Editor)) string {
	t.Helper()
	need.Programs(t, "mke2fs", "debugfs", "qemu-img", "sfdisk")
	files := map[string]string{
		"etc/os-release": "ID=ubuntu\nVERSION_ID=\"24.04\"\n", "usr/bin/kubeadm": "x", "usr/bin/kubelet": "x", status: dpkg("1.34.3-1.1", "1.34.3-1.1"),
	}
	for name, content := range changes {
		files[name] = content
	}
	fs := ext4.FS{Path: filepath.Join(t.TempDir(), "node.img"), Time: time.Unix(1e9, 0), Work: t.TempDir()}
	expect.OK(t, fs.Create(t.Context(), 16<<20, "test", "11111111-2222-3333-4444-555555555555"))
	editor, err := fs.Edit(t.Context())
	expect.OK(t, err)
	for name, content := range files {
		if content != "" {
			expect.OK(t, editor.Add(&tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o755, Size: int64(len(content))}, strings.NewReader(content)))
		}
	}
	for _, add := range more {
		add(editor)
	}
	expect.OK(t, editor.Close())
	return fs.Path
}

// released links a program as Kubernetes links its releases.
func released(t *testing.T, version string) string {
	t.Helper()
	need.Programs(t, "go")
	dir := t.TempDir()
	source := "package main\nvar version, other = \"v0.0.0-master\", \"3.6.4\"\nfunc main() { println(version, other); other = version }\n"
	expect.OK(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(source), 0o600))
	cmd := exec.CommandContext(t.Context(), "go", "build", "-trimpath", "-ldflags", "-s -w -X main.other=3.6.5 -X main.version="+version, "-o", "program", "main.go")
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOOS=linux", "GOARCH=amd64", "CGO_ENABLED=0", "GOFLAGS=")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	program, err := os.ReadFile(filepath.Join(dir, "program"))
	expect.OK(t, err)
	return string(program)
}

func TestAProgramsOwnVersionGoesBeforeItsPackages(t *testing.T) {
	program := released(t, "v1.35.1+vendor.2")
	disk, err := Read(t.Context(), nodeDisk(t, map[string]string{"usr/bin/kubeadm": program, "usr/local/bin/kubelet": program, "usr/local/sbin/runc": "x"}), t.TempDir())
	expect.OK(t, err)
	expect.Equal(t, "identity", disk.Name("default")+" "+disk.Name("gpu"), "ubuntu-2404-kube-v1.35.1 ubuntu-2404-kube-gpu-v1.35.1")
	expect.Equal(t, "components", len(disk.inputs.Components), 2)
	expect.Equal(t, "the kubelet", disk.inputs.Components[1].Version, "1.35.1+vendor.2")

	const atMachine, aarch64 = 18, "\xb7"
	_, err = Read(t.Context(), nodeDisk(t, map[string]string{"usr/bin/kubeadm": program[:atMachine] + aarch64 + program[atMachine+1:]}), t.TempDir())
	expect.Error(t, err, "/usr/bin/kubeadm", "AARCH64")
}

func TestRefusals(t *testing.T) {
	for want, c := range map[string]struct {
		files map[string]string
		want  artifact.Identity
	}{
		`says "flatcar-4152"`:               {files: map[string]string{"etc/os-release": "ID=flatcar\nVERSION_ID=4152"}},
		"it has no kubelet":                 {files: map[string]string{"usr/bin/kubelet": ""}},
		"neither /usr/local/bin/kubelet":    {files: map[string]string{"usr/local/bin/kubelet": "#!/bin/sh"}},
		"kubeadm 1.34.3 but kubelet 1.33.4": {files: map[string]string{status: dpkg("1.34.3-1.1", "1.33.4-1.1")}},
		"only final releases":               {files: map[string]string{status: dpkg("1.35.0~rc.1-1.1", "1.35.0~rc.1-1.1")}},
		"Kubernetes 1.26 is too old":        {files: map[string]string{status: dpkg("1.26.9-00", "1.26.9-00")}},
		"must have Kubernetes 1.34.2":       {want: artifact.Identity{Kubernetes: "v1.34.2"}},
		"1.34.3 on debian-13":               {want: artifact.Identity{OS: "debian-13"}},
		"the name node-v1.33.0 says":        {want: artifact.Identity{Name: "node-v1.33.0"}},
		"cannot name an image":              {want: artifact.Identity{Name: "../node"}},
	} {
		out := filepath.Join(t.TempDir(), "out")
		_, _, err := Adopt(t.Context(), nodeDisk(t, c.files), out, Options{Cache: t.TempDir(), Want: c.want})
		expect.Error(t, err, want)
		if _, err := os.Stat(out); err == nil {
			t.Errorf("%s: a refusal wrote %s", want, out)
		}
	}
}

func TestEvidenceLastsAsLongAsTheBytes(t *testing.T) {
	file, out, o := nodeDisk(t, nil), t.TempDir(), Options{Cache: t.TempDir(), BuiltBy: "image-builder"}
	dir := artifact.In(out, "ubuntu-2404-kube-v1.34.3")
	// adopt reports whether anything changed, and whether the smoke record of before is still there.
	adopt := func(file string) (record artifact.Image, outcome [2]bool) {
		t.Helper()
		record, changed, err := Adopt(t.Context(), file, out, o)
		expect.OK(t, err)
		expect.OK(t, dir.CheckDisk(t.Context(), record))
		_, gone := os.Stat(dir.File(artifact.SmokeFile))
		expect.OK(t, os.WriteFile(dir.File(artifact.SmokeFile), nil, 0o600))
		return record, [2]bool{changed, gone == nil}
	}
	first, _ := adopt(file)
	sum, err := artifact.HashFile(t.Context(), file)
	expect.OK(t, err)
	expect.Equal(t, "the digest", first.SHA256, sum)
	expect.Equal(t, "suites", first.Suites, []string{"base", "external-cloud"})
	provenance, err := os.ReadFile(dir.File(artifact.ProvenanceFile))
	expect.OK(t, err)
	if text := string(provenance); !strings.Contains(text, "/adopt/v1") || !strings.Contains(text, `"built_by": "image-builder"`) || strings.Count(text, `"sha256"`) != 1 {
		t.Errorf("the provenance claims other than an adoption of one file:\n%s", text)
	}

	o.Builder.Version = "later"
	_, got := adopt(dir.Disk(first))
	expect.Equal(t, "again, from its own folder", got, [2]bool{false, true})
	o.Glance.Tags = []string{"new"}
	_, got = adopt(file)
	expect.Equal(t, "with a tag", got, [2]bool{true, true})
	o.Allow = []string{"/root/.ssh"}
	_, got = adopt(dir.Disk(first))
	expect.Equal(t, "with an easier inspection", got, [2]bool{true, false})
	other := nodeDisk(t, map[string]string{"etc/motd": "other"})
	record, got := adopt(other)
	expect.Equal(t, "other bytes", got, [2]bool{true, false})

	record.Adopted = nil
	expect.OK(t, artifact.WriteJSON(dir.File(artifact.ImageFile), record))
	_, _, err = Adopt(t.Context(), file, out, o)
	expect.Error(t, err, "built from the catalog", "--replace")
	o.Replace = true
	_, got = adopt(file)
	expect.Equal(t, "in place of a build", got, [2]bool{true, false})
}

func TestADiskThatIsStillBeingWrittenIsRefused(t *testing.T) {
	file, out := nodeDisk(t, nil), t.TempDir()
	disk, err := Read(t.Context(), file, t.TempDir())
	expect.OK(t, err)
	expect.OK(t, os.Chtimes(file, time.Time{}, time.Now().Add(time.Hour)))
	_, _, err = disk.Adopt(t.Context(), out, Options{})
	expect.Error(t, err, "changed while it was being read")
	left, _ := filepath.Glob(filepath.Join(out, "*", "*"))
	expect.Equal(t, "files left", left, nil)
}

func TestPrePulledImagesNameTheRepository(t *testing.T) {
	const ref = "mirror.example/k8s/kube-apiserver:v1.34.3"
	fetched := oci.Set{Paths: map[string]string{}}
	blob := func(content string) v1.Descriptor {
		file, err := artifact.DigestsOf(strings.NewReader(content))
		expect.OK(t, err)
		fetched.Paths[file.SHA256] = filepath.Join(t.TempDir(), "blob")
		expect.OK(t, os.WriteFile(fetched.Paths[file.SHA256], []byte(content), 0o600))
		return v1.Descriptor{Digest: v1.Hash{Algorithm: "sha256", Hex: file.SHA256}, Size: file.Size}
	}
	manifest, layer := blob(`{"schemaVersion": 2}`), blob(strings.Repeat("\x00", 1024))
	config := blob(`{"rootfs": {"diff_ids": ["sha256:` + layer.Digest.Hex + `"]}}`)
	fetched.Images = []oci.Image{{Ref: ref, Target: manifest, Manifest: manifest, Config: config, Layers: []v1.Descriptor{layer}}}
	file := nodeDisk(t, nil, func(e *ext4.Editor) {
		options := imagestore.Options{Date: time.Unix(1e9, 0), Work: t.TempDir(), Packs: madeup.Packs(t, fetched.Paths)}
		expect.OK(t, imagestore.Write(t.Context(), e, fetched.Images, options))
	})
	record, _, err := Adopt(t.Context(), file, t.TempDir(), Options{Cache: t.TempDir(), ImageRepository: "other.example"})
	expect.OK(t, err)
	expect.Equal(t, "images", record.Inputs.Images, []artifact.ContainerImage{{Ref: ref, Digest: "sha256:" + manifest.Digest.Hex}})
	expect.Equal(t, "repository", record.Inputs.ImageRepository, "mirror.example/k8s")
}

func TestOnlyUEFIIsToldToNova(t *testing.T) {
	disk, err := Read(t.Context(), nodeDisk(t, nil), t.TempDir())
	expect.OK(t, err)
	for firmware, want := range map[string]string{"": "", "bios": "", "uefi": "uefi"} {
		disk.onlyFirmware = firmware
		record, err := disk.record(Options{})
		expect.OK(t, err)
		expect.Equal(t, firmware, record.Glance.Properties["hw_firmware_type"], want)
		for _, told := range []string{"bios", "uefi"} {
			_, err := disk.record(Options{Glance: artifact.Glance{Properties: map[string]string{"hw_firmware_type": told}}})
			expect.Equal(t, "refused, if only "+firmware+" and told "+told, err != nil, firmware != "" && firmware != told)
		}
	}
}
