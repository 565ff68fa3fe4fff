//go:build ops

package discovery

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"warmpath/daemon/discovery/etcdtest"
)

func viaEtcd(server *etcdtest.Server, register ...Endpoint) Config {
	return Config{Etcd: &Etcd{Endpoints: []string{server.URL}, LeaseTTL: 10 * time.Second, Register: register}}
}

func must[T any](t *testing.T) func(T, error) {
	return func(_ T, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
}

func TestEtcdSharesEndpointsAndDrains(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t)
	a, b := startNode(t, "", viaEtcd(server, Endpoint{URL: "a:1/", Pool: "p"})), startNode(t, "", viaEtcd(server))
	client, put := server.Client(), must[*clientv3.PutResponse](t)
	put(client.Put(t.Context(), "/warmpath/v1/endpoints/typo", "no-port"))
	put(client.Put(t.Context(), "/warmpath-other/v1/endpoints/x", "x:1"))
	put(client.Put(t.Context(), "/warmpath/v1/endpoints/by-hand", "c:1"))
	a.awaitFleet("a:1 pool=p, c:1")
	b.awaitFleet("a:1 pool=p, c:1")

	const url = "http://a:1"
	a.inflight.Store(&map[string]int{url: 100})
	b.inflight.Store(&map[string]int{url: 3})
	put(client.Put(t.Context(), "/warmpath/v1/balancers/stuck", `{"drains":{"http://a:1":{"revision":1}}}`))
	if err := a.Drain(t.Context(), url); err != nil || a.fleet() != "a:1 pool=p, c:1, drained a:1" {
		t.Fatalf("after Drain returned %v the fleet is %q", err, a.fleet())
	}
	b.awaitFleet("a:1 pool=p, c:1, drained a:1")
	a.await("b's streams and the stuck balancer", func() bool { return a.Elsewhere(url) == 3 && a.Unconfirmed(url) == 1 })
	must[*clientv3.DeleteResponse](t)(client.Delete(t.Context(), "/warmpath/v1/balancers/stuck"))
	b.inflight.Store(&map[string]int{})
	a.await("the drain's end", func() bool { return a.Elsewhere(url) == 0 && a.Unconfirmed(url) == 0 })

	if err := a.DrainAndMove(t.Context(), url); err != nil {
		t.Fatal(err)
	}
	b.await("the move", func() bool { return slices.Equal(b.View().Moving, []string{url}) })

	a.Close()
	b.awaitFleet("c:1, drained a:1")
	if err := b.Undrain(t.Context(), url); err != nil || b.fleet() != "c:1" {
		t.Fatalf("after Undrain returned %v the fleet is %q", err, b.fleet())
	}
}

// Balancers of release c948fc8 may share the prefix, and must understand these keys.
func TestEtcdKeysAreWrittenAsReleased(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t)
	n := startNode(t, "", viaEtcd(server, Endpoint{URL: "a:1", Pool: "long", Role: "prefill"}))
	n.awaitFleet("a:1 pool=long role=prefill")
	n.inflight.Store(&map[string]int{"http://a:1": 2})
	if err := n.Drain(t.Context(), "http://a:1"); err != nil {
		t.Fatal(err)
	}
	client := server.Client()
	var pairs []*mvccpb.KeyValue
	n.await("the drain's progress", func() bool {
		response, err := client.Get(t.Context(), "/", clientv3.WithPrefix())
		if err != nil {
			t.Fatal(err)
		}
		pairs = response.Kvs
		return string(pairs[0].Value) != "{}"
	})
	var got string
	for _, pair := range pairs {
		got += fmt.Sprintf("%s %s leased=%t\n", pair.Key, pair.Value, pair.Lease != 0)
	}
	want := fmt.Sprintf(`^/warmpath/v1/balancers/\S+ {"drains":{"http://a:1":{"revision":%d,"inflight":2}}} leased=true
/warmpath/v1/drains/http://a:1 \S+ leased=false
/warmpath/v1/endpoints/http://a:1 http://a:1 pool=long role=prefill leased=true
$`, pairs[1].CreateRevision)
	if !regexp.MustCompile(want).MatchString(got) {
		t.Errorf("etcd holds\n%s", got)
	}
}

func TestEtcdOutageKeepsTheFleet(t *testing.T) {
	t.Parallel()
	server, dir := etcdtest.Start(t), t.TempDir()
	a, b := startNode(t, "", viaEtcd(server, Endpoint{URL: "a:1"})), startNode(t, dir, viaEtcd(server))
	b.awaitFleet("a:1")
	if err := b.Drain(t.Context(), "http://a:1"); err != nil {
		t.Fatal(err)
	}
	const fleet = "a:1, drained a:1"
	a.awaitFleet(fleet)

	server.Kill()
	a.awaitFailure("", fleet)
	if err := a.Undrain(t.Context(), "http://a:1"); err == nil || a.Unconfirmed("http://a:1") == 0 {
		t.Errorf("without etcd, Undrain returned %v and %d balancers are unconfirmed", err, a.Unconfirmed("http://a:1"))
	}
	b.Close()
	b = startNode(t, dir, viaEtcd(server))
	b.awaitFailure("", fleet)

	server.Restart()
	b.awaitFleet(fleet)
	if got := b.history(); len(got) != 1 {
		t.Errorf("the fleet wavered: %q", got)
	}

	server.Kill()
	server.Wipe()
	server.Restart()
	b.awaitFleet("a:1") // registered anew, under a new lease
}

func TestRegistrationOutlivesItsPredecessor(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t)
	config := viaEtcd(server, Endpoint{URL: "a:1"})
	observer, old := startNode(t, "", viaEtcd(server)), startNode(t, "", config)
	old.awaitFleet("a:1")
	startNode(t, "", config).awaitFleet("a:1")
	old.Close()
	client := server.Client()
	must[*clientv3.PutResponse](t)(client.Put(t.Context(), "/warmpath/v1/endpoints/b", "b:1"))
	observer.awaitFleet("a:1, b:1")
	if got := observer.history(); slices.Contains(got, "") || slices.Contains(got, "b:1") {
		t.Errorf("the registration lapsed: %q", got)
	}

	must[*clientv3.DeleteResponse](t)(client.Delete(t.Context(), "/warmpath/v1/endpoints/", clientv3.WithPrefix()))
	observer.awaitFleet("a:1")
}

func TestEtcdPassword(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t)
	client, ctx := server.Client(), t.Context()
	_, added := client.UserAdd(ctx, "root", "secret")
	_, role := client.RoleAdd(ctx, "root")
	_, granted := client.UserGrantRole(ctx, "root", "root")
	_, enabled := client.AuthEnable(ctx)
	if err := errors.Join(added, role, granted, enabled); err != nil {
		t.Fatal(err)
	}
	config := viaEtcd(server, Endpoint{URL: "a:1"})
	config.Etcd.Username, config.Etcd.PasswordFile = "root", filepath.Join(t.TempDir(), "password")
	if err := startNode(t, "", Config{}).Configure(ctx, config); err == nil || !strings.Contains(err.Error(), "password_file") {
		t.Errorf("a missing password file gave %v", err)
	}
	save(t, config.Etcd.PasswordFile, "wrong\n")
	n := startNode(t, "", config)
	n.awaitFailure("authentication failed", "")
	save(t, config.Etcd.PasswordFile, "\xff\xfes\x00e\x00c\x00r\x00e\x00t\x00\r\x00\n\x00")
	n.awaitFleet("a:1")
}

func TestEtcdBehindMutualTLS(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t)
	lender := httptest.NewTLSServer(nil) // only for its self-signed certificate
	lender.Close()
	pair := lender.TLS.Certificates[0]
	listener, err := tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: []tls.Certificate{pair}, NextProtos: []string{"h2"}, ClientAuth: tls.RequireAnyClientCert})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		for front, err := listener.Accept(); err == nil; front, err = listener.Accept() {
			if back, err := net.Dial("tcp", strings.TrimPrefix(server.URL, "http://")); err == nil {
				go func() { _, _ = io.Copy(back, front); back.Close() }()
				go func() { _, _ = io.Copy(front, back); front.Close() }()
			}
		}
	}()
	certFile, keyFile := filepath.Join(t.TempDir(), "cert"), filepath.Join(t.TempDir(), "key")
	key, _ := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	save(t, certFile, "\ufeff"+string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Certificate[0]})))
	save(t, keyFile, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))

	trusting := Etcd{Endpoints: []string{"https://" + listener.Addr().String()}, Register: []Endpoint{{URL: "a:1"}}, CAFile: certFile, CertFile: certFile, KeyFile: keyFile}
	startNode(t, "", Config{Etcd: &trusting}).awaitFleet("a:1")
	doubting := trusting
	doubting.CAFile = ""
	startNode(t, "", Config{Etcd: &doubting}).awaitFailure("unknown authority", "")
}
