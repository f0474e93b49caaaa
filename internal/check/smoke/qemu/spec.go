package qemu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/google/uuid"

	"github.com/nodekiln/nodekiln/internal/base/arch"
	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Spec describes a machine. Only Disk and Format must be set.
type Spec struct {
	Disk     string // never written to
	Format   string // of Disk: qcow2 or raw
	DiskSize int64  // bytes that the guest sees; 0 means as many as Disk has

	artifact.Hardware
	Accel     string // TCG (the default) or KVM
	CPU       string // as -cpu takes it; see BaselineCPU. The default is qemu64.
	CPUs      int    // 2 by default
	MemoryMiB int    // 3072 by default

	network *network // nil: the machine is alone
	meter   *meter   // likewise
	seat    int      // below seats, and another for each machine on the network
	id      uuid.UUID

	Hostname        string // "node" by default
	UserData        []byte
	MetadataService bool // in place of a config drive
	Static          bool // network_data.json gives the address and the MTU, in place of DHCP
	TaggedDisks     bool // runner.Volume and runner.LocalDisk
	// KernelArgs are offered through SMBIOS. Only nodekiln's boot loader takes them up.
	KernelArgs []string
}

const defaultCPUs, defaultMemoryMiB = 2, 3072

// EmulationArgs returns kernel arguments that about halve a guest's work under TCG.
func EmulationArgs() []string {
	return []string{
		"highres=off", "nohz=off", "preempt=none", "mitigations=off", "norandmaps",
		"init_on_alloc=0", "cryptomgr.notests",
		"modprobe.blacklist=powernow_k8,acpi_cpufreq,edac_mce_amd", // for the chip that qemu64 claims to be
		// When the host is late, the kernel would panic over its first timer ticks, or take a far dearer clock.
		"no_timer_check", "tsc=nowatchdog",
	}
}

// idleArgs spare an emulated machine that only boots the costly jobs of a first boot, which another machine does.
var idleArgs = []string{
	"systemd.mask=apparmor.service", "systemd.mask=ldconfig.service",
	"systemd.mask=systemd-journal-catalog-update.service", "systemd.mask=systemd-binfmt.service",
	"systemd.mask=e2scrub_reap.service", "systemd.mask=grub-common.service",
	"systemd.ssh_auto=no", "lsm=apparmor",
}

// noNesting takes back what QEMU adds to qemu64: svm, which Intel lacks, and in Ubuntu's older
// releases vmx, which AMD lacks. An emulated guest would spend seconds on loading KVM for them.
const noNesting = ",-svm,-vmx"

// files are the paths that QEMU is given.
type files struct {
	overlay, configDrive string
	uefi                 ovmf
}

// arguments returns QEMU's command line. QEMU speaks QMP on its standard
// streams and writes the serial console to descriptor 3. The network's cables are 4 and 5.
func (s Spec) arguments(f files) []string {
	h := s.Settled()
	machine, accel, cpu := h.Machine, "tcg,thread=multi", cmp.Or(s.CPU, "qemu64")+noNesting
	if h.SecureBoot {
		machine += ",smm=on"
	}
	if s.Accel == KVM {
		// Without enforce, KVM drops the features that the host lacks.
		accel, cpu = KVM, cpu+",enforce"
	}
	args := []string{
		"-nodefaults", "-no-user-config",
		// graphics=off makes SeaBIOS copy its screen, and so its failures, to the console.
		"-machine", machine + ",graphics=off",
		"-accel", accel,
		"-cpu", cpu,
		"-smp", strconv.Itoa(cmp.Or(s.CPUs, defaultCPUs)),
		"-m", strconv.Itoa(cmp.Or(s.MemoryMiB, defaultMemoryMiB)),
		"-display", "none", "-vga", "std",
		"-qmp", "stdio",
		"-chardev", "file,id=console,path=/dev/fd/3", "-serial", "chardev:console",
		"-device", "virtio-rng-pci",
		"-device", networkCards[h.VIFModel] + ",netdev=net,romfile=,mac=" + macAddress(s.seat).String(),
		"-drive", "if=none,id=root,format=qcow2,cache=unsafe,file=" + escape(f.overlay),
		"-netdev", "socket,id=net,fd=4",
		// Port 0 leaves the choice to the kernel, so nobody can take the port first.
		"-netdev", fmt.Sprintf("user,id=gateway,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:0-%s:22", address(s.seat)),
		"-netdev", "hubport,id=inner,hubid=0,netdev=gateway",
		"-netdev", "socket,id=cable,fd=5", "-netdev", "hubport,id=outer,hubid=0,netdev=cable",
	}
	devices, cdrom := storage(h)
	for _, device := range devices {
		args = append(args, "-device", device)
	}
	if !s.MetadataService {
		args = append(args, "-device", cdrom,
			"-drive", "if=none,id=config,format=raw,media=cdrom,readonly=on,file="+escape(f.configDrive))
	}
	args = append(args, s.taggedArguments(filepath.Dir(f.overlay))...)
	if h.SecureBoot {
		args = append(args, "-global", "driver=cfi.pflash01,property=secure,value=on")
	}
	if s.Firmware == runner.UEFI {
		args = append(args,
			"-drive", "if=pflash,unit=0,format=raw,readonly=on,file="+escape(f.uefi.code),
			"-drive", "if=pflash,unit=1,format=raw,file="+escape(f.uefi.vars))
	}
	for _, table := range s.smbios() {
		args = append(args, "-smbios", table)
	}
	return append(args, "-uuid", s.id.String())
}

// smbios names Nova only where there is a metadata service, since that sends cloud-init looking for one.
// nodekiln's boot loader takes kernel arguments only on a product of its own name. Nova's name then goes
// on the chassis, as in clouds that rename the product.
func (s Spec) smbios() (tables []string) {
	const nova = "OpenStack Nova"
	product := "nodekiln-smoke"
	if len(s.KernelArgs) > 0 {
		tables = append(tables, "type=11,value="+escape(strings.Join(s.KernelArgs, " ")))
		if s.MetadataService {
			tables = append(tables, "type=3,asset="+nova)
		}
	} else if s.MetadataService {
		product = nova
	}
	return append(tables, "type=1,manufacturer=OpenStack Foundation,product="+product)
}

// escape keeps text from being read as further QEMU options.
func escape(text string) string { return strings.ReplaceAll(text, ",", ",,") }

func (s Spec) validate() error {
	if s.seat >= seats {
		return fmt.Errorf("no seat %d on a network of %d", s.seat, seats)
	}
	return cmp.Or(oneOf("disk format", s.Format, "qcow2", "raw"), oneOf("accelerator", cmp.Or(s.Accel, TCG), TCG, KVM),
		checkHardware(s.Hardware))
}

func oneOf(what, value string, known ...string) error {
	if slices.Contains(known, value) {
		return nil
	}
	return fmt.Errorf("unknown %s %.100q; use one of: %s", what, value, strings.Join(known, ", "))
}

// scsiControllers are QEMU's devices for Nova's values of hw_scsi_model.
var scsiControllers = map[string]string{
	"virtio-scsi": "virtio-scsi-pci", "lsilogic": "lsi53c895a",
	"lsisas1068": "mptsas1068", "lsisas1078": "megasas", "vmpvscsi": "pvscsi",
}

// networkCards are QEMU's devices for Nova's values of hw_vif_model.
var networkCards = map[string]string{
	"virtio": "virtio-net-pci", "e1000": "e1000", "e1000e": "e1000e", "rtl8139": "rtl8139",
	"vmxnet3": "vmxnet3", "ne2k_pci": "ne2k_pci", "pcnet": "pcnet", "igb": "igb",
}

// checkHardware says why no such machine can be built.
func checkHardware(h artifact.Hardware) error {
	switch h = h.Settled(); {
	case h.Machine == "q35" && (h.DiskBus == "ide" || h.CDROMBus == "ide"):
		return errors.New("hw_machine_type q35 has no ide bus; use sata")
	case h.Machine == "pc" && h.SecureBoot:
		return errors.New("os_secure_boot needs hw_machine_type q35")
	}
	return cmp.Or(
		oneOf("hw_firmware_type", h.Firmware, runner.BIOS, runner.UEFI),
		oneOf("hw_machine_type", h.Machine, "pc", "q35"),
		oneOf("hw_disk_bus", h.DiskBus, runner.SCSI, runner.Virtio, "ide", "sata", "usb"),
		oneOf("hw_cdrom_bus", h.CDROMBus, runner.SCSI, "ide", "sata", "usb"),
		oneOf("hw_scsi_model", cmp.Or(h.SCSIModel, "virtio-scsi"), slices.Sorted(maps.Keys(scsiControllers))...),
		oneOf("hw_vif_model", h.VIFModel, slices.Sorted(maps.Keys(networkCards))...))
}

// storage returns the devices through which a settled machine sees the drives root and config.
func storage(h artifact.Hardware) (devices []string, cdrom string) {
	uses := func(bus string) bool { return h.DiskBus == bus || h.CDROMBus == bus }
	sata := "ide" // what QEMU calls the ports that q35 has of itself
	if uses("sata") && h.Machine != "q35" {
		sata, devices = "sata", append(devices, "ahci,id=sata")
	}
	if uses(runner.SCSI) {
		devices = append(devices, scsiControllers[h.SCSIModel]+",id=scsi")
	}
	if uses("usb") {
		devices = append(devices, "qemu-xhci")
	}
	attach := func(bus, kind string, port int) string {
		return map[string]string{
			runner.Virtio: "virtio-blk-pci", "usb": "usb-storage", runner.SCSI: "scsi-" + kind + ",bus=scsi.0",
			"ide":  fmt.Sprintf("ide-%s,bus=ide.%d", kind, port),
			"sata": fmt.Sprintf("ide-%s,bus=%s.%d", kind, sata, port),
		}[bus]
	}
	root := attach(h.DiskBus, "hd", 1) + ",drive=root,bootindex=1"
	return append(devices, root), attach(h.CDROMBus, "cd", 0) + ",drive=config"
}

var qemu = "qemu-system-" + arch.Node.Machine

// Require names what this host lacks to boot a machine with that hardware.
func Require(h artifact.Hardware) error {
	err := host.Require(
		host.Program{Name: qemu, Package: "qemu-system-x86"},
		host.Program{Name: "qemu-img", Package: "qemu-utils"},
		host.Program{Name: "xorriso", Package: "xorriso"})
	if h.Firmware == runner.UEFI {
		_, missing := findOVMF("/usr/share", h.SecureBoot)
		return errors.Join(err, missing)
	}
	return err
}

// ovmf is UEFI firmware and its variable store.
type ovmf struct{ code, vars string }

// findOVMF returns, for Secure Boot, a store with Microsoft's keys, as a cloud's has.
func findOVMF(share string, secureBoot bool) (ovmf, error) {
	known := []ovmf{
		{"OVMF/OVMF_CODE_4M.fd", "OVMF/OVMF_VARS_4M.fd"}, {"OVMF/OVMF_CODE.fd", "OVMF/OVMF_VARS.fd"},
		{"edk2/ovmf/OVMF_CODE.fd", "edk2/ovmf/OVMF_VARS.fd"}, {"edk2/x64/OVMF_CODE.4m.fd", "edk2/x64/OVMF_VARS.4m.fd"},
	}
	if secureBoot {
		known = []ovmf{
			{"OVMF/OVMF_CODE_4M.secboot.fd", "OVMF/OVMF_VARS_4M.ms.fd"},
			{"edk2/ovmf/OVMF_CODE.secboot.fd", "edk2/ovmf/OVMF_VARS.secboot.fd"},
		}
	}
	for _, pair := range known {
		found := ovmf{filepath.Join(share, pair.code), filepath.Join(share, pair.vars)}
		_, noCode := os.Stat(found.code)
		if _, noVars := os.Stat(found.vars); noCode == nil && noVars == nil {
			return found, nil
		}
	}
	return ovmf{}, fmt.Errorf("missing UEFI firmware: no OVMF under %s; "+
		"on Debian or Ubuntu, run: sudo apt-get install ovmf", share)
}

// prepare writes the machine's own files into dir, an absolute path.
func (s Spec) prepare(ctx context.Context, dir string) (files, error) {
	f := files{overlay: filepath.Join(dir, "overlay.qcow2"), configDrive: filepath.Join(dir, "config.iso")}
	disk, err := filepath.Abs(s.Disk)
	if err != nil {
		return f, err
	}
	args := []string{"create", "-q", "-f", "qcow2", "-F", s.Format, "-b", disk, f.overlay}
	if s.DiskSize > 0 {
		args = append(args, strconv.FormatInt(s.DiskSize, 10))
	}
	if err := host.Run(ctx, host.Command(ctx, "qemu-img", args...)); err != nil {
		return f, err
	}
	if s.Firmware == runner.UEFI {
		firmware, err := findOVMF("/usr/share", s.SecureBoot)
		if err != nil {
			return f, err
		}
		f.uefi = ovmf{firmware.code, filepath.Join(dir, "uefi-vars.fd")}
		if err := host.Copy(firmware.vars, f.uefi.vars, 0o600); err != nil {
			return f, err
		}
	}
	if err := s.writeTaggedDisks(dir); err != nil || s.MetadataService {
		return f, err
	}
	tree := filepath.Join(dir, "config")
	if err := s.writeConfigDrive(tree); err != nil {
		return f, err
	}
	args = []string{"-no_rc", "-as", "mkisofs", "-quiet", "-R", "-J", "-V", "config-2", "-o", f.configDrive, tree}
	return f, host.Run(ctx, host.Command(ctx, "xorriso", args...))
}
