// Package wire encodes what balancers say to each other, in the wire format of protocol buffers.
//
// A frame holds any number of messages, each as a field whose number is its kind. A message's fields come
// in the order of their numbers, and a zero value is left out. A reader skips the kinds and fields that it
// doesn't know, so either can be added within a Version. No number may ever change its meaning.
package wire

import (
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	// Version changes only when a balancer of the version before could no longer take part.
	Version = 1

	// MaxFrameBytes bounds a frame. No message is larger than half of it.
	MaxFrameBytes = 2 << 20
	// MaxNameBytes bounds each string. A longer one is cut when it is written.
	MaxNameBytes = 512
	// MaxCandidates bounds the endpoints that a request names.
	MaxCandidates = 1 << 15
	// MaxDataBytes bounds the data in Explained and Affinity.
	MaxDataBytes = MaxFrameBytes/2 - 64

	maxCount    = 1 << 30
	maxDuration = 365 * 24 * time.Hour
)

var errTruncated = errors.New("a field is cut short or malformed")

// A Message is a pointer to one of the types in messages.go and quotas.go.
type Message interface {
	kind() protowire.Number
	// fields passes each field to the codec, in the order of their numbers.
	fields(c *codec)
}

// Append adds a message to a frame.
func Append(frame []byte, m Message) []byte {
	// The length is padded to three bytes, so that it can be filled in afterwards.
	c := codec{data: append(protowire.AppendTag(frame, m.kind(), protowire.BytesType), 0, 0, 0)}
	start := len(c.data)
	m.fields(&c)
	n := len(c.data) - start
	c.data[start-3], c.data[start-2], c.data[start-1] = byte(n)|0x80, byte(n>>7)|0x80, byte(n>>14)
	return c.data
}

// Decode passes a frame's messages to handle, until the first error. Their byte slices point into the frame.
func Decode(frame []byte, handle func(Message) error) error {
	if len(frame) > MaxFrameBytes {
		return fmt.Errorf("a frame of %d bytes is over the limit of %d", len(frame), MaxFrameBytes)
	}
	c := new(codec)
	for len(frame) > 0 {
		kind, form, n := protowire.ConsumeTag(frame)
		if n < 0 || form != protowire.BytesType {
			return errTruncated
		}
		body, size := protowire.ConsumeBytes(frame[n:])
		if size < 0 {
			return errTruncated
		}
		frame = frame[n+size:]
		m := newMessage(kind)
		if m == nil {
			continue
		}
		*c = codec{reading: true, data: body}
		if m.fields(c); c.err != nil {
			return fmt.Errorf("message %T: %w", m, c.err)
		}
		if err := handle(m); err != nil {
			return err
		}
	}
	return nil
}

// A codec writes a message's fields or reads them, so that each message lists them only once.
type codec struct {
	reading bool
	data    []byte // written so far, or left to read
	err     error
}

// seek skips to the value of a field, and reports whether the message has it.
func (c *codec) seek(field protowire.Number, want protowire.Type) bool {
	for c.err == nil && len(c.data) > 0 {
		number, form, n := protowire.ConsumeTag(c.data)
		switch {
		case n < 0 || form == protowire.StartGroupType || number == field && form != want:
			c.err = errTruncated
		case number > field:
			return false
		case number == field:
			return c.advance(n)
		default:
			c.advance(n)
			c.advance(protowire.ConsumeFieldValue(number, form, c.data))
		}
	}
	return false
}

func (c *codec) advance(n int) bool {
	if n < 0 {
		c.err = errTruncated
		return false
	}
	c.data = c.data[n:]
	return true
}

// number writes v within 0 and limit, and refuses to read one beyond them.
func number[T ~int | ~int64 | ~uint8 | ~uint64](c *codec, field protowire.Number, v *T, limit T) {
	if !c.reading {
		if *v > 0 {
			c.data = protowire.AppendVarint(protowire.AppendTag(c.data, field, protowire.VarintType), uint64(min(*v, limit)))
		}
		return
	}
	if !c.seek(field, protowire.VarintType) {
		return
	}
	value, n := protowire.ConsumeVarint(c.data)
	if c.advance(n) && value > uint64(limit) {
		c.err = fmt.Errorf("field %d is over its limit of %d", field, limit)
	}
	*v = T(value)
}

func (c *codec) id(field protowire.Number, v *uint64) { number(c, field, v, 1<<64-1) }

func (c *codec) count(field protowire.Number, v *int) { number(c, field, v, maxCount) }

func (c *codec) duration(field protowire.Number, v *time.Duration) { number(c, field, v, maxDuration) }

func (c *codec) flag(field protowire.Number, v *bool) {
	var bit uint8
	if *v {
		bit = 1
	}
	if number(c, field, &bit, 1); c.reading {
		*v = bit == 1
	}
}

func (c *codec) bytes(field protowire.Number, v *[]byte, limit int) {
	if !c.reading {
		if len(*v) > 0 {
			c.data = protowire.AppendBytes(protowire.AppendTag(c.data, field, protowire.BytesType), (*v)[:min(len(*v), limit)])
		}
		return
	}
	if !c.seek(field, protowire.BytesType) {
		return
	}
	value, n := protowire.ConsumeBytes(c.data)
	if c.advance(n) && len(value) > limit {
		c.err = fmt.Errorf("field %d is over its limit of %d bytes", field, limit)
	} else if len(value) > 0 {
		*v = value
	}
}

func (c *codec) name(field protowire.Number, v *string) {
	text := []byte(*v)
	if c.bytes(field, &text, MaxNameBytes); c.reading {
		*v = string(text)
	}
}
