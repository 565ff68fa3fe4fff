package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"warmpath/benchmarks/demo"
	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/publish"
	"warmpath/tokenpool"
)

func appendTo(list *[]string) func(string) error {
	return func(value string) error {
		*list = append(*list, value)
		return nil
	}
}

func runEngine(ctx context.Context, e *env, args []string) error {
	var opts engine.Options
	var faults []engine.Fault
	flags := newFlags("engine [FLAGS]")
	listen := flags.String("listen", "127.0.0.1:8000", "host:port or unix:PATH; further engines take the following ports")
	count := flags.Int("count", 1, "how many engines to serve")
	prefills := flags.Int("prefill", 0, "make this many of them prefill engines, and the rest decode engines")
	flags.Func("model", "a served `name`; repeatable (default demo)", appendTo(&opts.Models))
	flags.Func("adapter", "a LoRA adapter's `name`; repeatable", appendTo(&opts.Adapters))
	flags.IntVar(&opts.MaxModelLen, "max-model-len", 1<<20, "context length in tokens")
	flavor := flags.String("flavor", "vllm", "whose metrics and native routes to have: vllm, sglang, llamacpp, ollama or tensorrt_llm")
	flags.IntVar(&opts.Ranks, "ranks", 1, "data-parallel ranks in each engine")
	flags.StringVar(&opts.APIKey, "api-key", "", "the key required under /v1")
	flags.IntVar(&opts.Timing.CacheTokens, "cache-tokens", 1_000_000, "size of the prefix cache")
	flags.IntVar(&opts.Timing.BlockTokens, "block-tokens", 16, "tokens in a cache block")
	flags.Float64Var(&opts.Timing.PrefillRate, "prefill-rate", 10_000, "uncached tokens per second")
	flags.DurationVar(&opts.Timing.DecodeStep, "decode-step", 25*time.Millisecond, "time per output token")
	flags.BoolVar(&opts.Timing.Chunked, "chunked", false, "chunked prefill, with decode slowed by it and by the batch")
	tokenizer := flags.String("tokenizer", "", "a Hugging Face model `folder` (default: every four bytes are a token)")
	var events publish.Options
	flags.StringVar(&events.Bind, "events-bind", "", "publish KV events on this `address`, such as tcp://127.0.0.1:5557; each rank takes the next port")
	flags.StringVar(&events.Connect, "events-connect", "", "publish KV events to a subscriber at this `address`")
	flags.StringVar(&events.Replay, "events-replay", "", "replay KV events on this `address`")
	flags.Func("fault", "a fault as `JSON`, such as {\"status\":503,\"count\":2}; repeatable", func(text string) error {
		faults = append(faults, engine.Fault{})
		return json.Unmarshal([]byte(text), &faults[len(faults)-1])
	})
	if err := e.parse(flags, args); err != nil {
		return err
	}
	if err := positive(flags, "count", "max-model-len", "ranks", "cache-tokens", "block-tokens", "prefill-rate", "decode-step"); err != nil {
		return err
	}
	opts.Flavor = engine.Flavor(*flavor)
	if !slices.Contains([]engine.Flavor{engine.VLLM, engine.SGLang, engine.LlamaCpp, engine.Ollama, engine.TensorRTLLM}, opts.Flavor) {
		return usagef("--flavor %q is not vllm, sglang, llamacpp, ollama or tensorrt_llm", *flavor)
	}
	if *prefills < 0 || *prefills >= *count {
		return usagef("--prefill must be less than --count, to leave a decode engine")
	}

	if *tokenizer != "" {
		encoder, err := tokenpool.OpenEncoder(tokenpool.Model{Path: *tokenizer})
		if err != nil {
			return err
		}
		opts.Tokenize, opts.TokenizeAPI, opts.Detokenize = demo.Tokenize(encoder), demo.TokenizeAPI(encoder), encoder.Decode
	}

	opts.Link = new(engine.Link)
	for i := range *count {
		var err error
		if opts.Listen, err = engine.OffsetPort(*listen, i); err != nil {
			return usagef("--listen: %v", err)
		}
		if events != (publish.Options{}) {
			own, err := engine.OffsetEvents(events, i*opts.Ranks)
			if err != nil {
				return usagef("KV events: %v", err)
			}
			opts.Events = &own
		}
		if i < *prefills {
			opts.Role = engine.Prefill
		} else if *prefills > 0 {
			opts.Role = engine.Decode
		}
		server, err := engine.Start(opts)
		if err != nil {
			return err
		}
		defer server.Close()
		for _, fault := range faults {
			server.Inject(fault)
		}
		fmt.Fprintln(e.stdout, strings.TrimSpace(server.URL+" "+string(opts.Role)))
	}
	<-ctx.Done()
	return nil
}
