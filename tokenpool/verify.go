package tokenpool

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// probes touch what differs most between tokenizers, templates and engine versions.
var probes = []struct {
	name string
	kind Kind
	body string
}{
	{"text", Completion, `{"prompt":" Hello, world! It's  12345.67\n\n\tif (x[0] != y) {  }\r\n中文，テスト。 Привет e\u0301 é 🙂"}`},
	{"chat", Chat, `{"messages":[{"role":"user","content":"Hello!"}]}`},
	{"conversation", Chat, `{"messages":[{"role":"system","content":"Be brief."},{"role":"user","content":"Hi. "},
		{"role":"assistant","content":"Hello."},
		{"role":"user","content":[{"type":"text","text":"One"},{"type":"text","text":"two"}]}]}`},
	{"tools", Chat, `{"messages":[{"role":"user","content":"Is it cold?"},
		{"role":"assistant","content":null,"tool_calls":[{"id":"call00001","type":"function","function":{"name":"weather","arguments":"{\"city\":\"Tromsø\",\"days\":2}"}}]},
		{"role":"tool","tool_call_id":"call00001","content":"-3.5"}],
		"tools":[{"type":"function","function":{"name":"weather","description":"Look up the weather.","parameters":{"type":"object",
		"properties":{"city":{"type":"string","description":"Where."},"days":{"type":"integer","description":"How long."}},"required":["city"]}}}]}`},
}

// Mismatch is the first token at which an engine and the local tokenizer differ.
type Mismatch struct {
	Probe string `json:"probe"`
	Index int    `json:"index"`
	// Local and Engine are ids, or -1 where the tokens have ended.
	Local  int64 `json:"local"`
	Engine int64 `json:"engine"`
	// LocalText and EngineText are those ids as the local tokenizer reads them.
	LocalText  string `json:"local_text"`
	EngineText string `json:"engine_text"`
}

func (m *Mismatch) String() string {
	describe := func(id int64, text string) string {
		if id < 0 {
			return "absent"
		}
		return fmt.Sprintf("%d %q", id, text)
	}
	return fmt.Sprintf("token %d of the %s probe is %s here and %s at the engine",
		m.Index, m.Probe, describe(m.Local, m.LocalText), describe(m.Engine, m.EngineText))
}

// Verify compares the local ids of a few probes with the engine's. It returns the first
// difference, or nil if there is none. A probe that either side refuses is left out, since
// templates reject some conversations and some engines only tokenize text. The error is set if
// nothing could be compared, or ctx ended.
func (p *Pool) Verify(ctx context.Context, model string, remote Remote) (*Mismatch, error) {
	_, entry, encoder := p.acquire(model)
	if encoder == nil {
		return nil, fmt.Errorf("model %q has no usable tokenizer", model)
	}
	defer encoder.Close()

	compared := false
	cause := errors.New("the local tokenizer refused every probe")
	for _, probe := range probes {
		if probe.name == "tools" && entry.manifest != nil && !entry.manifest.Capabilities.Tools {
			continue
		}
		local, err := encoder.Encode(probe.kind, []byte(probe.body))
		if err != nil {
			continue
		}
		engine, err := askEngine(ctx, Request{Model: model, Kind: probe.kind, Body: []byte(probe.body), Remote: remote})
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		if err != nil {
			cause = err
			continue
		}
		if !slices.Equal(local, engine) {
			return encoder.mismatch(probe.name, local, engine), nil
		}
		compared = true
	}
	if !compared {
		return nil, fmt.Errorf("no probe could be compared: %w", cause)
	}
	if entry.suggested() {
		entry.agreed.Store(true)
	}
	return nil, nil
}

func (e *Encoder) mismatch(probe string, local, engine []uint32) *Mismatch {
	m := &Mismatch{Probe: probe}
	for m.Index < min(len(local), len(engine)) && local[m.Index] == engine[m.Index] {
		m.Index++
	}
	token := func(ids []uint32) (int64, string) {
		if m.Index == len(ids) {
			return -1, ""
		}
		return int64(ids[m.Index]), e.Decode(ids[m.Index : m.Index+1])
	}
	m.Local, m.LocalText = token(local)
	m.Engine, m.EngineText = token(engine)
	return m
}
