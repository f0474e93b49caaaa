package qemu

import (
	"encoding/json"
	"testing"

	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestQEMUTakesTheTaggedDisksOnEveryKindOfMachine(t *testing.T) {
	for _, h := range []hardware{{}, {SCSIModel: "lsilogic"}, {Machine: "q35", DiskBus: runner.Virtio}} {
		work, spec := blankDisk(t)
		spec.Hardware, spec.TaggedDisks = h, true
		m, err := Start(t.Context(), work, spec)
		expect.OK(t, err)
		m.Stop()
		assertEmpty(t, work)
		var told struct{ Devices []struct{ Tags []string } }
		expect.OK(t, json.Unmarshal([]byte(spec.documents()["meta_data.json"]), &told))
		expect.Equal(t, "the devices in the metadata", len(told.Devices), 2)
	}
}

func TestAMachineGrowsByWhatItsKubeletReserves(t *testing.T) {
	m := runner.MachineSpec{ControlPlane: true}
	fitted := func() [4]any {
		s := Spec{DiskSize: 16 << 30}
		s.fit(m)
		return [4]any{s.CPUs, s.MemoryMiB, s.DiskSize >> 30, s.TaggedDisks}
	}
	expect.Equal(t, "for an adopted disk", fitted(), [4]any{2, 3072, int64(16), false})
	m.From.Promises, m.From.Settings = artifact.Promises(), &artifact.Settings{Kubelet: artifact.Kubelet{
		SystemReserved: map[string]string{"cpu": "1", "memory": "1.5Gi", "ephemeral-storage": "20Gi"},
		KubeReserved:   map[string]string{"cpu": "250m", "memory": "500M"},
		EvictionHard:   map[string]string{"memory.available": "100Mi", "nodefs.available": "10%"},
	}}
	expect.Equal(t, "for a site's", fitted(), [4]any{4, 3072 + 1536 + 477 + 100, int64(36), true})
}
