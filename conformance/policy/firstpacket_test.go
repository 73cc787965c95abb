package policy_test

import (
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestNewPodsAreEvaluatedFromTheirFirstPacket(t *testing.T) {
	const pods, atOnce = 200, 20
	eachPrimary(t, func(t *testing.T, c *cluster) {
		// The server admits by selector, so its rules too must know each new pod when ADD returns.
		server := c.Pod("server", "app=server")
		// Only the sender's policy protects the one, and only its own the other.
		bystander, vault := c.Pod("bystander"), c.Pod("vault", "app=vault")
		c.Policy("server", `podSelector: {matchLabels: {app: server}}, ingress: [{from: [{podSelector: {matchLabels: {app: job}}}]}]`)
		c.Policy("vault", `podSelector: {matchLabels: {app: vault}}, ingress: [{from: [{podSelector: {matchLabels: {shard: none}}}]}]`)
		c.Policy("jobs", `podSelector: {matchLabels: {app: job}},
			egress: [{to: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [server, vault]}]}}]}]`)
		// Selecting on the shard makes many of the pods the first of their kind.
		for shard := range 10 {
			c.Policy(fmt.Sprint("shard-", shard), fmt.Sprintf(`podSelector: {matchLabels: {shard: s%d}},
				ingress: [{from: [{podSelector: {matchLabels: {shard: s%[1]d}}}], ports: [{port: %d}]}]`, shard, 9000+shard))
		}
		var forbidden []*lab.Server
		for _, port := range []lab.Port{web, udp(80)} {
			lab.Serve(t, server, port)
			forbidden = append(forbidden, lab.Serve(t, bystander, port), lab.Serve(t, vault, port))
		}

		var group errgroup.Group
		group.SetLimit(atOnce)
		for i := range pods {
			group.Go(func() error {
				pod, err := c.Node.NewSandbox(lab.Spec(fmt.Sprint("job-", i), "app=job", fmt.Sprint("shard=s", i/10%10)))
				if err != nil {
					return err
				}
				if err := errors.Join(pod.WriteObject(), pod.Add()); err != nil {
					return err
				}
				if err := lab.Verify(
					allow(pod, server, web, udp(80)).FirstTime(),
					deny(pod, bystander, web, udp(80)), deny(pod, vault, web, udp(80)), deny(bystander, pod, web, udp(80)),
				); err != nil {
					t.Error(err)
				}
				// The kernel's neighbour tables are shared by the whole machine, and too small for all the pods at once.
				return pod.Delete()
			})
		}
		must.NoError(t, group.Wait())

		if got := len(lab.Serve(t, server, udp(80)).Sources()); got != 2*pods {
			t.Errorf("the server got %d datagrams, want one from each pod over each family", got)
		}
		for _, s := range forbidden {
			if sources := s.Sources(); len(sources) > 0 {
				t.Errorf("a forbidden server was reached from %v", sources)
			}
		}
	})
}
