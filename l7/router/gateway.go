package router

import (
	"net/netip"
	"slices"
	"strings"
)

// Gateway marks a request that a gateway will send, and holds what that says of it. A gateway sends a
// request once, to one IP address and port.
type Gateway struct {
	// Subset, unless it is nil, holds the only addresses that may be chosen. Port 0 stands for any port.
	Subset []netip.AddrPort
	// Model replaces the one that the request names. Tenant and Priority give way to those of its key.
	Model, Tenant, Priority string
	// HidesBody is set if the response's body won't be seen, and so neither will its first token.
	HidesBody bool
}

// excludes gives the reason why the gateway can't use a member. g is nil for a request that we send ourselves.
func (g *Gateway) excludes(m *member) reason {
	if g == nil {
		return kept
	}
	address := m.Target.Address
	switch {
	case !address.IsValid():
		return noAddress
	case !m.servesWhole():
		return noPartner
	case g.Subset != nil && !slices.ContainsFunc(g.Subset, func(allowed netip.AddrPort) bool {
		return allowed.Addr() == address.Addr() && (allowed.Port() == 0 || allowed.Port() == address.Port())
	}):
		return outsideSubset
	}
	return kept
}

// keepFor drops the offers that a gateway can't use, and reports whether any is left.
func (s *selection) keepFor(g *Gateway) bool {
	if g == nil {
		return len(s.offers) > 0
	}
	return s.filter(func(o offer) reason { return g.excludes(o.member) })
}

// GatewayAddress splits an endpoint's canonical URL into its IP address and port, and the prefix of
// its paths. The address is not valid if the URL has a host's name or a socket's path instead.
func GatewayAddress(url string) (address netip.AddrPort, prefix string) {
	_, rest, _ := strings.Cut(url, "://")
	host, _, _ := strings.Cut(rest, "/")
	address, err := netip.ParseAddrPort(host)
	if err != nil || address.Addr().Zone() != "" {
		return netip.AddrPort{}, ""
	}
	return address, rest[len(host):]
}
