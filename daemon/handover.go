package daemon

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"warmpath/daemon/admin"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
	"warmpath/daemon/fleet"
	"warmpath/daemon/upgrade"
	"warmpath/guards/quota"
	"warmpath/l7/router"
)

// Listeners are lent under these names followed by their configured address, so that a successor
// whose configuration gives another address opens its own.
const (
	clientFiles = "clients "
	adminFiles  = "admin "
)

// tokenizerWait is how long a successor holds back for its tokenizers while its predecessor serves.
const tokenizerWait = 30 * time.Second

// takeOver imports what a predecessor has learnt, and names what a successor will get.
func (d *Daemon) takeOver(ctx context.Context, c *config.Config) error {
	if d.process.Inherited() {
		loading, cancel := context.WithTimeout(ctx, tokenizerWait)
		defer cancel()
		_ = d.tokens.Wait(loading) // Without them, requests go by text affinity for a while.
	}
	if d.predecessorNeedsAsking() {
		// Probes and tokenizers have taken time, and such a predecessor passes on no change by itself.
		d.askPredecessor(ctx, c)
		d.syncFleet()
	}
	return d.process.Attach(upgrade.Service{
		Inflight: d.fleet.Inflight,
		Limits:   &sharedLimits{daemon: d},
		Shared:   d.sharedValues(),
		Parts: []upgrade.Part{
			// Kept-alive connections bring the old process requests for a little longer.
			{
				Name: "affinity", Version: fleet.AffinityVersion, Export: d.fleet.ExportAffinity, Import: d.fleet.ImportAffinity,
				Resend: 500 * time.Millisecond, ResendFor: d.opts.IdleGrace + 2*time.Second,
			},
			{Name: "responses", Version: 1, Export: d.router.ExportOwners, Import: d.router.ImportOwners, Resend: 500 * time.Millisecond},
			{Name: "makers", Version: router.MakersVersion, Export: d.router.ExportMakers, Import: d.router.ImportMakers, Resend: 500 * time.Millisecond},
			{Name: "quotas", Version: quota.ExportVersion, Export: d.ledger.Export, Import: d.ledger.Import, Resend: 500 * time.Millisecond},
		},
	})
}

// listenTCP opens a listener, or adopts the one that a predecessor lent under that name.
func (d *Daemon) listenTCP(name, address string) (*net.TCPListener, error) {
	var listener net.Listener
	var err error
	if files := d.process.Files(name + address); len(files) > 0 {
		defer files[0].Close()
		listener, err = net.FileListener(files[0])
	} else {
		listener, err = net.Listen("tcp", address)
	}
	if err != nil {
		return nil, err
	}
	socket, ok := listener.(*net.TCPListener)
	if !ok {
		listener.Close()
		return nil, fmt.Errorf("%s is not a TCP socket", listener.Addr())
	}
	return socket, nil
}

// Upgrade hands the service to a new process of the installed executable, and returns its id.
// Run, which must be running, then finishes the open requests. After a failure, which is logged, this process serves on.
func (d *Daemon) Upgrade(ctx context.Context) (pid int, err error) {
	pid, err = d.replace(ctx)
	if err != nil {
		return 0, err
	}
	// The next admin request must reach the successor, so this waits until Run has closed the
	// listener here, which is when SetDeadline starts to fail.
	for d.adminSocket.SetDeadline(time.Time{}) == nil {
		time.Sleep(time.Millisecond)
	}
	d.tellSuccessor(ctx)
	return pid, nil
}

func (d *Daemon) replace(ctx context.Context) (pid int, err error) {
	d.changing.Lock()
	defer d.changing.Unlock()
	if d.retiring() {
		return 0, errStopping
	}
	if pid, err = d.lend(ctx); err != nil {
		d.logger.Error("upgrade failed", "cause", err)
		if d.group == nil {
			return 0, err
		}
		if err := d.group.Reclaim(); err != nil {
			d.logger.Warn("steering was not restored, so connections may be spread unevenly", "cause", err)
		}
		return 0, err
	}
	close(d.replaced)
	return pid, nil
}

func (d *Daemon) lend(ctx context.Context) (pid int, err error) {
	c, files := d.settings.Load(), map[string][]*os.File{}
	defer func() {
		for _, lent := range files {
			for _, file := range lent {
				file.Close()
			}
		}
	}()
	if d.group != nil {
		if files[clientFiles+c.Listen], err = d.group.Files(); err != nil {
			return 0, err
		}
	}
	if err := d.picker.lend(files, c.Config); err != nil {
		return 0, err
	}
	if err := d.peers.lend(files, c.Config); err != nil {
		return 0, err
	}
	adminFile, err := d.adminSocket.File()
	if err != nil {
		return 0, err
	}
	files[adminFiles+c.Admin.Listen] = []*os.File{adminFile}
	return d.process.Upgrade(ctx, files)
}

func (d *Daemon) answerUpgrade(r *http.Request) (any, error) {
	pid, err := d.Upgrade(r.Context())
	if err != nil {
		return nil, admin.Errorf(http.StatusConflict, "upgrade_failed", "%v", err)
	}
	return api.Upgraded{PID: pid, PreviousPID: os.Getpid()}, nil
}
