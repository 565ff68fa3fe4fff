package discovery

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"
)

// Config lists the sources to watch.
type Config struct {
	Files []File
	DNS   []DNS
	Etcd  *Etcd

	Kubernetes []Kubernetes
}

// File is a watched list of endpoints, one a line, as parseLine reads them.
type File struct {
	Path string
	// Interval is how often the file is read. The default is one second.
	Interval time.Duration
}

// DNS is a name whose records are endpoints.
type DNS struct {
	Name string
	// Type is A, which takes AAAA records too, or SRV. The default is SRV for a name that starts with "_".
	Type string
	// Port is required for A records.
	Port int
	// Scheme is http, the default, or https.
	Scheme string
	// Server is the IP address, with an optional port, to ask instead of the system's resolver.
	Server string
	// Interval is how often the name is looked up. The default is ten seconds.
	Interval time.Duration
	Pool     string
	Role     string
}

// Etcd is a cluster through which balancers share endpoints and drains.
type Etcd struct {
	// Endpoints are the client URLs of etcd's members.
	Endpoints []string
	// Prefix keeps fleets apart. The default is /warmpath.
	Prefix string
	// LeaseTTL is how long this node's records outlive it. The default is 15 seconds.
	LeaseTTL time.Duration
	// Register lists this node's engines, by URLs that the other nodes can reach.
	Register []Endpoint

	Username     string
	PasswordFile string
	CAFile       string
	CertFile     string
	KeyFile      string
}

const minInterval = 10 * time.Millisecond

// Validate reports every mistake that shows without reading a file or asking a server.
func (c Config) Validate() error {
	var errs []error
	for i, f := range c.Files {
		if err := f.Validate(); err != nil {
			errs = append(errs, fmt.Errorf("discovery.files[%d]: %w", i, err))
		}
	}
	for i, d := range c.DNS {
		if err := d.Validate(); err != nil {
			errs = append(errs, fmt.Errorf("discovery.dns[%d]: %w", i, err))
		}
	}
	if c.Etcd != nil {
		if err := c.Etcd.Validate(); err != nil {
			errs = append(errs, fmt.Errorf("discovery.etcd: %w", err))
		}
	}
	for i, k := range c.Kubernetes {
		if err := k.Validate(); err != nil {
			errs = append(errs, fmt.Errorf("discovery.kubernetes[%d]: %w", i, err))
		}
	}
	return errors.Join(errs...)
}

// Validate reports the entry's first mistake.
func (f File) Validate() error {
	if f.Path == "" {
		return errors.New("path is missing")
	}
	return checkInterval(f.Interval)
}

// Validate reports the entry's first mistake.
func (d DNS) Validate() error {
	switch {
	case d.Name == "":
		return errors.New("name is missing")
	case strings.ContainsAny(d.Name, ":/ "):
		return fmt.Errorf("name %q is not a DNS name; the scheme and the port have keys of their own", d.Name)
	case d.recordType() != "A" && d.recordType() != "SRV":
		return fmt.Errorf("type %q is unknown; use A (which takes AAAA records too) or SRV", d.Type)
	case d.recordType() == "A" && (d.Port < 1 || d.Port > 65535):
		return errors.New("address records carry no port; set port to the engines' port, from 1 to 65535")
	case d.recordType() == "SRV" && d.Port != 0:
		return errors.New("SRV records carry their own ports; remove port")
	}
	if _, err := d.serverAddress(); err != nil {
		return err
	}
	return errors.Join(checkScheme(d.Scheme), checkInterval(d.Interval), checkPlace(d.Pool, d.Role))
}

func (d DNS) recordType() string {
	switch {
	case d.Type != "":
		return strings.ToUpper(d.Type)
	case strings.HasPrefix(d.Name, "_"):
		return "SRV"
	}
	return "A"
}

// serverAddress is empty for the system's resolver.
func (d DNS) serverAddress() (string, error) {
	if _, err := netip.ParseAddrPort(d.Server); err == nil || d.Server == "" {
		return d.Server, nil
	}
	if _, err := netip.ParseAddr(d.Server); err != nil {
		return "", fmt.Errorf("server %q is not an IP address with an optional port", d.Server)
	}
	return net.JoinHostPort(d.Server, "53"), nil
}

// Validate reports the section's first mistake.
func (e Etcd) Validate() error {
	switch {
	case len(e.Endpoints) == 0:
		return errors.New("endpoints is missing; list etcd's client URLs, such as http://10.0.0.2:2379")
	case e.LeaseTTL != 0 && e.LeaseTTL < 2*time.Second:
		return fmt.Errorf("lease_ttl %s is below etcd's minimum; use 2s or more", e.LeaseTTL)
	case (e.Username == "") != (e.PasswordFile == ""):
		return errors.New("username and password_file go together")
	case (e.CertFile == "") != (e.KeyFile == ""):
		return errors.New("cert_file and key_file go together")
	}
	for _, member := range e.Endpoints {
		scheme, address, found := strings.Cut(strings.TrimRight(member, "/"), "://")
		if !found {
			scheme, address = "", scheme
		}
		if host, port, err := net.SplitHostPort(address); err != nil || host == "" || strings.Trim(port, "0123456789") != "" ||
			port == "" || found && scheme != "http" && scheme != "https" {
			return fmt.Errorf("endpoint %q is not a client URL such as http://10.0.0.2:2379", member)
		}
		if scheme == "http" && (e.CAFile != "" || e.CertFile != "") {
			return fmt.Errorf("endpoint %q would ignore the certificates; use https", member)
		}
	}
	for i, own := range e.Register {
		if own.URL == "" {
			return fmt.Errorf("register[%d]: url is missing", i)
		}
		if err := errors.Join(checkPlace(own.Pool, own.Role), own.KVEvents.Validate()); err != nil {
			return fmt.Errorf("register[%d]: %w", i, err)
		}
	}
	return nil
}

func checkScheme(scheme string) error {
	if scheme != "" && scheme != "http" && scheme != "https" {
		return fmt.Errorf("scheme %q is unknown; use http or https", scheme)
	}
	return nil
}

func checkInterval(interval time.Duration) error {
	if interval != 0 && interval < minInterval {
		return fmt.Errorf("interval %s is below %s; write it with a unit, such as 5s", interval, minInterval)
	}
	return nil
}
