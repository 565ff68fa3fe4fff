package main

// commands lists the commands in the order that help shows them.
func commands() []command {
	return []command{
		// Serving.
		{"serve", "Balance requests over engines", runServe},
		{"check", "Validate a configuration, and probe its endpoints", runCheck},
		{"explain", "Show where a request would go or went, and why", runExplain},

		// Tokenizers.
		{"tokenize", "Print the token ids of a request body", runTokenize},
		{"assets", "Seal, verify or list tokenizer folders", runAssets},

		// Operating.
		{"status", "Show the endpoints, tokenizers and recent decisions", runStatus},
		{"drain", "Stop new requests to a host or an endpoint", runDrain},
		{"undrain", "Let requests reach it again", runUndrain},
		{"reload", "Apply the configuration file again, or say why it is refused", runReload},
		{"upgrade", "Hand the running service to the installed executable", runUpgrade},
		{"doctor", "Check the kernel, capabilities, limits and CPU pinning", runDoctor},

		// About the program.
		{"version", "Print the version", runVersion},
	}
}
