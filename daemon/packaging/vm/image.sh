#!/bin/sh
# Usage: image.sh FOLDER. Builds a minimal Debian of this machine's release, from its mirror unless
# $MIRROR names another. At boot it runs guest.sh from the second disk, then powers off.
set -eu
out=$1
suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
# shellcheck disable=SC2016
: "${MIRROR:=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $suite" | head -n 1)}"
[ -n "$MIRROR" ] || { echo "no Debian mirror is known: use a Debian host, and run apt-get update" >&2; exit 1; }

work=$out.partial
rm -rf "$work"
mkdir -p "$work"
cat >"$work/guest.service" <<'UNIT'
[Service]
Type=oneshot
ExecStartPre=/bin/mount -o ro /dev/vdb /mnt
ExecStart=/bin/bash /mnt/guest.sh
ExecStopPost=/bin/systemctl poweroff --force --force
StandardOutput=file:/dev/ttyS0
UNIT

# shellcheck disable=SC2016
mmdebstrap --variant=essential --include=systemd-sysv,dbus,udev,procps,curl,libstdc++6,linux-image-cloud-amd64 \
	--customize-hook="upload $work/guest.service /etc/systemd/system/guest.service" \
	--customize-hook='ln -s ../guest.service "$1/etc/systemd/system/multi-user.target.wants/"' \
	--customize-hook='ln -s /dev/null "$1/etc/systemd/system/serial-getty@.service"' \
	--customize-hook="download /vmlinuz $work/vmlinuz" \
	--customize-hook="download /initrd.img $work/initrd.img" \
	--format=ext2 "$suite" "$work/root.img" "$MIRROR"
truncate -s +600M "$work/root.img"
resize2fs -f "$work/root.img"
mv "$work" "$out"
