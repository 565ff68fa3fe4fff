package kube

import (
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"warmpath/guards/polltest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func list(ip string) string {
	return `{"metadata":{"resourceVersion":"7"},"items":[` + podJSON(`"name":"a"`, fmt.Sprintf(`"podIP":%q,`, ip)+ready) + `]}`
}

func reply(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(code)
		_, _ = io.WriteString(w, body)
	}
}

func stayOpen(w http.ResponseWriter, r *http.Request) {
	w.(http.Flusher).Flush()
	<-r.Context().Done()
}

func put(t *testing.T, dir, name, content string) string {
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(content), 0o700); err != nil {
		t.Fatal(err)
	}
	return path
}

// serve answers as scripted. It returns a folder with ca.crt, and the text of a kubeconfig that ends in its user.
func serve(t *testing.T, onList, onWatch http.HandlerFunc) (dir, kubeconfig string) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("watch") {
			onWatch(w, r)
		} else {
			onList(w, r)
		}
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	dir = t.TempDir()
	put(t, dir, "ca.crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	return dir, fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: c
contexts: [{name: c, context: {cluster: c, user: u, namespace: team}}]
clusters: [{name: c, cluster: {server: "%s/behind/proxy", certificate-authority: ca.crt}}]
users:
- name: u
  user: `, server.URL)
}

// watch returns a function that waits for the next report, as text, and one that stops the watcher.
func watch(t *testing.T, q Query) (next func() string, stop func()) {
	t.Helper()
	w, err := NewWatcher(q)
	if err != nil {
		t.Fatal(err)
	}
	// A request that was abandoned ends in its own time.
	t.Cleanup(func() { polltest.Eventually(t, "every request to end", func() bool { return len(w.sending) == 0 }) })
	ctx, cancel := context.WithCancel(context.Background())
	reports, ended := make(chan string), make(chan struct{})
	go func() {
		defer close(ended)
		w.Run(ctx, func(engines []Engine, err error) {
			text := describe(engines)
			if err != nil {
				text = "error: " + err.Error()
			}
			select {
			case reports <- text:
			case <-ctx.Done():
			}
		})
	}()
	stop = func() {
		cancel()
		select {
		case <-ended:
		case <-time.After(polltest.Patience):
			t.Error("the watcher did not stop")
		}
	}
	t.Cleanup(stop)
	return func() string {
		select {
		case text := <-reports:
			return text
		case <-time.After(polltest.Patience):
			return "no report"
		}
	}, stop
}

func TestFailuresAreNamedAndNeverAnEmptyFleet(t *testing.T) {
	t.Parallel()
	listed, pods := reply(200, list("127.0.0.1")), Query{Selector: "a", Port: 80}
	f := func(q Query, onList, onWatch http.HandlerFunc, wants ...string) {
		t.Helper()
		dir, kubeconfig := serve(t, onList, onWatch)
		q.Kubeconfig = put(t, dir, "kubeconfig", kubeconfig+"{token: t}")
		next, stop := watch(t, q)
		defer stop()
		for _, want := range wants {
			if got := next(); !strings.Contains(got, want) {
				t.Errorf("want %q, got %.300q", want, got)
			}
		}
	}
	f(pods, reply(403, `{"message":"pods is\u001b[2J\nforbidden"}`), nil, "403 pods is [2J forbidden")
	f(pods, listed, reply(403, `{"message":"cannot watch"}`), "error: watch pods at 127.0.0.1:", "403 cannot watch")
	f(pods, reply(502, "<html>"), nil, "502 Bad Gateway")
	f(pods, reply(200, "<html>"), nil, "not a whole list")
	f(pods, reply(200, list("127.0.0.1")[:60]), nil, "not a whole list")
	f(pods, reply(200, `{"status":"ok"}`), nil, "not a list")
	f(Query{InferencePool: "p"}, reply(404, "404 page not found"), nil, "doesn't serve InferencePool v1")
	f(pods, listed, reply(200, `{"type":"ERROR","object":{"code":500,"message":"storage"}}`), "127.0.0.1:80", "500 storage")
	f(pods, listed, reply(200, "{\"type\":\"SYNC\"}\n"), "127.0.0.1:80", `unknown type "SYNC"`)
	f(pods, listed, reply(200, strings.Repeat(" ", maxEventBytes+1)), "127.0.0.1:80", "an event is over 8 MiB")
}

func TestEndedWatchesAreRenewedQuietly(t *testing.T) {
	t.Parallel()
	for name, ending := range map[string]http.HandlerFunc{
		"timeout":       reply(200, `{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"8"}}}`+"\n"),
		"expired event": reply(200, `{"type":"ERROR","object":{"code":410}}`+"\n"),
		"cut": func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, `{"type":"DELETED","obj`)
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var lists atomic.Int32
			dir, kubeconfig := serve(t, func(w http.ResponseWriter, r *http.Request) {
				reply(200, list(fmt.Sprint("127.0.0.", lists.Add(1))))(w, r)
			}, func(w http.ResponseWriter, r *http.Request) {
				if lists.Load() == 1 {
					ending(w, r)
				} else {
					stayOpen(w, r)
				}
			})
			began := time.Now()
			next, _ := watch(t, Query{Kubeconfig: put(t, dir, "kubeconfig", kubeconfig+"{token: t}"), Selector: "a", Port: 80})
			got := next()
			if got == "127.0.0.1:80" {
				got = next()
			}
			if got != "127.0.0.2:80" || time.Since(began) < listSpacing {
				t.Errorf("after %s: %s", time.Since(began), got)
			}
		})
	}
}

func TestKubeconfigsAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	dir, kubeconfig := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/behind/proxy/api/v1/namespaces/team/pods" || r.Header.Get("Authorization") != "Bearer secret" {
			w.WriteHeader(http.StatusUnauthorized)
		}
		_, _ = io.WriteString(w, list("127.0.0.1"))
	}, stayOpen)
	put(t, dir, "token", "secret\n")
	put(t, dir, "plugin", `#!/bin/sh
echo '{"apiVersion":"client.authentication.k8s.io/v1","kind":"ExecCredential","status":{"token":"secret"}}'`)
	plain := kubeconfig + "{token: secret}\n"
	for _, content := range []string{
		plain,
		"\ufeff" + strings.ReplaceAll(plain, "\n", "\r\n"),
		"\xff\xfe" + strings.Join(strings.Split(plain, ""), "\x00") + "\x00",
		kubeconfig + "{tokenFile: token}",
		kubeconfig + "{exec: {apiVersion: client.authentication.k8s.io/v1, command: ./plugin, interactiveMode: IfAvailable}}",
	} {
		next, stop := watch(t, Query{Kubeconfig: put(t, dir, "kubeconfig", content), Selector: "a", Port: 80})
		if got := next(); got != "127.0.0.1:80" {
			t.Errorf("%q gave %s", content, got)
		}
		stop()
	}
	for content, want := range map[string]string{
		"":                "no current-context",
		"current-context": "kubeconfig " + dir,
		strings.Replace(plain, "current-context: c", "current-context: other", 1): "other",
		strings.Replace(plain, "ca.crt", "absent.crt", 1):                         filepath.Join(dir, "absent.crt"),
	} {
		if _, err := NewWatcher(Query{Kubeconfig: put(t, dir, "kubeconfig", content)}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v", content, err)
		}
	}
}

func TestStuckCredentialPluginDoesNotHoldUpAStop(t *testing.T) {
	t.Parallel()
	dir, kubeconfig := serve(t, stayOpen, stayOpen)
	// The plugin runs until its file is removed.
	kubeconfig += fmt.Sprintf(`{exec: {apiVersion: client.authentication.k8s.io/v1, interactiveMode: Never, command: sh,
    args: [-c, 'touch $0; while [ -e $0 ]; do sleep 0.05; done', %s/running]}}`, dir)
	_, stop := watch(t, Query{Kubeconfig: put(t, dir, "kubeconfig", kubeconfig), Selector: "a", Port: 80})
	polltest.Eventually(t, "the plugin", func() bool { _, err := os.Stat(dir + "/running"); return err == nil })
	stop()
	if err := os.Remove(dir + "/running"); err != nil {
		t.Error(err)
	}
}

func TestOutsideAPodAKubeconfigIsAskedFor(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	if _, err := NewWatcher(Query{InferencePool: "p"}); err == nil || !strings.Contains(err.Error(), "set kubeconfig") {
		t.Error(err)
	}
}
