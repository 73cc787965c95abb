package upstream

import (
	"slices"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/network-policy-api/conformance/tests"
	"sigs.k8s.io/network-policy-api/conformance/utils/config"
	"sigs.k8s.io/network-policy-api/conformance/utils/suite"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

var policyAPISlice = []string{"CNPAdminTierIntegration", "CNPAdminTierEgressNodePeers", "CNPBaselineTierIngressNamedPort"}

func TestNetworkPolicyAPI(t *testing.T) {
	t.Parallel() // its policies select no pod of cyclonus
	if got := len(tests.ConformanceTests); got != 30 {
		t.Fatalf("the suite has %d tests, want 30", got)
	}
	c := clusterlab.Connect(t)
	log.SetLogger(logr.Discard())
	objects, err := client.New(c.Config, client.Options{})
	must.NoError(t, err)
	must.NoError(t, v1beta1.Install(objects.Scheme()))

	conformance := suite.New(suite.Options{
		Client:                     objects,
		ClientSet:                  c.Client,
		KubeConfig:                 *c.Config,
		EnableAllSupportedFeatures: true,
		CleanupBaseResources:       true,
		// Every denial is waited out twice, so the default of 3 s adds six minutes.
		TimeoutConfig: config.TimeoutConfig{RequestTimeout: 2 * time.Second},
	})
	conformance.Setup(t)
	cases := newTally(t)
	for _, test := range tests.ConformanceTests {
		if !*slice || slices.Contains(policyAPISlice, test.ShortName) {
			cases.run(test.ShortName, func(t *testing.T) { test.Run(t, conformance) })
		}
	}
}
