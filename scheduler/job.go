package scheduler

import (
	"time"

	"warmpath/guards/admission"
	"warmpath/scheduler/prefix"
)

const (
	bytesPerToken   = 4
	maxPromptTokens = 1 << 28
	maxOutputTokens = 1 << 18
)

// A job is a request with what follows from it and the settings, whichever endpoint it goes to.
type job struct {
	settings     *Options
	req          Request
	arrived      time.Duration
	promptTokens int
	pool         *pool               // nil if the request counts against none
	patience     *admission.Patience // nil if no client of its shedKey has given up
	key          uint64              // names the session or the conversation
}

// setJob fills in all of j but its patience.
func (s *Scheduler) setJob(j *job, req *Request) {
	j.settings, j.req, j.arrived = s.settings.Load(), *req, s.clock.Now()-req.Waited
	j.promptTokens = req.PromptTokens
	if j.promptTokens <= 0 {
		j.promptTokens = max(req.knownIDs(), req.Chain.Bytes()/bytesPerToken)
	}
	j.promptTokens = min(max(j.promptTokens, 1), maxPromptTokens)
	if j.prefills() {
		j.pool = s.pools.find(req.Pool)
	}
	switch {
	case req.SessionKey != "" && !req.Unlimited:
		j.key = req.HashSession()
	case req.Conversation != 0 && !req.Unlimited:
		j.key = req.Conversation
	case req.Chain.Len() > 0 && !req.Unlimited:
		j.key = req.Chain.Anchor()
	default:
		j.key = s.turns.Add(1)
	}
}

// prefills reports whether the engine will compute the request's prompt.
func (j *job) prefills() bool { return !j.req.DecodeOnly && !j.req.Unlimited }

// byPrefix reports whether caches have a say in the request's placement.
func (j *job) byPrefix() bool {
	return j.settings.Policy == PolicyPrefix && j.prefills() && !j.req.ByLoad
}

func (j *job) mayHold() bool { return j.byPrefix() && j.settings.MaxHold > 0 }

func (j *job) shedKey() admission.ShedKey {
	return admission.ShedKey{Model: j.req.Model, Pool: j.req.Pool}
}

// maxWait is the longest that the request should be left to wait, or zero if it is not to be shed.
func (j *job) maxWait(now time.Duration) time.Duration {
	if j.settings.NeverShed || j.req.DecodeOnly {
		return 0
	}
	return j.patience.MaxWait(now, j.req.Priority)
}

// ramping reports whether slow start keeps this request off e. Every turn of a conversation draws the
// same lot, so one that was let in stays as the weight rises.
func (j *job) ramping(e *Endpoint) bool {
	weight := e.health.Weight()
	return weight < 1 && float64(prefix.Mix(e.idHash, j.key)>>11)/(1<<53) >= weight
}
