package engine

import (
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/vmihailenco/msgpack/v5"

	"warmpath/benchmarks/engine/model"
	"warmpath/benchmarks/engine/publish"
)

// Publisher returns a rank's source of KV events, or nil if the engine has none. Restart makes a new one.
func (e *Engine) Publisher(rank int) *publish.Publisher {
	if all := e.publishers.Load(); all != nil {
		return (*all)[rank]
	}
	return nil
}

// OffsetPort adds to the port at the end of an address. It leaves port 0, which asks for any, and "" as they are.
func OffsetPort(address string, offset int) (string, error) {
	if offset == 0 || address == "" {
		return address, nil
	}
	_, text, _ := net.SplitHostPort(strings.TrimPrefix(address, "tcp://"))
	port, err := strconv.Atoi(text)
	if err != nil {
		return "", fmt.Errorf("%q has no port to count up from", address)
	}
	if port != 0 {
		port += offset
	}
	return strings.TrimSuffix(address, text) + strconv.Itoa(port), nil
}

// OffsetEvents adds to every port of a publisher.
func OffsetEvents(opts publish.Options, offset int) (_ publish.Options, err error) {
	for _, address := range []*string{&opts.Bind, &opts.Connect, &opts.Replay} {
		if *address, err = OffsetPort(*address, offset); err != nil {
			break
		}
	}
	return opts, err
}

// startPublishers gives each rank the ports after rank 0's, and keeps those for a restart.
func (s *Server) startPublishers() (stop func(), err error) {
	var all []*publish.Publisher
	stop = func() {
		for _, p := range all {
			p.Close()
		}
	}
	if s.events == nil {
		return stop, nil
	}
	// The ports after one that the kernel chose may be taken.
	for range 50 {
		first := *s.events
		for all, err = nil, nil; len(all) < s.opts.Ranks && err == nil; {
			var opts publish.Options
			var p *publish.Publisher
			if opts, err = OffsetEvents(first, len(all)); err == nil {
				p, err = publish.Start(opts)
			}
			if err == nil {
				all = append(all, p)
				first = all[0].Options
			}
		}
		if err == nil {
			s.events = &first
			s.publishers.Store(&all)
			return stop, nil
		}
		stop()
	}
	return nil, err
}

func (c *call) eventSources() error {
	sources := object{}
	for rank := range c.process.ranks {
		if p := c.engine.Publisher(rank); p != nil {
			sources[strconv.Itoa(c.engine.opts.FirstRank+rank)] = object{"endpoint": p.Bind + p.Connect, "replay_endpoint": p.Replay}
		}
	}
	c.json(http.StatusOK, sources)
	return nil
}

// announce publishes a change in a rank's cache, in vLLM's encoding.
func (e *Engine) announce(rank int, event model.Event) {
	p := e.Publisher(rank)
	if p == nil {
		return
	}
	names, values := []string{"type"}, []any{"AllBlocksCleared"}
	switch event.Kind {
	case model.Removed:
		names, values = append(names, "block_hashes", "medium", "group_idx"), []any{"BlockRemoved", event.Blocks, "GPU", 0}
	case model.Stored:
		names = append(names, "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name",
			"extra_keys", "group_idx", "kv_cache_spec_kind")
		values = storedValues(event, e.opts.Timing.BlockTokens)
	}
	var encoded any = values
	if !p.Legacy {
		fields := object{}
		for i, name := range names {
			fields[name] = values[i]
		}
		encoded = fields
	}
	payload, _ := msgpack.Marshal([]any{float64(time.Now().UnixMicro()) / 1e6, []any{encoded}, e.opts.FirstRank + rank}) // plain values can't fail
	p.Send(payload)
}

func storedValues(event model.Event, blockTokens int) []any {
	j := event.Request.Tag.(*job)
	var parent, adapter, adapterID any
	if event.Offset > 0 {
		parent = event.Request.Blocks[event.Offset-1]
	}
	extras := make([][]string, len(event.Blocks))
	if j.adapter != "" {
		adapter, adapterID = j.adapter, 1
		for i := range extras {
			extras[i] = []string{j.adapter}
		}
	}
	if j.salt != "" && event.Offset == 0 {
		extras[0] = append(extras[0], j.salt)
	}
	tokens := j.tokens[event.Offset*blockTokens:][:len(event.Blocks)*blockTokens]
	return []any{"BlockStored", event.Blocks, parent, tokens, blockTokens, adapterID, "GPU", adapter, extras, 0, "full_attention"}
}
