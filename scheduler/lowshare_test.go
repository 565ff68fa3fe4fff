package scheduler

import (
	"testing"
	"time"

	"warmpath/guards/admission"
)

func (f *fixture) ofClass(priority admission.Priority) *attempt {
	req := f.fresh(10)
	req.Priority, req.Pool, req.Streamed = priority, "p", false
	return f.submit(req)
}

func TestLowRequestsHoldOnlyTheirShare(t *testing.T) {
	for name, c := range map[string]struct {
		pools       map[string]int
		perEndpoint int
	}{"of each endpoint": {nil, 4}, "of a pool": {map[string]int{"p": 8}, 0}} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 2, Options{LowShare: 0.75, PoolLimits: c.pools}, func(f *fixture) {
				for _, e := range f.endpoints {
					e.SetLimit(c.perEndpoint)
				}
				var low []*attempt
				for range 12 {
					low = append(low, f.ofClass(admission.Low))
				}
				f.want(nil, low[:6]...)
				f.want(errWaiting, low[6:]...)

				high, normal := f.ofClass(admission.High), f.ofClass(admission.Normal)
				f.want(nil, high, normal)
				high.Release()
				f.want(errWaiting, low[6:]...)
				// The share is of the limit, and doesn't shrink by what the others hold.
				low[0].Release()
				f.want(nil, low[6])
				f.want(errWaiting, low[7:]...)

				f.Configure(Options{PoolLimits: c.pools})
				f.want(nil, low[7])
				f.Configure(Options{LowShare: 0.75, PoolLimits: c.pools})
				normal.Release()
				time.Sleep(DefaultQueueTimeout + time.Second)
				f.want(ErrQueueTimeout, low[8:]...)
			})
		})
	}
}

func TestLowShareIsAtLeastOnePlace(t *testing.T) {
	withFleet(t, 1, Options{LowShare: 0.1}, func(f *fixture) {
		f.endpoints[0].SetLimit(2)
		f.want(nil, f.ofClass(admission.Low))
		f.want(errWaiting, f.ofClass(admission.Low))
	})
}

func TestAdoptedLowRequestsCountAgainstTheShare(t *testing.T) {
	withFleet(t, 1, Options{LowShare: 0.5}, func(f *fixture) {
		f.endpoints[0].SetLimit(2)
		req, adopted := f.fresh(10), new(Ticket)
		req.Priority = admission.Low
		f.Adopt(req, Adoption{}, adopted)
		next := f.ofClass(admission.Low)
		f.want(errWaiting, next)
		adopted.Release()
		f.want(nil, next)
	})
}
