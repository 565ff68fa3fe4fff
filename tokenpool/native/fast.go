package native

// #include "native.h"
import "C"

// Fast is a second encoder for a Tokenizer, made with fastokens. Nothing here checks that the two agree.
type Fast struct{ reply C.warmpath_reply }

// NewFast takes about as long as loading the tokenizer did. It fails for one that fastokens doesn't cover.
func (t *Tokenizer) NewFast() (*Fast, error) {
	f := &Fast{C.warmpath_new_fast(t.handle())}
	if err := check(&f.reply); err != nil {
		return nil, err
	}
	handles.Add(1)
	return f, nil
}

// Vocabulary spells out tokens from all over the vocabulary. The text is valid until Close.
func (f *Fast) Vocabulary() []byte { return replyText(&f.reply) }

// EncodeEach encodes each text by itself, without special tokens, and stops before one that it
// doesn't cover. on must not be nil, as each thread that encodes gets large caches.
func (f *Fast) EncodeEach(on *Thread, texts [][]byte) ([][]uint32, error) {
	return encodeEach(on, nil, f.reply.fast, texts, false)
}

// Close frees the encoder. A thread's caches go after its next call. Call it once.
func (f *Fast) Close() {
	C.warmpath_free(f.reply)
	closedTokenizers.Add(1)
	handles.Add(-1)
}
