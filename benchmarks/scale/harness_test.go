package scale

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"warmpath/benchmarks/compare"
	"warmpath/daemon/daemontest"
)

// mockOptions describe a mock engine. The zero value is an idle vLLM that serves the model demo.
type mockOptions struct {
	// Models and Metrics are the bodies of /v1/models and /metrics.
	Models, Metrics []byte
	// Chat serves chat completions. The default answers at once.
	Chat http.HandlerFunc
}

// mock is an engine that answers from prepared bodies, so that hundreds fit beside the daemon.
type mock struct {
	URL    string
	socket *os.File
	server *http.Server
}

// reserveMocks returns n mocks whose ports refuse connections until start.
func reserveMocks(b *testing.B, n int, opts mockOptions) []*mock {
	b.Helper()
	handler := opts.handler()
	mocks := make([]*mock, n)
	for i := range mocks {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		must(b, err)
		m := &mock{socket: os.NewFile(uintptr(fd), "mock"), server: &http.Server{Handler: handler}}
		b.Cleanup(func() {
			m.server.Close()
			m.socket.Close()
		})
		must(b, unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
		bound, err := unix.Getsockname(fd)
		must(b, err)
		m.URL = fmt.Sprintf("http://127.0.0.1:%d", bound.(*unix.SockaddrInet4).Port)
		mocks[i] = m
	}
	return mocks
}

func (m *mock) start(b *testing.B) {
	b.Helper()
	must(b, unix.Listen(int(m.socket.Fd()), unix.SOMAXCONN))
	listener, err := net.FileListener(m.socket)
	must(b, err)
	go func() { _ = m.server.Serve(listener) }() // It ends at the cleanup's Close.
}

// startMocks returns n mocks that are serving.
func startMocks(b *testing.B, n int, opts mockOptions) []*mock {
	b.Helper()
	mocks := reserveMocks(b, n, opts)
	for _, m := range mocks {
		m.start(b)
	}
	return mocks
}

func (o mockOptions) handler() http.Handler {
	if o.Models == nil {
		o.Models = modelList(0)
	}
	if o.Metrics == nil {
		o.Metrics = metricsPage(0)
	}
	if o.Chat == nil {
		o.Chat = serve("application/json", []byte(`{"choices":[{"index":0,"message":{"role":"assistant","content":"ok"},"finish_reason":"stop"}]}`))
	}
	mux := http.NewServeMux()
	mux.Handle("GET /health", serve("text/plain", nil))
	mux.Handle("GET /v1/models", serve("application/json", o.Models))
	mux.Handle("GET /metrics", serve("text/plain; version=0.0.4", o.Metrics))
	mux.Handle("POST "+daemontest.ChatPath, o.Chat)
	return mux
}

func serve(contentType string, body []byte) http.HandlerFunc {
	length := fmt.Sprint(len(body))
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", contentType)
		w.Header().Set("Content-Length", length)
		_, _ = w.Write(body) // The daemon may have stopped.
	}
}

// endpointsYAML is the configuration's endpoints key for the mocks. More entries may follow it.
func endpointsYAML(mocks []*mock) string {
	var yaml strings.Builder
	yaml.WriteString("endpoints:\n")
	for _, m := range mocks {
		fmt.Fprintf(&yaml, "  - %s\n", m.URL)
	}
	return yaml.String()
}

// balancer is the daemon under measurement, in a process of its own.
type balancer struct {
	*daemontest.Daemon
	b   *testing.B
	pid int
}

// startBalancer runs the daemon with a configuration. Probes keep the product's defaults unless it sets them.
// It doesn't wait for the engines; see awaitHealthy.
func startBalancer(b *testing.B, yaml string, files map[string]string) *balancer {
	b.Helper()
	if !strings.Contains("\n"+yaml, "\nprobes:") {
		yaml += "\nprobes: {}\n"
	}
	d := daemontest.Start(b, daemontest.Options{YAML: yaml, Files: files, Program: daemontest.Build(b), FastPath: "off", NoWait: true})
	return &balancer{Daemon: d, b: b, pid: d.PID()}
}

// cpu is the CPU time that the daemon has used so far.
func (d *balancer) cpu() time.Duration {
	d.b.Helper()
	used, err := compare.CPUTime([]int{d.pid})
	must(d.b, err)
	return used
}

// awaitHealthy waits until n engines have become healthy. It reads the log, which costs the daemon nothing.
func (d *balancer) awaitHealthy(n int) {
	d.b.Helper()
	deadline := time.Now().Add(5 * time.Minute)
	for strings.Count(d.Log(), "endpoint is healthy") < n {
		if time.Now().After(deadline) {
			d.b.Fatalf("fewer than %d engines became healthy", n)
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// atMost reports a figure, and fails the benchmark if it is over its target.
func atMost(b *testing.B, figure, target float64, unit string) {
	b.Helper()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(figure, unit)
	if figure > target {
		b.Errorf("%.3g %s, where the target is at most %g", figure, unit, target)
	}
}

func must(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}
