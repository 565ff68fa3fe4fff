package scheduler

import (
	"slices"
	"time"

	"warmpath/scheduler/prefix"
)

// The constants of the cost. Those in tokens stand for the time that the mean engine takes to prefill
// that many, so they hold on any hardware.
const (
	// maxRecomputeWeight caps the price of prefill work near saturation, where the queueing estimate
	// grows without bound and would make requests wait for ever to save a few tokens.
	maxRecomputeWeight = 7.0
	// Each request on an engine slows a newcomer's decoding by batchTokens, and is itself stalled by the
	// newcomer's prefill. On an engine with the mean batch, stalls cost up to stallWeight of that prefill.
	batchTokens = 100.0
	stallWeight = 0.3
	// Above kvPressureFrom of its KV memory an engine nears preemption, which costs up to a second
	// prefill of the prompt plus kvPressureTokens.
	kvPressureFrom   = 0.8
	kvPressureTokens = 20_000.0
	// adapterTokens is the time to load a LoRA adapter.
	adapterTokens = 2500.0
	// foreignTokens is the least size assumed for another client's waiting request.
	foreignTokens = 1000.0

	// A follow-up stays with its conversation if its first token would come within ownerTokens.
	ownerTokens = 4000.0
	// homeTokens is the width of a near-tie, which goes to the endpoint that the conversation hashes to.
	homeTokens = 250.0
	// sessionTokens is the backlog that it takes to move a session.
	sessionTokens = 300_000.0
	// strayPrefills is what leaving home costs when there are other balancers: one of them has probably
	// cached the prompt there, and will look for it there at the next turn.
	strayPrefills = 2.0

	// crowdedTokens makes a crowded endpoint lose near-ties.
	crowdedTokens = 500.0
	// SlowStartSeconds keeps a request off an endpoint in slow start, unless nothing else has room.
	SlowStartSeconds = 1e6
)

// Cost is the price of one placement, in seconds. The lowest sum wins.
type Cost struct {
	Prefill   float64 `json:"prefill"`   // computing the uncached tokens
	Recompute float64 `json:"recompute"` // what that work costs other requests
	Queue     float64 `json:"queue"`     // the prefill backlog ahead
	Decode    float64 `json:"decode"`    // sharing a batch
	Memory    float64 `json:"memory"`    // KV pressure
	Adapter   float64 `json:"adapter"`   // loading the LoRA adapter
	Balance   float64 `json:"balance"`   // crowding, a recent failure and slow start
	Affinity  float64 `json:"affinity"`  // negative: the pull of a conversation, its home or its session
}

// Total is the sum of the parts.
func (c *Cost) Total() float64 {
	return c.Prefill + c.Recompute + c.Queue + c.Decode + c.Memory + c.Adapter + c.Balance + c.Affinity
}

// price fills in the cost of a candidate. When planned, it counts the prefill that waiters ahead have booked.
func (p *pick) price(cost *Cost, c *candidate, now time.Duration, planned bool) {
	e, unit, batch := c.endpoint, p.secondsPerToken, c.pricedBatch()
	*cost = Cost{Decode: batchTokens * unit * batch}
	if p.ramping(e) {
		cost.Balance = SlowStartSeconds
	}
	if ties := float64(c.penalty.ties); ties > 0 {
		// The more recent failure costs a little more, so that failing requests take the endpoints in turn.
		cost.Balance += (crowdedTokens + homeTokens*ties/(ties+1)) * unit
	}
	if c.scraped != nil && c.scraped.KVUsage > kvPressureFrom {
		pressure := (c.scraped.KVUsage - kvPressureFrom) / (1 - kvPressureFrom)
		cost.Memory = pressure * pressure * (kvPressureTokens + float64(p.promptTokens)) * unit
	}
	if p.req.Adapter != "" && (c.scraped == nil || !slices.Contains(c.scraped.ActiveAdapters, p.req.Adapter)) {
		cost.Adapter = adapterTokens * unit
	}
	if !p.prefills() {
		return
	}

	uncached := float64(p.promptTokens - c.tokens)
	cost.Prefill = uncached * c.secondsPerToken
	cost.Recompute = p.recomputeWeight * uncached * unit
	slotWait := c.slotWait()
	cost.Queue = max(c.queueSeconds(now, planned), slotWait) + c.penalty.seconds
	cost.Decode += stallWeight * batch / (p.meanBatch + 1) * cost.Prefill

	perToken := c.secondsPerToken + p.recomputeWeight*unit
	if c.crowded {
		// It also loses its edge in speed, or an engine that once looked slow would never be tried again.
		// With peers an engine looks slow because it is busy with their work, which is worth heeding.
		cost.Balance += crowdedTokens*unit + (1-p.peers)*uncached*max(p.slowest-c.secondsPerToken, 0)
		// Copying a popular prefix to another engine is paid back by the conversations that follow.
		if e.text.Forks(p.req.Chain, c.blocks) >= sharedForks {
			cost.Balance += float64(c.tokens) * perToken
		}
	}
	if p.owned && c.tokens == p.bestTokens && slotWait == 0 {
		cost.Affinity -= max(ownerTokens-uncached, 0) * max(unit, c.secondsPerToken)
	}
	if c == p.home {
		cost.Affinity -= p.homePull(e, c, perToken)
	}
}

// homePull is the discount on the endpoint that the session or the conversation hashes to.
func (p *pick) homePull(e *Endpoint, c *candidate, perToken float64) float64 {
	unit := p.secondsPerToken
	if p.req.SessionKey != "" {
		return sessionTokens * unit
	}
	pull := homeTokens * unit
	if c.penalty.ties > 0 {
		pull = 0
	}
	if e.tokens.Coverage() == prefix.CoverageComplete && p.req.knownIDs() > 0 {
		return pull // what other balancers have cached is known, and need not be guessed
	}
	if p.stranger {
		// Whoever served the earlier turns most likely sent them here, system prompt and all.
		pull += float64(p.bestTokens-c.tokens) * perToken
	}
	return pull + p.peers*(ownerTokens*unit+strayPrefills*float64(p.promptTokens-p.bestTokens)*perToken)
}

// ramping reports whether slow start keeps this request off e. Every turn of a conversation draws the
// same lot, so one that was let in stays as the weight rises.
func (p *pick) ramping(e *Endpoint) bool {
	weight := e.health.Weight()
	return weight < 1 && float64(prefix.Mix(e.idHash, p.key)>>11)/(1<<53) >= weight
}

// queueSeconds is the backlog and, when planned, what waiters ahead have booked.
func (c *candidate) queueSeconds(now time.Duration, planned bool) float64 {
	if planned {
		return c.backlog(now) + c.endpoint.plan.booked
	}
	return c.backlog(now)
}

// backlog is the time until the engine has prefilled what it has been sent.
func (c *candidate) backlog(now time.Duration) float64 {
	e, queued := c.endpoint, c.endpoint.prefill.pending(c.load.PrefillTokens())
	left := e.prefill.streamedLeft(now, queued, c.secondsPerToken)
	if left < 0 {
		// Work that is late by some time is expected to take as long again.
		left = min(-left, float64(queued)*c.secondsPerToken)
	}
	left += e.prefill.silentLeft(now)
	if o := c.scraped; o != nil && o.foreignWaiting > 0 {
		each, _ := e.prefill.busy.get()
		if o.WaitingTokens > 0 {
			each = float64(o.WaitingTokens) / float64(o.Waiting)
		}
		left += float64(o.foreignWaiting) * max(each, foreignTokens) * c.secondsPerToken
	}
	return left
}
