package config

import (
	"cmp"
	"errors"
	"net/url"
	"strings"

	"warmpath/l7/tracing"
)

const tracesPath = "/v1/traces"

// Tracing says where OpenTelemetry spans go.
type Tracing struct {
	Endpoint    string   `yaml:"endpoint"`
	SampleRatio *float64 `yaml:"sample_ratio"`

	// url is where spans are posted, by the file or the environment. It is empty if tracing is off.
	url string
}

// TracingSettings is the tracer's share of the configuration.
func (c *Config) TracingSettings() tracing.Settings {
	return tracing.Settings{URL: c.Tracing.url, SampleRatio: c.Tracing.SampleRatio}
}

// tracing only warns of the environment, which may be meant for other programs.
func (v *validator) tracing(t *Tracing) {
	if t.SampleRatio != nil && *t.SampleRatio > 1 {
		v.addf("tracing.sample_ratio", "%v is over 1; write 0.1 for one request in ten", *t.SampleRatio)
	}
	env := func(name string) string { return strings.TrimSpace(v.getenv(name)) }
	base, whole := env("OTEL_EXPORTER_OTLP_ENDPOINT"), env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
	protocol := cmp.Or(env("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"), env("OTEL_EXPORTER_OTLP_PROTOCOL"))
	exporters := strings.ToLower(cmp.Or(env("OTEL_TRACES_EXPORTER"), "otlp"))
	var err error
	switch {
	case t.Endpoint != "":
		t.url, err = tracesURL(t.Endpoint, true)
		v.check("tracing.endpoint", err)
	case base == "" && whole == "" || !strings.Contains(exporters, "otlp"):
		if t.SampleRatio != nil {
			v.warn("tracing.sample_ratio", "does nothing while tracing is off; set tracing.endpoint")
		}
	case strings.EqualFold(protocol, "grpc"):
		v.warn("tracing", "is off, because the OTEL_ variables ask for gRPC; set tracing.endpoint to the collector's HTTP port, usually 4318")
	default:
		if t.url, err = tracesURL(cmp.Or(whole, base), whole == ""); err != nil {
			v.warn("tracing", "is off, because the endpoint in the OTEL_ variables "+err.Error())
		}
	}
	if strings.EqualFold(env("OTEL_SDK_DISABLED"), "true") {
		t.url = ""
	}
}

// tracesURL gives a base URL the path for spans, unless it has that already. Its errors don't quote the
// text, which may hold a password.
func tracesURL(text string, isBase bool) (string, error) {
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		return "", errors.New("is not the URL of an OTLP/HTTP collector, such as http://127.0.0.1:4318")
	case u.User != nil || u.RawQuery != "":
		return "", errors.New("has a user or a query, which would not be sent; put credentials in OTEL_EXPORTER_OTLP_HEADERS")
	case isBase:
		u.Path = strings.TrimSuffix(strings.TrimRight(u.Path, "/"), tracesPath) + tracesPath
	}
	u.Path = cmp.Or(u.Path, "/")
	return u.String(), nil
}
