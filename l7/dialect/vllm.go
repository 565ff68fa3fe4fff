package dialect

import (
	"bytes"

	"warmpath/l7/openai"
)

// VLLM is vLLM, and vllm-omni, which is built on it.
const VLLM Make = "vllm"

var vllm = Dialect{
	RanksByPosition:         true,
	ConvertsAsWeDo:          true,
	ClampsOutput:            true,
	RefusesLimitOverContext: true,
	ReadsPriorityHeader:     true,
	Continuation:            Continuation{By: ByIDs, Reasoning: true, CompletionTokens: 16},
	Probes:                  Probes{CountsTokens: true},
}

const nixlPrefillParams = `{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,` +
	`"remote_block_ids":null,"remote_host":null,"remote_port":null}`

// NIXLPrefillBody is the request that makes vLLM prefill, and keep the blocks for another engine.
func NIXLPrefillBody(route *openai.Route, body []byte) []byte {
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

// NIXLDecodeBody is the request that makes vLLM fetch the blocks that a prefill's answer names. If
// that names none, the decode engine computes the prompt itself, which is slower but right.
func NIXLDecodeBody(body, prefillAnswer []byte) []byte {
	return openai.Rewrite(body, openai.Edit{Key: "kv_transfer_params", Value: openai.Member(prefillAnswer, "kv_transfer_params")})
}
