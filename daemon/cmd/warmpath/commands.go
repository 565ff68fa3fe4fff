package main

// commands lists the commands in the order that help shows them.
func commands() []command {
	return []command{
		// Serving.

		// Tokenizers.

		// Operating.

		// About the program.
		{"version", "Print the version", runVersion},
	}
}
