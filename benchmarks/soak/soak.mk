# Checksummed load under faults, then overload, through the built programs. See docs/reliability.md.

SOAK_DURATION ?= 10m
# 0 draws a seed, which the run prints.
SOAK_SEED ?= 0

.PHONY: soak
soak: build
	WARMPATH_BIN=$(CURDIR)/bin/warmpath $(GO) test -tags soak -count=1 -timeout 0 -v ./benchmarks/soak \
		-args -duration $(SOAK_DURATION) -seed $(SOAK_SEED) $(SOAKFLAGS)
