//go:build soak

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

const (
	// Conversations take turns, at about 90 a second. So one whose hit rate counts for a fault was last
	// heard of before it, and a leader that had lost the affinity could not have learnt it again.
	conversations = 1000
	// engineHeader sends a conversation's first turn to an engine that no hash would find again.
	engineHeader = "X-Engine"
)

// A talk is clients that carry on conversations, each turn through any node.
type talk struct {
	t     testing.TB
	nodes []*node
	idle  chan []string // conversations, as their turns so far
	tally tally
	stop  func()

	promptTokens, cachedTokens atomic.Int64
	// slowest is the longest time for an answer through any node but the victim.
	slowest atomic.Int64
	victim  atomic.Pointer[node]
}

// startTalk returns once every conversation has begun.
func startTalk(t testing.TB, nodes []*node, seed uint64) *talk {
	k := &talk{t: t, nodes: nodes, idle: make(chan []string, conversations)}
	ctx, cancel := context.WithCancel(context.Background())
	var beginning, running sync.WaitGroup
	k.stop = func() { cancel(); running.Wait() }
	t.Cleanup(k.stop)
	beginning.Add(clients)
	for i := range clients {
		c := newClient("", fmt.Sprint("c", i), rand.New(rand.NewPCG(seed, uint64(1+i))))
		running.Go(func() {
			defer c.http.CloseIdleConnections()
			for n := i; n < conversations; n += clients {
				k.through(c, "chat", func() result { return k.turn(c, []string{fmt.Sprint(n, " ", c.prompt(6000))}, 1) })
			}
			beginning.Done()
			beginning.Wait()
			for ctx.Err() == nil && !t.Failed() {
				time.Sleep(between(c.random, 0, 600*time.Millisecond))
				if c.random.IntN(20) == 0 {
					k.through(c, "client leaves", c.leave)
				} else {
					k.through(c, "chat, streamed", func() result { return k.turn(c, append(<-k.idle, c.prompt(0)), 20) })
				}
			}
		})
	}
	beginning.Wait()
	return k
}

// through makes a request through one of the nodes that take clients. It may fail only if that node is killed.
func (k *talk) through(c *client, kind string, request func() result) {
	var n *node
	for n == nil || n.out.Load() {
		n = k.nodes[c.random.IntN(len(k.nodes))]
	}
	c.addr = n.addr
	kills, victim, start := n.kills.Load(), k.victim.Load(), time.Now()
	r := request()
	if took := int64(time.Since(start)); n != victim && victim == k.victim.Load() && took > k.slowest.Load() {
		k.slowest.Store(took)
	}
	switch killed := kills%2 == 1 || n.kills.Load() != kills; {
	case killed && (r.outcome == cut || r.outcome == lost):
		k.tally.note("a connection ended with its balancer")
		return
	case r.outcome != whole && r.outcome != left:
		k.t.Errorf("%s %s through %s: %s: %.600s", time.Now().Format(time.StampMilli), c.id, n.addr, r.outcome, r.detail)
	}
	k.tally.add(kind, r)
}

func (k *talk) turn(c *client, turns []string, tokens int) result {
	chat, want := daemontest.Chat{Turns: turns, MaxTokens: tokens, Stream: len(turns) > 1}, engine.Reply(turns[len(turns)-1], tokens)
	request := c.request(daemontest.ChatPath, chat.JSON())
	if len(turns) == 1 {
		request.Header.Set(engineHeader, fmt.Sprint(c.random.IntN(engines)))
	}
	a := daemontest.Read(c.http.Do(request)) //nolint:bodyclose // Read closes it.
	k.idle <- append(turns, "I see.")        // so that every turn adds as much, and the hit rate is level
	if strings.Contains(a.Body, `"cached_tokens"`) && a.Err == nil {
		k.promptTokens.Add(int64(number(a.Body, `"prompt_tokens":`)))
		k.cachedTokens.Add(int64(number(a.Body, `"cached_tokens":`)))
	}
	return judge(a, c.id, want)
}

// hitRate is the percentage of prompt tokens that the engines have cached, over the answers of the next while.
func (k *talk) hitRate(while time.Duration) float64 {
	prompt, cached := k.promptTokens.Load(), k.cachedTokens.Load()
	time.Sleep(while)
	return 100 * float64(k.cachedTokens.Load()-cached) / float64(max(k.promptTokens.Load()-prompt, 1))
}
