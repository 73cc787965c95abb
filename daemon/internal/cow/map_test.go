package cow

import (
	"maps"
	"math/rand/v2"
	"testing"
)

func TestClonesDoNotSeeEachOthersWrites(t *testing.T) {
	type pair struct {
		got  Map[int, int]
		want map[int]int
	}
	random := rand.New(rand.NewPCG(1, 2))
	pairs := []*pair{{want: map[int]int{}}}
	for step := range 200_000 {
		p, key := pairs[random.IntN(len(pairs))], random.IntN(5000)
		switch {
		case step%10_000 == 9999:
			pairs = append(pairs, &pair{p.got.Clone(), maps.Clone(p.want)})
		case step%3 == 0:
			p.got.Delete(key)
			delete(p.want, key)
		default:
			p.got.Set(key, step)
			p.want[key] = step
		}
	}
	for i, p := range pairs {
		if !maps.Equal(maps.Collect(p.got.All()), p.want) || p.got.Len() != len(p.want) {
			t.Fatalf("map %d differs from a plain one, with %d entries against %d", i, p.got.Len(), len(p.want))
		}
		for key := range 5000 {
			want, there := p.want[key]
			if got, ok := p.got.Lookup(key); got != want || ok != there {
				t.Fatalf("map %d has %d, %t for key %d, want %d, %t", i, got, ok, key, want, there)
			}
		}
	}
}
