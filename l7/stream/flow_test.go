package stream

import (
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"warmpath/l7/loop"
	"warmpath/l7/upstream"
)

// flowing is a script whose stream has had its first token, and goes on from a real socket.
type flowing struct {
	*script
	flow     Flow
	loop     *loop.Loop
	engine   net.Conn
	returned chan struct{}
}

func (f *flowing) Spool()           {}
func (f *flowing) Backlogged() bool { return false }
func (f *flowing) Unspool() error   { return nil }
func (f *flowing) Returned()        { f.returned <- struct{}{} }

func newFlowing(t *testing.T) *flowing {
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	defer listener.Close()
	conn, err := upstream.NewPool(upstream.Address{Network: "tcp", Location: listener.Addr().String()}).Dial(t.Context(), time.Minute)
	must(err)
	t.Cleanup(conn.Close)

	f := &flowing{script: newScript(t, 0).begin("a", chunked).feed(chunk(token)), returned: make(chan struct{}, 1)}
	f.engine, err = listener.Accept()
	must(err)
	t.Cleanup(func() { f.engine.Close() })
	f.loop, err = loop.New()
	must(err)
	var running sync.WaitGroup
	running.Go(f.loop.Run)
	t.Cleanup(func() {
		f.loop.Close()
		running.Wait()
	})
	from := NewSource(conn, NewSilence(time.Now(), Timeouts{FirstByte: time.Minute, Idle: time.Minute}, nil))
	f.flow = Flow{Stream: &f.Stream, From: &from, Client: f, Owner: f}
	if step := f.relay(More); step != Flowing {
		t.Fatalf("Relay stopped at step %d", step)
	}
	return f
}

func (f *flowing) relay(step Step) Step { return Relay(&f.Stream, step, f.flow.From, nil, &f.flow) }

func TestAStreamThatNoLoopTakesGoesOnWithItsOwner(t *testing.T) {
	f := newFlowing(t)
	f.loop.Close()
	f.flow.Start(f.loop)
	<-f.returned
	_, _ = io.WriteString(f.engine, chunk(token)+last)
	f.take(f.relay(f.flow.TakeBack())).want(Ended, chunk(token)+chunk(token)+last, "committed", "first token", "head 200 a", "end")
}

type faultyObserver struct{ Observer }

func (faultyObserver) Progress() { panic("a bug") }

func TestAPanicOnALoopGoesOnInTheStreamsOwner(t *testing.T) {
	f := newFlowing(t)
	f.observer = faultyObserver{}
	f.flow.Start(f.loop)
	_, _ = io.WriteString(f.engine, chunk(token))
	<-f.returned
	defer func() {
		if cause := fmt.Sprint(recover()); !strings.HasPrefix(cause, "a bug") || !strings.Contains(cause, "faultyObserver") {
			t.Errorf("the owner's panic was %s", cause)
		}
	}()
	f.flow.TakeBack()
}
