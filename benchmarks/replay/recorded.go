package replay

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"warmpath/l7/record/tracefile"
	"warmpath/scheduler/prefix"
)

const recordedBlockTokens = 256

// Reading says how to play a daemon's own trace.
type Reading struct {
	// Model may be empty if the trace has only one.
	Model string
	// DecodeStep turns a stream's duration into tokens where the engine gave no count. The default is the reference fleet's.
	DecodeStep time.Duration
}

// A Recording says what was taken from a daemon's own trace.
type Recording struct {
	Model  string
	Played int
	Span   time.Duration
	// Unanswered requests are left out, since their clients mostly sent them again. Torn lines were cut by a crash or a full disk.
	Unanswered, Torn int
	// Estimated counts the answers whose length is taken from their duration.
	Estimated int
}

func (r *Recording) String() string {
	text := fmt.Sprintf("Playing %d requests for %q, recorded over %v.", r.Played, r.Model, r.Span.Round(time.Second))
	if r.Unanswered > 0 {
		text += fmt.Sprintf(" Left out as unanswered: %d.", r.Unanswered)
	}
	if r.Torn > 0 {
		text += fmt.Sprintf(" Lines that are cut short: %d.", r.Torn)
	}
	if r.Estimated > 0 {
		text += fmt.Sprintf(" Answers whose length comes from their duration and --decode-step: %d.", r.Estimated)
	}
	return text
}

// isRecorded looks at the first lines, because a file that was cut by size begins in the middle of one.
func isRecorded(data []byte) bool {
	return bytes.Contains(data[:min(len(data), 64<<10)], []byte(`"warmpath_trace"`))
}

type recordedLine struct {
	tracefile.Line
	prompt prefix.Sample
}

func (t *Trace) addRecorded(data []byte, reading Reading) error {
	if t.Recording != nil || len(t.Requests) > 0 {
		return errors.New("a daemon's trace is played from one file: join the parts with cat")
	}
	t.BlockTokens, t.Recording = recordedBlockTokens, new(Recording)
	byModel, err := t.Recording.parse(data)
	if err != nil {
		return err
	}
	models := slices.Sorted(maps.Keys(byModel))
	if len(models) == 1 {
		reading.Model = cmp.Or(reading.Model, models[0])
	}
	lines := byModel[reading.Model]
	switch {
	case len(models) == 0:
		return fmt.Errorf("it holds no request that was answered, and %d lines that aren't one JSON object", t.Recording.Torn)
	case lines == nil || reading.Model == "" && len(models) > 1:
		return fmt.Errorf("choose one of its models with --trace-model: %q", models)
	}
	// Lines are written as requests end.
	slices.SortStableFunc(lines, func(a, b recordedLine) int { return a.Time.Compare(b.Time) })
	first, last := lines[0], lines[len(lines)-1]
	t.Recording.Model, t.Recording.Played, t.Recording.Span = reading.Model, len(lines), last.Time.Sub(first.Time)
	if t.Recording.Span.Seconds() > maxTraceSeconds {
		return fmt.Errorf("its times run from %v to %v, which is too long", first.Time, last.Time)
	}
	step, offsets := Fleet{DecodeStep: reading.DecodeStep}.engine(0).DecodeStep, tokenOffsets{}
	for i, line := range lines {
		if line.KeyID != first.KeyID {
			return fmt.Errorf("it was written under two keys, %q and %q, whose hashes can't be compared: play one key's lines at a time", first.KeyID, line.KeyID)
		}
		if line.OutputTokens == 0 && line.DecodeMillis > 0 {
			line.OutputTokens = int(min(1+float64(line.DecodeMillis)/1000/step.Seconds(), maxTokens))
			t.Recording.Estimated++
		}
		t.Requests = append(t.Requests, Request{
			At: line.Time.Sub(first.Time), PromptTokens: line.PromptTokens, OutputTokens: max(line.OutputTokens, 1),
			Blocks: offsets.blocks(line.prompt, line.PromptTokens, uint64(i)),
		})
	}
	return nil
}

// parse returns the answered requests of each model.
func (r *Recording) parse(data []byte) (map[string][]recordedLine, error) {
	byModel := map[string][]recordedLine{}
	number := 0
	for text := range bytes.Lines(data) {
		number++
		if len(bytes.TrimSpace(text)) == 0 {
			continue
		}
		var line recordedLine
		err := json.Unmarshal(text, &line.Line)
		if _, torn := errors.AsType[*json.SyntaxError](err); torn {
			r.Torn++
			continue
		}
		if err == nil {
			line.prompt, err = line.Sample()
		}
		if err == nil {
			err = checkLengths(line.PromptTokens, line.OutputTokens, line.PromptTokens/recordedBlockTokens, recordedBlockTokens)
		}
		switch {
		case err != nil:
			return nil, fmt.Errorf("line %d: %w", number, err)
		case line.Status/100 != 2:
			r.Unanswered++
		default:
			line.Hashes = nil
			byModel[line.Model] = append(byModel[line.Model], line)
		}
	}
	return byModel, nil
}

// tokenOffsets has, for each hash, the tokens up to its end. A trace hashes text by the kilobyte, and an engine caches
// tokens by the block. Text varies in density, so a hash keeps the offset that it got when it was first seen:
// otherwise the next turn would cut the same text elsewhere, and match nothing.
type tokenOffsets map[uint64]int

// blocks names a prompt's blocks of tokens, each after the first hash that covers it. Those past the last hash are unique.
func (o tokenOffsets) blocks(prompt prefix.Sample, tokens int, request uint64) []uint64 {
	blocks := make([]uint64, 0, tokens/recordedBlockTokens)
	offset := 0
	for i, hash := range prompt.Hashes {
		if _, seen := o[hash]; !seen {
			bytesLeft := prompt.Bytes - i*prefix.SampleBytes
			o[hash] = offset + max(tokens-offset, 0)*prefix.SampleBytes/bytesLeft
		}
		offset = o[hash]
		for len(blocks) < min(offset, tokens)/recordedBlockTokens {
			blocks = append(blocks, prefix.Mix(hash, uint64(len(blocks))))
		}
	}
	for len(blocks) < tokens/recordedBlockTokens {
		blocks = append(blocks, prefix.Mix(request, uint64(len(blocks))))
	}
	return blocks
}
