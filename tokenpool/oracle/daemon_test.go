//go:build real

package oracle

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"warmpath/assets/demo"
	simulated "warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// TestRealModelFolderServes gives the daemon a Hugging Face cache snapshot, in front of an
// engine whose chat ids are vLLM's.
func TestRealModelFolderServes(t *testing.T) {
	folder, python := env(t, "WARMPATH_MODEL"), startEngine(t)
	var turn sync.Mutex
	oracleIDs := func(body []byte, _ bool) ([]uint32, error) {
		turn.Lock()
		defer turn.Unlock()
		var answers []answer
		if err := python.in.Encode(map[string]any{"folder": folder, "template": "", "bodies": []string{string(body)}}); err != nil {
			return nil, err
		}
		if err := python.out.Decode(&answers); err != nil {
			return nil, err
		}
		return answers[0].IDs, nil
	}
	chat := daemontest.Chat{System: strings.Repeat(demo.Corpus, 2), Turns: []string{"Hello"}, MaxTokens: 4, Stream: true}
	want, err := oracleIDs([]byte(chat.JSON()), true)
	check(t, err)

	server := simulated.StartFor(t, simulated.Options{Tokenize: oracleIDs})
	d := daemontest.Start(t, daemontest.Options{
		Endpoints: []string{server.URL}, Tokenizers: map[string]string{"demo": folder},
		YAML: "tokenizer: {budget: 20s}\nprobes: {timeout: 1m}\n",
	})
	daemontest.Eventually(t, "the probes to agree", func() bool {
		return d.Endpoint(server.URL).Tokenizers["demo"].Verdict == api.VerdictAgrees
	})
	if got := d.Chat(chat); got.Status != http.StatusOK {
		t.Errorf("got %d, with %+v", got.Status, d.Status().Tokenizers)
	}
	daemontest.Eventually(t, "an exact count", func() bool { return d.Metric("warmpath_tokenize_total", `outcome="exact"`) == 1 })
	var explained struct {
		PromptTokens int `json:"prompt_tokens"`
	}
	answer := d.Do(http.MethodPost, d.AdminURL+"/api/explain", chat.JSON())
	check(t, json.Unmarshal([]byte(answer.Body), &explained))
	if explained.PromptTokens != len(want) || !slices.Contains(d.Status().Tokenizers[0].Cuts, "word") {
		t.Errorf("got %s and %+v, want %d tokens from sliced text", answer.Body, d.Status().Tokenizers, len(want))
	}
}
