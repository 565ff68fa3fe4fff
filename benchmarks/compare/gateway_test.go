package compare

import (
	"regexp"
	"strings"
	"testing"

	"warmpath/daemon/packaging/envoy"
)

func TestGatewayRatiosAreTakenWithinRounds(t *testing.T) {
	result := func(peer string, micros ...float64) GatewayResult {
		r := GatewayResult{Peer: peer}
		for _, m := range micros {
			r.Rounds = append(r.Rounds, GatewayRound{PickerCPUMicros: m})
		}
		return r
	}
	// The ratio of the medians would be 0.4.
	c := GatewayCase{Results: []GatewayResult{result(envoyAlone, 0, 0, 0), result(warmpath, 100, 400, 500), result(llmd, 500, 2000, 1000)}}
	var text strings.Builder
	c.print(&text)
	if !regexp.MustCompile(`\nwarmpath +400 \S+ +0\.20* \S+0\.5`).MatchString(text.String()) {
		t.Error(text.String())
	}
}

func TestEnvoyAloneIsTheShippedConfigurationWithoutAPicker(t *testing.T) {
	s := site{endpoints: []string{"127.0.0.1:1001", "127.0.0.1:1002"}}
	config, err := (&envoy.Options{Pickers: s.endpoints[:1], Edit: s.withoutPicker}).Config()
	if err != nil || strings.Contains(config, "ext_proc") || strings.Contains(config, "ORIGINAL_DST") || !strings.Contains(config, "port_value: 1002") {
		t.Errorf("%v:\n%s", err, config)
	}
}
