package replay

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/publish"
	"warmpath/benchmarks/load"
)

const (
	// DefaultSpeedup is slow enough for two cores to carry the engines, the router and the client.
	DefaultSpeedup = 10
	// SocketBlockTokens is the size of the engines' cache blocks over sockets.
	SocketBlockTokens = 64
	// maxOpenRequests bounds the client. Arrivals beyond it count as failed.
	maxOpenRequests = 8192
	// answerTimeout is in the trace's time.
	answerTimeout = 2 * time.Hour
)

// A SocketRun describes a replay over HTTP. Zero values mean defaults.
type SocketRun struct {
	URL   string // the router, without a route; or several with commas between, of which each request takes any
	Model string // default "demo"
	Form  Form   // default FormChat
	Pace  float64
	// Speedup compresses time. It must be the one that the fleet was started with.
	Speedup int
	// Body, if set, writes each request in place of Form and Model.
	Body func(r *Request, outputTokens int) (route string, body []byte)
}

// request writes r for engines that run Speedup times faster, each of whose tokens stands for as many.
func (run *SocketRun) request(trace *Trace, r *Request) (url string, body []byte, outputTokens int) {
	outputTokens = 1 + (r.OutputTokens-1+run.Speedup/2)/run.Speedup
	var route string
	if run.Body != nil {
		route, body = run.Body(r, outputTokens)
	} else {
		route, body = trace.body(r, run.Form, cmp.Or(run.Model, "demo"), outputTokens)
	}
	return run.anyRouter() + route, body, outputTokens
}

func (run *SocketRun) anyRouter() string {
	routers := strings.Split(run.URL, ",")
	return strings.TrimRight(routers[rand.IntN(len(routers))], "/")
}

// StartFleet serves a fleet whose engines run speedup times faster than real ones. Each token that they
// send stands for speedup tokens, so a stream keeps its length in time without more events a second.
// Engines listen on consecutive ports from listen, or on any free ones when its port is 0.
// The caller closes them.
func StartFleet(fleet Fleet, speedup int, listen string) ([]*engine.Server, error) {
	host, portText, _ := net.SplitHostPort(cmp.Or(listen, "127.0.0.1:0"))
	port, err := strconv.Atoi(portText)
	if err != nil {
		return nil, fmt.Errorf("the engines' address %q is not a host:port", listen)
	}
	var servers []*engine.Server
	for i := range fleet.size() {
		timing := fleet.engine(i)
		timing.PrefillRate *= float64(cmp.Or(speedup, DefaultSpeedup))
		timing.BlockTokens, timing.ChunkTokens = SocketBlockTokens, 2048*cmp.Or(speedup, DefaultSpeedup)
		address := net.JoinHostPort(host, strconv.Itoa(port+i*min(port, 1)))
		options := engine.Options{Timing: timing, NoRecords: true, Listen: address}
		if fleet.Publishes {
			options.Events = &publish.Options{Bind: "tcp://127.0.0.1:0", Replay: "tcp://127.0.0.1:0"}
		}
		server, err := engine.Start(options)
		if err != nil {
			for _, started := range servers {
				started.Close()
			}
			return nil, err
		}
		servers = append(servers, server)
	}
	return servers, nil
}

// AwaitRouter sends a tiny request every 100 ms until the router answers one, or ctx ends.
func AwaitRouter(ctx context.Context, run SocketRun) error {
	client := load.NewClient()
	defer client.CloseIdleConnections()
	probe := &Trace{BlockTokens: messageTokens, Requests: []Request{{PromptTokens: 4}}}
	route, body := probe.body(&probe.Requests[0], FormMessage, cmp.Or(run.Model, "demo"), 1)
	for {
		err := load.Send(ctx, client, run.anyRouter()+route, body).Err
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%s is not serving: %w", run.URL, err)
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// OverSockets plays a trace to any router that fronts a fleet from StartFleet, and waits for the answers.
// Start a fresh fleet and router for each replay, or their caches will be warm.
func OverSockets(ctx context.Context, trace *Trace, run SocketRun) (Result, error) {
	run.Pace, run.Speedup = cmp.Or(run.Pace, 1), cmp.Or(run.Speedup, DefaultSpeedup)
	speedup := time.Duration(run.Speedup)
	client := load.NewClient()
	defer client.CloseIdleConnections()
	var (
		mu    sync.Mutex
		total tally
		sends sync.WaitGroup
	)
	open := make(chan struct{}, maxOpenRequests)
	send := func(i int, due time.Time) {
		defer func() { <-open }()
		ctx, cancel := context.WithTimeout(ctx, answerTimeout/speedup)
		defer cancel()
		url, body, outputTokens := run.request(trace, &trace.Requests[i])
		late := time.Since(due) // counted, so that a client that falls behind hides nothing
		s := load.Send(ctx, client, url, body)
		mu.Lock()
		defer mu.Unlock()
		if s.Err != nil {
			total.fail(s.Err, s.Total*speedup)
			return
		}
		total.add((late+s.TTFT)*speedup, s.Total-s.TTFT, s.PromptTokens, s.CachedTokens, outputTokens)
	}

	start := time.Now()
	for i := 0; i < len(trace.Requests) && ctx.Err() == nil; i++ {
		due := start.Add(time.Duration(float64(trace.Requests[i].At-trace.Requests[0].At)/run.Pace) / speedup)
		select {
		case <-ctx.Done():
			continue
		case <-time.After(time.Until(due)):
		}
		select {
		case open <- struct{}{}:
			sends.Go(func() { send(i, due) })
		default:
			mu.Lock()
			total.fail(fmt.Errorf("%d requests were already open", maxOpenRequests), 0)
			mu.Unlock()
		}
	}
	sends.Wait()
	return total.result(run.URL, run.Pace, time.Since(start)*speedup), ctx.Err()
}
