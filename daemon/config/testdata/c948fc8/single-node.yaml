# One machine with two vLLM servers, each started with
#   --enable-prompt-tokens-details
#   --kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}'
# and ports of its own. Only the URLs are required.

endpoints:
  - url: http://127.0.0.1:8000
    kv_events: {connect: "tcp://*:5557", replay: "tcp://*:5558"}
  - url: http://127.0.0.1:8001
    kv_events: {connect: "tcp://*:5567", replay: "tcp://*:5568"}

# KV events speak of token ids, so matching them takes the model's tokenizer.
models:
  Qwen/Qwen3-32B:
    tokenizer: /srv/models/Qwen3-32B

# Keep tokenizing off the CPUs that the engines use.
tokenizer:
  cpus: [0]
