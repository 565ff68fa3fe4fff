package config

import (
	"strings"
	"testing"
)

func TestPickerRefusesWhatItCannotHonour(t *testing.T) {
	const picker, alone = "picker: {listen: 127.0.0.1:9002}\n", "listen: off\npicker: {listen: 127.0.0.1:9002}\n"
	for text, want := range map[string]string{
		picker + "endpoints: [10.0.0.1:8000, 'https://[::1]/below']":         "",
		picker + "retries: {attempts: 5}\ntimeouts: {heartbeat: 5s}":         "",
		alone + "retries: {attempts: 1}":                                     "",
		"picker: {listen: ':0', health_listen: ':0', objectives: {a: high}}": "",
		"listen: off":                                                          "listen: is off and so is the picker",
		"picker: {health_listen: ':9003'}":                                     "picker: has no listen",
		"picker: {listen: 9002}":                                               "picker.listen: 9002 has no host",
		"picker: {listen: 127.0.0.1:8080}":                                     "picker.listen: is the same as listen",
		"picker: {listen: ':9002', health_listen: ':9002'}":                    "picker.health_listen: is the same as picker.listen",
		"picker: {listen: ':9002', objectives: {a: hihg}}":                     `picker.objectives.a: "hihg" is unknown`,
		"picker: {listen: ':9002', plaintext: true, tls: {client_ca_file: a}}": "picker.tls: would be ignored",
		"picker: {listen: ':9002', tls: {cert_file: a}}":                       "picker.tls: cert_file and key_file go together",
		"picker: {listen: ':9002', tls: {client_ca_file: absent}}":             "absent",
		"picker:\n  listen: ':9002'\n  tls:":                                   "picker.tls: is empty",
		"picker: {listen: ':9002', tls: {client_ca_file: ''}}":                 "client_ca_file: is empty",
		picker + "endpoints: [engine:8000]":                                    "endpoints[0]: the picker must give the gateway an IP address",
		picker + "endpoints: ['unix:///run/engine']":                           "endpoints[0]: the picker must give the gateway an IP address",
		picker + "endpoints: [{url: 10.0.0.1:8000, role: prefill}]":            "endpoints[0].role: the picker can't split",
		picker + "endpoint_defaults: {role: decode}":                           "endpoint_defaults.role: the picker can't split",
		picker + "discovery: {dns: [{name: a, port: 1, role: decode}]}":        "discovery.dns[0].role: the picker can't split",
		alone + "kernel_relay: true":                                           "kernel_relay: needs the proxy",
		alone + "retries: {statuses: [503]}":                                   "retries: needs the proxy",
		alone + "streams: {resume: true}":                                      "streams.resume: needs the proxy",
		alone + "timeouts: {heartbeat: 5s}":                                    "timeouts.heartbeat: needs the proxy",
	} {
		_, err := loadIn(t, t.TempDir(), text)
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s\ngave %v, want %q", text, err, want)
		}
	}
}

func TestPickersListenersAreFixed(t *testing.T) {
	dir := t.TempDir()
	running := mustLoad(t, dir, "picker: {listen: ':9002'}")
	for text, want := range map[string]string{
		"picker: {listen: ':9002', objectives: {a: low}}": "",
		"# no picker": "picker.listen",
		"picker: {listen: ':9002', health_listen: ':9003'}": "picker.health_listen",
		"picker: {listen: ':9002', plaintext: true}":        "picker.plaintext",
	} {
		err := running.CheckReload(mustLoad(t, dir, text))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", text, err, want)
		}
	}
}
