package router

import (
	"cmp"
	"crypto/sha256"
	"math"
	"slices"
	"sync"

	"warmpath/guards/health"
	"warmpath/guards/quota"
	"warmpath/l7/dialect"
	"warmpath/l7/openai"
)

// A view is the settings and the fleet at one moment. It never changes.
//
// Views share the members that are the same in both, and index a model only when it is first asked
// for. So a change to one engine costs nothing for the models and adapters of the others.
type view struct {
	*policy
	// members are in order of id, which all balancers share.
	members []*member
	// models holds a *model for each listed name that has been looked up.
	models sync.Map
	// anyModel offers every member. unlisted offers those that list no model and so take any,
	// and unknown those that take a name which nobody lists.
	anyModel, unlisted, unknown func() *model
	cards                       func() []card
	// superseded is closed once a newer view is in force.
	superseded chan struct{}
}

// policy is Settings with their defaults, and their keys ready to compare.
type policy struct {
	Settings
	keys map[[sha256.Size]byte]*APIKey
	// tenants has one for each name that has a key. isolates is set if any is isolated.
	tenants  map[string]*tenant
	isolates bool
	// patterns are the aliases that end in a star, longest first.
	patterns []string
}

func newPolicy(s Settings, ledger *quota.Ledger) *policy {
	p := &policy{Settings: s.WithDefaults(), keys: map[[sha256.Size]byte]*APIKey{}}
	p.Aliases = withFallbacks(s.Aliases, s.Models)
	for _, key := range s.APIKeys {
		p.keys[sha256.Sum256([]byte(key.Secret))] = &key
	}
	p.addTenants(ledger)
	for name := range s.Aliases {
		if isPattern(name) {
			p.patterns = append(p.patterns, name)
		}
	}
	slices.SortFunc(p.patterns, func(a, b string) int { return len(b) - len(a) })
	return p
}

func newView(p *policy, members []*member) *view {
	v := &view{policy: p, members: members, superseded: make(chan struct{})}
	v.anyModel = sync.OnceValue(func() *model { return v.offer(func(*member) bool { return true }) })
	v.unlisted = sync.OnceValue(func() *model { return v.offer((*member).takesAnyModel) })
	v.unknown = sync.OnceValue(func() *model {
		found := v.offer(func(m *member) bool { return m.takesAnyModel() || m.AnyModel })
		for i := range found.offers {
			found.offers[i].contextTokens = 0
		}
		return found.summarize()
	})
	v.cards = sync.OnceValue(v.listCards)
	return v
}

func (v *view) offer(passes func(*member) bool) *model {
	all := new(model)
	for _, m := range v.members {
		if passes(m) {
			all.offers = append(all.offers, offer{m, m.listed[m.base].ContextTokens})
		}
	}
	return all.summarize()
}

// model returns nil for a name that no member would take. Its ID is empty if none lists the name.
func (v *view) model(name string) *model {
	if known, ok := v.models.Load(name); ok {
		return known.(*model)
	}
	found := new(model)
	for _, m := range v.members {
		listed, ok := m.listed[name]
		if !ok {
			continue
		}
		if found.offers == nil {
			found.Model = listed
		}
		found.ContextTokens = max(found.ContextTokens, listed.ContextTokens)
		found.offers = append(found.offers, offer{m, listed.ContextTokens})
	}
	if found.offers == nil {
		return v.unlistedModel(name)
	}
	if found.Parent == "" {
		found.offers = append(found.offers, v.unlisted().offers...)
	} else {
		loaders := v.offer(func(m *member) bool { return m.AnyModel && m.lists(found.Parent) && !m.lists(name) })
		found.offers = append(found.offers, loaders.offers...)
	}
	v.models.Store(found.ID, found.summarize())
	return found
}

// unreached counts the members that may yet turn out to serve anything.
func (v *view) unreached() (n int) {
	for _, m := range v.members {
		if !m.Healthy && !m.Drained && len(m.Models) == 0 {
			n++
		}
	}
	return n
}

// member is a Member arranged for lookups.
type member struct {
	Member
	dialect   *dialect.Dialect
	obstacles [openai.RouteCount]obstacle
	// listed holds Models by name, each adapter with its parent's context length.
	listed map[string]Model
	// folded maps the dialect's form of each name to the listed one. It is nil if names are exact.
	folded map[string]string
	// base is the first model that is not an adapter.
	base string
}

// newMember takes the member that it replaces, or nil.
func newMember(given Member, old *member) *member {
	m := &member{Member: given, dialect: given.Make.Dialect()}
	if len(m.Pools) == 0 {
		m.Pools = []string{DefaultPool}
	}
	m.Protocol, m.BootstrapPort = cmp.Or(m.Protocol, ProtocolNIXL), cmp.Or(m.BootstrapPort, 8998)
	for i, route := range openai.Routes() {
		m.obstacles[i] = m.findObstacle(&route)
	}
	m.folded = m.foldNames()
	if old != nil && slices.Equal(m.Models, old.Models) {
		m.listed, m.base = old.listed, old.base
		return m
	}
	m.listed = make(map[string]Model, len(m.Models))
	for _, listed := range slices.Backward(m.Models) {
		m.listed[listed.ID] = listed
		if listed.Parent == "" {
			m.base = listed.ID
		}
	}
	for name, listed := range m.listed {
		if listed.Parent != "" && listed.ContextTokens == 0 {
			listed.ContextTokens = m.listed[listed.Parent].ContextTokens
			m.listed[name] = listed
		}
	}
	return m
}

func (m *member) status() health.Status { return m.Target.Health().Status() }

func (m *member) takesAnyModel() bool { return m.Healthy && len(m.Models) == 0 }

func (m *member) lists(name string) bool {
	_, ok := m.listed[name]
	return ok
}

// model is a name that clients can ask for, with the members that serve it.
type model struct {
	Model
	offers []offer
	// unlistedAdapter is the name of an adapter of Parent that no member lists.
	unlistedAdapter string

	// These sum the offers up, which spares most requests a pass over them for each filter.
	pool             string
	shortestContext  int
	obstructed       [openai.RouteCount]bool
	halves, kvEvents bool
}

func (m *model) summarize() *model {
	m.shortestContext = math.MaxInt
	for _, o := range m.offers {
		m.shortestContext = min(m.shortestContext, o.room())
		m.halves, m.kvEvents = m.halves || o.Role != RoleBoth, m.kvEvents || o.KVEvents
		for route, obstacle := range o.obstacles {
			m.obstructed[route] = m.obstructed[route] || obstacle != noObstacle
		}
	}
	if len(m.offers) > 0 {
		m.pool = sharedPool(m.offers)
	}
	return m
}

// weights is the model whose tokenizer and cache an adapter shares.
func (m *model) weights() string { return cmp.Or(m.Parent, m.ID) }

// offer is one member's way to serve a model.
type offer struct {
	*member
	// contextTokens is 0 if unknown.
	contextTokens int
}
