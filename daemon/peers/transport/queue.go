package transport

import (
	"context"
	"errors"
	"sync"

	"google.golang.org/grpc"

	"warmpath/daemon/peers"
)

const (
	// maxQueuedBytes bounds what a peer may leave unread. It holds a report of 25,000 prompts of 32,000 tokens.
	maxQueuedBytes = 64 << 20
	// Frames that wait are joined up to this size, which saves writes when there are many.
	joinBytes = 64 << 10
)

var errBacklog = errors.New("the peer has left 64 MiB unread")

// A queue is the peers.Conn of one stream. Its context ends when it is closed.
type queue struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	wake   chan struct{}

	mu     sync.Mutex
	frames [][]byte
	bytes  int
}

func newQueue(ctx context.Context) *queue {
	q := &queue{wake: make(chan struct{}, 1)}
	q.ctx, q.cancel = context.WithCancelCause(ctx)
	return q
}

func (q *queue) Close(cause error) { q.cancel(cause) }

func (q *queue) Send(frame []byte) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.bytes += len(frame); q.bytes > maxQueuedBytes {
		q.cancel(errBacklog)
		return
	}
	if last := len(q.frames) - 1; last >= 0 && len(q.frames[last])+len(frame) <= joinBytes {
		q.frames[last] = append(q.frames[last], frame...)
		return
	}
	q.frames = append(q.frames, append([]byte(nil), frame...))
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

// stream is what a client's stream and a server's have in common.
type stream interface {
	SendMsg(any) error
	RecvMsg(any) error
}

// write sends frames until the queue is closed or the stream fails. The reader learns why it has.
func (q *queue) write(s stream) {
	for {
		select {
		case <-q.ctx.Done():
			return
		case <-q.wake:
		}
		q.mu.Lock()
		frames := q.frames
		q.frames, q.bytes = nil, 0
		q.mu.Unlock()
		for i := range frames {
			if s.SendMsg(&frames[i]) != nil {
				return
			}
		}
	}
}

func read(s stream, r peers.Receiver) error {
	for {
		var frame []byte
		if err := s.RecvMsg(&frame); err != nil {
			return err
		}
		r.Receive(frame)
	}
}

// frames is the gRPC codec. Package wire has already put them in the format that its name stands for.
type frames struct{}

func (frames) Name() string                  { return "proto" }
func (frames) Marshal(v any) ([]byte, error) { return *v.(*[]byte), nil }

func (frames) Unmarshal(data []byte, v any) error {
	*v.(*[]byte) = data
	return nil
}

const (
	serviceName = "warmpath.peers.Peers"
	// A fixed window spares each small frame the pings by which gRPC would size one.
	windowBytes = 4 << 20
)

var linkStream = grpc.StreamDesc{StreamName: "Link", ServerStreams: true, ClientStreams: true}
