package daemon

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
	"warmpath/l7/picker"
	"warmpath/l7/router"
)

// The picker's listeners are lent like clientFiles.
const (
	pickerFiles       = "picker "
	pickerHealthFiles = "picker health "
)

// pickerParts is the endpoint picker and its sockets. Each is nil unless it is configured.
type pickerParts struct {
	server               *picker.Server
	socket, healthSocket *net.TCPListener
}

// listenPicker opens the picker's listeners, or adopts a predecessor's.
func (d *Daemon) listenPicker(_ context.Context, c *config.Config) (err error) {
	p := &d.picker
	if c.Picker.Listen == "" {
		return nil
	}
	if p.socket, err = d.listenTCP(pickerFiles, c.Picker.Listen); err != nil {
		return fmt.Errorf("open the picker's listener: %w", err)
	}
	d.undo = append(d.undo, func() { p.socket.Close() })
	if c.Picker.HealthListen == "" {
		return nil
	}
	if p.healthSocket, err = d.listenTCP(pickerHealthFiles, c.Picker.HealthListen); err != nil {
		return fmt.Errorf("open the picker's health listener: %w", err)
	}
	d.undo = append(d.undo, func() { p.healthSocket.Close() })
	return nil
}

// startPicker follows the start of the edge, whose limits it shares.
func (d *Daemon) startPicker(c *config.Config) {
	p := &d.picker
	if p.socket == nil {
		return
	}
	opts := picker.Options{Router: d.router, Recorder: d.recorder, Tracer: d.tracer, Edge: d.edge, Listener: p.socket, Logger: d.logger, Metrics: d.metrics}
	if p.healthSocket != nil {
		opts.HealthListener = p.healthSocket
	}
	if !c.Picker.Plaintext {
		opts.TLS = d.currentTLS(func(s *settings) *tls.Config { return s.pickerTLS })
	}
	p.server = picker.Start(opts)
	p.configure(c)
	d.logger.Info("picking endpoints for gateways", "listen", p.status().Listen, "health", p.status().HealthListen, "tls", opts.TLS != nil)
}

func (p *pickerParts) configure(c *config.Config) {
	if p.server != nil {
		p.server.SetObjectives(c.Picker.Objectives)
	}
}

// stopPicker takes requests for at least delay, and lets the open ones finish until overdue ends.
func (d *Daemon) stopPicker(overdue context.Context, delay time.Duration) {
	if d.picker.server == nil {
		return
	}
	var err error
	if d.isReplaced() {
		err = d.picker.server.HandOver(overdue)
	} else {
		err = d.picker.server.Stop(overdue, max(delay, d.opts.IdleGrace))
	}
	if err != nil {
		d.logger.Warn("shutdown_grace has passed", "cause", err)
	}
}

// lend adds the picker's sockets to the files for a successor. The caller closes them.
func (p *pickerParts) lend(files map[string][]*os.File, c *config.Config) error {
	for name, socket := range map[string]*net.TCPListener{pickerFiles + c.Picker.Listen: p.socket, pickerHealthFiles + c.Picker.HealthListen: p.healthSocket} {
		if socket == nil {
			continue
		}
		file, err := socket.File()
		if err != nil {
			return err
		}
		files[name] = []*os.File{file}
	}
	return nil
}

func (p *pickerParts) status() *api.Picker {
	if p.socket == nil {
		return nil
	}
	status := &api.Picker{Listen: p.socket.Addr().String()}
	if p.healthSocket != nil {
		status.HealthListen = p.healthSocket.Addr().String()
	}
	return status
}

// explain answers as the picker would if there is no proxy, or if the request has a gateway's hints.
func (d *Daemon) explain(ctx context.Context, path string, header http.Header, body []byte) (*router.Explanation, error) {
	if server := d.picker.server; server != nil && (d.group == nil || server.HasHints(header)) {
		return server.Explain(ctx, path, header, body)
	}
	return d.router.Explain(ctx, path, header, body)
}

// routerReady returns nil if some endpoint can take a request by a way that the daemon serves.
func (d *Daemon) routerReady() error {
	if d.group == nil {
		return d.router.ReadyFor(&router.Gateway{})
	}
	return d.router.Ready()
}

// noProxy is the address of a proxy that is off.
type noProxy struct{}

func (noProxy) Network() string { return "tcp" }
func (noProxy) String() string  { return config.ListenOff }
