# shellcheck shell=bash
# The daemon behind a stock nginx, then a seeded minute under faults.
apt_need nginx-light
make test-nginx
make soak SOAK_DURATION=1m SOAK_SEED=1
