// Package upstream connects to engines, keeps their connections alive and reads their responses.
package upstream

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
)

// Address says where an engine listens. It is comparable.
type Address struct {
	// Network is "tcp" or "unix", and Location the host and port or the socket's path.
	Network, Location string
	TLS               bool
	// Prefix is put before every path, for an engine mounted below the root.
	Prefix string
}

// ParseAddress reads an endpoint as people write it: a URL, with or without a trailing slash or
// /v1; a bare host and port; or unix:///path/to/socket.
func ParseAddress(text string) (Address, error) {
	text = strings.TrimSpace(text)
	if path, ok := strings.CutPrefix(text, "unix:"); ok {
		if path = strings.TrimPrefix(path, "//"); !strings.HasPrefix(path, "/") {
			return Address{}, fmt.Errorf("%q has no absolute path: write unix:///run/engine.sock", text)
		}
		return Address{Network: "unix", Location: path}, nil
	}
	full, bare := text, !strings.Contains(text, "://")
	if bare {
		full = "http://" + text
	}
	u, err := url.Parse(full)
	switch {
	case strings.Contains(text, "@"):
		return Address{}, errors.New("the URL holds credentials: give the engine's key in the config instead")
	case err != nil:
		return Address{}, fmt.Errorf("%q is not a URL such as http://host:8000: %w", text, errors.Unwrap(err))
	case u.Scheme != "http" && u.Scheme != "https":
		return Address{}, fmt.Errorf("%q has scheme %q: use http, https or unix", text, u.Scheme)
	case u.Hostname() == "":
		return Address{}, fmt.Errorf("%q names no host: write http://host:8000", text)
	case strings.Contains(u.Hostname(), ":") && !strings.HasPrefix(u.Host, "["):
		return Address{}, fmt.Errorf("%q needs brackets around its IPv6 address: write http://[::1]:8000", text)
	case u.RawQuery != "" || u.Fragment != "":
		return Address{}, fmt.Errorf("%q has a query or fragment: give only the engine's base URL", text)
	case bare && u.Port() == "":
		return Address{}, fmt.Errorf("%q has no port: write %s:8000, or a whole URL", text, u.Host)
	}
	a := Address{Network: "tcp", TLS: u.Scheme == "https"}
	port := 80
	if a.TLS {
		port = 443
	}
	if u.Port() != "" {
		if port, err = strconv.Atoi(u.Port()); err != nil || port < 1 || port > 65535 {
			return Address{}, fmt.Errorf("%q has a port outside 1 to 65535", text)
		}
	}
	a.Location = net.JoinHostPort(strings.ToLower(u.Hostname()), strconv.Itoa(port))
	a.Prefix = strings.TrimSuffix(strings.TrimRight(u.EscapedPath(), "/"), "/v1")
	return a, nil
}

// String is the one spelling by which an endpoint is known.
func (a Address) String() string {
	switch {
	case a.Network == "unix":
		return "unix://" + a.Location
	case a.TLS:
		return "https://" + strings.Replace(a.Location, "%", "%25", 1) + a.Prefix
	}
	return "http://" + strings.Replace(a.Location, "%", "%25", 1) + a.Prefix
}

// Host is the value of the Host header.
func (a Address) Host() string {
	if a.Network == "unix" {
		return "localhost"
	}
	return a.Location
}

// Hostname is the host without its port.
func (a Address) Hostname() string {
	if host, _, err := net.SplitHostPort(a.Host()); err == nil {
		return host
	}
	return a.Host()
}

// dial connects, and completes the TLS handshake if there is one. config may be nil.
func (a Address) dial(ctx context.Context, config *tls.Config) (*Conn, error) {
	var dialer net.Dialer
	dialer.SetMultipathTCP(false)
	plain, err := dialer.DialContext(ctx, a.Network, a.Location)
	if err != nil {
		return nil, err
	}
	c, err := newConn(plain)
	if err != nil || !a.TLS {
		return c, err
	}
	if config = config.Clone(); config == nil {
		config = new(tls.Config)
	}
	config.ServerName = cmp.Or(config.ServerName, a.Hostname())
	if err := c.handshake(ctx, config); err != nil {
		return nil, err
	}
	return c, nil
}
