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
	"warmpath/daemon/daemontest"
)

func frontWithTLS(t *testing.T, id daemontest.Identity, fastPath, yaml string, endpoints ...string) *balancer {
	t.Helper()
	d := daemontest.Start(t, daemontest.Options{YAML: "tls: {cert_file: cert.pem, key_file: key.pem}\n" + yaml,
		Files: map[string]string{"cert.pem": id.Cert, "key.pem": id.Key}, Endpoints: endpoints, FastPath: fastPath})
	d.URL = "https://" + d.Addr
	d.Client.CloseIdleConnections()
	d.Client = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: id.Roots}}}
	return d
}

func TestTLSToClients(t *testing.T) {
	t.Parallel()
	daemontest.BothPaths(t, func(t *testing.T, fastPath string) {
		e := startEngine(t, engine.Options{})
		d := frontWithTLS(t, daemontest.NewIdentity(t), fastPath, "", e.URL)
		mustChat(t, d, say("hi"))
		mustChat(t, d, streamed(say(strings.Repeat("long ", 100_000))))
		conn := openRealtime(t, d, "")
		wantEcho(t, conn, 100_000)
		_ = conn.CloseNow()

		lift := e.Inject(engine.Fault{Cut: true, AfterTokens: 2})
		if a := d.Chat(streamed(say("hi"))); a.Err == nil {
			t.Errorf("a cut stream looks whole: %s", show(a))
		}
		lift()

		e.Inject(engine.Fault{Hang: true})
		before := e.Count()
		request := begin(t, d, chatPath, say("hi").JSON())
		eventually(t, "the request", func() bool { return e.Count() > before })
		request.leave()
		eventually(t, "the engine to see the client go", func() bool { return e.Last().Aborted })

		if a := dial(t, d).send(post(say("in the clear").JSON())).answer(); a.Status == 200 || isTimeout(a.Err) || e.Count() != before+1 {
			t.Errorf("plain HTTP on the TLS port got %s", show(a))
		}
	})
}

func TestStalledHandshakeTimesOut(t *testing.T) {
	t.Parallel()
	d := frontWithTLS(t, daemontest.NewIdentity(t), "off", "limits: {head_timeout: 200ms}")
	silent, halfway := dial(t, d), dial(t, d).send("\x16\x03\x01\x02\x00\x01")
	for _, client := range []*wire{silent, halfway} {
		if _, err := io.ReadAll(client); isTimeout(err) {
			t.Error("the connection stayed open")
		}
	}
}

func TestRenewedCertificateIsServedWithoutCuttingStreams(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := frontWithTLS(t, daemontest.NewIdentity(t), "off", "", e.URL)
	lift := e.Inject(engine.Fault{Stall: true, AfterTokens: 2})
	c := streamed(say("hi"))
	request := begin(t, d, chatPath, c.JSON())
	waitLoad(t, d, e.URL, 1)

	renewed := daemontest.NewIdentity(t)
	d.WriteFile("cert.pem", renewed.Cert)
	d.WriteFile("key.pem", renewed.Key)
	eventually(t, "the renewed certificate", func() bool {
		conn, err := tls.Dial("tcp", d.Addr, &tls.Config{RootCAs: renewed.Roots})
		return err == nil && conn.Close() == nil
	})
	lift()
	wantReply(t, request.wait(), c)
}

func TestTLSToEngines(t *testing.T) {
	t.Parallel()
	ours, theirs, stranger := daemontest.NewIdentity(t), daemontest.NewIdentity(t), daemontest.NewIdentity(t)
	e := engine.New(engine.Options{Timing: engine.Fast()})
	server := httptest.NewUnstartedServer(e)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{theirs.Pair}, ClientCAs: ours.Roots, ClientAuth: tls.RequireAndVerifyClientCert}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)

	d := daemontest.Start(t, daemontest.Options{NoWait: true,
		YAML:  fmt.Sprintf("endpoints: [{url: %s, tls: {ca_file: ca.pem, cert_file: cert.pem, key_file: key.pem}}]", server.URL),
		Files: map[string]string{"ca.pem": stranger.Cert, "cert.pem": ours.Cert, "key.pem": ours.Key}})
	d.WaitState(server.URL, "unhealthy")
	wantRefusal(t, d.Chat(say("hi")), 503)
	if reason := d.Endpoint(server.URL).Reason; !strings.Contains(reason, "certificate") || e.Count() != 0 {
		t.Errorf("an engine that isn't trusted got %d requests, and is down because %q", e.Count(), reason)
	}

	d.WriteFile("ca.pem", theirs.Cert)
	d.WaitState(server.URL, "healthy")
	mustChat(t, d, say(strings.Repeat("long ", 100_000)))
	mustChat(t, d, streamed(say("hi")))
	conn := openRealtime(t, d, "")
	wantEcho(t, conn, 100_000)
	_ = conn.CloseNow()

	server.CloseClientConnections()
	mustChat(t, d, say("over a new connection"))
	e.Inject(engine.Fault{Cut: true, AfterTokens: 2})
	if a := d.Chat(streamed(say("hi"))); a.Err == nil {
		t.Errorf("a cut stream looks whole: %s", show(a))
	}
}
