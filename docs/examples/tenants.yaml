# Three teams on one fleet. Each file under keys/ holds a team's keys, one a line.

listen: 0.0.0.0:8080

endpoints:
  - gpu1.example.internal:8000
  - gpu2.example.internal:8000

endpoint_defaults: {max_requests: 32}
queue: {low_priority_share: 0.5}   # batch work leaves 16 places on each engine free

aliases:
  assistant: chat-v1

clients:
  api_keys:
    - {file: keys/product, tenant: product, priority: high}
    - {file: keys/research, tenant: research}
    - {file: keys/batch, tenant: batch, priority: low}

tenants:
  product:
    models: [assistant]
    isolate: true
  research:
    max_requests: 16
    requests_per_minute: 600
    tokens_per_minute: 200000
  batch:
    models: [chat-v1]
    max_requests: 200

rules:
  - name: no-tools-in-batches
    tenants: [batch]
    tools: true
    reject: batch jobs can't use tools

log: {access_file: access.log}
