package load

import (
	"context"
	"math/rand/v2"
	"strings"
	"sync"
	"time"
)

// Options describes a load of chats that share a system prompt. Only APIKey, Seed and the flags may be zero.
type Options struct {
	URL    string // the server, without a route
	Model  string
	APIKey string

	Rate        float64 // requests per second, as Poisson arrivals
	Duration    time.Duration
	Timeout     time.Duration // for each request
	MaxInflight int           // arrivals beyond it are dropped and counted

	Conversations int // open at once; more start when every one of them awaits an answer
	Turns         int // requests in a conversation
	SystemBytes   int
	TurnBytes     int
	OutputTokens  int
	Stream        bool
	Seed          uint64
}

type conversation struct {
	Chat
	turns int
}

// runner is the state that arrivals and answers share.
type runner struct {
	opts   Options
	system string

	mu       sync.Mutex
	idle     []*conversation
	inflight int
	tally    tally
}

// Run offers the load, waits for the answers, and reports. Cancelling ctx ends it early.
func Run(ctx context.Context, opts Options) Report {
	client := NewClient()
	defer client.CloseIdleConnections()
	url := strings.TrimSuffix(strings.TrimRight(opts.URL, "/"), "/v1") + "/v1/chat/completions"
	arrivals, text := rand.New(rand.NewPCG(opts.Seed, 1)), rand.New(rand.NewPCG(opts.Seed, 2))
	r := &runner{opts: opts, system: Prose(text, opts.SystemBytes)}

	var requests sync.WaitGroup
	start := time.Now()
	for offset := 0.0; offset < opts.Duration.Seconds(); offset += arrivals.ExpFloat64() / opts.Rate {
		due := start.Add(time.Duration(offset * float64(time.Second)))
		select {
		case <-time.After(time.Until(due)):
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			break
		}
		c := r.take()
		if c == nil {
			continue
		}
		c.Say("user", Prose(text, opts.TurnBytes))
		requests.Go(func() {
			limited, cancel := context.WithTimeout(ctx, opts.Timeout)
			defer cancel()
			r.finish(c, send(limited, client, url, opts.APIKey, c.Body(), due))
		})
	}
	requests.Wait()
	return r.tally.report(time.Since(start))
}

// take returns the conversation that the next arrival continues or starts, or nil if it must be dropped.
func (r *runner) take() *conversation {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.inflight >= r.opts.MaxInflight {
		r.tally.Dropped++
		return nil
	}
	r.inflight++
	if len(r.idle) > 0 && len(r.idle)+r.inflight > r.opts.Conversations {
		c := r.idle[0]
		r.idle = r.idle[1:]
		return c
	}
	c := &conversation{Chat: Chat{Model: r.opts.Model, MaxTokens: r.opts.OutputTokens, Stream: r.opts.Stream}}
	if r.system != "" {
		c.Say("system", r.system)
	}
	return c
}

func (r *runner) finish(c *conversation, s Sample) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.inflight--
	r.tally.add(s)
	if c.turns++; s.Err == nil && c.turns < r.opts.Turns {
		c.Say("assistant", s.Text)
		r.idle = append(r.idle, c)
	}
}
