package model

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestLabelsAnswerAsTheirMapDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	keys := append([]string{"", "a", "app", "app.kubernetes.io", "z", "ÿ", "\u0080", "a=b,c"}, commonKeys...)
	for range 2000 {
		set := map[string]string{}
		for range random.IntN(len(keys)) {
			set[keys[random.IntN(len(keys))]] = []string{"", "þ", fmt.Sprint(random.Int())}[random.IntN(3)]
		}
		l := LabelsOf(set)
		if !maps.Equal(l.Set(), set) || l.Len() != len(set) {
			t.Fatalf("%q came back as %d labels, %q", set, l.Len(), l.Set())
		}
		for _, key := range keys {
			want, has := set[key]
			if got, found := l.Lookup(key); got != want || found != has {
				t.Fatalf("%q has %q: got %q, %t", set, key, got, found)
			}
		}
	}
}

func TestBytesThatAreNoTextForgeNoLabel(t *testing.T) {
	l := LabelsOf(map[string]string{"app": "web" + startOfKey + "role" + startOfValue + "admin", "\x80": "x", "b" + startOfKey + "role": "admin"})
	if keys := slices.Collect(maps.Keys(l.Set())); !slices.Equal(keys, []string{"app"}) || l.Get("app") == "web" {
		t.Errorf("got %q", l.Set())
	}
}
