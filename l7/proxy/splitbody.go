package proxy

import (
	"bytes"
	"math/rand/v2"
	"strconv"

	"warmpath/l7/openai"
	"warmpath/l7/router"
)

const nixlPrefillParams = `{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,` +
	`"remote_block_ids":null,"remote_host":null,"remote_port":null}`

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
	case route.Is(openai.CreatesResponse):
		limits = []openai.Edit{{Key: "max_output_tokens", Value: one}, {Key: "store", Value: []byte("false")}, {Key: "background"}}
	case bytes.HasPrefix(sampling, []byte("{")):
		limits = []openai.Edit{{Key: "sampling_params", Value: openai.Rewrite(sampling, limits...)}}
	}
	return openai.Rewrite(body, append(edits, limits...)...)
}

// bootstrapEdits name a new room on the prefill engine, or one for each prompt of a batch.
func bootstrapEdits(prefill *router.Member, batch int) []openai.Edit {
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
		{Key: "bootstrap_host", Value: each(func() []byte { return openai.Quote(poolOf(prefill).Address().Hostname()) })},
		{Key: "bootstrap_port", Value: each(func() []byte { return strconv.AppendInt(nil, int64(prefill.BootstrapPort), 10) })},
		{Key: "bootstrap_room", Value: each(func() []byte { return strconv.AppendInt(nil, rand.Int64(), 10) })},
	}
}

// rankEdit gives an endpoint's data-parallel rank, if it has one.
func rankEdit(key string, m *router.Member) openai.Edit {
	if m.Target.Rank == "" {
		return openai.Edit{Key: key}
	}
	return openai.Edit{Key: key, Value: []byte(m.Target.Rank)}
}
