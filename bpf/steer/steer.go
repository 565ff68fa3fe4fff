// Package steer spreads new connections over the workers' listeners, by their open streams where
// the kernel allows it and by hash where it does not.
package steer

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/bpf"
)

// MaxWorkers bounds the listeners of a group.
const MaxWorkers = 256

// A Mode says whether a group steers in the kernel.
type Mode string

// The modes. The zero value means Auto.
const (
	Auto Mode = "auto" // steer if possible, else use plain sockets
	On   Mode = "on"   // steer, or fail
	Off  Mode = "off"  // use plain sockets
)

// ParseMode checks a mode given by a user.
func ParseMode(text string) (Mode, error) {
	if mode := Mode(text); mode == Auto || mode == On || mode == Off {
		return mode, nil
	}
	return "", fmt.Errorf("unknown fast path mode %q: use auto, on or off", text)
}

// Options configure a Group. Zero values mean defaults.
type Options struct {
	Workers int // listeners to open; default 1
	Mode    Mode
	Logger  *slog.Logger
	Metrics *metrics.Set
}

func (o Options) withDefaults() (Options, error) {
	o.Workers = cmp.Or(o.Workers, 1)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	o.Metrics = cmp.Or(o.Metrics, metrics.NewSet())
	if o.Workers < 1 || o.Workers > MaxWorkers {
		return o, fmt.Errorf("%d workers: use 1 to %d", o.Workers, MaxWorkers)
	}
	var err error
	o.Mode, err = ParseMode(string(cmp.Or(o.Mode, Auto)))
	return o, err
}

// Status says whether a group steers, and if not, why.
type Status struct {
	Active bool       `json:"active"`
	Reason bpf.Reason `json:"reason,omitempty"`
	Detail string     `json:"detail,omitempty"`
}

// A Group is the set of listeners on one address, one for each worker.
type Group struct {
	listeners []net.Listener
	program   *program // nil on plain sockets
	status    Status
}

// Listen opens a group on addr. It fails if anything else listens there.
func Listen(addr string, opts Options) (*Group, error) {
	opts, err := opts.withDefaults()
	if err != nil {
		return nil, err
	}
	first, err := claim(addr)
	if err != nil {
		return nil, err
	}
	g := &Group{listeners: []net.Listener{first}}
	if err = g.grow(opts.Workers); err == nil {
		err = g.start(opts)
	}
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

// Adopt takes over a group from the files that its owner's Files returned, and closes them. Both
// owners share the same sockets and may accept from them until the earlier one closes its group.
//
// The number of workers changes to opts.Workers only if the group steers, because on plain sockets
// a listener that closes resets the connections queued on it.
func Adopt(files []*os.File, opts Options) (*Group, error) {
	defer closeFiles(files)
	opts, err := opts.withDefaults()
	if err != nil {
		return nil, err
	}
	if len(files) == 0 || len(files) > MaxWorkers {
		return nil, fmt.Errorf("adopt %d listeners: want 1 to %d", len(files), MaxWorkers)
	}
	g := new(Group)
	for _, file := range files {
		listener, err := inherit(file)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("adopt listener: %w", err), g.Close())
		}
		g.listeners = append(g.listeners, listener)
	}
	if err := g.start(opts); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	if len(g.listeners) != opts.Workers {
		opts.Logger.Warn("on plain sockets the number of workers changes only at a restart",
			"workers", len(g.listeners), "wanted", opts.Workers)
	}
	return g, nil
}

// Probe returns why this process could not steer, or nil if it could.
func Probe() error {
	g, err := Listen("127.0.0.1:0", Options{Mode: On})
	if err != nil {
		return err
	}
	return g.Close()
}

// start turns steering on, or settles for plain sockets if the mode allows, and reports which.
func (g *Group) start(opts Options) error {
	if opts.Mode == Off {
		g.status = Status{Reason: bpf.Disabled, Detail: "the fast path is turned off"}
	} else if err := g.steer(opts.Workers); err == nil {
		g.status = Status{Active: true}
	} else if opts.Mode == On {
		return fmt.Errorf("the fast path is required but unavailable: %w", err)
	} else {
		g.status = Status{Reason: bpf.ReasonFor(err), Detail: err.Error()}
	}

	if g.status.Active {
		opts.Logger.Info("steering connections in the kernel", "workers", len(g.listeners))
	} else {
		detach(g.listeners[0]) // a predecessor's program would steer by counts that nobody keeps
		opts.Logger.Info("using plain sockets", "reason", g.status.Reason, "detail", g.status.Detail)
	}
	bpf.Report(opts.Metrics, "steer", g.status.Reason)
	opts.Metrics.GetOrCreateGauge("warmpath_fastpath_steered_total", func() float64 { return float64(g.Steered()) })
	opts.Metrics.GetOrCreateGauge("warmpath_fastpath_migrated_total", func() float64 { return float64(g.Migrated()) })
	return nil
}

// steer attaches a new program, and leaves the group with the given number of listeners.
func (g *Group) steer(workers int) error {
	p, err := loadProgram(workers)
	if err != nil {
		return err
	}
	if err = g.grow(workers); err == nil {
		err = p.attach(g.listeners[:workers])
	}
	if err != nil {
		return errors.Join(err, p.close())
	}
	for _, surplus := range g.listeners[workers:] {
		_ = surplus.Close() // its queue migrates when the predecessor closes it too
	}
	g.listeners, g.program = g.listeners[:workers], p
	return nil
}

func (g *Group) grow(workers int) error {
	for len(g.listeners) < workers {
		listener, err := join(g.listeners[0])
		if err != nil {
			return err
		}
		g.listeners = append(g.listeners, listener)
	}
	return nil
}

// Listeners returns one *net.TCPListener for each worker. The caller must accept from all of them.
func (g *Group) Listeners() []net.Listener { return slices.Clone(g.listeners) }

// Addr returns the group's address, with the port that the kernel chose if it was 0.
func (g *Group) Addr() net.Addr { return g.listeners[0].Addr() }

// Status says whether the group steers.
func (g *Group) Status() Status { return g.status }

// Opened counts a connection accepted from Listeners()[worker].
func (g *Group) Opened(worker int) {
	if g.program != nil {
		g.program.addConnections(worker, 1)
	}
}

// Settled reports, once for each connection, that it has shown whether it brings a stream. Until then,
// or for 250 ms at most, it is steered around as if it did.
func (g *Group) Settled(worker int) {
	if g.program != nil {
		g.program.settled(worker)
	}
}

// AddStreams changes a worker's count of open streams. It may be called after Close.
func (g *Group) AddStreams(worker, n int) {
	if g.program != nil {
		g.program.addStreams(worker, n)
	}
}

// Closed undoes one Opened. It may be called after Close.
func (g *Group) Closed(worker int) {
	if g.program != nil {
		g.program.addConnections(worker, -1)
	}
}

// Steered returns how many handshakes the program has given to a worker.
func (g *Group) Steered() (n uint64) {
	if g.program != nil {
		n, _ = g.program.totals()
	}
	return n
}

// Migrated returns how many connections the program has rescued from a closed listener.
func (g *Group) Migrated() (n uint64) {
	if g.program != nil {
		_, n = g.program.totals()
	}
	return n
}

// Files returns copies of the listeners' descriptors, for a successor to Adopt. The caller closes
// them once they are passed on.
func (g *Group) Files() ([]*os.File, error) {
	var files []*os.File
	for _, listener := range g.listeners {
		file, err := duplicate(listener)
		if err != nil {
			closeFiles(files)
			return nil, fmt.Errorf("copy listener: %w", err)
		}
		files = append(files, file)
	}
	return files, nil
}

// Reclaim restores this group's way of steering after a successor adopted it and then failed.
// Connections are served in the meantime, but may be spread unevenly.
func (g *Group) Reclaim() error {
	if g.program == nil {
		detach(g.listeners[0])
		return nil
	}
	return g.program.attach(g.listeners)
}

// Close closes this process's listeners, those that are still open. A successor is not affected.
func (g *Group) Close() error {
	var errs []error
	for _, listener := range g.listeners {
		if err := listener.Close(); !errors.Is(err, net.ErrClosed) {
			errs = append(errs, err)
		}
	}
	if g.program != nil {
		errs = append(errs, g.program.close())
	}
	return errors.Join(errs...)
}

func closeFiles(files []*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}
