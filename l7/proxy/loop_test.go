package proxy

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/guards/polltest"
	"warmpath/l7/edge"
	"warmpath/l7/record"
	"warmpath/l7/router"
)

func TestALoopCarriesStreamsToTheirEndOnKeptConnections(t *testing.T) {
	const usage = `data: {"usage":{"prompt_tokens":7,"prompt_tokens_details":{"cached_tokens":3}}}` + "\n\n"
	onEachTransport(t, setup{}, func(t *testing.T, b *bench) {
		p := b.open(streamRequest)
		for round := 1; round <= 3; round++ {
			before := b.metric("warmpath_loop_events_total")
			p.pass("one")
			for _, c := range []byte(chunk(event("in pieces"))) {
				p.send(string(c))
			}
			p.want(event("in pieces"))
			if b.metric("warmpath_loop_events_total") == before {
				t.Error("the loop counted no event")
			}
			// The next request is pipelined behind the stream.
			p.write(p.client, streamRequest)
			p.send(chunk(usage))
			p.want(usage)
			p.send(chunk("data: [DONE]\n\n") + lastChunk)
			p.wantEnd("data: [DONE]\n\n", true)
			if got := b.wantEnded(round, record.EndedComplete); got.PromptTokens != 7 || got.CachedTokens != 3 {
				t.Errorf("the record has %d tokens, %d of them cached", got.PromptTokens, got.CachedTokens)
			}
			p.begin()
			b.awaitLoop(p, 1)
		}
	})
}

func TestCarriedStreamsHoldNoGoroutine(t *testing.T) {
	const streams = 50
	b := newBench(t, setup{})
	b.open(streamRequest)
	before := runtime.NumGoroutine()
	for range streams {
		b.open(streamRequest)
	}
	polltest.Eventually(t, "the goroutines to go", func() bool { return runtime.NumGoroutine() < before+streams/5 })
}

// numbered is a large event that tells a lost, repeated or misplaced piece.
func numbered(i int) string { return event(strings.Repeat(fmt.Sprintf("%07d ", i), 1+i%2000)) }

// flood sends numbered events until stop is called or a write fails. stop returns how many were begun.
func (p *pipe) flood() (sentBytes *atomic.Int64, stop func() <-chan int) {
	var stopped atomic.Bool
	sentBytes, done := new(atomic.Int64), make(chan int, 1)
	go func() {
		var n int
		for err := error(nil); err == nil && !stopped.Load(); n++ {
			_, err = io.WriteString(p.engine, chunk(numbered(n)))
			sentBytes.Add(int64(len(numbered(n))))
		}
		_, _ = io.WriteString(p.engine, chunk(event("over")))
		done <- n
	}()
	return sentBytes, func() <-chan int {
		stopped.Store(true)
		return done
	}
}

// awaitStandstill waits until a flood has filled every buffer on its way.
func awaitStandstill(t *testing.T, sentBytes *atomic.Int64) {
	t.Helper()
	polltest.Eventually(t, "the engine to be held up", func() bool {
		before := sentBytes.Load()
		time.Sleep(100 * time.Millisecond)
		return before > 0 && sentBytes.Load() == before
	})
	// The four socket buffers on the way can hold about 20 MiB.
	if sent := sentBytes.Load(); sent > 48<<20 {
		t.Fatalf("the engine wrote %d bytes to a client that read none", sent)
	}
}

func TestASlowClientHoldsUpItsEngineAndNobodyElse(t *testing.T) {
	onEachTransport(t, setup{}, func(t *testing.T, b *bench) {
		slow, other := b.open(streamRequest), b.open(streamRequest)
		sentBytes, stop := slow.flood()
		b.awaitCarried(1)
		awaitStandstill(t, sentBytes)
		other.pass("meanwhile")

		done, lines, n := stop(), bufio.NewReader(slow.body), 0
		for ; ; n++ {
			line, err := lines.ReadString('\n')
			_, _ = lines.Discard(1)
			if line+"\n" == event("over") {
				break
			} else if err != nil || line+"\n" != numbered(n) {
				t.Fatalf("event %d is %.100q, with %v", n, line, err)
			}
		}
		if sent := <-done; n != sent {
			t.Errorf("the client got %d events of %d", n, sent)
		}
		b.awaitCarried(2)
		slow.pass("again")
		slow.send(lastChunk)
		slow.wantEnd("", true)
	})
}

func TestTimeSpentOnASlowClientIsNotTheEnginesSilence(t *testing.T) {
	const idle = time.Second
	onEachTransport(t, setup{timeouts: router.Timeouts{Idle: idle}}, func(t *testing.T, b *bench) {
		p := b.connect(streamRequest)
		p.begin()
		sentBytes, stop := p.flood()
		awaitStandstill(t, sentBytes)
		time.Sleep(idle + idle/4)
		go func(done <-chan int) {
			<-done
			_, _ = io.WriteString(p.engine, lastChunk)
		}(stop())
		_, err := io.Copy(io.Discard, p.body)
		must(t, err)
		b.wantEnded(1, record.EndedComplete)
	})
}

func TestAClientThatStopsReadingIsCutOff(t *testing.T) {
	onEachTransport(t, setup{limits: edge.Limits{WriteTimeout: 300 * time.Millisecond}}, func(t *testing.T, b *bench) {
		p := b.open(streamRequest)
		_, stop := p.flood()
		b.wantEnded(1, record.EndedClient)
		<-stop()
		if _, err := io.Copy(io.Discard, p.body); err == nil || isTimeout(err) {
			t.Errorf("the cut stream ended with %v", err)
		}
		if n := b.metrics.GetOrCreateCounter("warmpath_client_timeouts_total").Get(); n != 1 {
			t.Errorf("%d timeouts were counted", n)
		}
	})
}

func TestALoopSendsHeartbeatsOnlyBetweenEvents(t *testing.T) {
	const every, beat = 20 * time.Millisecond, ": keep-alive\n\n"
	onEachTransport(t, setup{timeouts: router.Timeouts{Heartbeat: every}}, func(t *testing.T, b *bench) {
		p := b.open(streamRequest)
		p.want(beat + beat + beat)
		if b.metric("warmpath_loop_streams") != 1 {
			t.Error("the stream left the loop")
		}
		halved := event("in two halves")
		p.send(chunk(halved[:10]))
		time.Sleep(5 * every)
		p.send(chunk(halved[10:]) + lastChunk)
		rest, err := io.ReadAll(p.body)
		if err != nil || !strings.HasSuffix(string(rest), halved) || strings.ReplaceAll(string(rest), beat, "") != halved {
			t.Errorf("the stream ended with %q and %v", rest, err)
		}
	})
}

func TestALoopCutsASilentStreamAndNotALiveOne(t *testing.T) {
	const idle = time.Second
	onEachTransport(t, setup{timeouts: router.Timeouts{Idle: idle}}, func(t *testing.T, b *bench) {
		p := b.open(streamRequest)
		var last time.Time
		for start := time.Now(); time.Since(start) < idle+idle/4; time.Sleep(idle / 50) {
			last = time.Now()
			p.pass("alive")
		}
		p.wantEnd("", false)
		if silence := time.Since(last); silence < idle {
			t.Errorf("the stream was cut after %v", silence)
		}
		p.wantEngineClosed()
		b.wantEnded(1, record.EndedTimeout)
	})
}

func TestAClientThatLeavesALoopStopsItsEngine(t *testing.T) {
	onEachTransport(t, setup{}, func(_ *testing.T, b *bench) {
		for i, leave := range []func(*pipe){
			func(p *pipe) { p.socket.Close() },
			func(p *pipe) { _ = p.socket.CloseWrite() },
			func(p *pipe) { _ = p.socket.SetLinger(0); p.socket.Close() },
			func(p *pipe) {
				_, stop := p.flood()
				b.awaitCarried(0)
				p.socket.Close()
				<-stop()
			},
		} {
			p := b.open(streamRequest)
			leave(p)
			p.wantEngineClosed()
			b.wantEnded(i+1, record.EndedClient)
		}
	})
}

func TestACutOnALoopKeepsTheEventsAndNeverLooksWhole(t *testing.T) {
	for name, cut := range map[string]func(*pipe){
		"close":       func(p *pipe) { p.send(chunk(event("last"))); p.engine.Close() },
		"bad framing": func(p *pipe) { p.send(chunk(event("last")) + "zz") },
	} {
		t.Run(name, func(t *testing.T) {
			onEachTransport(t, setup{}, func(_ *testing.T, b *bench) {
				p := b.open(streamRequest)
				cut(p)
				p.wantEnd(event("last"), false)
				b.wantEnded(1, record.EndedEngine)
			})
		})
	}
}

func TestALoopTakesTheChunksOffForHTTP10(t *testing.T) {
	onEachTransport(t, setup{}, func(_ *testing.T, b *bench) {
		request := strings.Replace(streamRequest, "HTTP/1.1", "HTTP/1.0", 1)
		cut, whole := b.open(request), b.open(request)
		cut.pass("one")
		cut.engine.Close()
		cut.wantEnd("", false)
		whole.pass("one")
		whole.send(chunk(event("two")) + chunk(event("three")) + lastChunk)
		whole.wantEnd(event("two")+event("three"), true)
	})
}

func TestShutdownLetsCarriedStreamsEndUntilItsGraceDoes(t *testing.T) {
	onEachTransport(t, setup{}, func(t *testing.T, b *bench) {
		ending, endless := b.open(streamRequest), b.open(streamRequest)
		grace, expire := context.WithCancel(t.Context())
		defer expire()
		stopped := make(chan error)
		go func() { stopped <- b.shutdown(grace) }()
		polltest.Eventually(t, "the listener to close", func() bool { return b.front.SetDeadline(time.Time{}) != nil })
		ending.pass("meanwhile")
		ending.send(lastChunk)
		ending.wantEnd("", true)
		b.wantEnded(1, record.EndedComplete)
		polltest.Eventually(t, "its connection to close", func() bool { return b.server.Connections() == 1 })

		endless.pass("meanwhile")
		expire()
		if err := <-stopped; err == nil || !strings.Contains(err.Error(), "cut 1 ") {
			t.Errorf("the shutdown returned %v", err)
		}
		endless.wantEnd("", false)
		endless.wantEngineClosed()
	})
}
