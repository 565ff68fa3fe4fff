package e2e

import (
	"fmt"
	"io"
	"net/http"
	"sync"
	"syscall"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// A turnstile is an engine that holds each request until the test lets one go, and notes the most
// that it held at once for any one rank.
type turnstile struct {
	url   string
	letGo chan struct{}

	mu            sync.Mutex
	byRank        map[string]int
	open, arrived int
	peak          int
}

func startTurnstile(t *testing.T) *turnstile {
	s := &turnstile{letGo: make(chan struct{}), byRank: map[string]int{}}
	count := func(rank string, by int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.byRank[rank] += by
		s.open += by
		s.arrived += max(by, 0)
		s.peak = max(s.peak, s.byRank[rank])
	}
	s.url = scripted(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		rank := r.Header.Get("X-Data-Parallel-Rank")
		count(rank, 1)
		select {
		case <-s.letGo:
		case <-r.Context().Done():
		}
		count(rank, -1)
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, `{"choices":[{"message":{"content":"done"}}]}`)
	})
	return s
}

func (s *turnstile) counts() (open, arrived, peak int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.open, s.arrived, s.peak
}

func (s *turnstile) waitOpen(t *testing.T, n int) {
	t.Helper()
	eventually(t, fmt.Sprint(n, " requests at the engine"), func() bool {
		open, _, _ := s.counts()
		return open >= n
	})
}

// serve lets n requests go one by one, each time waiting until the freed place has been filled, and
// checks that no rank ever had more than its limit.
func (s *turnstile) serve(t *testing.T, n, places, rankLimit int) {
	t.Helper()
	for i := range n {
		eventually(t, "the places to be filled", func() bool {
			_, arrived, _ := s.counts()
			return arrived >= min(i+places, n)
		})
		s.letGo <- struct{}{}
	}
	if _, _, peak := s.counts(); peak != rankLimit {
		t.Errorf("the engine had %d requests at once, with a limit of %d", peak, rankLimit)
	}
}

// beginChats sends each on a connection of its own, so that it reaches the process that serves now.
func beginChats(t *testing.T, d *balancer, n int) (chats []pending) {
	d.Client.CloseIdleConnections()
	for i := range n {
		chats = append(chats, begin(t, d, chatPath, say(fmt.Sprint("request ", i)).JSON()))
	}
	return chats
}

// beginLateChat leaves a chat with the present process, which gets its body only at send.
func beginLateChat(t *testing.T, d *balancer) (send func() (wait func() answer)) {
	t.Helper()
	body := hello.JSON()
	conn := dial(t, d).send(chatLine + fmt.Sprintf("Expect: 100-continue\r\nContent-Length: %d\r\n\r\n", len(body)))
	readExactly(t, conn.reader, "HTTP/1.1 100 Continue\r\n\r\n")
	return func() func() answer { return conn.send(body).answer }
}

// waitTaken waits until the present process has n requests, queued or in flight.
func waitTaken(t *testing.T, d *balancer, n int) {
	t.Helper()
	eventually(t, fmt.Sprint(n, " requests in the daemon"), func() bool {
		status := d.Status()
		taken := status.Queued
		for _, e := range status.Endpoints {
			taken += e.Inflight
		}
		return taken == n
	})
}

func wantAllServed(t *testing.T, chats []pending) {
	t.Helper()
	for _, p := range chats {
		wantStatus(t, p.wait(), http.StatusOK)
	}
}

const longQueue = "queue: {timeout: 5m, never_shed: true}\n"

func TestLimitsHoldAcrossUpgrades(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		yaml      string
		rankLimit int
	}{
		"endpoint": {"endpoint_defaults: {max_requests: 4}\n", 4},
		"rank":     {"endpoint_defaults: {max_requests: 2, ranks: 2}\n", 2},
		"pool":     {"pools: {default: {max_requests: 4}}\n", 4},
	} {
		t.Run(name, func(t *testing.T) {
			s := startTurnstile(t)
			d := startProcess(t, daemontest.Build(t), c.yaml+longQueue+endpointsKey(s.url))
			chats := beginChats(t, d, 32)
			waitTaken(t, d, 32)
			for range 2 {
				d.Run("upgrade")
				chats = append(chats, beginChats(t, d, 8)...)
				waitTaken(t, d, 8)
			}
			s.serve(t, len(chats), 4, c.rankLimit)
			wantAllServed(t, chats)
		})
	}
}

func TestOldStreamHoldsOnlyItsPlaceAndALateRequestWaitsForOne(t *testing.T) {
	t.Parallel()
	s := startTurnstile(t)
	d := startProcess(t, daemontest.Build(t), "endpoint_defaults: {max_requests: 4}\n"+longQueue+endpointsKey(s.url))
	chats := beginChats(t, d, 1)
	s.waitOpen(t, 1)
	sendLate := beginLateChat(t, d)

	d.Run("upgrade")
	chats = append(chats, beginChats(t, d, 12)...)
	s.waitOpen(t, 4)
	waitLate := sendLate()
	waitTaken(t, d, 12)
	s.serve(t, len(chats)+1, 4, 4)
	wantAllServed(t, chats)
	wantStatus(t, waitLate(), http.StatusOK)
}

func TestDeadOrFrozenPredecessorHoldsNoPlace(t *testing.T) {
	t.Parallel()
	for name, signal := range map[string]syscall.Signal{"dead": syscall.SIGKILL, "frozen": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := startEngine(t, engine.Options{})
			d := startProcess(t, daemontest.Build(t), "endpoint_defaults: {max_requests: 1}\n"+longQueue+endpointsKey(e.URL))
			e.Inject(engine.Fault{Hang: true, Count: 1})
			beginChats(t, d, 1)
			eventually(t, "the request to arrive", func() bool { return e.Inflight() == 1 })
			old := d.PID()
			d.Run("upgrade")
			next := beginChats(t, d, 1)
			eventually(t, "the next request to queue", func() bool { return d.Status().Queued == 1 })
			d.SignalProcess(old, signal)
			defer d.SignalProcess(old, syscall.SIGCONT)
			wantAllServed(t, next)
		})
	}
}
