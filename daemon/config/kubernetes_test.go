package config

import (
	"slices"
	"strings"
	"testing"

	"warmpath/daemon/discovery"
	"warmpath/daemon/discovery/kube"
	"warmpath/daemon/kvevents"
)

func TestKubernetesEntries(t *testing.T) {
	dir := t.TempDir()
	c := mustLoad(t, dir, `
discovery:
  kubernetes:
    - {inference_pool: chat, namespace: team, kubeconfig: kube.conf, kv_events: "tcp://:5557", ranks: 2, pool: long}
    - {selector: "app=vllm,tier!=test", port: 8000, role: decode, scheme: https}
    - {selector: {version: 1.10, app: vllm}, port: 8000}
rules: [{min_tokens: 9000, pool: long}]
`)
	want := []discovery.Kubernetes{
		{
			Query:    kube.Query{InferencePool: "chat", Namespace: "team", Kubeconfig: dir + "/kube.conf"},
			KVEvents: kvevents.Source{Connect: "tcp://:5557"}, Ranks: 2, Pool: "long",
		},
		{Query: kube.Query{Selector: "app=vllm,tier!=test", Port: 8000}, Role: "decode", Scheme: "https"},
		{Query: kube.Query{Selector: "app=vllm,version=1.10", Port: 8000}},
	}
	if got := c.Discovery.Sources().Kubernetes; !slices.Equal(got, want) || c.Discovery.Empty() {
		t.Errorf("got %#v", got)
	}
}

func TestKubernetesMistakesAreNamed(t *testing.T) {
	for entries, want := range map[string]string{
		`{namespace: team}`:                                  "set either inference_pool, or selector with port",
		`{selector: {}, port: 80}`:                           "set either",
		`{inference_pool: p, selector: a=b}`:                 "set either",
		`{inference_pool: p, port: 80}`:                      "remove port",
		`{inference_pool: team/p}`:                           "the namespace has a key of its own",
		`{inference_pool: p, namespace: "../x"}`:             "is not one namespace's name",
		`{selector: a=b}`:                                    "set port",
		`{selector: a=b, port: 65536}`:                       "from 1 to 65535",
		`{selector: "a=b c=d", port: 80}`:                    "is not a label selector",
		`{selector: {a: "b,c"}, port: 80}`:                   `"b,c"`,
		`{selector: {matchLabels: {a: b}}, port: 80}`:        "selector.matchLabels: want one value",
		`{inference_pool: p, ranks: 257}`:                    "ranks",
		`{inference_pool: p, scheme: grpc}`:                  `scheme "grpc"`,
		`{inference_pool: p, kv_events: "tcp://engine:557"}`: "the same for every pod",
		`{inference_pool: p}, {inference_pool: p, pool: b}`:  "already discovery.kubernetes[0]",
	} {
		if _, err := loadIn(t, t.TempDir(), "discovery: {kubernetes: ["+entries+"]}"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: want %q, got %v", entries, want, err)
		}
	}
}
