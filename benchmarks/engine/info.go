package engine

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
)

func (c *call) ok() error {
	c.reply(http.StatusOK, "", nil)
	return nil
}

func (c *call) health() error {
	if !c.isLlama() {
		return c.ok()
	}
	c.json(http.StatusOK, object{"status": "ok"})
	return nil
}

func (c *call) clearCache() error {
	c.engine.ClearCache()
	return c.ok()
}

func (c *call) sglangInfo() error {
	opts := &c.engine.opts
	c.json(http.StatusOK, object{"allow_auto_truncate": opts.AutoTruncate, "enable_priority_scheduling": opts.Priorities,
		"schedule_low_priority_values_first": false, "default_priority_value": nil})
	return nil
}

func (c *call) version() error {
	c.json(http.StatusOK, object{"version": "0.0.0+simulated"})
	return nil
}

func (c *call) tokenizerInfo() error {
	c.json(http.StatusOK, object{"tokenizer_class": "SimulatedTokenizer"})
	return nil
}

// listModels gives "created" as vLLM does: the time of the request, which says nothing of restarts.
func (c *call) listModels() error {
	models, adapters := c.engine.served()
	opts, cards := &c.engine.opts, []any{}
	for _, name := range slices.Concat(models, adapters) {
		card := object{"id": name, "object": "model", "created": time.Now().Unix(), "owned_by": opts.Flavor,
			"root": cmp.Or(opts.Root, "/models/"+name), "parent": nil, "max_model_len": opts.MaxModelLen, "permission": []any{}}
		if slices.Contains(adapters, name) && len(models) > 0 {
			card["parent"], card["max_model_len"] = models[0], nil
		}
		switch opts.Flavor {
		case LlamaCpp, TensorRTLLM:
			card = object{"id": name, "object": "model", "created": card["created"], "owned_by": opts.Flavor}
		case Ollama:
			card = object{"id": name, "object": "model", "created": c.process.started.Unix(), "owned_by": "library"}
		}
		cards = append(cards, card)
	}
	c.json(http.StatusOK, object{"object": "list", "data": cards})
	return nil
}

func (c *call) tokenizeRoute() error {
	var p prompt
	var err error
	switch {
	case c.isLlama():
		p, err = c.textPrompt(c.text("content"), "")
	case c.fields["messages"] != nil:
		p, err = c.chatPrompt()
	default:
		p, err = c.plainPrompt("prompt")
	}
	if err != nil {
		return err
	}
	answer := object{"tokens": append([]uint32{}, p.tokens...)}
	if !c.isLlama() {
		answer["count"], answer["max_model_len"], answer["token_strs"] = len(p.tokens), c.engine.opts.MaxModelLen, nil
	}
	c.json(http.StatusOK, answer)
	return nil
}

// detokenize inverts the built-in tokenizer only.
func (c *call) detokenize() error {
	tokens, err := tokenIDs(c.fields["tokens"])
	if err == nil {
		prompt, generated := c.engine.textOf(tokens)
		c.json(http.StatusOK, object{"prompt": prompt + generated})
	}
	return err
}

func (c *call) applyTemplate() error {
	var t transcript
	err := t.addRequest(c.fields["tools"], nil, c.fields["messages"])
	if err == nil {
		c.json(http.StatusOK, object{"prompt": t.rendered()})
	}
	return err
}

func (c *call) llamaProps() error {
	c.json(http.StatusOK, object{"total_slots": c.engine.opts.Slots, "is_sleeping": c.process.unloaded.Load(),
		"default_generation_settings": object{"n_ctx": c.engine.opts.MaxModelLen}})
	return nil
}

func (c *call) sglangLoads() error {
	var loads []any
	for i, load := range c.engine.Loads() {
		loads = append(loads, object{"dp_rank": i, "num_running_reqs": load.Running, "num_waiting_reqs": load.Waiting,
			"token_usage": load.KVUsage, "max_total_num_tokens": c.engine.opts.Timing.CacheTokens})
	}
	c.json(http.StatusOK, object{"loads": loads})
	return nil
}

// exposition collects samples by family, since the text format wants each family's lines together.
type exposition struct {
	order []string
	lines map[string][]string
}

func (x *exposition) add(name, labels string, value any) {
	if x.lines[name] == nil {
		kind := "gauge"
		if strings.HasSuffix(name, "_total") {
			kind = "counter"
		}
		x.order = append(x.order, name)
		x.lines[name] = []string{"# TYPE " + name + " " + kind + "\n"}
	}
	if labels != "" {
		labels = "{" + labels + "}"
	}
	x.lines[name] = append(x.lines[name], fmt.Sprintf("%s%s %v\n", name, labels, value))
}

func (c *call) metrics() error {
	c.process.unloaded.Store(false)
	models, adapters := c.engine.served()
	timing := &c.engine.opts.Timing
	x := exposition{lines: map[string][]string{}}
	base := strings.Join(models[:min(1, len(models))], "")
	blocks := timing.CacheTokens / timing.BlockTokens
	for i, load := range c.engine.Loads() {
		switch c.engine.opts.Flavor {
		case SGLang:
			labels := fmt.Sprintf(`dp_rank="%d",model_name=%q`, i, base)
			x.add("sglang:num_running_reqs", labels, load.Running)
			x.add("sglang:num_queue_reqs", labels, load.Waiting)
			x.add("sglang:token_usage", labels, load.KVUsage)
			x.add("sglang:max_total_num_tokens", labels, timing.CacheTokens)
			x.add("sglang:realtime_tokens_total", labels+`,mode="prefill_compute"`, load.QueriedTokens-load.HitTokens)
			x.add("sglang:realtime_tokens_total", labels+`,mode="decode"`, c.process.ranks[i].generated.Load())
		case LlamaCpp:
			x.add("llamacpp:requests_processing", "", load.Running)
			x.add("llamacpp:requests_deferred", "", load.Waiting)
		default:
			labels := fmt.Sprintf(`engine="%d",model_name=%q`, c.engine.opts.FirstRank+i, base)
			c.addSleepState(&x, labels)
			x.add("vllm:num_requests_running", labels, load.Running)
			x.add("vllm:num_requests_waiting", labels, load.Waiting)
			x.add("vllm:kv_cache_usage_perc", labels, load.KVUsage)
			x.add("vllm:prefix_cache_queries_total", labels, load.QueriedTokens)
			x.add("vllm:prefix_cache_hits_total", labels, load.HitTokens)
			x.add("vllm:prompt_tokens_total", labels, load.QueriedTokens)
			x.add("vllm:generation_tokens_total", labels, c.process.ranks[i].generated.Load())
			// vLLM gives each rank the sum of all ranks' blocks.
			x.add("vllm:cache_config_info", fmt.Sprintf(`block_size="%d",enable_prefix_caching="True",engine="%d",num_gpu_blocks="%d"`,
				timing.BlockTokens, c.engine.opts.FirstRank+i, blocks*len(c.process.ranks)), 1)
		}
	}
	if c.engine.opts.Flavor == VLLM && len(adapters) > 0 {
		running := slices.DeleteFunc(slices.Clone(adapters), func(name string) bool {
			return !slices.ContainsFunc(c.process.ranks, func(r *rank) bool { return r.runsAdapter(name) })
		})
		x.add("vllm:lora_requests_info", fmt.Sprintf(`max_lora="%d",running_lora_adapters=%q,waiting_lora_adapters=""`,
			len(adapters), strings.Join(running, ",")), time.Now().Unix())
	}
	if started := c.process.started.UnixMicro(); c.isLlama() {
		c.w.Header().Set("Process-Start-Time-Unix", fmt.Sprint(started))
	} else if c.engine.opts.Flavor != SGLang {
		x.add("process_start_time_seconds", "", float64(started)/1e6)
	}

	var text []byte
	for _, name := range x.order {
		text = append(text, strings.Join(x.lines[name], "")...)
	}
	c.reply(http.StatusOK, "text/plain; version=0.0.4; charset=utf-8", text)
	return nil
}
