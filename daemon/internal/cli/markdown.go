package cli

import (
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
)

const formatMarkdown format = "markdown"

// codeEscaper spells out what would end a code span or a table's cell.
var codeEscaper = strings.NewReplacer("`", `\x60`, "|", `\x7c`)

// code keeps text from being taken as markup, a link or a mention.
func code(text string) string { return "`" + codeEscaper.Replace(text) + "`" }

// differenceMarkdown prints a comment for a pull request. What opens comes first, and the notes are part of it.
func (p *printer) differenceMarkdown(d *analyze.Difference, cuts []analyze.Cut, checked bool) {
	p.linef("### Network policy")
	p.linef("")
	table := d.Table()
	if len(table.Rows) == 0 {
		p.linef("Nothing opens or closes.")
	} else {
		p.lines("| From | To | Change | Ports |\n|---|---|---|---|")
	}
	opens := func(r analyze.Row) bool { return r.Effect == analyze.Opens }
	opening := slices.DeleteFunc(slices.Clone(table.Rows), func(r analyze.Row) bool { return !opens(r) })
	for _, r := range slices.Concat(opening, slices.DeleteFunc(table.Rows, opens)) {
		cells := changeCells(r)
		p.linef("| %s | %s | %s | %s |", code(cells[0]), code(cells[1]), pick(opens(r), "**opens**", cells[2]), cells[3])
	}
	if len(table.Groups) > 0 {
		p.lines("\n" + groupsExplained)
	}
	for _, group := range table.Groups {
		p.linef("")
		p.linef("- %s: %s", code(group.Name), code(strings.Join(group.Members, " ")))
	}
	if len(cuts) > 0 || checked {
		p.linef("")
		p.linef("Open connections that would be cut: %d", len(cuts))
	}
	for _, cut := range cuts {
		p.linef("- %s", code(cutText(cut)))
	}
	for _, note := range d.Notes {
		p.linef("")
		p.linef("Note: %s", code(note))
	}
}
