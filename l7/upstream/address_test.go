package upstream

import (
	"strings"
	"testing"
)

func TestParseAddress(t *testing.T) {
	for text, want := range map[string]string{
		" HTTP://Node1:8000/v1/ ": "http://node1:8000",
		"node1:8000":              "http://node1:8000",
		"https://node1/llm/v1":    "https://node1:443/llm",
		"[::1]:08000":             "http://[::1]:8000",
		"unix:/run/e.sock":        "unix:///run/e.sock",
	} {
		a, err := ParseAddress(text)
		if again, _ := ParseAddress(a.String()); err != nil || a.String() != want || again != a {
			t.Errorf("%q is %q, %v; want %q", text, a, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "no host", "node1": "no port", "node1:0": "outside", "grpc://node1:1": "scheme", "unix:e.sock": "absolute",
		"http://u:SECRET@node1": "credentials", "http://node1:1?a": "query", "http://node1:x": "not a URL",
	} {
		if _, err := ParseAddress(text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
