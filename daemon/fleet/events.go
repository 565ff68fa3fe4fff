package fleet

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"warmpath/daemon/config"
	"warmpath/daemon/kvevents"
)

// resolveInterval is how often the hosts of an engine's KV events are looked up again.
const resolveInterval = 30 * time.Second

// eventSource is where a rank's KV events come from: the configured addresses, and what to add to their ports.
type eventSource struct {
	config.KVEvents
	portOffset int
}

// subscription is a rank's KV events. Its fields are guarded by Fleet.mu.
type subscription struct {
	// wanted is the configured source, or the zero value. claimedHosts is how its hosts had resolved when its sockets were claimed.
	wanted       eventSource
	claimedHosts kvevents.Hosts
	// problem says why the wanted events aren't followed.
	problem string

	// source is what subscriber was made from.
	source     eventSource
	subscriber *kvevents.Subscriber
	cancel     context.CancelFunc
	// done is closed once the last subscriber has let go of the index and its address.
	done chan struct{}
}

// status is empty without KV events.
func (s *subscription) status() string {
	if s.subscriber != nil {
		return s.subscriber.Status()
	}
	return s.problem
}

func (s *subscription) stop() {
	if s.subscriber != nil {
		s.cancel()
	}
	s.source, s.subscriber = eventSource{}, nil
}

// resolveEventHosts finds the addresses behind the hosts of the engine's KV events, so that two names
// for one publisher are seen to be so. A host that fails to resolve keeps its last addresses.
func (e *engine) resolveEventHosts(in probeInput) time.Duration {
	if in.events == nil {
		return untilFired
	}
	ctx, cancel := context.WithTimeout(e.ctx, in.probes.Timeout)
	defer cancel()
	found, err := in.events.Options(e.address.Hostname()).Resolve(ctx)
	e.record(func() {
		hosts := kvevents.Hosts{}
		if err != nil {
			maps.Copy(hosts, e.eventHosts)
		}
		maps.Copy(hosts, found)
		e.eventHosts = hosts
	})
	if err != nil {
		return min(in.probes.ModelsInterval, resolveInterval)
	}
	return resolveInterval
}

// readEventAddress asks an engine whose first rank isn't 0 where that rank publishes.
func (e *engine) readEventAddress(in probeInput) {
	e.fleet.mu.Lock()
	first := e.firstRank()
	e.fleet.mu.Unlock()
	if first == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(e.ctx, in.probes.Timeout)
	defer cancel()
	address := in.client.EventAddress(ctx, first)
	e.record(func() { e.firstEventAddress = address })
}

// portOffset is the rank's number in the whole deployment, which the engine adds to the ports that it was
// given. If the configured port already is the first rank's own, only the distance from that rank is added.
func (r *rank) portOffset() int {
	e := r.engine
	first := e.firstRank()
	number := max(r.number, first)
	port := func(address string) string { return address[strings.LastIndexByte(address, ':')+1:] }
	if port(e.firstEventAddress) == port(cmp.Or(e.spec.KVEvents.Connect, e.spec.KVEvents.Bind)) {
		return number - first
	}
	return number
}

func (r *rank) eventOptions() kvevents.Options {
	opts := r.events.wanted.Options(r.engine.address.Hostname())
	opts.Rank = r.events.wanted.portOffset
	return opts
}

// claimEvents registers the sockets that the rank's events should come from, if those have changed. The caller flushes.
func (r *rank) claimEvents() {
	e, f := r.engine, r.engine.fleet
	var wanted eventSource
	if e.spec.KVEvents != nil && !f.eventsStopped && !r.dropped {
		wanted = eventSource{*e.spec.KVEvents, r.portOffset()}
	}
	if wanted == r.events.wanted && maps.EqualFunc(e.eventHosts, r.events.claimedHosts, slices.Equal) {
		return
	}
	r.events.wanted, r.events.claimedHosts = wanted, e.eventHosts
	f.touch(r)
	f.touch(f.eventSockets.Set(r, r.eventOptions().Claims(e.eventHosts))...)
}

// eventsProblem says why the wanted events can't be followed, or is empty. Nothing tells whose
// events a shared socket carries, so none of the ranks that share it may trust them.
func (r *rank) eventsProblem() string {
	if r.events.wanted == (eventSource{}) {
		return ""
	}
	if err := r.eventOptions().Validate(); err != nil {
		return err.Error()
	}
	rival, address, shared := r.engine.fleet.eventSockets.Rival(r)
	if !shared {
		return ""
	}
	return fmt.Sprintf("not trusted: %s is also the kv_events address of %s; give each engine and rank ports of its own", address, rival.target.ID())
}

// syncEvents starts, replaces or stops the rank's subscriber.
func (r *rank) syncEvents() {
	s, logger := &r.events, r.engine.logger
	problem := r.eventsProblem()
	switch {
	case problem != "" && problem != s.problem:
		logger.Warn("no KV events; routing by text affinity", "rank", max(r.number, 0), "cause", problem)
	case problem == "" && s.problem != "" && s.wanted != (eventSource{}):
		logger.Info("KV events are followed again", "rank", max(r.number, 0))
	}
	s.problem = problem
	switch {
	case problem != "" || s.wanted == (eventSource{}):
		s.stop()
	case s.wanted != s.source:
		s.stop()
		r.subscribe()
	}
}

func (r *rank) subscribe() {
	e, s := r.engine, &r.events
	opts := r.eventOptions()
	opts.Index, opts.OnCacheLost = r.target.Tokens(), r.target.Endpoint.Restarted
	opts.Logger, opts.Metrics = e.logger, e.fleet.opts.Metrics
	subscriber, err := kvevents.New(opts)
	if err != nil {
		s.problem = err.Error()
		return
	}
	ctx, cancel := context.WithCancel(e.ctx)
	previous, done := s.done, make(chan struct{})
	s.source, s.subscriber, s.cancel, s.done = s.wanted, subscriber, cancel, done
	e.fleet.running.Go(func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		subscriber.Run(ctx)
	})
}
