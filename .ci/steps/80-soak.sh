# shellcheck shell=bash
# The daemon behind a stock nginx, then a seeded minute under faults, and another of faults in a leader.
apt_need nginx-light etcd-server iproute2 nftables
make test-nginx
make soak SOAK_DURATION=1m SOAK_SEED=1
