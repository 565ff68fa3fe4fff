package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"warmpath/daemon/config"
)

// inUTF16 is ASCII text as PowerShell's ">" saves it.
func inUTF16(text string) string {
	return "\xff\xfe" + strings.Join(strings.Split(text, ""), "\x00") + "\x00"
}

// echoAdmin answers with the credentials and the body that it was sent.
func echoAdmin(t *testing.T) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = io.WriteString(w, `["`+r.Header.Get("Authorization")+`",`+string(body)+`]`)
	}))
	t.Cleanup(server.Close)
	return "--admin=" + server.URL
}

func TestTokenFileIsReadAsTheDaemonReadsIt(t *testing.T) {
	dir, admin, f := t.TempDir(), echoAdmin(t), commandChecker(t)
	source := config.Source{File: writeModelFile(t, dir, "c.yaml", "admin: {token: {file: token}}")}
	for _, content := range []string{"sk-a", "\ufeffsk-a\r\n", "# rotated in May\n\nsk-a \n", inUTF16("# ops\r\nsk-a\r\n")} {
		path := writeModelFile(t, dir, "token", content)
		f(exitOK, `"Bearer sk-a"`, "1", "explain", "--json", admin, "--admin-token-file", path)
		if c, err := source.Load(); err != nil || c.Admin.Token.Value() != "sk-a" {
			t.Errorf("the daemon doesn't read sk-a from %q: %v", content, err)
		}
	}
	f(exitFailure, "holds 2 keys", "1", "explain", admin, "--admin-token-file", writeModelFile(t, dir, "token", "sk-a\nsk-b"))
	f(exitOK, `[ "", 1 ] warmpath: `+dir+"/token holds no key", "1", "explain", "--json", admin, "--admin-token-file", writeModelFile(t, dir, "token", "# none"))
}

func TestRequestsAsWindowsSavesThem(t *testing.T) {
	model, admin, f := writeDemoModel(t, t.TempDir()), echoAdmin(t), commandChecker(t)
	const body = `{"prompt":"!","add_special_tokens":false}` + "\r\n"
	for _, content := range []string{"\ufeff" + body, inUTF16(body)} {
		f(exitOK, `{"tokens":[33]}`, content, "tokenize", "--tokenizer", model)
		f(exitOK, `"prompt": "!"`, content, "explain", "--json", admin)
		f(exitOK, `"prompt": "!"`, "", "explain", "--json", admin, writeModelFile(t, t.TempDir(), "body", content))
	}
}

// The unit runs check before each reload, so a failure here would keep a revoked key alive.
func TestCheckPassesAnEmptiedKeyFileWithANote(t *testing.T) {
	dir, f := t.TempDir(), commandChecker(t)
	writeModelFile(t, dir, "keys", "")
	file := writeModelFile(t, dir, "c.yaml", "clients: {api_keys: [{file: keys}]}")
	f(exitOK, "clients.api_keys note auth no key is left, so every client is refused", "", "check", "--no-probe", "--config", file)
	f(exitOK, `"subject": "clients.api_keys[0]", "topic": "auth", "level": "note"`, "", "check", "--no-probe", "--json", "--config", file)
}
