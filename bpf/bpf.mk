# The BPF objects are committed, so only someone who edits a program needs clang.

BPF_CLANG ?= clang-14
BPF_STRIP ?= llvm-strip-14
BPF_SOURCES := $(wildcard bpf/*/*.bpf.c)
BPF_CFLAGS = -target bpfel -mcpu=v3 -O2 -g -Wall -Wextra -Werror -fdebug-compilation-dir=. \
	-I/usr/include/$(shell $(CC) -print-multiarch)

# $(call bpf_compile,SOURCE,OBJECT). Stripping drops DWARF and keeps BTF, which the loader needs.
bpf_compile = $(BPF_CLANG) $(BPF_CFLAGS) -c $(1) -o $(2) && $(BPF_STRIP) -g $(2)

.PHONY: bpf bpf-check bpf-tools

bpf-tools:
	@$(call need,$(BPF_CLANG),Debian: apt install clang-14 libbpf-dev)
	@$(call need,$(BPF_STRIP),Debian: apt install llvm-14)

bpf: bpf-tools
	@for source in $(BPF_SOURCES); do $(call bpf_compile,$$source,$${source%.c}.o) || exit 1; done

bpf-check: bpf-tools
	@fresh=$$(mktemp) && trap 'rm -f "$$fresh"' EXIT && for source in $(BPF_SOURCES); do \
		$(call bpf_compile,$$source,$$fresh) || exit 1; \
		cmp -s $$fresh $${source%.c}.o || { echo "$${source%.c}.o is stale: run make bpf" >&2; exit 1; }; \
	done

# Checks responses through the kernel relay on a lossy network of namespaces. It needs root.
RELAY_RESPONSES ?= 100000

.PHONY: test-relay
test-relay: build
	@$(call need,ip,Debian: apt install iproute2)
	@$(call need,nft,Debian: apt install nftables)
	$(GO) test -tags soak -count=1 -timeout 2h -v ./bpf/soak -args -responses $(RELAY_RESPONSES)
