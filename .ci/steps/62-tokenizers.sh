# shellcheck shell=bash
make test-tokenizers
