package e2e

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
)

func TestHTTP2RequestsKeepToTheirTenantsShares(t *testing.T) {
	t.Parallel()
	for cause, c := range map[string]struct {
		limits string
		chat   chat
		share  int
	}{
		"6 connections": {"{connections: 6}", hello, 4},
		"1572864 bytes": {"{body_bytes: 1MiB, buffered_bytes: 1536KiB}", say(strings.Repeat("a", 200<<10)), 4},
	} {
		e := startEngine(t, engine.Options{Timing: engine.Fast()})
		d := speakHTTP2(frontTeams(t, "scheduler: {max_hold: 0}\nlimits: "+c.limits, e.URL))
		lift := e.Inject(engine.Fault{Hang: true, Count: c.share})
		var held []pending
		for i := range c.share {
			held = append(held, begin(t, d, chatPath, c.chat.JSON(), batch...))
			eventually(t, "the request", func() bool { return e.Count() > i })
		}
		wantRefusal(t, d.Chat(c.chat, batch...), http.StatusTooManyRequests, "share of the limit of "+cause)
		// Behind a load balancer, tenants share a connection.
		mustChat(t, d, hello, keyOf("product")...)
		lift()
		for _, request := range held {
			wantReply(t, request.wait(), c.chat)
		}
	}
}

func TestHTTP2ConnectionBelongsToItsTenantBetweenRequests(t *testing.T) {
	t.Parallel()
	d := frontTeams(t, "limits: {connections: 6, head_timeout: 5m}", startEngine(t, engine.Options{Timing: engine.Fast()}).URL)
	ask := func(client framed, status string) framed {
		t.Helper()
		client.post(1, hello.JSON(), "authorization", "Bearer key-of-batch")
		client.expect("1 gets "+status, "1 ends")
		return client
	}
	var kept []framed
	for range 4 {
		kept = append(kept, ask(dialHTTP2(t, d, ""), "200"))
	}
	keyless := ask(dialHTTP2(t, d, ""), "429")
	wantOthersServed(t, d)

	// Past the limit, the connection without a tenant gives way, and the others don't.
	silent := []*wire{dial(t, d)}
	eventually(t, "the connection to be closed", func() bool {
		silent = append(silent, dial(t, d))
		time.Sleep(100 * time.Millisecond)
		return d.Metric("warmpath_http2_connections") == 4
	})
	for _, client := range silent {
		client.Close()
	}
	keyless.expect(goAwayNotice)
	keyless.wire.Close()
	for _, client := range kept {
		client.post(3, hello.JSON(), "authorization", "Bearer key-of-batch")
		client.expect("3 gets 200", "3 ends")
		client.wire.Close()
	}
	eventually(t, "the connections to be given back", func() bool { return d.Metric("warmpath_tenant_connections") == 0 })
}
