package peers

import (
	"encoding/binary"
	"errors"
	"slices"

	"warmpath/daemon/peers/wire"
	"warmpath/guards/admission"
	"warmpath/guards/health"
	"warmpath/scheduler"
	"warmpath/scheduler/prefix"
)

// describe is all that leaves this balancer of a request, but for its candidates. Its text, token ids,
// session key and cache salt go only into hashes.
func describe(req *scheduler.Request) wire.Request {
	d := wire.Request{
		Chain: req.Chain.Append(nil), PromptTokens: req.PromptTokens, MaxOutputTokens: req.MaxOutputTokens,
		Model: req.Model, Adapter: req.Adapter, Tenant: req.Tenant, Pool: req.Pool,
		Class:        uint8(min(max(req.Priority, admission.Low), admission.High) - admission.Low),
		Conversation: req.Conversation, SharedName: req.SharedName, HasSession: req.SessionKey != "", HasMedia: req.HasMedia,
		Streamed: req.Streamed, DecodeOnly: req.DecodeOnly, ByLoad: req.ByLoad,
		NoWait: req.NoWait, NoCacheWait: req.NoCacheWait, MayTrial: req.MayTrial, ReadyOnly: req.ReadyOnly,
	}
	if d.HasSession {
		d.Session = req.HashSession()
	}
	followed := func(e *scheduler.Endpoint) bool { return e.Tokens().Coverage() != prefix.CoverageNone }
	if len(req.TokenIDs) > 0 && slices.ContainsFunc(req.Candidates, followed) {
		var chain prefix.TokenChain
		req.HashTokens(&chain)
		d.TokenChain = chain.Append(nil)
	}
	return d
}

// usable lists the candidates that this balancer's own health allows: the ready ones, or else the last resorts.
func usable(req *scheduler.Request) (hashes []byte) {
	hashes = make([]byte, 0, 8*len(req.Candidates))
	for _, e := range req.Candidates {
		if e.Health().Status() == health.Ready {
			hashes = appendEndpoint(hashes, e)
		}
	}
	if len(hashes) > 0 || req.ReadyOnly {
		return hashes
	}
	for _, e := range req.Candidates {
		if e.Health().Status().LastResort() {
			hashes = appendEndpoint(hashes, e)
		}
	}
	return hashes
}

func appendEndpoint(hashes []byte, e *scheduler.Endpoint) []byte {
	return binary.LittleEndian.AppendUint64(hashes, e.Hash())
}

// A scratch holds a guest's request for as long as the scheduler reads it. A node reuses a few.
type scratch struct {
	scheduler.Request
	chain  prefix.Chain
	tokens prefix.TokenChain
}

const keptScratches = 64

// read turns a description back into a request. Endpoints that this balancer doesn't know are left out.
func (n *Node) read(d *wire.Request) (*scratch, error) {
	var s *scratch
	if last := len(n.scratch) - 1; last >= 0 {
		s, n.scratch = n.scratch[last], n.scratch[:last]
	} else {
		s = new(scratch)
	}
	if err := errors.Join(s.chain.Decode(d.Chain), s.tokens.Decode(d.TokenChain)); err != nil {
		return nil, err
	}
	if len(d.Candidates)%8 != 0 {
		return nil, errors.New("malformed list of candidates")
	}
	s.Request = scheduler.Request{
		Chain: &s.chain, PromptTokens: d.PromptTokens, MaxOutputTokens: d.MaxOutputTokens,
		Model: d.Model, Adapter: d.Adapter, Tenant: d.Tenant, Pool: d.Pool,
		Priority:     admission.Low + admission.Priority(min(d.Class, uint8(admission.High-admission.Low))),
		Conversation: d.Conversation, SharedName: d.SharedName, HasMedia: d.HasMedia,
		Streamed: d.Streamed, DecodeOnly: d.DecodeOnly, ByLoad: d.ByLoad,
		NoWait: d.NoWait, NoCacheWait: d.NoCacheWait, MayTrial: d.MayTrial, ReadyOnly: d.ReadyOnly, Waited: d.Waited,
		Candidates: s.Candidates[:0],
		Sharing:    scheduler.Sharing{Led: true, Guest: true, SessionHash: d.Session, TokenChain: &s.tokens},
	}
	if d.HasSession {
		s.SessionKey = "hashed"
	}
	n.fleet.reads++
	for hash := range slices.Chunk(d.Candidates, 8) {
		if m := n.fleet.members[binary.LittleEndian.Uint64(hash)]; m != nil && m.lastRead != n.fleet.reads {
			m.lastRead = n.fleet.reads
			s.Candidates = append(s.Candidates, m.Endpoint)
		}
	}
	return s, nil
}

func (n *Node) recycle(s *scratch) {
	if len(n.scratch) < keptScratches {
		clear(s.Candidates)
		n.scratch = append(n.scratch, s)
	}
}

var refusals = [...]error{
	wire.Recalled: scheduler.ErrRecalled, wire.NoRoom: scheduler.ErrNoRoom,
	wire.QueueFull: scheduler.ErrQueueFull, wire.QueueTimeout: scheduler.ErrQueueTimeout, wire.Overloaded: scheduler.ErrOverloaded,
}

func refusalOf(id uint64, err error) *wire.Refuse {
	reason := slices.IndexFunc(refusals[:], func(known error) bool { return errors.Is(err, known) })
	return &wire.Refuse{ID: id, Reason: wire.Reason(max(reason, 0)), RetryAfter: scheduler.RetryAfter(err)}
}

// errorOf returns nil if the leader has left the request to this balancer.
func errorOf(m *wire.Refuse) error {
	switch m.Reason {
	case wire.Recalled, wire.NoRoom:
		return refusals[m.Reason]
	case wire.QueueFull, wire.QueueTimeout, wire.Overloaded:
		return admission.Refuse(refusals[m.Reason], m.RetryAfter)
	default:
		return nil
	}
}

var endings = [...]scheduler.Ending{
	wire.Dropped: scheduler.Dropped, wire.Served: scheduler.Served, wire.Abandoned: scheduler.Abandoned,
	wire.Failed: scheduler.Failed, wire.Unsent: scheduler.Unsent,
}
