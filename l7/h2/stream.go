package h2

import (
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bytedance/gopkg/lang/mcache"

	"warmpath/l7/edge"
	"warmpath/l7/http1"
)

// serveStream carries one request to the edge, and its response back. A cut resets the stream, which
// the library does only for a panic.
func serveStream(session *edge.Session, w http.ResponseWriter, r *http.Request) {
	sub := session.Open()
	if sub == nil {
		panic(http.ErrAbortHandler)
	}
	defer sub.Close()
	defer context.AfterFunc(r.Context(), sub.Close)()

	out := response{w, http.NewResponseController(w)}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(sub.Context(), func() {
		defer close(interrupted)
		// A deadline that has passed resets the stream, and so ends a wait for flow control.
		if r.Context().Err() == nil {
			_ = out.control.SetWriteDeadline(time.Unix(1, 0))
		}
	})
	defer func() {
		if !stop() {
			<-interrupted
		}
	}()

	if sub.Feed(spellHead(r)) {
		// The edge may answer before the body has come, as it does when that is late.
		go upload(sub, r.Body, r.ContentLength < 0)
	}
	if !sub.Copy(out) {
		panic(http.ErrAbortHandler)
	}
}

// spellHead writes a request's head as HTTP/1.1, for the edge's checks and limits. The library has
// refused any field with a line break, and those that describe a connection.
func spellHead(r *http.Request) []byte {
	head := append(append(make([]byte, 0, 512), r.Method...), ' ')
	head = append(append(head, r.RequestURI...), " HTTP/1.1\r\n"...)
	head = http1.AppendField(head, "Host", r.Host)
	for _, name := range slices.Sorted(maps.Keys(r.Header)) {
		if name == "Host" || name == "Content-Length" {
			continue
		}
		for _, value := range r.Header[name] {
			head = http1.AppendField(head, name, value)
		}
	}
	if r.ContentLength < 0 {
		head = http1.AppendField(head, "Transfer-Encoding", "chunked")
	} else if r.ContentLength > 0 {
		head = http1.AppendNumber(head, "Content-Length", r.ContentLength)
	}
	return append(head, "\r\n"...)
}

// upload feeds a body for as long as it is wanted. Its first read sends any 100 Continue.
func upload(sub *edge.Substream, body io.Reader, chunked bool) {
	buffer := mcache.Malloc(maxFrameBytes)
	defer mcache.Free(buffer)
	for more := true; more; {
		n, err := body.Read(buffer)
		switch {
		case n > 0 && chunked:
			more = sub.Feed(http1.AppendChunkSize(nil, n)) && sub.Feed(buffer[:n]) && sub.Feed([]byte("\r\n"))
		case n > 0:
			more = sub.Feed(buffer[:n])
		case chunked && errors.Is(err, io.EOF):
			sub.Feed([]byte("0\r\n\r\n"))
			return
		case err != nil:
			// The client has left, or has sent less than it announced.
			sub.Close()
			return
		}
	}
}

// response is an edge.Sink.
type response struct {
	writer  http.ResponseWriter
	control *http.ResponseController
}

func (r response) Head(status int, fields []byte, length int64) {
	header := r.writer.Header()
	// Without these keys, the library would make up their values.
	header["Date"], header["Content-Type"] = nil, nil
	for line := range strings.Lines(string(fields)) {
		name, value, _ := strings.Cut(line, ":")
		header.Add(name, strings.Trim(value, " \r\n"))
	}
	// An engine's trailers are part of its chunks, which go no further.
	header.Del("Trailer")
	if length >= 0 && !(&http1.Response{Status: status}).Bodiless() {
		header.Set("Content-Length", strconv.FormatInt(length, 10))
	}
	r.writer.WriteHeader(status)
}

func (r response) Write(p []byte) error {
	if len(p) > 0 {
		if _, err := r.writer.Write(p); err != nil {
			return err
		}
	}
	return r.control.Flush()
}
