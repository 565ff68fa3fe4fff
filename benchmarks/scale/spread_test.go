package scale

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"warmpath/bpf/bpftest"
	"warmpath/daemon/daemontest"
	"warmpath/guards/polltest"
)

const (
	spreadLoops, idleClients, busyClients = 4, 200, 8
	spreadTrials, spreadEvents            = 50, 20

	spreadEvent = "data: {\"choices\":[]}\n\n"
)

// BenchmarkSpread has a few busy clients among many idle ones, and reports the busiest loop's share of
// the events. The busy ones either stream as soon as they connect, or wake once all have connected.
func BenchmarkSpread(b *testing.B) {
	for _, clients := range []string{"arriving", "waking"} {
		for _, path := range []string{"steered", "hashed"} {
			b.Run(clients+"/"+path, func(b *testing.B) {
				s := startSpread(b, path == "steered")
				var mean, worst float64
				for trial := range spreadTrials {
					share := s.trial(rand.New(rand.NewPCG(uint64(trial), 0)), clients == "waking")
					mean, worst = mean+share/spreadTrials, max(worst, share)
				}
				limit := 100.0
				if clients == "arriving" && path == "steered" {
					limit = 110.0 / spreadLoops
				}
				atMost(b, mean, limit, "mean-%")
				b.ReportMetric(worst, "worst-%")
			})
		}
	}
}

// spread is a daemon whose engine sends a stream an event only when told to, so that each is one read.
type spread struct {
	*daemontest.Daemon
	b *testing.B
	// streams has a channel from each stream that begins. Sending on it makes an event, and closing it the end.
	streams chan chan struct{}
}

func startSpread(b *testing.B, steered bool) *spread {
	s, fastPath := &spread{b: b, streams: make(chan chan struct{}, 1)}, "off"
	if steered {
		bpftest.Require(b)
		fastPath = "on"
	}
	engines := startMocks(b, 1, mockOptions{Chat: func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		next := make(chan struct{})
		s.streams <- next
		for more := true; more; _, more = <-next {
			_, _ = io.WriteString(w, spreadEvent) // The client checks what arrives.
			_ = http.NewResponseController(w).Flush()
		}
	}})
	yaml := fmt.Sprintf("workers: %d\nprobes: {}\n%s", spreadLoops, endpointsYAML(engines))
	s.Daemon = daemontest.Start(b, daemontest.Options{YAML: yaml, Program: daemontest.Build(b), FastPath: fastPath})
	return s
}

// trial returns the busiest loop's share of the events, in percent.
func (s *spread) trial(random *rand.Rand, waking bool) float64 {
	busy := random.Perm(idleClients + busyClients)[:busyClients]
	var conns []net.Conn
	var streams []openStream
	for i := range idleClients + busyClients {
		conn, err := net.Dial("tcp", s.Addr)
		must(s.b, err)
		if conns = append(conns, conn); slices.Contains(busy, i) && !waking {
			streams = append(streams, s.stream(conn))
		} else {
			_, err = io.Copy(io.Discard, s.ask(conn, http.MethodGet, "/v1/models", ""))
			must(s.b, err)
		}
	}
	for _, i := range busy[len(streams):] {
		streams = append(streams, s.stream(conns[i]))
	}
	polltest.Eventually(s.b, "the loops to have the streams", func() bool { return s.Metric("warmpath_loop_streams") == busyClients })

	before := s.eventsByLoop()
	for _, stream := range streams {
		for range spreadEvents {
			stream.next <- struct{}{}
			s.readEvent(stream.body)
		}
	}
	var most, all float64
	for loop, events := range s.eventsByLoop() {
		most, all = max(most, events-before[loop]), all+events-before[loop]
	}
	if all != busyClients*spreadEvents {
		s.b.Fatalf("the loops counted %v events of %d", all, busyClients*spreadEvents)
	}

	for _, stream := range streams {
		close(stream.next)
		_, err := io.Copy(io.Discard, stream.body)
		must(s.b, err)
	}
	for _, conn := range conns {
		conn.Close()
	}
	polltest.Eventually(s.b, "the clients to be gone", func() bool { return s.Metric("warmpath_connections") == 0 })
	return 100 * most / all
}

type openStream struct {
	next chan struct{}
	body io.Reader
}

func (s *spread) stream(conn net.Conn) openStream {
	body := s.ask(conn, http.MethodPost, daemontest.ChatPath, daemontest.Chat{Turns: []string{"Hello"}, Stream: true}.JSON())
	s.readEvent(body)
	return openStream{<-s.streams, body}
}

func (s *spread) ask(conn net.Conn, method, path, body string) io.Reader {
	request, err := http.NewRequest(method, s.URL+path, strings.NewReader(body))
	must(s.b, err)
	must(s.b, request.Write(conn))
	response, err := http.ReadResponse(bufio.NewReader(conn), request) //nolint:bodyclose // The connection is closed instead.
	if must(s.b, err); response.StatusCode != http.StatusOK {
		s.b.Fatalf("%s: %s", path, response.Status)
	}
	return response.Body
}

func (s *spread) readEvent(body io.Reader) {
	got := make([]byte, len(spreadEvent))
	if _, err := io.ReadFull(body, got); err != nil || string(got) != spreadEvent {
		s.b.Fatalf("the client got %q and %v", got, err)
	}
}

func (s *spread) eventsByLoop() (events [spreadLoops]float64) {
	for loop := range events {
		events[loop] = s.Metric("warmpath_loop_events_total", fmt.Sprintf(`worker="%d"`, loop))
	}
	return events
}
