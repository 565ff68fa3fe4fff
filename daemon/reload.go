package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"warmpath/daemon/admin"
	"warmpath/daemon/config"
	"warmpath/l7/h2"
	"warmpath/l7/tracing"
)

var errStopping = errors.New("the daemon is stopping")

// settings is a configuration together with what had to be opened for it.
type settings struct {
	*config.Config
	clientTLS, adminTLS *tls.Config
	// pickerTLS is nil unless the picker speaks TLS.
	pickerTLS *tls.Config
	// tracing is nil while that is off.
	tracing *tracing.Setup
	logs
}

// prepare does what can fail about a configuration, and changes nothing.
func (d *Daemon) prepare(c *config.Config) (_ *settings, err error) {
	s := &settings{Config: c}
	if s.clientTLS, err = c.TLS.Config(d.logger); err != nil {
		return nil, fmt.Errorf("tls: %w", err)
	}
	if s.clientTLS != nil {
		s.clientTLS.NextProtos = []string{h2.Protocol, "http/1.1"}
	}
	if s.adminTLS, err = c.Admin.TLS.Config(d.logger); err != nil {
		return nil, fmt.Errorf("admin.tls: %w", err)
	}
	if s.pickerTLS, err = c.Picker.TLSConfig(d.logger); err != nil {
		return nil, fmt.Errorf("picker.tls: %w", err)
	}
	if s.tracing, err = d.tracer.Prepare(c.TracingSettings()); err != nil {
		return nil, fmt.Errorf("tracing: %w", err)
	}
	if s.logs, err = openLogs(c.Log, d.opts.Stdout); err != nil {
		return nil, err
	}
	return s, nil
}

// Reload reads the configuration again and applies all of it, or else none. Open requests, and
// all that was learnt of the endpoints that stay, are kept. The outcome is logged.
func (d *Daemon) Reload(ctx context.Context) error {
	d.changing.Lock()
	defer d.changing.Unlock()
	if d.retiring() {
		return errStopping
	}
	d.process.Reloading()
	err := d.reload(ctx)
	d.process.Reloaded(err)
	if err != nil {
		message := err.Error()
		d.reloadError.Store(&message)
		d.reloads("refused").Inc()
		for line := range strings.Lines(message) {
			d.logger.Error("reload refused; the previous configuration stays in force", "cause", strings.TrimSpace(line))
		}
		return err
	}
	d.reloadError.Store(nil)
	d.reloads("applied").Inc()
	d.logger.Info("configuration reloaded")
	return nil
}

func (d *Daemon) reload(ctx context.Context) error {
	c, err := d.opts.Source.Load()
	if err != nil {
		return err
	}
	if err := d.settings.Load().CheckReload(c); err != nil {
		return err
	}
	s, err := d.prepare(c)
	if err != nil {
		return err
	}
	// This is the last step that can fail, and when it does it has changed nothing.
	if err := d.configureFleet(ctx, c, c.Probes.Timeout); err != nil {
		s.close()
		return err
	}
	if err := d.tokens.Configure(d.life, c.TokenPoolConfig()); err != nil {
		d.logger.Error("the tokenizers keep their previous settings", "cause", err)
	}
	d.scheduler.Configure(c.SchedulerOptions())
	d.edge.SetLimits(c.EdgeLimits())
	d.edge.SetProxySenders(c.ProxySenders())
	d.picker.configure(c)
	s.attach(d.recorder)
	d.tracer.Apply(s.tracing)
	d.peers.configure(c)
	d.level.Set(c.Log.Threshold())
	c.LogWarnings(d.logger)
	d.settings.Swap(s).close()
	return nil
}

// retiring reports whether the daemon is on its way out. The caller holds changing.
func (d *Daemon) retiring() bool { return d.isReplaced() || d.stopping.Load() }

func (d *Daemon) isReplaced() bool {
	select {
	case <-d.replaced:
		return true
	default:
		return false
	}
}

func (d *Daemon) answerReload(r *http.Request) (any, error) {
	if err := d.Reload(context.WithoutCancel(r.Context())); err != nil {
		return nil, admin.Errorf(http.StatusConflict, "reload_refused", "%v", err)
	}
	return backend{d}.Status(), nil
}
