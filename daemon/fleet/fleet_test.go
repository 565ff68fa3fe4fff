package fleet

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/VictoriaMetrics/metrics"

	sim "warmpath/benchmarks/engine"
	"warmpath/daemon/config"
	"warmpath/daemon/membership"
	"warmpath/guards/polltest"
	"warmpath/l7/router"
	"warmpath/tokenpool"
)

const patience = 30 * time.Second

var quickProbes = config.Probes{
	Interval: 10 * time.Millisecond, Timeout: patience, Failures: 3,
	ModelsInterval: 10 * time.Millisecond, MetricsInterval: 10 * time.Millisecond, IdleMetricsInterval: 10 * time.Millisecond,
}

// rig is a Fleet with a stand-in for routing, and for the tokenizers.
type rig struct {
	*Fleet
	t *testing.T

	mu      sync.Mutex
	members map[string]router.Member
	// updates has one entry for each publication, like "+ID -ID".
	updates     []string
	fingerprint string
	mismatch    *tokenpool.Mismatch
	verifyErr   error
	verified    int
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, members: map[string]router.Member{}}
	r.Fleet = New(Options{Publish: r.publish, Tokenizers: r, Logger: slog.New(slog.DiscardHandler), Metrics: metrics.NewSet()})
	t.Cleanup(r.Close)
	return r
}

func (r *rig) publish(changed []router.Member, removed []*router.Target) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var words []string
	for _, m := range changed {
		r.members[m.Target.ID()] = m
		words = append(words, "+"+m.Target.ID())
	}
	for _, target := range removed {
		if target.Closed() {
			r.t.Errorf("%s was retired before routing let go of it", target.ID())
		}
		delete(r.members, target.ID())
		words = append(words, "-"+target.ID())
	}
	if len(words) > 0 {
		r.updates = append(r.updates, strings.Join(words, " "))
	}
}

func (r *rig) Status() []tokenpool.ModelStatus { return []tokenpool.ModelStatus{{Model: "demo"}} }

func (r *rig) Has(model string) bool { return model == "demo" }

func (r *rig) Suggest([]tokenpool.Suggestion) {}

func (r *rig) Fingerprint(model string) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if model != "demo" {
		return ""
	}
	return r.fingerprint
}

func (r *rig) Verify(context.Context, string, tokenpool.Remote) (*tokenpool.Mismatch, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.verified++
	return r.mismatch, r.verifyErr
}

func (r *rig) locked(use func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	use()
}

func (r *rig) member(id string) (m router.Member) {
	r.locked(func() { m = r.members[id] })
	return m
}

func endpoint(url string, opts config.EndpointOptions) membership.Endpoint {
	return membership.Endpoint{Endpoint: config.Endpoint{URL: url, EndpointOptions: opts}}
}

// set adds or changes endpoints, and removes others.
func (r *rig) set(endpoints []membership.Endpoint, removed ...string) {
	change := membership.Change{Probes: quickProbes, Endpoints: endpoints, Removed: removed}
	r.Prepare(r.t.Context(), change, patience)
	r.Apply(change, r.publish)
}

func (r *rig) add(engines ...*sim.Server) {
	var endpoints []membership.Endpoint
	for _, s := range engines {
		endpoints = append(endpoints, endpoint(s.URL, config.EndpointOptions{}))
	}
	r.set(endpoints)
}

// wantUpdates checks what has been published since it was last called.
func (r *rig) wantUpdates(want ...string) {
	r.t.Helper()
	var got []string
	r.locked(func() { got, r.updates = r.updates, nil })
	if !slices.Equal(got, want) {
		r.t.Errorf("published %q, want %q", got, want)
	}
}

// awaitProbes waits until each path has been asked for a few more times.
func awaitProbes(t *testing.T, s *sim.Server, paths ...string) {
	t.Helper()
	for _, path := range paths {
		before := len(s.Seen(path))
		polltest.Eventually(t, "probes of "+path, func() bool { return len(s.Seen(path)) >= before+3 })
	}
}

func TestOnlyWhatChangedIsPublished(t *testing.T) {
	a, b, c := sim.StartFor(t, sim.Options{}), sim.StartFor(t, sim.Options{}), sim.StartFor(t, sim.Options{})
	r := newRig(t)
	r.add(a, b)
	r.wantUpdates("+" + a.URL + " +" + b.URL)
	if m := r.member(a.URL); !m.Healthy || !m.CountsTokens || len(m.Models) != 1 || !m.Mounted["/v1/chat/completions"] {
		t.Errorf("a prepared engine joined as %+v", m)
	}

	a.SetExtraLoad(3, 1)
	r.add(a, b)
	awaitProbes(t, a, "/health", "/v1/models", "/metrics")
	r.wantUpdates()

	b.SetModels([]string{"demo"}, []string{"sql"})
	polltest.Eventually(t, "the adapter", func() bool { return len(r.member(b.URL).Models) == 2 })
	r.wantUpdates("+" + b.URL)

	r.set([]membership.Endpoint{endpoint(a.URL, config.EndpointOptions{Pool: []string{"long"}})})
	r.wantUpdates("+" + a.URL)
	if m := r.member(a.URL); !slices.Equal(m.Pools, []string{"long"}) || !m.Healthy {
		t.Errorf("after a change of pool: %+v", m)
	}

	old := r.member(a.URL).Target
	r.set([]membership.Endpoint{endpoint(c.URL, config.EndpointOptions{})}, a.URL)
	r.wantUpdates("+" + c.URL + " -" + a.URL)
	if !old.Closed() {
		t.Error("the removed target was not retired")
	}
}

func TestApplyPublishesOnceThroughItsOwnCallback(t *testing.T) {
	a := sim.StartFor(t, sim.Options{})
	r := newRig(t)
	for _, want := range []int{1, 0} {
		change := membership.Change{Probes: quickProbes, Endpoints: []membership.Endpoint{endpoint(a.URL, config.EndpointOptions{})}}
		r.Prepare(t.Context(), change, patience)
		var calls []int
		r.Apply(change, func(changed []router.Member, _ []*router.Target) { calls = append(calls, len(changed)) })
		if !slices.Equal(calls, []int{want}) {
			t.Errorf("the callback got %v members, want one call with %d", calls, want)
		}
	}
	r.wantUpdates()
}

func TestPreparedEngineThatIsNotAppliedStops(t *testing.T) {
	a := sim.StartFor(t, sim.Options{})
	r := newRig(t)
	r.Prepare(t.Context(), membership.Change{Probes: quickProbes, Endpoints: []membership.Endpoint{endpoint(a.URL, config.EndpointOptions{})}}, patience)
	staged := r.staged[a.URL]
	r.set(nil)
	if staged.ctx.Err() == nil || len(r.URLs()) > 0 {
		t.Error("the engine is still probed")
	}
	r.wantUpdates()
}

func TestDrains(t *testing.T) {
	a, b := sim.StartFor(t, sim.Options{}), sim.StartFor(t, sim.Options{})
	r := newRig(t)
	r.SetDrained(map[string]bool{a.URL: true})
	r.add(a, b)
	r.wantUpdates("+" + a.URL + " +" + b.URL)
	if !r.member(a.URL).Drained || r.member(b.URL).Drained {
		t.Error("a drain didn't wait for its own engine to join")
	}
	r.SetDrained(map[string]bool{a.URL: true, b.URL: true})
	r.SetDrained(map[string]bool{b.URL: true})
	r.wantUpdates("+"+b.URL, "+"+a.URL)
	if r.member(a.URL).Drained || !r.member(b.URL).Drained {
		t.Error("the drains didn't follow")
	}
}

func TestModelsAreUnknownOnlyUntilAnEngineIsReached(t *testing.T) {
	a := sim.StartFor(t, sim.Options{})
	lift := a.Inject(sim.Fault{Path: "*", Status: 503})
	r := newRig(t)
	r.add(a)
	if m := r.member(a.URL); m.Target == nil || m.Healthy || len(m.Models) > 0 {
		t.Errorf("an engine that was never reached is %+v", m)
	}
	lift()
	polltest.Eventually(t, "health", func() bool { return r.member(a.URL).Healthy })
	a.Close()
	polltest.Eventually(t, "the loss of health", func() bool { return !r.member(a.URL).Healthy })
	if m := r.member(a.URL); len(m.Models) != 1 {
		t.Errorf("an engine that is down lost its models: %+v", m)
	}
}

func TestRanksReplaceTheWholeEngineInOneUpdate(t *testing.T) {
	a := sim.StartFor(t, sim.Options{Ranks: 2})
	lift := a.Inject(sim.Fault{Path: "/metrics", Status: 500})
	r := newRig(t)
	r.add(a)
	lift()
	polltest.Eventually(t, "ranks", func() bool { return r.member(a.URL + "#1").Healthy })
	r.wantUpdates("+"+a.URL, "+"+a.URL+"#0 +"+a.URL+"#1 -"+a.URL)
}

func TestTokenizersAreComparedWhenEitherSideChanges(t *testing.T) {
	a := sim.StartFor(t, sim.Options{})
	r := newRig(t)
	r.add(a)
	verified := func() (n int) {
		r.locked(func() { n = r.verified })
		return n
	}
	distrusted := func() bool { return r.member(a.URL).Distrusted["demo"] }

	r.locked(func() { r.fingerprint, r.mismatch = "first", &tokenpool.Mismatch{} })
	polltest.Eventually(t, "distrust of a tokenizer that loaded late", distrusted)
	a.SetModels([]string{"demo"}, []string{"sql"})
	awaitProbes(t, a, "/health", "/v1/models")
	if n := verified(); n != 1 {
		t.Errorf("unchanged tokenizers were compared %d times", n)
	}

	r.locked(func() { r.mismatch, r.verifyErr = nil, errors.New("busy") })
	a.Reboot()
	polltest.Eventually(t, "retries after a restart", func() bool { return verified() >= 4 })
	if !distrusted() {
		t.Error("a failed comparison brought trust back")
	}
	r.locked(func() { r.verifyErr = nil })
	polltest.Eventually(t, "trust", func() bool { return !distrusted() })
}
