package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/bpf/bpftest"
	"warmpath/daemon/daemontest"
)

func TestStreamsAreSteeredToTheLoopWithTheFewest(t *testing.T) {
	t.Parallel()
	bpftest.Require(t)
	const workers = 3
	e := startEngine(t, engine.Options{})
	d := frontOn(t, "on", fmt.Sprint("workers: ", workers), urls(e))
	// Each round finds the counts as the ends of the last have left them.
	for _, leave := range []bool{true, false, false} {
		lift := e.Inject(engine.Fault{AfterTokens: 2, Stall: true})
		var clients []*wire
		var streams []http.Response
		for i := range 2 * workers {
			// By their connections alone, all the streams would go to one worker.
			for range workers - 1 {
				wantStatus(t, dial(t, d).send("GET /v1/models HTTP/1.1\r\nHost: h\r\n\r\n").answer(), http.StatusOK)
			}
			clients = append(clients, dial(t, d).send(post(streamed(say("hi")).JSON())))
			streams = append(streams, clients[i].head())
			eventually(t, "a loop to have the stream", func() bool { return d.Metric("warmpath_loop_streams") == float64(i+1) })
		}
		for worker := range workers {
			if n := d.Metric("warmpath_loop_streams", fmt.Sprintf(`worker="%d"`, worker)); n != 2 {
				t.Errorf("loop %d carries %v streams of %d", worker, n, len(streams))
			}
		}
		if leave {
			for _, client := range clients {
				client.Close()
			}
			waitLoad(t, d, e.URL, 0)
		}
		lift()
		for i := 0; i < len(streams) && !leave; i++ {
			wantReply(t, daemontest.Read(&streams[i], nil), say("hi"))
		}
	}
}

func TestASplitsStreamIsCarriedUntilItEndsOrItsClientLeaves(t *testing.T) {
	underBothProtocols(t, func(t *testing.T, protocol string) {
		h := startHalves(t, protocol, 1, engine.Options{}, "")
		prefill, decode := h.prefill[0], h.decode[0]
		lift := decode.Inject(engine.Fault{Stall: true, AfterTokens: 2})
		c := streamed(say("hello"))
		leaving, staying := begin(t, h.balancer, chatPath, c.JSON()), begin(t, h.balancer, chatPath, c.JSON())
		eventually(t, "the loops to have both streams", func() bool { return h.Metric("warmpath_loop_streams") == 2 })
		leaving.leave()
		eventually(t, "one decode to be closed", func() bool { return decode.Inflight() == 1 })
		waitLoad(t, h.balancer, decode.URL, 1)
		lift()
		wantReply(t, staying.wait(), c)
		for _, e := range []*engine.Server{prefill, decode} {
			waitLoad(t, h.balancer, e.URL, 0)
			wantBlameless(t, h.balancer, e.URL)
		}
	})
}
