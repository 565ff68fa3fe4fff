package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
	"warmpath/guards/polltest"
)

type (
	balancer = daemontest.Daemon
	answer   = daemontest.Answer
	chat     = daemontest.Chat
	options  = daemontest.Options
)

const (
	chatPath = daemontest.ChatPath
	patience = daemontest.Patience

	// inTurn makes every endpoint get its share of equal requests.
	inTurn = "policy: round-robin\n"
	// rareProbes leaves it to requests to find out what has become of an engine.
	rareProbes = "probes: {interval: 1h, timeout: 20s, models_interval: 1h, metrics_interval: 1h}\n"
)

var (
	eventually = polltest.Eventually
	hello      = chat{Turns: []string{"Hello"}, MaxTokens: 4}
)

func TestMain(m *testing.M) { daemontest.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ownAddress is a loopback address that nothing else uses, so that a stopped engine's port stays free.
func ownAddress() string {
	return fmt.Sprintf("127.%d.%d.%d:0", 1+rand.IntN(254), rand.IntN(256), 1+rand.IntN(254))
}

func startEngine(t *testing.T, opts engine.Options) *engine.Server {
	t.Helper()
	if opts.Listen == "" {
		opts.Listen = ownAddress()
	}
	return engine.StartFor(t, opts)
}

func startEngines(t *testing.T, n int, opts engine.Options) []*engine.Server {
	t.Helper()
	engines := make([]*engine.Server, n)
	for i := range engines {
		engines[i] = startEngine(t, opts)
	}
	return engines
}

func urls(engines ...*engine.Server) []string {
	var list []string
	for _, e := range engines {
		list = append(list, e.URL)
	}
	return list
}

// startFleet starts n engines alike, and returns them with their URLs.
func startFleet(t *testing.T, n int, opts engine.Options) ([]*engine.Server, []string) {
	t.Helper()
	engines := startEngines(t, n, opts)
	return engines, urls(engines...)
}

// fronter starts a daemon with a configuration, in front of some URLs.
type fronter func(t *testing.T, yaml string, endpoints ...string) *balancer

func front(t *testing.T, yaml string, endpoints ...string) *balancer {
	t.Helper()
	return frontOn(t, "off", yaml, endpoints)
}

func frontOn(t *testing.T, fastPath, yaml string, endpoints []string) *balancer {
	t.Helper()
	if !strings.Contains(yaml, "probes:") {
		// Probes at the harness's own pace would take most of the suite's time.
		yaml += "\nprobes: {interval: 200ms, timeout: 20s, models_interval: 500ms}"
	}
	return daemontest.Start(t, daemontest.Options{YAML: yaml, Endpoints: endpoints, FastPath: fastPath})
}

// onBothPaths runs a test on plain sockets and on steered ones.
func onBothPaths(t *testing.T, test func(*testing.T, fronter)) {
	t.Parallel()
	daemontest.BothPaths(t, func(t *testing.T, fastPath string) {
		test(t, func(t *testing.T, yaml string, endpoints ...string) *balancer {
			t.Helper()
			return frontOn(t, fastPath, yaml, endpoints)
		})
	})
}

// scripted is an engine whose probes are the simulator's, and whose POSTs go to handle.
func scripted(t *testing.T, handle http.HandlerFunc) (url string) {
	simulated := engine.New(engine.Options{Timing: engine.Fast()})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost && r.URL.Path != "/tokenize" {
			handle(w, r)
		} else {
			simulated.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}

// onTheWire is a scripted engine that reads a request, writes its own bytes and closes.
func onTheWire(t *testing.T, write func(conn net.Conn, r *http.Request)) (url string) {
	return scripted(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(patience))
			write(conn, r)
		}
	})
}

const streamHead = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"

func chunk(data string) string { return fmt.Sprintf("%x\r\n%s\r\n", len(data), data) }

func event(text string) string {
	return `data: {"choices":[{"delta":{"content":"` + text + "\"}}]}\n\n"
}

// say is a chat of one turn, with a short answer.
func say(text string) chat { return chat{Turns: []string{text}, MaxTokens: 8} }

func streamed(c chat) chat {
	c.Stream = true
	return c
}

func forModel(model string, c chat) chat {
	c.Model = model
	return c
}

// with adds members to a JSON object.
func with(body, members string) string { return strings.TrimSuffix(body, "}") + "," + members + "}" }

// mustChat sends a chat and checks that the answer is whole and its own.
func mustChat(t *testing.T, d *balancer, c chat, header ...string) answer {
	t.Helper()
	a := d.Chat(c, header...)
	wantReply(t, a, c)
	return a
}

func wantReply(t *testing.T, a answer, c chat) {
	t.Helper()
	if want := engine.Reply(c.Turns[len(c.Turns)-1], c.MaxTokens); a.Status != http.StatusOK || a.Err != nil || a.Text() != want {
		t.Fatalf("got %s, want 200 with %.100q", show(a), want)
	}
}

func show(a answer) string { return fmt.Sprintf("%d %.400q (error %v)", a.Status, a.Body, a.Err) }

func wantStatus(t *testing.T, a answer, status int) {
	t.Helper()
	if a.Status != status || a.Err != nil {
		t.Fatalf("got %s, want %d", show(a), status)
	}
}

// wantRefusal checks for an error in OpenAI's envelope, whose message holds each of the words.
func wantRefusal(t *testing.T, a answer, status int, words ...string) {
	t.Helper()
	wantStatus(t, a, status)
	var envelope struct{ Error map[string]any }
	if !a.Decode(&envelope) || !strings.HasPrefix(a.Header.Get("Content-Type"), "application/json") || a.Header.Get("X-Request-Id") == "" {
		t.Fatalf("got %s with %v, want JSON and a request id", show(a), a.Header)
	}
	for _, key := range []string{"message", "type", "param", "code"} {
		if _, ok := envelope.Error[key]; !ok {
			t.Fatalf("the error lacks %q: %s", key, a.Body)
		}
	}
	for _, word := range words {
		if !strings.Contains(fmt.Sprint(envelope.Error["message"]), word) {
			t.Fatalf("the message doesn't say %q: %s", word, a.Body)
		}
	}
}

func wantFrom(t *testing.T, a answer, e *engine.Server) {
	t.Helper()
	if wantStatus(t, a, http.StatusOK); a.Endpoint() != e.URL {
		t.Fatalf("%s answered, want %s", a.Endpoint(), e.URL)
	}
}

func wantUntouched(t *testing.T, engines ...*engine.Server) {
	t.Helper()
	for _, e := range engines {
		if e.Count() != 0 {
			t.Fatalf("%s was sent %d requests, the last %s %s", e.URL, e.Count(), e.Last().Method, e.Last().URI)
		}
	}
}

// wantBlameless checks that nothing has been held against an endpoint.
func wantBlameless(t *testing.T, d *balancer, url string) {
	t.Helper()
	if e := d.Endpoint(url); e.State != "healthy" || e.Failures != 0 {
		t.Fatalf("%s is %s (%s) with %d failures", url, e.State, e.Reason, e.Failures)
	}
}

func waitLoad(t *testing.T, d *balancer, url string, load int) {
	t.Helper()
	eventually(t, fmt.Sprintf("a load of %d on %s", load, url), func() bool { return d.Endpoint(url).Inflight == load })
}

// fields reads the members of a JSON object as they were written.
func fields(t *testing.T, body []byte) map[string]string {
	t.Helper()
	var raw map[string]json.RawMessage
	if err := json.Unmarshal(body, &raw); err != nil {
		t.Fatalf("%v in %.400s", err, body)
	}
	members := map[string]string{}
	for key, value := range raw {
		members[key] = string(value)
	}
	return members
}

// pending is a request that runs beside the test.
type pending struct {
	leave context.CancelFunc
	// wait returns the answer, and may be called again.
	wait func() answer
}

func begin(t *testing.T, d *balancer, path, body string, header ...string) pending {
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	done := make(chan answer, 1)
	go func() { done <- daemontest.Read(d.Open(ctx, http.MethodPost, d.URL+path, body, header...)) }() //nolint:bodyclose // Read closes it.
	p := pending{cancel, sync.OnceValue(func() answer { return <-done })}
	t.Cleanup(func() {
		p.leave()
		p.wait()
	})
	return p
}

// wire is a client's connection, for bytes that an HTTP library would not send.
type wire struct {
	*net.TCPConn
	t      *testing.T
	reader *bufio.Reader
}

func dial(t *testing.T, d *balancer) *wire {
	t.Helper()
	conn, err := net.Dial("tcp", d.Addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(2 * patience))
	return &wire{conn.(*net.TCPConn), t, bufio.NewReader(conn)}
}

const chatLine = "POST " + chatPath + " HTTP/1.1\r\nHost: balancer\r\nContent-Type: application/json\r\n"

// post spells a chat request. Each extra header line comes without its line end.
func post(body string, lines ...string) string {
	return chatLine + strings.Join(append(lines, fmt.Sprint("Content-Length: ", len(body))), "\r\n") + "\r\n\r\n" + body
}

func (w *wire) send(text string) *wire {
	w.t.Helper()
	if _, err := io.WriteString(w, text); err != nil {
		w.t.Fatalf("send: %v", err)
	}
	return w
}

// head reads a response up to its body.
func (w *wire) head() http.Response {
	w.t.Helper()
	response, err := http.ReadResponse(w.reader, nil) //nolint:bodyclose // The connection is closed instead.
	if err != nil {
		w.t.Fatalf("read a response: %v", err)
	}
	return *response
}

func (w *wire) answer() answer {
	return daemontest.Read(http.ReadResponse(w.reader, nil)) //nolint:bodyclose // Read closes it.
}

// wantClosed checks that the daemon ends the connection without another byte.
func (w *wire) wantClosed() {
	w.t.Helper()
	if rest, err := io.ReadAll(w.reader); len(rest) > 0 || isTimeout(err) {
		w.t.Fatalf("got %.200q and %v, want the connection closed", rest, err)
	}
}

func isTimeout(err error) bool {
	timeout, ok := err.(net.Error) //nolint:errorlint // A read returns it bare.
	return ok && timeout.Timeout()
}

// readExactly checks the next bytes of a body.
func readExactly(t *testing.T, body io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(body, got); err != nil || string(got) != want {
		t.Fatalf("read %q and %v, want %q", got, err, want)
	}
}

// want fails the test unless the answer is whole, with that status and all those texts in its body.
func want(t *testing.T, got daemontest.Answer, status int, texts ...string) daemontest.Answer {
	t.Helper()
	if got.Err != nil || got.Status != status || slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(got.Body, text) }) {
		t.Fatalf("got %d %s (%v); want %d with %q", got.Status, got.Body, got.Err, status, texts)
	}
	return got
}

// unique is a chat that shares no prefix with that of another number.
func unique(n int) chat {
	return chat{Turns: []string{strings.Repeat(fmt.Sprintf("%d is the number. ", n), 200)}, MaxTokens: 4}
}

// holdStream opens a stream that s stops half way. finish lets it go on, and checks that it ends whole.
// s must be the only engine that can take the request.
func holdStream(t *testing.T, d *daemontest.Daemon, s *engine.Server, model string) (finish func()) {
	t.Helper()
	lift := s.Inject(engine.Fault{AfterTokens: 2, Stall: true, Count: 1})
	request := chat{Model: model, Turns: []string{"Hold on"}, MaxTokens: 8, Stream: true}
	response, err := d.Open(t.Context(), http.MethodPost, d.URL+daemontest.ChatPath, request.JSON()) //nolint:bodyclose // finish closes it.
	if err != nil || response.Header.Get("X-Warmpath-Endpoint") != s.URL {
		t.Fatalf("the stream did not start on %s: %+v, %v", s.URL, response, err)
	}
	return func() {
		t.Helper()
		lift()
		if got := want(t, daemontest.Read(response, nil), http.StatusOK, "[DONE]").Text(); got != engine.Reply("Hold on", 8) {
			t.Errorf("the held stream gave %q", got)
		}
	}
}

// keepBusy sends chats from a few clients until stop is called, and fails the test if one goes wrong.
func keepBusy(t *testing.T, d *daemontest.Daemon) (stop func()) {
	done := make(chan struct{})
	var clients sync.WaitGroup
	for client := range 3 {
		clients.Go(func() {
			for i := range 20_000 {
				request := chat{Turns: []string{fmt.Sprint("Client ", client, " asks ", i)}, MaxTokens: 3, Stream: i%2 == 0}
				if got := d.Chat(request); got.Err != nil || got.Text() != engine.Reply(request.Turns[0], 3) {
					t.Errorf("under load: %+v", got)
					return
				}
				select {
				case <-done:
					return
				case <-time.After(2 * time.Millisecond):
				}
			}
		})
	}
	stop = sync.OnceFunc(func() { close(done); clients.Wait() })
	t.Cleanup(stop)
	return stop
}
