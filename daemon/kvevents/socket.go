package kvevents

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/go-zeromq/zmq4/security/null"
)

const (
	maxMessageBytes = 32 << 20
	maxFrames       = 8
	// exchangeTimeout bounds connecting, the handshake, and the wait for each replayed batch.
	exchangeTimeout = 5 * time.Second
	// endOfReplay is the sequence number that closes a replay.
	endOfReplay = math.MaxUint64
)

// keepAlive finds a host that has gone, since publishers send no heartbeat.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 2 * time.Second, Count: 5}

type address struct{ network, target string }

// parseAddress reads a ZMQ endpoint, and moves its port up by the rank, as the engines do.
func parseAddress(text string, rank int, binds bool) (address, error) {
	if path, ok := strings.CutPrefix(text, "ipc://"); ok {
		if path == "" || rank > 0 {
			return address{}, fmt.Errorf("%q needs a path, and serves rank 0 only", text)
		}
		return address{"unix", path}, nil
	}
	host, portText, err := net.SplitHostPort(strings.TrimPrefix(text, "tcp://"))
	port, _ := strconv.Atoi(portText) // zero is refused below
	if err != nil || host == "" || strings.Contains(host, "/") || port < 1 || port > math.MaxUint16-rank {
		return address{}, fmt.Errorf("%q is not like tcp://HOST:5557 or ipc://PATH", text)
	}
	if host == "*" {
		if host = ""; !binds {
			return address{}, fmt.Errorf("%q is what the engine binds: give its host in place of *", text)
		}
	}
	return address{"tcp", net.JoinHostPort(host, strconv.Itoa(port+rank))}, nil
}

// String spells the address as ZMQ does.
func (a address) String() string {
	switch {
	case a.network == "unix":
		return "ipc://" + a.target
	case strings.HasPrefix(a.target, ":"):
		return "tcp://*" + a.target
	}
	return "tcp://" + a.target
}

// socketFile is the one spelling of a Unix socket's path.
func (a address) socketFile() string {
	path, _ := filepath.Abs(a.target) // It fails only without a working directory, where a relative path is useless.
	return path
}

func (a address) dial(ctx context.Context) (net.Conn, error) {
	return (&net.Dialer{Timeout: exchangeTimeout, KeepAliveConfig: keepAlive}).DialContext(ctx, a.network, a.target)
}

// listen replaces a socket file that nobody listens on, which is what a killed process leaves.
func (a address) listen(ctx context.Context) (net.Listener, error) {
	if info, err := os.Lstat(a.target); a.network == "unix" && err == nil && info.Mode()&os.ModeSocket != 0 {
		if conn, err := a.dial(ctx); err == nil {
			conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(a.target) // listening reports what is still in the way
		}
	}
	return (&net.ListenConfig{KeepAliveConfig: keepAlive}).Listen(ctx, a.network, a.target)
}

// socket is one ZMQ connection. The library's sockets hide disconnects, which are how a restart shows.
type socket struct {
	conn    net.Conn
	zmq     *zmq4.Conn
	unwatch func() bool
}

// open shakes hands on conn and sends a first message. It owns conn, and closes it when ctx ends.
func open(ctx context.Context, conn net.Conn, kind zmq4.SocketType, first ...[]byte) (*socket, error) {
	s := &socket{conn: conn, unwatch: context.AfterFunc(ctx, func() { conn.Close() })}
	err := contained(func() (err error) {
		if err := conn.SetDeadline(time.Now().Add(exchangeTimeout)); err != nil {
			return err
		}
		const greetingBytes = 64
		bounded := &boundedConn{Conn: conn, reader: bufio.NewReader(conn), pass: greetingBytes}
		if s.zmq, err = zmq4.Open(bounded, null.Security(), kind, nil, false, nil); err != nil {
			return err
		}
		return errors.Join(s.zmq.SendMsg(zmq4.NewMsgFrom(first...)), conn.SetDeadline(time.Time{}))
	})
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *socket) close() {
	s.unwatch()
	s.conn.Close()
}

// contained turns a panic into an error. The library indexes a peer's handshake without checking its lengths.
func contained(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("malformed ZMQ traffic: %v", cause)
		}
	}()
	return work()
}

// message is one batch as it travels.
type message struct {
	topic    []byte
	hasTopic bool
	sequence uint64
	payload  []byte
}

// receive returns the next [topic, sequence, payload]. A replay has an empty frame in front, and from older
// engines no topic.
func (s *socket) receive(replay bool) (m message, err error) {
	msg := zmq4.Msg{Type: zmq4.CmdMsg}
	for msg.Type == zmq4.CmdMsg && err == nil {
		err = contained(func() (err error) {
			msg, err = s.zmq.RecvMsg()
			return err
		})
	}
	if err != nil {
		return m, err
	}
	frames := msg.Frames
	if replay {
		frames = frames[min(1, len(frames)):]
	}
	if m.hasTopic = len(frames) == 3; m.hasTopic {
		m.topic, frames = frames[0], frames[1:]
	}
	if len(frames) != 2 || len(frames[0]) != 8 {
		return m, fmt.Errorf("a message of %d frames is not a batch of KV events", len(msg.Frames))
	}
	m.sequence, m.payload = binary.BigEndian.Uint64(frames[0]), frames[1]
	return m, nil
}

// boundedConn refuses an oversize message at its frame header, before the library allocates what that asks for.
type boundedConn struct {
	net.Conn
	reader *bufio.Reader
	pass   uint64 // bytes until the next frame header
	frames int    // of the message so far, like size
	size   uint64
}

func (c *boundedConn) Read(p []byte) (int, error) {
	if c.pass == 0 {
		if err := c.checkFrame(); err != nil {
			return 0, err
		}
	}
	n, err := c.reader.Read(p[:min(uint64(len(p)), c.pass)])
	c.pass -= uint64(n)
	return n, err
}

func (c *boundedConn) checkFrame() error {
	const more, long = 1, 2
	header, err := c.reader.Peek(2)
	if err != nil {
		return err
	}
	size := uint64(header[1])
	if header[0]&long != 0 {
		if header, err = c.reader.Peek(9); err != nil {
			return err
		}
		size = binary.BigEndian.Uint64(header[1:])
	}
	if size > maxMessageBytes-c.size || c.frames == maxFrames {
		return fmt.Errorf("a message is over %d MiB or %d frames", maxMessageBytes>>20, maxFrames)
	}
	c.pass, c.size, c.frames = uint64(len(header))+size, c.size+size, c.frames+1
	if header[0]&more == 0 {
		c.size, c.frames = 0, 0
	}
	return nil
}
