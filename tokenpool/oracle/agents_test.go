//go:build real

package oracle

import (
	"fmt"
	"math/rand/v2"
)

// This file makes requests shaped like those of Claude Code (Messages) and Codex (Responses), with
// what else the two APIs allow mixed in.

const billingHeader = `"x-anthropic-billing-header: cc_version=2.1.0; cch=0a1b2;"`

func (g generator) callID() string { return quote(fmt.Sprintf("call%05d", g.IntN(100_000))) }

func (g generator) typed(kind string, members ...string) string {
	return g.object(append(members, member("type", quote(kind)))...)
}

// templateArguments has what some templates can't do without.
func (g generator) templateArguments() string {
	return g.sometimes(2, "chat_template_kwargs", g.object(g.sometimes(4, "enable_thinking", g.pick("true", "false")),
		`"functions":"[]"`, `"datetime":"1 May 2030"`))
}

func (g generator) textBlock() string {
	return g.typed("text", member("text", g.text()), g.sometimes(4, "cache_control", `{"type":"ephemeral"}`))
}

func (g generator) blocks() string {
	return g.pick(g.text(), array(g.some(1, 3, g.textBlock)))
}

func (g generator) anthropicTool(name string) string {
	schema := g.objectSchema(0)
	if g.oneIn(12) {
		schema = `{"properties":{}}`
	}
	description := member("description", g.text())
	if g.oneIn(16) {
		description = ""
	}
	return g.object(member("name", name), description, member("input_schema", schema), g.sometimes(6, "type", `"custom"`),
		g.sometimes(6, "strict", "true"), g.sometimes(6, "defer_loading", "true"), g.sometimes(4, "cache_control", `{"type":"ephemeral"}`))
}

func (g generator) assistantBlocks() (blocks []string) {
	for g.oneIn(2) {
		blocks = append(blocks, g.typed("thinking", member("thinking", g.text()), `"signature":"c2ln"`))
	}
	if g.oneIn(10) {
		blocks = append(blocks, g.typed("redacted_thinking", `"data":"c2VjcmV0"`))
	}
	if g.oneIn(20) {
		blocks = append(blocks, g.typed("tool_result", member("content", g.blocks())))
	}
	return append(blocks, g.some(0, 2, g.textBlock)...)
}

func (g generator) turn(role, content string) string {
	return g.object(member("role", quote(role)), member("content", content))
}

func (g generator) toolUseRound() []string {
	calls := g.assistantBlocks()
	var results []string
	for range 1 + g.IntN(4)/3 {
		id := g.callID()
		calls = append(calls, g.typed("tool_use", member("id", id), member("name", g.name()), member("input", g.arguments(0))))
		content := member("content", g.blocks())
		switch g.IntN(12) {
		case 0:
			content = g.pick("", `"content":[]`, `"content":null`)
		case 1:
			content = member("content", array(append(g.some(0, 1, g.textBlock), g.typed("tool_reference", `"tool_name":"search"`))))
		}
		results = append(results, g.typed("tool_result", member("tool_use_id", id), content, g.sometimes(6, "is_error", "true")))
	}
	if g.oneIn(5) {
		results = append(results, g.textBlock())
	}
	return []string{g.turn("assistant", array(calls)), g.turn("user", array(results))}
}

// reminder is a system message inside the conversation, which may change the tools.
func (g generator) reminder(hasTools bool) string {
	if g.oneIn(3) {
		return g.turn("system", g.pick(g.text(), g.text(), billingHeader))
	}
	blocks := g.some(0, 2, g.textBlock)
	for hasTools && g.oneIn(2) {
		search := member("tool", g.typed("tool_reference", `"name":"search"`))
		defined := member("tool", g.typed("tool_definition", member("definition", g.anthropicTool(g.name()))))
		blocks = append(blocks, g.pick(g.typed("tool_addition", search), g.typed("tool_removal", search), g.typed("tool_addition", defined)))
	}
	return g.turn("system", array(blocks))
}

func (g generator) messagesRequest() string {
	hasTools := !g.oneIn(3)
	tools := g.sometimes(4, "tools", "[]")
	if hasTools {
		tools = member("tools", array(append(g.some(0, 2, func() string { return g.anthropicTool(g.name()) }), g.anthropicTool(`"search"`))))
		tools += g.pick("", "", `,"tool_choice":`+g.pick(`{"type":"auto"}`, `{"type":"none"}`, `{"type":"tool","name":"search"}`,
			`{"type":"any","disable_parallel_tool_use":true}`))
	}
	var messages []string
	for turns := 1 + g.IntN(3); turns > 0; turns-- {
		messages = append(messages, g.turn("user", g.blocks()))
		if g.oneIn(5) {
			messages = append(messages, g.reminder(hasTools))
		}
		for hasTools && g.oneIn(2) {
			messages = append(messages, g.toolUseRound()...)
		}
		if turns > 1 || g.oneIn(10) {
			messages = append(messages, g.turn("assistant", g.pick(g.text(), array(g.assistantBlocks()))))
		}
	}
	claudeCode := array(append([]string{g.typed("text", member("text", billingHeader))}, g.some(0, 3, g.textBlock)...))
	system := g.pick("", member("system", g.pick(g.text(), billingHeader)), member("system", claudeCode), member("system", claudeCode))
	thinking := g.pick(`{"type":"enabled","budget_tokens":1024}`, `{"type":"adaptive"}`, `{"type":"disabled"}`, `{"type":"between_tools"}`)
	output := g.object(g.sometimes(2, "effort", g.pick(`"low"`, `"high"`, `"max"`)),
		g.sometimes(4, "format", g.typed("json_schema", member("schema", g.objectSchema(2)))))
	return g.object(`"model":"m"`, `"max_tokens":32000`, member("messages", array(messages)), system, tools, g.templateArguments(),
		g.sometimes(2, "thinking", thinking), g.sometimes(3, "output_config", output), g.sometimes(2, "metadata", `{"user_id":"u"}`),
		g.sometimes(10, "add_generation_prompt", "false"))
}

func (g generator) parts(kind string, atLeast int) string {
	return array(g.some(atLeast, 2, func() string { return g.typed(kind, member("text", g.text())) }))
}

func (g generator) functionTool() string {
	description := member("description", g.text())
	if g.oneIn(16) {
		description = ""
	}
	return g.typed("function", member("name", g.name()), description, member("parameters", g.objectSchema(0)),
		g.sometimes(2, "strict", g.pick("false", "true", "null")), g.sometimes(6, "defer_loading", "true"), g.sometimes(9, "extra", "1"))
}

func (g generator) responsesTool() string {
	custom := g.typed("custom", `"name":"apply_patch"`, member("description", g.text()), g.sometimes(2, "format", `{"type":"text"}`))
	switch g.IntN(8) {
	case 0:
		return custom
	case 1:
		members := append(g.some(1, 2, g.functionTool), g.some(0, 1, func() string { return custom })...)
		return g.typed("namespace", `"name":"mcp"`, `"description":"A server."`, member("tools", array(members)))
	case 2:
		return `{"type":"web_search"}`
	}
	return g.functionTool()
}

func (g generator) inputMessage(role string) string {
	return g.object(member("role", quote(role)), member("content", g.pick(g.text(), g.parts("input_text", 1), g.parts("input_text", 1))),
		g.sometimes(2, "type", `"message"`), g.sometimes(5, "id", `"msg_1"`), g.sometimes(8, "status", `"completed"`), g.sometimes(12, "name", `"sam"`))
}

func (g generator) outputMessage(status string) string {
	return g.object(`"role":"assistant"`, member("content", g.pick(g.text(), g.parts("output_text", 0), g.parts("output_text", 1))),
		g.sometimes(2, "type", `"message"`), g.sometimes(3, "id", `"msg_2"`), g.sometimes(2, "status", status), g.sometimes(4, "phase", `"commentary"`))
}

func (g generator) reasoningItems() (items []string) {
	for g.oneIn(2) {
		items = append(items, g.typed("reasoning", g.sometimes(2, "id", `"rs_1"`), g.pick("", member("summary", g.parts("summary_text", 0))),
			g.pick("", `"content":null`, member("content", g.parts("reasoning_text", 0))), g.sometimes(2, "encrypted_content", "null")))
	}
	return items
}

func (g generator) callRound() []string {
	items := g.reasoningItems()
	if g.oneIn(3) {
		items = append(items, g.outputMessage(`"completed"`))
	}
	var outputs []string
	for range 1 + g.IntN(4)/3 {
		id := member("call_id", g.callID())
		output := member("output", g.pick(g.text(), quote(g.arguments(0)), g.parts("input_text", 1)))
		switch g.IntN(6) {
		case 0:
			items = append(items, g.typed("custom_tool_call", id, `"name":"apply_patch"`, member("input", g.text()), g.sometimes(2, "status", `"completed"`)))
			outputs = append(outputs, g.typed("custom_tool_call_output", id, output))
		case 1:
			items = append(items, g.typed("tool_search_call", id, member("arguments", g.arguments(0)), `"execution":"client"`))
			outputs = append(outputs, g.typed("tool_search_output", id, member("tools", array(g.some(0, 2, g.responsesTool)))))
		default:
			arguments := g.arguments(0)
			if g.oneIn(12) {
				arguments = g.pick("", "{broken", "[1]")
			}
			items = append(items, g.typed("function_call", id, member("name", g.name()), member("arguments", quote(arguments)),
				g.sometimes(6, "namespace", `"mcp"`), g.sometimes(3, "id", `"fc_1"`)))
			outputs = append(outputs, g.typed("function_call_output", id, output))
		}
	}
	return append(items, outputs...)
}

func (g generator) responsesRequest() string {
	hasTools := !g.oneIn(3)
	tools := g.sometimes(4, "tools", "[]")
	var items []string
	if hasTools {
		search := g.typed("tool_search", g.sometimes(2, "description", g.text()), g.sometimes(2, "parameters", g.objectSchema(2)),
			member("execution", g.pick(`"client"`, `"client"`, `"server"`)))
		tools = member("tools", array(append(g.some(1, 3, g.responsesTool), g.some(0, 1, func() string { return search })...)))
		for g.oneIn(5) {
			items = append(items, g.typed("additional_tools", `"role":"developer"`, member("tools", array(g.some(1, 2, g.responsesTool)))))
		}
	}
	if g.oneIn(2) {
		items = append(items, g.inputMessage(g.pick("developer", "developer", "system")))
	}
	for turns := 1 + g.IntN(3); turns > 0; turns-- {
		items = append(items, g.inputMessage("user"))
		for hasTools && g.oneIn(2) {
			items = append(items, g.callRound()...)
		}
		if turns > 1 {
			items = append(append(items, g.reasoningItems()...), g.outputMessage(`"completed"`))
		}
		if turns > 1 && g.oneIn(8) {
			items = append(items, g.inputMessage("developer"))
		}
	}
	if g.oneIn(8) {
		items = append(items, g.outputMessage(g.pick(`"in_progress"`, `"incomplete"`)))
	}
	input := array(items)
	if g.oneIn(12) {
		input = g.text()
	}
	reasoning := g.object(g.sometimes(2, "effort", g.pick(`"low"`, `"high"`, `"none"`)), g.sometimes(2, "summary", `"auto"`))
	return g.object(`"model":"m"`, member("input", input), g.sometimes(2, "instructions", g.text()), tools, g.templateArguments(),
		g.sometimes(2, "reasoning", reasoning), g.sometimes(2, "tool_choice", g.pick(`"auto"`, `"none"`)), g.sometimes(2, "parallel_tool_calls", "false"),
		g.sometimes(2, "include", `["reasoning.encrypted_content"]`), `"store":false`, `"prompt_cache_key":"k"`)
}

func agentRequests(seed uint64, count int, request func(generator) string) []string {
	g := generator{rand.New(rand.NewPCG(seed, 1))}
	return g.some(count, count, func() string { return request(g) })
}
