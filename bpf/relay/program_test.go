package relay

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

var plainSizeLine = regexp.MustCompile(`^([0-9a-fA-F]{1,4})\r\n`)

// relayable says in Go which segments the program should take.
func relayable(segment []byte) bool {
	if len(segment) > 16<<10 || bytes.Contains(segment, []byte(UsageMarker)) || bytes.Contains(segment, []byte(`error"`)) {
		return false
	}
	var data []byte
	for chunks := 1; len(segment) > 0; chunks++ {
		line := plainSizeLine.FindSubmatch(segment)
		if line == nil || chunks > 64 {
			return false
		}
		size, _ := strconv.ParseInt(string(line[1]), 16, 32)
		rest := segment[len(line[0]):]
		if size == 0 || len(rest) < int(size) || rest[0] == ':' || !bytes.HasPrefix(rest[size:], []byte("\r\n")) {
			return false
		}
		data, segment = rest[:size], rest[size+2:]
	}
	return len(data) >= 3 && (bytes.HasSuffix(data, []byte("\n\n")) || bytes.HasSuffix(data, []byte("\n\r\n")))
}

var verdicts = map[string]bool{
	string(event("a")):                             true,
	string(event("a")) + string(event("b")):        true,
	strings.Repeat(string(event("a")), 64):         true,
	string(event(strings.Repeat("a", 16000))):      true,
	string(event(`say \"max_tokens\"`)):            true,
	"A\r\ndata: ab\n\n\r\n":                        true,
	"000b\r\ndata: a\r\n\r\n\r\n":                  true,
	"6\r\ndata: \r\n3\r\na\n\n\r\n":                true,
	"0\r\n\r\n":                                    false,
	"8\r\n: ping\n\n\r\n":                          false,
	"00\r\n\r\n":                                   false,
	string(event("a")) + "0\r\n\r\n":               false,
	string(event("a")) + "5\r\nab":                 false,
	strings.Repeat(string(event("a")), 65):         false,
	string(event(strings.Repeat("a", 17000))):      false,
	string(event(`{"prompt_tokens":1}`)):           false,
	string(event(`{"error":{"code":500}}`)):        false,
	string(event(`{"type":"server_error"}`)):       false,
	string(event(`an \"error\" in the text`)):      true,
	"8\r\ndata: a\n\r\n":                           false,
	"1\r\n\n\r\n":                                  false,
	"9;x=y\r\ndata: a\n\n\r\n":                     false,
	"9 \r\ndata: a\n\n\r\n":                        false,
	"9\ndata: a\n\n\r\n":                           false,
	"9\r\ndata: a\n\n\n\n":                         false,
	"00009\r\ndata: a\n\n\r\n":                     false,
	"\r\ndata: a\n\n\r\n":                          false,
	"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n": false,
}

// verdict sends a segment through the real program, and checks that it comes out whole.
func verdict(t *testing.T, r *Relay, segment []byte) (relayed bool) {
	t.Helper()
	c := lentCircuit(t, r)
	defer c.close()
	// A reset leaves no TIME_WAIT socket, so that fuzzing does not run out of ports.
	_, _ = c.toEngine.SetLinger(0), c.toClient.SetLinger(0)
	if relayed = c.sendAlone(t, segment); relayed {
		must(t, c.expectRelayed(segment))
	} else {
		must(t, c.expectPassed(segment))
	}
	return relayed
}

func TestVerdicts(t *testing.T) {
	r := newRelay(t, Options{Marker: UsageMarker})
	for segment, want := range verdicts {
		if got := verdict(t, r, []byte(segment)); got != want {
			t.Errorf("%.60q: relayed %v, want %v", segment, got, want)
		}
	}
	for offset := range 140 {
		if verdict(t, r, event(strings.Repeat("a", offset)+UsageMarker)) {
			t.Errorf("missed the marker at offset %d", offset)
		}
	}
}

func FuzzVerdict(f *testing.F) {
	for segment := range verdicts {
		f.Add([]byte(segment))
	}
	r := newRelay(f, Options{Marker: UsageMarker})
	f.Fuzz(func(t *testing.T, segment []byte) {
		if len(segment) == 0 || len(segment) > 20000 {
			t.Skip("would not travel as one segment")
		}
		if got, want := verdict(t, r, segment), relayable(segment); got != want {
			t.Errorf("%q: relayed %v, want %v", segment, got, want)
		}
	})
}
