package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"warmpath/daemon/admin/api"
)

const (
	drainPoll = 250 * time.Millisecond
	// drainPatience is how many polls in a row may go unanswered, as they do over a restart.
	drainPatience = 40
)

func runDrain(ctx context.Context, e *env, args []string) error {
	flags := newFlags("drain HOST-OR-URL [--wait] [--timeout DURATION]")
	connect := e.adminFlags(flags)
	wait := flags.Bool("wait", false, "show the remaining streams, and exit 0 once there are none on any balancer")
	timeout := flags.Duration("timeout", 0, "with --wait, exit 1 after this `DURATION`; the drain stays")
	targets, err := e.parse(flags, args, 1)
	if err != nil {
		return err
	}
	if *timeout < 0 || *timeout > 0 && !*wait {
		return usagef("--timeout takes a positive duration, and needs --wait")
	}
	client, endpoints, err := changeDrain(ctx, connect, targets, (*api.Client).Drain)
	if err != nil {
		return err
	}
	watch := drainWatch{e, map[string]string{}}
	if done := watch.show(endpoints); done || !*wait {
		return nil
	}
	if *timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, *timeout, fmt.Errorf("%s passed", *timeout))
		defer cancel()
	}
	return watch.wait(ctx, client)
}

func runUndrain(ctx context.Context, e *env, args []string) error {
	flags := newFlags("undrain HOST-OR-URL")
	connect := e.adminFlags(flags)
	targets, err := e.parse(flags, args, 1)
	if err != nil {
		return err
	}
	_, endpoints, err := changeDrain(ctx, connect, targets, (*api.Client).Undrain)
	if err != nil {
		return err
	}
	if len(endpoints) == 0 {
		fmt.Fprintf(e.stdout, "%s: no longer drained, and not in the fleet at present\n", targets[0])
	}
	for _, endpoint := range endpoints {
		fmt.Fprintf(e.stdout, "%s: %s\n", plain(endpoint.ID), plain(endpoint.State))
	}
	return nil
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

func (w drainWatch) wait(ctx context.Context, client *api.Client) error {
	for unanswered := 0; ; {
		select {
		case <-ctx.Done():
			return fmt.Errorf("stopped waiting, and the drain stays: %w", context.Cause(ctx))
		case <-time.After(drainPoll):
		}
		all, err := client.Endpoints(ctx)
		if err != nil {
			if unanswered++; unanswered >= drainPatience {
				return err
			}
			continue
		}
		unanswered = 0
		// An endpoint that left the fleet stays listed for as long as it has streams.
		watched := slices.DeleteFunc(all, func(e api.Endpoint) bool { return w.shown[e.ID] == "" })
		for _, endpoint := range watched {
			if endpoint.State != api.StateDraining && endpoint.State != api.StateDrained {
				return fmt.Errorf("%s is no longer drained", plain(endpoint.ID))
			}
		}
		if w.show(watched) {
			return nil
		}
	}
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
