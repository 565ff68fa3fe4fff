package compare

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"warmpath/benchmarks/compare/rig"
	"warmpath/benchmarks/engine/publish"
	"warmpath/benchmarks/replay"
)

// Peers, in the order of the tables.
const (
	direct     = "direct" // no proxy: what the others' added cost is counted from
	warmpath   = "warmpath"
	kernel     = "warmpath-kernel"
	baseline   = "warmpath-baseline" // another build, for tuning
	haproxy    = "haproxy"
	nginx      = "nginx"
	vllmRouter = "vllm-router"
	kvAware    = "vllm-router-kv" // its kv_aware policy, which needs engines that publish KV events
	smg        = "smg"
)

// Peers lists what can be compared.
func Peers() []string {
	return []string{warmpath, kernel, baseline, haproxy, nginx, vllmRouter, kvAware, smg}
}

func isOurs(peer string) bool { return strings.HasPrefix(peer, warmpath) }

// site is where and how one peer runs. Every address is on loopback.
type site struct {
	dir         string
	port, admin int
	endpoints   []string          // host:port
	publishers  []publish.Options // of each endpoint's KV events, if it has them
	threads     int
	connections int // the most that clients open
	streams     bool
	speedup     int    // of time, in a replay
	tokenizer   string // a model folder, or empty
	awaitsIDs   bool
}

func (s *site) addr() string      { return "127.0.0.1:" + strconv.Itoa(s.port) }
func (s *site) adminAddr() string { return "127.0.0.1:" + strconv.Itoa(s.admin) }

// locate returns the peer's program, or "" if it isn't installed.
func (o *Options) locate(peer string) string {
	if peer == kvAware {
		peer = vllmRouter
	}
	candidates := []string{filepath.Join(o.PeerDir, peer), peer, "/usr/sbin/" + peer}
	switch {
	case peer == baseline:
		candidates = []string{o.Baseline}
	case isOurs(peer):
		candidates = []string{o.Warmpath}
	}
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			path, _ = filepath.Abs(path) // empty, and so absent, if the working directory is gone
			return path
		}
	}
	return ""
}

func version(ctx context.Context, peer, program string) string {
	args := []string{program, "-v"}
	switch {
	case peer == kvAware:
		return version(ctx, vllmRouter, program)
	case isOurs(peer):
		args[1] = "version"
	case peer == vllmRouter || peer == smg:
		args = []string{filepath.Join(filepath.Dir(program), "python3"), "-c",
			fmt.Sprintf("import importlib.metadata as m; print(m.version(%q))", peer)}
	}
	output, err := exec.CommandContext(ctx, args[0], args[1:]...).CombinedOutput()
	if err != nil {
		return "unknown"
	}
	line, _, _ := strings.Cut(string(output), "\n")
	line, _, _ = strings.Cut(line, " - ")
	return line
}

// arguments configures the peer with keep-alive on both sides, no buffering and no logs.
func (s *site) arguments(peer string) ([]string, error) {
	var urls []string
	for _, endpoint := range s.endpoints {
		urls = append(urls, "http://"+endpoint)
	}
	policy := "cache_aware"
	if peer == kvAware {
		policy = "kv_aware"
	}
	rust := slices.Concat([]string{"--host", "127.0.0.1", "--port", strconv.Itoa(s.port), "--policy", policy,
		"--prometheus-host", "127.0.0.1", "--prometheus-port", strconv.Itoa(s.admin), "--log-level", "error",
		"--worker-startup-check-interval", "1", "--worker-urls"}, urls)
	config := filepath.Join(s.dir, "peer.conf")

	switch peer {
	case haproxy:
		return []string{"-db", "-f", config}, os.WriteFile(config, s.haproxyConfig(), 0o600)
	case nginx:
		return []string{"-p", s.dir, "-e", "stderr", "-c", config}, os.WriteFile(config, s.nginxConfig(), 0o600)
	case vllmRouter:
		return rust, nil
	case kvAware:
		for i, p := range s.publishers {
			rust = append(rust, "--kv-event-source", urls[i]+"="+p.Bind, "--kv-event-replay-source", urls[i]+"="+p.Replay)
		}
		return append(rust, "--kv-event-model", rig.Model, "--kv-event-block-size", strconv.Itoa(replay.SocketBlockTokens)), nil
	case smg:
		if s.speedup > 1 {
			// Its timers shrink with the trace's time, or it would route on loads that are minutes old.
			rust = append(rust, "--load-monitor-interval", strconv.Itoa(max(1, 10/s.speedup)), "--worker-warmup-secs", strconv.Itoa(60/s.speedup))
		}
		return slices.Concat([]string{"launch", "--backend", "vllm", "--history-backend", "none", "--disable-tokenizer-autoload",
			"--max-concurrent-requests", "0"}, rust), nil
	}
	args := []string{"serve", "--listen", s.addr(), "--admin-listen", s.adminAddr(), "--policy", "prefix"}
	for _, url := range urls {
		args = append(args, "--endpoint", url)
	}
	if s.tokenizer != "" {
		args = append(args, "--tokenizer", "demo="+s.tokenizer)
	}
	if peer == kernel {
		args = append(args, "--kernel-relay")
	}
	if s.awaitsIDs {
		return append(args, "--config", config), os.WriteFile(config, []byte("rules: [{min_tokens: 1000000, reject: too long}]\n"), 0o600)
	}
	return args, nil
}

// haproxyConfig has buffers that take a large body in few reads. Streams need http-no-delay, without which events
// wait up to 200 ms for a full segment; other loads are cheaper without it.
func (s *site) haproxyConfig() []byte {
	noDelay := "no option"
	if s.streams {
		noDelay = "option"
	}
	config := fmt.Appendf(nil, `global
    nbthread %d
    maxconn %d
    tune.bufsize 131072
defaults
    mode http
    timeout connect 5s
    timeout client 5m
    timeout server 5m
    option http-keep-alive
    %s http-no-delay
listen engines
    bind %s
    balance leastconn
    http-reuse always
`, s.threads, s.connections+500, noDelay, s.addr())
	for i, endpoint := range s.endpoints {
		config = fmt.Appendf(config, "    server e%d %s\n", i, endpoint)
	}
	return config
}

func (s *site) nginxConfig() []byte {
	return fmt.Appendf(nil, `daemon off;
pid nginx.pid;
worker_processes %d;
events { worker_connections %d; }
http {
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    client_max_body_size 0;
    client_body_buffer_size 128k;
    keepalive_requests 1000000000;
    upstream engines {
        least_conn;
        server %s;
        keepalive 1024;
        keepalive_requests 1000000000;
    }
    server {
        listen %s reuseport;
        location / {
            proxy_pass http://engines;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
            proxy_request_buffering off;
        }
    }
}
`, s.threads, 3*s.connections+1000, strings.Join(s.endpoints, ";\n        server "), s.addr())
}
