// Package tracefile is the format of log.trace_file: a line of JSON for each request, with its time, its
// lengths and keyed hashes of its prompt's prefixes, and no text.
package tracefile

import (
	"encoding/binary"
	"fmt"
	"time"

	"warmpath/scheduler/prefix"
)

// Version is the format's. Each line carries it, since files are rotated, cut and joined.
const Version = 1

const hashBytes = 8

// A Line is one request.
type Line struct {
	Version int `json:"warmpath_trace"`
	// KeyID tells whether two lines' hashes can be compared.
	KeyID  string    `json:"key_id"`
	Time   time.Time `json:"time"`
	Model  string    `json:"model"`
	Status int       `json:"status"`
	// PromptTokens is the engine's count if it gave one. OutputTokens is zero unless it did.
	PromptTokens int `json:"input_length"`
	OutputTokens int `json:"output_length,omitempty"`
	// DecodeMillis runs from a stream's first token to its end.
	DecodeMillis int64 `json:"decode_ms,omitempty"`
	PromptBytes  int   `json:"prompt_bytes"`
	// Hashes has eight bytes for each hash of a prefix.Sample.
	Hashes []byte `json:"hashes"`
}

// Sample returns the line's keyed hashes.
func (l *Line) Sample() (prefix.Sample, error) {
	count := len(l.Hashes) / hashBytes
	switch {
	case l.Version != Version:
		return prefix.Sample{}, fmt.Errorf("it has version %d of the trace format, and this build reads version %d", l.Version, Version)
	case len(l.Hashes)%hashBytes != 0 || l.PromptBytes < 1 || count > l.PromptBytes/prefix.SampleBytes:
		return prefix.Sample{}, fmt.Errorf("%d bytes of hashes do not fit a prompt of %d bytes", len(l.Hashes), l.PromptBytes)
	}
	s := prefix.Sample{Hashes: make([]uint64, count), Bytes: l.PromptBytes}
	for i := range s.Hashes {
		s.Hashes[i] = binary.BigEndian.Uint64(l.Hashes[i*hashBytes:])
	}
	return s, nil
}
