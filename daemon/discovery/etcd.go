package discovery

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/status"

	"warmpath/assets/textfile"
	"warmpath/daemon/certs"
)

// The keys under PREFIX/v1/.
const (
	endpointsDir = "endpoints/" // any name; the value is a line as in a file
	drainsDir    = "drains/"    // a canonical URL; of the value only moveSuffix counts
	balancersDir = "balancers/" // a process, under its lease; the value is its progress
)

// moveSuffix ends the value of a drain that moves streams.
const moveSuffix = " move"

const (
	etcdCallTimeout = 3 * time.Second
	etcdRetryDelay  = 500 * time.Millisecond
	// etcdResync bounds how long an outage, or a watch that missed something, goes unnoticed.
	etcdResync       = 3 * time.Second
	progressInterval = 250 * time.Millisecond
	maxEtcdKeys      = 3 * maxEndpoints
)

// etcdSource mirrors one prefix. A watch only wakes it: it then reads the whole prefix, so that
// compaction, a restored backup and missed events need no handling of their own.
type etcdSource struct {
	config Etcd
	opts   Options
	root   string
	id     string
	own    []Endpoint

	session atomic.Pointer[etcdSession] // set by watch while it has a client
	records atomic.Pointer[etcdRecords] // set by read once the fleet has applied them; nil while etcd is down
	cause   atomic.Pointer[string]      // set by noteCause, taken by watch
}

// etcdRecords is one reading of the prefix.
type etcdRecords struct {
	endpoints map[string]Endpoint // by key
	drains    map[string]int64    // the creating revision, by URL
	balancers map[string]progress // by id
	skipped   map[string]error    // by key
	moving    []string            // the URLs of the drains that move streams
}

func newEtcdSource(config Etcd, opts Options) (*etcdSource, error) {
	host, _ := os.Hostname()
	s := &etcdSource{
		config: config,
		opts:   opts,
		root:   strings.TrimRight(cmp.Or(config.Prefix, "/warmpath"), "/") + "/v1/",
		id:     fmt.Sprintf("%s-%d-%s", host, os.Getpid(), rand.Text()[:8]),
	}
	for i, e := range config.Register {
		var err error
		if e.URL, err = opts.Normalize(e.URL); err != nil {
			return nil, fmt.Errorf("register[%d]: %w", i, err)
		}
		s.own = append(s.own, e)
	}
	_, err := s.clientConfig()
	return s, err
}

// clientConfig reads the credentials afresh, so that a reconnection picks up rotated ones.
func (s *etcdSource) clientConfig() (clientv3.Config, error) {
	c := s.config
	// gRPC would otherwise wait up to two minutes between attempts on an etcd that is back.
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = etcdRetryDelay, 2*time.Second
	config := clientv3.Config{
		Username:             c.Username,
		DialTimeout:          etcdCallTimeout,
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: etcdCallTimeout,
		Logger:               zap.NewNop(),
		DialOptions: []grpc.DialOption{
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: etcdCallTimeout}),
			grpc.WithChainUnaryInterceptor(s.noteCause),
		},
	}
	for _, member := range c.Endpoints {
		config.Endpoints = append(config.Endpoints, strings.TrimRight(member, "/"))
	}
	if c.PasswordFile != "" {
		password, err := textfile.ReadFile(c.PasswordFile, maxFileMiB)
		if err != nil {
			return config, fmt.Errorf("password_file: %w", err)
		}
		config.Password = strings.TrimRight(string(password), "\r\n")
	}
	if c.CAFile == "" && c.CertFile == "" {
		return config, nil
	}
	var err error
	config.TLS, err = certs.Client(s.opts.Logger, certs.ClientOptions{CertFile: c.CertFile, KeyFile: c.KeyFile})
	if err == nil && c.CAFile != "" {
		// Each member has its own name, which gRPC verifies against these roots.
		config.TLS.RootCAs, err = certs.LoadRoots(c.CAFile)
	}
	if err != nil {
		return config, fmt.Errorf("load the certificates: %w", err)
	}
	config.TLS.NextProtos = []string{"h2"}
	return config, nil
}

// noteCause keeps why a call timed out, such as a refused certificate, which etcd's client discards.
func (s *etcdSource) noteCause(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, call grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := call(ctx, method, request, reply, conn, opts...)
	if err != nil {
		s.cause.Store(new(status.Convert(err).Message()))
	}
	return err
}

// etcdSession is one client's life. Only watch's goroutine uses lease and published.
type etcdSession struct {
	*etcdSource
	client *clientv3.Client
	report reporter

	reading sync.Mutex // keeps an older reading from overtaking a newer one

	lease     clientv3.LeaseID
	renewed   time.Time
	published string // the progress last written under the lease
}

func (s *etcdSource) watch(ctx context.Context, report reporter) {
	session := &etcdSession{etcdSource: s, report: report}
	for {
		err := session.run(ctx)
		s.records.Store(nil)
		if cause := cmp.Or(s.cause.Swap(nil), new("timed out")); errors.Is(err, context.DeadlineExceeded) {
			err = fmt.Errorf("no answer from %s: %s", strings.Join(s.config.Endpoints, ", "), *cause)
		}
		report(answer{}, err)
		if !sleep(ctx, etcdRetryDelay) {
			return
		}
		// The lease carries over: etcd extends leases when it returns, so nothing is deregistered.
		session = &etcdSession{etcdSource: s, report: report, lease: session.lease}
	}
}

// run serves until the first error.
func (s *etcdSession) run(ctx context.Context) error {
	config, err := s.clientConfig()
	if err != nil {
		return err
	}
	if s.client, err = clientv3.New(config); err != nil {
		return err
	}
	defer s.client.Close()
	defer func() {
		if ctx.Err() != nil {
			s.withdraw()
		}
	}()
	// Announcing comes before the first reading. A drain made in between then waits for this balancer.
	if err := withTimeout(ctx, s.announce); err != nil {
		return err
	}
	s.session.Store(s)
	defer s.session.Store(nil)

	watching, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	wake := make(chan struct{}, 1)
	go func() { // Watch itself blocks while etcd is unreachable
		for range s.client.Watch(watching, s.root, clientv3.WithPrefix(), clientv3.WithCreatedNotify()) {
			select {
			case wake <- struct{}{}:
			default:
			}
		}
	}()
	tick := time.NewTicker(progressInterval)
	defer tick.Stop()
	for read := (time.Time{}); ; {
		if time.Since(read) >= etcdResync {
			if err := withTimeout(ctx, s.read); err != nil {
				return err
			}
			read = time.Now()
		}
		if err := withTimeout(ctx, s.announce); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-wake:
			read = time.Time{}
		case <-tick.C:
		}
	}
}

func withTimeout(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, etcdCallTimeout)
	defer cancel()
	return call(ctx)
}

// read passes the prefix's present content to the fleet.
func (s *etcdSession) read(ctx context.Context) error {
	s.reading.Lock()
	defer s.reading.Unlock()
	response, err := s.client.Get(ctx, s.root, clientv3.WithPrefix(), clientv3.WithLimit(maxEtcdKeys))
	if err != nil {
		return err
	}
	if response.More {
		return fmt.Errorf("more than %d keys under %s", maxEtcdKeys, s.root)
	}
	records, previous := s.parse(response.Kvs), s.records.Load()
	for key, cause := range records.skipped {
		if previous == nil || previous.skipped[key] == nil {
			s.opts.Logger.Warn("etcd key ignored", "key", s.root+key, "cause", cause)
		}
	}
	a := answer{Drained: slices.Sorted(maps.Keys(records.drains)), Moving: records.moving}
	for _, key := range slices.Sorted(maps.Keys(records.endpoints)) {
		a.Endpoints = append(a.Endpoints, records.endpoints[key])
	}
	s.report(a, nil)
	s.records.Store(records)
	return nil
}

// parse skips a bad key instead of failing: keys have many writers, and one must not freeze the fleet.
func (s *etcdSource) parse(pairs []*mvccpb.KeyValue) *etcdRecords {
	r := &etcdRecords{map[string]Endpoint{}, map[string]int64{}, map[string]progress{}, map[string]error{}, nil}
	for _, pair := range pairs {
		key := strings.TrimPrefix(string(pair.Key), s.root)
		var err error
		if strings.HasPrefix(key, endpointsDir) {
			var e Endpoint
			if e, err = parseLine(string(pair.Value), s.opts.Normalize); err == nil {
				r.endpoints[key] = e
			}
		} else if url, ok := strings.CutPrefix(key, drainsDir); ok {
			var canonical string
			if canonical, err = s.opts.Normalize(url); err == nil && canonical != url {
				err = fmt.Errorf("a drain's key must end in %s", canonical) // or undraining would miss it
			} else if err == nil {
				r.drains[url] = pair.CreateRevision
				if strings.HasSuffix(string(pair.Value), moveSuffix) {
					r.moving = append(r.moving, url)
				}
			}
		} else if id, ok := strings.CutPrefix(key, balancersDir); ok {
			var p progress
			err = json.Unmarshal(pair.Value, &p)
			r.balancers[id] = p
		}
		if err != nil {
			r.skipped[key] = err
		}
	}
	return r
}

// announce keeps the lease alive, and this process's keys present and current.
func (s *etcdSession) announce(ctx context.Context) error {
	if err := s.renew(ctx); err != nil {
		return err
	}
	records, fresh := s.records.Load(), s.published == ""
	for _, e := range s.own {
		// After the first write, only a missing key is written. A successor puts the same
		// keys under its own lease, and the two processes must not take turns at it.
		key := endpointsDir + e.URL
		if fresh || records != nil && records.endpoints[key].URL == "" {
			if _, err := s.client.Put(ctx, s.root+key, e.line(), clientv3.WithLease(s.lease)); err != nil {
				return err
			}
		}
	}
	p := progress{map[string]drainProgress{}}
	if records != nil && len(records.drains) > 0 {
		inflight := s.opts.Inflight()
		for url, revision := range records.drains {
			p.Drains[url] = drainProgress{revision, inflight[url]}
		}
	}
	encoded, err := json.Marshal(p)
	if err != nil || string(encoded) == s.published {
		return err
	}
	if _, err := s.client.Put(ctx, s.root+balancersDir+s.id, string(encoded), clientv3.WithLease(s.lease)); err != nil {
		return err
	}
	s.published = string(encoded)
	return nil
}

func (s *etcdSession) renew(ctx context.Context) error {
	ttl := cmp.Or(s.config.LeaseTTL, 15*time.Second)
	if time.Since(s.renewed) < ttl/4 {
		return nil
	}
	err := rpctypes.ErrLeaseNotFound
	if s.lease != clientv3.NoLease {
		_, err = s.client.KeepAliveOnce(ctx, s.lease)
	}
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		var granted *clientv3.LeaseGrantResponse
		if granted, err = s.client.Grant(ctx, int64(ttl.Seconds())); err == nil {
			s.lease, s.published = granted.ID, ""
		}
	}
	s.renewed = time.Now()
	return err
}

// withdraw spares the other balancers the wait for the lease to expire.
func (s *etcdSession) withdraw() {
	if s.lease != clientv3.NoLease {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = s.client.Revoke(ctx, s.lease)
	}
}
