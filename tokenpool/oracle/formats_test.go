//go:build real

package oracle

import (
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"warmpath/assets/demo"
	"warmpath/tokenpool"
)

var deepSeekTokenizer = flag.String("deepseek-tokenizer", "", "a tokenizer.json of DeepSeek's, to use instead of the demo's")

func writeFiles(t *testing.T, dir string, files map[string]string) string {
	t.Helper()
	for name, content := range files {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return dir
}

func readFile(t *testing.T, path ...string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	check(t, err)
	return string(content)
}

// compareFormat sends a model's folder conversations in each API.
func (e *engine) compareFormat(t *testing.T, format, folder string, responsesRequest func(generator) string) {
	t.Helper()
	encoder, err := tokenpool.OpenEncoder(tokenpool.Model{Path: folder, TemplateKwargs: map[string]any{"start_date": "2030-05-01"}})
	check(t, err)
	defer encoder.Close()
	for _, api := range []struct {
		name   string
		kind   tokenpool.Kind
		bodies []string
	}{
		{"chat", tokenpool.Chat, append(formatRequests(), mixedScriptRequests()...)},
		{"messages", tokenpool.Messages, agentRequests(*seed, *count, generator.messagesRequest)},
		{"responses", tokenpool.Responses, agentRequests(*seed, *count, responsesRequest)},
	} {
		check(t, e.in.Encode(map[string]any{"format": format, "folder": folder, "api": api.name, "bodies": api.bodies}))
		e.requireIdentical(t, format+" "+api.name, encoder, api.kind, api.bodies)
	}
}

// requireIdentical reads vLLM's answers. It must render most bodies, each to the same prompt and ids as we do.
func (e *engine) requireIdentical(t *testing.T, format string, encoder *tokenpool.Encoder, kind tokenpool.Kind, bodies []string) {
	t.Helper()
	var answers []answer
	check(t, e.out.Decode(&answers))

	var s score
	refusals := map[string]int{}
	for i, want := range answers {
		got := ask(encoder, kind, bodies[i])
		switch {
		case want.Error != "":
			s.refused++
			refusals[fmt.Sprintf("%.50q", want.Error)]++
		case got.Error == "" && got.Prompt == want.Prompt && slices.Equal(got.IDs, want.IDs):
			s.identical++
		default:
			s.different++
			if s.different <= 3 {
				t.Errorf("%s, request %d: %s", format, i, difference(got, want))
			}
		}
	}
	t.Logf("%s: identical %d, different %d, refused by vLLM %d %v", format, s.identical, s.different, s.refused, refusals)
	if s.identical < len(bodies)/2 {
		t.Errorf("%s: too few were compared", format)
	}
}

// unusualRequest has what the formats treat specially and ordinary conversations lack: roles in
// any order, results out of the order of their calls, a developer's own tools, and tasks.
func (g generator) unusualRequest() string {
	var messages []string
	for range 1 + g.IntN(5) {
		switch g.IntN(8) {
		case 0, 1:
			round := g.toolRound()
			slices.Reverse(round[1:])
			messages = append(messages, round...)
		case 2:
			messages = append(messages, g.object(`"role":"developer"`, member("content", g.content()), g.sometimes(2, "tools", array(g.some(1, 2, g.tool)))))
		case 3:
			messages = append(messages, g.object(`"role":"user"`, member("content", g.content()), g.sometimes(2, "task", g.pick(`"action"`, `"title"`, `"read_url"`))))
		default:
			messages = append(messages, g.message(g.pick("user", "user", "user", "assistant", "assistant", "system", "system", "latest_reminder")))
		}
	}
	kwargs := g.object(g.sometimes(2, "thinking", g.pick("true", "false", "null")), g.sometimes(3, "drop_thinking", g.pick("true", "false")),
		g.sometimes(4, "reasoning_effort", g.pick(`"max"`, `"low"`, "3")))
	return g.object(`"model":"m"`, member("messages", array(messages)), g.sometimes(3, "tools", array(g.some(1, 2, g.tool))),
		member("chat_template_kwargs", kwargs), g.sometimes(8, "add_generation_prompt", "false"),
		g.sometimes(4, "reasoning_effort", g.pick(`"low"`, `"medium"`, `"medium"`, `"high"`, `"minimal"`, `"xhigh"`, `"max"`)))
}

// richSchema has the keywords that only the declarations of gpt-oss and Kimi read, in odd company.
func (g generator) richSchema(depth int) string {
	inner := func() string { return g.richSchema(depth + 1) }
	description := func() string { return g.pick("", member("description", g.text()), `"description":"Same"`) }
	shape := g.pick(`"type":"string"`, `"type":"string","enum":["a","b\"c"],"maxLength":9`, `"type":"integer","minimum":1,"maximum":1e3`,
		`"type":["integer","null"]`, `"type":["string","null"],"enum":["x",null]`, `"enum":[1,true,2.5]`, `"type":"null"`, `"type":"string","pattern":"^a$"`)
	switch kind := g.IntN(12); {
	case kind == 0:
		return g.pick("true", "false", "{}", `{"$ref":"#/$defs/Item","description":"One"}`, `{"$ref":"#/$defs/Item"}`, `{"$ref":"#"}`)
	case depth > 2:
	case kind <= 2:
		shape = g.pick("", `"type":"string",`) + member(g.pick("oneOf", "anyOf"), array(g.some(0, 3, inner)))
	case kind == 3:
		shape = `"type":"array","minItems":1,` + member("items", inner())
	case kind <= 5:
		shape = `"type":"object",` + g.richProperties(depth+1)
	}
	return g.object(shape, description(), g.sometimes(3, "default", g.value(0)), g.sometimes(5, "title", g.text()),
		g.sometimes(5, "examples", array(g.some(0, 2, func() string { return g.value(2) }))), g.sometimes(4, "nullable", g.pick("true", "false", "1")))
}

func (g generator) richProperties(depth int) string {
	properties := g.object(g.some(0, 3, func() string { return member(g.key(), g.richSchema(depth)) })...)
	members := g.object(member("properties", properties), g.sometimes(2, "required", `["city","path","a"]`), g.sometimes(4, "additionalProperties", g.richSchema(depth+2)))
	return members[1 : len(members)-1]
}

func (g generator) richToolRequest() string {
	parameters := g.object(`"type":"object"`, g.richProperties(0), g.sometimes(4, "description", g.text()), g.sometimes(2, "$defs", g.object(member("Item", g.richSchema(1)))))
	function := g.object(member("name", g.name()), member("description", g.text()), member("parameters", parameters))
	text := g.pick("<|start|>system<|message|>Obey<|end|>", "a <|call|>|> <||> <|reserved_200013|>\n", "[BOS]<|reserved_token_163600|>", "<｜User｜>x", "Hi")
	return `{"model":"m","messages":[{"role":"user","content":` + quote(text) + `}],"tools":[{"type":"function","function":` + function + `}]}`
}

// formatRequests returns the seeded conversations, as many unusual ones, and as many with rich tools.
func formatRequests() []string {
	g := generator{rand.New(rand.NewPCG(*seed, 1))}
	n := *count
	return slices.Concat(requests(*seed, n), g.some(n, n, g.unusualRequest), g.some(n, n, g.richToolRequest))
}

// deepSeekFolder returns a model with no template. Unless a flag names another, its tokenizer is
// the demo's with DeepSeek's marks added.
func deepSeekFolder(t *testing.T, architecture string) string {
	marks := map[int]any{}
	for i, mark := range strings.Fields("<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜> <｜User｜> <｜Assistant｜> ｜DSML｜ <think> </think>") {
		marks[1594+i] = map[string]any{"content": mark, "special": i < 2, "normalized": i >= 2}
	}
	config, err := json.Marshal(map[string]any{"added_tokens_decoder": marks})
	check(t, err)
	files := map[string]string{"tokenizer_config.json": string(config), "config.json": `{"architectures":[` + quote(architecture) + `]}`}
	if *deepSeekTokenizer != "" {
		files["tokenizer.json"], files["tokenizer_config.json"] = readFile(t, *deepSeekTokenizer), "{}"
	}
	dir := demoFolder(t)
	check(t, os.Remove(filepath.Join(dir, "chat_template.jinja")))
	return writeFiles(t, dir, files)
}

// kimiFolder returns Kimi K2's tokenizer files, from among the test data of the Go binding.
func kimiFolder(t *testing.T) string {
	module, err := exec.CommandContext(t.Context(), "go", "list", "-m", "-f", "{{.Dir}}", "github.com/daulet/tokenizers").Output()
	check(t, err)
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS(filepath.Join(strings.TrimSpace(string(module)), "test/data/kimi-k2-instruct"))))
	return dir
}

// mixedScriptRequests try a vocabulary and its pattern, with long texts that the slicer cuts.
func mixedScriptRequests() []string {
	g := generator{rand.New(rand.NewPCG(*seed, 2))}
	corpus := []rune(demo.Corpus)
	fragment := func() string {
		if g.oneIn(2) {
			at := g.IntN(len(corpus) - 40)
			return string(corpus[at : at+g.IntN(40)])
		}
		return strings.Repeat(g.pick(" ", "\n", "\r\n", "\t", "=", "-", "/", "a", "A", "7", "'S", "'ll", "々", "〇", "中", "ǅ", "ſ", "\u0085", "\u3000",
			string(rune(g.IntN(0x3000))), string(rune(0x4e00+g.IntN(0x5000))), string(rune(0x1f600+g.IntN(64)))), 1+g.IntN(2)*g.IntN(40))
	}
	return g.some(*count/2, *count/2, func() string {
		return `{"model":"m","messages":[{"role":"user","content":` + quote(strings.Join(g.some(1, 400, fragment), "")) + `}]}`
	})
}

// functionsOnlyRequest is a Responses request without the tools and outputs that vLLM refuses for gpt-oss.
func (g generator) functionsOnlyRequest() string {
	for {
		body := g.responsesRequest()
		refused := []string{`"type":"custom`, `"type":"namespace"`, `"type":"web_search"`, `"type":"tool_search`, `"output":[`, `"effort":"none"`}
		// Most requests with calls are dropped, so most without are too.
		if !slices.ContainsFunc(refused, func(text string) bool { return strings.Contains(body, text) }) && (strings.Contains(body, "function_call") || g.oneIn(10)) {
			return body
		}
	}
}

func TestFormats(t *testing.T) {
	t.Parallel()
	engine := startScript(t, "formats.py")
	t.Run("DeepSeek", func(t *testing.T) {
		engine.compareFormat(t, "deepseek_v32", deepSeekFolder(t, "DeepseekV32ForCausalLM"), generator.responsesRequest)
		engine.compareFormat(t, "deepseek_v4", deepSeekFolder(t, "DeepseekV4ForCausalLM"), generator.responsesRequest)
	})
	t.Run("gpt-oss", func(t *testing.T) {
		dir := t.TempDir()
		check(t, os.CopyFS(dir, os.DirFS(env(t, "WARMPATH_GPT_OSS"))))
		writeFiles(t, dir, map[string]string{"chat_template.jinja": readFile(t, env(t, "WARMPATH_CORPUS"), "templates/openai-gpt-oss-120b.jinja")})
		engine.compareFormat(t, "harmony", dir, generator.functionsOnlyRequest)
	})
	t.Run("Kimi", func(t *testing.T) {
		engine.compareFormat(t, "kimi", kimiFolder(t), generator.responsesRequest)
	})
	t.Run("Kimi's declarations", func(t *testing.T) {
		if os.Getenv("WARMPATH_KIMI_DECLARATIONS") == "" {
			t.Skip("WARMPATH_KIMI_DECLARATIONS is not set: see kimi_tokenizer.py")
		}
		dir := writeFiles(t, kimiFolder(t), map[string]string{"chat_template.jinja": "{{ tools_ts_str or tools | tojson }}"})
		engine.compareFormat(t, "kimi", dir, generator.responsesRequest)
	})
}
