package kvevents

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// Hosts maps each host in a subscriber's addresses to the IP addresses that it stands for.
type Hosts map[string][]netip.Addr

// loopback stands for every address of this machine, since engines bind their publishers to all of them.
var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Resolve looks up the hosts that the subscriber connects to. After an error, the result holds those that were found.
func (o Options) Resolve(ctx context.Context) (Hosts, error) {
	live, replay, err := o.addresses()
	if err != nil {
		return nil, err
	}
	interfaces, _ := net.InterfaceAddrs() // Without them, only loopback addresses are known to be this machine's.
	isLocal := func(ip netip.Addr) bool {
		return slices.ContainsFunc(interfaces, func(a net.Addr) bool { return strings.HasPrefix(a.String(), ip.WithZone("").String()+"/") })
	}
	hosts := Hosts{}
	for _, a := range []address{live, replay} {
		host, _, _ := net.SplitHostPort(a.target)
		if a.network != "tcp" || a == live && o.Bind != "" || hosts[host] != nil {
			continue
		}
		ips, lookupErr := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		err = errors.Join(err, lookupErr)
		for _, ip := range ips {
			if isLocal(ip.Unmap()) {
				ip = loopback
			}
			hosts[host] = append(hosts[host], ip)
		}
	}
	return hosts, err
}

// A Claim is a socket that one subscriber needs for itself. Events don't name their engine, so
// subscribers that share a socket would each credit their engine with another's cache.
type Claim struct {
	// address is as configured, with the rank added to its port.
	address string
	// socket is the same for every spelling of the address.
	socket string
	// scope divides a socket by topic, or a port to listen on by IP address. It covers all that it is a prefix of.
	scope string
}

// Claims lists the sockets that the subscriber uses, by the names in its addresses and by what hosts has for them.
func (o Options) Claims(hosts Hosts) []Claim {
	live, replay, err := o.addresses()
	switch {
	case err != nil:
		return nil
	case o.Bind != "":
		return append(replay.dialClaims(hosts, ""), live.listenClaim())
	}
	return append(live.dialClaims(hosts, o.Topic), replay.dialClaims(hosts, "")...)
}

func (a address) dialClaims(hosts Hosts, topic string) []Claim {
	switch a.network {
	case "":
		return nil
	case "unix":
		return []Claim{{a.String(), a.socketFile(), topic}}
	}
	host, port, _ := net.SplitHostPort(a.target)
	names := []string{canonicalHost(host)}
	for _, ip := range hosts[host] {
		names = append(names, canonicalHost(ip.String()))
	}
	slices.Sort(names)
	var claims []Claim
	for _, name := range slices.Compact(names) {
		claims = append(claims, Claim{a.String(), net.JoinHostPort(name, port), topic})
	}
	return claims
}

func (a address) listenClaim() Claim {
	if a.network == "unix" {
		return Claim{address: a.String(), socket: a.socketFile()}
	}
	host, port, _ := net.SplitHostPort(a.target)
	claim := Claim{address: a.String(), socket: "listen " + port}
	if ip, _ := netip.ParseAddr(host); host != "" && !ip.IsUnspecified() {
		claim.scope = canonicalHost(host) + " "
	}
	return claim
}

// canonicalHost gives one spelling for a host, without a lookup.
func canonicalHost(host string) string {
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	ip, err := netip.ParseAddr(host)
	switch {
	case host == "localhost" || ip == netip.IPv6Loopback() || ip.IsUnspecified():
		return loopback.String()
	case err != nil:
		return host
	}
	return ip.Unmap().String()
}

// Registry finds the owners whose claims overlap. The zero value is empty. It is not safe for concurrent use.
type Registry[Owner comparable] struct {
	claims map[Owner][]Claim
	// sockets lists the owners of each socket in the order of their coming.
	sockets map[string][]Owner
}

// Set replaces an owner's claims, and returns the other owners whose rival may have changed, some more than once.
func (r *Registry[Owner]) Set(owner Owner, claims []Claim) (affected []Owner) {
	before := r.claims[owner]
	if slices.Equal(before, claims) {
		return nil
	}
	if r.claims == nil {
		r.claims, r.sockets = map[Owner][]Claim{}, map[string][]Owner{}
	}
	delete(r.claims, owner)
	for _, c := range before {
		r.sockets[c.socket] = slices.DeleteFunc(r.sockets[c.socket], func(other Owner) bool { return other == owner })
		if len(r.sockets[c.socket]) == 0 {
			delete(r.sockets, c.socket)
		}
	}
	for _, c := range slices.Concat(before, claims) {
		for _, other := range r.sockets[c.socket] {
			if slices.ContainsFunc(r.claims[other], c.overlaps) {
				affected = append(affected, other)
			}
		}
	}
	for _, c := range claims {
		r.sockets[c.socket] = append(r.sockets[c.socket], owner)
		r.claims[owner] = claims
	}
	return affected
}

// Rival finds another owner that shares a socket with this one, and this one's address for it.
func (r *Registry[Owner]) Rival(owner Owner) (rival Owner, address string, found bool) {
	for _, c := range r.claims[owner] {
		for _, other := range r.sockets[c.socket] {
			if other != owner && slices.ContainsFunc(r.claims[other], c.overlaps) {
				return other, c.address, true
			}
		}
	}
	return rival, "", false
}

func (c Claim) overlaps(other Claim) bool {
	return c.socket == other.socket && (strings.HasPrefix(c.scope, other.scope) || strings.HasPrefix(other.scope, c.scope))
}
