package discovery

import (
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/net/dns/dnsmessage"

	"warmpath/guards/polltest"
)

// zone is what the test's name server answers.
type zone struct {
	addresses map[string][]string
	services  map[string][]dnsmessage.SRVResource
	// failing is the type of query that gets SERVFAIL.
	failing dnsmessage.Type
}

func startNameServer(t *testing.T, current *atomic.Pointer[zone]) string {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	go func() {
		for buffer := make([]byte, 4096); ; {
			n, from, err := conn.ReadFrom(buffer)
			if err != nil {
				return
			}
			var query dnsmessage.Message
			if query.Unpack(buffer[:n]) == nil {
				packed, _ := current.Load().reply(query).Pack()
				_, _ = conn.WriteTo(packed, from)
			}
		}
	}()
	return conn.LocalAddr().String()
}

func (z *zone) reply(query dnsmessage.Message) *dnsmessage.Message {
	q := query.Questions[0]
	reply := &dnsmessage.Message{Header: dnsmessage.Header{ID: query.ID, Response: true, Authoritative: true}, Questions: query.Questions}
	add := func(body dnsmessage.ResourceBody) {
		reply.Answers = append(reply.Answers, dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: body})
	}
	addresses, services := z.addresses[q.Name.String()], z.services[q.Name.String()]
	switch {
	case q.Type == z.failing:
		reply.RCode = dnsmessage.RCodeServerFailure
		return reply
	case addresses == nil && services == nil:
		reply.RCode = dnsmessage.RCodeNameError
	}
	for _, address := range addresses {
		if ip := netip.MustParseAddr(address); ip.Is4() && q.Type == dnsmessage.TypeA {
			add(&dnsmessage.AResource{A: ip.As4()})
		} else if ip.Is6() && q.Type == dnsmessage.TypeAAAA {
			add(&dnsmessage.AAAAResource{AAAA: ip.As16()})
		}
	}
	for _, service := range services {
		add(&service)
	}
	return reply
}

func TestAddressRecords(t *testing.T) {
	var current atomic.Pointer[zone]
	both := map[string][]string{"engines.test.": {"127.0.0.3", "::1", "127.0.0.2"}}
	current.Store(&zone{addresses: both})
	server := startNameServer(t, &current)
	n := startNode(t, "", Config{DNS: []DNS{{Name: "engines.test", Port: 8000, Server: server, Interval: minInterval, Pool: "p"}}})
	const fleet = "127.0.0.2:8000 pool=p, 127.0.0.3:8000 pool=p, [::1]:8000 pool=p"
	n.awaitFleet(fleet)

	current.Store(&zone{addresses: both, failing: dnsmessage.TypeA})
	n.awaitFailure("on "+server+": server misbehaving", fleet)

	current.Store(&zone{addresses: map[string][]string{"engines.test.": {"127.0.0.4"}}})
	n.awaitFleet("127.0.0.4:8000 pool=p")
	current.Store(&zone{})
	n.awaitFleet("")
}

func TestServiceRecords(t *testing.T) {
	service := func(priority, port uint16, target string) dnsmessage.SRVResource {
		return dnsmessage.SRVResource{Priority: priority, Weight: 1, Port: port, Target: dnsmessage.MustNewName(target)}
	}
	healthy := zone{
		addresses: map[string][]string{"a.test.": {"127.0.0.2"}, "spare.test.": {"127.0.0.9"}},
		services: map[string][]dnsmessage.SRVResource{"_llm._tcp.test.": {
			service(20, 8000, "spare.test."), service(10, 8000, "a.test."), service(10, 8001, "a.test."), service(10, 8000, "gone.test."),
		}},
	}
	var current atomic.Pointer[zone]
	current.Store(&healthy)
	config := DNS{Name: "_llm._tcp.test", Server: startNameServer(t, &current), Interval: minInterval}
	n := startNode(t, "", Config{DNS: []DNS{config}})
	const fleet = "127.0.0.2:8000, 127.0.0.2:8001"
	n.awaitFleet(fleet)

	config.Scheme = "https"
	startNode(t, "", Config{DNS: []DNS{config}}).awaitFleet("https://a.test:8000, https://a.test:8001, https://gone.test:8000")

	broken := healthy
	broken.failing = dnsmessage.TypeA
	current.Store(&broken)
	n.awaitFailure("server misbehaving", fleet)
}

func TestMissingNameIsBelievedOnlyWhenRepeated(t *testing.T) {
	var current atomic.Pointer[zone]
	current.Store(&zone{})
	source := newDNSSource(DNS{Name: "engines.test", Port: 1, Server: startNameServer(t, &current), Interval: minInterval}, normalize)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	doubted := 0
	source.watch(ctx, func(_ answer, err error) {
		if notFound(err) {
			doubted++
		} else {
			cancel()
		}
	})
	if doubted != absentAfter-1 {
		t.Errorf("doubted %d times", doubted)
	}
}

func TestCancelledLookupLeavesNothingBehind(t *testing.T) {
	for _, config := range []DNS{{Name: "engines.test", Port: 8000}, {Name: "_http._tcp.engines.test", Type: "SRV"}} {
		silent, err := net.ListenPacket("udp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		defer silent.Close()
		others := goleak.IgnoreCurrent()
		config.Server = silent.LocalAddr().String()
		ctx, cancel := context.WithCancel(t.Context())
		go func() { _, _ = newDNSSource(config, normalize).lookup(ctx) }()
		_ = silent.SetDeadline(time.Now().Add(polltest.Patience))
		_, _, err = silent.ReadFrom(make([]byte, 512))
		cancel()
		if err != nil {
			t.Fatalf("no query came: %v", err)
		}
		goleak.VerifyNone(t, others)
	}
}
