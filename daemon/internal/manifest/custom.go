package manifest

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// otherPolicyKinds also drop connections, though their names do not end in NetworkPolicy.
var otherPolicyKinds = []string{"AuthorizationPolicy", "ServerAuthorization", "EgressFirewall", "SecurityGroupPolicy"}

// readCustom looks at an object of a kind that Latch does not know, for what would change an answer.
func (p *parser) readCustom(doc document, h header) {
	if strings.HasSuffix(h.Kind, model.KindNetworkPolicy) || slices.Contains(otherPolicyKinds, h.Kind) {
		p.otherPolicies = append(p.otherPolicies, h.Kind+"."+h.group())
		return
	}
	var in struct{ Spec json.RawMessage }
	if !strings.Contains(h.group(), ".") || h.Kind == "CustomResourceDefinition" || json.Unmarshal(doc.json, &in) != nil {
		return
	}
	if !strings.HasSuffix(h.group(), ".k8s.io") {
		var spec struct{ PodMetadata struct{ Labels labels.Set } }
		_ = json.Unmarshal(in.Spec, &spec) // Few kinds have it.
		id, origin := p.identify(h), doc.origin(h.Metadata.Annotations)
		id.Kind, origin.PodLabels = h.Kind+"."+h.group(), spec.PodMetadata.Labels
		p.origins[id] = origin
	}
	eachTemplate(in.Spec, field.NewPath("spec"), templateDepth, func(path *field.Path, text json.RawMessage) {
		p.skipIf(p.readTemplate(doc, h, path, text), doc, h)
	})
}

func (p *parser) readTemplate(doc document, h header, path *field.Path, text json.RawMessage) error {
	spec, err := decodeSubset[podTemplate, corev1.PodTemplateSpec](document{json: text})
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if len(spec.Labels) == 0 {
		return fmt.Errorf("%s has no labels, so only its controller knows those of its pods", path)
	}
	id, origin := p.identify(h), doc.origin(h.Metadata.Annotations, spec.Annotations)
	pod, errs := fromTemplate(*spec, id, origin, path)
	errs = append(validateMetadata(id, nil), errs...)
	if len(errs) > 0 {
		return errs[0]
	}
	p.templates = append(p.templates, template{h.Kind, []*model.Pod{pod}, origin})
	return nil
}

// templateDepth reaches a JobSet's templates, and not the patterns in an admission policy, which lie deeper.
const templateDepth = 4

// eachTemplate visits the pod templates that lie at most depth keys below a value.
func eachTemplate(value json.RawMessage, path *field.Path, depth int, visit func(*field.Path, json.RawMessage)) {
	var items []json.RawMessage
	var mapping map[string]json.RawMessage
	_, _ = json.Unmarshal(value, &items), json.Unmarshal(value, &mapping) // At most one fits.
	for i, item := range items {
		if item[0] == '{' {
			eachTemplate(item, path.Index(i), depth, visit)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(mapping)) {
		if isPodTemplate(key, mapping[key]) {
			visit(path.Child(key), mapping[key])
		} else if depth > 1 {
			eachTemplate(mapping[key], path.Child(key), depth-1, visit)
		}
	}
}

func isPodTemplate(key string, value json.RawMessage) bool {
	var in struct {
		Spec struct{ Containers []ignored }
	}
	return strings.Contains(strings.ToLower(key), "template") && json.Unmarshal(value, &in) == nil && len(in.Spec.Containers) > 0
}
