# Prompts and ids against vLLM's own request code on transformers, and a real model through the daemon.

ORACLE := $(CACHE)/oracle-vllm0.35.0-transformers5.25.1
ORACLE_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: test-real test-tokenizers lint-oracle

test-real: test-tokenizers

test-tokenizers: toolchain native $(ORACLE)/ready $(ORACLE)/model $(ORACLE)/gpt-oss/config.json
	PYTHONPATH=$(ORACLE)/vllm WARMPATH_GPT_OSS=$(ORACLE)/gpt-oss WARMPATH_ORACLE_PYTHON=$(ORACLE)/bin/python WARMPATH_MODEL="$$(cat $(ORACLE)/model)" \
		$(GO) test -tags real -count 1 -timeout 30m -v ./tokenpool/oracle $(ORACLE_FLAGS)

$(ORACLE)/ready:
	@$(call need,python3,install Python 3 (Debian: apt install python3-venv))
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet transformers==5.25.1 jinja2 openai pydantic msgspec
	$(@D)/bin/pip download --quiet --no-deps --only-binary :all: --dest $(@D) vllm==0.35.0
	$(@D)/bin/python -c 'import sys, zipfile; z = zipfile.ZipFile(sys.argv[1]); \
		z.extractall(sys.argv[2], [n for n in z.namelist() if n.endswith(".py")])' $(@D)/vllm-*.whl $(@D)/vllm
	rm $(@D)/vllm-*.whl
	touch $@

# The file holds the path of a cache snapshot, links and all, without the weights.
$(ORACLE)/model: | $(ORACLE)/ready
	$(@D)/bin/python -c 'from huggingface_hub import snapshot_download as get; \
		print(get("$(ORACLE_MODEL)", cache_dir="$(@D)/hub", allow_patterns=["*token*.json", "config.json", "*.jinja"]))' >$@.new
	mv $@.new $@

$(ORACLE)/gpt-oss/config.json: | $(ORACLE)/ready
	$(ORACLE)/bin/pip install --quiet oss-harmony==0.0.12 tiktoken==0.14.0
	$(ORACLE)/bin/python -B tokenpool/oracle/gpt_oss_folder.py $(@D)

lint: lint-oracle

lint-oracle: $(PUBLISHER_LINT)/bin/mypy
	$(<D)/ruff check --no-cache --line-length 120 tokenpool/oracle
	$< --strict --ignore-missing-imports --cache-dir /dev/null tokenpool/oracle/*.py
