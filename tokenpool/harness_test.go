package tokenpool

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"warmpath/assets/demo"
	"warmpath/guards/polltest"
	"warmpath/tokenpool/native"
)

// patience is a budget that no machine misses.
const patience = 2 * time.Minute

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var eventually = polltest.Eventually

func demoFolder(t testing.TB) string {
	dir := t.TempDir()
	check(t, demo.Write(dir))
	return dir
}

func write(t testing.TB, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	check(t, os.WriteFile(path+".new", []byte(content), 0o644))
	check(t, os.Rename(path+".new", path))
	return path
}

// demoEncoder returns the demo tokenizer with the template, or with its own if that is empty.
func demoEncoder(t testing.TB, template string) *Encoder {
	t.Helper()
	asset := must(demo.Asset())
	if template != "" {
		asset.Template = template
	}
	encoder, err := NewEncoder(asset, Model{})
	check(t, err)
	t.Cleanup(encoder.Close)
	return encoder
}

// run runs the pool until stop is called or the test ends, and checks that it leaves nothing behind.
func run(t testing.TB, pool *Pool) (stop func()) {
	handles := native.OpenHandles()
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := pool.Run(ctx); err != nil {
			t.Error(err)
		}
	}()
	stop = func() { cancel(); <-ended }
	t.Cleanup(func() {
		stop()
		if left := native.OpenHandles() - handles; left != 0 || pool.queue.size() != 0 {
			t.Errorf("the pool left %d native handles and %d queued bytes", left, pool.queue.size())
		}
	})
	return stop
}

func start(t testing.TB, options Options, config Config) *Pool {
	t.Helper()
	if options.RetryInterval == 0 {
		options.RetryInterval = 10 * time.Millisecond
	}
	if options.Nice == 0 {
		options.Nice = 1
	}
	pool, err := New(options)
	check(t, err)
	run(t, pool)
	configure(t, pool, config)
	return pool
}

func configure(t testing.TB, pool *Pool, config Config) {
	t.Helper()
	if config.Budget == 0 {
		config.Budget = patience
	}
	check(t, pool.Configure(context.Background(), config))
	check(t, pool.Wait(context.Background()))
}

// one configures the model "m" with a folder.
func one(dir string) Config { return Config{Models: []Model{{Name: "m", Path: dir}}} }

func tokenize(t testing.TB, pool *Pool, request Request) Result {
	t.Helper()
	if request.Model == "" {
		request.Model = "m"
	}
	var result Result
	check(t, pool.Tokenize(context.Background(), request, &result))
	return result
}

// chat returns a request whose messages alternate between user and assistant.
func chat(contents ...string) []byte {
	type message struct {
		Role    string `json:"role"`
		Content string `json:"content"`
	}
	var messages []message
	for i, content := range contents {
		messages = append(messages, message{[]string{"user", "assistant"}[i%2], content})
	}
	var body strings.Builder
	encoder := json.NewEncoder(&body)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(map[string]any{"model": "m", "messages": messages}); err != nil {
		panic(err)
	}
	return []byte(body.String())
}

var corpusWords = strings.SplitAfter(demo.Corpus, " ")

// prose returns at least size bytes of prose and code that no other seed gives.
func prose(seed uint64, size int) string {
	random := rand.New(rand.NewPCG(seed, 0))
	var text strings.Builder
	for text.Len() < size {
		at := random.IntN(len(corpusWords) - 12)
		for _, word := range corpusWords[at : at+3+random.IntN(9)] {
			if text.Len() < size && len(word) < 40 {
				text.WriteString(word)
			}
		}
		if random.IntN(4) == 0 {
			fmt.Fprintf(&text, "x%x ", random.IntN(1<<12))
		}
	}
	return text.String()
}

// wholeIDs encodes a chat request in one piece, with no slicing and no cache.
func wholeIDs(encoder *Encoder, body []byte) []uint32 {
	return must(encoder.EncodeText(must(encoder.Render(Chat, body))[0]))
}
