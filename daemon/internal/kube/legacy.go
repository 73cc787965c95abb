package kube

import (
	"context"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/json"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// The predecessors of ClusterNetworkPolicy are not enforced, and an
// administrator who has written some must not think that they are.
const legacyVersion = "v1alpha1"

var legacyResources = []string{"adminnetworkpolicies", "baselineadminnetworkpolicies"}

// heartbeatsPerLegacyCheck keeps the lists below a small part of all requests.
const heartbeatsPerLegacyCheck = 10

// findLegacyPolicies returns a problem for each such resource that may have objects.
func (c *client) findLegacyPolicies(ctx context.Context) (problems []string) {
	for _, resource := range legacyResources {
		var list metav1.PartialObjectMetadataList
		body, err := c.clusterPolicy[0].Get().AbsPath("/apis", model.ClusterPolicyGroup, legacyVersion, resource).Param("limit", "1").
			SetHeader("Accept", runtime.ContentTypeJSON).Timeout(heartbeatTimeout).MaxRetries(0).Do(ctx).Raw()
		if err == nil {
			err = json.Unmarshal(body, &list)
		}
		const advice = "Latch enforces none; write them as ClusterNetworkPolicy"
		switch {
		case apierrors.IsNotFound(err):
		case err != nil:
			problems = append(problems, printable.Text(fmt.Sprintf("the cluster may have %s (%v): %s", resource, err, advice)))
		case len(list.Items) > 0:
			problems = append(problems, printable.Text(fmt.Sprintf("the cluster has %s, such as %s: %s", resource, list.Items[0].Name, advice)))
		}
	}
	return problems
}

func (k *Source) noteLegacyPolicies(problems []string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, problem := range problems {
		if !slices.Contains(k.legacyProblems, problem) {
			k.log.Warn(problem)
		}
	}
	k.legacyProblems = problems
}
