# Tests against Ollama. This file must sort after real.mk, whose variables it uses.

REAL_OLLAMA_VERSION := 0.24.0
REAL_OLLAMA := $(REAL)/ollama-$(REAL_OLLAMA_VERSION)

.PHONY: test-real-ollama

test-real: test-real-ollama

test-real-ollama: export WARMPATH_OLLAMA := $(REAL_OLLAMA)/bin/ollama
test-real-ollama: toolchain native $(REAL_OLLAMA)/ready $(REAL_GGUF)
	@$(call real_test,^TestOllama)

$(REAL_OLLAMA)/ready:
	@$(real_need_micromamba)
	$(real_conda) 'ollama=$(REAL_OLLAMA_VERSION)=cpu*'
	touch $@
