package engine

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const maxFaults = 256

// Fault is a misbehaviour. A request suffers the first injected fault that matches it.
type Fault struct {
	// Which requests. Path is exact; "" is every route but the probes, and "*" is every route.
	Path   string `json:"path,omitempty"`
	Reused bool   `json:"reused,omitempty"` // only on a connection that has served a request before
	Skip   int    `json:"skip,omitempty"`   // spare this many matches first
	Count  int    `json:"count,omitempty"`  // apply this many times; 0 is until lifted

	// Before the head, in this order.
	Delay  time.Duration `json:"-"`                // "delay" in JSON, as in "1.5s"
	Hang   bool          `json:"hang,omitempty"`   // wait until the fault is lifted, then carry on
	Reset  bool          `json:"reset,omitempty"`  // reset the connection
	Raw    string        `json:"raw,omitempty"`    // write these bytes as the response, and close
	Status int           `json:"status,omitempty"` // answer with this status, and Body or an error envelope
	Body   string        `json:"body,omitempty"`
	Header http.Header   `json:"header,omitempty"` // added to whatever answer is given

	// Once AfterTokens tokens of a stream are out, or half of any other body, in this order.
	AfterTokens int           `json:"after_tokens,omitempty"`
	Pause       time.Duration `json:"-"`                     // "pause" in JSON
	Stall       bool          `json:"stall,omitempty"`       // wait until the fault is lifted, then carry on
	Cut         bool          `json:"cut,omitempty"`         // close the connection with the body unfinished
	FloodBytes  int64         `json:"flood_bytes,omitempty"` // streams: send this much as fast as it is read
	ErrorEvent  bool          `json:"error_event,omitempty"` // streams: send an error event and end properly
	ErrorCode   int           `json:"error_code,omitempty"`  // the status that the error event stands for; 500 unless set

	OmitDone bool `json:"omit_done,omitempty"` // end a stream properly, without [DONE]
}

// UnmarshalJSON reads durations as text, and refuses unknown keys and impossible values.
func (f *Fault) UnmarshalJSON(data []byte) error {
	type plain Fault
	wire := struct {
		*plain
		Delay string `json:"delay"`
		Pause string `json:"pause"`
	}{(*plain)(f), "0", "0"}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&wire)
	if err != nil {
		return err
	}
	if f.Delay, err = time.ParseDuration(wire.Delay); err != nil {
		return fmt.Errorf("delay: %w", err)
	}
	if f.Pause, err = time.ParseDuration(wire.Pause); err != nil {
		return fmt.Errorf("pause: %w", err)
	}
	if f.Status != 0 && (f.Status < 200 || f.Status > 599) {
		return fmt.Errorf("status %d is not between 200 and 599", f.Status)
	}
	return nil
}

func (f *Fault) matches(path string, reused bool) bool {
	return (f.Path == "*" || f.Path == path || f.Path == "" && !isProbe(path)) && (reused || !f.Reused)
}

func (f *Fault) interrupts() bool { return f.Pause > 0 || f.Stall || f.Cut }

// activeFault is an injected fault. Its zero value does nothing.
type activeFault struct {
	Fault
	lifted  chan struct{}
	matched int
}

type faultList struct {
	mu      sync.Mutex
	faults  []*activeFault
	flooded atomic.Int64
}

// Inject adds a fault. Lifting it also releases the requests that it holds.
func (e *Engine) Inject(f Fault) (lift func()) {
	active := &activeFault{Fault: f, lifted: make(chan struct{})}
	e.faults.mu.Lock()
	defer e.faults.mu.Unlock()
	e.faults.faults = append(e.faults.faults, active)
	return func() { e.faults.lift(func(other *activeFault) bool { return other == active }) }
}

// ClearFaults lifts every fault.
func (e *Engine) ClearFaults() { e.faults.lift(func(*activeFault) bool { return true }) }

// FloodedBytes returns how much of every flood has been written so far.
func (e *Engine) FloodedBytes() int64 { return e.faults.flooded.Load() }

func (l *faultList) lift(chosen func(*activeFault) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.faults = slices.DeleteFunc(l.faults, func(f *activeFault) bool {
		if !chosen(f) {
			return false
		}
		close(f.lifted)
		return true
	})
}

func (l *faultList) full() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.faults) >= maxFaults
}

func (l *faultList) take(path string, reused bool) activeFault {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, f := range l.faults {
		if !f.matches(path, reused) {
			continue
		}
		f.matched++
		if f.matched > f.Skip && (f.Count == 0 || f.matched <= f.Skip+f.Count) {
			return *f
		}
	}
	return activeFault{}
}

// hold waits for d, or without end, unless the fault is lifted or the client leaves.
func (c *call) hold(d time.Duration, endless bool) error {
	if d <= 0 && !endless {
		return nil
	}
	var elapsed <-chan time.Time
	if !endless {
		elapsed = time.After(d)
	}
	select {
	case <-elapsed:
	case <-c.fault.lifted:
	case <-c.r.Context().Done():
		return errGone
	}
	return nil
}

// faultBeforeHead reports whether the request is still to be answered.
func (c *call) faultBeforeHead() bool {
	f := &c.fault
	if c.hold(f.Delay, f.Hang) != nil {
		return false
	}
	for name, values := range f.Header {
		c.w.Header()[name] = values
	}
	switch {
	case f.Reset, f.Raw != "":
		c.hangUp(f.Raw, f.Reset)
	case f.Status != 0 && f.Body != "":
		c.reply(f.Status, "application/json", []byte(f.Body))
	case f.Status != 0:
		c.fail(refuse(f.Status, "Injected fault."))
	default:
		return true
	}
	return false
}

// interrupt applies the faults that come in the middle of any body.
func (c *call) interrupt() error {
	if c.flush() != nil || c.hold(c.fault.Pause, c.fault.Stall) != nil {
		return errGone
	}
	if c.fault.Cut {
		c.hangUp("", false)
		return errGone
	}
	return nil
}

func (c *call) flood() error {
	event := []byte(`data: {"choices":[{"index":0,"delta":{"content":"` + strings.Repeat("x", 16<<10) + "\"}}]}\n\n")
	for sent := int64(0); sent < c.fault.FloodBytes; sent += int64(len(event)) {
		if _, err := c.w.Write(event); err != nil {
			return errGone
		}
		c.engine.faults.flooded.Add(int64(len(event)))
	}
	return nil
}

func (c *call) hangUp(last string, reset bool) {
	conn, _, err := http.NewResponseController(c.w).Hijack()
	if err != nil {
		panic(http.ErrAbortHandler) // net/http's only other way to drop a response
	}
	defer conn.Close()
	if tcp, ok := conn.(*net.TCPConn); ok && reset {
		_ = tcp.SetLinger(0) // without it the close is orderly, which still ends the call
		return
	}
	_, _ = conn.Write([]byte(last))
}
