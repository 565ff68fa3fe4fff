package rig

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"warmpath/benchmarks/load"
	"warmpath/l7/http1"
)

// maxOpening bounds the streams that await their first event, which keeps the listen queues short.
const maxOpening = 32

// Body is a chat request with a gap, which each request fills with 16 digits of its own.
type Body struct{ Before, After []byte }

// Load is what goes through a proxy: requests, or the events of streams.
type Load struct {
	Bodies []Body // taken in turn

	Connections int
	Rate        float64 // requests per second; 0 keeps every connection busy

	Streams   int
	EventRate float64 // per second on each stream
	Burst     bool    // every stream's event at the same moment
	// Events is the length of an answer, after which its client asks again. With 0, streams stay open.
	Events int
}

// Generator drives one load through one address.
type Generator struct {
	load    Load
	backend *Backend
	loop    *loop
	addr    unix.SockaddrInet4
	heads   [][]byte // for each body: the request head and the part before the gap
	serial  uint64

	opened    int
	idle      []*clientConn
	due       time.Duration
	late      bool // the request that is due found no idle connection
	latencies load.Distribution

	// Written by the loop, except for the two flags.
	units, busy, streaming atomic.Int64
	recording, finishing   atomic.Bool
	eventsBefore           int64
}

type clientConn struct {
	socket
	head     headBuffer
	response http1.Response
	body     http1.Body
	inBody   bool
	sentAt   time.Duration
	gap      [stampDigits]byte
	stamp    []byte // digits of a stamp that is being read; nil between stamps
	stampBuf [stampDigits]byte
	answers  int // that have ended
	events   int // of the current answer
}

// StartGenerator begins to send the backend's load to addr, which leads to that backend.
func StartGenerator(addr string, backend *Backend, cpus []int) (*Generator, error) {
	target, err := netip.ParseAddrPort(addr)
	if err != nil || !target.Addr().Is4() || !target.Addr().IsLoopback() {
		return nil, fmt.Errorf("%q is not an IPv4 loopback address with a port", addr)
	}
	l, err := newLoop()
	if err != nil {
		return nil, err
	}
	g := &Generator{load: backend.load, backend: backend, loop: l, serial: rand.Uint64(), due: clock(), eventsBefore: backend.events.Load(),
		addr: unix.SockaddrInet4{Addr: target.Addr().As4(), Port: int(target.Port())}}
	for _, body := range g.load.Bodies {
		g.heads = append(g.heads, fmt.Appendf(nil, "POST /v1/chat/completions HTTP/1.1\r\nHost: %s\r\nUser-Agent: warmpath-bench\r\nAccept: */*\r\n"+
			"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", addr, len(body.Before)+stampDigits+len(body.After), body.Before))
	}
	backend.ending.Store(false)
	l.start(cpus, g.tick, func(_ *socket, err error) error { return err })
	return g, nil
}

// Units returns how many requests have been answered or, with streams, how many events have arrived.
func (g *Generator) Units() int64 { return g.units.Load() }

// Record says whether latencies are being kept.
func (g *Generator) Record(on bool) { g.recording.Store(on) }

// AwaitSteady returns once every stream is open, or as many requests as there are connections have been answered.
func (g *Generator) AwaitSteady(ctx context.Context) error {
	return g.await(ctx, func() bool {
		return g.streaming.Load() >= int64(g.load.Streams) && g.units.Load() >= int64(g.load.Connections)
	})
}

func (g *Generator) await(ctx context.Context, reached func() bool) error {
	for !reached() {
		select {
		case <-time.After(5 * time.Millisecond):
		case <-g.loop.done:
			return g.loop.err
		case <-ctx.Done():
			return fmt.Errorf("%d requests open and %d streams started: %w", g.busy.Load(), g.streaming.Load(), ctx.Err())
		}
	}
	return nil
}

// Finish lets every request end, stops, and returns the latencies. It fails if any answer was not a whole 200,
// or if the events that arrived are not those that were sent.
func (g *Generator) Finish(ctx context.Context) (load.Percentiles, error) {
	g.finishing.Store(true)
	g.backend.ending.Store(true)
	waited := g.await(ctx, func() bool { return g.busy.Load() == 0 })
	err := g.loop.stop()
	if err == nil {
		err = waited
	}
	if sent := g.backend.events.Load() - g.eventsBefore; err == nil && g.load.Streams > 0 && sent != g.units.Load() {
		err = fmt.Errorf("%d events were sent and %d arrived", sent, g.units.Load())
	}
	return g.latencies.Percentiles(), err
}

func (g *Generator) tick(now time.Duration) (time.Duration, error) {
	if g.finishing.Load() {
		return now + idleWait, nil
	}
	for g.opened < g.load.Connections || g.opened < min(g.load.Streams, int(g.streaming.Load())+maxOpening) {
		if err := g.connect(); err != nil {
			return 0, fmt.Errorf("connect: %w", err)
		}
	}
	for len(g.idle) > 0 && (g.load.Rate == 0 || g.due <= now) {
		c := g.idle[0]
		g.idle = g.idle[:copy(g.idle, g.idle[1:])]
		// A request that had to wait for a connection is timed from when it was due.
		if c.sentAt = clock(); g.load.Rate > 0 {
			if g.late {
				c.sentAt = g.due
			}
			g.due += time.Duration(float64(time.Second) / g.load.Rate)
		}
		if err := g.request(c); err != nil {
			return 0, err
		}
	}
	if g.late = g.due <= now; g.late {
		return now + idleWait, nil
	}
	return g.due, nil
}

func (g *Generator) connect() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	c := &clientConn{socket: socket{fd: fd}}
	c.readable = func() error { return g.read(c) }
	if err = unix.Connect(fd, &g.addr); errors.Is(err, unix.EINPROGRESS) {
		err = nil
	}
	g.opened++
	g.idle = append(g.idle, c)
	return errors.Join(err, g.loop.add(&c.socket))
}

func (g *Generator) request(c *clientConn) error {
	g.serial++
	g.busy.Add(1)
	// The multiplier makes the first digits differ, so that two gaps share no prefix.
	putStamp(c.gap[:], g.serial*0x9e3779b97f4a7c15)
	which := g.serial % uint64(len(g.heads))
	return g.loop.send(&c.socket, g.heads[which], c.gap[:], g.load.Bodies[which].After)
}

func (g *Generator) read(c *clientConn) error {
	data, err := g.loop.receive(&c.socket)
	if len(data) == 0 {
		return err
	}
	if !c.inBody {
		var head []byte
		if head, data, err = c.head.feed(data); head == nil {
			return err
		}
		if fault := c.response.Parse(head); fault != nil {
			return fault
		}
		if c.response.Status != 200 {
			return fmt.Errorf("status %d: %.300s", c.response.Status, data)
		}
		c.body, c.inBody = http1.ResponseBody(&c.response), true
	}
	for len(data) > 0 && !c.body.Done() {
		content, n, fault := c.body.Next(data)
		if fault != nil {
			return fault
		}
		if data = data[n:]; g.load.Streams > 0 {
			if err := g.readStamps(c, content); err != nil {
				return err
			}
		}
	}
	if !c.body.Done() {
		return nil
	}
	c.inBody = false
	switch {
	case g.load.Streams == 0:
		g.count(c.sentAt)
	case g.finishing.Load():
	case g.load.Events == 0 || c.answers > 0 && c.events != g.load.Events:
		return errors.New("a stream ended early")
	}
	c.answers, c.events = c.answers+1, 0
	g.idle = append(g.idle, c)
	g.busy.Add(-1)
	return nil
}

func (g *Generator) readStamps(c *clientConn, content []byte) error {
	for len(content) > 0 {
		if c.stamp == nil {
			at := bytes.IndexByte(content, stampMarker)
			if at < 0 {
				break
			}
			content, c.stamp = content[at+1:], c.stampBuf[:0]
		}
		n := min(len(content), stampDigits-len(c.stamp))
		if c.stamp, content = append(c.stamp, content[:n]...), content[n:]; len(c.stamp) < stampDigits {
			break
		}
		sentAt, err := strconv.ParseInt(string(c.stamp), 16, 64)
		if err != nil {
			return fmt.Errorf("a corrupt event: %w", err)
		}
		c.stamp = nil
		g.count(time.Duration(sentAt))
		c.events++
		if c.answers == 0 && c.events == 1 {
			g.streaming.Add(1)
		}
	}
	return nil
}

func (g *Generator) count(sentAt time.Duration) {
	g.units.Add(1)
	if g.recording.Load() {
		g.latencies.Add(clock() - sentAt)
	}
}
