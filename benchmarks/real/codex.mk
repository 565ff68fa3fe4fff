# The released Codex CLI in a tool loop. See docs/engines.md.

CODEX_VERSION := 0.177.3
CODEX := $(CACHE)/real/codex-$(CODEX_VERSION)

.PHONY: test-real-codex

test-real: test-real-codex

test-real-codex: toolchain native $(CODEX)/ready
	@$(call need,ip,install iproute2)
	WARMPATH_CODEX=$(CODEX) $(GO) test -tags real -count 1 -v -run '^TestCodex' ./benchmarks/real $(REALFLAGS)

$(CODEX)/ready:
	@$(call need,npm,install Node.js and npm (Debian: apt install npm))
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --silent @openai/codex@$(CODEX_VERSION)
	touch $@
