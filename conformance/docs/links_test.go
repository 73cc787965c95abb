// Package docs checks that the Markdown files' links, and the code's references to those files, resolve.
package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

var (
	repository = os.DirFS("../..")

	codeBlock   = regexp.MustCompile("(?ms)^```.*?^```")
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	pageName    = regexp.MustCompile(`\bdocs/[\w/-]+\.(?:md|png|svg)\b`)
)

func TestLinksAndAnchorsResolve(t *testing.T) {
	links := 0
	for _, page := range files(t, ".md") {
		for _, match := range link.FindAllStringSubmatch(prose(t, page), -1) {
			if strings.Contains(match[1], "://") {
				continue
			}
			links++
			file, anchor, _ := strings.Cut(match[1], "#")
			target := page
			if file != "" {
				target = path.Join(path.Dir(page), file)
			}
			if _, err := fs.Stat(repository, target); err != nil {
				t.Errorf("%s links to %s: %v", page, match[1], err)
			} else if anchor != "" && !slices.Contains(anchors(t, target), anchor) {
				t.Errorf("%s links to %s, but %s has no such heading", page, match[1], target)
			}
		}
	}
	if links == 0 {
		t.Error("found no links")
	}
}

func TestThePagesThatCodeNamesExist(t *testing.T) {
	names := 0
	for _, file := range files(t, ".go", ".h", ".c", ".proto", ".yaml", ".tpl", ".txt", "Makefile") {
		for _, name := range pageName.FindAllString(read(t, file), -1) {
			names++
			if _, err := fs.Stat(repository, name); err != nil {
				t.Errorf("%s names %s: %v", file, name, err)
			}
		}
	}
	if names == 0 {
		t.Error("found no names")
	}
}

// files returns the source files whose names end in one of the suffixes.
func files(t *testing.T, suffixes ...string) (names []string) {
	must.NoError(t, fs.WalkDir(repository, ".", func(name string, e fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
			return err
		case e.IsDir() && (strings.HasPrefix(e.Name(), ".") || name == "bin" || name == "dist"):
			return fs.SkipDir
		case e.Type().IsRegular() && slices.ContainsFunc(suffixes, func(s string) bool { return strings.HasSuffix(name, s) }):
			names = append(names, name)
		}
		return nil
	}))
	return names
}

func read(t *testing.T, name string) string {
	text, err := fs.ReadFile(repository, name)
	must.NoError(t, err)
	return string(text)
}

func prose(t *testing.T, page string) string { return codeBlock.ReplaceAllString(read(t, page), "") }

// anchors returns the names that GitHub gives a page's headings.
func anchors(t *testing.T, page string) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(prose(t, page), -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}
