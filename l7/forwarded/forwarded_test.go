package forwarded

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"warmpath/l7/http1"
)

func TestClientIsTheLastAddressThatIsNotTrusted(t *testing.T) {
	proxies := Proxies{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("fd00::/8")}
	f := func(peer, want string, lines ...string) {
		t.Helper()
		header := http1.Header{{Name: []byte("X-Real-Ip"), Value: []byte("192.0.2.99")}}
		for _, line := range lines {
			header = append(header, http1.Field{Name: []byte("x-forwarded-FOR"), Value: []byte(line)})
		}
		if got := proxies.Client(netip.MustParseAddrPort(peer), header); got.String() != want {
			t.Errorf("from %s with %q: got %s, want %s", peer, lines, got, want)
		}
	}
	f("10.0.0.1:5", "10.0.0.1:5")
	f("10.0.0.1:5", "192.0.2.1:0", "192.0.2.1")
	f("198.51.100.1:5", "198.51.100.1:5", "192.0.2.1")
	f("10.0.0.1:5", "192.0.2.1:0", "192.0.2.66, 10.9.9.9, 192.0.2.1,10.0.0.2")
	f("10.0.0.1:5", "192.0.2.1:0", "192.0.2.66", "192.0.2.1 , ,", "", "10.0.0.2")
	f("10.0.0.1:5", "10.0.0.3:0", "10.0.0.3, 10.0.0.2")
	f("10.0.0.1:5", "10.0.0.2:0", "192.0.2.66, unknown, 10.0.0.2")
	f("10.0.0.1:5", "10.0.0.1:5", `"><script>`)
	f("10.0.0.1:5", "192.0.2.1:77", "192.0.2.1:77")
	f("[::ffff:10.0.0.1]:5", "192.0.2.1:0", "::ffff:192.0.2.1")
	f("[fd00::1%eth0]:5", "[2001:db8::1]:0", "[2001:db8::1]")
	f("10.0.0.1:5", "[2001:db8::1]:77", "[2001:db8::1%any text]:77, fd00::2")
}

func TestPreambleHoweverItsBytesArrive(t *testing.T) {
	const (
		v2       = "\r\n\r\n\x00\r\nQUIT\n"
		v2Client = "\xc0\x00\x02\x01\x0a\x00\x00\x01\x00\x4d\x00\x50"
		none     = "invalid AddrPort"
		bad      = "malformed"
		request  = "POST / HTTP/1.1\r\n\r\n"
	)
	f := func(header, after, want string) {
		t.Helper()
		for _, size := range []int{1, 7, 4096} {
			var p Preamble
			var client netip.AddrPort
			var rest []byte
			err := ErrIncomplete
			for piece := range slices.Chunk([]byte(header+after), size) {
				if !errors.Is(err, ErrIncomplete) {
					rest = append(rest, piece...)
					continue
				}
				client, rest, err = p.Feed(piece)
				rest = slices.Clone(rest)
				clear(piece)
			}
			if want == bad && (err == nil || !strings.Contains(err.Error(), bad)) || want != bad && (err != nil || client.String() != want || string(rest) != after) {
				t.Errorf("%q in pieces of %d: got %s, %q and %v, want %s", header, size, client, rest, err, want)
			}
		}
	}
	f("PROXY TCP4 192.0.2.1 10.0.0.1 77 80\r\n", request, "192.0.2.1:77")
	f("PROXY TCP6 2001:db8::1 ::1 77 80\r\n", "", "[2001:db8::1]:77")
	f("PROXY UNKNOWN\r\n", request, none)
	f(v2+"\x21\x11\x00\x0c"+v2Client, request, "192.0.2.1:77")
	f(v2+"\x21\x11\x00\x11"+v2Client+"\x01\x00\x02h2", "\x16\x03\x01", "192.0.2.1:77")
	f(v2+"\x20\x00\x00\x00", request, none)
	f(v2+"\x20\x11\x00\x0c"+v2Client, request, none)
	for _, start := range []string{request, "PRI * HTTP/2.0\r\n\r\n", "\r\nGET / HTTP/1.1\r\n\r\n", "\x16\x03\x01"} {
		f("", start, none)
	}
	f("PROXY TCP4 192.0.2.1 10.0.0.1 77\r\n", request, bad)
	f("PROXY TCP4 "+strings.Repeat("1", 200), "", bad)
	f(v2+"\x21\x11\x00\x02ab", request, bad)
	f(v2+"\x31\x11\x00\x0c"+v2Client, request, bad)
}
