package edge

import (
	"errors"
	"time"

	"warmpath/bpf/relay"
)

// AwaitSent is Write for bytes that the kernel relay has queued. It calls wait with the time for
// which a client may read nothing, and resets the connection if that fails.
func (c *Conn) AwaitSent(wait func(timeout time.Duration) error) error {
	err := wait(c.server.limits.Load().WriteTimeout)
	if errors.Is(err, relay.ErrClientStalled) {
		c.server.timeouts.Inc()
	}
	if err != nil {
		c.Reset()
	}
	return err
}
