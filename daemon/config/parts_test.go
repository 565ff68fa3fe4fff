package config

import (
	"fmt"
	"reflect"
	"testing"
	"time"

	"warmpath/daemon/discovery"
)

// Every value differs, so that a key which is dropped, or reaches the wrong field, shows.
func TestEachKeyReachesItsPart(t *testing.T) {
	dir := t.TempDir()
	c := mustLoad(t, dir, `
limits: {body_bytes: 1, buffered_bytes: 2, connections: 3, head_timeout: 4s, body_timeout: 5s, idle_timeout: 6s, write_timeout: 7s}
timeouts: {connect: 1s, first_byte: 2s, idle: 3s, stall: 4s, stream_head: 5s, heartbeat: 6s, keep_alive: 7s}
retries: {attempts: 2, statuses: [500], ratio: 0.5, burst: 4}
breaker: {failures: 1, cooldown: 2s, max_cooldown: 3s, slow_start: 4s}
learning: {failures: 8, expiry: 9s}
discovery:
  files: [{path: list, interval: 1s}]
  dns: [{name: n, type: A, port: 2, scheme: https, server: 127.0.0.1, interval: 3s, pool: p, role: decode}]
  etcd:
    endpoints: [https://e:1]
    prefix: /x
    lease_ttl: 4s
    register: [{url: "a:1", pool: q, role: prefill}]
    username: u
    password_file: password
    ca_file: ca
    cert_file: cert
    key_file: /key
`)
	f := func(want string, values ...any) {
		t.Helper()
		if got := fmt.Sprintf("%v", values); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	l, s := c.EdgeLimits(), c.RouterSettings()
	f("[1 2 3 4s 5s 6s 7s]", l.BodyBytes, l.BufferedBytes, l.Connections, l.HeadTimeout, l.BodyTimeout, l.IdleTimeout, l.WriteTimeout)
	f("[1s 2s 3s 4s]", s.Timeouts.Connect, s.Timeouts.FirstByte, s.Timeouts.Idle, s.Timeouts.Stall)
	f("[5s 6s 7s]", s.Timeouts.StreamHead, s.Timeouts.Heartbeat, s.Timeouts.KeepAlive)
	f("[2 [500] 0.5 4]", s.Retries.Attempts, s.Retries.Statuses, s.Retries.Ratio, s.Retries.Burst)
	f("[1 2s 3s 4s]", s.Breaker.Failures, s.Breaker.Cooldown, s.Breaker.MaxCooldown, s.Breaker.SlowStart)
	f("[8 9s]", s.Learning.Failures, s.Learning.Expiry)

	want := discovery.Config{
		Files: []discovery.File{{Path: dir + "/list", Interval: time.Second}},
		DNS: []discovery.DNS{
			{Name: "n", Type: "A", Port: 2, Scheme: "https", Server: "127.0.0.1", Interval: 3 * time.Second, Pool: "p", Role: "decode"},
		},
		Etcd: &discovery.Etcd{
			Endpoints: []string{"https://e:1"}, Prefix: "/x", LeaseTTL: 4 * time.Second,
			Register: []discovery.Endpoint{{URL: "a:1", Pool: "q", Role: "prefill"}},
			Username: "u", PasswordFile: dir + "/password", CAFile: dir + "/ca", CertFile: dir + "/cert", KeyFile: "/key",
		},
	}
	if got := c.Discovery.Sources(); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v with %+v", got, got.Etcd)
	}
}
