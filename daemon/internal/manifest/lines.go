package manifest

import (
	"slices"
	"strconv"
	"strings"
	"sync"

	yaml "go.yaml.in/yaml/v3"
)

// position finds a document's parts in its file. Kubernetes' decoders keep no
// lines, so the text is parsed again, and only if a line is asked for.
type position struct {
	// first is the line of the file at which the text starts.
	first int
	tree  func() *yaml.Node
	// path leads from the top of the text to an item of a list.
	path []string
}

// jsonEscapes removes those that YAML lacks. Only the lines matter here.
var jsonEscapes = strings.NewReplacer(`\\`, `__`, `\/`, `_`, `\ud`, `_`, `\uD`, `_`)

func newPosition(text []byte, first int) position {
	return position{first: first, tree: sync.OnceValue(func() *yaml.Node {
		var document yaml.Node
		if err := yaml.Unmarshal([]byte(jsonEscapes.Replace(string(text))), &document); err != nil || len(document.Content) == 0 {
			return &yaml.Node{Line: 1}
		}
		return document.Content[0]
	})}
}

func (p position) child(step string) position {
	p.path = append(slices.Clip(p.path), step)
	return p
}

// line implements model.Origin.Locate.
func (p position) line(path []string) int {
	node := p.tree()
	line := node.Line
	for _, step := range slices.Concat(p.path, path) {
		start, value := childOf(node, step)
		if value == nil {
			break
		}
		node, line = value, start.Line
	}
	return p.first + line - 1
}

// childOf returns a mapping's key and value, or a sequence's item twice.
func childOf(node *yaml.Node, step string) (start, value *yaml.Node) {
	if i, err := strconv.Atoi(step); err == nil && node.Kind == yaml.SequenceNode && i >= 0 && i < len(node.Content) {
		return node.Content[i], node.Content[i]
	}
	for i := 0; node.Kind == yaml.MappingNode && i < len(node.Content); i += 2 {
		if node.Content[i].Value == step {
			return node.Content[i], node.Content[i+1]
		}
	}
	return nil, nil
}
