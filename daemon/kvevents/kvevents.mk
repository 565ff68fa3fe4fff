# The subscriber against the publishers in vLLM's and SGLang's released wheels.

PUBLISHERS := $(CACHE)/publishers-vllm0.35.0-sglang1.0.1
PUBLISHER_LINT := $(CACHE)/tools/publisher-lint

.PHONY: test-real test-real-kvevents lint-kvevents

test-real: test-real-kvevents

test-real-kvevents: toolchain $(PUBLISHERS)/ready
	WARMPATH_PUBLISHERS=$(PUBLISHERS) $(GO) test -tags real -count 1 -run Released ./daemon/kvevents

$(PUBLISHERS)/ready:
	@$(call need,python3,install Python 3 (Debian: apt install python3-venv))
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet pyzmq msgspec pydantic
	$(@D)/bin/pip download --quiet --no-deps --only-binary :all: --dest $(@D)/wheels vllm==0.35.0 sglang==1.0.1
	touch $@

lint: lint-kvevents

lint-kvevents: $(PUBLISHER_LINT)/bin/mypy
	$(<D)/ruff check --no-cache --line-length 120 daemon/kvevents/testdata
	$< --strict --cache-dir /dev/null daemon/kvevents/testdata/publisher.py

$(PUBLISHER_LINT)/bin/mypy:
	@$(call need,python3,install Python 3 (Debian: apt install python3-venv))
	python3 -m venv $(PUBLISHER_LINT)
	$(PUBLISHER_LINT)/bin/pip install --quiet ruff mypy
