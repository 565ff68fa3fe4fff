package assets

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"warmpath/assets/textfile"
)

// Kimi's folders hold a tiktoken.model, which is only a list of tokens and their ranks. The rest
// of the tokenizer is a Python class, which is never run. These are its facts.
const (
	kimiClass   = "TikTokenTokenizer"
	kimiPattern = `[\p{Han}]+` +
		`|[^\r\n\p{L}\p{N}]?` + kimiUpper + `*` + kimiLower + `+` + kimiContraction +
		`|[^\r\n\p{L}\p{N}]?` + kimiUpper + `+` + kimiLower + `*` + kimiContraction +
		`|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
	kimiUpper       = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]`
	kimiLower       = `[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]`
	kimiContraction = `(?i:'s|'t|'re|'ve|'m|'ll|'d)?`
	// kimiSpecialTokens ids follow the ranks. Those that tokenizer_config.json doesn't name are reserved.
	kimiSpecialTokens = 256
)

// maxTokenBytes bounds the work of finding a token's merge, which is quadratic.
const maxTokenBytes = 512

func isKimi(config []byte) bool {
	var settings struct {
		Class string `json:"tokenizer_class"`
	}
	return json.Unmarshal(textfile.Decode(config), &settings) == nil && settings.Class == kimiClass
}

// convertTiktoken returns the tokenizer.json that gives the same ids as Kimi's tokenizer.
func convertTiktoken(model, config []byte) ([]byte, error) {
	if !isKimi(config) {
		return nil, fmt.Errorf("%s is only understood as Kimi's, with the tokenizer_class %s in a valid %s", tiktokenFile, kimiClass, configFile)
	}
	var settings struct {
		Added map[int]AddedToken `json:"added_tokens_decoder"`
	}
	if err := json.Unmarshal(textfile.Decode(config), &settings); err != nil {
		return nil, fmt.Errorf("%s: %w", configFile, err)
	}
	tokens, ranks, err := readRanks(model)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", tiktokenFile, err)
	}
	vocabulary := make(map[string]int, len(tokens))
	merges := make([][2]string, 0, len(tokens))
	for rank, token := range tokens {
		vocabulary[spellBytes(token)] = rank
		if at := lastMerge(token, ranks); at > 0 {
			merges = append(merges, [2]string{spellBytes(token[:at]), spellBytes(token[at:])})
		}
	}
	type object = map[string]any
	type numbered struct {
		ID int `json:"id"`
		AddedToken
	}
	var added []numbered
	for id := len(tokens); id < len(tokens)+kimiSpecialTokens; id++ {
		token := settings.Added[id]
		token.Content = cmp.Or(token.Content, fmt.Sprintf("<|reserved_token_%d|>", id))
		added = append(added, numbered{id, token})
	}
	byteLevel := object{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}
	split := object{"type": "Split", "pattern": object{"Regex": kimiPattern}, "behavior": "Isolated", "invert": false}
	return json.Marshal(object{
		"added_tokens":  added,
		"pre_tokenizer": object{"type": "Sequence", "pretokenizers": []object{split, byteLevel}},
		"decoder":       byteLevel,
		"model":         object{"type": "BPE", "ignore_merges": true, "vocab": vocabulary, "merges": merges},
	})
}

// readRanks reads lines of a token in base64 and its rank, which must count up from zero.
func readRanks(model []byte) (tokens []string, ranks map[string]int, _ error) {
	ranks = map[string]int{}
	number := 0
	for line := range bytes.Lines(textfile.Decode(model)) {
		number++
		encoded, rank, _ := strings.Cut(string(bytes.TrimSpace(line)), " ")
		if encoded == "" {
			continue
		}
		token, err := base64.StdEncoding.DecodeString(encoded)
		_, repeated := ranks[string(token)]
		switch {
		case err != nil || rank != strconv.Itoa(len(tokens)):
			return nil, nil, fmt.Errorf("line %d is not a token in base64 and the rank %d", number, len(tokens))
		case repeated:
			return nil, nil, fmt.Errorf("line %d repeats a token", number)
		case len(token) > maxTokenBytes:
			return nil, nil, fmt.Errorf("the token on line %d has %d bytes, over the limit of %d", number, len(token), maxTokenBytes)
		}
		tokens = append(tokens, string(token))
		ranks[tokens[len(tokens)-1]] = len(tokens) - 1
	}
	for b := range 256 {
		if _, ok := ranks[string([]byte{byte(b)})]; !ok {
			return nil, nil, fmt.Errorf("the byte %#02x has no token", b)
		}
	}
	return tokens, ranks, nil
}

// lastMerge returns where the two halves meet that tiktoken joins last to make token, or zero if
// it never does. tiktoken joins any two neighbours that spell a token, lowest rank first. Wherever
// a token forms, the merges inside it come in the same order, so this one pair stands for all.
func lastMerge(token string, ranks map[string]int) int {
	// A part runs from one start to the next, and joined[i] is the rank of parts i and i+1 together.
	starts, joined := make([]int, len(token)+1), make([]int, len(token)-1)
	for i := range starts {
		starts[i] = i
	}
	update := func(i int) {
		if i < 0 || i >= len(joined) {
			return
		}
		rank, ok := ranks[token[starts[i]:starts[i+2]]]
		if !ok {
			rank = math.MaxInt
		}
		joined[i] = rank
	}
	for i := range joined {
		update(i)
	}
	for len(joined) > 1 {
		lowest := slices.Min(joined)
		if lowest == math.MaxInt {
			return 0
		}
		at := slices.Index(joined, lowest)
		starts, joined = slices.Delete(starts, at+1, at+2), slices.Delete(joined, at, at+1)
		update(at - 1)
		update(at)
	}
	if len(joined) == 0 {
		return 0
	}
	return starts[1]
}

// spellBytes writes a token as a byte-level vocabulary does: a printable byte of Latin-1 stands
// for itself, and the others are numbered from U+0100 in their order.
func spellBytes(token string) string {
	spelt := make([]rune, len(token))
	for i := range len(token) {
		switch b := rune(token[i]); {
		case b <= ' ':
			spelt[i] = 0x100 + b
		case b >= 0x7f && b <= 0xa0:
			spelt[i] = 0x121 + b - 0x7f
		case b == 0xad:
			spelt[i] = 0x143
		default:
			spelt[i] = b
		}
	}
	return string(spelt)
}
