// Package daemontest runs the real daemon for black-box tests, inside the test or as a process.
package daemontest

import (
	"cmp"
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"warmpath/bpf/bpftest"
	"warmpath/bpf/netnstest"
	"warmpath/daemon"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
	"warmpath/guards/polltest"
)

// Patience is how long helpers wait for something that should happen. It allows for a loaded machine.
const Patience = polltest.Patience

// Options describe a daemon. Both listeners are on loopback, on ports that the kernel picks.
type Options struct {
	// YAML is the configuration file. Unless it has a probes key, quick probes are added at its end.
	YAML string
	// Files are written beside it, by relative path.
	Files map[string]string
	// Endpoints and Tokenizers are the flags --endpoint and --tokenizer.
	Endpoints  []string
	Tokenizers map[string]string
	// FastPath is auto unless set. See BothPaths.
	FastPath string
	// StateDir is empty unless set, and then nothing is stored.
	StateDir string
	Env      map[string]string
	// Log, if set, is also given each line that the daemon logs. It doesn't reach a Program.
	Log io.Writer
	// AdminToken is what the helpers send to the admin listener.
	AdminToken string
	// NoWait skips the wait for every endpoint to be healthy or drained.
	NoWait bool
	// Program, if set, is a warmpath binary to run as a process. See Build. Its YAML may have a listen key.
	Program string
	// Host, if set, is where Program runs, and where Client connects from. Admin and Command don't reach it.
	Host *netnstest.Host
}

// Daemon is a running daemon. When the test ends it must hold no load, and is stopped.
type Daemon struct {
	// URL and AdminURL have no trailing slash. URL says http even if the daemon speaks TLS.
	URL, AdminURL   string
	Addr, AdminAddr string
	// Dir holds ConfigFile and the Files.
	Dir, ConfigFile string
	// StateDir is that of the Options.
	StateDir string
	// Client is what the helpers use for URL and AdminURL.
	Client *http.Client
	Admin  *api.Client

	t       testing.TB
	opts    Options
	logFile string
	log     *os.File
	inside  *daemon.Daemon
	process *process
	// shutdown begins a graceful stop, and done is closed when it is over.
	shutdown func()
	done     chan struct{}
	stopping sync.Once
	finished sync.Once
}

// BothPaths runs a test on plain sockets, and with kernel steering where that is allowed.
// Pass fastPath on in Options.
func BothPaths(t *testing.T, test func(t *testing.T, fastPath string)) {
	t.Run("plain", func(t *testing.T) { test(t, "off") })
	t.Run("steered", func(t *testing.T) {
		bpftest.Require(t)
		test(t, "on")
	})
}

// Start starts a daemon, or fails the test. Start engines first, so that they outlive it.
func Start(t testing.TB, opts Options) *Daemon {
	t.Helper()
	d, err := TryStart(t, opts)
	if err != nil {
		t.Fatalf("start the daemon: %v", err)
	}
	return d
}

// TryStart is Start for a daemon that may refuse to.
func TryStart(t testing.TB, opts Options) (*Daemon, error) {
	t.Helper()
	transport := &http.Transport{MaxIdleConnsPerHost: 256, DisableCompression: true}
	if h := opts.Host; h != nil {
		transport.DialContext = func(_ context.Context, _, addr string) (net.Conn, error) { return h.Dial(new(net.Dialer), addr) }
	}
	d := &Daemon{t: t, opts: opts, Dir: t.TempDir(), StateDir: opts.StateDir, Client: &http.Client{Transport: transport}}
	d.ConfigFile, d.logFile = filepath.Join(d.Dir, "warmpath.yaml"), filepath.Join(d.Dir, "warmpath.log")
	d.WriteConfig(opts.YAML)
	for name, content := range opts.Files {
		d.WriteFile(name, content)
	}
	log, err := os.OpenFile(d.logFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() {
		log.Close()
		if text := d.Log(); t.Failed() {
			t.Logf("the end of the daemon's log:\n%s", text[max(len(text)-8<<10, 0):])
		}
	})
	d.log = log
	if opts.Program != "" {
		d.Install(opts.Program)
	}
	if err := d.start(); err != nil {
		return nil, err
	}
	return d, nil
}

// Restart stops the daemon if it runs, and starts it again with the same files, on new ports.
func (d *Daemon) Restart() {
	d.t.Helper()
	d.Stop()
	if err := d.start(); err != nil {
		d.t.Fatalf("restart the daemon: %v", err)
	}
}

func (d *Daemon) start() error {
	d.t.Helper()
	start := d.startInside
	if d.opts.Program != "" {
		start = d.startProcess
	}
	d.done = make(chan struct{})
	err := start(d.log)
	if err != nil {
		return err
	}
	d.stopping, d.finished = sync.Once{}, sync.Once{}
	d.t.Cleanup(d.Stop)
	d.URL, d.AdminURL = "http://"+d.Addr, "http://"+d.AdminAddr
	d.Admin, err = api.NewClient(d.AdminAddr, d.opts.AdminToken)
	if err == nil && !d.opts.NoWait {
		d.WaitHealthy()
	}
	return err
}

const anyPort = "127.0.0.1:0"

func (d *Daemon) startInside(log *os.File) (err error) {
	flags := config.Flags{
		Listen: anyPort, AdminListen: anyPort, FastPath: d.opts.FastPath, Endpoints: d.opts.Endpoints, Tokenizers: d.opts.Tokenizers,
	}
	if strings.Contains(d.opts.YAML, "listen: "+config.ListenOff) {
		flags.Listen = ""
	}
	leaks.enter()
	d.inside, err = daemon.Start(context.Background(), daemon.Options{
		Source:   config.Source{File: d.ConfigFile, Flags: flags, Getenv: func(name string) string { return d.opts.Env[name] }},
		StateDir: d.opts.StateDir, Version: "test", Log: io.MultiWriter(log, cmp.Or(d.opts.Log, io.Discard)), Stdout: log,
	})
	if err != nil {
		leaks.leave(d.t)
		return err
	}
	d.Addr, d.AdminAddr = d.inside.Addr().String(), d.inside.AdminAddr().String()
	var ctx context.Context
	ctx, d.shutdown = context.WithCancel(context.Background())
	go func() {
		defer close(d.done)
		d.inside.Run(ctx)
	}()
	return nil
}

// Shutdown begins a graceful stop, as SIGTERM does, without waiting for it.
func (d *Daemon) Shutdown() { d.stopping.Do(d.shutdown) }

// Done is closed once the daemon has stopped.
func (d *Daemon) Done() <-chan struct{} { return d.done }

// Stop checks that no load is held, unless Shutdown or Kill came first. It then stops the daemon,
// and checks that it leaves no goroutine behind.
func (d *Daemon) Stop() {
	d.t.Helper()
	d.finished.Do(func() {
		d.stopping.Do(func() {
			if !polltest.Within(Patience, d.idle) {
				d.t.Errorf("load is still held at the end: %s", d.Get("/api/status").Body)
			}
			d.shutdown()
		})
		d.Client.CloseIdleConnections()
		select {
		case <-d.done:
		case <-time.After(Patience):
			d.t.Errorf("the daemon did not stop:\n%s", strings.Join(daemonGoroutines(), "\n\n"))
		}
		if d.inside != nil {
			leaks.leave(d.t)
		} else {
			d.process.finish(d)
		}
	})
}

func (d *Daemon) idle() bool {
	answer := d.Get("/api/status")
	var status api.Status
	answer.Decode(&status)
	return answer.Status == http.StatusOK && status.Queued == 0 &&
		!slices.ContainsFunc(status.Endpoints, func(e api.Endpoint) bool { return e.Inflight != 0 })
}

var probesKey = regexp.MustCompile(`(?m)^probes:`)

// WriteConfig replaces the configuration file, as Options.YAML describes.
func (d *Daemon) WriteConfig(yaml string) {
	if !probesKey.MatchString(yaml) {
		yaml += "\nprobes: {interval: 50ms, timeout: 20s, models_interval: 100ms, metrics_interval: 100ms}\n"
	}
	d.WriteFile(filepath.Base(d.ConfigFile), yaml)
}

// WriteFile replaces a file under Dir in one step, and returns its path.
func (d *Daemon) WriteFile(name, content string) string {
	d.t.Helper()
	path := filepath.Join(d.Dir, name)
	if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path+".new", []byte(content), 0o600), os.Rename(path+".new", path)); err != nil {
		d.t.Fatal(err)
	}
	return path
}

// Reload writes a new configuration file and has the daemon load it. It returns the refusal, if any.
func (d *Daemon) Reload(yaml string) error {
	d.WriteConfig(yaml)
	return d.Admin.Call(context.Background(), http.MethodPost, "/api/reload", nil, new(api.Status))
}

// Log returns all that the daemon has logged.
func (d *Daemon) Log() string {
	text, _ := os.ReadFile(d.logFile)
	return string(text)
}

// Eventually waits for a condition, and fails the test if it doesn't come. what names it in that failure.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	polltest.Eventually(t, what, condition)
}
