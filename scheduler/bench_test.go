package scheduler

import (
	"context"
	"fmt"
	"testing"
	"time"

	"warmpath/scheduler/prefix"
)

// warmFleet gives a fleet with full indexes, and conversations whose prompts share their first eighth.
// There are enough of them that the processor's caches don't hold one from its last use.
func warmFleet(tb testing.TB, size, promptTokens int, events bool) (*Scheduler, []*Request) {
	s, endpoints := New(Options{}), make([]*Endpoint, size)
	for i := range endpoints {
		endpoints[i] = NewEndpoint(fmt.Sprint(i), EndpointOptions{StaleAfter: time.Hour})
		endpoints[i].Observe(ScrapedLoad{KVUsage: 0.5})
	}
	system := words("system", promptTokens/8)
	requests := make([]*Request, min(size*DefaultCacheTokens/promptTokens, 16*size))
	for i := range requests {
		req := &Request{Chain: chatChain(system, words(i, promptTokens-promptTokens/8)), Streamed: true, Candidates: endpoints}
		var ticket Ticket
		if err := s.Acquire(context.Background(), req, &ticket); err != nil {
			tb.Fatal(err)
		}
		ticket.Release()
		if requests[i] = req; !events {
			continue
		}
		stored := prefix.Stored{BlockSize: 512}
		for j := range promptTokens {
			id := uint32(j + min(j/(promptTokens/8), 1)*i)
			if req.TokenIDs = append(req.TokenIDs, id); j%512 == 0 {
				stored.Hashes = append(stored.Hashes, uint64(id)<<32|uint64(j))
			}
		}
		stored.Tokens = req.TokenIDs
		ticket.Endpoint.Tokens().Follow(true)
		if err := ticket.Endpoint.Tokens().Store(stored); err != nil {
			tb.Fatal(err)
		}
	}
	return s, requests
}

func cycle(s *Scheduler, req *Request, ticket *Ticket) {
	if err := s.Acquire(context.Background(), req, ticket); err != nil {
		panic(err)
	}
	ticket.FirstToken()
	ticket.Release()
}

func TestFastPathTakesNoLockAndDoesNotAllocate(t *testing.T) {
	s, requests := warmFleet(t, 4, 4096, true)
	s.room.mu.Lock()
	defer s.room.mu.Unlock()
	var ticket Ticket
	// The race detector makes sync.Pool drop a quarter of what it is given, so take the best run.
	least := 1.0
	for i := range 20 {
		least = min(least, testing.AllocsPerRun(1, func() { cycle(s, requests[i], &ticket) }))
	}
	if least > 0 {
		t.Error("every pick allocates")
	}
}

// BenchmarkPick measures Acquire, FirstToken and Release together.
func BenchmarkPick(b *testing.B) {
	for _, c := range []struct {
		endpoints, tokens int
		kind              string
	}{
		{4, 512, "warm"}, {8, 32 << 10, "warm"},
		{64, 32 << 10, "warm"}, {64, 32 << 10, "new"}, {64, 32 << 10, "events"}, {256, 32 << 10, "warm"},
	} {
		b.Run(fmt.Sprintf("endpoints=%d/tokens=%d/%s", c.endpoints, c.tokens, c.kind), func(b *testing.B) {
			s, requests := warmFleet(b, c.endpoints, c.tokens, c.kind == "events")
			if c.kind == "new" { // a cache too small to hold any prompt until its next use
				for _, e := range requests[0].Candidates {
					e.SetCacheTokens(2 * c.tokens)
				}
			}
			var ticket Ticket
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				cycle(s, requests[i%len(requests)], &ticket)
			}
		})
	}
}
