package e2e

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
)

func TestFixedLimitsAndTheirRefusals(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	body := say("hi").JSON()
	headers := func(n int) string { return post(body, strings.Split(strings.Repeat(",X: 1", n-3), ",")[1:]...) }
	head := func(n int) string { return post(body, "X: "+strings.Repeat("x", n-len(post(body, "X: "))+len(body))) }
	depth := func(n int) string { return post(with(body, `"a":`+strings.Repeat("[", n)+strings.Repeat("]", n))) }
	extension := func(n int) string { return chunkedLine + chunk(body) + "0;" + strings.Repeat("x", n-3) + "\r\n\r\n" }
	trailers := func(n int) string {
		return chunkedLine + chunk(body) + "0\r\nX: " + strings.Repeat("x", n-5) + "\r\n\r\n"
	}
	parts := func(n int) string {
		form := strings.Repeat("--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\nx\r\n", n) + "--b--\r\n"
		return strings.NewReplacer(chatPath, "/v1/audio/transcriptions", "application/json", "multipart/form-data; boundary=b").Replace(post(form))
	}
	for _, limit := range []struct {
		name         string
		spell        func(int) string
		most, status int
	}{
		{"head bytes", head, 65536, 431},
		{"headers", headers, 256, 431},
		{"JSON depth", depth, 4096, 400},
		{"chunk line", extension, 4096, 400},
		{"trailer bytes", trailers, 65536, 400},
		{"form parts", parts, 256, 400},
	} {
		t.Run(limit.name, func(t *testing.T) {
			if a := dial(t, d).send(limit.spell(limit.most)).answer(); a.Endpoint() != e.URL {
				t.Errorf("at the limit: %s", show(a))
			}
			before := e.Count()
			for _, n := range []int{limit.most + 1, 20 * limit.most} {
				wantRefusal(t, dial(t, d).send(limit.spell(n)).answer(), limit.status, fmt.Sprint(limit.most))
			}
			if e.Count() != before {
				t.Error("a request past the limit reached the engine")
			}
		})
	}
}

func TestGzipIsBoundedAfterInflating(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "limits: {body_bytes: 1MiB}", e.URL)
	wantRefusal(t, d.Post(chatPath, strings.Repeat(gzipped(strings.Repeat(" ", 1<<20)), 400), "Content-Encoding", "gzip"), 413, "1048576")
	wantUntouched(t, e)
	wantReply(t, d.Post(chatPath, gzipped(withImage(1<<20-len(withImage(0)))), "Content-Encoding", "gzip"), say("hi"))
	eventually(t, "the memory to be freed", func() bool { return d.Metric("warmpath_buffered_request_bytes") == 0 })
}

func TestTotalBufferedBytesAreCapped(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "limits: {body_bytes: 1MiB, buffered_bytes: 4MiB}\nscheduler: {max_hold: 0}", e.URL)
	lift := e.Inject(engine.Fault{Hang: true})
	var held []*wire
	for refused := false; !refused; {
		if len(held) > 4 {
			t.Fatalf("%d bodies of nearly 1 MiB are held", len(held))
		}
		client := dial(t, d).send(post(withImage(1000 << 10)))
		eventually(t, "the request to be sent or refused", func() bool {
			refused = d.Metric("warmpath_refusals_total") > 0
			return refused || e.Count() > len(held)
		})
		if !refused {
			held = append(held, client)
			continue
		}
		a := client.answer()
		if wantRefusal(t, a, 429, "4194304"); a.Header.Get("Retry-After") == "" || len(held) < 2 {
			t.Errorf("refused after %d bodies, with %v", len(held), a.Header)
		}
	}
	lift()
	for _, client := range held {
		wantReply(t, client.answer(), say("hi"))
	}
	wantReply(t, d.Post(chatPath, withImage(1000<<10)), say("hi"))
}

func TestStreamDoesNotHoldItsRequestBody(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	e.Inject(engine.Fault{Stall: true, AfterTokens: 2})
	d := front(t, "", e.URL)
	readExactly(t, dial(t, d).send(post(with(withImage(6<<20), `"stream":true`))).head().Body, "data: ")
	eventually(t, "the body to be let go", func() bool { return d.Metric("warmpath_buffered_request_bytes") == 0 })
}

func TestConnectionLimit(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		d := front(t, "limits: {connections: 3}", startEngine(t, engine.Options{}).URL)
		request := post(say("hi").JSON())
		var clients []*wire
		for i := range 3 {
			clients = append(clients, dial(t, d))
			wantStatus(t, clients[i].send(request).answer(), 200)
		}
		extra := dial(t, d)
		wantRefusal(t, extra.send(request).answer(), 503, "3 connections")
		wantStatus(t, clients[1].send(request).answer(), 200)
		extra.Close()
		clients[0].Close()
		eventually(t, "room", func() bool { return d.Metric("warmpath_connections") == 2 })
		wantStatus(t, dial(t, d).send(request).answer(), 200)
	})
}

func TestPipelinedBytesAreBounded(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	lift := e.Inject(engine.Fault{Hang: true})
	d := front(t, "", e.URL)
	client := dial(t, d).send(post(say("first").JSON()))
	waitLoad(t, d, e.URL, 1)
	client.send(post(withImage(40 << 20)))
	if held := d.Metric("warmpath_buffered_request_bytes"); held > 9<<20 {
		t.Errorf("%v bytes are held behind an unanswered request", held)
	}
	lift()
	wantReply(t, client.answer(), say("first"))
	wantRefusal(t, client.answer(), 429, "pipelined")
}

func TestSlowAndSilentClientsTimeOut(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "limits: {head_timeout: 1s, body_timeout: 1s, idle_timeout: 1s}", e.URL)
		trickling := func(start, drip string) *wire {
			client := dial(t, d).send(start)
			go func() {
				for range 2 * patience / (50 * time.Millisecond) {
					if _, err := io.WriteString(client, drip); err != nil {
						return
					}
					time.Sleep(50 * time.Millisecond)
				}
			}()
			return client
		}
		idle := dial(t, d)
		wantStatus(t, idle.send("GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n").answer(), 200)
		quiet := []*wire{idle, dial(t, d), trickling("", "\r\n")}
		late := map[*wire]string{
			dial(t, d).send(chatLine):                                  "headers",
			trickling(chatLine+"X: ", "x"):                             "headers",
			dial(t, d).send(chatLine + "Content-Length: 9\r\n\r\n"):    "body",
			trickling(chatLine+"Content-Length: 100000\r\n\r\n{", " "): "body",
			trickling(chunkedLine, chunk(" ")):                         "body",
		}
		for client, part := range late {
			wantRefusal(t, client.answer(), 408, part, "1s")
			client.Close()
		}
		for _, client := range quiet {
			client.wantClosed()
		}
		eventually(t, "every connection to go", func() bool { return d.Metric("warmpath_connections") == 0 })
		wantUntouched(t, e)
	})
}

func TestARewrittenBodyCountsTwiceUntilItIsLetGo(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "aliases: {chat: demo}", e.URL)
	lift := e.Inject(engine.Fault{Hang: true})
	client := dial(t, d).send(post(strings.Replace(withImage(1000<<10), `"demo"`, `"chat"`, 1)))
	eventually(t, "the request to be sent", func() bool { return e.Count() == 1 })
	if held := d.Metric("warmpath_buffered_request_bytes"); held < 2*1000<<10 {
		t.Errorf("%v bytes are counted", held)
	}
	lift()
	wantReply(t, client.answer(), say("hi"))
	eventually(t, "both to be let go", func() bool { return d.Metric("warmpath_buffered_request_bytes") == 0 })
}

// The configuration accepts a total that equals the largest body, so that body must then fit.
func TestLargestBodyFitsTheSmallestTotal(t *testing.T) {
	t.Parallel()
	d := front(t, "limits: {body_bytes: 3000000, buffered_bytes: 3000000}", startEngine(t, engine.Options{}).URL)
	wantReply(t, d.Post(chatPath, withImage(3_000_000-len(withImage(0)))), say("hi"))
}

// Announcing a body costs a client nothing, so it must not use up what other clients need.
func TestAnnouncedBodiesDoNotStarveRealOnes(t *testing.T) {
	t.Parallel()
	d := front(t, "limits: {body_bytes: 1MiB, buffered_bytes: 4MiB}", startEngine(t, engine.Options{}).URL)
	for range 64 {
		dial(t, d).send(chatLine + "Expect: 100-continue\r\nContent-Length: 1000000\r\n\r\n").head()
	}
	mustChat(t, d, say("hi"))
}
