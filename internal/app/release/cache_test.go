package release

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/nodekiln/nodekiln/internal/disk/pack"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
)

func TestTrimTakesPacks(t *testing.T) {
	program, path := []byte("kubelet"), filepath.Join(t.TempDir(), "download")
	expect.OK(t, os.WriteFile(path, program, 0o600))
	packs := madeup.Packs(t, map[string]string{artifact.Hash(program): path})
	_, err := packs.Get(t.Context(), pack.Download{SHA256: artifact.Hash(program)})
	expect.OK(t, err)

	all, err := ListCache(packs.Dir)
	if err != nil || len(all) != 1 || all[0].Kind != "pack" || all[0].Size == 0 {
		t.Fatalf("got %+v, %v", all, err)
	}
	removed, err := Trim(t.Context(), packs.Dir, all)
	expect.OK(t, err)
	expect.Equal(t, "removed, and left", []int{len(removed), len(pack.List(packs.Dir))}, []int{1, 0})
}
