package e2e

import (
	"fmt"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
)

func TestAmbiguousFramingIsRefusedAndReachesNoEngine(t *testing.T) {
	body := say("hi").JSON()
	length, chunks := fmt.Sprint(len(body)), chunk(body)+chunk("")
	sized := func(lines string) string {
		return chatLine + strings.ReplaceAll(lines, "#", length) + "\r\n\r\n" + body
	}
	chunked := func(lines string) string { return chatLine + lines + "\r\n\r\n" + chunks }
	size := fmt.Sprintf("%x", len(body))
	requests := map[string]string{
		"length and chunks":        chunked(fmt.Sprint("Content-Length: ", len(chunks), "\r\nTransfer-Encoding: chunked")),
		"chunks and length":        chunked("Transfer-Encoding: chunked\r\nContent-Length: 0"),
		"two lengths":              sized("Content-Length: #\r\nContent-Length: 2"),
		"a list of lengths":        sized("Content-Length: #, 2"),
		"a signed length":          sized("Content-Length: +#"),
		"a negative length":        sized("Content-Length: -1"),
		"a hexadecimal length":     sized("Content-Length: 0x" + size),
		"an empty length":          sized("Content-Length:"),
		"a length that wraps":      sized("Content-Length: 18446744073709551618"),
		"a space before the colon": sized("Content-Length : #"),
		"a folded line":            sized("X: a\r\n Content-Length: #"),
		"a bare LF":                sized("X: a\nContent-Length: #"),
		"a bare CR":                sized("X: a\rContent-Length: #"),
		"a NUL":                    sized("Content-Length: #\r\nX: a\x00b"),
		"two hosts":                sized("Content-Length: #\r\nHost: other"),
		"identity":                 sized("Transfer-Encoding: identity"),
		"chunked twice":            chunked("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked"),
		"chunked, then another":    chunked("Transfer-Encoding: chunked, identity"),
		"another, then chunked":    chunked("Transfer-Encoding: gzip, chunked"),
		"nearly chunked":           chunked("Transfer-Encoding: \vchunked"),
		"chunks in HTTP/1.0":       strings.Replace(chunkedLine, "1.1", "1.0", 1) + chunks,
		"a chunk that overruns":    chunkedLine + "2\r\n" + body + "\r\n" + chunk(""),
		"a chunk size with 0x":     chunkedLine + "0x" + chunks,
		"a signed chunk size":      chunkedLine + "+" + chunks,
		"a chunk size that wraps":  chunkedLine + "100000000000000" + chunks,
		"LF after a chunk size":    chunkedLine + size + "\n" + body + "\r\n" + chunk(""),
		"LF in a chunk extension":  chunkedLine + size + ";a\nb\r\n" + body + "\r\n" + chunk(""),
		"LF after a chunk":         chunkedLine + size + "\r\n" + body + "\n" + chunk(""),
		"LF in the trailers":       chunkedLine + chunk(body) + "0\r\n\n",
		"a request for a trailer":  chunkedLine + chunk(body) + "0\r\n",
		"a space in the path":      strings.Replace(post(body), chatPath, chatPath+"?a b", 1),
		"a CR in the query":        strings.Replace(post(body), chatPath, chatPath+"?a\rX:1", 1),
	}
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "", e.URL)
		for name, request := range requests {
			t.Run(name, func(t *testing.T) {
				client := dial(t, d).send(request + post(say("smuggled").JSON()))
				wantRefusal(t, client.answer(), 400, "malformed HTTP")
				client.wantClosed()
			})
		}
		wantUntouched(t, e)
	})
}

// Naming the framing headers in Connection must not strip them and leave the body for a request.
func TestFramingCannotBeStrippedOnTheWay(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "extra_routes: [GET /tokenizer_info]", e.URL)
	const inner = "POST /reset_prefix_cache HTTP/1.1\r\nHost: x\r\n\r\n"
	client := dial(t, d).send(fmt.Sprintf("GET /tokenizer_info HTTP/1.1\r\nHost: x\r\nConnection: Content-Length, Host\r\nContent-Length: %d\r\n\r\n%s", len(inner), inner))
	wantStatus(t, client.answer(), 200)
	wantReply(t, client.send(post(say("hi").JSON())).answer(), say("hi"))
	if requests := e.Requests(); len(requests) != 2 || string(requests[0].Body) != inner {
		t.Errorf("the engine got %+v", requests)
	}
}

func TestUnfinishedUploadReachesNoEngine(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	body := say("hi").JSON()
	for _, request := range []string{strings.TrimSuffix(post(body+" "), " "), chunkedLine + chunk(body)} {
		client := dial(t, d).send(request)
		eventually(t, "the upload", func() bool { return d.Metric("warmpath_buffered_request_bytes") > 0 })
		client.Close()
		eventually(t, "its memory to be freed", func() bool { return d.Metric("warmpath_buffered_request_bytes") == 0 })
	}
	wantUntouched(t, e)
}
