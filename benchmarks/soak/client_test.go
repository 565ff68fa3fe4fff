//go:build soak

package soak

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"mime/multipart"
	"net"
	"net/http"
	"strings"
	"syscall"
	"time"

	"github.com/coder/websocket"
	"github.com/zeebo/xxh3"

	"warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// patience is far beyond every timeout of the daemon's. A request that meets it has hung.
const patience = time.Minute

// client makes one request after another. No two requests in a run have the same right answer.
type client struct {
	addr, name string
	random     *rand.Rand
	http       *http.Client
	// id names the current request, and ends its prompt.
	id    string
	sent  int
	turns []string
}

func newClient(addr, name string, random *rand.Rand) *client {
	// Idle connections go before a daemon that is being replaced would close them under a request.
	transport := &http.Transport{DisableCompression: true, IdleConnTimeout: time.Second}
	return &client{addr: addr, name: name, random: random, http: &http.Client{Transport: transport, Timeout: patience}}
}

var mix = []struct {
	name   string
	weight int
	run    func(*client) result
}{
	{"chat, streamed", 90, func(c *client) result { return c.chat(true) }},
	{"chat", 30, func(c *client) result { return c.chat(false) }},
	{"other routes", 30, (*client).otherRoute},
	{"large and gzip bodies", 2, (*client).large},
	{"audio", 4, (*client).audio},
	{"WebSocket", 4, (*client).realtime},
	{"pipelined", 8, (*client).pipelined},
	{"client leaves", 28, (*client).leave},
	{"client stalls", 2, (*client).stall},
	{"client falls silent", 1, (*client).fallSilent},
}

func (c *client) next() (kind string, r result) {
	total := 0
	for _, m := range mix {
		total += m.weight
	}
	lot, i := c.random.IntN(total), 0
	for ; lot >= mix[i].weight; i++ {
		lot -= mix[i].weight
	}
	return mix[i].name, mix[i].run(c)
}

// prompt begins a request, and returns text of about that many bytes that no other has.
func (c *client) prompt(size int) string {
	c.sent++
	c.id = fmt.Sprintf("%s-%d", c.name, c.sent)
	var text strings.Builder
	for text.Len() < size {
		start := c.random.IntN(len(demo.Corpus) - 200)
		text.WriteString(demo.Corpus[start : start+200])
	}
	return strings.ToValidUTF8(text.String(), "") + " " + c.id
}

func (c *client) request(path, body string) *http.Request {
	request, _ := http.NewRequest(http.MethodPost, "http://"+c.addr+path, strings.NewReader(body))
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("X-Request-Id", c.id)
	return request
}

func (c *client) do(request *http.Request, want string) result {
	return judge(daemontest.Read(c.http.Do(request)), c.id, want) //nolint:bodyclose // Read closes it.
}

var systemPrompt = strings.ToValidUTF8(demo.Corpus[:1500], "")

func (c *client) chat(stream bool) result {
	if len(c.turns) > 12 {
		c.turns = nil
	}
	c.turns = append(c.turns, c.prompt(c.random.IntN(600)))
	chat := daemontest.Chat{Model: []string{"demo", "nickname"}[c.random.IntN(2)], System: systemPrompt, Turns: c.turns,
		MaxTokens: 4 + c.random.IntN(60), Stream: stream}
	want := engine.Reply(c.turns[len(c.turns)-1], chat.MaxTokens)
	c.turns = append(c.turns, want)
	return c.do(c.request(daemontest.ChatPath, chat.JSON()), want)
}

// single is a chat of one turn.
func (c *client) single(model string, size, tokens int, stream bool) (request *http.Request, want string) {
	chat := daemontest.Chat{Model: model, Turns: []string{c.prompt(size)}, MaxTokens: tokens, Stream: stream}
	return c.request(daemontest.ChatPath, chat.JSON()), engine.Reply(chat.Turns[0], tokens)
}

func (c *client) otherRoute() result {
	prompt, tokens := c.prompt(400), 4+c.random.IntN(30)
	path, body := "/v1/completions", map[string]any{"prompt": prompt, "max_tokens": tokens}
	switch c.random.IntN(3) {
	case 0:
		path, body = "/v1/responses", map[string]any{"input": prompt, "max_output_tokens": tokens}
	case 1:
		path, body = "/v1/messages", map[string]any{"messages": []any{map[string]string{"role": "user", "content": prompt}}, "max_tokens": tokens}
	}
	body["model"], body["stream"] = "demo", c.random.IntN(2) == 0
	text, _ := json.Marshal(body)
	return c.do(c.request(path, string(text)), engine.Reply(prompt, tokens))
}

func (c *client) large() result {
	request, want := c.single("fast", c.random.IntN(1<<20), 8, true)
	if c.random.IntN(2) == 0 {
		var zipped bytes.Buffer
		w, _ := gzip.NewWriterLevel(&zipped, gzip.BestSpeed)
		_, _ = io.Copy(w, request.Body)
		w.Close()
		request.Body = io.NopCloser(&zipped)
		request.Header.Set("Content-Encoding", "gzip")
	}
	// Without a length it goes in chunks.
	request.ContentLength, request.GetBody = -1, nil
	return c.do(request, want)
}

func (c *client) audio() result {
	sound := c.prompt(c.random.IntN(300 << 10))
	var body strings.Builder
	form := multipart.NewWriter(&body)
	file, _ := form.CreateFormFile("file", "speech.wav")
	fmt.Fprint(file, sound)
	_ = form.WriteField("model", "nickname")
	form.Close()
	request := c.request("/v1/audio/transcriptions", body.String())
	request.Header.Set("Content-Type", form.FormDataContentType())
	return c.do(request, fmt.Sprintf("%d bytes, xxh3 %016x", len(sound), xxh3.HashString(sound)))
}

func (c *client) realtime() result {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	message := c.prompt(c.random.IntN(20 << 10))
	conn, response, err := websocket.Dial(ctx, "ws://"+c.addr+"/v1/realtime?model=demo", //nolint:bodyclose // Dial owns it.
		&websocket.DialOptions{HTTPClient: c.http, HTTPHeader: http.Header{"X-Request-Id": {c.id}}})
	if err != nil && response != nil {
		return judge(daemontest.Read(response, nil), c.id, "")
	} else if err != nil {
		return judge(daemontest.Answer{Err: err}, c.id, "")
	}
	defer func() { _ = conn.CloseNow() }()
	for i, want := 0, "sess-"+c.id+`"`; i < 5; i++ {
		_, got, err := conn.Read(ctx)
		switch {
		case ctx.Err() != nil:
			return result{outcome: hung}
		case err != nil:
			return result{outcome: cut}
		case !bytes.Contains(got, []byte(want)) || i > 0 && len(got) != len(want):
			return result{outcome: corrupt, detail: string(got)}
		}
		want = fmt.Sprint(i, message)
		_ = conn.Write(ctx, websocket.MessageText, []byte(want)) // A failure shows in the next read.
	}
	return result{outcome: whole}
}

// onSocket runs use on a connection of its own, with a small window.
func (c *client) onSocket(use func(*net.TCPConn, *bufio.Reader) result) result {
	dialer := net.Dialer{Timeout: patience, Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { _ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 64<<10) })
	}}
	conn, err := dialer.Dial("tcp", c.addr)
	if err != nil {
		return result{outcome: lost, detail: err.Error()}
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	return use(conn.(*net.TCPConn), bufio.NewReader(conn))
}

func readAnswer(reader *bufio.Reader) (a daemontest.Answer, last bool) {
	response, err := http.ReadResponse(reader, nil) //nolint:bodyclose // Read closes it.
	return daemontest.Read(response, err), err != nil || response.Close
}

func (c *client) pipelined() result {
	return c.onSocket(func(conn *net.TCPConn, reader *bufio.Reader) (r result) {
		var all bytes.Buffer
		var ids, wants []string
		for i := range 3 {
			request, want := c.single("demo", 200, 6, i != 1)
			_ = request.Write(&all)
			ids, wants = append(ids, c.id), append(wants, want)
		}
		_, _ = all.WriteTo(conn) // A failure shows in the reads.
		for i := range ids {
			a, last := readAnswer(reader)
			if r = judge(a, ids[i], wants[i]); r.outcome != whole || last {
				break
			}
		}
		return r
	})
}

// leave goes at any point from the middle of the upload on, in any of three ways.
func (c *client) leave() result {
	request, want := c.single("demo", 2000, 100, c.random.IntN(3) > 0)
	var all bytes.Buffer
	_ = request.Write(&all)
	return c.onSocket(func(conn *net.TCPConn, reader *bufio.Reader) result {
		_, _ = conn.Write(all.Next(c.random.IntN(5 * all.Len())))
		time.Sleep(between(c.random, 0, 300*time.Millisecond) >> c.random.IntN(10))
		switch c.random.IntN(3) {
		case 0:
			_ = conn.SetLinger(0)
		case 1:
			_ = conn.CloseWrite()
			a, _ := readAnswer(reader)
			if r := judge(a, c.id, want); r.outcome.broken() && r.outcome != lost {
				return r
			}
		}
		return result{outcome: left}
	})
}

// stall stops reading a long stream, for less or more than the daemon allows.
func (c *client) stall() result {
	request, want := c.single("fast", 200, 4000, true)
	return c.onSocket(func(conn *net.TCPConn, reader *bufio.Reader) result {
		_ = request.Write(conn)
		pause := between(c.random, 0, 2*writeTimeout)
		time.Sleep(pause)
		a, _ := readAnswer(reader)
		r := judge(a, c.id, want)
		if r.outcome == cut && pause > writeTimeout*9/10 {
			r.outcome = left
		}
		return r
	})
}

func (c *client) fallSilent() result {
	request, _ := c.single("demo", 2000, 1, false)
	var all bytes.Buffer
	_ = request.Write(&all)
	return c.onSocket(func(conn *net.TCPConn, reader *bufio.Reader) result {
		_, _ = conn.Write(all.Next(c.random.IntN(all.Len()) >> c.random.IntN(8)))
		switch a, _ := readAnswer(reader); {
		case timedOut(a.Err):
			return result{outcome: hung}
		case a.Status != 0 && a.Status != http.StatusRequestTimeout:
			return result{outcome: corrupt, detail: fmt.Sprintf("half a request got %d %s", a.Status, a.Body)}
		}
		return result{outcome: left}
	})
}
