// Command train learns the demo's byte-level BPE from a text and writes it as a tokenizer.json.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
)

const (
	merges = 1500
	// wordPattern splits text before merging. Go's regexp can't express the look-ahead that the
	// tokenizer uses for runs of spaces, so training does without it.
	wordPattern = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+`
)

type object = map[string]any

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: train CORPUS TOKENIZER_JSON")
		os.Exit(2)
	}
	if err := run(os.Args[1], os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, "train:", err)
		os.Exit(1)
	}
}

func run(corpusPath, outputPath string) error {
	corpus, err := os.ReadFile(corpusPath)
	if err != nil {
		return err
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(tokenizer(learn(corpus))); err != nil {
		return err
	}
	return os.WriteFile(outputPath, out.Bytes(), 0o644)
}

// alphabet gives each byte the visible character that stands for it in a byte-level vocabulary.
func alphabet() (letters [256]string) {
	spare := rune(256)
	for b := range rune(256) {
		if b > ' ' && b < 0x7f || b > 0xa0 && b != 0xad {
			letters[b] = string(b)
		} else {
			letters[b] = string(spare)
			spare++
		}
	}
	return letters
}

// learn repeatedly joins the most frequent pair of neighbours. Of equals, the one that gets
// there first wins, so the result is always the same.
func learn(corpus []byte) (learnt [][2]string) {
	letters := alphabet()
	var words [][]string
	for _, word := range regexp.MustCompile(wordPattern+`|\s+`).FindAll(corpus, -1) {
		var symbols []string
		for _, b := range word {
			symbols = append(symbols, letters[b])
		}
		words = append(words, symbols)
	}
	for range merges {
		var best [2]string
		counts := map[[2]string]int{}
		for _, word := range words {
			for i := 1; i < len(word); i++ {
				pair := [2]string(word[i-1:])
				if counts[pair]++; counts[pair] > counts[best] {
					best = pair
				}
			}
		}
		if len(counts) == 0 {
			break
		}
		learnt = append(learnt, best)
		for w, word := range words {
			for i := 1; i < len(word); i++ {
				if [2]string(word[i-1:]) == best {
					word = slices.Replace(word, i-1, i+1, best[0]+best[1])
				}
			}
			words[w] = word
		}
		words = slices.DeleteFunc(words, func(word []string) bool { return len(word) == 1 })
	}
	return learnt
}

func tokenizer(learnt [][2]string) object {
	vocabulary := map[string]int{}
	add := func(token string) int {
		if _, ok := vocabulary[token]; !ok {
			vocabulary[token] = len(vocabulary)
		}
		return vocabulary[token]
	}
	for _, letter := range alphabet() {
		add(letter)
	}
	for _, pair := range learnt {
		add(pair[0] + pair[1])
	}
	var added []object
	for name := range strings.FieldsSeq("<|begin|> <|end|> <|turn|> <|call|> <|think|> <|answer|>") {
		added = append(added, object{
			"id": add(name), "content": name, "special": true,
			"single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
		})
	}
	const begin = "<|begin|>"
	byteLevel := object{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}
	split := object{"type": "Split", "pattern": object{"Regex": wordPattern + `|\s+(?!\S)|\s+`}, "behavior": "Isolated", "invert": false}
	single := []object{{"SpecialToken": object{"id": begin, "type_id": 0}}, {"Sequence": object{"id": "A", "type_id": 0}}}
	return object{
		"version":       "1.0",
		"added_tokens":  added,
		"pre_tokenizer": object{"type": "Sequence", "pretokenizers": []object{split, byteLevel}},
		"post_processor": object{
			"type":           "TemplateProcessing",
			"single":         single,
			"pair":           append(slices.Clone(single), object{"Sequence": object{"id": "B", "type_id": 1}}),
			"special_tokens": object{begin: object{"id": begin, "ids": []int{add(begin)}, "tokens": []string{begin}}},
		},
		"decoder": byteLevel,
		"model":   object{"type": "BPE", "vocab": vocabulary, "merges": learnt},
	}
}
