// Package check probes every endpoint of a configuration once, without serving.
package check

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"golang.org/x/sync/errgroup"

	"warmpath/assets"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
	"warmpath/daemon/discovery"
	"warmpath/daemon/fleet"
	"warmpath/daemon/fleet/probe"
	"warmpath/daemon/kvevents"
	"warmpath/l7/upstream"
	"warmpath/scheduler"
	"warmpath/tokenpool"
)

const concurrency = 32

// Levels of a Finding.
const (
	OK   = "ok"
	Note = "note" // it works, but could work better
	Fail = "fail"
)

// Finding is one thing that was looked at.
type Finding struct {
	// Subject is an endpoint's URL, a model or a discovery source.
	Subject string `json:"subject"`
	// Topic is one of discovery, tokenizer, health, auth, models, metrics, kv_events and agreement.
	Topic  string `json:"topic"`
	Level  string `json:"level"`
	Detail string `json:"detail"`
}

// findings gathers those of one subject.
type findings struct {
	subject string
	list    []Finding
}

func (f *findings) add(topic, level, format string, args ...any) {
	f.list = append(f.list, Finding{f.subject, topic, level, fmt.Sprintf(format, args...)})
}

// Run loads the tokenizers, asks the discovery sources and probes the endpoints. It changes nothing anywhere.
func Run(ctx context.Context, c *config.Config) ([]Finding, error) {
	logger := slog.New(slog.DiscardHandler)
	tokens, err := tokenpool.New(c.TokenPoolOptions(logger, metrics.NewSet()))
	if err != nil {
		return nil, err
	}
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	running.Go(func() { _ = tokens.Run(ctx) })
	if err := cmp.Or(tokens.Configure(ctx, c.TokenPoolConfig()), tokens.Wait(ctx)); err != nil {
		return nil, err
	}
	all := tokenizerFindings(tokens.Status())

	endpoints, sources, err := discover(ctx, c)
	if err != nil {
		return nil, err
	}
	results := make([]findings, len(endpoints))
	var group errgroup.Group
	group.SetLimit(concurrency)
	for i, e := range endpoints {
		group.Go(func() error {
			x := examination{findings: findings{subject: e.URL}, Endpoint: e, tokens: tokens, timeout: c.Probes.Timeout}
			x.run(ctx, logger)
			results[i] = x.findings
			return ctx.Err()
		})
	}
	err = group.Wait()
	all = append(all, sources...)
	for _, result := range results {
		all = append(all, result.list...)
	}
	return all, err
}

func tokenizerFindings(statuses []tokenpool.ModelStatus) []Finding {
	var f findings
	for _, s := range statuses {
		switch f.subject = s.Model; {
		case s.State == string(assets.Disabled) && !s.Required:
			f.add("tokenizer", Note, "%s: %s", s.State, s.Reason)
		case s.State != string(assets.Available):
			f.add("tokenizer", Fail, "%s: %s", s.State, s.Reason)
		case s.Reason != "":
			f.add("tokenizer", Note, "%s: %s", s.Path, s.Reason)
		default:
			f.add("tokenizer", OK, "%s, %s", s.Path, s.Fingerprint)
		}
	}
	return f.list
}

// discover lists the configured endpoints and those that the sources name now.
func discover(ctx context.Context, c *config.Config) ([]config.Endpoint, []Finding, error) {
	sources := c.Discovery.Sources()
	var named []discovery.Endpoint
	if sources.Etcd != nil {
		// A check must not put this node's engines into the shared fleet.
		etcd := *sources.Etcd
		named, etcd.Register, sources.Etcd = etcd.Register, nil, &etcd
	}
	d, err := discovery.New(discovery.Options{Normalize: config.NormalizeURL})
	if err != nil {
		return nil, nil, err
	}
	defer d.Close()
	if err := d.Configure(ctx, sources); err != nil {
		return nil, nil, err
	}
	var f findings
	for _, s := range d.Status() {
		if f.subject = s.Kind + " " + s.Name; s.Error != "" {
			f.add("discovery", Fail, "%s", s.Error)
		} else {
			f.add("discovery", OK, "%d endpoints", s.Endpoints)
		}
	}
	endpoints := slices.Clone(c.Endpoints)
	for _, e := range slices.Concat(d.View().Endpoints, named) {
		url, err := config.NormalizeURL(e.URL)
		if err == nil && !slices.ContainsFunc(endpoints, func(known config.Endpoint) bool { return known.URL == url }) {
			endpoints = append(endpoints, c.Discovered(url, e.Pool, e.Role))
		}
	}
	if len(endpoints) == 0 {
		f.subject = "fleet"
		f.add("discovery", Fail, "no endpoint is configured or discovered")
	}
	return endpoints, f.list, nil
}

// examination is the check of one endpoint.
type examination struct {
	findings
	config.Endpoint
	tokens  *tokenpool.Pool
	timeout time.Duration

	client    *probe.Client
	catalogue probe.Catalogue
}

func (x *examination) run(ctx context.Context, logger *slog.Logger) {
	address, _ := upstream.ParseAddress(x.URL)
	tlsConfig, err := x.TLS.Config(logger, address.Hostname())
	if err != nil {
		x.add("health", Fail, "%v", err)
		return
	}
	x.client = fleet.NewClient(address, x.APIKey.Value(), tlsConfig)
	defer x.client.Close()
	within := func(step func(context.Context)) {
		ctx, cancel := context.WithTimeout(ctx, x.timeout)
		defer cancel()
		step(ctx)
	}
	within(func(ctx context.Context) { x.catalogue, err = x.client.Models(ctx) })
	if err != nil && !probe.Answered(err) {
		x.add("health", Fail, "%v", err)
		return
	}
	within(x.health)
	x.models(err)
	within(x.metrics)
	within(func(ctx context.Context) { x.events(ctx, address.Hostname()) })
	for _, model := range fleet.Served(x.Models, x.catalogue) {
		if x.tokens.Fingerprint(model.ID) != "" {
			within(func(ctx context.Context) { x.agreement(ctx, model.ID) })
		}
	}
}

func (x *examination) health(ctx context.Context) {
	var err error
	for _, path := range fleet.HealthPaths(x.HealthPath, x.catalogue.Kind) {
		if err = x.client.Health(ctx, path); err == nil {
			x.add("health", OK, "%s answers (%s)", path, cmp.Or(x.catalogue.Kind, "an engine of unknown make"))
			return
		} else if !probe.Absent(err) {
			break
		}
	}
	x.add("health", Fail, "%v", err)
}

// models reports on the answer to /v1/models, which is also what shows whether the key is right.
func (x *examination) models(err error) {
	switch {
	case probe.Unauthorized(err) && x.APIKey == nil && len(x.Models) > 0:
		x.add("auth", Note, "the engine wants a key and none is configured, so clients must send it")
	case probe.Unauthorized(err):
		x.add("auth", Fail, "%v", err)
		return
	case err != nil:
	case x.APIKey != nil:
		x.add("auth", OK, "the configured key is accepted")
	default:
		x.add("auth", OK, "no key is needed")
	}
	var names []string
	for _, model := range fleet.Served(x.Models, x.catalogue) {
		switch {
		case model.Parent != "":
			names = append(names, fmt.Sprintf("%s (adapter on %s)", model.ID, model.Parent))
		case model.ContextTokens > 0:
			names = append(names, fmt.Sprintf("%s (%d tokens)", model.ID, model.ContextTokens))
		default:
			names = append(names, model.ID)
		}
	}
	switch {
	case len(names) > 0:
		x.add("models", OK, "%s", strings.Join(names, ", "))
	case probe.Absent(err):
		x.add("models", Note, "%v, so it is offered every model; set models for this endpoint", err)
	default:
		x.add("models", Fail, "%v", err)
	}
}

func (x *examination) metrics(ctx context.Context) {
	const without = "so only this balancer's own requests count as load"
	switch scrape, err := x.client.Metrics(ctx); {
	case err != nil:
		flag := map[probe.Kind]string{probe.SGLang: "; start it with --enable-metrics", probe.LlamaCpp: "; start it with --metrics"}
		x.add("metrics", Note, "%v, %s%s", err, without, flag[x.catalogue.Kind])
	case len(scrape.Ranks) == 0:
		x.add("metrics", Note, "no known load series, %s", without)
	default:
		detail := "load is reported"
		if len(scrape.Ranks) > 1 {
			detail += fmt.Sprintf(" for %d data-parallel ranks", len(scrape.Ranks))
		}
		if cache := cmp.Or(scrape.Ranks[0].CacheTokens, x.catalogue.CacheTokens); cache > 0 {
			detail += fmt.Sprintf(", with a cache of %d tokens", cache)
		}
		x.add("metrics", OK, "%s", detail)
	}
}

func (x *examination) events(ctx context.Context, host string) {
	switch {
	case x.KVEvents == nil:
		x.add("kv_events", Note, "not configured, so the cache is predicted from what was routed")
		return
	case x.KVEvents.Bind != "":
		x.add("kv_events", Note, "not tried: listening on %s would take the events from a running balancer", x.KVEvents.Bind)
		return
	}
	opts := x.KVEvents.Options(host)
	opts.Index = scheduler.NewEndpoint(x.URL, scheduler.EndpointOptions{}).Tokens()
	subscriber, err := kvevents.New(opts)
	if err != nil {
		x.add("kv_events", Fail, "%v", err)
		return
	}
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	first := subscriber.Status()
	running.Go(func() { subscriber.Run(ctx) })
	for subscriber.Status() == first && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	if subscriber.Connected() {
		x.add("kv_events", OK, "subscribed to %s", opts.Connect)
	} else {
		x.add("kv_events", Fail, "%s: %s", opts.Connect, subscriber.Status())
	}
}

func (x *examination) agreement(ctx context.Context, model string) {
	switch a := fleet.Compare(ctx, x.tokens, model, probe.Tokenizer{Client: x.client, Kind: x.catalogue.Kind}); a.Verdict {
	case api.VerdictAgrees:
		x.add("agreement", OK, "%s is tokenized the same here and there", model)
	case api.VerdictDiffers:
		x.add("agreement", Fail, "%s: %s", model, a.Detail)
	default:
		x.add("agreement", Note, "%s: %s", model, a.Detail)
	}
}
