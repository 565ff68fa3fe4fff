package discovery

import (
	"strings"
	"testing"

	"warmpath/daemon/kvevents"
)

func TestALineCarriesKVEvents(t *testing.T) {
	asIs := func(url string) (string, error) { return url, nil }
	const line = "http://a:1 pool=p kv_events=tcp://:5557 kv_replay=tcp://a:5558 kv_topic=kv=1"
	e, err := parseLine(line, asIs)
	if want := (kvevents.Source{Connect: "tcp://:5557", Replay: "tcp://a:5558", Topic: "kv=1"}); err != nil || e.KVEvents != want || e.line() != line {
		t.Errorf("got %+v, %v, and wrote it as %q", e, err, e.line())
	}
	if got := (known{Sources: map[string]answer{"file": {Endpoints: []Endpoint{e}}}}).Format(); got != 2 {
		t.Errorf("it would be stored in format %d", got)
	}
	for options, cause := range map[string]string{
		"kv_events=5557":                          "kv_events",
		"kv_events=":                              "unexpected",
		"kv_replay=tcp://:1":                      "address to connect to",
		"kv_events=tcp://:1 kv_events=tcp://:2":   "unexpected",
		"kv_events=tcp://:1 kv_bind=tcp://*:5557": "kv_bind",
	} {
		if _, err := parseLine("http://a:1 "+options, asIs); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v", options, err)
		}
	}
}
