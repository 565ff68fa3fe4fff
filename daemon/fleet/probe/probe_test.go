package probe

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"warmpath/l7/dialect"
)

const vllmMetrics = `# HELP vllm:num_requests_running Requests in the batch.
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="m"} 3.0
vllm:num_requests_running{engine="1",model_name="m"} 5.0
vllm:num_requests_waiting{engine="1",model_name="m"} 2.0
vllm:num_requests_waiting_by_reason{engine="1",reason="x"} 90.0
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.25
vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="2000"} 1.0
vllm:cache_config_info{block_size="16",engine="1",num_gpu_blocks="2000"} 1.0
vllm:lora_requests_info{max_lora="2",running_lora_adapters="sql,chat",waiting_lora_adapters=""} 1.7e+09
vllm:lora_requests_info{max_lora="2",running_lora_adapters="old",waiting_lora_adapters=""} 1.6e+09
vllm:prompt_tokens_total{engine="0"} 70
vllm:generation_tokens_total{engine="0"} 30
a line that nobody can parse {
process_start_time_seconds 1.5e+09`

const sglangMetrics = "sglang:num_running_reqs{tp_rank=\"0\",priority=\"\"} 3\r\n" +
	"sglang:num_running_reqs{tp_rank=\"0\",priority=\"10\"} 2\r\n" +
	"sglang:num_running_reqs{tp_rank=\"1\",priority=\"\"} 3\r\n" +
	"sglang:num_queue_reqs{tp_rank=\"0\"} 1\r\nsglang:token_usage{tp_rank=\"0\"} 0.5\r\n" +
	"sglang:max_total_num_tokens{tp_rank=\"0\"} 90000\r\n"

func TestMetrics(t *testing.T) {
	f := func(text string, want Scrape) {
		t.Helper()
		got, err := parseMetrics(usedLines([]byte(text)))
		if err != nil || !reflect.DeepEqual(*got, want) {
			t.Errorf("got %+v, %v; want %+v", got, err, want)
		}
	}
	f(vllmMetrics, Scrape{dialect.VLLM, []Rank{{0, 3, 0, 0.25, 16000, 100}, {1, 5, 2, 0, 16000, 0}}, []string{"chat", "sql"}, 1.5e9, 100, false, false})
	f(sglangMetrics, Scrape{Kind: dialect.SGLang, Ranks: []Rank{{0, 3, 1, 0.5, 90000, 0}}, Tokens: -1})
	f("sglang:num_running_reqs{dp_rank=\"2\"} 1\nsglang:num_running_reqs{dp_rank=\"3\"} 4\n",
		Scrape{Kind: dialect.SGLang, Ranks: []Rank{{Number: 2, Running: 1}, {Number: 3, Running: 4}}, Tokens: -1})
	f("sglang:num_running_reqs{dp_rank=\"0\"} 1\nsglang:num_running_reqs{dp_rank=\"1\"} 1\n"+
		"sglang:realtime_tokens_total{dp_rank=\"1\",mode=\"decode\"} 7\nsglang:generation_tokens_total 5\n",
		Scrape{Kind: dialect.SGLang, Ranks: []Rank{{Running: 1}, {Number: 1, Running: 1, Tokens: 7}}, Tokens: 12})
	f("llamacpp:requests_processing 2\nllamacpp:requests_deferred 7\nllamacpp:prompt_tokens_total 9\n",
		Scrape{Kind: dialect.LlamaCpp, Ranks: []Rank{{Running: 2, Waiting: 7, Tokens: 9}}, Tokens: 9})
	f("vllm:num_requests_running 1\nvllm:cache_config_info{block_size=\"16\",num_gpu_blocks=\"9\",kv_cache_size_tokens=\"100\"} 1\n",
		Scrape{Kind: dialect.VLLM, Ranks: []Rank{{Running: 1, CacheTokens: 100}}, Tokens: -1})
	f("vllm:num_requests_running 1e99\nvllm:num_requests_waiting NaN\nvllm:kv_cache_usage_perc 7\n"+
		"vllm:num_requests_running{engine=\"99999\"} 1\nvllm:cache_config_info{block_size=\"16\",num_gpu_blocks=\"None\"} 1\n",
		Scrape{Kind: dialect.VLLM, Ranks: []Rank{{KVUsage: 1}}, Tokens: -1})
	f("vllm:num_requests_running{engine=\"300\"} 0\nvllm:engine_sleep_state{engine=\"300\",sleep_state=\"awake\"} 0\n",
		Scrape{Kind: dialect.VLLM, Ranks: []Rank{{Number: 300}}, Tokens: -1, Asleep: true})
	f("vllm:engine_sleep_state{sleep_state=\"awake\"} 1\nvllm:engine_sleep_state{sleep_state=\"discard_all\"} 0\n", Scrape{Kind: dialect.VLLM, Tokens: -1})
	f("<html>not metrics</html>", Scrape{Tokens: -1})
}

func TestRestartedSince(t *testing.T) {
	f := func(earlier, later Scrape, want bool) {
		t.Helper()
		later.Ranks = []Rank{{}}
		if got := later.RestartedSince(&earlier); got != want {
			t.Errorf("%+v then %+v: restarted is %v", earlier, later, got)
		}
	}
	f(Scrape{Started: 1, Tokens: 5}, Scrape{Started: 2, Tokens: 9}, true)
	f(Scrape{Started: 1, Tokens: 5}, Scrape{Started: 1, Tokens: 2}, false)
	f(Scrape{Tokens: 5}, Scrape{Tokens: 2}, true)
	f(Scrape{Tokens: 5}, Scrape{Tokens: -1}, true)
	f(Scrape{Tokens: 5}, Scrape{Tokens: 5}, false)
	f(Scrape{Tokens: -1}, Scrape{Tokens: -1}, false)
}

const vllmModels = `{"object":"list","data":[
	{"id":"sql","owned_by":"vllm","parent":"base","root":"/sql","max_model_len":null},
	{"id":"base","owned_by":"vllm","parent":null,"root":"/m","max_model_len":8192},
	{"id":"base"},{"id":""}]}`

// serve answers each path with its text, and others with 404.
func serve(t *testing.T, answers map[string]string) *Client {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, ok := answers[r.URL.Path+"/"]; ok {
			http.Redirect(w, r, r.URL.Path+"/", http.StatusTemporaryRedirect)
		} else if answer, ok := answers[r.URL.Path]; ok {
			w.Header().Set("Process-Start-Time-Unix", "42")
			_, _ = io.WriteString(w, answer)
		} else {
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return New(Options{BaseURL: server.URL})
}

func TestModels(t *testing.T) {
	f := func(answers map[string]string, want Catalogue, wantErr string) {
		t.Helper()
		got, err := serve(t, answers).Models(t.Context(), nil)
		if !reflect.DeepEqual(got, want) || (err == nil) != (wantErr == "") || err != nil && !strings.Contains(err.Error(), wantErr) {
			t.Errorf("got %+v, %v; want %+v, %q", got, err, want, wantErr)
		}
	}
	f(map[string]string{"/v1/models": vllmModels}, Catalogue{Kind: dialect.VLLM, Models: []Model{{ID: "sql", Parent: "base", ContextTokens: 8192}, {ID: "base", ContextTokens: 8192, Root: "/m"}}}, "")
	f(map[string]string{
		"/v1/models": `{"data":[{"id":"a.gguf","owned_by":"llamacpp","meta":{"n_ctx_train":8192}}]}`,
		"/props":     `{"total_slots":2,"default_generation_settings":{"n_ctx":2048}}`,
	}, Catalogue{Kind: dialect.LlamaCpp, Models: []Model{{ID: "a.gguf", ContextTokens: 2048}}, Slots: 2, CacheTokens: 4096}, "")
	f(map[string]string{
		"/v1/models": `{"data":[{"id":"a","aliases":["a","b",7],"owned_by":"llamacpp"}]}`,
		"/props":     `{"total_slots":4,"is_sleeping":true,"default_generation_settings":{"n_ctx":2048}}`,
	}, Catalogue{Kind: dialect.LlamaCpp, Slots: 4, CacheTokens: 2048, Sleeping: true, Models: []Model{
		{ID: "a", ContextTokens: 2048, Unloaded: true}, {ID: "b", ContextTokens: 2048, Unloaded: true, Alias: true},
	}}, "")
	f(map[string]string{
		"/v1/models": `{"data":[{"id":"a:latest","owned_by":"library","created":7},{"id":"b:v1","owned_by":"library","created":8}]}`,
		"/":          "Ollama is running",
		"/api/ps":    `{"models":[{"name":"a:latest","context_length":512}]}`,
		"/api/show":  `{"parameters":"stop \"x\"\nnum_ctx    9000","model_info":{"general.architecture":"llama","llama.context_length":8192}}`,
	}, Catalogue{Kind: dialect.Ollama, Models: []Model{
		{ID: "a:latest", ContextTokens: 512, shown: true, modified: 7}, {ID: "b:v1", ContextTokens: 8192, shown: true, modified: 8},
	}}, "")
	f(map[string]string{"/v1/models": `{"data":null}`, "/": "Ollama is running"}, Catalogue{Kind: dialect.Ollama}, "lists no model")
	f(map[string]string{"/v1/models": `{"data":[{"id":"x","owned_by":7,"max_model_len":"big"}]}`}, Catalogue{Models: []Model{{ID: "x"}}}, "")
	f(map[string]string{"/v1/models": `{"data":[]}`}, Catalogue{}, "lists no model")
	f(map[string]string{"/v1/models": `<html>`}, Catalogue{}, "not a model list")
	f(map[string]string{"/v1/models": strings.Repeat(" ", maxAnswerBytes+1)}, Catalogue{}, "over 16 MiB")
	f(nil, Catalogue{}, "/v1/models answered 404")
}

func TestRoutes(t *testing.T) {
	f := func(answers map[string]string, want []string) {
		t.Helper()
		if got, err := serve(t, answers).Routes(t.Context()); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
	f(map[string]string{"/openapi.json": `{"paths":{"/v1/models":{"get":{}},"/health":{}}}`}, []string{"/health", "/v1/models"})
	f(map[string]string{"/openapi.json": `<html>`}, nil)
	f(nil, nil)
}

func TestMetricsBehindASlashRedirect(t *testing.T) {
	scrape, err := serve(t, map[string]string{"/metrics/": sglangMetrics}).Metrics(t.Context(), Catalogue{})
	if err != nil || scrape.Kind != dialect.SGLang || scrape.Started != 42 {
		t.Errorf("got %+v, %v", scrape, err)
	}
}

func wantKey(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Authorization") != "Bearer right" {
		w.WriteHeader(http.StatusUnauthorized)
	}
}

func TestKeyAndTLS(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(wantKey))
	defer server.Close()
	roots := x509.NewCertPool()
	roots.AddCert(server.Certificate())
	f := func(key string, roots *x509.CertPool, want string) {
		t.Helper()
		err := New(Options{BaseURL: server.URL, Key: key, TLS: &tls.Config{RootCAs: roots}}).Health(t.Context(), "/health")
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("key %q: got %v, want %q", key, err, want)
		}
	}
	f("right", roots, "")
	f("wrong", roots, "refuses the configured API key")
	f("", roots, "wants an API key")
	f("right", x509.NewCertPool(), "certificate")
}

func TestUnixSocket(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "engine")
	client := New(Options{BaseURL: "http://localhost", Socket: socket, Key: "right"})
	if err := client.Health(t.Context(), "/health"); !Refused(err) {
		t.Fatalf("before the engine listens: %v", err)
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(wantKey)}}
	server.Start()
	defer server.Close()
	if err := client.Health(t.Context(), "/health"); err != nil {
		t.Error(err)
	}
}

func TestTokenizeSpeaksLlamaCpp(t *testing.T) {
	var asked []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		asked = append(asked, r.URL.Path+" "+string(body))
		_, _ = io.WriteString(w, `{"prompt":"rendered"}`)
	}))
	defer server.Close()
	f := func(kind dialect.Make, body string, want ...string) {
		t.Helper()
		asked = nil
		_, err := Tokenizer{Client: New(Options{BaseURL: server.URL}), Kind: kind}.Tokenize(t.Context(), []byte(body))
		if err != nil || !reflect.DeepEqual(asked, want) {
			t.Errorf("asked %q, %v; want %q", asked, err, want)
		}
	}
	f(dialect.VLLM, `{"prompt":"a"}`, `/tokenize {"prompt":"a"}`)
	f(dialect.LlamaCpp, `{"prompt":"a","add_special_tokens":false}`, `/tokenize {"add_special":false,"content":"a"}`)
	f(dialect.LlamaCpp, `{"messages":[]}`, `/apply-template {"messages":[]}`, `/tokenize {"add_special":true,"content":"rendered"}`)
}

func FuzzMetrics(f *testing.F) {
	f.Add(vllmMetrics)
	f.Add(sglangMetrics)
	f.Add("vllm:num_requests_running{")
	f.Fuzz(func(t *testing.T, text string) {
		scrape, err := parseMetrics(usedLines([]byte(text)))
		if err != nil {
			return
		}
		for _, r := range scrape.Ranks {
			if len(scrape.Ranks) > MaxRanks || r.Number > maxRankNumber || min(r.Number, r.Running, r.Waiting, r.CacheTokens) < 0 || !(r.KVUsage >= 0 && r.KVUsage <= 1) {
				t.Fatalf("out of range: %+v", r)
			}
		}
	})
}

func FuzzMetadata(f *testing.F) {
	f.Add(vllmModels, `{"total_slots":4,"default_generation_settings":{"n_ctx":2048},"paths":{"/a":1}}`)
	f.Fuzz(func(t *testing.T, models, other string) {
		parseRoutes([]byte(other))
		list, _ := parseCards([]byte(models))
		catalogue := list.catalogue(dialect.LlamaCpp)
		catalogue.addProps(parseProps([]byte(other)))
		if parseShow([]byte(other)) < 0 {
			t.Fatal("a negative context")
		}
		for _, m := range catalogue.Models {
			if m.ID == "" || m.ContextTokens < 0 || catalogue.CacheTokens < 0 {
				t.Fatalf("out of range: %+v", catalogue)
			}
		}
	})
}
