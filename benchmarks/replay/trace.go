// Package replay plays recorded or synthetic traffic through a routing rule over simulated engines, in
// virtual time or over sockets, and measures hit rate and latency.
package replay

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"warmpath/assets/textfile"
	"warmpath/scheduler/prefix"
)

const (
	mooncakeBlockTokens = 512

	// Agent conversations carry no start times, and some pause for hours. They are started evenly over
	// agentStartWindow, and their pauses are cut to agentMaxPause.
	agentStartWindow = 10 * time.Minute
	agentMaxPause    = 2 * time.Minute

	maxTokens       = 1 << 24
	maxTraceSeconds = 1e8
)

// A Request is one request of a trace.
type Request struct {
	At           time.Duration
	PromptTokens int
	OutputTokens int
	// Blocks names each prefix of the prompt that ends a block. The last may be partial, or left out.
	Blocks []uint64

	tail uint64 // names the text that Blocks leaves out, which is never reused
}

// A Trace is a list of requests in order of time, or of conversations for a closed loop.
type Trace struct {
	Name          string
	BlockTokens   int
	Requests      []Request
	Conversations [][]Turn
	// Recording is set for a daemon's own trace.
	Recording *Recording

	hashOnce sync.Once
	chains   []*prefix.Chain // made on first use
}

// maxTraceMiB bounds each file of a trace, which is read whole.
const maxTraceMiB = 16 << 10

// Load reads a trace: a daemon's log.trace_file, a .jsonl file of requests or of conversations, a kv-cache-tester .json
// file or a folder of them, or "synthetic:NAME".
func Load(path string) (*Trace, error) { return Reading{}.Load(path) }

// Load is the package's Load, with a say in how a daemon's trace is read.
func (r Reading) Load(path string) (*Trace, error) {
	if name, ok := strings.CutPrefix(path, "synthetic:"); ok {
		return Synthetic(name)
	}
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	files := []string{path}
	if info.IsDir() {
		if files, err = jsonFiles(path); err != nil {
			return nil, err
		}
	}
	t := &Trace{Name: strings.TrimSuffix(filepath.Base(path), filepath.Ext(path))}
	for i, file := range files {
		data, err := textfile.ReadFile(file, maxTraceMiB)
		if err != nil {
			return nil, err
		}
		switch {
		case isRecorded(data):
			err = t.addRecorded(data, r)
		case isJSON(file):
			err = t.addAgent(data, uint64(i), agentStartWindow*time.Duration(i)/time.Duration(len(files)))
		case isSessions(data):
			err = t.addSessions(data)
		default:
			err = t.addMooncake(data)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
	}
	if len(t.Requests)+len(t.Conversations) == 0 {
		return nil, fmt.Errorf("%s holds no requests", path)
	}
	t.sort()
	return t, nil
}

func isJSON(name string) bool { return strings.EqualFold(filepath.Ext(name), ".json") }

func jsonFiles(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	var files []string
	for _, entry := range entries {
		if isJSON(entry.Name()) {
			files = append(files, filepath.Join(dir, entry.Name()))
		}
	}
	return files, err
}

func (t *Trace) addMooncake(data []byte) error {
	t.BlockTokens = mooncakeBlockTokens
	decoder := json.NewDecoder(bytes.NewReader(data))
	for n := 1; ; n++ {
		var line struct {
			Milliseconds float64  `json:"timestamp"`
			Input        int      `json:"input_length"`
			Output       int      `json:"output_length"`
			IDs          []uint64 `json:"hash_ids"`
		}
		err := decoder.Decode(&line)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = t.add(line.Milliseconds/1000, line.Input, line.Output, 0, line.IDs)
		}
		if err != nil {
			return fmt.Errorf("request %d: %w", n, err)
		}
	}
}

// addAgent adds one conversation, whose block ids mean nothing outside it.
func (t *Trace) addAgent(data []byte, scope uint64, start time.Duration) error {
	var file struct {
		BlockTokens int `json:"block_size"`
		Requests    []struct {
			Seconds float64  `json:"t"`
			Input   int      `json:"in"`
			Output  int      `json:"out"`
			IDs     []uint64 `json:"hash_ids"`
		} `json:"requests"`
	}
	if err := json.Unmarshal(data, &file); err != nil {
		return err
	}
	size := cmp.Or(file.BlockTokens, 64)
	if t.BlockTokens = cmp.Or(t.BlockTokens, size); size != t.BlockTokens || size < 16 || size > messageTokens || messageTokens%size != 0 {
		return fmt.Errorf("block_size %d must be a power of two from 16 to %d, and the same in every file", size, messageTokens)
	}
	at, previous := start.Seconds(), 0.0
	for n, r := range file.Requests {
		at += min(max(r.Seconds-previous, 0), agentMaxPause.Seconds())
		previous = r.Seconds
		if err := t.add(at, r.Input, r.Output, scope, r.IDs); err != nil {
			return fmt.Errorf("request %d: %w", n+1, err)
		}
	}
	return nil
}

func checkLengths(prompt, output, blocks, blockTokens int) error {
	switch {
	case prompt < 1 || prompt > maxTokens || output < 0 || output > maxTokens:
		return fmt.Errorf("%d prompt and %d output tokens are out of range", prompt, output)
	case blocks < prompt/blockTokens || blocks > prompt/blockTokens+1:
		return fmt.Errorf("%d hash_ids of %d tokens do not make a prompt of %d", blocks, blockTokens, prompt)
	}
	return nil
}

func (t *Trace) add(seconds float64, prompt, output int, scope uint64, ids []uint64) error {
	if seconds < 0 || seconds > maxTraceSeconds {
		return fmt.Errorf("its time, %g s, is not between 0 and %g s from the start", seconds, maxTraceSeconds)
	}
	if err := checkLengths(prompt, output, len(ids), t.BlockTokens); err != nil {
		return err
	}
	blocks := make([]uint64, min(len(ids), (prompt+t.BlockTokens-1)/t.BlockTokens))
	for i := range blocks {
		scope = prefix.Mix(scope, ids[i])
		blocks[i] = scope
	}
	t.Requests = append(t.Requests, Request{At: time.Duration(seconds * 1e9), PromptTokens: prompt, OutputTokens: max(output, 1), Blocks: blocks})
	return nil
}

func (t *Trace) sort() {
	slices.SortStableFunc(t.Requests, func(a, b Request) int { return cmp.Compare(a.At, b.At) })
	for i := range t.Requests {
		t.Requests[i].tail = prefix.Mix(uint64(i), 0)
	}
}

// Head returns a trace of the first n requests.
func (t *Trace) Head(n int) *Trace {
	return &Trace{Name: t.Name, BlockTokens: t.BlockTokens, Requests: t.Requests[:min(n, len(t.Requests))]}
}

// Overlay returns n copies of the trace that share no prefix, each starting 17 s after the last: the
// traffic of n times as many users.
func (t *Trace) Overlay(n int) *Trace {
	if n <= 1 {
		return t
	}
	all := &Trace{Name: t.Name, BlockTokens: t.BlockTokens}
	for i := range n {
		for _, r := range t.Requests {
			r.At += time.Duration(i) * 17 * time.Second
			r.Blocks = slices.Clone(r.Blocks)
			for j := range r.Blocks {
				r.Blocks[j] = prefix.Mix(r.Blocks[j], uint64(i))
			}
			all.Requests = append(all.Requests, r)
		}
	}
	all.sort()
	return all
}
