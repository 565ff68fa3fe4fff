package tokenpool

import (
	"bytes"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/tokenpool/native"
	"warmpath/tokenpool/slicer"
)

// flawed is the real fast encoder, except on texts that hold the trigger: there it fails, or gives a wrong id.
type flawed struct {
	slicer.FastEncoder
	trigger string
	err     error
}

func (f flawed) EncodeEach(on *native.Thread, texts [][]byte) ([][]uint32, error) {
	each, err := f.FastEncoder.EncodeEach(on, texts)
	for i, text := range texts {
		if err == nil && bytes.Contains(text, []byte(f.trigger)) {
			each[i][0]++
			err = f.err
		}
	}
	return each, err
}

// watched is a pool whose metrics and log a test can read. It rechecks only when the test asks.
type watched struct {
	*Pool
	set *metrics.Set
	log *os.File
}

func watch(t *testing.T, config Config, flaw flawed) watched {
	w := watched{set: metrics.NewSet(), log: must(os.Create(filepath.Join(t.TempDir(), "log")))}
	t.Cleanup(func() { check(t, w.log.Close()) })
	w.Pool = must(New(Options{Metrics: w.set, Logger: slog.New(slog.NewTextHandler(w.log, nil)), Nice: 1, RetryInterval: time.Hour}))
	if flaw.trigger != "" {
		w.newFast = func(tokenizer *native.Tokenizer) (slicer.FastEncoder, error) {
			return flawed{must(tokenizer.NewFast()), flaw.trigger, flaw.err}, nil
		}
	}
	run(t, w.Pool)
	configure(t, w.Pool, config)
	return w
}

func (w watched) wantFast(t *testing.T, state, reason string) {
	t.Helper()
	var exposed strings.Builder
	w.set.WritePrometheus(&exposed)
	got, logged := statusOf(w.Pool, "m"), string(must(os.ReadFile(w.log.Name())))
	if got.FastEncoder != state || !strings.Contains(got.FastEncoderReason, reason) || !strings.Contains(logged, reason) ||
		!strings.Contains(exposed.String(), `warmpath_fast_encoders{state="`+state+`"} 1`) {
		t.Errorf("want %s (%s), but the status is %+v, the log\n%s\nand the metrics\n%s", state, reason, got, logged, &exposed)
	}
}

// wantExact also checks which encoder had work.
func (w watched) wantExact(t *testing.T, reference *Encoder, body []byte, fast, library bool) {
	t.Helper()
	fastBefore, libraryBefore := w.fast.fastBytes.Get(), w.fast.libraryBytes.Get()
	result := tokenize(t, w.Pool, Request{Body: body})
	usedFast, usedLibrary := w.fast.fastBytes.Get() > fastBefore, w.fast.libraryBytes.Get() > libraryBefore
	if !result.Exact || !slices.Equal(result.IDs, wholeIDs(reference, body)) || usedFast != fast || usedLibrary != library {
		t.Errorf("%s with %d ids; by the fast encoder: %t, by the library: %t", result.Outcome, len(result.IDs), usedFast, usedLibrary)
	}
}

func TestReloadTurnsTheFastEncoderOffAndOn(t *testing.T) {
	reference, config := demoEncoder(t, ""), one(demoFolder(t))
	w := watch(t, config, flawed{})
	for seed, state := range []string{FastOn, FastOff, FastOn} {
		config.LibraryOnly = state == FastOff
		configure(t, w.Pool, config)
		w.wantFast(t, state, "")
		w.wantExact(t, reference, chat(prose(uint64(seed), 70_000), "Yes.", "Why?"), state == FastOn, state == FastOff)
	}
}

func TestLibraryEncodesWhatTheFastEncoderDoesNotCover(t *testing.T) {
	t.Run("a tokenizer", func(t *testing.T) {
		dir := demoFolder(t)
		write(t, dir, "tokenizer.json", `{"pre_tokenizer":{"type":"Whitespace"},"model":{"type":"WordLevel","unk_token":"?","vocab":{"?":0,"the":1}}}`)
		w := watch(t, one(dir), flawed{})
		w.wantFast(t, FastUnsupported, "pre-tokenizer is of another kind")
		w.wantExact(t, openFolder(t, Model{Path: dir}), chat("the cache"), false, true)
	})
	t.Run("a text", func(t *testing.T) {
		w := watch(t, one(demoFolder(t)), flawed{trigger: "xyzzy", err: errors.New("too hard")})
		w.wantExact(t, demoEncoder(t, ""), chat("xyzzy "+prose(1, 9000)), true, true)
		w.wantFast(t, FastOn, "")
	})
}

func TestFastEncoderThatFailsItsTrialIsNeverUsed(t *testing.T) {
	for trigger, trial := range map[string]string{"中文": "mixed text", "<|think|>": "added tokens", " погода": "vocabulary"} {
		w := watch(t, one(demoFolder(t)), flawed{trigger: trigger})
		w.wantFast(t, FastMismatch, "in the trial of "+trial)
		w.wantExact(t, demoEncoder(t, ""), chat(trigger), false, true)
	}
}

func TestOneMismatchTurnsTheFastEncoderOffAndDropsItsIDs(t *testing.T) {
	reference, config := demoEncoder(t, ""), one(demoFolder(t))
	w := watch(t, config, flawed{trigger: "xyzzy"})
	recheck := func(what string, done func() bool) {
		t.Helper()
		w.queue.askRecheck()
		eventually(t, what, done)
	}
	sound, secret := chat("Hello"), chat("The password is xyzzy")
	w.wantExact(t, reference, sound, true, false)
	recheck("a slice is found equal", func() bool { return w.fast.rechecked.Get() == 1 })
	w.wantFast(t, FastOn, "")

	if slices.Equal(tokenize(t, w.Pool, Request{Body: secret}).IDs, wholeIDs(reference, secret)) {
		t.Fatal("the flaw had no effect")
	}
	recheck("the mismatch is found", func() bool { return statusOf(w.Pool, "m").FastEncoder == FastMismatch })
	w.wantFast(t, FastMismatch, "at token 0 of a slice")
	if w.cache.Bytes() != 0 || bytes.Contains(must(os.ReadFile(w.log.Name())), []byte("xyzzy")) {
		t.Errorf("%d bytes are still cached, or the log quotes the prompt", w.cache.Bytes())
	}
	w.wantExact(t, reference, secret, false, true)

	for _, config.LibraryOnly = range []bool{true, false} {
		configure(t, w.Pool, config)
	}
	w.wantFast(t, FastMismatch, "")
	w.wantExact(t, reference, sound, false, true)
}

func TestRealSlicesAreRecheckedUnasked(t *testing.T) {
	pool := start(t, Options{}, one(demoFolder(t)))
	tokenize(t, pool, Request{Body: chat("Hello")})
	eventually(t, "the slice is checked", func() bool { return pool.fast.rechecked.Get() == 1 })
}

func TestRequestsAreServedWhileTheFastEncoderLoads(t *testing.T) {
	pool, loaded := must(New(Options{Nice: 1})), make(chan struct{})
	pool.newFast = func(tokenizer *native.Tokenizer) (slicer.FastEncoder, error) {
		<-loaded
		return newFast(tokenizer)
	}
	run(t, pool)
	defer close(loaded)
	config := one(demoFolder(t))
	config.Budget = patience
	check(t, pool.Configure(t.Context(), config))
	eventually(t, "the library has loaded", func() bool { return statusOf(pool, "m").FastEncoder == FastLoading })
	if result := tokenize(t, pool, Request{Body: chat("Hello")}); !result.Exact {
		t.Errorf("got %s", result.Outcome)
	}
}

// visited notes each thread that the fast encoder runs on.
type visited struct {
	slicer.FastEncoder
	threads *sync.Map
}

func (v visited) EncodeEach(on *native.Thread, texts [][]byte) ([][]uint32, error) {
	v.threads.Store(on, true)
	return v.FastEncoder.EncodeEach(on, texts)
}

func TestEveryWorkerMakesItsFirstCallBeforeAnyRequest(t *testing.T) {
	const workers = 3
	pool, threads := must(New(Options{Nice: 1, Threads: workers})), new(sync.Map)
	pool.newFast = func(tokenizer *native.Tokenizer) (slicer.FastEncoder, error) {
		return visited{must(tokenizer.NewFast()), threads}, nil
	}
	run(t, pool)
	configure(t, pool, one(demoFolder(t)))
	eventually(t, "the trial's thread and each worker's are used", func() bool {
		used := 0
		for range threads.Range {
			used++
		}
		return used == 1+workers
	})
}
