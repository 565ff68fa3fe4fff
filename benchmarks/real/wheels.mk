# The route table against the sources in SGLang's and vllm-omni's released wheels. Nothing in them is run.

REAL_WHEELS := $(call real_folder,wheels,requirements/wheels.txt)

.PHONY: test-real-routes

test-real: test-real-routes

test-real-routes: toolchain native $(REAL_WHEELS)/ready
	WARMPATH_WHEELS=$(REAL_WHEELS) $(GO) test -tags real -count 1 -v -run '^TestRoutesOf' ./benchmarks/real $(REALFLAGS)

$(REAL_WHEELS)/ready: | $(REAL_UV)/ready
	$(REAL_UV)/bin/uv pip install --quiet --no-deps --only-binary :all: --python $(REAL_UV)/bin/python --target $(@D) \
		--requirements benchmarks/real/requirements/wheels.txt
	touch $@
