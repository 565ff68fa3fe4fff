package replay

import (
	"time"

	"warmpath/scheduler"
	"warmpath/scheduler/prefix"
)

// retryPause is the least time before a client sends a turn again.
const retryPause = time.Second

// A closedLoop sends each client's next turn once its last has been answered. A turn that is refused or
// given up is sent again, and its time to first token runs from the first attempt.
type closedLoop struct {
	sim        *simulation
	population *population
}

func startClosedLoop(sim *simulation) {
	population, clients := newPopulation(sim.trace, sim.run)
	loop := closedLoop{sim, population}
	sim.end = sim.run.duration()
	sim.measureFrom = sim.end / warmUpShare
	sim.open = len(clients)
	for _, c := range clients {
		loop.nextTurn(c, new(hasher), c.start)
	}
}

func (l closedLoop) nextTurn(c *client, h *hasher, pause time.Duration) {
	l.sim.clock.AfterFunc(pause, func() {
		l.attempt(c, h, c.request(), l.sim.clock.now)
	})
}

func (l closedLoop) attempt(c *client, h *hasher, r *Request, arrived time.Duration) {
	sim := l.sim
	retry := func(pause time.Duration) {
		sim.clock.AfterFunc(max(pause, retryPause), func() { l.attempt(c, h, r, arrived) })
	}
	f := newFlight(r, arrived)
	f.chain = func() *prefix.Chain { return h.hash(sim.trace, r) }
	ended := false
	f.ended = func(err error) {
		ended = true
		if err == nil {
			l.nextTurn(c, h, l.population.advance(c))
			return
		}
		if sim.measuring() {
			sim.tally.retries++
		}
		retry(scheduler.RetryAfter(err))
	}
	if sim.run.Patience > 0 {
		sim.clock.AfterFunc(sim.run.Patience, func() {
			if !ended && f.FirstTokenAt == 0 {
				sim.giveUp(f)
			}
		})
	}
	sim.router.route(f)
}
