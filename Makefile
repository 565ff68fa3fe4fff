# Each folder keeps its own recipes in a .mk file. This one holds what spans them.

.DEFAULT_GOAL := build
SHELL := /bin/sh

GO ?= go
# Native libraries and tools are built once and kept here, outside the checkout.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/warmpath
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

# Only a debugger needs DWARF, which is a sixth of Go's compile time. DEBUG=1 keeps it.
export GOFLAGS := $(filter-out -gcflags=all=-dwarf=false,$(shell $(GO) env GOFLAGS 2>/dev/null)) $(if $(DEBUG),,-gcflags=all=-dwarf=false)

PROGRAMS := ./daemon/cmd/warmpath ./benchmarks/cmd/warmpath-bench

# Most tests wait on sockets and timers, so more run at once than there are CPUs. `make lint` runs go vet.
TESTFLAGS ?= -vet=off -p $(shell expr $$(nproc) + 2) -parallel 8

GOLANGCI_VERSION := v2.15.0
GOLANGCI := $(CACHE)/tools/golangci-lint-$(GOLANGCI_VERSION)

# $(call need,PROGRAM,HOW TO GET IT) stops the recipe when PROGRAM is missing.
need = command -v $(firstword $(1)) >/dev/null 2>&1 || { echo "$(firstword $(1)) is missing: $(2)" >&2; exit 1; }

.PHONY: build test lint lint-go native libraries toolchain clean

toolchain:
	@$(call need,$(GO),install Go 1.26 or later from https://go.dev/dl)
	@$(call need,$(CC),install a C compiler (Debian: apt install build-essential))
	@$(call need,$(CXX),install a C++ compiler (Debian: apt install build-essential))

# Rust has the longer chain of steps, so Go's packages take the CPU time that it leaves. The compiler is a tenth
# quicker when it collects no garbage.
libraries: native-name
	@$(MAKE) --no-print-directory native & rust=$$!; \
	packages=$$($(GO) list -deps -f '{{if not (or .Standard (eq .Name "main"))}}{{.ImportPath}}{{end}}' $(PROGRAMS)) && \
	GOGC=off GOMEMLIMIT=1GiB nice $(GO) build $$packages; go=$$?; wait $$rust && exit $$go

build: libraries
	$(GO) build -ldflags '$(if $(DEBUG),,-w) -X main.version=$(VERSION)' -o bin/ $(PROGRAMS)

# RACE=1 adds the race detector, as CI does, which needs every package compiled again. The replays go
# without: in virtual time they have one goroutine, and it would slow them thirtyfold.
test: libraries
ifdef RACE
	$(GO) test $(TESTFLAGS) ./benchmarks/replay
	$(GO) test -race -timeout 30m $(TESTFLAGS) $$($(GO) list ./... | grep -v /benchmarks/replay)
else
	$(GO) test -timeout 30m $(TESTFLAGS) ./...
endif

lint: lint-go

lint-go: toolchain native $(GOLANGCI)
	@unformatted=$$(gofmt -l .); [ -z "$$unformatted" ] || { echo "gofmt would change: $$unformatted" >&2; exit 1; }
	$(GO) mod tidy -diff
	$(GO) vet ./...
	$(GOLANGCI) run ./...

$(GOLANGCI):
	GOBIN=$(@D) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_VERSION)
	mv $(@D)/golangci-lint $@

clean:
	rm -rf bin dist

include $(wildcard */*.mk */*/*.mk)
