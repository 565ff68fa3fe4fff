package proxy

import (
	"cmp"
	"crypto/sha256"
	"slices"

	"warmpath/l7/openai"
)

// view is a Snapshot arranged for lookups. It never changes.
type view struct {
	Settings
	members []*member
	models  map[string]*model
	// everyone offers each member, whatever the model.
	everyone []offer
	// unnamed takes a model that nobody lists. It is nil unless some engine lists none at all.
	unnamed *model
	keys    []hashedKey
}

type member struct {
	Member
	obstacles [openai.RouteCount]obstacle
	// base is the first model that is not an adapter.
	base string
	// llamaCpp marks an engine that answers 500 to faults of the client's, such as an image for a
	// text model. That status then says nothing of the engine.
	llamaCpp bool
}

// model is a name that clients can ask for, with the members that list it.
type model struct {
	Model
	offers []offer
}

// offer is one member's way to serve a model.
type offer struct {
	*member
	// contextTokens is 0 if unknown.
	contextTokens int
}

// usable reports whether the endpoint would take a request if its breaker were closed.
func (o offer) usable() bool { return o.Healthy && !o.Target.Closed() && !o.Target.stalled.Load() }

// weights is the model whose tokenizer and cache an adapter shares.
func (m *model) weights() string { return cmp.Or(m.Parent, m.ID) }

func newView(s *Snapshot) *view {
	v := &view{Settings: s.Settings.WithDefaults(), models: map[string]*model{}}
	for _, key := range v.APIKeys {
		v.keys = append(v.keys, hashedKey{key, sha256.Sum256([]byte(key.Secret))})
	}
	routes := openai.Routes()
	var takeAny []offer
	for _, given := range s.Members {
		m := &member{Member: given}
		if len(m.Pools) == 0 {
			m.Pools = []string{DefaultPool}
		}
		m.Protocol, m.BootstrapPort = cmp.Or(m.Protocol, ProtocolNIXL), cmp.Or(m.BootstrapPort, 8998)
		for i := range routes {
			m.obstacles[i] = m.documentedObstacle(&routes[i])
		}
		v.members = append(v.members, m)
		v.everyone = append(v.everyone, offer{m, v.addModels(m)})
		if len(m.Models) == 0 && m.Healthy {
			takeAny = append(takeAny, offer{member: m})
		}
	}
	for _, m := range v.models {
		if m.Parent == "" {
			m.offers = append(m.offers, takeAny...)
		}
	}
	if len(takeAny) > 0 {
		v.unnamed = &model{offers: takeAny}
	}
	return v
}

// addModels records a member's offers, and returns its base model's context length.
func (v *view) addModels(m *member) (contextTokens int) {
	for _, listed := range m.Models {
		m.llamaCpp = m.llamaCpp || listed.OwnedBy == "llamacpp"
		if listed.Parent == "" && m.base == "" {
			m.base, contextTokens = listed.ID, listed.ContextTokens
		}
		if parent := slices.IndexFunc(m.Models, func(p Model) bool { return p.ID == listed.Parent }); parent >= 0 {
			listed.ContextTokens = cmp.Or(listed.ContextTokens, m.Models[parent].ContextTokens)
		}
		known := v.models[listed.ID]
		if known == nil {
			known = &model{Model: listed}
			v.models[listed.ID] = known
		}
		if n := len(known.offers); n == 0 || known.offers[n-1].member != m {
			known.ContextTokens = max(known.ContextTokens, listed.ContextTokens)
			known.offers = append(known.offers, offer{m, listed.ContextTokens})
		}
	}
	return contextTokens
}

// serves reports whether some endpoint could take a request for the model now.
func (v *view) serves(name string) bool {
	m := cmp.Or(v.models[name], v.unnamed)
	return m != nil && slices.ContainsFunc(m.offers, offer.usable)
}
