package config

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"time"

	"warmpath/daemon/admin"
	"warmpath/daemon/peers/transport"
)

// Peers has the balancers that share discovery.etcd schedule as one. It is off without Listen.
type Peers struct {
	Listen    string        `yaml:"listen"`
	Advertise string        `yaml:"advertise"`
	Token     *Secret       `yaml:"token"`
	TLS       *PeersTLS     `yaml:"tls"`
	Budget    time.Duration `yaml:"budget"`
}

// PeersTLS is a balancer's certificate, and the authorities that sign those of its peers.
type PeersTLS struct {
	CertFile Path `yaml:"cert_file"`
	KeyFile  Path `yaml:"key_file"`
	CAFile   Path `yaml:"ca_file"`
}

const (
	minPeersBudget = 5 * time.Millisecond
	maxPeersBudget = time.Second
)

// Credentials converts the section for the transport.
func (p Peers) Credentials() (c transport.Credentials) {
	if p.Token.Value() != "" {
		c.Tokens = *p.Token.values
	}
	if t := p.TLS; t != nil {
		c.CertFile, c.KeyFile, c.CAFile = string(t.CertFile), string(t.KeyFile), string(t.CAFile)
	}
	return c
}

func (v *validator) peers(c *Config) {
	p := c.Peers
	if p.Listen == "" {
		if p.Advertise != "" || p.Token != nil || p.TLS != nil {
			v.addf("peers", "has no listen, so the rest would be ignored; set peers.listen, or remove the section")
		}
		return
	}
	if v.check("peers.listen", checkListen(p.Listen)) {
		_, port, _ := net.SplitHostPort(p.Listen)
		switch {
		case !admin.IsLoopback(p.Listen) && p.Token == nil && p.TLS == nil:
			v.addf("peers.listen", "%s is not loopback, so peers must authenticate; set peers.token to {file: PATH}, or set peers.tls", p.Listen)
		case port != "0" && slices.Contains([]string{c.Listen, c.Admin.Listen, c.Picker.Listen, c.Picker.HealthListen}, p.Listen):
			v.addf("peers.listen", "is the same as another listener; give it a port of its own")
		}
	}
	if c.Discovery.Etcd == nil {
		v.addf("peers.listen", "needs discovery.etcd, through which the balancers elect a leader")
	}
	if p.Advertise != "" && v.check("peers.advertise", checkListen(p.Advertise)) {
		host, port, _ := net.SplitHostPort(p.Advertise)
		if ip, _ := netip.ParseAddr(host); host == "" || ip.IsUnspecified() || port == "0" {
			v.addf("peers.advertise", "%s can't be dialled; write the host and port by which the other balancers reach this one", p.Advertise)
		}
	}
	v.filled("peers.token", p.Token == nil)
	if v.secret("peers.token", p.Token, true) && p.Token.Value() == "" {
		v.addf("peers.token", "its file holds no key; add one")
	}
	if v.filled("peers.tls", p.TLS == nil); p.TLS != nil {
		v.check("peers.tls", p.Credentials().Check())
	}
	if p.Budget < minPeersBudget || p.Budget > maxPeersBudget {
		v.addf("peers.budget", "is outside %v to %v", minPeersBudget, maxPeersBudget)
	}
}

// sameElections reports whether a reload would leave this balancer in the elections that it is in.
func (c *Config) sameElections(next *Config) bool {
	return c.Peers.Listen == "" || next.Peers.Listen == "" || cmp.Or(c.Discovery.Etcd.Prefix, "/warmpath") == cmp.Or(next.Discovery.Etcd.Prefix, "/warmpath")
}
