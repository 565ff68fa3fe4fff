package engine

import "fmt"

// sleepRoute is vLLM's /sleep. The engine goes on passing /health, and holds requests until it wakes.
func (c *call) sleepRoute() error {
	if c.process.woken.CompareAndSwap(nil, new(make(chan struct{}))) {
		c.engine.ClearCache()
	}
	return c.ok()
}

func (c *call) wakeRoute() error {
	if woken := c.process.woken.Swap(nil); woken != nil {
		close(*woken)
	}
	return c.ok()
}

// awaitWaking returns at once unless the engine is asleep.
func (c *call) awaitWaking() error {
	woken := c.process.woken.Load()
	if woken == nil {
		return nil
	}
	select {
	case <-*woken:
		return nil
	case <-c.r.Context().Done():
		return errGone
	}
}

func (c *call) addSleepState(x *exposition, labels string) {
	asleep := 0
	if c.process.woken.Load() != nil {
		asleep = 1
	}
	for state, value := range map[string]int{"awake": 1 - asleep, "weights_offloaded": asleep, "discard_all": 0} {
		x.add("vllm:engine_sleep_state", fmt.Sprintf("%s,sleep_state=%q", labels, state), value)
	}
}

// Unload does what llama.cpp's --sleep-idle-seconds does. A request, a scrape or a tokenizer call undoes it.
func (e *Engine) Unload() {
	e.ClearCache()
	e.process.Load().unloaded.Store(true)
}

// Unloaded reports whether the engine still sleeps after Unload.
func (e *Engine) Unloaded() bool { return e.process.Load().unloaded.Load() }
