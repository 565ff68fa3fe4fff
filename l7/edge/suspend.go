package edge

import "warmpath/l7/loop"

// Loop is that of the worker which the connection was steered to.
func (c *Conn) Loop() *loop.Loop { return c.worker.loop }

// Resume has a goroutine go on with a request. It must be called once for each Suspend, and may come
// before the handler has returned that. It doesn't block.
func (c *Conn) Resume(rest Continuation) { c.server.runners.start(job{conn: c, rest: rest}) }

// OpenStream tells steering that the request will be answered with a stream. It counts from now,
// and not from its first token, so that a burst of requests spreads.
func (c *Conn) OpenStream() {
	if steering := c.server.opts.Steering; steering != nil && !c.streaming {
		c.streaming = true
		steering.AddStreams(c.worker.index, 1)
		c.settle()
	}
}

// closeStream comes at the end of each request, and of the connection.
func (c *Conn) closeStream() {
	if c.streaming {
		c.streaming = false
		c.server.opts.Steering.AddStreams(c.worker.index, -1)
	}
	c.settle()
}

func (c *Conn) settle() {
	if steering := c.server.opts.Steering; steering != nil && !c.settled {
		c.settled = true
		steering.Settled(c.worker.index)
	}
}
