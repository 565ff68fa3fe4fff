package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
)

func TestWhatEnginesReallySend(t *testing.T) {
	const ok = "HTTP/1.1 200 OK\r\nConnection: close\r\n"
	events := event("a") + event("b")
	cases := []struct {
		name, wire string
		status     int
		body       string
	}{
		{"a length", ok + "content-length:2\r\n\r\n{}", 200, "{}"},
		{"an empty body", ok + "Content-Length: 0\r\n\r\n", 200, ""},
		{"no reason phrase", "HTTP/1.1 200\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}", 200, "{}"},
		{"1xx first", "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + ok + "Content-Length: 2\r\n\r\n{}", 200, "{}"},
		{"204", "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n", 204, ""},
		{"a redirect", "HTTP/1.1 307 Temporary Redirect\r\nConnection: close\r\nLocation: /a\r\nContent-Length: 0\r\n\r\n", 307, ""},
		{"chunks across events", streamHead + chunk(events[:7]) + chunk(events[7:]) + chunk(""), 200, events},
		{"extensions and trailers", streamHead + fmt.Sprintf("%X;a=b\r\n%s\r\n0\r\nX-Sum: 1\r\n\r\n", len(events), events), 200, events},
		{"a stream ended by close", ok + "Content-Type: text/event-stream\r\n\r\n" + events, 200, events},
		{"HTTP/1.0 ended by close", "HTTP/1.0 200 OK\r\n\r\n{}", 200, "{}"},
		{"nothing, ended by close", ok + "\r\n", 200, ""},
		{"a compressed body", ok + "Content-Encoding: gzip\r\n\r\n" + gzipped("{}"), 200, gzipped("{}")},
	}
	onBothPaths(t, func(t *testing.T, front fronter) {
		url := onTheWire(t, func(conn net.Conn, r *http.Request) {
			index, _ := strconv.Atoi(r.Header.Get("X-Case"))
			size, _ := strconv.Atoi(r.Header.Get("X-Size"))
			for rest := cases[index].wire; rest != ""; rest = rest[min(size, len(rest)):] {
				fmt.Fprint(conn, rest[:min(size, len(rest))])
				time.Sleep(20 * time.Microsecond)
			}
		})
		d := front(t, "", url)
		client := dial(t, d)
		for i, c := range cases {
			for _, size := range []int{1, 7, 1000} {
				request := post(say("hi").JSON(), fmt.Sprint("X-Case: ", i), fmt.Sprint("X-Size: ", size))
				for _, a := range []answer{client.send(request).answer(), dial(t, d).send(strings.Replace(request, "HTTP/1.1", "HTTP/1.0", 1)).answer()} {
					if a.Status != c.status || a.Body != c.body || a.Err != nil {
						t.Fatalf("%s, in pieces of %d: %s", c.name, size, show(a))
					}
				}
			}
		}
		wantBlameless(t, d, url)
	})
}

func TestTrailersReachTheClient(t *testing.T) {
	t.Parallel()
	d := front(t, "", onTheWire(t, func(conn net.Conn, _ *http.Request) {
		fmt.Fprint(conn, streamHead, chunk(event("a")), "0\r\nX-Sum: 1\r\n\r\n")
	}))
	response, err := d.Open(t.Context(), http.MethodPost, d.URL+chatPath, streamed(say("hi")).JSON())
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if _, err := io.ReadAll(response.Body); err != nil || response.Trailer.Get("X-Sum") != "1" {
		t.Errorf("got the trailers %v and %v", response.Trailer, err)
	}
}

func TestEarlyAnswerBeforeTheUploadEnds(t *testing.T) {
	const refusal = `{"error":{"message":"too large for me"}}`
	onBothPaths(t, func(t *testing.T, front fronter) {
		over := make(chan struct{})
		defer close(over)
		url := scripted(t, func(w http.ResponseWriter, r *http.Request) {
			conn, _, err := http.NewResponseController(w).Hijack()
			if err != nil {
				return
			}
			defer conn.Close()
			fmt.Fprintf(conn, "HTTP/1.1 %s Early\r\nContent-Length: %d\r\n\r\n%s", r.Header.Get("X-Status"), len(refusal), refusal)
			if r.Header.Get("X-Then") == "stop reading" {
				<-over
			}
		})
		d := front(t, "", url)
		body := withImage(12 << 20)
		for _, c := range [][2]string{{"413", "stop reading"}, {"200", "stop reading"}, {"413", "close"}} {
			if a := d.Post(chatPath, body, "X-Status", c[0], "X-Then", c[1]); fmt.Sprint(a.Status) != c[0] || a.Body != refusal {
				t.Errorf("the engine says %s, then does a %s: got %s", c[0], c[1], show(a))
			}
		}
		wantBlameless(t, d, url)
	})
}

func TestBodyEndedByAResetIsNotWhole(t *testing.T) {
	t.Parallel()
	received := make(chan struct{})
	d := front(t, "", onTheWire(t, func(conn net.Conn, _ *http.Request) {
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n", event("a"))
		<-received
		_ = conn.(*net.TCPConn).SetLinger(0)
	}))
	body := dial(t, d).send(post(streamed(say("hi")).JSON())).head().Body
	readExactly(t, body, event("a"))
	close(received)
	if _, err := io.ReadAll(body); err == nil || isTimeout(err) {
		t.Errorf("the stream ended with %v", err)
	}
}

// Bytes that follow a response must never be taken for the answer to the next client.
func TestSurplusBytesReachNoOtherClient(t *testing.T) {
	t.Parallel()
	const surplus = "HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nsurplus"
	written := make(chan struct{}, 1)
	d := front(t, "timeouts: {keep_alive: 1h}", onTheWire(t, func(conn net.Conn, r *http.Request) {
		own := "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nown"
		if r.URL.RawQuery == "later" {
			fmt.Fprint(conn, own)
			time.Sleep(20 * time.Millisecond)
			own = ""
		}
		fmt.Fprint(conn, own+surplus)
		written <- struct{}{}
		_, _ = conn.Read(make([]byte, 1))
	}))
	for _, when := range []string{"together", "later", "together", "later", "together"} {
		if a := d.Post(chatPath+"?"+when, say("hi").JSON()); a.Body != "own" {
			t.Fatalf("got %s", show(a))
		}
		<-written
	}
}

func TestBrokenResponsesGet502(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "breaker: {failures: 100}", e.URL)
	const ok = "HTTP/1.1 200 OK\r\n"
	for name, raw := range map[string]string{
		"two lengths":      ok + "Content-Length: 2\r\nContent-Length: 3\r\n\r\n{}",
		"a negative one":   ok + "Content-Length: -2\r\n\r\n{}",
		"a bad chunk":      ok + "Transfer-Encoding: chunked\r\n\r\nzz\r\n",
		"an endless head":  ok + "X: " + strings.Repeat("x", 1<<20),
		"too many headers": ok + strings.Repeat("X: 1\r\n", 1000) + "\r\n",
		"endless 1xx":      strings.Repeat("HTTP/1.1 102 Processing\r\n\r\n", 1000),
		"a split header":   ok + "X: a\rSet-Cookie: b\r\nContent-Length: 2\r\n\r\n{}",
	} {
		t.Run(name, func(t *testing.T) {
			defer e.Inject(engine.Fault{Raw: raw})()
			wantRefusal(t, d.Chat(say("hi")), 502)
		})
	}
	mustChat(t, d, say("hi"))
}
