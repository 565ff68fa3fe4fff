# A real kube-apiserver and etcd from conda-forge, for `make test-picker`.

KUBERNETES_VERSION := 1.34.3
INFERENCE_EXTENSION := sigs.k8s.io/gateway-api-inference-extension@v1.6.2
GATEWAY_API := sigs.k8s.io/gateway-api@v1.6.3

# A test that calls kubetest.Start needs the kubernetes target, and $(KUBERNETES)/bin on its PATH.
KUBERNETES := $(CACHE)/kubernetes-$(KUBERNETES_VERSION)

# $(call module_file,MODULE,FILE,DESTINATION) copies one file out of a Go module.
module_file = (cd / && $(GO) mod download $(1)) && install -m 644 "$$($(GO) env GOMODCACHE)/$(1)/$(2)" $(3)

.PHONY: kubernetes
kubernetes: $(KUBERNETES)/ready

$(KUBERNETES)/ready:
	@$(call need,micromamba,install it from https://mamba.readthedocs.io)
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(@D) --channel conda-forge \
		kubernetes-server=$(KUBERNETES_VERSION) kubernetes-client=$(KUBERNETES_VERSION) etcd
	$(call module_file,$(INFERENCE_EXTENSION),config/crd/bases/inference.networking.k8s.io_inferencepools.yaml,$(@D)/inferencepools.yaml)
	$(call module_file,$(GATEWAY_API),config/crd/standard/gateway.networking.k8s.io_httproutes.yaml,$(@D)/httproutes.yaml)
	touch $@
