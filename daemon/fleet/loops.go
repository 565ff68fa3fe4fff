package fleet

import (
	"context"
	"math"
	"sync"
	"time"
)

// untilFired is the pause of a loop that has nothing to do until its trigger fires.
const untilFired = time.Duration(math.MaxInt64)

// A trigger cuts a loop's pause short. Firings that come while the loop works count as one.
type trigger chan struct{}

func newTrigger() trigger { return make(trigger, 1) }

func (t trigger) fire() {
	select {
	case t <- struct{}{}:
	default:
	}
}

// repeat calls step until ctx ends. After each call it pauses for as long as step says, or until t fires.
func (t trigger) repeat(ctx context.Context, step func() time.Duration) {
	timer := time.NewTimer(untilFired)
	defer timer.Stop()
	for ctx.Err() == nil {
		timer.Reset(step())
		select {
		case <-ctx.Done():
		case <-t:
		case <-timer.C:
		}
	}
}

// run probes the engine until it stops.
func (e *engine) run() {
	var loops sync.WaitGroup
	loop := func(due trigger, step func(probeInput) time.Duration) {
		loops.Go(func() { due.repeat(e.ctx, func() time.Duration { return step(e.probeInput()) }) })
	}
	loop(e.healthDue, e.checkHealth)
	loop(e.modelsDue, e.checkModels)
	loop(e.metricsDue, e.checkLoad)
	loop(e.agreementDue, e.checkAgreement)
	loop(e.hostsDue, e.resolveEventHosts)
	loops.Wait()
	e.probeInput().client.Close()
}
