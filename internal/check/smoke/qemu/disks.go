package qemu

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// fit gives a machine what the image's record needs: tagged disks, and room for what its kubelet reserves.
func (s *Spec) fit(m runner.MachineSpec) {
	s.TaggedDisks = (m.ControlPlane || m.Idle) && slices.Contains(m.From.Promises, artifact.VolumeTags)
	if room := m.From.Reserved(); !m.Idle {
		s.CPUs = cmp.Or(s.CPUs, defaultCPUs) + room.CPUs
		s.MemoryMiB = cmp.Or(s.MemoryMiB, defaultMemoryMiB) + room.MemoryMiB
		s.DiskSize += int64(room.DiskGiB) << 30
	}
}

// The volume is on the root disk's bus if that is SCSI, and otherwise on virtio, as the local disk always is.
const (
	volumeID  = "6e6f6465-6b69-4c6e-8000-766f6c756d65"
	localSlot = "1d"
)

// taggedDevices is the list in Nova's meta_data.json.
func (s Spec) taggedDevices() string {
	if !s.TaggedDisks {
		return "[]"
	}
	bus, address := "pci", "0000:00:1c.0"
	if s.Settled().DiskBus == runner.SCSI {
		bus, address = "scsi", "0:0:6:0"
	}
	return fmt.Sprintf(`[{"type": "disk", "bus": %q, "address": %q, "serial": %q, "tags": [%q]},
    {"type": "disk", "bus": "pci", "address": "0000:00:%s.0", "tags": [%q]}]`,
		bus, address, volumeID, runner.Volume.Tag, localSlot, runner.LocalDisk.Tag)
}

// taggedArguments attaches the files that writeTaggedDisks has made.
func (s Spec) taggedArguments(dir string) (args []string) {
	if !s.TaggedDisks {
		return nil
	}
	volume := "virtio-blk-pci,addr=1c"
	if s.Settled().DiskBus == runner.SCSI {
		volume = "scsi-hd,bus=scsi.0,scsi-id=6,device_id=" + volumeID
	}
	attach := func(disk runner.TaggedDisk, device string) []string {
		drive := "if=none,format=raw,cache=unsafe,id=" + disk.Tag + ",file=" + escape(filepath.Join(dir, disk.Tag))
		return []string{"-drive", drive, "-device", device + ",drive=" + disk.Tag}
	}
	return slices.Concat(attach(runner.Volume, volume+",serial="+volumeID),
		attach(runner.LocalDisk, "virtio-blk-pci,addr="+localSlot))
}

func (s Spec) writeTaggedDisks(dir string) (err error) {
	for _, disk := range []runner.TaggedDisk{runner.Volume, runner.LocalDisk} {
		if path := filepath.Join(dir, disk.Tag); s.TaggedDisks {
			err = errors.Join(err, os.WriteFile(path, nil, 0o600), os.Truncate(path, disk.Size))
		}
	}
	return err
}
