package config

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"warmpath/bpf/steer"
	"warmpath/daemon/admin"
	"warmpath/scheduler"
)

// validator checks what the types can't, and reads the files that the configuration names.
type validator struct {
	*report
	getenv func(string) string
}

func (v *validator) validate(c *Config) {
	v.process(c)
	v.endpoints(c)
	v.discovery(c.Discovery.Sources())
	v.kubernetes(c.Discovery.Kubernetes)
	v.models(c)
	v.routing(c)
	v.clients(&c.Clients)
	v.proxies(c)
	v.tenants(c)
	v.limits(c)
	v.tracing(&c.Tracing)
	v.picker(c)
	v.peers(c)
}

func (v *validator) atMost(key string, value, limit int) {
	if value > limit {
		v.addf(key, "%d is over the limit of %d", value, limit)
	}
}

// filled refuses a security setting with nothing under it, which would silently leave the door open.
func (v *validator) filled(key string, empty bool) {
	if empty && v.lines[key] > 0 {
		v.addf(key, "is empty, which would turn it off; fill it in or remove the key")
	}
}

func (v *validator) process(c *Config) {
	if c.Listen != ListenOff {
		v.check("listen", checkListen(c.Listen))
	}
	if v.check("admin.listen", checkListen(c.Admin.Listen)) && !admin.IsLoopback(c.Admin.Listen) && c.Admin.Token == nil {
		v.addf("admin.listen", "%s is not loopback, so it needs a token; set admin.token to {file: PATH}", c.Admin.Listen)
	}
	if c.Listen == c.Admin.Listen && !strings.HasSuffix(c.Listen, ":0") {
		v.addf("admin.listen", "is the same as listen; give it a port of its own")
	}
	if v.secret("admin.token", c.Admin.Token, false) && c.Admin.Token.Value() == "" {
		v.warn("admin.token", "its file holds no key, so the admin API refuses everyone; add one and send SIGHUP")
	}
	v.filled("admin.token", c.Admin.Token == nil)
	if v.secret("admin.read_token", c.Admin.ReadToken, false) && c.Admin.Token == nil {
		v.addf("admin.read_token", "needs admin.token, without which anyone on this host may also change things")
	}
	if read := c.Admin.ReadToken.Value(); read != "" && read == c.Admin.Token.Value() {
		v.addf("admin.read_token", "is the same as admin.token, so it would not be read-only")
	}
	v.filled("admin.read_token", c.Admin.ReadToken == nil)
	for key, t := range map[string]*ServerTLS{"tls": c.TLS, "admin.tls": c.Admin.TLS} {
		_, err := t.Config(nil)
		v.check(key, err)
		v.filled(key, t == nil)
	}
	v.check("workers", checkRange(c.Workers, 1, steer.MaxWorkers))
	v.check("fast_path", oneOf(c.FastPath, string(steer.Auto), string(steer.On), string(steer.Off)))
	if c.KernelRelay && c.FastPath == string(steer.Off) {
		v.addf("kernel_relay", "needs the kernel path; set fast_path to auto or on")
	}
	v.check("policy", oneOf(c.Policy, string(scheduler.PolicyPrefix), string(scheduler.PolicyRoundRobin), string(scheduler.PolicyLeastLoad)))
	v.check("log.level", oneOf(c.Log.Level, "debug", "info", "warn", "error"))
	v.check("log.format", oneOf(c.Log.Format, "text", "json"))
	if trace := c.Log.TraceFile; trace == Stdout || trace != "" && trace == c.Log.AccessFile {
		v.addf("log.trace_file", "needs a file of its own, beside which its key is kept")
	}
}

func checkRange(value, low, high int) error {
	if value < low || value > high {
		return fmt.Errorf("%d is outside %d to %d", value, low, high)
	}
	return nil
}

func checkListen(address string) error {
	if _, err := strconv.ParseUint(address, 10, 16); err == nil {
		return fmt.Errorf("%s has no host; write 127.0.0.1:%[1]s for this machine alone, or 0.0.0.0:%[1]s for all", address)
	}
	if _, rest, isURL := strings.Cut(address, "://"); isURL {
		return fmt.Errorf("want a host and port, not a URL; write %s", strings.TrimRight(rest, "/"))
	}
	_, port, err := net.SplitHostPort(address)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return fmt.Errorf(`%q is not a host and port, such as 127.0.0.1:8080 or "[::1]:8080"`, address)
	}
	return nil
}

func (v *validator) clients(c *Clients) {
	v.filled("clients.api_keys", len(c.APIKeys) == 0)
	owners := map[string]int{}
	for i := range c.APIKeys {
		keys, key := &c.APIKeys[i], index("clients.api_keys", i)
		if keys.Priority != "" {
			v.check(key+".priority", oneOf(keys.Priority, "low", "normal", "high"))
		}
		if !v.secret(key, &keys.Secret, true) {
			continue
		}
		if len(*keys.values) == 0 {
			v.warn(key, "its file holds no key, so it admits no client")
		}
		for _, value := range *keys.values {
			if j, seen := owners[value]; seen && j != i {
				v.addf(key, "shares a key with clients.api_keys[%d]; a key can have only one tenant and priority", j)
				break
			}
			owners[value] = i
		}
	}
	if len(c.APIKeys) > 0 && len(owners) == 0 {
		v.warn("clients.api_keys", "no key is left, so every client is refused")
	}
	for i, origin := range c.CORSOrigins {
		// Browsers send an origin in lower case, without a slash.
		origin = strings.ToLower(strings.TrimRight(origin, "/"))
		if u, err := url.Parse(origin); origin != "*" && (err != nil || origin != u.Scheme+"://"+u.Host || strings.Contains(origin, "*")) {
			v.addf(index("clients.cors_origins", i), `%q is not an origin; write a scheme and host such as https://chat.example.com, or "*"`, origin)
		}
		c.CORSOrigins[i] = origin
	}
	headers := map[string]string{"session_header": c.SessionHeader, "tenant_header": c.TenantHeader, "priority_header": c.PriorityHeader}
	for _, key := range slices.Sorted(maps.Keys(headers)) {
		if headers[key] != "" {
			v.check("clients."+key, checkHeader(headers[key]))
		}
	}
}

func checkHeader(name string) error {
	if !httpguts.ValidHeaderFieldName(name) {
		return fmt.Errorf("%q is not a header name, such as X-Team", name)
	}
	return nil
}

func (v *validator) limits(c *Config) {
	if limits := c.EdgeLimits().WithDefaults(); limits.BufferedBytes < limits.BodyBytes {
		v.addf("limits.buffered_bytes", "is below limits.body_bytes, so the largest body could never be read; raise it")
	}
	for i, status := range c.Retries.Statuses {
		if status != 408 && status != 429 && status/100 != 5 {
			v.addf(index("retries.statuses", i), "%d is not an engine's failure; use 408, 429 or 500 to 599", status)
		}
	}
	if c.Breaker.MaxCooldown != 0 && c.Breaker.MaxCooldown < c.Breaker.Cooldown {
		v.addf("breaker.max_cooldown", "is below breaker.cooldown; raise it")
	}
	const shortest = 10 * time.Millisecond
	if v.lines["probes.metrics_interval"] > 0 && v.lines["probes.idle_metrics_interval"] == 0 {
		c.Probes.IdleMetricsInterval = max(c.Probes.MetricsInterval, shortest)
	}
	for key, interval := range map[string]time.Duration{
		"interval": c.Probes.Interval, "models_interval": c.Probes.ModelsInterval, "metrics_interval": c.Probes.MetricsInterval,
		"idle_metrics_interval": c.Probes.IdleMetricsInterval,
	} {
		if interval < shortest {
			v.check("probes."+key, errors.New("would flood the engines; use 10ms or more"))
		}
	}
}
