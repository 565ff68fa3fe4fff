package router

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"warmpath/l7/openai"
)

// runHalves gives a test the prefill endpoint a and the decode endpoint b, each with a limit.
func runHalves(t *testing.T, name string, settings Settings, prefills, decodes int, test func(f *fixture)) {
	members := []Member{
		serving("m").with(func(m *Member) { m.Role = RolePrefill }), serving("m").with(func(m *Member) { m.Role = RoleDecode }),
	}
	run(t, name, settings, members, func(f *fixture) {
		f.target("a").SetLimit(prefills)
		f.target("b").SetLimit(decodes)
		test(f)
	})
}

// split does what the proxy does with a request that is split, whose legs take the given times.
func (f *fixture) split(ctx context.Context, text any, prefillTime, decodeTime time.Duration, header ...string) (*Plan, *openai.Error) {
	p, err := f.plan(chatPath, chat("m", text), header...)
	var prefill, decode Lease
	for paired := false; !paired && err == nil; {
		if err = p.Reserve(ctx, RoleBoth, &prefill); err != nil {
			break
		}
		if !prefill.Splits() {
			prefill.Finish(whole)
			return p, nil
		}
		paired, err = p.Pair(ctx, &prefill, &decode)
	}
	if err != nil {
		return p, err
	}
	for i, l := range []*Lease{&prefill, &decode} {
		l.Sending()
		time.Sleep([]time.Duration{prefillTime, decodeTime}[i])
		l.FirstToken()
		l.Finish(whole)
	}
	return p, nil
}

func TestPair(t *testing.T) {
	runHalves(t, "a wait for decode room holds no prefill endpoint", Settings{}, 0, 1, func(f *fixture) {
		var group sync.WaitGroup
		for i := range 3 {
			group.Go(func() {
				p, err := f.split(f.t.Context(), i, time.Second, 10*time.Second)
				if err != nil || p.Attempts != 1 || p.Endpoint != "b" || p.PrefillEndpoint != "a" || p.Queue != time.Duration(i)*11*time.Second {
					f.t.Errorf("request %d: %v after %+v", i, err, p.Decision)
				}
			})
			synctest.Wait()
		}
		time.Sleep(5 * time.Second)
		if a := f.target("a"); a.Inflight() != 0 || a.Stats().QueuedPrefillTokens != 0 || f.scheduler.Queued() != 2 {
			f.t.Errorf("the prefill endpoint has %d requests, and %d wait", a.Inflight(), f.scheduler.Queued())
		}
		group.Wait()
	})
	runHalves(t, "a wait for prefill room holds no decode endpoint", Settings{}, 1, 8, func(f *fixture) {
		var group sync.WaitGroup
		for i := range 4 {
			group.Go(func() { _, _ = f.split(f.t.Context(), i, 5*time.Second, time.Second) })
		}
		synctest.Wait()
		if n := f.target("b").Inflight(); n != 1 {
			f.t.Errorf("the decode endpoint is held %d times", n)
		}
		group.Wait()
	})
	for _, limits := range [][2]int{{1, 1}, {1, 2}, {2, 1}, {2, 3}} {
		runHalves(t, fmt.Sprint("no deadlock with limits of ", limits), Settings{}, limits[0], limits[1], func(f *fixture) {
			var group sync.WaitGroup
			for client := range 8 {
				group.Go(func() {
					for i := range 10 {
						legs := []time.Duration{10 * time.Millisecond, 100 * time.Millisecond}
						if _, err := f.split(f.t.Context(), fmt.Sprint(client, "/", i), legs[i%2], legs[client%2]); err != nil {
							f.t.Error(err)
						}
					}
				})
			}
			group.Wait()
		})
	}
	runHalves(t, "the wait goes by class, and ends in 429", Settings{PriorityHeader: "class"}, 0, 1, func(f *fixture) {
		var group sync.WaitGroup
		for i, class := range []string{"normal", "low", "high"} {
			group.Go(func() {
				_, err := f.split(f.t.Context(), i, time.Second, 20*time.Second, "class", class)
				if refused := err != nil && err.Status == http.StatusTooManyRequests; refused != (class == "low") {
					f.t.Errorf("%s: %v", class, err)
				}
			})
			synctest.Wait()
		}
		group.Wait()
	})
	runHalves(t, "the prefill endpoint goes down meanwhile", Settings{}, 0, 1, func(f *fixture) {
		go func() { _, _ = f.split(f.t.Context(), "first", time.Second, 10*time.Second) }()
		synctest.Wait()
		time.AfterFunc(5*time.Second, func() { f.Update(Update{Changed: []Member{f.members[0].with(func(m *Member) { m.Healthy = false })}}) })
		if p, err := f.split(f.t.Context(), "second", time.Second, time.Second); err != nil || p.Endpoint != "b" || p.PrefillEndpoint != "" {
			f.t.Errorf("%v after %+v", err, p.Decision)
		}
	})
}

func TestWhatCannotBeSplitAvoidsPrefillEndpoints(t *testing.T) {
	half := func(role Role, protocol Protocol) Member {
		return serving("m").with(func(m *Member) { m.Role, m.Protocol = role, protocol })
	}
	sglang := []Member{half(RolePrefill, ProtocolSGLang), half(RoleDecode, ProtocolSGLang), serving("m")}
	run(t, "sglang", Settings{}, sglang, func(f *fixture) {
		f.wantSent([]sentCase{{chatPath, `{"n":1}`, "ac", ""}, {chatPath, `{"n":2}`, "c", ""}, {"/generate", `{"text":["a","b"]}`, "ac", ""}})
	})
	run(t, "sglang is left to refuse", Settings{}, sglang[:2], func(f *fixture) {
		f.wantSent([]sentCase{{chatPath, `{"n":2}`, "a", ""}})
	})
	run(t, "nixl", Settings{}, []Member{half(RolePrefill, ProtocolNIXL), half(RoleDecode, ProtocolNIXL)}, func(f *fixture) {
		f.wantSent([]sentCase{{chatPath, `{}`, "a", ""}, {"/v1/chat/completions/batch", `{}`, "b", ""}, {"/v1/embeddings", `{}`, "ab", ""}})
	})
}
