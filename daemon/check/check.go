// Package check probes every endpoint of a configuration once, without serving.
package check

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/assets"
	"warmpath/daemon/config"
	"warmpath/daemon/discovery"
	"warmpath/daemon/membership"
	"warmpath/tokenpool"
)

// Levels of a Finding.
const (
	OK   = "ok"
	Note = "note" // it works, but could work better
	Fail = "fail"
)

// Finding is one thing that was looked at.
type Finding struct {
	// Subject is an endpoint's URL, a model, a discovery source or a key of the configuration.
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
	configured := tokens.Status()
	all := tokenizerFindings(configured)

	wanted, sources, err := discover(ctx, c)
	if err != nil {
		return nil, err
	}
	engines, err := inspect(ctx, c, wanted, tokens)
	if err != nil {
		return nil, err
	}
	all = slices.Concat(all, sourceFindings(engines, configured, tokens), sources)
	for _, engine := range engines {
		all = append(all, engineFindings(engine)...)
	}
	return append(all, nameFindings(c, engines)...), nil
}

func tokenizerFindings(statuses []tokenpool.ModelStatus) []Finding {
	var f findings
	for _, s := range statuses {
		f.subject = s.Model
		switch {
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
func discover(ctx context.Context, c *config.Config) (membership.Change, []Finding, error) {
	sources := c.Discovery.Sources()
	var named []discovery.Endpoint
	if sources.Etcd != nil {
		// A check must not put this node's engines into the shared fleet.
		etcd := *sources.Etcd
		named, etcd.Register, sources.Etcd = etcd.Register, nil, &etcd
	}
	d, err := discovery.New(discovery.Options{Normalize: config.NormalizeURL})
	if err != nil {
		return membership.Change{}, nil, err
	}
	defer d.Close()
	if err := d.Configure(ctx, sources); err != nil {
		return membership.Change{}, nil, err
	}
	var f findings
	for _, s := range d.Status() {
		f.subject = s.Kind + " " + s.Name
		if s.Error != "" {
			f.add("discovery", Fail, "%s", s.Error)
		} else {
			f.add("discovery", OK, "%d endpoints", s.Endpoints)
		}
	}
	view := discovery.View{Endpoints: slices.Clone(d.View().Endpoints)}
	for _, e := range named {
		e.URL, err = config.NormalizeURL(e.URL)
		if err == nil {
			view.Endpoints = append(view.Endpoints, e)
		}
	}
	wanted := membership.Sources{Config: c, Discovered: view}.Wanted().Since(membership.Wanted{})
	if len(wanted.Endpoints) == 0 {
		f.subject = "fleet"
		f.add("discovery", Fail, "no endpoint is configured or discovered")
	}
	return wanted, f.list, nil
}
