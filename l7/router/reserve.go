package router

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"warmpath/guards/health"
	"warmpath/l7/openai"
	"warmpath/scheduler"
)

// Reserve takes a lease for the next attempt, waiting if the scheduler says so. The request is
// planned again, and keeps its place in the queue, if the fleet changes under it.
//
// An attempt begins with RoleBoth. On success the caller must Finish l; on an error l holds nothing.
func (p *Plan) Reserve(ctx context.Context, role Role, l *Lease) *openai.Error {
	return p.reserve(ctx, turn{role: role}, l)
}

// A turn is one try for a lease.
type turn struct {
	// role is RoleBoth to begin an attempt anywhere, and otherwise the half of a split that is wanted.
	role Role
	// uncounted is the part of the request's waiting so far that gives no place or deadline in the queue.
	uncounted time.Duration
	noWait    bool
}

func (p *Plan) takeTurn(ctx context.Context, t turn, l *Lease) *openai.Error {
	role, before := t.role, t.uncounted
	for {
		err := scheduler.ErrNoEndpoint
		if p.gather(role) {
			p.ask.Waited, p.ask.NoWait = p.Queue-before, t.noWait
			err = p.acquire(ctx, &l.ticket)
			p.Queue = before + l.ticket.Queued
		}
		switch {
		case err == nil:
			p.grant(l, role)
			return nil
		case errors.Is(err, scheduler.ErrNoRoom):
			return errNoRoom
		case scheduler.RetryAfter(err) > 0:
			return errRefused(err)
		case ctx.Err() == nil && (p.stale() || role == RoleBoth && p.leavesSide()):
			// This can't spin: each time takes another Update or change of health.
			if err := p.replan(ctx, role); err != nil {
				return err
			}
		case p.ask.ReadyOnly && errors.Is(err, scheduler.ErrNoEndpoint):
			p.history.lastResort = true
		case errors.Is(err, scheduler.ErrNoEndpoint) && role == RoleBoth && !t.noWait && p.awaitEngine(ctx):
		case !errors.Is(err, scheduler.ErrRecalled):
			p.candidates.filter(func(o offer) reason { return unhealthy(o.status()) })
			return errNoEndpoint("%s", p.candidates.excluded.summary())
		}
	}
}

// acquire counts the request in its model's queue for as long as the scheduler has it.
func (p *Plan) acquire(ctx context.Context, ticket *scheduler.Ticket) error {
	if p.load != nil {
		p.load.queued.Add(1)
		defer p.load.queued.Add(-1)
	}
	return p.router.opts.Scheduler.Acquire(ctx, &p.ask, ticket)
}

// leavesSide reports whether another of the alias's models should have the request now.
func (p *Plan) leavesSide() bool {
	if p.choice.sides == nil {
		return false
	}
	// If the side was chosen for a trial, another request has claimed it.
	p.history.noTrial = true
	name := p.chooseSide(&p.choice)
	return name != p.choice.side && p.sideServes(&p.choice, name, health.Ejected)
}

func (p *Plan) replan(ctx context.Context, role Role) *openai.Error {
	if role == RoleBoth {
		return p.prepareOrWait(ctx, p.router.view.Load())
	}
	name := p.choice.name
	err := p.prepare(ctx, p.router.view.Load())
	if err == nil && p.choice.name != name {
		return errNoEndpoint("the model %.200q was replaced between prefill and decode", name)
	}
	return err
}

func errRefused(err error) *openai.Error {
	code := "queue_full"
	if errors.Is(err, scheduler.ErrQueueTimeout) {
		code = "queue_timeout"
	} else if errors.Is(err, scheduler.ErrOverloaded) {
		code = "overloaded"
	}
	return &openai.Error{
		Status: http.StatusTooManyRequests, Code: code, Message: err.Error(), RetryAfterSeconds: int(scheduler.RetryAfter(err) / time.Second),
	}
}

// mayTrial reports whether the request's result would be a verdict on an ejected endpoint, and
// could be made good elsewhere.
func (p *Plan) mayTrial() bool {
	return !p.Route.Is(openai.Cheap) && !p.request.dryRun && len(p.history.failed) == 0 && !p.history.noTrial
}

func (p *Plan) splits() bool { return p.choice.owner == nil && p.Route.Is(openai.Splits) }

// gather fills in the candidates for one lease, and reports whether any is usable. Those that are
// ejected stay, because the scheduler reads their health when it reserves.
func (p *Plan) gather(role Role) bool {
	c := &p.candidates
	c.start(p.eligible.offers, p.eligible.excluded)
	c.filter(func(o offer) reason {
		if status := o.status(); status >= health.Down {
			return unhealthy(status)
		}
		if p.history.failedAt(o.Target) {
			return failedHere
		}
		if p.history.outgrown.rulesOut(o) {
			return shortContext
		}
		return kept
	})
	if p.history.continues.begun() {
		p.keepContinuers()
	} else if role != RoleBoth {
		c.require(func(o offer) bool { return o.Role == role && o.Protocol == p.history.protocol }, noPartner)
	} else if p.choice.model.halves && p.splits() {
		c.require(starters(c.offers, p.decoded.NeedsOneEngine()), noPartner)
	}
	// SGLang refuses to split several samples, and a route that can't be split would decode on a prefill engine.
	if role == RoleBoth && p.choice.model.halves && p.Route.Is(openai.Generates) && (!p.splits() || p.decoded.SeveralSamples()) {
		c.prefer(func(o offer) bool { return o.status().Usable() && o.servesWhole() }, noPartner)
	}
	if p.router.avoiding[p.Route.Index].Load() {
		c.prefer(func(o offer) bool { return o.status().Usable() && !o.Target.routes[p.Route.Index].avoided() }, failsRoute)
	}
	if p.history.routeError {
		c.prefer(func(o offer) bool { return o.status().Usable() && o.Target.routes[p.Route.Index].proven.Load() }, failsRoute)
	}

	ask := &p.ask
	ask.DecodeOnly, ask.MayTrial = role == RoleDecode, p.mayTrial()
	ask.ReadyOnly = role == RoleBoth && !p.history.lastResort && p.otherSideServes(health.Ready)
	ask.Candidates = ask.Candidates[:0]
	for _, o := range c.offers {
		ask.Candidates = append(ask.Candidates, o.Target.Endpoint)
	}
	return slices.ContainsFunc(c.offers, func(o offer) bool { return o.status().Usable() })
}

// starters returns the test of whether a request that can be split may begin at one of the offers.
// If it needs one engine, only SGLang can split it.
func starters(offers []offer, needsOneEngine bool) func(offer) bool {
	var nixlDecode, sglangDecode, nixlPrefill bool
	for _, o := range offers {
		status, nixl := o.status(), o.Protocol == ProtocolNIXL
		switch {
		case o.Role == RoleDecode && status.Usable():
			nixlDecode, sglangDecode = nixlDecode || nixl, sglangDecode || !nixl
		case o.Role == RolePrefill && status == health.Ready:
			nixlPrefill = nixlPrefill || nixl && !needsOneEngine
		}
	}
	return func(o offer) bool {
		nixl := o.Protocol == ProtocolNIXL
		switch o.Role {
		case RolePrefill:
			return nixl && nixlDecode && !needsOneEngine || !nixl && sglangDecode
		case RoleDecode:
			// A vLLM decode engine can do its own prefill when it has to. SGLang's can't.
			return nixl && !nixlPrefill
		}
		return true
	}
}

func (m *member) servesWhole() bool {
	return m.Role == RoleBoth || m.Role == RoleDecode && m.Protocol == ProtocolNIXL
}

// grant fills in the lease whose ticket has just been issued, and notes the placement.
func (p *Plan) grant(l *Lease, role Role) {
	m := p.candidates.offers[l.ticket.Index].member
	p.Body = p.bodyFor(m)
	splits := m.Role == RolePrefill && p.splits()
	l.attempt = attempt{
		router: p.router, settings: &p.view.Settings, member: m, route: p.Route, model: p.choice.model, received: p.request.Received, load: p.load,
		tenant: p.request.Access.tenant, room: p.candidates.offers[l.ticket.Index].room(),
		// However the client asked, a prefill engine answers as soon as its prefill is done.
		splits: splits, streamed: p.Streamed || splits,
		followUp: p.Route.Is(openai.NamesResponse) || p.decoded.PreviousResponseID != "",
		trial:    l.ticket.Trial, holdsTrial: l.ticket.Trial, wasOut: l.ticket.Trial || m.status() != health.Ready,
		guessed:   m.AnyModel && p.choice.name != "" && !m.lists(p.choice.name),
		continues: p.history.continues.begun(),
		otherSide: p.ask.ReadyOnly, refusedBefore: p.history.refused,
	}
	if g := p.request.Gateway; g != nil && g.HidesBody {
		l.streamed = false
	}
	if s := p.history.suspicion; s.member != nil && (s.member.Role == m.Role || s.member.Role == RoleBoth || m.Role == RoleBoth) {
		l.checks = s
	}
	if role == RoleDecode {
		p.Endpoint = m.Target.ID()
		return
	}
	p.history.protocol = m.Protocol
	p.notePlacement(m, &l.ticket, splits)
}

func (p *Plan) notePlacement(m *member, t *scheduler.Ticket, splits bool) {
	fellBack := p.Fallback != ""
	p.Attempts++
	p.Placement = Placement{
		Endpoint: m.Target.ID(), Pool: m.Pools[0], Affinity: t.Affinity.String(), Reason: p.reasonFor(t),
		PredictedTokens: t.PredictedTokens, BestTokens: t.BestTokens, FallbackFor: p.choice.fallbackFor(),
	}
	if t.Warmest != nil {
		p.BestEndpoint = t.Warmest.ID()
	}
	if splits {
		p.PrefillEndpoint = p.Endpoint
	}
	if slices.Contains(m.Pools, p.ask.Pool) {
		p.Pool = p.ask.Pool
	}
	if p.FallbackFor != "" {
		p.Fallback = p.choice.side
		if !fellBack {
			p.router.loads.of(p.FallbackFor).fallbacks.Inc()
		}
	}
}
