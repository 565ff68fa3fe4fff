package main

import (
	"strings"
	"testing"

	"warmpath/daemon/admin/api"
)

func TestStatusSaysWhoLeadsAndWhyNot(t *testing.T) {
	admin := scriptedAdmin(t, api.Status{Peers: &api.Peers{
		Address: "gpu1:9191", PlacedWithoutLeader: 17, Error: "etcd does not answer",
		Elections: []api.Election{
			{Models: []string{"a", "b"}, Leader: "gpu1:9191", Leading: true},
			{Models: []string{"c"}, WithoutLeader: "no_leader"},
			{Models: []string{"d"}, Leader: "gpu2:9191\x1b[2J", Deputy: "gpu3:9191", WithoutLeader: "unreachable", DeputyStandsIn: true, Error: "refused\nforged"},
		},
	}})
	got := runCommand(t, "", "status", admin).stdout
	for _, want := range []string{
		"a,b gpu1:9191 - leading", "c - - placing alone: no leader has been elected", "gpu3:9191 the deputy stands in: the leader can't be reached (refused",
		"without one 17", "last known leaders (etcd does not answer)",
	} {
		if !strings.Contains(strings.Join(strings.Fields(got), " "), want) || strings.Contains(got, "\x1b") || strings.Contains(got, "\nforged") {
			t.Errorf("want %q, and a peer's words as text, in:\n%s", want, got)
		}
	}
}

func TestAFlagGivesTheAddressThatPeersDial(t *testing.T) {
	file := configFile(t, "discovery: {etcd: {endpoints: ['http://127.0.0.1:1']}}\npeers: {listen: '127.0.0.1:9191', advertise: '0.0.0.0:9191'}")
	expectOutput(t, runCommand(t, "", "check", "--no-probe", "--config", file), exitFailure)
	expectOutput(t, runCommand(t, "", "check", "--no-probe", "--config", file, "--peers-advertise", "[127.0.0.2]:9191"), exitOK)
}
