package config

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestWhereSpansGo(t *testing.T) {
	dir := t.TempDir()
	// complaint is part of the error or the warnings, and env holds NAME=VALUE without the prefix.
	f := func(yaml, want, complaint string, env ...string) {
		t.Helper()
		c, err := Source{File: write(t, dir, "c.yaml", "tracing: {"+yaml+"}"), Getenv: func(name string) string {
			i := slices.IndexFunc(env, func(pair string) bool { return strings.HasPrefix("OTEL_"+pair, name+"=") })
			if i < 0 {
				return ""
			}
			_, value, _ := strings.Cut(env[i], "=")
			return value
		}}.Load()
		got, said := "error", fmt.Sprint(err)
		if err == nil {
			got, said = c.TracingSettings().URL, strings.Trim(fmt.Sprint(c.warnings), "[]")
		}
		if got != want || !strings.Contains(said, complaint) || complaint == "" && said != "" || strings.Contains(said, "hunter2") {
			t.Errorf("{%s} with %v: got %q and %q, want %q and %q", yaml, env, got, said, want, complaint)
		}
	}
	const base, whole = "EXPORTER_OTLP_ENDPOINT=http://b:4318/otlp/", "EXPORTER_OTLP_TRACES_ENDPOINT=https://w/spans"
	f("", "", "")
	for _, path := range []string{"", "/", "/v1/traces", "/v1/traces/"} {
		f("endpoint: 'http://c:4318"+path+"'", "http://c:4318/v1/traces", "")
	}
	f("", "http://b:4318/otlp/v1/traces", "", base)
	f("sample_ratio: 0", "https://w/spans", "", base, whole)
	f("endpoint: 'https://c'", "https://c/v1/traces", "", base, whole, "EXPORTER_OTLP_PROTOCOL=grpc")
	f("endpoint: 'https://c'", "", "", "SDK_DISABLED=TRUE")
	f("", "", "", base, "TRACES_EXPORTER=none")
	f("", "", "gRPC", base, "EXPORTER_OTLP_PROTOCOL=grpc")
	f("", "", "such as http://", "EXPORTER_OTLP_ENDPOINT=collector:4317")
	f("sample_ratio: 0.5", "", "does nothing")
	f("endpoint: 'collector:4318'", "error", "such as http://")
	f("endpoint: 'https://me:hunter2@c'", "error", "OTEL_EXPORTER_OTLP_HEADERS")
	f("endpoint: 'https://c', sample_ratio: 10", "error", "0.1")
}
