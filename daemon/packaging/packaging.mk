# Installing, packaging, and the tests that need a service manager, etcd, VictoriaMetrics or a browser.

PREFIX ?= /usr/local
OPS_TESTS := ./daemon/discovery ./daemon/monitoring ./daemon/packaging ./daemon/peers/election ./daemon/statuspage

# The last release, which this build must be able to replace and to be replaced by.
RELEASED_COMMIT := c948fc89f6de6c5af238ba2a10d14b2d06428061
RELEASED := $(CACHE)/released/warmpath-$(RELEASED_COMMIT)

.PHONY: install deb test-ops test-upgrade test-vm

# Under sudo, root has neither the toolchain nor its caches, so what `make build` made is installed as it is.
install: $(if $(and $(SUDO_USER),$(wildcard bin/warmpath)),,build)
	PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' SYSCONFDIR='$(SYSCONFDIR)' sh daemon/packaging/install.sh bin/warmpath
	@[ -n '$(DESTDIR)' ] || echo 'To start the service: systemd-sysusers && systemctl daemon-reload && systemctl enable --now warmpath'

deb: build
	@$(call need,dpkg-shlibdeps,install dpkg-dev)
	@rm -f dist/warmpath_*.deb
	sh daemon/packaging/deb.sh bin/warmpath '$(VERSION)' dist

test-ops: toolchain native
	@$(call need,etcd,apt install etcd-server)
	@$(call need,victoria-metrics,apt install victoria-metrics)
	@$(call need,chromedriver,apt install chromium chromium-driver)
	@$(call need,systemd-analyze,apt install systemd)
	@$(call need,zsh,apt install zsh)
	@$(call need,fish,apt install fish)
	$(GO) test -race -tags ops -timeout 20m $(OPS_TESTS)
	$(GO) test -race -tags ops -run '^TestThreeBalancersShareOneFleet$$|^TestPeers' ./daemon/e2e

test-upgrade: toolchain native $(RELEASED)
	@$(call need,etcd,apt install etcd-server)
	WARMPATH_RELEASED='$(RELEASED)' $(GO) test -race -tags ops -run '^TestRelease' ./daemon/e2e

$(RELEASED): | rust-toolchain
	GO='$(GO)' CARGO='$(CARGO)' sh daemon/packaging/released.sh $(RELEASED_COMMIT) '$@'

test-vm: deb
	@$(call need,qemu-system-x86_64,apt install qemu-system-x86)
	@$(call need,mmdebstrap,apt install mmdebstrap)
	@$(call need,genext2fs,apt install genext2fs)
	CACHE='$(CACHE)' nice -n 19 sh daemon/packaging/vm/run.sh dist/warmpath_*.deb bin/warmpath-bench
