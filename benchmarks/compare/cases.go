package compare

import (
	"bytes"
	"math/rand/v2"

	"warmpath/benchmarks/compare/rig"
	"warmpath/benchmarks/load"
)

// Case is one load that peers are compared on.
type Case struct {
	Name  string
	About string

	load      rig.Load // without its bodies
	bodyBytes int
	endpoints int
	tokens    tokenizing
	peers     []string // nil is every peer that applies
}

// tokenizing says what warmpath does about tokens in a case.
type tokenizing int

const (
	untokenized tokenizing = iota
	counted                // it has a tokenizer, and otherwise its defaults
	awaited                // a rule on tokens makes each request wait for its ids, as KV events would
)

// replayCase plays a trace over simulated engines, and has none of the other fields.
const replayCase = "replay"

// Cases lists the cases in the order that they run.
func Cases() []Case {
	busy := rig.Load{Connections: 32}
	paced := func(rate float64) rig.Load { return rig.Load{Connections: 32, Rate: rate} }
	streams := func(n int, rate float64) rig.Load { return rig.Load{Streams: n, EventRate: rate} }
	ours := []string{warmpath, baseline}
	routers := []string{warmpath, baseline, vllmRouter, smg}
	return []Case{
		{"turn", "a 20 KB chat answered by 400 events, on 200 streams at 40 events a second", rig.Load{Streams: 200, EventRate: 40, Events: 400}, 20_000, 8, untokenized, nil},
		{"chat-2k", "2 KB chats on 32 busy connections", busy, 2000, 8, untokenized, nil},
		{"chat-2k-paced", "2 KB chats, 1,000 a second", paced(1000), 2000, 8, untokenized, nil},
		{"chat-100k", "100 KB chats on 32 busy connections", busy, 100_000, 8, untokenized, nil},
		{"chat-100k-paced", "100 KB chats, 200 a second", paced(200), 100_000, 8, untokenized, nil},
		{"exact-100k", "the next turn of warm 100 KB chats, 200 a second; warmpath tokenizes", paced(200), 100_000, 8, counted, routers},
		{"exact-100k-waited", "the same, and each request waits for its ids", paced(200), 100_000, 8, awaited, routers},
		{"events-even", "200 streams at 40 events a second, evenly spaced", streams(200, 40), 2000, 8, untokenized, nil},
		{"events-burst", "1,000 streams at 20 events a second, all at once", rig.Load{Streams: 1000, EventRate: 20, Burst: true}, 2000, 8, untokenized, nil},
		{"streams-500", "500 streams at 2 events a second", streams(500, 2), 2000, 8, untokenized, ours},
		{"streams-5000", "5,000 streams at 2 events a second", streams(5000, 2), 2000, 8, untokenized, []string{warmpath, baseline, haproxy, nginx, vllmRouter, smg}},
		{"streams-5000-100k", "5,000 streams begun by 100 KB chats", streams(5000, 2), 100_000, 8, untokenized, ours},
		{"chat-1m", "1 MB chats on 32 busy connections", busy, 1_000_000, 8, untokenized, ours},
		{"endpoints-80", "2 KB chats on 32 busy connections, over 80 endpoints", busy, 2000, 80, untokenized, ours},
		{Name: replayCase, About: "a chat trace over eight simulated engines", peers: append(routers, kvAware)},
	}
}

// warm reports whether the case's chats continue conversations that have been seen.
func (c *Case) warm() bool { return c.tokens != untokenized }

func (c *Case) unit() string {
	switch {
	case c.load.Events > 0:
		return "turn"
	case c.load.Streams > 0:
		return "event"
	}
	return "request"
}

// bodies returns chats that share a system prompt. Each request's own digits open the first user message, so that
// all the rest is new to a router; in a warm conversation they open the last.
func (c *Case) bodies() []rig.Body {
	const gap = "################"
	random := rand.New(rand.NewPCG(1, 1))
	system := load.Prose(random, min(c.bodyBytes/4, 4000))
	bodies := make([]rig.Body, 8)
	for i := range bodies {
		chat := load.Chat{Model: rig.Model, MaxTokens: 1024, Stream: c.load.Streams > 0}
		chat.Say("system", system)
		history := (c.bodyBytes - len(system) - 400) * 99 / 100
		turns := max(1, history/5000)
		for range turns {
			chat.Say("user", load.Prose(random, history/turns/2-40))
			chat.Say("assistant", load.Prose(random, history/turns/2-40))
		}
		chat.Say("user", "")
		chat.Messages[len(chat.Messages)-1].Content = load.Prose(random, c.bodyBytes-len(chat.Body())-len(gap))
		own := &chat.Messages[1]
		if c.warm() {
			own = &chat.Messages[len(chat.Messages)-1]
		}
		own.Content = gap + own.Content
		bodies[i].Before, bodies[i].After, _ = bytes.Cut(chat.Body(), []byte(gap))
	}
	return bodies
}
