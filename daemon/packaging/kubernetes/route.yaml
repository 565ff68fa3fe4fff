# Sends a Gateway's requests to the InferencePool of picker.yaml. Name your own Gateway here.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: vllm
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: vllm
      # An answer may stream for minutes.
      timeouts:
        request: 0s
