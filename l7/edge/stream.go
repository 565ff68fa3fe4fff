package edge

import (
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"time"
)

// stream is a link that a goroutine reads. TLS needs one, because crypto/tls pulls its input,
// and a poller that pushes would pile it up meanwhile.
type stream struct {
	// conn is outlet, or TLS over it.
	conn, socket net.Conn
	outlet       *outlet
	// detached is set by detach, which then waits for the reader to close stopped.
	detached atomic.Bool
	stopped  chan struct{}
}

// adopt turns a descriptor into a connection on the runtime's poller, and closes it.
func adopt(fd int) (net.Conn, error) {
	file := os.NewFile(uintptr(fd), "client")
	defer file.Close()
	return net.FileConn(file)
}

func (s *Server) serveStream(fd int, w *worker, peer netip.AddrPort) {
	socket, err := adopt(fd)
	if err != nil {
		s.acceptErrors.Inc()
		return
	}
	out, err := newOutlet(socket)
	if err != nil {
		s.acceptErrors.Inc()
		socket.Close()
		return
	}
	link := &stream{conn: out, socket: socket, outlet: out, stopped: make(chan struct{})}
	if s.opts.TLS != nil {
		link.conn = tls.Server(out, s.opts.TLS)
	}
	c := newConn(w, peer)
	c.open(link)
	s.background.Go(func() {
		link.readInto(c)
		if !link.detached.Load() {
			socket.Close()
		}
		c.linkClosed()
		close(link.stopped)
	})
}

func (s *stream) readInto(c *Conn) {
	buffer := make([]byte, 4<<10)
	if c.server.opts.TLS != nil && !s.skipPreamble(c, buffer) {
		return
	}
	for {
		n, err := s.conn.Read(buffer)
		if n > 0 && c.feed(buffer[:n]) {
			go c.serve(nil)
		}
		var notTLS tls.RecordHeaderError
		if errors.As(err, &notTLS) && notTLS.Conn != nil {
			_, _ = notTLS.Conn.Write([]byte("HTTP/1.0 400 Bad Request\r\nContent-Type: application/json\r\n\r\n" +
				`{"error":{"message":"this port speaks TLS: use https","type":"invalid_request_error","param":null,"code":"tls_required"}}`))
		}
		if err != nil {
			return
		}
	}
}

func (s *stream) write(parts [][]byte) error {
	for _, part := range parts {
		if len(part) == 0 {
			continue
		}
		s.outlet.expect(len(part))
		if _, err := s.conn.Write(part); err != nil {
			return err
		}
	}
	return s.outlet.state()
}

func (s *stream) flush() error { return s.outlet.flush() }

func (s *stream) closeWrite() {
	if secure, ok := s.conn.(*tls.Conn); ok {
		_ = secure.CloseWrite()
		_ = s.socket.SetWriteDeadline(time.Now().Add(lingerTime))
		for err := s.outlet.state(); errors.Is(err, errFull); {
			err = s.outlet.flush()
		}
	}
	if tcp, ok := s.socket.(*net.TCPConn); ok {
		_ = tcp.CloseWrite()
	}
}

func (s *stream) close(reset bool) {
	if tcp, ok := s.socket.(*net.TCPConn); ok && reset {
		_ = tcp.SetLinger(0)
	}
	s.socket.Close()
}

func (s *stream) detach() (Duplex, error) {
	s.detached.Store(true)
	_ = s.conn.SetReadDeadline(time.Unix(1, 0))
	<-s.stopped
	s.outlet.block()
	if err := s.conn.SetDeadline(time.Time{}); err != nil {
		s.socket.Close()
		return nil, err
	}
	return s.conn, nil
}

func (s *stream) control(func(fd int)) bool { return false }

func (s *stream) trim() {}
