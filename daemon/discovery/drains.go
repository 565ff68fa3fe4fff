package discovery

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// maxTxnOps is etcd's default limit on the operations of one transaction.
const maxTxnOps = 128

// progress is a balancer's record in etcd: the drains that it has applied, and what each still waits for.
type progress struct {
	Drains map[string]drainProgress `json:"drains,omitempty"`
}

type drainProgress struct {
	// Revision is the one that created the drain's key. It tells this drain from an earlier one of the same URL.
	Revision int64 `json:"revision"`
	Inflight int   `json:"inflight"`
}

func (d *Discovery) etcd() *etcdSource {
	for _, w := range d.current() {
		if s, ok := w.source.(*etcdSource); ok {
			return s
		}
	}
	return nil
}

// Shared reports whether drains go through etcd.
func (d *Discovery) Shared() bool { return d.etcd() != nil }

// Drain drains canonical URLs on every balancer. It returns once etcd has stored that and this balancer has applied it.
func (d *Discovery) Drain(ctx context.Context, urls ...string) error { return d.drain(ctx, urls, "") }

// DrainAndMove is Drain, and has every balancer move its streams.
func (d *Discovery) DrainAndMove(ctx context.Context, urls ...string) error {
	return d.drain(ctx, urls, moveSuffix)
}

func (d *Discovery) drain(ctx context.Context, urls []string, suffix string) error {
	return d.etcd().change(ctx, urls, func(key string) clientv3.Op {
		return clientv3.OpPut(key, time.Now().UTC().Format(time.RFC3339)+suffix)
	})
}

// Undrain undoes Drain.
func (d *Discovery) Undrain(ctx context.Context, urls ...string) error {
	return d.etcd().change(ctx, urls, func(key string) clientv3.Op { return clientv3.OpDelete(key) })
}

func (s *etcdSource) change(ctx context.Context, urls []string, op func(key string) clientv3.Op) error {
	if s == nil {
		return errors.New("no etcd is configured")
	}
	session := s.session.Load()
	if session == nil {
		return errors.New("etcd, which shares drains, has not been reached")
	}
	ctx, cancel := context.WithTimeout(ctx, etcdCallTimeout)
	defer cancel()
	var ops []clientv3.Op
	for i, url := range urls {
		if ops = append(ops, op(s.root+drainsDir+url)); len(ops) < maxTxnOps && i < len(urls)-1 {
			continue
		}
		if _, err := session.client.Txn(ctx).Then(ops...).Commit(); err != nil {
			return fmt.Errorf("etcd, which shares drains, did not confirm the change: %w", err)
		}
		ops = nil
	}
	if err := session.read(ctx); err != nil {
		return fmt.Errorf("etcd stored the change, but it could not be read back: %w", err)
	}
	return nil
}

// Elsewhere sums the requests that other balancers have open on a drained endpoint.
func (d *Discovery) Elsewhere(url string) int {
	inflight, _ := d.etcd().others(url)
	return inflight
}

// Unconfirmed counts the balancers that may still send to a drained endpoint, or have uncounted requests on
// it. While etcd is down nothing is known of the others, and it is at least 1.
func (d *Discovery) Unconfirmed(url string) int {
	_, unconfirmed := d.etcd().others(url)
	return unconfirmed
}

func (s *etcdSource) others(url string) (inflight, unconfirmed int) {
	if s == nil {
		return 0, 0
	}
	records := s.records.Load()
	if records == nil {
		return 0, 1
	}
	revision, drained := records.drains[url]
	if !drained {
		return 0, 0
	}
	for id, other := range records.balancers {
		switch p := other.Drains[url]; {
		case id == s.id:
		case p.Revision == revision:
			inflight += max(p.Inflight, 0)
		default:
			unconfirmed++
		}
	}
	return inflight, unconfirmed
}
