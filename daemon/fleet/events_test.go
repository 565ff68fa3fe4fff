package fleet

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	sim "warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/publish"
	"warmpath/daemon/config"
	"warmpath/daemon/membership"
	"warmpath/guards/polltest"
)

func publishing(t *testing.T) *sim.Server {
	return sim.StartFor(t, sim.Options{Events: &publish.Options{Bind: "tcp://127.0.0.1:0"}})
}

func following(s *sim.Server, address string) membership.Endpoint {
	return endpoint(s.URL, config.EndpointOptions{KVEvents: &config.KVEvents{Connect: address}})
}

// wantEvents checks whether a rank's events are followed. If not, its status must name the rival.
func (r *rig) wantEvents(id, rival string) {
	r.t.Helper()
	for _, e := range r.Endpoints(r.URLs()) {
		if e.ID == id {
			named := strings.HasPrefix(e.KVEvents, "not trusted") && strings.Contains(e.KVEvents, rival+";")
			if followed := r.member(id).KVEvents; followed != (rival == "") || named == followed {
				r.t.Errorf("%s: followed is %v and the status %q; want the rival %q", id, followed, e.KVEvents, rival)
			}
			return
		}
	}
	r.t.Errorf("there is no %s", id)
}

func TestSharedPublisherIsFollowedByNobodyUntilTheConflictEnds(t *testing.T) {
	a, b := publishing(t), publishing(t)
	first, second := a.Publisher(0).Bind, b.Publisher(0).Bind
	subscribers := func(onA, onB int) {
		t.Helper()
		polltest.Eventually(t, fmt.Sprint(onA, " and ", onB, " subscribers"), func() bool {
			return a.Publisher(0).Subscribers() == onA && b.Publisher(0).Subscribers() == onB
		})
	}
	r := newRig(t)
	r.set([]membership.Endpoint{following(a, first)})
	r.wantEvents(a.URL, "")
	subscribers(1, 0)

	share := func() {
		t.Helper()
		r.set([]membership.Endpoint{following(b, strings.Replace(first, "127.0.0.1", "localhost", 1))})
		r.wantEvents(a.URL, b.URL)
		r.wantEvents(b.URL, a.URL)
		subscribers(0, 0)
	}
	share()
	r.set([]membership.Endpoint{following(b, second)})
	r.wantEvents(a.URL, "")
	r.wantEvents(b.URL, "")
	subscribers(1, 1)

	share()
	r.set(nil, b.URL)
	r.wantEvents(a.URL, "")
	subscribers(1, 0)

	r.StopEvents()
	subscribers(0, 0)
	if r.member(a.URL).KVEvents {
		t.Error("routing still counts on events that have stopped")
	}
}

// reservePorts returns the first of n loopback ports in a row, which refuse connections until the test ends.
func reservePorts(t *testing.T, n int) int {
	bind := func(port int) (int, error) {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { unix.Close(fd) })
		if err := unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port}); err != nil {
			return 0, err
		}
		bound, err := unix.Getsockname(fd)
		if err != nil {
			t.Fatal(err)
		}
		return bound.(*unix.SockaddrInet4).Port, nil
	}
	for range 100 {
		first, err := bind(0)
		for i := 1; i < n && err == nil; i++ {
			_, err = bind(first + i)
		}
		if err == nil {
			return first
		}
	}
	t.Fatalf("no %d ports in a row are free", n)
	return 0
}

func TestOnlyTheRanksWhosePortsOverlapLoseTheirEvents(t *testing.T) {
	a, b := sim.StartFor(t, sim.Options{Ranks: 2}), sim.StartFor(t, sim.Options{Ranks: 2})
	lift := a.Inject(sim.Fault{Path: "/metrics", Status: 500})
	port := reservePorts(t, 3)
	wanted := []membership.Endpoint{following(a, fmt.Sprint("tcp://:", port)), following(b, fmt.Sprint("tcp://:", port+1))}
	r := newRig(t)
	r.set(wanted)
	r.wantEvents(b.URL+"#0", "")
	lift()
	polltest.Eventually(t, "ranks", func() bool { return r.member(a.URL + "#1").Healthy })
	r.wantEvents(a.URL+"#0", "")
	r.wantEvents(a.URL+"#1", b.URL+"#0")
	r.wantEvents(b.URL+"#0", a.URL+"#1")
	r.wantEvents(b.URL+"#1", "")

	found, err := Inspect(t.Context(), membership.Change{Probes: quickProbes, Endpoints: wanted}, r)
	if err != nil {
		t.Fatal(err)
	}
	for i, want := range []string{"refused", b.URL + "#0", a.URL + "#1", "refused"} {
		if got := found[i/2].Events[i%2]; !strings.Contains(got.Problem, want) {
			t.Errorf("Inspect found %+v at rank %d of engine %d, want %q", got, i%2, i/2, want)
		}
	}
}
