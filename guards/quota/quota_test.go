package quota

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

type fixture struct {
	*Ledger
	t       *testing.T
	now     time.Duration
	account *Account
}

func start(t *testing.T, l Limits) *fixture {
	f := &fixture{t: t, now: time.Hour}
	f.Ledger = NewLedger(func() time.Duration { return f.now })
	f.Configure(map[string]Limits{"a": l}, 0)
	f.account = f.Account("a")
	return f
}

func (f *fixture) admit(d Demand) *Pass {
	f.t.Helper()
	p := new(Pass)
	if v := f.account.Admit(d, 1, p); v.Refused != None {
		f.t.Fatalf("%+v was refused: %+v", d, v)
	}
	return p
}

func (f *fixture) refuse(d Demand, limit Limit, retry time.Duration) {
	f.t.Helper()
	if v := f.account.Admit(d, 1, new(Pass)); v.Refused != limit || v.RetryAfter.Round(time.Millisecond) != retry {
		f.t.Fatalf("%+v got %+v, want limit %d and a retry after %v", d, v, limit, retry)
	}
}

func chat(prompt, maxOutput int) Demand {
	return Demand{PromptTokens: prompt, MaxOutputTokens: maxOutput, Generates: true}
}

func TestOpenRequests(t *testing.T) {
	f := start(t, Limits{OpenRequests: 4, LowShare: 0.5})
	low := Demand{Low: true}
	first := f.admit(low)
	f.admit(low)
	f.refuse(low, OpenRequests, time.Second)
	f.admit(Demand{})
	f.admit(Demand{})
	f.refuse(Demand{}, OpenRequests, time.Second)
	first.Settle(0)
	first.Settle(0)
	f.SetElsewhere(map[string]int{"a": 1})
	f.refuse(low, OpenRequests, time.Second)
	f.SetElsewhere(nil)
	f.admit(low)
	f.refuse(Demand{}, OpenRequests, time.Second)
}

func TestRequestsRefillEvenly(t *testing.T) {
	f := start(t, Limits{RequestsPerMinute: 6})
	for range 6 {
		f.admit(Demand{}).Settle(0)
	}
	f.refuse(Demand{}, RequestsPerMinute, 10*time.Second)
	f.now += 4 * time.Second
	f.refuse(Demand{}, RequestsPerMinute, 6*time.Second)
	f.now += 6*time.Second + time.Microsecond
	f.admit(Demand{}).Cancel()
	f.admit(Demand{})

	// Idle time saves up one minute's worth, and no more.
	f.now += time.Hour
	for range 6 {
		f.admit(Demand{})
	}
	f.refuse(Demand{}, RequestsPerMinute, 10*time.Second)
}

func TestTokensAreReservedAndSettled(t *testing.T) {
	for name, c := range map[string]struct {
		demand           Demand
		reserved, tokens int
	}{
		"with a limit on output": {chat(100, 200), 300, 150},
		"without one":            {chat(100, 0), 100 + defaultReserve, 5000},
		"with a huge one":        {chat(100, 32000), 100 + 1500, 110},
		"an embedding":           {Demand{PromptTokens: 100, MaxOutputTokens: 9}, 100, 90},
		"that failed":            {chat(100, 200), 300, 0},
	} {
		f := start(t, Limits{TokensPerMinute: 6000})
		p := f.admit(c.demand)
		before := f.account.Check(Demand{}).Used.Tokens
		p.Settle(c.tokens)
		if after := f.account.Check(Demand{}).Used.Tokens; before != float64(c.reserved) || after != float64(c.tokens) {
			t.Errorf("%s: %v reserved and %v used, want %d and %d", name, before, after, c.reserved, c.tokens)
		}
	}
}

func TestDebtIsWaitedOut(t *testing.T) {
	f := start(t, Limits{TokensPerMinute: 600})
	f.refuse(chat(601, 1), PromptTooLarge, time.Minute)
	f.admit(chat(600, 0)).Settle(1200)
	f.refuse(chat(100, 1), TokensPerMinute, 70*time.Second)
	f.admit(Demand{}) // It runs no model.
	if left, reset := Remaining(f.account.Check(Demand{}).Used.Tokens, 600); left != 0 || reset != 2*time.Minute {
		t.Errorf("%d are left, and all after %v", left, reset)
	}
	f.Configure(map[string]Limits{"a": {TokensPerMinute: 60}}, 0)
	f.refuse(chat(10, 1), TokensPerMinute, 10*time.Second)
}

// However a tenant presses, it gets a minute's worth at once and then the rate, or its balancer's share of both.
func TestRateHoldsOverTime(t *testing.T) {
	for _, balancers := range []int{1, 3} {
		f := start(t, Limits{TokensPerMinute: 30_000, OpenRequests: 30})
		var open []*Pass
		used, most := 0, 0
		for step := range 6000 {
			f.now += 100 * time.Millisecond
			if p := new(Pass); f.account.Admit(chat(100, 10), balancers, p).Refused == None {
				open = append(open, p)
			}
			if most = max(most, len(open)); step%50 == 0 {
				for _, p := range open {
					p.Settle(400)
				}
				used, open = used+400*len(open), nil
			}
		}
		if want := 11 * 30_000 / balancers; used < want*95/100 || used > want*105/100 || most != 30/balancers {
			t.Errorf("one of %d balancers used %d tokens with %d open, want about %d", balancers, used, most, want)
		}
	}
}

func TestReloadAndUpgradeKeepWhatWasUsed(t *testing.T) {
	limits := Limits{OpenRequests: 1, RequestsPerMinute: 2, TokensPerMinute: 600}
	f := start(t, limits)
	p := f.admit(chat(10, 10))
	f.Configure(map[string]Limits{"a": limits, "b": {}}, 0)
	f.refuse(Demand{}, OpenRequests, time.Second)
	p.Settle(600)

	successor := start(t, limits)
	for range 2 {
		if err := successor.Import(f.Export()); err != nil {
			t.Fatal(err)
		}
	}
	successor.refuse(chat(10, 10), TokensPerMinute, time.Second)
	successor.admit(Demand{}).Settle(0)
	successor.refuse(Demand{}, RequestsPerMinute, 30*time.Second)
	if successor.Import([]byte("{")) == nil {
		t.Error("a damaged export was taken")
	}
}

func TestConcurrentRequestsNeverPassTheLimit(t *testing.T) {
	l := NewLedger(nil)
	l.Configure(map[string]Limits{"a": {OpenRequests: 3, TokensPerMinute: 1 << 30}}, 0)
	var open atomic.Int32
	var clients sync.WaitGroup
	for range 8 {
		clients.Go(func() {
			for range 2000 {
				var p Pass
				if l.Account("a").Admit(chat(1, 1), 1, &p).Refused == None {
					if open.Add(1) > 3 {
						t.Error("more than 3 are open")
					}
					open.Add(-1)
					p.Settle(1)
				}
			}
		})
	}
	if clients.Wait(); l.Account("a").Open() != 0 {
		t.Error("a pass is still counted")
	}
}

func TestGreedyTenantsLeaveRoom(t *testing.T) {
	var total atomic.Int64
	for tenant, want := range []int64{600, 200, 66, 22, 8} {
		var held atomic.Int64
		for Take(&held, &total, 900) {
		}
		if Give(&held, &total); held.Load() != want {
			t.Errorf("tenant %d got %d of 900, want %d", tenant, held.Load(), want)
		}
	}
	var only, all atomic.Int64
	if !Take(&only, &all, 1) || Take(nil, &all, 1) {
		t.Error("a limit of one must admit exactly one")
	}
}
