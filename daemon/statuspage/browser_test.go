//go:build ops

package statuspage

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"warmpath/guards/polltest"
)

// browser is headless Chromium, driven over WebDriver.
type browser struct {
	t   *testing.T
	url string
}

func startBrowser(t *testing.T) *browser {
	chromium, err := exec.LookPath("chromium")
	if err != nil {
		t.Fatal("chromium is missing (Debian: apt install chromium chromium-driver)")
	}
	profile := t.TempDir()
	driver := exec.Command("chromedriver", "--port=0")
	driver.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	output, _ := driver.StdoutPipe()
	if err := driver.Start(); err != nil {
		t.Fatalf("%v (Debian: apt install chromium-driver)", err)
	}
	t.Cleanup(func() {
		_ = syscall.Kill(-driver.Process.Pid, syscall.SIGKILL)
		_ = driver.Wait()
	})
	b := &browser{t: t}
	for lines, started := bufio.NewScanner(output), regexp.MustCompile(`successfully on port (\d+)`); b.url == "" && lines.Scan(); {
		if port := started.FindStringSubmatch(lines.Text()); port != nil {
			b.url = "http://127.0.0.1:" + port[1] + "/session"
		}
	}
	args := strings.Fields("--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --hide-scrollbars")
	args = append(args, "--user-data-dir="+profile, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	var session struct{ SessionID string }
	b.call(http.MethodPost, "", object{"capabilities": object{"alwaysMatch": object{
		"goog:chromeOptions": object{"binary": chromium, "args": args},
		"goog:loggingPrefs":  object{"browser": "ALL"},
	}}}, &session)
	b.url += "/" + session.SessionID
	t.Cleanup(func() { b.call(http.MethodDelete, "", object{}, nil) })
	return b
}

type object = map[string]any

func (b *browser) call(method, path string, body object, value any) {
	b.t.Helper()
	encoded, _ := json.Marshal(body)
	request, _ := http.NewRequest(method, b.url+path, bytes.NewReader(encoded))
	response, err := (&http.Client{Timeout: 2 * time.Minute}).Do(request)
	if err != nil {
		b.t.Fatal(err)
	}
	defer response.Body.Close()
	answer, _ := io.ReadAll(response.Body)
	if err := json.Unmarshal(answer, &struct{ Value any }{value}); err != nil || response.StatusCode != http.StatusOK {
		b.t.Fatalf("%s: %s (%v)", path, answer, err)
	}
}

func (b *browser) open(url string) { b.call(http.MethodPost, "/url", object{"url": url}, nil) }

func (b *browser) evaluate(expression string) (text string) {
	b.t.Helper()
	b.call(http.MethodPost, "/execute/sync", object{"script": "return String(" + expression + ")", "args": []any{}}, &text)
	return text
}

// act clicks an element, or types into it.
func (b *browser) act(selector, action, text string) {
	b.t.Helper()
	var element map[string]string
	b.call(http.MethodPost, "/element", object{"using": "css selector", "value": selector}, &element)
	for _, id := range element {
		b.call(http.MethodPost, "/element/"+id+"/"+action, object{"text": text}, nil)
	}
}

// await waits until the visible text has all of wants.
func (b *browser) await(wants ...string) {
	b.t.Helper()
	for _, want := range wants {
		var text string
		if !polltest.Within(time.Minute, func() bool {
			text = b.evaluate("document.body.innerText")
			return strings.Contains(text, want)
		}) {
			b.t.Fatalf("the page never showed %q:\n%s", want, text)
		}
	}
}

// complaints returns the console's errors, those of the content security policy among them.
func (b *browser) complaints() (messages []string) {
	var entries []struct{ Level, Message string }
	b.call(http.MethodPost, "/se/log", object{"type": "browser"}, &entries)
	for _, entry := range entries {
		if entry.Level == "SEVERE" {
			messages = append(messages, entry.Message)
		}
	}
	return messages
}
