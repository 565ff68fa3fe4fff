# The one black-box test that needs an outside program.

.PHONY: test-nginx
test-nginx: toolchain native
	@$(call need,nginx,apt install nginx-light)
	$(GO) test -race -tags ops -run Nginx ./daemon/e2e
