#!/bin/sh
# Usage: build.sh name|library|clippy. Run by native.mk, which sets GO, CARGO and CACHE.
#
# Libraries are kept in the cache under a digest of their sources, so checkouts that share
# a cache compile each version once.
set -eu

cd "$(dirname "$0")"
mkdir -p "$CACHE/native"
work=$(cd "$CACHE/native" && pwd)
sources=$(find Cargo.toml Cargo.lock binding src -type f | LC_ALL=C sort)

"$GO" mod download github.com/daulet/tokenizers
WARMPATH_BINDING_SOURCE=$("$GO" list -m -f '{{.Dir}}' github.com/daulet/tokenizers)/src/lib.rs
# A system's own PCRE2 would have to be linked too, and installed wherever the program runs.
export WARMPATH_BINDING_SOURCE PCRE2_SYS_STATIC=1

# Cargo judges freshness by path and modification time, which differ between checkouts.
# It therefore builds from one copy, in which only the files that differ are replaced.
run_cargo() {
	for file in $sources; do
		mkdir -p "$work/stage/$(dirname "$file")"
		cmp -s "$file" "$work/stage/$file" || cp "$file" "$work/stage/$file"
	done
	(cd "$work/stage" && CARGO_TARGET_DIR="$work/target" "$CARGO" "$@")
}

lock() {
	exec 9>"$work/lock"
	flock 9
}

if [ "$1" = clippy ]; then
	lock
	run_cargo clippy --release --locked --no-deps -- -D warnings
	exit
fi

digest() {
	# shellcheck disable=SC2086 # the names hold no spaces
	{ uname -m; cat $sources "$WARMPATH_BINDING_SOURCE"; } | sha256sum | cut -c1-20
}

key=$(digest)
library=$work/$key.a

# With its name, Go can compile everything while the library is being built. Only linking needs the file.
mkdir -p lib
ln -sfn "$library" lib/libtokenizers.a
# Go's build cache doesn't look at libraries. The package embeds this file, so a new key relinks.
echo "$key" | cmp -s - lib/made-by-make-native || echo "$key" >lib/made-by-make-native
[ "$1" = library ] || exit 0

if [ ! -f "$library" ]; then
	lock
	if [ ! -f "$library" ]; then
		echo "Building the tokenizer library. The first build takes a few minutes."
		run_cargo build --release --locked
		if [ "$(cd "$work/stage" && digest)" != "$key" ]; then
			echo "The sources changed during the build: run make again." >&2
			exit 1
		fi
		cp "$work/target/release/libwarmpath_native.a" "$library.new"
		# Debug sections of Rust's standard library slow every Go link.
		strip --strip-debug "$library.new" 2>/dev/null || true
		mv "$library.new" "$library"
		find "$work" -maxdepth 1 -name '*.a' -mtime +30 -delete
	fi
fi
