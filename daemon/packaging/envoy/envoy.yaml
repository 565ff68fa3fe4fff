# Envoy in front of the engines, with warmpath as its endpoint picker. See docs/gateway.md.
overload_manager:
  resource_monitors:
    - name: envoy.resource_monitors.global_downstream_max_connections
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
        max_active_downstream_connections: 100000
static_resources:
  listeners:
    - name: clients
      address:
        socket_address: {address: 0.0.0.0, port_value: 8081}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: clients
                preserve_external_request_id: true
                # A request may wait in the picker's queue, and then for a whole answer.
                stream_idle_timeout: 3600s
                upgrade_configs:
                  - upgrade_type: websocket
                route_config:
                  virtual_hosts:
                    - name: engines
                      domains: ["*"]
                      routes:
                        # When an engine closes a WebSocket, Envoy drops the frames that are still with the picker.
                        - match: {prefix: /, headers: [{name: upgrade, present_match: true}]}
                          route: {cluster: engines, timeout: 0s}
                          typed_per_filter_config:
                            envoy.filters.http.ext_proc:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
                              overrides:
                                processing_mode:
                                  request_header_mode: SEND
                                  request_body_mode: FULL_DUPLEX_STREAMED
                                  request_trailer_mode: SEND
                                  response_header_mode: SEND
                                  response_body_mode: NONE
                                  response_trailer_mode: SEND
                        - match: {prefix: /}
                          route: {cluster: engines, timeout: 0s}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      # With this on, a request would go on unchecked while the picker is down.
                      failure_mode_allow: false
                      status_on_error: {code: ServiceUnavailable}
                      message_timeout: 3600s
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        # NONE is cheaper, but hides first tokens and usage from the picker.
                        response_body_mode: FULL_DUPLEX_STREAMED
                        # This keeps the stream, and so the lease, to the end of the response.
                        response_trailer_mode: SEND
                      request_attributes: [source.address]
                      metadata_options:
                        forwarding_namespaces:
                          untyped: [envoy.lb, envoy.lb.subset_hint]
                        receiving_namespaces:
                          untyped: [envoy.lb]
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: engines
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      # The pick is read from metadata, which no client can set.
      original_dst_lb_config:
        metadata_key: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint}]}
      connect_timeout: 3s
      circuit_breakers: &unlimited
        thresholds:
          - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # The engines close an unused connection after 5 s.
          common_http_protocol_options: {idle_timeout: 3s}
          explicit_http_config: {http_protocol_options: {}}
    - name: picker
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 3s
      circuit_breakers: *unlimited
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}
      # A picker that is told to stop fails this check for 2 s before it closes its port.
      health_checks:
        - {grpc_health_check: {service_name: readiness}, interval: 0.5s, no_traffic_interval: 0.5s, timeout: 5s, unhealthy_threshold: 1, healthy_threshold: 1}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {max_concurrent_streams: 100000}
      # The picker's certificate is self-signed unless it is given one, so this doesn't verify it.
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context: {alpn_protocols: [h2]}
