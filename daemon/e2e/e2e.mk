# The black-box tests that need a proxy in front.

.PHONY: test-nginx test-haproxy
test-nginx: toolchain native
	@$(call need,nginx,apt install nginx-light)
	$(GO) test -race -tags ops -run Nginx ./daemon/e2e

test-haproxy: toolchain native
	@$(call need,haproxy,apt install haproxy)
	$(GO) test -race -tags ops -run HAProxy ./daemon/e2e
