package proxy

import (
	"context"
	"net/http"
	"slices"
	"sync"

	"warmpath/l7/dialect"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/l7/router"
	"warmpath/l7/stream"
)

// maxRooms bounds the prompts of a SGLang batch, each of which adds a room to the body.
const maxRooms = 16384

// split runs an attempt on two endpoints. The prefill leg was placed by affinity; the decode leg was
// placed by load, and answers the client.
func (x *exchange) split(ctx context.Context, prefill, decode *leg) (failure, *openai.Error) {
	if prefill.member.Protocol == router.ProtocolSGLang {
		return x.splitAtOnce(ctx, prefill, decode)
	}
	return x.splitInTurn(prefill, decode), nil
}

// splitInTurn is vLLM's sequence: the prefill's answer says where the decode finds the KV cache.
func (x *exchange) splitInTurn(prefill, decode *leg) failure {
	body := dialect.NIXLPrefillBody(x.plan.Route, x.plan.Body)
	x.countCopies(len(body))
	prefill.head = x.appendRequestHead(prefill.head, prefill.member, len(body), true)
	answer, ok := prefill.prefill(x.plan.Route, body)
	if !ok {
		return x.prefillFailed(prefill, answer)
	}
	return x.complete(decode, dialect.NIXLDecodeBody(x.plan.Body, answer.body))
}

// splitAtOnce is SGLang's sequence: both engines get the request together, and meet in a room.
// Each would wait for the other for minutes, so when one fails the other is cancelled.
func (x *exchange) splitAtOnce(ctx context.Context, prefill, decode *leg) (failure, *openai.Error) {
	if x.plan.Batch() > maxRooms {
		return failure{}, openai.Errorf(http.StatusBadRequest, "batch_too_large", "a batch can have at most %d prompts", maxRooms)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	prefill.ctx, decode.ctx, prefill.client, decode.client = ctx, ctx, nil, nil
	body, decodeBody := dialect.Bootstrap{
		Host: poolOf(prefill.member).Address().Hostname(), Port: prefill.member.BootstrapPort,
		PrefillRank: prefill.member.Target.Rank, DecodeRank: decode.member.Target.Rank, Batch: x.plan.Batch(),
	}.Bodies(x.plan.Body)
	x.countCopies(len(body) + len(decodeBody))
	prefill.head = x.appendRequestHead(prefill.head, prefill.member, len(body), true)

	var (
		running sync.WaitGroup
		answer  *prefillAnswer
		ok      bool
		route   = x.plan.Route
	)
	x.stopPrefill = func() {
		if outcome := decode.Outcome(); outcome.End == router.Answered && outcome.Status < 300 {
			cancel(errDecoded)
		}
		cancel(errOtherLeg)
		running.Wait()
	}
	running.Go(func() {
		if answer, ok = prefill.prefill(route, body); !ok {
			cancel(errOtherLeg)
		}
	})
	f := x.complete(decode, decodeBody)
	if f.leg == nil || decode.Outcome().End != router.Cancelled {
		return f, nil
	}
	x.stopPrefill()
	return x.prefillFailed(prefill, answer), nil
}

// prefillAnswer is a prefill engine's whole response.
type prefillAnswer struct {
	head http1.Response
	body []byte
}

// prefill runs a prefill leg to its end, and finishes its lease. If it fails, the answer is the
// engine's error, or nil.
func (l *leg) prefill(route *openai.Route, body []byte) (_ *prefillAnswer, ok bool) {
	first, ok := l.open(body, false)
	if !ok {
		return nil, false
	}
	a := &prefillAnswer{head: l.source.Conn.Response}
	a.head.Header = nil
	for _, f := range l.source.Conn.Response.Header {
		a.head.Header = append(a.head.Header, http1.Field{Name: slices.Clone(f.Name), Value: slices.Clone(f.Value)})
	}
	var err error
	if a.body, err = l.readAll(first); err != nil {
		l.Finish(l.interrupted(router.Broken, err))
		return nil, false
	}
	outcome := router.Outcome{End: router.Answered, Status: a.head.Status}
	if a.head.Status < 300 && a.head.IsEventStream() {
		var events openai.Events
		events.Scan(route, a.body)
		outcome.Status = max(outcome.Status, events.Status)
	}
	ok, outcome.TooLong = outcome.Status < 300, openai.RefusesLength(outcome.Status, a.body)
	if ok {
		var usage openai.Usage
		usage.ScanRoute(route, a.body)
		outcome.SetUsage(&usage)
		l.FirstToken()
	}
	l.Finish(outcome)
	return a, ok
}

// prefillFailed keeps a prefill engine's error for the client, in case there is no other attempt.
func (x *exchange) prefillFailed(prefill *leg, a *prefillAnswer) failure {
	if a != nil && x.plan != nil {
		x.plan.Endpoint = x.plan.PrefillEndpoint
		answer := &stream.Answer{Status: a.head.Status, Fields: slices.Clone(x.engineFields(&a.head)), Body: a.body, Events: a.head.IsEventStream()}
		x.keep(answer, prefill.Outcome().Status)
	}
	return failure{leg: prefill}
}
