package compare

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"warmpath/benchmarks/compare/rig"
	"warmpath/benchmarks/load"
)

// process is a running peer, in a process group of its own.
type process struct {
	site
	command *exec.Cmd
	exited  chan struct{}
}

// freePorts returns distinct ports that were free a moment ago.
func freePorts(n int) ([]int, error) {
	var ports []int
	for range n {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer listener.Close()
		ports = append(ports, listener.Addr().(*net.TCPAddr).Port)
	}
	return ports, nil
}

// start runs the peer and returns once a request gets through it.
func (r *run) start(ctx context.Context, peer string, s site) (*process, error) {
	ports, err := freePorts(2)
	if err != nil {
		return nil, err
	}
	s.port, s.admin, s.threads = ports[0], ports[1], r.threads
	if s.dir, err = os.MkdirTemp(r.dir, peer); err != nil {
		return nil, err
	}
	args, err := s.arguments(peer)
	if err != nil {
		return nil, err
	}
	if isOurs(peer) {
		args = append(args, r.WarmpathArgs...)
	}
	p, err := r.launch(s, exec.Command(r.programs[peer], args...))
	if err != nil {
		return nil, err
	}
	if err := p.awaitReady(ctx); err != nil {
		p.stop()
		return nil, fmt.Errorf("%w; its log ends: %s", err, p.logTail())
	}
	return p, nil
}

// launch starts a command on the proxy's CPUs, with its log in the site's folder.
func (r *run) launch(s site, command *exec.Cmd) (*process, error) {
	log, err := os.Create(filepath.Join(s.dir, "log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()

	p := &process{site: s, command: command, exited: make(chan struct{})}
	p.command.Stdout, p.command.Stderr = log, log
	p.command.Env = append(os.Environ(), "STATE_DIRECTORY=", "HF_HUB_OFFLINE=1", "NO_PROXY=*", "no_proxy=*")
	p.command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	if err := rig.OnCPUs(r.report.ProxyCPUs, p.command.Start); err != nil {
		return nil, err
	}
	go func() {
		_ = p.command.Wait() // the log says more than the status
		close(p.exited)
	}()
	return p, nil
}

func (p *process) awaitReady(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	client := load.NewClient()
	defer client.CloseIdleConnections()
	chat := load.Chat{Model: rig.Model, MaxTokens: 1, Messages: []load.Message{{Role: "user", Content: "ready?"}}}
	for {
		s := load.Send(ctx, client, "http://"+p.addr()+"/v1/chat/completions", chat.Body())
		if s.Status == http.StatusOK {
			return nil
		}
		select {
		case <-time.After(50 * time.Millisecond):
		case <-p.exited:
			return errors.New("it exited")
		case <-ctx.Done():
			return fmt.Errorf("it served nothing: %w", s.Err)
		}
	}
}

func (p *process) logTail() []byte {
	log, _ := os.ReadFile(filepath.Join(p.dir, "log")) // nothing to add if it is unreadable
	return bytes.TrimSpace(log[max(0, len(log)-600):])
}

func (p *process) stop() {
	select {
	case <-p.exited:
	default:
		_ = syscall.Kill(-p.command.Process.Pid, syscall.SIGKILL) // it may just have exited
		<-p.exited
	}
}

func residentBytes(pids []int) (float64, error) {
	var total float64
	for _, pid := range pids {
		var size, resident int
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
		if err == nil {
			_, err = fmt.Sscan(string(text), &size, &resident)
		}
		if err != nil {
			return 0, fmt.Errorf("read the memory of process %d: %w", pid, err)
		}
		total += float64(resident * os.Getpagesize())
	}
	return total, nil
}

func (p *process) getAdmin(ctx context.Context, path string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+p.adminAddr()+path, nil)
	if err != nil {
		return nil, err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("GET %s: %s", path, response.Status)
	}
	return io.ReadAll(io.LimitReader(response.Body, 64<<20))
}

// sumSeries adds up the samples whose lines start with prefix.
func sumSeries(metrics []byte, prefix string) (sum float64) {
	for line := range strings.Lines(string(metrics)) {
		if strings.HasPrefix(line, prefix) {
			value, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' ')+1:]), 64)
			sum += value
		}
	}
	return sum
}
