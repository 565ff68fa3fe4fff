# How the daemon's cost grows with the fleet and with its queue.

SCALE ?= .

.PHONY: bench-scale
bench-scale: build
	WARMPATH_BIN=$${WARMPATH_BIN:-$(CURDIR)/bin/warmpath} $(GO) test ./benchmarks/scale -run '^$$' -bench '$(SCALE)' -benchtime 1x -timeout 30m
