// Package envoy runs a real Envoy on loopback with the shipped configuration, for tests and benchmarks.
package envoy

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"warmpath/guards/polltest"
)

//go:embed envoy.yaml
var shipped string

// Options say how an Envoy differs from the shipped one.
type Options struct {
	// Program is $WARMPATH_ENVOY unless set, which `make envoy` installs.
	Program string
	// Dir takes its configuration and its log.
	Dir string
	// Pickers are their addresses, as ip:port.
	Pickers []string
	// Plaintext is for pickers without TLS, and NoHealthChecks for those that have no readiness on that port.
	Plaintext, NoHealthChecks bool
	// NoResponseBodies sets the cheap mode.
	NoResponseBodies bool
	// Threads is 1 unless set.
	Threads int
	// Edit, if set, changes the configuration's text last.
	Edit func(yaml string) string
}

// Process is a running Envoy.
type Process struct {
	// URL is where clients connect, and AdminURL has Envoy's statistics.
	URL, AdminURL string
	PID           int

	command *exec.Cmd
	logFile string
	exited  chan struct{}
}

// Config returns the configuration that Start loads.
func (o *Options) Config() (string, error) {
	var pickers strings.Builder
	for _, address := range o.Pickers {
		host, port, err := net.SplitHostPort(address)
		if err != nil {
			return "", err
		}
		fmt.Fprintf(&pickers, "              - endpoint: {address: {socket_address: {address: %q, port_value: %s}}}\n", host, port)
	}
	text := shipped
	for _, edit := range []struct {
		wanted        bool
		pattern, with string
	}{
		{true, `address: 0\.0\.0\.0, port_value: 8081`, "address: 127.0.0.1, port_value: 0"},
		{true, `.*port_value: 9002.*\n`, pickers.String()},
		{o.NoHealthChecks, ` +health_checks:\n.*\n`, ""},
		{o.Plaintext, `(?s) +transport_socket:.*`, ""},
		{o.NoResponseBodies, `response_body_mode: \w+`, "response_body_mode: NONE"},
	} {
		pattern := regexp.MustCompile(edit.pattern)
		if !pattern.MatchString(text) {
			return "", fmt.Errorf("envoy.yaml has nothing like %s", edit.pattern)
		}
		if edit.wanted {
			text = pattern.ReplaceAllLiteralString(text, edit.with)
		}
	}
	if o.Edit != nil {
		text = o.Edit(text)
	}
	return text + "admin: {address: {socket_address: {address: 127.0.0.1, port_value: 0}}}\n", nil
}

// Start returns once Envoy takes requests.
func Start(opts Options) (*Process, error) {
	program := cmp.Or(opts.Program, os.Getenv("WARMPATH_ENVOY"))
	if program == "" {
		return nil, errors.New("WARMPATH_ENVOY names no Envoy; `make envoy` installs one and prints its path")
	}
	config, err := opts.Config()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(opts.Dir, "envoy")
	if err != nil {
		return nil, err
	}
	configFile, addressFile := filepath.Join(dir, "envoy.yaml"), filepath.Join(dir, "admin")
	if err := os.WriteFile(configFile, []byte(config), 0o600); err != nil {
		return nil, err
	}
	p := &Process{logFile: filepath.Join(dir, "envoy.log"), exited: make(chan struct{})}
	log, err := os.Create(p.logFile)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p.command = exec.Command(program, "--config-path", configFile, "--admin-address-path", addressFile, "--disable-hot-restart",
		"--concurrency", strconv.Itoa(cmp.Or(opts.Threads, 1)), "--log-level", "warn")
	p.command.Stdout, p.command.Stderr, p.command.SysProcAttr = log, log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := p.command.Start(); err != nil {
		return nil, err
	}
	p.PID = p.command.Process.Pid
	go func() {
		defer close(p.exited)
		_ = p.command.Wait() // It only ever ends by Kill, or by a failure that its log explains.
	}()
	polltest.Within(polltest.Patience, func() bool { return p.findAddresses(addressFile) || !p.running() })
	if p.URL == "" {
		p.Kill()
		return nil, fmt.Errorf("envoy did not start:\n%s", p.Log())
	}
	return p, nil
}

func (p *Process) findAddresses(addressFile string) bool {
	admin, _ := os.ReadFile(addressFile)
	p.AdminURL = "http://" + string(admin)
	if len(admin) == 0 || p.Admin("/ready") != "LIVE" {
		return false
	}
	_, address, found := strings.Cut(p.Admin("/listeners"), "::")
	if found {
		p.URL = "http://" + address
	}
	return found
}

// Admin reads a page of Envoy's admin listener, or returns "".
func (p *Process) Admin(path string) string {
	client := http.Client{Timeout: polltest.Patience, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get(p.AdminURL + path)
	if err != nil {
		return ""
	}
	defer response.Body.Close()
	page, _ := io.ReadAll(response.Body)
	return strings.TrimSpace(string(page))
}

func (p *Process) running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// Log returns Envoy's warnings and errors.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.logFile)
	return string(text)
}

// Kill ends Envoy as kill -9 does, and waits for that.
func (p *Process) Kill() {
	_ = p.command.Process.Kill() // It may have ended already.
	<-p.exited
}
