//go:build real

package real

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/load"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// llamaCacheTokens is shared out among a server's slots.
const llamaCacheTokens = 16384

func launchLlama(t *testing.T, slots int, args ...string) *server {
	return launch(t, nil, installed(t, "WARMPATH_LLAMA_SERVER"), append(args,
		"--model", installed(t, "WARMPATH_GGUF"), "--alias", model, "--metrics", "--threads", "1", "--temp", "0",
		"--parallel", fmt.Sprint(slots), "--ctx-size", fmt.Sprint(llamaCacheTokens), "--no-webui", "--offline")...)
}

// outcome is what one policy made of the conversations.
type outcome struct {
	promptTokens, cachedTokens int
	followUps, stayed          int
	// ttft is that of the follow-ups: no policy can help a first turn.
	ttft []time.Duration
}

// converse plays chats that share a system prompt, two requests at a time, in an order that is
// shuffled each round. The text and the order are the same on every call.
func converse(t *testing.T, d *daemontest.Daemon) (o outcome) {
	const conversations, turns, clients = 6, 5, 2
	random := rand.New(rand.NewPCG(1, 1))
	system := load.Prose(random, 200)
	chats, homes := make([]load.Chat, conversations), make([]string, conversations)
	for i := range chats {
		chats[i] = load.Chat{Model: model, MaxTokens: 8, Stream: true}
		chats[i].Say("system", system)
	}
	for turn := range turns {
		due, samples := make(chan int, conversations), make([]load.Sample, conversations)
		for _, i := range random.Perm(conversations) {
			chats[i].Say("user", load.Prose(random, 400))
			due <- i
		}
		close(due)
		var group sync.WaitGroup
		for range clients {
			group.Go(func() {
				for i := range due {
					samples[i] = load.Send(t.Context(), d.Client, d.URL+daemontest.ChatPath, chats[i].Body())
				}
			})
		}
		group.Wait()
		for i, s := range samples {
			if s.Err != nil || !s.CachedKnown {
				t.Fatalf("turn %d of conversation %d: %+v", turn, i, s)
			}
			chats[i].Say("assistant", s.Text)
			o.promptTokens += s.PromptTokens
			o.cachedTokens += s.CachedTokens
			endpoint := s.Header.Get("X-Warmpath-Endpoint")
			if turn > 0 {
				o.followUps++
				o.ttft = append(o.ttft, s.TTFT)
			}
			if endpoint == homes[i] {
				o.stayed++
			}
			homes[i] = endpoint
		}
	}
	slices.Sort(o.ttft)
	return o
}

func TestLlamaCppConversations(t *testing.T) {
	outcomes := map[string]outcome{}
	table := "| Policy | Prompt tokens | Cached | Computed | Follow-ups that stayed | Follow-up TTFT p50 | p90 |\n|---|---|---|---|---|---|---|\n"
	for _, policy := range []string{"prefix", "round-robin"} {
		t.Run(policy, func(t *testing.T) {
			engines := []*server{launchLlama(t, 4), launchLlama(t, 4)}
			d := balance(t, daemontest.Options{YAML: "policy: " + policy, Endpoints: wait(t, engines...)})
			o := converse(t, d)
			outcomes[policy] = o

			computed := metric(t, "llamacpp:prompt_tokens_total", engines...)
			if computed != o.promptTokens-o.cachedTokens {
				t.Errorf("the engines computed %d tokens, but the answers say %d less %d cached", computed, o.promptTokens, o.cachedTokens)
			}
			daemontest.Eventually(t, "warmpath to count the cached tokens that the engines reported", func() bool {
				return int(d.Metric("warmpath_endpoint_cached_tokens_total")) == o.cachedTokens
			})
			for _, e := range d.Status().Endpoints {
				if e.Requests == 0 {
					t.Errorf("%s was left idle", e.ID)
				}
			}
			table += fmt.Sprintf("| `%s` | %d | %d (%.1f%%) | %d | %d of %d | %d ms | %d ms |\n", policy,
				o.promptTokens, o.cachedTokens, 100*float64(o.cachedTokens)/float64(o.promptTokens), computed, o.stayed, o.followUps,
				o.ttft[len(o.ttft)/2].Milliseconds(), o.ttft[len(o.ttft)*9/10].Milliseconds())
		})
	}
	t.Log("\n" + table)
	prefix, blind := outcomes["prefix"], outcomes["round-robin"]
	if prefix.cachedTokens <= blind.cachedTokens || prefix.stayed*10 < prefix.followUps*9 {
		t.Error("prefix must keep nine follow-ups in ten on their engine, and have more tokens cached than round-robin")
	}
}

func TestLlamaCpp(t *testing.T) {
	template := here(t, "testdata/tools.jinja")
	engines := []*server{launchLlama(t, 2, "--chat-template-file", template), launchLlama(t, 2, "--chat-template-file", template)}
	urls := wait(t, engines...)
	folder := plainTokenizer(t)
	start := func(t *testing.T) *daemontest.Daemon {
		return balance(t, daemontest.Options{Endpoints: urls, YAML: folderYAML(t, folder)})
	}
	capital := daemontest.Chat{Model: model, Turns: []string{"What is the capital of France?"}, MaxTokens: 12}

	t.Run("the converted model makes sense", func(t *testing.T) {
		if text := ok(t, start(t).Chat(capital)).Text(); !strings.Contains(text, "Paris") {
			t.Errorf("it answered %q", text)
		}
	})
	t.Run("discovery", func(t *testing.T) { checkDiscovery(t, start(t), "llamacpp", llamaCacheTokens) })
	t.Run("the probes see that vLLM's reading of the tokenizer is not llama.cpp's", func(t *testing.T) {
		d := balance(t, daemontest.Options{Endpoints: urls[:1], YAML: tokenizerYAML(t)})
		daemontest.Eventually(t, "the verdict", func() bool { return d.Endpoint(urls[0]).Tokenizers[model].Verdict == api.VerdictDiffers })
		ok(t, d.Chat(capital))
	})
	t.Run("usage", func(t *testing.T) { checkUsage(t, balance(t, daemontest.Options{Endpoints: urls[:1]})) })
	t.Run("limits", func(t *testing.T) { checkLimits(t, start(t), urls[0]) })
	t.Run("cancellation", func(t *testing.T) { checkCancellation(t, start(t), "llamacpp:requests_processing", engines) })
	t.Run("simulator", func(t *testing.T) { checkSimulator(t, engine.LlamaCpp, urls[0]) })
	t.Run("python clients", func(t *testing.T) { runClients(t, start(t), "llamacpp") })
	t.Run("curl", func(t *testing.T) { checkCurl(t, start(t)) })

	t.Run("its 500s for bad requests eject no one", func(t *testing.T) {
		d := balance(t, daemontest.Options{Endpoints: urls[:1]})
		ok(t, d.Chat(capital))
		const image = `{"model":"smol","messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:image/png;base64,AA=="}}]}]}`
		for i := range 20 {
			if answer := d.Post(daemontest.ChatPath, image); answer.Status != http.StatusInternalServerError || !strings.Contains(answer.Body, "image input") {
				t.Fatalf("request %d did not get the engine's refusal: %d %s", i, answer.Status, answer.Body)
			}
		}
		ok(t, d.Chat(capital))
	})

	t.Run("its 501s for a route that is off eject no one", func(t *testing.T) {
		d := start(t)
		for range 20 {
			if answer := d.Post("/v1/embeddings", `{"model":"smol","input":"a"}`); answer.Status != http.StatusNotImplemented && answer.Status != http.StatusBadRequest {
				t.Fatalf("%d %s", answer.Status, answer.Body)
			}
		}
		ok(t, d.Chat(capital))
	})

	t.Run("a killed engine is avoided, and its restart is seen", func(t *testing.T) {
		d := start(t)
		home := ok(t, d.Chat(capital)).Endpoint()
		victim := engines[slices.Index(urls, home)]
		daemontest.Eventually(t, "a scrape", func() bool { return d.Endpoint(home).Load != nil })
		victim.stop()
		if ok(t, d.Chat(capital)).Endpoint() == home {
			t.Error("the answer names the dead engine")
		}
		victim.start()
		wait(t, victim)
		daemontest.Eventually(t, "the restart", func() bool {
			e := d.Endpoint(home)
			return e.State == api.StateHealthy && e.Restarts > 0
		})
	})
}
