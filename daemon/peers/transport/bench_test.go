package transport_test

import (
	"bufio"
	"context"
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
	"warmpath/guards/polltest"
	"warmpath/scheduler"
	"warmpath/scheduler/prefix"
)

const (
	benchEngines = 64
	benchTokens  = 32 << 10
	// These fill half of the engines' caches, and are too many for the processor's.
	benchPrompts = 16 * benchEngines
	benchClients = 128
	// followersVariable makes the test binary play the followers, whose CPU time is then not the leader's.
	followersVariable = "WARMPATH_TEST_FOLLOWERS"
)

var benchCredentials = transport.Credentials{Tokens: []string{"token"}}

func TestMain(m *testing.M) {
	var leader string
	var followers, rate int
	if _, err := fmt.Sscan(os.Getenv(followersVariable), &leader, &followers, &rate); err == nil {
		follow(leader, followers, rate)
	} else {
		m.Run()
	}
}

// joinFleet gives a balancer that is told of the leader. The budget is long, since the followers share one core.
func joinFleet(id, leader string, tr *transport.Transport) (*peers.Node, []*scheduler.Endpoint) {
	n := peers.New(peers.Options{Self: peers.Peer{ID: id, Address: leader}, Scheduler: scheduler.New(scheduler.Options{}), Dial: tr.Dial, Budget: time.Second})
	var members []peers.Member
	var endpoints []*scheduler.Endpoint
	for i := range benchEngines {
		e := scheduler.NewEndpoint(fmt.Sprint("engine-", i), scheduler.EndpointOptions{StaleAfter: time.Hour})
		e.Observe(scheduler.ScrapedLoad{KVUsage: 0.5})
		endpoints, members = append(endpoints, e), append(members, peers.Member{Endpoint: e, Models: []string{"demo"}})
	}
	n.UpdateFleet(members, nil)
	n.SetLines(map[string]peers.Line{"demo": {Leader: peers.Peer{ID: "leader", Address: leader}}})
	return n, endpoints
}

// follow serves as many requests as each line of its input says, and answers with how many the leader has
// not placed. A request's place, first token and end each take a message of their own, unless they meet.
func follow(leader string, followers, rate int) {
	tr := transport.New(func() transport.Credentials { return benchCredentials })
	nodes, candidates := make([]*peers.Node, followers), make([][]*scheduler.Endpoint, followers)
	for i := range nodes {
		nodes[i], candidates[i] = joinFleet(fmt.Sprint(i), leader, tr)
		polltest.Within(polltest.Patience, func() bool { return nodes[i].Status().Elections[0].WithoutLeader == "" })
	}
	chains := make([]*prefix.Chain, benchPrompts)
	for i := range chains {
		text := new(prefix.Builder)
		for message, tokens := range []int{benchTokens / 8, benchTokens * 7 / 8} {
			_, _ = text.WriteString(strings.Repeat(fmt.Sprintf("%8d", message*(i+1)), tokens/2))
			text.EndMessage()
		}
		text.MarkAnchor()
		chains[i] = text.Chain()
	}
	due, done := make(chan int), make(chan bool, benchClients)
	for range benchClients {
		go func() {
			for i := range due {
				via, ticket := rand.IntN(followers), new(scheduler.Ticket)
				req := &scheduler.Request{Chain: chains[i%benchPrompts], PromptTokens: benchTokens, Streamed: true, Model: "demo", Candidates: candidates[via]}
				if err := nodes[via].Acquire(context.Background(), req, ticket); err != nil {
					panic(err)
				}
				time.Sleep(time.Millisecond)
				ticket.FirstToken()
				time.Sleep(time.Millisecond)
				ticket.Usage(benchTokens, ticket.PredictedTokens)
				ticket.Release()
				done <- true
			}
		}()
	}
	for requests, total := 0, uint64(0); ; {
		if _, err := fmt.Scanln(&requests); err != nil {
			return
		}
		go func(start time.Time, requests int) {
			for i := range requests {
				if rate > 0 {
					time.Sleep(time.Until(start.Add(time.Duration(i) * time.Second / time.Duration(rate))))
				}
				due <- i
			}
		}(time.Now(), requests)
		for range requests {
			<-done
		}
		total += uint64(requests)
		alone := total
		for _, n := range nodes {
			alone -= n.Status().ByLeader
		}
		fmt.Println(alone)
	}
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // Its arguments are valid.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

// BenchmarkLeader measures all that a leader does for a follower's request, over gRPC on loopback.
// Run it with -cpu 1. A rate of 0 is as fast as the followers can go.
func BenchmarkLeader(b *testing.B) {
	for _, c := range []struct{ followers, rate int }{{8, 0}, {64, 0}, {64, 1000}} {
		b.Run(fmt.Sprintf("followers=%d/rate=%d", c.followers, c.rate), func(b *testing.B) {
			listener, tr := listen(b), open(b, benchCredentials)
			node, _ := joinFleet("leader", listener.Addr().String(), tr)
			defer node.Close()
			tr.Serve(listener, node.Accept)

			child := exec.CommandContext(b.Context(), "/proc/self/exe")
			child.Env = append(os.Environ(), "GOMAXPROCS=1", fmt.Sprintf("%s=%s %d %d", followersVariable, listener.Addr(), c.followers, c.rate))
			child.Stderr = os.Stderr
			orders, _ := child.StdinPipe()
			reports, _ := child.StdoutPipe()
			if err := child.Start(); err != nil {
				b.Fatal(err)
			}
			defer func() { _, _ = orders.Close(), child.Wait() }()
			serve := func(requests int) {
				fmt.Fprintln(orders, requests)
				if line, err := bufio.NewReader(reports).ReadString('\n'); line != "0\n" {
					b.Fatalf("%q requests were placed without the leader (%v)", line, err)
				}
			}
			serve(benchPrompts)

			b.ReportAllocs()
			b.ResetTimer()
			start := cpuSeconds()
			serve(b.N)
			b.StopTimer()
			b.ReportMetric(float64(b.N)/(cpuSeconds()-start), "placements/cpu-s")
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "placements/s")
		})
	}
}
