package kvevents

import (
	"net"
	"net/netip"
	"slices"
	"testing"
)

func TestSharedSockets(t *testing.T) {
	hosts := Hosts{
		"gpu1": {netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")}, "gpu1.internal": {netip.MustParseAddr("::ffff:10.0.0.1")},
		"gpu2": {netip.MustParseAddr("10.0.0.2")},
	}
	f := func(a, b Options, want string) {
		t.Helper()
		var r Registry[string]
		r.Set("a", a.Claims(hosts))
		affected := r.Set("b", b.Claims(hosts))
		rival, got, shared := r.Rival("a")
		_, _, mutual := r.Rival("b")
		if got != want || shared != (rival == "b") || mutual != shared || slices.Contains(affected, "a") != shared {
			t.Errorf("%+v beside %+v: shares %q with %q (mutual %v, affected %v), want %q", a, b, got, rival, mutual, affected, want)
		}
		affected = r.Set("b", nil)
		if _, _, still := r.Rival("a"); still || slices.Contains(affected, "a") != shared {
			t.Errorf("%+v after its rival left: shared %v, affected %v", a, still, affected)
		}
		r.Set("a", nil)
		if len(r.claims)+len(r.sockets) > 0 {
			t.Errorf("the empty registry holds %v and %v", r.claims, r.sockets)
		}
	}
	connect := func(address string) Options { return Options{Connect: address} }
	bind := func(address string) Options { return Options{Bind: address} }

	f(connect("tcp://gpu1:5557"), connect("tcp://gpu2:5557"), "")
	f(connect("tcp://gpu1:5557"), connect("tcp://gpu1:5567"), "")
	for _, spelling := range []string{"gpu1", "GPU1", "gpu1.", "gpu1.internal", "10.0.0.1", "[fd00:0::1]"} {
		f(connect("tcp://gpu1:5557"), connect("tcp://"+spelling+":5557"), "tcp://gpu1:5557")
	}
	for _, spelling := range []string{"localhost", "[::1]", "0.0.0.0", "[::ffff:127.0.0.1]"} {
		f(connect("tcp://127.0.0.1:5557"), connect("tcp://"+spelling+":5557"), "tcp://127.0.0.1:5557")
	}
	f(connect("tcp://127.0.0.1:5557"), connect("tcp://127.0.0.2:5557"), "")
	f(connect("ipc:///run/a"), connect("ipc:///run/./a"), "ipc:///run/a")
	f(connect("ipc:///run/a"), connect("ipc:///run/b"), "")

	// Ranks move up the ports.
	f(Options{Connect: "tcp://gpu1:5557", Rank: 1}, connect("tcp://gpu1:5558"), "tcp://gpu1:5558")
	f(Options{Connect: "tcp://gpu1:5557", Rank: 1}, connect("tcp://gpu1:5557"), "")
	f(Options{Connect: "tcp://gpu1:5557", Replay: "tcp://gpu1:5558"}, Options{Connect: "tcp://gpu1:5557", Replay: "tcp://gpu1:5558", Rank: 1}, "tcp://gpu1:5558")

	// Topics divide a publisher, but not a replay.
	f(Options{Connect: "tcp://gpu1:1", Topic: "a"}, Options{Connect: "tcp://gpu1:1", Topic: "b"}, "")
	f(Options{Connect: "tcp://gpu1:1", Topic: "e1"}, Options{Connect: "tcp://gpu1:1", Topic: "e10"}, "tcp://gpu1:1")
	f(Options{Connect: "tcp://gpu1:1", Replay: "tcp://gpu1:9", Topic: "a"}, Options{Connect: "tcp://gpu1:2", Replay: "tcp://gpu1:9", Topic: "b"}, "tcp://gpu1:9")

	f(bind("tcp://*:5557"), bind("tcp://*:5558"), "")
	f(bind("tcp://*:5557"), bind("tcp://10.0.0.9:5557"), "tcp://*:5557")
	f(bind("tcp://0.0.0.0:5557"), Options{Bind: "tcp://10.0.0.9:5556", Rank: 1}, "tcp://0.0.0.0:5557")
	f(bind("tcp://10.0.0.1:5557"), bind("tcp://10.0.0.10:5557"), "")
	f(bind("tcp://*:5557"), connect("tcp://gpu1:5557"), "")
	f(bind("ipc:///run/a"), bind("ipc:///run/a"), "ipc:///run/a")
	f(Options{Bind: "tcp://*:1", Replay: "tcp://gpu1:9"}, Options{Bind: "tcp://*:2", Replay: "tcp://gpu1:9"}, "tcp://gpu1:9")
}

func TestEveryAddressOfThisMachineResolvesToOne(t *testing.T) {
	interfaces, err := net.InterfaceAddrs()
	if err != nil {
		t.Fatal(err)
	}
	names := []string{"localhost"}
	for _, a := range interfaces {
		names = append(names, netip.MustParsePrefix(a.String()).Addr().String())
	}
	for _, name := range names {
		hosts, err := Options{Connect: "tcp://" + net.JoinHostPort(name, "5557")}.Resolve(t.Context())
		if err != nil || !slices.Contains(hosts[name], loopback) {
			t.Errorf("%s resolves to %v, %v", name, hosts, err)
		}
	}
	hosts, err := Options{Bind: "tcp://*:5557", Replay: "tcp://192.0.2.1:5558"}.Resolve(t.Context())
	if err != nil || len(hosts) != 1 || slices.Contains(hosts["192.0.2.1"], loopback) {
		t.Errorf("another machine resolves to %v, %v", hosts, err)
	}
}
