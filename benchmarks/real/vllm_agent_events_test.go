//go:build real

package real

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
	"warmpath/l7/router"
)

// checkAgentEvents sends Messages and Responses requests past warmpath. Its count must equal the engine's
// usage, and its ids must find in the engine's events every block that the engine finds cached.
func checkAgentEvents(t *testing.T, vllm *server, sockets events) {
	d := balance(t, daemontest.Options{YAML: tokenizerYAML(t) + "endpoints: [" + sockets.endpoint(vllm.URL) + "]"})
	daemontest.Eventually(t, "the probes", func() bool { return d.Endpoint(vllm.URL).Tokenizers[model].Verdict == api.VerdictAgrees })
	for path, file := range map[string]string{"/v1/messages": "testdata/messages.jsonl", "/v1/responses": "testdata/responses.jsonl"} {
		text, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		for line, body := range strings.Split(strings.TrimSpace(string(text)), "\n") {
			// Long text in the last turn puts all that comes before it in whole blocks.
			body = withField(strings.Replace(body, "PROSE", strings.Join(strings.Fields(prose(700)), " ")+"«done»", 1), "model", model)
			ok(t, call(vllm.URL+path, body))
			var reply struct {
				Usage struct {
					Input   int `json:"input_tokens"`
					Read    int `json:"cache_read_input_tokens"`
					Created int `json:"cache_creation_input_tokens"`
					Details struct {
						Cached int `json:"cached_tokens"`
					} `json:"input_tokens_details"`
				}
			}
			ok(t, call(vllm.URL+path, body)).Decode(&reply)
			usage := reply.Usage
			var explanation router.Explanation
			ok(t, d.Do(http.MethodPost, d.AdminURL+"/api/explain?path="+path, body)).Decode(&explanation)
			tokens, cached := usage.Input+usage.Read+usage.Created, usage.Read+usage.Details.Cached
			if !explanation.Exact || explanation.PromptTokens != tokens || cached == 0 {
				t.Errorf("%s:%d: counted %d (%s), and the engine reports %+v", file, line+1, explanation.PromptTokens, explanation.Tokenized, usage)
				continue
			}
			expectAt(t, d, vllm.URL, path, body, cached)
		}
	}
}
