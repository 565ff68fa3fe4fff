package tokenpool

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

func goOutput(args ...string) string {
	return strings.TrimSpace(string(must(exec.Command("go", args...).Output())))
}

// llamaFolder returns Llama 3's tokenizer and template, from the tests of daulet/tokenizers.
func llamaFolder(b testing.TB) string {
	data := filepath.Join(goOutput("list", "-m", "-f", "{{.Dir}}", "github.com/daulet/tokenizers"), "test", "data")
	dir := b.TempDir()
	write(b, dir, "tokenizer.json", string(must(os.ReadFile(filepath.Join(data, "Meta-Llama-3-8B-Instruct.json")))))
	write(b, dir, "tokenizer_config.json", string(must(os.ReadFile(filepath.Join(data, "meta-llama-3-8b-instruct", "tokenizer_config.json")))))
	return dir
}

// sourceCode is 32 MB of Go's own source, less generated files and tests: text like an agent's, and
// too varied for the tokenizer's own cache of words to flatter it.
var sourceCode = sync.OnceValue(func() string {
	var text []byte
	_ = filepath.WalkDir(filepath.Join(goOutput("env", "GOROOT"), "src")+"/", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || len(text) > 32<<20:
			return fs.SkipAll
		case entry.Name() == "vendor" || entry.Name() == "testdata":
			return fs.SkipDir
		case strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go"):
			if content := must(os.ReadFile(path)); len(content) < 100<<10 && !bytes.Contains(content, []byte("DO NOT EDIT")) {
				text = append(text, content...)
			}
		}
		return nil
	})
	return string(text)
})

// messagesOf cuts text into count messages.
func messagesOf(text string, count int) (messages []string) {
	for i := range count {
		messages = append(messages, text[i*len(text)/count:(i+1)*len(text)/count])
	}
	return messages
}

func processCPU() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // can't fail
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// stopwatch adds up wall and CPU time. CPU time is the one to trust on a busy machine.
type stopwatch struct{ wall, cpu time.Duration }

func (s *stopwatch) time(f func()) {
	cpu, start := processCPU(), time.Now()
	f()
	s.wall += time.Since(start)
	s.cpu += processCPU() - cpu
}

func (s *stopwatch) report(b *testing.B, name string, runs int) {
	b.ReportMetric(float64(s.wall.Microseconds())/float64(runs), name+"-µs")
	b.ReportMetric(float64(s.cpu.Microseconds())/float64(runs), name+"-cpu-µs")
}

func mustBeExact(b *testing.B, pool *Pool, body []byte, result *Result) {
	if err := pool.Tokenize(b.Context(), Request{Model: "m", Body: body}, result); err != nil || !result.Exact {
		b.Fatal(err, result.Outcome)
	}
}

// sourceProse is the comments of sourceCode, joined into paragraphs: English with a wide vocabulary.
var sourceProse = sync.OnceValue(func() string {
	var text strings.Builder
	for line := range strings.Lines(sourceCode()) {
		if comment, ok := strings.CutPrefix(strings.TrimSpace(line), "// "); ok && !strings.Contains(comment, "  ") {
			text.WriteString(comment)
			text.WriteString(map[bool]string{true: "\n\n", false: " "}[strings.HasSuffix(comment, ".")])
		}
	}
	return text.String()
})

// benchFolder is Llama 3's, unless WARMPATH_MODEL names another.
func benchFolder(b *testing.B) string {
	if dir := os.Getenv("WARMPATH_MODEL"); dir != "" {
		return dir
	}
	return llamaFolder(b)
}

// BenchmarkLongConversation compares, for about 100,000 tokens in 101 messages: the library alone
// on the rendered prompt; body to ids for text that was never seen; and the next turn, with 200 new
// tokens. It fails unless every request is exact within the default budget.
func BenchmarkLongConversation(b *testing.B) {
	const turnBytes, turns = 700, 10
	config := one(benchFolder(b))
	config.Budget = DefaultBudget
	pool := start(b, Options{Threads: 1, Nice: defaultNice, RetryInterval: defaultRetry}, config)
	reference := must(OpenEncoder(config.Models[0]))
	defer reference.Close()
	for _, test := range []struct {
		name, text string
		bytes      int
	}{{"prose", sourceProse(), 440_000}, {"code", sourceCode(), 345_000}} {
		b.Run(test.name, func(b *testing.B) {
			var bare, cold, next stopwatch
			var result Result
			runs, tokens := 0, 0
			for text := test.text; b.Loop(); runs++ {
				if len(text) < test.bytes+turns*turnBytes {
					b.Fatalf("there is new text for %d runs: use -benchtime %[1]dx", runs)
				}
				messages := messagesOf(text[:test.bytes], 101)
				text = text[test.bytes:]
				body := chat(messages...)
				prompt := must(reference.Render(Chat, body))[0]
				var nextTurns [][]byte
				for range turns {
					messages, text = append(messages, messagesOf(text[:turnBytes], 2)...), text[turnBytes:]
					nextTurns = append(nextTurns, chat(messages...))
				}
				runtime.GC() // so that the garbage of this preparation isn't charged to what follows
				var want []uint32
				bare.time(func() { want = reference.tokenizer.Library().EncodeWithOptions(prompt, false).IDs })
				cold.time(func() { mustBeExact(b, pool, body, &result) })
				if !slices.Equal(result.IDs, want) {
					b.Fatal("the ids are not the library's")
				}
				tokens += result.Count
				for _, body := range nextTurns {
					next.time(func() { mustBeExact(b, pool, body, &result) })
				}
			}
			bare.report(b, "library", runs)
			cold.report(b, "cold", runs)
			next.report(b, "next", runs*turns)
			b.ReportMetric(float64(cold.cpu)/float64(bare.cpu), "cold/library")
			b.ReportMetric(float64(tokens/runs), "tokens")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkWarm is the cost from body to ids when all the text has been seen, in 21 messages.
// Code has an escape every dozen bytes, which makes its JSON slower to read than prose's.
func BenchmarkWarm(b *testing.B) {
	pool := start(b, Options{Threads: 1}, one(benchFolder(b)))
	plain := strings.NewReplacer("\t", "", `"`, "", "\n\n", "\n", "\n", " ").Replace(prose(1, 110_000))
	for name, text := range map[string]string{"prose": plain, "code": sourceCode()[1<<20:]} {
		for _, size := range []int{2_000, 100_000} {
			b.Run(fmt.Sprintf("%s-%dKB", name, size/1000), func(b *testing.B) {
				body := chat(messagesOf(text[:size], min(21, size/600))...)
				var result Result
				mustBeExact(b, pool, body, &result)
				b.ReportAllocs()
				cpu := processCPU()
				for b.Loop() {
					mustBeExact(b, pool, body, &result)
				}
				b.ReportMetric(float64((processCPU()-cpu).Microseconds())/float64(b.N), "cpu-µs/op")
			})
		}
	}
}
