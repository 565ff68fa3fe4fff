package probe

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"warmpath/l7/dialect"
)

const (
	// MaxRanks bounds the data-parallel ranks of one engine.
	MaxRanks = 256
	// maxRankNumber bounds their numbers, which count through a deployment of many engines.
	maxRankNumber = 1 << 14
)

// Rank is the load of one data-parallel rank, or of a whole engine that has only one.
type Rank struct {
	Number           int
	Running, Waiting int
	// KVUsage is the share of the cache that running requests hold, from 0 to 1.
	KVUsage float64
	// CacheTokens is 0 when unknown.
	CacheTokens int
	// Tokens is this rank's share of Scrape.Tokens. llama.cpp's moves only as a request ends.
	Tokens float64
}

// Scrape is one reading of an engine's metrics.
type Scrape struct {
	Kind dialect.Make
	// Ranks is in order of number, and empty if the engine tells nothing of its load.
	Ranks []Rank
	// ActiveAdapters are the LoRA adapters in use now, sorted.
	ActiveAdapters []string
	// Started is another number after each restart, or 0 if the engine doesn't tell.
	Started float64
	// Tokens counts all tokens read and generated since the start, or is -1 if the engine doesn't tell.
	Tokens float64
	// Asleep is set while vLLM holds every request, and MemoryFreed if it has also given up its cache.
	Asleep, MemoryFreed bool
}

// RestartedSince reports whether another process answered the earlier scrape.
func (s *Scrape) RestartedSince(earlier *Scrape) bool {
	if s.Started != 0 && earlier.Started != 0 {
		return s.Started != earlier.Started
	}
	// A counter that nothing has touched yet may be missing altogether.
	return earlier.Tokens > 0 && s.Tokens < earlier.Tokens && len(s.Ranks) > 0
}

// ErrNoMetrics is the outcome of a scrape of an engine that must not be asked, or not again.
var ErrNoMetrics = errors.New("it has no Prometheus metrics at /metrics")

// Metrics scrapes the engine that gave this catalogue, in a way that loads no model.
func (c *Client) Metrics(ctx context.Context, catalogue Catalogue) (*Scrape, error) {
	switch {
	case catalogue.Kind.Dialect().Probes.NoMetrics:
		return nil, ErrNoMetrics
	case catalogue.Kind == dialect.LlamaCpp:
		return c.llamaCppMetrics(ctx, catalogue)
	}
	return c.scrape(ctx, "")
}

func (c *Client) scrape(ctx context.Context, query string) (*Scrape, error) {
	var used []byte
	var header http.Header
	var isList bool
	err := c.call(ctx, http.MethodGet, "/metrics"+query, nil, func(page []byte, h http.Header) {
		used, header, isList = usedLines(page), h, bytes.HasPrefix(page, []byte("["))
	})
	if err != nil {
		return nil, err
	}
	if isList {
		// This is TensorRT-LLM, whose list of models could not be read.
		return nil, ErrNoMetrics
	}
	scrape, err := parseMetrics(used)
	if err != nil {
		return nil, fmt.Errorf("/metrics: %w", err)
	}
	// llama.cpp tells its start in a header.
	if started, err := strconv.ParseUint(header.Get("Process-Start-Time-Unix"), 10, 64); err == nil {
		scrape.Started = float64(started)
	}
	return scrape, nil
}

// meaning is what a series tells.
type meaning int

const (
	unused meaning = iota
	running
	waiting
	kvUsage
	cacheTokens
	cacheConfig
	adapters
	started
	tokens
	// finishedTokens are counted for all ranks together, as requests end.
	finishedTokens
	sleepState
)

func meaningOf(name []byte) meaning {
	switch string(name) {
	case "vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing":
		return running
	case "vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred":
		return waiting
	case "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage", "llamacpp:kv_cache_usage_ratio":
		return kvUsage
	case "sglang:max_total_num_tokens":
		return cacheTokens
	case "vllm:cache_config_info", "sglang:cache_config_info":
		return cacheConfig
	case "vllm:lora_requests_info":
		return adapters
	case "vllm:engine_sleep_state":
		return sleepState
	case "process_start_time_seconds":
		return started
	case "vllm:prompt_tokens_total", "vllm:generation_tokens_total", "sglang:realtime_tokens_total",
		"llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total":
		return tokens
	case "sglang:prompt_tokens_total", "sglang:generation_tokens_total":
		return finishedTokens
	}
	return unused
}

// usedLines keeps the few series that matter. Nearly all of a scrape is histograms,
// and parsing those twice a second for every engine would cost more than the proxying.
func usedLines(text []byte) (used []byte) {
	for line := range bytes.Lines(text) {
		end := bytes.IndexByte(line, '{')
		if end < 0 {
			end = len(line)
		}
		name, _, _ := bytes.Cut(line[:end], []byte(" "))
		if len(name) < len(line) && meaningOf(name) != unused {
			used = append(append(used, bytes.TrimSpace(line)...), '\n')
		}
	}
	return used
}

// parseMetrics reads the lines that usedLines kept.
func parseMetrics(text []byte) (scrape *Scrape, err error) {
	defer func() {
		if recover() != nil {
			scrape, err = nil, errors.New("not in the Prometheus text format")
		}
	}()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	r := reading{Scrape: Scrape{Tokens: -1}, ranks: map[int]*Rank{}, loaded: map[int]bool{}, pooled: map[int]int{}}
	for _, name := range slices.Sorted(maps.Keys(families)) {
		for _, series := range families[name].GetMetric() {
			r.add(name, series)
		}
	}
	return r.finish(), nil
}

// reading gathers a Scrape. Series of one rank that differ in other labels repeat each other
// (tensor-parallel workers) or are parts beside their total (priorities), so the largest counts.
type reading struct {
	Scrape
	ranks  map[int]*Rank
	loaded map[int]bool
	// pooled holds vLLM's block count in tokens, which is the sum over all ranks.
	pooled     map[int]int
	adaptersAt float64
}

func (r *reading) add(name string, series *dto.Metric) {
	value := series.GetUntyped().GetValue()
	if math.IsNaN(value) || math.IsInf(value, 0) || value < 0 {
		return
	}
	label := func(name string) string {
		for _, pair := range series.GetLabel() {
			if pair.GetName() == name {
				return pair.GetValue()
			}
		}
		return ""
	}
	number := func(name string) float64 {
		n, _ := strconv.ParseFloat(label(name), 64)
		return n
	}
	if engine, _, ok := strings.Cut(name, ":"); ok {
		r.Kind = dialect.Make(engine)
	}
	n := toCount(cmp.Or(number("dp_rank"), number("engine")))
	if n > maxRankNumber {
		return
	}
	if r.ranks[n] == nil {
		r.ranks[n] = &Rank{Number: n}
	}
	rank := r.ranks[n]
	switch meaningOf([]byte(name)) {
	case running:
		rank.Running, r.loaded[n] = max(rank.Running, toCount(value)), true
	case waiting:
		rank.Waiting, r.loaded[n] = max(rank.Waiting, toCount(value)), true
	case kvUsage:
		rank.KVUsage = max(rank.KVUsage, min(value, 1))
	case cacheTokens:
		rank.CacheTokens, r.loaded[n] = max(rank.CacheTokens, toCount(value)), true
	case cacheConfig:
		own := cmp.Or(toCount(number("kv_cache_size_tokens")), toCount(number("page_size")*number("num_pages")))
		rank.CacheTokens = max(rank.CacheTokens, own)
		r.pooled[n] = toCount(number("block_size") * number("num_gpu_blocks"))
	case adapters:
		// Every past set of adapters stays as a series. The value is the time when it was current.
		if value >= r.adaptersAt {
			r.adaptersAt = value
			r.ActiveAdapters = strings.FieldsFunc(label("running_lora_adapters"), func(c rune) bool { return c == ',' })
		}
	case sleepState:
		if label("sleep_state") == "awake" {
			r.Asleep = r.Asleep || value == 0
		} else {
			r.MemoryFreed = r.MemoryFreed || value > 0
		}
	case started:
		r.Started = value
	case tokens:
		r.Tokens = max(r.Tokens, 0) + value
		rank.Tokens += value
	case finishedTokens:
		r.Tokens = max(r.Tokens, 0) + value
	}
}

func (r *reading) finish() *Scrape {
	numbers := slices.Sorted(maps.Keys(r.loaded))
	for _, n := range numbers[:min(len(numbers), MaxRanks)] {
		rank := *r.ranks[n]
		rank.CacheTokens = cmp.Or(rank.CacheTokens, cmp.Or(r.pooled[n], r.pooled[0])/len(r.loaded))
		r.Ranks = append(r.Ranks, rank)
	}
	r.ActiveAdapters = r.ActiveAdapters[:min(len(r.ActiveAdapters), maxModels)]
	for i, name := range r.ActiveAdapters {
		r.ActiveAdapters[i] = strings.TrimSpace(name)
	}
	slices.Sort(r.ActiveAdapters)
	return &r.Scrape
}
