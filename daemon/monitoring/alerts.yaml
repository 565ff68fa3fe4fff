# For Prometheus (rule_files) or vmalert (-rule). Each expression is a measurement compared with
# one number. The latency and hit-rate numbers depend on the workload: set them to yours.
groups:
  - name: warmpath
    rules:
      - alert: WarmpathDown
        expr: up{job="warmpath"} < 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. See: journalctl -u warmpath"
      - alert: WarmpathNotReady
        expr: warmpath_ready < 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can take no request. Its /readyz says why."
      - alert: WarmpathErrors
        expr: >-
          (sum by (instance) (rate(warmpath_requests_total{status=~"5.."}[5m])) or 0 * sum by (instance) (warmpath_ready))
          / sum by (instance) (rate(warmpath_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} answers {{ $value | humanizePercentage }} of requests with a 5xx."
      - alert: WarmpathStreamsFail
        expr: >-
          sum by (instance) (rate(warmpath_responses_cut_total{by!="client"}[5m]))
          / sum by (instance) (rate(warmpath_requests_total[5m])) > 0.005
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of responses through {{ $labels.instance }} fail after their 200."
      - alert: WarmpathEndpointDown
        expr: warmpath_endpoint_healthy + warmpath_endpoint_drained < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} is unhealthy and not drained. warmpath status gives the reason."
      # A model with wait_for_engine may have none, so long as no request waits for one.
      - alert: WarmpathModelHasNoEngine
        expr: (warmpath_model_endpoints unless warmpath_model_waiting_for_engine == 0) < 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No endpoint is ready for {{ $labels.model }} at {{ $labels.instance }}."
      - alert: WarmpathDrainForgotten
        expr: max by (endpoint) (warmpath_endpoint_drained) > 0
        for: 24h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.endpoint }} has been drained for a day."
      - alert: WarmpathOverloaded
        expr: sum by (instance) (rate(warmpath_queue_dropped_total{reason!="client_gone"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests for lack of room."
      - alert: WarmpathSlowFirstToken
        expr: histogram_quantile(0.9, sum by (le) (rate(warmpath_ttft_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of streams wait over {{ $value | humanizeDuration }} for their first token."
      - alert: WarmpathAffinityLost
        expr: >-
          sum(rate(warmpath_cache_best_tokens_total[15m]) - rate(warmpath_cache_predicted_tokens_total[15m]))
          / sum(rate(warmpath_prompt_tokens_total[15m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Load keeps {{ $value | humanizePercentage }} of prompt tokens from the engines that have them cached."
      - alert: WarmpathTokenizerUnavailable
        expr: warmpath_tokenizers_unavailable > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tokenizer on {{ $labels.instance }} does not load. warmpath status gives the reason."
      - alert: WarmpathTokenizerDiffers
        expr: warmpath_endpoint_tokenizer_differs > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} tokenizes differently. warmpath check shows the first differing token."
      - alert: WarmpathFastEncoderMismatch
        expr: warmpath_fast_encoders{state="mismatch"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A fast encoder on {{ $labels.instance }} gave wrong ids and was turned off. warmpath status names the model."
      - alert: WarmpathReloadRefused
        expr: warmpath_config_last_reload_successful < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on an older configuration, and may not start with the present one."
      - alert: WarmpathUpgradeFailed
        expr: increase(warmpath_upgrades_total{outcome="failed"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A successor failed to start on {{ $labels.instance }}. The old process serves on."
      - alert: WarmpathCacheTooSmall
        expr: avg_over_time(warmpath_cache_missing_tokens[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Uncached prompts wait for room at {{ $labels.instance }}. The engines need {{ $value | humanize }} more tokens of cache."
      - alert: WarmpathDiscoveryFailing
        expr: warmpath_discovery_failing_sources > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} routes by the last known answer of its {{ $labels.kind }} source."
      - alert: WarmpathWithoutLeader
        expr: sum by (instance) (rate(warmpath_placements_without_leader_total[5m])) / (sum by (instance) (rate(warmpath_placements_without_leader_total[5m])) + sum by (instance) (rate(warmpath_peer_placements_total[5m]))) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} places {{ $value | humanizePercentage }} of its requests without a leader. warmpath status says why."
      - alert: WarmpathStateSetAside
        expr: warmpath_state_set_aside_total > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found a damaged state file. Check its drains and added endpoints."
      - alert: WarmpathPanicked
        expr: increase(warmpath_panics_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A request on {{ $labels.instance }} met a bug. The journal has the stack."
      - alert: WarmpathDescriptorsLow
        expr: process_open_fds{job="warmpath"} / process_max_fds{job="warmpath"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its descriptors. Raise LimitNOFILE."
