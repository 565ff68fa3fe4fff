package replay

import (
	"cmp"
	"context"
	"sync"
	"time"

	"warmpath/benchmarks/load"
)

// ClosedOverSockets plays the closed loop of shape to a router that fronts a fleet from StartFleet.
// Its clients never give up, and a turn that fails is counted and sent again.
func ClosedOverSockets(ctx context.Context, trace *Trace, shape Run, run SocketRun) (Result, error) {
	run.Speedup = cmp.Or(run.Speedup, DefaultSpeedup)
	speedup := time.Duration(run.Speedup)
	httpClient := load.NewClient()
	defer httpClient.CloseIdleConnections()
	warmUp := shape.duration() / warmUpShare
	measureFrom := time.Now().Add(warmUp / speedup)
	playing, cancel := context.WithTimeout(ctx, shape.duration()/speedup)
	defer cancel()

	var (
		mu      sync.Mutex // guards total and population
		total   tally
		players sync.WaitGroup
	)
	population, clients := newPopulation(trace, shape)
	play := func(c *client) (pause time.Duration) {
		url, body, outputTokens := run.request(trace, c.request())
		s := load.Send(playing, httpClient, url, body)
		mu.Lock()
		defer mu.Unlock()
		switch {
		case playing.Err() != nil:
			return 0
		case s.Err != nil:
			total.fail(s.Err, s.Total*speedup)
			return retryPause
		case time.Now().After(measureFrom):
			total.add(s.TTFT*speedup, s.Total-s.TTFT, s.PromptTokens, s.CachedTokens, outputTokens)
		}
		return population.advance(c)
	}
	for _, c := range clients {
		players.Go(func() {
			for pause := c.start; playing.Err() == nil; pause = play(c) {
				select {
				case <-playing.Done():
					return
				case <-time.After(pause / speedup):
				}
			}
		})
	}
	players.Wait()
	result := total.result(run.URL, 1, shape.duration()-warmUp)
	result.ClosedLoop = shape.ClosedLoop
	return result, ctx.Err()
}
