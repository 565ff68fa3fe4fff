package kube

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"testing"
)

const (
	ready   = `"conditions":[{"type":"Initialized","status":"False"},{"type":"Ready","status":"True"}]`
	unready = `"conditions":[{"type":"ContainersReady","status":"True"},{"type":"Ready","status":"Unknown"}]`
	deleted = `"deletionTimestamp":"2026-01-01T00:00:00Z"`
)

func podJSON(metadata, status string) string {
	return fmt.Sprintf(`{"metadata":{%s},"status":{%s}}`, metadata, status)
}

func describe(engines []Engine) string {
	var words []string
	for _, e := range engines {
		words = append(words, e.Address.String())
		if e.Terminating {
			words = append(words, "terminating")
		}
	}
	return strings.Join(words, " ")
}

func TestWhichPodsAreEngines(t *testing.T) {
	const ip = `"podIP":"127.0.0.1",`
	active := func(ports string) string { return fmt.Sprintf(`"annotations":{%q:%q}`, activePortsAnnotation, ports) }
	f := func(want string, texts ...string) {
		t.Helper()
		pods := map[string]pod{}
		for i, text := range texts {
			var p pod
			if err := json.Unmarshal([]byte(text), &p); err != nil {
				t.Fatal(err)
			}
			pods[strconv.Itoa(i)] = p
		}
		if got := describe(engines(pods, []uint16{81, 80, 0})); got != want {
			t.Errorf("%s gave %q, not %q", texts, got, want)
		}
	}
	f("127.0.0.1:80 127.0.0.1:81", podJSON("", ip+ready))
	f("[::1]:80 [::1]:81", podJSON("", `"podIP":"::1",`+ready))
	f("", podJSON("", ip+unready), podJSON("", ready), podJSON("", `"podIP":"localhost/x",`+ready), podJSON("", ""))
	f("127.0.0.1:80 terminating 127.0.0.1:81 terminating", podJSON(deleted, ip+unready))
	f("", podJSON(deleted, ip+`"phase":"Succeeded"`), podJSON("", ip+`"phase":"Failed",`+ready))
	// A pod on the node's network, and its successor.
	f("127.0.0.1:80 127.0.0.1:81", podJSON(deleted, ip+ready), podJSON("", ip+ready), podJSON(deleted, ip+ready))
	f("127.0.0.1:81", podJSON(active("x, 81 ,8,800"), ip+ready))
	f("", podJSON(active(""), ip+ready))
}

func TestUnusablePoolsSayWhy(t *testing.T) {
	const selector, port = `"selector":{"matchLabels":{"b":"2","a":"1"}}`, `"targetPorts":[{"number":80}]`
	for spec, want := range map[string]string{
		selector + "," + port + `,"appProtocol":"http"`:              "",
		selector + "," + port + `,"appProtocol":"kubernetes.io/h2c"`: "probed over HTTP/1.1",
		selector: "has 0 targetPorts",
		selector + `,"targetPorts":[{},{},{},{},{},{},{},{},{}]`: "has 9 targetPorts",
		port: "has no selector",
		port + `,"selector":{"matchLabels":{"a":"1,b"}}`: "malformed selector",
	} {
		var p pool
		err := json.Unmarshal([]byte(`{"spec":{`+spec+`}}`), &p)
		if err != nil || !strings.Contains(p.problem, want) || want == "" && p != (pool{selector: "a=1,b=2", ports: [8]uint16{80}}) {
			t.Errorf("%s gave %+v, %v", spec, p, err)
		}
	}
}

func FuzzWatchEvent(f *testing.F) {
	f.Add(`{"type":"ADDED","object":` + podJSON(deleted, `"podIP":"127.0.0.1",`+ready) + `}`)
	f.Add(`{"type":"MODIFIED","object":{"spec":{"selector":{"matchLabels":{"a":"b"}},"targetPorts":[{"number":80}]}}}`)
	f.Add(`{"type":"ERROR","object":{"code":500,"message":"a\nb"}}`)
	f.Fuzz(func(t *testing.T, line string) {
		pods, pools := map[string]pod{}, map[string]pool{}
		changed, err := apply(pods, []byte(line))
		if changed != (len(pods) == 1) || err != nil && (changed || strings.ContainsAny(err.Error(), "\n\x1b")) {
			t.Fatalf("%v, changed %t, %q", pods, changed, err)
		}
		_, _ = apply(pools, []byte(line))
		for _, p := range pools {
			if p.problem == "" && p.selector == "" {
				t.Fatalf("%+v would select every pod", p)
			}
		}
	})
}
