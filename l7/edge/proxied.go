package edge

import (
	"errors"

	"warmpath/l7/forwarded"
	"warmpath/l7/http1"
)

var errStrayProxyHeader = &http1.Error{Status: 400, Cause: "malformed HTTP: a PROXY header is taken only " +
	"with clients.proxy_protocol, from clients.trusted_proxies, and at the start of a connection"}

// SetProxySenders says whose connections may begin with a PROXY header. It applies to those accepted later.
func (s *Server) SetProxySenders(p forwarded.Proxies) { s.proxySenders.Store(&p) }

// readPreamble takes a connection's first bytes, and returns those that are not its PROXY header.
// The caller holds mu.
func (c *Conn) readPreamble(data []byte) ([]byte, *http1.Error) {
	client, rest, err := c.preamble.Feed(data)
	if errors.Is(err, forwarded.ErrIncomplete) {
		return nil, nil
	}
	c.preamble = nil
	if err != nil {
		return nil, &http1.Error{Status: 400, Cause: err.Error()}
	}
	if client.IsValid() {
		c.peer = client
	}
	return rest, nil
}

// skipPreamble reads the PROXY header that comes before a TLS handshake, and reports whether that can follow.
func (s *stream) skipPreamble(c *Conn, buffer []byte) bool {
	for c.preamble != nil {
		n, err := s.socket.Read(buffer)
		if err != nil {
			return false
		}
		c.mu.Lock()
		rest, bad := c.readPreamble(buffer[:n])
		c.mu.Unlock()
		if bad != nil {
			return false
		}
		s.outlet.early = append(s.outlet.early, rest...)
	}
	return true
}
