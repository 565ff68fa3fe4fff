package guards

import (
	"math"
	"sync"
	"sync/atomic"
	"testing"
)

func wantLoad(t *testing.T, g *Gauge, requests, prefillTokens int) {
	t.Helper()
	if load := g.Load(); load.Requests() != requests || load.PrefillTokens() != prefillTokens {
		t.Fatalf("load is %d requests and %d tokens, want %d and %d", load.Requests(), load.PrefillTokens(), requests, prefillTokens)
	}
}

// loaded starts from a load of 5, so that a double release shows as well as a leak.
func loaded() *Gauge {
	g := new(Gauge)
	for range 5 {
		new(Lease).Reserve(g, 10)
	}
	return g
}

func TestLeaseReturnsEachShareOnce(t *testing.T) {
	g := loaded()
	var l Lease
	l.EndPrefill()
	l.Release()
	for range 2 {
		l.Reserve(g, 700)
		wantLoad(t, g, 6, 750)
		if first, second := l.EndPrefill(), l.EndPrefill(); first != 700 || second != 0 {
			t.Fatalf("EndPrefill returned %d and %d", first, second)
		}
		wantLoad(t, g, 6, 50)
		if first, second := l.Release(), l.Release(); first.Requests() != 1 || second != 0 {
			t.Fatalf("Release returned %x and %x", first, second)
		}
		l.EndPrefill()
		wantLoad(t, g, 5, 50)
	}
}

func TestRacingReturnsCountOnce(t *testing.T) {
	g := loaded()
	for range 2000 {
		var l Lease
		l.Reserve(g, 33)
		var wg sync.WaitGroup
		for range 2 {
			wg.Go(func() { l.EndPrefill() })
			wg.Go(func() { l.Release() })
		}
		wg.Wait()
		wantLoad(t, g, 5, 50)
	}
}

func TestCloseAndLimitRefuseButKeepTheCount(t *testing.T) {
	g := loaded()
	var held, l Lease
	held.Reserve(g, 0)
	g.Close()
	if l.Reserve(g, 1) {
		t.Error("a closed gauge gave a lease")
	}
	held.Release()
	if !g.Load().Closed() {
		t.Error("a release reopened the gauge")
	}
	g.Open()
	g.SetLimit(5)
	if l.Reserve(g, 1) {
		t.Error("a full gauge gave a lease")
	}
	wantLoad(t, g, 5, 50)
	if g.SetLimit(0); !l.Reserve(g, 1) {
		t.Error("an unlimited gauge refused")
	}
}

func TestStaleReadingIsRefused(t *testing.T) {
	g := loaded()
	seen := g.Load()
	if !new(Lease).ReserveIfUnchanged(g, seen, 1) || new(Lease).ReserveIfUnchanged(g, seen, 1) {
		t.Error("one reading should give exactly one lease")
	}
}

func TestContentionNeitherPassesTheLimitNorMeansFull(t *testing.T) {
	for _, limit := range []int{3, 8} {
		var g Gauge
		g.SetLimit(limit)
		var inside, refused atomic.Int64
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				for range 5000 {
					var l Lease
					if !l.Reserve(&g, 9) {
						refused.Add(1)
						continue
					}
					if n := inside.Add(1); n > int64(limit) {
						t.Errorf("%d leases under a limit of %d", n, limit)
					}
					inside.Add(-1)
					l.Release()
				}
			})
		}
		wg.Wait()
		wantLoad(t, &g, 0, 0)
		if limit == 8 && refused.Load() > 0 {
			t.Errorf("%d refusals with room for all", refused.Load())
		}
	}
}

func TestAbsurdPrefillCannotSpillIntoTheCount(t *testing.T) {
	g := loaded()
	leases := make([]Lease, 3)
	for i, tokens := range []int{math.MaxInt, -4, 1 << 39} {
		leases[i].Reserve(g, tokens)
	}
	wantLoad(t, g, 8, int(prefillMask))
	for i := range leases {
		leases[i].Release()
	}
	wantLoad(t, g, 5, 50)
}

func TestReservingAHeldLeasePanics(t *testing.T) {
	g := loaded()
	defer func() {
		if recover() == nil {
			t.Error("no panic")
		}
		wantLoad(t, g, 6, 50)
	}()
	var l Lease
	l.Reserve(g, 0)
	l.Reserve(g, 0)
}
