package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"warmpath/daemon/admin/api"
)

func runDrain(ctx context.Context, e *env, args []string) error {
	flags := newFlags("drain HOST-OR-URL [--move] [--wait] [--timeout DURATION]")
	connect := e.adminFlags(flags)
	move := flags.Bool("move", false, "continue the open streams on other endpoints; needs streams.resume")
	waiting := waitFlags(flags, "show the remaining streams, and exit 0 once there are none on any balancer")
	targets, err := e.parse(flags, args, 1)
	if err != nil {
		return err
	}
	if err := waiting.check(); err != nil {
		return err
	}
	drain := (*api.Client).Drain
	if *move {
		drain = (*api.Client).DrainAndMove
	}
	client, endpoints, err := changeDrain(ctx, connect, targets, drain)
	if err != nil {
		return err
	}
	watch := drainWatch{e, map[string]string{}}
	if done := watch.show(endpoints); done || !waiting.wait {
		return nil
	}
	return waiting.until(ctx, client, "the drain stays", watch.look)
}

func runUndrain(ctx context.Context, e *env, args []string) error {
	flags := newFlags("undrain HOST-OR-URL [--wait] [--timeout DURATION]")
	connect := e.adminFlags(flags)
	waiting := waitFlags(flags, "exit 0 once every endpoint that it names is healthy")
	targets, err := e.parse(flags, args, 1)
	if err != nil {
		return err
	}
	if err := waiting.check(); err != nil {
		return err
	}
	client, endpoints, err := changeDrain(ctx, connect, targets, (*api.Client).Undrain)
	if err != nil {
		return err
	}
	if len(endpoints) == 0 {
		fmt.Fprintf(e.stdout, "%s: no longer drained, and not in the fleet at present\n", targets[0])
	}
	watch := undrainWatch{e, targets[0], map[string]string{}}
	if done := watch.show(endpoints); done || !waiting.wait {
		return nil
	}
	return waiting.until(ctx, client, "it stays undrained", watch.look)
}

type drainChange func(*api.Client, context.Context, string) ([]api.Endpoint, error)

// changeDrain falls back on a host name's addresses, by which DNS discovery and most files know a node.
func changeDrain(ctx context.Context, connect func() (*api.Client, error), targets []string, change drainChange) (*api.Client, []api.Endpoint, error) {
	if len(targets) == 0 {
		return nil, nil, usagef("name a host, or an endpoint's URL")
	}
	client, err := connect()
	if err != nil {
		return nil, nil, err
	}
	host := targets[0]
	endpoints, err := change(client, ctx, host)
	if _, notAddress := netip.ParseAddr(host); !unknownTarget(err) || notAddress == nil || strings.ContainsAny(host, ":/") {
		return client, endpoints, err
	}
	addresses, _ := net.DefaultResolver.LookupHost(ctx, host)
	for _, address := range addresses {
		found, failure := change(client, ctx, address)
		if unknownTarget(failure) {
			continue
		}
		if endpoints, err = append(endpoints, found...), failure; err != nil {
			break
		}
	}
	return client, endpoints, err
}

func unknownTarget(err error) bool {
	refusal, ok := errors.AsType[*api.Error](err)
	return ok && refusal.Status == http.StatusNotFound
}

// drainWatch prints a line whenever an endpoint's drain moves on.
type drainWatch struct {
	*env
	shown map[string]string // by endpoint id
}

func (w drainWatch) show(endpoints []api.Endpoint) (done bool) {
	done = true
	for _, endpoint := range endpoints {
		var waits []string
		if endpoint.Inflight > 0 {
			waits = append(waits, count(endpoint.Inflight, "stream")+" open")
		}
		if endpoint.InflightElsewhere > 0 {
			waits = append(waits, count(endpoint.InflightElsewhere, "stream")+" open in other processes")
		}
		if endpoint.Unconfirmed > 0 {
			waits = append(waits, "waiting to hear from "+count(endpoint.Unconfirmed, "other balancer"))
		}
		line := "drained"
		if len(waits) > 0 {
			line, done = strings.Join(waits, ", "), false
		}
		if line != w.shown[endpoint.ID] {
			w.shown[endpoint.ID] = line
			fmt.Fprintf(w.stdout, "%s: %s\n", plain(endpoint.ID), line)
		}
	}
	return done
}

func (w drainWatch) look(all []api.Endpoint) (done bool, _ error) {
	// An endpoint that left the fleet stays listed for as long as it has streams.
	watched := slices.DeleteFunc(all, func(e api.Endpoint) bool { return w.shown[e.ID] == "" })
	for _, endpoint := range watched {
		if !isDrained(endpoint) {
			return false, fmt.Errorf("%s is no longer drained", plain(endpoint.ID))
		}
	}
	return w.show(watched), nil
}

func isDrained(e api.Endpoint) bool {
	return e.State == api.StateDraining || e.State == api.StateDrained
}

// undrainWatch prints a line whenever an endpoint's state changes.
type undrainWatch struct {
	*env
	target string
	shown  map[string]string // by endpoint id
}

func (w undrainWatch) show(endpoints []api.Endpoint) (done bool) {
	done = len(endpoints) > 0
	for _, endpoint := range endpoints {
		done = done && endpoint.State == api.StateHealthy
		if endpoint.State != w.shown[endpoint.ID] {
			w.shown[endpoint.ID] = endpoint.State
			fmt.Fprintf(w.stdout, "%s: %s\n", plain(endpoint.ID), plain(endpoint.State))
		}
	}
	return done
}

// look also finds the endpoints that have joined the fleet since the undrain.
func (w undrainWatch) look(all []api.Endpoint) (done bool, _ error) {
	watched := slices.DeleteFunc(all, func(e api.Endpoint) bool {
		u, err := url.Parse(e.URL)
		return w.shown[e.ID] == "" && (err != nil || !slices.Contains([]string{e.URL, u.Host, u.Hostname()}, strings.TrimRight(w.target, "/")))
	})
	if i := slices.IndexFunc(watched, isDrained); i >= 0 {
		return false, fmt.Errorf("%s has been drained again", plain(watched[i].ID))
	}
	return w.show(watched), nil
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
