package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// format is the value of --output.
type format string

const (
	formatText format = "text"
	// formatWide is text, with more columns where a command has any.
	formatWide format = "wide"
	formatJSON format = "json"
)

// formatFlag is an --output that takes some formats.
type formatFlag struct {
	chosen *format
	names  []string
}

func (f formatFlag) String() string { return string(*f.chosen) }

func (f formatFlag) Type() string { return "format" }

func (f formatFlag) Set(value string) error {
	if !slices.Contains(f.names, value) {
		return fmt.Errorf("want %s", f.choices())
	}
	*f.chosen = format(value)
	return nil
}

func (f formatFlag) choices() string {
	last := len(f.names) - 1
	return strings.Join(f.names[:last], ", ") + " or " + f.names[last]
}

// outputFlag lets cmd's --output take more formats than every command's does.
func (a *app) outputFlag(cmd *cobra.Command, extra ...format) {
	a.addOutputFlag(cmd, cmd.Flags(), extra...)
}

func (a *app) addOutputFlag(cmd *cobra.Command, flags *pflag.FlagSet, extra ...format) {
	a.format = formatText
	flag := formatFlag{chosen: &a.format}
	for _, name := range append([]format{formatText, formatWide, formatJSON}, extra...) {
		flag.names = append(flag.names, string(name))
	}
	flags.VarP(flag, "output", "o", flag.choices())
	completeWords(cmd, "output", flag.names...)
}

// columns drops a table's last few columns, unless the format is wide.
func (a *app) columns(rows [][]string, wideOnly int) [][]string {
	if a.format != formatWide {
		for i, row := range rows {
			rows[i] = row[:len(row)-wideOnly]
		}
	}
	return rows
}
