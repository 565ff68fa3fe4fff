// Package forwarded finds a client's address behind the proxies that the operator trusts.
package forwarded

import (
	"bytes"
	"net/netip"
	"slices"

	"warmpath/l7/http1"
)

// Proxies are the networks whose word on a client's address is believed.
type Proxies []netip.Prefix

// Trusts reports whether the address is in one of the networks.
func (p Proxies) Trusts(address netip.Addr) bool {
	address = address.Unmap().WithZone("")
	return slices.ContainsFunc(p, func(network netip.Prefix) bool { return network.Contains(address) })
}

// Client is the address from which a request came to the first trusted proxy on its way. Its port is 0
// if that proxy gave none.
//
// Each proxy appends its own peer to X-Forwarded-For, so the list is read from its end. What stands
// before the first address that isn't trusted is that client's own claim.
func (p Proxies) Client(peer netip.AddrPort, header http1.Header) netip.AddrPort {
	if len(p) == 0 {
		return peer
	}
	for _, field := range slices.Backward(header) {
		if !field.Is("x-forwarded-for") {
			continue
		}
		for list := field.Value; len(list) > 0; {
			comma := bytes.LastIndexByte(list, ',')
			item := bytes.TrimSpace(list[comma+1:])
			list = list[:max(comma, 0)]
			if len(item) == 0 {
				continue
			}
			hop, ok := parseHop(string(item))
			if !ok || !p.Trusts(peer.Addr()) {
				return peer
			}
			peer = hop
		}
	}
	return peer
}

// parseHop takes an address with or without a port. It drops a zone, which could be any text.
func parseHop(text string) (_ netip.AddrPort, ok bool) {
	if len(text) > 2 && text[0] == '[' && text[len(text)-1] == ']' {
		text = text[1 : len(text)-1]
	}
	if address, err := netip.ParseAddr(text); err == nil {
		return netip.AddrPortFrom(address.Unmap().WithZone(""), 0), true
	}
	hop, err := netip.ParseAddrPort(text)
	return netip.AddrPortFrom(hop.Addr().Unmap().WithZone(""), hop.Port()), err == nil
}
