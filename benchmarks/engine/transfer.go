package engine

import (
	"encoding/json"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// Role is an engine's side of a prefill/decode pair.
type Role string

// Roles. An engine without one serves whole requests.
const (
	Prefill Role = "prefill"
	Decode  Role = "decode"
)

// transferTimeout is how long prefilled blocks are held, and how long a leg waits for the other.
const transferTimeout = 30 * time.Second

// Link stands for the network over which engines in one process move KV caches. Its zero value is ready.
//
// With vLLM's protocol, the decode leg must bring the prefill leg's kv_transfer_params unchanged, once. With
// SGLang's, neither leg starts until the other has arrived with the same bootstrap_room.
type Link struct {
	mu    sync.Mutex
	held  map[string]time.Time // encoded transfer parameters, and when they expire
	rooms map[json.Number]*room
}

type room struct {
	arrived         map[Role]bool
	full, prefilled chan struct{}
	once            sync.Once
}

// leg is a request's part in a transfer.
type leg struct {
	received  bool   // the KV cache came from the other engine
	prefilled func() // called at the first token
	leave     func()
}

func (c *call) joinTransfer(g *generation, rank int) (leg, error) {
	l := leg{prefilled: func() {}, leave: func() {}}
	opts, params := &c.engine.opts, c.nested("kv_transfer_params")
	switch {
	case opts.Link != nil && opts.Role != "" && opts.Flavor == SGLang:
		return c.joinRoom(g, rank, l)
	case params["do_remote_decode"] == true:
		// The request id is above 2^53, so that a router that reads it as a float is caught.
		g.transfer = object{"do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": []int{1, 2, 3},
			"remote_engine_id": strconv.FormatInt(c.process.started.UnixNano(), 16), "remote_host": "127.0.0.1",
			"remote_port": 5600, "remote_request_id": rand.Int64() | 1<<62 | 1, "tp_size": 1}
		if opts.Link != nil {
			l.prefilled = func() { opts.Link.hold(string(marshal(g.transfer))) }
		}
	case params["do_remote_prefill"] == true:
		if c.hasSeveralSequences() {
			// vLLM answers 200, with the others continued from the first one's cache.
			return l, refuse(http.StatusInternalServerError, "These kv_transfer_params hold the blocks of one sequence.")
		}
		if opts.Link != nil && !opts.Link.claim(string(marshal(params))) {
			return l, refuse(http.StatusInternalServerError, "No prefill engine holds these kv_transfer_params.")
		}
		l.received = true
	}
	return l, nil
}

func (c *call) hasSeveralSequences() bool {
	samples, _ := c.number("n")
	nativeSamples, _ := integer(c.nested("sampling_params"), "n")
	return len(batch(c.fields["prompt"])) > 1 || max(samples, nativeSamples) > 1 || c.fields["use_beam_search"] == true
}

func (l *Link) hold(params string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.held == nil {
		l.held = map[string]time.Time{}
	}
	now := time.Now()
	for key, expires := range l.held {
		if now.After(expires) {
			delete(l.held, key)
		}
	}
	l.held[params] = now.Add(transferTimeout)
}

func (l *Link) claim(params string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	expires := l.held[params]
	delete(l.held, params)
	return time.Now().Before(expires)
}

func (c *call) joinRoom(g *generation, rank int, l leg) (leg, error) {
	value := c.fields["bootstrap_room"]
	if list, _ := value.([]any); len(list) > 0 {
		value = list[0]
	}
	number, _ := value.(json.Number)
	id, err := number.Int64()
	if err != nil || id < 0 || c.fields["bootstrap_host"] == nil {
		return l, refuse(http.StatusBadRequest, "A disaggregated request needs bootstrap_host and an integer bootstrap_room.")
	}
	if samples, _ := c.number("n"); samples > 1 {
		return l, refuse(http.StatusBadRequest, "Several samples would share one bootstrap_room.")
	}
	link, role := c.engine.opts.Link, c.engine.opts.Role
	if role == Prefill && c.fields["disagg_prefill_dp_rank"] == nil && id%int64(len(c.process.ranks)) != int64(rank) {
		return l, refuse(http.StatusInternalServerError, "bootstrap_room %d belongs to another rank than %d.", id, rank)
	}
	r := link.enter(number, role)
	if r == nil {
		return l, refuse(http.StatusBadRequest, "bootstrap_room %s is in use.", number)
	}
	l.leave = func() { link.leave(number, r) }
	ready := r.prefilled
	if role == Prefill {
		g.output, ready = 1, r.full
		l.prefilled = func() { r.once.Do(func() { close(r.prefilled) }) }
	}
	l.received = role == Decode

	err = errGone
	select {
	case <-ready:
		return l, nil
	case <-time.After(transferTimeout):
		err = refuse(http.StatusInternalServerError, "The other leg never finished its part of the transfer.")
	case <-c.r.Context().Done():
	}
	l.leave()
	return l, err
}

// enter returns nil if the room already has a leg of this role.
func (l *Link) enter(number json.Number, role Role) *room {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.rooms == nil {
		l.rooms = map[json.Number]*room{}
	}
	r := l.rooms[number]
	if r == nil {
		r = &room{arrived: map[Role]bool{}, full: make(chan struct{}), prefilled: make(chan struct{})}
		l.rooms[number] = r
	}
	if r.arrived[role] {
		return nil
	}
	if r.arrived[role] = true; len(r.arrived) == 2 {
		close(r.full)
	}
	return r
}

func (l *Link) leave(number json.Number, r *room) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.rooms[number] == r {
		delete(l.rooms, number)
	}
}
