# The demo, and the comparison with other proxies.

# The Rust routers come from PyPI, into an environment of their own.
RUST_ROUTERS := vllm-router==0.1.17 smg==1.13.0
PEERS := $(CACHE)/peers

.PHONY: run bench bench-peers

run: build
	@exec bin/warmpath-bench demo $(RUNFLAGS)

bench: build
	bin/warmpath-bench compare --peer-dir $(PEERS)/bin --out dist/bench $(BENCHFLAGS)

bench-peers:
	@$(call need,python3,install Python 3 (Debian: apt install python3-venv))
	python3 -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet $(RUST_ROUTERS)
	@echo "HAProxy and nginx come from the system (Debian: apt install haproxy nginx-light)."

# The profile names its program and sources, so it is taken from a build that holds no local path.
.PHONY: profile
profile: toolchain native
	dir=$$(mktemp -d /tmp/warmpath.XXXXXX) && trap 'rm -rf "$$dir"' EXIT && \
	$(GO) build -o $$dir/warmpath-bench ./benchmarks/cmd/warmpath-bench && \
	$(GO) build -trimpath -o $$dir/warmpath ./daemon/cmd/warmpath && \
	$$dir/warmpath-bench compare --peers warmpath --cases chat-2k,chat-100k,exact-100k,events-burst --rounds 1 --profile --out $$dir && \
	$(GO) tool pprof -proto $$dir/*.pprof > daemon/cmd/warmpath/cpu.pgo
