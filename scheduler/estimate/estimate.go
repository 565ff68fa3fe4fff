// Package estimate learns an engine's prefill speed and cache size from its answers. Its types are
// lock-free and their zero values are ready. A race may lose a sample, which a mean can spare.
// Times are from any fixed start.
package estimate

import (
	"math"
	"sync/atomic"
	"time"
)

const (
	// Samples is the memory of the moving means.
	Samples = 16
	// MinTokens is the least prefill or reuse that teaches anything. Below it, fixed latency and block
	// rounding dominate.
	MinTokens = 256
)

// A Mean is an EWMA.
type Mean struct{ bits atomic.Uint64 }

// Value is the mean, which starts at zero.
func (m *Mean) Value() float64 { return math.Float64frombits(m.bits.Load()) }

// Add takes in a sample with a weight of 1/samples, and returns the new mean.
func (m *Mean) Add(sample, samples float64) float64 {
	mean := m.Value()
	mean += (sample - mean) / samples
	m.bits.Store(math.Float64bits(mean))
	return mean
}

// Seconds is faster than Duration.Seconds, and as exact as estimates need.
func Seconds(d time.Duration) float64 { return float64(d) * 1e-9 }

// Duration converts an estimate, capped at a day so that no input overflows it.
func Duration(seconds float64) time.Duration { return time.Duration(min(seconds, 86400) * 1e9) }
