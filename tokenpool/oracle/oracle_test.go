//go:build real

package oracle

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"warmpath/assets/demo"
	"warmpath/tokenpool"
)

var (
	seed  = flag.Uint64("seed", 1, "seeds the conversations")
	count = flag.Int("conversations", 100, "conversations for each template")
)

// mustMatch names the templates for which every rendering must be identical.
var mustMatch = regexp.MustCompile(`(?i)qwen|llama-3|deepseek-v3|glm|kimi`)

type answer struct {
	Prompt string
	IDs    []uint32
	Error  string
}

type engine struct {
	in  *json.Encoder
	out *json.Decoder
	// api names, and kind reads, bodies that are not chat.
	api  string
	kind tokenpool.Kind
}

func env(t *testing.T, name string) string {
	t.Helper()
	if os.Getenv(name) == "" {
		t.Skipf("%s is not set: see make test-tokenizers", name)
	}
	return os.Getenv(name)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startEngine(t *testing.T) *engine { return startScript(t, "oracle.py") }

func startScript(t *testing.T, script string) *engine {
	python := exec.CommandContext(t.Context(), env(t, "WARMPATH_ORACLE_PYTHON"), "-B", script)
	python.Stderr = os.Stderr
	in, err := python.StdinPipe()
	check(t, err)
	out, err := python.StdoutPipe()
	check(t, err)
	check(t, python.Start())
	t.Cleanup(func() { _ = python.Wait() }) // the test's context has killed it
	return &engine{in: json.NewEncoder(in), out: json.NewDecoder(out)}
}

// score counts one template's requests by what became of them.
type score struct {
	identical, different int
	// refused counts requests that vLLM answers with 400, and renderedAnyway those of them that we render.
	refused, renderedAnyway int
	firstDifference         string
}

// compare sends the bodies to both sides. template replaces the folder's own unless it is empty.
func (e *engine) compare(t *testing.T, folder, template string, bodies []string) (s score) {
	t.Helper()
	check(t, e.in.Encode(map[string]any{"folder": folder, "template": template, "bodies": bodies, "api": e.api}))
	model := tokenpool.Model{Path: folder}
	if template != "" {
		model.ChatTemplate = filepath.Join(t.TempDir(), "template.jinja")
		check(t, os.WriteFile(model.ChatTemplate, []byte(template), 0o644))
	}
	encoder, loadErr := tokenpool.OpenEncoder(model)
	if loadErr == nil {
		defer encoder.Close()
	}
	var answers []answer
	check(t, e.out.Decode(&answers))

	for i, want := range answers {
		got := answer{Error: fmt.Sprint(loadErr)}
		if loadErr == nil {
			got = ask(encoder, e.kind, bodies[i])
		}
		switch {
		case want.Error != "":
			if s.refused++; got.Error == "" {
				s.renderedAnyway++
			}
			if s.refused == len(bodies) {
				s.firstDifference = "vLLM refuses every request: " + want.Error
			}
		case got.Error == "" && got.Prompt == want.Prompt && slices.Equal(got.IDs, want.IDs):
			s.identical++
		default:
			if s.different++; s.different == 1 {
				s.firstDifference = fmt.Sprintf("request %d: %s", i, difference(got, want))
			}
		}
	}
	return s
}

func ask(encoder *tokenpool.Encoder, kind tokenpool.Kind, body string) (a answer) {
	prompts, err := encoder.Render(kind, []byte(body))
	if err == nil {
		a.Prompt = prompts[0]
		a.IDs, err = encoder.Encode(kind, []byte(body))
	}
	if err != nil {
		a.Error = err.Error()
	}
	return a
}

func difference(got, want answer) string {
	if got.Error != "" {
		return "we fail: " + got.Error
	}
	if got.Prompt == want.Prompt {
		return fmt.Sprintf("the ids of %.200q differ", got.Prompt)
	}
	at := 0
	for at < min(len(got.Prompt), len(want.Prompt)) && got.Prompt[at] == want.Prompt[at] {
		at++
	}
	around := func(text string) string { return text[max(0, at-60):min(len(text), at+60)] }
	return fmt.Sprintf("\n\twe give %q\n\tvLLM    %q", around(got.Prompt), around(want.Prompt))
}

func demoFolder(t *testing.T) string {
	dir := t.TempDir()
	check(t, demo.Write(dir))
	return dir
}

func TestPublicTemplates(t *testing.T) {
	t.Parallel()
	paths, err := filepath.Glob(filepath.Join(env(t, "WARMPATH_CORPUS"), "templates", "*.jinja"))
	check(t, err)
	engine, folder, bodies := startEngine(t), demoFolder(t), requests(*seed, *count)
	var total score
	for _, path := range paths {
		template, err := os.ReadFile(path)
		check(t, err)
		name := filepath.Base(path)
		s := engine.compare(t, folder, string(template), bodies)
		t.Logf("%-58s identical %4d, different %3d, refused by vLLM %4d (%d render here) %s",
			name, s.identical, s.different, s.refused, s.renderedAnyway, s.firstDifference)
		if mustMatch.MatchString(name) && (s.different > 0 || s.identical == 0) {
			t.Errorf("%s must always be identical", name)
		}
		total.identical += s.identical
		total.different += s.different
		total.refused += s.refused
		total.renderedAnyway += s.renderedAnyway
	}
	t.Logf("%d templates: %+v", len(paths), total)
	if total.identical < len(paths)*len(bodies)/2 || total.identical == 0 || total.different*99 > total.identical {
		t.Error("fewer than 99% of renderings are identical, or too few were compared")
	}
}

// sentencePieceFolder returns a tiny model in the format of Llama 2.
func sentencePieceFolder(t *testing.T, settings string) string {
	vocabulary := map[string]int{}
	for token := range strings.FieldsSeq("<unk> <s> </s> ▁ t h e ▁▁ ▁t he ▁the") {
		vocabulary[token] = len(vocabulary)
	}
	for b := range 256 {
		vocabulary[fmt.Sprintf("<0x%02X>", b)] = len(vocabulary)
	}
	encoded, err := json.Marshal(vocabulary)
	check(t, err)
	const flags = `"special":true,"single_word":false,"lstrip":false,"rstrip":false,"normalized":false`
	dir := t.TempDir()
	for name, content := range map[string]string{
		"tokenizer.json": `{"added_tokens":[{"id":1,"content":"<s>",` + flags + `},{"id":2,"content":"</s>",` + flags + `}],
			"normalizer":{"type":"Sequence","normalizers":[{"type":"Prepend","prepend":"▁"},{"type":"Replace","pattern":{"String":" "},"content":"▁"}]},
			"model":{"type":"BPE","unk_token":"<unk>","byte_fallback":true,"vocab":` + string(encoded) + `,"merges":["▁ t","h e","▁t he","▁ ▁"]}}`,
		"tokenizer_config.json": `{"tokenizer_class":"LlamaTokenizer","eos_token":"</s>",` + settings + `}`,
		"config.json":           `{"model_type":"llama"}`,
		"chat_template.jinja":   `{% for m in messages %}{{ m.content + eos_token }}{% endfor %}`,
	} {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return dir
}

// TestModelFolders compares whole models, each with its own tokenizer and template.
func TestModelFolders(t *testing.T) {
	folders := []string{env(t, "WARMPATH_MODEL"), demoFolder(t)}
	for _, settings := range []string{`"legacy":false`, `"legacy":true`, `"add_prefix_space":false`} {
		folders = append(folders, sentencePieceFolder(t, settings))
	}
	engine, bodies := startEngine(t), requests(*seed, *count)
	long, err := json.Marshal(strings.Repeat(demo.Corpus, 4))
	check(t, err)
	bodies = append(bodies, fmt.Sprintf(`{"messages":[{"role":"user","content":%s}]}`, long))
	for _, folder := range folders {
		s := engine.compare(t, folder, "", bodies)
		t.Logf("%s: %+v", folder, s)
		if s.different > 0 || s.identical < len(bodies)/2 {
			t.Errorf("%s differs", folder)
		}
	}
}

// TestLanguage covers what templates that we haven't seen might use.
func TestLanguage(t *testing.T) {
	content, err := os.ReadFile("testdata/language.jinja")
	check(t, err)
	engine, folder, bodies := startEngine(t), demoFolder(t), requests(*seed, 12)
	snippets := map[string]string{}
	for number, line := range strings.Split(strings.TrimSpace(string(content)), "\n") {
		snippets[fmt.Sprintf("line %3d", number+1)] = strings.NewReplacer("⏎", "\n", "␍", "\r").Replace(line)
	}
	for _, name := range slices.Sorted(maps.Keys(snippets)) {
		if s := engine.compare(t, folder, snippets[name], bodies); s.different > 0 || s.identical == 0 {
			t.Errorf("%s: %s", name, s.firstDifference)
		}
	}
}
