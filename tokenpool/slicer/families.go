package slicer

import (
	"slices"
	"strings"

	"warmpath/tokenpool/native"
)

// knownBranches are the alternatives that the split patterns of GPT-2, Llama 3, Qwen, GLM,
// DeepSeek, Kimi, gpt-oss and Mistral's Tekken are made of. None looks behind, and none matches
// across a place where a rule cuts.
var knownBranches = []string{
	`(?i:'s|'t|'re|'ve|'m|'ll|'d)`, `'s`, `'t`, `'re`, `'ve`, `'m`, `'ll`, `'d`,
	`[^\r\n\p{L}\p{N}]?\p{L}+`, `[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+`, ` ?\p{L}+`,
	`\p{N}`, `\p{N}+`, ` ?\p{N}+`, `\p{N}{1,3}`,
	` ?[^\s\p{L}\p{N}]+`, ` ?[^\s\p{L}\p{N}]+[\r\n]*`, ` ?[^\s\p{L}\p{N}]+[\r\n/]*`, ` ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*`,
	`\s*[\r\n]+`, `\s*[\r\n]`, `\s+(?!\S)`, `\s+`,

	`[一-龥぀-ゟ゠-ヿ]+`, `[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+`, ` ?[\p{P}\p{S}]+[\r\n]*`,
	`[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_` + "`" + `{|}~][A-Za-z]+`,

	`[\p{Han}]+`,
	`[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+`,
	`[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*`,
}

// flatten lists the stages of a normalizer or pre-tokenizer in order.
func flatten(stage *native.Stage) []*native.Stage {
	if stage == nil {
		return nil
	}
	if stage.Type != "Sequence" {
		return []*native.Stage{stage}
	}
	var stages []*native.Stage
	for _, inner := range slices.Concat(stage.Normalizers, stage.PreTokenizers) {
		stages = append(stages, flatten(inner)...)
	}
	return stages
}

// isSentencePiece reports whether the stages do nothing but mark spaces and the start.
func isSentencePiece(normalizers, preTokenizers []*native.Stage) bool {
	return !slices.ContainsFunc(slices.Concat(normalizers, preTokenizers), func(s *native.Stage) bool {
		isAboutSpaces := (s.Type == "Replace" || s.Type == "Split") && s.Pattern.String == " "
		return !isAboutSpaces && s.Type != "Prepend" && s.Type != "Metaspace"
	})
}

// byteLevelRules returns the text rules of a byte-level tokenizer with known patterns, else none.
func byteLevelRules(normalizers, preTokenizers []*native.Stage) rule {
	if slices.ContainsFunc(normalizers, func(s *native.Stage) bool { return s.Type != "NFC" }) {
		return 0
	}
	var rules rule
	for _, stage := range preTokenizers {
		switch {
		case stage.Type == "Digits":
		case stage.Type == "ByteLevel" && !stage.AddPrefixSpace:
			if stage.UseRegex {
				rules = textRules
			}
		case stage.Type == "Split":
			branches := branches(stage.Pattern.Regex)
			if slices.ContainsFunc(branches, func(b string) bool { return !slices.Contains(knownBranches, b) }) {
				return 0
			}
			if slices.Contains(branches, `\s+`) {
				rules = textRules
			}
		default:
			return 0
		}
	}
	return rules
}

// branches splits a pattern into its alternatives, less the variations that move no cut.
func branches(pattern string) []string {
	pattern = strings.NewReplacer(
		"\r", `\r`, "\n", `\n`, `&&[^\p{Han}]`, "", `(?i:'s|'t|'re|'ve|'m|'ll|'d)?`, "",
	).Replace(pattern)
	var all []string
	start, groups, inClass := 0, 0, false
	for i := 0; i < len(pattern); i++ {
		switch c := pattern[i]; {
		case c == '\\':
			i++
		case c == '[' || c == ']':
			inClass = c == '['
		case inClass:
		case c == '(':
			groups++
		case c == ')':
			groups--
		case c == '|' && groups == 0:
			all = append(all, pattern[start:i])
			start = i + 1
		}
	}
	return append(all, pattern[start:])
}
