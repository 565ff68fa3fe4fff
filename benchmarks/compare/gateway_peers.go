package compare

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"warmpath/benchmarks/compare/rig"
	"warmpath/benchmarks/replay"
	"warmpath/daemon/packaging/envoy"
)

const (
	envoyAlone = "envoy"              // round robin, with no picker
	noBodies   = "warmpath-no-bodies" // Envoy sends the picker no response bodies
	llmd       = "llm-d"              // the plugins of its Helm chart
	llmdSticky = "llm-d-sticky"       // those that it recommends for traffic that is bound by prefill
)

// GatewayPeers lists what can be compared behind Envoy.
func GatewayPeers() []string { return []string{envoyAlone, warmpath, noBodies, llmd, llmdSticky} }

func isLLMD(peer string) bool { return strings.HasPrefix(peer, llmd) }

// gateway is an Envoy and its picker, which is nil for envoyAlone.
type gateway struct {
	envoy  *envoy.Process
	picker *process
}

func (g *gateway) addr() string { return strings.TrimPrefix(g.envoy.URL, "http://") }

func (g *gateway) stop() {
	if g.envoy != nil {
		g.envoy.Kill()
	}
	if g.picker != nil {
		g.picker.stop()
	}
}

type gatewayReading struct {
	at            time.Time
	envoy, picker time.Duration
}

func (g *gateway) read() (now gatewayReading, err error) {
	now.at = time.Now()
	if now.envoy, err = CPUTime([]int{g.envoy.PID}); err == nil && g.picker != nil {
		now.picker, err = CPUTime([]int{g.picker.command.Process.Pid})
	}
	return now, err
}

// startGateway returns once a request gets through. The picker has the proxy's CPUs, and Envoy shares the load's.
func (r gatewayRun) startGateway(ctx context.Context, peer string, s site) (_ *gateway, err error) {
	g := &gateway{}
	defer func() {
		if err != nil {
			g.stop()
		}
	}()
	if s.dir, err = os.MkdirTemp(r.dir, peer); err != nil {
		return nil, err
	}
	opts := envoy.Options{Dir: s.dir, Plaintext: r.plaintext, NoHealthChecks: true, NoResponseBodies: peer == noBodies}
	if peer == envoyAlone {
		opts.Pickers, opts.Edit = s.endpoints[:1], s.withoutPicker // the picker's cluster stays, unused
	} else {
		if g.picker, err = r.startPicker(peer, s); err != nil {
			return nil, err
		}
		opts.Pickers = []string{g.picker.addr()}
	}
	if err := rig.OnCPUs(r.report.RigCPUs, func() (err error) { g.envoy, err = envoy.Start(opts); return err }); err != nil {
		return nil, err
	}
	limited, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	front := process{}
	front.port, _ = strconv.Atoi(g.addr()[strings.LastIndexByte(g.addr(), ':')+1:])
	if g.picker != nil {
		front.exited = g.picker.exited
	}
	if err := front.awaitReady(limited); err != nil {
		if g.picker != nil {
			err = fmt.Errorf("%w; its log ends: %s", err, g.picker.logTail())
		}
		return nil, err
	}
	return g, nil
}

func (r gatewayRun) startPicker(peer string, s site) (*process, error) {
	ports, err := freePorts(3)
	if err != nil {
		return nil, err
	}
	s.port, s.admin = ports[0], ports[1]
	config := filepath.Join(s.dir, "picker.yaml")
	files := map[string]string{config: fmt.Sprintf("listen: off\nadmin: {listen: %q}\npicker: {listen: %q, plaintext: %t}\nendpoints: [%s]\n",
		s.adminAddr(), s.addr(), r.plaintext, strings.Join(s.endpoints, ", "))}
	command := exec.Command(r.Warmpath, "serve", "--config", config)
	if isLLMD(peer) {
		list := filepath.Join(s.dir, "endpoints.yaml")
		files[config], files[list] = s.llmdConfig(peer, list), s.llmdEndpoints()
		// Its cheapest: no traces and no log of each request.
		command = exec.Command(r.llmd, "--config-file", config, "--pool-name", "bench", "--pool-namespace", "bench",
			"--grpc-port", strconv.Itoa(s.port), "--metrics-port", strconv.Itoa(s.admin), "--grpc-health-port", strconv.Itoa(ports[2]),
			"--secure-serving="+strconv.FormatBool(!r.plaintext), "--metrics-endpoint-auth=false", "--tracing=false", "--zap-log-level=error")
	}
	for path, content := range files {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			return nil, err
		}
	}
	return r.launch(s, command)
}

var (
	extProcFilter = regexp.MustCompile(`(?s)- name: envoy\.filters\.http\.ext_proc.*?(- name: envoy\.filters\.http\.router)`)
	routeOverride = regexp.MustCompile(`(?s)typed_per_filter_config:.*?(\n +- match:)`)
	pickedCluster = regexp.MustCompile(`(?s)type: ORIGINAL_DST.*?(connect_timeout)`)
)

// withoutPicker turns the shipped configuration into one that sends requests to the engines in turn.
func (s *site) withoutPicker(config string) string {
	var engines []string
	for _, endpoint := range s.endpoints {
		host, port, _ := net.SplitHostPort(endpoint)
		engines = append(engines, fmt.Sprintf("{endpoint: {address: {socket_address: {address: %s, port_value: %s}}}}", host, port))
	}
	config = routeOverride.ReplaceAllString(extProcFilter.ReplaceAllString(config, "$1"), "$1")
	return pickedCluster.ReplaceAllString(config,
		"type: STATIC\n      load_assignment: {cluster_name: engines, endpoints: [{lb_endpoints: ["+strings.Join(engines, ", ")+"]}]}\n      $1")
}

func (s *site) llmdEndpoints() string {
	list := "endpoints:\n"
	for i, endpoint := range s.endpoints {
		host, port, _ := net.SplitHostPort(endpoint)
		list += fmt.Sprintf("  - {name: engine-%d, address: %q, port: %q}\n", i, host, port)
	}
	return list
}

func (s *site) llmdConfig(peer, list string) string {
	plugins := "{type: queue-scorer}, {type: kv-cache-utilization-scorer}, {type: prefix-cache-scorer}"
	profile := "{pluginRef: queue-scorer, weight: 2}, {pluginRef: kv-cache-utilization-scorer, weight: 2}, {pluginRef: prefix-cache-scorer, weight: 3}"
	if peer == llmdSticky {
		// It is told the engines' true speed, and its default patience of 18 s shrinks with the trace's time.
		const prefillRate = 10_000
		speedup := cmp.Or(s.speedup, replay.DefaultSpeedup)
		plugins = fmt.Sprintf("{type: prefix-cache-affinity-filter, parameters: {peakPrefillThroughput: %d, maxTTFTPenaltyMs: %d}}, {type: token-load-scorer}",
			prefillRate*speedup, 18_000/speedup)
		profile = "{pluginRef: prefix-cache-affinity-filter}, {pluginRef: token-load-scorer}"
	}
	return fmt.Sprintf(`apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins: [{type: file-discovery, parameters: {path: %q}}, %s]
schedulingProfiles: [{name: default, plugins: [%s]}]
dataLayer: {discovery: {endpoints: {pluginRef: file-discovery}}}
`, list, plugins, profile)
}
