package kvevents

import (
	"bytes"
	"encoding/binary"
	"io"
	"maps"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/go-zeromq/zmq4"
	"github.com/vmihailenco/msgpack/v5"

	"warmpath/scheduler/prefix"
)

type fields = map[string]any

func encode(value any) []byte {
	encoded, err := msgpack.Marshal(value)
	if err != nil {
		panic(err)
	}
	return encoded
}

func pack(events ...any) []byte { return encode([]any{1.5, events, 0}) }

// stored announces a family's first strides as blocks named 100×family, 100×family+1, ...
func stored(family uint32, strides int, changes fields) fields {
	var hashes []uint32
	for i := range uint32(strides) {
		hashes = append(hashes, 100*family+i)
	}
	event := fields{"type": tagStored, "block_hashes": hashes, "parent_block_hash": nil, "token_ids": ids(family, strides), "block_size": 64}
	maps.Copy(event, changes)
	return event
}

func removed(changes fields, hashes ...any) fields {
	event := fields{"type": tagRemoved, "block_hashes": hashes}
	maps.Copy(event, changes)
	return event
}

type eventCase struct {
	name         string
	batches      [][]byte
	salt         string
	gpu, anyTier int // strides of family 1
	partial      bool
}

func eventCases() []eventCase {
	one := func(events ...any) [][]byte { return [][]byte{pack(events...)} }
	var pairs [][2]uint32
	for _, id := range ids(1, 2) {
		pairs = append(pairs, [2]uint32{id, id + 1})
	}
	var pages []any
	for i, id := range ids(1, 1) {
		var parent any
		if i > 0 {
			parent = -i
		}
		pages = append(pages, []any{tagStored, []int{-i - 1}, parent, []uint32{id}, 1, nil})
	}
	cpu, digests := fields{"medium": "CPU"}, [][]byte{bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32)}
	group := func(index int, kind string) fields { return fields{"group_idx": index, "kv_cache_spec_kind": kind} }
	mamba := stored(1, 3, fields{"group_idx": 0, "kv_cache_spec_kind": "mamba", "block_hashes": []int{102}})
	full := group(1, "full_attention")
	tail := func(parent any) fields {
		return fields{"type": tagStored, "block_hashes": []int{77}, "parent_block_hash": parent, "token_ids": ids(1, 1)[:16], "block_size": 16, "group_idx": 1}
	}
	nextBlock := stored(1, 1, fields{"parent_block_hash": 9, "group_idx": 0})
	return []eventCase{
		{name: "a hybrid model's tail", batches: one(stored(1, 2, full), tail(76), tail(101), removed(full, 77, 77)), gpu: 2, anyTier: 2},
		{name: "a tail before any whole block", batches: one(tail(76), removed(full, 77), stored(1, 2, full)), gpu: 2, anyTier: 2},
		{name: "a tail removed twice", batches: one(stored(1, 2, full), tail(76), removed(full, 77, 77)), gpu: 2, anyTier: 2, partial: true},
		{name: "a whole block under an unknown parent", batches: one(stored(1, 2, group(0, "full_attention")), nextBlock), gpu: 2, anyTier: 2, partial: true},
		{name: "a batch as a map", batches: [][]byte{encode(fields{"ts": 1, "events": []any{stored(1, 2, nil)}, "new": fields{}})}, gpu: 2, anyTier: 2},
		{name: "unknown tags and keys", batches: one([]any{"Snapshot", "x", 1}, stored(1, 2, fields{"new": []any{fields{"a": 1.5}}}), fields{"type": "Other"}), gpu: 2, anyTier: 2},
		{name: "extra positions", batches: one([]any{tagStored, []int{1}, nil, ids(1, 1), 64, nil, "GPU", nil, nil, 0, "mla_attention", nil, "LOCAL", 7}), gpu: 1, anyTier: 1},
		{name: "digests", batches: one(stored(1, 2, fields{"block_hashes": digests}), removed(nil, digests[1])), gpu: 1, anyTier: 1},
		{name: "signed hashes in pages of one", batches: one(pages...), gpu: 1, anyTier: 1},
		{name: "EAGLE pairs", batches: one(stored(1, 2, fields{"token_ids": pairs})), gpu: 2, anyTier: 2},
		{name: "SGLang's salt in an array", batches: one([]any{tagStored, []int{1}, nil, ids(1, 1), 64, nil, "GPU", fields{"cache_salt": "s"}}), salt: "s", gpu: 1, anyTier: 1},
		{name: "SGLang's salt in a map", batches: one(stored(1, 1, fields{"cache_salt": "s"})), salt: "s", gpu: 1, anyTier: 1},
		{name: "an adapter with no name", batches: one(stored(1, 1, fields{"lora_id": 3}))},
		{name: "media", batches: one(stored(1, 3, fields{"extra_keys": []any{[]any{"s"}, []any{[]any{"image", 5}}, nil}})), salt: "s", gpu: 1, anyTier: 1},
		{name: "prompt embeddings", batches: one(stored(1, 1, fields{"extra_keys": []any{[]any{digests[0]}}}))},
		{name: "stored twice", batches: one(stored(1, 1, nil), stored(1, 1, nil), removed(nil, 100)), gpu: 1, anyTier: 1},
		{name: "offloaded without tokens", batches: one(stored(1, 2, nil), stored(1, 2, fields{"medium": "CPU", "token_ids": []int{}, "block_size": 0}), removed(nil, 101)), gpu: 1, anyTier: 2},
		{name: "removed from another tier", batches: one(stored(1, 2, nil), stored(1, 2, cpu), removed(cpu, 100, 101)), gpu: 2, anyTier: 2},
		{name: "another's store", batches: one(stored(1, 1, fields{"locality": "REMOTE"}), stored(1, 1, fields{"ownership": "pool"}))},
		{name: "hybrid groups", batches: one(mamba, stored(1, 3, group(1, "full_attention")), stored(1, 3, group(2, "full_attention")),
			removed(fields{"group_idx": 0}, 101), removed(fields{"group_idx": 1}, 102)), gpu: 2, anyTier: 2},
		{name: "a full group that comes later", batches: [][]byte{pack(stored(1, 3, group(0, "sliding_window"))), pack(stored(1, 1, group(1, "full_attention")))}, gpu: 1, anyTier: 1},
		{name: "only a window", batches: one(stored(1, 2, group(0, "sliding_window"))), gpu: 2, anyTier: 2},
		{name: "omitted hashes", batches: one(mamba), partial: true},
		{name: "an unknown parent", batches: one(stored(1, 1, fields{"parent_block_hash": 9})), partial: true},
		{name: "a batch cut short", batches: [][]byte{pack(stored(1, 1, nil)), pack(removed(nil, 100))[:20]}, partial: true},
		{name: "a wrong type", batches: one(stored(1, 1, fields{"block_size": "64"})), partial: true},
	}
}

func TestEventShapes(t *testing.T) {
	for _, c := range eventCases() {
		f := newFollower(t, Options{Connect: "h:1"})
		for i, payload := range c.batches {
			f.mirror.live(t.Context(), message{sequence: uint64(i), payload: payload})
		}
		gpu, anyTier := f.match(ids(1, 8), "", c.salt)
		if partial := f.index.Coverage() == prefix.CoveragePartial; gpu != c.gpu || anyTier != c.anyTier || partial != c.partial {
			t.Errorf("%s: %d strides on the GPU, %d in any tier, partial %v; want %d, %d, %v", c.name, gpu, anyTier, partial, c.gpu, c.anyTier, c.partial)
		}
	}
}

func TestDeclaredSizesAreNotTrusted(t *testing.T) {
	huge := []byte{0xff, 0xff, 0xff, 0xf0}
	for name, payload := range map[string][]byte{
		"events":  slices.Concat([]byte{0x92, 0, 0xdd}, huge),
		"text":    slices.Concat([]byte{0x92, 0, 0x91, 0x91, 0xdb}, huge),
		"ext":     slices.Concat([]byte{0x93, 0, 0x90, 0xc9}, huge, []byte{1}),
		"nesting": slices.Concat([]byte{0x93, 0, 0x90}, bytes.Repeat([]byte{0x91}, 1<<20)),
	} {
		if _, err := decodeBatch(payload); err == nil {
			t.Errorf("%s: no error", name)
		}
	}
}

// scripted is a peer that says fixed bytes.
type scripted struct {
	net.Conn
	io.Reader
}

func (s scripted) Read(p []byte) (int, error)  { return s.Reader.Read(p) }
func (s scripted) Write(p []byte) (int, error) { return len(p), nil }

const (
	greeting = "\xff\x00\x00\x00\x00\x00\x00\x00\x00\x7f\x03\x00NULL" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00" +
		"\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	ready = "\x04\x19\x05READY\x0bSocket-Type\x00\x00\x00\x03PUB"
)

// hear returns the payloads in what a peer says, and the error that ends them.
func hear(t *testing.T, said string) (payloads string, err error) {
	near, far := net.Pipe()
	defer far.Close()
	sock, err := open(t.Context(), scripted{near, strings.NewReader(said)}, zmq4.Sub, []byte{1})
	if err != nil {
		return "", err
	}
	defer sock.close()
	for {
		m, err := sock.receive(false)
		if err != nil {
			return payloads, err
		}
		payloads += string(m.payload)
	}
}

func wireCases() map[string]string {
	const message = "\x01\x00\x01\x08\x00\x00\x00\x00\x00\x00\x00\x07\x00\x02ok"
	return map[string]string{
		ready + message + "\x04\x07\x04PING\x00\x00" + message:             "okok",
		ready + "\x02" + string(binary.BigEndian.AppendUint64(nil, 1<<40)): "over 32 MiB",
		"\x06" + string(binary.BigEndian.AppendUint64(nil, 1<<40)):         "over 32 MiB",
		ready + strings.Repeat("\x01\x00", 100):                            "8 frames",
		ready + "\x00\x01x":                                                "not a batch",
		"\x04\x09\x05READY\x01a\x00":                                       "malformed",
	}
}

func TestWireFaults(t *testing.T) {
	for said, want := range wireCases() {
		if payloads, err := hear(t, greeting+said); payloads != want && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %q, %v; want %s", said, payloads, err, want)
		}
	}
}

func FuzzWire(f *testing.F) {
	for said := range wireCases() {
		f.Add(said)
	}
	f.Fuzz(func(t *testing.T, said string) {
		if payloads, _ := hear(t, greeting+said); len(payloads) > len(said) {
			t.Errorf("%d bytes from %d", len(payloads), len(said))
		}
	})
}

func FuzzBatch(f *testing.F) {
	for _, c := range eventCases() {
		f.Add(c.batches[0])
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		follower := newFollower(t, Options{Connect: "h:1"})
		follower.mirror.live(t.Context(), message{payload: payload})
		if blocks := follower.index.Blocks(); blocks > len(payload) {
			t.Errorf("%d blocks from %d bytes", blocks, len(payload))
		}
	})
}
