# Checksummed load under faults, then overload, through the built programs. See docs/architecture.md.

SOAK_DURATION ?= 10m
# 0 draws a seed, which the run prints.
SOAK_SEED ?= 0

.PHONY: soak
soak: build
	WARMPATH_BIN=$(CURDIR)/bin/warmpath $(GO) test -tags soak -count=1 -timeout 0 -v ./benchmarks/soak \
		-args -duration $(SOAK_DURATION) -seed $(SOAK_SEED) $(SOAKFLAGS)

# A leader's capacity, and the conversation trace through one daemon and through four. See docs/scheduling.md.
.PHONY: bench-leader
bench-leader: build
	$(GO) test -run '^$$' -bench Leader -cpu 1 -benchtime 5s ./daemon/peers/transport
	WARMPATH_BIN=$(CURDIR)/bin/warmpath $(GO) test -tags soak -timeout 0 -run '^$$' -bench TraceThroughPeers -benchtime 1x ./benchmarks/soak
