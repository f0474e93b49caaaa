package main

import (
	"strings"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/input/catalog"
)

func TestEveryTargetCanBeMetMissedOrSkipped(t *testing.T) {
	against := func(ours sample) results {
		other := &sample{time: 20 * time.Second, size: 100}
		return results{
			peer: other, convert: other, few: other, floor: &sample{time: time.Second},
			cold: &ours, release: &ours, variant: &ours, unchanged: &ours, many: &ours, large: &ours,
			refreshed: &ours, update: &ours,
		}
	}
	for verdict, r := range map[string]results{
		"met":        against(sample{time: 900 * time.Millisecond, size: 105, memory: 99 * mib}),
		"**missed**": against(sample{time: 21 * time.Second, size: 106, memory: 100 * mib, cacheGrowth: mib}),
		"skipped":    {},
	} {
		var table strings.Builder
		printTargets(&table, r.targets())
		if strings.Count(table.String(), "| "+verdict+" |\n") != len(r.targets()) {
			t.Errorf("want %s in every row of\n%s", verdict, &table)
		}
	}
}

func TestCatalogHasTheImagesThatTheCasesBuild(t *testing.T) {
	text, err := catalogText("jq")
	if err != nil {
		t.Fatal(err)
	}
	c, err := catalog.Parse("versions.yaml", text)
	if err != nil {
		t.Fatal(err)
	}
	for version, variants := range map[string][]string{otherRelease: append(sites(), "default"), release: append(sites(), "default", "avx2", "large")} {
		for _, variant := range variants {
			images, err := c.Select(catalog.Selection{Versions: []string{version}, Variants: []string{variant}})
			if err != nil || len(images) != 1 || images[0].Name != imageName(version, variant) {
				t.Errorf("%s %s: got %v, %v", version, variant, images, err)
			}
		}
	}
}
