# shellcheck shell=bash
# Rust's linters, and Python for the comparison with vLLM and transformers.
if ! cargo clippy --version >/dev/null 2>&1 || ! cargo fmt --version >/dev/null 2>&1; then
	rustup component add clippy rustfmt
fi
apt_need python3-venv
