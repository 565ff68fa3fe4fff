package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"warmpath/daemon/admin"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
	"warmpath/daemon/membership"
	"warmpath/daemon/state"
	"warmpath/daemon/upgrade"
)

// The values that an upgrade shares, in the formats of state.json and discovery.json.
const (
	sharedState     = "state"
	sharedDiscovery = "discovery"
	sharedVersion   = 1
)

// adminCallsTimeout bounds the calls to the admin API of the other process of an upgrade.
const adminCallsTimeout = 10 * time.Second

func (d *Daemon) sharedValues() []upgrade.Shared {
	merge := func(before, after []byte) error {
		err := state.MergeExports(d.store, before, after)
		d.syncFleet()
		return err
	}
	return []upgrade.Shared{
		{Name: sharedState, Version: sharedVersion, Export: d.store.Export, Merge: merge},
		{Name: sharedDiscovery, Version: sharedVersion, Export: d.discovery.Export},
	}
}

// inheritState takes what a predecessor without a state directory holds in memory. It comes before
// the fleet is first gathered, so that added engines are probed and get their affinity.
func (d *Daemon) inheritState(ctx context.Context, c *config.Config) error {
	if d.predecessorNeedsAsking() {
		d.askPredecessor(ctx, c)
		return nil
	}
	for name, inherit := range map[string]func([]byte) error{sharedState: d.store.Inherit, sharedDiscovery: d.discovery.Inherit} {
		data := d.process.InheritedValue(name, sharedVersion)
		if data == nil {
			continue
		}
		if err := inherit(data); err != nil {
			return fmt.Errorf("take over the running process's %s: %w", name, err)
		}
	}
	return nil
}

// passOnChange makes a stored change hold in a successor too, if one has taken over meanwhile.
func (d *Daemon) passOnChange() error {
	if err := d.process.Sync(); err != nil && !d.store.Durable() {
		return admin.Errorf(http.StatusServiceUnavailable, "not_stored", "an upgrade has replaced this process, and the new one may lack the change; send it again: %v", err)
	}
	return nil
}

// predecessorNeedsAsking reports whether only the predecessor's admin API can tell what operators have changed.
func (d *Daemon) predecessorNeedsAsking() bool {
	return d.process.Inherited() && !d.store.Durable() && d.process.InheritedValue(sharedState, sharedVersion) == nil
}

// askPredecessor replaces the state with what the predecessor's /api/status shows of its own.
func (d *Daemon) askPredecessor(ctx context.Context, c *config.Config) {
	ctx, cancel := context.WithTimeout(ctx, adminCallsTimeout)
	defer cancel()
	var status *api.Status
	client, err := lentAdminClient(d.process.LentAddress(adminFiles), c)
	if err == nil {
		status, err = client.Status(ctx)
	}
	if err == nil {
		_, err = d.store.Update(func(s *state.State) { *s = stateShownBy(status, c) })
	}
	if err != nil {
		d.logger.Warn("the previous process's drains and its added and removed endpoints may be lost; check them", "cause", err)
	}
}

func stateShownBy(status *api.Status, c *config.Config) state.State {
	shown := state.State{Removed: status.Removed}
	// Drains in etcd are read from there. A copy here would outlast an undrain on another balancer.
	if !slices.ContainsFunc(status.Discovery, func(s api.Source) bool { return s.Kind == "etcd" }) {
		shown.Drained = status.Drained
	}
	for _, e := range status.Endpoints {
		if e.Source != membership.SourceAPI {
			continue
		}
		// The status shows endpoint_defaults filled in. They stay defaults, which a reload can change.
		added := state.Endpoint{URL: e.URL}
		if e.Pool != strings.Join(c.EndpointDefaults.Pool, ",") && !strings.Contains(e.Pool, ",") {
			added.Pool = e.Pool
		}
		if e.Role != c.EndpointDefaults.Role {
			added.Role = e.Role
		}
		shown.Endpoints = append(shown.Endpoints, added)
	}
	shown.Endpoints = slices.Compact(shown.Endpoints) // ranks
	return shown
}

// tellSuccessor repeats the operators' changes to a successor that has no other way to get them.
// This process's admin listener must be closed.
func (d *Daemon) tellSuccessor(ctx context.Context) {
	stored := d.store.Load()
	if d.store.Durable() || d.process.SuccessorShares() || reflect.ValueOf(stored).IsZero() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), adminCallsTimeout)
	defer cancel()
	// The successor has just read the file, which may have changed since this process did.
	c, err := d.opts.Source.Load()
	if err == nil && c.Admin.Listen != d.settings.Load().Admin.Listen {
		err = errors.New("its admin listener has another address")
	}
	var client *api.Client
	if err == nil {
		client, err = lentAdminClient(d.AdminAddr(), c)
	}
	if err == nil {
		err = repeatChanges(ctx, client, stored)
	}
	if err != nil {
		d.logger.Warn("the new process may lack drains and added or removed endpoints; check them", "cause", err)
	}
}

func repeatChanges(ctx context.Context, client *api.Client, stored state.State) error {
	var errs []error
	note := func(_ []api.Endpoint, err error) { errs = append(errs, err) }
	for _, url := range stored.Drained {
		if !slices.ContainsFunc(stored.Endpoints, func(e state.Endpoint) bool { return e.URL == url }) {
			note(client.Drain(ctx, url))
		}
	}
	for _, url := range stored.Removed {
		note(client.Remove(ctx, url))
	}
	for _, e := range stored.Endpoints {
		note(client.Add(ctx, api.Target{URL: e.URL, Pool: e.Pool, Role: e.Role}))
		if slices.Contains(stored.Drained, e.URL) {
			note(client.Drain(ctx, e.URL))
		}
	}
	return errors.Join(errs...)
}

// lentAdminClient calls the process that accepts on an admin socket which went from one process to the other.
func lentAdminClient(address net.Addr, c *config.Config) (*api.Client, error) {
	if address == nil {
		return nil, errors.New("no admin listener was handed over")
	}
	if c.Admin.TLS == nil {
		return api.NewClient(address.String(), c.Admin.Token.Value())
	}
	client, err := api.NewClient("https://"+address.String(), c.Admin.Token.Value())
	if err != nil {
		return nil, err
	}
	// The hand-over says who is behind the socket, and the certificate need not name this address.
	return client.WithTLS(&tls.Config{InsecureSkipVerify: true}), nil
}
