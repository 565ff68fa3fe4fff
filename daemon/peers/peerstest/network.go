// Package peerstest connects peers.Nodes in virtual time, for tests and replays.
package peerstest

import (
	"bytes"
	"errors"
	"time"

	"warmpath/daemon/peers"
	"warmpath/scheduler"
)

var errRefused = errors.New("connection refused")

// A Network delivers frames in order, as TCP would. It is for one goroutine, the Clock's.
type Network struct {
	// Clock must run the timers that are due together in the order of their making.
	Clock scheduler.Clock
	// Latency is the time from one host to another.
	Latency time.Duration
	// Tap, which may be nil, sees every frame.
	Tap func(frame []byte)

	hosts []*Host
}

// A Host is one process on the network. It is the Clock of its node, its scheduler and its endpoints.
type Host struct {
	Peer peers.Peer
	// Node is for the caller to set.
	Node *peers.Node
	// Lag is added to the way of every frame that reaches the host.
	Lag time.Duration

	network     *Network
	frozen, cut bool
	dead        bool
	timersDue   []func()
	inbound     []*pipe
}

// Add puts a process on the network. It takes over the address from any earlier one.
func (n *Network) Add(self peers.Peer) *Host {
	h := &Host{Peer: self, network: n}
	n.hosts = append(n.hosts, h)
	return h
}

// Now is the network's time.
func (h *Host) Now() time.Duration { return h.network.Clock.Now() }

// AfterFunc holds a timer back while the host is frozen.
func (h *Host) AfterFunc(d time.Duration, f func()) (stop func() bool) {
	return h.network.Clock.AfterFunc(d, func() {
		if h.frozen {
			h.timersDue = append(h.timersDue, f)
		} else {
			f()
		}
	})
}

// Freeze stops the process, as SIGSTOP does.
func (h *Host) Freeze() { h.frozen = true }

// Cut holds back every frame from and to the host.
func (h *Host) Cut() { h.cut = true }

// Mend undoes Freeze and Cut. Overdue timers run before the frames that have waited are read.
func (h *Host) Mend() {
	h.frozen, h.cut = false, false
	due := h.timersDue
	h.timersDue = nil
	for _, f := range due {
		f()
	}
	for _, p := range h.inbound {
		p.deliver()
		p.back.deliver()
	}
}

// Kill ends the process, whose connections close.
func (h *Host) Kill() {
	for _, p := range h.inbound {
		p.back.Close(nil)
	}
	h.frozen, h.dead = true, true
}

// Dial is for peers.Options.
func (h *Host) Dial(address string, r peers.Receiver) peers.Conn {
	out := &pipe{from: h}
	out.back = &pipe{to: h, receiver: r, back: out}
	for _, other := range h.network.hosts {
		if other.Peer.Address == address && !other.dead {
			out.to = other
		}
	}
	if out.to == nil {
		h.AfterFunc(2*h.network.Latency, func() { r.Closed(errRefused) })
		out.closed = true
		return out
	}
	out.back.from = out.to
	h.inbound, out.to.inbound = append(h.inbound, out.back), append(out.to.inbound, out)
	return out
}

// A pipe is one direction of a connection.
type pipe struct {
	from, to *Host
	back     *pipe
	receiver peers.Receiver // nil until the connection is accepted
	queue    []parcel
	closed   bool
}

// A parcel without a frame ends the connection.
type parcel struct {
	frame []byte
	cause error
	due   time.Duration
}

func (p *pipe) Send(frame []byte) {
	if tap := p.from.network.Tap; tap != nil {
		tap(frame)
	}
	p.post(parcel{frame: bytes.Clone(frame)})
}

func (p *pipe) Close(cause error) {
	p.post(parcel{cause: cause})
	p.closed = true
}

func (p *pipe) post(next parcel) {
	if p.closed {
		return
	}
	n := p.from.network
	next.due = n.Clock.Now() + n.Latency + p.to.Lag
	p.queue = append(p.queue, next)
	n.Clock.AfterFunc(n.Latency+p.to.Lag, p.deliver)
}

func (p *pipe) deliver() {
	for len(p.queue) > 0 && p.queue[0].due <= p.to.Now() && !p.to.frozen && !p.to.cut && !p.from.cut {
		next := p.queue[0]
		p.queue = p.queue[1:]
		if p.receiver == nil {
			p.receiver = p.to.Node.Accept(p.back)
		}
		if next.frame == nil {
			p.receiver.Closed(next.cause)
		} else {
			p.receiver.Receive(next.frame)
		}
	}
}
