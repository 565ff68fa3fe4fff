package proxy

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"

	"warmpath/l7/openai"
)

// maxPrefillAnswer bounds a prefill engine's response, which lists a block id for every block.
const maxPrefillAnswer = 16 << 20

// maxRooms bounds the prompts of a SGLang batch, each of which adds a room to the body.
const maxRooms = 16384

const nixlPrefillParams = `{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,` +
	`"remote_block_ids":null,"remote_host":null,"remote_port":null}`

// split runs an attempt whose lease is on a prefill endpoint. That leg was placed by affinity;
// the decode leg is placed by load, and becomes the main one.
func (x *exchange) split() (*fault, *openai.Error) {
	prefill := x.main
	x.prefill, x.main = &prefill, leg{}
	x.record.PrefillEndpoint = prefill.Target.ID()
	// However the client asked, a prefill engine answers as soon as its prefill is done.
	prefill.streamed = true
	if prefill.Protocol == ProtocolSGLang {
		return x.splitAtOnce(&prefill)
	}
	return x.splitInTurn(&prefill)
}

// reserveDecode takes the main leg's lease.
func (x *exchange) reserveDecode(prefill *leg) *openai.Error {
	if !x.gather(func(o offer) bool { return o.Role == RoleDecode && o.Protocol == prefill.Protocol }) {
		return errNoEndpoint(x.plan.eligible)
	}
	x.plan.ask.DecodeOnly = true
	defer func() { x.plan.ask.DecodeOnly = false }()
	return x.reserve(&x.main)
}

// splitInTurn is vLLM's sequence: the prefill's answer says where the decode finds the KV cache.
func (x *exchange) splitInTurn(prefill *leg) (*fault, *openai.Error) {
	body := oneTokenCopy(x.route, x.plan.body)
	x.countCopies(len(body))
	prefill.head = x.appendRequestHead(prefill.head[:0], prefill.member, len(body), true)
	first, f := prefill.open(body)
	if f != nil {
		return f, nil
	}
	if prefill.conn.Response.Status >= 300 {
		return x.deliver(prefill, first), nil
	}
	answer, f := prefill.finishPrefill(first)
	if f != nil {
		return f, nil
	}
	if err := x.reserveDecode(prefill); err != nil {
		return nil, err
	}
	x.prefill = nil
	// Without parameters the decode engine computes the prompt itself, which is slower but right.
	params := openai.Edit{Key: "kv_transfer_params", Value: openai.Member(answer, "kv_transfer_params")}
	return x.complete(&x.main, openai.Rewrite(x.plan.body, params)), nil
}

// oneTokenCopy is the request that makes vLLM prefill, and keep the blocks for another engine.
func oneTokenCopy(route *openai.Route, body []byte) []byte {
	one := []byte("1")
	edits := []openai.Edit{
		{Key: "stream", Value: []byte("false")},
		{Key: "stream_options"},
		{Key: "kv_transfer_params", Value: []byte(nixlPrefillParams)},
	}
	limits := []openai.Edit{
		{Key: "max_tokens", Value: one},
		{Key: "max_completion_tokens", Value: one, IfPresent: true},
		{Key: "min_tokens", Value: []byte("0"), IfPresent: true},
	}
	switch sampling := openai.Member(body, "sampling_params"); {
	case route.Is(openai.Stores):
		limits = []openai.Edit{{Key: "max_output_tokens", Value: one}, {Key: "store", Value: []byte("false")}, {Key: "background"}}
	case bytes.HasPrefix(sampling, []byte("{")):
		limits = []openai.Edit{{Key: "sampling_params", Value: openai.Rewrite(sampling, limits...)}}
	}
	return openai.Rewrite(body, append(edits, limits...)...)
}

// finishPrefill reads a prefill engine's successful answer, and releases the leg.
func (l *leg) finishPrefill(first []byte) ([]byte, *fault) {
	defer l.release()
	answer, err := l.readAll(first, maxPrefillAnswer)
	if err != nil {
		return nil, l.fail(faultBroken, err)
	}
	l.firstToken()
	l.succeeded()
	var usage openai.Usage
	if usage.Scan(answer); usage.CachedKnown && usage.PromptTokens > 0 {
		l.ticket.Usage(usage.PromptTokens, usage.CachedTokens)
	}
	return answer, nil
}

// splitAtOnce is SGLang's sequence: both engines get the request together, and meet in a room.
// Each would wait for the other for minutes, so when one fails the other is cancelled.
func (x *exchange) splitAtOnce(prefill *leg) (*fault, *openai.Error) {
	if x.plan.decoded.Batch > maxRooms {
		return nil, openai.Errorf(http.StatusBadRequest, "batch_too_large", "a batch can have at most %d prompts", maxRooms)
	}
	if err := x.reserveDecode(prefill); err != nil {
		return nil, err
	}
	decode := &x.main
	ctx, cancel := context.WithCancel(x.ctx)
	prefill.ctx, decode.ctx, prefill.client, decode.client = ctx, ctx, nil, nil
	room := bootstrapEdits(prefill.member, x.plan.decoded.Batch)
	body := openai.Rewrite(x.plan.body, append(room, rankEdit("routed_dp_rank", prefill))...)
	decodeBody := openai.Rewrite(x.plan.body,
		append(room, rankEdit("routed_dp_rank", decode), rankEdit("disagg_prefill_dp_rank", prefill))...)
	x.countCopies(len(body) + len(decodeBody))
	prefill.head = x.appendRequestHead(prefill.head[:0], prefill.member, len(body), true)

	var (
		running sync.WaitGroup
		failure prefillFailure
	)
	stop := func() {
		cancel()
		running.Wait()
	}
	defer stop()
	running.Go(func() {
		if failure = prefill.runPrefill(body); failure.fault != nil {
			cancel()
		}
	})
	f := x.complete(decode, decodeBody)
	if f == nil || f.kind != faultCancelled {
		return f, nil
	}
	stop()
	if failure.fault == nil {
		return f, nil
	}
	if f = failure.fault; failure.body == nil {
		return f, nil
	}
	if f.retrying = x.worthRetrying(f) && x.mayRetry(f); f.retrying {
		return f, nil
	}
	x.record.Endpoint = prefill.Target.ID()
	x.answer(f.status, failure.contentType, failure.body)
	return nil, nil
}

// prefillFailure is a concurrent prefill's fault, with the engine's own error if it sent one.
type prefillFailure struct {
	fault       *fault
	contentType string
	body        []byte
}

func (l *leg) runPrefill(body []byte) (failure prefillFailure) {
	defer l.release()
	first, f := l.open(body)
	if f != nil {
		return prefillFailure{fault: f}
	}
	response := &l.conn.Response
	if response.Status < 300 {
		_, failure.fault = l.finishPrefill(first)
		return failure
	}
	l.judge(response.Status)
	failure.fault = &fault{kind: faultStatus, target: l.Target, status: response.Status}
	failure.contentType = string(response.Header.Get("content-type"))
	failure.body, _ = l.readAll(first, maxPrefillAnswer)
	return failure
}

// bootstrapEdits name a new room on the prefill engine, or one for each prompt of a batch.
func bootstrapEdits(prefill *member, batch int) []openai.Edit {
	each := func(value func() []byte) []byte {
		if batch == 0 {
			return value()
		}
		values := make([][]byte, batch)
		for i := range values {
			values[i] = value()
		}
		return append(append([]byte("["), bytes.Join(values, []byte(","))...), ']')
	}
	return []openai.Edit{
		{Key: "bootstrap_host", Value: each(func() []byte { return openai.Quote(prefill.Target.address.Hostname()) })},
		{Key: "bootstrap_port", Value: each(func() []byte { return strconv.AppendInt(nil, int64(prefill.BootstrapPort), 10) })},
		{Key: "bootstrap_room", Value: each(func() []byte { return strconv.AppendInt(nil, rand.Int64(), 10) })},
	}
}

// rankEdit gives a leg's data-parallel rank, if it has one.
func rankEdit(key string, l *leg) openai.Edit {
	if l.Target.rank == "" {
		return openai.Edit{Key: key}
	}
	return openai.Edit{Key: key, Value: []byte(l.Target.rank)}
}
