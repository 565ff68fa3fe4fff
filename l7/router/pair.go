package router

import (
	"context"

	"warmpath/l7/openai"
)

// errNoRoom is reserve's answer to a request that would have had to wait, and may not.
var errNoRoom = &openai.Error{Code: "no_room"}

// Pair completes an attempt whose lease Splits with a lease on a decode endpoint. It comes before anything
// is sent, because vLLM frees a prefill's blocks if they aren't fetched within seconds.
//
// If no decode endpoint has room, the prefill lease is given up for the wait and taken again afterwards,
// perhaps elsewhere. So nobody waits while holding a prefill endpoint, which rules out a deadlock, and a decode
// endpoint is held by a waiting request only after it was the scarcer of the two.
//
// It reports false if neither lease is held any more. Without an error, the attempt should then begin again.
func (p *Plan) Pair(ctx context.Context, prefill, decode *Lease) (paired bool, _ *openai.Error) {
	before := p.Queue
	err := p.reserve(ctx, turn{role: RoleDecode, uncounted: before, noWait: true}, decode)
	if err == nil {
		return true, nil
	}
	prefill.Finish(Outcome{End: Cancelled})
	if err != errNoRoom {
		return false, err
	}
	if err := p.reserve(ctx, turn{role: RoleDecode, uncounted: before}, decode); err != nil {
		return false, err
	}

	p.Attempts--
	err = p.reserve(ctx, turn{role: RolePrefill, uncounted: p.Queue - before}, prefill)
	if err == nil {
		p.Endpoint = decode.member.Target.ID()
		return true, nil
	}
	decode.Finish(Outcome{End: Cancelled})
	if err.Code == CodeNoEndpoint && ctx.Err() == nil {
		return false, nil
	}
	return false, err
}
