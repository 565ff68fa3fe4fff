package tokenpool

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/tokenpool/native"
	"warmpath/tokenpool/slicer"
)

// The states of a model's fast encoder. In all but FastOn, the library does the encoding.
const (
	FastLoading     = "loading"
	FastOn          = "on"
	FastOff         = "off"
	FastUnsupported = "unsupported"
	FastMismatch    = "mismatch"
)

// acceleration is the state of an encoder's fast encoder. The loader writes it, and so does the
// worker that finds a mismatch. Unsupported and mismatch last for as long as the encoder.
type acceleration struct {
	mu            sync.Mutex
	state, reason string
}

func (a *acceleration) get() (state, reason string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.state, a.reason
}

func (a *acceleration) set(state, reason string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.state != FastMismatch {
		a.state, a.reason = state, reason
	}
}

// fastMetrics count the work of the two encoders, and the library's checks of the fast one.
type fastMetrics struct{ fastBytes, libraryBytes, rechecked *metrics.Counter }

func (p *Pool) registerFastMetrics(set *metrics.Set) {
	p.fast = fastMetrics{
		fastBytes:    set.NewCounter(`warmpath_tokenize_encoded_bytes_total{encoder="fast"}`),
		libraryBytes: set.NewCounter(`warmpath_tokenize_encoded_bytes_total{encoder="library"}`),
		rechecked:    set.NewCounter("warmpath_tokenize_rechecked_slices_total"),
	}
	for _, state := range []string{FastLoading, FastOn, FastOff, FastUnsupported, FastMismatch} {
		set.NewGauge(fmt.Sprintf("warmpath_fast_encoders{state=%q}", state), func() (models float64) {
			for _, e := range p.table.Load().entries {
				if is, _ := e.fastState(); is == state {
					models++
				}
			}
			return models
		})
	}
}

func (m *fastMetrics) encoded(bytes int, fast bool) {
	if fast {
		m.fastBytes.Add(bytes)
	} else {
		m.libraryBytes.Add(bytes)
	}
}

// fastState is empty for an entry with no encoder.
func (e *entry) fastState() (state, reason string) {
	if e.encoder == nil {
		return "", ""
	}
	return e.encoder.acceleration.get()
}

// accelerate starts or stops the fast encoders of the table in force. The loader calls it once
// that table serves, so no request waits for a fast encoder to load.
func (p *Pool) accelerate(ctx context.Context) {
	table := p.table.Load()
	for name, e := range table.entries {
		switch state, _ := e.fastState(); {
		case table.config.LibraryOnly && (state == FastLoading || state == FastOn):
			e.encoder.slicer.Decelerate()
			e.encoder.acceleration.set(FastOff, "")
		case !table.config.LibraryOnly && (state == FastLoading || state == FastOff) && ctx.Err() == nil:
			p.startFast(name, e.encoder)
			native.ReturnMemory()
		}
	}
}

func (p *Pool) startFast(model string, encoder *Encoder) {
	encoder.acceleration.set(FastLoading, "")
	fast, err := p.newFast(encoder.tokenizer)
	if err == nil {
		err = encoder.slicer.Accelerate(fast)
	}
	switch {
	case err == nil:
		p.queue.askWarmUp()
		encoder.acceleration.set(FastOn, "")
		p.options.Logger.Info("fast encoder on", "model", model)
	case errors.Is(err, slicer.ErrMismatch):
		p.distrustFast(model, encoder, err)
	default:
		encoder.acceleration.set(FastUnsupported, err.Error())
		p.options.Logger.Info("no fast encoder for this tokenizer", "model", model, "reason", err)
	}
}

func newFast(tokenizer *native.Tokenizer) (slicer.FastEncoder, error) { return tokenizer.NewFast() }

func (p *Pool) distrustFast(model string, encoder *Encoder, mismatch error) {
	encoder.slicer.Decelerate()
	p.options.Logger.Error("fast encoder turned off; the library encodes instead", "model", model, "reason", mismatch)
	encoder.acceleration.set(FastMismatch, mismatch.Error())
}

// warmUp spares a request the first call of each fast encoder on this thread.
func (p *Pool) warmUp(on *native.Thread) {
	for _, e := range p.table.Load().entries {
		if e.encoder != nil {
			e.encoder.slicer.WarmUp(on)
		}
	}
}

// recheckDue reports whether some fast encoder has set slices aside.
func (p *Pool) recheckDue() bool {
	for _, e := range p.table.Load().entries {
		if e.encoder != nil && e.encoder.slicer.HasSamples() {
			return true
		}
	}
	return false
}

// recheck compares those slices with the library.
func (p *Pool) recheck(on *native.Thread) {
	for name, e := range p.table.Load().entries {
		if e.encoder == nil || !e.encoder.retain() {
			continue
		}
		equal, err := e.encoder.slicer.Recheck(on)
		p.fast.rechecked.Add(equal)
		if err != nil {
			p.distrustFast(name, e.encoder, err)
		}
		e.encoder.Close()
	}
}
