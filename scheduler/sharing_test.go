package scheduler

import (
	"slices"
	"testing"
	"time"

	"warmpath/scheduler/prefix"
)

type heard []any

func (h *heard) FirstToken()                  { *h = append(*h, "first") }
func (h *heard) Usage(prompt, cached int)     { *h = append(*h, prompt, cached) }
func (h *heard) Ended(how Ending, output int) { *h = append(*h, how, output) }

func TestAnObserverHearsEachReportOnce(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		time.Sleep(time.Second)
		a, got := f.start(f.fresh(1000)), new(heard)
		a.Observe(got)
		for range 2 {
			a.FirstToken()
			a.Usage(1000, 64)
			a.Output(7)
			a.Release()
		}
		if want := (heard{"first", 1000, 64, Served, 7}); !slices.Equal(*got, want) {
			f.Errorf("heard %v, want %v", *got, want)
		}
	})
}

func TestAnAdoptedPlacementCountsWhateverTheLimit(t *testing.T) {
	withFleet(t, 2, Options{PoolLimits: map[string]int{"": 1}}, func(f *fixture) {
		e, req := f.endpoints[1], f.fresh(8000)
		e.SetLimit(1)
		var first, second, third Ticket
		if !f.Adopt(req, Adoption{Index: 1, PredictedTokens: 3000}, &first) || !f.Adopt(f.chat("", "other"), Adoption{Index: 1}, &second) {
			f.Fatal("a limit refused an adoption")
		}
		second.FirstToken()
		if s := e.Stats(); s.Inflight != 2 || s.QueuedPrefillTokens != 5000 || f.PoolInflight()[""] != 2 || first.Index != 1 {
			f.Errorf("got %+v, pools %v", s, f.PoolInflight())
		}
		first.Release()
		second.Release()
		if a := f.serve(req); a.Endpoint != e || a.PredictedTokens != 8000 {
			f.Errorf("the adopted prompt is not remembered: %d tokens on %s", a.PredictedTokens, a.Endpoint.ID())
		}
		e.Close()
		if f.Adopt(req, Adoption{Index: 1}, &third) {
			f.Error("a drained endpoint took a request")
		}
	})
}

func TestAGuestTakesAPlaceButIsNotThisBalancersRequest(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		e, req := f.endpoints[0], f.fresh(2000)
		e.SetLimit(1)
		req.Guest = true
		guest := f.start(req)
		guest.CountAsGuest()
		guest.Usage(2000, 0)
		if s := e.Stats(); s.Inflight != 0 || s.Requests != 0 || s.ConfirmedPromptTokens != 0 || f.PoolInflight()[""] != 0 {
			f.Errorf("a guest shows in %+v, pools %v", s, f.PoolInflight())
		}
		own := f.submit(f.chat("", words(0, 2000)))
		f.want(errWaiting, own)
		guest.End(Dropped)
		if f.want(nil, own); e.Inflight() != 1 || own.PredictedTokens != 2000 {
			f.Errorf("after the guest was dropped: %d in flight, %d tokens cached", e.Inflight(), own.PredictedTokens)
		}
	})
}

func TestAGuestsHashesStandForItsSessionAndTokens(t *testing.T) {
	withFleet(t, 8, Options{}, func(f *fixture) {
		for _, key := range []string{"a", "b", "c", "d"} {
			own := &Request{SessionKey: key, Candidates: f.endpoints}
			guest := &Request{SessionKey: "-", Candidates: f.endpoints, Sharing: Sharing{Guest: true, SessionHash: own.HashSession()}}
			if got, want := f.Explain(guest).Choice, f.Explain(own).Choice; got != want {
				f.Errorf("session %s goes to %s as a guest, and otherwise to %s", key, got, want)
			}
		}
		own, index := &Request{TokenIDs: make([]uint32, 1024), Candidates: f.endpoints}, f.endpoints[5].Tokens()
		index.Follow(true)
		if err := index.Store(prefix.Stored{BlockSize: 1024, Hashes: []uint64{1}, Tokens: own.TokenIDs}); err != nil {
			f.Fatal(err)
		}
		guest := &Request{Candidates: f.endpoints, Sharing: Sharing{Guest: true, TokenChain: new(prefix.TokenChain)}}
		own.HashTokens(guest.TokenChain)
		if x := f.Explain(guest); x.Index != 5 || x.Candidates[5].MatchedTokens != 1024 {
			f.Errorf("got %+v", x)
		}
	})
}

func TestLeavingForAnotherSchedulerIsNoClientGivingUp(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		f.endpoints[0].SetLimit(1)
		f.start(f.fresh(100))
		var ticket Ticket
		leave := f.Submit(f.fresh(100), &ticket, func(error) {})
		time.Sleep(2 * time.Second)
		leave(ErrRecalled)
		if n := f.set.GetOrCreateCounter(`warmpath_queue_dropped_total{reason="client_gone"}`).Get(); n != 0 || ticket.Queued != 2*time.Second {
			f.Errorf("%d clients counted as gone, after %v", n, ticket.Queued)
		}
	})
}
