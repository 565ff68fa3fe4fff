// Package election takes part in etcd's election for each model, and reports who is first and second in it.
//
// A candidate's key is PREFIX/peers/v1/MODEL/LEASE, and its value a peers.Peer in JSON. The keys lie outside
// PREFIX/v1/, all of which every balancer reads again at each change, also those that have no peers.
package election

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"warmpath/daemon/peers"
)

const (
	// leaseSeconds is how long a dead leader keeps its post.
	leaseSeconds = 3
	callTimeout  = 2 * time.Second
	retryDelay   = 250 * time.Millisecond
	// resync bounds how long a watch that missed something goes unnoticed.
	resync = 10 * time.Second
	// If every lease has expired, the deputy stands this long after the leader, and the others twice as
	// long. So the fleet keeps the leader that knows its caches.
	deference = time.Second
	maxKeys   = 1 << 16
)

// Options configure Elections.
type Options struct {
	// Client is called for each new connection to etcd.
	Client func() (clientv3.Config, error)
	// Prefix is that of discovery. The default is /warmpath.
	Prefix string
	Self   peers.Peer
	// OnLines gets the head of each election whenever one changes, and may keep the map. While etcd
	// is down nothing changes.
	OnLines func(map[string]peers.Line)
	Logger  *slog.Logger
}

// Elections is one process's candidacies. Run must be running for them to stand.
type Elections struct {
	opts Options
	root string

	wanted   atomic.Pointer[[]string] // written by Campaign
	resigned atomic.Bool              // set by Resign
	failure  atomic.Pointer[error]    // written by Run
	wake     chan struct{}

	// Only Run uses these.
	lease clientv3.LeaseID
	lines map[string]peers.Line
}

// New returns Elections without a candidacy.
func New(opts Options) *Elections {
	e := &Elections{opts: opts, root: strings.TrimRight(cmp.Or(opts.Prefix, "/warmpath"), "/") + "/peers/v1/", wake: make(chan struct{}, 1)}
	e.wanted.Store(new([]string))
	return e
}

// Campaign stands in these elections, and in no others. It doesn't wait.
func (e *Elections) Campaign(names []string) {
	e.wanted.Store(&names)
	signal(e.wake)
}

// Resign leaves every election for good. It doesn't wait, and Run goes on reporting who leads.
func (e *Elections) Resign() {
	e.resigned.Store(true)
	signal(e.wake)
}

// Err is why the last known lines are in use instead of current ones, or nil.
func (e *Elections) Err() error {
	if err := e.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Run follows the elections until ctx ends, and then leaves them.
func (e *Elections) Run(ctx context.Context) {
	for {
		err := e.connect(ctx)
		if ctx.Err() != nil {
			return
		}
		if errors.Is(err, context.DeadlineExceeded) {
			err = errors.New("etcd does not answer")
		}
		if e.failure.Swap(&err) == nil {
			e.opts.Logger.Warn("the elections can't be followed; keeping the last known leaders", "cause", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(retryDelay):
		}
	}
}

// A term is one client's life.
type term struct {
	*Elections
	client    *clientv3.Client
	session   *concurrency.Session // nil once resigned
	standFrom time.Time
	campaigns map[string]*campaign
	running   sync.WaitGroup
	failed    context.CancelCauseFunc
}

// connect serves until the first error.
func (e *Elections) connect(ctx context.Context) error {
	config, err := e.opts.Client()
	if err != nil {
		return err
	}
	t := &term{Elections: e, campaigns: map[string]*campaign{}}
	if t.client, err = clientv3.New(config); err != nil {
		return err
	}
	defer t.running.Wait()
	// Closing the client ends the campaigns but leaves their keys, which the next term takes up again.
	defer t.client.Close()
	defer func() {
		if ctx.Err() != nil {
			_ = t.revoke(context.Background()) // or else it expires
		}
	}()
	if !e.resigned.Load() {
		if err := t.openSession(ctx); err != nil {
			return err
		}
	}
	return t.follow(ctx)
}

// openSession keeps the lease if etcd still has it. etcd extends every lease when it returns from an outage.
func (t *term) openSession(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err = rpctypes.ErrLeaseNotFound
	if t.lease != clientv3.NoLease {
		_, err = t.client.KeepAliveOnce(ctx, t.lease)
	}
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		var granted *clientv3.LeaseGrantResponse
		if granted, err = t.client.Grant(ctx, leaseSeconds); err == nil {
			t.lease, t.standFrom = granted.ID, time.Now().Add(time.Duration(t.rank())*deference)
		}
	}
	if err == nil {
		t.session, err = concurrency.NewSession(t.client, concurrency.WithLease(t.lease))
	}
	return err
}

// rank is 0 if this process was last known to lead or nobody was, 1 for a deputy, and otherwise 2.
func (e *Elections) rank() int {
	rank := min(2*len(e.lines), 2)
	for _, line := range e.lines {
		switch e.opts.Self {
		case line.Leader:
			return 0
		case line.Deputy:
			rank = 1
		}
	}
	return rank
}

func (t *term) revoke(ctx context.Context) error {
	if t.lease == clientv3.NoLease {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout/2)
	defer cancel()
	if _, err := t.client.Revoke(ctx, t.lease); err != nil && !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return err
	}
	t.lease, t.session = clientv3.NoLease, nil
	return nil
}

// follow reads all the elections again whenever a watch wakes it, so compaction and missed events need no handling.
func (t *term) follow(ctx context.Context) error {
	ctx, t.failed = context.WithCancelCause(ctx)
	defer t.failed(nil)
	t.running.Go(func() {
		for range t.client.Watch(clientv3.WithRequireLeader(ctx), t.root, clientv3.WithPrefix(), clientv3.WithCreatedNotify()) {
			signal(t.wake)
		}
		t.failed(errors.New("etcd ended the watch"))
	})
	for {
		var expired <-chan struct{}
		pause := resync
		if t.resigned.Load() {
			if err := t.revoke(ctx); err != nil {
				return err
			}
		} else if expired, pause = t.session.Done(), time.Until(t.standFrom); pause <= 0 {
			pause = resync
			t.stand(*t.wanted.Load())
		}
		if err := t.read(ctx); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-expired:
			return errors.New("this balancer's lease was not renewed in time")
		case <-t.wake:
		case <-time.After(pause):
		}
	}
}

func (t *term) read(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := t.client.Get(ctx, t.root, clientv3.WithPrefix(), clientv3.WithLimit(maxKeys),
		clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortAscend))
	if err != nil {
		return err
	}
	if t.failure.Swap(nil) != nil {
		t.opts.Logger.Info("the elections are followed again")
	}
	lines, standing := map[string]peers.Line{}, map[string]bool{}
	for _, pair := range response.Kvs {
		name, peer, err := t.parse(pair)
		if err != nil {
			continue // Keys have many writers, and one must not stop the others.
		}
		standing[name] = standing[name] || peer == t.opts.Self
		switch line := lines[name]; {
		case line.Leader.ID == "":
			lines[name] = peers.Line{Leader: peer}
		case line.Deputy.ID == "" && peer != line.Leader:
			lines[name] = peers.Line{Leader: line.Leader, Deputy: peer}
		}
	}
	t.checkKeys(standing)
	// An election is empty only until someone stands again.
	for _, name := range *t.wanted.Load() {
		if last, known := t.lines[name]; known && lines[name] == (peers.Line{}) {
			lines[name] = last
		}
	}
	if !maps.Equal(lines, t.lines) {
		t.lines = lines
		t.opts.OnLines(lines)
	}
	return nil
}

func (e *Elections) parse(pair *mvccpb.KeyValue) (name string, peer peers.Peer, err error) {
	escaped, _, _ := strings.Cut(strings.TrimPrefix(string(pair.Key), e.root), "/")
	if name, err = url.PathUnescape(escaped); err != nil {
		return "", peer, err
	}
	if err := json.Unmarshal(pair.Value, &peer); err != nil {
		return "", peer, err
	}
	if _, _, err := net.SplitHostPort(peer.Address); err != nil || peer.ID == "" || pair.Lease == 0 {
		return "", peer, fmt.Errorf("%s is not a candidate's", pair.Key)
	}
	return name, peer, nil
}
