# Each request is prefilled where its prompt is cached, and decoded where the batch is smallest.
# vLLM hands over by NIXL and SGLang by its bootstrap server; which it is, is discovered.

endpoints:
  - {url: prefill1.example.internal:8000, role: prefill}
  - {url: prefill2.example.internal:8000, role: prefill}
  - {url: decode1.example.internal:8000, role: decode}
  - {url: decode2.example.internal:8000, role: decode}

  # Another model, on SGLang with --disaggregation-bootstrap-port 9000.
  - {url: prefill3.example.internal:30000, role: prefill, bootstrap_port: 9000}
  - {url: decode3.example.internal:30000, role: decode}
