# One address in front of a chat model in two sizes of context, its successor, and an embedding model.

listen: 0.0.0.0:8080

endpoint_defaults:
  max_requests: 128

endpoints:
  - {url: gpu1.example.internal:8000, pool: short}
  - {url: gpu2.example.internal:8000, pool: short}
  - {url: gpu3.example.internal:8000, pool: long, max_requests: 16}
  - {url: gpu4.example.internal:8000, pool: [short, long]}   # serves chat-v2
  - url: gpu5.example.internal:8000
    routes:
      chat: {serves: false, reason: this is an embedding model}

# A tenth of the conversations try the new model, and stay with it.
aliases:
  assistant: {chat-v1: 9, chat-v2: 1}

# Assets sealed with "warmpath assets seal" serve the models that their manifests list.
tokenizer:
  asset_roots: [/srv/warmpath/assets]

rules:
  - name: no-long-batch-jobs
    tenants: [batch]
    min_tokens: 65537
    reject: batch jobs are limited to 65,536 tokens
  - name: short
    models: [chat-v1, chat-v2]
    max_tokens: 16384
    pool: short
  - name: long
    models: [chat-v1, chat-v2]
    pool: long

pools:
  long: {max_requests: 24}

queue: {size: 512, timeout: 20s, low_priority_share: 0.75}

# Rules and limits follow the key, which a client can't leave out. tenants.yaml has more.
clients:
  api_keys:
    - {file: keys/product, tenant: product}
    - {file: keys/batch, tenant: batch, priority: low}
  session_header: X-Session-Id

# A proxy in front closes streams that are silent for a minute.
timeouts:
  heartbeat: 15s
