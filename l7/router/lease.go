package router

import (
	"time"

	"warmpath/l7/openai"
	"warmpath/scheduler"
)

// An End is how an attempt ended.
type End uint8

// The ends.
const (
	// Cancelled is our own doing: the other half of a split failed, or this process lacked something.
	Cancelled End = iota
	// Answered means that the engine gave a whole response, or an error.
	Answered
	ClientLeft
	// Unreachable means that the engine was sent nothing.
	Unreachable
	// Broken is a connection that ended early, or carried something other than HTTP.
	Broken
	TimedOut
)

// Label is the end in one word, for metrics and spans.
func (e End) Label() string {
	return [...]string{"cancelled", "status", "cancelled", "connect", "broken", "timeout"}[e]
}

// An Outcome is all that is known of an attempt that is over. Release, health, learning, retries
// and the record all follow from it.
type Outcome struct {
	End End
	// Status is the response's, or that of an error inside a 200. It is 0 if there was no response.
	Status int
	// Cause describes an end other than Answered and ClientLeft.
	Cause error
	// Local marks an Unreachable that is no fault of the endpoint's, such as a lack of descriptors.
	Local bool
	// TooLong marks an error that says that the request doesn't fit the engine's context.
	TooLong bool
	// Committed is set once the client has had an event or a byte of a body, which rules out a retry.
	Committed bool
	// PromptTokens and CachedTokens are the engine's usage. CachedOmitted is set if it gave only the first.
	PromptTokens, CachedTokens int
	CachedOmitted              bool
	OutputTokens               int
}

// SetUsage takes the counts that a response gave.
func (o *Outcome) SetUsage(u *openai.Usage) {
	o.PromptTokens, o.CachedTokens, o.CachedOmitted = u.PromptTokens, u.CachedTokens, u.PromptTokens > 0 && !u.CachedKnown
	o.OutputTokens = u.OutputOrEvents()
}

// A Lease is one attempt's place on an endpoint. It must not be copied. One goroutine uses it at a
// time, and it shares nothing that changes with its Plan.
type Lease struct {
	ticket scheduler.Ticket
	attempt
}

type attempt struct {
	router   *Router
	settings *Settings
	member   *member
	route    *openai.Route
	model    *model
	tenant   *tenant
	received time.Time
	// span is nil unless the request is traced.
	span AttemptSpan
	// room is the length of the model's context on the endpoint.
	room int

	// streamed is set if the engine should answer as soon as its prefill is done.
	splits, streamed bool
	// followUp is set if the request names a stored response, which only this endpoint can serve.
	followUp bool
	// wasOut is set if the endpoint was reserved for a trial or as a last resort.
	trial, holdsTrial, wasOut bool
	// guessed is set if the endpoint was sent a model that it doesn't list, in case it can load it.
	guessed bool
	// continues is set if the endpoint goes on with an answer that another began.
	continues bool
	// otherSide is set if another model of the request's alias had a Ready endpoint.
	otherSide bool
	// checks is the suspicion that an earlier attempt raised, and that this one's result settles.
	checks suspicion
	// refused is set for an error that may be the request's, and refusedBefore if an earlier attempt had one.
	refused, refusedBefore bool

	load *modelLoad // may be nil
	ttft time.Duration

	sent, waiting, generating, finished bool
	outcome                             Outcome
	// routeError is set if the status suggests that the endpoint doesn't serve the route.
	routeError bool
	raised     suspicion
}

// Member is the endpoint.
func (l *Lease) Member() *Member { return &l.member.Member }

// Splits reports whether the endpoint only prefills, so that the attempt needs Plan.Pair.
func (l *Lease) Splits() bool { return l.splits }

// Outcome is what Finish was given, with what an omission in its usage is known to mean.
func (l *Lease) Outcome() Outcome { return l.outcome }

// Finished reports whether Finish has been called.
func (l *Lease) Finished() bool { return l.finished }

// Sending reports that the request is about to go out.
func (l *Lease) Sending() {
	l.sent = true
	// Silence shows a stall only where there would be something to hear.
	if !l.route.Is(openai.Cheap|openai.Media) && (l.streamed || l.member.CountsTokens) {
		l.waiting = true
		l.member.Target.Health().AddWaiting(1)
	}
}

// Waiting reports whether the engine's silence would be a stall, and for how long it has produced
// nothing for anyone.
func (l *Lease) Waiting() (quiet time.Duration, waiting bool) {
	if !l.waiting {
		return 0, false
	}
	return l.member.Target.Health().Quiet(), true
}

func (l *Lease) stopWaiting() {
	if l.waiting {
		l.waiting = false
		l.member.Target.Health().AddWaiting(-1)
	}
}

// FirstToken reports that a successful response has shown its prefill to be over. It returns the
// time since the request arrived, or 0 if the response comes whole, after all of its generation.
func (l *Lease) FirstToken() (ttft time.Duration) {
	if l.finished {
		return 0
	}
	l.stopWaiting()
	l.served()
	if !l.streamed {
		return 0
	}
	l.ticket.FirstToken()
	if l.span != nil {
		l.span.FirstToken()
	}
	if l.splits || l.continues {
		return 0
	}
	t, ttft := l.member.Target, time.Since(l.received)
	t.ttfts[t.ttftNext.Add(1)%recentTTFTs].Store(int64(ttft))
	if l.load != nil && l.ttft == 0 {
		l.load.ttft.Update(ttft.Seconds())
		l.ttft = ttft
	}
	return ttft
}

// Progress reports more output.
func (l *Lease) Progress() {
	if !l.route.Is(openai.Cheap) {
		l.member.Target.Health().Progress()
	}
}

// Created reports the id of the stored response or the job that the endpoint now holds.
func (l *Lease) Created(id string) {
	l.router.owners.record(id, l.member.Target)
	// A signed id says whose it is, and would only push the tenant's jobs out of the table.
	if i := l.tenant.isolated(); i != nil && !i.signed(id) {
		l.router.makers.record(l.tenant.name, id)
	}
}

// Finish ends the attempt. Only the first call counts, and none on a lease that holds nothing.
//
// Health is settled before the place is given up, so that the queue is not fed to a broken endpoint.
func (l *Lease) Finish(o Outcome) {
	if l.member == nil || l.finished {
		return
	}
	o = l.settleUsage(o)
	l.finished, l.outcome = true, o
	if l.span != nil {
		l.span.End(o)
	}
	l.stopWaiting()
	release := (*scheduler.Ticket).Fail
	switch {
	case o.End >= Unreachable:
		if !o.Local {
			l.fault(o.End, o.Cause.Error())
		}
	case l.Outgrown():
	// An SDK hangs up when it reads an error event, so the error comes before the client's leaving.
	case o.Status >= 300:
		l.judgeError(o.Status)
	case o.End == Answered:
		l.succeeded()
		if l.member.Role != RoleDecode && !l.route.Is(openai.Cheap|openai.Media) && !o.CachedOmitted {
			l.ticket.Usage(o.PromptTokens, o.CachedTokens)
		}
		l.ticket.Output(o.OutputTokens)
		if l.ttft > 0 && o.OutputTokens > 1 {
			l.load.interToken.Update((time.Since(l.received) - l.ttft).Seconds() / float64(o.OutputTokens-1))
		}
		release = (*scheduler.Ticket).Release
	case !l.sent:
		release = (*scheduler.Ticket).Cancel
	case o.End == ClientLeft:
		if l.generating {
			l.succeeded()
		}
		release = (*scheduler.Ticket).Abandon
	}
	l.endTrial()
	release(&l.ticket)
}

// Reset drops a finished lease's references to the fleet.
func (l *Lease) Reset() { l.attempt = attempt{} }

func (l *Lease) endTrial() {
	if l.holdsTrial {
		l.holdsTrial = false
		l.member.Target.Health().EndTrial()
	}
}
