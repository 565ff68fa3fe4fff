package upgrade

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

func supervised() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// notifier speaks to systemd for as long as this is the service's main process.
type notifier struct {
	logger *slog.Logger
	// mu keeps a notice from following the one that hands over.
	mu   sync.Mutex
	main bool // set by ready, cleared by handOver
}

func (n *notifier) send(assignments ...string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sendLocked(assignments...)
}

func (n *notifier) sendLocked(assignments ...string) {
	if !n.main {
		return
	}
	if _, err := daemon.SdNotify(false, strings.Join(assignments, "\n")); err != nil {
		n.logger.Warn("systemd was not notified", "cause", err)
	}
}

// ready is silent in a successor. The service is running already, and
// the predecessor may not yet have told systemd whom to listen to.
func (n *notifier) ready(inherited bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.main = true
	if !inherited {
		n.sendLocked(daemon.SdNotifyReady, "STATUS=Serving")
	}
}

func (n *notifier) handOver(pid int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sendLocked(fmt.Sprint("MAINPID=", pid), daemon.SdNotifyWatchdog, "STATUS=Serving")
	n.main = false
}

// Reloading tells systemd that a reload has begun.
func (p *Process) Reloading() {
	p.notifier.send(daemon.SdNotifyReloading, daemon.SdNotifyMonotonicUsec())
}

// Reloaded tells systemd that it is over, and puts a refusal's first line into `systemctl status`.
func (p *Process) Reloaded(refusal error) {
	status := "STATUS=Serving"
	if refusal != nil {
		status += " the previous configuration; the new one was refused: " + firstLine(refusal)
	}
	p.notifier.send(daemon.SdNotifyReady, status)
}

// Stopping tells systemd to allow the grace period, whatever the unit's own timeout.
func (p *Process) Stopping(grace time.Duration) {
	allowed := grace + 15*time.Second
	p.notifier.send(daemon.SdNotifyStopping, "STATUS=Finishing streams", fmt.Sprint("EXTEND_TIMEOUT_USEC=", allowed.Microseconds()))
}

// Watchdog feeds systemd's watchdog, if there is one, until ctx ends. It calls alive before each
// feeding, so a daemon in which alive blocks is restarted.
func (p *Process) Watchdog(ctx context.Context, alive func()) {
	limit, err := daemon.SdWatchdogEnabled(false)
	if err != nil || limit == 0 {
		return
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(limit / 4):
			alive()
			p.notifier.send(daemon.SdNotifyWatchdog)
		}
	}
}

// firstLine keeps an error's text from being read as further assignments.
func firstLine(err error) string {
	line, _, _ := strings.Cut(err.Error(), "\n")
	return fmt.Sprintf("%.500s", line)
}
