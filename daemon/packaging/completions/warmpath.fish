# fish completion for warmpath. Commands and flags come from the program's own help.

function __warmpath_flags
    set -l words (commandline -opc)
    set -l command $words[2]
    test "$command" = assets; and set command $words[2..3]
    $words[1] $command --help 2>/dev/null | string replace -rf '^  (--[a-z-]+).*' '$1'
end

function __warmpath_after
    contains -- (commandline -opc)[-1] $argv
end

function __warmpath_hosts
    timeout 2 warmpath status --json 2>/dev/null | string replace -rf '^ *"url": "https?://([A-Za-z0-9._-]+)[:/"].*' '$1'
end

complete -c warmpath -f -n '__warmpath_after warmpath help' -a '(warmpath help | string replace -rf "^  ([a-z-]+) +" "\$1"\t)'
complete -c warmpath -n 'not __fish_use_subcommand; and string match -q -- "-*" (commandline -ct)' -a '(__warmpath_flags)'
complete -c warmpath -f -n '__warmpath_after --fast-path' -a 'auto on off'
complete -c warmpath -f -n '__warmpath_after --policy' -a 'prefix round-robin least-load'
complete -c warmpath -f -n '__warmpath_after assets' -a 'seal verify list'
complete -c warmpath -f -n '__warmpath_after drain undrain' -a '(__warmpath_hosts)'
