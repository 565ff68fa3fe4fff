package replay

import (
	"container/heap"
	"time"

	"warmpath/benchmarks/engine/model"
)

// A virtualClock is a scheduler.Clock that moves only when told to.
type virtualClock struct {
	now    time.Duration
	timers timers
	made   int
}

type timer struct {
	at    time.Duration
	order int
	run   func() // nil once stopped or fired
}

func (c *virtualClock) Now() time.Duration { return c.now }

func (c *virtualClock) AfterFunc(d time.Duration, f func()) func() bool {
	c.made++
	t := &timer{c.now + max(d, 0), c.made, f}
	heap.Push(&c.timers, t)
	return func() bool {
		pending := t.run != nil
		t.run = nil
		return pending
	}
}

func (c *virtualClock) next() time.Duration {
	if len(c.timers) == 0 {
		return model.Never
	}
	return c.timers[0].at
}

// fire runs the next timer.
func (c *virtualClock) fire() {
	t := heap.Pop(&c.timers).(*timer)
	if run := t.run; run != nil {
		t.run = nil
		run()
	}
}

type timers []*timer

func (h timers) Len() int      { return len(h) }
func (h timers) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *timers) Push(x any)   { *h = append(*h, x.(*timer)) }

func (h timers) Less(i, j int) bool {
	return h[i].at < h[j].at || h[i].at == h[j].at && h[i].order < h[j].order
}

func (h *timers) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
