package http1

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"strings"
	"testing"
)

// readBody follows a body through pieces of the given size.
func readBody(framing Body, data []byte, piece int) (body, rest []byte, whole bool, err *Error) {
	for len(data) > 0 && !framing.Done() {
		content, n, err := framing.Next(data[:min(piece, len(data))])
		if err != nil {
			return nil, nil, false, err
		}
		body, data = append(body, content...), data[n:]
	}
	return body, data, framing.Done() || framing.EndsAtClose(), nil
}

// findHead feeds HeadEnd as a socket would.
func findHead(data []byte, piece int) (int, *Error) {
	for seen := 0; seen < len(data); seen += piece {
		if end, err := HeadEnd(data[:min(seen+piece, len(data))], seen); end > 0 || err != nil {
			return end, err
		}
	}
	return 0, nil
}

func readRequest(data []byte, piece int) (r Request, body, rest []byte, whole bool, err *Error) {
	end, err := findHead(data, piece)
	if end == 0 {
		return r, nil, nil, false, err
	}
	if err := r.Parse(data[:end]); err != nil {
		return r, nil, nil, false, err
	}
	body, rest, whole, err = readBody(RequestBody(&r), data[end:], piece)
	return r, body, rest, whole, err
}

const (
	post    = "POST /p HTTP/1.1\r\nHost: h\r\n"
	chunked = post + "Transfer-Encoding: chunked\r\n\r\n"
)

var accepted = map[string]string{
	post + "Content-Length: 2\r\n\r\nhi":                                     "hi",
	post + "content-LENGTH:\t2 \r\nContent-Length: 2\r\n\r\nhi":              "hi",
	"POST /p HTTP/1.0\r\nContent-Length: 2\r\n\r\nhi":                        "hi",
	"POST http://h/p?q HTTP/1.1\r\nHost: h\r\nContent-Length: 0\r\n\r\n":     "",
	post + "Transfer-Encoding: CHUNKED\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\n\r\n": "hi",
	chunked + "00A;x=\"y\"\r\n0123456789\r\n0\r\nX-Sum: 1\r\n\r\n":           "0123456789",
}

var refused = map[string]string{
	post + "Content-Length: 2\r\nContent-Length: 3\r\n\r\nhi!":                "twice",
	post + "Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n":          "both",
	post + "Content-Length: +2\r\n\r\nhi":                                     "decimal",
	post + "Content-Length: 2, 2\r\n\r\nhi":                                   "decimal",
	post + "Content-Length: 99999999999999999999\r\n\r\n":                     "decimal",
	post + "Content-Length : 2\r\n\r\nhi":                                     "name",
	post + "Transfer-Encoding: identity\r\n\r\n":                              "chunked",
	post + "Transfer-Encoding: gzip, chunked\r\n\r\n":                         "chunked",
	post + "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n": "chunked",
	"POST /p HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n":                  "HTTP/1.0",
	post + "X: a\r\n b\r\n\r\n":                                               "folded",
	post + "X: a\nY: b\r\n\r\n":                                               "CRLF",
	post + "X: a\rY: b\r\n\r\n":                                               "control",
	post + "X\r\n\r\n":                                                        "colon",
	post + "Host: other\r\n\r\n":                                              "Host",
	post + "Expect: more\r\n\r\n":                                             "Expect",
	post + strings.Repeat("X: y\r\n", MaxFields) + "\r\n":                     "headers",
	post + "X: " + strings.Repeat("y", MaxHeadBytes):                          "longer",
	"GET / HTTP/1.1\n\n":                                                      "CRLF",
	"GET / HTTP/1.1\r\n\r\n":                                                  "Host",
	"GET /\r\n\r\n":                                                           "request line",
	"GET /a b HTTP/1.1\r\n\r\n":                                               "version",
	"PRI * HTTP/2.0\r\n\r\n":                                                  "version",
	"GET /\x00 HTTP/1.0\r\n\r\n":                                              "control",
	chunked + "0x2\r\nhi\r\n0\r\n\r\n":                                        "stray",
	chunked + "0\r\nPOST /x HTTP/1.1\r\n\r\n":                                 "trailer",
	chunked + "-2\r\n":                                                        "hexadecimal",
	chunked + "2\nhi\r\n":                                                     "stray",
	chunked + "2;\nhi\r\n":                                                    "stray",
	chunked + "1\r\nhi\r\n":                                                   "longer than its size",
	chunked + "FFFFFFFFFFFFFFFF\r\n":                                          "too large",
	chunked + "1;" + strings.Repeat("x", maxChunkLineBytes):                   "longer",
	chunked + "0\r\n folded\r\n\r\n":                                          "trailer",
	chunked + "0\r\n" + strings.Repeat("X: y\r\n", MaxHeadBytes/4) + "\r\n":   "trailers",
}

func TestRequestsInAnySplit(t *testing.T) {
	for _, piece := range []int{1, 2, 7, 1 << 20} {
		for text, want := range accepted {
			r, body, rest, whole, err := readRequest([]byte(text+"NEXT"), piece)
			if err != nil || !whole || string(body) != want || string(rest) != "NEXT" || string(r.Path) != "/p" {
				t.Errorf("%q in pieces of %d: path %q, body %q, rest %q, error %v", text, piece, r.Path, body, rest, err)
			}
		}
		for text, want := range refused {
			if _, _, _, _, err := readRequest([]byte(text), piece); err == nil || !strings.Contains(err.Cause, want) {
				t.Errorf("%.100q in pieces of %d: error %v, want one about %q", text, piece, err, want)
			}
		}
	}
}

func TestDroppedFieldsReachNoOtherHead(t *testing.T) {
	head := func(value string, fields int) []byte {
		return []byte("GET / HTTP/1.1\r\nHost: h\r\n" + strings.Repeat("X-Key: "+value+"\r\n", fields-1) + "\r\n")
	}
	for _, fields := range []int{2, pooledFields, pooledFields + 1, 2 * pooledFields} {
		var dropped, second, third Request
		parse := func(r *Request, value string, fields int) {
			if err := r.Parse(head(value, fields)); err != nil {
				t.Fatal(err)
			}
		}
		parse(&dropped, "dropped", fields)
		// A stream drops its fields when it starts, and again when it ends.
		dropped.DropHeader()
		dropped.DropHeader()
		parse(&second, "second", 2)
		parse(&third, "third", fields)
		got := [...]string{string(dropped.Header.Get("x-key")), string(second.Header.Get("x-key")), string(third.Header.Get("x-key"))}
		if got != [...]string{"", "second", "third"} || len(second.Header) != 2 || len(third.Header) != fields {
			t.Errorf("with %d fields, the heads have %q in %d and %d fields", fields, got, len(second.Header), len(third.Header))
		}
	}
}

func TestConnectionFields(t *testing.T) {
	var r Request
	if err := r.Parse([]byte(post + "Connection: X-Private, close\r\nx-private: 1\r\nX-Team: a\r\nTE: trailers\r\n\r\n")); err != nil {
		t.Fatal(err)
	}
	var kept []string
	for _, f := range r.Header {
		if !r.HopByHop(f) {
			kept = append(kept, string(f.Name))
		}
	}
	if got := strings.Join(kept, " "); got != "Host X-Team" || r.KeepAlive {
		t.Errorf("kept %q, keep-alive %v", got, r.KeepAlive)
	}
}

// agree checks that net/http finds the same body, and the same end, in a message that we accepted.
// It may refuse more than we do, since it also judges URLs and trailers that we never pass on.
func agree(t *testing.T, body, rest []byte, theirs io.Reader, after *bufio.Reader) {
	t.Helper()
	theirBody, err := io.ReadAll(theirs)
	if err != nil {
		return
	}
	theirRest, _ := io.ReadAll(after)
	if !bytes.Equal(body, theirBody) || !bytes.Equal(rest, theirRest) {
		t.Fatalf("we read %q and left %q; net/http read %q and left %q", body, rest, theirBody, theirRest)
	}
}

func TestNetHTTPAcceptsWhatWeDo(t *testing.T) {
	for text, want := range accepted {
		r, err := http.ReadRequest(bufio.NewReader(strings.NewReader(text)))
		if err != nil {
			t.Fatalf("%q: %v", text, err)
		}
		if body, err := io.ReadAll(r.Body); err != nil || string(body) != want {
			t.Errorf("%q: net/http read %q, %v", text, body, err)
		}
	}
}

func FuzzRequestAgainstNetHTTP(f *testing.F) {
	for _, seeds := range []map[string]string{accepted, refused} {
		for text := range seeds {
			f.Add([]byte(text[:min(len(text), 300)]), uint8(3))
		}
	}
	f.Fuzz(func(t *testing.T, data []byte, piece uint8) {
		r, body, rest, whole, err := readRequest(data, int(piece)+1)
		if _, atOnce, _, wholeAtOnce, _ := readRequest(data, len(data)+1); whole != wholeAtOnce || !bytes.Equal(body, atOnce) {
			t.Fatalf("the split changed the result from %q to %q", atOnce, body)
		}
		if err != nil || !whole {
			return
		}
		reader := bufio.NewReader(bytes.NewReader(data))
		theirs, theirErr := http.ReadRequest(reader)
		if theirErr != nil {
			return
		}
		if theirs.Method != string(r.Method) || theirs.Close == r.KeepAlive {
			t.Fatalf("we read %s, keep-alive %v; net/http %s, close %v", r.Method, r.KeepAlive, theirs.Method, theirs.Close)
		}
		agree(t, body, rest, theirs.Body, reader)
	})
}

func FuzzResponseAgainstNetHTTP(f *testing.F) {
	f.Add([]byte("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhiNEXT"))
	f.Add([]byte("HTTP/1.1 200\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nX: y\r\n\r\nNEXT"))
	f.Add([]byte("HTTP/1.0 500 Oops\r\n\r\nuntil the end"))
	f.Add([]byte("HTTP/1.1 204 No Content\r\nContent-Length: 4\r\n\r\nNEXT"))
	f.Add([]byte("HTTP/1.1 103 Early Hints\r\n\r\nNEXT"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var r Response
		end, _ := HeadEnd(data, 0)
		if end == 0 || r.Parse(data[:end]) != nil {
			return
		}
		body, rest, whole, _ := readBody(ResponseBody(&r), data[end:], 5)
		reader := bufio.NewReader(bytes.NewReader(data))
		theirs, err := http.ReadResponse(reader, nil)
		if err != nil {
			return
		}
		defer theirs.Body.Close()
		if theirs.StatusCode != r.Status {
			t.Fatalf("status %d, but net/http read %d", r.Status, theirs.StatusCode)
		}
		if whole {
			agree(t, body, rest, theirs.Body, reader)
		}
	})
}

func BenchmarkParseRequest(b *testing.B) {
	head := []byte("POST /v1/chat/completions HTTP/1.1\r\nHost: localhost:8080\r\nAccept: application/json\r\n" +
		"Accept-Encoding: gzip, deflate\r\nContent-Type: application/json\r\nUser-Agent: OpenAI/Python 2.0\r\n" +
		"Authorization: Bearer 0123456789abcdef\r\nContent-Length: 2048\r\n\r\n")
	var r Request
	b.ReportAllocs()
	for b.Loop() {
		if end, _ := HeadEnd(head, 0); r.Parse(head[:end]) != nil {
			b.Fatal("refused")
		}
	}
}
