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
