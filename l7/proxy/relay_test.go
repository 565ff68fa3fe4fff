package proxy

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
)

// openStream starts a stream through the proxy, and returns a function that passes one event
// along it. Both ends are bare sockets, which allocate nothing.
func openStream(tb testing.TB) (passEvent func()) {
	must := func(err error) {
		if err != nil {
			tb.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	defer listener.Close()
	r := newRig(tb, 0)
	r.addMember(listener.Addr().String())

	client, err := net.Dial("tcp", strings.TrimPrefix(r.url, "http://"))
	must(err)
	tb.Cleanup(func() { client.Close() })
	const body = `{"stream":true,"prompt":"hello"}`
	_, err = fmt.Fprintf(client, "POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	must(err)
	engine, err := listener.Accept()
	must(err)
	tb.Cleanup(func() { engine.Close() })
	_, err = io.WriteString(engine, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
	must(err)
	_, err = http.ReadResponse(bufio.NewReader(client), nil) //nolint:bodyclose // the socket is read directly
	must(err)

	event := `data: {"choices":[{"text":"` + strings.Repeat("x", 165) + `"}]}` + "\n\n"
	chunk := fmt.Appendf(nil, "%x\r\n%s\r\n", len(event), event)
	got := make([]byte, len(chunk))
	return func() {
		_, err := engine.Write(chunk)
		must(err)
		_, err = io.ReadFull(client, got)
		must(err)
		if string(got) != string(chunk) {
			tb.Fatalf("the client got %q", got)
		}
	}
}

func TestRelayingAnEventAllocatesNothing(t *testing.T) {
	// The average is rounded down, which leaves out the buffers that pools drop under the race detector.
	if allocations := testing.AllocsPerRun(2000, openStream(t)); allocations != 0 {
		t.Errorf("%v allocations an event", allocations)
	}
}

func BenchmarkRelayEvent(b *testing.B) {
	passEvent := openStream(b)
	b.ReportAllocs()
	for b.Loop() {
		passEvent()
	}
}
