package config

import (
	"fmt"
	"net/netip"

	"warmpath/l7/forwarded"
)

// trusted is the networks of TrustedProxies.
func (c *Clients) trusted() (proxies forwarded.Proxies) {
	for _, text := range c.TrustedProxies {
		if network, err := parseNetwork(text); err == nil {
			proxies = append(proxies, network)
		}
	}
	return proxies
}

// ProxySenders are the networks whose connections may begin with a PROXY header.
func (c *Config) ProxySenders() forwarded.Proxies {
	if !c.Clients.ProxyProtocol {
		return nil
	}
	return c.Clients.trusted()
}

// parseNetwork takes a lone address for a network of one.
func parseNetwork(text string) (netip.Prefix, error) {
	network, err := netip.ParsePrefix(text)
	if address, notAddress := netip.ParseAddr(text); notAddress == nil {
		network, err = address.Prefix(address.BitLen())
	}
	if err != nil {
		return network, fmt.Errorf("%q is not an address or a network, such as 10.0.0.7 or 10.0.0.0/8", text)
	}
	// Peers are known by their IPv4 address, also on an IPv6 socket.
	const mappingBits = 96
	if network.Addr().Is4In6() && network.Bits() >= mappingBits {
		network = netip.PrefixFrom(network.Addr().Unmap(), network.Bits()-mappingBits)
	}
	return network.Masked(), nil
}

func (v *validator) proxies(c *Config) {
	for i, text := range c.Clients.TrustedProxies {
		key := index("clients.trusted_proxies", i)
		if network, err := parseNetwork(text); v.check(key, err) && network.Bits() == 0 {
			v.warn(key, "trusts every address, so any client can choose the one that is logged for it")
		}
	}
	if c.Clients.ProxyProtocol && len(c.Clients.TrustedProxies) == 0 {
		v.addf("clients.proxy_protocol", "would believe no one; list the load balancer's addresses in clients.trusted_proxies")
	}
}
