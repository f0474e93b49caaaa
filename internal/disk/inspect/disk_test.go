package inspect

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/nodekiln/nodekiln/internal/base/finding"
	"github.com/nodekiln/nodekiln/internal/build/imagestore"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/oci"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
)

func inspected(t *testing.T, disk, cpu string, own []string, allow ...string) Report {
	t.Helper()
	img := artifact.Image{Identity: artifact.Identity{CPU: cpu}}
	for _, name := range own {
		img.Inputs.Local = append(img.Inputs.Local, artifact.LocalFile{Name: name})
	}
	report, err := Disk(t.Context(), disk, t.TempDir(), img, allow)
	expect.OK(t, err)
	return report
}

func subjects(list finding.List) (found []string) {
	for _, f := range list {
		found = append(found, string(f.Severity)+" "+f.Subject)
	}
	return found
}

func TestACleanDiskOfAnotherBuilder(t *testing.T) {
	disk := diskOf(t, nil, "etc/machine-id=uninitialized\n", "var/lib/dbus/machine-id->/etc/machine-id", "etc/hostname=localhost.localdomain\n",
		"var/log/wtmp", "var/log/apt/", "var/log/README->../../usr/share/doc/README", "root/.ssh/authorized_keys", "var/lib/apt/lists/lock",
		"var/lib/cloud/instances/", "var/lib/cloud/scripts/per-boot/tune=#!/bin/sh", "etc/iscsi/initiatorname.iscsi=GenerateName=yes\n",
		"etc/cloud/cloud.cfg=datasource_list: [NoCloud]", "etc/cloud/cloud.cfg.d/90_dpkg.cfg=datasource_list: [ NoCloud, OpenStack, None ]",
		"etc/shadow=root:*:1::\nbuilder:!$6$x:1::\n", "etc/sudoers=root ALL=(ALL) ALL\n# builder ALL=(ALL) ALL\n",
		`etc/apt/apt.conf.d/90proxy=// Acquire::http::Proxy "http://proxy";`, "usr/sbin/sshd=x", "etc/systemd/system/sockets.target.wants/ssh.socket->x",
		"etc/systemd/system/timers.target.wants/apt-daily.timer->x", "etc/systemd/system/apt-daily.timer->/dev/null")
	expect.Equal(t, "leftovers", subjects(inspected(t, disk, "x86-64-v1", nil).Leftovers), nil)
}

func TestLeftovers(t *testing.T) {
	for _, c := range []struct {
		entry    string
		severity finding.Severity
		says     string
		always   bool // even if the catalog adds it
	}{
		{"etc/ssh/ssh_host_ed25519_key=k", finding.Error, "host key", true},
		{"etc/machine-id=0123456789abcdef0123456789abcdef\n", finding.Error, "machine ID", true},
		{"var/lib/dbus/machine-id=0123456789abcdef0123456789abcdef\n", finding.Error, "machine ID", true},
		{"etc/cloud/cloud-init.disabled", finding.Error, "cloud-init", true},
		{"var/lib/cloud/instances/i-1/sem/config_ssh", finding.Error, "cloud-init", true},
		{"etc/cloud/ds-identify.cfg=policy: enabled", finding.Error, "cloud-init", false},
		{"etc/cloud/cloud.cfg.d/99-installer.cfg=a: b", finding.Error, "cloud-init", false},
		{"etc/cloud/cloud.cfg.d/99_pin.cfg=datasource_list: [None]", finding.Error, "cloud-init", false},
		{"home/ubuntu/.ssh/authorized_keys=ssh-ed25519 k", finding.Error, "log in", false},
		{"etc/sudoers.d/90-cloud-init-users=builder ALL=(ALL) ALL", finding.Error, "sudo rule", false},
		{"etc/sudoers.d/packer=packer ALL=(ALL) ALL", finding.Error, "packer has a sudo rule", false},
		{"etc/shadow=builder:$6$x:1::", finding.Error, "password", false},
		{"etc/hostname=packer-1", finding.Warning, "packer-1", false},
		{`etc/apt/apt.conf.d/90proxy=Acquire::http::Proxy "http://u:` + expect.Secret + `@proxy";`, finding.Warning, "proxy", false},
		{`etc/systemd/system/containerd.service.d/http-proxy.conf=Environment="HTTP_PROXY=http://proxy"`, finding.Warning, "proxy", false},
		{"etc/netplan/50-cloud-init.yaml=network:", finding.Warning, "network", false},
		{"etc/iscsi/initiatorname.iscsi=InitiatorName=iqn.1", finding.Warning, "identity", false},
		{"var/log/cloud-init.log=x", finding.Warning, "logs", false},
		{"etc/systemd/system/timers.target.wants/apt-daily.timer->x", finding.Warning, "dpkg's lock", false},
		{"usr/sbin/sshd=x", finding.Warning, "not enabled", false},
		{"var/lib/dpkg/status=Package: a\nStatus: hold ok installed\n", finding.Warning, "held", false},
	} {
		h, _ := entry(c.entry)
		name, fs := "/"+h.Name, filesOf(c.entry)
		found := leftovers(fs, nil)
		if !slices.Equal(subjects(found), []string{string(c.severity) + " " + name}) ||
			!strings.Contains(found[0].Problem, c.says) || found[0].Fix == "" || strings.Contains(found[0].String(), expect.Secret) {
			t.Errorf("%s: got %v", name, found)
		}
		expect.Equal(t, name+" from the catalog is reported", len(leftovers(fs, []artifact.LocalFile{{Name: name}})) > 0, c.always)
	}
}

func TestLeftoversOfAKindAreOneFinding(t *testing.T) {
	disk := diskOf(t, nil, "tmp/a=x", "tmp/b=>tmp/a", "tmp/c/d=x", "tmp/own=x", "var/lib/cloud/instance->instances/i-1")
	expect.Equal(t, "leftovers", subjects(inspected(t, disk, "x86-64-v1", []string{"/tmp/own"}).Leftovers),
		[]string{"error /var/lib/cloud/instance", "warning /tmp/a and 2 more"})
}

func TestNamesOnADiskCannotSteerTheTerminal(t *testing.T) {
	report := inspected(t, diskOf(t, nil, "tmp/\x1b[2J="+program(avx512)), "x86-64-v1", nil)
	found := slices.Concat(report.Leftovers, report.Programs)
	expect.Equal(t, "findings", subjects(found), []string{`warning "/tmp/\x1b[2J"`, `error "/tmp/\x1b[2J"`})
	for _, f := range found {
		if strings.Contains(f.String(), "\x1b") {
			t.Errorf("got %q", f)
		}
	}
}

func sampleFetched(t *testing.T) oci.Set {
	t.Helper()
	img, fetched := sampleImage(t), oci.Set{Paths: map[string]string{}}
	blob := func(content []byte, err error) v1.Descriptor {
		expect.OK(t, err)
		b := v1.Descriptor{Digest: v1.Hash{Algorithm: "sha256", Hex: artifact.Hash(content)}, Size: int64(len(content))}
		fetched.Paths[b.Digest.Hex] = saved(t, content)
		return b
	}
	var image oci.Image
	image.Ref, image.Manifest, image.Config = sampleRef, blob(img.RawManifest()), blob(img.RawConfigFile())
	image.Target = image.Manifest
	layers, err := img.Layers()
	expect.OK(t, err)
	for _, l := range layers {
		r, err := l.Compressed()
		expect.OK(t, err)
		image.Layers = append(image.Layers, blob(io.ReadAll(r)))
	}
	fetched.Images = []oci.Image{image}
	return fetched
}

// prePull adds images as the builder would.
func prePull(t *testing.T, fetched oci.Set, unpackedOnly ...string) func(*ext4.Editor) {
	o := imagestore.Options{Date: time.Unix(1e9, 0), Work: t.TempDir(), UnpackedOnly: unpackedOnly, Packs: madeup.Packs(t, fetched.Paths)}
	return func(e *ext4.Editor) { expect.OK(t, imagestore.Write(t.Context(), e, fetched.Images, o)) }
}

func TestProgramsOnADisk(t *testing.T) {
	disk := diskOf(t, prePull(t, sampleFetched(t), sampleRef),
		"opt/vendor/bin/fast="+program(avx512), "usr/bin/fast=>opt/vendor/bin/fast", "usr/bin/plain="+program(nop), "usr/bin/cut="+program(nop)[:70])
	kept, second := "/bin/kept in "+sampleRef, "/bin/second in "+sampleRef

	report := inspected(t, disk, "x86-64-v3", nil)
	expect.Equal(t, "programs", subjects(report.Programs), []string{"error /opt/vendor/bin/fast", "error " + kept, "error " + second})
	expect.Equal(t, "looked", report.Looked, 7)
	expect.Equal(t, "leftovers", subjects(report.Leftovers), nil)
	for _, part := range []string{"needs x86-64-v4", "vpxorq", "cpu_allow"} {
		if !strings.Contains(report.Programs[1].String(), part) {
			t.Errorf("%q is not in %s", part, report.Programs[1])
		}
	}
	for _, pattern := range []string{"/opt/vendor/*", "/opt/vendor", "/usr/bin/fast"} {
		expect.Equal(t, pattern, subjects(inspected(t, disk, "x86-64-v1", nil, pattern, "/bin/k*").Programs),
			[]string{"info /opt/vendor/bin/fast", "info " + kept, "error " + second})
	}
	expect.Equal(t, "at their level", subjects(inspected(t, disk, "x86-64-v4", nil).Programs), nil)
	expect.Equal(t, "as check cpu sees it", answers(surveyed(t, disk))[3:], sampleAnswers(sampleRef))
}

func TestAnImageIsReadFromItsBlobsIfNoSnapshotIsKnown(t *testing.T) {
	disk := diskOf(t, prePull(t, sampleFetched(t)), snapshotsDB+"=damaged")
	got := subjects(inspected(t, disk, "x86-64-v1", nil).Programs)
	for _, want := range []string{"error /bin/kept in " + sampleRef, "error /bin/kept in containerd's snapshot 1", "warning containerd's list of images"} {
		if !slices.Contains(got, want) {
			t.Errorf("%q is not in %q", want, got)
		}
	}
}

func TestImagesThatCannotBeReadAreNamedInOrder(t *testing.T) {
	var want []string
	fetched := sampleFetched(t)
	sample := fetched.Images[0]
	for i := range 12 {
		broken, text := sample, fmt.Appendf(nil, "no index %d", i)
		broken.Ref, broken.Target.Digest.Hex = fmt.Sprintf("example.com/broken:%02d", i), artifact.Hash(text)
		fetched.Paths[broken.Target.Digest.Hex] = saved(t, text)
		fetched.Images, want = append(fetched.Images, broken), append(want, "warning "+broken.Ref)
	}
	expect.Equal(t, "warnings", subjects(inspected(t, diskOf(t, prePull(t, fetched)), "x86-64-v4", nil).Programs), want)
}
