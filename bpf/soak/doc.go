// Package soak tests the kernel relay through the real daemon, on a lossy network of its own.
// `make test-relay` runs it.
package soak
