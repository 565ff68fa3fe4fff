package proxy

import (
	"bufio"
	"bytes"
	"fmt"
	"net"
	"strings"
	"testing"
)

// BenchmarkRequest passes whole chats between bare sockets, which allocate nothing themselves.
func BenchmarkRequest(b *testing.B) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(b, err)
	defer listener.Close()
	r := newRig(b, 0)
	r.addMember(listener.Addr().String())
	client, err := net.Dial("tcp", strings.TrimPrefix(r.url, "http://"))
	must(b, err)
	defer client.Close()

	// Each message ends with the only dollar sign in it.
	body := `{"model":"demo","messages":[{"role":"system","content":"` + strings.Repeat("word ", 400) + `"},{"role":"user","content":"hi"}],"max_tokens":8,"user":"$"}`
	const answer = `{"choices":[],"usage":{"prompt_tokens":500,"completion_tokens":8,"prompt_tokens_details":{"cached_tokens":0}},"id":"$"}`
	request := fmt.Appendf(nil, "POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	response := fmt.Appendf(nil, "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", len(answer), answer)
	var engine net.Conn
	fromProxy, toClient := bufio.NewReader(nil), bufio.NewReader(client)
	b.ReportAllocs()
	for b.Loop() {
		_, err := client.Write(request)
		must(b, err)
		if engine == nil {
			engine, err = listener.Accept()
			must(b, err)
			defer engine.Close()
			fromProxy.Reset(engine)
		}
		_, err = fromProxy.ReadSlice('$')
		must(b, err)
		_, err = engine.Write(response)
		must(b, err)
		got, err := toClient.ReadSlice('$')
		if must(b, err); !bytes.Contains(got, []byte("200 OK")) {
			b.Fatalf("the client got %q", got)
		}
	}
}
