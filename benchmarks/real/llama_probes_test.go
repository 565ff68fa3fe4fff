//go:build real

package real

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
	"warmpath/guards/polltest"
)

// launchPlainLlama leaves the model, the slots and the metrics to its arguments.
func launchPlainLlama(t *testing.T, args ...string) *server {
	env := []string{"LLAMA_CACHE=" + t.TempDir()}
	return launch(t, env, installed(t, "WARMPATH_LLAMA_SERVER"), append(args, "--threads", "1", "--no-webui", "--offline")...)
}

func greeting(name string) daemontest.Chat {
	return daemontest.Chat{Model: name, Turns: []string{"Hello"}, MaxTokens: 1}
}

func TestLlamaCppUsersSpreadOverSingleSlots(t *testing.T) {
	engines := []*server{launchLlama(t, 1), launchLlama(t, 1), launchLlama(t, 1)}
	d := balance(t, daemontest.Options{Endpoints: wait(t, engines...)})
	// One engine has all that the three will send.
	opening := prose(600)
	ok(t, d.Chat(daemontest.Chat{Model: model, Turns: []string{opening}, MaxTokens: 64}))
	used := map[string]bool{}
	for user := range 3 {
		chat := daemontest.Chat{Model: model, Turns: []string{opening, "Yes.", fmt.Sprint("I am user ", user)}, MaxTokens: 4000, Stream: true}
		response, err := d.Open(t.Context(), http.MethodPost, d.URL+daemontest.ChatPath, `{"ignore_eos":true,`+chat.JSON()[1:])
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		used[response.Header.Get("X-Warmpath-Endpoint")] = true
	}
	if len(used) != 3 {
		t.Errorf("three users share %v", used)
	}
}

func TestLlamaCppSlowPrefillIsToldFromAFreeze(t *testing.T) {
	const stall = 5 * time.Second
	for name, flags := range map[string][]string{"by metrics": {"--metrics"}, "by slots": nil} {
		t.Run(name, func(t *testing.T) {
			s := launchPlainLlama(t, append(flags, "--model", installed(t, "WARMPATH_GGUF"), "--alias", model, "--batch-size", "32")...)
			d := balance(t, daemontest.Options{Endpoints: wait(t, s), YAML: fmt.Sprintf("timeouts: {stall: %v}", stall)})
			ended := make(chan daemontest.Answer, 1)
			go func() {
				ended <- d.Chat(daemontest.Chat{Model: model, Turns: []string{strings.Repeat("word ", 8000)}, MaxTokens: 1, Stream: true})
			}()
			if polltest.Within(5*stall/2, func() bool { return len(ended) > 0 || d.Endpoint(s.URL).State != api.StateHealthy }) {
				t.Fatalf("the prefill did not go on for %v: %+v", 5*stall/2, d.Endpoint(s.URL))
			}
			if err := syscall.Kill(s.pid, syscall.SIGSTOP); err != nil {
				t.Fatal(err)
			}
			daemontest.Eventually(t, "the ejection", func() bool { return strings.Contains(d.Endpoint(s.URL).Reason, "ejected: no progress") })
			if answer := <-ended; answer.Status != http.StatusGatewayTimeout {
				t.Errorf("the frozen engine's request got %d %s", answer.Status, answer.Body)
			}
		})
	}
}

func TestLlamaCppWithItsDefaultsAndSleep(t *testing.T) {
	s := launchPlainLlama(t, "--model", installed(t, "WARMPATH_GGUF"), "--alias", "first,"+model,
		"--ctx-size", "2048", "--metrics", "--sleep-idle-seconds", "5")
	d := balance(t, daemontest.Options{Endpoints: wait(t, s), YAML: tokenizerYAML(t)})
	if e := d.Endpoint(s.URL); !slices.Equal(e.Models, []string{"first", model}) || e.CacheTokens != 2048 {
		t.Errorf("want two names and one context for the four slots, got %+v", e)
	}
	ok(t, d.Chat(greeting("first")))
	ok(t, d.Chat(greeting(model)))

	if !polltest.Within(2*time.Minute, func() bool { return strings.Contains(d.Endpoint(s.URL).Reason, "sleeping") }) {
		t.Fatal("the probes kept it awake")
	}
	// A new balancer makes every kind of probe at once.
	loads := strings.Count(s.log(), "exiting sleeping state")
	second := balance(t, daemontest.Options{Endpoints: []string{s.URL}, YAML: tokenizerYAML(t)})
	time.Sleep(7 * time.Second)
	if strings.Count(s.log(), "exiting sleeping state") != loads {
		t.Fatal("a probe woke it")
	}
	ok(t, second.Chat(greeting(model)))
	if strings.Count(s.log(), "exiting sleeping state") == loads {
		t.Error("the log does not show wakings")
	}
}

func TestLlamaCppRouterMode(t *testing.T) {
	folder := t.TempDir()
	for _, name := range []string{model, "other"} {
		if err := os.Symlink(installed(t, "WARMPATH_GGUF"), filepath.Join(folder, name+".gguf")); err != nil {
			t.Fatal(err)
		}
	}
	s := launchPlainLlama(t, "--models-dir", folder, "--ctx-size", "1024", "--metrics")
	d := balance(t, daemontest.Options{Endpoints: wait(t, s), YAML: tokenizerYAML(t)})
	wantUnloaded := func(want int) {
		t.Helper()
		if list := ok(t, call(s.URL+"/v1/models", "")).Body; strings.Count(list, `"value":"unloaded"`) != want {
			t.Fatalf("want %d models unloaded: %s", want, list)
		}
	}
	time.Sleep(7 * time.Second)
	wantUnloaded(2)

	chat := daemontest.Chat{Model: model, Turns: []string{"Hello"}, MaxTokens: 900, Stream: true}
	response, err := d.Open(t.Context(), http.MethodPost, d.URL+daemontest.ChatPath, `{"ignore_eos":true,`+chat.JSON()[1:])
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	daemontest.Eventually(t, "the loaded model's load, context and tokenizer", func() bool {
		e := d.Endpoint(s.URL)
		verdict := e.Tokenizers[model].Verdict
		return e.Load != nil && e.Load.Running == 1 && contextOf(t, d, model) == 1024 && (verdict == api.VerdictAgrees || verdict == api.VerdictDiffers)
	})
	wantUnloaded(1)
	if failures := d.Metric("warmpath_probe_failures_total"); failures > 0 {
		t.Errorf("%v probes failed", failures)
	}
}
