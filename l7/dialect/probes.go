package dialect

import "time"

// Probes is what must be known of a make to observe it without harm. The zero value asks /health and /metrics.
type Probes struct {
	// HealthPath replaces /health.
	HealthPath string
	// NoMetrics is set if /metrics must not be asked, and MetricsFlag names the flag that turns it on.
	NoMetrics   bool
	MetricsFlag string
	// MinScrapePause is the least time between scrapes.
	MinScrapePause time.Duration
	// ScrapeIsTask is set if the loop that runs the model also answers scrapes, between batches. A scrape
	// then waits out a batch, its answer shows that the loop turns, and it keeps an idle engine awake.
	ScrapeIsTask bool
	// CountsTokens is set if its token counters move in the middle of a request.
	CountsTokens bool
	// LogsRequests is set if it logs every request, and can't be told not to.
	LogsRequests bool
}
