package chain

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"

	"github.com/latch-policy/latch/internal/must"
	"github.com/latch-policy/latch/internal/settings"
)

// runtimeView returns the entries that libcni finds in a list: ours and the others.
func runtimeView(t *testing.T, text []byte) (ours, others []string) {
	t.Helper()
	network, err := libcni.NetworkConfFromBytes(text)
	if err != nil {
		t.Fatalf("a runtime refuses %q: %v", text, err)
	}
	for _, p := range network.Plugins {
		if p.Network.Type == pluginName {
			ours = append(ours, string(p.Bytes))
		} else {
			others = append(others, string(p.Bytes))
		}
	}
	return ours, others
}

// FuzzChaining checks every file that the installer would edit against the runtimes' own reader.
func FuzzChaining(f *testing.F) {
	f.Add(lone, true)
	f.Add(flannel, true)
	f.Add(strings.ReplaceAll(flannel, "\n", "\r\n"), false)
	for _, plugins := range []string{
		`[{"type":"ptp"}, {"type":"latch","runDir":"/new","timeout":"5s"}, {"type":"bandwidth"}]`,
		`[{"type":"latch"},{"type":"ptp","s":"]},{\"type\":\"latch\"}"}, {"type":"latch"} ]`,
		`[{"type":"a"}],"plugins":[{"type":"b","plugins":[]}]`,
		`[{"type":"ptp"},{"type":"\u006catch","runDir":"/new"}]`,
		`[{"type":"ptp"},{"type":"latch","Type":"tuning"}]`,
		`[{"type":"ptp"},{"type":"latch","type":null}]`,
	} {
		f.Add(`{"cniVersion":"1.0.0","name":"n","plugins":`+plugins+`}`, false)
	}
	node := Node{ConfDir: f.TempDir(), RunDir: "/new"}
	chain := func(name string, text []byte) ([]byte, error) {
		p := plan{source: name, old: snapshot{text: text}, copy: node.ConfDir + "/a" + settings.CopySuffix}
		err := node.fill(&p, nil)
		if err != nil || p.refusal != nil || isList(name) {
			return p.text, errors.Join(err, p.refusal)
		}
		return p.copyText, nil
	}
	f.Fuzz(func(t *testing.T, text string, isLone bool) {
		name, before := "a.conflist", []byte(text)
		if isLone {
			name = "a.conf"
		}
		after, err := chain(name, before)
		if err != nil {
			return
		}
		if isLone {
			before, _ = listOf(before)
		}
		oldOurs, wantOthers := runtimeView(t, before)
		ours, others := runtimeView(t, after)
		if len(ours) != 1 || !slices.Equal(others, wantOthers) {
			t.Fatalf("%q became %q", before, after)
		}
		if s, _, err := settings.Parse([]byte(ours[0])); err != nil || s.RunDir != node.RunDir {
			t.Fatalf("the plugin reads %s as %+v, %v", ours[0], s, err)
		}
		if again, err := chain("a.conflist", after); err != nil || !bytes.Equal(again, after) {
			t.Fatalf("a second pass turns %q into %q, %v", after, again, err)
		}
		back, err := unchained(after)
		must.NoError(t, err)
		if left, others := runtimeView(t, back); len(left) > 0 || !slices.Equal(others, wantOthers) || len(oldOurs) == 0 && !bytes.Equal(back, before) {
			t.Fatalf("%q was unchained to %q", before, back)
		}
	})
}
