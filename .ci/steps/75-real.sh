# shellcheck shell=bash
# Real llama.cpp servers, the official clients and curl. `make test-real-vllm` is too slow to gate on.
make test-real-llama
