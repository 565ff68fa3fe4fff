package edge

import "sync"

// maxIdleRunners bounds the goroutines that wait for work.
const maxIdleRunners = 256

// job is netpoll's callback for one link, or else a connection's request, or the rest of one that was suspended.
type job struct {
	link *polled
	task func()

	conn *Conn
	rest Continuation
}

// run calls onRequest through netpoll. If that completes a request, the same goroutine goes on to
// serve it, while netpoll is free to call onRequest again.
func (j job) run() {
	if j.conn != nil {
		j.conn.serve(j.rest)
		return
	}
	j.task()
	if j.link.ready.CompareAndSwap(true, false) {
		j.link.owner.serve(nil)
	}
}

// runners reuses goroutines, because growing a new one's stack costs a tenth of a small request.
type runners struct {
	mu sync.Mutex
	// idle is a stack, so that the goroutine with the warmest caches goes next.
	idle    []chan job
	stopped bool
}

func (r *runners) start(j job) {
	r.mu.Lock()
	last := len(r.idle) - 1
	if last < 0 {
		r.mu.Unlock()
		go r.work(j)
		return
	}
	inbox := r.idle[last]
	r.idle = r.idle[:last]
	r.mu.Unlock()
	inbox <- j
}

func (r *runners) work(j job) {
	inbox := make(chan job, 1)
	for more := true; more; j, more = <-inbox {
		j.run()
		if !r.rest(inbox) {
			return
		}
	}
}

func (r *runners) rest(inbox chan job) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped || len(r.idle) == maxIdleRunners {
		return false
	}
	r.idle = append(r.idle, inbox)
	return true
}

// dismiss ends the idle goroutines. With stop, the others end too once they are done.
func (r *runners) dismiss(stop bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = r.stopped || stop
	for _, inbox := range r.idle {
		close(inbox)
	}
	r.idle = nil
}
