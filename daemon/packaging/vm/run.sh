#!/bin/sh
# Usage: run.sh PACKAGE WARMPATH-BENCH. Runs guest.sh in a virtual machine that has no network.
# ACCEL=kvm is much faster than the default, software emulation.
set -eu
PATH=$PATH:/usr/sbin:/sbin
here=$(dirname "$0")
image=$CACHE/vm-$(sha256sum <"$here/image.sh" | cut -c 1-12)
[ -d "$image" ] || sh "$here/image.sh" "$image"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/payload"
cp "$1" "$work/payload/warmpath.deb"
cp "$2" "$here/guest.sh" "$work/payload"
mke2fs -q -t ext2 -d "$work/payload" "$work/payload.img" 300M >/dev/null

# The timer check and the usual start timeout fail an emulated guest on a busy host.
timeout --foreground 1h qemu-system-x86_64 -accel "${ACCEL:-tcg}" -cpu max -smp 2 -m 1024 -nic none -display none -monitor none -serial stdio -no-reboot \
	-kernel "$image/vmlinuz" -initrd "$image/initrd.img" -append 'root=/dev/vda rw console=ttyS0 quiet panic=-1 no_timer_check systemd.default_timeout_start_sec=10min systemd.show_status=0' \
	-drive "file=$image/root.img,format=raw,if=virtio,snapshot=on" \
	-drive "file=$work/payload.img,format=raw,if=virtio,readonly=on" </dev/null | tee "$work/console"
grep -q '^guest: every check passed' "$work/console"
