package model

import "time"

// run is a series of identical steps. One that prefills is a single step; one that only decodes lasts until a
// request is due, or until a change in the batch cuts it short.
type run struct {
	start    time.Duration
	stepTime time.Duration
	steps    int64
}

func (e *Engine) startRun() {
	budget := e.cfg.ChunkTokens
	for i := 0; budget > 0 && (i < len(e.prefilling) || e.canAdmit()); i++ {
		if i == len(e.prefilling) {
			e.admit()
		}
		r := e.prefilling[i]
		chunk := min(budget, r.remaining)
		r.remaining -= chunk
		budget -= chunk
	}
	if len(e.prefilling)+len(e.decoding) == 0 {
		return
	}

	e.run = run{start: e.now, stepTime: e.prefillTime(e.cfg.ChunkTokens - budget), steps: 1}
	if batch := len(e.decoding); batch > 0 {
		e.run.stepTime += e.cfg.DecodeStep + time.Duration(batch)*e.cfg.StepPerRequest +
			time.Duration(e.decodingTokens)*e.cfg.StepPerMillionTokens/1_000_000
	}
	if len(e.prefilling) == 0 {
		e.run.steps = e.decoding[0].due - e.step
	}
	e.busyUntil = e.now + time.Duration(e.run.steps)*e.run.stepTime
}

// canAdmit lets a prompt larger than the cache run alone.
func (e *Engine) canAdmit() bool {
	if len(e.waiting) == 0 {
		return false
	}
	running, next := len(e.prefilling)+len(e.decoding), e.waiting[0]
	return running == 0 || running < e.cfg.MaxBatch && e.cache.fits(next.Blocks, e.unnamedBlocks(next))
}

// cutRun ends the current run with the step in progress, so that the next one sees a changed batch.
func (e *Engine) cutRun() {
	if e.busyUntil == Never || e.run.steps <= 1 {
		return
	}
	e.run.steps = int64((e.now-e.run.start)/e.run.stepTime) + 1
	e.busyUntil = e.run.start + time.Duration(e.run.steps)*e.run.stepTime
}

func (e *Engine) finishRun() {
	e.busyUntil = Never
	e.step += e.run.steps
	for len(e.decoding) > 0 && e.decoding[0].due <= e.step {
		e.decode(1)
	}
	for len(e.prefilling) > 0 && e.prefilling[0].remaining == 0 {
		e.startDecoding(e.step, 1)
	}
}
