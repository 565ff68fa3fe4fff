//go:build real

package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
	"warmpath/daemon/discovery/etcdtest"
	"warmpath/daemon/discovery/kubetest"
	"warmpath/daemon/packaging/envoy"
)

// With this tag, every test that has a gateway has a real Envoy with the shipped configuration, and pods come from a real
// API server.
func init() {
	startCluster = kubetest.Start
	startGateway = func(t *testing.T, picker string, cheap bool) gateway {
		process := startEnvoy(t, envoy.Options{Pickers: []string{picker}, NoResponseBodies: cheap, Edit: withSubsetHeader})
		return gateway{process.URL, process.Kill}
	}
}

func startEnvoy(t *testing.T, opts envoy.Options) *envoy.Process {
	t.Helper()
	opts.Dir = t.TempDir()
	process, err := envoy.Start(opts)
	must(t, err)
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() {
			t.Logf("Envoy's log:\n%.8000s", process.Log())
		}
	})
	return process
}

// withSubsetHeader plays the part of a gateway that gives subset hints.
func withSubsetHeader(yaml string) string {
	return strings.Replace(yaml, "http_filters:\n", `http_filters:
                  - name: envoy.filters.http.header_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
                      request_rules:
                        - header: `+subsetHeader+`
                          on_header_present: {metadata_namespace: envoy.lb.subset_hint, key: x-gateway-destination-endpoint-subset}
`, 1)
}

// replacing returns an edit of Envoy's configuration, which fails the test if it changes nothing.
func replacing(t *testing.T, pattern, with string) func(string) string {
	return func(yaml string) string {
		edited := regexp.MustCompile(pattern).ReplaceAllLiteralString(yaml, with)
		if edited == yaml {
			t.Errorf("Envoy's configuration has nothing like %s", pattern)
		}
		return edited
	}
}

// behindEnvoy is behindGateway for an Envoy that differs from the shipped one.
func behindEnvoy(t *testing.T, d *balancer, opts envoy.Options) {
	t.Helper()
	opts.Pickers = []string{d.Status().Picker.Listen}
	d.URL = startEnvoy(t, opts).URL
}

func TestPickerBehindAnEnvoyThatRoutesByTheHeader(t *testing.T) {
	t.Parallel()
	e, outsider := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := front(t, "picker: {listen: 127.0.0.1:0, plaintext: true}", e.URL)
	behindEnvoy(t, d, envoy.Options{Plaintext: true, Edit: replacing(t, `metadata_key: .*`, "{use_http_header: true, http_header_name: x-gateway-destination-endpoint}")})
	id, _ := respond(t, d, "demo", "Hello", "", false)
	wantFrom(t, d.Chat(hello, destinationHeader, outsider.Addr), e)
	wantFrom(t, d.Do(http.MethodGet, d.URL+"/v1/responses/"+id, "", destinationHeader, outsider.Addr), e)
	wantStatus(t, d.Do(http.MethodGet, d.URL+"/metrics", "", destinationHeader, outsider.Addr), http.StatusNotFound)
	d.Stop()
	wantStatus(t, d.Chat(hello, destinationHeader, outsider.Addr), http.StatusServiceUnavailable)
	if wantUntouched(t, outsider); outsider.Connections() != 0 {
		t.Error("Envoy connected to the client's destination")
	}
}

func TestPickerBehindAnEnvoyThatStreamsResponses(t *testing.T) {
	t.Parallel()
	d := front(t, picking, startEngine(t, engine.Options{}).URL)
	behindEnvoy(t, d, envoy.Options{Edit: replacing(t, `response_body_mode: \w+`, "response_body_mode: STREAMED")})
	wantSticky(t, d, 2)
	if seen := d.Metric("warmpath_ttft_seconds_count"); seen != 3 {
		t.Errorf("%v of 3 first tokens were seen", seen)
	}
}

func TestPickerTellsAnEnvoyThatBuffersRequests(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, picking, e.URL)
	behindEnvoy(t, d, envoy.Options{Edit: replacing(t, `request_body_mode: \w+`, "request_body_mode: BUFFERED")})
	wantRefusal(t, d.Chat(hello), http.StatusInternalServerError, "request_body_mode must be FULL_DUPLEX_STREAMED")
	wantUntouched(t, e)
}

func TestPickerCarriesAWebSocket(t *testing.T) {
	inBothModes(t, func(t *testing.T, cheap bool) {
		text, voice := startEngine(t, engine.Options{}), startEngine(t, engine.Options{Models: []string{"voice"}})
		d := front(t, picking+"aliases: {speaker: voice}", text.URL, voice.URL)
		behindGateway(t, d, cheap)
		conn := openRealtime(t, d, "?model=speaker")
		for _, size := range []int{1, 70_000, 2 << 20} {
			wantEcho(t, conn, size)
		}
		waitLoad(t, d, voice.URL, 1)
		must(t, conn.Close(websocket.StatusNormalClosure, ""))
		waitLoad(t, d, voice.URL, 0)
		if uri := voice.Last().URI; uri != "/v1/realtime?model=voice" {
			t.Errorf("the engine was asked for %s", uri)
		}
		wantBlameless(t, d, voice.URL)
	})
}

func TestPickerCarriesLargeBodiesBothWays(t *testing.T) {
	t.Parallel()
	d := frontPicker(t, "", startEngine(t, engine.Options{MaxModelLen: 1 << 24}).URL)
	c := streamed(say(strings.Repeat("Eight megabytes of prompt. ", 310_000)))
	c.MaxTokens = 5000
	mustChat(t, d, c)
}

// ownPort is a free port on an address of its own, which a restarted picker can take again.
func ownPort(t *testing.T) string {
	listener, err := net.Listen("tcp", ownAddress())
	must(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

func TestPickersAreRestartedInTurnUnderLoad(t *testing.T) {
	t.Parallel()
	_, fleet := startFleet(t, 3, engine.Options{})
	addresses := []string{ownPort(t), ownPort(t)}
	var pickers []*balancer
	for _, address := range addresses {
		pickers = append(pickers, daemontest.Start(t, options{Program: daemontest.Build(t), Endpoints: fleet, YAML: fmt.Sprintf("listen: off\npicker: {listen: %q}", address)}))
	}
	clients := &balancer{URL: startEnvoy(t, envoy.Options{Pickers: addresses, Threads: 2}).URL, Client: &http.Client{Transport: &http.Transport{}}}
	stop := keepBusy(t, clients)
	for _, d := range pickers {
		awaitTraffic(t, d, 20)
		d.Shutdown()
		d.Restart()
		awaitTraffic(t, d, 20)
	}
	stop()
}

func TestPickerThatIsKilledCutsVisiblyAndComesBack(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := daemontest.Start(t, options{Program: daemontest.Build(t), Endpoints: urls(e), YAML: fmt.Sprintf("listen: off\npicker: {listen: %q}", ownPort(t))})
	g := behindGateway(t, d, false)
	lift := e.Inject(engine.Fault{AfterTokens: 2, Stall: true})
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	response, err := d.Open(ctx, http.MethodPost, d.URL+chatPath, streamed(hello).JSON()) //nolint:bodyclose // Read closes it.
	must(t, err)
	d.Kill()
	if cut := daemontest.Read(response, nil); cut.Err == nil || ctx.Err() != nil {
		t.Errorf("got %s, want a cut", show(cut))
	}
	eventually(t, "the engine to be told", func() bool { return e.Inflight() == 0 })
	wantStatus(t, d.Chat(hello), http.StatusServiceUnavailable)
	lift()
	d.Restart()
	d.URL = g.url
	mustChat(t, d, hello)
}

func TestPickersThatArePeersScheduleAsOne(t *testing.T) {
	t.Parallel()
	engines, fleet := startFleet(t, 3, engine.Options{})
	opts := options{Endpoints: fleet, Files: map[string]string{"token": "shared"}, YAML: "listen: off\n" + picking + fmt.Sprintf(`
discovery: {etcd: {endpoints: [%q]}}
peers: {listen: 127.0.0.1:0, budget: 1s, token: {file: token}}`, etcdtest.Start(t).URL)}
	var nodes []*balancer
	for range 2 {
		nodes = append(nodes, daemontest.Start(t, opts))
		daemontest.WaitLeader(t, nodes...)
	}
	for _, d := range nodes {
		behindGateway(t, d, false)
	}
	// A subset forces each conversation onto an engine, which the other picker must then know of.
	for n := range 6 {
		wantFrom(t, nodes[n%2].Chat(unique(n), subsetHeader, engines[n%3].Addr), engines[n%3])
		next := nodes[1-n%2].Chat(unique(n))
		if wantFrom(t, next, engines[n%3]); !strings.Contains(next.Header.Get("X-Warmpath-Route"), "affinity=text") {
			t.Errorf("conversation %d was placed by %s", n, next.Header.Get("X-Warmpath-Route"))
		}
	}
	daemontest.WaitNoCounts(t, nodes...)
}
