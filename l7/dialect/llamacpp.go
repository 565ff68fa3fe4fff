package dialect

// LlamaCpp is llama.cpp's llama-server.
const LlamaCpp Make = "llamacpp"

var llamaCpp = Dialect{
	BadRequestIs500: true,
	ClampsOutput:    true,
}
