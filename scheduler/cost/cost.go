// Package cost prices the placement of one request on one endpoint, in seconds. It is a pure function of
// its arguments: the scheduler reads the fleet, and Params holds every weight.
package cost

// Params are the weights of the cost. Zero turns a term off. Those in tokens stand for the time that the
// fleet's mean engine takes to prefill that many, so they hold on any hardware.
type Params struct {
	// MaxRecomputeWeight caps the price of prefill work near saturation, where the queueing estimate
	// grows without bound and would make requests wait for ever to save a few tokens.
	MaxRecomputeWeight float64
	// BatchTokens is how much each request on an engine slows a newcomer's decoding.
	BatchTokens float64
	// StallWeight is the share of a prefill that its stalling of the mean batch costs.
	StallWeight float64
	// MemoryWeight is how many more prefills a request costs on an engine whose KV memory is full, where
	// it or another will be preempted.
	MemoryWeight float64
	// EvictionWeight is the share of the live conversations' tokens that a prompt pushes out of a cache
	// which will have to be computed again.
	EvictionWeight float64
	// AdapterTokens is the time to load a LoRA adapter.
	AdapterTokens float64
	// CrowdedTokens makes an endpoint lose near-ties if it is crowded or has just failed.
	CrowdedTokens float64
	// SharedPrefixWeight is the share of a popular prefix for which a crowded endpoint gets no credit.
	// Copying it to another engine is paid back by the conversations that follow.
	SharedPrefixWeight float64
	// OwnerTokens keeps a follow-up with its conversation if its first token would come within that time.
	OwnerTokens float64
	// HomeTokens is the width of a near-tie, which goes to the endpoint that the conversation hashes to.
	HomeTokens float64
	// SessionTokens is the backlog that it takes to move a session.
	SessionTokens float64
	// StrayPrefills is what leaving home costs when there are other balancers: one of them has probably
	// cached the prompt there, and will look for it there at the next turn.
	StrayPrefills float64
	// ShortestFirst orders held requests. One is passed only by those that arrive within this many
	// times the difference between their prefill times.
	ShortestFirst float64
}

// Defaults returns the weights that the daemon uses.
func Defaults() Params {
	return Params{
		MaxRecomputeWeight: 7, BatchTokens: 100, StallWeight: 0.3, MemoryWeight: 1, EvictionWeight: 0.3, AdapterTokens: 2500,
		CrowdedTokens: 500, SharedPrefixWeight: 1, OwnerTokens: 4000, HomeTokens: 250, SessionTokens: 300_000, StrayPrefills: 2,
		ShortestFirst: 8,
	}
}

const (
	// SlowStartSeconds keeps a request off an endpoint in slow start, unless nothing else has room.
	SlowStartSeconds = 1e6
	// Preemption begins to threaten at preemptFrom of an engine's KV memory. Its victim is taken to
	// have preemptedTokens.
	preemptFrom     = 0.8
	preemptedTokens = 20_000
)

// A Request is the request to be priced, with the figures of all its candidates together.
type Request struct {
	PromptTokens int
	BestTokens   int  // cached on the warmest candidate
	Prefills     bool // the engine will compute the prompt
	Session      bool // it has a session key
	FollowUp     bool // some candidates have more of its conversation than others

	SecondsPerToken float64 // of the mean engine
	Slowest         float64 // the most seconds per token of any
	MeanBatch       float64
	RecomputeWeight float64 // from Params.RecomputeWeight
	Peers           float64 // from 0 to 1, how sure it is that other balancers share the engines
}

// An Endpoint is one candidate, as the request finds it.
type Endpoint struct {
	CachedTokens    int
	SecondsPerToken float64
	QueueSeconds    float64 // until it could begin on the prompt
	Batch           float64 // requests on the engine
	KVUsage         float64
	EvictedTokens   int     // of live conversations, which the request would push out of its cache
	RecentFailure   float64 // from 0 for none towards 1 for the latest

	SlowStart    bool // slow start keeps this request off it
	LacksAdapter bool
	LacksSlot    bool // the engine would queue the request until another ends
	Crowded      bool // it has had more than its share of new conversations, and this is one
	SharedPrefix bool // what it has cached opens many conversations; read only if Crowded
	Home         bool // the session or the conversation hashes to it
	SeesPeers    bool // KV events show what other balancers have cached there; read only if Home
}

// Cost is the price of one placement, in seconds. The lowest sum wins.
type Cost struct {
	Prefill   float64 `json:"prefill"`   // computing the uncached tokens
	Recompute float64 `json:"recompute"` // what that work costs other requests
	Queue     float64 `json:"queue"`     // the prefill backlog ahead
	Decode    float64 `json:"decode"`    // sharing a batch
	Memory    float64 `json:"memory"`    // KV pressure, and pushing live conversations out of the cache
	Adapter   float64 `json:"adapter"`   // loading the LoRA adapter
	Balance   float64 `json:"balance"`   // crowding, a recent failure and slow start
	Affinity  float64 `json:"affinity"`  // negative: the pull of a conversation, its home or its session
}

// Total is the sum of the parts.
func (c *Cost) Total() float64 {
	return c.Prefill + c.Recompute + c.Queue + c.Decode + c.Memory + c.Adapter + c.Balance + c.Affinity
}

// RecomputeWeight is the delay to others for each second of prefill work, when engines spend the given
// share of their time prefilling.
//
// Waiting in a queue at utilisation u goes as u/(1-u), so what added work costs goes as its square.
// Affinity is thus worth little on an idle fleet, and a great deal on a busy one.
func (p *Params) RecomputeWeight(utilisation float64) float64 {
	if utilisation >= 1 {
		return p.MaxRecomputeWeight
	}
	waits := utilisation / (1 - utilisation)
	return min(waits*waits/2, p.MaxRecomputeWeight)
}

// Price is the cost of placing r on e.
func (p *Params) Price(r *Request, e *Endpoint) (c Cost) {
	unit := r.SecondsPerToken
	c.Decode = p.BatchTokens * unit * e.Batch
	if e.SlowStart {
		c.Balance = SlowStartSeconds
	}
	if e.RecentFailure > 0 {
		// The more recent failure costs a little more, so that failing requests take the endpoints in turn.
		c.Balance += (p.CrowdedTokens + p.HomeTokens*e.RecentFailure) * unit
	}
	if e.KVUsage > preemptFrom {
		pressure := (e.KVUsage - preemptFrom) / (1 - preemptFrom)
		c.Memory = p.MemoryWeight * pressure * pressure * float64(preemptedTokens+r.PromptTokens) * unit
	}
	if e.LacksAdapter {
		c.Adapter = p.AdapterTokens * unit
	}
	if !r.Prefills {
		return c
	}

	uncached := float64(r.PromptTokens - e.CachedTokens)
	c.Prefill = uncached * e.SecondsPerToken
	c.Recompute = r.RecomputeWeight * uncached * unit
	c.Queue = e.QueueSeconds
	c.Decode += p.StallWeight * e.Batch / (r.MeanBatch + 1) * c.Prefill
	c.Memory += p.EvictionWeight * float64(e.EvictedTokens) * perToken(r, e)
	if e.Crowded {
		c.Balance += p.crowding(r, e)
	}
	if r.FollowUp && e.CachedTokens == r.BestTokens && !e.LacksSlot {
		c.Affinity -= max(p.OwnerTokens-uncached, 0) * max(unit, e.SecondsPerToken)
	}
	if e.Home {
		c.Affinity -= p.homePull(r, e)
	}
	return c
}

// perToken is what one uncached token costs on e, to the request and to others.
func perToken(r *Request, e *Endpoint) float64 {
	return e.SecondsPerToken + r.RecomputeWeight*r.SecondsPerToken
}

// crowding is the surcharge for a new conversation on a crowded endpoint.
func (p *Params) crowding(r *Request, e *Endpoint) float64 {
	// It is priced at the slowest rate, so that slower endpoints still get samples. With peers an engine
	// looks slow because it is busy with their work, so the rates stand.
	uncached := float64(r.PromptTokens - e.CachedTokens)
	seconds := p.CrowdedTokens*r.SecondsPerToken + (1-r.Peers)*uncached*max(r.Slowest-e.SecondsPerToken, 0)
	if e.SharedPrefix {
		seconds += p.SharedPrefixWeight * float64(e.CachedTokens) * perToken(r, e)
	}
	return seconds
}

// homePull is the discount on the endpoint that the session or the conversation hashes to.
func (p *Params) homePull(r *Request, e *Endpoint) float64 {
	unit := r.SecondsPerToken
	if r.Session {
		return p.SessionTokens * unit
	}
	pull := p.HomeTokens * unit
	if e.RecentFailure > 0 {
		pull = 0
	}
	if e.SeesPeers {
		return pull
	}
	// With peers the home also outweighs an owner, which may only have been lent a shared opening.
	return pull + r.Peers*(p.OwnerTokens*unit+p.StrayPrefills*float64(r.PromptTokens-r.BestTokens)*perToken(r, e))
}
