package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/bpf/steer"
	"warmpath/daemon/admin"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/fleet"
	"warmpath/l7/openai"
	"warmpath/l7/record"
)

// backend is the daemon as its admin listener sees it.
type backend struct{ *Daemon }

func (b backend) AdminTokens() admin.Tokens {
	c := b.settings.Load().Admin
	return admin.Tokens{Required: c.Token != nil, Full: c.Token.Value(), Read: c.ReadToken.Value()}
}

func (b backend) Ready() error {
	if b.stopping.Load() {
		return errStopping
	}
	return b.partsReady()
}

func (d *Daemon) partsReady() error {
	if err := d.routerReady(); err != nil {
		return err
	}
	return d.tokens.Ready()
}

// healthy is Ready for the serving port. That stays up when this process is replaced, and a load
// balancer that asks on a kept connection must not hear otherwise.
func (d *Daemon) healthy() bool {
	return (!d.stopping.Load() || d.isReplaced()) && d.partsReady() == nil
}

func (b backend) WriteMetrics(w io.Writer) {
	b.metrics.WritePrometheus(w)
	b.fleet.WriteMetrics(w)
	b.router.WriteMetrics(w)
	metrics.WriteProcessMetrics(w)
	metrics.WriteFDMetrics(w)
}

// describeInMetrics adds the series that are about the daemon as a whole.
func (d *Daemon) describeInMetrics() {
	gauge := func(name string, holds func() bool) {
		d.metrics.GetOrCreateGauge(name, func() float64 { return fleet.Flag(holds()) })
	}
	gauge(fmt.Sprintf(`warmpath_build_info{version=%q}`, d.opts.Version), func() bool { return true })
	gauge("warmpath_ready", func() bool { return backend{d}.Ready() == nil })
	gauge("warmpath_config_last_reload_successful", func() bool { return d.reloadError.Load() == nil })
	d.reloads("applied")
	d.reloads("refused")
}

func (d *Daemon) reloads(outcome string) *metrics.Counter {
	return d.metrics.GetOrCreateCounter(`warmpath_config_reloads_total{outcome="` + outcome + `"}`)
}

func (b backend) Tokenizers() []api.Tokenizer {
	tokenizers := []api.Tokenizer{}
	for _, status := range b.tokens.Status() {
		tokenizers = append(tokenizers, api.Tokenizer(status))
	}
	return tokenizers
}

func (b backend) Status() api.Status {
	steering := steer.Status{Detail: "listen is off"}
	if b.group != nil {
		steering = b.group.Status()
	}
	status := api.Status{
		Version: b.opts.Version, PID: os.Getpid(), Started: b.started, Listen: b.Addr().String(),
		Policy: b.settings.Load().Policy, Ready: true, Queued: b.scheduler.Queued(),
		FastPath:  api.FastPath{Steering: steering.Active, Relay: b.relay != nil, Reason: steering.Detail},
		Endpoints: b.Endpoints(), Tokenizers: b.Tokenizers(), Recent: b.recent(),
		Drained: append([]string{}, slices.Sorted(maps.Keys(b.currentSources().Drained()))...), Removed: b.store.Load().Removed,
		Discovery: []api.Source{}, Picker: b.picker.status(), Peers: b.peers.status(),
	}
	for _, shortage := range b.scheduler.CacheShortages() {
		status.CacheWaiting += shortage.Waiting
		status.CacheMissingTokens += shortage.MissingTokens
	}
	if err := b.Ready(); err != nil {
		status.Ready, status.Reason = false, err.Error()
	}
	if refusal := b.reloadError.Load(); refusal != nil {
		status.ReloadError = *refusal
	}
	for _, source := range b.discovery.Status() {
		status.Discovery = append(status.Discovery, api.Source(source))
	}
	return status
}

func (b backend) recent() []api.Decision {
	decisions := []api.Decision{}
	for _, r := range b.recorder.Recent() {
		decisions = append(decisions, describeRecord(&r))
	}
	return decisions
}

func describeRecord(r *record.Record) api.Decision {
	decision := api.Decision{
		Time: r.Time, RequestID: r.RequestID(), Model: r.Model, Endpoint: r.Endpoint, Affinity: r.Affinity,
		PromptTokens: r.PromptTokens, PredictedTokens: r.PredictedTokens, TTFTMillis: fleet.Millis(r.TTFT), Status: r.Status,
		Conversation: r.Conversation, Reason: string(r.Reason), BestTokens: r.BestTokens, BestEndpoint: r.BestEndpoint,
		FallbackFor: r.FallbackFor, Rule: r.Rule, Attempts: r.Attempts, QueueMillis: fleet.Millis(r.Queue + r.EngineWait), Error: r.Error,
	}
	if r.CachedTokens >= 0 {
		decision.CachedTokens = new(r.CachedTokens)
	}
	return decision
}

// answerRequest describes a recent request, by the id in the query.
func (d *Daemon) answerRequest(r *http.Request) (any, error) {
	id := r.URL.Query().Get("id")
	found, ok := d.recorder.Find(id)
	if !ok || id == "" {
		return nil, admin.Errorf(http.StatusNotFound, "request_not_found",
			"no request with the id %.64q has ended here lately: it may be open still, or be another balancer's, and older ones are only in the access log", id)
	}
	return describeRecord(&found), nil
}

func (b backend) Explain(ctx context.Context, path string, header http.Header, body []byte) (any, error) {
	// The admin token is no client's key, and must reach no engine's /tokenize.
	header.Del("Authorization")
	explanation, err := b.explain(ctx, path, header, body)
	if refusal, ok := errors.AsType[*openai.Error](err); ok {
		return nil, admin.Errorf(refusal.Status, refusal.Code, "%s", refusal.Message)
	}
	return explanation, err
}
