//go:build real

package real

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

const (
	toolCalls          = 3
	codexConversations = 12
	codexKey           = "dummy"
)

func TestCodex(t *testing.T) {
	if !inLoopbackNamespace(t) {
		return
	}
	engines := []string{scriptedAgentEngine(t), scriptedAgentEngine(t), scriptedAgentEngine(t)}
	d := daemontest.Start(t, daemontest.Options{YAML: "log: {access_file: access.log}", Endpoints: engines, FastPath: "off"})
	home, project := t.TempDir(), t.TempDir()

	conversations := map[string]int{}
	for range codexConversations {
		session := runCodex(t, d, home, project)
		var turns []loggedTurn
		daemontest.Eventually(t, "the conversation in the access log", func() bool {
			turns = loggedTurns(t, d, session)
			return len(turns) > toolCalls
		})
		for i, turn := range turns {
			// A follow-up adds a few dozen tokens to several thousand.
			if turn.Status != http.StatusOK || turn.Endpoint != turns[0].Endpoint || i > 0 && turn.Predicted < turn.Prompt*9/10 {
				t.Errorf("turn %d was %+v, after %+v", i, turn, turns[0])
			}
		}
		conversations[turns[0].Endpoint]++
	}
	t.Logf("conversations by engine: %v", conversations)
	for _, url := range engines {
		if n := conversations[url]; n == 0 || n > codexConversations*2/3 {
			t.Errorf("%s had %d of the conversations, which all open alike", url, n)
		}
	}
	// On any status but 426, Codex tries its WebSocket seven times.
	attempts, all := d.Metric("warmpath_requests_total", `status="426"`), d.Metric("warmpath_requests_total", `route="responses"`)
	if attempts != codexConversations || all != attempts+codexConversations*(toolCalls+1) {
		t.Errorf("%d conversations made %v requests, of which %v got 426", codexConversations, all, attempts)
	}
}

// inLoopbackNamespace runs the test again in a network namespace of its own, and reports whether
// this is that run. Codex then has no way to reach its makers.
func inLoopbackNamespace(t *testing.T) bool {
	const marker = "WARMPATH_IN_NAMESPACE"
	if os.Getenv(marker) != "" {
		interfaces, err := net.Interfaces()
		if err != nil || slices.ContainsFunc(interfaces, func(i net.Interface) bool { return i.Flags&net.FlagUp != 0 }) {
			t.Fatalf("the namespace is not new: %v, %v", interfaces, err)
		}
		run(t, nil, "ip", "link", "set", "lo", "up")
		return true
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), marker+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	output, err := cmd.CombinedOutput()
	t.Logf("in the namespace:\n%s", output)
	if err != nil {
		t.Errorf("the run in a user and network namespace failed: %v", err)
	}
	return false
}

var codexSession = regexp.MustCompile(`session id: (\S+)`)

// runCodex holds one conversation, and returns the id that Codex gave it.
func runCodex(t *testing.T, d *daemontest.Daemon, home, project string) (session string) {
	t.Helper()
	programs, _ := filepath.Glob(installed(t, "WARMPATH_CODEX") + "/node_modules/@openai/codex-linux-*/vendor/*/bin/codex")
	if len(programs) != 1 {
		t.Fatalf("want one Codex program, found %v", programs)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*daemontest.Patience)
	defer cancel()
	cmd := command(ctx, nil, programs[0], "exec", "--skip-git-repo-check", "--cd", project, "--model", "demo",
		"--config", fmt.Sprintf("openai_base_url=%q", d.URL+"/v1"), "--config", "analytics.enabled=false", "Work out some squares.")
	cmd.Env = []string{"HOME=" + home, "PATH=/usr/bin:/bin", "CODEX_API_KEY=" + codexKey}
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	answer, err := cmd.Output()
	match := codexSession.FindStringSubmatch(stderr.String())
	// Only a shell can have made these numbers.
	if err != nil || match == nil || strings.TrimSpace(string(answer)) != "square=121 square=144 square=169" {
		t.Fatalf("Codex answered %q (%v):\n%s", answer, err, tail(stderr.String()))
	}
	return match[1]
}

type loggedTurn struct {
	Conversation, Endpoint string
	Status                 int
	Prompt                 int `json:"prompt_tokens"`
	Predicted              int `json:"predicted_cached_tokens"`
}

func loggedTurns(t *testing.T, d *daemontest.Daemon, session string) (turns []loggedTurn) {
	log, err := os.ReadFile(filepath.Join(d.Dir, "access.log"))
	if err != nil {
		t.Fatal(err)
	}
	for line := range bytes.Lines(log) {
		var turn loggedTurn
		if json.Unmarshal(line, &turn) == nil && turn.Conversation == session {
			turns = append(turns, turn)
		}
	}
	return turns
}

var square = regexp.MustCompile(`square=\d+`)

// scriptedAgentEngine has the simulator's probes, and a model that asks for a few commands and then
// repeats what they printed.
func scriptedAgentEngine(t *testing.T) (url string) {
	type object = map[string]any
	simulated := engine.New(engine.Options{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/v1/responses" {
			simulated.ServeHTTP(w, r)
			return
		}
		var request struct {
			Input []struct{ Type, Output string }
		}
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil || r.Header.Get("Authorization") != "Bearer "+codexKey {
			t.Errorf("the engine got %s with a wrong key or body: %v", r.Method, err)
		}
		var printed []string
		for _, item := range request.Input {
			if item.Type == "function_call_output" {
				printed = append(printed, square.FindString(item.Output))
			}
		}
		id := strings.ToLower(rand.Text())
		item := object{"type": "message", "id": "msg_" + id, "role": "assistant", "content": []object{{"type": "output_text", "text": strings.Join(printed, " ")}}}
		if n := len(printed); n < toolCalls {
			item = object{"type": "function_call", "id": "fc_" + id, "call_id": "call_" + id, "status": "completed", "name": "exec_command",
				"arguments": fmt.Sprintf(`{"cmd":"echo square=$((%d*%[1]d))"}`, 11+n)}
		}
		w.Header().Set("Content-Type", "text/event-stream")
		for _, event := range []object{
			{"type": "response.created", "response": object{"id": "resp_" + id}},
			{"type": "response.output_item.done", "item": item},
			{"type": "response.completed", "response": object{"id": "resp_" + id}},
		} {
			data, _ := json.Marshal(event)
			fmt.Fprintf(w, "event: %s\ndata: %s\n\n", event["type"], data)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}
