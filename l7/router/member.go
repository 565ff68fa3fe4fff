package router

import "warmpath/l7/dialect"

// Member is what is known of one endpoint. Once it is published, nothing in it may change.
type Member struct {
	Target *Target
	// Make says whose rules the engine follows, and Flags how this one was started.
	Make  dialect.Make
	Flags dialect.Flags
	// Healthy is the verdict of the probes. An unhealthy member should keep its last known models.
	// While one has none, a model that nobody lists gets 503 and not 404.
	Healthy bool
	// Drained closes the target to new requests.
	Drained bool
	// Models is what the endpoint serves. A healthy member that lists none takes any model.
	Models []Model
	// AnyModel offers it names that nobody lists, and the adapters that others list for its base model.
	AnyModel bool
	// Pools are the names by which rules reach it. Without any, it is in DefaultPool.
	Pools []string
	// APIKey, if set, replaces the client's credentials.
	APIKey string

	Role     Role
	Protocol Protocol
	// BootstrapPort is a SGLang prefill engine's. The default is 8998.
	BootstrapPort int

	// Mounted holds the paths in the endpoint's OpenAPI document, or nil if it has none.
	Mounted map[string]bool
	// Declared holds the operator's word on routes, by Route.Name.
	Declared map[string]Declaration

	// Distrusted holds the models for which the endpoint's tokenizer differs from ours.
	Distrusted map[string]bool
	// KVEvents is set when the endpoint's cache is followed by token ids, which makes exact ids
	// worth a call to an engine's /tokenize.
	KVEvents bool
	// CountsTokens is set when its health is told of progress whenever the engine's token
	// counters move. Only then can a response that is not streamed show a stall.
	CountsTokens bool
}

// DefaultPool is the pool of a member that names none.
const DefaultPool = "default"

// Model is one entry of an engine's /v1/models.
type Model struct {
	ID string
	// Parent is the base model of a LoRA adapter.
	Parent string
	// ContextTokens is max_model_len, or 0 if unknown. An adapter inherits its parent's.
	ContextTokens int
	Created       int64
}

// Role is the part of a generation that an endpoint performs.
type Role string

// The roles. The zero value does both parts.
const (
	RoleBoth    Role = ""
	RolePrefill Role = "prefill"
	RoleDecode  Role = "decode"
)

// Protocol is how a prefill endpoint hands its work to a decode endpoint.
type Protocol string

// The protocols. The zero value means ProtocolNIXL.
const (
	ProtocolNIXL   Protocol = "nixl"
	ProtocolSGLang Protocol = "sglang"
)

// Declaration is the operator's word on whether an endpoint serves a route. It overrides the
// OpenAPI document and anything learnt.
type Declaration struct {
	Serves bool
	// Reason is shown to a client whose request no endpoint can serve.
	Reason string
}
