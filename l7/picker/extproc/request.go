// Package extproc reads and writes the messages of Envoy's external processing protocol
// (envoy.service.ext_proc.v3), as far as an endpoint picker needs them.
//
// It works on protobuf's wire format. Envoy's generated packages would add some 65,000 lines to the
// build, and allocate for each header and each piece of a body. The tests hold this package to them.
package extproc

import (
	"errors"
	"iter"

	"google.golang.org/protobuf/encoding/protowire"

	"warmpath/l7/http1"
)

// A Part is the part of an HTTP exchange that a message is about. The values are the numbers of
// ProcessingRequest's fields.
type Part uint8

// The parts.
const (
	RequestHeaders Part = iota + 2
	ResponseHeaders
	RequestBody
	ResponseBody
	RequestTrailers
	ResponseTrailers
)

// BodyMode is ProcessingMode.BodySendMode.
type BodyMode uint64

// The modes that a picker can work in.
const (
	None       BodyMode = 0
	Streamed   BodyMode = 1
	FullDuplex BodyMode = 4
)

var errMalformed = errors.New("the message is not valid protobuf")

// Request is a ProcessingRequest. Its slices alias the bytes given to Parse.
type Request struct {
	// Part is 0 if the message is about none.
	Part Part
	// Header includes the pseudo-headers. It ends one field after http1.MaxFields.
	Header http1.Header
	Body   []byte
	// End is set if neither body nor trailers follow.
	End bool

	// Observes is set if Envoy will ignore every answer.
	Observes bool
	// HasModes is set in the first message of a stream, by the gateways that name their modes.
	HasModes                  bool
	RequestMode, ResponseMode BodyMode

	message []byte
}

// Parse reads a whole message. It keeps the memory of r.Header.
func (r *Request) Parse(message []byte) error {
	*r = Request{Header: r.Header[:0], message: message}
	var w walker
	for f := range w.fields(message) {
		switch part := Part(min(f.number, 255)); part {
		case RequestHeaders, ResponseHeaders:
			r.Part = part
			r.readHeaders(&w, f.bytes)
		case RequestBody, ResponseBody:
			r.Part, r.Body, r.End = part, w.find(f.bytes, 1).bytes, w.find(f.bytes, 2).varint != 0
		case RequestTrailers, ResponseTrailers:
			r.Part = part
		case 10:
			r.Observes = f.varint != 0
		case 11:
			r.HasModes, r.RequestMode, r.ResponseMode = true, BodyMode(w.find(f.bytes, 1).varint), BodyMode(w.find(f.bytes, 2).varint)
		}
	}
	return w.err
}

// readHeaders reads HttpHeaders.
func (r *Request) readHeaders(w *walker, message []byte) {
	r.End = w.find(message, 3).varint != 0
	for entry := range w.fields(w.find(message, 1).bytes) {
		if entry.number != 1 || len(r.Header) > http1.MaxFields {
			continue
		}
		header := http1.Field{Value: []byte{}}
		for f := range w.fields(entry.bytes) {
			switch {
			case f.number == 1:
				header.Name = f.bytes
			// Envoy gives raw_value, and other gateways value.
			case (f.number == 2 || f.number == 3) && len(f.bytes) > 0:
				header.Value = f.bytes
			}
		}
		r.Header = append(r.Header, header)
	}
}

// Metadata returns the strings under a key of the filter metadata: one for a string, and any number
// for a list. It reports whether the key is there.
func (r *Request) Metadata(namespace, key string) (values []string, found bool) {
	var w walker
	return w.strings(w.entry(w.find(r.message, 8).bytes, 1, namespace), key)
}

// Attribute returns one of the filter's request_attributes, or "" if it is absent or no string.
func (r *Request) Attribute(name string) string {
	var w walker
	if values, _ := w.strings(w.entry(r.message, 9, "envoy.filters.http.ext_proc"), name); len(values) == 1 {
		return values[0]
	}
	return ""
}

// A field holds its value as bytes or as varint, according to its wire type.
type field struct {
	number protowire.Number
	bytes  []byte
	varint uint64
}

// A walker reads messages, and remembers whether any was malformed.
type walker struct{ err error }

func (w *walker) fields(message []byte) iter.Seq[field] {
	return func(yield func(field) bool) {
		for len(message) > 0 {
			f, n := firstField(message)
			if n < 0 {
				w.err = errMalformed
				return
			}
			if !yield(f) {
				return
			}
			message = message[n:]
		}
	}
}

// firstField also returns the field's length, which is negative if it is malformed.
func firstField(message []byte) (field, int) {
	number, kind, tag := protowire.ConsumeTag(message)
	if tag < 0 {
		return field{}, tag
	}
	f, n := field{number: number}, 0
	switch kind {
	case protowire.BytesType:
		f.bytes, n = protowire.ConsumeBytes(message[tag:])
	case protowire.VarintType:
		f.varint, n = protowire.ConsumeVarint(message[tag:])
	default:
		n = protowire.ConsumeFieldValue(number, kind, message[tag:])
	}
	if n < 0 {
		return field{}, n
	}
	return f, tag + n
}

// find returns the last field of that number, or the zero field.
func (w *walker) find(message []byte, number protowire.Number) (found field) {
	for f := range w.fields(message) {
		if f.number == number {
			found = f
		}
	}
	return found
}

// entry returns a key's message in the map that has that field number, or nil.
func (w *walker) entry(message []byte, number protowire.Number, key string) (value []byte) {
	for f := range w.fields(message) {
		if f.number == number && string(w.find(f.bytes, 1).bytes) == key {
			value = w.find(f.bytes, 2).bytes
		}
	}
	return value
}

// strings reads a key of a google.protobuf.Struct.
func (w *walker) strings(object []byte, key string) (values []string, found bool) {
	const stringValue, listValue = 3, 6
	value := w.entry(object, 1, key)
	if text := w.find(value, stringValue).bytes; text != nil {
		return []string{string(text)}, true
	}
	for item := range w.fields(w.find(value, listValue).bytes) {
		values = append(values, string(w.find(item.bytes, stringValue).bytes))
	}
	return values, value != nil
}
