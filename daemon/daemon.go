// Package daemon wires the parts into one running balancer, and starts, reloads and stops them in order.
package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"golang.org/x/net/netutil"

	"warmpath/bpf"
	"warmpath/bpf/relay"
	"warmpath/bpf/steer"
	"warmpath/daemon/admin"
	"warmpath/daemon/config"
	"warmpath/daemon/discovery"
	"warmpath/daemon/fleet"
	"warmpath/daemon/membership"
	"warmpath/daemon/state"
	"warmpath/daemon/statuspage"
	"warmpath/daemon/upgrade"
	"warmpath/guards/quota"
	"warmpath/l7/edge"
	"warmpath/l7/h2"
	"warmpath/l7/proxy"
	"warmpath/l7/record"
	"warmpath/l7/router"
	"warmpath/l7/tracing"
	"warmpath/scheduler"
	"warmpath/tokenpool"
)

// maxAdminConnections keeps the admin listener from using up the descriptors that requests need.
const maxAdminConnections = 1024

// Options are what a Daemon takes from its process.
type Options struct {
	// Source is read at the start and at each reload.
	Source config.Source
	// StateDir may be empty, and then nothing is stored.
	StateDir string
	Version  string
	// Log takes the log, and Stdout the access log if the configuration sends it there.
	Log, Stdout io.Writer
	// IdleGrace is how long a kept-alive connection may still bring a request once the daemon is stopping.
	IdleGrace time.Duration
}

// Daemon is one balancer. Start makes it serve, and Run must follow.
type Daemon struct {
	opts    Options
	started time.Time
	level   slog.LevelVar
	logger  *slog.Logger
	metrics *metrics.Set

	// life ends the background work. It outlasts the last request.
	life       context.Context
	background sync.WaitGroup
	// undo holds what closes each part, in the order of their opening.
	undo []func()

	process     *upgrade.Process
	tokens      *tokenpool.Pool
	scheduler   *scheduler.Scheduler
	ledger      *quota.Ledger
	relay       *relay.Relay
	router      *router.Router
	recorder    *record.Recorder
	tracer      *tracing.Tracer
	proxy       *proxy.Proxy
	fleet       *fleet.Fleet
	store       *state.Store
	discovery   *discovery.Discovery
	group       *steer.Group
	edge        *edge.Server
	picker      pickerParts
	peers       *peering
	adminSocket *net.TCPListener
	admin       *http.Server

	// settings is written by Start and Reload.
	settings atomic.Pointer[settings]
	// reloadError is written by Reload.
	reloadError atomic.Pointer[string]
	// stopping is set by Run.
	stopping atomic.Bool
	// replaced is closed by Upgrade once a successor serves.
	replaced chan struct{}

	// changing orders reloads, upgrades, additions, removals and the start of the shutdown. It is taken before syncing.
	changing sync.Mutex
	// syncing orders changes to the fleet, and guards the fields below.
	syncing sync.Mutex
	// fleetConfig is the configuration that the fleet follows. It is nil while another is being put in force.
	fleetConfig *config.Config
	// applied is what the fleet was last told to be.
	applied membership.Wanted
}

// Start reads the configuration, opens everything and begins to serve. After an error nothing is left open.
// ctx bounds only the start.
func Start(ctx context.Context, opts Options) (_ *Daemon, err error) {
	d := &Daemon{opts: opts, started: time.Now(), metrics: metrics.NewSet(), replaced: make(chan struct{})}
	c, invalid := opts.Source.Load()
	d.logger = d.newLogger(c)
	// A predecessor is told why this process fails, so it is contacted before that is judged.
	if d.process, err = upgrade.New(upgrade.Options{Logger: d.logger, Metrics: d.metrics}); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			d.close(err)
		}
	}()
	if invalid != nil {
		return nil, invalid
	}
	d.tracer = tracing.New(opts.Version, d.logger, d.metrics)
	d.undo = append(d.undo, d.tracer.Close)
	s, err := d.prepare(c)
	if err != nil {
		return nil, err
	}
	d.settings.Store(s)
	d.tracer.Apply(s.tracing)
	d.undo = append(d.undo, func() { d.settings.Load().close() })
	for _, step := range []func(context.Context, *config.Config) error{d.openParts, d.openFleet, d.takeOver, d.listen, d.listenPicker, d.accept, d.joinPeers} {
		if err := step(ctx, c); err != nil {
			return nil, err
		}
	}
	d.describeInMetrics()
	c.LogWarnings(d.logger)
	d.logger.Info("serving", "listen", d.Addr().String(), "admin", d.AdminAddr().String(), "pid", os.Getpid(), "policy", c.Policy, "version", opts.Version)
	return d, nil
}

// newLogger takes nil for a configuration that could not be read.
func (d *Daemon) newLogger(c *config.Config) *slog.Logger {
	opts := &slog.HandlerOptions{Level: &d.level}
	if c == nil {
		return slog.New(slog.NewTextHandler(d.opts.Log, opts))
	}
	d.level.Set(c.Log.Threshold())
	if c.Log.Format == "json" {
		return slog.New(slog.NewJSONHandler(d.opts.Log, opts))
	}
	return slog.New(slog.NewTextHandler(d.opts.Log, opts))
}

// openParts builds the path of a request, from the tokenizers to the proxy.
func (d *Daemon) openParts(_ context.Context, c *config.Config) (err error) {
	var end context.CancelFunc
	d.life, end = context.WithCancel(context.Background())
	d.undo = append(d.undo, func() { end(); d.background.Wait() })

	if d.tokens, err = tokenpool.New(c.TokenPoolOptions(d.logger, d.metrics)); err != nil {
		return fmt.Errorf("start the tokenizer threads: %w", err)
	}
	d.background.Go(func() {
		if err := d.tokens.Run(d.life); err != nil && d.life.Err() == nil {
			d.logger.Error("the tokenizers stopped; routing by text affinity", "cause", err)
		}
	})
	if err := d.tokens.Configure(d.life, c.TokenPoolConfig()); err != nil {
		return err
	}

	opts := c.SchedulerOptions()
	opts.Logger, opts.Metrics = d.logger, d.metrics
	d.scheduler, d.ledger = scheduler.New(opts), quota.NewLedger(nil)
	d.metrics.RegisterMetricsWriter(d.writeTenantMetrics)
	placer, err := d.openPeers(c)
	if err != nil {
		return err
	}

	if !c.KernelRelay {
		relay.ReportUnused(d.metrics, bpf.Disabled)
	} else if d.relay, err = relay.New(relay.Options{Marker: relay.UsageMarker, Logger: d.logger, Metrics: d.metrics}); err == nil {
		d.undo = append(d.undo, func() { d.relay.Close() })
	} else if steer.Mode(c.FastPath) == steer.On {
		return fmt.Errorf("start the kernel relay: %w", err)
	}

	engines := proxy.NewEngines(d.relay, d.logger, d.metrics)
	d.router = router.New(router.Options{
		Scheduler: placer, Tokenizer: tokenizer{d.tokens}, Caller: engines, Ledger: d.ledger, Quotas: d.peers.quotas(), Logger: d.logger, Metrics: d.metrics,
	})
	d.recorder = record.NewRecorder(d.metrics)
	d.proxy = proxy.New(proxy.Options{Router: d.router, Engines: engines, Recorder: d.recorder, Tracer: d.tracer, Healthy: d.healthy, Logger: d.logger, Metrics: d.metrics})
	d.settings.Load().attach(d.recorder)
	d.background.Go(func() { d.router.Run(d.life) })
	d.background.Go(func() { d.recorder.Run(d.life) })
	return nil
}

// listen opens both listeners, or adopts a predecessor's.
func (d *Daemon) listen(_ context.Context, c *config.Config) (err error) {
	if d.adminSocket, err = d.listenTCP(adminFiles, c.Admin.Listen); err != nil {
		return fmt.Errorf("open the admin listener: %w", err)
	}
	d.undo = append(d.undo, func() { d.adminSocket.Close() })
	if c.Listen == config.ListenOff {
		return nil
	}
	opts := steer.Options{Workers: c.Workers, Mode: steer.Mode(c.FastPath), Logger: d.logger, Metrics: d.metrics}
	if files := d.process.Files(clientFiles + c.Listen); len(files) > 0 {
		d.group, err = steer.Adopt(files, opts)
	} else {
		d.group, err = steer.Listen(c.Listen, opts)
	}
	if err != nil {
		return fmt.Errorf("listen for clients: %w", err)
	}
	d.undo = append(d.undo, func() { d.group.Close() })
	return nil
}

func (d *Daemon) accept(_ context.Context, c *config.Config) (err error) {
	if err := d.process.Ready(); err != nil {
		return err
	}
	opts := edge.Options{
		Handler: d.proxy, Tenant: d.router.Holdings, HTTP2: h2.New(d.logger, d.metrics).Serve,
		Limits: c.EdgeLimits(), ProxySenders: c.ProxySenders(), Logger: d.logger, Metrics: d.metrics,
	}
	if d.group != nil {
		opts.Listeners, opts.Steering = d.group.Listeners(), d.group
	}
	if c.TLS != nil {
		opts.TLS = d.currentTLS(func(s *settings) *tls.Config { return s.clientTLS })
	}
	if d.edge, err = edge.Start(opts); err != nil {
		return err
	}
	d.startPicker(c)

	handler := admin.New(backend{d}, statuspage.Handler())
	handler.Handle("GET /api/request", d.answerRequest)
	handler.Handle("POST /api/reload", d.answerReload)
	handler.Handle("POST /api/upgrade", d.answerUpgrade)
	d.admin = handler.Server(d.logger)
	listener := netutil.LimitListener(d.adminSocket, maxAdminConnections)
	if c.Admin.TLS != nil {
		listener = tls.NewListener(listener, d.currentTLS(func(s *settings) *tls.Config { return s.adminTLS }))
	}
	d.background.Go(func() {
		if err := d.admin.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			d.logger.Error("the admin listener failed", "cause", err)
		}
	})
	d.background.Go(func() { d.process.Watchdog(d.life, func() { d.fleet.Inflight(); d.edge.Connections() }) })
	return nil
}

// currentTLS gives each handshake the certificate of the configuration then in force.
func (d *Daemon) currentTLS(pick func(*settings) *tls.Config) *tls.Config {
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return pick(d.settings.Load()), nil }}
}

// Addr is where clients connect.
func (d *Daemon) Addr() net.Addr {
	if d.group == nil {
		return noProxy{}
	}
	return d.group.Addr()
}

// AdminAddr is where the admin listener is.
func (d *Daemon) AdminAddr() net.Addr { return d.adminSocket.Addr() }

// Run serves until ctx ends or a successor takes over. After the end of ctx it fails its health checks, and
// accepts for shutdown_delay. It then lets the open requests finish, for as long as shutdown_grace allows,
// and closes everything.
func (d *Daemon) Run(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-d.replaced:
	}
	d.changing.Lock()
	d.stopping.Store(true)
	d.changing.Unlock()

	// A wait for room in a cache could outlast the grace, and its request would then be cut.
	if d.peers != nil {
		d.peers.retire() // The followers' requests go on waiting, at the next leader.
	} else {
		scheduling := d.settings.Load().SchedulerOptions()
		scheduling.MaxCacheWait = -1
		d.scheduler.Configure(scheduling)
	}

	delay, grace := d.settings.Load().ShutdownDelay, d.settings.Load().ShutdownGrace
	select {
	case <-d.replaced:
		d.logger.Info("replaced; finishing the open requests")
		delay = 0
		d.fleet.StopEvents()
		d.background.Go(d.closeAdmin)
	default:
		d.logger.Info("stopping; finishing the open requests", "delay", delay, "grace", grace)
		d.process.Stopping(delay + grace)
	}
	overdue, expire := context.WithCancel(context.Background())
	var timer sync.WaitGroup
	timer.Go(func() {
		select {
		case <-ctx.Done():
		case <-overdue.Done():
		}
		select {
		case <-time.After(delay + grace):
			expire()
		case <-overdue.Done():
		}
	})
	var picker sync.WaitGroup
	picker.Go(func() { d.stopPicker(overdue, delay) })
	time.Sleep(delay)
	if err := d.edge.Shutdown(overdue, d.opts.IdleGrace); err != nil {
		d.logger.Warn("shutdown_grace has passed", "cause", err)
	}
	picker.Wait()
	expire()
	timer.Wait()
	d.peers.awaitHandOver()
	d.closeAdmin()
	d.close(nil)
	d.logger.Info("stopped")
}

// closeAdmin gives the answers under way, such as that to an upgrade, a moment to be sent.
func (d *Daemon) closeAdmin() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	if d.admin.Shutdown(ctx) != nil {
		d.admin.Close()
	}
}

func (d *Daemon) close(cause error) {
	for _, undo := range slices.Backward(d.undo) {
		undo()
	}
	d.process.Close(cause)
}
