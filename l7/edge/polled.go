package edge

import (
	"context"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/cloudwego/netpoll"
	"golang.org/x/sys/unix"

	"warmpath/l7/rawio"
)

// netpoll's pollers and settings belong to the whole process.
var configureNetpoll = sync.OnceValue(func() error {
	// A poller keeps its processor while it waits, as does a call into a tokenizer, until the runtime
	// notices. Spare ones let requests run meanwhile.
	cpus := runtime.GOMAXPROCS(0)
	pollers := (cpus + 3) / 4
	runtime.GOMAXPROCS(cpus + pollers + 1)
	err := netpoll.Configure(netpoll.Config{
		PollerNum: pollers,
		// Above 8 KB, netpoll gives a buffer back once it is empty, so open streams hold none.
		BufferSize: 16 << 10,
		Runner:     runTask,
		// It only logs clients that reset their connection.
		LoggerOutput: io.Discard,
	})
	netpoll.Initialize()
	return err
})

func runTask(ctx context.Context, task func()) {
	p := ctx.(*polled)
	p.owner.server.runners.start(job{link: p, task: task})
}

// polled is a link that netpoll reads. It is also the connection's context within netpoll.
type polled struct {
	context.Context
	owner *Conn
	conn  netpoll.Connection
	// ready is set by onRequest and taken by job.run.
	ready atomic.Bool
	// unsent belongs to whoever may write.
	unsent []byte

	// reading guards netpoll's input buffer, and socket guards the descriptor. Both are held to
	// set closed, so that neither is touched after it may have gone to another client.
	reading, socket sync.Mutex
	fd              int
	closed          bool
}

func attachPoller(c *Conn, conn netpoll.Connection) context.Context {
	p := &polled{Context: context.Background(), owner: c, conn: conn, fd: conn.(netpoll.Conn).Fd()}
	// Callbacks run last to first, so this one runs before netpoll closes the descriptor.
	_ = conn.AddCloseCallback(func(netpoll.Connection) error {
		p.reading.Lock()
		p.socket.Lock()
		p.closed = true
		p.socket.Unlock()
		p.reading.Unlock()
		c.linkClosed()
		return nil
	})
	c.open(p)
	return p
}

func onRequest(ctx context.Context, conn netpoll.Connection) error {
	p := ctx.(*polled)
	p.reading.Lock()
	defer p.reading.Unlock()
	reader := conn.Reader()
	data, err := reader.Next(reader.Len())
	if err != nil {
		return err
	}
	if p.owner.feed(data) {
		p.ready.Store(true)
	}
	return reader.Release()
}

// trim repeats the release in onRequest, which netpoll skips if the poller is busy with this
// connection at that moment.
func (p *polled) trim() {
	p.reading.Lock()
	defer p.reading.Unlock()
	if !p.closed {
		_ = p.conn.Reader().Release()
	}
}

func (p *polled) control(f func(fd int)) bool {
	p.socket.Lock()
	defer p.socket.Unlock()
	if !p.closed {
		f(p.fd)
	}
	return !p.closed
}

func (p *polled) writeNow(parts [][]byte) (rest [][]byte, err error) {
	p.socket.Lock()
	defer p.socket.Unlock()
	if p.closed {
		return parts, net.ErrClosed
	}
	return rawio.Write(uintptr(p.fd), parts)
}

func (p *polled) write(parts [][]byte) (err error) {
	if len(p.unsent) == 0 {
		if parts, err = p.writeNow(parts); err != syscall.EAGAIN { //nolint:errorlint // a bare errno
			return err
		}
	}
	for _, part := range parts {
		p.unsent = append(p.unsent, part...)
	}
	return errFull
}

// flush has netpoll send one bounded piece, as the client reads.
func (p *polled) flush() error {
	n, err := p.conn.Write(p.unsent[:min(len(p.unsent), flushBytes)])
	if p.unsent = p.unsent[n:]; err == nil && len(p.unsent) > 0 {
		return errFull
	}
	p.unsent = nil
	return err
}

func (p *polled) closeWrite() {
	p.control(func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_WR) })
}

func (p *polled) close(reset bool) {
	if reset {
		p.control(func(fd int) { _ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) })
	}
	p.conn.Close()
}

func (p *polled) detach() (Duplex, error) {
	duplicate, err := -1, net.ErrClosed
	p.control(func(fd int) { duplicate, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) })
	if err != nil {
		return nil, err
	}
	p.conn.Close()
	return os.NewFile(uintptr(duplicate), "client"), nil
}
