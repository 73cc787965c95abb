package packets

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// Only the subject is isolated here, so its side alone must do the cutting.
func TestRevokedConnectionsAreCutAndOthersUntouched(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node, far := s.node(lab.NodeConfig{}), s.plainNode(lab.PTP)
		subject, friend, peer := s.pod(node, "subject"), s.pod(node, "friend"), s.pod(far, "team/peer")
		trusted := peers("{namespaceSelector: {matchLabels: {trusted: 'yes'}}, podSelector: {matchLabels: {app: peer}}}")
		demoted := isolated("demoted", pods("friend"))
		viaService := serve(t, node, service{backends: []*lab.Host{peer.Host}, targetPort: heldPort})
		trust := func(answer string) {
			s.Write("team.yaml", fmt.Sprintf("{apiVersion: v1, kind: Namespace, metadata: {name: team, labels: {trusted: '%s'}}}", answer))
		}
		restore := func() {
			trust("yes")
			s.enforce(isolated("subject", pods("friend"), trusted), demoted)
			s.relabel(subject, "subject")
			s.relabel(peer, "peer")
		}
		restore()
		outward, inward := s.startTraffic(subject.Host, friend.Host), s.startTraffic(friend.Host, subject.Host)

		for _, change := range []struct {
			name   string
			revoke func()
		}{
			{"the rule", func() { s.enforce(isolated("subject", pods("friend")), demoted) }},
			{"the pod's labels", func() { s.relabel(subject, "demoted") }},
			{"the peer's labels", func() { s.relabel(peer, "untrusted") }},
			{"the labels of the peer's namespace", func() { trust("no"); s.settle() }},
		} {
			t.Run(change.name, func(t *testing.T) {
				var held [2]lab.Pairs
				for i := range held {
					held[i] = append(held[i], s.hold(subject.Host, peer.Host)...)
					held[i] = append(held[i], s.hold(peer.Host, subject.Host)...)
					held[i] = append(held[i], s.holdVia(subject.Host, viaService)...)
				}
				cut := watchCounter(t, node, "cut")
				change.revoke()
				held[0].ExpectCut(t, true)
				held[1].ExpectCut(t, false)
				if want := uint64(2 * len(held[0])); cut() < want {
					t.Errorf("%d cuts were counted, want %d", cut(), want)
				}
			})
			restore()
		}
		outward.stop(t)
		inward.stop(t)
	})
}

func TestAnAddressThatChangesOwnerEndsItsFlows(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node, far := s.node(lab.NodeConfig{}), s.plainNode(lab.PTP)
		// The client may call every owner, so only the change of owner can end a flow.
		s.enforce(ingress("client", pods("control")), egress("client", pods("owner")), isolated("heir", pods("client")))
		client := deafPuppet(t, s.pod(node, "client").Host)
		start := func(on *lab.Node, name string, addrs []netip.Addr) (*lab.Pod, *puppet) {
			spec := spec(name)
			spec.Addrs = addrs
			pod := s.start(on.NewPod(spec))
			forgetNeighbours(t, on.Host)
			return pod, deafPuppet(t, pod.Host)
		}
		_, control := start(node, "control", nil)

		for _, on := range []*lab.Node{node, far} {
			t.Run("a peer on "+on.Name, func(t *testing.T) {
				pod, first := start(on, "owner-1"+on.Name, nil)
				replies := map[lab.Family]func(string) wire.Packet{}
				for _, f := range lab.Families {
					replies[f] = lane{client, first, f}.converse(t, openPort)
				}
				first.Close()
				must.NoError(t, pod.Delete())
				_, second := start(on, "owner-2"+on.Name, pod.Addrs)
				for _, f := range lab.Families {
					// A flow of its own shows that the new owner's packets do get there.
					own := lane{client, second, f}.converse(t, openPort)
					must.NoError(t, second.send(replies[f]("inherited"+on.Name)))
					lane{second, client, f}.expect(t, true, own)
					if client.saw("inherited" + on.Name) {
						t.Errorf("over %s the new owner could answer on the old one's flow", f)
					}
				}
			})
		}

		t.Run("the pod itself", func(t *testing.T) {
			pod, first := start(node, "testator", nil)
			replies := map[lab.Family]func(string) wire.Packet{}
			for _, f := range lab.Families {
				replies[f] = lane{first, control, f}.converse(t, openPort)
			}
			first.Close()
			must.NoError(t, pod.Delete())
			s.enforce(ingress("heir", pods("control")))
			_, heir := start(node, "heir", pod.Addrs)
			for _, f := range lab.Families {
				lane{control, heir, f}.expect(t, false, replies[f])
			}
		})
	})
}
