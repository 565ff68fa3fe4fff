package forwarded

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/pires/go-proxyproto"
)

// The longest header of version 1, and the fixed start of version 2, which ends with the length of the rest.
const (
	maxLineBytes = 107
	fixedBytes   = 16
)

// ErrIncomplete means that a Preamble needs more bytes.
var ErrIncomplete = errors.New("the PROXY header is incomplete")

// A Preamble reads the PROXY protocol's header, of version 1 or 2, from the first bytes of a connection.
// The library pulls its input, so it is called once the whole header is here.
type Preamble struct{ seen []byte }

// Feed takes the connection's next bytes, for as long as it returns ErrIncomplete. rest is what follows the
// header, and may point into data. client is not valid if there is no header, or if it names no client.
func (p *Preamble) Feed(data []byte) (client netip.AddrPort, rest []byte, err error) {
	if len(p.seen) > 0 {
		p.seen = append(p.seen, data...)
		data = p.seen
	}
	length, known := headerLength(data)
	if !known || length > len(data) {
		if len(p.seen) == 0 {
			p.seen = bytes.Clone(data)
		}
		return client, nil, ErrIncomplete
	}
	if length == 0 {
		return client, data, nil
	}
	header, err := proxyproto.Read(bufio.NewReaderSize(bytes.NewReader(data[:length]), length))
	if err != nil {
		return client, nil, fmt.Errorf("the PROXY header is malformed: %w", err)
	}
	if source, _, ok := header.TCPAddrs(); ok && header.Command.IsProxy() {
		client = netip.AddrPortFrom(source.AddrPort().Addr().Unmap(), source.AddrPort().Port())
	}
	return client, data[length:], nil
}

// headerLength is 0 if data begins with something else.
func headerLength(data []byte) (length int, known bool) {
	switch {
	case bytes.HasPrefix(data, proxyproto.SIGV1):
		end := bytes.IndexByte(data[:min(len(data), maxLineBytes)], '\n')
		if end < 0 {
			return maxLineBytes, true
		}
		return end + 1, true
	case bytes.HasPrefix(data, proxyproto.SIGV2):
		if len(data) < fixedBytes {
			return 0, false
		}
		return fixedBytes + int(binary.BigEndian.Uint16(data[fixedBytes-2:])), true
	}
	return 0, !bytes.HasPrefix(proxyproto.SIGV1, data) && !bytes.HasPrefix(proxyproto.SIGV2, data)
}

// IsHeader reports whether bytes that were taken for HTTP, and so have lost their leading line breaks,
// begin with a PROXY header.
func IsHeader(data []byte) bool {
	return bytes.HasPrefix(data, []byte("PROXY ")) || bytes.HasPrefix(data, bytes.TrimLeft(proxyproto.SIGV2, "\r\n"))
}
