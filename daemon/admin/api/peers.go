package api

// Peers is a balancer's part in scheduling as one. It is in Status only with peers.listen.
type Peers struct {
	// Address is the one that this balancer advertises.
	Address   string     `json:"address"`
	Elections []Election `json:"elections"`
	// Error is why the last known leaders are in use instead of current ones.
	Error string `json:"error,omitempty"`
	// Followers are connected to this balancer, as their leader or deputy. Guests counts their requests
	// that hold a place or wait here.
	Followers int `json:"followers"`
	Guests    int `json:"guests"`
	// Waiting counts this balancer's requests that wait at a leader.
	Waiting int `json:"waiting"`
	// This balancer's requests so far, by who placed them.
	PlacedByLeader      uint64 `json:"placed_by_leader"`
	PlacedAsLeader      uint64 `json:"placed_as_leader"`
	PlacedWithoutLeader uint64 `json:"placed_without_leader"`
}

// Election is who schedules a model, and those that share an engine or a limited pool with it.
type Election struct {
	Model  string   `json:"model"`
	Models []string `json:"models"`
	// Leader and Deputy are advertised addresses, or empty.
	Leader string `json:"leader"`
	Deputy string `json:"deputy"`
	// Leading is set if the leader is this very process.
	Leading bool `json:"leading"`
	// WithoutLeader is why the leader doesn't now place this balancer's requests: no_leader, unreachable
	// or slow. The balancer places them itself, unless DeputyStandsIn.
	WithoutLeader  string `json:"without_leader,omitempty"`
	DeputyStandsIn bool   `json:"deputy_stands_in,omitempty"`
	// Error is why the leader can't be reached.
	Error string `json:"error,omitempty"`
}
