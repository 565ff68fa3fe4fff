.PHONY: bench-replay bench-scheduler

# The scheduler's tables and capacity plot, from the traces in $WARMPATH_CORPUS.
bench-replay: toolchain native
	@[ -n "$(WARMPATH_CORPUS)" ] || { echo "set WARMPATH_CORPUS to the folder that holds traces/" >&2; exit 1; }
	$(GO) run ./benchmarks/cmd/warmpath-bench replay --suite "$(WARMPATH_CORPUS)" --plot docs/img/capacity.svg

bench-scheduler: toolchain
	$(GO) test -run '^$$' -bench . -benchmem ./scheduler ./scheduler/prefix
