package edge

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/cloudwego/netpoll"
	"golang.org/x/sys/unix"

	"warmpath/l7/loop"
)

const (
	// acceptPause is the rest after a failed accept, which mostly means that descriptors ran out.
	acceptPause = 50 * time.Millisecond
	// unsentBytes bounds what the kernel queues for a client beyond its window, so that a slow
	// reader soon slows the engine.
	unsentBytes = 128 << 10
	// A client that has vanished sends no FIN, and would hold a silent session's lease for good. The
	// kernel probes after probeAfterSeconds of silence, and gives up when all its probes go unanswered.
	probeAfterSeconds, probeEverySeconds, probes = 60, 15, 4
)

// worker is one listener, and the loop that carries its connections' streams. It is the
// netpoll.Listener of an acceptor of its own.
//
// That watches gate, an epoll descriptor that holds the real listener. Taking the listener
// out of it stops accepting, which netpoll itself only does together with closing connections.
type worker struct {
	server *Server
	index  int
	addr   net.Addr
	socket syscall.RawConn
	gate   int

	acceptor netpoll.EventLoop
	loop     *loop.Loop

	watched     chan struct{}
	markWatched func()

	mu      sync.Mutex
	stopped bool
	// warnedAt is when a failed accept was last logged.
	warnedAt time.Time
	// arriving is the connection between Accept and prepare, which netpoll calls in turn.
	arriving *Conn
}

func startWorker(s *Server, index int, listener net.Listener) (*worker, error) {
	conn, ok := listener.(syscall.Conn)
	if !ok {
		return nil, fmt.Errorf("%T has no descriptor", listener)
	}
	w := &worker{server: s, index: index, addr: listener.Addr(), watched: make(chan struct{})}
	w.markWatched = sync.OnceFunc(func() { close(w.watched) })
	var err error
	if w.socket, err = conn.SyscallConn(); err != nil {
		return nil, err
	}
	if err := w.socket.Control(probeSilentClients); err != nil {
		return nil, err
	}
	if w.acceptor, err = netpoll.NewEventLoop(onRequest, netpoll.WithOnPrepare(w.prepare)); err != nil {
		return nil, err
	}
	if w.gate, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, err
	}
	if err := w.control(unix.EPOLL_CTL_ADD); err != nil {
		return nil, errors.Join(err, w.Close())
	}
	if err := w.startLoop(); err != nil {
		return nil, errors.Join(err, w.Close())
	}
	s.background.Go(func() {
		if err := w.acceptor.Serve(w); err != nil {
			s.opts.Logger.Error("a worker stopped", "worker", index, "error", err)
		}
	})
	<-w.watched
	return w, nil
}

func (w *worker) startLoop() (err error) {
	if w.loop, err = loop.New(); err != nil {
		return err
	}
	set, label := w.server.opts.Metrics, fmt.Sprintf(`{worker="%d"}`, w.index)
	set.GetOrCreateGauge("warmpath_loop_streams"+label, func() float64 { return float64(w.loop.Tasks()) })
	set.GetOrCreateGauge("warmpath_loop_events_total"+label, func() float64 { return float64(w.loop.Events()) })
	w.server.background.Go(w.loop.Run)
	return nil
}

// probeSilentClients sets a listener's options, which its connections inherit. They work without them.
func probeSilentClients(listener uintptr) {
	fd := int(listener)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, probeAfterSeconds)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, probeEverySeconds)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT, probes)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
}

func (w *worker) control(op int) error {
	var err error
	closed := w.socket.Control(func(fd uintptr) {
		err = unix.EpollCtl(w.gate, op, int(fd), &unix.EpollEvent{Events: unix.EPOLLIN})
	})
	return errors.Join(closed, err)
}

// Fd is first called once the loop can be shut down.
func (w *worker) Fd() int {
	w.markWatched()
	return w.gate
}

func (w *worker) Addr() net.Addr { return w.addr }

func (w *worker) Close() error { return unix.Close(w.gate) }

// Accept runs on a poller. It returns nothing if there is no plain connection for netpoll.
func (w *worker) Accept() (net.Conn, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopped {
		return nil, nil
	}
	fd, peer, err := w.accept()
	switch {
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR), errors.Is(err, unix.ECONNABORTED):
	case err != nil:
		w.pause(err)
	case w.server.opts.TLS != nil:
		w.server.serveStream(fd, w, peer)
	default:
		w.arriving = newConn(w, peer)
		return accepted{fd: fd, local: w.addr, remote: net.TCPAddrFromAddrPort(peer)}, nil
	}
	return nil, nil
}

func (w *worker) accept() (fd int, peer netip.AddrPort, err error) {
	var from unix.Sockaddr
	closed := w.socket.Control(func(listener uintptr) {
		fd, from, err = unix.Accept4(int(listener), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
	})
	if err := errors.Join(closed, err); err != nil {
		return 0, peer, err
	}
	switch from := from.(type) {
	case *unix.SockaddrInet4:
		peer = netip.AddrPortFrom(netip.AddrFrom4(from.Addr), uint16(from.Port))
	case *unix.SockaddrInet6:
		peer = netip.AddrPortFrom(netip.AddrFrom16(from.Addr).Unmap(), uint16(from.Port))
	}
	// The connection works without any of these.
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, unsentBytes)
	return fd, peer, nil
}

// pause leaves waiting connections in the kernel's queue for a moment. The caller holds mu.
func (w *worker) pause(cause error) {
	w.server.acceptErrors.Inc()
	if time.Since(w.warnedAt) > 10*time.Second {
		w.warnedAt = time.Now()
		w.server.opts.Logger.Warn("can't accept connections; retrying", "error", cause)
	}
	_ = w.control(unix.EPOLL_CTL_DEL)
	time.AfterFunc(acceptPause, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.stopped {
			return
		}
		if err := w.control(unix.EPOLL_CTL_ADD); err != nil && !errors.Is(err, unix.EEXIST) {
			w.pause(err)
		}
	})
}

func (w *worker) prepare(conn netpoll.Connection) context.Context {
	c := w.arriving
	w.arriving = nil
	return attachPoller(c, conn)
}

// stopAccepting takes in the connections that are already queued, which closing the listener
// would reset, and then no more.
func (w *worker) stopAccepting() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopped {
		return
	}
	w.stopped = true
	_ = w.control(unix.EPOLL_CTL_DEL)
	for range unix.SOMAXCONN {
		fd, peer, err := w.accept()
		if err != nil {
			return
		}
		w.server.serveStream(fd, w, peer)
	}
}

func (w *worker) close() {
	// Every connection has gone by now, so this doesn't wait.
	_ = w.acceptor.Shutdown(context.Background())
	w.loop.Close()
}

// accepted hands a descriptor to netpoll, which calls only these three methods.
type accepted struct {
	net.Conn
	fd            int
	local, remote net.Addr
}

func (a accepted) Fd() int              { return a.fd }
func (a accepted) LocalAddr() net.Addr  { return a.local }
func (a accepted) RemoteAddr() net.Addr { return a.remote }
