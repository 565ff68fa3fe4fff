package kube

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"
)

const (
	// The pause after a failure doubles from minRetry to maxRetry, and is up to twice that by chance.
	minRetry = 100 * time.Millisecond
	maxRetry = 3 * time.Second
	// maxSending leaves room for the pool's request and the pods', and for two that were abandoned.
	maxSending = 4
)

// ErrNoPool is the API server's word that the InferencePool doesn't exist, so that it has no engines.
// Every other error leaves the engines unknown.
var ErrNoPool = errors.New("no such InferencePool")

// A Watcher follows one Query.
type Watcher struct {
	query   Query
	sending chan struct{}
}

// NewWatcher checks that the credentials can be read. It starts nothing.
func NewWatcher(q Query) (*Watcher, error) {
	w := &Watcher{q, make(chan struct{}, maxSending)}
	if _, err := newClient(q, w.sending); err != nil {
		return nil, err
	}
	return w, nil
}

// Run reports all the engines whenever they may have changed, and each failure, until ctx ends.
// Changes that come while report runs are reported together.
func (w *Watcher) Run(ctx context.Context, report func([]Engine, error)) {
	for retry := minRetry; ; retry = min(2*retry, maxRetry) {
		began := time.Now()
		err := w.session(ctx, report)
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > answerTimeout {
			retry = minRetry
		}
		report(nil, err)
		select {
		case <-time.After(retry + rand.N(retry)):
		case <-ctx.Done():
			return
		}
	}
}

// session follows the query until something fails. It reads the credentials anew, so a renewed kubeconfig needs no restart.
func (w *Watcher) session(ctx context.Context, report func([]Engine, error)) error {
	c, err := newClient(w.query, w.sending)
	if err != nil {
		return err
	}
	defer c.close()
	var (
		pools subscription[pool]
		pods  subscription[pod]
	)
	defer pools.stop()
	defer pods.stop()

	current := pool{selector: w.query.Selector, ports: [maxTargetPorts]uint16{uint16(w.query.Port)}}
	name := w.query.InferencePool
	if name != "" {
		pools.start(ctx, c, poolNamed(name))
	} else {
		pods.start(ctx, c, podsOf(current.selector))
	}
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case s := <-pods.latest:
			if s.err != nil {
				return s.err
			}
			report(engines(s.objects, current.ports[:]), nil)
		case s := <-pools.latest:
			if s.err != nil {
				return s.err
			}
			next, exists := s.objects[name]
			if exists && next == current {
				continue
			}
			// The old engines stay until the new ones are listed.
			current = next
			pods.stop()
			switch {
			case !exists:
				report(nil, fmt.Errorf("%w: %s in the namespace %s", ErrNoPool, name, c.namespace))
			case current.problem != "":
				report(nil, fmt.Errorf("the InferencePool %s %s", name, current.problem))
			default:
				pods.start(ctx, c, podsOf(current.selector))
			}
		}
	}
}

// subscription is a follower that runs, or none. latest is nil for none.
type subscription[T object] struct {
	latest  <-chan snapshot[T]
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (s *subscription[T]) start(ctx context.Context, c *client, r resource) {
	f := newFollower[T](c, r)
	ctx, s.cancel = context.WithCancel(ctx)
	s.latest = f.latest
	s.running.Go(func() { f.run(ctx) })
}

func (s *subscription[T]) stop() {
	if s.latest != nil {
		s.cancel()
		s.running.Wait()
		s.latest = nil
	}
}
