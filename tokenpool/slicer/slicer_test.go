package slicer

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"warmpath/assets/demo"
	"warmpath/tokenpool/native"
)

var texts = flag.Int("texts", 6, "random texts for each tokenizer")

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func open(t testing.TB, tokenizerJSON []byte) *Slicer {
	tokenizer := must(native.NewTokenizer(tokenizerJSON, native.TokenizerOptions{}))
	t.Cleanup(tokenizer.Close)
	s := must(New(tokenizer, NewCache(8<<20)))
	t.Cleanup(s.Decelerate)
	return s
}

// accelerate gives the slicer a fast encoder, if fastokens covers it, and returns a thread for that.
func accelerate(t testing.TB, s *Slicer) *native.Thread {
	fast, err := s.tokenizer.NewFast()
	if err != nil {
		return nil
	}
	if err := s.Accelerate(fast); err != nil {
		t.Fatal(err)
	}
	on := must(native.NewThread())
	t.Cleanup(on.Close)
	return on
}

// variant returns the demo tokenizer with some top-level keys replaced.
func variant(overrides ...string) []byte {
	var file map[string]json.RawMessage
	for _, content := range append([]string{string(demo.Files()["tokenizer.json"])}, overrides...) {
		if err := json.Unmarshal([]byte(content), &file); err != nil {
			panic(err)
		}
	}
	return must(json.Marshal(file))
}

func splitBy(patterns ...string) string {
	var stages string
	for _, pattern := range patterns {
		stages += fmt.Sprintf(`{"type":"Split","pattern":{"Regex":%s},"behavior":"Isolated","invert":false},`, must(json.Marshal(pattern)))
	}
	return `{"pre_tokenizer":{"type":"Sequence","pretokenizers":[` + stages + `{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":false,"use_regex":false}]}}`
}

// greedyModel returns a BPE that merges any two characters of the test texts, so that a wrong
// cut shows in the ids. As in SentencePiece, spared pairs are never merged.
func greedyModel(alphabet []string, byteFallback bool, spared func(a, b string) bool) string {
	vocabulary := map[string]int{}
	add := func(token string) {
		if _, ok := vocabulary[token]; !ok {
			vocabulary[token] = len(vocabulary)
		}
	}
	for b := range 256 {
		add(fmt.Sprintf("<0x%02X>", b))
	}
	var merges [][2]string
	for _, a := range alphabet {
		add(a)
		for _, b := range alphabet {
			if !spared(a, b) {
				add(a + b)
				merges = append(merges, [2]string{a, b})
			}
		}
	}
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(merges), func(i, j int) { merges[i], merges[j] = merges[j], merges[i] })
	model := map[string]any{"type": "BPE", "byte_fallback": byteFallback, "vocab": vocabulary, "merges": merges}
	return string(must(json.Marshal(map[string]any{"model": model, "post_processor": nil})))
}

func byteLevelModel() string {
	// Pairs that no test text holds would only make the model slow to load.
	var file struct {
		Model struct{ Vocab map[string]int }
	}
	if err := json.Unmarshal(variant(), &file); err != nil {
		panic(err)
	}
	var letters [256]string
	for token, id := range file.Model.Vocab {
		if id < len(letters) {
			letters[id] = token
		}
	}
	occurs := map[[2]string]bool{}
	sample := append(randomText(rand.New(rand.NewPCG(0, 0)), 200_000), trialText(nil)...)
	for i := range sample[1:] {
		occurs[[2]string{letters[sample[i]], letters[sample[i+1]]}] = true
	}
	return greedyModel(letters[:], false, func(a, b string) bool { return !occurs[[2]string{a, b}] })
}

func sentencePieceModel() string {
	alphabet := strings.Split(`▁abcdefghilmnorstuTI0127.,:;"'(){}[]<>|中文，。мир`, "")
	return greedyModel(alphabet, true, func(a, b string) bool { return b == "▁" && a != "▁" && a != "s" || b == "," && a != "e" })
}

const awkwardTokens = `{"added_tokens":[
	{"id":0,"content":"<|end|>","special":true,"single_word":false,"lstrip":false,"rstrip":false,"normalized":false},
	{"id":0,"content":"<|turn|>","special":true,"single_word":false,"lstrip":false,"rstrip":true,"normalized":false},
	{"id":0,"content":"<|end|>s","special":true,"single_word":false,"lstrip":true,"rstrip":false,"normalized":false},
	{"id":0,"content":"[CALL]","special":true,"single_word":false,"lstrip":false,"rstrip":false,"normalized":false},
	{"id":0,"content":"<mask>","special":true,"single_word":false,"lstrip":true,"rstrip":false,"normalized":false},
	{"id":0,"content":"<think>","special":false,"single_word":false,"lstrip":false,"rstrip":false,"normalized":true},
	{"id":0,"content":"word","special":false,"single_word":true,"lstrip":false,"rstrip":false,"normalized":false},
	{"id":0,"content":"to be","special":false,"single_word":false,"lstrip":false,"rstrip":true,"normalized":false}]}`

// bindingFile returns one of the real tokenizers that daulet/tokenizers tests itself with.
func bindingFile(name string) []byte {
	dir := must(exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/daulet/tokenizers").Output())
	return must(os.ReadFile(filepath.Join(strings.TrimSpace(string(dir)), "test", "data", name)))
}

func randomText(random *rand.Rand, size int) []byte {
	words := strings.SplitAfter(demo.Corpus, " ")
	oddities := []string{
		"\n", "\n\n", "\r\n", " ", "  ", "\t", "\x00", "\xff", "\xe4\xb8", "\x80", "'s", "'", "7", "1234", "e\u0301", "\u0301", "é", "\u00a0", "\u3000", "▁",
		"中文", "，", "。", "、", "！", "です", "한", "\u1161", "мир", "🙂", "/", ",", ":", `"`, "(", "]", "{", ".", "The", "a", "s", "word", "to be",
		"<|end|>", "<|turn|>", "<|", "[CALL]", "<mask>", "<think>", "<|eot_id|>", "[SEP]",
	}
	var text []byte
	for len(text) < size {
		if random.IntN(8) == 0 {
			at := random.IntN(len(words) - 6)
			text = append(text, strings.Join(words[at:at+6], "")...)
		} else {
			text = append(text, oddities[random.IntN(len(oddities))]...)
		}
	}
	return text
}

// encodeSlices returns the ids of text, and how many of its bytes weren't cached. With a thread,
// those must all go to the fast encoder.
func encodeSlices(s *Slicer, on *native.Thread, text []byte) (ids []uint32, encodedBytes int) {
	for start := 0; start < len(text); {
		batch := []Slice{s.Next(text, start)}
		if !batch[0].Cached {
			encoded, fast, err := s.Encode(on, text, batch[0])
			if batch = must(encoded, err); fast != (on != nil) {
				panic("the wrong encoder did the work")
			}
			encodedBytes += batch[len(batch)-1].End - start
		}
		for _, slice := range batch {
			ids, start = append(ids, slice.IDs...), slice.End
		}
	}
	return ids, encodedBytes
}

func checkText(t *testing.T, s *Slicer, on *native.Thread, text []byte) {
	t.Helper()
	whole := must(s.tokenizer.Encode(nil, text, false))
	everywhere, err := s.encodeAtEveryCut(text, ^rule(0))
	s.cache.forget(s.seed)
	fast, _ := encodeSlices(s, on, text)
	s.cache.forget(s.seed)
	cold, _ := encodeSlices(s, nil, text)
	warm, encoded := encodeSlices(s, nil, text)
	if encoded > 0 {
		t.Errorf("%d bytes were encoded twice", encoded)
	}
	for _, got := range [][]uint32{everywhere, fast, cold, warm} {
		if !slices.Equal(got, whole) {
			at := 0
			for at < min(len(got), len(whole)) && got[at] == whole[at] {
				at++
			}
			around := func(ids []uint32) string {
				return s.tokenizer.Library().Decode(ids[max(0, at-4):min(len(ids), at+4)], false)
			}
			t.Fatalf("at token %d the slices give %q, the whole text %q (%v)", at, around(got), around(whole), err)
		}
	}
}

func TestSlicedIDsEqualTheWholeTexts(t *testing.T) {
	const (
		all      = "added-token word punctuation"
		spaces   = `|\s*[\r\n]+|\s+(?!\S)|\s+`
		qwen     = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*` + spaces
		deepSeek = "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
		upper    = `[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`
		lower    = `[\p{Ll}\p{Lm}\p{Lo}\p{M}]`
		suffix   = `(?i:'s|'t|'re|'ve|'m|'ll|'d)?`
		o200k    = upper + `*` + lower + `+` + suffix + `|` + upper + `+` + lower + `*` + suffix + `|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*` + spaces
		gpt2     = `{"pre_tokenizer":{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":false,"use_regex":true}}`
		digits   = `{"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Digits","individual_digits":true},` +
			`{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":false,"use_regex":true}]}}`
		markSpaces = `{"type":"Replace","pattern":{"String":" "},"content":"▁"}`
		llama2     = `{"pre_tokenizer":null,"normalizer":{"type":"Sequence","normalizers":[{"type":"Prepend","prepend":"▁"},` + markSpaces + `]}}`
		mistral    = `{"pre_tokenizer":{"type":"Metaspace","replacement":"▁","prepend_scheme":"first","split":false}}`
		gemma      = `{"normalizer":` + markSpaces + `,"pre_tokenizer":{"type":"Split","pattern":{"String":" "},"behavior":"MergedWithPrevious","invert":false}}`
	)
	bytewise, pieces := byteLevelModel(), sentencePieceModel()
	for _, test := range []struct {
		name, rules string
		file        []byte
	}{
		{"demo", all, variant()},
		{"Llama 3", all, bindingFile("Meta-Llama-3-8B-Instruct.json")},
		{"BERT", "added-token", bindingFile("bert-base-uncased.json")},
		{"Qwen style", all, variant(bytewise, splitBy(qwen), `{"normalizer":{"type":"NFC"}}`, awkwardTokens)},
		{"DeepSeek style", all, variant(bytewise, splitBy(`\p{N}{1,3}`, `[一-龥぀-ゟ゠-ヿ]+`, deepSeek), awkwardTokens)},
		{"gpt-oss style", all, variant(bytewise, splitBy(o200k))},
		{"GPT-2 style", all, variant(bytewise, gpt2, awkwardTokens)},
		{"digits apart", all, variant(bytewise, digits)},
		{"unknown pattern", "added-token", variant(bytewise, splitBy(`\S+\s`))},
		{"Llama 2 style", all, variant(pieces, llama2)},
		{"Phi-3 style", all, variant(pieces, llama2, awkwardTokens)},
		{"Mistral style", all, variant(pieces, mistral)},
		{"Mistral style with awkward tokens", all, variant(pieces, mistral, awkwardTokens)},
		{"Gemma style", all, variant(pieces, gemma, awkwardTokens)},
	} {
		t.Run(test.name, func(t *testing.T) {
			s := open(t, test.file)
			if got := strings.Join(s.Rules(), " "); got != test.rules {
				t.Errorf("the rules are %q, want %q", got, test.rules)
			}
			on := accelerate(t, s)
			if covered := test.name != "BERT" && test.name != "digits apart" && !strings.HasPrefix(test.name, "Mistral"); covered != (on != nil) {
				t.Errorf("has a fast encoder: %t", !covered)
			}
			for seed := range uint64(*texts) {
				checkText(t, s, on, randomText(rand.New(rand.NewPCG(seed, 0)), []int{2000, 2000, 3 * maxBytes}[seed%3]))
			}
		})
	}
}

func TestTextThatTheFastEncoderMustNotSeeGoesToTheLibrary(t *testing.T) {
	const gemma = `{"pre_tokenizer":null,"normalizer":{"type":"Replace","pattern":{"String":" "},"content":"▁"}}`
	for name, test := range map[string]struct {
		file []byte
		odd  string
	}{
		"a word too long for its caches": {variant(sentencePieceModel(), gemma), strings.Repeat("acgt", 40)},
		"a space only to its matcher":    {variant(byteLevelModel(), splitBy(` ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+`)), " \u180e!"},
	} {
		s := open(t, test.file)
		on := accelerate(t, s)
		plain := strings.Repeat("the cat, a hat ", 300)
		text := []byte(plain + test.odd + strings.ToUpper(plain))
		var ids []uint32
		var byFast []bool
		for start := 0; start < len(text); {
			batch, fast, err := s.Encode(on, text, s.Next(text, start))
			for _, slice := range must(batch, err) {
				ids, start = append(ids, slice.IDs...), slice.End
			}
			byFast = append(byFast, fast)
		}
		if !slices.Equal(byFast, []bool{true, false, true}) || !slices.Equal(ids, must(s.tokenizer.Encode(nil, text, false))) {
			t.Errorf("%s: the ids are wrong, or the fast encoder took these steps: %v", name, byFast)
		}
	}
}

func TestTrialDropsARuleThatIsWrong(t *testing.T) {
	// These branches are all known, but none of them parts a word from the punctuation after it.
	s := open(t, variant(byteLevelModel(), splitBy(`\p{N}|\s+`)))
	if offered := newCuts(s.tokenizer.Pipeline()).rules; offered&^s.cuts.rules != beforeMark {
		t.Errorf("of %v, the trial kept %v", offered.names(), s.Rules())
	}
}

func TestOnlyChangedTextIsEncodedAgain(t *testing.T) {
	s := open(t, variant())
	random := rand.New(rand.NewPCG(1, 0))
	words := strings.SplitAfter(demo.Corpus, " ")
	var text []byte
	for len(text) < 100_000 {
		text = append(text, words[random.IntN(len(words))]...)
		if random.IntN(400) == 0 {
			text = append(text, "<|end|><|turn|>"...)
		}
	}
	encodeSlices(s, nil, text)
	for name, edited := range map[string][]byte{
		"appended":    slices.Concat(text, []byte("And one more thing.")),
		"new start":   slices.Concat([]byte("Today is Friday. "), text),
		"cut in half": text[50_001:],
		"middle gone": slices.Concat(text[:30_000], text[30_700:]),
	} {
		got, encoded := encodeSlices(s, nil, edited)
		if encoded > 4*maxBytes || !slices.Equal(got, must(s.tokenizer.Encode(nil, edited, false))) {
			t.Errorf("%s: %d bytes were encoded, or the ids are wrong", name, encoded)
		}
	}
}

func TestCacheStaysBoundedAndKeepsWhatIsUsed(t *testing.T) {
	const limit = 100 << 10
	s := open(t, variant())
	s.cache = NewCache(limit)
	used := []byte(demo.Corpus[:3000])
	for seed := range uint64(40) {
		if _, encoded := encodeSlices(s, nil, used); seed > 0 && encoded > 0 {
			t.Fatal("text in use was evicted")
		}
		encodeSlices(s, nil, randomText(rand.New(rand.NewPCG(seed, 0)), 3000))
		if s.cache.Bytes() > limit {
			t.Fatalf("the cache holds %d bytes", s.cache.Bytes())
		}
	}
	if _, encoded := encodeSlices(s, nil, randomText(rand.New(rand.NewPCG(0, 0)), 3000)); encoded == 0 {
		t.Error("nothing was ever evicted")
	}
}

func FuzzSlices(f *testing.F) {
	slicers := []*Slicer{open(f, variant(awkwardTokens)), open(f, variant(sentencePieceModel(), awkwardTokens,
		`{"pre_tokenizer":{"type":"Metaspace","replacement":"▁","prepend_scheme":"always","split":false}}`))}
	threads := []*native.Thread{accelerate(f, slicers[0]), nil}
	f.Add("a b\nc,<|turn|> d\x00\xff中，to be  e")
	f.Add(demo.Corpus[:3000])
	f.Fuzz(func(t *testing.T, text string) {
		for i, s := range slicers {
			checkText(t, s, threads[i], []byte(cmp.Or(text, "x")))
		}
	})
}
