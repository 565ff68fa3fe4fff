package e2e

import (
	"net/http"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// inUTF16 is text as PowerShell's ">" saves it.
func inUTF16(t *testing.T, text string) string {
	t.Helper()
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(text, "\n", "\r\n"))
	if err != nil {
		t.Fatal(err)
	}
	return wide
}

func TestEmptyingAKeyFileRevokesItsKeys(t *testing.T) {
	t.Parallel()
	const yaml = "clients: {api_keys: [{file: a}, {file: b}]}"
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: yaml, Files: map[string]string{"a": "sk-a\n", "b": "sk-b\n"}})
	expect := func(a, b int) {
		t.Helper()
		for key, status := range map[string]int{"sk-a": a, "sk-b": b, "": 401} {
			want(t, d.Chat(hello, "Authorization", "Bearer "+key), status)
			want(t, d.Do(http.MethodGet, d.URL+"/v1/models", "", "X-Api-Key", key), status)
		}
		want(t, d.Chat(hello), http.StatusUnauthorized)
	}
	warnings := func(text string, count int) {
		t.Helper()
		if got := strings.Count(d.Log(), text); got != count {
			t.Errorf("%q was logged %d times, want %d:\n%s", text, got, count, d.Log())
		}
	}
	expect(200, 200)

	d.WriteFile("a", "")
	reload(t, d, yaml)
	expect(401, 200)
	warnings("admits no client", 1)
	warnings("every client is refused", 0)

	d.WriteFile("b", "# sk-b\n")
	reload(t, d, yaml)
	expect(401, 401)
	warnings("every client is refused", 1)

	d.WriteFile("a", "sk-a\n")
	reload(t, d, yaml)
	expect(200, 401)
}

func TestStartingWithoutKeysAdmitsNoClient(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: "clients: {api_keys: [{file: keys}]}", Files: map[string]string{"keys": ""}})
	want(t, d.Chat(hello), http.StatusUnauthorized)
	want(t, d.Chat(hello, "Authorization", "Bearer any"), http.StatusUnauthorized)
	if !strings.Contains(d.Log(), "every client is refused") {
		t.Errorf("no warning in:\n%s", d.Log())
	}
}

func TestEmptyingTheConfigurationKeepsItsKeys(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: "clients: {api_keys: [{file: keys}]}", Files: map[string]string{"keys": "sk-a"}})
	d.WriteFile(filepath.Base(d.ConfigFile), "")
	want(t, d.Do(http.MethodPost, d.AdminURL+"/api/reload", ""), http.StatusConflict, "now empty")
	want(t, d.Chat(hello), http.StatusUnauthorized)
}

func TestEmptyingTheAdminTokenClosesTheAdminAPI(t *testing.T) {
	t.Parallel()
	const yaml = "admin: {token: {file: token}}"
	d := daemontest.Start(t, options{
		Program: daemontest.Build(t), YAML: yaml, Files: map[string]string{"token": "sk-admin\n"}, AdminToken: "sk-admin",
	})
	d.WriteFile("token", "# revoked\n")
	reload(t, d, yaml)
	for _, header := range [][]string{nil, {"Authorization", "Bearer "}, {"Authorization", "Bearer sk-admin"}} {
		want(t, d.Do(http.MethodGet, d.AdminURL+"/api/status", "", header...), http.StatusUnauthorized, "revoked")
		want(t, d.Do(http.MethodGet, d.AdminURL+"/metrics", "", header...), http.StatusUnauthorized)
		want(t, d.Do(http.MethodPost, d.AdminURL+"/api/reload", "", header...), http.StatusUnauthorized)
	}
	want(t, d.Do(http.MethodGet, d.AdminURL+"/healthz", ""), http.StatusOK)
	if !strings.Contains(d.Log(), "the admin API refuses everyone") {
		t.Errorf("no warning in:\n%s", d.Log())
	}

	d.WriteFile("token", "sk-admin\n")
	d.Signal(syscall.SIGHUP)
	daemontest.Eventually(t, "the token to work again", func() bool { return d.Get("/api/status").Status == http.StatusOK })
}

func TestEmptyingAnEngineKeyIsRefused(t *testing.T) {
	t.Parallel()
	const yaml = "endpoint_defaults: {api_key: {file: key}}"
	s := engine.StartFor(t, engine.Options{APIKey: "sk-engine"})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: yaml, Files: map[string]string{"key": "sk-engine\n"}})
	d.WriteFile("key", "")
	if err := d.Reload(yaml); err == nil || !strings.Contains(err.Error(), "remove api_key") {
		t.Errorf("the reload gave %v", err)
	}
	want(t, d.Chat(hello, "Authorization", "Bearer sk-client"), http.StatusOK)
}

func TestCertificatesAsWindowsSavesThem(t *testing.T) {
	t.Parallel()
	id := daemontest.NewIdentity(t)
	s := engine.StartFor(t, engine.Options{})
	inner := daemontest.Start(t, options{
		Endpoints: []string{s.URL}, YAML: "tls: {cert_file: cert, key_file: key}",
		Files: map[string]string{"cert": "\ufeff" + id.Cert, "key": inUTF16(t, id.Key)},
	})
	outer := daemontest.Start(t, options{
		Endpoints: []string{"https://" + inner.Addr}, YAML: "endpoint_defaults: {tls: {ca_file: ca}}",
		Files: map[string]string{"ca": inUTF16(t, id.Cert)},
	})
	want(t, outer.Chat(hello), http.StatusOK)
}
