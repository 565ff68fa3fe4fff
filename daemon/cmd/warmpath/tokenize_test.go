package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/assets/demo"
)

// commandChecker returns a function that runs a command and checks its status and output.
func commandChecker(t *testing.T) func(status int, output, stdin string, args ...string) {
	return func(status int, output, stdin string, args ...string) {
		t.Helper()
		got := runCommand(t, stdin, args...)
		if got.status != status || !strings.Contains(strings.Join(strings.Fields(got.stdout+got.stderr), " "), output) {
			t.Errorf("%q gave %+v, want status %d and %q", args, got, status, output)
		}
	}
}

func writeModelFile(t *testing.T, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func writeDemoModel(t *testing.T, dir string) string {
	t.Helper()
	if err := demo.Write(dir); err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestTokenizeCommand(t *testing.T) {
	dir, f := writeDemoModel(t, t.TempDir()), commandChecker(t)
	const chat = `{"messages":[{"role":"user","content":"Hi"}]}`
	if got := runCommand(t, chat, "tokenize", "--tokenizer", dir, "--render"); got.stdout != "<|begin|><|turn|>user\nHi<|end|><|turn|>assistant\n" {
		t.Errorf("rendered %+v", got)
	}
	template := writeModelFile(t, t.TempDir(), "t", "{{ n }}")
	f(exitOK, `{"tokens":[55]}`, chat, "tokenize", "--tokenizer", dir, "--chat-template", template, "--chat-template-kwargs", `{"n":7}`)
	f(exitOK, `{"tokens":[33],"batch":[[33],[]]}`, `{"prompt":["!",""],"add_special_tokens":false}`, "tokenize", "--tokenizer", dir)
	f(exitOK, `"media_left_out":1`, `{"messages":[{"role":"user","content":[{"type":"image_url"}]}]}`, "tokenize", "--tokenizer", dir)
	f(exitOK, `{"tokens":[33]}`, `{"messages":null,"prompt":"!","add_special_tokens":false,"top_p":NaN,"seed":-Infinity}`, "tokenize", "--tokenizer", dir)
	f(exitOK, "system A<|end|><|turn|>user Hi", `{"system":"A",`+chat[1:], "tokenize", "--tokenizer", dir, "--render")
	f(exitOK, "system A<|end|><|turn|>user Hi", `{"instructions":"A","input":"Hi"}`, "tokenize", "--tokenizer", dir, "--render")
	f(exitOK, "<|begin|><|turn|>user Hi", `{"system":"A",`+chat[1:], "tokenize", "--tokenizer", dir, "--render", "--api", "chat")
	f(exitFailure, "only the engine knows", `{"input":"Hi","previous_response_id":"r"}`, "tokenize", "--tokenizer", dir)
	f(exitUsage, "--api is", chat, "tokenize", "--tokenizer", dir, "--api", "embeddings")
	f(exitUsage, "--tokenizer DIR", chat, "tokenize")
	f(exitUsage, "content format", chat, "tokenize", "--tokenizer", dir, "--content-format", "list")
	f(exitFailure, "no such file", chat, "tokenize", "--tokenizer", filepath.Join(dir, "absent"))
	f(exitFailure, "not a JSON object", "{", "tokenize", "--tokenizer", dir)
	f(exitFailure, "neither messages nor a prompt", "{}", "tokenize", "--tokenizer", dir)
	f(exitFailure, "has no role", `{"messages":[{}]}`, "tokenize", "--tokenizer", dir)
}

func TestAssetsCommands(t *testing.T) {
	root, f := t.TempDir(), commandChecker(t)
	a, b := writeDemoModel(t, filepath.Join(root, "a")), writeDemoModel(t, filepath.Join(root, "b"))
	f(exitOK, "not sealed", "", "assets", "verify", a)
	f(exitOK, "a r1 available m,n "+a+" sha256:", "", "assets", "seal", a, "--revision", "r1", "--model", "m", "--model", "n", "--capabilities", "chat")
	f(exitOK, "available", "", "assets", "verify", a, "--revision", "r1")
	f(exitFailure, "invalid", "", "assets", "verify", a, "--fingerprint", strings.Repeat("0", 64))
	config := writeModelFile(t, t.TempDir(), "warmpath.yaml",
		"endpoints: [http://127.0.0.1:1]\ntokenizer: {asset_roots: ["+root+"]}\nmodels: {m: {asset: a, revision: r2}}\n")
	f(exitFailure, `not the configured "r2" b - available`, "", "assets", "verify", "--config", config)

	writeModelFile(t, a, "chat_template.jinja", "changed")
	f(exitFailure, "chat_template.jinja has the SHA-256 sum", "", "assets", "verify", a)
	f(exitOK, "a r1 invalid", "", "assets", "list", root)
	f(exitOK, `"models": [ "m", "n" ], "capabilities": { "chat": true, "tools": false`, "", "assets", "seal", a, "--json")
	f(exitOK, "disabled", "", "assets", "seal", b, "--disabled")
	f(exitFailure, `"state": "disabled"`, "", "assets", "verify", root, "--json")

	writeModelFile(t, a, "chat_template.jinja", "{% if %}")
	f(exitFailure, "syntax error", "", "assets", "seal", a)
	f(exitFailure, "missing", "", "assets", "verify", t.TempDir())
	f(exitOK, "[]", "", "assets", "list", t.TempDir(), "--json")
	f(exitOK, "missing", "", "assets", "list", filepath.Join(root, "absent"))
	f(exitUsage, `unknown capability "tool"`, "", "assets", "seal", b, "--capabilities", "tool")
	f(exitUsage, "give seal, verify or list", "", "assets")
	f(exitOK, "seal DIR", "", "assets", "--help")
}
