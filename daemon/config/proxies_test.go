package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestTrustedProxies(t *testing.T) {
	dir := t.TempDir()
	const list, want = `trusted_proxies: [10.1.2.3/8, 192.0.2.7, "::1", "::ffff:198.51.100.0/120"]`, "[10.0.0.0/8 192.0.2.7/32 ::1/128 198.51.100.0/24]"
	c := mustLoad(t, dir, "clients: {"+list+"}")
	if got := fmt.Sprint(c.RouterSettings().TrustedProxies); got != want || c.ProxySenders() != nil {
		t.Errorf("got %s, and PROXY headers from %v", got, c.ProxySenders())
	}
	if got := fmt.Sprint(mustLoad(t, dir, "clients: {proxy_protocol: true, "+list+"}").ProxySenders()); got != want {
		t.Errorf("PROXY headers are taken from %s", got)
	}
	if c := mustLoad(t, dir, "clients: {trusted_proxies: 0.0.0.0/0}"); len(c.warnings) != 1 {
		t.Errorf("trusting everyone gave the warnings %v", c.warnings)
	}
	for text, cause := range map[string]string{
		"clients: {trusted_proxies: [lb.example.com]}": "not an address or a network",
		"clients: {trusted_proxies: [10.0.0.0/33]}":    "not an address or a network",
		"clients: {proxy_protocol: true}":              "clients.trusted_proxies",
	} {
		if _, err := loadIn(t, dir, text); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want %q", text, err, cause)
		}
	}
}
