package builder

import (
	"context"
	"fmt"

	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/disk/ext4"
	"github.com/nodekiln/nodekiln/internal/disk/inspect"
	"github.com/nodekiln/nodekiln/internal/disk/qcow2"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
)

// An SBOM is made of what the finished file system holds, and not of what went into it. So
// it also has what a base disk or a hook has brought, and is the same wherever it is made.

func takeInventory(ctx context.Context, root ext4.FS, work string) (found inventory.Inventory, err error) {
	err = progress.Step(ctx, "take the inventory", func() (err error) {
		found, err = inspect.Inventory(ctx, root, work)
		return err
	})
	return found, err
}

// inventoryOf returns that of a disk which is built already, and whose digest has been checked.
func (b *Builder) inventoryOf(ctx context.Context, dir artifact.Dir, img artifact.Image) (inventory.Inventory, error) {
	return inventory.Cache(b.Cache).Of(img.SHA256, func() (inventory.Inventory, error) {
		return b.readInventory(ctx, dir, img)
	})
}

// readInventory knows where the root file system lies, and so needs none of the programs that building does.
func (b *Builder) readInventory(
	ctx context.Context, dir artifact.Dir, img artifact.Image,
) (found inventory.Inventory, err error) {
	work, err := scratch.New(ctx, b.Cache, "inventory")
	if err != nil {
		return found, err
	}
	defer work.Remove()
	root := ext4.FS{Path: dir.Disk(img), Offset: rootOffset, Size: img.VirtualSize - rootOffset - tailSize}
	if img.Format == "qcow2" {
		root.Path = work.File("raw")
		if err := qcow2.Expand(ctx, dir.Disk(img), root.Path); err != nil {
			return found, err
		}
	}
	if found, err = takeInventory(ctx, root, work.Path); err != nil {
		err = fmt.Errorf("reading %s for its SBOM: %w", dir.Disk(img), err)
	}
	return found, err
}
