#!/bin/sh
# Usage: released.sh COMMIT OUTPUT. Builds warmpath as it was at a commit of this repository.
# Run by packaging.mk, which sets GO and CARGO.
set -eu
commit=$1 output=$2

if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
	if [ "$(git rev-parse --is-shallow-repository 2>/dev/null)" = true ]; then
		echo "This clone is shallow, and lacks commit $commit: run git fetch --unshallow" >&2
	else
		echo "Commit $commit is not here: this needs a git clone with the project's history" >&2
	fi
	exit 1
fi

mkdir -p "$(dirname "$output")"
work=$(mktemp -d "$output.XXXXXX")
trap 'rm -rf "$work"' EXIT
git archive -o "$work/source.tar" "$commit"
(
	cd "$work"
	tar -xf source.tar
	# The upgrade tests don't need a fast tokenizer. No other build may find this one, so it has its own cache.
	CACHE=$work/cache CARGO_PROFILE_RELEASE_OPT_LEVEL=0 sh tokenpool/native/build.sh library
	"$GO" build -buildvcs=false -pgo=off -ldflags "-s -w -X main.version=$commit" -o warmpath ./daemon/cmd/warmpath
)
mv "$work/warmpath" "$output"
