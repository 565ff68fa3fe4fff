package kvevents

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
	"github.com/zeebo/xxh3"

	"warmpath/scheduler/prefix"
)

// Bounds on one decoded batch. A prompt of a million tokens, in pages of one, fits.
const (
	maxEvents   = 1 << 18
	maxElements = 1 << 23
)

const (
	tagStored  = "BlockStored"
	tagRemoved = "BlockRemoved"
	tagCleared = "AllBlocksCleared"
	noGroup    = -1
)

// The order of fields where an event is an array, after its tag.
var (
	batchFields   = []string{"ts", "events"}
	storedFields  = []string{"block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind"}
	removedFields = []string{"block_hashes", "medium", "group_idx"}
)

type batch struct {
	time   float64
	events []event
}

type event struct {
	prefix.Stored
	tag      string
	group    int64
	windowed bool // its group keeps part of a prefix only, as sliding windows and Mamba states do
	foreign  bool // about a store that is not this engine's own
}

// decoder reads MessagePack. It trusts no length, and never recurses on what it skips.
type decoder struct {
	*msgpack.Decoder
	payload  []byte
	rest     *bytes.Reader
	elements int
}

func decodeBatch(payload []byte) (b batch, err error) {
	d := &decoder{payload: payload, rest: bytes.NewReader(payload)}
	d.Decoder = msgpack.NewDecoder(d.rest)
	name := func(i int) string { return nameAt(batchFields, i) }
	err = d.record(name, func(field string) (err error) {
		switch field {
		case "ts":
			b.time, err = d.DecodeFloat64()
			return err
		case "events":
			return d.list(func(int) error {
				e, err := d.event()
				if e.known() {
					b.events = append(b.events, e)
				}
				if len(b.events) > maxEvents {
					return fmt.Errorf("more than %d events", maxEvents)
				}
				return err
			})
		}
		return d.skip()
	})
	return b, err
}

func nameAt(names []string, i int) string {
	if i < len(names) {
		return names[i]
	}
	return ""
}

func (e *event) known() bool { return e.tag == tagStored || e.tag == tagRemoved || e.tag == tagCleared }

// extraKey is one of the values, besides its tokens, that went into a block's hash.
type extraKey struct {
	block  int
	text   string
	digest uint64
}

func (d *decoder) event() (event, error) {
	e := event{group: noGroup}
	var extras []extraKey
	var adapterID int64
	name := func(i int) string {
		switch {
		case i == 0:
			return "type"
		case e.tag == tagStored:
			return nameAt(storedFields, i-1)
		}
		return nameAt(removedFields, i-1)
	}
	err := d.record(name, func(field string) (err error) {
		if d.peek() == msgpcode.Nil || e.tag != "" && !e.known() {
			return d.skip()
		}
		switch field {
		case "lora_id":
			adapterID, err = d.DecodeInt64()
		case "extra_keys":
			extras, err = d.extraKeys()
		default:
			err = d.eventField(&e, field)
		}
		return err
	})
	e.applyExtras(extras)
	if e.Adapter == "" && adapterID != 0 {
		// The name is unknown, but the blocks must not pass for the base model's.
		e.Adapter = "\x00" + strconv.FormatInt(adapterID, 10)
	}
	return e, err
}

func (d *decoder) eventField(e *event, field string) (err error) {
	var text string
	switch field {
	case "type":
		e.tag, err = d.text()
	case "block_hashes":
		err = d.list(func(int) error {
			hash, err := d.hash()
			e.Hashes = append(e.Hashes, hash)
			return err
		})
	case "parent_block_hash":
		e.Parent, err = d.hash()
		e.HasParent = true
	case "token_ids":
		err = d.list(func(int) error {
			id, err := d.token()
			e.Tokens = append(e.Tokens, id)
			return err
		})
	case "block_size":
		e.BlockSize, err = d.DecodeInt()
	case "group_idx":
		e.group, err = d.DecodeInt64()
	case "cache_salt":
		e.Salt, err = d.text()
	case "lora_name":
		if isMap(d.peek()) {
			// SGLang's arrays have {"cache_salt": ...} in this place.
			return d.record(nil, func(inner string) (err error) {
				if inner != "cache_salt" {
					return d.skip()
				}
				e.Salt, err = d.text()
				return err
			})
		}
		e.Adapter, err = d.text()
	case "medium":
		if text, err = d.text(); text != "" && !strings.EqualFold(text, "GPU") {
			e.Tier = prefix.TierOffload
		}
	case "kv_cache_spec_kind":
		text, err = d.text()
		e.windowed = !slices.Contains([]string{"full_attention", "mla_attention", "sink_full_attention"}, text)
	case "locality", "ownership":
		text, err = d.text()
		e.foreign = e.foreign || text != "" && text != "LOCAL"
	default:
		err = d.skip()
	}
	return err
}

func (d *decoder) extraKeys() (keys []extraKey, err error) {
	err = d.list(func(block int) error {
		return d.list(func(int) (err error) {
			key, start := extraKey{block: block}, d.offset()
			if msgpcode.IsString(d.peek()) {
				key.text, err = d.text()
			} else {
				err = d.skip()
			}
			key.digest = xxh3.Hash(d.payload[start:d.offset()])
			if keys = append(keys, key); len(keys) > maxEvents {
				return errors.New("too many keys")
			}
			return err
		})
	})
	return keys, err
}

// applyExtras sorts out keys that carry no type. Each block's begin with the adapter, if there is one. A prompt's
// first block may then have a salt, the only other text. The rest name media.
func (e *event) applyExtras(keys []extraKey) {
	for i, key := range keys {
		first := i == 0 || keys[i-1].block != key.block
		switch {
		case key.block >= len(e.Hashes), first && key.text != "" && key.text == e.Adapter:
		case key.text != "" && key.block == 0 && !e.HasParent && e.Salt == "":
			e.Salt = key.text
		default:
			if e.Media == nil {
				e.Media = make([]uint64, len(e.Hashes))
			}
			e.Media[key.block] += key.digest
		}
	}
}

// hash reads an engine's name for a block: an integer, signed or not, or a digest.
func (d *decoder) hash() (uint64, error) {
	if code := d.peek(); msgpcode.IsBin(code) || msgpcode.IsString(code) {
		text, err := d.text()
		return xxh3.HashString(text), err
	}
	return d.DecodeUint64()
}

// token reads an id or, as SGLang sends under EAGLE, a pair of an id and the next.
func (d *decoder) token() (uint32, error) {
	var id uint64
	var err error
	if isArray(d.peek()) {
		err = d.list(func(i int) (err error) {
			if i > 0 {
				return d.skip()
			}
			id, err = d.DecodeUint64()
			return err
		})
	} else {
		id, err = d.DecodeUint64()
	}
	// Placeholders for media lie outside any vocabulary, and must stay there.
	return uint32(min(id, math.MaxUint32)), err
}

func isMap(code byte) bool {
	return msgpcode.IsFixedMap(code) || code == msgpcode.Map16 || code == msgpcode.Map32
}

func isArray(code byte) bool {
	return msgpcode.IsFixedArray(code) || code == msgpcode.Array16 || code == msgpcode.Array32
}

func (d *decoder) offset() int { return len(d.payload) - d.rest.Len() }

// peek returns the next value's code, or zero at the end, where any read fails.
func (d *decoder) peek() byte {
	if d.rest.Len() == 0 {
		return 0
	}
	return d.payload[d.offset()]
}

// take returns the next n bytes.
func (d *decoder) take(n int, err error) ([]byte, error) {
	if err != nil || n > d.rest.Len() {
		return nil, errors.Join(err, errors.New("a value runs past the end"))
	}
	start := d.offset()
	d.rest.Reset(d.payload[start+max(n, 0):])
	return d.payload[start:d.offset()], nil
}

func (d *decoder) text() (string, error) {
	raw, err := d.take(d.DecodeBytesLen())
	return string(raw), err
}

// list calls item for each element of an array. Nil is an empty one.
func (d *decoder) list(item func(i int) error) error {
	n, err := d.DecodeArrayLen()
	if d.elements += max(n, 0); d.elements > maxElements {
		return fmt.Errorf("more than %d elements", maxElements)
	}
	for i := 0; i < n && err == nil; i++ {
		err = item(i)
	}
	return err
}

// record calls value for each field of a map, or of an array whose positions name gives.
func (d *decoder) record(name func(i int) string, value func(field string) error) error {
	named := func(field string) error {
		if err := value(field); err != nil {
			return fmt.Errorf("%.40q: %w", field, err)
		}
		return nil
	}
	if isArray(d.peek()) {
		return d.list(func(i int) error { return named(name(i)) })
	}
	n, err := d.DecodeMapLen()
	for i := 0; i < n && err == nil; i++ {
		var field string
		if field, err = d.text(); err == nil {
			err = named(field)
		}
	}
	return err
}

func (d *decoder) skip() (err error) {
	for values := 1; values > 0 && err == nil; values-- {
		var n int
		switch code := d.peek(); {
		case isArray(code):
			n, err = d.DecodeArrayLen()
			values += n
		case isMap(code):
			n, err = d.DecodeMapLen()
			values += 2 * n
		case msgpcode.IsString(code), msgpcode.IsBin(code):
			_, err = d.take(d.DecodeBytesLen())
		case msgpcode.IsExt(code):
			_, n, err = d.DecodeExtHeader()
			_, err = d.take(n, err)
		default:
			err = d.Skip()
		}
	}
	return err
}
