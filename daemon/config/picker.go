package config

import (
	"crypto/tls"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"warmpath/daemon/certs"
	"warmpath/l7/router"
)

// ListenOff, in the place of listen's address, leaves the proxy out.
const ListenOff = "off"

// Picker is the endpoint picker that Envoy calls.
type Picker struct {
	Listen       string     `yaml:"listen"`
	HealthListen string     `yaml:"health_listen"`
	Plaintext    bool       `yaml:"plaintext"`
	TLS          *PickerTLS `yaml:"tls"`
	// Objectives maps their names to priorities.
	Objectives map[string]string `yaml:"objectives"`
}

// PickerTLS is the picker's certificate, and the authority that its gateways' must have.
type PickerTLS struct {
	ServerTLS    `yaml:",inline"`
	ClientCAFile Path `yaml:"client_ca_file"`
}

// TLSConfig is nil for a picker that is off or speaks plaintext. Without files, it has a new self-signed certificate.
func (p *Picker) TLSConfig(logger *slog.Logger) (config *tls.Config, err error) {
	if p.Listen == "" || p.Plaintext {
		return nil, nil
	}
	if p.TLS == nil || p.TLS.ServerTLS == (ServerTLS{}) {
		config, err = certs.SelfSigned()
	} else {
		config, err = p.TLS.Config(logger)
	}
	if err != nil {
		return nil, err
	}
	config.NextProtos = []string{"h2"}
	if p.TLS != nil && p.TLS.ClientCAFile != "" {
		config.ClientAuth = tls.RequireAndVerifyClientCert
		config.ClientCAs, err = certs.LoadRoots(string(p.TLS.ClientCAFile))
	}
	return config, err
}

func (v *validator) picker(c *Config) {
	p := &c.Picker
	if p.Listen == "" {
		if c.Listen == ListenOff {
			v.addf("listen", "is off and so is the picker, which leaves nothing to serve; set picker.listen")
		} else if v.lines["picker"] > 0 {
			v.addf("picker", "has no listen, so it would do nothing; set picker.listen, such as 0.0.0.0:9002")
		}
		return
	}
	taken := map[string]string{c.Listen: "listen", c.Admin.Listen: "admin.listen"}
	for _, own := range [][2]string{{"picker.listen", p.Listen}, {"picker.health_listen", p.HealthListen}} {
		key, address := own[0], own[1]
		if address != "" && v.check(key, checkListen(address)) && taken[address] != "" && !strings.HasSuffix(address, ":0") {
			v.addf(key, "is the same as %s; give it a port of its own", taken[address])
		}
		taken[address] = key
	}
	if p.Plaintext && p.TLS != nil {
		v.addf("picker.tls", "would be ignored with picker.plaintext; keep one of the two")
	}
	v.filled("picker.tls", p.TLS == nil)
	v.filled("picker.tls.client_ca_file", p.TLS != nil && p.TLS.ClientCAFile == "")
	_, err := p.TLSConfig(nil)
	v.check("picker.tls", err)
	for _, name := range slices.Sorted(maps.Keys(p.Objectives)) {
		v.check("picker.objectives."+name, oneOf(p.Objectives[name], "low", "normal", "high"))
	}
	v.pickerEndpoints(c)
	if c.Listen == ListenOff {
		v.proxyOnly(c)
	} else if c.Streams.Resume {
		v.warn("streams.resume", "applies to the proxy alone: the picker can't continue a gateway's streams")
	}
}

// pickerEndpoints refuses the endpoints to which a gateway can't send a request.
func (v *validator) pickerEndpoints(c *Config) {
	role := func(key, role string) {
		if role == "prefill" || role == "decode" {
			v.addf(key+".role", "the picker can't split prefill and decode, because a gateway sends a request only once; remove the roles, or picker.listen")
		}
	}
	address := func(key, url string) {
		url, err := NormalizeURL(url)
		if ip, _ := router.GatewayAddress(url); err == nil && !ip.IsValid() {
			v.addf(key, "the picker must give the gateway an IP address and port, and %s has none; write the address, or find it with discovery.dns", url)
		}
	}
	role("endpoint_defaults", c.EndpointDefaults.Role)
	for i, e := range c.Endpoints {
		address(index("endpoints", i), e.URL)
		if e.Role != c.EndpointDefaults.Role {
			role(index("endpoints", i), e.Role)
		}
	}
	for i, dns := range c.Discovery.DNS {
		role(index("discovery.dns", i), dns.Role)
	}
	for i, pods := range c.Discovery.Kubernetes {
		role(index("discovery.kubernetes", i), pods.Role)
	}
	if etcd := c.Discovery.Etcd; etcd != nil {
		for i, own := range etcd.Register {
			address(index("discovery.etcd.register", i), own.URL)
			role(index("discovery.etcd.register", i), own.Role)
		}
	}
}

// proxyOnly refuses the settings that a picker alone can't honour.
func (v *validator) proxyOnly(c *Config) {
	for _, setting := range []struct {
		key     string
		set     bool
		instead string
	}{
		{"tls", c.TLS != nil, "the gateway has the clients' connections, and picker.tls is for its own"},
		{"kernel_relay", c.KernelRelay, "the gateway relays the responses"},
		{"retries", v.lines["retries"] > 0 && c.Retries.Attempts != 1, "a picker can't send a request again; use the gateway's retry policy"},
		{"streams.resume", c.Streams.Resume, "a picker can't continue a stream, because a gateway sends a request only once"},
		{"timeouts.heartbeat", c.Timeouts.Heartbeat > 0, "a picker adds nothing to a response"},
	} {
		if setting.set {
			v.addf(setting.key, "needs the proxy, and listen is off: %s", setting.instead)
		}
	}
}
