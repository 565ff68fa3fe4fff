package dialect

// Ollama is Ollama, through its OpenAI-compatible routes.
const Ollama Make = "ollama"

var ollama = Dialect{}
