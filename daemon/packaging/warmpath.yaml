# warmpath's configuration. configuration.md, in the package's doc folder, lists every key.
#
#   warmpath check --config THIS-FILE    validates it and probes the engines
#   systemctl reload warmpath            applies it, keeping streams and caches
#
# To use a setting below, remove the "#" that starts its lines.

# The engines. Their models, context lengths and cache sizes are discovered.
endpoints:
  - http://127.0.0.1:8000
#  - url: http://gpu2.example.internal:8000
#    pool: long-context

# Where clients connect. Use 0.0.0.0:8080 to serve other machines.
listen: 127.0.0.1:8080

# The status page, metrics and API. An address beyond loopback needs a token.
#admin:
#  listen: 127.0.0.1:9190
#  token: {file: /etc/warmpath/admin-token}

# prefix sends a request to where its prompt is cached. round-robin and least-load don't look.
#policy: prefix

# Steering of connections in the kernel: auto, on or off.
#fast_path: auto

# Behind a load balancer: how long to go on accepting after /health has begun to fail.
#shutdown_delay: 0s

# How long streams may take to finish when the service is stopped.
#shutdown_grace: 5m

# For every endpoint, discovered ones included. The user warmpath must be able to read the key.
#endpoint_defaults:
#  api_key: {file: /etc/warmpath/engine-key}

# Optional: a Hugging Face model folder gives exact token counts. The service can't see /home.
#models:
#  my-model:
#    tokenizer: /srv/models/my-model

# Keep tokenizing off the CPUs that the engines use.
#tokenizer:
#  cpus: [0]

# Endpoints from elsewhere. etcd also shares drains between balancers.
#discovery:
#  files:
#    - path: /etc/warmpath/engines.list
#  dns:
#    - name: engines.example.internal
#      port: 8000
#  kubernetes:
#    - kubeconfig: /etc/warmpath/kubeconfig
#      selector: app=vllm
#      port: 8000
#  etcd:
#    endpoints: [http://etcd1.example.internal:2379]
#    register:
#      - url: http://gpu1.example.internal:8000

# Schedule as one with the other balancers that share that etcd.
#peers:
#  listen: 0.0.0.0:9191
#  token: {file: /etc/warmpath/peers-token}

# One line of JSON for each request.
#log:
#  access_file: /var/log/warmpath/access.log
#  trace_file: /var/log/warmpath/trace.jsonl
