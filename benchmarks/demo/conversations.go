package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"warmpath/benchmarks/load"
)

// A round holds the samples of one policy, by conversation and turn.
type round [conversations][turns]load.Sample

// converse holds every conversation at once. They share a system prompt, and nothing with those of another seed.
func converse(ctx context.Context, route string, seed uint64) (*round, error) {
	client := load.NewClient()
	defer client.CloseIdleConnections()
	system := load.Prose(rand.New(rand.NewPCG(seed, 0)), 1500)
	var samples round
	var failures [conversations]error
	var all sync.WaitGroup
	for i := range conversations {
		all.Go(func() {
			random := rand.New(rand.NewPCG(seed, uint64(i+1)))
			chat := load.Chat{Model: "demo", MaxTokens: 24, Stream: true}
			chat.Say("system", system)
			for turn, size := 0, 6000; turn < turns && failures[i] == nil; turn, size = turn+1, 200 {
				chat.Say("user", load.Prose(random, size))
				s := load.Send(ctx, client, route, chat.Body())
				samples[i][turn], failures[i] = s, s.Err
				chat.Say("assistant", s.Text)
			}
		})
	}
	all.Wait()
	return &samples, errors.Join(failures[:]...)
}

func endpointOf(s load.Sample) string { return s.Header.Get("X-Warmpath-Endpoint") }

// printTurns shows the engines' own counts of cached tokens, not the daemon's predictions.
func printTurns(w io.Writer, urls []string, inTurn, byPrefix *round) {
	cells := func(s load.Sample) string {
		return fmt.Sprintf("%6c  %5d%%  %8d ms", 'A'+slices.Index(urls, endpointOf(s)), 100*s.CachedTokens/max(s.PromptTokens, 1), s.TTFT.Milliseconds())
	}
	const heads = "engine  cached  first token"
	fmt.Fprintf(w, "\n%24s%-31s%s\n  conversation  turn    %s    %s\n", "", "Round robin", "warmpath", heads, heads)
	for i := range conversations {
		for turn := range turns {
			fmt.Fprintf(w, "  %12d  %4d    %s    %s\n", i+1, turn+1, cells(inTurn[i][turn]), cells(byPrefix[i][turn]))
		}
	}
	fmt.Fprintf(w, "\nRound robin: %s\nwarmpath:    %s\n", inTurn.summary(), byPrefix.summary())
}

func (r *round) summary() string {
	const followUps = conversations * (turns - 1)
	var returned, prompt, cached int
	var waited time.Duration
	for _, conversation := range r {
		for last, s := range conversation[1:] {
			prompt, cached, waited = prompt+s.PromptTokens, cached+s.CachedTokens, waited+s.TTFT
			if endpointOf(s) == endpointOf(conversation[last]) {
				returned++
			}
		}
	}
	return fmt.Sprintf("%d of %d follow-ups returned to their engine; %d%% cached, and a mean first token of %d ms.",
		returned, followUps, 100*cached/max(prompt, 1), (waited / followUps).Milliseconds())
}
