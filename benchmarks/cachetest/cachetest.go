// Package cachetest brings a real daemon to the point where requests wait for room in a cache.
package cachetest

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/model"
	"warmpath/benchmarks/load"
	"warmpath/daemon/daemontest"
)

// UncachedChat is an agent's first turn, which differs for every seed.
func UncachedChat(seed int) daemontest.Chat {
	text := load.Prose(rand.New(rand.NewPCG(uint64(seed), 0)), 24<<10)
	return daemontest.Chat{Turns: []string{fmt.Sprint(seed, text)}, MaxTokens: 4, Stream: true}
}

// StartShortOfCache starts a daemon in front of one engine, plays more agents than its cache holds, and fills
// that with stalled streams. It returns once one request waits for room. All are answered when the test ends.
func StartShortOfCache(t testing.TB, program string) *daemontest.Daemon {
	t.Helper()
	e := engine.StartFor(t, engine.Options{NoRecords: true, Timing: model.Config{CacheTokens: 1 << 16}})
	d := daemontest.Start(t, daemontest.Options{Program: program, YAML: "clients: {priority_header: X-Priority}", Endpoints: []string{e.URL}})
	send := func(c daemontest.Chat, priority string) {
		if a := d.Chat(c, "X-Priority", priority); a.Status != http.StatusOK || a.Err != nil {
			t.Errorf("got %d %.200q (%v)", a.Status, a.Body, a.Err)
		}
	}
	agents := make([]daemontest.Chat, 16)
	for turn := range 4 {
		for i := range agents {
			next := UncachedChat(100*turn + i)
			if turn > 0 {
				next.Turns = append(agents[i].Turns, "Go on.", next.Turns[0])
			}
			agents[i] = next
			send(next, "high")
		}
	}

	const stalled = 14
	var open sync.WaitGroup
	lift := e.Inject(engine.Fault{AfterTokens: 1, Stall: true})
	t.Cleanup(func() { lift(); open.Wait() })
	for i := range stalled {
		open.Go(func() { send(UncachedChat(1000+i), "high") })
	}
	daemontest.Eventually(t, "a full cache", func() bool { return e.Inflight() == stalled })
	open.Go(func() { send(UncachedChat(2000), "normal") })
	daemontest.Eventually(t, "a request that waits for room", func() bool { return d.Status().CacheMissingTokens > 0 })
	return d
}
