package picker

import (
	"io"
	"net/http"
	"strconv"
	"time"

	"google.golang.org/grpc/mem"

	"warmpath/l7/http1"
	"warmpath/l7/picker/extproc"
	"warmpath/l7/router"
	"warmpath/l7/stream"
)

// headWait is too long to pass. No client waits for the reader, so only its brief holds need end.
const headWait = 1000 * time.Hour

// response is the part of an exchange that watches the engine's answer. Envoy relays it, so nothing is held back.
type response struct {
	responseMode extproc.BodyMode
	// leased is set while the exchange has a lease to finish.
	leased bool
	// status is that of the response's head, or 0 before it.
	status int
	// tunnel is set once a WebSocket is open.
	tunnel  bool
	silence stream.Silence
	// reader is the proxy's state machine, which finds first tokens, usage and errors. It writes to nobody.
	reader  stream.Stream
	reading bool
	// tickAt is when the reader next needs the time, or zero.
	tickAt time.Time
	// tooLong is set if an error blames the request's length.
	tooLong bool
}

// takeResponseHead is also for an answer of Envoy's own, which may come before any pick.
func (x *exchange) takeResponseHead(message *extproc.Request) {
	picked := x.leased
	x.dropPlan()
	x.checkServed(message)
	head := http1.Response{Head: http1.Head{Header: message.Header, Length: -1}}
	head.Status, _ = strconv.Atoi(string(message.Header.Get(":status")))
	if head.Status < 100 || head.Status > 999 {
		head.Status = http.StatusBadGateway
	}
	x.status, x.record.Status, x.phase = head.Status, head.Status, responseBody
	x.tunnel = x.upgrades && head.Status == http.StatusSwitchingProtocols
	switch {
	case !picked:
	case x.tunnel:
		x.lease.FirstToken()
	case x.responseMode != extproc.None:
		x.reading = true
		x.reader.Reset(nobody{}, stream.Options{HeadWait: headWait})
		x.reader.Begin(&head, nil, x.record.Route, observer{x})
	}

	answer := extproc.AppendHeaders(nil, extproc.ResponseHeaders, x.responseChanges(&head))
	x.head = http1.Request{}
	if message.End {
		x.responseEnded()
	}
	x.send(mem.SliceBuffer(answer))
}

// checkServed gives up the lease if Envoy says that another endpoint answered, which its retries and
// fallbacks can cause. That response says nothing of the endpoint that was picked, and is read only for its usage.
func (x *exchange) checkServed(message *extproc.Request) {
	values, _ := message.Metadata(balancerNamespace, servedKey)
	if !x.leased || len(values) != 1 {
		return
	}
	if served := parseAddress(values[0]); served.IsValid() && served != x.lease.Member().Target.Address {
		x.server.servedElsewhere.Inc()
		x.leased = false
		x.lease.Finish(router.Outcome{End: router.Cancelled})
		x.record.Placement = router.Placement{Endpoint: served.String(), Pool: x.record.Pool, Affinity: "none"}
	}
}

func (x *exchange) responseChanges(head *http1.Response) extproc.Mutation {
	if !x.authorized {
		return nil
	}
	changes, fields := make(extproc.Mutation, 0, 384), x.ownFields()
	for _, f := range head.Header {
		if x.access.OwnsField(f) || x.admission.OwnsField(f) {
			changes = extproc.Remove(changes, f.Name)
		}
	}
	// Ours replaces the engine's, so it must name both.
	if vary := head.Header.Get("vary"); vary != nil && len(x.access.Settings().CORSOrigins) > 0 {
		fields = http1.AppendField(fields, "Vary", string(vary)+", Origin")
	}
	return extproc.SetLines(changes, fields)
}

func (x *exchange) takeResponseBody(message *extproc.Request) {
	if x.reading && len(message.Body) > 0 {
		x.read(x.reader.Feed(message.Body))
		x.tick(time.Now())
	}
	if message.End || message.Part == extproc.ResponseTrailers {
		// The lease goes back before the last bytes, so that the client's next request finds its place free.
		x.responseEnded()
	}
	x.pass(message)
	if len(message.Body) > 0 {
		x.silence.Heard(time.Now())
	}
}

// read takes the reader's step. An error that the proxy could have retried has gone to the client here.
func (x *exchange) read(step stream.Step) {
	if step == stream.Refused {
		x.tooLong = x.reader.TooLong()
		x.reader.Pass()
	}
}

// tick lets the reader take an opening event for the first token, once no error has followed it.
func (x *exchange) tick(now time.Time) {
	var step stream.Step
	step, x.tickAt = x.reader.Tick(now)
	x.read(step)
}

func (x *exchange) responseEnded() {
	if x.reading {
		x.read(x.reader.Fail(io.EOF))
	}
	x.finish(router.Outcome{End: router.Answered})
}

// finishLease completes an outcome with what the response has shown, and ends the lease with it.
func (x *exchange) finishLease(outcome router.Outcome) {
	if !x.leased {
		return
	}
	x.leased = false
	r, usage := &x.record, &x.reader.Usage
	outcome.Committed, outcome.TooLong, outcome.Status = true, x.tooLong, x.status
	if x.reading {
		outcome.Status = x.reader.Status()
		outcome.SetUsage(usage)
	}
	if outcome.Status != x.status {
		r.StreamError = outcome.Status
	}
	x.lease.Finish(outcome)
	if outcome.CachedOmitted && !x.lease.Outcome().CachedOmitted {
		usage.CachedKnown = true
	}
}

// observer is the stream.Observer of an exchange.
type observer struct{ x *exchange }

func (observer) Committed() {}

func (o observer) FirstToken() {
	r := &o.x.record
	r.TTFT = o.x.lease.FirstToken()
	if r.TTFT > 0 {
		o.x.server.opts.Recorder.FirstToken(r.TTFT)
	}
}

func (o observer) Progress() {
	if o.x.leased {
		o.x.lease.Progress()
	}
}

func (o observer) Created(id string) {
	if o.x.leased {
		o.x.lease.Created(id)
	}
}

// nobody is a stream.Client that drops all it is given.
type nobody struct{}

func (nobody) TakesChunks() bool         { return false }
func (nobody) Head(int, []byte, int64)   {}
func (nobody) Write([]byte, bool) error  { return nil }
func (nobody) Finish([]byte, bool) error { return nil }
func (nobody) Abort()                    {}
