package config

import (
	"testing"
	"time"
)

func TestWrittenMetricsIntervalHoldsForIdleEnginesToo(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"":                                    2 * time.Second,
		"probes: {interval: 3s}":              2 * time.Second,
		"probes: {metrics_interval: 500ms}":   500 * time.Millisecond,
		"probes: {metrics_interval: 4s}":      4 * time.Second,
		"probes: {idle_metrics_interval: 1s}": time.Second,
		"probes: {metrics_interval: 100ms, idle_metrics_interval: 3s}": 3 * time.Second,
	} {
		if got := mustLoad(t, t.TempDir(), text).Probes.IdleMetricsInterval; got != want {
			t.Errorf("%q: idle engines are scraped every %v, want %v", text, got, want)
		}
	}
}
