// Package oracle compares tokenpool's prompts and ids with those of vLLM and transformers.
// It has only tests, which `make test-tokenizers` runs.
package oracle
