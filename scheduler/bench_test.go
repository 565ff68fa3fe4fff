package scheduler

import (
	"context"
	"fmt"
	"sync"
	"syscall"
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
	ids := make([]uint32, promptTokens)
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
		req.TokenIDs = ids
		stored := prefix.Stored{BlockSize: 512, Tokens: tokenize(req)}
		for j := 0; j < promptTokens; j += 512 {
			stored.Hashes = append(stored.Hashes, uint64(min(j/(promptTokens/8), 1)*i)<<32|uint64(j))
		}
		ticket.Endpoint.Tokens().Follow(true)
		if err := ticket.Endpoint.Tokens().Store(stored); err != nil {
			tb.Fatal(err)
		}
	}
	return s, requests
}

// tokenize makes the shared buffer of ids this request's own, from the end of the system prompt on.
// As in the proxy, the ids are in the processor's cache because they have just been written.
func tokenize(req *Request) []uint32 {
	if len(req.TokenIDs) > 0 {
		req.TokenIDs[len(req.TokenIDs)/8] = uint32(req.Chain.Sum())
	}
	return req.TokenIDs
}

func cycle(s *Scheduler, req *Request, ticket *Ticket) {
	tokenize(req)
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
	// Under the race detector sync.Pool drops a random quarter of what it is given. Refilling it with
	// a value that has been used before keeps those losses out of the count.
	var refills [2]int
	for i, pool := range []*sync.Pool{&s.picks, &s.undos} {
		spare := pool.Get()
		*pool = sync.Pool{New: func() any { refills[i]++; return spare }}
	}
	for _, req := range requests {
		if allocations := testing.AllocsPerRun(20, func() { cycle(s, req, &ticket) }); allocations != 0 {
			t.Fatalf("a pick allocates %v times", allocations)
		}
	}
	if max(refills[0], refills[1]) >= 20*len(requests) {
		t.Errorf("pooled values are not given back: %v refills", refills)
	}
}

// cpuTime is steadier than the wall clock on a busy machine.
func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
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
				// Such a cache thrashes, and the wait for room in it would be timed too.
				for _, r := range requests {
					r.NoCacheWait = true
				}
			}
			var ticket Ticket
			b.ReportAllocs()
			defer func(start time.Duration) { b.ReportMetric(float64(cpuTime(b)-start)/float64(b.N), "cpu-ns/op") }(cpuTime(b))
			for i := 0; b.Loop(); i++ {
				cycle(s, requests[i%len(requests)], &ticket)
			}
		})
	}
}
