package rig

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"
)

func bodies(size int) []Body {
	return []Body{{[]byte(`{"text":"`), []byte(strings.Repeat("x", size) + `"}`)}}
}

// through plays the load through net/http's reverse proxy, which is free to change what passes.
func through(t *testing.T, load Load, change func(*httputil.ReverseProxy)) (*Generator, error) {
	t.Helper()
	backend, err := StartBackend(1, load, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer backend.Close()
	proxy := &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(&url.URL{Scheme: "http", Host: backend.Addrs[0]})
		// The server closes a body once the response begins, which can be before the transport has seen its end.
		body, _ := io.ReadAll(r.Out.Body)
		r.Out.Body = io.NopCloser(bytes.NewReader(body))
	}}
	change(proxy)
	server := httptest.NewServer(proxy)
	defer server.Close()

	g, err := StartGenerator(server.Listener.Addr().String(), backend, nil)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	g.Record(true)
	_ = g.await(ctx, func() bool { return g.Units() >= 40 }) // Finish returns the loop's error
	latency, err := g.Finish(ctx)
	if err == nil && (latency.P50 <= 0 || latency.P99 > 60_000 || g.Units() < 40) {
		t.Errorf("latency %+v over %d units", latency, g.Units())
	}
	return g, err
}

func TestRequestsAreWholeDistinctAndCounted(t *testing.T) {
	for _, load := range []Load{{Bodies: bodies(300_000), Connections: 2}, {Bodies: bodies(10), Connections: 2, Rate: 500}} {
		var mu sync.Mutex
		seen := map[string]bool{}
		g, err := through(t, load, func(p *httputil.ReverseProxy) {
			rewrite := p.Rewrite
			p.Rewrite = func(r *httputil.ProxyRequest) {
				rewrite(r)
				body, _ := io.ReadAll(r.Out.Body)
				r.Out.Body = io.NopCloser(bytes.NewReader(body))
				if load.Rate > 0 {
					r.Out.ContentLength = -1
				}
				mu.Lock()
				defer mu.Unlock()
				if json.Valid(body) {
					seen[string(body[:25])] = true
				}
			}
		})
		if err != nil || int64(len(seen)) != g.Units() {
			t.Errorf("%d distinct bodies, %d answers, error %v", len(seen), g.Units(), err)
		}
	}
}

type changedBody struct {
	io.Reader
	io.Closer
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestEventsAreAccountedFor(t *testing.T) {
	f := func(burst bool, change func(io.Reader) io.Reader, want string) {
		t.Helper()
		_, err := through(t, Load{Bodies: bodies(10), Streams: 3, EventRate: 100, Burst: burst}, func(p *httputil.ReverseProxy) {
			p.ModifyResponse = func(r *http.Response) error {
				r.Body = changedBody{change(r.Body), r.Body}
				return nil
			}
		})
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
	f(true, func(r io.Reader) io.Reader { return r }, "")
	f(false, iotest.OneByteReader, "")
	f(false, func(r io.Reader) io.Reader { return io.LimitReader(r, eventBytes) }, "ended early")
	f(false, func(r io.Reader) io.Reader {
		var skip sync.Once
		return readerFunc(func(p []byte) (int, error) {
			skip.Do(func() { _, _ = io.CopyN(io.Discard, r, eventBytes) })
			return r.Read(p)
		})
	}, "arrived")
}

func TestTurnsHaveTheStatedLength(t *testing.T) {
	load := Load{Bodies: bodies(10), Streams: 2, EventRate: 200, Events: 4}
	var mu sync.Mutex
	var answers []*bytes.Buffer
	_, err := through(t, load, func(p *httputil.ReverseProxy) {
		p.ModifyResponse = func(r *http.Response) error {
			mu.Lock()
			defer mu.Unlock()
			answers = append(answers, new(bytes.Buffer))
			r.Body = changedBody{io.TeeReader(r.Body, answers[len(answers)-1]), r.Body}
			return nil
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	lengths := map[int]int{}
	for _, answer := range answers {
		lengths[bytes.Count(answer.Bytes(), []byte{stampMarker})]++
	}
	// One first answer is half as long, and the end of the run may cut the last two.
	if lengths[2] == 0 || lengths[4] < max(8, len(answers)-3) {
		t.Errorf("answers by their number of events: %v", lengths)
	}

	_, err = through(t, load, func(p *httputil.ReverseProxy) {
		p.ModifyResponse = func(r *http.Response) error {
			r.Body = changedBody{io.LimitReader(r.Body, 3*eventBytes), r.Body}
			return nil
		}
	})
	if err == nil {
		t.Error("answers that lack their last event passed")
	}
}

func TestAnErrorStatusFailsTheRun(t *testing.T) {
	_, err := through(t, Load{Bodies: bodies(10), Connections: 1}, func(p *httputil.ReverseProxy) {
		p.ModifyResponse = func(r *http.Response) error {
			r.StatusCode = http.StatusTooManyRequests
			return nil
		}
	})
	if err == nil || !strings.Contains(err.Error(), "status 429") {
		t.Errorf("error %v", err)
	}
}
