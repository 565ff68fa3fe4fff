package replay

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"
)

// MaxEngines bounds a simulated fleet.
const MaxEngines = 1024

// A Sizing is the fewest engines with which a rule keeps p90 TTFT within a limit.
type Sizing struct {
	Rule    string `json:"rule"`
	Engines int    `json:"engines"` // zero if no number is enough
	// Result is the replay on that fleet, or else the best that was seen.
	Result Result `json:"result"`
}

// FewestEngines doubles the fleet until it is enough, and then bisects. It gives up when a doubling gains
// nothing although every prefill could have an engine to itself: a tenth of the prompts then take longer than the
// limit on an idle engine. A smaller fleet may gain nothing by a doubling only because the rule then misses more.
func FewestEngines(ctx context.Context, trace *Trace, run Run, limitSeconds float64) (Sizing, error) {
	var s Sizing
	tooFew, best, ample := 0, math.Inf(1), mostPrefillsAtOnce(trace, run)
	for run.Engines = 1; run.Engines > tooFew && run.Engines <= MaxEngines; {
		if err := ctx.Err(); err != nil {
			return s, err
		}
		result := Virtual(trace, run)
		s.Rule = result.Rule
		switch {
		case result.Failed == 0 && result.TTFTP90 <= limitSeconds:
			s.Engines, s.Result = run.Engines, result
		case s.Engines > 0 || result.Failed > 0:
			tooFew = run.Engines
		case result.TTFTP90 < best:
			tooFew, best, s.Result = run.Engines, result.TTFTP90, result
		case run.Engines < ample:
			tooFew = run.Engines
		default:
			return s, nil
		}
		run.Engines = 2 * tooFew
		if s.Engines > 0 {
			run.Engines = (tooFew + s.Engines) / 2
		}
	}
	return s, nil
}

// mostPrefillsAtOnce is for prompts that are never cached and never wait.
func mostPrefillsAtOnce(trace *Trace, run Run) (most int) {
	var ends []time.Duration
	rate := run.engine(0).PrefillRate
	for _, r := range trace.Requests {
		at := time.Duration(float64(r.At) / cmp.Or(run.Pace, 1))
		ends = slices.DeleteFunc(ends, func(end time.Duration) bool { return end <= at })
		ends = append(ends, at+time.Duration(float64(r.PromptTokens)/rate*float64(time.Second)))
		most = max(most, len(ends))
	}
	return most
}
