package scheduler

import (
	"maps"
	"sync/atomic"

	"warmpath/guards/admission"
	"warmpath/scheduler/estimate"
	"warmpath/scheduler/prefix"
)

// Working-set admission acts only on traffic that gains by it. Two switches with hysteresis decide that.
const (
	// Live conversations are protected while new text comes back: from returnsOn of it, until under
	// returnsOff. Agents score 0.5 to 0.9, chat 0.13 and questions on documents 0.2.
	returnsOn        = 0.4
	returnsOff       = 0.3
	returnSamples    = 1024
	minReturnSamples = 32
	// Requests wait for room only while the caches thrash: from when lossOn of the prompt tokens were answered
	// before but are cached nowhere, until under lossOff with none waiting. Full caches that lose little are no
	// reason to wait.
	lossOn      = 0.1
	lossOff     = 0.02
	lossSamples = 256
	// maxWorkloads bounds the models and pools that are followed. Further ones are never held.
	maxWorkloads = 1024
)

// A workload is the traffic of one model in one pool.
type workload struct {
	key admission.ShedKey

	// Written by tickets. A race may lose a sample.
	fresh, back          estimate.Mean // bytes, as prefix.Returns reports them
	lost, prompt         estimate.Mean // tokens
	samples              atomic.Int32
	returning, thrashing atomic.Bool

	// Written under the waiting room's mutex.
	waiting atomic.Int32
	missing atomic.Int64 // tokens of cache, while any request waits
	line    cacheLine
}

// answered takes in a prompt, of which lostTokens had been answered before but were cached nowhere.
func (w *workload) answered(seen prefix.Sighting, promptTokens, lostTokens int) {
	fresh, back := w.fresh.Add(float64(seen.FreshBytes), returnSamples), w.back.Add(float64(seen.BackBytes), returnSamples)
	lost, prompt := w.lost.Add(float64(lostTokens), lossSamples), w.prompt.Add(float64(promptTokens), lossSamples)
	if w.samples.Load() < minReturnSamples {
		w.samples.Add(1)
		return
	}
	flip(&w.returning, back > returnsOn*fresh, back < returnsOff*fresh)
	flip(&w.thrashing, lost > lossOn*prompt, lost < lossOff*prompt && w.waiting.Load() == 0)
}

// flip leaves a switch as it is unless it should be on or off.
func flip(state *atomic.Bool, on, off bool) {
	if on || off {
		state.Store(on)
	}
}

// gains reports whether making uncached prompts wait would keep others cached.
func (w *workload) gains() bool { return w.returning.Load() && w.thrashing.Load() }

// A workloadTable finds workloads without a lock: its map is replaced, never changed.
type workloadTable struct {
	room  *waitingRoom
	known atomic.Pointer[map[admission.ShedKey]*workload]
}

func (t *workloadTable) all() map[admission.ShedKey]*workload {
	if known := t.known.Load(); known != nil {
		return *known
	}
	return nil
}

// find adds the workload if it is new. It returns nil if there are too many.
func (t *workloadTable) find(key admission.ShedKey) *workload {
	for {
		old := t.known.Load()
		known := t.all()
		if w := known[key]; w != nil || len(known) >= maxWorkloads {
			return w
		}
		added := &workload{key: key}
		added.line = cacheLine{room: t.room, load: added}
		next := map[admission.ShedKey]*workload{key: added}
		maps.Copy(next, known)
		t.known.CompareAndSwap(old, &next)
	}
}
