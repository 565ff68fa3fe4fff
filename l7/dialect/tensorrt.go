package dialect

// TensorRTLLM is TensorRT-LLM's trtllm-serve.
const TensorRTLLM Make = "tensorrt_llm"

var tensorRTLLM = Dialect{}
