# The static library that package native and github.com/daulet/tokenizers link.

CARGO ?= cargo
NATIVE_BUILD = GO='$(GO)' CARGO='$(CARGO)' CACHE='$(CACHE)' sh tokenpool/native/build.sh

.PHONY: rust-toolchain native-name lint-rust

rust-toolchain: toolchain
	@$(call need,$(CARGO),install Rust 1.88 or later from https://rustup.rs)
	@$(call need,flock,install util-linux)

native-name: rust-toolchain
	@$(NATIVE_BUILD) name

native: rust-toolchain
	@$(NATIVE_BUILD) library

lint: lint-rust

lint-rust: rust-toolchain
	@$(call need,rustfmt,run rustup component add rustfmt)
	@$(call need,cargo-clippy,run rustup component add clippy)
	cd tokenpool/native && $(CARGO) fmt --all --check
	@$(NATIVE_BUILD) clippy
