// Package config reads and checks the daemon's YAML file and flags.
//
// The yaml tags in this package are the public schema. Every section is a type of this package,
// which is converted for the part that takes it, so no change elsewhere can rename a key.
package config

import "time"

// Config is a whole, valid configuration. It is not changed after Load. A zero value that Load
// leaves stands for the default of the part that takes it.
type Config struct {
	Listen        string        `yaml:"listen"`
	TLS           *ServerTLS    `yaml:"tls"`
	Workers       int           `yaml:"workers"`
	FastPath      string        `yaml:"fast_path"`
	KernelRelay   bool          `yaml:"kernel_relay"`
	Policy        string        `yaml:"policy"`
	ShutdownDelay time.Duration `yaml:"shutdown_delay"`
	ShutdownGrace time.Duration `yaml:"shutdown_grace"`
	Admin         Admin         `yaml:"admin"`
	Log           Log           `yaml:"log"`
	Tracing       Tracing       `yaml:"tracing"`
	Picker        Picker        `yaml:"picker"`

	Endpoints        []Endpoint      `yaml:"endpoints"`
	EndpointDefaults EndpointOptions `yaml:"endpoint_defaults"`
	Discovery        Discovery       `yaml:"discovery"`
	Probes           Probes          `yaml:"probes"`

	Models    map[string]Model `yaml:"models"`
	Tokenizer Tokenizer        `yaml:"tokenizer"`
	Aliases   map[string]Alias `yaml:"aliases"`

	Pools       map[string]Pool `yaml:"pools"`
	Rules       []Rule          `yaml:"rules"`
	ExtraRoutes []string        `yaml:"extra_routes"`
	Scheduler   Scheduler       `yaml:"scheduler"`
	Queue       Queue           `yaml:"queue"`
	Peers       Peers           `yaml:"peers"`

	Clients  Clients           `yaml:"clients"`
	Tenants  map[string]Tenant `yaml:"tenants"`
	Limits   Limits            `yaml:"limits"`
	Timeouts Timeouts          `yaml:"timeouts"`
	Retries  Retries           `yaml:"retries"`
	Streams  Streams           `yaml:"streams"`
	Breaker  Breaker           `yaml:"breaker"`
	Learning Learning          `yaml:"learning"`

	warnings []Problem
	// blank is set if there is no file, or it holds only white space.
	blank bool
}

// ServerTLS is a listener's certificate.
type ServerTLS struct {
	CertFile Path `yaml:"cert_file"`
	KeyFile  Path `yaml:"key_file"`
}

// Admin is the admin listener.
type Admin struct {
	Listen    string     `yaml:"listen"`
	Token     *Secret    `yaml:"token"`
	ReadToken *Secret    `yaml:"read_token"`
	TLS       *ServerTLS `yaml:"tls"`
}

// Log says what is logged, and where the access log and the trace go.
type Log struct {
	Level  string `yaml:"level"`
	Format string `yaml:"format"`
	// AccessFile is a path, or Stdout.
	AccessFile Path `yaml:"access_file"`
	TraceFile  Path `yaml:"trace_file"`
}

// Stdout, in the place of a file to write, is standard output.
const Stdout Path = "-"

// Streams says what becomes of a stream whose engine fails.
type Streams struct {
	Resume bool `yaml:"resume"`
}

// Probes paces the questions to each engine.
type Probes struct {
	Interval        time.Duration `yaml:"interval"`
	Timeout         time.Duration `yaml:"timeout"`
	Failures        int           `yaml:"failures"`
	ModelsInterval  time.Duration `yaml:"models_interval"`
	MetricsInterval time.Duration `yaml:"metrics_interval"`
	// IdleMetricsInterval is for an engine that does no work.
	IdleMetricsInterval time.Duration `yaml:"idle_metrics_interval"`
}

// Model holds one model's tokenizer settings.
type Model struct {
	Tokenizer          Path           `yaml:"tokenizer"`
	Asset              string         `yaml:"asset"`
	Revision           string         `yaml:"revision"`
	Fingerprint        string         `yaml:"fingerprint"`
	ChatTemplate       Path           `yaml:"chat_template"`
	ContentFormat      string         `yaml:"content_format"`
	ChatTemplateKwargs map[string]any `yaml:"chat_template_kwargs"`
	Required           bool           `yaml:"required"`

	Fallback      []string      `yaml:"fallback"`
	WaitForEngine time.Duration `yaml:"wait_for_engine"`
}

// Tokenizer holds the budgets that all models share.
type Tokenizer struct {
	AssetRoots  []Path        `yaml:"asset_roots"`
	Budget      time.Duration `yaml:"budget"`
	QueueBytes  int           `yaml:"queue_bytes"`
	Threads     int           `yaml:"threads"`
	CPUs        []int         `yaml:"cpus"`
	Nice        int           `yaml:"nice"`
	CacheBytes  int           `yaml:"cache_bytes"`
	RemoteCalls int           `yaml:"remote_calls"`
	Accelerate  *bool         `yaml:"accelerate"`
}

// Alias maps the models behind another name to their weights.
type Alias map[string]float64

func (a *Alias) setShorthand(model string) error {
	*a = Alias{model: 1}
	return nil
}

// Pool limits a named set of endpoints.
type Pool struct {
	MaxRequests int `yaml:"max_requests"`
}

// Rule sends the requests that meet its conditions to Pool, or rejects them with the message in Reject.
type Rule struct {
	Name      string            `yaml:"name"`
	Models    []string          `yaml:"models"`
	Tenants   []string          `yaml:"tenants"`
	MinTokens int               `yaml:"min_tokens"`
	MaxTokens int               `yaml:"max_tokens"`
	Tools     *bool             `yaml:"tools"`
	Thinking  *bool             `yaml:"thinking"`
	Stream    *bool             `yaml:"stream"`
	Headers   map[string]string `yaml:"headers"`
	Pool      string            `yaml:"pool"`
	Reject    string            `yaml:"reject"`
}

// Scheduler tunes placement.
type Scheduler struct {
	MaxHold      time.Duration `yaml:"max_hold"`
	MaxCacheWait time.Duration `yaml:"max_cache_wait"`
	Balancers    int           `yaml:"balancers"`
}

// Queue bounds the requests that wait for room.
type Queue struct {
	Size             int           `yaml:"size"`
	Timeout          time.Duration `yaml:"timeout"`
	NeverShed        bool          `yaml:"never_shed"`
	LowPriorityShare float64       `yaml:"low_priority_share"`
}

// Clients says who may call, and what their headers mean.
type Clients struct {
	APIKeys         []ClientKeys `yaml:"api_keys"`
	CORSOrigins     []string     `yaml:"cors_origins"`
	HideRouting     bool         `yaml:"hide_routing"`
	AllowLongOutput bool         `yaml:"allow_long_output"`
	SessionHeader   string       `yaml:"session_header"`
	TenantHeader    string       `yaml:"tenant_header"`
	PriorityHeader  string       `yaml:"priority_header"`
	TrustedProxies  []string     `yaml:"trusted_proxies"`
	ProxyProtocol   bool         `yaml:"proxy_protocol"`
}

// ClientKeys is a file of keys that share a tenant and a priority.
type ClientKeys struct {
	Secret   `yaml:",inline"`
	Tenant   string `yaml:"tenant"`
	Priority string `yaml:"priority"`
}

// Limits bounds what clients can make the daemon hold, and for how long.
type Limits struct {
	BodyBytes     int           `yaml:"body_bytes"`
	BufferedBytes int           `yaml:"buffered_bytes"`
	Connections   int           `yaml:"connections"`
	HeadTimeout   time.Duration `yaml:"head_timeout"`
	BodyTimeout   time.Duration `yaml:"body_timeout"`
	IdleTimeout   time.Duration `yaml:"idle_timeout"`
	WriteTimeout  time.Duration `yaml:"write_timeout"`
}

// Timeouts bounds each wait for an engine.
type Timeouts struct {
	Connect    time.Duration `yaml:"connect"`
	FirstByte  time.Duration `yaml:"first_byte"`
	Idle       time.Duration `yaml:"idle"`
	Stall      time.Duration `yaml:"stall"`
	StreamHead time.Duration `yaml:"stream_head"`
	Heartbeat  time.Duration `yaml:"heartbeat"`
	KeepAlive  time.Duration `yaml:"keep_alive"`
}

// Retries says which failed requests go to another endpoint, and how many may.
type Retries struct {
	Attempts int     `yaml:"attempts"`
	Statuses []int   `yaml:"statuses"`
	Ratio    float64 `yaml:"ratio"`
	Burst    int     `yaml:"burst"`
}

// Breaker says when a failing endpoint is ejected, and how it comes back.
type Breaker struct {
	Failures    int           `yaml:"failures"`
	Cooldown    time.Duration `yaml:"cooldown"`
	MaxCooldown time.Duration `yaml:"max_cooldown"`
	SlowStart   time.Duration `yaml:"slow_start"`
}

// Learning says when an endpoint is judged not to serve a route, and for how long.
type Learning struct {
	Failures int           `yaml:"failures"`
	Expiry   time.Duration `yaml:"expiry"`
}
