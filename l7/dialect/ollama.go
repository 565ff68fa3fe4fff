package dialect

import "strings"

// Ollama is Ollama, through its OpenAI-compatible routes.
const Ollama Make = "ollama"

var ollama = Dialect{
	FoldName:        foldOllamaName,
	FoldsKeys:       true,
	TruncatesPrompt: true,
	NoTokenize:      true,
	Probes:          Probes{HealthPath: "/", NoMetrics: true, LogsRequests: true},
}

// foldOllamaName spells a name in full. Ollama's are [scheme://][host/][namespace/]model[:tag][:local],
// in any case.
func foldOllamaName(name string) string {
	name = strings.ToLower(strings.TrimSpace(name))
	if _, rest, found := strings.Cut(name, "://"); found {
		name = rest
	}
	name = strings.TrimSuffix(name, ":local")
	if strings.LastIndexByte(name, ':') <= strings.LastIndexByte(name, '/') {
		name += ":latest"
	}
	switch strings.Count(name, "/") {
	case 0:
		return "registry.ollama.ai/library/" + name
	case 1:
		return "registry.ollama.ai/" + name
	}
	return name
}
