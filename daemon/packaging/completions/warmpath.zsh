#compdef warmpath
# zsh completion for warmpath. Commands and flags come from the program's own help.

local program=$words[1] previous=$words[CURRENT-1]
local -a offers subcommand

if [[ $CURRENT == 2 || $words[2] == help ]]; then
	offers=(${(f)"$($program help 2>/dev/null | sed -n 's/^  \([a-z][a-z-]*\)  */\1:/p')"})
	_describe command offers
elif [[ $words[CURRENT] == -* ]]; then
	[[ $words[2] == assets && $CURRENT -gt 3 ]] && subcommand=($words[3])
	compadd -- ${(f)"$($program $words[2] $subcommand --help 2>/dev/null | sed -n 's/^  \(--[a-z-]*\).*/\1/p')"}
else
	case $previous in
	--fast-path) compadd auto on off ;;
	--policy) compadd prefix round-robin least-load ;;
	assets) compadd seal verify list ;;
	drain | undrain) compadd -- ${(f)"$(timeout 2 $program status --json 2>/dev/null | sed -n 's|^ *"url": "https\?://\([A-Za-z0-9._-]*\)[:/"].*|\1|p')"} ;;
	*) _files ;;
	esac
fi
