# bash completion for warmpath. Commands and flags come from the program's own help.

_warmpath() {
	local program=$1 current=$2 previous=$3 command=${COMP_WORDS[1]} words
	if [[ $COMP_CWORD == 1 || $command == help ]]; then
		words=$("$program" help 2>/dev/null | sed -n 's/^  \([a-z][a-z-]*\) .*/\1/p')
	elif [[ $current == -* ]]; then
		local path=("$command")
		[[ $command == assets && $COMP_CWORD -gt 2 ]] && path+=("${COMP_WORDS[2]}")
		words=$("$program" "${path[@]}" --help 2>/dev/null | sed -n 's/^  \(--[a-z-]*\).*/\1/p')
	elif [[ $previous == --fast-path ]]; then
		words='auto on off'
	elif [[ $previous == --policy ]]; then
		words='prefix round-robin least-load'
	elif [[ $previous == assets ]]; then
		words='seal verify list'
	elif [[ $previous == drain || $previous == undrain ]]; then
		# compgen expands its words, so only plain host names may reach it.
		words=$(timeout 2 "$program" status --json 2>/dev/null | sed -n 's|^ *"url": "https\?://\([A-Za-z0-9._-]*\)[:/"].*|\1|p')
	fi
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}

complete -o default -F _warmpath warmpath
