package config

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"
	"unicode"

	"warmpath/daemon/certs"
	"warmpath/daemon/fleet/probe"
	"warmpath/daemon/kvevents"
	"warmpath/l7/openai"
	"warmpath/l7/upstream"
)

// Endpoint is one engine. After Load its URL is canonical, and its options include the defaults.
type Endpoint struct {
	URL             string `yaml:"url"`
	EndpointOptions `yaml:",inline"`
}

func (e *Endpoint) setShorthand(url string) error {
	e.URL = url
	return nil
}

// EndpointOptions is what the operator can say about an engine.
type EndpointOptions struct {
	Pool          []string `yaml:"pool"`
	Role          string   `yaml:"role"`
	Protocol      string   `yaml:"protocol"`
	BootstrapPort int      `yaml:"bootstrap_port"`
	MaxRequests   int      `yaml:"max_requests"`
	// AnyModel sends it names that no engine lists, for an engine that loads models on demand.
	AnyModel bool `yaml:"any_model"`

	// These three replace what the engine says of itself.
	Models      []string `yaml:"models"`
	CacheTokens int      `yaml:"cache_tokens"`
	Ranks       int      `yaml:"ranks"`

	HealthPath string           `yaml:"health_path"`
	APIKey     *Secret          `yaml:"api_key"`
	TLS        *ClientTLS       `yaml:"tls"`
	KVEvents   *KVEvents        `yaml:"kv_events"`
	Routes     map[string]Route `yaml:"routes"`
}

// ClientTLS says how to trust an engine, and how to prove oneself to it.
type ClientTLS struct {
	CAFile             Path   `yaml:"ca_file"`
	CertFile           Path   `yaml:"cert_file"`
	KeyFile            Path   `yaml:"key_file"`
	ServerName         string `yaml:"server_name"`
	InsecureSkipVerify bool   `yaml:"insecure_skip_verify"`
}

// Config returns the TLS configuration for an engine on that host. t may be nil.
func (t *ClientTLS) Config(logger *slog.Logger, host string) (*tls.Config, error) {
	t = cmp.Or(t, &ClientTLS{})
	return certs.Client(logger, certs.ClientOptions{
		ServerName: cmp.Or(t.ServerName, host), SkipVerify: t.InsecureSkipVerify,
		CAFile: string(t.CAFile), CertFile: string(t.CertFile), KeyFile: string(t.KeyFile),
	})
}

// Config returns a listener's TLS configuration, or nil if t is.
func (t *ServerTLS) Config(logger *slog.Logger) (*tls.Config, error) {
	if t == nil {
		return nil, nil
	}
	return certs.Server(logger, string(t.CertFile), string(t.KeyFile))
}

// Route declares whether an engine serves a route.
type Route struct {
	Serves bool   `yaml:"serves"`
	Reason string `yaml:"reason"`
}

func (r *Route) setShorthand(text string) (err error) {
	r.Serves, err = parseBool(text)
	return err
}

// NormalizeURL returns the one spelling by which an endpoint is known.
func NormalizeURL(text string) (string, error) {
	address, err := upstream.ParseAddress(text)
	return address.String(), err
}

// Discovered returns the endpoint for a canonical URL that the file doesn't list.
func (c *Config) Discovered(url, pool, role string, events kvevents.Source) Endpoint {
	e := Endpoint{url, EndpointOptions{Role: role}}
	if pool != "" {
		e.Pool = []string{pool}
	}
	if events.Connect != "" {
		e.KVEvents = &KVEvents{Connect: events.Connect, Replay: events.Replay, Topic: events.Topic}
	}
	e.fillFrom(c.EndpointDefaults, func(string) bool { return false })
	return e
}

// fillFrom takes from defaults each option that is zero, unless written says that it was written so.
func (o *EndpointOptions) fillFrom(defaults EndpointOptions, written func(key string) bool) {
	own := reflect.ValueOf(o).Elem()
	for _, f := range fieldsOf(own.Type()) {
		if v := own.FieldByIndex(f.index); v.IsZero() && !written(f.key) {
			v.Set(reflect.ValueOf(defaults).FieldByIndex(f.index))
		}
	}
}

// CheckPlace checks the pool and role of an endpoint. Either may be empty.
func CheckPlace(pool, role string) error {
	odd := func(c rune) bool {
		return unicode.IsSpace(c) || !unicode.IsPrint(c) || strings.ContainsRune(`"',;\`, c)
	}
	if len(pool) > 128 || strings.ContainsFunc(pool, odd) {
		return fmt.Errorf("%q must be one short word, without quotes or commas; write several pools as [a, b]", pool)
	}
	return oneOf(cmp.Or(role, "both"), "both", "prefill", "decode")
}

func (v *validator) endpoints(c *Config) {
	v.endpointOptions("endpoint_defaults", &c.EndpointDefaults)
	if events := c.EndpointDefaults.KVEvents; events != nil && events.Bind != "" {
		v.addf("endpoint_defaults.kv_events.bind", "each engine needs an address of its own; set it on each endpoint")
	}
	first := map[string]int{}
	for i := range c.Endpoints {
		e, key := &c.Endpoints[i], index("endpoints", i)
		v.endpointOptions(key, &e.EndpointOptions)
		if e.URL == "" {
			v.addf(key, "url is missing")
			continue
		}
		address, err := upstream.ParseAddress(e.URL)
		if !v.check(key, err) {
			continue
		}
		e.URL = address.String()
		if j, repeated := first[e.URL]; repeated {
			v.addf(key, "%s is already endpoints[%d]; keep one, and give it several pools if that was the aim", e.URL, j)
		}
		first[e.URL] = i
		if e.TLS != nil && !address.TLS {
			v.addf(key+".tls", "%s would ignore these settings; use https", e.URL)
		}
		e.fillFrom(c.EndpointDefaults, func(name string) bool { return v.lines[join(key, name)] > 0 })
	}
}

func (v *validator) endpointOptions(key string, o *EndpointOptions) {
	for _, pool := range o.Pool {
		v.check(key+".pool", CheckPlace(pool, ""))
	}
	v.check(key+".role", CheckPlace("", o.Role))
	if o.Protocol != "" {
		v.check(key+".protocol", oneOf(o.Protocol, protocolNIXL, protocolSGLang))
	}
	v.atMost(key+".bootstrap_port", o.BootstrapPort, 65535)
	v.atMost(key+".ranks", o.Ranks, probe.MaxRanks)
	if o.HealthPath != "" {
		v.check(key+".health_path", checkPath(o.HealthPath))
	}
	// Only the engine can revoke its key. Going on without one would send it the clients' credentials instead.
	if v.secret(key+".api_key", o.APIKey, false) && o.APIKey.Value() == "" {
		v.addf(key+".api_key", "its file holds no key; put the engine's key there, or remove api_key to send none")
	}
	if o.TLS != nil {
		_, err := o.TLS.Config(nil, "")
		v.check(key+".tls", err)
	}
	if o.KVEvents != nil {
		v.check(key+".kv_events", o.KVEvents.Options("localhost").Validate())
	}
	for _, name := range slices.Sorted(maps.Keys(o.Routes)) {
		v.check(key+".routes."+name, oneOf(name, openai.RouteNames()...))
	}
}

func checkPath(path string) error {
	if !strings.HasPrefix(path, "/") || strings.ContainsFunc(path, func(c rune) bool { return c <= ' ' || c > '~' || strings.ContainsRune("?#%*", c) }) {
		return errors.New("want an exact path that starts with /, without a query or wildcard")
	}
	return nil
}
