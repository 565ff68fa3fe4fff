package config

import (
	"maps"
	"slices"
	"strings"

	"warmpath/l7/router"
)

// Tenant is the policy for the keys that clients.api_keys gives one name.
type Tenant struct {
	Models            []string `yaml:"models"`
	MaxRequests       int      `yaml:"max_requests"`
	RequestsPerMinute int      `yaml:"requests_per_minute"`
	TokensPerMinute   int      `yaml:"tokens_per_minute"`
	Isolate           bool     `yaml:"isolate"`
	Secret            *Secret  `yaml:"secret"`
}

// tenantNames lists the tenants that have keys. The keys without one count as the tenant "".
func (c *Config) tenantNames() []string {
	var names []string
	for _, keys := range c.Clients.APIKeys {
		names = append(names, keys.Tenant)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (c *Config) routerTenants() map[string]router.Tenant {
	tenants := map[string]router.Tenant{}
	for name, t := range c.Tenants {
		tenant := router.Tenant{
			Models: t.Models, MaxRequests: t.MaxRequests, RequestsPerMinute: t.RequestsPerMinute, TokensPerMinute: t.TokensPerMinute,
			Isolate: t.Isolate,
		}
		if t.Secret != nil {
			tenant.Secrets = *t.Secret.values
		}
		tenants[name] = tenant
	}
	return tenants
}

func (v *validator) tenants(c *Config) {
	names := c.tenantNames()
	if limits := c.EdgeLimits().WithDefaults(); len(names) > 1 && limits.BufferedBytes < 3*limits.BodyBytes {
		v.warn("limits.buffered_bytes", "is below three times limits.body_bytes, so one tenant's largest request can leave the others no room")
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name == "" })
	// A misspelt name would leave a tenant without its limits.
	hasKeys := func(key, name string) {
		if len(names) == 0 {
			v.addf(key, "policy follows the key, and no key has a tenant; add {file: PATH, tenant: %s} to clients.api_keys", name)
		} else if err := oneOf(name, names...); err != nil {
			v.addf(key, "%v (a tenant is named in clients.api_keys, and never by a header)", err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Tenants)) {
		hasKeys("tenants."+name, name)
		v.tenant("tenants."+name, c.Tenants[name])
	}
	for i, rule := range c.Rules {
		key := index("rules", i) + ".tenants"
		if len(rule.Tenants) == 0 && v.lines[key] > 0 {
			v.addf(key, "is empty, which would match every tenant; fill it in or remove the key")
		}
		for _, name := range rule.Tenants {
			hasKeys(key, name)
		}
	}
	if share := c.Queue.LowPriorityShare; share > 1 {
		v.addf("queue.low_priority_share", "%v is more than all; write a share such as 0.75", share)
	}
}

func (v *validator) tenant(key string, t Tenant) {
	v.filled(key+".models", len(t.Models) == 0)
	for _, model := range t.Models {
		if model == "" || strings.Contains(strings.TrimSuffix(model, "*"), "*") {
			v.addf(key+".models", "%q is not the name of a model or an alias; a * may stand only at its end", model)
		}
	}
	v.filled(key+".secret", t.Secret == nil)
	switch {
	case !v.secret(key+".secret", t.Secret, true):
	case !t.Isolate:
		v.addf(key+".secret", "is used only with isolate: true")
	case t.Secret.Value() == "":
		v.addf(key+".secret", "its file holds no key; add one")
	}
}
