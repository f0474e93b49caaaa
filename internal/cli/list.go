package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nodekiln/nodekiln/internal/glance"
	"github.com/nodekiln/nodekiln/internal/progress"
)

type listing struct {
	Images []glance.Listed `json:"images"`
}

func (a *app) listCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List our images in a cloud, hidden ones too",
		Example: "  nodekiln list --cloud production\n  nodekiln list --cloud production --long",
		Args:    cobra.NoArgs,
	}
	t := cloudFlags(cmd)
	long := cmd.Flags().BoolP("long", "l", false, "show each image's properties too")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		from, err := a.connect(cmd.Context(), t)
		if err != nil {
			return err
		}
		all := listing{Images: []glance.Listed{}}
		var errs []error
		for _, cloud := range from.Clouds {
			images, err := cloud.List(cmd.Context())
			all.Images, errs = append(all.Images, images...), append(errs, err)
		}
		return errors.Join(append(errs, answer(a, all, func(w io.Writer) { all.print(w, *long) }))...)
	}
	return cmd
}

func (l listing) print(w io.Writer, long bool) {
	row(w, "CLOUD", "NAME", "STATE", "STATUS", "VISIBILITY", "SMOKE", "SIZE", "ID")
	for _, img := range l.Images {
		row(w, img.Cloud, img.Name, string(img.State), img.Status, string(img.Visibility), cmp.Or(img.Smoke, "-"), progress.Bytes(img.Size), img.ID)
	}
	if !long {
		return
	}
	for _, img := range l.Images {
		fmt.Fprintf(w, "\n%s (%s)\n", img.Name, img.ID)
		row(w, "  tags", strings.Join(img.Tags, " "))
		row(w, "  min_disk", fmt.Sprint(img.MinDisk))
		row(w, "  min_ram", fmt.Sprint(img.MinRAM))
		for _, key := range slices.Sorted(maps.Keys(img.Properties)) {
			row(w, "  "+key, img.Properties[key])
		}
	}
}
