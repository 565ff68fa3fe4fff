//go:build ops

package statuspage

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/daemon/admin/api"
)

// fakeAdmin serves the page over a status that the test sets. Without one it fails.
type fakeAdmin struct {
	*httptest.Server
	status atomic.Pointer[api.Status]
}

func startAdmin(t *testing.T, token string) *fakeAdmin {
	a, mux := &fakeAdmin{}, http.NewServeMux()
	mux.Handle("GET /{$}", Handler())
	mux.HandleFunc("/", func(_ http.ResponseWriter, r *http.Request) { t.Errorf("the page fetched %s", r.URL) })
	mux.HandleFunc("GET /api/status", func(w http.ResponseWriter, r *http.Request) {
		switch status := a.status.Load(); {
		case strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ") != token:
			w.WriteHeader(http.StatusUnauthorized)
		case status == nil:
			panic(http.ErrAbortHandler)
		default:
			_ = json.NewEncoder(w).Encode(status)
		}
	})
	a.Server = httptest.NewServer(mux)
	t.Cleanup(a.Close)
	return a
}

func TestPage(t *testing.T) {
	b := startBrowser(t)
	const name = `<img src=x onerror="document.title='run'"><b>bold</b>`
	hit, cached := 0.874, 1536
	busy := api.Status{
		Version: name, Listen: name, Policy: name, Ready: true, ReloadError: name, Started: time.Now(),
		CacheWaiting: 3, CacheMissingTokens: 250_000, FastPath: api.FastPath{Reason: name}, Drained: []string{"http://gone:1"},
		Endpoints: []api.Endpoint{{
			ID: name, State: api.StateHealthy, Reason: name, Pool: name, Models: []string{name}, Adapters: []string{name},
			Inflight: 17, InflightElsewhere: 4, Requests: 12345, HitRate: &hit,
			Load: &api.Load{Running: 15, Waiting: 2, KVUsage: 0.31}, TTFT: &api.Latency{P50Millis: 41, P90Millis: 1300},
			Tokenizers: map[string]api.Agreement{name: {Verdict: api.VerdictDiffers, Detail: name}},
		}},
		Tokenizers: []api.Tokenizer{{Model: name, State: "available", Reason: name, Revision: name, Outcomes: map[string]uint64{"exact": 7}}},
		Discovery:  []api.Source{{Kind: "dns", Name: name, Error: name}},
		Peers: &api.Peers{Address: name, Error: name, PlacedWithoutLeader: 6789, Elections: []api.Election{
			{Models: []string{name}, Leader: "gpu7:9191", Deputy: name, WithoutLeader: "unreachable", Error: name}, {Models: []string{"b"}, Leading: true},
		}},
		Recent: []api.Decision{{Time: time.Now(), RequestID: name, Model: name, Endpoint: name, PromptTokens: 2000, CachedTokens: &cached, Status: 200}},
	}

	admin := startAdmin(t, "")
	admin.status.Store(&api.Status{Reason: "no endpoint is configured"})
	b.open(admin.URL)
	b.await("not ready", "no endpoint is configured", "No endpoints yet", "No requests yet")

	admin.status.Store(&busy)
	b.await(name, "4 elsewhere", "15 / 2", "31%", "87%", "41 ms", "1.3 s", "12,345", "7 exact", "0 of 1", "last known", "1,536", "http://gone:1", "250,000 tokens")
	b.await("gpu7:9191", "placing alone", "leading", "6,789")
	if got := b.evaluate(`document.querySelectorAll("img, b").length + " " + document.title + " " + /undefined|NaN|null/.test(document.body.innerText)`); got != "0 warmpath: ready false" {
		t.Errorf("elements made from names, title, stray values: %s", got)
	}
	if complaints := b.complaints(); len(complaints) > 0 {
		t.Errorf("the console says %q", complaints)
	}
	if got := b.evaluate(`(() => { try { document.body.innerHTML = "x" } catch (e) { return e.name } })()`); got != "TypeError" {
		t.Errorf("the policy lets strings become markup: %s", got)
	}

	admin.status.Store(nil)
	b.await("The daemon does not answer", "87%")
	admin.status.Store(&api.Status{Ready: true})
	b.await("No endpoints yet")
	b.act("#pause", "click", "")
	b.await("Resume")

	guarded := startAdmin(t, "secret")
	guarded.status.Store(&busy)
	b.open(guarded.URL)
	b.await("token needed")
	const enter = "\ue007"
	b.act("#token", "value", "wrong"+enter)
	b.await("That token was refused")
	b.act("#token", "value", "secret"+enter)
	b.await("12,345")
}
