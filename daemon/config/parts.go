package config

import (
	"log/slog"
	"maps"
	"slices"

	"warmpath/l7/edge"
	"warmpath/l7/router"
	"warmpath/scheduler"
	"warmpath/scheduler/rules"
)

// The router's names for values that the file can spell.
const (
	defaultPool    = router.DefaultPool
	protocolNIXL   = string(router.ProtocolNIXL)
	protocolSGLang = string(router.ProtocolSGLang)
)

// RouterSettings is the router's share of the configuration.
func (c *Config) RouterSettings() router.Settings {
	s := router.Settings{
		RequireKey:      len(c.Clients.APIKeys) > 0,
		CORSOrigins:     c.Clients.CORSOrigins,
		TrustedProxies:  c.Clients.trusted(),
		HideRouting:     c.Clients.HideRouting,
		AllowLongOutput: c.Clients.AllowLongOutput,
		Trace:           c.Log.TraceFile != "",
		Resume:          c.Streams.Resume,
		SessionHeader:   c.Clients.SessionHeader,
		TenantHeader:    c.Clients.TenantHeader,
		PriorityHeader:  c.Clients.PriorityHeader,
		IgnoresCaches:   c.SchedulerOptions().Policy != scheduler.PolicyPrefix,
		Models:          map[string]router.ModelPolicy{},
		Aliases:         map[string]rules.Alias{},
		Timeouts: router.Timeouts{
			Connect: c.Timeouts.Connect, FirstByte: c.Timeouts.FirstByte, Idle: c.Timeouts.Idle, Stall: c.Timeouts.Stall,
			StreamHead: c.Timeouts.StreamHead, Heartbeat: c.Timeouts.Heartbeat, KeepAlive: c.Timeouts.KeepAlive,
		},
		Retries: router.Retries{
			Attempts: c.Retries.Attempts, Statuses: c.Retries.Statuses, Ratio: c.Retries.Ratio, Burst: c.Retries.Burst,
		},
		Breaker: router.Breaker{
			Failures: c.Breaker.Failures, Cooldown: c.Breaker.Cooldown, MaxCooldown: c.Breaker.MaxCooldown, SlowStart: c.Breaker.SlowStart,
		},
		Learning: router.Learning{Failures: c.Learning.Failures, Expiry: c.Learning.Expiry},
	}
	s.Tenants, s.LowShare, s.Balancers = c.routerTenants(), c.Queue.LowPriorityShare, c.Scheduler.Balancers
	for _, keys := range c.Clients.APIKeys {
		for _, secret := range *keys.values {
			s.APIKeys = append(s.APIKeys, router.APIKey{Secret: secret, Tenant: keys.Tenant, Priority: keys.Priority})
		}
	}
	for name, sides := range c.Aliases {
		for _, model := range slices.Sorted(maps.Keys(sides)) {
			s.Aliases[name] = append(s.Aliases[name], rules.Side{Model: model, Weight: sides[model]})
		}
	}
	for name, m := range c.Models {
		s.Models[name] = router.ModelPolicy{Fallback: m.Fallback, WaitForEngine: m.WaitForEngine}
	}
	for _, r := range c.Rules {
		s.Rules = append(s.Rules, rules.Rule{
			Name: r.Name, Models: r.Models, Tenants: r.Tenants, MinTokens: r.MinTokens, MaxTokens: r.MaxTokens,
			Tools: r.Tools, Thinking: r.Thinking, Stream: r.Stream, Headers: r.Headers,
			Pool: r.Pool, Reject: r.Reject != "", Message: r.Reject,
		})
	}
	for _, text := range c.ExtraRoutes {
		if method, path, err := parseExtraRoute(text); err == nil {
			s.ExtraRoutes = append(s.ExtraRoutes, router.ExtraRoute{Method: method, Path: path})
		}
	}
	return s
}

// EdgeLimits is the client listener's share of the configuration.
func (c *Config) EdgeLimits() edge.Limits {
	l := c.Limits
	return edge.Limits{
		BodyBytes: l.BodyBytes, BufferedBytes: l.BufferedBytes, Connections: l.Connections, Shared: len(c.tenantNames()) > 1,
		HeadTimeout: l.HeadTimeout, BodyTimeout: l.BodyTimeout, IdleTimeout: l.IdleTimeout, WriteTimeout: l.WriteTimeout,
	}
}

// SchedulerOptions is the scheduler's share of the configuration.
func (c *Config) SchedulerOptions() scheduler.Options {
	limits := map[string]int{}
	for name, pool := range c.Pools {
		if pool.MaxRequests > 0 {
			limits[name] = pool.MaxRequests
		}
	}
	return scheduler.Options{
		Policy: scheduler.Policy(c.Policy), MaxHold: c.Scheduler.MaxHold, MaxCacheWait: c.Scheduler.MaxCacheWait, Balancers: c.Scheduler.Balancers,
		QueueSize: c.Queue.Size, QueueTimeout: c.Queue.Timeout, NeverShed: c.Queue.NeverShed, PoolLimits: limits,
		LowShare: c.Queue.LowPriorityShare,
	}
}

// Threshold is the lowest level that is logged.
func (l Log) Threshold() slog.Level {
	return map[string]slog.Level{"debug": slog.LevelDebug, "warn": slog.LevelWarn, "error": slog.LevelError}[l.Level]
}
