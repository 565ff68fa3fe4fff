package http1

// maxChunkLineBytes bounds a chunk's size line, extensions included.
const maxChunkLineBytes = 4096

type bodyState uint8

const (
	done bodyState = iota
	sized
	untilClose
	chunkSize
	chunkSizeSpace
	chunkExtension
	chunkSizeLF
	chunkData
	chunkDataCR
	chunkDataLF
	trailerStart
	trailerName
	trailerValue
	trailerLF
	lastLF
)

// Body follows a message body's framing through any split of its bytes. It copies nothing, so
// the same bytes can be passed on as they came. The zero value is an empty body.
type Body struct {
	state bodyState
	// left counts the data bytes still due in this chunk, or in a sized body.
	left int64
	// line counts the bytes of the size line, or of all trailers, so far.
	line int
}

// RequestBody follows the body that a request head announces.
func RequestBody(r *Request) Body { return announced(&r.Head) }

// ResponseBody follows the body that a response head announces.
func ResponseBody(r *Response) Body {
	switch {
	case r.Bodiless():
		return Body{}
	case !r.Chunked && r.Length < 0:
		return Body{state: untilClose}
	}
	return announced(&r.Head)
}

func announced(h *Head) Body {
	switch {
	case h.Chunked:
		return Body{state: chunkSize}
	case h.Length > 0:
		return Body{state: sized, left: h.Length}
	}
	return Body{}
}

// Done reports whether the body has ended.
func (b *Body) Done() bool { return b.state == done }

// EndsAtClose reports whether only the end of the connection ends the body.
func (b *Body) EndsAtClose() bool { return b.state == untilClose }

// BetweenChunks reports whether the next byte begins a chunk.
func (b *Body) BetweenChunks() bool { return b.state == chunkSize && b.line == 0 }

// Next consumes n bytes from the start of p, and returns the content among them. It stops after
// one run of content, so callers loop until p is used up or the body is Done. After an error,
// n counts the bytes before the fault.
func (b *Body) Next(p []byte) (content []byte, n int, err *Error) {
	for ; n < len(p); n++ {
		switch b.state {
		case done:
			return nil, n, nil
		case untilClose:
			return p, len(p), nil
		case sized, chunkData:
			content = p[n : n+int(min(b.left, int64(len(p)-n)))]
			if b.left -= int64(len(content)); b.left == 0 {
				if b.state == sized {
					b.state = done
				} else {
					b.state = chunkDataCR
				}
			}
			return content, n + len(content), nil
		}
		if err := b.frame(p[n]); err != nil {
			return nil, n, err
		}
	}
	return nil, n, nil
}

// frame consumes one byte of chunked framing.
func (b *Body) frame(c byte) *Error {
	switch b.state {
	case chunkSize, chunkSizeSpace, chunkExtension:
		return b.sizeLine(c)
	case chunkSizeLF:
		b.line = 0
		if b.left == 0 {
			return b.expect(c, '\n', trailerStart)
		}
		return b.expect(c, '\n', chunkData)
	case chunkDataCR:
		return b.expect(c, '\r', chunkDataLF)
	case chunkDataLF:
		return b.expect(c, '\n', chunkSize)
	case trailerLF:
		return b.expect(c, '\n', trailerStart)
	case lastLF:
		return b.expect(c, '\n', done)
	}
	b.line++
	switch {
	case b.line > MaxHeadBytes:
		return malformed("the trailers are longer than %d bytes", MaxHeadBytes)
	case c == '\r' && b.state == trailerStart:
		b.state = lastLF
	case c == '\r' && b.state == trailerValue:
		b.state = trailerLF
	case b.state == trailerValue && !isControl(c), b.state == trailerName && c == ':':
		b.state = trailerValue
	case b.state != trailerValue && tokenBytes[c]:
		b.state = trailerName
	default:
		return malformed("a trailer is not a header line")
	}
	return nil
}

func (b *Body) sizeLine(c byte) *Error {
	b.line++
	digit := hexValue(c)
	switch {
	case b.line > maxChunkLineBytes:
		return malformed("a chunk's size line is longer than %d bytes", maxChunkLineBytes)
	case b.state == chunkSize && digit >= 0:
		if b.line > 16 || b.left >= 1<<58 {
			return malformed("a chunk size is too large")
		}
		b.left = b.left<<4 | int64(digit)
	case b.line == 1:
		return malformed("a chunk does not begin with a hexadecimal size")
	case c == '\r':
		b.state = chunkSizeLF
	case b.state == chunkExtension && !isControl(c):
	case b.state == chunkSize && c == ';':
		b.state = chunkExtension
	case c == ' ' || c == '\t':
		b.state = chunkSizeSpace
	default:
		return malformed("a chunk's size line holds a stray character")
	}
	return nil
}

func (b *Body) expect(c, want byte, next bodyState) *Error {
	if c != want {
		return malformed("a chunk is not delimited by CRLF, or is longer than its size")
	}
	b.state = next
	return nil
}

func hexValue(c byte) int {
	switch c = lower(c); {
	case '0' <= c && c <= '9':
		return int(c - '0')
	case 'a' <= c && c <= 'f':
		return int(c-'a') + 10
	}
	return -1
}
