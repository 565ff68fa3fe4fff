package resume

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"warmpath/l7/dialect"
)

func chat(more string) string {
	return `{"stream":true,"messages":[{"role":"user","content":"` + prompt + `"}]` + more + "}"
}

const withUsage = `,"stream_options":{"include_usage":true}`

// play has the model answer a body, and cuts each response in turn after so many bytes for each event. It
// returns what the client got, and why the answer was not continued.
func play(m *model, body string, cuts ...float64) (got string, _ error) {
	m.requests = 0
	sent, t := m.begin(body)
	for last := t; ; {
		events := m.generate(sent)
		stream, cut := strings.Join(events, ""), len(cuts) > 0 && int(cuts[0]) < len(events)
		if cut {
			whole := int(cuts[0])
			stream = strings.Join(events[:whole], "") + events[whole][:int(float64(len(events[whole]))*(cuts[0]-float64(whole)))]
			cuts = cuts[1:]
		}
		out, _ := t.Sift([]byte(stream), !cut)
		if got += string(out); t.Fault() != nil || !cut {
			return got, t.Fault()
		}
		if t.join == nil {
			last = t
		}
		if !last.Resumable() {
			return got, errors.New("it is not resumable")
		}
		var err error
		if sent, t, err = last.Continue([]byte(body), m.decode); err != nil {
			return got, err
		}
	}
}

var makes = []dialect.Make{dialect.VLLM, dialect.SGLang, dialect.LlamaCpp}

func TestEveryCutRejoins(t *testing.T) {
	const plain = "The¦ sky¦ is¦ blue¦.\n\n¦So¦ ¦ is¦ the¦ sea¦."
	for _, c := range []struct {
		name, script, body string
		makes              []dialect.Make
	}{
		{"plain", plain, chat(withUsage), makes},
		{"no usage", plain, chat(""), makes},
		{"a limit", plain, chat(withUsage + `,"max_tokens":4`), makes},
		{"a text completion", plain, `{"stream":true,"prompt":"` + prompt + `","max_tokens":9` + withUsage + "}", makes},
		{"characters that span tokens", "A¦ \xf0\x9f¦\x98¦\x80¦\xe4\xb8¦\xad\xe6¦\x96\x87¦ b", chat(withUsage), makes},
		{"a stop string", "One¦ two¦ ST¦AR¦ three¦ S¦TO¦P¦ never", chat(withUsage + `,"stop":["STOP"]`), makes},
		{"repeats before a stop string", "aa¦aa¦aa¦aa¦aa¦aa¦END", chat(withUsage + `,"stop":["END"]`), makes},
		{"a tool call", "Let¦ me¦ look¦.¦<¦call>¦{\"a\"¦:1¦}", chat(withUsage), makes},
		{"what only looks like a tag", "If¦ a¦ <¦b¦ then¦ c", chat(withUsage), makes[:1]},
		{"reasoning", "<think>¦It¦ is¦ so¦.\n\n¦Yes¦.\n¦</think>¦It¦ is¦ so", chat(withUsage), makes[:1]},
		{"reasoning that the content repeats", "<think>¦t¦h¦</think>¦\n¦t¦h", chat(withUsage), makes[:1]},
		{"reasoning by text", "<think>¦It¦ is¦ so¦</think>¦It¦ is", chat(withUsage), makes[2:]},
	} {
		for _, engine := range c.makes {
			t.Run(fmt.Sprint(c.name, " on ", engine), func(t *testing.T) {
				m := newModel(engine, c.script)
				direct := strings.Join(m.generate([]byte(c.body)), "")
				want := read(direct)
				if got, err := play(m, c.body); err != nil || got != direct && !strings.Contains(c.body, `"prompt"`) {
					t.Fatalf("uncut, the client got %v and\n%s\nwant\n%s", err, got, direct)
				}
				for first := 1.0; first < float64(len(m.script)+3); first += 0.5 {
					for _, cuts := range [][]float64{{first}, {first, 3}, {first, 4.5, 3}} {
						if got, err := play(m, c.body, cuts...); err != nil || !reflect.DeepEqual(read(got), want) {
							t.Fatalf("cut at %v, the client got %v and\n%+v\nwant\n%+v\n%s", cuts, err, read(got), want, got)
						}
					}
				}
			})
		}
	}
}

// Each of these engines would give a whole-looking answer that is wrong.
func TestDoubtCuts(t *testing.T) {
	const thought = "<think>¦It¦ is¦ so¦.¦</think>¦Yes¦ it¦ is"
	for name, c := range map[string]struct {
		engine       dialect.Make
		script, more string
		cut          float64
		change       func(*model)
	}{
		"ids are ignored":                 {dialect.VLLM, "a¦ b¦ c", "", 3, func(m *model) { m.ignoresStart = true }},
		"the last message is closed":      {dialect.SGLang, "a¦ b¦ c", "", 3, func(m *model) { m.ignoresStart = true }},
		"only the start is sent again":    {dialect.LlamaCpp, "a¦ b¦ c", "", 4, func(m *model) { m.echoes = true }},
		"the start is sent again trimmed": {dialect.LlamaCpp, "\n¦a¦ b¦ c", "", 4, func(m *model) { m.echoes, m.script[1] = true, "" }},
		"the start is sent again":         {dialect.LlamaCpp, "a¦ b¦ c", "", 3, func(m *model) { m.echoes = true }},
		"reasoning is taken for content":  {dialect.VLLM, thought, "", 3, func(m *model) { m.forgetful = true }},
		"the rest of the reasoning drops": {dialect.VLLM, thought, "", 3, func(m *model) { m.deaf = true }},
		"the rest of the content drops":   {dialect.VLLM, thought, "", 8, func(m *model) { m.deaf = true }},
		"the overlap comes out otherwise": {dialect.VLLM, "a¦ b <¦c d", "", 3, func(m *model) { m.script[2] = " x" }},
	} {
		t.Run(name, func(t *testing.T) {
			m, body := newModel(c.engine, c.script), chat(c.more)
			sent, first := m.begin(body)
			first.Sift([]byte(strings.Join(m.generate(sent)[:int(c.cut)], "")), false)
			sent, next, err := first.Continue([]byte(body), m.decode)
			if err != nil {
				t.Fatal(err)
			}
			c.change(m)
			if got, output := next.Sift([]byte(strings.Join(m.generate(sent), "")), true); len(got) > 0 || output || !errors.Is(next.Fault(), ErrInexact) {
				t.Errorf("the fault is %v, and the client got %s", next.Fault(), got)
			}
		})
	}
}

func TestWhatCannotBeContinued(t *testing.T) {
	for _, more := range []string{
		`,"n":2`, `,"stream":false`, `,"echo":true`, `,"logprobs":true`, `,"return_token_ids":true`, `,"use_beam_search":true`,
		`,"presence_penalty":1.5`, `,"seed":7`, `,"seed":-7`, `,"max_tokens":"9"`, `,"include_reasoning":false`, `,"truncate_prompt_tokens":5`,
		`,"stop":[1]`, `,"stop":"` + strings.Repeat("s", maxStopBytes+1) + `"`, `,"prompt":["a","b"]`,
	} {
		if sent, transcript := newModel(dialect.VLLM, "").begin(chat(more)); transcript != nil || string(sent) != chat(more) {
			t.Errorf("%s is followed, as %s", more, sent)
		}
	}
	for _, more := range []string{`,"n":1,"logprobs":null,"presence_penalty":0.0`, `,"seed":7,"temperature":0`, `,"seed":-1`, `,"stop":"x"`, `,"prompt":[1,2]`} {
		if _, transcript := newModel(dialect.VLLM, "").begin("\ufeff" + chat(more)); transcript == nil {
			t.Errorf("%s is not followed", more)
		}
	}
	if _, transcript := newModel(dialect.Ollama, "").begin(chat("")); transcript != nil {
		t.Error("an engine that can't continue is followed")
	}
	if _, transcript := newModel(dialect.SGLang, "").begin(`{"stream":true,"messages":[{"role":"assistant","content":"a"}]}`); transcript != nil {
		t.Error("a chat that ends with the assistant is followed by text")
	}

	const thought = "<think>¦Hm¦ so¦</think>¦{¦}"
	json := chat(`,"response_format":{"type":"json_object"}`)
	if _, err := play(newModel(dialect.VLLM, thought), json, 3); err != nil {
		t.Errorf("before structured output has begun: %v", err)
	}
	if got, err := play(newModel(dialect.VLLM, thought), json, 6); err == nil || read(got).Content != "{" {
		t.Errorf("structured output was continued: %s", got)
	}
	if got, err := play(newModel(dialect.SGLang, thought), chat(""), 2); err == nil {
		t.Errorf("SGLang's reasoning was continued: %s", got)
	}
}

func TestAFaultIsHeldUntilTheAnswerIsAbandoned(t *testing.T) {
	const done = "data: [DONE]\n\n"
	for ending, faulty := range map[string]bool{
		`data: {"error":{"message":"dead","code":500}}` + "\n\n" + done:                            true,
		`data: {"choices":[{"index":0,"delta":{},"finish_reason":"abort"}]}` + "\n\n" + done:       true,
		`data: {"error":{"message":"too long","code":400}}` + "\n\n" + done:                        false,
		`data: {"choices":[{"index":0,"delta":{"audio":1},"finish_reason":null}]}` + "\n\n" + done: false,
		done: true,
		"":   true,
	} {
		m := newModel(dialect.VLLM, "a¦ b")
		sent, transcript := m.begin(chat(""))
		transcript.Sift([]byte(strings.Join(m.generate(sent)[:2], "")), false)
		got, _ := transcript.Sift([]byte(ending), true)
		if (transcript.Fault() != nil) != faulty || transcript.Resumable() != faulty || faulty && len(got) > 0 {
			t.Errorf("after %q the fault is %v, and the client got %q", ending, transcript.Fault(), got)
		}
		if faulty {
			transcript.Abandon()
			got, _ = transcript.Sift(nil, true)
		}
		if string(got) != ending {
			t.Errorf("%q reached the client as %q", ending, got)
		}
	}
}

// A body can end properly anywhere, if it ends with its connection or a proxy has framed it anew.
func TestAnEventWithoutItsBlankLineIsNeverFollowedByAnother(t *testing.T) {
	for _, engine := range makes {
		m, body := newModel(engine, "a¦ b¦ c"), chat(withUsage)
		events := m.generate([]byte(body))
		want := read(strings.Join(events, ""))
		for cut := 2; cut <= len(events); cut++ {
			for lost := 1; lost <= 2; lost++ {
				m.requests = 0
				sent, first := m.begin(body)
				stream := strings.Join(m.generate(sent)[:cut], "")
				out, _ := first.Sift([]byte(stream[:len(stream)-lost]), true)
				got := string(out)
				if first.Whole() {
					if read(got).Content != want.Content || strings.Count(got, "data:") != cut {
						t.Errorf("%s, %d events: the client got %q", engine, cut, got)
					}
					continue
				}
				sent, next, err := first.Continue([]byte(body), m.decode)
				if err != nil {
					t.Fatal(err)
				}
				out, _ = next.Sift([]byte(strings.Join(m.generate(sent), "")), true)
				if got += string(out); !reflect.DeepEqual(read(got), want) {
					t.Errorf("%s, %d events: the client got %q", engine, cut, got)
				}
			}
		}
	}
}

func TestAnEndlessEventIsAFault(t *testing.T) {
	_, transcript := newModel(dialect.VLLM, "").begin(chat(""))
	for piece := make([]byte, 1<<20); transcript.Size() <= 2*maxEventBytes && transcript.Fault() == nil; {
		transcript.Sift(piece, false)
	}
	if transcript.Abandon(); transcript.Fault() == nil || transcript.Size() > 0 {
		t.Errorf("the fault is %v, with %d bytes held", transcript.Fault(), transcript.Size())
	}
}

// FuzzSift feeds any bytes as a response, and as the response that continues a sound one.
func FuzzSift(f *testing.F) {
	const script = "<think>¦a¦.\n¦</think>¦b¦ é¦ S¦T¦<call>¦{}"
	body := chat(withUsage + `,"stop":["STOP"]`)
	for i, engine := range makes {
		m := newModel(engine, script)
		sent, _ := m.begin(body)
		stream := strings.Join(m.generate(sent), "")
		f.Add([]byte(stream), uint8(i), uint8(7))
		f.Add([]byte(strings.TrimSpace(strings.Join(m.generate(sent)[:2], ""))), uint8(i), uint8(7))
		f.Add([]byte(": hi\r\n\r\n"+strings.ReplaceAll(stream, "\n\n", "\r\n\r\n")), uint8(i), uint8(1))
		f.Add([]byte(`data: {"usage":{"prompt_tokens":2,"completion_tokens":1},"timings":1,"choices":[{"text":"\u00e9"},{}]}`+"\n\nevent: x\n\n"), uint8(i), uint8(3))
	}
	f.Fuzz(func(t *testing.T, stream []byte, engine, step uint8) {
		m := newModel(makes[int(engine)%len(makes)], "x¦ y¦ zzzzz¦ w")
		decode := func(ids []uint32) (string, error) {
			return m.decode(slices.DeleteFunc(slices.Clone(ids), func(id uint32) bool { return int(id) >= len(m.script) }))
		}
		for _, continues := range []bool{false, true} {
			sift := func(pieceBytes int) (got []byte) {
				m.requests = 0
				sent, transcript := m.begin(body)
				if continues {
					transcript.Sift([]byte(strings.Join(m.generate(sent)[:4], "")), false)
					_, transcript, _ = transcript.Continue([]byte(body), decode)
				}
				for piece := range slices.Chunk(slices.Clone(stream), pieceBytes) {
					out, _ := transcript.Sift(piece, false)
					got = append(got, out...)
					clear(piece)
				}
				if out, _ := transcript.Sift(nil, true); transcript.Resumable() {
					got = append(got, out...)
				}
				if transcript.Resumable() && transcript.join == nil {
					if next, _, err := transcript.Continue([]byte(body), decode); err == nil && !bytes.HasSuffix(next, []byte("}")) {
						t.Fatalf("the next request is %s", next)
					}
				}
				return got
			}
			whole, split := sift(len(stream)+1), sift(int(step)+1)
			if !bytes.Equal(whole, split) {
				t.Fatalf("at once the client gets %q, and in pieces %q", whole, split)
			}
			if len(whole) > 0 && !bytes.HasSuffix(whole, []byte("\n\n")) && !bytes.HasSuffix(whole, []byte("\n\r\n")) {
				t.Fatalf("the client gets half an event: %q", whole)
			}
			for n := eventEnd(whole, 0); n > 0; n = eventEnd(whole, 0) {
				var c chunk
				if c.parse(whole[:n], dataOf(whole[:n])) && !c.foreign && m.make == dialect.VLLM && (c.ids != nil || c.promptIDs != nil) {
					t.Fatalf("the client gets ids: %q", whole[:n])
				}
				whole = whole[n:]
			}
		}
	})
}
