package dialect

// TensorRTLLM is TensorRT-LLM's trtllm-serve.
const TensorRTLLM Make = "tensorrt_llm"

var tensorRTLLM = Dialect{
	// Its /metrics hands out each iteration's statistics once, so a scrape would take them from the operator.
	Probes: Probes{NoMetrics: true},
}
