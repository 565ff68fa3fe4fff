package tokenpool

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// drain does the quick lane's work until none is left.
func drain(pool *Pool) {
	for pool.queue.size() > 0 {
		stepOnce(pool, &pool.queue.quick)
	}
}

// timed also returns how long the request waited, which is exact in a synctest bubble.
func timed(t *testing.T, pool *Pool, request Request) (Result, time.Duration) {
	start := time.Now()
	result := tokenize(t, pool, request)
	return result, time.Since(start)
}

func wantLate(t *testing.T, late *Late, tokens int, outcome Outcome) {
	t.Helper()
	if got, name := late.Count(); got != tokens || name != outcome.String() {
		t.Errorf("the late count is %d (%s), want %d (%s)", got, name, tokens, outcome)
	}
}

func wantOutcomes(t *testing.T, pool *Pool, want map[string]uint64) {
	t.Helper()
	if got := pool.Status()[0].Outcomes; !maps.Equal(got, want) {
		t.Errorf("the outcomes are %v, want %v", got, want)
	}
}

func TestRequestThatDoesNotWaitIsCountedLater(t *testing.T) {
	body := chat(prose(1, 9000))
	tokens := len(wholeIDs(demoEncoder(t, ""), body))
	synctest.Test(t, func(t *testing.T) {
		pool := stalled(t, one(demoFolder(t)))
		request := Request{Body: body, TextBytes: 9000, NoWait: true}
		first, waited := timed(t, pool, request)
		if waited != 0 || first.Exact || first.Count != 9000/defaultBytesPerToken {
			t.Errorf("got %+v after %v", first, waited)
		}
		wantLate(t, first.Late, 0, OutcomePending)
		drain(pool)
		wantLate(t, first.Late, tokens, OutcomeExact)

		time.Sleep(gatherPeriod)
		overdue := tokenize(t, pool, request)
		if ratio := float64(overdue.Count) / float64(tokens); ratio < 0.95 || ratio > 1.05 {
			t.Errorf("the estimate is %d after a count of %d", overdue.Count, tokens)
		}
		time.Sleep(DefaultBudget + 1)
		refused := tokenize(t, pool, Request{Body: []byte(`{"messages":7}`), NoWait: true})
		drain(pool)
		wantLate(t, overdue.Late, tokens, OutcomeDeadline)
		wantLate(t, refused.Late, 0, OutcomeBadRequest)
		wantOutcomes(t, pool, map[string]uint64{"exact": 1, "deadline": 1, "bad_request": 1})
	})
}

func TestLateCountIsAwaitedOnlyWithinItsBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := stalled(t, one(demoFolder(t)))
		f := func(workAfter, want time.Duration) {
			t.Helper()
			late, start := tokenize(t, pool, Request{Body: chat("Hello"), NoWait: true}).Late, time.Now()
			time.AfterFunc(workAfter, func() { drain(pool) })
			if waited := late.Await(); waited != (want > 0) || time.Since(start) != want {
				t.Errorf("with work after %v, it waited %v (%t), want %v", workAfter, time.Since(start), waited, want)
			}
			time.Sleep(time.Minute)
		}
		f(2500*time.Microsecond, 3*time.Millisecond)
		for range slowAfterMisses {
			f(time.Second, DefaultBudget)
		}
		f(time.Second, 0)
	})
}

func TestWaitingRequestGoesBeforeThoseThatDoNotWait(t *testing.T) {
	config := one(demoFolder(t))
	config.Budget, config.QueueBytes = patience, 10_000
	pool := stalled(t, config)
	large := tokenize(t, pool, Request{Body: chat(prose(1, 7000)), NoWait: true})
	small := tokenize(t, pool, Request{Body: chat("Hello"), NoWait: true})
	answer := begin(t.Context(), t, pool, chat(prose(2, 6000)))
	for pool.queue.jobs == 2 {
		stepOnce(pool, &pool.queue.quick)
	}
	wantLate(t, large.Late, 0, OutcomeQueueFull)
	wantLate(t, small.Late, 0, OutcomePending)
	if result := <-answer; !result.Exact {
		t.Errorf("the waiting request is %s", result.Outcome)
	}
}

func TestTokenizerThatKeepsMissingItsBudgetIsNotWaitedForUntilItRecovers(t *testing.T) {
	long, short := chat(prose(1, 9000)), chat("Hello")
	tokens := len(wholeIDs(demoEncoder(t, ""), long))
	synctest.Test(t, func(t *testing.T) {
		pool := stalled(t, one(demoFolder(t)))
		f := func(body []byte, want Outcome, wait time.Duration) *Late {
			t.Helper()
			result, waited := timed(t, pool, Request{Body: body})
			if result.Outcome != want || waited != wait || result.Count == 0 {
				t.Fatalf("got %+v after %v, want %s after %v", result, waited, want, wait)
			}
			return result.Late
		}
		for range slowAfterMisses {
			f(long, OutcomeDeadline, DefaultBudget)
		}
		late := f(long, OutcomeSlow, 0)
		f(short, OutcomeDeadline, DefaultBudget)

		// Work that ends late gives its count, but is no recovery.
		time.Sleep(time.Nanosecond)
		drain(pool)
		wantLate(t, late, tokens, OutcomeSlow)
		f(long, OutcomeSlow, 0)
		drain(pool)
		f(long, OutcomeDeadline, DefaultBudget)
		wantOutcomes(t, pool, map[string]uint64{"deadline": slowAfterMisses + 2, "slow": 2})
	})
}

func TestMissedBudgetThatLeavesALongPrefixIsStillWorthWaitingFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, seed := stalled(t, one(demoFolder(t))), uint64(0)
		// Each prompt is new, and gets so many steps within its budget.
		f := func(steps int, usesPrefix bool, want Outcome) {
			t.Helper()
			seed++
			var worker sync.WaitGroup
			worker.Go(func() {
				time.Sleep(time.Millisecond)
				for range steps {
					stepOnce(pool, &pool.queue.quick)
				}
				time.Sleep(DefaultBudget)
				drain(pool)
			})
			got := tokenize(t, pool, Request{Body: chat(prose(seed, 40_000)), UsesPrefix: usesPrefix})
			if worker.Wait(); got.Outcome != want {
				t.Fatalf("request %d is %s, want %s", seed, got.Outcome, want)
			}
		}
		const many, few = 12, 1
		for range slowAfterMisses + 1 {
			f(many, true, OutcomeDeadline)
		}
		f(many, false, OutcomeSlow)
		for range slowAfterMisses {
			f(few, true, OutcomeDeadline)
		}
		f(few, true, OutcomeSlow)
		f(many, true, OutcomeSlow)
		f(many, true, OutcomeDeadline)
	})
}

func TestEngineThatKeepsMissingTheBudgetIsNotWaitedForUntilItRecovers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := must(New(Options{}))
		var delay atomic.Int64
		engine := remoteFunc(func(ctx context.Context, _ []byte) ([]byte, error) {
			select {
			case <-time.After(time.Duration(delay.Load())):
				return []byte(`{"tokens":[7,8]}`), nil
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		})
		f := func(takes time.Duration, want Outcome, wait time.Duration) *Late {
			t.Helper()
			delay.Store(int64(takes))
			result, waited := timed(t, pool, Request{Body: chat("hi"), Remote: engine})
			if result.Outcome != want || waited != wait {
				t.Fatalf("got %+v after %v, want %s after %v", result, waited, want, wait)
			}
			time.Sleep(time.Second)
			return result.Late
		}
		for range slowAfterMisses {
			f(time.Minute, OutcomeRemoteDeadline, DefaultBudget)
		}
		wantLate(t, f(time.Minute, OutcomeSlow, 0), 0, OutcomeSlow)
		wantLate(t, f(time.Millisecond, OutcomeSlow, 0), 2, OutcomeSlow)
		f(time.Millisecond, OutcomeRemote, time.Millisecond)
	})
}
