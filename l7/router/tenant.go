package router

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"warmpath/guards/quota"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/scheduler/rules"
)

// Tenant is the policy for the keys that share a name. The zero value restricts nothing.
type Tenant struct {
	// Models, if there are any, are the only models, adapters and aliases that it may use and see. A name
	// that ends in a star stands for all that begin so.
	Models []string
	// These are for all balancers together. Zero is no limit.
	MaxRequests, RequestsPerMinute, TokensPerMinute int
	// Isolate gives it a cache salt and stored responses of its own, which are derived from the first
	// of Secrets, or else of its keys.
	Isolate bool
	Secrets []string
}

// tenant is a Tenant ready for requests. A nil one, which is that of a request without a key, may use any model.
type tenant struct {
	Tenant
	name    string
	account *quota.Account
	// behindAliases are the models that it may use only through an alias.
	behindAliases []string
	// isolation is nil unless Isolate is set.
	isolation *isolation
}

// addTenants makes a tenant of each name that has a key, and gives the ledger their limits.
func (p *policy) addTenants(ledger *quota.Ledger) {
	limits, keys := map[string]quota.Limits{}, map[string][]string{}
	for _, key := range p.APIKeys {
		t := p.Tenants[key.Tenant]
		limits[key.Tenant] = quota.Limits{
			OpenRequests: t.MaxRequests, RequestsPerMinute: t.RequestsPerMinute, TokensPerMinute: t.TokensPerMinute, LowShare: p.LowShare,
		}
		keys[key.Tenant] = append(keys[key.Tenant], key.Secret)
	}
	ledger.Configure(limits, p.Balancers)
	p.tenants = map[string]*tenant{}
	for name := range keys {
		t := &tenant{Tenant: p.Tenants[name], name: name, account: ledger.Account(name)}
		for alias := range p.Aliases {
			for _, side := range p.Aliases[alias] {
				if t.restricted() && t.lists(alias) && side.FallbackFor == "" {
					t.behindAliases = append(t.behindAliases, side.Model)
				}
			}
		}
		if t.Isolate {
			if t.Secrets == nil {
				t.Secrets = keys[name]
			}
			t.isolation, p.isolates = newIsolation(name, t.Secrets), true
		}
		p.tenants[name] = t
	}
}

// Tenant is the name that the request's key has, or empty. Unlike Decision.Tenant, it never comes from a client.
func (a *Access) Tenant() string {
	if a.tenant == nil {
		return ""
	}
	return a.tenant.name
}

// Holdings are those of the tenant whose key a head has, or nil.
func (r *Router) Holdings(head *http1.Request) *quota.Holdings {
	v := r.view.Load()
	if key := v.findKey(head.Header); key != nil {
		return &v.tenants[key.Tenant].account.Holdings
	}
	return nil
}

// holdings are the request's tenant's, or nil if there is no other tenant to leave room for.
func (a *Access) holdings() *quota.Holdings {
	if a.tenant == nil || len(a.view.tenants) < 2 {
		return nil
	}
	return &a.tenant.account.Holdings
}

// claimedTenant is the name that a header or a gateway gives a request whose key has none. It can't be
// that of a key, whose turns in the queue and whose lines in the log it would share.
func (p *Plan) claimedTenant() string {
	claimed := p.header(p.view.TenantHeader)
	name := string(claimed[:min(len(claimed), maxTenantBytes)])
	if g := p.request.Gateway; g != nil {
		name = cmp.Or(g.Tenant[:min(len(g.Tenant), maxTenantBytes)], name)
	}
	if name != "" && p.view.tenants[name] != nil {
		return ""
	}
	return name
}

func (t *tenant) restricted() bool { return t != nil && len(t.Models) > 0 }

// lists reports whether the tenant may ask for a model or an alias by that name.
func (t *tenant) lists(name string) bool {
	return !t.restricted() || slices.ContainsFunc(t.Models, func(listed string) bool {
		return listed == name || isPattern(listed) && strings.HasPrefix(name, strings.TrimSuffix(listed, "*"))
	})
}

// mayUse is lists for a model that may have another spelling on its engines.
func (t *tenant) mayUse(v *view, name string) bool {
	if t.lists(name) {
		return true
	}
	m := v.model(name)
	return m != nil && m.ID != "" && (t.lists(m.ID) || slices.ContainsFunc(t.Models, func(listed string) bool { return v.model(listed) == m }))
}

// sidesOf returns what of an alias the tenant may use, or nil. Listing an alias allows the models that
// it names, but not their fallbacks. Any other side must be listed itself.
func (t *tenant) sidesOf(v *view, name string, alias rules.Alias) rules.Alias {
	if !t.restricted() {
		return alias
	}
	var sides rules.Alias
	// A pattern must be listed as such, or it would catch a listed model while that has no engine.
	listed, own := t.lists(v.aliasName(name)), false
	for _, side := range alias {
		if listed && side.FallbackFor == "" || t.mayUse(v, side.Model) {
			sides, own = append(sides, side), own || side.FallbackFor == ""
		}
	}
	if !own {
		return nil
	}
	return sides
}

// mayAskFor reports whether a name leads to something that the tenant may use.
func (t *tenant) mayAskFor(v *view, name string) bool {
	if !t.restricted() {
		return true
	}
	if alias := v.alias(name); alias != nil {
		return t.sidesOf(v, name, alias) != nil
	}
	return t.mayUse(v, name)
}

// mayBeGiven reports whether a request that names no model may be served by that one.
func (t *tenant) mayBeGiven(model string) bool {
	return t.lists(model) || slices.Contains(t.behindAliases, model)
}

// mayReach is mayBeGiven for whatever a member serves by default.
func (t *tenant) mayReach(m *member) bool {
	return !t.restricted() || slices.ContainsFunc(m.Models, func(listed Model) bool { return listed.Parent == "" && t.mayBeGiven(listed.ID) })
}

// cards lists the models that the tenant can see. An adapter doesn't name a parent that it can't.
func (t *tenant) cards(v *view) []card {
	if !t.restricted() {
		return v.cards()
	}
	seen := []card{}
	for _, c := range v.cards() {
		if c.Parent != nil && !t.lists(*c.Parent) {
			c.Parent = nil
		}
		if t.mayAskFor(v, c.ID) {
			seen = append(seen, c)
		}
	}
	return seen
}

// errNotServed is the answer both for a model that doesn't exist and for one that the tenant may not use.
func (t *tenant) errNotServed(v *view, name string) *openai.Error {
	return openai.Errorf(http.StatusNotFound, "model_not_found",
		"the model %.200q is not served here; available: %s", name, available(t.cards(v))).About("model")
}

// confine closes the ways to a model that go around its name: an adapter's path, and naming none.
// named is the choice before followAdapterPath.
func (p *Plan) confine(c *choice, named string) *openai.Error {
	t, v := p.request.Access.tenant, p.view
	if !t.restricted() {
		return nil
	}
	for _, names := range [...][]string{{p.decoded.Adapter, c.name}, p.decoded.Adapters()} {
		for _, name := range names {
			if name != "" && name != named && !t.lists(name) {
				return t.errNotServed(v, name)
			}
		}
	}
	switch {
	// What an engine has stored is guarded by isolation, and reading it runs no model.
	case c.name != "" || p.Route.Is(openai.NamesResponse|openai.NamesJob):
		return nil
	case c.owner == nil:
		if c.model = v.offer(t.mayReach); c.model.offers != nil {
			return nil
		}
		if v.unreached() > 0 {
			return errNoEndpoint("no endpoint is known to serve a model that this key may use")
		}
	case t.mayReach(c.owner):
		return nil
	}
	return openai.Errorf(http.StatusNotFound, "model_not_found",
		"the request names no model, and none that this key may use can serve it; available: %s", available(t.cards(v))).About("model")
}
