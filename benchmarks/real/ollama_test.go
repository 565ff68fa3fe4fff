//go:build real

package real

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// launchOllama serves the model as smol:latest with the server's context, and as team/short:v1 with one of its own.
func launchOllama(t *testing.T) *server {
	home, address := t.TempDir(), fmt.Sprint("127.0.0.1:", freePort(t))
	s := &server{
		URL: "http://" + address, t: t, program: installed(t, "WARMPATH_OLLAMA"), args: []string{"serve"}, logFile: filepath.Join(home, "log"),
		env: []string{"HOME=" + home, "OLLAMA_MODELS=" + home + "/models", "OLLAMA_HOST=" + address, "OLLAMA_NO_CLOUD=1", "OLLAMA_CONTEXT_LENGTH=1024"},
	}
	s.start()
	t.Cleanup(s.stop)
	daemontest.Eventually(t, "Ollama", func() bool { return call(s.URL, "").Status == http.StatusOK })
	s.requireLoopback()
	create := func(name, modelfile string) {
		path := filepath.Join(home, "Modelfile")
		if err := os.WriteFile(path, []byte(modelfile), 0o600); err != nil {
			t.Fatal(err)
		}
		run(t, s.env, s.program, "create", name, "--file", path)
	}
	create(model, "FROM "+installed(t, "WARMPATH_GGUF")+"\nPARAMETER num_thread 1\n")
	create("team/short:v1", "FROM "+model+"\nPARAMETER num_ctx 128\n")
	return s
}

// contextOf is the model's context length in warmpath's list, or 0.
func contextOf(t *testing.T, d *daemontest.Daemon, name string) int {
	var card struct {
		Tokens int `json:"max_model_len"`
	}
	ok(t, call(d.URL+"/v1/models/"+name, "")).Decode(&card)
	return card.Tokens
}

func TestOllama(t *testing.T) {
	s := launchOllama(t)
	start := func(t *testing.T, yaml string) *daemontest.Daemon {
		return balance(t, daemontest.Options{Endpoints: []string{s.URL}, YAML: yaml})
	}
	capital := func(name string) daemontest.Chat {
		return daemontest.Chat{Model: name, Turns: []string{"What is the capital of France?"}, MaxTokens: 12}
	}

	t.Run("probes load no model and leave its log alone", func(t *testing.T) {
		d := start(t, "")
		if e := d.Endpoint(s.URL); e.Engine != "ollama" || !slices.Equal(slices.Sorted(slices.Values(e.Models)), []string{"smol:latest", "team/short:v1"}) {
			t.Errorf("it is taken for %+v", e)
		}
		if short, unloaded := contextOf(t, d, "team/short:v1"), contextOf(t, d, "smol:latest"); short != 128 || unloaded != 0 {
			t.Errorf("the contexts are %d and %d", short, unloaded)
		}
		before := strings.Count(s.log(), "[GIN]")
		time.Sleep(20 * time.Second)
		// The first reading of the list after the start is the only one in this time.
		if lines := strings.Count(s.log(), "[GIN]") - before; lines > 2 {
			t.Errorf("%d requests were logged in 20 s:\n%s", lines, tail(s.log()))
		}
		if running := ok(t, call(s.URL+"/api/ps", "")).Body; strings.Contains(running, "name") {
			t.Errorf("a model was loaded: %s", running)
		}
	})

	t.Run("a name is served or refused as Ollama would", func(t *testing.T) {
		d := start(t, "")
		for _, name := range []string{"smol", "smol:latest", "SMOL", "library/smol", "smol:other", "short:v1", "team/short"} {
			body := `{"temperature":0,` + capital(name).JSON()[1:]
			ours, theirs := d.Post(daemontest.ChatPath, body), call(s.URL+daemontest.ChatPath, body)
			if ours.Status != theirs.Status || ours.Status == http.StatusOK && !strings.Contains(ours.Text(), "Paris") {
				t.Errorf("%s: got %d %s, and from Ollama %d", name, ours.Status, ours.Body, theirs.Status)
			}
		}
	})

	t.Run("each API streams", func(t *testing.T) {
		d := start(t, "")
		const messages = `"max_tokens":3,"messages":[{"role":"user","content":"Count."}]`
		for _, r := range []struct{ path, fields, end string }{
			{daemontest.ChatPath, messages, "[DONE]"},
			{"/v1/completions", `"max_tokens":3,"prompt":"1, 2,"`, "[DONE]"},
			{"/v1/messages", messages, "message_stop"},
			{"/v1/responses", `"max_output_tokens":3,"input":"Count."`, "response.completed"},
		} {
			if body := ok(t, d.Post(r.path, `{"model":"smol","stream":true,`+r.fields+"}")).Body; !strings.Contains(body, r.end) {
				t.Errorf("%s did not end with %s: %s", r.path, r.end, tail(body))
			}
		}
	})

	t.Run("a loaded model tells its context", func(t *testing.T) {
		ok(t, call(s.URL+daemontest.ChatPath, capital(model).JSON()))
		if tokens := contextOf(t, start(t, ""), "smol:latest"); tokens != 1024 {
			t.Errorf("the context is %d", tokens)
		}
	})

	t.Run("a prompt that it would shorten is not refused", func(t *testing.T) {
		d := start(t, fmt.Sprintf(`models: {"team/short:v1": {tokenizer: %q, required: true}}`, installed(t, "WARMPATH_MODEL")))
		daemontest.Eventually(t, "the tokenizer", func() bool { return d.Status().Tokenizers[0].State == "available" })
		ok(t, d.Chat(daemontest.Chat{Model: "team/short:v1", Turns: []string{prose(2000)}, MaxTokens: 1}))
	})

	t.Run("its restart is seen", func(t *testing.T) {
		d := start(t, "")
		s.stop()
		d.WaitState(s.URL, api.StateUnhealthy)
		s.start()
		d.WaitState(s.URL, api.StateHealthy)
		ok(t, d.Chat(capital(model)))
	})
}
