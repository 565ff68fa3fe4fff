// Package api holds the admin listener's JSON documents, and a client for them.
package api

import (
	"time"

	"warmpath/daemon/kvevents"
)

// Endpoint states.
const (
	StateStarting  = "starting"  // not yet probed
	StateHealthy   = "healthy"   // takes requests
	StateUnhealthy = "unhealthy" // Reason says why not
	StateDraining  = "draining"  // closed to new requests, with some still open
	StateDrained   = "drained"   // closed to new requests, with none open
	StateRemoved   = "removed"   // only in the answer to its removal
)

// Endpoint is one engine, or one data-parallel rank of it: an item of GET /api/endpoints.
type Endpoint struct {
	// ID is the URL, followed by "#" and the rank where there are several.
	ID     string `json:"id"`
	URL    string `json:"url"`
	Rank   *int   `json:"rank,omitempty"`
	State  string `json:"state"`
	Reason string `json:"reason,omitempty"`
	// Source is who named the endpoint: config, api, file, dns or etcd.
	Source string `json:"source"`
	// Engine is vllm, sglang, llamacpp, ollama or tensorrt_llm, or empty when unknown.
	Engine   string   `json:"engine,omitempty"`
	Pool     string   `json:"pool,omitempty"`
	Role     string   `json:"role,omitempty"`
	Models   []string `json:"models"`
	Adapters []string `json:"adapters,omitempty"`
	// Inflight is this balancer's own count of open requests.
	Inflight int `json:"inflight"`
	// InflightElsewhere counts those of other balancers and of a predecessor, where they are known.
	InflightElsewhere int `json:"inflight_elsewhere"`
	// Unconfirmed counts the other balancers that have not confirmed this endpoint's drain through etcd.
	Unconfirmed int `json:"unconfirmed_balancers,omitempty"`
	// Load is the engine's own report, absent while there is no fresh one.
	Load        *Load `json:"load,omitempty"`
	CacheTokens int   `json:"cache_tokens,omitempty"`
	Restarts    int   `json:"restarts"`

	Requests uint64 `json:"requests"`
	Failures uint64 `json:"failures"`
	// HitRate is the share of prompt tokens that the engine reported as cached, absent while unknown.
	HitRate *float64 `json:"hit_rate,omitempty"`
	// TTFT is absent until a stream has had its first token.
	TTFT *Latency `json:"ttft,omitempty"`

	// KVEvents describes the subscription, and is empty without one.
	KVEvents string `json:"kv_events,omitempty"`
	// Tokenizers tells, by model, whether the local tokenizer agrees with this engine's.
	Tokenizers map[string]Agreement `json:"tokenizers,omitempty"`
}

// Picker is where the endpoint picker listens.
type Picker struct {
	Listen       string `json:"listen"`
	HealthListen string `json:"health_listen,omitempty"`
}

// Load is what an engine says of itself, other balancers' requests included.
type Load struct {
	Running int     `json:"running"`
	Waiting int     `json:"waiting"`
	KVUsage float64 `json:"kv_usage"`
}

// Latency summarises recent durations.
type Latency struct {
	P50Millis float64 `json:"p50_ms"`
	P90Millis float64 `json:"p90_ms"`
}

// Verdicts of comparing the local tokenizer with an engine's.
const (
	VerdictAgrees     = "agrees"
	VerdictDiffers    = "differs"
	VerdictUnverified = "unverified"
)

// Agreement is the outcome of that comparison.
type Agreement struct {
	Verdict string `json:"verdict"`
	// Detail names the first differing token, or why there was no comparison.
	Detail string `json:"detail,omitempty"`
}

// Tokenizer is one model's local tokenizer: an item of GET /api/tokenizers.
type Tokenizer struct {
	Model       string `json:"model"`
	State       string `json:"state"`
	Reason      string `json:"reason,omitempty"`
	Required    bool   `json:"required"`
	Path        string `json:"path,omitempty"`
	Asset       string `json:"asset,omitempty"`
	Revision    string `json:"revision,omitempty"`
	Fingerprint string `json:"fingerprint,omitempty"`
	// FastEncoder is loading, on, off, unsupported or mismatch. The last two have a reason.
	FastEncoder       string `json:"fast_encoder,omitempty"`
	FastEncoderReason string `json:"fast_encoder_reason,omitempty"`
	// Cuts names the kinds of place where long prompts are sliced.
	Cuts []string `json:"cuts,omitempty"`
	// Outcomes counts requests by how their tokenizing ended, each kind of fallback apart.
	Outcomes map[string]uint64 `json:"outcomes,omitempty"`
}

// Decision is where one recent request went, and how it fared.
type Decision struct {
	Time            time.Time `json:"time"`
	RequestID       string    `json:"request_id"`
	Model           string    `json:"model"`
	Endpoint        string    `json:"endpoint"`
	Affinity        string    `json:"affinity"`
	PromptTokens    int       `json:"prompt_tokens"`
	PredictedTokens int       `json:"predicted_cached_tokens"`
	// CachedTokens is the engine's own figure, absent when it gave none.
	CachedTokens *int    `json:"cached_tokens,omitempty"`
	TTFTMillis   float64 `json:"ttft_ms,omitempty"`
	Status       int     `json:"status"`

	// These are as in the access log.
	Conversation string  `json:"conversation,omitempty"`
	Reason       string  `json:"reason,omitempty"`
	BestTokens   int     `json:"best_cached_tokens"`
	BestEndpoint string  `json:"best_endpoint,omitempty"`
	FallbackFor  string  `json:"fallback_for,omitempty"`
	Rule         string  `json:"rule,omitempty"`
	Attempts     int     `json:"attempts"`
	QueueMillis  float64 `json:"queue_ms"`
	Error        string  `json:"error,omitempty"`
}

// Source is one place where endpoints are discovered.
type Source struct {
	Kind      string `json:"kind"`
	Name      string `json:"name"`
	Endpoints int    `json:"endpoints"`
	// Error is why the last known endpoints are in use instead of current ones.
	Error string `json:"error,omitempty"`
}

// FastPath tells whether the kernel programs run.
type FastPath struct {
	Steering bool `json:"steering"`
	Relay    bool `json:"relay"`
	// Reason is why steering is off.
	Reason string `json:"reason,omitempty"`
}

// Status is GET /api/status: all that the status page shows.
type Status struct {
	Version string    `json:"version"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	Listen  string    `json:"listen"`
	Picker  *Picker   `json:"picker,omitempty"`
	Policy  string    `json:"policy"`
	Ready   bool      `json:"ready"`
	// Reason is why the daemon isn't ready.
	Reason string `json:"reason,omitempty"`
	// ReloadError is why the latest reload was refused, and is empty after a good one.
	ReloadError string     `json:"reload_error,omitempty"`
	FastPath    FastPath   `json:"fast_path"`
	Endpoints   []Endpoint `json:"endpoints"`
	// Queued counts the requests that wait here for an endpoint.
	Queued int `json:"queued"`
	// CacheWaiting of those wait for room in a cache, and none would with CacheMissingTokens more of it.
	CacheWaiting       int `json:"cache_waiting"`
	CacheMissingTokens int `json:"cache_missing_tokens"`
	// Drained lists the drained URLs, those of absent endpoints too.
	Drained []string `json:"drained"`
	// Removed lists the URLs that are kept out although the configuration or discovery named them.
	Removed    []string    `json:"removed,omitempty"`
	Discovery  []Source    `json:"discovery"`
	Tokenizers []Tokenizer `json:"tokenizers"`
	// Peers is absent unless the balancers schedule as one.
	Peers *Peers `json:"peers,omitempty"`
	// Recent lists decisions, newest first.
	Recent []Decision `json:"recent"`
}

// Target is the body of POST /api/endpoints and of its drain, undrain and remove.
// Each answers with the Endpoints that it touched.
type Target struct {
	// URL names an endpoint. For drain and undrain it may be a host alone, meaning every endpoint there.
	URL string `json:"url"`
	// Move has a drain continue the open streams elsewhere.
	Move bool `json:"move,omitempty"`
	// The rest applies when adding.
	Pool     string          `json:"pool,omitempty"`
	Role     string          `json:"role,omitempty"`
	KVEvents kvevents.Source `json:"kv_events,omitzero"`
}

// Error is a refusal by the admin listener, which sends it as {"error": ...}.
type Error struct {
	Status  int     `json:"-"`
	Message string  `json:"message"`
	Type    string  `json:"type"`
	Param   *string `json:"param"`
	Code    string  `json:"code"`
}

func (e *Error) Error() string { return e.Message }
