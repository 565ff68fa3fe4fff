package replay

import (
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"warmpath/l7/record/tracefile"
	"warmpath/scheduler/prefix"
)

// recordedTurn is the line of a prompt that is the first kilobytes of a conversation.
func recordedTurn(second int, conversation uint64, kilobytes, tokens int, edits ...func(*tracefile.Line)) string {
	line := tracefile.Line{Version: 1, KeyID: "k", Time: time.Unix(int64(1e9+second), 0), Model: "m", Status: 200,
		PromptTokens: tokens, OutputTokens: 10, PromptBytes: kilobytes<<10 + 100}
	for i := range kilobytes {
		line.Hashes = binary.BigEndian.AppendUint64(line.Hashes, prefix.Mix(conversation, uint64(i)))
	}
	for _, edit := range edits {
		edit(&line)
	}
	text, _ := json.Marshal(line)
	return string(text) + "\n"
}

func loadRecorded(t *testing.T, reading Reading, lines ...string) (*Trace, error) {
	path := filepath.Join(t.TempDir(), "trace.jsonl.1")
	if err := os.WriteFile(path, []byte(strings.Join(lines, "")), 0o600); err != nil {
		t.Fatal(err)
	}
	return reading.Load(path)
}

func TestARecordedTurnExtendsTheLastWhateverItsDensity(t *testing.T) {
	// The second turn adds text with four times the tokens to a byte, and ended first.
	trace, err := loadRecorded(t, Reading{}, recordedTurn(5, 1, 80, 40_000), recordedTurn(0, 1, 40, 8_000), recordedTurn(9, 2, 40, 8_000))
	if err != nil {
		t.Fatal(err)
	}
	first, second, other := trace.Requests[0], trace.Requests[1], trace.Requests[2]
	if second.At != 5*time.Second || len(first.Blocks) != 31 || len(second.Blocks) != 156 {
		t.Fatalf("at %v, with %d and %d blocks", second.At, len(first.Blocks), len(second.Blocks))
	}
	if !slices.Equal(second.Blocks[:31], first.Blocks) {
		t.Error("the second turn does not extend the first")
	}
	if slices.ContainsFunc(other.Blocks, func(b uint64) bool { return slices.Contains(second.Blocks, b) }) {
		t.Error("two conversations share a block")
	}
}

func TestWhatIsPlayedOfARecording(t *testing.T) {
	whole := recordedTurn(0, 1, 4, 1000)
	trace, err := loadRecorded(t, Reading{Model: "m", DecodeStep: 10 * time.Millisecond},
		"\ufeff"+whole[90:], strings.Replace(whole, "\n", "\r\n\r\n", 1), whole[:50]+"\n",
		recordedTurn(1, 1, 4, 1000, func(l *tracefile.Line) { l.Status = 429 }),
		recordedTurn(2, 1, 4, 1000, func(l *tracefile.Line) { l.Model = "other" }),
		recordedTurn(3, 1, 0, 20, func(l *tracefile.Line) { l.OutputTokens, l.DecodeMillis = 0, 2000 }))
	if err != nil {
		t.Fatal(err)
	}
	if want := (Recording{Model: "m", Played: 2, Span: 3 * time.Second, Unanswered: 1, Torn: 2, Estimated: 1}); *trace.Recording != want {
		t.Errorf("%+v", *trace.Recording)
	}
	if got := trace.Requests[1].OutputTokens; got != 201 {
		t.Errorf("a stream of 2 s has %d tokens", got)
	}
}

func TestRecordingsThatCannotBePlayed(t *testing.T) {
	for want, edit := range map[string]func(*tracefile.Line){
		`--trace-model: ["m" "n"]`:     func(l *tracefile.Line) { l.Model = "n" },
		"two keys":                     func(l *tracefile.Line) { l.KeyID = "other" },
		"line 2: it has version 2":     func(l *tracefile.Line) { l.Version = 2 },
		"line 2: 32 bytes of hashes":   func(l *tracefile.Line) { l.PromptBytes = 2000 },
		"line 2: -1 prompt and 10 out": func(l *tracefile.Line) { l.PromptTokens = -1 },
		"too long":                     func(l *tracefile.Line) { l.Time = time.Time{} },
	} {
		if _, err := loadRecorded(t, Reading{}, recordedTurn(0, 1, 4, 1000), recordedTurn(1, 1, 4, 1000, edit)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func TestFewestEngines(t *testing.T) {
	// Five prompts come at once, again and again, and each takes an engine a second.
	var lines []string
	for i := range 50 {
		lines = append(lines, recordedTurn(i/5*20, uint64(i), 40, 10_000))
	}
	trace, err := loadRecorded(t, Reading{}, lines...)
	if err != nil {
		t.Fatal(err)
	}
	for limit, want := range map[float64]int{5.5: 1, 3.5: 2, 2.5: 3, 1.5: 5, 0.5: 0} {
		s, err := FewestEngines(t.Context(), trace, Run{Rule: RoundRobin}, limit)
		if err != nil || s.Engines != want || s.Result.Requests != 50 {
			t.Errorf("within %g s: %d engines, want %d (%v)", limit, s.Engines, want, err)
		}
	}
}

func TestFewestEnginesLooksPastADoublingThatLosesHits(t *testing.T) {
	// Five conversations add half a second of prefill at each turn. Round robin on two engines misses the last turn.
	var lines []string
	for i := range 15 {
		turn := i/5 + 1
		lines = append(lines, recordedTurn(20*turn, uint64(i%5), 20*turn, 5000*turn))
	}
	trace, err := loadRecorded(t, Reading{}, lines...)
	if err != nil {
		t.Fatal(err)
	}
	if s, err := FewestEngines(t.Context(), trace, Run{Rule: RoundRobin}, 2.2); err != nil || s.Engines != 4 {
		t.Errorf("%+v (%v)", s, err)
	}
}
