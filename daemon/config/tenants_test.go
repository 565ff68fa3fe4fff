package config

import (
	"strings"
	"testing"
)

func TestMistakesAboutTenantsAreNamed(t *testing.T) {
	const keys = "clients: {api_keys: [{file: keys/product, tenant: product}, {file: keys/research, tenant: research}]}\n"
	dir := exampleFolder(t)
	write(t, dir, "empty", "")
	for text, want := range map[string]string{
		"clients: {tenant_header: X-Team}\ntenants: {batch: {max_requests: 1}}": "policy follows the key",
		keys + "tenants: {prodcut: {isolate: true}}":                            `did you mean "product"?`,
		keys + "rules: [{tenants: [batch], reject: never}]":                     "choose from product, research",
		keys + "rules: [{tenants: [], reject: never}]":                          "would match every tenant",
		keys + "tenants: {product: {models: []}}":                               "is empty",
		keys + "tenants: {product: {models: ['*-large']}}":                      "only at its end",
		keys + "tenants: {product: {tokens_per_minute: 0}}":                     "must be above 0",
		keys + "tenants: {product: {secret: {file: admin-token}}}":              "only with isolate",
		keys + "tenants: {product: {isolate: true, secret: {file: empty}}}":     "holds no key",
		keys + "tenants: {product: {isolate: true, secret: {file: absent}}}":    "absent",
		"queue: {low_priority_share: 75}":                                       "such as 0.75",
	} {
		if _, err := loadIn(t, dir, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s\ngives %v, want %q", text, err, want)
		}
	}
	c := mustLoad(t, dir, keys+"tenants: {product: {isolate: true, secret: {file: admin-token}}}\nlimits: {buffered_bytes: 64MiB}")
	if secrets := c.RouterSettings().Tenants["product"].Secrets; len(secrets) != 1 || !c.EdgeLimits().Shared || len(c.warnings) != 1 {
		t.Errorf("got %d secrets, %+v and the warnings %v", len(secrets), c.EdgeLimits(), c.warnings)
	}
}
