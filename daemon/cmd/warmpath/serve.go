package main

import (
	"context"
	"errors"
	"flag"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"warmpath/daemon"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
)

// idleGrace is longer than the pause between a busy client's requests, and short enough to wait out at Ctrl-C.
const idleGrace = 2 * time.Second

// sourceFlags declares the flags that make up a configuration.
func (e *env) sourceFlags(flags *flag.FlagSet) *config.Source {
	s := &config.Source{Getenv: e.getenv, Flags: config.Flags{Tokenizers: map[string]string{}}}
	f := &s.Flags
	flags.StringVar(&s.File, "config", "", "the YAML `FILE`, which the other flags override")
	flags.StringVar(&f.Listen, "listen", "", "`ADDR` for clients, or off for a picker alone (default "+config.DefaultListen+")")
	flags.StringVar(&f.AdminListen, "admin-listen", "", "`ADDR` for health, metrics and the API (default "+api.DefaultAddress+")")
	flags.StringVar(&f.PickerListen, "picker-listen", "", "`ADDR` for Envoy, to be its endpoint picker (default: off)")
	flags.StringVar(&f.PeersAdvertise, "peers-advertise", "", "`ADDR` by which the other balancers reach this one (default: that of peers.listen)")
	flags.Func("endpoint", "an engine's `URL`; give it once for each engine", func(url string) error {
		if strings.Contains(url, ",") {
			return errors.New("give --endpoint once for each engine")
		}
		f.Endpoints = append(f.Endpoints, url)
		return nil
	})
	flags.Func("tokenizer", "`MODEL=DIR`: a model's Hugging Face folder, for exact token counts; once for each model", func(value string) error {
		model, dir, _ := strings.Cut(value, "=")
		if model == "" || dir == "" || f.Tokenizers[model] != "" {
			return errors.New("want MODEL=DIR, once for each model")
		}
		f.Tokenizers[model] = dir
		return nil
	})
	flags.StringVar(&f.Policy, "policy", "", "`NAME` of the routing policy: prefix, round-robin or least-load (default prefix)")
	flags.Func("workers", "`N` listeners share the clients (default: one for each CPU, at most 8)", func(value string) (err error) {
		if f.Workers, err = strconv.Atoi(value); err != nil || f.Workers < 1 {
			return errors.New("want a number from 1 up")
		}
		return nil
	})
	flags.StringVar(&f.FastPath, "fast-path", "", "`MODE` of kernel steering: auto falls back to plain sockets, on refuses to, off never tries (default auto)")
	flags.BoolFunc("kernel-relay", "relay streamed events in the kernel", func(value string) error {
		on, err := strconv.ParseBool(value)
		f.KernelRelay = &on
		return err
	})
	return s
}

// usageIfFlags makes wrong usage of a configuration error that no file had a part in.
func usageIfFlags(err error) error {
	if invalid, ok := errors.AsType[*config.Error](err); ok && invalid.File == "" {
		return usagef("%v", err)
	}
	return err
}

func runServe(ctx context.Context, e *env, args []string) error {
	flags := newFlags("serve [--config FILE] [--endpoint URL]... [FLAGS]")
	source := e.sourceFlags(flags)
	if _, err := e.parse(flags, args, 0); err != nil {
		return err
	}
	// systemd joins several directories with colons.
	stateDir, _, _ := strings.Cut(e.getenv("STATE_DIRECTORY"), ":")

	// These are caught from the start, because by default each ends the process. SIGPIPE would do so
	// as soon as whoever reads the log went away.
	reloads, upgrades, ignored := make(chan os.Signal, 1), make(chan os.Signal, 1), make(chan os.Signal, 1)
	for sig, caught := range map[os.Signal]chan os.Signal{syscall.SIGHUP: reloads, syscall.SIGUSR2: upgrades, syscall.SIGPIPE: ignored} {
		signal.Notify(caught, sig)
		defer signal.Stop(caught)
	}
	d, err := daemon.Start(ctx, daemon.Options{
		Source: *source, StateDir: stateDir, Version: version, Log: e.stderr, Stdout: e.stdout, IdleGrace: idleGrace,
	})
	if err != nil {
		return usageIfFlags(err)
	}

	serving, stop := context.WithCancel(ctx)
	var signals sync.WaitGroup
	signals.Go(func() {
		// Both log their own failures.
		for {
			select {
			case <-reloads:
				_ = d.Reload(serving)
			case <-upgrades:
				_, _ = d.Upgrade(serving)
			case <-serving.Done():
				return
			}
		}
	})
	d.Run(ctx)
	stop()
	signals.Wait()
	return nil
}
