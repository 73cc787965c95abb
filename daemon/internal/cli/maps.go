package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

func (a *app) mapsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "maps",
		Short: "Show the size and fill of the kernel's maps",
		Example: `  latchctl maps
  latchctl maps -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			lists, err := askAll(ctx, a, func(d *daemon) (*adminv1.ListMapsResponse, error) { return d.ListMaps(ctx, &adminv1.ListMapsRequest{}) })
			if a.format == formatJSON {
				for _, list := range lists {
					a.out.message(list)
				}
			} else if len(lists) > 0 {
				a.out.table(mapRows(lists))
			}
			return err
		},
	}
}

func mapRows(lists []*adminv1.ListMapsResponse) [][]string {
	rows := [][]string{{"NODE", "MAP", "ENTRIES", "CAPACITY", "FILL"}}
	for _, list := range lists {
		for _, m := range list.Maps {
			fill := 100 * float64(m.Entries) / float64(max(m.Capacity, 1))
			rows = append(rows, []string{list.Node, m.Name, fmt.Sprint(m.Entries), fmt.Sprint(m.Capacity), fmt.Sprintf("%.1f%%", fill)})
		}
	}
	return rows
}
