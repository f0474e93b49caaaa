package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/progress"
)

type cacheListing struct {
	Cache   string           `json:"cache"`
	Size    int64            `json:"size"`
	Entries []release.Cached `json:"entries"`
}

// showCache gives each system and each image's logs a row, and the many downloads, packs and inventories one each.
func (a *app) showCache(entries []release.Cached, summary string) error {
	l := cacheListing{a.fetch.Cache, release.TotalSize(entries), entries}
	rows := table{{"KIND", "WHAT", "SIZE", "LAST USED"}}
	add := func(kind, what string, of ...release.Cached) {
		rows.add(kind, what, progress.Bytes(release.TotalSize(of)), of[len(of)-1].LastUse.Format(time.DateTime))
	}
	many := map[string][]release.Cached{}
	for _, c := range entries {
		switch c.Kind {
		case "download", "pack", "inventory":
			many[c.Kind] = append(many[c.Kind], c)
		case "logs":
			add(c.Kind, c.Key, c)
		default:
			add(c.Kind, c.OS+" "+short(c.Key), c)
		}
	}
	for _, kind := range [][2]string{{"download", "downloads"}, {"pack", "packs"}, {"inventory", "inventories"}} {
		if files := many[kind[0]]; len(files) > 0 {
			add(kind[1], fmt.Sprintf("%d files", len(files)), files...)
		}
	}
	return answer(a, l, func(w io.Writer) {
		rows.print(w)
		say(w, "%s %s in %s.", summary, progress.Bytes(l.Size), l.Cache)
	})
}

func (a *app) cacheCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "cache",
		Short:   "Show the cached downloads, operating systems, compressed components and logs",
		Example: "  nodekiln cache\n  nodekiln cache trim --max-gib 10",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			entries, err := release.ListCache(a.fetch.Cache)
			if err != nil {
				return err
			}
			return a.showCache(entries, "There is")
		},
	}
	cmd.AddCommand(a.trimCommand())
	return cmd
}

func (a *app) trimCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trim",
		Short: "Remove from the cache what has gone unused the longest",
		Long: "Remove from the cache what has gone unused the longest.\n" +
			"The cache may have the last copy of a locked OS package; `nodekiln mirror` keeps those for good.",
		Example: "  nodekiln cache trim\n  nodekiln cache trim --days 7 --max-gib 10 --dry-run\n" +
			"  nodekiln cache trim --all",
		Args: cobra.NoArgs,
	}
	days := cmd.Flags().Uint16("days", 30, "remove what has not been used for this `number` of days")
	maxGiB := cmd.Flags().Float64("max-gib", 0, "go on until the cache is no larger than this")
	all := cmd.Flags().Bool("all", false, "remove everything")
	dryRun := cmd.Flags().Bool("dry-run", false, "print what would go, and remove nothing")
	return runs(cmd, func(ctx context.Context, _ []string) error {
		maxSize := int64(math.MaxInt64)
		switch {
		case *maxGiB < 0 || math.IsNaN(*maxGiB):
			return usagef("--max-gib must be zero or more")
		case *all:
			maxSize = -1
		case a.given("max-gib"):
			maxSize = int64(min(*maxGiB, 1<<30) * (1 << 30))
		}
		entries, err := release.ListCache(a.fetch.Cache)
		if err != nil {
			return err
		}
		entries, summary := release.Surplus(entries, time.Now().AddDate(0, 0, -int(*days)), maxSize), "Would free"
		if !*dryRun {
			summary = "Freed"
			entries, err = release.Trim(ctx, a.fetch.Cache, entries)
		}
		return errors.Join(err, a.showCache(entries, summary))
	})
}
