// Package config reads and checks the daemon's YAML file and flags.
//
// A key is its field's name in snake case, so the names below, and those in the option
// structs of other packages that serve as sections, are public.
package config

import (
	"time"

	"warmpath/daemon/discovery"
	"warmpath/guards/breaker"
	"warmpath/l7/edge"
	"warmpath/l7/proxy"
)

// Config is a whole, valid configuration. It is not changed after Load. A zero value that Load
// leaves stands for the default of the part that takes it.
type Config struct {
	Listen        string
	TLS           *ServerTLS
	Workers       int
	FastPath      string
	KernelRelay   bool
	Policy        string
	ShutdownGrace time.Duration
	Admin         Admin
	Log           Log

	Endpoints        []Endpoint
	EndpointDefaults EndpointOptions
	Discovery        discovery.Config
	Probes           Probes

	Models    map[string]Model
	Tokenizer Tokenizer
	Aliases   map[string]Alias

	Pools       map[string]Pool
	Rules       []Rule
	ExtraRoutes []string
	Scheduler   Scheduler
	Queue       Queue

	Clients  Clients
	Limits   edge.Limits
	Timeouts proxy.Timeouts
	Retries  proxy.Retries
	Breaker  breaker.Options
	Learning proxy.Learning
}

// ServerTLS is a listener's certificate.
type ServerTLS struct{ CertFile, KeyFile Path }

// Admin is the admin listener.
type Admin struct {
	Listen string
	Token  *Secret
	TLS    *ServerTLS
}

// Log says what is logged, and where the access log goes.
type Log struct {
	Level, Format string
	// AccessFile is a path, or Stdout.
	AccessFile Path
}

// Stdout, in the place of a file to write, is standard output.
const Stdout Path = "-"

// Probes paces the questions to each engine.
type Probes struct {
	Interval, Timeout time.Duration
	Failures          int
	ModelsInterval    time.Duration
	MetricsInterval   time.Duration
}

// Model holds one model's tokenizer settings.
type Model struct {
	Tokenizer                    Path
	Asset, Revision, Fingerprint string
	ChatTemplate                 Path
	ContentFormat                string
	ChatTemplateKwargs           map[string]any
	Required                     bool
}

// Tokenizer holds the budgets that all models share.
type Tokenizer struct {
	AssetRoots  []Path
	Budget      time.Duration
	QueueBytes  int
	Threads     int
	CPUs        []int `yaml:"cpus"`
	Nice        int
	CacheBytes  int
	RemoteCalls int
}

// Alias maps the models behind another name to their weights.
type Alias map[string]float64

func (a *Alias) setShorthand(model string) error {
	*a = Alias{model: 1}
	return nil
}

// Pool limits a named set of endpoints.
type Pool struct{ MaxRequests int }

// Rule sends the requests that meet its conditions to Pool, or rejects them with the message in Reject.
type Rule struct {
	Name                    string
	Models                  []string
	MinTokens, MaxTokens    int
	Tools, Thinking, Stream *bool
	Headers                 map[string]string
	Pool, Reject            string
}

// Scheduler tunes placement.
type Scheduler struct {
	MaxHold   time.Duration
	Balancers int
}

// Queue bounds the requests that wait for room.
type Queue struct {
	Size      int
	Timeout   time.Duration
	NeverShed bool
}

// Clients says who may call, and what their headers mean.
type Clients struct {
	APIKeys                                     []ClientKeys
	CORSOrigins                                 []string
	HideRouting, AllowLongOutput                bool
	SessionHeader, TenantHeader, PriorityHeader string
}

// ClientKeys is a file of keys that share a tenant and a priority.
type ClientKeys struct {
	Secret
	Tenant, Priority string
}
