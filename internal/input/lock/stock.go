package lock

import (
	"context"
	"fmt"
	"slices"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/fetch"
	"github.com/nodekiln/nodekiln/internal/image/oci"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
)

// Stock is an image's inputs in the cache, of which each is verified only when it is asked for.
// A build that has its system and its packs reads few of them.
type Stock struct {
	Images []oci.Image
	client *fetch.Client
	items  []item
}

// Gather downloads those of an image's inputs that the cache lacks.
func Gather(ctx context.Context, client *fetch.Client, img catalog.Image, in Inputs) (Stock, error) {
	s, err := listStock(ctx, client, img, in)
	if err == nil {
		missing := slice.Filter(s.items, func(it item) bool { return !client.Holds(it.sha256) })
		_, err = ensureCached(ctx, client, missing)
	}
	return s, err
}

func listStock(ctx context.Context, client *fetch.Client, img catalog.Image, in Inputs) (Stock, error) {
	downloads, err := downloadItems(client, img, in.Downloads)
	if err != nil {
		return Stock{}, err
	}
	packages, err := packageItems(client, img, in.System)
	if err != nil {
		return Stock{}, err
	}
	images, blobs, err := imageItems(ctx, client, in.Images)
	return Stock{images, client, slices.Concat(downloads, blobs, packages)}, err
}

// Path returns the file with this SHA-256. One that is damaged or gone is downloaded again first.
func (s Stock) Path(ctx context.Context, sha256 string) (string, error) {
	it, ok := slice.Find(s.items, func(it item) bool { return it.sha256 == sha256 })
	if !ok {
		return "", fmt.Errorf("no input of the image has the SHA-256 %s", sha256)
	}
	paths, err := ensureCached(ctx, s.client, []item{it})
	return paths[sha256], err
}
