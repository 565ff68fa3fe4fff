//go:build real

package real

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"warmpath/daemon/daemontest"
	"warmpath/tokenpool"
)

func requestBodies(t *testing.T) []string {
	text, err := os.ReadFile("testdata/requests.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	return strings.Split(strings.TrimSpace(string(text)), "\n")
}

func isChat(body string) bool { return strings.HasPrefix(body, `{"messages"`) }

// withField adds a member to a request without disturbing the others' spelling or order.
func withField(body, key string, value any) string {
	encoded, _ := json.Marshal(value) // callers pass strings, numbers and booleans
	return strings.TrimSuffix(body, "}") + `,"` + key + `":` + string(encoded) + "}"
}

// promptOf has vLLM serve a request, and returns the ids that its scheduler was given, or nil if it refused.
func promptOf(t *testing.T, vllm *server, body string) []uint32 {
	path := "/v1/completions"
	if isChat(body) {
		path = daemontest.ChatPath
	}
	answer := call(vllm.URL+path, withField(withField(body, "return_token_ids", true), "max_tokens", 1))
	if answer.Status == http.StatusBadRequest {
		return nil
	}
	type prompt struct {
		IDs []uint32 `json:"prompt_token_ids"`
	}
	var reply struct {
		prompt
		Choices []prompt
	}
	if !ok(t, answer).Decode(&reply) || len(reply.Choices) != 1 {
		t.Fatalf("not a completion: %s", answer.Body)
	}
	return append(reply.IDs, reply.Choices[0].IDs...)
}

// checkTokenizeCommand compares `warmpath tokenize` with vLLM on the model's own template.
func checkTokenizeCommand(t *testing.T, vllm *server) {
	folder, program := installed(t, "WARMPATH_MODEL"), daemontest.Build(t)
	text, err := os.ReadFile(filepath.Join(folder, "tokenizer_config.json"))
	var config struct {
		Template string `json:"chat_template"`
	}
	if err != nil || json.Unmarshal(text, &config) != nil {
		t.Fatalf("read the model's template: %v", err)
	}
	for _, body := range requestBodies(t) {
		cmd := command(t.Context(), nil, program, "tokenize", "--tokenizer", folder)
		cmd.Stdin = strings.NewReader(body)
		output, err := cmd.Output()
		var got struct{ Tokens []uint32 }
		if err == nil {
			err = json.Unmarshal(output, &got)
		}
		if want := promptOf(t, vllm, withField(body, "chat_template", config.Template)); !slices.Equal(got.Tokens, want) {
			t.Errorf("%s\n got %v (%v)\nwant %v", body, got.Tokens, err, want)
		}
	}
}

// checkCorpusTemplates does the same for public models' templates, with the command's encoder in this process.
func checkCorpusTemplates(t *testing.T, vllm *server) {
	corpus := os.Getenv("WARMPATH_CORPUS")
	if corpus == "" {
		t.Skip("WARMPATH_CORPUS is not set")
	}
	templates, _ := filepath.Glob(filepath.Join(corpus, "templates", "*.jinja"))
	equal, refused := 0, 0
	for _, file := range templates {
		template, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		encoder, err := tokenpool.OpenEncoder(tokenpool.Model{Path: installed(t, "WARMPATH_MODEL"), ChatTemplate: file})
		if err != nil {
			t.Errorf("%s: %v", file, err)
			continue
		}
		for line, body := range requestBodies(t) {
			if !isChat(body) {
				continue
			}
			got, err := encoder.Encode(tokenpool.Chat, []byte(body))
			switch want := promptOf(t, vllm, withField(body, "chat_template", string(template))); {
			case want == nil:
				refused++
			case slices.Equal(got, want):
				equal++
			default:
				at := 0
				for at < min(len(got), len(want)) && got[at] == want[at] {
					at++
				}
				t.Errorf("%s, request %d (%v): from token %d\n got %.200q\nwant %.200q", filepath.Base(file), line+1, err, at,
					encoder.Decode(got[at:]), encoder.Decode(want[at:]))
			}
		}
		encoder.Close()
	}
	t.Logf("%d templates: %d prompts equal, %d requests refused by vLLM", len(templates), equal, refused)
	if equal <= refused {
		t.Error("too little was compared")
	}
}
