package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

func TestOfficialClientStreamsAChat(t *testing.T) {
	t.Parallel()
	daemontest.BothPaths(t, func(t *testing.T, fastPath string) {
		_, urls := startFleet(t, 2, engine.Options{})
		d := daemontest.Start(t, options{Endpoints: urls, FastPath: fastPath})
		client := openai.NewClient(option.WithBaseURL(d.URL+"/v1"), option.WithAPIKey("unused"), option.WithHTTPClient(d.Client),
			option.WithMaxRetries(0))
		params := openai.ChatCompletionNewParams{
			Model: "demo", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("Hello")}, MaxTokens: openai.Int(12),
		}
		stream := client.Chat.Completions.NewStreaming(t.Context(), params)
		defer stream.Close()
		var whole openai.ChatCompletionAccumulator
		for stream.Next() {
			whole.AddChunk(stream.Current())
		}
		if stream.Err() != nil || len(whole.Choices) != 1 || whole.Choices[0].Message.Content != engine.Reply("Hello", 12) {
			t.Fatalf("got %+v, %v", whole.Choices, stream.Err())
		}

		params.Model = "absent"
		_, err := client.Chat.Completions.New(t.Context(), params)
		if refusal, ok := errors.AsType[*openai.Error](err); !ok || refusal.StatusCode != http.StatusNotFound || !strings.Contains(refusal.Message, "demo") {
			t.Errorf("an unknown model gave %v", err)
		}
		if steered := d.Metric("warmpath_fastpath_steered_total") > 0; steered != (fastPath == "on") || d.Status().FastPath.Steering != steered {
			t.Errorf("steered is %v, with status %+v", steered, d.Status().FastPath)
		}
	})
}

func TestConversationsStickAndSpread(t *testing.T) {
	daemontest.BothPaths(t, func(t *testing.T, fastPath string) {
		engines, urls := startFleet(t, 4, engine.Options{Timing: engine.Paced(10 * time.Millisecond)})
		d := daemontest.Start(t, options{Endpoints: urls, FastPath: fastPath})
		const conversations, turns = 32, 4
		moves := make([]int, conversations)
		var all sync.WaitGroup
		for c := range conversations {
			all.Go(func() {
				request, last := chat{System: strings.Repeat("Be helpful. ", 700), MaxTokens: 16, Stream: true}, ""
				for turn := range turns {
					request.Turns = append(request.Turns, strings.Repeat(fmt.Sprintf("Question %d of user %d. ", turn, c), 40))
					got := d.Chat(request)
					if got.Status != http.StatusOK {
						t.Errorf("got %+v", got)
					}
					if last != "" && got.Endpoint() != last {
						moves[c]++
					}
					request.Turns, last = append(request.Turns, got.Text()), got.Endpoint()
				}
			})
		}
		all.Wait()
		moved := 0
		for _, n := range moves {
			moved += n
		}
		if followUps := conversations * (turns - 1); moved*20 > followUps {
			t.Errorf("%d of %d follow-ups left their engine", moved, followUps)
		}
		for _, s := range engines {
			if mean := conversations * turns / len(engines); s.Count()*2 > mean*3 {
				t.Errorf("an engine took %d requests, where the mean is %d", s.Count(), mean)
			}
		}
	})
}

func TestEnginesMayComeUpLater(t *testing.T) {
	t.Parallel()
	daemontest.BothPaths(t, func(t *testing.T, fastPath string) {
		engines, urls := startFleet(t, 2, engine.Options{})
		a, b := engines[0], engines[1]
		a.Close()
		b.Close()
		d := daemontest.Start(t, options{Endpoints: urls, FastPath: fastPath, NoWait: true, YAML: "policy: round-robin\nbreaker: {slow_start: 1h}"})
		want(t, d.Chat(hello), http.StatusServiceUnavailable, `{"error":{`)
		want(t, d.Get("/readyz"), http.StatusServiceUnavailable, `"message"`)
		want(t, d.Get("/healthz"), http.StatusOK)
		d.WaitState(b.URL, api.StateUnhealthy)
		if reason := d.Endpoint(b.URL).Reason; !strings.Contains(reason, "nothing listens") {
			t.Errorf("the reason is %q", reason)
		}
		for _, s := range engines {
			if err := s.Restart(); err != nil {
				t.Fatal(err)
			}
			n := 0
			eventually(t, "the engine to serve", func() bool { n++; return d.Chat(unique(n)).Endpoint() == s.URL })
			want(t, d.Get("/readyz"), http.StatusOK)
		}
		if first, second := d.Chat(hello).Endpoint(), d.Chat(hello).Endpoint(); first == second {
			t.Errorf("both requests went to %q: the later engine doesn't get its full share", first)
		}
	})
}

func TestModelsAreFoundAgainAfterARestart(t *testing.T) {
	t.Parallel()
	a := engine.StartFor(t, engine.Options{Models: []string{"x"}, MaxModelLen: 4096})
	b := engine.StartFor(t, engine.Options{Models: []string{"y"}})
	opts := options{Endpoints: []string{a.URL, b.URL}, StateDir: t.TempDir()}
	daemontest.Start(t, opts).Stop()
	d := daemontest.Start(t, opts)
	for model, s := range map[string]*engine.Server{"x": a, "y": b} {
		if got := want(t, d.Chat(chat{Model: model, Turns: hello.Turns}), http.StatusOK); got.Endpoint() != s.URL {
			t.Errorf("%s went to %s", model, got.Endpoint())
		}
	}
	want(t, d.Chat(chat{Model: "z", Turns: hello.Turns}), http.StatusNotFound, "x, y")
	want(t, d.Do(http.MethodGet, d.URL+"/v1/models", ""), http.StatusOK, `"x"`, `"y"`, `"max_model_len":4096`)

	b.SetModels([]string{"y"}, []string{"z"})
	eventually(t, "the new adapter", func() bool { return d.Chat(chat{Model: "z", Turns: hello.Turns}).Endpoint() == b.URL })
	if e := d.Endpoint(b.URL); !slices.Equal(e.Models, []string{"y"}) || !slices.Equal(e.Adapters, []string{"z"}) {
		t.Errorf("got %+v", e)
	}
	b.Close()
	d.WaitState(b.URL, api.StateUnhealthy)
	want(t, d.Chat(chat{Model: "y", Turns: hello.Turns}), http.StatusServiceUnavailable)
}

func TestUnixAndIPv6Endpoints(t *testing.T) {
	t.Parallel()
	for name, listen := range map[string]string{"unix": "unix:" + filepath.Join(t.TempDir(), "e"), "ipv6": "[::1]:0"} {
		t.Run(name, func(t *testing.T) {
			s, err := engine.Start(engine.Options{Listen: listen, Timing: engine.Fast()})
			if _, noLoopback := errors.AsType[*net.OpError](err); noLoopback && name == "ipv6" {
				t.Skipf("this machine has no IPv6 loopback: %v", err)
			} else if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(s.Close)
			d := daemontest.Start(t, options{YAML: fmt.Sprintf("endpoints: [%q]", s.URL)})
			if got := want(t, d.Chat(hello), http.StatusOK).Text(); got != engine.Reply("Hello", 4) {
				t.Errorf("got %q", got)
			}
		})
	}
}

func TestShutdownFinishesStreams(t *testing.T) {
	t.Parallel()
	daemontest.BothPaths(t, func(t *testing.T, fastPath string) {
		s := engine.StartFor(t, engine.Options{})
		d := daemontest.Start(t, options{Endpoints: []string{s.URL}, FastPath: fastPath})
		finish := holdStream(t, d, s, "")
		d.Shutdown()
		eventually(t, "unreadiness", func() bool { return strings.Contains(d.Get("/readyz").Body, "stopping") })
		eventually(t, "the listener to close", func() bool { return d.Chat(hello).Err != nil })
		want(t, d.Get("/healthz"), http.StatusOK)
		finish()
	})
}

func TestShutdownCutsStreamsAfterTheGrace(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: "shutdown_grace: 50ms"})
	s.Inject(engine.Fault{AfterTokens: 2, Stall: true})
	response, err := d.Open(t.Context(), http.MethodPost, d.URL+daemontest.ChatPath, chat{Turns: hello.Turns, Stream: true}.JSON()) //nolint:bodyclose // Read closes it.
	d.Shutdown()
	if got := daemontest.Read(response, err); got.Status != http.StatusOK || got.Err == nil {
		t.Errorf("a cut stream looks whole: %+v", got)
	}
	d.Stop()
	if !strings.Contains(d.Log(), "cut 1 unfinished") {
		t.Error("the cut was not logged")
	}
}

// Not parallel: goroutines are checked only when no other daemon runs.
func TestFailedStartLeavesNothingRunning(t *testing.T) {
	_, err := daemontest.TryStart(t, options{YAML: "log: {access_file: absent/access.log}"})
	if err == nil || !strings.Contains(err.Error(), "log.access_file") {
		t.Errorf("got %v", err)
	}
	_, err = daemontest.TryStart(t, options{
		YAML: "discovery: {etcd: {endpoints: ['https://127.0.0.1:1'], ca_file: absent.pem}}",
	})
	if err == nil || !strings.Contains(err.Error(), "absent.pem") {
		t.Errorf("got %v", err)
	}
}
