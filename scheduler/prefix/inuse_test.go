package prefix

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestAKeptCountOfTokensInUseIsNeverStale(t *testing.T) {
	x, random := NewTextIndex(20_000), rand.New(rand.NewPCG(1, 2))
	var (
		prompts []*Chain
		open    []*Undo
		now     time.Duration
	)
	for seed := range 30 {
		prompts = append(prompts, prompt(seed))
	}
	check := func(ago int) {
		t.Helper()
		since := now - time.Duration(ago)
		if got, want := x.InUse(since), x.countInUse(since).tokens; got != want {
			t.Fatalf("at %d, %d tokens are in use since %d, want %d", now, got, since, want)
		}
	}
	for range 2000 {
		now += time.Duration(random.IntN(2))
		check(10)
		switch lot := random.IntN(100); {
		case lot < 1:
			exported := x.Export()
			x.Clear()
			check(10)
			if err := x.Import(exported); err != nil {
				t.Fatal(err)
			}
		case lot < 5:
			x.SetCapacity(10_000 << random.IntN(4))
		case lot < 50 || len(open) == 0:
			open = append(open, new(Undo))
			x.Record(prompts[random.IntN(len(prompts))], 1000, open[len(open)-1])
		default:
			i := random.IntN(len(open))
			if lot < 70 {
				x.Forget(open[i], lot%2 == 0)
			} else {
				x.Confirm(open[i])
				check(10)
				x.End(open[i], 10, now)
			}
			open = slices.Delete(open, i, i+1)
		}
		check(10)
		check(random.IntN(20))
	}
}
