package native

// #include "native.h"
import "C"

import (
	"encoding/json"
	"fmt"
	"slices"
	"unsafe"

	"github.com/daulet/tokenizers"
)

// The binding's Tokenizer is one private pointer, which our entry points need.
// This fails to compile if it grows another field.
var _ [unsafe.Sizeof(tokenizers.Tokenizer{})]byte = [unsafe.Sizeof(unsafe.Pointer(nil))]byte{}

// AddedToken is a token that is matched in the text before anything else is split.
type AddedToken struct {
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"`
	LStrip     bool   `json:"lstrip"`
	RStrip     bool   `json:"rstrip"`
	Normalized bool   `json:"normalized"`
	Special    bool   `json:"special"`
}

// Pipeline describes what a tokenizer does to text before its model sees it.
type Pipeline struct {
	Normalizer   *Stage       `json:"normalizer"`
	PreTokenizer *Stage       `json:"pre_tokenizer"`
	AddedTokens  []AddedToken `json:"added_tokens"`
	// ByteFallback marks a BPE in the style of SentencePiece. VocabularyPairs then lists each
	// two bytes that are neighbours in some token, the first in the high half, with ▁ as a space.
	ByteFallback    bool     `json:"byte_fallback"`
	VocabularyPairs []uint16 `json:"vocabulary_pairs"`
}

// Stage is a normalizer or a pre-tokenizer, as tokenizer.json spells it.
type Stage struct {
	Type           string                         `json:"type"`
	Normalizers    []*Stage                       `json:"normalizers"`
	PreTokenizers  []*Stage                       `json:"pretokenizers"`
	Pattern        struct{ Regex, String string } `json:"pattern"`
	AddPrefixSpace bool                           `json:"add_prefix_space"`
	UseRegex       bool                           `json:"use_regex"`
	PrependScheme  string                         `json:"prepend_scheme"`
}

// Tokenizer is a Hugging Face tokenizer that neither truncates nor pads.
type Tokenizer struct {
	library  *tokenizers.Tokenizer
	pipeline Pipeline
}

// TokenizerOptions are the changes that transformers makes to a tokenizer.json as it loads one.
type TokenizerOptions struct {
	// AddedTokens are added unless the file has them.
	AddedTokens []AddedToken
	// PreTokenizer, if set, replaces the file's normalizer and pre-tokenizer.
	PreTokenizer json.RawMessage
}

// NewTokenizer loads the bytes of a tokenizer.json.
func NewTokenizer(tokenizerJSON []byte, options TokenizerOptions) (*Tokenizer, error) {
	settings, err := json.Marshal([]any{append([]AddedToken{}, options.AddedTokens...), options.PreTokenizer})
	if err != nil {
		return nil, err
	}
	reply := C.warmpath_check_tokenizer(data(tokenizerJSON), size(tokenizerJSON))
	if err := check(&reply); err != nil {
		return nil, err
	}
	library, err := tokenizers.FromBytes(tokenizerJSON)
	if err != nil {
		return nil, &failure{ErrTokenizer, err.Error()}
	}
	handles.Add(1)
	t := &Tokenizer{library: library}
	if err := t.prepare(settings); err != nil {
		t.Close()
		return nil, err
	}
	return t, nil
}

func (t *Tokenizer) prepare(settings []byte) error {
	reply := C.warmpath_prepare_tokenizer(t.handle(), data(settings), size(settings))
	if err := check(&reply); err != nil {
		return err
	}
	defer C.warmpath_free(reply)
	if err := json.Unmarshal(replyText(&reply), &t.pipeline); err != nil {
		return fmt.Errorf("read the tokenizer's pipeline: %w", err)
	}
	return nil
}

func (t *Tokenizer) handle() unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(t.library)) }

// Pipeline describes the tokenizer. The caller must not change the result.
func (t *Tokenizer) Pipeline() *Pipeline { return &t.pipeline }

// Library returns the binding's own tokenizer, which t owns. Its Encode stops at a NUL.
func (t *Tokenizer) Library() *tokenizers.Tokenizer { return t.library }

// Encode returns the ids of text. Bytes that aren't UTF-8 count as U+FFFD.
func (t *Tokenizer) Encode(on *Thread, text []byte, addSpecialTokens bool) ([]uint32, error) {
	each, err := encodeEach(on, t.handle(), nil, [][]byte{text}, addSpecialTokens)
	if err != nil {
		return nil, err
	}
	return each[0], nil
}

// encodeEach encodes each text by itself, in one visit to the thread.
func encodeEach(on *Thread, library, fast unsafe.Pointer, texts [][]byte, addSpecialTokens bool) ([][]uint32, error) {
	joined, lengths := slices.Concat(texts...), make([]C.size_t, len(texts))
	for i, text := range texts {
		lengths[i] = size(text)
	}
	reply := on.wait(C.warmpath_encode(on.handle(), library, fast, lend(on, joined), size(joined),
		lend(on, lengths), C.size_t(len(lengths)), C.bool(addSpecialTokens)))
	if err := check(&reply); err != nil {
		return nil, err
	}
	defer C.warmpath_free(reply)
	each, start := make([][]uint32, reply.ends.len), C.size_t(0)
	for i, end := range unsafe.Slice(reply.ends.data, reply.ends.len) {
		each[i], start = slices.Clone(replyIDs(&reply)[start:end]), end
	}
	return each, nil
}

// Close frees the tokenizer. Call it once.
func (t *Tokenizer) Close() {
	_ = t.library.Close() // never fails
	closedTokenizers.Add(1)
	handles.Add(-1)
}
