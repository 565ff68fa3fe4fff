package upstream

import (
	"net"

	"golang.org/x/sys/unix"

	"warmpath/bpf/relay"
)

// Attach puts a connection that has carried nothing yet under the kernel relay, if it is plain TCP.
func (c *Conn) Attach(r *relay.Relay) (err error) {
	if tcp, ok := c.socket.polled.(*net.TCPConn); ok && !c.secure {
		c.kernel, err = r.Attach(tcp)
	}
	return err
}

// Kernel returns the relay's state for the connection, or nil if it is not attached.
func (c *Conn) Kernel() *relay.Engine { return c.kernel }

// closeAttached closes a connection that is under the relay.
//
// A plain socket that closes with bytes unread sends a reset. Here the kernel overlooks those bytes,
// and an engine that is blocked in a write would stay so for minutes.
func (c *Conn) closeAttached() {
	if c.kernel.Unread() {
		_ = c.socket.control(func(fd uintptr) {
			_ = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		})
	}
	c.socket.Close()
	c.kernel.Close()
	c.kernel = nil
}
