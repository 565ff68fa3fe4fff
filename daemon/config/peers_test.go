package config

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

const withEtcd = "discovery: {etcd: {endpoints: ['http://a:2379']}}\n"

func TestPeersMistakesAreNamed(t *testing.T) {
	dir := exampleFolder(t)
	write(t, dir, "empty", "# none\n")
	const files = "cert_file: tls/server.crt, key_file: tls/server.key"
	for text, want := range map[string]string{
		"peers: {listen: '127.0.0.1:9191'}":                                               "needs discovery.etcd",
		withEtcd + "peers: {listen: '0.0.0.0:9191'}":                                      "must authenticate",
		withEtcd + "peers: {listen: ':9191'}":                                             "must authenticate",
		withEtcd + "peers: {listen: 9191}":                                                "127.0.0.1:9191",
		withEtcd + "peers: {listen: '127.0.0.1:9190'}":                                    "a port of its own",
		withEtcd + "peers: {listen: '[::1]:9002'}\npicker: {listen: '[::1]:9002'}":        "a port of its own",
		withEtcd + "peers: {token: {file: peers-token}}":                                  "has no listen",
		withEtcd + "peers: {listen: ':9191', token: sesame}":                              "{file: PATH}",
		withEtcd + "peers: {listen: ':9191', token: {file: empty}}":                       "holds no key",
		withEtcd + "peers: {listen: '127.0.0.1:9191', token: }":                           "would turn it off",
		withEtcd + "peers: {listen: ':9191', tls: {" + files + "}}":                       "ca_file",
		withEtcd + "peers: {listen: ':9191', tls: {" + files + ", ca_file: admin-token}}": "no PEM certificate",
		withEtcd + "peers: {listen: '127.0.0.1:9191', advertise: '0.0.0.0:9191'}":         "can't be dialled",
		withEtcd + "peers: {listen: '127.0.0.1:9191', budget: 1ms}":                       "outside 5ms to 1s",
	} {
		if _, err := loadIn(t, dir, text); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s\n got %v\nwant %s", text, err, want)
		}
	}
}

func TestAReloadChangesOnlyThePeersCredentials(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "old", "old")
	write(t, dir, "both", "\ufeff# in rotation\r\nnew\r\nold\r\n")
	const text = withEtcd + "peers: {listen: ':9191', token: {file: old}}"
	running, next := mustLoad(t, dir, text), mustLoad(t, dir, strings.Replace(text, "old", "both", 1))
	if err := running.CheckReload(next); err != nil || !slices.Equal(next.Peers.Credentials().Tokens, []string{"new", "old"}) {
		t.Errorf("got %v and %q", err, next.Peers.Credentials().Tokens)
	}
	for want, changed := range map[string]string{
		"peers.listen":          "policy: prefix",
		"peers.budget":          strings.Replace(text, "token:", "budget: 1s, token:", 1),
		"discovery.etcd.prefix": strings.Replace(text, "endpoints:", "prefix: /other, endpoints:", 1),
	} {
		if err := running.CheckReload(mustLoad(t, dir, changed)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want a refusal of %s", err, want)
		}
	}
}
