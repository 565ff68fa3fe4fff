package config

import (
	"time"

	"warmpath/daemon/discovery"
	"warmpath/daemon/kvevents"
)

// Discovery lists the sources of endpoints that the file doesn't name.
type Discovery struct {
	Files []DiscoveryFile `yaml:"files"`
	DNS   []DiscoveryDNS  `yaml:"dns"`
	Etcd  *Etcd           `yaml:"etcd"`

	Kubernetes []DiscoveryKubernetes `yaml:"kubernetes"`
}

// DiscoveryFile is a watched list of endpoints.
type DiscoveryFile struct {
	Path     Path          `yaml:"path"`
	Interval time.Duration `yaml:"interval"`
}

// DiscoveryDNS is a name whose records are endpoints.
type DiscoveryDNS struct {
	Name     string        `yaml:"name"`
	Type     string        `yaml:"type"`
	Port     int           `yaml:"port"`
	Scheme   string        `yaml:"scheme"`
	Server   string        `yaml:"server"`
	Interval time.Duration `yaml:"interval"`
	Pool     string        `yaml:"pool"`
	Role     string        `yaml:"role"`
}

// Etcd is a cluster through which balancers share endpoints and drains.
type Etcd struct {
	Endpoints    []string       `yaml:"endpoints"`
	Prefix       string         `yaml:"prefix"`
	LeaseTTL     time.Duration  `yaml:"lease_ttl"`
	Register     []Registration `yaml:"register"`
	Username     string         `yaml:"username"`
	PasswordFile Path           `yaml:"password_file"`
	CAFile       Path           `yaml:"ca_file"`
	CertFile     Path           `yaml:"cert_file"`
	KeyFile      Path           `yaml:"key_file"`
}

// Registration is an engine that this node announces in etcd.
type Registration struct {
	URL      string    `yaml:"url"`
	Pool     string    `yaml:"pool"`
	Role     string    `yaml:"role"`
	KVEvents Publisher `yaml:"kv_events"`
}

// Publisher is KVEvents for other balancers, which can only connect.
type Publisher struct {
	Connect string `yaml:"connect"`
	Replay  string `yaml:"replay"`
	Topic   string `yaml:"topic"`
}

func (p *Publisher) setShorthand(address string) error {
	p.Connect = address
	return nil
}

// Empty reports whether the section names no source.
func (d Discovery) Empty() bool {
	return len(d.Files)+len(d.DNS)+len(d.Kubernetes) == 0 && d.Etcd == nil
}

// Sources converts the section for the discovery package.
func (d Discovery) Sources() discovery.Config {
	var sources discovery.Config
	for _, file := range d.Files {
		sources.Files = append(sources.Files, discovery.File{Path: string(file.Path), Interval: file.Interval})
	}
	for _, dns := range d.DNS {
		sources.DNS = append(sources.DNS, discovery.DNS{
			Name: dns.Name, Type: dns.Type, Port: dns.Port, Scheme: dns.Scheme, Server: dns.Server,
			Interval: dns.Interval, Pool: dns.Pool, Role: dns.Role,
		})
	}
	if etcd := d.Etcd; etcd != nil {
		sources.Etcd = &discovery.Etcd{
			Endpoints: etcd.Endpoints, Prefix: etcd.Prefix, LeaseTTL: etcd.LeaseTTL,
			Username: etcd.Username, PasswordFile: string(etcd.PasswordFile),
			CAFile: string(etcd.CAFile), CertFile: string(etcd.CertFile), KeyFile: string(etcd.KeyFile),
		}
		for _, own := range etcd.Register {
			sources.Etcd.Register = append(sources.Etcd.Register, discovery.Endpoint{
				URL: own.URL, Pool: own.Pool, Role: own.Role, KVEvents: kvevents.Source(own.KVEvents),
			})
		}
	}
	for _, pods := range d.Kubernetes {
		sources.Kubernetes = append(sources.Kubernetes, pods.source())
	}
	return sources
}

func (v *validator) discovery(sources discovery.Config) {
	for i, file := range sources.Files {
		v.check(index("discovery.files", i), file.Validate())
	}
	for i, dns := range sources.DNS {
		v.check(index("discovery.dns", i), dns.Validate())
	}
	if etcd := sources.Etcd; etcd != nil && v.check("discovery.etcd", etcd.Validate()) {
		for i, own := range etcd.Register {
			_, err := NormalizeURL(own.URL)
			v.check(index("discovery.etcd.register", i), err)
		}
	}
}
