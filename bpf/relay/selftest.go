package relay

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"warmpath/bpf"
)

var errSelfTest = errors.New("the relay's self-test failed")

const (
	selfTestSockets = 2
	selfTestTimeout = 10 * time.Second
)

// runSelfTest sends an overlapping retransmission down each of the program's two paths.
func (r *Relay) runSelfTest() error {
	var tests errgroup.Group
	for _, test := range [selfTestSockets]func(*circuit) error{testPassing, testRelaying} {
		tests.Go(func() error {
			c, err := r.newCircuit(selfTestTimeout)
			if err != nil {
				return err
			}
			defer c.close()
			return test(c)
		})
	}
	if err := tests.Wait(); err != nil {
		return fmt.Errorf("%w: %w", errSelfTest, err)
	}
	return nil
}

// The first event is long enough for its overlap to take several steps to trim.
func selfTestEvents() (first, second []byte) {
	var counting []byte
	for i := range 1200 {
		counting = fmt.Appendf(counting, "%d ", i)
	}
	return event(string(counting)), event("second")
}

func testPassing(c *circuit) error {
	first, second := selfTestEvents()
	if err := c.sendOverlapping(first, second, c.expectPassed); err != nil {
		return err
	}
	if err := c.server.CloseWrite(); err != nil {
		return err
	}
	if n, err := c.toEngine.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		return fmt.Errorf("at the end of the stream: read %d bytes, error %w", n, err)
	}
	return c.engine.Received(0)
}

func testRelaying(c *circuit) error {
	if err := c.engine.Lend(socketClient{c.toClient}); err != nil {
		return err
	}
	first, second := selfTestEvents()
	if err := c.sendOverlapping(first, second, c.expectRelayed); err != nil {
		return err
	}
	last := []byte("0\r\n\r\n")
	if _, err := c.server.Write(last); err != nil {
		return err
	}
	if !c.engine.Wait(context.Background(), selfTestTimeout) {
		return errors.New("the last chunk was not left to the reader")
	}
	if err := c.expectPassed(last); err != nil {
		return err
	}
	relayed, err := c.engine.Reclaim(context.Background(), selfTestTimeout)
	if want := len(first) + len(second); err == nil && relayed != want {
		return fmt.Errorf("relayed %d bytes of %d", relayed, want)
	}
	return err
}

// event frames text as one server-sent event in one chunk.
func event(text string) []byte {
	return fmt.Appendf(nil, "%x\r\ndata: %s\n\n\r\n", len("data: \n\n")+len(text), text)
}

// A circuit is both connections of a proxied stream, on loopback.
type circuit struct {
	server   *net.TCPConn // the engine's own end
	toEngine *net.TCPConn
	engine   *Engine
	toClient *net.TCPConn
	client   *net.TCPConn // the client's own end
}

func (r *Relay) newCircuit(timeout time.Duration) (*circuit, error) {
	deadline := time.Now().Add(timeout)
	toEngine, server, err := connectedPair(deadline)
	if err != nil {
		return nil, err
	}
	c := &circuit{server: server, toEngine: toEngine}
	if c.engine, err = r.Attach(toEngine); err != nil {
		return nil, errors.Join(err, toEngine.Close(), server.Close())
	}
	if c.client, c.toClient, err = connectedPair(deadline); err != nil {
		return nil, errors.Join(err, toEngine.Close(), c.engine.Close(), server.Close())
	}
	return c, nil
}

// socketClient makes a Client of one of Go's connections.
type socketClient struct{ syscall.Conn }

func (c socketClient) Control(use func(fd int)) bool {
	return bpf.Control(c.Conn, func(fd int) error { use(fd); return nil }) == nil
}

func (c *circuit) close() {
	for _, end := range []io.Closer{c.toEngine, c.engine, c.server, c.toClient, c.client} {
		_ = end.Close()
	}
}

func connectedPair(deadline time.Time) (dialed, accepted *net.TCPConn, err error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp4", "127.0.0.1:0")
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	conn, err := (&net.Dialer{Deadline: deadline}).Dial("tcp4", listener.Addr().String())
	if err != nil {
		return nil, nil, err
	}
	dialed = conn.(*net.TCPConn)
	_ = listener.(*net.TCPListener).SetDeadline(deadline)
	if accepted, err = listener.(*net.TCPListener).AcceptTCP(); err != nil {
		return nil, nil, errors.Join(err, dialed.Close())
	}
	_, _ = dialed.SetDeadline(deadline), accepted.SetDeadline(deadline)
	return dialed, accepted, nil
}

// sendOverlapping makes first arrive alone, and then again in one segment with second. It needs no
// privilege beyond the two sockets: one filter cuts the original segment short, and another hides
// the acknowledgement, so that the sender repeats all of it.
func (c *circuit) sendOverlapping(first, second []byte, expect func([]byte) error) error {
	keepFirst := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: 12}, // the TCP header's length in words, times 16
		{Code: unix.BPF_ALU | unix.BPF_RSH | unix.BPF_K, K: 2},
		{Code: unix.BPF_ALU | unix.BPF_ADD | unix.BPF_K, K: uint32(len(first))},
		{Code: unix.BPF_RET | unix.BPF_A},
	}
	dropAll := []unix.SockFilter{{Code: unix.BPF_RET | unix.BPF_K, K: 0}}
	keepAll := []unix.SockFilter{{Code: unix.BPF_RET | unix.BPF_K, K: 1<<32 - 1}}

	if err := errors.Join(filter(c.toEngine, keepFirst), filter(c.server, dropAll)); err != nil {
		return fmt.Errorf("filter a test socket: %w", err)
	}
	if _, err := c.server.Write(append(bytes.Clone(first), second...)); err != nil {
		return err
	}
	if err := expect(first); err != nil {
		return fmt.Errorf("the original segment: %w", err)
	}
	if err := filter(c.toEngine, keepAll); err != nil {
		return err
	}
	if err := expect(second); err != nil {
		return fmt.Errorf("the overlapping retransmission: %w", err)
	}
	err := bpf.Control(c.server, func(fd int) error {
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err == nil && info.Bytes_retrans < uint64(len(first)+len(second)) {
			return errors.New("no overlapping retransmission could be provoked")
		}
		return err
	})
	return errors.Join(err, filter(c.server, keepAll))
}

func filter(conn *net.TCPConn, program []unix.SockFilter) error {
	return bpf.Control(conn, func(fd int) error {
		return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER,
			&unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})
	})
}

func (c *circuit) expectPassed(want []byte) error {
	if err := expectBytes(c.toEngine, want); err != nil {
		return err
	}
	return c.engine.Received(len(want))
}

func (c *circuit) expectRelayed(want []byte) error { return expectBytes(c.client, want) }

func expectBytes(from io.Reader, want []byte) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(from, got); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return fmt.Errorf("got %.40q, want %.40q", got, want)
	}
	return nil
}
