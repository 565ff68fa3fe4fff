package main

import (
	"net/netip"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/discovery/kubetest"
)

func TestCheckProbesPodsAndNamesAMissingPool(t *testing.T) {
	s, cluster, labels := engine.StartFor(t, engine.Options{}), kubetest.Simulate(t), kubetest.Labels{"app": "engine"}
	address := netip.MustParseAddrPort(s.Addr)
	cluster.PutPod(kubetest.Pod{Name: "engine", IP: address.Addr().String(), Labels: labels})
	file := configFile(t, "probes: {timeout: 20s}\ndiscovery: {kubernetes: [{inference_pool: chat, kubeconfig: %q}]}", cluster.Kubeconfig)
	expectOutput(t, runCommand(t, "", "check", "--config", file), exitFailure, "kubernetes chat", `fail +discovery +no such InferencePool: chat`)
	cluster.PutPool("chat", labels, int(address.Port()))
	expectOutput(t, runCommand(t, "", "check", "--config", file), exitOK, `ok +discovery +1 endpoints`, s.URL, `ok +health`)
}
