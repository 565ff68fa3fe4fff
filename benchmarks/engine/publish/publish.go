// Package publish sends batches of KV events over ZMQ as vLLM does: numbered from 0 on a PUB socket, with the
// latest kept for replay on a ROUTER socket.
package publish

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/go-zeromq/zmq4/security/null"
)

// highWaterMark is how many batches wait for a slow subscriber before it loses some.
const highWaterMark = 10_000

// Options describes a publisher. Addresses are tcp://HOST:PORT or ipc://PATH; port 0 takes any.
type Options struct {
	Bind    string // where subscribers connect, or else
	Connect string // where a subscriber has bound
	Replay  string // where replays are served; empty for none
	Topic   string
	Buffer  int  // batches kept for replay; default 10,000
	Legacy  bool // replay without the topic frame, as older engines do
}

type batch struct {
	sequence uint64
	payload  []byte
}

// Publisher is one rank's stream of batches.
type Publisher struct {
	Options // with the ports that were bound

	cancel  context.CancelFunc
	serving sync.WaitGroup

	mu          sync.Mutex
	next        uint64
	kept        []batch
	drop        int
	subscribers map[chan batch]bool
}

func split(address string) (network, target string) {
	if path, ok := strings.CutPrefix(address, "ipc://"); ok {
		return "unix", path
	}
	return "tcp", strings.Replace(strings.TrimPrefix(address, "tcp://"), "*", "", 1)
}

// Start opens the sockets.
func Start(opts Options) (*Publisher, error) {
	ctx, cancel := context.WithCancel(context.Background())
	opts.Buffer = cmp.Or(opts.Buffer, 10_000)
	p := &Publisher{Options: opts, cancel: cancel, subscribers: map[chan batch]bool{}}
	err := p.listen(ctx, &p.Replay, zmq4.Router, p.serveReplay)
	if err == nil {
		err = p.listen(ctx, &p.Bind, zmq4.Pub, p.serveLive)
	}
	if err != nil {
		p.Close()
		return nil, fmt.Errorf("publish KV events: %w", err)
	}
	if opts.Connect != "" {
		p.serving.Go(func() { p.connect(ctx) })
	}
	return p, nil
}

// Close drops every socket.
func (p *Publisher) Close() {
	p.cancel()
	p.serving.Wait()
}

// Send publishes the next batch. It never blocks.
func (p *Publisher) Send(payload []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := batch{p.next, payload}
	p.next++
	if p.kept = append(p.kept, b); len(p.kept) > p.Buffer {
		p.kept = slices.Delete(p.kept, 0, 1)
	}
	if p.drop > 0 {
		p.drop--
		return
	}
	for queue := range p.subscribers {
		select {
		case queue <- b:
		default:
		}
	}
}

// Drop loses the next batches on their way to subscribers. They can still be replayed.
func (p *Publisher) Drop(batches int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drop = batches
}

// Rewind numbers from 0 again and forgets the kept batches, as a restart behind a forwarder looks.
func (p *Publisher) Rewind() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.next, p.kept = 0, nil
}

// Subscribers returns how many subscriptions are in effect.
func (p *Publisher) Subscribers() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.subscribers)
}

// handler serves a connection whose first message has come.
type handler func(conn *zmq4.Conn, first [][]byte)

func (p *Publisher) listen(ctx context.Context, address *string, kind zmq4.SocketType, serve handler) error {
	if *address == "" {
		return nil
	}
	listener, err := net.Listen(split(*address))
	if err != nil {
		return err
	}
	if listener.Addr().Network() == "tcp" {
		*address = "tcp://" + listener.Addr().String()
	}
	p.serving.Go(func() {
		<-ctx.Done()
		listener.Close()
	})
	p.serving.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			p.serving.Go(func() { handle(ctx, conn, kind, serve) })
		}
	})
	return nil
}

func (p *Publisher) connect(ctx context.Context) {
	network, target := split(p.Connect)
	for ctx.Err() == nil {
		if conn, err := new(net.Dialer).DialContext(ctx, network, target); err == nil {
			handle(ctx, conn, zmq4.Pub, p.serveLive)
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-ctx.Done():
		}
	}
}

func handle(ctx context.Context, conn net.Conn, kind zmq4.SocketType, serve handler) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if zmq, err := zmq4.Open(conn, null.Security(), kind, nil, false, nil); err == nil {
		if first, err := zmq.RecvMsg(); err == nil {
			serve(zmq, first.Frames)
		}
	}
}

func send(conn *zmq4.Conn, b batch, front ...[]byte) error {
	return conn.SendMsg(zmq4.NewMsgFrom(append(slices.Clip(front), binary.BigEndian.AppendUint64(nil, b.sequence), b.payload)...))
}

func (p *Publisher) serveLive(conn *zmq4.Conn, subscription [][]byte) {
	queue := make(chan batch, highWaterMark)
	p.mu.Lock()
	if len(subscription) == 1 && bytes.HasPrefix([]byte("\x01"+p.Topic), subscription[0]) {
		p.subscribers[queue] = true
	}
	p.mu.Unlock()
	p.serving.Go(func() {
		for b := range queue {
			if send(conn, b, []byte(p.Topic)) != nil {
				conn.Close()
			}
		}
	})

	_, _ = conn.RecvMsg() // a subscriber says nothing more until it leaves
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.subscribers, queue)
	close(queue)
}

func (p *Publisher) serveReplay(conn *zmq4.Conn, request [][]byte) {
	if len(request) != 2 || len(request[1]) != 8 {
		return
	}
	p.mu.Lock()
	batches := append(slices.Clone(p.kept), batch{sequence: math.MaxUint64})
	p.mu.Unlock()
	front := [][]byte{nil, []byte(p.Topic)}
	if p.Legacy {
		front = front[:1]
	}
	for _, b := range batches {
		if b.sequence >= binary.BigEndian.Uint64(request[1]) && send(conn, b, front...) != nil {
			return
		}
	}
}
