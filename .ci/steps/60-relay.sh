# shellcheck shell=bash
make test-relay RELAY_RESPONSES=5000
