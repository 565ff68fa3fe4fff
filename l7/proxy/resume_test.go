package proxy

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"warmpath/l7/dialect"
	"warmpath/l7/router"
)

// vllmEvent is spelt as vLLM spells a chat's.
func vllmEvent(ids, promptIDs string) string {
	return `data: {"id":"chatcmpl-8f0e5c1d2b7a4c63","object":"chat.completion.chunk","created":1767225600,"model":"Qwen/Qwen3-32B",` +
		`"choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null,"token_ids":` + ids + `}]` + promptIDs + "}\n\n"
}

// openChat is openStream for a chat on vLLM.
func openChat(tb testing.TB, resume bool) (passEvent func()) {
	b := newBench(tb, setup{})
	b.members[0].Make = dialect.VLLM
	b.Update(router.Update{Settings: &router.Settings{Resume: resume}, Changed: b.members})
	const body = `{"stream":true,"messages":[{"role":"user","content":"hello"}]}`
	p := b.connect(fmt.Sprintf("POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s", len(body), body))
	request, err := http.ReadRequest(p.fromClient)
	must(tb, err)
	asked, err := io.ReadAll(request.Body)
	if must(tb, err); strings.Contains(string(asked), "return_token_ids") != resume {
		tb.Fatalf("the engine got %s", asked)
	}
	first, ids := vllmEvent("null", `,"prompt_token_ids":null`), "null"
	if p.send(streamHead); resume {
		ids = "[3409]"
		p.send(chunk(vllmEvent(ids, `,"prompt_token_ids":[1,2,3]`)))
	} else {
		p.send(chunk(first))
	}
	response, err := http.ReadResponse(p.toClient, nil) //nolint:bodyclose // The socket is closed instead.
	must(tb, err)
	p.body = response.Body
	p.want(first)
	b.awaitCarried(1)

	sent, want := []byte(chunk(vllmEvent(ids, ""))), []byte(chunk(vllmEvent("null", "")))
	got := make([]byte, len(want))
	return func() {
		_, err := p.engine.Write(sent)
		must(tb, err)
		_, err = io.ReadFull(p.client, got)
		if must(tb, err); !bytes.Equal(got, want) {
			tb.Fatalf("the client got %q", got)
		}
	}
}

func TestAFollowedStreamIsCarriedByALoopWithoutItsIDs(t *testing.T) {
	passEvent := openChat(t, true)
	for range 100 {
		passEvent()
	}
}

// BenchmarkResumableEvent times an event's way from an engine's socket to a client's, by turns without
// streams.resume and with it.
func BenchmarkResumableEvent(b *testing.B) {
	const run = 200
	var spent [2]time.Duration
	passEvent := [2]func(){openChat(b, false), openChat(b, true)}
	for b.Loop() {
		for i, pass := range passEvent {
			began := time.Now()
			for range run {
				pass()
			}
			spent[i] += time.Since(began)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(spent[0])/float64(b.N*run), "plain-ns/event")
	b.ReportMetric(float64(spent[1])/float64(b.N*run), "resumable-ns/event")
	b.ReportMetric(float64(spent[1])/float64(spent[0]), "ratio")
}
