package tokenpool

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

// sleeper is a worker that notes when each job ends, counted from its start.
func sleeper(t *testing.T, config Config) (pool *Pool, ends func() []time.Duration) {
	pool, start := stalled(t, config), time.Now()
	var times []time.Duration
	go func() {
		for lane := &pool.queue.quick; ; {
			job, _ := pool.queue.take(lane, new(int))
			if job == nil {
				return
			}
			next := job.step(nil, false)
			if next == finished {
				times = append(times, time.Since(start))
			}
			pool.queue.settle(job, lane, next)
		}
	}()
	synctest.Wait()
	return pool, func() []time.Duration {
		time.Sleep(time.Second)
		synctest.Wait()
		return times
	}
}

func TestCountsThatNoRequestWaitsForShareAWakeUp(t *testing.T) {
	const ms = time.Millisecond
	unhurried := func(t *testing.T, pool *Pool) { tokenize(t, pool, Request{Body: chat("Hello"), NoWait: true}) }
	for _, test := range []struct {
		name       string
		queueBytes int
		// Unhurried requests come after these gaps. last, if set, follows them a millisecond later.
		gaps []time.Duration
		last func(*testing.T, *Pool)
		want []time.Duration
	}{
		{name: "rare ones are counted at once", gaps: []time.Duration{0, 50 * ms, 70 * ms}, want: []time.Duration{0, 50 * ms, 120 * ms}},
		{
			name: "frequent ones are gathered", gaps: []time.Duration{0, 10 * ms, 30 * ms, 20 * ms, 100 * ms},
			want: []time.Duration{0, 50 * ms, 50 * ms, 100 * ms, 160 * ms},
		},
		{
			name: "many don't wait", gaps: slices.Repeat([]time.Duration{ms}, 1+maxGathered),
			want: append([]time.Duration{ms}, slices.Repeat([]time.Duration{(1 + maxGathered) * ms}, maxGathered)...),
		},
		{
			name: "nor do those that crowd the queue", queueBytes: gatheredShare * len(chat("Hello")),
			gaps: []time.Duration{0, ms, ms}, want: []time.Duration{0, 2 * ms, 2 * ms},
		},
		{
			name: "a waiting request wakes the worker", gaps: []time.Duration{0, ms}, want: []time.Duration{0, 2 * ms, 2 * ms},
			last: func(t *testing.T, pool *Pool) { tokenize(t, pool, Request{Body: chat("Hello")}) },
		},
		{
			name: "and so does the log", gaps: []time.Duration{0}, want: []time.Duration{0, ms},
			last: func(t *testing.T, pool *Pool) {
				tokenize(t, pool, Request{Body: chat("Hello"), NoWait: true}).Late.Await()
			},
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				// The budget is shorter than the wait for a wake-up, which mustn't count against it.
				config := one(demoFolder(t))
				config.Budget, config.QueueBytes = 5*ms, test.queueBytes
				pool, ends := sleeper(t, config)
				for _, gap := range test.gaps {
					time.Sleep(gap)
					unhurried(t, pool)
					synctest.Wait()
				}
				if time.Sleep(ms); test.last != nil {
					test.last(t, pool)
				}
				if got := ends(); !slices.Equal(got, test.want) {
					t.Errorf("the counts ended at %v, want %v", got, test.want)
				}
				wantOutcomes(t, pool, map[string]uint64{"exact": uint64(len(test.want))})
			})
		})
	}
}
