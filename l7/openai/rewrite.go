package openai

import (
	"bytes"
	"slices"

	"github.com/bytedance/sonic"
)

// Edit sets a top-level key to a JSON value, or removes it if Value is nil.
type Edit struct {
	Key   string
	Value []byte
	// IfPresent leaves a body that lacks the key as it is.
	IfPresent bool
}

// Quote returns s as a JSON string.
func Quote(s string) []byte {
	quoted, _ := sonic.ConfigStd.Marshal(s) // a string always encodes
	return quoted
}

// isTransferKey reports the keys that tell an engine whom to dial for a KV cache, or which rank
// to use. Clients may not set them.
func isTransferKey(key string) bool {
	switch key {
	case "kv_transfer_params", "ec_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room",
		"bootstrap_pair_key", "routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank", "supernode_peer":
		return true
	}
	return false
}

// passesArguments reports the objects, at a given depth, that an engine also takes such keys from.
func passesArguments(key string, depth int) bool {
	return depth == 0 && (key == "sampling_params" || key == "vllm_xargs") || depth == 1 && key == "extra_args" ||
		depth <= 1 && key == "custom_params"
}

func hidesTransfer(object []byte, depth int) bool {
	c := cursor{data: object}
	if !c.open('{') {
		return false
	}
	for c.more('}') {
		key, value := c.key(), c.value()
		if isTransferKey(key) || passesArguments(key, depth) && hidesTransfer(value, depth+1) {
			return true
		}
	}
	return false
}

// Rewrite returns a copy of a body that Decode accepted, with the edits made and the client's
// transfer parameters removed. Every other byte stays as it was, in its order.
func Rewrite(body []byte, edits ...Edit) []byte {
	return rewrite(make([]byte, 0, len(body)+256), body, edits, 0)
}

func rewrite(dst, object []byte, edits []Edit, depth int) []byte {
	c := cursor{data: object, pos: bytes.IndexByte(object, '{')}
	c.open('{')
	dst = append(dst, object[:c.pos]...)
	seen, empty := make([]bool, len(edits)), true
	separate := func() {
		if !empty {
			dst = append(dst, ',')
		}
		empty = false
	}
	// tail is where the bytes after the last member begin.
	tail := c.pos
	for first := true; c.more('}'); first = false {
		start := c.pos
		if first {
			start = tail
		}
		key := c.key()
		value := c.value()
		name := object[start : c.pos-len(value)]
		if tail = c.pos; c.peek() == ',' {
			tail = c.pos
		}
		space := object[start+len(name)+len(value) : tail]

		edited := slices.IndexFunc(edits, func(e Edit) bool { return e.Key == key })
		if edited >= 0 {
			value, seen[edited] = edits[edited].Value, true
		}
		if value == nil || edited < 0 && isTransferKey(key) {
			continue
		}
		separate()
		dst = append(dst, name...)
		if passesArguments(key, depth) && value[0] == '{' {
			dst = rewrite(dst, value, nil, depth+1)
		} else {
			dst = append(dst, value...)
		}
		dst = append(dst, space...)
	}
	for i, e := range edits {
		if !seen[i] && !e.IfPresent && e.Value != nil {
			separate()
			dst = append(append(append(dst, Quote(e.Key)...), ':'), e.Value...)
		}
	}
	return append(dst, object[tail:]...)
}

// Member returns the value under key in a JSON object, or nil if there is none or it is null.
func Member(object []byte, key string) []byte {
	return member(bytes.TrimPrefix(object, byteOrderMark), key)
}
