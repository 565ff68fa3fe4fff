package discovery

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.uber.org/goleak"

	"warmpath/guards/polltest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func normalize(url string) (string, error) {
	if !strings.Contains(url, ":") || strings.ContainsAny(url, "=#") {
		return "", fmt.Errorf("%q has no port", url)
	}
	return "http://" + strings.TrimRight(strings.TrimPrefix(url, "http://"), "/"), nil
}

// node is a Discovery, with all that it has told the fleet.
type node struct {
	*Discovery
	t        *testing.T
	metrics  *metrics.Set
	inflight atomic.Pointer[map[string]int]

	mu    sync.Mutex
	views []View
}

func startNode(t *testing.T, stateDir string, config Config) *node {
	t.Helper()
	n := &node{t: t, metrics: metrics.NewSet()}
	n.inflight.Store(&map[string]int{})
	var err error
	n.Discovery, err = New(Options{
		StateDir:  stateDir,
		Normalize: normalize,
		Metrics:   n.metrics,
		Inflight:  func() map[string]int { return *n.inflight.Load() },
		OnChange: func(v View) {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.views = append(n.views, v)
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(n.Close)
	if err := n.Configure(t.Context(), config); err != nil {
		t.Fatal(err)
	}
	return n
}

func (n *node) history() (fleets []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, v := range n.views {
		var parts []string
		for _, e := range v.Endpoints {
			parts = append(parts, e.line())
		}
		for _, url := range v.Drained {
			parts = append(parts, "drained "+url)
		}
		fleets = append(fleets, strings.ReplaceAll(strings.Join(parts, ", "), "http://", ""))
	}
	return fleets
}

func (n *node) fleet() string {
	history := append([]string{""}, n.history()...)
	return history[len(history)-1]
}

func (n *node) await(what string, done func() bool) {
	n.t.Helper()
	if !polltest.Within(time.Minute, done) {
		n.t.Fatalf("never saw %s; fleets %q, sources %+v", what, n.history(), n.Status())
	}
}

func (n *node) awaitFleet(want string) {
	n.t.Helper()
	n.await(want, func() bool { return n.fleet() == want && n.Status()[0].Error == "" })
}

// awaitFailure checks that the first source fails as given, and that the fleet stands meanwhile.
func (n *node) awaitFailure(cause, fleet string) {
	n.t.Helper()
	n.await(cause, func() bool { got := n.Status()[0].Error; return got != "" && strings.Contains(got, cause) })
	if got := n.fleet(); got != fleet {
		n.t.Fatalf("while failing with %q the fleet is %q, not %q", cause, got, fleet)
	}
}

func save(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path+".new", []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Rename(path+".new", path); err != nil {
		t.Fatal(err)
	}
}

func watchFile(t *testing.T, content string) File {
	path := filepath.Join(t.TempDir(), "engines")
	save(t, path, content)
	return File{Path: path, Interval: minInterval}
}

func TestFileIsFollowedAndItsFaultsKeepTheFleet(t *testing.T) {
	file := watchFile(t, "b:1\na:1 pool=big role=decode\n")
	n := startNode(t, "", Config{Files: []File{file}})
	const fleet = "a:1 pool=big role=decode, b:1"
	n.awaitFleet(fleet)

	var tooMany strings.Builder
	for i := range maxEndpoints + 1 {
		fmt.Fprintf(&tooMany, "a:%d\n", i)
	}
	for cause, content := range map[string]string{
		"line 2: \"oops\" has no port": "a:1\noops\n",
		"line 1: unexpected \"b:1\"":   "a:1 b:1",
		"role \"decoder\" is unknown":  "a:1 role=decoder",
		"the file is empty":            "",
		"not a text file":              "a:1\x00",
		"the limit is 4096":            tooMany.String(),
		"the limit is 1 MiB":           strings.Repeat("#", maxFileMiB<<20+1),
	} {
		save(t, file.Path, content)
		n.awaitFailure(cause, fleet)
	}
	os.Remove(file.Path)
	n.awaitFailure("no such file", fleet)
	var exposed bytes.Buffer
	n.metrics.WritePrometheus(&exposed)
	if !strings.Contains(exposed.String(), `warmpath_discovery_failing_sources{kind="file"} 1`) {
		t.Errorf("metrics:\n%s", &exposed)
	}

	save(t, file.Path, "c:1")
	n.awaitFleet("c:1")
	save(t, file.Path, "# none today\n")
	n.awaitFleet("")
}

func TestListsAsPeopleSaveThem(t *testing.T) {
	want := []Endpoint{{URL: "http://a:1", Pool: "p"}, {URL: "http://b:1"}}
	const plain = "http://a:1 pool=p\nhttp://b:1\n"
	utf16 := "\xff\xfe" + strings.Join(strings.Split(plain, ""), "\x00") + "\x00"
	for _, content := range []string{
		plain,
		utf16,
		"\ufeffhttp://a:1 pool=p\r\nhttp://b:1\r\n",
		"a:1 pool=p\rb:1",
		"# engines\n\n  a:1/\tpool=p # rack 4\nb:1\u00a0\n",
	} {
		text, err := readList(watchFile(t, content).Path)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := parseList(text, normalize); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q gave %v, %v", content, got, err)
		}
	}
	// A failed `generate > file` in PowerShell leaves only a mark, which must not empty the fleet.
	for _, mark := range []string{"\ufeff", "\xff\xfe"} {
		if _, err := readList(watchFile(t, mark).Path); err == nil || !strings.Contains(err.Error(), "is empty") {
			t.Errorf("%q gave %v", mark, err)
		}
	}
}

func TestRestartWhileTheSourceIsDownKeepsTheFleet(t *testing.T) {
	dir, file := t.TempDir(), watchFile(t, "a:1 pool=p")
	first := startNode(t, dir, Config{Files: []File{file}})
	first.awaitFleet("a:1 pool=p")
	first.Close()
	os.Remove(file.Path)
	startNode(t, dir, Config{Files: []File{file}}).awaitFailure("no such file", "a:1 pool=p")
}

func TestReloadNeverDropsWhatBothConfigsName(t *testing.T) {
	one, two := watchFile(t, "a:1\nb:1"), watchFile(t, "b:1\nc:1")
	n := startNode(t, "", Config{Files: []File{one}})
	n.awaitFleet("a:1, b:1")
	if err := n.Configure(t.Context(), Config{Files: []File{{}}}); err == nil {
		t.Error("a file without a path was accepted")
	}
	for _, files := range [][]File{{one}, {two}} {
		if err := n.Configure(t.Context(), Config{Files: files}); err != nil {
			t.Fatal(err)
		}
	}
	n.awaitFleet("b:1, c:1")
	if got := n.history(); len(got) != 2 {
		t.Errorf("fleets: %q", got)
	}
}

func TestValidateNamesTheCause(t *testing.T) {
	members := []string{"http://127.0.0.1:2379"}
	for want, config := range map[string]Config{
		"files[0]: interval 5ns":          {Files: []File{{Path: "f", Interval: 5}}},
		"dns[0]: name is missing":         {DNS: []DNS{{}}},
		"not a DNS name":                  {DNS: []DNS{{Name: "http://a.test"}}},
		"records carry no port":           {DNS: []DNS{{Name: "a.test"}}},
		"remove port":                     {DNS: []DNS{{Name: "_http._tcp.a.test", Port: 1}}},
		`type "MX"`:                       {DNS: []DNS{{Name: "a.test", Type: "MX"}}},
		`scheme "grpc"`:                   {DNS: []DNS{{Name: "a.test", Port: 1, Scheme: "grpc"}}},
		"not an IP address":               {DNS: []DNS{{Name: "a.test", Port: 1, Server: "ns.test"}}},
		"endpoints is missing":            {Etcd: &Etcd{}},
		"not a client URL":                {Etcd: &Etcd{Endpoints: []string{"http://127.0.0.1"}}},
		"use 2s or more":                  {Etcd: &Etcd{Endpoints: members, LeaseTTL: time.Second}},
		"password_file go together":       {Etcd: &Etcd{Endpoints: members, Username: "u"}},
		"would ignore the certificates":   {Etcd: &Etcd{Endpoints: members, CAFile: "ca"}},
		`register[0]: pool "two words" m`: {Etcd: &Etcd{Endpoints: members, Register: []Endpoint{{URL: "a:1", Pool: "two words"}}}},
	} {
		if err := config.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	good := Config{DNS: []DNS{{Name: "a.test", Type: "srv", Server: "::1"}}, Etcd: &Etcd{Endpoints: []string{"127.0.0.1:1", "https://[::1]:1/"}}}
	if err := good.Validate(); err != nil {
		t.Error(err)
	}
}

func FuzzParseList(f *testing.F) {
	for _, seed := range []string{"a:1 pool=p role=prefill\r\n# c\nb:1", "\xff\xfea\x00:\x001\x00", "a:1 pool=", "\ufeff"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		endpoints, _ := parseList(content, normalize)
		for _, e := range endpoints {
			if again, err := parseLine(e.line(), normalize); len(e.line()) <= maxLineBytes && (err != nil || again != e) {
				t.Fatalf("%+v became %+v (%v)", e, again, err)
			}
		}
	})
}

func FuzzEtcdRecords(f *testing.F) {
	f.Add("endpoints/x", "a:1 pool=p")
	f.Add("drains/a:1/", "")
	f.Add("balancers/b", `{"drains":{"http://a:1":{"revision":1,"inflight":-3}}}`)
	f.Fuzz(func(t *testing.T, key, value string) {
		s := &etcdSource{root: "/", id: "self", opts: Options{Normalize: normalize}}
		s.records.Store(s.parse([]*mvccpb.KeyValue{
			{Key: []byte("/drains/http://a:1"), CreateRevision: 1},
			{Key: []byte("/" + key), Value: []byte(value), CreateRevision: 1},
		}))
		if inflight, unconfirmed := s.others("http://a:1"); inflight < 0 || unconfirmed > 1 {
			t.Fatalf("%d in flight, %d unconfirmed", inflight, unconfirmed)
		}
	})
}
