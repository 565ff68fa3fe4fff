package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

func TestWebPagesCannotUseTheAdminAPI(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}})
	drain := func(header ...string) daemontest.Answer {
		return d.Do(http.MethodPost, d.AdminURL+"/api/endpoints/drain", fmt.Sprintf(`{"url":%q}`, s.URL), header...)
	}
	read := func(path string, header ...string) daemontest.Answer {
		return d.Do(http.MethodGet, d.AdminURL+path, "", header...)
	}
	want(t, drain("Origin", "http://page.example"), http.StatusForbidden)
	want(t, drain("Origin", "null"), http.StatusForbidden)
	want(t, drain("Origin", "http://localhost:3000"), http.StatusForbidden)
	want(t, drain("Content-Type", "text/plain"), http.StatusUnsupportedMediaType, "application/json")
	want(t, drain("Content-Type", "application/x-www-form-urlencoded"), http.StatusUnsupportedMediaType)
	want(t, d.Do(http.MethodPost, d.AdminURL+"/api/reload", "", "Sec-Fetch-Site", "cross-site"), http.StatusForbidden)
	want(t, read("/debug/pprof/heap", "Sec-Fetch-Site", "cross-site"), http.StatusForbidden)
	preflight := d.Do(http.MethodOptions, d.AdminURL+"/api/endpoints", "", "Origin", "http://page.example", "Access-Control-Request-Method", "POST")
	if want(t, preflight, http.StatusForbidden).Header.Get("Access-Control-Allow-Origin") != "" {
		t.Error("a preflight was granted")
	}
	// A page whose name has been pointed at this machine.
	for _, host := range []string{"page.example:9190", "localhost.page.example", "127.0.0.1.page.example"} {
		want(t, drain("Host", host), http.StatusForbidden)
		want(t, read("/api/status", "Host", host, "Sec-Fetch-Site", "same-origin"), http.StatusForbidden)
		want(t, read("/metrics", "Host", host), http.StatusForbidden)
	}
	if state := d.Endpoint(s.URL).State; state != api.StateHealthy {
		t.Fatalf("the endpoint is %s", state)
	}

	want(t, read("/api/status", "Sec-Fetch-Site", "same-origin"), http.StatusOK)
	for _, host := range []string{"localhost", "LOCALHOST:9190", "127.0.0.1", "[::1]:9190", "[::1]"} {
		want(t, drain("Host", host, "Content-Type", "application/json; charset=utf-8"), http.StatusOK)
	}
}

func TestAdminToken(t *testing.T) {
	t.Parallel()
	credentials := t.TempDir()
	d := daemontest.Start(t, options{Env: map[string]string{"CREDENTIALS_DIRECTORY": credentials}, AdminToken: "sk-admin"})
	writeFile(t, credentials, "admin", "sk-admin\n")
	reload(t, d, "admin: {token: {credential: admin}}")
	for _, path := range []string{"/api/endpoints", "/metrics", "/debug/pprof/"} {
		for offered, status := range map[string]int{"": 401, "Bearer sk-admi": 401, "Basic sk-admin": 401, "Bearer sk-admin": 200} {
			want(t, d.Do(http.MethodGet, d.AdminURL+path, "", "Authorization", offered, "Host", "node1.example"), status)
		}
	}
	want(t, change(d, "/drain", "127.0.0.1"), http.StatusUnauthorized)
	want(t, d.Do(http.MethodGet, d.AdminURL+"/healthz", ""), http.StatusOK)
}

func TestTLSOnTheAdminListener(t *testing.T) {
	t.Parallel()
	id := daemontest.NewIdentity(t)
	d := daemontest.Start(t, options{
		YAML: "admin: {tls: {cert_file: cert, key_file: key}}", Files: map[string]string{"cert": id.Cert, "key": id.Key}, NoWait: true,
	})
	d.AdminURL = "https://" + d.AdminAddr
	d.Client.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: id.Roots}}
	want(t, d.Get("/api/status"), http.StatusOK, `"policy"`)
}

func TestClientKeysFollowTheirFile(t *testing.T) {
	t.Parallel()
	const yaml = "clients: {api_keys: [{file: keys}]}"
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: yaml, Files: map[string]string{"keys": "sk-old\r\nsk-kept\r\n"}})
	expect := func(statuses map[string]int) {
		t.Helper()
		for key, status := range statuses {
			want(t, d.Chat(hello, "Authorization", "Bearer "+key), status)
		}
	}
	expect(map[string]int{"": 401, "sk-old": 200, "sk-kept": 200, "sk-new": 401})
	d.WriteFile("keys", "sk-kept\nsk-new\n")
	reload(t, d, yaml)
	expect(map[string]int{"sk-old": 401, "sk-kept": 200, "sk-new": 200})
}

func TestTLSToClientsWithARenewedCertificate(t *testing.T) {
	daemontest.BothPaths(t, func(t *testing.T, fastPath string) {
		t.Parallel()
		s, old, renewed := engine.StartFor(t, engine.Options{}), daemontest.NewIdentity(t), daemontest.NewIdentity(t)
		d := daemontest.Start(t, options{
			Endpoints: []string{s.URL}, FastPath: fastPath, YAML: "tls: {cert_file: cert, key_file: key}",
			Files: map[string]string{"cert": old.Cert, "key": old.Key},
		})
		trusts := func(id daemontest.Identity) bool {
			client := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: id.Roots}, DisableKeepAlives: true}}
			body := strings.NewReader(chat{Turns: hello.Turns, MaxTokens: 4, Stream: true}.JSON())
			return daemontest.Read(client.Post("https://"+d.Addr+daemontest.ChatPath, "application/json", body)).Text() == engine.Reply("Hello", 4) //nolint:bodyclose // Read closes it.
		}
		d.WriteFile("cert", renewed.Cert)
		eventually(t, "the half-written pair to be passed over", func() bool {
			if !trusts(old) {
				t.Fatal("the old certificate is gone before the new one is whole")
			}
			return strings.Contains(d.Log(), "certificate not reloaded")
		})
		d.WriteFile("key", renewed.Key)
		eventually(t, "the new certificate", func() bool { return trusts(renewed) })
		if d.Chat(hello).Status == http.StatusOK {
			t.Error("plain HTTP is served too")
		}
	})
}

func TestMutualTLSToEngines(t *testing.T) {
	t.Parallel()
	server, client, stranger := daemontest.NewIdentity(t), daemontest.NewIdentity(t), daemontest.NewIdentity(t)
	s := httptest.NewUnstartedServer(engine.New(engine.Options{Timing: engine.Fast()}))
	s.TLS = &tls.Config{Certificates: []tls.Certificate{server.Pair}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: client.Roots}
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.StartTLS()
	t.Cleanup(s.Close)
	const settings = "endpoint_defaults: {tls: {ca_file: ca, cert_file: cert, key_file: key%s}}"
	d := daemontest.Start(t, options{
		Endpoints: []string{s.URL}, NoWait: true, YAML: fmt.Sprintf(settings, ""),
		Files: map[string]string{"ca": stranger.Cert, "cert": client.Cert, "key": client.Key},
	})
	because := func(reason string) {
		t.Helper()
		eventually(t, reason, func() bool { return strings.Contains(d.Endpoint(s.URL).Reason, reason) })
	}
	because("unknown authority")
	d.WriteFile("ca", server.Cert)
	d.WaitHealthy()
	if got := want(t, d.Chat(chat{Turns: hello.Turns, MaxTokens: 4, Stream: true}), http.StatusOK).Text(); got != engine.Reply("Hello", 4) {
		t.Errorf("got %q", got)
	}
	reload(t, d, fmt.Sprintf(settings, ", server_name: other.example"))
	because("other.example")
}
