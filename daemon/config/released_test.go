package config

import (
	"encoding/json"
	"reflect"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"
)

// releasedDefaults is what an empty file meant to release c948fc8. Later keys keep their present defaults.
func releasedDefaults() *Config {
	c := defaults()
	c.Listen, c.Admin.Listen = "127.0.0.1:8080", "127.0.0.1:9190"
	c.Workers, c.FastPath, c.Policy, c.ShutdownGrace = min(runtime.NumCPU(), 8), "auto", "prefix", 5*time.Minute
	c.Log.Level, c.Log.Format = "info", "text"
	c.Probes.Interval, c.Probes.Timeout, c.Probes.Failures = time.Second, 5*time.Second, 3
	c.Probes.ModelsInterval, c.Probes.MetricsInterval = 5*time.Second, 500*time.Millisecond
	return c
}

// Each of that release's example files is compared whole with what it meant there.
func TestReleasedExamplesKeepTheirMeaning(t *testing.T) {
	dir := exampleFolder(t)
	example := func(name string) string { return readDoc(t, "testdata/c948fc8/"+name) }
	f := func(name, text string, set func(*Config)) {
		t.Helper()
		got, want := mustLoad(t, dir, text), releasedDefaults()
		set(want)
		if !reflect.DeepEqual(got, want) {
			gotJSON, _ := json.Marshal(got)
			wantJSON, _ := json.Marshal(want)
			t.Errorf("%s\n got %s\nwant %s", name, gotJSON, wantJSON)
		}
	}
	in := func(name string) Path { return Path(dir + "/" + name) }
	secret := func(file, value string) Secret { return Secret{File: in(file), values: &[]string{value}} }

	f("single-node", example("single-node.yaml"), func(c *Config) {
		c.Endpoints = []Endpoint{
			{"http://127.0.0.1:8000", EndpointOptions{KVEvents: &KVEvents{Connect: "tcp://*:5557", Replay: "tcp://*:5558"}}},
			{"http://127.0.0.1:8001", EndpointOptions{KVEvents: &KVEvents{Connect: "tcp://*:5567", Replay: "tcp://*:5568"}}},
		}
		c.Models = map[string]Model{"Qwen/Qwen3-32B": {Tokenizer: "/srv/models/Qwen3-32B"}}
		c.Tokenizer.CPUs = []int{0}
	})
	f("fleet", example("fleet.yaml"), func(c *Config) {
		c.Listen = "0.0.0.0:8080"
		c.EndpointDefaults.MaxRequests = 128
		c.Endpoints = []Endpoint{
			{"http://gpu1.example.internal:8000", EndpointOptions{Pool: []string{"short"}, MaxRequests: 128}},
			{"http://gpu2.example.internal:8000", EndpointOptions{Pool: []string{"short"}, MaxRequests: 128}},
			{"http://gpu3.example.internal:8000", EndpointOptions{Pool: []string{"long"}, MaxRequests: 16}},
			{"http://gpu4.example.internal:8000", EndpointOptions{Pool: []string{"short", "long"}, MaxRequests: 128}},
			{"http://gpu5.example.internal:8000", EndpointOptions{
				MaxRequests: 128, Routes: map[string]Route{"chat": {Serves: false, Reason: "this is an embedding model"}},
			}},
		}
		c.Aliases = map[string]Alias{"assistant": {"chat-v1": 9, "chat-v2": 1}}
		c.Tokenizer.AssetRoots = []Path{"/srv/warmpath/assets"}
		c.Rules = []Rule{
			{Name: "no-long-batch-jobs", Headers: map[string]string{"X-Team": "batch"}, MinTokens: 65537, Reject: "batch jobs are limited to 65,536 tokens"},
			{Name: "short", Models: []string{"chat-v1", "chat-v2"}, MaxTokens: 16384, Pool: "short"},
			{Name: "long", Models: []string{"chat-v1", "chat-v2"}, Pool: "long"},
		}
		c.Pools = map[string]Pool{"long": {MaxRequests: 24}}
		c.Queue = Queue{Size: 512, Timeout: 20 * time.Second}
		c.Clients = Clients{TenantHeader: "X-Team", SessionHeader: "X-Session-Id"}
		c.Timeouts.Heartbeat = 15 * time.Second
	})
	f("secure", example("secure.yaml"), func(c *Config) {
		c.Listen, c.TLS = "0.0.0.0:8443", &ServerTLS{CertFile: in("tls/server.crt"), KeyFile: in("tls/server.key")}
		c.Admin = Admin{Listen: "0.0.0.0:9190", Token: &Secret{Credential: "admin-token", values: &[]string{"a"}}, TLS: c.TLS}
		c.Clients = Clients{
			APIKeys: []ClientKeys{
				{Secret: secret("keys/product", "b"), Tenant: "product", Priority: "high"},
				{Secret: secret("keys/research", "c"), Tenant: "research", Priority: "low"},
			},
			CORSOrigins: []string{"https://chat.example.com"}, HideRouting: true,
		}
		c.EndpointDefaults = EndpointOptions{APIKey: new(secret("keys/engines", "d")), TLS: &ClientTLS{CAFile: in("tls/engines-ca.crt")}}
		c.Endpoints = []Endpoint{{"https://gpu1.example.internal:8000", c.EndpointDefaults}, {"https://gpu2.example.internal:8000", c.EndpointDefaults}}
	})
	f("prefill-decode", example("prefill-decode.yaml"), func(c *Config) {
		c.Endpoints = []Endpoint{
			{"http://prefill1.example.internal:8000", EndpointOptions{Role: "prefill"}},
			{"http://prefill2.example.internal:8000", EndpointOptions{Role: "prefill"}},
			{"http://decode1.example.internal:8000", EndpointOptions{Role: "decode"}},
			{"http://decode2.example.internal:8000", EndpointOptions{Role: "decode"}},
			{"http://prefill3.example.internal:30000", EndpointOptions{Role: "prefill", BootstrapPort: 9000}},
			{"http://decode3.example.internal:30000", EndpointOptions{Role: "decode"}},
		}
	})
	f("cluster", example("cluster.yaml"), func(c *Config) {
		c.Listen = "0.0.0.0:8080"
		c.Discovery.Etcd = &Etcd{
			Endpoints: []string{"http://etcd1.example.internal:2379", "http://etcd2.example.internal:2379", "http://etcd3.example.internal:2379"},
			Register:  []Registration{{URL: "http://gpu1.example.internal:8000"}},
		}
		c.EndpointDefaults.KVEvents = &KVEvents{Connect: "tcp://*:5557"}
		c.Tokenizer.AssetRoots = []Path{"/srv/warmpath/assets"}
		c.Log.Format, c.Log.AccessFile = "json", "/var/log/warmpath/access.log"
	})

	packaged := example("warmpath.yaml")
	f("packaged", packaged, func(c *Config) { c.Endpoints = []Endpoint{{URL: "http://127.0.0.1:8000"}} })
	uncommented := regexp.MustCompile(`(?m)^#(\w|(?:  )+\S)`).ReplaceAllString(packaged, "$1")
	local := strings.NewReplacer("/etc/warmpath/engine-key", "keys/engines", "/etc/warmpath/", "")
	f("packaged, with every setting on", local.Replace(uncommented), func(c *Config) {
		key := new(secret("keys/engines", "d"))
		c.EndpointDefaults.APIKey = key
		c.Endpoints = []Endpoint{
			{"http://127.0.0.1:8000", EndpointOptions{APIKey: key}},
			{"http://gpu2.example.internal:8000", EndpointOptions{APIKey: key, Pool: []string{"long-context"}}},
		}
		c.Admin.Token = new(secret("admin-token", "a"))
		c.Models = map[string]Model{"my-model": {Tokenizer: "/srv/models/my-model"}}
		c.Tokenizer.CPUs = []int{0}
		c.Discovery = Discovery{
			Files: []DiscoveryFile{{Path: in("engines.list")}},
			DNS:   []DiscoveryDNS{{Name: "engines.example.internal", Port: 8000}},
			Etcd:  &Etcd{Endpoints: []string{"http://etcd1.example.internal:2379"}, Register: []Registration{{URL: "http://gpu1.example.internal:8000"}}},
		}
		c.Log.AccessFile = "/var/log/warmpath/access.log"
	})
}
