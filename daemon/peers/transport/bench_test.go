package transport_test

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"warmpath/daemon/peers"
	"warmpath/daemon/peers/transport"
	"warmpath/daemon/peers/wire"
	"warmpath/scheduler"
	"warmpath/scheduler/prefix"
)

const (
	benchTokens = 32 << 10
	// These fill half of the caches of 64 engines, and are too many for the processor's.
	benchPrompts = 1024
	// So many requests at most are unanswered, and so many hold a place.
	benchAsking, benchRunning = 256, 256
	// followersVariable makes the test binary play the followers, whose CPU time is then not the leader's.
	followersVariable = "WARMPATH_TEST_FOLLOWERS"
)

var benchCredentials = transport.Credentials{Tokens: []string{"token"}}

func TestMain(m *testing.M) {
	var leader string
	var engines, followers, rate int
	if _, err := fmt.Sscan(os.Getenv(followersVariable), &leader, &engines, &followers, &rate); err == nil {
		newCrowd(leader, engines, followers).obey(rate)
	} else {
		m.Run()
	}
}

func benchEndpoints(engines int) (endpoints []*scheduler.Endpoint) {
	for i := range engines {
		e := scheduler.NewEndpoint(fmt.Sprint("engine-", i), scheduler.EndpointOptions{StaleAfter: time.Hour})
		e.Observe(scheduler.ScrapedLoad{KVUsage: 0.5})
		endpoints = append(endpoints, e)
	}
	return endpoints
}

// A crowd sends what followers would. Whole followers cost as much as their leader, so one core of them
// could not load it. A request's id is its follower's index, modulo their number.
type crowd struct {
	conns    []peers.Conn
	requests []wire.Request
	asking   chan struct{}
	granted  chan *wire.Grant
	running  []*wire.Grant
}

func newCrowd(leader string, engines, followers int) *crowd {
	c := &crowd{asking: make(chan struct{}, benchAsking), granted: make(chan *wire.Grant, benchAsking)}
	var candidates []byte
	for _, e := range benchEndpoints(engines) {
		candidates = binary.LittleEndian.AppendUint64(candidates, e.Hash())
	}
	for i := range benchPrompts {
		text := new(prefix.Builder)
		for message, tokens := range []int{benchTokens / 8, benchTokens * 7 / 8} {
			_, _ = text.WriteString(strings.Repeat(fmt.Sprintf("%8d", message*(i+1)), tokens/2))
			text.EndMessage()
		}
		text.MarkAnchor()
		c.requests = append(c.requests, wire.Request{Chain: text.Chain().Append(nil), Candidates: candidates, PromptTokens: benchTokens, Model: "demo", Streamed: true})
	}
	tr := transport.New(func() transport.Credentials { return benchCredentials })
	for i := range followers {
		c.conns = append(c.conns, tr.Dial(leader, c))
		c.conns[i].Send(wire.Append(nil, &wire.Hello{Version: wire.Version, From: fmt.Sprint(i), Budget: peers.DefaultBudget}))
	}
	return c
}

func (c *crowd) send(id uint64, m wire.Message) {
	c.conns[id%uint64(len(c.conns))].Send(wire.Append(nil, m))
}

func (*crowd) Closed(cause error) { panic(cause) }

func (c *crowd) Receive(frame []byte) {
	_ = wire.Decode(frame, func(m wire.Message) error {
		switch m := m.(type) {
		case *wire.Grant:
			c.granted <- m
		case *wire.Refuse:
			panic(fmt.Sprintf("the leader refused: %+v", m))
		}
		return nil
	})
}

// obey has as many requests placed as each line of its input says, and answers with the mean time that took.
func (c *crowd) obey(rate int) {
	for requests := 0; ; {
		if _, err := fmt.Scanln(&requests); err != nil {
			return
		}
		start, asked := time.Now(), make(chan time.Duration)
		go c.ask(start, requests, rate, asked)
		var answered time.Duration
		for range requests {
			g := <-c.granted
			answered += time.Since(start)
			<-c.asking
			c.send(g.ID, &wire.FirstToken{ID: g.ID})
			if c.running = append(c.running, g); len(c.running) > benchRunning {
				g, c.running = c.running[0], c.running[1:]
				c.send(g.ID, &wire.End{ID: g.ID, How: wire.Served, PromptTokens: benchTokens, CachedTokens: g.PredictedTokens, OutputTokens: 100})
			}
		}
		fmt.Println((answered - <-asked).Seconds() / float64(requests))
	}
}

func (c *crowd) ask(start time.Time, requests, rate int, sum chan<- time.Duration) {
	var asked time.Duration
	for i := range requests {
		if rate > 0 {
			time.Sleep(time.Until(start.Add(time.Duration(i) * time.Second / time.Duration(rate))))
		}
		c.asking <- struct{}{}
		asked += time.Since(start)
		id := rand.Uint64()
		c.send(id, &wire.Ask{ID: id, Request: c.requests[i%benchPrompts]})
	}
	sum <- asked
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // Its arguments are valid.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

// BenchmarkLeader measures all that a leader does for a follower's request, over gRPC on loopback: its
// place, its first token and its end. Run it with -cpu 1. A rate of 0 is as fast as the leader can go.
func BenchmarkLeader(b *testing.B) {
	for _, c := range []struct{ engines, followers, rate int }{{64, 8, 0}, {64, 64, 0}, {64, 64, 1000}} {
		b.Run(fmt.Sprintf("engines=%d/followers=%d/rate=%d", c.engines, c.followers, c.rate), func(b *testing.B) {
			node := peers.New(peers.Options{Self: peers.Peer{ID: "leader"}, Scheduler: scheduler.New(scheduler.Options{})})
			defer node.Close()
			for _, e := range benchEndpoints(c.engines) {
				node.UpdateFleet([]peers.Member{{Endpoint: e, Models: []string{"demo"}}}, nil)
			}
			listener := listen(b)
			open(b, benchCredentials).Serve(listener, node.Accept)

			child := exec.CommandContext(b.Context(), "/proc/self/exe")
			child.Env = append(os.Environ(), "GOMAXPROCS=1", fmt.Sprintf("%s=%s %d %d %d", followersVariable, listener.Addr(), c.engines, c.followers, c.rate))
			child.Stderr = os.Stderr
			orders, _ := child.StdinPipe()
			reports, _ := child.StdoutPipe()
			if err := child.Start(); err != nil {
				b.Fatal(err)
			}
			defer func() { _, _ = orders.Close(), child.Wait() }()
			serve := func(requests int) (meanSeconds float64) {
				fmt.Fprintln(orders, requests)
				if _, err := fmt.Fscanln(bufio.NewReader(reports), &meanSeconds); err != nil {
					b.Fatalf("the followers have failed: %v", err)
				}
				return meanSeconds
			}
			serve(2 * benchPrompts)

			b.ReportAllocs()
			b.ResetTimer()
			start := cpuSeconds()
			wait := serve(b.N)
			b.StopTimer()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "placements/s")
			b.ReportMetric(1e6*(cpuSeconds()-start)/float64(b.N), "cpu-µs/op")
			b.ReportMetric(1e3*wait, "wait-ms")
		})
	}
}
