package upstream

import (
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"warmpath/bpf"
	"warmpath/bpf/relay"
)

// Attach puts a connection that has carried nothing yet under the kernel relay, if it is plain TCP.
func (c *Conn) Attach(r *relay.Relay) (err error) {
	if tcp, ok := c.conn.(*net.TCPConn); ok {
		c.kernel, err = r.Attach(tcp)
	}
	return err
}

// Kernel returns the relay's state for the connection, or nil if it is not attached.
func (c *Conn) Kernel() *relay.Engine { return c.kernel }

// Unpolled calls wait with the socket out of the runtime's poller, which would be woken for every
// event that the kernel relays. The upload must be over, and the read deadline is lost.
//
// The runtime lets go only of a descriptor that closes, so the socket moves to a copy. If none
// can be made, it waits in the poller after all.
func (c *Conn) Unpolled(wait func()) {
	c.dropBuffer()
	var fd int
	err := bpf.Control(c.conn.(syscall.Conn), func(old int) (err error) {
		fd, err = unix.FcntlInt(uintptr(old), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	if err == nil {
		c.conn.Close()
		defer c.repoll(fd)
	}
	wait()
}

func (c *Conn) repoll(fd int) {
	file := os.NewFile(uintptr(fd), "engine")
	c.socket, _ = file.SyscallConn() // fails only for a nil file
	c.replacing.Lock()
	c.conn = fileConn{file, c.conn.LocalAddr(), c.conn.RemoteAddr()}
	c.replacing.Unlock()
}

// closeAttached closes a connection that is under the relay.
//
// A plain socket that closes with bytes unread sends a reset. Here the kernel overlooks those bytes,
// and an engine that is blocked in a write would stay so for minutes.
func (c *Conn) closeAttached() {
	if c.kernel.Unread() {
		_ = c.socket.Control(func(fd uintptr) {
			_ = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		})
	}
	c.conn.Close()
	c.kernel.Close()
	c.kernel = nil
}

// fileConn is a socket as a net.Conn. net.FileConn would need one more descriptor, and could fail.
type fileConn struct {
	*os.File
	local, remote net.Addr
}

func (f fileConn) LocalAddr() net.Addr  { return f.local }
func (f fileConn) RemoteAddr() net.Addr { return f.remote }
