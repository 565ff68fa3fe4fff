# shellcheck shell=bash
# The committed BPF objects must match their sources. The relay's tests build networks with ip and nft.
apt_need clang-14 llvm-14 libbpf-dev iproute2 nftables
make bpf-check
