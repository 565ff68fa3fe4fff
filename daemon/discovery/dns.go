package discovery

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
	"time"
)

const (
	lookupTimeout = 10 * time.Second
	// absentAfter is how many times in a row a name must be missing before that is believed.
	// A name server that is reloading its zone says the same for a moment.
	absentAfter = 3
)

type dnsSource struct {
	config    DNS
	resolver  *net.Resolver
	normalize normalizer
}

func newDNSSource(config DNS, normalize normalizer) *dnsSource {
	// Strict, because half of an answer (AAAA without A) would remove the other half's engines.
	resolver := &net.Resolver{PreferGo: true, StrictErrors: true}
	server, _ := config.serverAddress()
	resolver.Dial = func(ctx context.Context, network, systemServer string) (net.Conn, error) {
		return dialNameServer(ctx, network, cmp.Or(server, systemServer))
	}
	if server != "" {
		config.Name = strings.TrimSuffix(config.Name, ".") + "." // the system's search list is not that server's
	}
	config.Scheme = cmp.Or(config.Scheme, "http")
	return &dnsSource{config, resolver, normalize}
}

// dialNameServer closes the socket when its query is cancelled. The resolver only sets a deadline,
// so a cancelled query would otherwise keep its socket and goroutines until then.
func dialNameServer(ctx context.Context, network, server string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, server)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() {
		// A passed deadline is left to the read, which reports it as the timeout that it is.
		if errors.Is(ctx.Err(), context.Canceled) {
			conn.Close()
		}
	})
	return conn, nil
}

func (s *dnsSource) watch(ctx context.Context, report reporter) {
	for missing := 0; ; {
		endpoints, err := s.lookup(ctx)
		if !notFound(err) {
			missing = 0
		} else if missing++; missing >= absentAfter {
			err = nil
		}
		report(answer{Endpoints: endpoints}, s.describe(err))
		if !sleep(ctx, cmp.Or(s.config.Interval, 10*time.Second)) {
			return
		}
	}
}

func (s *dnsSource) lookup(ctx context.Context) ([]Endpoint, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	var addresses []string
	var err error
	if s.config.recordType() == "SRV" {
		addresses, err = s.services(ctx)
	} else {
		addresses, err = s.addresses(ctx, s.config.Name, s.config.Port)
	}
	if err != nil {
		return nil, err
	}
	var endpoints []Endpoint
	for _, address := range addresses {
		url, err := s.normalize(s.config.Scheme + "://" + address)
		if err != nil {
			return nil, err
		}
		endpoints = append(endpoints, Endpoint{URL: url, Pool: s.config.Pool, Role: s.config.Role})
	}
	return endpoints, nil
}

func (s *dnsSource) addresses(ctx context.Context, host string, port int) ([]string, error) {
	ips, err := s.resolver.LookupNetIP(ctx, "ip", host)
	var addresses []string
	for _, ip := range ips {
		addresses = append(addresses, net.JoinHostPort(ip.Unmap().String(), strconv.Itoa(port)))
	}
	return addresses, err
}

// services takes the records of the best priority. Weights are ignored: load decides.
func (s *dnsSource) services(ctx context.Context) ([]string, error) {
	_, records, err := s.resolver.LookupSRV(ctx, "", "", s.config.Name)
	if err != nil {
		return nil, err
	}
	var addresses []string
	for _, record := range records {
		if record.Priority != records[0].Priority || record.Target == "." {
			continue
		}
		// A target stays a name where connecting can resolve it, or where a certificate must match it.
		if s.config.Server == "" || s.config.Scheme == "https" {
			addresses = append(addresses, net.JoinHostPort(strings.TrimSuffix(record.Target, "."), strconv.Itoa(int(record.Port))))
			continue
		}
		found, err := s.addresses(ctx, record.Target, int(record.Port))
		if err != nil && !notFound(err) {
			return nil, err
		}
		addresses = append(addresses, found...)
	}
	return addresses, nil
}

// describe corrects the resolver, which names the system's server whichever it asked.
func (s *dnsSource) describe(err error) error {
	var failure *net.DNSError
	if s.config.Server == "" || !errors.As(err, &failure) {
		return err
	}
	corrected := *failure
	corrected.Server = s.config.Server
	return &corrected
}

func notFound(err error) bool {
	var failure *net.DNSError
	return errors.As(err, &failure) && failure.IsNotFound
}
