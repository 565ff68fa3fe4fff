package edge

import (
	"cmp"
	"errors"
	"net"
	"sync"
	"syscall"

	"warmpath/l7/rawio"
)

// ownRecordBytes is room for what TLS writes unasked: alerts, and answers to key updates.
const ownRecordBytes = 16 << 10

// outlet is a socket whose writes don't wait once the handshake is over. crypto/tls can't take up
// a write that stopped half way, and its reader writes too, under a lock that a loop must never wait for.
type outlet struct {
	net.Conn
	raw syscall.RawConn
	// trySend is send, bound once so that using it allocates nothing.
	trySend func(fd uintptr)
	// early is input that came with a PROXY header. It belongs to the reader.
	early []byte

	mu sync.Mutex
	// room is how much may be unsent. While it is 0, writes wait instead.
	room   int
	unsent []byte
	// offered and err are send's argument and results.
	offered []byte
	err     error
}

func newOutlet(socket net.Conn) (*outlet, error) {
	raw, err := socket.(syscall.Conn).SyscallConn()
	o := &outlet{Conn: socket, raw: raw}
	o.trySend = o.send
	return o, err
}

func (o *outlet) Read(p []byte) (int, error) {
	if len(o.early) == 0 {
		o.early = nil
		return o.Conn.Read(p)
	}
	n := copy(p, o.early)
	o.early = o.early[n:]
	return n, nil
}

// send leaves in offered what the socket doesn't take. The caller holds mu.
func (o *outlet) send(fd uintptr) {
	parts := [1][]byte{o.offered}
	rest, err := rawio.Write(fd, parts[:])
	if o.offered = nil; len(rest) > 0 {
		o.offered = rest[0]
	}
	if !errors.Is(err, syscall.EAGAIN) {
		o.err = cmp.Or(o.err, err)
	}
}

// expect makes room for n more bytes of a response, in records.
func (o *outlet) expect(n int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.room = len(o.unsent) + 2*n + ownRecordBytes
}

// block makes writes wait again.
func (o *outlet) block() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.room = 0
}

func (o *outlet) Write(p []byte) (int, error) {
	o.mu.Lock()
	if o.room == 0 {
		earlier := o.unsent
		o.unsent = nil
		o.mu.Unlock()
		if len(earlier) > 0 {
			if _, err := o.Conn.Write(earlier); err != nil {
				return 0, err
			}
		}
		return o.Conn.Write(p)
	}
	defer o.mu.Unlock()
	if o.offered = p; len(o.unsent) == 0 && o.err == nil {
		if err := o.raw.Control(o.trySend); err != nil {
			o.err = err
		}
	}
	rest := o.offered
	if o.offered = nil; len(o.unsent)+len(rest) > o.room {
		o.err = cmp.Or(o.err, errors.New("the client asks for key updates, and reads no answer"))
	}
	if o.err != nil {
		return 0, o.err
	}
	o.unsent = append(o.unsent, rest...)
	return len(p), nil
}

// state is nil if everything has been sent, and errFull if more has yet to be.
func (o *outlet) state() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.err == nil && len(o.unsent) > 0 {
		return errFull
	}
	return o.err
}

// flush waits until the socket has taken some of what is unsent, and returns the state.
func (o *outlet) flush() error {
	err := o.raw.Write(func(fd uintptr) (done bool) {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.offered = o.unsent
		o.send(fd)
		done = len(o.offered) == 0 || len(o.offered) < len(o.unsent) || o.err != nil
		o.unsent, o.offered = o.offered, nil
		return done
	})
	return cmp.Or(err, o.state())
}
