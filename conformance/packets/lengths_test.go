package packets

import (
	"crypto/rand"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// The veth leaves a new flow to the verdict. It must not slip through because the two read it differently.
func TestPacketsThatLookDifferentAtTheVerdict(t *testing.T) {
	onEach(t, []network{routed, bridged}, func(t *testing.T, s *site, n network) {
		pod, far := s.puppets(s.node(lab.NodeConfig{Primary: n.primary(t)}))
		for _, f := range lab.Families {
			l := lane{pod, far, f}
			denied := func(t *testing.T, mark string) {
				l.flush(t)
				if far.saw(mark) {
					t.Error("a forbidden packet arrived")
				}
			}
			t.Run(f.String()+", a length that cuts the transport header", func(t *testing.T) {
				mark := rand.Text()
				src, dst := l.ends(closedPort)
				p := wire.TCP(src, dst, "S", 1, 0, "")
				if f == lab.IPv4 {
					p.Options = []layers.IPv4Option{{OptionType: 0x9e, OptionLength: uint8(2 + len(mark)), OptionData: []byte(mark)}}
				} else {
					p = p.Behind(destination, []byte(mark)...)
				}
				last := len(p.Body) - 1
				padding := p.Body[last]
				p.Body = p.Body[:last]
				must.NoError(t, pod.Send(pod.gateway, p.EtherType(), append(p.Bytes(), padding)))
				denied(t, mark)
			})
			t.Run(f.String()+", headers in a page of their own", func(t *testing.T) {
				send := func(port uint16) (mark string) {
					mark = rand.Text()
					src, dst := l.ends(port)
					must.NoError(t, pod.Do(func() error {
						return pod.SendPaged(pod.gateway, wire.SCTP(src, dst, 0, layers.SCTPChunkTypeInit, mark))
					}))
					return mark
				}
				denied(t, send(closedPort))
				mark := send(openPort)
				must.Become(t, "the allowed packet arrived", func() bool { return far.saw(mark) })
			})
		}
		t.Run("IPv6, a length of zero", func(t *testing.T) {
			l := lane{pod, far, lab.IPv6}
			src, dst := l.ends(closedPort)
			p := wire.UDP(src, dst, "")
			frame := p.Bytes()
			copy(frame[1:], "\x0a\xbc\xde\x00\x00") // a flow label, the only field left that can carry data
			must.NoError(t, pod.Send(pod.gateway, p.EtherType(), frame))
			l.flush(t)
			if far.saw(string(frame[:7])) {
				t.Error("a forbidden packet arrived")
			}
		})
	})
}
