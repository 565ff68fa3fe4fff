# The picker, Kubernetes discovery and the manifests, against a real Envoy, kube-apiserver and etcd on loopback.
# It has the race detector, and so shares its packages with `make test RACE=1`.

PICKER_TESTS ?= ^Test(Picker|RealKubernetes)

.PHONY: test-picker
test-picker: toolchain native envoy kubernetes
	@$(call need,unshare,install util-linux)
	WARMPATH_ENVOY='$(WARMPATH_ENVOY)' PATH="$(KUBERNETES)/bin:$$PATH" $(GO) test -race -tags real $(TESTFLAGS) -count 1 \
		-run '$(PICKER_TESTS)' ./daemon/e2e ./daemon/discovery ./daemon/packaging/kubernetes
