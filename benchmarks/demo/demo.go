// Package demo runs the daemon over simulated engines, and sets its policy beside round robin.
package demo

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	tokenizer "warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/tokenpool"
)

const (
	engines       = 4
	conversations = 6
	turns         = 3
)

// Options says where the daemon is, and where it listens.
type Options struct {
	Warmpath    string // the daemon's program
	Listen      string
	AdminListen string
	Out         io.Writer // the demo's own text
	Log         io.Writer // the daemon's log
}

// Tokenize adapts a real tokenizer for engine.Options.
func Tokenize(encoder *tokenpool.Encoder) func(body []byte, chat bool) ([]uint32, error) {
	return func(body []byte, chat bool) ([]uint32, error) {
		if chat {
			return encoder.Encode(tokenpool.Chat, body)
		}
		return encoder.Encode(tokenpool.Completion, body)
	}
}

// TokenizeAPI does the same for the Messages and Responses routes.
func TokenizeAPI(encoder *tokenpool.Encoder) func(body []byte, messages bool) ([]uint32, error) {
	return func(body []byte, messages bool) ([]uint32, error) {
		if messages {
			return encoder.Encode(tokenpool.Messages, body)
		}
		return encoder.Encode(tokenpool.Responses, body)
	}
}

// Run shows the demo, then serves until ctx ends.
func Run(ctx context.Context, opts Options) error {
	dir, err := os.MkdirTemp("", "warmpath-demo")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := tokenizer.Write(dir); err != nil {
		return err
	}
	// The encoder stays open: an engine's handlers may outlast the closing of its sockets.
	encoder, err := tokenpool.OpenEncoder(tokenpool.Model{Path: dir})
	if err != nil {
		return err
	}
	config := filepath.Join(dir, "warmpath.yaml")
	if err := writePolicy(config, "round-robin"); err != nil {
		return err
	}
	args := []string{"serve", "--config", config, "--listen", opts.Listen, "--admin-listen", opts.AdminListen, "--tokenizer", "demo=" + dir}
	var urls []string
	for range engines {
		server, err := engine.Start(engine.Options{Tokenize: Tokenize(encoder), TokenizeAPI: TokenizeAPI(encoder), NoRecords: true, MaxModelLen: 131072})
		if err != nil {
			return err
		}
		defer server.Close()
		urls, args = append(urls, server.URL), append(args, "--endpoint", server.URL)
	}

	// serving ends when the daemon does, so that nothing below waits on one that has failed.
	serving, stop := context.WithCancel(ctx)
	defer stop()
	daemon := exec.CommandContext(serving, opts.Warmpath, args...)
	daemon.Stdout, daemon.Stderr, daemon.Env = opts.Log, opts.Log, append(os.Environ(), "STATE_DIRECTORY=")
	// In a group of its own, the daemon gets one signal for one Ctrl-C.
	daemon.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	daemon.Cancel, daemon.WaitDelay = func() error { return daemon.Process.Signal(syscall.SIGTERM) }, 5*time.Second
	if err := daemon.Start(); err != nil {
		return fmt.Errorf("start the daemon (make build makes it): %w", err)
	}
	shown := make(chan error, 1)
	go func() {
		err := show(serving, opts, config, urls)
		if err != nil && serving.Err() == nil {
			stop()
			shown <- err
		}
		close(shown)
	}()
	_ = daemon.Wait() // its state is reported below
	stop()
	if err := <-shown; err != nil || ctx.Err() != nil {
		return err
	}
	return fmt.Errorf("the daemon ended (%v); if its ports are taken, choose others: make run RUNFLAGS='--listen ADDR --admin-listen ADDR'", daemon.ProcessState)
}

func writePolicy(config, policy string) error {
	return os.WriteFile(config, []byte("policy: "+policy+"\n"), 0o600)
}

func show(ctx context.Context, opts Options, config string, urls []string) error {
	admin, err := api.NewClient(opts.AdminListen, "")
	if err != nil {
		return err
	}
	if err := awaitDaemon(ctx, admin, urls); err != nil {
		return err
	}
	fmt.Fprintf(opts.Out, "\nwarmpath serves the model \"demo\" on http://%s, over %d simulated engines:\n", opts.Listen, engines)
	for i, url := range urls {
		fmt.Fprintf(opts.Out, "  %c  %s\n", 'A'+i, url)
	}
	fmt.Fprintf(opts.Out, "\nSending %d conversations of %d turns by round robin, and then as many by warmpath's policy.\n", conversations, turns)
	route := "http://" + opts.Listen + "/v1/chat/completions"
	inTurn, err := converse(ctx, route, 1)
	if err != nil {
		return err
	}
	if err := writePolicy(config, "prefix"); err != nil {
		return err
	}
	if err := admin.Call(ctx, http.MethodPost, "/api/reload", nil, new(api.Status)); err != nil {
		return err
	}
	byPrefix, err := converse(ctx, route, 2)
	if err != nil {
		return err
	}
	printTurns(opts.Out, urls, inTurn, byPrefix)
	fmt.Fprintf(opts.Out, `
Try it (the engines answer in made-up words):
  curl -i %s -H 'Content-Type: application/json' -d '{"model":"demo","stream":true,"messages":[{"role":"user","content":"Hello"}]}'
The status page is at http://%s/. Ctrl-C stops everything.
`, route, opts.AdminListen)
	return nil
}

// awaitDaemon waits until the daemon knows the models of these very engines, and has loaded its tokenizer.
func awaitDaemon(ctx context.Context, admin *api.Client, urls []string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for {
		status, err := admin.Status(ctx)
		if err == nil {
			found := slices.DeleteFunc(status.Endpoints, func(e api.Endpoint) bool { return len(e.Models) == 0 || !slices.Contains(urls, e.URL) })
			loaded := slices.ContainsFunc(status.Tokenizers, func(t api.Tokenizer) bool { return t.State != tokenpool.StateLoading })
			if loaded && len(found) == len(urls) {
				return nil
			}
			err = fmt.Errorf("the daemon found %d of %d engines, and its tokenizers are %v", len(found), len(urls), status.Tokenizers)
		}
		select {
		case <-time.After(50 * time.Millisecond):
		case <-ctx.Done():
			return err
		}
	}
}
