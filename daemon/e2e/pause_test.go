package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/bpf/bpftest"
	"warmpath/daemon/daemontest"
)

// onBothRelays runs a test with the kernel relay and without. start gives a daemon in a process of its own.
func onBothRelays(t *testing.T, test func(t *testing.T, start func(url, yaml string) *balancer)) {
	t.Parallel()
	program := daemontest.Build(t)
	for _, kernel := range []bool{false, true} {
		relay := fmt.Sprint("kernel_relay: ", kernel)
		t.Run(relay, func(t *testing.T) {
			t.Parallel()
			if kernel {
				bpftest.Require(t)
			}
			test(t, func(url, yaml string) *balancer {
				return daemontest.Start(t, options{Program: program, Endpoints: []string{url}, YAML: relay + "\n" + yaml})
			})
		})
	}
}

func pause(d *balancer, pid int) (resume func()) {
	d.SignalProcess(pid, syscall.SIGSTOP)
	return func() { d.SignalProcess(pid, syscall.SIGCONT) }
}

func TestOurOwnPauseIsNobodysSilence(t *testing.T) {
	onBothRelays(t, func(t *testing.T, start func(url, yaml string) *balancer) {
		e := startEngine(t, engine.Options{Timing: engine.Paced(50 * time.Millisecond)})
		d := start(e.URL, `
timeouts: {idle: 2s, first_byte: 2s, stall: 2s}
limits: {head_timeout: 2s, body_timeout: 2s}
breaker: {failures: 1}
probes: {interval: 20ms, timeout: 2s, failures: 1}`)
		c := chat{Turns: []string{"go on"}, MaxTokens: 80, Stream: true}
		var streams []http.Response
		for range 6 {
			streams = append(streams, dial(t, d).send(post(c.JSON())).head())
		}
		request := post(hello.JSON())
		uploading := dial(t, d).send(request[:len(request)-5])
		mustChat(t, d, hello)

		resume := pause(d, d.PID())
		uploading.send(request[len(request)-5:])
		time.Sleep(3 * time.Second)
		resume()
		wantReply(t, uploading.answer(), hello)
		for i := range streams {
			wantReply(t, daemontest.Read(&streams[i], nil), c)
		}
		if wantBlameless(t, d, e.URL); strings.Contains(d.Log(), "unhealthy") {
			t.Error("the engine was taken for unhealthy")
		}
	})
}

// The client reads nothing until the pause is over, as when a whole host is paused.
func TestOurOwnPauseIsNotTheClientsStall(t *testing.T) {
	onBothRelays(t, func(t *testing.T, start func(url, yaml string) *balancer) {
		const timeout = 3 * time.Second
		text, full := event(strings.Repeat("x", 8000)), make(chan int, 1)
		url := onTheWire(t, func(conn net.Conn, _ *http.Request) {
			// The write timeout runs while this buffer fills.
			_ = conn.(*net.TCPConn).SetWriteBuffer(64 << 10)
			fmt.Fprint(conn, streamHead)
			for sent, rest := 1, ""; ; sent++ {
				_ = conn.SetWriteDeadline(time.Now().Add(timeout / 10))
				n, err := io.WriteString(conn, chunk(text))
				if rest = chunk(text)[n:]; err != nil {
					full <- sent
					_ = conn.SetWriteDeadline(time.Now().Add(patience))
					fmt.Fprint(conn, rest, chunk(""))
					return
				}
				time.Sleep(50 * time.Microsecond)
			}
		})
		d := start(url, fmt.Sprintf("limits: {write_timeout: %v}", timeout))
		pid := d.PID()
		client := dial(t, d).send(post(streamed(say("hi")).JSON()))
		sent := <-full
		resume := pause(d, pid)
		time.Sleep(timeout)
		resume()
		time.Sleep(timeout / 10)
		if a := client.answer(); a.Err != nil || a.Body != strings.Repeat(text, sent) {
			t.Errorf("the client got %d bytes of %d, and %v", len(a.Body), sent*len(text), a.Err)
		}
	})
}
