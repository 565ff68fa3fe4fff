# Pickers behind Envoy. LLMD=PATH adds llm-d's, which listens on every address, so all of it runs in a network namespace.

.PHONY: bench-gateway

bench-gateway: build envoy
	@$(call need,ip,install iproute2)
	WARMPATH_ENVOY='$(WARMPATH_ENVOY)' unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
		bin/warmpath-bench gateway --llm-d '$(LLMD)' $(BENCHFLAGS)
