package dialect

import "time"

// LlamaCpp is llama.cpp's llama-server.
const LlamaCpp Make = "llamacpp"

var llamaCpp = Dialect{
	BadRequestIs500: true,
	ClampsOutput:    true,
	Continuation:    Continuation{By: ByTextWithTimings, Reasoning: true},
	// It needs a quiet second to notice that the client of a request without streaming has gone, and each
	// scrape restarts that second.
	Probes: Probes{MetricsFlag: "--metrics", MinScrapePause: 1500 * time.Millisecond, ScrapeIsTask: true},
}
