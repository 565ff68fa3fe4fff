//go:build real

package real

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"warmpath/daemon/daemontest"
)

const (
	// model is the name under which every engine serves.
	model = "smol"
	// patience allows for Python importing PyTorch on a crowded machine.
	patience = 10 * time.Minute
)

// installed returns a path that real.mk passes in the environment.
func installed(t *testing.T, variable string) string {
	t.Helper()
	path := os.Getenv(variable)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%s=%q does not exist: run these tests by `make test-real`", variable, path)
	}
	return path
}

// here returns the absolute path of a file of this package.
func here(t *testing.T, name string) string {
	path, err := filepath.Abs(name)
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// command prepares an outside program to run on one thread, report to no one, and end with its children.
func command(ctx context.Context, env []string, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), "DO_NOT_TRACK=1", "VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1",
		"PYTHONDONTWRITEBYTECODE=", "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1", "NO_PROXY=127.0.0.1", "no_proxy=127.0.0.1",
		"OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1", "TOKENIZERS_PARALLELISM=false")
	cmd.Env = append(cmd.Env, env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

// run runs a program to a successful end, and returns its standard output.
func run(t *testing.T, env []string, program string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var stderr bytes.Buffer
	cmd := command(ctx, env, program, args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s\n%s", filepath.Base(program), err, tail(string(stdout)), tail(stderr.String()))
	}
	return string(stdout)
}

func tail(text string) string { return text[max(0, len(text)-6<<10):] }

// portsTaken counts the runs of ports that freePort has tried.
var portsTaken atomic.Int64

// freePort returns the first of four free ports, since ranks add their number to it. An engine binds
// them only after a long start, so they lie below those that the kernel gives to connections.
func freePort(t *testing.T) int {
	const first, runs, ranks = 10000, 2500, 4
	for range runs {
		port := first + (os.Getpid()*100+int(portsTaken.Add(1)))%runs*ranks
		free := true
		for rank := range ranks {
			listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port+rank))
			free = err == nil && listener.Close() == nil && free
		}
		if free {
			return port
		}
	}
	t.Fatal("no port is free")
	return 0
}

// server is an engine's process, on loopback.
type server struct {
	URL string

	t         *testing.T
	program   string
	env, args []string
	logFile   string
	pid       int
	// kill ends the process and its children, and done is closed when it has gone.
	kill context.CancelFunc
	done chan struct{}
}

// launch starts an engine without waiting for it, so that several can load at once.
func launch(t *testing.T, env []string, program string, args ...string) *server {
	port := freePort(t)
	s := &server{URL: fmt.Sprintf("http://127.0.0.1:%d", port), t: t, program: program, env: env,
		args: append(args, "--host", "127.0.0.1", "--port", strconv.Itoa(port)), logFile: filepath.Join(t.TempDir(), "log")}
	s.start()
	t.Cleanup(func() {
		s.stop()
		if t.Failed() {
			t.Logf("the end of %s's log:\n%s", s.URL, tail(s.log()))
		}
	})
	return s
}

func (s *server) start() {
	log, err := os.OpenFile(s.logFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		s.t.Fatal(err)
	}
	defer log.Close()
	var ctx context.Context
	ctx, s.kill = context.WithCancel(context.Background())
	cmd := command(ctx, s.env, s.program, s.args...)
	cmd.Stdout, cmd.Stderr = log, log
	// An interrupted test must leave no engine. The signal follows the thread that started it, so that is kept.
	cmd.SysProcAttr.Pdeathsig = syscall.SIGTERM
	started, done := make(chan error), make(chan struct{})
	s.done = done
	go func() {
		runtime.LockOSThread()
		defer close(done)
		started <- cmd.Start()
		_ = cmd.Wait() // it is always killed, and wait reports an early end
	}()
	if err := <-started; err != nil {
		s.t.Fatal(err)
	}
	s.pid = cmd.Process.Pid
}

func (s *server) stop() {
	s.kill()
	<-s.done
}

func (s *server) log() string {
	text, _ := os.ReadFile(s.logFile)
	return string(text)
}

// wait returns the URLs of the engines once they are healthy.
func wait(t *testing.T, servers ...*server) (urls []string) {
	t.Helper()
	deadline := time.After(patience)
	for _, s := range servers {
		for call(s.URL+"/health", "").Status != http.StatusOK {
			select {
			case <-s.done:
				t.Fatalf("%s ended while starting", s.URL)
			case <-deadline:
				t.Fatalf("%s did not become healthy", s.URL)
			case <-time.After(200 * time.Millisecond):
			}
		}
		s.requireLoopback()
		urls = append(urls, s.URL)
	}
	return urls
}

var socketOwner = regexp.MustCompile(`pid=(\d+)`)

// requireLoopback ends the test if the engine or a child listens where other hosts could reach it.
func (s *server) requireLoopback() {
	for line := range strings.Lines(run(s.t, nil, "ss", "--listening", "--tcp", "--numeric", "--processes")) {
		for _, owner := range socketOwner.FindAllStringSubmatch(line, -1) {
			pid, _ := strconv.Atoi(owner[1])
			group, _ := syscall.Getpgid(pid)
			if address := strings.Fields(line)[3]; group == s.pid && !strings.HasPrefix(address, "127.") && !strings.HasPrefix(address, "[::1]") {
				s.t.Fatalf("%s also listens on %s", s.URL, address)
			}
		}
	}
}

// call posts a JSON body, or gets the URL if there is none.
func call(url, body string) daemontest.Answer {
	client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	if body == "" {
		return daemontest.Read(client.Get(url)) //nolint:bodyclose // Read closes it.
	}
	return daemontest.Read(client.Post(url, "application/json", strings.NewReader(body))) //nolint:bodyclose // Read closes it.
}

// ok returns an answer that must be a whole 200.
func ok(t *testing.T, answer daemontest.Answer) daemontest.Answer {
	t.Helper()
	if answer.Status != http.StatusOK || answer.Err != nil {
		t.Fatalf("status %d, error %v: %.1000s", answer.Status, answer.Err, answer.Body)
	}
	return answer
}

// metric sums the series of that name over the engines.
func metric(t *testing.T, name string, servers ...*server) (sum int) {
	t.Helper()
	for _, s := range servers {
		found := false
		for line := range strings.Lines(ok(t, call(s.URL+"/metrics", "")).Body) {
			if strings.HasPrefix(line, name+"{") || strings.HasPrefix(line, name+" ") {
				value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
				sum, found = sum+int(value), err == nil
			}
		}
		if !found {
			t.Fatalf("%s has no metric %s", s.URL, name)
		}
	}
	return sum
}

// balance starts warmpath. Its probes keep their default pace, since each costs a real engine time,
// and the tokenizer gets long enough to be exact on any machine.
func balance(t *testing.T, opts daemontest.Options) *daemontest.Daemon {
	t.Helper()
	opts.YAML += "\nprobes: {timeout: 20s}\ntokenizer: {budget: 20s}\n"
	return daemontest.Start(t, opts)
}
