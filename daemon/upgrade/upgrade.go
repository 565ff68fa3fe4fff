// Package upgrade hands a running service to a new process, and tells systemd what the service is doing.
//
// The old process starts the executable anew and lends it the listening sockets. The successor
// prepares, asks for the parts held in memory, and says that it is ready. Only then does the old
// process commit; until then the successor accepts nothing, so its failure costs no request.
// While the old process finishes its requests, the two divide the limits between them (ledger.go)
// and pass on each other's changes (shared.go).
package upgrade

import (
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"
)

// socketVariable names the successor's end of the conversation, and marks a process as one.
const socketVariable = "WARMPATH_UPGRADE_FD"

// Options configures a Process.
type Options struct {
	// Command starts the successor. The default is this process's own command line.
	Command []string
	// Timeout is how long a successor has to get ready. The default is two minutes.
	Timeout time.Duration
	Logger  *slog.Logger
	Metrics *metrics.Set
}

// Part is something held in memory that a successor should have. Losing one costs speed, so
// it never stops an upgrade.
type Part struct {
	Name string
	// Version is that of Export's format. A successor skips a part of another version.
	Version uint32
	// Export returns nil if there is nothing to hand over, so that an older successor has nothing to warn of.
	Export func() []byte
	// Import merges. It is called again for each resend, while the successor serves.
	Import func([]byte) error
	// Resend, if not zero, is how often the retiring process sends the part again if it changed.
	Resend time.Duration
	// ResendFor ends the resending early. Zero means that it lasts as long as the process.
	ResendFor time.Duration
}

// Service is what a Process needs of the daemon once that is built.
type Service struct {
	Parts  []Part
	Shared []Shared
	// Limits may be nil.
	Limits Limits
	// Inflight gives this process's open requests by URL.
	Inflight func() map[string]int
}

// Process is this process's place in a line of upgrades. Call New first thing, then Files and
// Attach while starting, Ready just before accepting, and Close last.
type Process struct {
	opts     Options
	notifier *notifier
	service  Service // set by Attach
	ledger   ledger

	predecessor *net.UnixConn // nil after a cold start
	files       map[string][]*os.File
	ready       atomic.Bool                    // set by Ready
	elsewhere   atomic.Pointer[map[string]int] // written by follow
	following   sync.WaitGroup
	// received and sent are the shared values that came from the predecessor and went to it. They belong to receive.
	received, sent exports

	upgrading sync.Mutex
	retire    func() // ends the reports to the successor; set by Upgrade, under upgrading

	// syncing orders the commit and the calls of Sync, and guards successor.
	syncing   sync.Mutex
	successor *successor

	succeeded, failed *metrics.Counter
}

// New takes the predecessor's files, if this process is a successor.
func New(opts Options) (*Process, error) {
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.DiscardHandler)
	}
	if opts.Metrics == nil {
		opts.Metrics = metrics.NewSet()
	}
	if opts.Timeout == 0 {
		opts.Timeout = 2 * time.Minute
	}
	if opts.Command == nil {
		opts.Command = append([]string{executable()}, os.Args[1:]...)
	}
	p := &Process{
		opts:      opts,
		notifier:  &notifier{logger: opts.Logger},
		files:     map[string][]*os.File{},
		received:  exports{},
		sent:      exports{},
		ledger:    ledger{limits: noLimits{}},
		succeeded: opts.Metrics.GetOrCreateCounter(`warmpath_upgrades_total{outcome="succeeded"}`),
		failed:    opts.Metrics.GetOrCreateCounter(`warmpath_upgrades_total{outcome="failed"}`),
	}
	if fd := os.Getenv(socketVariable); fd != "" {
		if err := p.inherit(fd); err != nil {
			err = fmt.Errorf("take over from the running process: %w", err)
			p.Close(err)
			return nil, err
		}
	}
	return p, nil
}

// executable prefers the path that started this process to the file behind it,
// so that pointing a symlink at another release upgrades too.
func executable() string {
	running, _ := os.Stat("/proc/self/exe")
	if path, err := exec.LookPath(os.Args[0]); err == nil {
		if found, err := os.Stat(path); err == nil && running != nil && os.SameFile(found, running) {
			if path, err = filepath.Abs(path); err == nil {
				return path
			}
		}
	}
	path, _ := os.Executable()
	return path
}

// Elsewhere gives the requests that earlier processes still have open on an endpoint.
func (p *Process) Elsewhere(url string) int {
	if counts := p.elsewhere.Load(); counts != nil {
		return (*counts)[url]
	}
	return 0
}

// Close is called after the last request, with the reason if the process never got ready.
// It waits for earlier processes to finish their streams: their reports pass through this one,
// and systemd kills what is left when the main process exits.
func (p *Process) Close(cause error) {
	for _, files := range p.files {
		closeFiles(files)
	}
	if p.predecessor != nil {
		if cause != nil && !p.ready.Load() {
			_ = writeFrame(p.predecessor, frame{kind: kindFailed, data: []byte(cause.Error())})
		}
		p.following.Wait()
		p.predecessor.Close()
	}
	p.upgrading.Lock()
	defer p.upgrading.Unlock()
	if p.retire != nil {
		p.retire()
	}
}

func closeFiles(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}

func unixConn(fd int) (*net.UnixConn, error) {
	file := os.NewFile(uintptr(fd), "upgrade")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	if unix, ok := conn.(*net.UnixConn); ok {
		return unix, nil
	}
	conn.Close()
	return nil, fmt.Errorf("descriptor %d is not a Unix socket", fd)
}
