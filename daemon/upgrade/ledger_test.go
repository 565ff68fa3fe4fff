package upgrade

import (
	"maps"
	"math/rand/v2"
	"testing"
)

// oneLimit is a process with one limit, named "e".
type oneLimit struct {
	ledger
	use       Usage
	elsewhere int
	noQueue   bool
}

func newOneLimit(use Usage) *oneLimit {
	p := &oneLimit{use: use}
	p.limits = p
	return p
}

func (p *oneLimit) Usage() map[string]Usage                         { return map[string]Usage{"e": p.use} }
func (p *oneLimit) SetElsewhere(places map[string]int)              { p.elsewhere = places["e"] }
func (p *oneLimit) Estimate(inflight map[string]int) map[string]int { return maps.Clone(inflight) }
func (p *oneLimit) Queues() bool                                    { return !p.noQueue }

// room is how many more requests it would start.
func (p *oneLimit) room() int { return max(p.use.Limit-p.elsewhere-p.use.Inflight, 0) }

func exchange(earlier, later *oneLimit) { earlier.accept(later.grant(earlier.claim())) }

func TestLedgerDividesALimit(t *testing.T) {
	for name, c := range map[string]struct {
		earlier, later         Usage
		noQueue                bool
		earlierRoom, laterRoom int
	}{
		"the old queue goes first":          {Usage{4, 3, 28}, Usage{4, 0, 5}, false, 1, 0},
		"a long stream holds one place":     {Usage{4, 1, 0}, Usage{4, 0, 9}, false, 0, 3},
		"a late request waits for a place":  {Usage{4, 1, 1}, Usage{4, 3, 9}, false, 0, 0},
		"and gets the next that is freed":   {Usage{4, 1, 1}, Usage{4, 2, 9}, false, 1, 0},
		"the upgrade raises the limit":      {Usage{4, 4, 28}, Usage{6, 0, 5}, false, 0, 2},
		"the upgrade lowers the limit":      {Usage{4, 1, 28}, Usage{2, 0, 5}, false, 1, 0},
		"the upgrade adds the limit":        {Usage{0, 3, 7}, Usage{4, 0, 5}, false, 0, 1},
		"the upgrade removes the limit":     {Usage{4, 2, 28}, Usage{0, 50, 0}, false, 2, 0},
		"without a queue nothing is waited": {Usage{4, 1, 0}, Usage{4, 1, 0}, true, 3, 2},
	} {
		earlier, later := newOneLimit(c.earlier), newOneLimit(c.later)
		earlier.noQueue = c.noQueue
		exchange(earlier, later)
		if earlier.room() != c.earlierRoom || later.room() != c.laterRoom {
			t.Errorf("%s: there is room for %d and %d, want %d and %d", name, earlier.room(), later.room(), c.earlierRoom, c.laterRoom)
		}
	}
}

// Requests arrive, start and end in three processes, while claims and grants take any time to travel.
func TestLedgerNeverOpensAPlaceTwice(t *testing.T) {
	const limit = 4
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		line := []*oneLimit{newOneLimit(Usage{limit, random.IntN(limit + 1), random.IntN(6)})}
		var claims, grants [2]map[string]int // under way, from and to each retiring process
		deliver := func(i int) {
			switch {
			case claims[i] != nil:
				claims[i], grants[i] = nil, line[i+1].grant(claims[i])
			case grants[i] != nil:
				line[i].accept(grants[i])
				grants[i] = nil
			default:
				claims[i] = line[i].claim()
			}
		}
		step := func(arrivals bool) (inflight, waiting int) {
			i := random.IntN(len(line))
			switch p, action := line[i], random.IntN(6); {
			case action == 0 && arrivals:
				p.use.Waiting++
			case action == 1 && p.use.Inflight > 0:
				p.use.Inflight--
			case action == 2 && p.use.Waiting > 0 && p.room() > 0:
				p.use.Waiting--
				p.use.Inflight++
			case action > 2 && i < len(line)-1:
				deliver(i)
			}
			for _, p := range line {
				inflight += p.use.Inflight
				waiting += p.use.Waiting
			}
			if inflight > limit {
				t.Fatalf("seed %d: %d requests are in flight", seed, inflight)
			}
			return inflight, waiting
		}
		for i := range 2 {
			// A successor has answered the first claim before it takes a request.
			line = append(line, newOneLimit(Usage{Limit: limit}))
			deliver(i)
			deliver(i)
			for range 500 {
				step(true)
			}
		}
		for steps := 0; ; steps++ {
			if inflight, waiting := step(false); inflight+waiting == 0 {
				break
			}
			if steps > 100_000 {
				t.Fatalf("seed %d: requests wait for ever", seed)
			}
		}
	}
}

func TestSilentNeighbourLosesItsPlaces(t *testing.T) {
	wantRoomAfter := func(name string, p *oneLimit, ticks int, tick func() bool) {
		t.Helper()
		for range ticks - 1 {
			tick()
		}
		if before := p.room(); before != 0 || !tick() || p.room() != 4 {
			t.Errorf("%s: the room went from %d to %d", name, before, p.room())
		}
	}
	earlier, later := newOneLimit(Usage{4, 4, 0}), newOneLimit(Usage{4, 0, 1})
	for range 2 * silentTicks {
		exchange(earlier, later)
		later.estimate(nil)
		if later.tickPredecessor() || earlier.tickSuccessor() {
			t.Fatal("a neighbour that answers lost its places")
		}
	}
	exchange(earlier, later)
	wantRoomAfter("a frozen predecessor", later, silentTicks, later.tickPredecessor)
	if exchange(earlier, later); later.room() != 0 {
		t.Error("a predecessor that runs again did not get its places back")
	}

	earlier.use.Inflight = 0
	earlier.claim()
	wantRoomAfter("a frozen successor", earlier, silentTicks, earlier.tickSuccessor)

	later = newOneLimit(Usage{4, 0, 1})
	later.estimate(map[string]int{"e": 4})
	wantRoomAfter("a predecessor that makes no claims", later, estimateTicks, later.tickPredecessor)
}
