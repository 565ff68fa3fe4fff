// Package demo runs the daemon over simulated engines, and shows conversations returning to warm caches.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	tokenizer "warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/load"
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
	args := []string{"serve", "--listen", opts.Listen, "--admin-listen", opts.AdminListen, "--tokenizer", "demo=" + dir}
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
		err := show(serving, opts, urls)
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

func show(ctx context.Context, opts Options, urls []string) error {
	if err := awaitEngines(ctx, opts.AdminListen, urls); err != nil {
		return err
	}
	fmt.Fprintf(opts.Out, "\nwarmpath serves the model \"demo\" on http://%s, over %d simulated engines:\n", opts.Listen, engines)
	for i, url := range urls {
		fmt.Fprintf(opts.Out, "  %c  %s\n", 'A'+i, url)
	}
	fmt.Fprintf(opts.Out, "\nSending %d conversations that share a system prompt, %d turns each.\n\n", conversations, turns)
	route := "http://" + opts.Listen + "/v1/chat/completions"
	samples, err := converse(ctx, route)
	if err != nil {
		return err
	}
	printTurns(opts.Out, samples, urls)
	fmt.Fprintf(opts.Out, `
Try it (the engines answer in made-up words):
  curl -i %s -H 'Content-Type: application/json' -d '{"model":"demo","stream":true,"messages":[{"role":"user","content":"Hello"}]}'
The status page is at http://%s/. Ctrl-C stops everything.
`, route, opts.AdminListen)
	return nil
}

// awaitEngines waits until the daemon knows the models of these very engines.
func awaitEngines(ctx context.Context, admin string, urls []string) error {
	client, err := api.NewClient(admin, "")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for {
		endpoints, err := client.Endpoints(ctx)
		endpoints = slices.DeleteFunc(endpoints, func(e api.Endpoint) bool { return len(e.Models) == 0 || !slices.Contains(urls, e.URL) })
		if len(endpoints) == len(urls) {
			return nil
		}
		select {
		case <-time.After(50 * time.Millisecond):
		case <-ctx.Done():
			return errors.Join(fmt.Errorf("the daemon found %d of %d engines", len(endpoints), len(urls)), err)
		}
	}
}

// converse holds every conversation at once, and returns the samples by conversation and turn.
func converse(ctx context.Context, route string) (samples [conversations][turns]load.Sample, err error) {
	client := load.NewClient()
	defer client.CloseIdleConnections()
	system := load.Prose(rand.New(rand.NewPCG(0, 0)), 1500)
	var failures [conversations]error
	var all sync.WaitGroup
	for i := range conversations {
		all.Go(func() {
			random := rand.New(rand.NewPCG(uint64(i), 1))
			chat := load.Chat{Model: "demo", MaxTokens: 24, Stream: true}
			chat.Say("system", system)
			for turn, size := 0, 6000; turn < turns && failures[i] == nil; turn, size = turn+1, 200 {
				chat.Say("user", load.Prose(random, size))
				s := load.Send(ctx, client, route, chat.Body())
				samples[i][turn], failures[i] = s, s.Err
				chat.Say("assistant", s.Text)
			}
		})
	}
	all.Wait()
	return samples, errors.Join(failures[:]...)
}

// printTurns shows the engines' own counts of cached tokens, not the daemon's predictions.
func printTurns(w io.Writer, samples [conversations][turns]load.Sample, urls []string) {
	engineOf := func(s load.Sample) int {
		return slices.Index(urls, s.Header.Get("X-Warmpath-Endpoint"))
	}
	fmt.Fprintln(w, "  conversation  turn  engine  prompt tokens  cached  first token")
	var returned, prompt, cached int
	for i, conversation := range samples {
		for turn, s := range conversation {
			fmt.Fprintf(w, "  %12d  %4d  %6c  %13d  %5d%%  %8d ms\n", i+1, turn+1, 'A'+engineOf(s), s.PromptTokens,
				100*s.CachedTokens/max(s.PromptTokens, 1), s.TTFT.Milliseconds())
			if turn == 0 {
				continue
			}
			prompt, cached = prompt+s.PromptTokens, cached+s.CachedTokens
			if engineOf(s) == engineOf(conversation[turn-1]) {
				returned++
			}
		}
	}
	fmt.Fprintf(w, "\n%d of %d follow-ups returned to their engine, which had %d%% of their tokens cached.\n",
		returned, conversations*(turns-1), 100*cached/max(prompt, 1))
}
