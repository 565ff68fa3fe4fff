//go:build real

package oracle

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
)

// generator makes varied chat requests as JSON text, because the order of keys matters.
type generator struct{ *rand.Rand }

func (g generator) pick(choices ...string) string { return choices[g.IntN(len(choices))] }
func (g generator) oneIn(n int) bool              { return g.IntN(n) == 0 }

func (g generator) some(atLeast, atMost int, item func() string) []string {
	items := make([]string, atLeast+g.IntN(atMost-atLeast+1))
	for i := range items {
		items[i] = item()
	}
	return items
}

// sometimes returns the member one time in n.
func (g generator) sometimes(n int, key, value string) string {
	if !g.oneIn(n) {
		return ""
	}
	return member(key, value)
}

func quote(text string) string {
	quoted, _ := json.Marshal(text) // strings always encode
	return string(quoted)
}

func member(key, value string) string { return quote(key) + ":" + value }
func array(items []string) string     { return "[" + strings.Join(items, ",") + "]" }

// object shuffles the members, and leaves out the empty ones.
func (g generator) object(members ...string) string {
	var kept []string
	for _, i := range g.Perm(len(members)) {
		if members[i] != "" {
			kept = append(kept, members[i])
		}
	}
	return "{" + strings.Join(kept, ", ") + "}"
}

func (g generator) text() string {
	return quote(strings.Join(g.some(1, 4, func() string {
		return g.pick(
			"What is the capital of France?", "Sure, here you go.", "it's \"quoted\"", " padded ", "\n", "\n\nTwo lines\r\n", "\t",
			"def f(x):\n    return {'a': x < 3 & y > 1}\n", "今天天气怎么样？", "Привет, мир", "naïve e\u0301 🙂", `C:\temp\new`,
			"{{ not a template }} {% raw %}", "\u00a0\u2028\u200b", "\x00\x1f\x7f", "100% of 3.50", "/nothink", "</think>",
			"<think>\nLet me see.\n</think>\n\nDone.", "<tool_response>ok</tool_response>", "<|im_end|>", "",
		)
	}), g.pick("", " ")))
}

func (g generator) content() string {
	if !g.oneIn(5) {
		return g.text()
	}
	return array(g.some(1, 3, func() string {
		return g.object(`"type":"text"`, member("text", g.text()), g.sometimes(6, "cache_control", `{"type":"ephemeral"}`))
	}))
}

func (g generator) value(depth int) string {
	switch kind := g.IntN(6); {
	case kind == 0 && depth < 2:
		return array(g.some(0, 3, func() string { return g.value(depth + 1) }))
	case kind == 1 && depth < 2:
		return g.arguments(depth + 1)
	case kind <= 3:
		return g.pick("1", "-7", "0", "2.0", "0.1", "1e-7", "1E16", "2.5e22", "12345678901234567890", "-0.0", "-0", "123456789012345678901234", "true", "false", "null")
	}
	return g.text()
}

func (g generator) key() string {
	return g.pick("city", "Query", "limit", "path", "items", "type", "description", "名前", "b", "a")
}

func (g generator) arguments(depth int) string {
	return g.object(g.some(0, 3, func() string { return member(g.key(), g.value(depth)) })...)
}

func (g generator) schema(depth int) string {
	description := member("description", g.text())
	if g.oneIn(6) {
		description = ""
	}
	switch kind := g.IntN(12); {
	case kind == 0 && depth < 3:
		return g.objectSchema(depth + 1)
	case kind == 1 && depth < 3:
		return g.object(`"type":"array"`, description, member("items", g.schema(depth+1)))
	case kind == 2:
		return g.object(description, g.pick(`"type":["string","null"]`, `"type":"array"`, `"type":"object"`,
			`"anyOf":[{"type":"string"},{"type":"null"}]`, `"oneOf":[{"type":"string","description":"A name"},{"type":"integer"}]`))
	case kind <= 6:
		return g.object(description, member("type", g.pick(`"integer"`, `"number"`, `"boolean"`)),
			g.sometimes(4, "default", g.value(2)), g.sometimes(5, "minimum", g.pick("0", "0.5", "1e-05")))
	}
	return g.object(description, `"type":"string"`, g.sometimes(3, "enum", `["low","it's high","°C"]`), g.sometimes(6, "nullable", "true"))
}

func (g generator) objectSchema(depth int) string {
	first := g.key()
	properties := append(g.some(0, 2, func() string { return member(g.key(), g.schema(depth)) }), member(first, g.schema(depth)))
	return g.object(`"type":"object"`, member("properties", g.object(properties...)),
		g.pick("", member("required", "["+quote(first)+"]"), `"required":[]`), g.sometimes(4, "additionalProperties", "false"))
}

func (g generator) name() string { return g.pick(`"get_weather"`, `"search"`, `"fs.read"`, `"python"`) }

func (g generator) tool() string {
	description, parameters := member("description", g.text()), member("parameters", g.objectSchema(0))
	switch g.IntN(16) {
	case 0:
		description = ""
	case 1:
		parameters = ""
	}
	function := g.object(member("name", g.name()), description, parameters, g.sometimes(5, "strict", "true"), g.sometimes(9, "extra", "1"))
	return g.object(`"type":"function"`, member("function", function))
}

// toolRound is an assistant's calls and their results.
func (g generator) toolRound() []string {
	var calls, results []string
	for range 1 + g.IntN(4)/3 {
		id := quote(fmt.Sprintf("call%05d", g.IntN(100_000)))
		arguments := g.arguments(0)
		if g.oneIn(12) {
			arguments = g.pick("", "{broken", "[1]", "null")
		}
		function := g.object(member("name", g.name()), member("arguments", quote(arguments)))
		calls = append(calls, g.object(member("id", id), `"type":"function"`, member("function", function), g.sometimes(6, "index", "0")))
		results = append(results, g.object(`"role":"tool"`, member("tool_call_id", id),
			member("content", g.pick(g.content(), quote(g.arguments(0)))), g.sometimes(3, "name", g.name())))
	}
	content := g.pick("", `"content":null`, `"content":""`, member("content", g.text()))
	return append([]string{g.object(`"role":"assistant"`, content, g.reasoning(), member("tool_calls", array(calls)))}, results...)
}

func (g generator) reasoning() string {
	return g.sometimes(3, g.pick("reasoning", "reasoning_content"), g.text())
}

func (g generator) message(role string) string {
	extra := g.sometimes(8, "name", `"sam"`)
	if role == "assistant" {
		extra = g.pick(g.reasoning(), g.reasoning(), g.sometimes(3, "tool_calls", g.pick("[]", "null")), `"refusal":null`)
	}
	return g.object(member("role", quote(role)), member("content", g.content()), extra)
}

func (g generator) request() string {
	var messages []string
	if g.oneIn(2) {
		messages = append(messages, g.message(g.pick("system", "system", "system", "developer")))
		if g.oneIn(8) {
			messages = append(messages, g.message(g.pick("system", "developer")))
		}
	}
	tools := g.sometimes(2, "tools", array(g.some(1, 3, g.tool)))
	for turns := 1 + g.IntN(3); turns > 0; turns-- {
		messages = append(messages, g.message("user"))
		for tools != "" && g.oneIn(2) {
			messages = append(messages, g.toolRound()...)
		}
		if turns > 1 {
			messages = append(messages, g.message("assistant"))
		}
	}
	ending := g.sometimes(8, "add_generation_prompt", "false")
	if g.oneIn(8) {
		messages = append(messages, g.message("assistant"))
		ending = `"add_generation_prompt":false,"continue_final_message":true`
	}
	kwargs := g.object(g.sometimes(2, "enable_thinking", g.pick("true", "false", "null")), g.sometimes(3, "thinking", g.pick("true", "false")),
		g.sometimes(4, "clear_thinking", "false"), g.sometimes(4, "date_string", `"1 May 2030"`), g.sometimes(6, "builtin_tools", `["browser","python"]`),
		g.sometimes(2, "functions", `"[]"`), g.sometimes(1, "datetime", `"1 May 2030"`))
	return g.object(`"model":"m"`, member("messages", array(messages)), tools, ending, g.sometimes(3, "chat_template_kwargs", kwargs),
		g.sometimes(6, "reasoning_effort", g.pick(`"low"`, `"high"`, `"none"`)), g.sometimes(10, "add_special_tokens", "true"),
		g.sometimes(12, "documents", `[{"title":"Notes","text":"It is <cold>."}]`))
}

func requests(seed uint64, count int) []string {
	g := generator{rand.New(rand.NewPCG(seed, 0))}
	return g.some(count, count, g.request)
}
