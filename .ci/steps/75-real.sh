# shellcheck shell=bash
# Real llama.cpp servers, the official clients and curl. The tests that wait for a server to
# freeze or sleep are too slow to gate on, and so is `make test-real-vllm`.
make test-real-llama REAL_LLAMA_TESTS='^Test(LlamaCpp(Conversations|UsersSpread.*)?|Clients.*)$$'
