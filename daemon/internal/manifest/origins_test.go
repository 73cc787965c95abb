package manifest

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/model/modeltest"
	"github.com/latch-policy/latch/internal/must"
)

// loadState reads text as latchctl does, and returns the warnings too.
func loadState(t *testing.T, text string) (s *model.State, warnings string) {
	t.Helper()
	u, err := Load([]string{"-"}, LoadOptions{Stdin: strings.NewReader(text), Workloads: true, Warn: func(m string) { warnings += m + "\n" }})
	must.NoError(t, err)
	s = model.NewState()
	s.Apply(u)
	return s, warnings
}

func inDefault(kind, name string) model.ObjectID {
	return model.ObjectID{Kind: kind, Key: model.Key{Namespace: "default", Name: name}}
}

func TestObjectsAndRulesKnowTheirLines(t *testing.T) {
	for name, c := range map[string]struct {
		text string
		want [3]int // the pod, the policy and its rule
	}{
		"documents": {clean, [3]int{1, 9, 19}},
		"CRLF":      {savedForms["CRLF"], [3]int{1, 9, 19}},
		"UTF-16":    {savedForms["UTF-16LE"], [3]int{1, 9, 19}},
		"Helm":      {savedForms["Helm"], [3]int{6, 19, 29}},
		"comments":  {"---\n---\n# A pod.\n\n" + clean, [3]int{5, 13, 23}},
		"List":      {savedForms["List"], [3]int{5, 13, 23}},
		"JSON":      {"\n" + savedForms["JSON stream"], [3]int{2, 3, 4}},
		"JSON List": {"[\n" + podJSON + ",\n" + policyJSON + "]", [3]int{2, 3, 4}},
	} {
		s, _ := loadState(t, c.text)
		pod, policy := s.Origin(inDefault(model.KindPod, "web")), s.Origin(inDefault(model.KindNetworkPolicy, "web"))
		got := [3]int{pod.Line(), policy.Line(), policy.Line("spec", "ingress", "0")}
		if got != c.want || policy.File != "standard input" || policy.Line("absent") != got[1] {
			t.Errorf("%s: lines %v of %q, want %v", name, got, policy.File, c.want)
		}
	}
}

func TestATemplateHasItsWorkloadsOriginAndOnlyLatchsAnnotations(t *testing.T) {
	s, _ := loadState(t, cleanPod+`---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: web, annotations: {latch/a: x, other: z}},
 spec: {template: {metadata: {annotations: {latch/b: z}}, spec: {containers: [ports: [containerPort: 9]]}}}}`)
	origin := s.Origin(inDefault(model.KindPod, "web.deployment"))
	if want := map[string]string{"latch/a": "x", "latch/b": "z"}; origin.Line() != 9 || fmt.Sprint(origin.Ports) != "[{ TCP 9}]" || !reflect.DeepEqual(origin.Annotations, want) {
		t.Errorf("line %d, annotations %v, ports %v", origin.Line(), origin.Annotations, origin.Ports)
	}
}

func TestEveryKindWithAPodTemplateIsAWorkload(t *testing.T) {
	const template = `{metadata: {labels: {app: x}}, spec: {containers: [image: x]}}`
	s, warnings := loadState(t, strings.ReplaceAll(`
- {apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {replicas: 2, ordinals: {start: 3}, template: TEMPLATE}}
- {apiVersion: apps/v1, kind: StatefulSet, metadata: {name: idle}, spec: {replicas: 0, template: TEMPLATE}}
- {apiVersion: argoproj.io/v1alpha1, kind: Rollout, metadata: {name: web}, spec: {strategy: {canary: {}}, template: TEMPLATE}}
- {apiVersion: apps/v1, kind: ReplicaSet, spec: {template: TEMPLATE},
   metadata: {name: web-1, ownerReferences: [{kind: Rollout, name: web, controller: true}]}}
- {apiVersion: argoproj.io/v1alpha1, kind: Rollout, metadata: {name: live}, spec: {template: TEMPLATE}}
- {apiVersion: v1, kind: Pod, metadata: {name: live-5c-a, labels: {rollouts-pod-template-hash: 5c},
   ownerReferences: [{kind: ReplicaSet, name: live-5c, controller: true}]}}
- {apiVersion: ray.io/v1, kind: RayCluster, metadata: {name: ray}, spec: {head: {template: TEMPLATE}, workers: [template: TEMPLATE]}}
- {apiVersion: kyverno.io/v1, kind: Policy, metadata: {name: pattern}, spec: {rules: [validate: {pattern: {spec: {template: TEMPLATE}}}]}}
- {apiVersion: serving.knative.dev/v1, kind: Service, metadata: {name: fn}, spec: {template: {spec: {containers: [image: x]}}}}`,
		"TEMPLATE", template))
	var got []string
	for _, pod := range s.PodsIn("default") {
		got = append(got, fmt.Sprint(pod.Name, " ", pod.Workload, " ", pod.Labels))
	}
	want := []string{
		"db-3 StatefulSet/db app=x,apps.kubernetes.io/pod-index=3,statefulset.kubernetes.io/pod-name=db-3",
		"db-4 StatefulSet/db app=x,apps.kubernetes.io/pod-index=4,statefulset.kubernetes.io/pod-name=db-4",
		"idle-0 StatefulSet/idle app=x,apps.kubernetes.io/pod-index=0,statefulset.kubernetes.io/pod-name=idle-0",
		"live-5c-a Rollout/live rollouts-pod-template-hash=5c",
		"ray RayCluster/ray app=x", "ray.raycluster RayCluster/ray app=x", "web Rollout/web app=x",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
	if !strings.HasPrefix(warnings, "standard input: left out Service default/fn: spec.template has no labels") || strings.Count(warnings, "\n") != 1 {
		t.Errorf("warnings: %s", warnings)
	}
}

const cleanService = "---\n{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {selector: {app: web}, ports: [{port: 80, targetPort: 9000}]}}\n"

func TestWhatIsLeftOutIsNamed(t *testing.T) {
	for text, want := range map[string]string{
		other("cilium.io/v2", "CiliumNetworkPolicy") + other("projectcalico.org/v3", "NetworkPolicy"): "policies (CiliumNetworkPolicy.cilium.io, NetworkPolicy.projectcalico.org)",
		other("security.istio.io/v1", "AuthorizationPolicy"):                                          "another product's policies",
		strings.Replace(cleanService, "targetPort", "targetport", 1):                                  `left out Service default/web: unknown field "spec.ports[0].targetport"`,
		strings.Replace(cleanService, "9000", "'9000'", 1):                                            "a number in quotes",
		cleanService + cleanService:                                                                   "left out Service default/web: also defined in",
		cleanService + other("v1", "ConfigMap"):                                                       "",
	} {
		if _, warnings := loadState(t, clean+text); !strings.Contains(warnings, want) || want == "" && warnings != "" {
			t.Errorf("%s gives %q, want %q", text, warnings, want)
		}
	}
}

func TestAServicesPortIsMappedForEachBackend(t *testing.T) {
	s, _ := loadState(t, `
- {apiVersion: v1, kind: Service, metadata: {name: web}, spec: {selector: {app: web}, ports: [{port: 80, targetPort: http}]}}
- {apiVersion: v1, kind: Pod, metadata: {name: a, labels: {app: web}}, spec: {containers: [ports: [{name: http, containerPort: 1}]]}}
- {apiVersion: v1, kind: Pod, metadata: {name: b, labels: {app: web}}, spec: {containers: [ports: [{name: http, containerPort: 2}]]},
   status: {podIP: 10.0.0.2}}
- {apiVersion: v1, kind: Pod, metadata: {name: c, labels: {app: web}}}
- {apiVersion: v1, kind: Service, metadata: {name: api}, spec: {ports: [{name: https, port: 443}]}}
- {apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: x, labels: {kubernetes.io/service-name: api}},
   addressType: IPv4, ports: [{name: https, port: 6443}], endpoints: [addresses: [192.0.2.1]]}`)
	for name, want := range map[string]string{"web": "invalid IP 1, 10.0.0.2 2, ", "api": "192.0.2.1 6443, "} {
		svc, got := s.Service(inDefault("", name).Key), ""
		for _, b := range s.Backends(svc, svc.Ports[0]) {
			got += fmt.Sprint(b.Addr, " ", b.Port, ", ")
		}
		if got != want {
			t.Errorf("%s has the backends %s, want %s", name, got, want)
		}
	}
}

func TestADirFollowsServicesAndNoBadOneHoldsAPolicyBack(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/a.yaml", cleanPod+cleanService)
	r := modeltest.Record(t, newDir(dir))
	r.Flushed("[pod default/web, service default/web]")
	write(t, dir+"/b.yaml", cleanPolicy+cleanService+other("v1", "Service"))
	r.Flushed("[policy default/web]")
	write(t, dir+"/b.yaml", cleanPolicy)
	write(t, dir+"/a.yaml", cleanPod)
	r.Flushed("[-service default/web]")
}
