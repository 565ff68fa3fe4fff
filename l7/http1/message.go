package http1

import (
	"bytes"
	"net/http"
	"strconv"
)

// Request is a parsed request head. Its slices alias the bytes given to Parse.
type Request struct {
	Head
	Method []byte
	// Path is as the client spelt it. Query keeps its question mark, and is empty without one.
	Path, Query []byte
	// Continue is set when the client waits for 100 Continue before it sends the body.
	Continue bool
}

// Parse reads a whole head, as delimited by HeadEnd.
func (r *Request) Parse(head []byte) *Error {
	*r = Request{Head: Head{Header: r.Header[:0], Minor: 1}}
	line, rest, err := cutLine(head)
	if err != nil {
		return err
	}
	method, line, _ := bytes.Cut(line, []byte(" "))
	target, version, ok := bytes.Cut(line, []byte(" "))
	if !ok || !isToken(method) {
		return malformed("the request line is not METHOD PATH VERSION")
	}
	r.Method = method
	if err := r.parseVersion(version); err != nil {
		return err
	}
	if err := r.parseTarget(target); err != nil {
		return err
	}
	if err := r.parseFields(rest); err != nil {
		return err
	}
	hosts := 0
	for _, f := range r.Header {
		switch {
		case f.Is("host"):
			hosts++
		case f.Is("expect") && !EqualFold(f.Value, "100-continue"):
			return &Error{Status: 417, Cause: "the only Expect understood is 100-continue"}
		case f.Is("expect"):
			r.Continue = r.Minor == 1
		}
	}
	if hosts > 1 || hosts == 0 && r.Minor == 1 {
		return malformed("there must be exactly one Host header")
	}
	return nil
}

func (r *Request) parseTarget(target []byte) *Error {
	for _, c := range target {
		if c <= ' ' || c == 0x7f {
			return malformed("the path holds a control character")
		}
	}
	// A client that takes us for a forward proxy sends the whole URL.
	if scheme, rest, ok := bytes.Cut(target, []byte("://")); ok && (EqualFold(scheme, "http") || EqualFold(scheme, "https")) {
		if end := bytes.IndexAny(rest, "/?#"); end >= 0 {
			target = rest[end:]
		}
	}
	if len(target) == 0 || target[0] != '/' {
		return malformed("the path does not begin with a slash")
	}
	r.Path = target
	if q := bytes.IndexByte(target, '?'); q >= 0 {
		r.Path, r.Query = target[:q], target[q:]
	}
	return nil
}

// Response is a parsed response head. Its slices alias the bytes given to Parse.
type Response struct {
	Head
	Status int
}

// Parse reads a whole head, as delimited by HeadEnd.
func (r *Response) Parse(head []byte) *Error {
	line, rest, err := cutLine(head)
	if err != nil {
		return err
	}
	version, line, _ := bytes.Cut(line, []byte(" "))
	code, _, _ := bytes.Cut(line, []byte(" "))
	if err := r.parseVersion(version); err != nil {
		return err
	}
	status, ok := parseLength(code)
	if !ok || len(code) != 3 || status < 100 {
		return malformed("the status is not a three-digit number")
	}
	r.Status = int(status)
	return r.parseFields(rest)
}

// Bodiless reports whether the status rules out a body, whatever the headers say.
func (r *Response) Bodiless() bool {
	return r.Status < 200 || r.Status == http.StatusNoContent || r.Status == http.StatusNotModified
}

// IsEventStream reports whether the body is server-sent events.
func (r *Response) IsEventStream() bool {
	return HasPrefixFold(r.Header.Get("content-type"), "text/event-stream")
}

// HasPrefixFold reports whether text begins with prefix, in any case.
func HasPrefixFold(text []byte, prefix string) bool {
	return len(text) >= len(prefix) && EqualFold(text[:len(prefix)], prefix)
}

// AppendStatus appends a status line.
func AppendStatus(dst []byte, status int) []byte {
	dst = append(dst, "HTTP/1.1 "...)
	dst = strconv.AppendInt(dst, int64(status), 10)
	dst = append(dst, ' ')
	dst = append(dst, http.StatusText(status)...)
	return append(dst, "\r\n"...)
}

// AppendField appends one header line. The caller vouches for both parts.
func AppendField[N, V string | []byte](dst []byte, name N, value V) []byte {
	dst = append(dst, name...)
	dst = append(dst, ": "...)
	dst = append(dst, value...)
	return append(dst, "\r\n"...)
}

// AppendNumber appends a header line whose value is a number.
func AppendNumber(dst []byte, name string, value int64) []byte {
	dst = append(append(dst, name...), ": "...)
	return append(strconv.AppendInt(dst, value, 10), "\r\n"...)
}

// AppendChunkSize appends the line that opens a chunk.
func AppendChunkSize(dst []byte, size int) []byte {
	return append(strconv.AppendInt(dst, int64(size), 16), "\r\n"...)
}
