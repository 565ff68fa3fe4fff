package dialect

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"strconv"
	"strings"

	"warmpath/l7/openai"
)

// SGLang is SGLang's HTTP server.
const SGLang Make = "sglang"

var sglang = Dialect{
	ShapesPrompt:  true,
	SplitName:     splitSGLangName,
	adapterNaming: sglangAdapterNaming,
	RankKey:       sglangRankKey,
	undocumented:  []string{"/tokenize", "/detokenize"},
	FlagsPath:     "/server_info",
	priorityRoute: sglangTakesPriority,
	ParseFlags:    parseSGLangFlags,
	Continuation:  Continuation{By: ByTextWithUsage, CompletionTokens: 16},
	// Its /health would make it generate.
	Probes: Probes{HealthPath: "/ready", MetricsFlag: "--enable-metrics"},
}

func parseSGLangFlags(serverInfo []byte) Flags {
	var info struct {
		AutoTruncate bool   `json:"allow_auto_truncate"`
		Priorities   bool   `json:"enable_priority_scheduling"`
		LowFirst     bool   `json:"schedule_low_priority_values_first"`
		Default      *int32 `json:"default_priority_value"`
	}
	if json.Unmarshal(serverInfo, &info) != nil {
		return Flags{}
	}
	flags := Flags{TruncatesPrompt: info.AutoTruncate}
	if !info.Priorities {
		return flags
	}
	flags.PriorityOrder = 1
	if info.LowFirst {
		flags.PriorityOrder = -1
	}
	if info.Default != nil {
		flags.DefaultPriority, flags.HasDefaultPriority = int64(*info.Default), true
	}
	return flags
}

// splitSGLangName reads "base:adapter". The served name may itself hold colons, as s3://bucket/m does.
func splitSGLangName(name, served string) (base, adapter string) {
	if rest, ok := strings.CutPrefix(name, served); ok && strings.HasPrefix(rest, ":") {
		return served, strings.TrimSpace(rest[1:])
	}
	base, adapter, found := strings.Cut(name, ":")
	if !found || name == served {
		return name, ""
	}
	return strings.TrimSpace(base), strings.TrimSpace(adapter)
}

// sglangAdapterNaming never gives AdapterAsModel for a route that runs a model: SGLang lists an adapter
// by its bare name, but answers that name from the base model.
func sglangAdapterNaming(route *openai.Route) AdapterNaming {
	switch route.Path {
	case "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/embeddings", "/v2/embed", "/v1/score", "/invocations",
		"/v1/decisions", "/v1/systemone":
		return AdapterAfterBase
	case "/generate", "/encode", "/classify":
		return AdapterAsPath
	}
	switch {
	case route.Is(openai.Extra):
		return AdapterAfterBase
	case route.Is(openai.Cheap) && !route.Is(openai.WebSocket):
		return AdapterAsModel
	}
	return AdapterIgnored
}

// sglangTakesPriority is an allowlist, because some of the other routes refuse a key that they don't know.
func sglangTakesPriority(route *openai.Route) bool {
	switch route.Path {
	case "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v2/embed", "/v1/classify",
		"/generate", "/encode", "/classify", "/invocations":
		return true
	}
	return false
}

func sglangRankKey(route *openai.Route) string {
	if route.Path == "/generate" {
		return "routed_dp_rank"
	}
	return ""
}

// Bootstrap says where the two legs of a SGLang split meet.
type Bootstrap struct {
	// Host and Port are those of the prefill engine's bootstrap server.
	Host string
	Port int
	// PrefillRank and DecodeRank are data-parallel ranks in decimal, or empty.
	PrefillRank, DecodeRank string
	// Batch is the number of prompts if the body gives a list of them, and otherwise 0.
	Batch int
}

// Bodies returns the two legs' requests. They name a new room, or one for each prompt of a batch.
func (b Bootstrap) Bodies(body []byte) (prefill, decode []byte) {
	room := []openai.Edit{
		{Key: "bootstrap_host", Value: b.each(func() []byte { return openai.Quote(b.Host) })},
		{Key: "bootstrap_port", Value: b.each(func() []byte { return strconv.AppendInt(nil, int64(b.Port), 10) })},
		{Key: "bootstrap_room", Value: b.each(func() []byte { return strconv.AppendInt(nil, rand.Int64(), 10) })},
		// A prefill engine that isn't told its rank here insists on the room's number modulo its ranks.
		rankEdit("disagg_prefill_dp_rank", b.PrefillRank),
	}
	prefill = openai.Rewrite(body, append(room, rankEdit("routed_dp_rank", b.PrefillRank))...)
	decode = openai.Rewrite(body, append(room, rankEdit("routed_dp_rank", b.DecodeRank))...)
	return prefill, decode
}

// each returns one value, or a list with one for each prompt of a batch.
func (b Bootstrap) each(value func() []byte) []byte {
	if b.Batch == 0 {
		return value()
	}
	values := make([][]byte, b.Batch)
	for i := range values {
		values[i] = value()
	}
	return append(append([]byte("["), bytes.Join(values, []byte(","))...), ']')
}

// rankEdit sets a key to a rank, or removes it if there is none.
func rankEdit(key, rank string) openai.Edit {
	if rank == "" {
		return openai.Edit{Key: key}
	}
	return openai.Edit{Key: key, Value: []byte(rank)}
}
