# shellcheck shell=bash
# The daemon behind a stock nginx and HAProxy, then a seeded minute under faults, and another of faults in a leader.
apt_need nginx-light haproxy etcd-server iproute2 nftables
make test-nginx test-haproxy
make soak SOAK_DURATION=1m SOAK_SEED=1
