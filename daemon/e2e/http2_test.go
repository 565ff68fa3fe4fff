package e2e

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// onlyHTTP2 speaks nothing else to the client listener.
type onlyHTTP2 struct {
	addr          string
	client, admin *http.Transport
}

func (o onlyHTTP2) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Host != o.addr {
		return o.admin.RoundTrip(r)
	}
	response, err := o.client.RoundTrip(r)
	if err == nil && response.ProtoMajor != 2 {
		return nil, errors.Join(errors.New("the answer is in "+response.Proto), response.Body.Close())
	}
	return response, err
}

func (o onlyHTTP2) CloseIdleConnections() {
	o.client.CloseIdleConnections()
	o.admin.CloseIdleConnections()
}

// speakHTTP2 makes the daemon's client do so.
func speakHTTP2(d *balancer) *balancer {
	admin := d.Client.Transport.(*http.Transport)
	client := admin.Clone()
	client.Protocols, client.TLSNextProto, client.DisableCompression = new(http.Protocols), nil, true
	client.Protocols.SetHTTP2(true)
	client.Protocols.SetUnencryptedHTTP2(true)
	client.ExpectContinueTimeout = patience
	d.Client = &http.Client{Transport: onlyHTTP2{d.Addr, client, admin}}
	return d
}

// onHTTP2 runs a test with both ways of beginning HTTP/2.
func onHTTP2(t *testing.T, test func(*testing.T, fronter)) {
	t.Parallel()
	t.Run("prior knowledge", func(t *testing.T) {
		test(t, func(t *testing.T, yaml string, endpoints ...string) *balancer {
			return speakHTTP2(frontOn(t, "auto", yaml, endpoints))
		})
	})
	t.Run("ALPN", func(t *testing.T) {
		test(t, func(t *testing.T, yaml string, endpoints ...string) *balancer {
			return speakHTTP2(frontWithTLS(t, daemontest.NewIdentity(t), "off", yaml, endpoints...))
		})
	})
}

// reloadLimits changes the limits of a daemon of onHTTP2.
func reloadLimits(t *testing.T, d *balancer, limits string) {
	t.Helper()
	yaml := "scheduler: {max_hold: 0}\nlimits: " + limits
	if strings.HasPrefix(d.URL, "https:") {
		yaml += "\ntls: {cert_file: cert.pem, key_file: key.pem}"
	}
	must(t, d.Reload(yaml))
}

// postFrom sends a chat whose body has no announced length.
func postFrom(t *testing.T, d *balancer, body io.Reader, header ...string) answer {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, d.URL+chatPath, body)
	must(t, err)
	request.ContentLength = -1
	for pair := range slices.Chunk(header, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	return daemontest.Read(d.Client.Do(request)) //nolint:bodyclose // Read closes it.
}

func TestHTTP2IsServedAsHTTP1Is(t *testing.T) {
	onHTTP2(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "clients: {cors_origins: '*'}", e.URL)
		whole := mustChat(t, d, hello, "X-Request-Id", "mine", "X-Custom", "a b")
		if h := whole.Header; h.Get("X-Request-Id") != "mine" || whole.Endpoint() != e.URL || h.Get("Content-Length") != fmt.Sprint(len(whole.Body)) ||
			len(h["Content-Type"]) != 1 || e.Last().Header.Get("X-Custom") != "a b" {
			t.Errorf("the client got %v, and the engine %v", h, e.Last().Header)
		}
		mustChat(t, d, streamed(hello))
		large := withImage(5 << 20)
		wantReply(t, d.Post(chatPath, large), say("hi"))
		wantReply(t, postFrom(t, d, strings.NewReader(large)), say("hi"))
		wantReply(t, d.Post(chatPath, gzipped(hello.JSON()), "Content-Encoding", "gzip"), hello)
		wantReply(t, postFrom(t, d, strings.NewReader(hello.JSON()), "Expect", "100-continue"), hello)
		want(t, d.Do(http.MethodGet, d.URL+"/v1/models?x=1", ""), http.StatusOK, `"demo"`)
		wantHealth(t, d, http.StatusOK)
		wantStatus(t, d.Do(http.MethodOptions, d.URL+chatPath, "", "Origin", "https://a.example", "Access-Control-Request-Method", "POST"), http.StatusNoContent)
		wantRefusal(t, d.Post(chatPath, "{"), http.StatusBadRequest)
		wantRefusal(t, d.Do(http.MethodGet, d.URL+"/v1/realtime", ""), http.StatusBadRequest, "WebSocket")
		wantStatus(t, d.Do(http.MethodHead, d.URL+"/nowhere", ""), http.StatusNotFound)
		star, err := http.NewRequestWithContext(t.Context(), http.MethodOptions, d.URL, nil)
		must(t, err)
		star.URL.Opaque = "*"
		wantRefusal(t, daemontest.Read(d.Client.Do(star)), http.StatusBadRequest, "slash") //nolint:bodyclose // Read closes it.
		if d.Metric("warmpath_connections_total") != 1 || d.Metric("warmpath_http2_connections") != 1 || d.Metric("warmpath_http2_requests_total") != 14 {
			t.Errorf("want 14 requests on one connection:\n%s", d.Get("/metrics").Body)
		}
		eventually(t, "the requests to be let go", func() bool {
			return d.Metric("warmpath_connections") == 1 && d.Metric("warmpath_buffered_request_bytes") == 0
		})
	})
}

func TestHTTP2IsPreferredInALPN(t *testing.T) {
	t.Parallel()
	id := daemontest.NewIdentity(t)
	d := frontWithTLS(t, id, "off", "")
	for _, offer := range [][]string{{"http/1.1", "h2"}, {"http/1.1"}} {
		conn, err := tls.Dial("tcp", d.Addr, &tls.Config{RootCAs: id.Roots, NextProtos: offer})
		must(t, err)
		if got := conn.ConnectionState().NegotiatedProtocol; got != offer[len(offer)-1] {
			t.Errorf("%v got %q", offer, got)
		}
		conn.Close()
	}
}

// The engine sends an event only once the client has the one before, so any buffering deadlocks.
func TestHTTP2SendsEachEventAtOnce(t *testing.T) {
	onHTTP2(t, func(t *testing.T, front fronter) {
		received := make(chan struct{}, 5)
		d := front(t, "", scripted(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			for i := range cap(received) {
				fmt.Fprint(w, event(fmt.Sprint(i)))
				_ = http.NewResponseController(w).Flush()
				<-received
			}
		}))
		defer close(received)
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		response, err := d.Open(ctx, http.MethodPost, d.URL+chatPath, streamed(hello).JSON())
		must(t, err)
		defer response.Body.Close()
		for i := range cap(received) {
			readExactly(t, response.Body, event(fmt.Sprint(i)))
			eventually(t, "a loop to carry the stream", func() bool { return d.Metric("warmpath_loop_streams") == 1 })
			received <- struct{}{}
		}
		if rest, err := io.ReadAll(response.Body); len(rest) > 0 || err != nil {
			t.Errorf("the stream ended with %q and %v", rest, err)
		}
	})
}

func TestHTTP2StreamsEndOneByOne(t *testing.T) {
	onHTTP2(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "scheduler: {max_hold: 0}\nbreaker: {failures: 100}", e.URL)
		finish := holdStream(t, d, e, "demo")

		for _, c := range []chat{streamed(say("hi")), say("hi")} {
			e.Inject(engine.Fault{Cut: true, AfterTokens: 2, Pause: 50 * time.Millisecond, Count: 1})
			if a := d.Chat(c); a.Status != http.StatusOK || a.Body == "" || a.Err == nil || !strings.Contains(a.Err.Error(), "INTERNAL_ERROR") {
				t.Errorf("want the start of an answer and a reset, got %s", show(a))
			}
		}
		for _, fault := range []engine.Fault{{Hang: true}, {Stall: true, AfterTokens: 3}} {
			lift, before := e.Inject(fault), e.Count()
			request := begin(t, d, chatPath, streamed(say("hi")).JSON())
			eventually(t, "the request", func() bool { return e.Count() > before && (fault.Hang || d.Metric("warmpath_loop_streams") == 2) })
			request.leave()
			eventually(t, "the engine to see the client go", func() bool { return e.Last().Aborted })
			waitLoad(t, d, e.URL, 1)
			lift()
		}
		finish()
		if opened := d.Metric("warmpath_connections_total"); opened != 1 {
			t.Errorf("it took %v connections", opened)
		}
	})
}

func TestHTTP2SlowReaderSlowsOnlyItsOwnEngine(t *testing.T) {
	onHTTP2(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "", e.URL)
		open := func(flood int64) *http.Response {
			before := e.FloodedBytes()
			e.Inject(engine.Fault{FloodBytes: flood, AfterTokens: 2, Count: 1})
			response, err := d.Open(t.Context(), http.MethodPost, d.URL+chatPath, streamed(say("hi")).JSON())
			must(t, err)
			eventually(t, "the client's window to fill", func() bool { return e.FloodedBytes() > before+4<<20 })
			return response
		}
		slow := open(12 << 20) //nolint:bodyclose // Read closes it.
		mustChat(t, d, streamed(hello))
		a := daemontest.Read(slow, nil)
		size := int64(len(event(strings.Repeat("x", 16<<10))) + len(`"index":0,`))
		if got := strings.Count(a.Body, strings.Repeat("x", 16<<10)); a.Err != nil || int64(got)*size != e.FloodedBytes() || !strings.HasSuffix(a.Body, "[DONE]\n\n") {
			t.Errorf("got %d events of %d, and %v", got, e.FloodedBytes()/size, a.Err)
		}

		reloadLimits(t, d, "{write_timeout: 1s}")
		stalled := open(1 << 30) //nolint:bodyclose // Read closes it.
		eventually(t, "the stalled stream to be closed", func() bool { return e.Last().Aborted })
		// The first flood, the client's window, and what the socket buffers on the way can hold.
		if flooded := e.FloodedBytes(); flooded > (12+4+32)<<20 {
			t.Errorf("the engine wrote %d bytes to a client that read none", flooded)
		}
		if a := daemontest.Read(stalled, nil); a.Err == nil || d.Metric("warmpath_client_timeouts_total") != 1 {
			t.Errorf("the stalled stream gave %d bytes and %v", len(a.Body), a.Err)
		}
		mustChat(t, d, hello)
		wantBlameless(t, d, e.URL)
	})
}

func TestHTTP2HasTheSameLimits(t *testing.T) {
	onHTTP2(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "limits: {body_bytes: 1MiB, buffered_bytes: 2MiB}\nscheduler: {max_hold: 0}", e.URL)
		wantRefusal(t, d.Post(chatPath, withImage(3<<20)), 413, "1048576")
		wantRefusal(t, postFrom(t, d, strings.NewReader(withImage(3<<20))), 413, "1048576")
		wantRefusal(t, d.Chat(hello, "X-Long", strings.Repeat("x", 64<<10)), 431, "65536")
		wantUntouched(t, e)

		holdTwo := func(body string, refused func(answer)) {
			t.Helper()
			lift := e.Inject(engine.Fault{Hang: true})
			held := []pending{begin(t, d, chatPath, body), begin(t, d, chatPath, body)}
			waitLoad(t, d, e.URL, 2)
			refused(d.Post(chatPath, body))
			lift()
			for _, request := range held {
				wantReply(t, request.wait(), say("hi"))
			}
			eventually(t, "room", func() bool {
				return d.Metric("warmpath_connections") == 1 && d.Metric("warmpath_buffered_request_bytes") == 0
			})
		}
		holdTwo(withImage(1000<<10), func(a answer) { wantRefusal(t, a, 429, "2097152") })
		reloadLimits(t, d, "{connections: 2}")
		holdTwo(say("hi").JSON(), func(a answer) { wantRefusal(t, a, 503, "2 connections") })

		reloadLimits(t, d, "{body_timeout: 200ms}")
		never, writer := io.Pipe()
		defer writer.Close()
		wantRefusal(t, postFrom(t, d, never), 408, "200ms")
		if opened := d.Metric("warmpath_connections_total"); opened != 1 {
			t.Errorf("it took %v connections", opened)
		}
	})
}

// framed is an HTTP/2 client that does only what it is told.
type framed struct {
	*http2.Framer
	wire *wire
}

func dialHTTP2(t *testing.T, d *balancer, before string) framed {
	client := dial(t, d).send(before + http2.ClientPreface)
	f := framed{http2.NewFramer(client, client.reader), client}
	f.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	must(t, f.WriteSettings())
	return f
}

// post sends a chat. header holds names and values in turn.
func (f framed) post(stream uint32, body string, header ...string) {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for pair := range slices.Chunk(append([]string{":method", "POST", ":scheme", "http", ":authority", "balancer", ":path", chatPath}, header...), 2) {
		must(f.wire.t, encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1], Sensitive: true}))
	}
	must(f.wire.t, f.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: block.Bytes(), EndHeaders: true}))
	must(f.wire.t, f.WriteData(stream, true, []byte(body)))
}

// expect reads what happens next, in any order: a stream's status, end or reset, a GOAWAY, or the close.
func (f framed) expect(events ...string) {
	f.wire.t.Helper()
	for len(events) > 0 {
		var got string
		frame, err := f.ReadFrame()
		switch frame := frame.(type) {
		case *http2.MetaHeadersFrame:
			got = fmt.Sprint(frame.StreamID, " gets ", frame.PseudoValue("status"))
		case *http2.DataFrame:
			if frame.StreamEnded() {
				got = fmt.Sprint(frame.StreamID, " ends")
			}
		case *http2.RSTStreamFrame:
			// This one only stops the upload of a request that has been answered.
			if frame.ErrCode != http2.ErrCodeNo && frame.ErrCode != http2.ErrCodeStreamClosed {
				got = fmt.Sprint(frame.StreamID, " is reset")
			}
		case *http2.GoAwayFrame:
			got = fmt.Sprint("away after ", frame.LastStreamID)
		}
		if err != nil {
			got = err.Error()
		}
		if i := slices.Index(events, got); i >= 0 {
			events = slices.Delete(events, i, i+1)
		} else if got != "" {
			f.wire.t.Fatalf("got %q, want %q", got, events)
		}
	}
}

const goAwayNotice = "away after 2147483647"

func TestHTTP2ConnectionsAreBoundedAndTimedOut(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, logAccess+takesProxy+"limits: {connections: 1}", e.URL)
	first := dialHTTP2(t, d, proxyLine)
	first.post(1, hello.JSON(), "x-request-id", "first")
	first.expect("1 gets 200", "1 ends")
	extra := dialHTTP2(t, d, "")
	extra.post(1, hello.JSON(), "x-request-id", "extra")
	extra.expect("1 gets 503", "1 ends", goAwayNotice)
	extra.wire.Close()
	wantClients(t, d, map[string]string{"first": "192.0.2.1:4711$", "extra": "127.0.0.1:"})

	first.post(3, hello.JSON(), "content-length", "5000")
	first.expect("3 is reset")
	must(t, d.Reload("limits: {idle_timeout: 200ms}"))
	first.expect(goAwayNotice, "away after 3", "EOF")
	first.wire.Close()
	must(t, d.Reload("limits: {head_timeout: 1s}"))
	unused := dialHTTP2(t, d, "")
	unused.expect(goAwayNotice)
	unused.wire.Close()
	if e.Count() != 1 {
		t.Errorf("the engine got %d requests", e.Count())
	}
}

func TestHTTP2RequestThatCrossesAStopIsServed(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	lift := e.Inject(engine.Fault{Stall: true, AfterTokens: 2, Count: 1})
	client := dialHTTP2(t, d, "")
	client.post(1, streamed(say("hi")).JSON())
	client.expect("1 gets 200")
	d.Shutdown()
	client.expect(goAwayNotice)
	client.post(3, hello.JSON())
	client.expect("3 gets 200", "3 ends", "away after 3")
	lift()
	client.expect("1 ends")
	client.wire.Close()
}

func TestHTTP2StreamIsCutVisiblyWhenTheGraceEnds(t *testing.T) {
	onHTTP2(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		e.Inject(engine.Fault{Stall: true, AfterTokens: 2})
		d := front(t, "shutdown_grace: 100ms", e.URL)
		request := begin(t, d, chatPath, streamed(say("hi")).JSON())
		eventually(t, "the stream", func() bool { return d.Metric("warmpath_loop_streams") == 1 })
		d.Shutdown()
		if a := request.wait(); a.Err == nil || isTimeout(a.Err) {
			t.Errorf("got %s", show(a))
		}
		if d.Stop(); !strings.Contains(d.Log(), "cut 1 unfinished") {
			t.Error("the log doesn't count one cut")
		}
	})
}

func TestHTTP2LosesNothingInAnUpgrade(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := speakHTTP2(daemontest.Start(t, options{Endpoints: urls(e), Program: daemontest.Build(t)}))
	old, finish, stop := d.PID(), holdStream(t, d, e, "demo"), keepBusy(t, d)
	d.Run("upgrade")
	eventually(t, "the clients to reach the successor", func() bool { return d.Status().PID != old && d.Metric("warmpath_http2_requests_total") > 20 })
	finish()
	eventually(t, "the old process to exit", func() bool { return !daemontest.Running(old) })
	stop()
}
