package edge

// Interrupter is a wait that must end when the client leaves. Interrupt must not block.
type Interrupter interface{ Interrupt() }

// Watch is context.AfterFunc for one wait at a time, and allocates nothing.
func (c *Conn) Watch(w Interrupter) {
	c.watching.Lock()
	c.watcher = w
	c.watching.Unlock()
	if c.ctx.Err() != nil {
		c.cancel()
	}
}

// Unwatch undoes Watch, and reports whether it came before the interruption.
func (c *Conn) Unwatch() bool { return c.takeWatcher() != nil }

func (c *Conn) takeWatcher() (w Interrupter) {
	c.watching.Lock()
	defer c.watching.Unlock()
	w, c.watcher = c.watcher, nil
	return w
}

// cancel ends the context first, so that an interrupted wait finds the reason there.
func (c *Conn) cancel() {
	c.endCtx()
	if w := c.takeWatcher(); w != nil {
		w.Interrupt()
	}
}
