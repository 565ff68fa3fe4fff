#!/bin/sh
# Usage: install.sh BINARY. Installs under $DESTDIR$PREFIX, and keeps a configuration that is there.
set -eu
binary=$1
here=$(dirname "$0")
: "${PREFIX:=/usr/local}" "${DESTDIR:=}"
PREFIX=${PREFIX%/}
case $PREFIX in
/usr | /usr/local) : "${SYSCONFDIR:=/etc}" ;;
*) : "${SYSCONFDIR:=$PREFIX/etc}" ;;
esac
root=$DESTDIR$PREFIX
umask 022

# A rename, so that an upgrade never starts half of an executable.
install -D -m 755 "$binary" "$root/bin/.warmpath.new"
mv -f "$root/bin/.warmpath.new" "$root/bin/warmpath"

config=$DESTDIR$SYSCONFDIR/warmpath/warmpath.yaml
[ -e "$config" ] || install -D -m 644 "$here/warmpath.yaml" "$config"

mkdir -p "$root/lib/systemd/system"
sed -e "s|@PREFIX@|$PREFIX|g" -e "s|@SYSCONFDIR@|$SYSCONFDIR|g" "$here/warmpath.service.in" >"$root/lib/systemd/system/warmpath.service"
install -D -m 644 "$here/warmpath.sysusers" "$root/lib/sysusers.d/warmpath.conf"

# Debian's zsh looks in a folder of its own under /usr.
zsh=site-functions
[ "$PREFIX" = /usr ] && [ -e /etc/debian_version ] && zsh=vendor-completions
install -D -m 644 "$here/completions/warmpath.bash" "$root/share/bash-completion/completions/warmpath"
install -D -m 644 "$here/completions/warmpath.zsh" "$root/share/zsh/$zsh/_warmpath"
install -D -m 644 "$here/completions/warmpath.fish" "$root/share/fish/vendor_completions.d/warmpath.fish"

install -D -m 644 -t "$root/share/warmpath/monitoring" "$here"/../monitoring/*.yaml "$here"/../monitoring/*.json
mkdir -p "$root/share/doc/warmpath"
cp -R "$here/../../docs/." "$root/share/doc/warmpath"
chmod -R u=rwX,go=rX "$root/share/doc/warmpath"
