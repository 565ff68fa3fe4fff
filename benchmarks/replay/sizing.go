package replay

import (
	"context"
	"math"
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
// nothing, which happens when a tenth of the prompts take longer than the limit to prefill on an idle engine.
func FewestEngines(ctx context.Context, trace *Trace, run Run, limitSeconds float64) (Sizing, error) {
	var s Sizing
	tooFew, best := 0, math.Inf(1)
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
		case result.TTFTP90 >= best:
			return s, nil
		default:
			tooFew, best, s.Result = run.Engines, result.TTFTP90, result
		}
		run.Engines = 2 * tooFew
		if s.Engines > 0 {
			run.Engines = (tooFew + s.Engines) / 2
		}
	}
	return s, nil
}
