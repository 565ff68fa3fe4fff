#!/bin/sh
# Usage: deb.sh BINARY VERSION FOLDER. Writes the package into FOLDER, and prints its path.
set -eu
here=$(dirname "$0")
binary=$1 out=$3

# A tag such as v1.2.0 is the version. Other builds sort before any release, and by their commit's time.
case $2 in
v[0-9]* | [0-9]*.[0-9]*) version=${2#v} ;;
*) version=0~$(git -C "$here" log -1 --format=%ct 2>/dev/null || date +%s).$2 ;;
esac
version=$(printf %s "$version" | tr -c 'A-Za-z0-9.~' +)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
umask 022
DESTDIR=$root PREFIX=/usr SYSCONFDIR=/etc sh "$here/install.sh" "$binary"
size=$(du -sk "$root" | cut -f1)

# dpkg-shlibdeps runs only beside a debian/control.
mkdir "$work/debian"
: >"$work/debian/control"
install -D -m 755 -t "$root/DEBIAN" "$here/debian/postinst" "$here/debian/prerm" "$here/debian/postrm"
libraries=$(cd "$work" && dpkg-shlibdeps --warnings=0 -O root/usr/bin/warmpath)
architecture=$(dpkg --print-architecture)

cat >"$root/DEBIAN/control" <<CONTROL
Package: warmpath
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-warmpath} <${DEBEMAIL:-root@localhost}>
Installed-Size: $size
Depends: ${libraries#shlibs:Depends=}, init-system-helpers, procps, systemd (>= 247)
Section: net
Priority: optional
Description: cache-aware load balancer for LLM engines
 Sends each request to the vLLM, SGLang or llama.cpp engine whose KV cache
 holds its prompt, unless load says otherwise.
CONTROL
echo /etc/warmpath/warmpath.yaml >"$root/DEBIAN/conffiles"
(cd "$root" && find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)

mkdir -p "$out"
package=$out/warmpath_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$package" >/dev/null
echo "$package"
