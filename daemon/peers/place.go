package peers

import (
	"slices"
	"sync/atomic"
	"time"

	"warmpath/daemon/peers/wire"
	"warmpath/scheduler"
)

// A place is a request's hold on an endpoint, as the leader and the deputy are to know it.
// It observes the request's ticket.
type place struct {
	request   *request
	since     time.Duration
	predicted int
	prefilled bool
	told      []told

	promptTokens, cachedTokens atomic.Int32 // written by Usage
}

// told is a link that knows of a place. A new connection knows of none.
type told struct {
	link *link
	out  *outbox
}

func newPlace(r *request, leader *link) *place {
	t := r.ticket
	r.about.Candidates, r.about.TokenChain, r.about.Waited = appendEndpoint(nil, t.Endpoint), nil, t.Queued
	p := &place{request: r, since: r.node.clock.Now(), predicted: t.PredictedTokens}
	if leader != nil {
		p.told = append(p.told, told{leader, leader.out})
	}
	return p
}

// report makes the place known to the leader and the deputy. A former one keeps it while its connection lasts.
func (p *place) report() {
	r, n := p.request, p.request.node
	line := n.lines[r.findElection()]
	p.told = slices.DeleteFunc(p.told, func(t told) bool { return t.out != t.link.out })
	for _, l := range [...]*link{n.linkTo(line.Leader), n.linkTo(line.Deputy)} {
		if l != nil && l.welcomed && !slices.Contains(p.told, told{l, l.out}) {
			p.told = append(p.told, told{l, l.out})
			l.send(&wire.Hold{ID: r.id, PredictedTokens: p.predicted, Age: n.clock.Now() - p.since, Prefilled: p.prefilled, Request: r.about})
		}
	}
}

func (p *place) FirstToken() {
	p.request.node.post(func() {
		p.prefilled = true
		for _, t := range p.told {
			t.out.send(&wire.FirstToken{ID: p.request.id, Late: !t.link.ready})
		}
	})
}

func (p *place) Usage(promptTokens, cachedTokens int) {
	p.cachedTokens.Store(int32(cachedTokens))
	p.promptTokens.Store(int32(promptTokens))
}

func (p *place) Ended(how scheduler.Ending, outputTokens int) {
	r := p.request
	r.node.post(func() {
		m := &wire.End{
			ID: r.id, How: wire.Ending(slices.Index(endings[:], how)),
			PromptTokens: int(p.promptTokens.Load()), CachedTokens: int(p.cachedTokens.Load()), OutputTokens: outputTokens,
		}
		for _, t := range p.told {
			t.out.send(m)
		}
		// The ticket may point here for long after, so the hashes are let go.
		p.told, r.about = nil, wire.Request{}
		delete(r.node.requests, r.number)
	})
}
