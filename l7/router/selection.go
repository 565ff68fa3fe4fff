package router

import (
	"fmt"
	"slices"
	"strings"

	"warmpath/guards/health"
	"warmpath/l7/openai"
)

// CodeNoEndpoint is the code of the 503 for a request that no endpoint can take at the moment.
const CodeNoEndpoint = "no_endpoint"

func errNoEndpoint(format string, args ...any) *openai.Error {
	return openai.RetryLater(CodeNoEndpoint, format, args...)
}

// A reason is why a filter dropped an endpoint.
type reason uint8

const (
	// kept is a filter's answer for an endpoint that passes.
	kept reason = iota
	down
	drained
	stalled
	noPartner
	failing
	failedHere
	failsRoute
	notOwner
	otherPool
	routeNotServed
	shortContext
	adapterIgnored
	noAddress
	outsideSubset
	cannotContinue
	reasonCount
)

// reasonTexts words each reason for explain, and for the count in an error.
var reasonTexts = [reasonCount]struct{ explained, counted string }{
	down:           {"unhealthy", "down or not yet reached"},
	drained:        {"drained", "drained"},
	stalled:        {"ejected: ", "ejected for making no progress"},
	noPartner:      {"only does ", "lacking a prefill or decode partner"},
	failing:        {"ejected: ", "failing"},
	failedHere:     {"has failed this request", "failed for this request"},
	failsRoute:     {"has failed every request on this route", "failing on this route"},
	notOwner:       {"another endpoint holds the previous response", "without the previous response"},
	otherPool:      {"is not in the pool", "in another pool"},
	routeNotServed: {"does not serve the route", "not serving the route"},
	adapterIgnored: {"would not apply the adapter", "unable to apply the adapter"},
	noAddress:      {"has no IP address and port, which a gateway needs", "without an IP address for the gateway"},
	outsideSubset:  {"is outside the gateway's subset", "outside the gateway's subset"},
	cannotContinue: {"can't continue the answer", "unable to continue the answer"},
	shortContext:   {"its context is too short", "with too short a context"},
}

// unhealthy is the reason for dropping an endpoint of the given status.
func unhealthy(status health.Status) reason {
	switch status {
	case health.Drained:
		return drained
	case health.Down:
		return down
	case health.Stalled:
		return stalled
	}
	return failing
}

type exclusion struct {
	member *member
	reason reason
}

func (e exclusion) explain() string {
	text := reasonTexts[e.reason].explained
	switch e.reason {
	case noPartner:
		return text + string(e.member.Role)
	case stalled, failing:
		report := e.member.Target.Health().Report()
		if report.Status == health.BackingOff {
			text = "backing off: "
		}
		return text + report.Cause
	}
	return text
}

type exclusions []exclusion

func (e *exclusions) add(m *member, why reason) { *e = append(*e, exclusion{m, why}) }

// summary counts the reasons. It names no endpoint, because clients read it.
func (e exclusions) summary() string {
	if len(e) == 0 {
		return "no endpoint is configured or discovered"
	}
	var counts [reasonCount]int
	for _, excluded := range e {
		counts[excluded.reason]++
	}
	var parts []string
	for why, n := range counts {
		if n > 0 {
			parts = append(parts, fmt.Sprint(n, " ", reasonTexts[why].counted))
		}
	}
	return "no endpoint can take the request: " + strings.Join(parts, ", ")
}

// A selection is the offers that have passed some filters, and why each of the others did not.
type selection struct {
	offers   []offer
	excluded exclusions
}

func (s *selection) emptied() selection { return selection{emptied(s.offers), emptied(s.excluded)} }

func (s *selection) start(offers []offer, excluded exclusions) {
	s.offers, s.excluded = append(s.offers[:0], offers...), append(s.excluded[:0], excluded...)
}

// filter drops each offer for which judge gives a reason, and reports whether any is left.
func (s *selection) filter(judge func(offer) reason) bool {
	passed := s.offers[:0]
	for _, o := range s.offers {
		if why := judge(o); why == kept {
			passed = append(passed, o)
		} else {
			s.excluded.add(o.member, why)
		}
	}
	s.offers = passed
	return len(passed) > 0
}

// require drops the offers that fail a test, and reports whether any is left.
func (s *selection) require(passes func(offer) bool, otherwise reason) bool {
	return s.filter(func(o offer) reason {
		if passes(o) {
			return kept
		}
		return otherwise
	})
}

// prefer is require, except that it drops nothing if no offer passes.
func (s *selection) prefer(passes func(offer) bool, otherwise reason) bool {
	return slices.ContainsFunc(s.offers, passes) && s.require(passes, otherwise)
}
