package replay

import (
	"context"
	"math"
	"slices"
)

// The capacity search walks paces in steps of coarseStep, and then narrows to within fineStep.
const (
	coarseStep = 1.25
	fineStep   = 1.005
	minPace    = 1.0 / 16
	maxPace    = 1024
)

// A Capacity is the highest pace at which a rule keeps p90 TTFT within a limit.
type Capacity struct {
	Rule string  `json:"rule"`
	Pace float64 `json:"pace"` // zero if even the slowest pace misses the limit
	// Curve holds every replay that the search made, by pace.
	Curve []Result `json:"curve"`
}

// FindCapacity searches from run's pace, taking latency to rise with pace.
func FindCapacity(ctx context.Context, trace *Trace, run Run, limitSeconds float64) (Capacity, error) {
	var c Capacity
	pace, over := max(run.Pace, minPace), math.Inf(1)
	for pace >= minPace && pace <= maxPace && over > c.Pace*fineStep {
		if err := ctx.Err(); err != nil {
			return c, err
		}
		run.Pace = pace
		result := Virtual(trace, run)
		c.Rule, c.Curve = result.Rule, append(c.Curve, result)
		if result.Failed == 0 && result.TTFTP90 <= limitSeconds {
			c.Pace = pace
		} else {
			over = pace
		}
		switch {
		case math.IsInf(over, 1):
			pace *= coarseStep
		case c.Pace == 0:
			pace /= coarseStep
		default:
			pace = math.Sqrt(c.Pace * over)
		}
	}
	slices.SortFunc(c.Curve, func(a, b Result) int { return int(math.Copysign(1, a.Pace-b.Pace)) })
	return c, nil
}
