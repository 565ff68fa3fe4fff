// Package http1 reads and writes HTTP/1.x framing strictly and without allocating.
//
// Whatever two HTTP implementations could frame differently is refused, and heads are written
// out afresh, so that an engine never sees a request other than the one that was routed.
package http1

import (
	"bytes"
	"fmt"
	"sync"
)

// Limits on one head. Real ones are a few hundred bytes in a dozen fields.
const (
	MaxHeadBytes = 64 << 10
	MaxFields    = 256
)

// Error is a message that can't be accepted. Status is the answer that a client would get.
type Error struct {
	Status int
	Cause  string
}

func (e *Error) Error() string { return e.Cause }

func malformed(format string, args ...any) *Error {
	return &Error{Status: 400, Cause: "malformed HTTP: " + fmt.Sprintf(format, args...)}
}

// Field is one header line. Both parts alias the parsed bytes.
type Field struct{ Name, Value []byte }

// Is compares the field's name with name, ignoring case.
func (f Field) Is(name string) bool { return EqualFold(f.Name, name) }

// Header is a head's fields, in the order sent.
type Header []Field

// Get returns the first value for name, or nil. A present but empty value is not nil.
func (h Header) Get(name string) []byte {
	for i := range h {
		if h[i].Is(name) {
			return h[i].Value
		}
	}
	return nil
}

// HasToken reports whether the comma-separated lists under name hold token, ignoring case.
func (h Header) HasToken(name, token string) bool {
	for i := range h {
		if h[i].Is(name) && listHas(h[i].Value, token) {
			return true
		}
	}
	return false
}

func listHas[T string | []byte](list []byte, token T) bool {
	for len(list) > 0 {
		item := list
		if comma := bytes.IndexByte(list, ','); comma >= 0 {
			item, list = list[:comma], list[comma+1:]
		} else {
			list = nil
		}
		if EqualFold(trimSpace(item), token) {
			return true
		}
	}
	return false
}

// EqualFold compares ASCII text, ignoring case.
func EqualFold[T string | []byte](a []byte, b T) bool {
	if len(a) != len(b) {
		return false
	}
	for i, c := range a {
		if lower(c) != lower(b[i]) {
			return false
		}
	}
	return true
}

func lower(c byte) byte {
	if 'A' <= c && c <= 'Z' {
		return c + ('a' - 'A')
	}
	return c
}

// Head is what requests and responses share.
type Head struct {
	Header Header
	// Minor is 0 for HTTP/1.0 and 1 for HTTP/1.1.
	Minor int
	// Length is the Content-Length, or -1 without one.
	Length    int64
	Chunked   bool
	KeepAlive bool
	// listed is set when Connection names something other than close or keep-alive.
	listed bool
}

// pooledFields is room for the heads of nearly all clients and engines.
const pooledFields = 32

var headers = sync.Pool{New: func() any { return new([pooledFields]Field) }}

// DropHeader gives the fields' memory to a later Parse. No copy of Header may be used afterwards.
func (h *Head) DropHeader() {
	if cap(h.Header) == pooledFields {
		// The fields would keep the parsed bytes from the collector.
		clear(h.Header)
		headers.Put((*[pooledFields]Field)(h.Header[:pooledFields]))
	}
	h.Header = nil
}

// HopByHop reports whether a field describes this connection or its framing, and so must not
// be passed on.
func (h *Head) HopByHop(f Field) bool {
	if f.Is("connection") || f.Is("content-length") || f.Is("transfer-encoding") || f.Is("keep-alive") ||
		f.Is("te") || f.Is("upgrade") || f.Is("proxy-connection") ||
		f.Is("proxy-authorization") || f.Is("proxy-authenticate") {
		return true
	}
	if h.listed {
		for _, c := range h.Header {
			if c.Is("connection") && listHas(c.Value, f.Name) {
				return true
			}
		}
	}
	return false
}

// HeadEnd returns the length of the head at the start of data, or 0 if it is incomplete.
// The first searched bytes are known to hold no end, so that a head that trickles in costs
// no more than one that arrives whole. Bare line feeds end a head too, to be refused at once.
func HeadEnd(data []byte, searched int) (int, *Error) {
	window := data[:min(len(data), MaxHeadBytes)]
	for i := min(max(searched-2, 0), len(window)); ; {
		lf := bytes.IndexByte(window[i:], '\n')
		if lf < 0 {
			break
		}
		i += lf + 1
		switch rest := window[i:]; {
		case len(rest) > 0 && rest[0] == '\n':
			return i + 1, nil
		case len(rest) > 1 && rest[0] == '\r' && rest[1] == '\n':
			return i + 2, nil
		}
	}
	if len(data) >= MaxHeadBytes {
		return 0, &Error{Status: 431, Cause: fmt.Sprintf("the headers are longer than %d bytes", MaxHeadBytes)}
	}
	return 0, nil
}

func cutLine(data []byte) (line, rest []byte, err *Error) {
	lf := bytes.IndexByte(data, '\n')
	if lf < 1 || data[lf-1] != '\r' {
		return nil, nil, malformed("a line ends without CRLF")
	}
	return data[:lf-1], data[lf+1:], nil
}

func (h *Head) parseVersion(version []byte) *Error {
	switch string(version) {
	case "HTTP/1.1":
		h.Minor = 1
	case "HTTP/1.0":
		h.Minor = 0
	default:
		return malformed("the version is not HTTP/1.1 or HTTP/1.0")
	}
	return nil
}

// parseFields reads the lines after the first and settles the framing.
func (h *Head) parseFields(data []byte) *Error {
	if h.Header == nil {
		h.Header = headers.Get().(*[pooledFields]Field)[:0]
	}
	*h = Head{Header: h.Header[:0], Minor: h.Minor, Length: -1, KeepAlive: h.Minor == 1}
	closes := false
	for {
		line, rest, err := cutLine(data)
		if err != nil {
			return err
		}
		if len(line) == 0 {
			break
		}
		data = rest
		if len(h.Header) == MaxFields {
			return &Error{Status: 431, Cause: fmt.Sprintf("there are more than %d headers", MaxFields)}
		}
		f, err := parseField(line)
		if err != nil {
			return err
		}
		h.Header = append(h.Header, f)
		switch {
		case f.Is("content-length"):
			n, ok := parseLength(f.Value)
			if !ok {
				return malformed("Content-Length is not a decimal number")
			}
			if h.Length >= 0 && !bytes.Equal(f.Value, h.Header.Get("content-length")) {
				return malformed("Content-Length is given twice with different values")
			}
			h.Length = n
		case f.Is("transfer-encoding"):
			if h.Chunked || !EqualFold(f.Value, "chunked") {
				return malformed("the only Transfer-Encoding accepted is a single chunked")
			}
			h.Chunked = true
		case f.Is("connection"):
			closes = closes || listHas(f.Value, "close")
			h.KeepAlive = h.KeepAlive || listHas(f.Value, "keep-alive")
			h.listed = h.listed || !EqualFold(f.Value, "close") && !EqualFold(f.Value, "keep-alive")
		}
	}
	h.KeepAlive = h.KeepAlive && !closes
	switch {
	case h.Chunked && h.Length >= 0:
		return malformed("both Content-Length and Transfer-Encoding are given")
	case h.Chunked && h.Minor == 0:
		return malformed("HTTP/1.0 has no Transfer-Encoding")
	}
	return nil
}

func parseField(line []byte) (Field, *Error) {
	if line[0] == ' ' || line[0] == '\t' {
		return Field{}, malformed("a header is folded over several lines")
	}
	colon := bytes.IndexByte(line, ':')
	if colon < 0 {
		return Field{}, malformed("a header line has no colon")
	}
	f := Field{Name: line[:colon], Value: trimSpace(line[colon+1:])}
	if !isToken(f.Name) {
		return Field{}, malformed("a header name is empty or holds a space or separator")
	}
	if !isText(f.Value) {
		return Field{}, malformed("the value of header %.64s holds a control character", f.Name)
	}
	return f, nil
}

func parseLength(digits []byte) (n int64, ok bool) {
	if len(digits) == 0 || len(digits) > 18 {
		return 0, false
	}
	for _, c := range digits {
		if c < '0' || c > '9' {
			return 0, false
		}
		n = n*10 + int64(c-'0')
	}
	return n, true
}

func trimSpace(b []byte) []byte {
	for len(b) > 0 && (b[0] == ' ' || b[0] == '\t') {
		b = b[1:]
	}
	for len(b) > 0 && (b[len(b)-1] == ' ' || b[len(b)-1] == '\t') {
		b = b[:len(b)-1]
	}
	return b
}

var tokenBytes = func() (table [256]bool) {
	for _, c := range "!#$%&'*+-.^_`|~0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz" {
		table[c] = true
	}
	return table
}()

func isToken(b []byte) bool {
	for _, c := range b {
		if !tokenBytes[c] {
			return false
		}
	}
	return len(b) > 0
}

func isControl(c byte) bool { return c < ' ' && c != '\t' || c == 0x7f }

func isText(b []byte) bool {
	for _, c := range b {
		if isControl(c) {
			return false
		}
	}
	return true
}
