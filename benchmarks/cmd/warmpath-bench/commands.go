package main

// commands lists the commands in the order that help shows them.
func commands() []command {
	return []command{
		{"engine", "Serve simulated engines", runEngine},
		{"load", "Send chats at a fixed rate, and report latency and hit rate", runLoad},

		// Traces.
		{"replay", "Play a trace through routing rules or a router, and report hit rate and latency", runReplay},
		{"ablate", "Replay with each term of the scheduler turned off, and report what it is worth", runAblate},

		// The daemon among its peers.
		{"compare", "Measure the cost of warmpath and other proxies under the same loads", runCompare},
		{"gateway", "Measure warmpath and llm-d's endpoint picker behind the same Envoy", runGateway},
		{"demo", "Serve simulated engines through the daemon, and show conversations finding their caches", runDemo},
	}
}
