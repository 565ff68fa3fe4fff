#!/bin/bash
# Runs as root inside the virtual machine: an operator's week with the package, under the real systemd.
[ -e /mnt/warmpath.deb ] || { echo "this script is for the guest of make test-vm" >&2; exit 1; }
set -Eeuo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
trap 'echo "guest: FAILED at line $LINENO: $BASH_COMMAND"; journalctl -u warmpath -n 60 -o cat --no-pager; exit 1' ERR

config=/etc/warmpath/warmpath.yaml
first=http://127.0.0.1:8000
second=http://127.0.0.1:8001

step() { echo "guest: $* ($SECONDS s)"; }
show() { systemctl show --value --property "$1" warmpath; }
metric() { curl -sSf http://127.0.0.1:9190/metrics | sed -n "s/^$1 //p"; }
# says TEXT COMMAND...: the command's output has the text.
says() { [[ $("${@:2}" 2>&1) == *"$1"* ]]; }
fails() { ! "$@"; }
await() {
	for _ in $(seq 240); do
		"$@" && return 0
		sleep 0.5
	done
	return 1
}
request=(-sSfN http://127.0.0.1:8080/v1/chat/completions -H 'Content-Type: application/json')
body() { echo '{"model":"demo","stream":true,"max_tokens":'"$1"',"messages":[{"role":"user","content":"hello"}]}'; }
serves() { says '[DONE]' curl "${request[@]}" -d "$(body 8)"; }
steers() {
	local before
	before=$(metric warmpath_fastpath_steered_total)
	serves && [ "$(metric warmpath_fastpath_steered_total)" -gt "$before" ]
}
# open_stream SECONDS starts a stream of that length. Its process is $stream.
open_stream() {
	rm -f /tmp/stream
	curl "${request[@]}" -d "$(body "$(($1 * 2))")" >/tmp/stream &
	stream=$!
	await test -s /tmp/stream
}
# moves COMMAND...: its output changes.
moves() { await differs "$("$@")" "$@"; }
differs() { [ "$1" != "$("${@:2}")" ]; }
replaced() { [[ $(show MainPID) != "$1" && $(show SubState) == running ]]; }

step "Linux $(uname -r), $(systemctl --version | sed -n 1p)"
systemd-run --quiet /mnt/warmpath-bench engine --count 2 --decode-step 500ms

step "install"
dpkg -i /mnt/warmpath.deb >/dev/null
systemctl --quiet is-enabled warmpath
await serves
pid=$(show MainPID)
[ "$(ps -o user= -p "$pid")" = warmpath ]
grep -q '^CapEff:.0000008000001000$' "/proc/$pid/status"
steers
warmpath doctor --config $config --pid "$pid"

step "reload"
printf 'endpoints: [%s, %s]\nkernel_relay: false\nlog: {access_file: /var/log/warmpath/access.log}\n' $first $second >$config
systemctl reload warmpath
await says "$second" warmpath status
serves
await test -s /var/log/warmpath/access.log
echo 'polcy: prefix' >>$config
fails systemctl reload warmpath
serves
[ "$(show MainPID)" = "$pid" ]

step "a successor that cannot start"
says polcy warmpath upgrade
fails dpkg -i /mnt/warmpath.deb >/dev/null
[ "$(show MainPID)" = "$pid" ]
steers

step "upgrade with a stream open, turning on the kernel relay and pinning"
sed -i '/polcy/d; s/kernel_relay: false/kernel_relay: true/' $config
echo 'tokenizer: {cpus: [1]}' >>$config
warmpath drain $second --wait
open_stream 3600
dpkg --configure warmpath >/dev/null
replaced "$pid"
moves wc -c /tmp/stream
steers
says 'threads pinned' warmpath doctor --config $config --pid "$(show MainPID)"
warmpath status
says '1 stream open in other processes' warmpath drain $first
kill "$stream"
warmpath drain $first --wait
warmpath undrain $first
await fails kill -0 "$pid" 2>/dev/null
moves show WatchdogTimestampMonotonic
[ "$(show NRestarts)" = 0 ]
steers
step "the kernel relay has moved $(metric warmpath_fastpath_relayed_bytes_total) bytes"

step "a successor dies while its predecessor lingers"
open_stream 3600
warmpath upgrade
pid=$(show MainPID)
kill -KILL "$pid"
await replaced "$pid"
says "code=killed, status=9/KILL" journalctl -u warmpath -o cat
await steers
says "\"$second\"" cat /var/lib/warmpath/state.json
says drained warmpath status

step "the watchdog replaces a frozen daemon"
pid=$(show MainPID)
kill -STOP "$pid"
await replaced "$pid"
says "Watchdog timeout" journalctl -u warmpath -o cat
await serves

step "stop with a stream open, then purge"
open_stream 10
systemctl stop warmpath
wait "$stream"
grep -qF '[DONE]' /tmp/stream
[ "$(show Result)" = success ]
dpkg --purge warmpath >/dev/null
[[ ! -e /usr/bin/warmpath && ! -e /etc/warmpath && ! -e /var/lib/warmpath ]]

step "every check passed"
