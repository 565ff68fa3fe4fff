package discovery

import (
	"bytes"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// The fixture was written by release c948fc8, which must also read what this build writes.
func TestReleasedDiscoveryFile(t *testing.T) {
	t.Parallel()
	released, err := os.ReadFile("testdata/c948fc8/discovery.json")
	if err != nil {
		t.Fatal(err)
	}
	dns, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer dns.Close()
	etcd, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer etcd.Close()

	// No source answers, so the whole fleet comes from the file.
	dir := t.TempDir()
	path := filepath.Join(dir, "discovery.json")
	save(t, path, string(released))
	n := startNode(t, dir, Config{
		Files: []File{{Path: "engines.list"}},
		DNS:   []DNS{{Name: "engines.test", Port: 8000, Server: dns.LocalAddr().String()}},
		Etcd:  &Etcd{Endpoints: []string{etcd.Addr().String()}},
	})
	want := View{
		Endpoints: []Endpoint{
			{URL: "http://127.0.0.3:8000", Pool: "long", Source: "file"},
			{URL: "http://127.0.0.4:8000", Role: "decode", Source: "file"},
			{URL: "http://127.0.0.5:8000", Pool: "short", Source: "dns"},
			{URL: "http://127.0.0.6:8000", Pool: "long", Role: "prefill", Source: "etcd"},
		},
		Drained: []string{"http://127.0.0.6:8000"},
	}
	if got := n.View(); !reflect.DeepEqual(got, want) {
		t.Errorf("read %+v", got)
	}

	stored := n.known.Load()
	for _, value := range []known{{}, stored} {
		if _, err := n.known.Update(func(k *known) { *k = value }); err != nil {
			t.Fatal(err)
		}
	}
	if written, err := os.ReadFile(path); err != nil || !bytes.Equal(written, released) {
		t.Errorf("wrote %s (%v)", written, err)
	}
}

// These are the keys and values that release c948fc8 put in etcd.
func TestReleasedEtcdKeysAreRead(t *testing.T) {
	const url = "http://127.0.0.6:8000"
	s, err := newEtcdSource(Etcd{}, Options{Normalize: normalize})
	if err != nil {
		t.Fatal(err)
	}
	got := s.parse([]*mvccpb.KeyValue{
		{Key: []byte("/warmpath/v1/balancers/vm-9018-IAUBRDDB"), Value: []byte(`{"drains":{"http://127.0.0.6:8000":{"revision":4,"inflight":0}}}`)},
		{Key: []byte("/warmpath/v1/drains/http://127.0.0.6:8000"), Value: []byte("2026-12-26T11:10:54Z"), CreateRevision: 4},
		{Key: []byte("/warmpath/v1/endpoints/http://127.0.0.6:8000"), Value: []byte("http://127.0.0.6:8000 pool=long role=prefill")},
	})
	want := &etcdRecords{
		endpoints: map[string]Endpoint{"endpoints/" + url: {URL: url, Pool: "long", Role: "prefill"}},
		drains:    map[string]int64{url: 4},
		balancers: map[string]progress{"vm-9018-IAUBRDDB": {Drains: map[string]drainProgress{url: {Revision: 4}}}},
		skipped:   map[string]error{},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("read %+v", got)
	}
}
