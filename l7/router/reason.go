package router

import "warmpath/scheduler"

// A PlacementReason is, in one word, why an attempt went to its endpoint.
type PlacementReason string

// The reasons, of which the first that applies is given.
const (
	ReasonOwner    PlacementReason = "owner"
	ReasonTrial    PlacementReason = "trial"
	ReasonOnly     PlacementReason = "only_endpoint"
	ReasonPolicy   PlacementReason = "policy"
	ReasonSession  PlacementReason = "session"
	ReasonLoad     PlacementReason = "load"
	ReasonCache    PlacementReason = "cache"
	ReasonUncached PlacementReason = "uncached"
)

// Sentence completes "it went there because".
func (r PlacementReason) Sentence() string {
	return map[PlacementReason]string{
		ReasonOwner:    "that endpoint holds the stored response or job that the request names",
		ReasonTrial:    "that endpoint was due for a trial",
		ReasonOnly:     "no other endpoint could take it",
		ReasonPolicy:   "the policy, or the route, goes by turns or by load alone",
		ReasonSession:  "its session hashes to that endpoint",
		ReasonLoad:     "the endpoint with more of its prompt was too busy or full, or had had its share of new conversations",
		ReasonCache:    "no endpoint had more of its prompt cached",
		ReasonUncached: "its prompt was cached nowhere, and that endpoint was the cheapest",
	}[r]
}

func (p *Plan) reasonFor(t *scheduler.Ticket) PlacementReason {
	switch {
	case p.choice.owner != nil:
		return ReasonOwner
	case t.Trial:
		return ReasonTrial
	case len(p.candidates.offers) == 1:
		return ReasonOnly
	case p.view.IgnoresCaches || p.ask.ByLoad || p.ask.Unlimited:
		return ReasonPolicy
	case t.Affinity == scheduler.AffinitySession:
		return ReasonSession
	case t.BestTokens > t.PredictedTokens:
		return ReasonLoad
	case t.PredictedTokens > 0:
		return ReasonCache
	}
	return ReasonUncached
}
