package manifest

import (
	"encoding/json"
	"reflect"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/randfill"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

func pick[T any](c randfill.Continue, values ...T) T { return values[c.Intn(len(values))] }

// checkSubset fills every field of an API type, and compares what the model takes of the whole and of the subset.
func checkSubset[Subset, T, Model any](t *testing.T, from func(*T) *Model) {
	t.Helper()
	filler := randfill.NewWithSeed(1).NilChance(0.1).NumElements(1, 2).Funcs(
		func(s *string, c randfill.Continue) {
			*s = pick(c, "", "web", "10.0.0.1", "10.0.0.2", "10.1.0.0/24", "Enforced", corev1.MirrorPodAnnotationKey)
		},
		func(n *int32, c randfill.Continue) { *n = c.Int31n(65536) },
		func(p *corev1.Protocol, c randfill.Continue) { *p = pick(c, corev1.ProtocolTCP, corev1.ProtocolUDP) },
		func(p *corev1.PodPhase, c randfill.Continue) {
			*p = pick(c, corev1.PodPending, corev1.PodRunning, corev1.PodFailed)
		},
		func(p *corev1.PodConditionType, c randfill.Continue) { *p = pick(c, api.PodCondition, corev1.PodReady) },
		func(s *corev1.ConditionStatus, c randfill.Continue) {
			*s = pick(c, corev1.ConditionTrue, corev1.ConditionFalse)
		},
		func(p *corev1.ContainerRestartPolicy, _ randfill.Continue) { *p = corev1.ContainerRestartPolicyAlways },
		func(a *corev1.NodeAddressType, c randfill.Continue) {
			*a = pick(c, corev1.NodeInternalIP, corev1.NodeHostName)
		},
		func(at *metav1.Time, c randfill.Continue) { *at = metav1.Unix(1+c.Int63n(1e9), 0) },
		func(*metav1.FieldsV1, randfill.Continue) {},
		func(*resource.Quantity, randfill.Continue) {},
	)
	for range 100 {
		var filled, whole T
		filler.Fill(&filled)
		data, err := json.Marshal(&filled)
		must.NoError(t, err)
		must.NoError(t, json.Unmarshal(data, &whole))
		subset, err := decodeSubset[Subset, T](document{json: data})
		must.NoError(t, err)
		if got, want := from(subset), from(&whole); !reflect.DeepEqual(got, want) {
			t.Fatalf("the subset gives\n%+v, and the whole object\n%+v", got, want)
		}
	}
}

func TestSubsetsHaveEveryFieldThatTheModelReads(t *testing.T) {
	checkSubset[podSubset](t, model.FromPod)
	checkSubset[namespaceSubset](t, model.FromNamespace)
	checkSubset[nodeSubset](t, model.FromNode)
}
